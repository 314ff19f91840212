// Package service is what 'rpcping bridge' and 'rpcping nfs serve' share. It takes
// calls on RDMA and TCP listeners, keeps out the clients that are not allowed, makes
// the listeners known to rpcbind, and has the habits of a daemon.
package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// An Endpoint is where a server listens.
type Endpoint struct {
	Provider verbs.Provider // nil for TCP
	Addr     string
}

// IsRDMA reports whether the endpoint is not TCP's.
func (e Endpoint) IsRDMA() bool { return e.Provider != nil }

// Network returns "rdma" or "tcp".
func (e Endpoint) Network() string {
	if e.IsRDMA() {
		return "rdma"
	}
	return "tcp"
}

func (e Endpoint) String() string { return e.Network() + "://" + e.Addr }

// A Listener is an endpoint that is open, with the address that it got.
type Listener struct {
	Endpoint
	Bound netip.AddrPort // Addr, parsed
	Info  verbs.Info     // zero for TCP

	rdma verbs.Listener
	tcp  net.Listener
}

// Over names the listener's provider, or TCP.
func (l Listener) Over() string {
	if l.IsRDMA() {
		return cli.DescribeProvider(l.Info)
	}
	return "tcp"
}

// A Service holds its listeners from Open until Run returns or Close is called.
type Service struct {
	Listen []Endpoint
	Allow  AllowList

	// RDMA and TCP serve the listeners of their kind. Both must be set.
	RDMA *xprt.Server
	TCP  *stream.Server

	// Rpcbind makes NFS known on every listener. On TCP's it also makes known MOUNT,
	// and Programs, which has a version for each program.
	Rpcbind  bool
	Programs map[uint32]uint32

	// Follows, if set, is asked about a TCP port that the host's rpcbind gives for one
	// of those programs. If it returns true, the service listens on that port too.
	Follows func(ctx context.Context, port uint16) bool

	// Drain is how long the calls in progress get to finish at the end.
	Drain time.Duration

	// Log never blocks, so a reader that is stuck holds up neither a health check,
	// nor a reload, nor the end.
	Log *logqueue.Queue

	// Open gives these their defaults, which only tests change.
	HostRpcbind rpcbind.Client
	RpcbindPort string
	Tick        time.Duration // of the periodic work

	// Listeners is set by Open. It has one for each of Listen, in order.
	Listeners []Listener

	gate      *gate
	announcer announcer // nil without Rpcbind
	closers   []io.Closer
}

// Open opens the listeners and makes them known.
func (s *Service) Open(ctx context.Context, h xprt.Handler) (err error) {
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	s.RpcbindPort, s.Tick = cmp.Or(s.RpcbindPort, "111"), cmp.Or(s.Tick, time.Second)
	s.gate = newGate(&s.Allow, s.Log)
	for _, e := range s.Listen {
		l, err := s.listen(ctx, e)
		if err != nil {
			return err
		}
		s.Listeners = append(s.Listeners, l)
	}
	s.RDMA.Handler, s.TCP.Handler = h, h
	s.RDMA.Accept = func(peer verbs.Info) error { return s.Allow.check(peer.RemoteAddr.Addr()) }
	if s.Rpcbind {
		if s.announcer, err = s.announce(ctx); err != nil {
			return fmt.Errorf("--rpcbind: %w", err)
		}
	}
	return nil
}

func (s *Service) listen(ctx context.Context, e Endpoint) (l Listener, err error) {
	if e.IsRDMA() {
		if l.rdma, err = xprt.Listen(ctx, e.Provider, e.Addr); err != nil {
			return l, err
		}
		l.Info = l.rdma.Info()
		l.Bound, s.closers = l.Info.LocalAddr, append(s.closers, l.rdma)
	} else {
		if l.tcp, err = s.gate.listen(ctx, e.Addr); err != nil {
			return l, err
		}
		l.Bound, s.closers = address.Of(l.tcp.Addr()), append(s.closers, l.tcp)
	}
	l.Endpoint = Endpoint{e.Provider, l.Bound.String()}
	return l, nil
}

// Close closes the listeners.
func (s *Service) Close() {
	for _, c := range slices.Backward(s.closers) {
		_ = c.Close() // A server has closed most of them already.
	}
}

// Run serves until ctx ends or a listener fails. It then withdraws from rpcbind,
// gives the calls in progress their time, and closes everything.
func (s *Service) Run(ctx context.Context) error {
	defer s.Close()
	group, ctx := errgroup.WithContext(ctx)
	for _, l := range s.Listeners {
		group.Go(func() error {
			if l.IsRDMA() {
				return unlessClosed(s.RDMA.Serve(l.rdma))
			}
			return unlessClosed(s.TCP.Serve(l.tcp))
		})
	}
	if s.announcer != nil {
		group.Go(func() error { return s.announcer.run(ctx) })
	}
	group.Go(func() error {
		Every(ctx, s.Tick, func() { s.gate.evict(s.RDMA) })
		return s.drain()
	})
	return group.Wait()
}

func unlessClosed(err error) error {
	if errors.Is(err, xprt.ErrServerClosed) {
		return nil
	}
	return err
}

// Every calls f at each period until ctx ends.
func Every(ctx context.Context, period time.Duration, f func()) {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			f()
		case <-ctx.Done():
			return
		}
	}
}

func (s *Service) drain() error {
	ctx, cancel := context.WithTimeout(context.Background(), s.Drain)
	defer cancel()
	var both errgroup.Group
	both.Go(func() error { return s.RDMA.Shutdown(ctx) })
	both.Go(func() error { return s.TCP.Shutdown(ctx) })
	if both.Wait() != nil {
		s.Log.Log(slog.LevelWarn, "calls still in progress were cut off (--drain)", slog.Duration("after", s.Drain))
	}
	return errors.Join(s.RDMA.Close(), s.TCP.Close())
}

// Cause is the attribute that gives a log record its reason.
func Cause(err error) slog.Attr { return slog.String("cause", err.Error()) }
