// Native serves one file's bytes by an RPC program of its own, with no copy:
// the provider sends them straight from the memory that holds the file.
// The typed example is its client.
//
//	native [-provider NAME] [-listen ADDR] FILE
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"time"

	"github.com/xprtrdma/xprtrdma/examples/blob"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

func main() {
	providerName := flag.String("provider", "auto", "auto, roce, iwarp or ibv")
	addr := flag.String("listen", "127.0.0.1:20049", "the address to listen on")
	flag.Parse()
	if flag.NArg() != 1 {
		log.Fatal("usage: native [-provider NAME] [-listen ADDR] FILE")
	}
	if err := serve(*providerName, *addr, flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

func serve(providerName, addr, file string) error {
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	p, err := provider.New(providerName, nil)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	l, err := xprt.Listen(ctx, p, addr)
	if err != nil {
		return err
	}
	fmt.Printf("serving %s on %s over %s\n", file, l.Info().LocalAddr, l.Info().Provider.Name())

	server := &xprt.Server{Handler: newMux(data)}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return errors.Join(server.Shutdown(grace), server.Close())
}

func newMux(data []byte) *oncrpc.Mux {
	// Neither handler blocks, so both can run on the goroutine that reads the connection.
	procedure := func(number uint32) oncrpc.Procedure {
		return oncrpc.Procedure{Program: blob.Program, Version: blob.Version, Number: number, Inline: true}
	}
	mux := new(oncrpc.Mux)
	oncrpc.Handle(mux, procedure(blob.Size), func(_ context.Context, _ *oncrpc.Request, _ *struct{}, size *uint64) error {
		*size = uint64(len(data))
		return nil
	})
	oncrpc.Handle(mux, procedure(blob.Read), func(_ context.Context, _ *oncrpc.Request, args *blob.ReadArgs, result *blob.ReadResult) error {
		// The slice is in use until the reply has left. This one never changes;
		// a buffer that is reused would be given back in req.Response.Done.
		rest := data[min(args.Offset, uint64(len(data))):]
		result.Data = rest[:min(uint64(args.Count), uint64(len(rest)))]
		return nil
	})
	return mux
}
