package xprt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/policy"
	"github.com/xprtrdma/xprtrdma/xprt/internal/worklock"
)

const (
	// unmapTimeout bounds a cancelled call's wait for its buffers to be out of the
	// wire's reach. Closing the connection then does it, with no help from the peer.
	unmapTimeout = 2 * time.Second

	// abandonTimeout bounds how long a cancelled call holds its credit, and
	// settleTimeout how long one does for which Call.Settled is owed.
	abandonTimeout = 60 * time.Second
	settleTimeout  = 5 * time.Minute
)

// The reasons for which a Client gives up a connection that still works.
var (
	errReplaced      = errors.New("the connection was given up")
	errStalled       = fmt.Errorf("%w: calls were waiting, and those that held its credits got no reply", errReplaced)
	errBlocked       = fmt.Errorf("%w: a cancelled call may be holding up those behind it", errReplaced)
	errNeverAnswered = fmt.Errorf("%w: the peer did not answer a cancelled call", errReplaced)
	errRepeatDropped = fmt.Errorf("%w: a call got no reply, so the server may have dropped it", errReplaced)
)

var errUnmapStalled = fmt.Errorf("a cancelled call's keys were not invalidated within %v", unmapTimeout)

// A wire is how the calls of one connection travel: an rdmaWire or a tcpWire. It is
// guarded by the connection's lock, which its methods need unless they say otherwise.
type wire interface {
	// start lets calls flow, once the Client has adopted the connection.
	start()

	// hasRoom reports whether the wire can take a call for which there is a credit.
	hasRoom() bool

	// backlogged reports whether calls are piling up because the server does not read.
	backlogged() bool

	// send sends a call in state marshalling, and tells the connection by noteSent. Or it
	// ends the call with an error. It may drop the lock meanwhile, by way of prepare. If
	// the connection fails first, the call stays unsent, for teardown to queue again.
	send(r *rpc)

	// unmap starts to take back the buffers of an exposed call that has its reply, and
	// revoke those of one that has none. Both lead to rpc.reclaimed, unless the
	// connection ends first. needsGrace reports whether revoke might end the connection.
	unmap(r *rpc)
	revoke(r *rpc)
	needsGrace(r *rpc) bool

	// answerCallback sends the reply to a call from the server, and frees its place in
	// backCalls. No lock may be held.
	answerCallback(record *observe.Record, resp *Response, size int64) error

	// takeFlush reports whether anything has been posted since it was last called. If so,
	// flush must follow once the lock is dropped. more is as in verbs.QP.Flush.
	takeFlush() bool
	flush(more bool)

	// fail ends the connection, and supervise returns once it has ended. close then
	// waits until no buffer is within the wire's reach, and returns why it ended. Those
	// two run with no lock held. release and then closePools free what the wire holds:
	// the first under the lock, and the second when the calls have given theirs back.
	fail(cause error)
	supervise(keepAlive time.Duration)
	close() error
	release(cause error)
	closePools()

	connInfo(credits int) ConnInfo
	addTo(s *observe.Counters)
}

// A clientConn is one connection of a Client, with the calls that hold its credits. It
// sees each through its reply, its cancel or its repeat, alike on every wire. It is
// thrown away whole after any failure.
type clientConn struct {
	// These do not change once the connection is open.
	client     *Client
	wire       wire
	ctx        context.Context // of backchannel handlers
	stop       context.CancelCauseFunc
	maxCredits int

	// onStream says that the wire is a byte stream. It has no credits of its own, so a
	// call can be repeated on it. And many servers run its calls one at a time.
	onStream bool
	port     uint16 // the local one, on TCP

	// mu guards the rest. It is dropped by UnlockAndRun; see clientWork.
	mu worklock.Mutex[clientWork]
	connLife
	counters  observe.Counters
	calls     callSet // each holds a credit
	credits   int     // the server's latest grant
	window    policy.Window
	backCalls int // backchannel handlers that are running

	lastSeq     uint64 // counts the calls that it has taken
	answeredSeq uint64 // the highest seq that has had a reply
	replies     uint64
	silence     policy.Silence
	resentReply time.Time // of the latest reply to a call that had been sent again

	unlocked int           // calls whose buffers the wire uses with the lock dropped
	relocked chan struct{} // if set, is closed when the last of them is back

	whyStale   error // from state stale on
	mayRecover bool  // it is stale or draining only for want of a reply
	blocked    bool  // it takes no calls, because a cancelled one may hold them up
}

