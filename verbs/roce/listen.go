package roce

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A listener is one service port on one or more NICs.
type listener struct {
	provider *Provider
	info     verbs.Info
	nics     []*nic
	ready    chan struct{} // holds a token if waiting may not be empty, or a NIC has failed
	done     chan struct{}

	mu      sync.Mutex
	waiting []*request
	closed  bool
}

// Listen implements [verbs.Provider]. A wildcard stands for the addresses that
// the host has at the time, except link-local ones. Those on which UDP port 4791
// is taken are left out, and named in the listener's [verbs.Info.Note].
func (p *Provider) Listen(ctx context.Context, addr string) (verbs.Listener, error) {
	p = p.usable()
	host, port, err := splitAddr(addr)
	if err != nil {
		return nil, fmt.Errorf("roce: %w", err)
	}
	l := &listener{provider: p, ready: make(chan struct{}, 1), done: make(chan struct{})}
	local, err := l.open(ctx, host)
	if err == nil {
		port, err = l.claim(port)
	}
	if err != nil {
		l.release()
		return nil, fmt.Errorf("roce: listen on %s: %w", addr, err)
	}
	l.info.Provider, l.info.LocalAddr = p, netip.AddrPortFrom(local, port)
	return l, nil
}

// open acquires the NICs that host stands for, and returns its address.
func (l *listener) open(ctx context.Context, host string) (netip.Addr, error) {
	p := l.provider
	local, err := p.lookup(ctx, cmp.Or(host, "::"))
	if err = cmp.Or(p.invalid, err); err != nil {
		return local, err
	}
	addrs := []netip.Addr{local}
	if local.IsUnspecified() {
		if addrs, err = p.localAddrs(local.Is4()); err != nil {
			return local, err
		}
	}
	var taken []string
	first := errors.New("this host has no address that RoCE can use")
	for i, a := range addrs {
		n, err := p.acquire(a)
		if err == nil {
			l.nics = append(l.nics, n)
			continue
		}
		if taken = append(taken, a.String()); i == 0 {
			first = err
		}
	}
	if len(l.nics) == 0 {
		return local, first
	}
	if len(taken) > 0 {
		l.info.Note = fmt.Sprintf("not listening on %s, where UDP port %d cannot be had", strings.Join(taken, ", "), wire.Port)
	}
	return local, nil
}

func (p *Provider) localAddrs(onlyIPv4 bool) (addrs []netip.Addr, err error) {
	interfaces, err := p.network.Interfaces()
	for _, i := range interfaces {
		if a := i.Prefix.Addr(); usable(a) == nil && (a.Is4() || !onlyIPv4) && !slices.Contains(addrs, a) {
			addrs = append(addrs, a)
		}
	}
	return addrs, err
}

// claim takes port on all the listener's NICs, or for 0 a port that is free on all.
func (l *listener) claim(port uint16) (uint16, error) {
	nics.Lock() // against other claims
	defer nics.Unlock()
	const firstDynamic, dynamic = 49152, 16384
	start := l.provider.network.Random()
	for i := range uint32(dynamic) {
		try := cmp.Or(port, uint16(firstDynamic+(start+i)%dynamic))
		if !slices.ContainsFunc(l.nics, func(n *nic) bool { return n.listener(try) != nil }) {
			for _, n := range l.nics {
				n.setListener(try, l)
			}
			return try, nil
		}
		if port != 0 {
			break
		}
	}
	return 0, fmt.Errorf("%w by another listener in this process", syscall.EADDRINUSE)
}

func (n *nic) listener(port uint16) *listener {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.listeners[port]
}

func (n *nic) setListener(port uint16, l *listener) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listeners[port] = l; l == nil {
		delete(n.listeners, port)
	}
}

func (l *listener) release() {
	for _, n := range l.nics {
		n.release()
	}
}

func (l *listener) Info() verbs.Info { return l.info }

// offer queues r for Accept, or says why not.
func (l *listener) offer(r *request) (wire.Reason, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch cfg := &l.provider.cfg; {
	case l.closed:
		return wire.NoListener, false
	case len(l.waiting) >= cfg.MaxHandshakes:
		return wire.NoResources, false
	default:
		r.expiry = time.AfterFunc(cfg.HandshakeTimeout, func() {
			if l.withdraw(r) {
				r.refuse(wire.NoResources) // Linux matches a timeout only to a connection that has had a REP
			}
		})
	}
	l.waiting = append(l.waiting, r)
	l.signal()
	return 0, true
}

func (l *listener) signal() {
	select {
	case l.ready <- struct{}{}:
	default:
	}
}

// withdraw reports whether r was still waiting.
func (l *listener) withdraw(r *request) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.waiting, r)
	if i >= 0 {
		r.expiry.Stop()
		l.waiting = slices.Delete(l.waiting, i, i+1)
	}
	return i >= 0
}

func (l *listener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	for {
		if err := l.failure(); err != nil {
			l.signal() // for others who wait
			return nil, fmt.Errorf("roce: accept on %v: %w", l.info.LocalAddr, err)
		}
		select {
		case <-l.done:
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-l.ready:
		}
		if r := l.take(); r != nil {
			return r, nil
		}
	}
}

// failure says why the listener takes no more requests, or is nil.
func (l *listener) failure() error {
	var err error
	for _, n := range l.nics {
		err = cmp.Or(err, n.failure())
	}
	select {
	case <-l.done:
		return net.ErrClosed
	default:
		return err
	}
}

func (l *listener) take() *request {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.waiting) == 0 {
		return nil
	}
	r := l.waiting[0]
	if l.waiting = slices.Delete(l.waiting, 0, 1); len(l.waiting) > 0 {
		l.signal()
	}
	r.expiry.Stop()
	r.nic.retain() // for Open or Reject
	return r
}

func (l *listener) Close() error {
	l.mu.Lock()
	waiting, closed := l.waiting, l.closed
	l.waiting, l.closed = nil, true
	l.mu.Unlock()
	if closed {
		return nil
	}
	close(l.done)
	for _, n := range l.nics {
		n.setListener(l.info.LocalAddr.Port(), nil)
	}
	for _, r := range waiting {
		r.expiry.Stop()
		r.refuse(wire.Consumer)
	}
	l.release()
	return nil
}
