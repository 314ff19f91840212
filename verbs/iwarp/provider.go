// Package iwarp is a verbs provider that speaks iWARP on an ordinary TCP
// socket: MPA (RFC 5044 and RFC 6581), DDP (RFC 5041) and RDMAP (RFC 5040). It
// needs no device, privilege or cgo, and talks to Linux's siw.
//
// Between two ends that run this package, it can also run inside TLS, or on any
// other stream. See [Config.TLS] and [Config.Network].
//
// iWARP has no immediate data, atomics or datagrams, and never repeats a Send:
// one that finds no Receive ends the connection. A Send or Write completes once
// TCP has taken it, which does not prove that it arrived. If the peer refuses
// it, [verbs.QP.Err] gives the peer's reason.
package iwarp

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/internal/tlsconf"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/backlog"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

// Config holds a provider's settings. The zero value gives the defaults.
type Config struct {
	// Source is the local address to dial from. By default the system chooses.
	Source netip.Addr

	// CRC asks for a CRC-32C on every frame. It is used in both directions if
	// either side asks. By default only TCP's checksum guards the data.
	CRC bool

	// NoPolling makes a reader sleep as soon as its socket is empty. By default
	// it polls for up to 100 µs while traffic is brisk and a core is spare.
	NoPolling bool

	// SocketBuffer is the size in bytes of each socket's send buffer and of its
	// receive buffer. By default the system tunes them.
	SocketBuffer int

	// SegmentSize is the most payload bytes in one frame, from 64 to 64,704. It
	// is rounded down to a multiple of 4. By default each frame is fitted to one
	// TCP segment, as cards need, and is of the largest size only if the peer
	// runs this package too. Frames of any size are received.
	SegmentSize int

	// Revision is the MPA revision to dial with: 1, or by default 2. Listeners
	// take both. Revision 1 does not exchange Read depths, so knfsd refuses it,
	// and [verbs.Info.Peer] says 1 for each.
	Revision int

	// HandshakeTimeout bounds Connect, a listener's wait for the request on a new
	// TCP connection, and the request's wait for Accept. The default is 10 s.
	HandshakeTimeout time.Duration

	// MaxHandshakes bounds the connections that a listener holds and has not
	// handed out. At the limit, the one that has been silent longest makes
	// room. The default is 16,384, or half of the process's limit on descriptors
	// if that is less.
	MaxHandshakes int

	// DeadPeerTimeout is roughly how long a peer may fail to answer TCP before
	// its connection ends. The default is 30 s.
	DeadPeerTimeout time.Duration

	// TLS, if set, puts every connection inside TLS 1.3, which protects the keys
	// and the headers as well as the data. No standard has that, so the peer must run
	// this package too. A peer without TLS is refused: nothing falls back. A listener
	// needs a certificate. NextProtos and MinVersion are ignored.
	TLS *tls.Config

	// Network, if set, makes the streams in place of TCP. Source, SocketBuffer
	// and DeadPeerTimeout then do not apply, and frames are of the largest size.
	Network Network
}

// A Network makes reliable streams of bytes, whose deadlines must work. Addresses
// are "host:port", and those of its connections must print as an IP address and a port.
type Network interface {
	// Name becomes the provider's name.
	Name() string

	// Dial's error should match [verbs.ErrRefused] if nothing listens on addr.
	Dial(ctx context.Context, addr string) (net.Conn, error)

	Listen(ctx context.Context, addr string) (net.Listener, error)
}

// complete checks c and fills in the defaults.
func (c *Config) complete() error {
	switch {
	case c.Revision < 0 || c.Revision > 2:
		return fmt.Errorf("iwarp: Config.Revision is %d; MPA has revisions 1 and 2", c.Revision)
	case c.SegmentSize != 0 && (c.SegmentSize < minSegment || c.SegmentSize > maxSegment):
		return fmt.Errorf("iwarp: Config.SegmentSize is %d; it must be from %d to %d", c.SegmentSize, minSegment, maxSegment)
	case c.SocketBuffer < 0 || c.SocketBuffer > 1<<30:
		return fmt.Errorf("iwarp: Config.SocketBuffer is %d; it must be from 0 to 1 GiB", c.SocketBuffer)
	case c.MaxHandshakes < 0 || c.HandshakeTimeout < 0 || c.DeadPeerTimeout < 0:
		return errors.New("iwarp: Config.MaxHandshakes, HandshakeTimeout and DeadPeerTimeout must not be negative")
	case c.TLS != nil && c.TLS.MaxVersion != 0 && c.TLS.MaxVersion < tls.VersionTLS13:
		return errors.New("iwarp: Config.TLS.MaxVersion is below TLS 1.3, which is the only version in use")
	}
	if c.TLS != nil {
		c.TLS = tlsconf.Own(c.TLS, alpn)
	}
	c.Revision = cmp.Or(c.Revision, 2)
	c.SegmentSize &^= 3
	c.HandshakeTimeout = cmp.Or(c.HandshakeTimeout, backlog.DefaultMaxAge)
	c.MaxHandshakes = cmp.Or(c.MaxHandshakes, max(min(backlog.DefaultLimit, descriptorLimit()/2), 1))
	c.DeadPeerTimeout = cmp.Or(c.DeadPeerTimeout, 30*time.Second)
	return nil
}

