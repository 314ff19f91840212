package oncrpc_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// A block store, whose READ puts the data straight into the caller's buffer.
func Example() {
	const program, version, read = 0x20000001, 1, 1
	type readArgs struct{ Offset, Count uint32 }
	type readResult struct {
		Data oncrpc.Payload
		EOF  bool
	}

	disk := bytes.Repeat([]byte("0123456789"), 100_000)
	var mux oncrpc.Mux
	oncrpc.Handle(&mux, oncrpc.Procedure{Program: program, Version: version, Number: read},
		func(_ context.Context, req *oncrpc.Request, args *readArgs, result *readResult) error {
			if req.Cred == nil {
				return oncrpc.AuthTooWeak
			}
			rest := disk[min(args.Offset, uint32(len(disk))):]
			result.Data = rest[:min(args.Count, uint32(len(rest)))]
			result.EOF = len(result.Data) == len(rest)
			return nil
		})

	ctx, network := context.Background(), memlink.New()
	l, err := xprt.Listen(ctx, network, "store:20049")
	if err != nil {
		log.Fatal(err)
	}
	server := &xprt.Server{Handler: &mux}
	defer server.Close()
	go func() { _ = server.Serve(l) }()

	conn, err := xprt.Dial(ctx, network, "store", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	var result readResult
	buf := make([]byte, 64<<10)
	client := oncrpc.NewClient(conn, program, version, &oncrpc.Config{Cred: &oncrpc.AuthSys{UID: 1000}})
	err = client.Do(ctx, &oncrpc.Call{Procedure: read, Args: readArgs{3, 64 << 10}, Result: &result, Sinks: [][]byte{buf}})
	fmt.Println(len(result.Data), string(buf[:5]), err)

	err = oncrpc.NewClient(conn, program, version, nil).Call(ctx, read, readArgs{0, 10}, &result)
	fmt.Println(err)
	// Output:
	// 65536 34567 <nil>
	// oncrpc: the server refused the credential (AUTH_TOOWEAK)
}
