package xprt

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/internal/alarm"
	"github.com/xprtrdma/xprtrdma/xprt/internal/calls"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/policy"
)

const (
	// maxDraining is the most connections that a Client keeps beside its active
	// ones. While it has that many, it replaces none.
	maxDraining = 8

	// watchdogTick is how often connections are looked at while calls wait.
	watchdogTick = policy.StallTime / 4
)

// errSurplus is why a new connection is closed if the one that it was to replace has recovered.
var errSurplus = fmt.Errorf("%w: the one that it was to replace has recovered", errReplaced)

// A connSet is the part of a Client that keeps it supplied with connections: it dials
// after a loss, and replaces a connection that is held up.
//
// A call that the server does not answer keeps its credit, and the only way to
// get a credit back is a new connection. So a connection that is held up turns
// stale. While it has live calls it goes on taking others until a replacement is
// open, since the server may refuse one. Then it drains: it takes no more calls.
// Stale or draining, it closes as soon as it has no live call.
//
// The server may also be merely slow, and then every new connection's first call
// looks stalled. So a connection that was replaced for a stall, and gets a reply
// after all, takes its place back from one that has had none.
type connSet struct {
	draining []*clientConn

	// One goroutine at most dials, and it ends when no connection is wanted.
	redial      policy.Redial
	dialling    bool
	dialNow     chan struct{} // cuts that goroutine's pause short
	lastFailure error         // of a connection, or of an attempt to make one

	// The watchdog looks for stalled connections, and runs only while calls wait.
	watchdog  alarm.Alarm
	watching  bool
	sawWaiter bool // a call has begun to wait since its last tick
}

func connLost(cause error) error { return fmt.Errorf("%w: %w", ErrConnLost, cause) }

// active returns the connections that take calls, or did until a moment ago. It needs no lock.
func (c *Client) active() []*clientConn { return *c.activeConns.Load() }

// allConns returns the active connections and then the draining ones.
func (c *Client) allConns() []*clientConn { return slices.Concat(c.active(), c.draining) }

// remove takes a connection out of the active and the draining ones.
func (c *Client) remove(cc *clientConn) {
	isIt := func(other *clientConn) bool { return other == cc }
	active := slices.DeleteFunc(slices.Clone(c.active()), isIt)
	c.activeConns.Store(&active)
	c.draining = slices.DeleteFunc(c.draining, isIt)
}

func (c *Client) activate(cc *clientConn) {
	c.remove(cc)
	active := append(slices.Clone(c.active()), cc)
	c.activeConns.Store(&active)
}

// deactivate makes an active connection drain. It needs the connection's lock too.
func (c *Client) deactivate(cc *clientConn) {
	c.remove(cc)
	c.draining = append(c.draining, cc)
	cc.startDraining()
}

// connect adds a connection, within the timeout. No lock may be held.
func (c *Client) connect(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %v", timeout))
	defer cancel()
	cc, err := c.open(ctx, c)
	if err != nil {
		return err
	}
	if err = c.adopt(cc); err != nil {
		cc.discard(err)
	}
	return err
}

// adopt makes a connection that has opened one of the active ones, in place of a
// stale one if need be, and starts the goroutine that looks after it.
func (c *Client) adopt(cc *clientConn) error {
	c.mu.Lock()
	if err := c.makeRoom(); err != nil {
		c.mu.UnlockWithNoWork()
		return err
	}
	if !c.remote.IsValid() && cc.remote.IsValid() {
		c.remote = cc.remote
	}
	c.activate(cc)
	cc.mu.Lock() // first, so that a teardown waits until the connection has started
	c.goroutines.Go(func() {
		defer func() { c.run(cc.teardown()) }()
		cc.wire.supervise(c.cfg.KeepAlive)
	})
	c.mu.UnlockWithNoWork()

	cc.window = policy.OpenWindow(cc.maxCredits)
	cc.wire.start()
	var w clientWork
	cc.unlockAndFlush(&w, false)
	c.runOffCaller(&w) // which sends the first waiting call
	return nil
}

// makeRoom frees a place among the active connections for a new one, by draining
// a stale one if there is no other way.
func (c *Client) makeRoom() error {
	if c.closed {
		return errClientClosed
	}
	if len(c.active()) < c.cfg.Connections {
		return nil
	}
	if old := c.replaceable(); old != nil {
		defer old.mu.UnlockWithNoWork()
		c.deactivate(old)
		c.redial.Replaced()
		return nil
	}
	if c.wantsExtraConn() {
		return nil
	}
	return errSurplus
}

// replaceable returns a stale connection, unless too many are draining already.
// It returns with that connection's lock held.
func (c *Client) replaceable() *clientConn {
	if len(c.draining) >= maxDraining {
		return nil
	}
	for _, cc := range c.active() {
		cc.mu.Lock()
		// One that has closed itself meanwhile is still to be replaced.
		if cc.state == stale || cc.ended() && cc.whyStale != nil {
			return cc
		}
		cc.mu.UnlockWithNoWork()
	}
	return nil
}

// wantsExtraConn reports whether the calls of a draining connection that was lost need
// its port. For them the client may have one active connection too many.
func (c *Client) wantsExtraConn() bool {
	return len(c.active()) <= c.cfg.Connections && c.hasHomeless()
}

// reinstate decides about a connection that had stalled and has now had a reply,
// at which countReply has made it open again. If it has been replaced, it becomes
// active if that does any good, and otherwise goes on draining.
func (c *Client) reinstate(cc *clientConn) {
	if !slices.Contains(c.draining, cc) {
		c.redial.Answered()
		return
	}
	room := len(c.active()) < c.cfg.Connections
	for _, other := range c.active() {
		other.mu.Lock()
		if !room && other.replies == 0 && other.calls.Len() > 0 {
			c.deactivate(other)
			room = true
		}
		other.mu.UnlockWithNoWork()
	}
	cc.mu.Lock()
	defer cc.mu.UnlockWithNoWork()
	if !room {
		cc.startDraining()
		return
	}
	c.activate(cc)
	c.redial.Answered()
}