func (c *Client) newConn() *clientConn {
	cc := &clientConn{client: c}
	cc.observer = c.observer
	cc.calls.init(cc)
	cc.ctx, cc.stop = context.WithCancelCause(c.ctx)
	return cc
}

// Lock implements sendq.Owner.
func (cc *clientConn) Lock() { cc.mu.Lock() }

// UnlockAndRun drops the connection's lock and does all that was left for then,
// which may run the user's callbacks. No other lock may be held.
func (cc *clientConn) UnlockAndRun() {
	var w clientWork
	cc.unlockAndFlush(&w, false)
	cc.client.run(&w)
}

// unlockAndFlush drops the connection's lock and starts the I/O that was posted under
// it. It leaves the rest of the work in w, which must be empty.
func (cc *clientConn) unlockAndFlush(w *clientWork, more bool) {
	flush := cc.wire.takeFlush()
	cc.mu.UnlockTakingWork(w)
	if flush {
		cc.wire.flush(more)
	}
}

// trim lets go of the memory that a burst of calls has left behind.
func (cc *clientConn) trim() {
	cc.calls.trim()
	cc.client.xids.Trim()
}

// addTo adds the connection's counters and levels to a snapshot.
func (cc *clientConn) addTo(s *observe.Counters) {
	cc.mu.Lock()
	defer cc.mu.UnlockWithNoWork()
	s.Add(&cc.counters)
	cc.wire.addTo(s)
	s.N[observe.Connections]++
	s.N[observe.Credits] += uint64(cc.credits)
	s.N[observe.InFlight] += uint64(cc.calls.Len())
}

// hasCredit reports whether the connection can take a call (RFC 8166, 3.3.1).
func (cc *clientConn) hasCredit() bool {
	switch {
	case cc.calls.Len() >= cc.credits:
		return false
	case cc.state == open, cc.state == stale && !cc.blocked:
		return cc.wire.hasRoom()
	}
	return false
}

// take gives a call one of the connection's credits. The wire's send must follow.
func (cc *clientConn) take(r *rpc) {
	if cc.calls.Len() == 0 {
		cc.silence = policy.Silence{} // An idle connection owes no reply.
	}
	cc.lastSeq++
	r.state, r.conn, r.seq = marshalling, cc, cc.lastSeq
	cc.calls.add(r)
}

// prepare drops the lock to run step, which makes a call ready to be sent. It reports
// whether the call is to be sent, and otherwise has seen to it.
func (cc *clientConn) prepare(r *rpc, step func(*rpc) error) bool {
	cc.unlocked++
	var pending clientWork // if a timer is repeating the call, and has ended others
	cc.mu.UnlockTakingWork(&pending)
	err := step(r)
	cc.mu.Lock()
	cc.mu.Work = pending
	return cc.prepared(r, err)
}

// sign runs the call's BeforeSend, as a step of prepare.
func (r *rpc) sign() error { return r.call.beforeSend(r.size) }

// prepared is the part of prepare that follows its step.
func (cc *clientConn) prepared(r *rpc, err error) bool {
	cc.relock()
	if cc.ended() {
		return false
	}
	// If it was cancelled meanwhile, the peer has heard nothing of this sending.
	switch err = cmp.Or(r.cause, err); {
	case err == nil:
		return true
	case r.sentHere: // But it has the one that this was to repeat.
		r.cause = err
		cc.revoked(r)
	default:
		cc.end(r, nil, err)
	}
	return false
}

// relock notes that the wire no longer uses a call's buffers with the lock dropped.
func (cc *clientConn) relock() {
	if cc.unlocked--; cc.unlocked == 0 && cc.relocked != nil {
		close(cc.relocked)
		cc.relocked = nil
	}
}

