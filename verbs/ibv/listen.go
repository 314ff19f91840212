//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	backlog       = 1024             // requests that wait for Accept
	maxRequestAge = 10 * time.Second // and for how long
	portAttempts  = 8

	// After a failover, an address is listened on again at this interval, this often.
	rebindInterval = 100 * time.Millisecond
	rebindAttempts = 50
)

type listener struct {
	provider *Provider
	ready    chan struct{} // holds a token while queue may not be empty
	done     chan struct{} // closed once err is set

	bindMu sync.Mutex // held while ids changes
	ids    []*cmID    // one for each address family
	addr   netip.AddrPort
	info   verbs.Info

	mu    sync.Mutex
	queue []*request
	err   error
}

func (p *Provider) listen(ctx context.Context, addr string) (verbs.Listener, error) {
	if err := eachDevice(func(*C.struct_ibv_device) {}); err != nil {
		return nil, err
	}
	return eachAddress(ctx, addr, func(addr netip.AddrPort) (verbs.Listener, error) {
		l := &listener{provider: p, ready: make(chan struct{}, 1), done: make(chan struct{})}
		l.bindMu.Lock()
		err := l.bind(addr)
		// A free port of the connection manager may be taken in TCP or in IPv6.
		for try := 1; addr.Port() == 0 && errors.Is(err, syscall.EADDRINUSE) && try < portAttempts; try++ {
			err = l.bind(addr)
		}
		l.info = verbs.Info{Provider: p, LocalAddr: l.addr}
		l.bindMu.Unlock()
		if err != nil {
			l.stop(err)
			return nil, err
		}
		return l, nil
	})
}

// bind listens on addr. The IPv6 wildcard takes an ID for each family, because
// iWARP drivers cannot take IPv4 connections on an IPv6 one.
func (l *listener) bind(addr netip.AddrPort) error {
	both := addr.Addr() == netip.IPv6Unspecified()
	first := addr
	if both {
		first = netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port())
	}
	port, err := l.add(first)
	if err != nil {
		return err
	}
	l.addr = netip.AddrPortFrom(addr.Addr(), port)
	if both {
		if _, err := l.add(l.addr); err != nil && !errors.Is(err, syscall.EAFNOSUPPORT) {
			l.unbind()
			return err
		}
	}
	return nil
}

func (l *listener) add(addr netip.AddrPort) (port uint16, err error) {
	id, err := cm.newID(C.RDMA_PS_TCP)
	if err != nil {
		return 0, err
	}
	if err := l.listenOn(id, addr); err != nil {
		id.destroy()
		return 0, err
	}
	l.ids = append(l.ids, id)
	id.notify(func(cause error) { go l.lost(id, cause) })
	return id.localAddr().Port(), nil
}

func (l *listener) listenOn(id *cmID, addr netip.AddrPort) error {
	if err := setOption(id, C.RDMA_OPTION_ID_AFONLY, int32(1)); err != nil {
		return stepError("keep a listener to one address family", err)
	}
	if err := l.provider.setTrafficClass(id); err != nil {
		return err
	}
	if err := id.bind(addr); err != nil {
		return err
	}
	cm.mu.Lock()
	defer cm.mu.Unlock()
	id.onRequest = l.enqueue
	if rc, err := C.rdma_listen(id.c, backlog); rc != 0 {
		return stepError("listen on "+addr.String(), err)
	}
	return nil
}

func (l *listener) unbind() {
	for _, id := range l.ids {
		id.destroy()
	}
	l.ids = nil
}

// lost handles the end of one of the listener's IDs. An address that has moved
// within a bond is listened on again.
func (l *listener) lost(id *cmID, cause error) {
	l.bindMu.Lock()
	if !slices.Contains(l.ids, id) {
		cause = nil
	} else if errors.Is(cause, errAddrChange) {
		l.unbind()
		cause = l.rebind()
	}
	l.bindMu.Unlock()
	if cause != nil {
		l.stop(fmt.Errorf("no longer listening on %v: %w", l.info.LocalAddr, cause))
	}
}

// rebind listens on an address that has moved. The kernel moves its GID to the
// new port in the background, so for a moment the old port has it, or none.
func (l *listener) rebind() (err error) {
	for range rebindAttempts {
		select {
		case <-l.done:
			return nil
		case <-time.After(rebindInterval):
		}
		if err = l.bind(l.addr); err == nil {
			break
		}
	}
	return err
}

func (l *listener) enqueue(id *cmID, e cmEvent) {
	r := &request{provider: l.provider, id: id}
	r.info = verbs.Info{Provider: l.provider, LocalAddr: id.localAddr(), RemoteAddr: id.remoteAddr(), Peer: e.peer}
	l.mu.Lock()
	if l.err != nil || len(l.queue) >= backlog {
		l.mu.Unlock()
		id.reject()
		return
	}
	l.queue = append(l.queue, r)
	r.expiry = time.AfterFunc(maxRequestAge, func() { l.drop(r) })
	id.notify(func(error) { go l.drop(r) })
	l.signal()
	l.mu.Unlock()
}

func (l *listener) signal() {
	select {
	case l.ready <- struct{}{}:
	default:
	}
}

// drop rejects r if it is still waiting.
func (l *listener) drop(r *request) {
	l.mu.Lock()
	i := slices.Index(l.queue, r)
	if i >= 0 {
		l.queue = slices.Delete(l.queue, i, i+1)
	}
	l.mu.Unlock()
	if i >= 0 {
		r.Reject()
	}
}

// Accept implements verbs.Listener.
func (l *listener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	for {
		if r, err := l.next(); err != nil {
			return nil, err
		} else if r != nil {
			return r, nil
		}
		select {
		case <-l.ready:
		case <-l.done:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (l *listener) next() (*request, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil || len(l.queue) == 0 {
		return nil, l.err
	}
	r := l.queue[0]
	r.expiry.Stop()
	if l.queue = slices.Delete(l.queue, 0, 1); len(l.queue) > 0 {
		l.signal()
	}
	return r, nil
}

// Info implements verbs.Listener.
func (l *listener) Info() verbs.Info { return l.info }

// Close implements verbs.Listener.
func (l *listener) Close() error {
	l.stop(net.ErrClosed)
	return nil
}

func (l *listener) stop(cause error) {
	l.mu.Lock()
	if l.err == nil {
		close(l.done)
	}
	if l.err == nil || cause == net.ErrClosed {
		l.err = cause
	}
	queue := l.queue
	l.queue = nil
	l.mu.Unlock()

	l.bindMu.Lock()
	defer l.bindMu.Unlock()
	for _, r := range queue {
		r.Reject()
	}
	l.unbind()
}

type request struct {
	provider *Provider
	info     verbs.Info
	expiry   *time.Timer

	mu sync.Mutex
	id *cmID // nil once the request is answered
}

func (r *request) take() *cmID {
	r.expiry.Stop()
	r.mu.Lock()
	defer r.mu.Unlock()
	id := r.id
	r.id = nil
	return id
}

// Info implements verbs.ConnRequest.
func (r *request) Info() verbs.Info { return r.info }

// Open implements verbs.ConnRequest.
func (r *request) Open(cfg verbs.QPConfig) (verbs.QP, error) {
	id := r.take()
	if id == nil {
		return nil, invalid("the connection request has been answered")
	}
	q := r.provider.newQP(id)
	q.passive, q.info.Peer = true, r.info.Peer
	if err := q.start(cfg); err != nil {
		return nil, err
	}
	return q, nil
}

// Reject implements verbs.ConnRequest.
func (r *request) Reject() {
	if id := r.take(); id != nil {
		id.reject()
	}
}
