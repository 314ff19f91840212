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
	"sync/atomic"
	"syscall"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/backlog"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A listener is one service port on one or more NICs.
type listener struct {
	provider *Provider
	info     verbs.Info
	nics     []*nic
	queue    *backlog.Queue[*request]
	closing  atomic.Bool
	closed   chan struct{} // when the first Close has finished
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
	l := &listener{closed: make(chan struct{}), provider: p, queue: backlog.New(backlog.Config[*request]{
		Limit:  p.cfg.MaxHandshakes,
		MaxAge: p.cfg.HandshakeTimeout,
		Refuse: refuseWaiting,
		Taken:  func(r *request) { r.nic.retain() }, // for Open or Reject
	})}
	local, err := l.open(ctx, host)
	if err == nil {
		port, err = l.claim(port)
	}
	if err != nil {
		l.release()
		return nil, &verbs.OpError{Provider: "roce", Op: "listen", Addr: addr, Err: err}
	}
	l.info.Provider, l.info.LocalAddr = p, netip.AddrPortFrom(local, port)
	l.info.Warnings = l.queue.Warnings()
	return l, nil
}

// open acquires the NICs that host stands for, and returns its address.
func (l *listener) open(ctx context.Context, host string) (netip.Addr, error) {
	p := l.provider
	addrs, err := p.lookup(ctx, cmp.Or(host, "::"))
	if err != nil {
		return netip.Addr{}, err
	}
	local, addrs := addrs[0], addrs[:1]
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
		taken = append(taken, a.String())
		if i == 0 {
			first = err
		}
	}
	if len(l.nics) == 0 {
		return local, first
	}
	if len(taken) > 0 {
		l.info.Note = fmt.Sprintf("not listening on %s, where UDP port %d cannot be had", strings.Join(taken, ", "), wire.Port)
	}
	l.info.Note = strings.Trim(l.info.Note+"; "+cardNote(l.nics), "; ")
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
	switch err := l.queue.Offer(r); err {
	case nil:
		return 0, true
	case backlog.ErrFull:
		return wire.NoResources, false
	}
	return wire.NoListener, false
}

// refuseWaiting rejects a request that Accept never took.
func refuseWaiting(r *request, why error) {
	if why == backlog.ErrExpired {
		r.refuse(wire.NoResources) // Linux matches a timeout only to a connection that has had a REP
	} else {
		r.refuse(wire.Consumer)
	}
}

func (l *listener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	for _, n := range l.nics { // one may have failed before it knew of this listener
		if err := n.failure(); err != nil {
			l.queue.Fail(err)
		}
	}
	r, err := l.queue.Accept(ctx)
	switch err {
	case nil:
		return r, nil
	case ctx.Err():
		return nil, err
	}
	return nil, fmt.Errorf("roce: accept on %v: %w", l.info.LocalAddr, err)
}

func (l *listener) Close() error {
	// Not a sync.Once: the first Close may wait for a timer, and a second that waited
	// on a mutex meanwhile would stop the clock of a testing/synctest bubble.
	if l.closing.Swap(true) {
		<-l.closed
		return nil
	}
	defer close(l.closed)
	l.queue.Close(net.ErrClosed)
	for _, n := range l.nics {
		n.setListener(l.info.LocalAddr.Port(), nil)
	}
	l.release()
	return nil
}