// noteSent counts a sending, and starts the wait for its reply if that has a limit.
func (cc *clientConn) noteSent(r *rpc) {
	r.state, r.sentHere = sent, true
	r.resend.Sent()
	cc.counters.N[observe.BytesSent] += uint64(r.size.Call)
	if r.resend.Sends() > 1 {
		cc.counters.N[observe.Resends]++
	} else if r.call.ResendAfter <= 0 || !cc.mayResend(r) {
		return
	}
	cc.calls.setTimeout(r, r.resend.Wait(r.call.ResendAfter, cc.client.cfg.Reconnects))
}

// mayResend reports whether a call may go out once more.
func (cc *clientConn) mayResend(r *rpc) bool {
	return r.resend.Sends() == 0 || !r.call.AtMostOnce && !r.resend.Spent(cc.client.cfg.Reconnects)
}

// awaiting returns the call that a reply with that XID answers, or nil.
func (cc *clientConn) awaiting(xid uint32) *rpc {
	r := cc.calls.Get(xid)
	if r == nil || r.state == marshalling || r.answered {
		return nil
	}
	return r
}

// countReply learns what it can from the fact and the time of a reply. It reports
// whether the call still wants the reply, in which case finish must follow.
func (cc *clientConn) countReply(r *rpc) (wanted bool) {
	cc.replies++
	cc.answeredSeq = max(cc.answeredSeq, r.seq)
	switch {
	case cc.mayRecover && !cc.ended():
		// Being open keeps it from closing until reinstate has decided.
		cc.state, cc.whyStale = open, nil
		cc.mayRecover, cc.blocked = false, false
		cc.mu.Work.recovered = cc
	case cc.replies == 1 && cc.state != draining:
		cc.mu.Work.proven = true
	}
	if r.resend.Sends() > 1 {
		cc.resentReply = time.Now()
	}
	if estimate := &cc.client.roundTrip; r.timed {
		estimate.Store(int64(policy.RoundTrip(estimate.Load()).Toward(time.Since(r.sentAt))))
	}
	if expired := r.cause != nil && errors.Is(r.cause, context.DeadlineExceeded); cc.window.Count(expired, cc.credits) {
		cc.window.Review(cc.credits, cc.client.waiters.Load() > 0)
	}

	r.answered = true
	switch r.state {
	case abandoned:
		cc.dropPlaceholder(r)
		return false
	case revoking:
		r.offer.MRs.Answered()
		return false // What the server wrote may have been discarded, so this is no answer.
	}
	return true
}

// finish ends a call whose reply or err has been set, once its buffers are its own again.
func (cc *clientConn) finish(r *rpc) {
	if !r.exposed() {
		cc.settle(r)
		return
	}
	r.state = unmapping
	if r.cause != nil {
		cc.calls.setTimeout(r, unmapTimeout)
	} else {
		cc.calls.setDue(r, r.deadline) // in place of any time to send it again
	}
	cc.wire.unmap(r)
}

// reclaimed carries on with a call whose buffers the wire has given back.
func (r *rpc) reclaimed() {
	if r.state == unmapping {
		r.conn.settle(r)
	} else {
		r.conn.revoked(r)
	}
}

// settle ends a call that has its answer, and whose buffers the peer can no
// longer reach.
func (cc *clientConn) settle(r *rpc) {
	reply, err := r.reply, r.err
	if reply != nil && r.offer.HasReplyChunk() {
		err = r.completeChunks(reply)
	}
	if err == nil && !rpcmsg.Is(reply.Msg, r.XID, rpcmsg.TypeReply) { // RFC 8166, 4.2.1
		err = fmt.Errorf("%w: its RPC message is not a reply with XID %#x", ErrBadReply, r.XID)
	}
	if err != nil {
		if reply != nil && reply.chunk != nil {
			reply.dirty = len(reply.chunk) // A server that answers so may have written anywhere.
		}
		reply.Release()
		cc.end(r, nil, err)
		return
	}
	size := len(reply.Msg)
	for _, p := range reply.Placed {
		size += len(p)
	}
	cc.counters.N[observe.BytesReceived] += uint64(size)
	r.note.Replied(reply.Msg, size)
	cc.end(r, reply, nil)
}

// leave takes a call off the connection, which frees its credit.
func (cc *clientConn) leave(r *rpc) {
	cc.calls.remove(r)
	if r.keys > 0 {
		r.owner.keys -= r.keys
	}
	if cc.state != open {
		cc.closeIfDone()
	}
}

