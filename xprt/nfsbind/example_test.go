package nfsbind_test

import (
	"encoding/binary"
	"fmt"
	"log"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
)

// A program usually just hands the binding to package stream, which does this
// for each call.
func Example() {
	call, _ := binary.Append(nil, binary.BigEndian, []uint32{
		1, 0, 2, 100003, 3, 6, 0, 0, 0, 0, // the RPC header of an NFSv3 READ
		4, 0xf00d, // the file's handle
		0, 0, 65536, // the offset and the count
	})
	var plan xprt.Plan
	if err := nfsbind.New(nil).Call(call, nil, &plan); err != nil {
		log.Fatal(err)
	}
	fmt.Println(nfsbind.MethodName(100003, 3, 6), "needs Write chunks of", plan.Sinks, "and", plan.MaxReply, "bytes inline")
	// Output: nfs3/READ needs Write chunks of [65536] and 536 bytes inline
}
