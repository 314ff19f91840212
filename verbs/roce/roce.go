// Package roce is a RoCEv2 provider on a UDP socket. It needs Linux, but no
// device, cgo or privilege. It is tested against Linux's rxe, and has not met a
// RoCE NIC.
//
// RoCE packets always go to UDP port 4791, so a process that uses an IP address
// for RoCE has that address to itself. Within the process, all providers,
// listeners and queue pairs on one address share one socket and one goroutine,
// which go away with the last of them. The port in an address such as
// "192.0.2.2:20049" is a service number of the connection manager.
//
// Off loopback, connections send from up to 16 other UDP ports, so that switches
// spread them over their links. One that gets no answer that way, as behind a stateful
// firewall, falls back to port 4791. The last user of an address waits up to 250 ms for
// the answers to its disconnect requests. A datagram is never repeated or paced.
package roce

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/backlog"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/congestion"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// Config holds a provider's settings. The zero value gives the defaults.
type Config struct {
	// Source is the local address to dial from. By default it is the one that
	// the route gives, or for a destination in 127.0.0.0/8 a free address in
	// that range, so that two processes on one machine can talk.
	Source netip.Addr

	// ReceiveBuffer is the socket's receive buffer in bytes: 4 MiB by default,
	// and at most net.core.rmem_max. Bulk transfers are paced to fit it. The
	// first user of an address decides for the others in the process.
	ReceiveBuffer int

	// NoPolling makes the socket's reader sleep whenever it has nothing to do.
	// By default it first polls for up to 100 µs while packets come that fast
	// and a core is spare. The first user of an address decides.
	NoPolling bool

	// NoGSO sends packets one by one. Set it for a NIC whose segmentation
	// offload does not number the IPv4 identification from 0, or for a capture.
	NoGSO bool

	// MTU is the most data in a packet: 256, 512, 1024, 2048 or 4096. By
	// default it is the largest that the route carries.
	MTU int

	// TrafficClass is the IP traffic class, which is the DSCP times four. Its
	// two ECN bits are ignored: a connection's packets are always ECN-capable.
	// If it is 0, a listener uses the dialler's.
	TrafficClass uint8

	// ACKTimeout is how long an acknowledgement may take before a repeat
	// counts as a retry: 67 ms by default. Repeats start sooner when round
	// trips are shorter. A NIC that accepts our connection uses it too.
	ACKTimeout time.Duration

	// RetryCount is how many retries without progress end a connection: 15 by
	// default, or none if negative. The wait doubles with each, up to 16 times
	// ACKTimeout, so by default a dead peer is given up after about 14 s.
	RetryCount int

	// ConnectTimeout is how long Connect and Probe keep asking a peer that
	// says nothing: 6 s by default.
	ConnectTimeout time.Duration

	// MaxHandshakes is how many requests may wait for a listener's Accept, 16,384
	// by default, and HandshakeTimeout for how long, 10 s by default. Requests
	// beyond either are rejected.
	MaxHandshakes    int
	HandshakeTimeout time.Duration
}

func (c Config) withDefaults() (Config, error) {
	c.Source = c.Source.Unmap()
	if c.Source.IsUnspecified() {
		c.Source = netip.Addr{}
	}
	c.ReceiveBuffer = min(cmp.Or(c.ReceiveBuffer, 4<<20), 1<<29)
	c.MTU = cmp.Or(c.MTU, wire.MaxMTU)
	c.ACKTimeout = cmp.Or(c.ACKTimeout, wire.Timeout(14).Duration())
	c.RetryCount = max(cmp.Or(c.RetryCount, 15), 0)
	c.ConnectTimeout = min(cmp.Or(c.ConnectTimeout, 6*time.Second), 24*time.Hour)
	c.MaxHandshakes = cmp.Or(c.MaxHandshakes, backlog.DefaultLimit)
	c.HandshakeTimeout = cmp.Or(c.HandshakeTimeout, backlog.DefaultMaxAge)
	switch {
	case c.MTU < wire.MinMTU || c.MTU > wire.MaxMTU || c.MTU&(c.MTU-1) != 0:
		return c, fmt.Errorf("the MTU is %d, and must be 256, 512, 1024, 2048 or 4096", c.MTU)
	case c.ReceiveBuffer < 0 || c.MaxHandshakes < 0:
		return c, errors.New("ReceiveBuffer and MaxHandshakes must not be negative")
	case c.ConnectTimeout < 0 || c.HandshakeTimeout < 0:
		return c, errors.New("ConnectTimeout and HandshakeTimeout must not be negative")
	case c.ACKTimeout < congestion.MinTimeout || c.ACKTimeout > time.Hour:
		return c, fmt.Errorf("ACKTimeout is %v, and must be from %v to an hour", c.ACKTimeout, congestion.MinTimeout)
	}
	return c, nil
}

// A Provider implements [verbs.DatagramProvider]. It holds no resources of its
// own, and is safe for concurrent use. Its zero value has the default settings.
type Provider struct {
	cfg     Config
	invalid error // what is wrong with cfg
	network packetio.Network
}

var _ verbs.DatagramProvider = (*Provider)(nil)

func init() {
	packetio.Attach = func(p verbs.Provider, n packetio.Network) { p.(*Provider).network = n }
}

// New returns a provider with a copy of cfg, which may be nil. A setting that
// is out of range is reported by the methods that would open a socket.
func New(cfg *Config) *Provider {
	p := &Provider{network: packetio.Host{}}
	p.cfg, p.invalid = cmp.Or(cfg, new(Config)).withDefaults()
	return p
}

// usable returns p, or for the zero Provider one with the defaults.
func (p *Provider) usable() *Provider {
	if p.network == nil {
		return New(nil)
	}
	return p
}

// Name returns "roce".
func (p *Provider) Name() string { return "roce" }

// Alloc returns size bytes of Go's heap. Any other memory is as fast.
func (p *Provider) Alloc(size int) ([]byte, error) { return soft.Alloc(size) }

// Free does nothing: the garbage collector frees what Alloc returns.
func (p *Provider) Free([]byte) {}

// pathMTU returns the most data that a packet may carry over a link.
func (p *Provider) pathMTU(link int) (int, error) {
	const headers = 96 // as Linux reckons them
	for mtu := p.cfg.MTU; mtu >= wire.MinMTU; mtu /= 2 {
		if mtu+headers <= link {
			return mtu, nil
		}
	}
	return 0, fmt.Errorf("the link's MTU is %d, and RoCE needs at least %d", link, wire.MinMTU+headers)
}
