// Package memlink is a verbs provider with no wire: both ends of every
// connection are in this process. It has every opcode and unreliable
// datagrams, checks keys as the other providers do, and allocates nothing per
// request. It is meant for tests, and works inside a [testing/synctest] bubble
// if the Provider is used in that bubble alone.
//
// One goroutine carries out the requests of both ends of a connection and runs
// their handlers, so a handler that blocks stalls both ends.
package memlink

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

// A Provider is one private network, on which Listen and Resolve meet by
// "host:port". Every IP address is local to it. A host name stands for an
// address of the Provider's choosing, and is never looked up.
type Provider struct {
	mu        sync.Mutex
	hosts     map[string]netip.Addr
	listeners map[netip.AddrPort]*listener
	datagrams map[verbs.Destination]*datagramQP
	lastPort  uint16
	lastQPN   uint32
}

var _ verbs.DatagramProvider = (*Provider)(nil)

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// New returns an empty network.
func New() *Provider { return new(Provider) }

// Name returns "memlink".
func (*Provider) Name() string { return "memlink" }

// Alloc implements [verbs.Allocator]. Any other memory is as fast.
func (*Provider) Alloc(size int) ([]byte, error) { return soft.Alloc(size) }

// Free implements [verbs.Allocator].
func (*Provider) Free([]byte) {}

// Resolve implements [verbs.Provider]. If nothing listens on addr, it is the
// queue pair's Connect that fails, with [verbs.ErrRefused].
func (p *Provider) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	remote, err := p.parse(addr)
	if err != nil {
		return nil, err
	}
	if remote.Addr().IsUnspecified() {
		remote = netip.AddrPortFrom(localhost, remote.Port())
	}
	return p.newQP(netip.AddrPortFrom(remote.Addr(), p.nextPort()), remote, cfg), nil
}

// parse turns "host:port" into an address, with 0.0.0.0 for every wildcard.
// The caller holds mu.
func (p *Provider) parse(addr string) (netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(addr)
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("memlink: %w", err)
	}
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return netip.AddrPort{}, fmt.Errorf("memlink: address %q: the port must be a number up to 65535", addr)
	}
	ip, err := netip.ParseAddr(host)
	switch {
	case host == "" || ip.IsUnspecified():
		ip = netip.IPv4Unspecified()
	case host == "localhost":
		ip = localhost
	case err != nil:
		ip = p.named(host)
	}
	return netip.AddrPortFrom(ip.Unmap(), uint16(port)), nil
}

// named returns the address of a host name, from the reserved 240.0.0.0/8.
func (p *Provider) named(host string) netip.Addr {
	ip, ok := p.hosts[host]
	if !ok {
		if p.hosts == nil {
			p.hosts = make(map[string]netip.Addr)
		}
		n := len(p.hosts) + 1
		ip = netip.AddrFrom4([4]byte{240, byte(n >> 16), byte(n >> 8), byte(n)})
		p.hosts[host] = ip
	}
	return ip
}

const ephemeralPorts = 1 << 15

// nextPort cycles through the upper half of the ports. The caller holds mu.
func (p *Provider) nextPort() uint16 {
	p.lastPort++
	return p.lastPort | ephemeralPorts
}
