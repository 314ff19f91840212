package gss

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

const (
	// stuckAfter is how long unanswered calls may keep a window shut. Other calls
	// then go on in a new context, so that a stuck call costs only itself.
	stuckAfter = 200 * time.Millisecond

	// retryPause lies between a failure to make a context and the next attempt, so
	// that a busy client with a wrong key does not flood the KDC.
	retryPause = 500 * time.Millisecond

	// attemptTimeout bounds an attempt. Calls that still wait then start another,
	// with a token that is not yet stale.
	attemptTimeout = time.Minute

	destroyTimeout = time.Second

	// lastSeq is the last number that a new call gets. The rest are for resends.
	lastSeq = maxSeq - 1<<20
)

var errClosed = fmt.Errorf("gss: the client is closed: %w", net.ErrClosed)

// A session is a context as its client sees it.
type session struct {
	context Context
	handle  []byte
	window  uint32
	method  rpcmsg.Method // the procedure 0 that made it

	next atomic.Uint32 // the next sequence number; written under the lock

	// The lock of the sessions guards the rest.
	renewAt  time.Time
	lost     bool  // the server no longer has it
	inFlight place // the head of a ring of calls, in the order of their numbers
	calls    uint32
}

// A place is a call's hold on a sequence number, from its signing until its end.
type place struct {
	session    *session
	seq        uint32
	prev, next *place
}

// overtaken reports whether the number has fallen out of the window while its call
// waited to be sent. Only calls that are sent many times can push it out.
func (p *place) overtaken() bool { return p.session.next.Load()-p.seq > p.session.window }

// hasRoom reports whether another call may take a number. A resend needs a new one and
// cannot wait for it, so there must also be room for each call to be sent again.
func (s *session) hasRoom() bool {
	return s.calls == 0 || (s.next.Load()-s.inFlight.next.seq+1)+(s.calls+1) <= s.window
}

func (s *session) add(p *place) {
	head := &s.inFlight
	*p = place{session: s, seq: s.next.Add(1) - 1, prev: head.prev, next: head}
	p.prev.next, head.prev = p, p
	s.calls++
}

func (s *session) remove(p *place) {
	p.prev.next, p.next.prev = p.next, p.prev
	s.calls--
}

func (s *session) usable(now time.Time) bool {
	return s != nil && !s.lost && s.next.Load() <= lastSeq && now.Before(s.context.Expiry())
}

// putOffRenewal has the session renewed when three quarters of what is left of it
// have passed. A renewal that fails is thus repeated ever sooner.
func (s *session) putOffRenewal(now time.Time) {
	s.renewAt = now.Add(max(s.context.Expiry().Sub(now)/4*3, time.Second))
}

// sessions keeps a client supplied with a context, and its calls within the window.
// New calls use the current session. Earlier ones last until their calls have ended.
type sessions struct {
	transport xprt.RoundTripper
	cfg       Config

	ctx        context.Context // ends at close
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	// Calls that wait line up for turn. The one that has it is woken by changed.
	turn, changed chan struct{}

	mu       sync.Mutex
	current  *session
	waiting  int
	making   bool      // a context is being made
	failures int       // attempts that have failed
	failure  error     // of the last of them
	failedAt time.Time // likewise
}

func newSessions(t xprt.RoundTripper, cfg Config) *sessions {
	s := &sessions{transport: t, cfg: cfg, turn: make(chan struct{}, 1), changed: make(chan struct{}, 1)}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// admit gives the call a place in a context, and waits for one if it must. Unless it
// fails, leave must follow.
func (s *sessions) admit(ctx context.Context, call *xprt.Call, p *place) error {
	method, now := rpcmsg.MethodOf(call.Msg), time.Now()
	s.mu.Lock()
	if s.waiting == 0 && s.tryAdmit(method, p, now) {
		s.mu.Unlock()
		return nil
	}
	s.waiting++
	failures := s.failures
	s.mu.Unlock()

	if !call.Deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, call.Deadline)
		defer cancel()
	}
	err := s.wait(ctx, method, p, failures)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting--
	if err != nil && err == ctx.Err() {
		if s.current.usable(time.Now()) {
			return fmt.Errorf("gss: waiting for earlier calls to be answered: %w", err)
		}
		return fmt.Errorf("gss: waiting for a context with %s: %w; the KDC or the server is silent, as Linux's is without gssproxy or rpc.svcgssd", s.cfg.Target, err)
	}
	return err
}

