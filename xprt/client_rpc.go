package xprt

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/xprt/internal/alarm"
	"github.com/xprtrdma/xprtrdma/xprt/internal/calls"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/policy"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
)

// An rpcState is where a call is in its life. docs/architecture.md has the
// diagram. In the first three states the call is in the Client's queue, and in the
// others it holds a credit of a connection.
type rpcState uint8

const (
	queued      rpcState = iota // waits for a credit or a connection
	late                        // the same, but so near its deadline that other calls go first
	orphaned                    // the same, but only for a connection from the port of the one that it lost
	marshalling                 // is being signed, mapped and encoded, perhaps with the connection's lock dropped
	sent                        // waits for its reply
	overdue                     // has waited in vain, and now waits for a new connection to go out on
	inGrace                     // is cancelled, and waits a little for its reply before its keys are revoked
	unmapping                   // has its reply, and waits for its buffers to be out of the wire's reach
	revoking                    // is leaving without a reply, and waits for the same
	abandoned                   // is the placeholder of a call that has left; see makePlaceholder
)

// An rpc is the client's state for one call. It is guarded by the lock of the
// place where it is: the Client's while it waits, and a connection's while it
// holds a credit there. On a list of clientWork it belongs to that goroutine.
type rpc struct {
	calls.Entry[rpc]
	holdsXID bool // it is in the Client's XIDSet
	state    rpcState

	// These come from the caller. A placeholder has none of them.
	ctx      context.Context
	call     *Call
	size     chunks.Size
	deadline time.Time // Call.Deadline, until the call is cancelled
	done     func(*Reply, error)
	sleeper  *sleeper // nil for a call from Start
	note     observe.Note

	queuedAt      time.Time
	waited        time.Duration // in the queue, in all
	waitedForConn bool          // the client had no connection when it was last queued
	resend        policy.Resend
	port          uint16 // on TCP, the local port of its latest sending

	attempt
	kept *keptRPC // made on first use, so that a call which only waits takes less memory

	cause   error  // why it was cancelled
	reply   *Reply // with err, the answer, and in the end the outcome
	err     error
	settled func(error) // Call.Settled, once that is owed
}

// An attempt is what belongs to the sending of a call on one connection.
type attempt struct {
	conn   *clientConn
	seq    uint64    // its order among the connection's calls
	sentAt time.Time // set only if the call is timed
	timed  bool      // its reply is a sample for Client.roundTrip

	sentHere  bool // it has gone out on this connection, though it may be going again
	answered  bool
	delegated bool // it has left a placeholder, which now waits for its reply
	blocking  bool // it is a placeholder, and may be holding up the calls behind it; see reviewPlaceholder

	lent bool // on TCP, the outbox has its buffers

	// These are for RDMA.
	owner   *rdmaWire // set once it holds anything of the wire's
	offer   chunks.Offer
	message []byte // a large Send, until it is posted
	keys    int    // its share of rdmaWire.keys
	copied  int64  // its share of rdmaDialer.copied
}

// A keptRPC is what an rpc keeps from one call to the next, so as to allocate nothing.
type keptRPC struct {
	header   rpcrdma.Header // that the latest sending on RDMA offered
	unmapped func(error)    // for frwr.Pool.UnmapAsync
	outgoing tcp.Message
}

// keep returns r.kept, which it makes if need be.
func (r *rpc) keep() *keptRPC {
	if r.kept == nil {
		r.kept = new(keptRPC)
		r.kept.unmapped, r.kept.outgoing.Sent = r.unmapped, r.written
	}
	return r.kept
}

// exposed reports whether the peer or the wire may still reach the call's buffers.
func (r *rpc) exposed() bool { return r.offer.MRs.Len() > 0 || r.lent }

// isLive reports whether closing the connection would disturb a call. An overdue call
// wants to go out again anyway, and a placeholder matters only while someone waits to
// hear that it has been settled.
func (r *rpc) isLive() bool {
	if r.state == abandoned {
		return r.settled != nil && r.err == nil
	}
	return r.state != overdue
}

// timeLeft returns the time to the nearer of a call's two deadlines, if it has any.
func (r *rpc) timeLeft(now time.Time) (left time.Duration, limited bool) {
	deadline, limited := r.ctx.Deadline()
	if !r.deadline.IsZero() && (!limited || r.deadline.Before(deadline)) {
		deadline, limited = r.deadline, true
	}
	if !limited {
		return 0, false
	}
	return deadline.Sub(now), true
}

// expired reports whether Call.Deadline has passed.
func (r *rpc) expired(now time.Time) bool { return !r.deadline.IsZero() && !r.deadline.After(now) }

// newRPC returns a blank call that holds xid, or nil if another call does.
func (c *Client) newRPC(xid uint32) *rpc {
	if !c.xids.Claim(xid) {
		return nil
	}
	r := c.rpcs.Get().(*rpc)
	r.XID, r.Call, r.holdsXID = xid, r, true
	return r
}

// recycle frees a call's XID, if it holds that, and keeps the rpc for reuse.
func (c *Client) recycle(r *rpc) {
	if r.holdsXID {
		c.xids.Release(r.XID)
	}
	kept, note := r.kept, r.note
	*r = rpc{}
	r.kept, r.note = kept, note
	c.rpcs.Put(r)
}

