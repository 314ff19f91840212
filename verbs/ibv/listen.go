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
	"github.com/xprtrdma/xprtrdma/verbs/internal/backlog"
)

const (
	portAttempts = 8

	// After a failover, an address is listened on again at this interval, this often.
	rebindInterval = 100 * time.Millisecond
	rebindAttempts = 50
)

type listener struct {
	provider *Provider
	queue    *backlog.Queue[*request]
	stopped  chan struct{} // closed once the queue has ended
	stopping sync.Once

	bindMu sync.Mutex // held while ids changes
	ids    []*cmID    // one for each address family
	addr   netip.AddrPort
	info   verbs.Info
}

func (p *Provider) listen(ctx context.Context, addr string) (verbs.Listener, error) {
	if err := eachDevice(func(*C.struct_ibv_device) {}); err != nil {
		return nil, err
	}
	return eachAddress(ctx, addr, func(addr netip.AddrPort) (verbs.Listener, error) {
		l := &listener{provider: p, stopped: make(chan struct{}), queue: backlog.New(backlog.Config[*request]{
			Limit:  backlog.DefaultLimit,
			MaxAge: backlog.DefaultMaxAge,
			Refuse: func(r *request, _ error) { r.Reject() },
		})}
		l.bindMu.Lock()
		err := l.bind(addr)
		// A free port of the connection manager may be taken in TCP or in IPv6.
		for try := 1; addr.Port() == 0 && errors.Is(err, syscall.EADDRINUSE) && try < portAttempts; try++ {
			err = l.bind(addr)
		}
		l.info = verbs.Info{Provider: p, LocalAddr: l.addr, Warnings: l.queue.Warnings()}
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
	if rc, err := C.rdma_listen(id.c, backlog.DefaultLimit); rc != 0 {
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
		case <-l.stopped:
			return nil
		case <-time.After(rebindInterval):
		}
		if err = l.bind(l.addr); err == nil {
			break
		}
	}
	return err
}

// enqueue queues a connection request for Accept. If the request's device could
// not be opened, err says why.
func (l *listener) enqueue(id *cmID, e cmEvent, err error) {
	if err != nil {
		l.queue.Warn(err)
		id.reject()
		return
	}
	r := &request{provider: l.provider, id: id}
	r.info = verbs.Info{Provider: l.provider, LocalAddr: id.localAddr(), RemoteAddr: id.remoteAddr(), Peer: e.peer}
	// Once r is queued, Open may give the ID another owner, so this comes first. If
	// the ID ends before r is queued, Connect reports that.
	id.notify(func(error) {
		if l.queue.Withdraw(r) {
			go r.Reject()
		}
	})
	if l.queue.Offer(r) != nil {
		r.Reject()
	}
}

// Accept implements verbs.Listener.
func (l *listener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	r, err := l.queue.Accept(ctx)
	switch err {
	case nil:
		return r, nil
	case ctx.Err():
		return nil, context.Cause(ctx)
	}
	return nil, err
}

// Info implements verbs.Listener.
func (l *listener) Info() verbs.Info { return l.info }

// Close implements verbs.Listener.
func (l *listener) Close() error {
	l.stop(net.ErrClosed)
	return nil
}

// stop ends the listener. Accept gives the first cause, or after Close that one.
func (l *listener) stop(cause error) {
	l.queue.Fail(cause)
	l.stopping.Do(func() { close(l.stopped) })
	l.bindMu.Lock()
	defer l.bindMu.Unlock()
	if cause != net.ErrClosed {
		cause = l.queue.Err()
	}
	l.queue.Close(cause)
	l.unbind()
}

type request struct {
	provider *Provider
	info     verbs.Info

	mu sync.Mutex
	id *cmID // nil once the request is answered
}

func (r *request) take() *cmID {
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
