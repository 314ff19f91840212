package verbs_test

import (
	"context"
	"fmt"
	"log"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// One end registers a buffer, the other writes into it, and the first takes the
// key back. Between processes, the region would travel in a Send.
func Example() {
	ctx := context.Background()
	var p verbs.Provider = memlink.New()
	l, err := p.Listen(ctx, "127.0.0.1:0")
	check(err)
	defer l.Close()

	client, err := p.Resolve(ctx, l.Info().LocalAddr.String(), verbs.QPConfig{})
	check(err)
	defer client.Close()
	connected := make(chan error)
	go func() { connected <- client.Connect(ctx, verbs.ConnParam{}) }()
	req, err := l.Accept(ctx)
	check(err)
	server, err := req.Open(verbs.QPConfig{})
	check(err)
	defer server.Close()
	check(server.Connect(ctx, verbs.ConnParam{}))
	check(<-connected)

	// do posts one request and waits for its completion.
	do := func(qp verbs.QP, wr verbs.SendWR) {
		done := make(chan verbs.WC, 1)
		wr.Flags, wr.Done = verbs.Signaled, func(wc *verbs.WC) { done <- *wc }
		_, err := qp.PostSend(&wr)
		check(err)
		fmt.Println(wr.Op, (<-done).Status)
	}

	buf := make([]byte, 5)
	mr, err := client.AllocMR()
	check(err)
	region, err := mr.Map(buf, verbs.RemoteWrite)
	check(err)
	write := verbs.SendWR{Op: verbs.OpWrite, RemoteKey: region.Key, RemoteAddr: region.Addr, SGL: [][]byte{[]byte("hello")}}

	do(client, verbs.SendWR{Op: verbs.OpRegMR, MR: mr})
	do(server, write)
	do(client, verbs.SendWR{Op: verbs.OpLocalInv, MR: mr})
	mr.Unmap()
	fmt.Printf("%s\n", buf)
	do(server, write)
	// Output:
	// REG_MR SUCCESS
	// RDMA_WRITE SUCCESS
	// LOCAL_INV SUCCESS
	// hello
	// RDMA_WRITE REM_ACCESS_ERR
}
