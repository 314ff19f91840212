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
	queue    *backlog.Queue[*request]
	closing  atomic.Bool
	closed   chan struct{} // when the first Close has finished
	unwatch  func()        // if not nil, it stops the calls of follow

	mu    sync.Mutex // for these, once Listen has returned
	nics  []*nic
	taken []string // the addresses that were reported as left out
}

// Listen implements [verbs.Provider]. A wildcard stands for the addresses that
// the host has or comes to have, except link-local ones. Those on which UDP port 4791
// is taken are left out, and named in the listener's [verbs.Info.Note] or Warnings.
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
		port, err = l.claim(l.nics, port)
	}
	if err != nil {
		l.release()
		return nil, &verbs.OpError{Provider: "roce", Op: "listen", Addr: addr, Err: err}
	}
	l.info.Provider, l.info.LocalAddr = p, netip.AddrPortFrom(local, port)
	l.info.Warnings = l.queue.Warnings()
	if local.IsUnspecified() {
		if l.unwatch, err = p.network.Watch(l.follow); err != nil {
			l.queue.Warn(fmt.Errorf("roce: not listening on addresses that are added later: %w", err))
		}
		l.follow() // for what changed before the watch began
	}
	return l, nil
}

// follow brings a wildcard listener's NICs up to date with the host's addresses.
func (l *listener) follow() {
	p, port := l.provider, l.info.LocalAddr.Port()
	l.mu.Lock()
	defer l.mu.Unlock()
	addrs, err := p.localAddrs(l.info.LocalAddr.Addr().Is4())
	if err != nil {
		return
	}
	l.nics = slices.DeleteFunc(l.nics, func(n *nic) bool {
		gone := !slices.Contains(addrs, n.addr)
		if gone {
			n.setListener(port, nil)
			n.release()
		}
		return gone
	})
	for _, a := range addrs {
		if slices.ContainsFunc(l.nics, func(n *nic) bool { return n.addr == a }) {
			continue
		}
		// An IPv6 address cannot be had until it has proved unique, which is another change.
		err := l.join(a, port)
		if err != nil && !errors.Is(err, syscall.EADDRNOTAVAIL) && !slices.Contains(l.taken, a.String()) {
			l.taken = append(l.taken, a.String())
			l.queue.Warn(fmt.Errorf("roce: not listening on the new address %v: %w", a, err))
		}
	}
}

// join adds the NIC on addr to the listener.
func (l *listener) join(addr netip.Addr, port uint16) error {
	n, err := l.provider.acquire(addr)
	if err != nil {
		return err
	}
	if _, err := l.claim([]*nic{n}, port); err != nil {
		n.release()
		return err
	}
	l.nics = append(l.nics, n)
	return nil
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
	first := errors.New("this host has no address that RoCE can use")
	for i, a := range addrs {
		n, err := p.acquire(a)
		if err == nil {
			l.nics = append(l.nics, n)
			continue
		}
		l.taken = append(l.taken, a.String())
		if i == 0 {
			first = err
		}
	}
	if len(l.nics) == 0 {
		return local, first
	}
	if len(l.taken) > 0 {
		l.info.Note = fmt.Sprintf("not listening on %s, where UDP port %d cannot be had", strings.Join(l.taken, ", "), wire.Port)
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

// claims lets one listener at a time take a port.
var claims sync.Mutex

// claim takes port on all of those NICs, or for 0 a port that is free on all.
func (l *listener) claim(those []*nic, port uint16) (uint16, error) {
	claims.Lock()
	defer claims.Unlock()
	const firstDynamic, dynamic = 49152, 16384
	start := l.provider.network.Random()
	for i := range uint32(dynamic) {
		try := cmp.Or(port, uint16(firstDynamic+(start+i)%dynamic))
		if !slices.ContainsFunc(those, func(n *nic) bool { return n.listener(try) != nil }) {
			for _, n := range those {
				n.setListener(try, l)
				if err := n.failure(); err != nil { // before it knew of this listener
					l.queue.Fail(err)
				}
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
	if l.unwatch != nil {
		l.unwatch()
	}
	l.queue.Close(net.ErrClosed)
	for _, n := range l.nics {
		n.setListener(l.info.LocalAddr.Port(), nil)
	}
	l.release()
	return nil
}