// end ends a call whose buffers the peer cannot reach.
func (cc *clientConn) end(r *rpc, reply *Reply, err error) {
	cc.leave(r)
	if err != nil && r.waited >= time.Millisecond {
		err = &waitError{cause: err, waited: r.waited, forConn: r.waitedForConn}
	}
	r.end(reply, err, &cc.counters, &cc.mu.Work)
}

// sendElsewhere puts a call, whose buffers the peer cannot reach, back in the
// Client's queue.
func (cc *clientConn) sendElsewhere(r *rpc) {
	r.note.Leaving()
	cc.leave(r)
	cc.mu.Work.again.PushBack(&r.Entry)
}

// abort implements callOwner. The call ends now if the peer has no access to its
// buffers, and otherwise once it has lost that.
func (cc *clientConn) abort(r *rpc, cause error) {
	if r.cause != nil {
		return
	}
	r.cause, r.deadline = cause, time.Time{}
	switch grace := cc.client.cfg.CancelGrace; {
	case r.state == marshalling:
		cc.calls.setDue(r, time.Time{}) // prepare or teardown ends it
	case r.state == unmapping || r.state == revoking:
		cc.calls.setTimeout(r, unmapTimeout)
	case grace > 0 && cc.wire.needsGrace(r):
		r.state = inGrace
		cc.calls.setTimeout(r, grace)
	default:
		cc.revoke(r)
	}
}

// expire implements callOwner.
func (cc *clientConn) expire(r *rpc, now time.Time) {
	if r.expired(now) {
		cc.abort(r, context.DeadlineExceeded)
		return
	}
	switch r.state {
	case sent:
		cc.repeat(r, now)
	case inGrace, overdue:
		cc.revoke(r)
	case unmapping, revoking:
		cc.wire.fail(errUnmapStalled)
	case abandoned:
		cc.reviewPlaceholder(r)
	}
}

// repeat acts on a call whose wait for a reply has run out.
//
// On RDMA it may go again only on another connection, since on this one nobody could
// tell whether one reply is to come or two, and so how many credits are free. On a
// stream it goes again here, where the server's reply cache knows it by the port.
func (cc *clientConn) repeat(r *rpc, now time.Time) {
	wait := r.resend.Wait(r.call.ResendAfter, cc.client.cfg.Reconnects)
	since := now.Sub(cc.resentReply)
	switch {
	case since < wait && r.resend.Sends() > 1:
		// The server is working through the calls that were sent again, and this one
		// may just be waiting its turn.
		cc.calls.setTimeout(r, wait-since)
		return
	case !cc.mayResend(r):
		cc.abort(r, connLost(fmt.Errorf("the call was sent %d times, which is all that Reconnects allows, and got no reply within %v", r.resend.Sends(), wait)))
		return
	case r.lent, cc.wire.backlogged():
		cc.calls.setTimeout(r, wait) // The server may not even have read it yet.
		return
	}
	r.resend.Silent(wait)
	cc.calls.setDue(r, r.deadline)
	switch {
	case cc.ended():
	case cc.onStream:
		r.state = marshalling
		cc.wire.send(r)
	case cc.state == draining:
		cc.retire(errRepeatDropped) // It must never be given that call again.
		cc.revoke(r)
	default:
		// It moves when the connection starts to drain, or closes for want of a live call.
		r.state = overdue
		cc.retire(errRepeatDropped)
	}
}

// revoke takes back the buffers of a call that is leaving without a reply, either
// because it is cancelled or to go out again on another connection. On RDMA this is
// the sync unmap.
func (cc *clientConn) revoke(r *rpc) {
	if !r.exposed() {
		cc.revoked(r)
		return
	}
	r.state = revoking
	cc.calls.setTimeout(r, unmapTimeout)
	cc.wire.revoke(r)
}

// revoked carries on with such a call, once its buffers are its own again.
func (cc *clientConn) revoked(r *rpc) {
	var p *rpc
	if !r.answered {
		p = cc.makePlaceholder(r)
		cc.calls.add(p) // before the call leaves, lest the connection seem done
	}
	if r.cause != nil {
		cc.end(r, nil, r.cause)
	} else {
		cc.sendElsewhere(r)
	}
	if p == nil {
		return
	}
	switch left := policy.BlockTime - time.Since(p.sentAt); {
	case !p.blocking:
		cc.calls.setTimeout(p, p.patience())
	case left > 0:
		cc.calls.setTimeout(p, left)
	default:
		cc.reviewPlaceholder(p) // before the caller can make its next call
	}
}

