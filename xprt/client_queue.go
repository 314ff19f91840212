package xprt

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/calls"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/policy"
)

// A waitQueue has the calls that wait for a credit or a connection. A waiting
// call holds no buffer and no MR. It is guarded by Client.mu.
type waitQueue struct {
	callSet
	lists [orphaned + 1]calls.List[rpc] // the calls in each state, oldest first
	turn  int                           // the connection to try first
}

// move changes the state of a waiting call, and puts it behind the others in that state.
func (q *waitQueue) move(r *rpc, state rpcState) {
	q.lists[r.state].Remove(&r.Entry)
	r.state = state
	q.lists[state].PushBack(&r.Entry)
}

// queueOwner keeps the methods of callOwner out of Client's API.
type queueOwner struct{ *Client }

func (c queueOwner) Lock()                      { c.mu.Lock() }
func (c queueOwner) UnlockAndRun()              { c.unlockAndRun() }
func (c queueOwner) abort(r *rpc, cause error)  { c.giveUpWaiting(r, cause) }
func (c queueOwner) expire(r *rpc, _ time.Time) { c.giveUpWaiting(r, context.DeadlineExceeded) }

// enqueue puts a new call at the back of the queue, unless it returns an error.
// The caller then runs w, which sends the call if a credit is free after all.
func (c *Client) enqueue(r *rpc, w *clientWork) error {
	c.mu.Lock()
	defer c.unlockAdding(w)
	now := time.Now()
	if err := c.mayWait(r, now); err != nil {
		return err
	}
	if r.sleeper == nil && c.queue.Len() >= c.cfg.MaxWaiting {
		return fmt.Errorf("%w: %d calls are waiting for %s, which is MaxWaiting", ErrOverloaded, c.queue.Len(), awaited(len(c.active()) == 0))
	}
	r.state = queued
	c.queue.lists[queued].PushBack(&r.Entry)
	c.beginWait(r, now)
	if len(c.active()) == 0 {
		c.reviewConns()
	}
	return nil
}

// requeue puts calls that have left a connection at the front of the queue, in
// their order. It empties the list.
//
// A server's reply cache knows a repeat over TCP only if it comes from the same port.
// So while other connections could take such a call, it is kept for a new one.
func (c *Client) requeue(list *calls.List[rpc]) {
	for r := list.Back(); r != nil; r = list.Back() {
		list.Remove(&r.Entry)
		r.attempt = attempt{}
		now := time.Now()
		if err := c.mayWait(r, now); err != nil {
			r.end(nil, err, &c.counters, &c.mu.Work)
			continue
		}
		r.state = queued
		if r.port != 0 {
			r.state = orphaned
		}
		c.queue.lists[r.state].PushFront(&r.Entry)
		c.beginWait(r, now)
	}
}

// homeless yields the orphaned calls for whose port there is no active connection.
func (c *Client) homeless(yield func(*rpc) bool) {
	for r := c.queue.lists[orphaned].Front(); r != nil; {
		next := r.Next()
		if !slices.ContainsFunc(c.active(), func(cc *clientConn) bool { return cc.port == r.port }) && !yield(r) {
			return
		}
		r = next
	}
}

func (c *Client) hasHomeless() bool {
	for range c.homeless {
		return true
	}
	return false
}

// releaseHomeless lets the calls whose port is not to be had go out on any connection.
func (c *Client) releaseHomeless() {
	for r := range c.homeless {
		c.queue.move(r, queued)
	}
}

// mayWait returns the error of a call that cannot enter the queue. Looking at the
// context here covers a cancel that came while the call was on its way from a
// connection, and so could not be found.
func (c *Client) mayWait(r *rpc, now time.Time) error {
	switch {
	case r.ctx.Err() != nil:
		return contextError(r.ctx)
	case c.closed:
		return errClientClosed
	case len(c.active()) == 0 && c.cfg.Reconnects == ReconnectNever:
		return connLost(c.lastFailure)
	case r.expired(now):
		return context.DeadlineExceeded
	}
	return nil
}

func (c *Client) beginWait(r *rpc, now time.Time) {
	r.queuedAt, r.waitedForConn = now, len(c.active()) == 0
	r.note.Await(trace.ForCredit)
	c.queue.add(r)
	c.waiters.Add(1)
	c.armWatchdog()
}

func (c *Client) dequeue(r *rpc, now time.Time) {
	c.queue.lists[r.state].Remove(&r.Entry)
	c.queue.remove(r)
	c.waiters.Add(-1)
	wait := now.Sub(r.queuedAt)
	r.waited += wait
	c.counters.N[observe.CreditWaits]++
	c.counters.N[observe.CreditWaitNanos] += uint64(wait)
	r.note.Waited(wait)
}

