package xprt_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"strings"

	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// This server answers every call with one large opaque, which lands in the
// client's own buffer by RDMA Write.
func Example() {
	ctx := context.Background()
	file := []byte(strings.Repeat("data", 1<<18))

	l, err := xprt.Listen(ctx, provider.Auto(), "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &xprt.Server{Handler: xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		xid := binary.BigEndian.Uint32(req.Msg)
		// REPLY, accepted, no verifier, SUCCESS, and the opaque's length.
		resp.Msg = words(resp.Msg, xid, 1, 0, 0, 0, 0, uint32(len(file)))
		resp.Payloads = append(resp.Payloads, xprt.Payload{Position: len(resp.Msg), Data: file})
	})}
	go func() { _ = server.Serve(l) }()
	defer server.Close()

	client, err := xprt.Dial(ctx, provider.Auto(), l.Info().LocalAddr.String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	buf := make([]byte, 1<<20)
	reply, err := client.RoundTrip(ctx, &xprt.Call{
		// CALL, RPC version 2, program, version, procedure, no credential or verifier.
		Msg:   words(nil, client.NextXID(), 0, 2, 0x20000001, 1, 1, 0, 0, 0, 0),
		Sinks: [][]byte{buf},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer reply.Release()
	data, _, err := reply.Payload(0, 24) // the length follows a header of 24 bytes
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d bytes, starting with %q\n", len(data), buf[:4])
	// Output: 1048576 bytes, starting with "data"
}

func words(b []byte, values ...uint32) []byte {
	for _, v := range values {
		b = binary.BigEndian.AppendUint32(b, v)
	}
	return b
}