// makePlaceholder returns what stays on the connection when a call leaves it
// unanswered. The server still has the call, so it still uses a credit (RFC 8166,
// 3.3.1). The server also has its keys, which differ from their MRs' next ones in
// only 8 bits, so the placeholder keeps the MRs out of use. For a cancelled call
// it keeps the XID too, so that the late reply cannot pass for another call's.
func (cc *clientConn) makePlaceholder(r *rpc) *rpc {
	p := &rpc{state: abandoned, cause: r.cause}
	p.XID, p.Call = r.XID, p
	p.attempt = attempt{conn: cc, seq: r.seq, sentAt: r.sentAt, timed: r.timed, blocking: cc.onStream}
	p.owner, p.offer = r.owner, r.offer.HandOver()
	p.keys, p.copied, r.keys, r.copied = r.keys, r.copied, 0, 0
	if r.cause != nil {
		r.holdsXID, p.holdsXID = false, true
		r.delegated, p.settled = true, r.call.Settled
	}
	return p
}

// patience is how long a placeholder waits for its reply.
func (p *rpc) patience() time.Duration {
	if p.settled != nil {
		return settleTimeout
	}
	return abandonTimeout
}

// reviewPlaceholder acts on a placeholder that is due. On a stream that is first the
// case after policy.BlockTime: if no later call has had a reply by then, the server may
// be one that runs calls one at a time, and so new calls go to a new connection.
func (cc *clientConn) reviewPlaceholder(p *rpc) {
	lastConn := cc.client.cfg.Reconnects == ReconnectNever
	switch {
	case p.blocking:
		p.blocking = false
		cc.calls.setTimeout(p, p.patience())
		if cc.answeredSeq < p.seq && cc.state == open && !lastConn {
			cc.retire(errBlocked)
			cc.mayRecover, cc.blocked = true, true
			cc.silence = policy.Silence{}
		}
	case lastConn && (cc.hasCredit() || cc.hasLiveCall()):
		cc.calls.setTimeout(p, p.patience()) // There will be no other connection, and this one is still of use.
	default:
		p.err = errNeverAnswered
		cc.retire(errNeverAnswered)
	}
}

// dropPlaceholder frees a placeholder, once its reply has come or its connection
// has ended.
func (cc *clientConn) dropPlaceholder(p *rpc) {
	cc.leave(p)
	cc.mu.Work.ended.PushBack(&p.Entry)
}

// checkStall asks for the connection to be replaced, and reports true, if it has held up
// the waiting calls for long enough. The watchdog calls it.
func (cc *clientConn) checkStall(now time.Time) bool {
	silent := cc.silence.Observe(now, cc.replies)
	if silent < policy.StallTime {
		return false
	}
	// Only a reply or a replacement would lift these limits, and neither is coming.
	cc.window, cc.blocked = policy.OpenWindow(cc.maxCredits), false
	if cc.state != open || cc.hasCredit() || cc.client.cfg.Reconnects == ReconnectNever {
		return false
	}
	doubtful := cc.replies == 0
	for r := range cc.calls.All {
		if r.state == abandoned || r.cause != nil || r.resend.Sends() > 1 {
			doubtful = true
		}
	}
	if silent < policy.Patience(doubtful, policy.RoundTrip(cc.client.roundTrip.Load())) {
		return false
	}
	cc.retire(errStalled)
	cc.mayRecover = true // which is moot if retire has closed it
	return true
}

// retire asks for the connection to be replaced, for a reason that no reply will undo.
func (cc *clientConn) retire(why error) {
	switch cc.state {
	case open:
		cc.observer.Log(slog.LevelWarn, "replacing a connection", cc.peer(), slog.String("cause", why.Error()))
		fallthrough
	case stale:
		cc.state, cc.mu.Work.wantsDial = stale, true
		fallthrough
	case draining:
		cc.whyStale, cc.mayRecover = why, false
		cc.closeIfDone()
	}
}

