package rpcrdma_test

import (
	"fmt"
	"log"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
)

// A call that offers a Write chunk, as an NFS READ does.
func Example() {
	call := rpcrdma.Header{XID: 0x1234, Version: rpcrdma.Version, Credits: 128, Proc: rpcrdma.ProcMsg}
	chunk := call.AddWrite()
	*chunk = append(*chunk, rpcrdma.Segment{Handle: 0x2a01, Length: 65536, Offset: 0x10000})
	send := append(call.Append(nil), "the RPC message"...)

	var h rpcrdma.Header
	n, err := h.Parse(send, 16)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("XID %#x offers %d bytes; after %d bytes comes %s\n", h.XID, h.Writes[0].Size(), n, send[n:])
	// Output: XID 0x1234 offers 65536 bytes; after 52 bytes comes the RPC message
}

func ExampleParsePrivateData() {
	p, ok := rpcrdma.ParsePrivateData([]byte{0xf6, 0xab, 0x0e, 0x18, 1, 1, 3, 3})
	fmt.Printf("%+v %v\n", p, ok)
	// Output: {RemoteInvalidation:true SendSize:4096 RecvSize:4096} true
}
