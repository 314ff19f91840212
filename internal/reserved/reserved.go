// Package reserved chooses the ports that RPC over TCP is dialled from: one below
// 1024, which many NFS servers take as the sign that root sent the call, and after a
// loss the same one again.
package reserved

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"syscall"
)

// The range that Linux's own client uses, clear of the well-known services.
const (
	lowest  = 665
	highest = 1023
)

// ErrNoPort says that this process may not have a reserved port, or that none is free.
var ErrNoPort = errors.New("cannot get a reserved port")

// Dial connects to addr from a reserved port of source, which may be the zero Addr.
func Dial(ctx context.Context, source netip.Addr, addr string) (net.Conn, error) {
	const count = highest - lowest + 1
	first := rand.IntN(count)
	for i := range count {
		conn, err := dialFrom(ctx, netip.AddrPortFrom(source, uint16(lowest+(first+i)%count)), addr)
		if !errors.Is(err, errPortTaken) {
			return conn, err
		}
	}
	return nil, fmt.Errorf("%w: all from %d to %d are in use", ErrNoPort, lowest, highest)
}

var errPortTaken = errors.New("the port is in use")

// dialFrom connects to addr from one port.
func dialFrom(ctx context.Context, from netip.AddrPort, addr string) (net.Conn, error) {
	d := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(from)}
	conn, err := d.DialContext(ctx, "tcp", addr)
	sys, ok := errors.AsType[*os.SyscallError](err)
	switch {
	case !ok || sys.Syscall != "bind":
		return conn, err
	case errors.Is(err, syscall.EADDRINUSE) || from.Port() > highest:
		return nil, errPortTaken
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("%w: that needs root or CAP_NET_BIND_SERVICE", ErrNoPort)
	}
	return nil, fmt.Errorf("%w: %w", ErrNoPort, err)
}

// Prefer is Dial, but takes any port if it cannot have a reserved one.
func Prefer(ctx context.Context, source netip.Addr, addr string) (net.Conn, error) {
	conn, err := Dial(ctx, source, addr)
	if errors.Is(err, ErrNoPort) {
		return DialAny(ctx, source, addr)
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // This spares a scarce port its TIME_WAIT, where it works.
	}
	return conn, err
}

// DialAny connects to addr from any port of source, which may be the zero Addr.
func DialAny(ctx context.Context, source netip.Addr, addr string) (net.Conn, error) {
	d := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))}
	return d.DialContext(ctx, "tcp", addr)
}
