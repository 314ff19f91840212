package gss_test

import (
	"context"
	"fmt"
	"log"

	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

const blobProgram = 0x20000099

func ExampleClient() {
	ctx := context.Background()
	transport, err := xprt.Dial(ctx, provider.Auto(), "server.example.com", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer transport.Close()
	client := gss.NewClient(transport, gss.Config{
		Initiator: new(krb5.Initiator), // the tickets that kinit has got
		Target:    "blob@server.example.com",
		Service:   gss.Privacy,
	})
	defer client.Close()

	var name string
	err = oncrpc.NewClient(client, blobProgram, 1, nil).Call(ctx, 1, nil, &name)
	fmt.Println(name, err)
}

func ExampleServer() {
	var program xprt.Handler // It asks gss.CallerOf(ctx) who is calling.

	acceptor, err := krb5.NewAcceptor("/etc/blob.keytab")
	if err != nil {
		log.Fatal(err)
	}
	handler := &gss.Server{Acceptor: acceptor, Handler: program, Least: gss.Integrity}
	l, err := xprt.Listen(context.Background(), provider.Auto(), ":20049")
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal((&xprt.Server{Handler: handler}).Serve(l))
}
