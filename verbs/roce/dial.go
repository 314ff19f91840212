package roce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/dial"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// Resolve implements [verbs.Provider]. For a host with one address, it opens the
// socket but sends nothing. For a name with several, it first finds one that
// answers, as Probe does, and lists the others in [verbs.Info.OtherAddrs].
// It prefers the family of [Config.Source], or else IPv4.
func (p *Provider) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	p = p.usable()
	host, port, err := splitAddr(addr)
	if err != nil {
		return nil, fmt.Errorf("roce: %w", err)
	}
	qp, err := p.resolve(ctx, host, port, cfg)
	if err != nil {
		return nil, &verbs.OpError{Provider: "roce", Op: "dial", Addr: addr, Err: err}
	}
	return qp, nil
}

func (p *Provider) resolve(ctx context.Context, host string, port uint16, cfg verbs.QPConfig) (verbs.QP, error) {
	hosts, err := p.lookup(ctx, cmp.Or(host, "0.0.0.0"))
	if err != nil {
		return nil, err
	}
	if len(hosts) > 1 {
		i, err := p.probeAll(ctx, hosts)
		if err != nil {
			return nil, err
		}
		hosts = slices.Concat(hosts[i:], hosts[:i])
	}
	var addrs []netip.AddrPort
	for _, a := range hosts {
		addrs = append(addrs, netip.AddrPortFrom(a, port))
	}
	return dial.Each(ctx, addrs, func(_ context.Context, to netip.AddrPort) (verbs.QP, error) {
		n, peer, mtu, err := p.route(to.Addr())
		if err != nil {
			return nil, err
		}
		const firstEphemeral = 32768
		from := uint16(firstEphemeral + p.network.Random()%28000)
		return p.newQP(n, cfg, from, netip.AddrPortFrom(peer, port), mtu), nil
	}, nil)
}

func splitAddr(addr string) (host string, port uint16, err error) {
	host, digits, err := net.SplitHostPort(addr)
	if err != nil {
		return "", 0, err
	}
	n, err := strconv.ParseUint(digits, 10, 16)
	if err != nil {
		return "", 0, fmt.Errorf("address %q: the port must be a number up to 65535", addr)
	}
	return host, uint16(n), nil
}

// lookup returns the addresses of host, of which there is at least one.
func (p *Provider) lookup(ctx context.Context, host string) ([]netip.Addr, error) {
	if err := cmp.Or(p.invalid, ctx.Err()); err != nil {
		return nil, err
	}
	if a, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{a.Unmap()}, nil
	}
	list, err := p.network.Lookup(ctx, host)
	for i := range list {
		list[i] = list[i].Unmap()
	}
	return dial.Prefer(list, func(a netip.Addr) bool { return a.Is6() == p.cfg.Source.Is6() }), err
}

// usable says why RoCE packets cannot go to or from a.
func usable(a netip.Addr) error {
	switch {
	case !a.IsValid() || a.IsUnspecified() || a.IsMulticast():
		return fmt.Errorf("%v is not the address of one host", a)
	case a.Is6() && (a.IsLinkLocalUnicast() || a.Zone() != ""):
		return fmt.Errorf("%w: %v is link-local; use a global or unique local IPv6 address", errors.ErrUnsupported, a)
	}
	return nil
}

// route finds the way to host. The caller must release the NIC.
func (p *Provider) route(host netip.Addr) (n *nic, peer netip.Addr, mtu int, err error) {
	peer, source := host, p.cfg.Source
	if peer.IsUnspecified() { // this machine, as in package net
		peer = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		if source.Is6() {
			peer = netip.IPv6Loopback()
		}
	}
	if err = usable(peer); err != nil {
		return nil, peer, 0, err
	}
	if source.IsValid() && source.Is4() != peer.Is4() {
		return nil, peer, 0, fmt.Errorf("the source address %v is not of the same IP version as %v", source, peer)
	}
	local, link, err := p.network.Route(source, peer)
	if source.IsValid() && (errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EINVAL)) {
		err = fmt.Errorf("the source address %v is not one from which this host can reach %v: %w", source, peer, err)
	}
	if err == nil {
		mtu, err = p.pathMTU(link)
	}
	switch {
	case err != nil:
	case !source.IsValid() && peer.Is4() && peer.IsLoopback():
		n, err = p.acquireSpare()
	default:
		n, err = p.acquire(local)
	}
	return n, peer, mtu, err
}

// Probe reports whether a RoCE connection manager answers at addr, a host with
// or without a port. It returns nil if one does, on any of the host's addresses,
// whatever listens there. It asks to end a connection that does not exist, which changes nothing.
func (p *Provider) Probe(ctx context.Context, addr string) error {
	p = p.usable()
	host, _, err := net.SplitHostPort(addr)
	if err != nil {
		host = addr
	}
	hosts, err := p.lookup(ctx, cmp.Or(host, "0.0.0.0"))
	if err == nil {
		_, err = p.probeAll(ctx, hosts)
	}
	if err != nil {
		return &verbs.OpError{Provider: "roce", Op: "probe", Addr: addr, Err: err}
	}
	return nil
}

// probeAll returns the index of the first of hosts to answer.
func (p *Provider) probeAll(ctx context.Context, hosts []netip.Addr) (int, error) {
	return dial.Race(ctx, len(hosts), func(ctx context.Context, i int) error { return p.probe(ctx, hosts[i]) })
}

// A probe waits for a DREP.
type probe struct {
	peer   netip.Addr
	result chan error
}

func (p *probe) host() netip.Addr { return p.peer }

func (p *probe) handleCM(m *wire.Message) bool {
	if m.Kind == wire.DREP {
		p.finish(nil)
	}
	return m.Kind == wire.DREP
}

func (p *probe) undeliverable(err error) { p.finish(unreachable(p.peer, err)) }

func (p *probe) finish(err error) {
	select {
	case p.result <- err:
	default:
	}
}

func (p *Provider) probe(ctx context.Context, host netip.Addr) (err error) {
	n, peer, _, err := p.route(host)
	if err != nil {
		return err
	}
	defer n.release()
	defer func() { err = n.blameCard(err) }()
	waiter := &probe{peer, make(chan error, 1)}
	id := n.addParty(waiter)
	defer n.removeParty(id)
	if err := n.failure(); err != nil {
		return err
	}
	limit := time.NewTimer(p.cfg.ConnectTimeout)
	defer limit.Stop()
	for interval := firstCMInterval; ; interval = min(2*interval, maxCMInterval) {
		// No connection has queue pair 0, whatever its IDs are.
		n.sendCM(peer, p.cfg.TrafficClass, &wire.Message{Kind: wire.DREQ, Transaction: uint64(id), LocalID: id})
		select {
		case err := <-waiter.result:
			return err
		case <-ctx.Done():
			return ctx.Err()
		case <-limit.C:
			return silence(peer, p.cfg.ConnectTimeout)
		case <-time.After(interval):
		}
	}
}
