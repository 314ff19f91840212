package iwarp_test

import (
	"context"
	"fmt"
	"log"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	p := iwarp.New(&iwarp.Config{CRC: true})
	l, err := p.Listen(ctx, "127.0.0.1:0")
	check(err)
	defer l.Close()

	received := make(chan string)
	go func() {
		request, err := l.Accept(ctx)
		check(err)
		qp, err := request.Open(verbs.QPConfig{})
		check(err)
		defer qp.Close()
		buf, length := make([]byte, 64), make(chan int, 1)
		_, err = qp.PostRecv(&verbs.RecvWR{Buf: buf, Done: func(wc *verbs.WC) { length <- wc.Len }})
		check(err)
		check(qp.Connect(ctx, verbs.ConnParam{}))
		received <- string(buf[:<-length])
	}()

	qp, err := p.Resolve(ctx, l.Info().LocalAddr.String(), verbs.QPConfig{})
	check(err)
	defer qp.Close()
	check(qp.Connect(ctx, verbs.ConnParam{}))
	_, err = qp.PostSend(&verbs.SendWR{Op: verbs.OpSend, SGL: [][]byte{[]byte("hello")}})
	check(err)
	fmt.Println(<-received)
	// Output: hello
}