// giveUpWaiting ends a waiting call that was cancelled or has expired.
func (c *Client) giveUpWaiting(r *rpc, cause error) {
	c.dequeue(r, time.Now())
	err := &waitError{cause: cause, waited: r.waited, forConn: len(c.active()) == 0}
	if err.forConn {
		err.lastFailure = c.lastFailure
	}
	r.end(nil, err, &c.counters, &c.mu.Work)
}

// failWaiting ends every waiting call with err.
func (c *Client) failWaiting(err error) {
	now := time.Now()
	for i := range c.queue.lists {
		for r := c.queue.lists[i].Front(); r != nil; r = c.queue.lists[i].Front() {
			c.dequeue(r, now)
			r.end(nil, &waitError{cause: err, waited: r.waited, forConn: len(c.active()) == 0}, &c.counters, &c.mu.Work)
		}
	}
}

// dispatch sends waiting calls for as long as there are credits, and adds any
// work that this causes to w. No lock may be held.
//
// Whoever frees a credit calls it afterwards if any call waits, and whoever queues
// a call calls it afterwards too. So one of the two sees both, and no call is
// left waiting beside a free credit.
func (c *Client) dispatch(w *clientWork) {
	for c.waiters.Load() > 0 && !c.observer.Backlogged() {
		c.mu.Lock()
		r := c.assignNext()
		c.unlockAdding(w)
		if r == nil {
			return
		}
		cc := r.conn
		cc.wire.send(r)
		var more clientWork
		cc.unlockAndFlush(&more, false)
		w.add(&more)
	}
}

// assignNext moves a waiting call to a connection that has a credit for it, and
// returns the call with that connection's lock held. It returns nil if there is
// no such pair.
func (c *Client) assignNext() *rpc {
	conns := c.active()
	for range conns {
		c.queue.turn = (c.queue.turn + 1) % len(conns)
		cc := conns[c.queue.turn]
		cc.mu.Lock()
		if cc.hasCredit() {
			now := time.Now()
			if r := c.nextFor(cc, now); r != nil {
				c.dequeue(r, now)
				cc.take(r)
				// The estimate of the round trip matters only where calls have
				// deadlines or wait long, and a sample costs a reading of the clock.
				_, limited := r.timeLeft(now)
				r.sentAt, r.timed = now, limited || r.waited > time.Millisecond
				return r
			}
		}
		cc.mu.UnlockWithNoWork()
	}
	return nil
}

// nextFor chooses the waiting call that is to have a connection's free credit.
// On the way it ends the calls that it finds cancelled or expired, and sets
// aside those that are late.
func (c *Client) nextFor(cc *clientConn, now time.Time) *rpc {
	estimate := policy.RoundTrip(c.roundTrip.Load())
	for {
		r := c.candidateFor(cc)
		if r == nil {
			return nil
		}
		switch left, limited := r.timeLeft(now); {
		case r.ctx.Err() != nil:
			c.giveUpWaiting(r, contextError(r.ctx))
		case r.expired(now):
			c.giveUpWaiting(r, context.DeadlineExceeded)
		case r.state == queued && limited && estimate.Late(left):
			c.queue.move(r, late)
		case r.state == late && estimate.Wasted(left, now.Sub(r.queuedAt), cc.calls.Len(), cc.credits):
			return nil
		default:
			return r
		}
	}
}

// candidateFor returns the waiting call that has the best claim on a connection, or nil.
func (c *Client) candidateFor(cc *clientConn) *rpc {
	lists := &c.queue.lists
	for r := lists[orphaned].Front(); r != nil; r = r.Next() {
		if r.port == cc.port {
			return r
		}
	}
	switch {
	case lists[queued].Empty() && cc.window.Admits(cc.calls.Len()):
		return lists[late].Back() // the newest has the best chance
	case c.redial.AfterStall() && cc.replies == 0:
		return lists[queued].Back() // the oldest is the likeliest to stall this connection too
	}
	return lists[queued].Front()
}

// A waitError is the failure of a call that spent time in the queue. Its text is
// made only when it is read, since under overload calls fail by the thousand.
type waitError struct {
	cause       error
	waited      time.Duration
	forConn     bool
	lastFailure error // why there was no connection, if that is known
}

func awaited(conn bool) string {
	if conn {
		return "a connection"
	}
	return "a credit"
}

func (e *waitError) Error() string {
	text := fmt.Sprintf("%v, after waiting %v for %s", e.cause, e.waited.Round(100*time.Microsecond), awaited(e.forConn))
	if e.lastFailure != nil {
		text += ": " + e.lastFailure.Error()
	}
	return text
}

func (e *waitError) Unwrap() []error {
	if e.lastFailure == nil {
		return []error{e.cause}
	}
	return []error{e.cause, e.lastFailure}
}
