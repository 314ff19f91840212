package memlink_test

import (
	"context"
	"fmt"
	"log"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
)

func Example() {
	ctx := context.Background()
	network := memlink.New()
	l, err := network.Listen(ctx, "server:20049")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	go func() {
		qp, err := network.Resolve(ctx, "server:20049", verbs.QPConfig{})
		if err != nil {
			log.Fatal(err)
		}
		defer qp.Close()
		if err := qp.Connect(ctx, verbs.ConnParam{}); err != nil {
			log.Fatal(err)
		}
		if _, err := qp.PostSend(&verbs.SendWR{Op: verbs.OpSend, SGL: [][]byte{[]byte("hello")}}); err != nil {
			log.Fatal(err)
		}
		<-qp.Done()
	}()

	req, err := l.Accept(ctx)
	if err != nil {
		log.Fatal(err)
	}
	qp, err := req.Open(verbs.QPConfig{})
	if err != nil {
		log.Fatal(err)
	}
	defer qp.Close()
	buf, received := make([]byte, 64), make(chan int, 1)
	if _, err := qp.PostRecv(&verbs.RecvWR{Buf: buf, Done: func(wc *verbs.WC) { received <- wc.Len }}); err != nil {
		log.Fatal(err)
	}
	if err := qp.Connect(ctx, verbs.ConnParam{}); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", buf[:<-received])
	// Output: hello
}
