package nfsd

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// drainTime is how long ListenAndServe lets the calls in progress finish.
const drainTime = 5 * time.Second

// ListenAndServe serves by RDMA, with provider.Auto, and by TCP, until ctx ends or
// a listener fails. It returns nil in the first case. The addresses default to the
// ports 20049 and 2049, and an empty one is left out. Version 3 needs TCP for MOUNT.
//
// For any other setting, give s to an [xprt.Server] or a [stream.Server] of your own.
func (s *Server) ListenAndServe(ctx context.Context, rdmaAddr, tcpAddr string) error {
	if rdmaAddr == "" && tcpAddr == "" {
		return errors.New("nfsd: there is no address to listen on")
	}
	telemetry := s.cfg.Telemetry
	if telemetry.MethodName == nil {
		telemetry.MethodName = nfsbind.MethodName
	}
	if telemetry.OperationName == nil {
		telemetry.OperationName = nfsbind.OperationName
	}
	group, ctx := errgroup.WithContext(ctx)
	if rdmaAddr != "" {
		srv := &xprt.Server{Handler: s, Telemetry: telemetry}
		srv.Accept = func(peer verbs.Info) error { return s.screen(peer.RemoteAddr) }
		group.Go(func() error {
			addr, err := address.Listen(rdmaAddr, address.RDMAPort)
			if err != nil {
				return err
			}
			l, err := xprt.Listen(ctx, provider.Auto(), addr)
			if err != nil {
				return err
			}
			return serveUntil(ctx, srv, l)
		})
	}
	if tcpAddr != "" {
		srv := &stream.Server{Handler: s, Telemetry: telemetry}
		srv.Accept = func(conn net.Conn) error { return s.screen(conn.RemoteAddr().(*net.TCPAddr).AddrPort()) }
		group.Go(func() error {
			addr, err := address.Listen(tcpAddr, address.TCPPort)
			if err != nil {
				return err
			}
			l, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
			if err != nil {
				return err
			}
			return serveUntil(ctx, srv, l)
		})
	}
	if err := group.Wait(); err != nil && !errors.Is(err, context.Canceled) {
		return fmt.Errorf("nfsd: %w", err)
	}
	return nil
}

// screen keeps strangers from taking up the places for connections.
func (s *Server) screen(peer netip.AddrPort) error {
	if !s.allows(peer.Addr()) {
		return fmt.Errorf("%v is not in nfsd's Config.Allow", peer.Addr())
	}
	return nil
}

// A transport is an xprt.Server or a stream.Server.
type transport[Listener any] interface {
	Serve(Listener) error
	Shutdown(context.Context) error
	Close() error
}

func serveUntil[Listener any](ctx context.Context, srv transport[Listener], l Listener) error {
	defer srv.Close()
	served := make(chan error, 1)
	go func() { served <- srv.Serve(l) }()
	select {
	case err := <-served:
		return err
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(context.Background(), drainTime)
	defer cancel()
	_ = srv.Shutdown(ctx) // Clients send again the calls that this cuts off.
	<-served
	return nil
}