// startDraining makes the connection take no more calls. One that was not stale has only
// made way for another, and so may come back.
func (cc *clientConn) startDraining() {
	if cc.ended() {
		return
	}
	cc.state = draining
	if cc.whyStale == nil {
		cc.whyStale, cc.mayRecover = errStalled, true
	}
	for r := range cc.calls.All {
		if r.state == overdue {
			cc.calls.setTimeout(r, 0) // It can go now, but not from under the Client's lock.
		}
	}
	cc.closeIfDone()
}

// closeIfDone ends a stale or draining connection that has no live call left.
func (cc *clientConn) closeIfDone() {
	if (cc.state == stale || cc.state == draining) && !cc.hasLiveCall() {
		cc.wire.fail(cc.whyStale)
	}
}

func (cc *clientConn) hasLiveCall() bool {
	for r := range cc.calls.All {
		if r.isLive() {
			return true
		}
	}
	return false
}

// discard frees a connection that has not been adopted. No lock may be held.
func (cc *clientConn) discard(cause error) {
	cc.mu.Lock()
	cc.wire.fail(cause)
	cc.mu.UnlockWithNoWork()
	cc.client.runOffCaller(cc.teardown())
}

// teardown frees a connection that has ended, and ends its calls or queues them
// again. It returns the work that is left. No lock may be held.
func (cc *clientConn) teardown() *clientWork {
	c := cc.client
	cc.mu.Lock()
	cc.state = failed
	if cc.unlocked > 0 { // No more can start, and these may use the wire's pools.
		cc.relocked = make(chan struct{})
	}
	relocked := cc.relocked
	cc.mu.UnlockWithNoWork()
	if relocked != nil {
		<-relocked
	}
	cause := cc.wire.close()
	cc.stop(cause)

	w := new(clientWork)
	cc.mu.Lock()
	cc.wire.release(cause)
	cc.recoverCalls(cause)
	cc.calls.stop()
	cc.mu.UnlockTakingWork(w)
	freeAttempts(&w.ended)
	freeAttempts(&w.again)
	cc.wire.closePools()

	c.mu.Lock()
	c.forget(cc, cause, &w.again)
	c.unlockAdding(w)
	return w
}

// recoverCalls deals with the calls of a connection whose wire is closed, so that the
// peer has lost its access to all of them. Those that are still wanted are sent again,
// with the same XID and new chunks (RFC 8167, 5.4).
func (cc *clientConn) recoverCalls(cause error) {
	lost := connLost(cause)
	hopeless := cc.replies == 0 && isRefusal(cause)
	if cc.client.ctx.Err() != nil {
		lost, hopeless = errClientClosed, true
	}
	for _, r := range slices.SortedFunc(cc.calls.All, func(a, b *rpc) int { return cmp.Compare(a.seq, b.seq) }) {
		switch {
		case r.state == abandoned:
			r.err = lost
			cc.dropPlaceholder(r)
		case r.state == unmapping:
			cc.settle(r)
		case r.cause != nil:
			cc.end(r, nil, r.cause)
		case hopeless || !cc.mayResend(r):
			cc.end(r, nil, lost)
		default:
			cc.sendElsewhere(r)
		}
	}
}

// serveCallback runs the handler for a call from the server, which the wire has counted
// in backCalls. It runs on a goroutine of its own.
func (cc *clientConn) serveCallback(req *Request) {
	handler := cc.client.cfg.Backchannel
	if handler == nil {
		handler = HandlerFunc(func(_ context.Context, _ *Request, resp *Response) {
			resp.Msg = rpcmsg.AppendAccepted(nil, word(req.Msg), rpcmsg.ProgUnavail)
		})
	}
	var resp Response
	xid := word(req.Msg)
	record := cc.trace.Serve(xid, req.Msg, len(req.Msg), 0, nil)
	contain.Run(func() { handler.ServeRPC(record.Context(cc.trace.HandlerContext(cc.ctx)), req, &resp) }, func(fault error) {
		defer resp.finish(cc.observer)
		size, err := resp.check(xid, req, cc.observer, fault)
		record.Replied(resp.Msg, int(size))
		record.End(cmp.Or(cc.wire.answerCallback(record, &resp, size), err))
	})
}