// tryAdmit is admit if that needs no waiting. It needs the lock.
func (s *sessions) tryAdmit(method rpcmsg.Method, p *place, now time.Time) bool {
	if !s.current.usable(now) {
		return false
	}
	if now.After(s.current.renewAt) {
		s.renew(method)
	}
	if !s.current.hasRoom() {
		return false
	}
	s.current.add(p)
	return true
}

// wait is admit's slow path. A call without a context fails with the first attempt
// to make one that fails after it has come; failures is the count before that.
func (s *sessions) wait(ctx context.Context, method rpcmsg.Method, p *place, failures int) error {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	stuck := time.NewTicker(stuckAfter)
	defer stuck.Stop()
	for isStuck := false; ; {
		now := time.Now()
		s.mu.Lock()
		if s.tryAdmit(method, p, now) {
			s.mu.Unlock()
			return nil
		}
		usable := s.current.usable(now)
		if absent, ok := errors.AsType[*absentError](s.failure); ok && !absent.concerns(method) {
			failures = s.failures
		}
		if failure := s.failure; !usable && s.failures != failures {
			s.mu.Unlock()
			return failure
		}
		if !usable || isStuck {
			s.renew(method)
		}
		s.mu.Unlock()

		select {
		case <-s.changed:
			isStuck = false
		case <-stuck.C:
			isStuck = true
		case <-ctx.Done():
			return ctx.Err()
		case <-s.ctx.Done():
			return errClosed
		}
	}
}

// wake has the first waiting call look again. It needs the lock.
func (s *sessions) wake() {
	if s.waiting > 0 {
		select {
		case s.changed <- struct{}{}:
		default:
		}
	}
}

// renumber gives a call the next number of its session, whether or not there is room.
func (s *sessions) renumber(p *place) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.session.remove(p)
	p.session.add(p)
	s.wake()
}

// leave ends a call's hold on its number. lost says that the server has disowned
// the context.
func (s *sessions) leave(p *place, lost bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.session.remove(p)
	p.session.lost = p.session.lost || lost
	if p.session != s.current {
		s.retire(p.session)
	}
	s.wake()
}

// retire destroys a session that is no longer current, unless it still has calls. It
// needs the lock.
func (s *sessions) retire(old *session) {
	if old.usable(time.Now()) && old.calls == 0 && s.ctx.Err() == nil {
		s.goroutines.Go(func() { s.destroy(old) })
	}
}

// renew starts to make a context, unless one is being made. It needs the lock.
func (s *sessions) renew(method rpcmsg.Method) {
	if s.making || s.ctx.Err() != nil {
		return
	}
	s.making = true
	pause := time.Until(s.failedAt.Add(retryPause))
	s.goroutines.Go(func() {
		ctx, cancel := context.WithTimeout(s.ctx, attemptTimeout)
		defer cancel()
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
		made, err := s.create(ctx, rpcmsg.Method{Program: method.Program, Version: method.Version})

		s.mu.Lock()
		defer s.mu.Unlock()
		now := time.Now()
		switch {
		case s.ctx.Err() != nil:
		case err == nil:
			s.retire(s.current)
			s.current = made
		case ctx.Err() == nil:
			s.failures++
			s.failure = err
			if errors.Is(err, ErrAuth) {
				s.failedAt = now
			}
		}
		if s.current != nil {
			s.current.putOffRenewal(now)
		}
		s.making = false
		s.wake()
	})
}

func (s *sessions) close() {
	s.mu.Lock()
	s.retire(s.current)
	s.current = nil
	s.cancel()
	s.mu.Unlock()
	s.goroutines.Wait()
}