// A Provider implements [verbs.Provider]. It holds only settings, so it needs
// no closing, and is safe for concurrent use. Its zero value has the defaults.
type Provider struct {
	cfg       Config
	cfgErr    error
	newSocket func(conn net.Conn, noPolling bool) sock.Socket
	mapperOf  func(netip.Addr) (netip.AddrPort, bool)
}

// New returns a provider. cfg may be nil, and is not kept. Resolve and Listen
// report a setting that is out of range.
func New(cfg *Config) *Provider {
	p := &Provider{newSocket: sock.New, mapperOf: mapperOf}
	if cfg != nil {
		p.cfg = *cfg
	}
	p.cfgErr = p.cfg.complete()
	return p
}

// usable returns p, or for the zero Provider one with the defaults.
func (p *Provider) usable() *Provider {
	if p.newSocket == nil {
		return New(nil)
	}
	return p
}

// Name returns "iwarp", or the name of [Config.Network].
func (p *Provider) Name() string {
	if p.cfg.Network != nil {
		return p.cfg.Network.Name()
	}
	return "iwarp"
}

// plainTCP reports whether the peer may be a card or Linux's siw.
func (c *Config) plainTCP() bool { return c.TLS == nil && c.Network == nil }

// Alloc implements [verbs.Allocator] on Go's heap: any memory is as fast.
func (p *Provider) Alloc(size int) ([]byte, error) { return soft.Alloc(size) }

// Free implements [verbs.Allocator], and does nothing.
func (p *Provider) Free([]byte) {}

// Resolve makes the TCP connection, and leaves TLS and MPA to the queue pair's Connect.
// If the port is closed, it asks the host's port mapper, iwpmd, whether a card
// listens on another. If none does, the error matches [verbs.ErrRefused].
func (p *Provider) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	p = p.usable()
	if p.cfgErr != nil {
		return nil, p.cfgErr
	}
	host, _, _ := net.SplitHostPort(addr) // The dial reports a bad address.
	began := time.Now()
	conn, err := p.dial(ctx, addr)
	note := ""
	if op, ok := errors.AsType[*net.OpError](err); ok && errors.Is(err, errConnRefused) && p.cfg.plainTCP() {
		to := address.Of(op.Addr)
		if port := p.askMapper(ctx, to, time.Since(began)); port != 0 && port != to.Port() {
			note = fmt.Sprintf("the peer's port mapper has moved port %d to %d", to.Port(), port)
			addr = fmt.Sprintf("%s (%s)", addr, note)
			conn, err = p.dial(ctx, netip.AddrPortFrom(to.Addr(), port).String())
		}
	}
	switch {
	case errors.Is(err, errConnRefused):
		err = fmt.Errorf("%w: nothing listens on that TCP port", verbs.ErrRefused)
	case errors.Is(err, os.ErrDeadlineExceeded): // the socket saw ctx's deadline before ctx did
		err = context.DeadlineExceeded
	}
	if err != nil {
		return nil, &verbs.OpError{Provider: p.Name(), Op: "dial", Addr: addr, Err: bare(err)}
	}
	q := p.newQP(conn, conn, cfg, nil)
	q.Attr.Note, q.serverName = note, cmp.Or(cfg.ServerName, host)
	return q, nil
}

func (p *Provider) dial(ctx context.Context, addr string) (net.Conn, error) {
	if p.cfg.Network != nil {
		return p.cfg.Network.Dial(ctx, addr)
	}
	d := net.Dialer{KeepAliveConfig: p.keepAlive(), Control: p.control}
	if p.cfg.Source.IsValid() {
		d.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(p.cfg.Source, 0))
	}
	return d.DialContext(ctx, "tcp", addr)
}

func (p *Provider) listen(ctx context.Context, addr string) (net.Listener, error) {
	if p.cfg.Network != nil {
		return p.cfg.Network.Listen(ctx, addr)
	}
	lc := net.ListenConfig{KeepAliveConfig: p.keepAlive(), Control: p.control}
	lc.SetMultipathTCP(false)
	return lc.Listen(ctx, "tcp", addr)
}

func (p *Provider) keepAlive() net.KeepAliveConfig {
	const probes = 3
	interval := max(p.cfg.DeadPeerTimeout/(2*probes), time.Second)
	return net.KeepAliveConfig{Enable: true, Idle: max(p.cfg.DeadPeerTimeout/2, time.Second), Interval: interval, Count: probes}
}

// control sets the options that must precede TCP's handshake. Accepted sockets
// inherit them from the listening one.
func (p *Provider) control(_, _ string, c syscall.RawConn) error {
	var optErr error
	err := c.Control(func(fd uintptr) { optErr = setOptions(fd, &p.cfg) })
	return cmp.Or(err, optErr)
}

// bare strips the operation and the addresses that package net adds to an error.
func bare(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	return err
}
