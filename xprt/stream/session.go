package stream

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
)

// A peer is the connection that a call came on: an [xprt.ServerConn] or a link.
type peer interface {
	Context() context.Context
	RoundTrip(context.Context, *xprt.Call) (*xprt.Reply, error)
	Close() error
}

// peerOf returns nil for a call that came to no server of this module.
func peerOf(req *xprt.Request) peer {
	if req.Conn != nil {
		return req.Conn
	}
	if k, ok := req.Origin.Conn.(*link); ok {
		return k
	}
	return nil
}

// An onward is what a peer's calls are passed on by: a link, an RDMA client or a
// pool of lanes. One that is no longer alive is replaced at the next call.
type onward interface{ alive() bool }

// A session is what an adapter keeps for one peer. Each has an onward
// connection of its own, because XIDs, credits and NFSv4.1's backchannel all
// belong to a connection.
//
// It ends when the peer has gone and its last call has returned. So a call
// whose context outlives the peer, as a duplicate-request cache arranges, still
// gets its reply.
type session[T onward] struct {
	peer   peer // may be nil
	remote netip.AddrPort
	ctx    context.Context
	cancel context.CancelCauseFunc

	// waiting logs that the server is down: once, however many calls wait and retry.
	waiting sync.Once

	// These are guarded by the table's lock.
	users   int // the calls that have joined, and one more while the peer is connected
	attempt *attempt[T]
}

// An attempt is one try at opening a session's onward connection.
type attempt[T onward] struct {
	done     chan struct{}
	finished bool // is set just before done is closed, and guarded by the table's lock
	onward   T
	err      error
}

// sessions is an adapter's table of them.
type sessions[T onward] struct {
	// open may start goroutines with workers.Go. They must end with the session.
	open    func(*session[T]) (T, error)
	workers sync.WaitGroup

	ctx    context.Context // ends at close
	cancel context.CancelCauseFunc

	mu     sync.Mutex
	byPeer map[peer]*session[T]
}

var (
	errClosed   = fmt.Errorf("stream: %w", net.ErrClosed)
	errPeerGone = fmt.Errorf("the client has gone: %w", net.ErrClosed)
)

func newSessions[T onward](open func(*session[T]) (T, error)) *sessions[T] {
	t := &sessions[T]{open: open, byPeer: make(map[peer]*session[T])}
	t.ctx, t.cancel = context.WithCancelCause(context.Background())
	return t
}

// join returns the peer's session, which the caller must leave.
func (t *sessions[T]) join(p peer, remote netip.AddrPort) *session[T] {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.byPeer[p]
	if s == nil {
		s = t.begin(p, remote)
	}
	s.users++
	return s
}

func (t *sessions[T]) begin(p peer, remote netip.AddrPort) *session[T] {
	s := &session[T]{peer: p, remote: remote}
	s.ctx, s.cancel = context.WithCancelCause(t.ctx)
	if p != nil {
		t.byPeer[p], s.users = s, 1
		context.AfterFunc(p.Context(), func() { t.leave(s) })
		context.AfterFunc(s.ctx, s.hangUp)
	}
	return s
}

func (t *sessions[T]) leave(s *session[T]) {
	if t.ctx.Err() != nil {
		// The gateway is closing. Hang up before the call's SYSTEM_ERR can be sent, which
		// the client would take for the server's answer, and not send the call again.
		s.hangUp()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	s.users--
	if s.users == 0 {
		delete(t.byPeer, s.peer)
		s.cancel(errPeerGone)
	}
}

// connect returns the session's onward connection. If it has none that works,
// the calls that need one share an attempt.
func (t *sessions[T]) connect(ctx context.Context, s *session[T]) (T, error) {
	var none T
	t.mu.Lock()
	a := s.attempt
	switch {
	case t.ctx.Err() != nil:
		t.mu.Unlock()
		return none, errClosed
	case a != nil && a.finished && a.err == nil && a.onward.alive():
		t.mu.Unlock()
		return a.onward, nil
	case a == nil || a.finished:
		a = t.try(s)
	}
	t.mu.Unlock()
	select {
	case <-a.done:
		return a.onward, a.err
	case <-ctx.Done():
		return none, fmt.Errorf("waiting for a connection to the server: %w", context.Cause(ctx))
	}
}

func (t *sessions[T]) try(s *session[T]) *attempt[T] {
	a := &attempt[T]{done: make(chan struct{})}
	s.attempt = a
	t.workers.Go(func() {
		contain.Run(func() { a.onward, a.err = t.open(s) }, func(fault error) { // open may run ToTCP.Dial
			a.err = cmp.Or(fault, a.err)
			t.mu.Lock()
			a.finished = true
			t.mu.Unlock()
			close(a.done)
		})
	})
	return a
}

// close ends every session, and waits for their onward connections to close.
func (t *sessions[T]) close() {
	t.mu.Lock()
	t.cancel(errClosed)
	t.mu.Unlock()
	t.workers.Wait()
}

// hangUp ends the peer's connection.
func (s *session[T]) hangUp() {
	if s.peer != nil {
		_ = s.peer.Close() // neither kind of peer fails to close
	}
}

// ServeRPC passes a backchannel call on to the session's client.
func (s *session[T]) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	if s.peer == nil {
		answer(req, resp, rpcmsg.ProgUnavail)
		return
	}
	reply, err := s.peer.RoundTrip(ctx, &xprt.Call{Msg: req.Msg, Payloads: req.Payloads})
	if err != nil {
		answer(req, resp, rpcmsg.SystemErr)
		return
	}
	resp.Msg, resp.Done = reply.Msg, reply.Release
}
