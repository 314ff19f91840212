// Generated serves the program of store.x on RDMA and TCP, with the code that
// goxdr generates. Without -serve it calls such a server on both: it stores an
// object of 1 MiB, fetches it, and prints how it moved.
//
//	generated [-provider NAME] [-rdma ADDR] [-tcp ADDR] [-serve [-announce]]
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"github.com/xdrpp/goxdr/xdr"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

//go:generate go tool goxdr -fmt -o store_xdr.go store.x

const (
	program, version = 0x20000017, 1
	procPut, procGet = 1, 2
)

func init() { oncrpc.RegisterGoxdr(xdr.XdrType.XdrMarshal) }

func main() {
	providerName := flag.String("provider", "auto", "auto, roce, iwarp or ibv")
	rdmaAddr := flag.String("rdma", "127.0.0.1:20049", "the server's address on RDMA")
	tcpAddr := flag.String("tcp", "127.0.0.1:20048", "the server's address on TCP")
	isServer := flag.Bool("serve", false, "be the server")
	announce := flag.Bool("announce", false, "make the server known through rpcbind")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	p, err := provider.New(*providerName, nil)
	switch {
	case err != nil:
	case *isServer:
		err = listenAndServe(ctx, p, *rdmaAddr, *tcpAddr, *announce)
	default:
		err = callBoth(ctx, p, *rdmaAddr, *tcpAddr)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func listenAndServe(ctx context.Context, p verbs.Provider, rdmaAddr, tcpAddr string, announce bool) error {
	rdma, err := xprt.Listen(ctx, p, rdmaAddr)
	if err != nil {
		return err
	}
	tcp, err := net.Listen("tcp", tcpAddr)
	if err != nil {
		return err
	}
	if announce {
		withdraw, err := rpcbind.Announce(ctx, slices.Concat(
			rpcbind.Mappings("rdma", rdma.Info().LocalAddr, program, version),
			rpcbind.Mappings("tcp", tcp.Addr().(*net.TCPAddr).AddrPort(), program, version),
		))
		if err != nil {
			return err
		}
		defer func() {
			if err := withdraw(); err != nil {
				log.Print(err)
			} else {
				fmt.Println("withdrawn")
			}
		}()
	}
	fmt.Printf("serving on rdma://%s and tcp://%s\n", rdma.Info().LocalAddr, tcp.Addr())
	return serve(ctx, rdma, tcp)
}

// serve runs one handler on both listeners until ctx ends.
func serve(ctx context.Context, rdma verbs.Listener, tcp net.Listener) error {
	mux := newMux()
	onRDMA, onTCP := &xprt.Server{Handler: mux}, &stream.Server{Handler: mux}
	defer onRDMA.Close()
	defer onTCP.Close()
	failed := make(chan error, 2)
	go func() { failed <- onRDMA.Serve(rdma) }()
	go func() { failed <- onTCP.Serve(tcp) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}

func newMux() *oncrpc.Mux {
	var mu sync.Mutex
	objects := map[Name][]byte{}
	mux := new(oncrpc.Mux)
	oncrpc.Handle(mux, oncrpc.Procedure{Program: program, Version: version, Number: procPut},
		func(_ context.Context, _ *oncrpc.Request, args *Object, _ *struct{}) error {
			mu.Lock()
			defer mu.Unlock()
			objects[args.Key] = args.Data // it is the handler's to keep, since the procedure does not set Borrow
			return nil
		})
	oncrpc.Handle(mux, oncrpc.Procedure{Program: program, Version: version, Number: procGet},
		func(_ context.Context, _ *oncrpc.Request, key *Name, result *Lookup) error {
			mu.Lock()
			defer mu.Unlock()
			if data, ok := objects[*key]; ok {
				result.Found = true
				*result.Data() = data // it is sent from where it lies, and never changes
			}
			return nil
		})
	return mux
}

func callBoth(ctx context.Context, p verbs.Provider, rdmaAddr, tcpAddr string) error {
	rdma, err := xprt.Dial(ctx, p, rdmaAddr, nil)
	if err != nil {
		return err
	}
	defer rdma.Close()
	tcp, err := xprt.DialTCP(ctx, nil, tcpAddr, nil)
	if err != nil {
		return err
	}
	defer tcp.Close()
	if err := errors.Join(putAndGet(ctx, rdma), putAndGet(ctx, tcp)); err != nil {
		return err
	}
	s := rdma.Stats()
	fmt.Printf("RDMA: %d calls, %d Read chunk, %d Write chunk, %d other chunks\n", s.Calls, s.ReadChunks, s.WriteChunks, s.ReplyChunks+s.LongCalls)
	fmt.Printf("TCP: %d calls\n", tcp.Stats().Calls)
	return nil
}

func putAndGet(ctx context.Context, transport xprt.RoundTripper) error {
	client := oncrpc.NewClient(transport, program, version, nil)
	object := Object{Key: "noise", Data: make([]byte, 1<<20)}
	_, _ = rand.Read(object.Data) // it never fails
	if err := client.Call(ctx, procPut, &object, nil); err != nil {
		return err
	}

	var result Lookup
	buf := make([]byte, 1<<20)
	err := client.Do(ctx, &oncrpc.Call{
		Procedure: procGet,
		Args:      XDR_Name(&object.Key), // the wrapper knows the typedef's bound
		Result:    &result,
		Sinks:     [][]byte{buf},
		MaxResult: 8, // the discriminant and the length; the data goes to buf
	})
	if err == nil && (!result.Found || !bytes.Equal(*result.Data(), object.Data) || !bytes.Equal(buf, object.Data)) {
		return errors.New("the object came back changed")
	}
	return err
}
