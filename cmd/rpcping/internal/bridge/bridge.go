// Package bridge is 'rpcping bridge'. It passes the calls of a service's RDMA and
// TCP listeners to one server, and watches that server.
package bridge

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/service"
	"github.com/xprtrdma/xprtrdma/internal/pin"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// A route is a TCP server that takes one program's calls.
type route struct {
	addr    string
	version uint32 // the one to make known to rpcbind
}

// A bridge is a service whose handler is another server.
type bridge struct {
	*service.Service
	to     service.Endpoint
	routes map[uint32]route // by program

	source       netip.Addr  // of TCP connections; an RDMA server's provider has its own
	tls          *tls.Config // towards the server; an RDMA server's provider has it too
	reservedPort bool
	noCache      bool

	client   *xprt.Config // for an RDMA server
	nfs      nfsbind.Config
	maxReply int // as in stream.ToRDMA

	stall time.Duration // how long the server may take over a call before that is reported
	probe bool          // the bridge makes NULL calls of its own, for its health

	// These are set by open.
	hosts    map[string]*pin.Server // of to and of the routes
	toRDMA   *stream.ToRDMA         // nil for a TCP server
	gateways []io.Closer
	watch    *watch
}

// open opens the listeners and makes them known. The server need not be up.
func (b *bridge) open(ctx context.Context) error {
	b.hosts = map[string]*pin.Server{hostOf(b.to.Addr): {}}
	b.Programs, b.Follows = map[uint32]uint32{}, b.serverHolds
	for program, r := range b.routes {
		b.hosts[hostOf(r.addr)], b.Programs[program] = new(pin.Server), r.version
	}
	b.watch = newWatch(b)
	if err := b.checkReserved(ctx); err != nil {
		return err
	}
	if err := b.Open(ctx, b.handler()); err != nil {
		return err
	}
	if to, err := netip.ParseAddrPort(b.to.Addr); err == nil && b.isOwn(b.to.Provider, to, netip.Addr{}) {
		// A run that has ended already withdraws from rpcbind and closes the listeners.
		ended, cancel := context.WithCancel(ctx)
		cancel()
		return errors.Join(fmt.Errorf("--to %v: %w", b.to, errOwnAddress), b.run(ended))
	}
	return nil
}

// run serves until ctx ends or a listener fails.
func (b *bridge) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() { service.Every(ctx, b.Tick, b.watch.checkCalls) })
	if b.probe {
		watching.Go(func() { b.watch.probeUntil(ctx) })
	}
	err := b.Run(ctx)
	cancel()
	watching.Wait()
	for _, g := range b.gateways {
		_ = g.Close() // A gateway has no error to give.
	}
	return err
}