// end notes a call's outcome, and leaves it to w to tell the caller. The peer
// must have lost its access to the call's buffers. The caller holds the lock that
// guards counters and w.
func (r *rpc) end(reply *Reply, err error, counters *observe.Counters, w *clientWork) {
	counters.N[observe.Calls]++
	if err != nil {
		counters.N[observe.Errors]++
	}
	if err != nil && r.resend.Sends() > 0 {
		err = sentError{err}
		if !r.delegated {
			r.settled = r.call.Settled
		}
	}
	r.note.End(err)
	r.reply, r.err = reply, err
	w.ended.PushBack(&r.Entry)
}

// freeAttempts gives back the MRs and buffers of calls that have left their
// connections. Unmapping and clearing can be slow, so no lock may be held.
func freeAttempts(list *calls.List[rpc]) {
	for r := list.Front(); r != nil; r = r.Next() {
		if r.owner != nil {
			r.owner.free(r)
		}
	}
}

// contextError is the error of a call whose context has ended.
func contextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if cause == nil || errors.Is(cause, err) {
		return err
	}
	if errors.Is(cause, ErrMayHaveRun) {
		// The cause is another call's failure, as errgroup makes it, and that call's
		// having been sent says nothing about this one.
		return fmt.Errorf("%w: %v", err, cause)
	}
	return fmt.Errorf("%w: %w", err, cause)
}

// A callSet is the calls in one place: the Client's queue, or a connection. It
// finds them by XID, and tells its owner when one is due or its context ends.
// One timer serves all the calls, so that none costs an allocation.
type callSet struct {
	owner callOwner // whose lock guards the set
	calls.Table[rpc]
	deadlines calls.Deadlines[rpc]
	contexts  calls.Contexts[rpc] // of the calls from Start; RoundTrip waits on its own
	alarm     alarm.Alarm
	wakeAt    time.Time // when the alarm goes, or zero; no call is due before it
}

// A callOwner is what a callSet reports to. It is called with its lock held.
type callOwner interface {
	sendq.Owner

	// abort cancels a call. It does nothing to one that is cancelled already.
	abort(r *rpc, cause error)

	// expire acts on a call whose due time has come.
	expire(r *rpc, now time.Time)
}

func (s *callSet) init(owner callOwner) {
	s.owner, s.alarm.Ring = owner, s.expireDue
	s.contexts.Ended = func(ctx context.Context, g *calls.Group[rpc]) {
		cause := contextError(ctx)
		owner.Lock()
		defer owner.UnlockAndRun()
		for r := range s.contexts.Drain(g) {
			owner.abort(r, cause)
		}
	}
}

// add enters a call, and starts watching its deadline and its context.
func (s *callSet) add(r *rpc) {
	s.Insert(&r.Entry)
	if !r.deadline.IsZero() {
		s.setDue(r, r.deadline)
	}
	if r.sleeper == nil && r.ctx != nil {
		s.contexts.Add(r.ctx, &r.Entry)
	}
}

// remove undoes add.
func (s *callSet) remove(r *rpc) {
	s.Delete(&r.Entry)
	s.deadlines.Clear(&r.Entry)
	s.contexts.Remove(&r.Entry)
}

// setTimeout makes a call due after d, or at its deadline if that is sooner.
func (s *callSet) setTimeout(r *rpc, d time.Duration) {
	due := time.Now().Add(d)
	if !r.deadline.IsZero() && r.deadline.Before(due) {
		due = r.deadline
	}
	s.setDue(r, due)
}

// setDue replaces the time at which a call is due. Zero means never.
func (s *callSet) setDue(r *rpc, due time.Time) {
	if due.IsZero() {
		s.deadlines.Clear(&r.Entry)
		return
	}
	s.deadlines.Set(&r.Entry, due)
	// The alarm is never put back when a call leaves. So in steady state it is
	// due sooner already, and a call costs no work on a timer.
	if s.wakeAt.IsZero() || due.Before(s.wakeAt) {
		s.wakeAt = due
		s.alarm.Set(time.Until(due))
	}
}

// hasPassed reports whether a deadline, which may be zero, is in the past. It
// reads the clock only if the alarm does not show the answer.
func (s *callSet) hasPassed(deadline time.Time) bool {
	if deadline.IsZero() {
		return false
	}
	return (s.wakeAt.IsZero() || deadline.Before(s.wakeAt)) && time.Until(deadline) <= 0
}

func (s *callSet) expireDue() {
	s.owner.Lock()
	defer s.owner.UnlockAndRun()
	now := time.Now()
	r, next := s.deadlines.Pop(now)
	for ; r != nil; r, next = s.deadlines.Pop(now) {
		s.owner.expire(r, now)
	}
	if s.wakeAt = next; !next.IsZero() {
		s.alarm.Set(time.Until(next))
	}
}

// trim lets go of the memory that a burst of calls has left in an empty set.
func (s *callSet) trim() {
	if s.Len() == 0 {
		s.contexts.Reset()
		s.Table, s.deadlines = calls.Table[rpc]{}, calls.Deadlines[rpc]{}
	}
}

// stop ends the alarm and the watching of an empty set that takes no more calls.
func (s *callSet) stop() {
	s.trim()
	s.alarm.Stop()
}
