package stream_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// serveNull stands for a server that knows only TCP. It answers one NULL call.
func serveNull(l net.Listener) {
	conn, err := l.Accept()
	if err != nil {
		return
	}
	defer conn.Close()
	call := make([]byte, 4+40)
	if _, err := io.ReadFull(conn, call); err != nil {
		return
	}
	reply := []byte{0: 0x80, 3: 24, 11: 1, 27: 0}
	copy(reply[4:8], call[4:8]) // the XID
	_, _ = conn.Write(reply)
}

// A server and a client that speak record-marked RPC meet over RDMA.
func Example() {
	ctx := context.Background()
	var p verbs.Provider = iwarp.New(nil)

	l, err := xprt.Listen(ctx, p, "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	listener := stream.Listen(l, &stream.Config{Binding: nfsbind.New(nil)})
	defer listener.Close()
	go serveNull(listener)
	addr := listener.Addr().String()

	rdma := &stream.ToRDMA{Provider: p, Addr: addr, Binding: nfsbind.New(nil)}
	conn, err := rdma.Dial(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	// A record of 40 bytes: XID 7, RPC version 2, procedure 0.
	if _, err := conn.Write([]byte{0: 0x80, 3: 40, 7: 7, 15: 2, 43: 0}); err != nil {
		log.Fatal(err)
	}
	reply := make([]byte, 4+24)
	if _, err := io.ReadFull(conn, reply); err != nil {
		log.Fatal(err)
	}
	fmt.Println("XID", reply[7], "has status", reply[27])
	// Output: XID 7 has status 0
}

// RDMA in front of an NFS server that listens on TCP.
func ExampleToTCP() {
	l, err := xprt.Listen(context.Background(), iwarp.New(nil), "192.0.2.1:20049")
	if err != nil {
		log.Fatal(err)
	}
	tcp := &stream.ToTCP{Addr: "127.0.0.1:2049", Binding: nfsbind.New(nil)}
	server := &xprt.Server{Handler: drc.New(tcp, &drc.Config{Filter: nfsbind.NonIdempotent})}
	log.Fatal(server.Serve(l))
}

// A gateway on loopback, for a client that dials TCP by itself and sends MOUNT
// and NFS on one connection.
func ExampleRoute() {
	p := iwarp.New(nil)
	l, err := net.Listen("tcp", "127.0.0.1:12049")
	if err != nil {
		log.Fatal(err)
	}
	nfs := &stream.ToRDMA{Provider: p, Addr: "192.0.2.2:20049", Binding: nfsbind.New(nil)}
	mount := &stream.ToTCP{Addr: "192.0.2.2:20048"}
	gateway := &stream.Server{Handler: stream.Route(nfs, map[uint32]xprt.Handler{100005: mount})}
	log.Fatal(gateway.Serve(l))
}

// One handler on both transports, as NFSv3 needs for MOUNT.
func ExampleServer() {
	var handler xprt.Handler // such as an oncrpc.Mux
	rdma, err := xprt.Listen(context.Background(), iwarp.New(nil), "192.0.2.1:20049")
	if err != nil {
		log.Fatal(err)
	}
	tcp, err := net.Listen("tcp", "192.0.2.1:20048")
	if err != nil {
		log.Fatal(err)
	}
	failed := make(chan error, 2)
	go func() { failed <- (&xprt.Server{Handler: handler}).Serve(rdma) }()
	go func() { failed <- (&stream.Server{Handler: handler}).Serve(tcp) }()
	log.Fatal(<-failed)
}
