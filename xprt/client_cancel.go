package xprt

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// unmapTimeout bounds a cancelled call's wait for its keys to be
	// invalidated. Closing the queue pair then does it, with no help from the peer.
	unmapTimeout = 2 * time.Second

	// abandonTimeout bounds how long a cancelled call holds its credit.
	abandonTimeout = 60 * time.Second

	// minTick is the least time between two scans for calls that are due.
	minTick = time.Millisecond

	// maxWatchers is how many contexts stay watched while they have no calls.
	maxWatchers = 1024
)

var (
	errUnmapStalled = fmt.Errorf("a cancelled call's keys were not invalidated within %v", unmapTimeout)
	errAbandoned    = fmt.Errorf("the peer did not answer a cancelled call within %v", abandonTimeout)
	errKeysRecur    = errors.New("the peer still holds a cancelled call's keys, which the device may give to another call")
)

// A canceller is the part of a Client that ends calls early. One timer serves
// all deadlines, and one watcher all the calls of a context, so that neither
// costs an allocation per call.
type canceller struct {
	timer    *time.Timer
	wakeAt   time.Time // when the timer fires, or zero
	watchers map[<-chan struct{}]*watcher
	recent   *watcher
}

// A watcher cancels the calls from Start that have one context.
type watcher struct {
	done  <-chan struct{}
	stop  func() bool
	calls []*rpc
}

func contextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if cause == nil || errors.Is(cause, err) {
		return err
	}
	return fmt.Errorf("%w: %w", err, cause)
}

// abort cancels a call that has not ended. It ends now if the peer has no
// access to its buffers, and otherwise once it has lost that.
func (c *Client) abort(r *rpc, cause error) {
	if r.cause != nil {
		return
	}
	r.cause, r.due = cause, time.Time{}
	switch {
	case r.state == queued:
		if len(c.conns) == 0 && c.lastFailure != nil {
			cause = fmt.Errorf("xprt: %w while not connected: %w", cause, c.lastFailure)
		}
		c.dequeue(r)
		c.finish(r, nil, cause)
		c.discard(r)
	case r.state == unmapping:
		c.setDue(r, unmapTimeout)
	case r.mrs.Len() == 0:
		c.abandon(r)
	case !r.conn.info.Caps.Detach && c.cfg.CancelGrace > 0:
		c.setDue(r, c.cfg.CancelGrace)
	default:
		c.revoke(r)
	}
}

func (c *Client) revoke(r *rpc) {
	r.state = revoking
	c.setDue(r, unmapTimeout)
	if !r.conn.dead {
		r.conn.mrs.UnmapSync(&r.mrs, r.record, r)
	}
}

func (c *Client) abandon(r *rpc) {
	r.state = abandoned
	c.setDue(r, abandonTimeout)
	c.finish(r, nil, r.cause)
}

// expire acts on a call that is due.
func (c *Client) expire(r *rpc) {
	r.due = time.Time{}
	switch {
	case r.cause == nil:
		c.abort(r, context.DeadlineExceeded)
	case r.state == sent:
		c.revoke(r) // its grace is over
	case r.state == abandoned:
		r.conn.fail(errAbandoned)
	default:
		r.conn.fail(errUnmapStalled)
	}
}

func (c *Client) setDue(r *rpc, d time.Duration) {
	r.due = time.Now().Add(d)
	if !c.wakeBy(r.due) {
		c.setTimer(r.due)
	}
}

// wakeBy makes the timer fire by t, and reports false if t has passed. In
// steady state the timer is due sooner already, and no clock is read.
func (c *Client) wakeBy(t time.Time) bool {
	if !c.wakeAt.IsZero() && !t.Before(c.wakeAt) {
		return true
	}
	if time.Until(t) <= 0 {
		return false
	}
	c.setTimer(t)
	return true
}

func (c *Client) setTimer(t time.Time) {
	c.wakeAt = t
	switch {
	case c.closed:
	case c.timer == nil:
		c.timer = time.AfterFunc(time.Until(t), c.onTimer)
	default:
		c.timer.Reset(time.Until(t))
	}
}

func (c *Client) onTimer() {
	c.mu.Lock()
	defer c.unlock()
	now := time.Now()
	var next time.Time
	for r := range c.calls.all {
		if !r.due.IsZero() && !r.due.After(now) {
			c.expire(r)
		}
		if !r.due.IsZero() && (next.IsZero() || r.due.Before(next)) {
			next = r.due
		}
	}
	if c.wakeAt = next; !next.IsZero() {
		c.setTimer(now.Add(max(next.Sub(now), minTick)))
	}
}

// watch makes ctx cancel r.
func (c *Client) watch(ctx context.Context, r *rpc) {
	done := ctx.Done()
	if done == nil {
		return
	}
	w := c.recent
	if w == nil || w.done != done {
		if w = c.watchers[done]; w == nil {
			w = c.newWatcher(ctx)
		}
		c.recent = w
	}
	r.watcher, r.watchedAt = w, len(w.calls)
	w.calls = append(w.calls, r)
}

func (c *Client) newWatcher(ctx context.Context) *watcher {
	w := &watcher{done: ctx.Done()}
	w.stop = context.AfterFunc(ctx, func() {
		cause := contextError(ctx)
		c.mu.Lock()
		defer c.unlock()
		c.dropWatcher(w)
		for len(w.calls) > 0 {
			r := w.calls[0]
			c.unwatch(r)
			c.abort(r, cause)
		}
	})
	if c.watchers == nil {
		c.watchers = make(map[<-chan struct{}]*watcher)
	}
	c.watchers[w.done] = w
	return w
}

func (c *Client) unwatch(r *rpc) {
	w := r.watcher
	if w == nil {
		return
	}
	last := len(w.calls) - 1
	w.calls[r.watchedAt] = w.calls[last]
	w.calls[r.watchedAt].watchedAt = r.watchedAt
	w.calls, r.watcher = w.calls[:last], nil
	if last == 0 && len(c.watchers) > maxWatchers {
		c.dropWatcher(w)
	}
}

func (c *Client) dropWatcher(w *watcher) {
	w.stop()
	if c.watchers[w.done] == w {
		delete(c.watchers, w.done)
	}
	if c.recent == w {
		c.recent = nil
	}
}

func (c *Client) stopWatching() {
	for _, w := range c.watchers {
		c.dropWatcher(w)
	}
	if c.timer != nil {
		c.timer.Stop()
	}
}
