package main

import (
	"context"
	"log"
	"net"

	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func Example() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	p := iwarp.New(nil)
	rdma, err := xprt.Listen(ctx, p, "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	tcp, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = serve(ctx, rdma, tcp) }()
	if err := callBoth(ctx, p, rdma.Info().LocalAddr.String(), tcp.Addr().String()); err != nil {
		log.Print(err)
	}
	// Output:
	// RDMA: 2 calls, 1 Read chunk, 1 Write chunk, 0 other chunks
	// TCP: 2 calls
}