// forget removes a connection that has been torn down, and queues the calls that
// are to be sent again.
func (c *Client) forget(cc *clientConn, cause error, again *calls.List[rpc]) {
	cc.mu.Lock()
	c.counters.Add(&cc.counters)
	loss := policy.Loss{Replaced: errors.Is(cause, errReplaced), Answered: cc.replies > 0}
	if cc.lastSeq == 0 {
		loss.Unused = time.Since(cc.openedAt)
	}
	cc.mu.UnlockWithNoWork()

	wasActive := slices.Contains(c.active(), cc)
	c.remove(cc)
	if wasActive {
		c.lastFailure = cause
	}
	c.requeue(again)
	if wasActive {
		if c.redial.Lost(loss) {
			c.hurry()
		}
		c.redial.SetUnprompted(c.queue.Len() == 0)
		if len(c.active()) == 0 && c.cfg.Reconnects == ReconnectNever {
			c.failWaiting(connLost(cause))
		}
	}
	if !cc.openedAt.IsZero() { // otherwise whoever dialled it decides what comes next
		c.reviewConns()
	}
}

// hurry ends any pause before the next attempt to connect.
func (c *Client) hurry() {
	select {
	case c.dialNow <- struct{}{}:
	default:
	}
}

// starved reports whether calls wait with no connection to go out on.
func (c *Client) starved() bool { return c.queue.Len() > 0 && len(c.active()) == 0 }

// reviewConns starts to dial if another connection is wanted.
func (c *Client) reviewConns() {
	if c.starved() && c.redial.Prompted() {
		c.hurry()
	}
	switch {
	case c.dialling:
	case c.wantsConn():
		c.dialling = true
		c.goroutines.Go(c.keepDialling)
	default:
		c.releaseHomeless()
	}
}

func (c *Client) wantsConn() bool {
	switch n := len(c.active()); {
	case c.closed || c.cfg.Reconnects == ReconnectNever:
		return false
	case n == 0:
		// Only the client can connect, so one that takes callbacks must do so even
		// when it has no call of its own (RFC 8167, 5.4).
		return c.queue.Len() > 0 || c.cfg.Backchannel != nil
	case n < c.cfg.Connections, c.wantsExtraConn():
		return true
	}
	old := c.replaceable()
	if old != nil {
		old.mu.UnlockWithNoWork()
	}
	return old != nil
}

// keepDialling connects for as long as another connection is wanted.
func (c *Client) keepDialling() {
	for {
		pause, timeout, ok := c.nextAttempt()
		if !ok {
			return
		}
		select {
		case <-time.After(pause):
		case <-c.dialNow:
			continue
		case <-c.ctx.Done():
			continue
		}
		err := c.connect(c.ctx, timeout)
		c.mu.Lock()
		switch {
		case err == nil:
			c.counters.N[observe.Reconnects]++
		case !c.closed && !errors.Is(err, errSurplus):
			c.lastFailure = err
			c.observer.Log(slog.LevelWarn, "reconnecting failed",
				slog.String("peer", c.addr), slog.Int("attempt", c.redial.Attempts()), slog.String("cause", err.Error()))
		}
		// Orphaned calls wait no longer if others are served and no port of theirs is to come.
		if n := len(c.active()); n >= c.cfg.Connections || n > 0 && err != nil {
			c.releaseHomeless()
		}
		c.mu.UnlockWithNoWork()
	}
}

// nextAttempt returns the pause before the next attempt and its timeout, if there
// is to be one. No lock may be held.
func (c *Client) nextAttempt() (pause, timeout time.Duration, ok bool) {
	var w clientWork
	c.mu.Lock()
	defer func() {
		c.mu.UnlockTakingWork(&w)
		c.runOffCaller(&w)
	}()
	select {
	case <-c.dialNow: // What it was sent for is taken into account below.
	default:
	}
	if c.starved() && c.redial.Exhausted() {
		c.failWaiting(connLost(fmt.Errorf("gave up after %d attempts to reconnect: %w", c.redial.Attempts(), c.lastFailure)))
	}
	c.redial.SetUnprompted(c.queue.Len() == 0 && len(c.active()) == 0)
	if !c.wantsConn() {
		c.dialling = false
		c.releaseHomeless()
		return 0, 0, false
	}
	pause, timeout = c.redial.Next()
	return pause, timeout, true
}

func (c *Client) armWatchdog() {
	c.sawWaiter = true
	if !c.watching {
		c.watching = true
		c.watchdog.Set(watchdogTick)
	}
}

// lookForStalls is the watchdog's tick.
func (c *Client) lookForStalls() {
	c.mu.Lock()
	defer c.unlockAndRun()
	if c.closed || c.queue.Len() == 0 && !c.sawWaiter {
		c.watching = false
		c.redial.Calm()
		c.queue.trim()
		return
	}
	c.sawWaiter = false
	c.watchdog.Set(watchdogTick)
	now, stalled := time.Now(), false
	for _, cc := range c.active() {
		cc.mu.Lock()
		if cc.checkStall(now) {
			stalled = true
		}
		var w clientWork
		cc.mu.UnlockTakingWork(&w) // checkStall posts nothing, so there is nothing to flush
		c.mu.Work.add(&w)
	}
	if stalled { // Connections that stall together count once.
		c.redial.Stalled()
	}
}
