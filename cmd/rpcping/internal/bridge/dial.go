package bridge

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/service"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/pin"
	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
)

var errOwnAddress = errors.New("the bridge itself listens there, so each call would come back to it")

// dial makes a TCP connection that carries clients' calls.
func (b *bridge) dial(ctx context.Context, addr string) (net.Conn, error) {
	if b.reservedPort {
		return b.dialBy(ctx, addr, reserved.Dial)
	}
	return b.dialPlain(ctx, addr)
}

// dialPlain is dial for the bridge's own calls, which need none of the few reserved ports.
func (b *bridge) dialPlain(ctx context.Context, addr string) (net.Conn, error) {
	return b.dialBy(ctx, addr, reserved.DialAny)
}

// dialBy connects to the server's host or a route's. Once an address of that host
// has answered, every connection to any of its ports goes there, so no client is ever
// moved to another server. It refuses a connection to one of the bridge's own
// listeners, to which a host name or an answer of rpcbind's can lead.
func (b *bridge) dialBy(ctx context.Context, addr string, dial func(context.Context, netip.Addr, string) (net.Conn, error)) (net.Conn, error) {
	host := hostOf(addr)
	if b.to.IsRDMA() && host == hostOf(b.to.Addr) {
		server, err := b.rdmaServer(ctx)
		if err != nil {
			return nil, err
		}
		b.hosts[host].Answered(addr, server.Addr())
	}
	return pin.Dial(b.hosts[host], addr, func(addr string) (net.Conn, netip.Addr, error) {
		conn, err := b.unlessOwn(dial(ctx, b.source, addr))
		if err != nil {
			return nil, netip.Addr{}, err
		}
		return conn, address.Of(conn.RemoteAddr()).Addr(), nil
	})
}

// rdmaServer returns the address of the RDMA server that the gateway keeps to. If --to
// has a name and the gateway has not yet connected, it makes it do so.
func (b *bridge) rdmaServer(ctx context.Context) (netip.AddrPort, error) {
	if addr, err := netip.ParseAddrPort(b.toRDMA.RemoteAddr()); err == nil {
		return addr, nil
	}
	conn, err := b.toRDMA.Dial(ctx)
	if err != nil {
		return netip.AddrPort{}, err
	}
	defer conn.Close()
	return netip.ParseAddrPort(b.toRDMA.RemoteAddr())
}

func (b *bridge) unlessOwn(conn net.Conn, err error) (net.Conn, error) {
	if err == nil && b.isOwn(nil, address.Of(conn.RemoteAddr()), address.Of(conn.LocalAddr()).Addr()) {
		return nil, errors.Join(fmt.Errorf("%v: %w", conn.RemoteAddr(), errOwnAddress), conn.Close())
	}
	return conn, err
}

// isOwn reports whether a listener of the bridge has addr, on provider p or, if
// that is nil, on TCP. local is an address of this host's, if one is known.
func (b *bridge) isOwn(p verbs.Provider, addr netip.AddrPort, local netip.Addr) bool {
	onThisHost := addr.Addr().IsLoopback() || addr.Addr() == local || addr.Addr() == b.source
	return slices.ContainsFunc(b.Listeners, func(l service.Listener) bool {
		sameKind := p == nil && l.Provider == nil || p != nil && l.Provider != nil && p.Name() == l.Provider.Name()
		return sameKind && (l.Bound == addr || l.Bound.Port() == addr.Port() && l.Bound.Addr().IsUnspecified() && onThisHost)
	})
}

// dialMountd connects to MOUNT at the port that the server's rpcbind gives. It
// asks each time: mounts are rare, and mountd may have another port after a restart.
func (b *bridge) dialMountd(ctx context.Context, host string) (net.Conn, error) {
	finder := rpcbind.Client{Addr: net.JoinHostPort(host, b.RpcbindPort), Dial: b.dialPlain}
	port, err := finder.Lookup(ctx, "tcp", cli.MountProgram, 3)
	if err != nil {
		return nil, fmt.Errorf("finding the server's MOUNT, which --route mount=HOST:PORT can name instead: %w", err)
	}
	return b.dial(ctx, net.JoinHostPort(host, strconv.Itoa(int(port))))
}

// checkReserved fails at the start if no connection could ever be made. A
// server that is down is no such case.
func (b *bridge) checkReserved(ctx context.Context) error {
	if !b.reservedPort {
		return nil
	}
	addr := b.to.Addr
	if b.to.Provider != nil {
		addr = net.JoinHostPort(hostOf(addr), "111")
		for _, r := range b.routes {
			addr = r.addr
		}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	conn, err := reserved.Dial(ctx, b.source, addr)
	if errors.Is(err, reserved.ErrNoPort) {
		return fmt.Errorf("--reserved-port: %w", err)
	}
	if err != nil {
		return nil
	}
	return conn.Close()
}

// serverHolds reports whether the server is on loopback and listens on port. Such a
// server may have registered a port of its own for MOUNT, and clients then come to
// that port at the bridge's address. The bridge takes the port only while the server
// is seen to hold it, or the server could not get it back.
func (b *bridge) serverHolds(ctx context.Context, port uint16) bool {
	conn, err := b.dialPlain(ctx, net.JoinHostPort(hostOf(b.to.Addr), strconv.Itoa(int(port))))
	if err != nil {
		return false
	}
	defer conn.Close()
	return address.Of(conn.RemoteAddr()).Addr().IsLoopback()
}

func hostOf(addr string) string {
	host, _, _ := net.SplitHostPort(addr) // If it is malformed, so is the dial.
	return host
}
