package drc_test

import (
	"context"
	"fmt"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
)

func Example() {
	cache := drc.New(xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		fmt.Println("the handler runs")
		resp.Msg = append(resp.Msg, req.Msg[:4]...)         // the XID
		resp.Msg = append(resp.Msg, []byte{3: 1, 19: 0}...) // REPLY, accepted, no verifier, SUCCESS
	}), nil)

	// A program makes the cache its xprt.Server's Handler. Here a call is given
	// to it directly, twice: XID 7, RPC version 2, procedure 1.
	call := []byte{3: 7, 11: 2, 23: 1, 39: 0}
	for range 2 {
		cache.ServeRPC(context.Background(), &xprt.Request{Msg: call}, new(xprt.Response))
	}
	fmt.Println("hits:", cache.Stats().Hits)
	// Output:
	// the handler runs
	// hits: 1
}
