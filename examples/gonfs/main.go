// Gonfs serves a directory by NFSv3 over RDMA, with willscott/go-nfs unchanged.
//
//	gonfs [-provider NAME] [-host IP] [-port N] [-mountport N] [-rpcbind] DIRECTORY
//
// It checks no credentials: whoever reaches it can read and write the
// directory. Every change is synced before it is acknowledged. With -rpcbind,
// Linux mounts it by
//
//	mount -t nfs -o rdma,nolock HOST:/ /mnt
//
// and without, by adding mountport=20048.
package main

import (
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
	"syscall"

	nfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs/helpers"

	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func main() {
	providerName := flag.String("provider", "auto", "auto, roce, iwarp or ibv")
	host := flag.String("host", "127.0.0.1", "the IP address to listen on")
	port := flag.String("port", "20049", "the port for NFS, over RDMA")
	mountPort := flag.String("mountport", "20048", "the port for MOUNT, over TCP")
	announce := flag.Bool("rpcbind", false, "make the ports known on port 111; if the host runs no rpcbind, that takes root")
	flag.Parse()
	if flag.NArg() != 1 {
		log.Fatal("usage: gonfs [-provider NAME] [-host IP] [-port N] [-mountport N] [-rpcbind] DIRECTORY")
	}
	if err := serve(flag.Arg(0), *providerName, net.JoinHostPort(*host, *port), net.JoinHostPort(*host, *mountPort), *announce); err != nil {
		log.Fatal(err)
	}
}

const nfsProgram, mountProgram = 100003, 100005

func serve(dir, providerName, rdmaAddr, tcpAddr string, announce bool) (err error) {
	ctx, cancel := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer cancel()

	files, err := newDirFS(dir)
	if err != nil {
		return err
	}

	// One server answers on both transports, so that they agree on file
	// handles and on the write verifier.
	fs := helpers.NewNullAuthHandler(files)
	server := &nfs.Server{Handler: helpers.NewCachingHandler(fs, 1<<16)}
	_, _ = rand.Read(server.ID[:]) // It never fails.

	// Linux sends MOUNT over TCP, even for an RDMA mount.
	tcp, err := net.Listen("tcp", tcpAddr)
	if err != nil {
		return err
	}

	p, err := provider.New(providerName, nil)
	if err != nil {
		return err
	}
	l, err := xprt.Listen(context.Background(), p, rdmaAddr)
	if err != nil {
		return err
	}
	rdma := stream.Listen(l, &stream.Config{
		Binding: nfsbind.New(nil),
		// Linux repeats its calls after a reconnect, and go-nfs has no reply cache.
		Wrap: func(h xprt.Handler) xprt.Handler {
			// Linux tries NFSv4 first, and go-nfs would take that for NFSv3.
			h = stream.Versions(h, nfsProgram, 3, 3)
			return drc.New(h, &drc.Config{Filter: nfsbind.NonIdempotent})
		},
	})

	if announce {
		var withdraw func() error
		withdraw, err = rpcbind.Announce(ctx, slices.Concat(
			rpcbind.Mappings("rdma", l.Info().LocalAddr, nfsProgram, 3),
			rpcbind.Mappings("tcp", tcp.Addr().(*net.TCPAddr).AddrPort(), mountProgram, 3),
		))
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, withdraw()) }()
	}
	fmt.Printf("serving %s on %s over %s\n", dir, rdma.Addr(), l.Info().Provider.Name())

	failed := make(chan error, 2)
	go func() { failed <- server.Serve(tcp) }()
	go func() { failed <- server.Serve(rdma) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	return err
}
