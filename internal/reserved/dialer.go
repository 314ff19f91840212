package reserved

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/pin"
)

// maxFreed is how many ports of closed connections a Dialer remembers.
const maxFreed = 64

// A Dialer makes a client's TCP connections to one server. It keeps to the first
// of a name's addresses that answers. And like Linux's client it connects again from
// the port of a connection that it has lost, because a server's reply cache knows
// a repeated call only from the same port.
//
// The zero value dials from any port. A Dialer is safe for concurrent use.
type Dialer struct {
	// Source is the local address, or the zero Addr for the route's.
	Source netip.Addr

	// First dials when there is no port to use again: [Dial], [Prefer], or
	// [DialAny], which is the default.
	First func(ctx context.Context, source netip.Addr, addr string) (net.Conn, error)

	server pin.Server

	mu    sync.Mutex
	freed []uint16 // oldest first
}

// Dial connects to addr.
func (d *Dialer) Dial(ctx context.Context, addr string) (net.Conn, error) {
	return pin.Dial(&d.server, addr, func(addr string) (net.Conn, netip.Addr, error) {
		conn, err := d.dial(ctx, addr)
		tcp, ok := conn.(*net.TCPConn)
		if !ok {
			return conn, netip.Addr{}, err
		}
		return &Conn{TCPConn: tcp, dialer: d}, tcp.RemoteAddr().(*net.TCPAddr).AddrPort().Addr(), nil
	})
}

func (d *Dialer) dial(ctx context.Context, addr string) (net.Conn, error) {
	for port := d.take(); port != 0; port = d.take() {
		conn, err := dialFrom(ctx, netip.AddrPortFrom(d.Source, port), addr)
		if errors.Is(err, errPortTaken) {
			continue
		}
		if err != nil {
			d.free(port) // The server may be restarting, so the next attempt needs it.
		}
		return conn, err
	}
	if d.First != nil {
		return d.First(ctx, d.Source, addr)
	}
	return DialAny(ctx, d.Source, addr)
}

// take returns the port that was freed last, or 0.
func (d *Dialer) take() (port uint16) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if last := len(d.freed) - 1; last >= 0 {
		port, d.freed = d.freed[last], d.freed[:last]
	}
	return port
}

func (d *Dialer) free(port uint16) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.freed) == maxFreed {
		d.freed = slices.Delete(d.freed, 0, 1)
	}
	d.freed = append(d.freed, port)
}

// A Conn is a connection of a Dialer, to which Close gives its port back.
type Conn struct {
	*net.TCPConn
	dialer *Dialer
}

// Close resets the connection, which spares its port the wait in TIME_WAIT.
func (c *Conn) Close() error {
	_ = c.SetLinger(0) // If this fails, the next connection takes another port.
	port := c.LocalAddr().(*net.TCPAddr).AddrPort().Port()
	err := c.TCPConn.Close()
	if err == nil {
		c.dialer.free(port)
	}
	return err
}
