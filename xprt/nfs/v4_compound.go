package nfs

import (
	"context"
	"fmt"
	"io/fs"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt"
)

const (
	procCompound  = 1
	sessionIDSize = 16

	// A SEQUENCE's arguments and its result each start with the session's ID,
	// which so many words follow.
	sequenceArgWords, sequenceResultWords = 4, 5
)

// compound is the part of a request that only version 4.1 uses.
type compound struct {
	countAt    int    // the offset in the message of the number of operations
	sequenceAt int    // the offset of SEQUENCE's arguments
	ops        uint32 // how many operations the call has

	// once is the place, counted from 1, of an operation that must not run
	// twice, or 0.
	once uint32

	// mayHaveRun says that the change was sent in a session that has been lost since.
	mayHaveRun bool

	// status and results are the reply's status and its number of results. The
	// server stops at the first operation that fails.
	status  Status
	results uint32
}

// newCompound starts a COMPOUND (RFC 8881, section 16.2).
func (c *v4) newCompound() *request {
	const minorVersion = 1
	r := c.newRequest(4, procCompound, c.cred)
	r.putString("") // the tag
	r.putWords(minorVersion)
	r.countAt = len(r.msg)
	r.putWords(0)
	return r
}

// newSequence starts a COMPOUND with a SEQUENCE, whose arguments are filled in
// each time that it is sent.
func (c *v4) newSequence() *request {
	r := c.newCompound()
	r.putOp(opSequence)
	r.sequenceAt = len(r.msg)
	r.msg = append(r.msg, make([]byte, sessionIDSize+4*sequenceArgWords)...)
	return r
}

func (r *request) putOp(op uint32) {
	r.ops++
	r.setWord(r.countAt, r.ops)
	r.putWords(op)
}

// onlyOnce marks the latest operation as one that must not run twice. The server
// then keeps the reply, to answer the repeat that follows a lost connection.
func (r *request) onlyOnce(touches ...scope) {
	r.once = r.ops
	r.changes(touches...)
}

// result moves past the code and the status of the next result, which must be
// op's. It fails the decoder if op failed.
func (r *request) result(op uint32) {
	switch got, status := r.word(), Status(r.word()); {
	case status != 0:
		r.fail(r.refusal(status))
	case r.err == nil && got != op:
		r.fail(badReply("it has the result of operation %d in place of %d", got, op))
	}
}

// refusal returns the error for an operation's status.
func (r *request) refusal(status Status) error {
	if r.mayHaveRun {
		return mayHaveRun(refusal{status, prefix4})
	}
	return refusal{status, prefix4}
}

// exchange sends a COMPOUND once, and leaves the decoder at its first result, or failed.
func (c *v4) exchange(ctx context.Context, r *request) error {
	r.status, r.results = 0, 0
	if err := c.roundTrip(ctx, r); err != nil {
		return err
	}
	r.status = Status(r.word())
	r.opaque(maxOpaque) // the tag
	r.results = r.word()
	if r.err == nil && r.results == 0 && r.status != 0 {
		r.fail(refusal{r.status, prefix4})
	}
	return r.err
}

// send sends a COMPOUND that starts with SEQUENCE, and leaves the decoder past
// SEQUENCE's result, or failed. It sends it again, in a new session if need be,
// for as long as the server's answer shows that that is right.
func (c *v4) send(ctx context.Context, r *request) {
	if !c.inTurn(ctx, r) {
		return
	}
	for {
		s, slot, err := c.acquire(ctx, r.call.Deadline)
		if err != nil {
			r.decoder = decoder{err: err}
			break
		}
		if !c.sendOnSlot(ctx, r, s, slot) || !c.backOff(ctx, r, refusal{r.status, prefix4}) {
			break
		}
	}
	if r.mayHaveRun {
		r.err = mayHaveRun(r.err)
	}
}

// acquire waits for a free slot of a session that is not known to be lost.
func (c *v4) acquire(ctx context.Context, deadline time.Time) (*session, *slot, error) {
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	if s := c.session.Load(); s.lost.Err() == nil {
		select {
		case slot := <-s.free:
			return s, slot, nil
		default:
		}
	}
	var expired <-chan time.Time
	if !deadline.IsZero() {
		expired = time.After(time.Until(deadline))
	}
	for {
		s := c.session.Load()
		free, lost := s.free, s.lost.Done()
		var attempt *recovery
		var recovered <-chan struct{}
		if s.lost.Err() != nil {
			attempt = c.recover(s)
			free, lost, recovered = nil, nil, attempt.done
		}
		select {
		case slot := <-free:
			return s, slot, nil
		case <-lost:
		case <-recovered:
			if attempt.err != nil {
				return nil, nil, attempt.err
			}
		case <-ctx.Done():
			return nil, nil, ctx.Err()
		case <-expired:
			return nil, nil, context.DeadlineExceeded
		case <-c.background.Done():
			return nil, nil, fs.ErrClosed
		}
	}
}

// sequence sends the COMPOUND once, as the slot's next call. It returns nil if the
// server's SEQUENCE succeeded, and otherwise the decoder's error.
func (c *v4) sequence(ctx context.Context, r *request, s *session, slot *slot) error {
	// The message has room for the arguments, so appending overwrites them.
	args := encoder{append(r.msg[:r.sequenceAt], s.id[:]...)}
	args.putWords(slot.next, slot.id, uint32(cap(s.free)-1))
	args.putBool(r.once != 0)
	if err := c.exchange(ctx, r); err != nil {
		return err
	}
	r.result(opSequence)
	r.take(sessionIDSize + 4*sequenceResultWords)
	return r.err
}

// sendOnSlot sends the COMPOUND and gives the slot up. It reports whether to send
// it again. The rules are those of RFC 8881, section 2.10.6.
func (c *v4) sendOnSlot(ctx context.Context, r *request, s *session, slot *slot) (again bool) {
	err := c.sequence(ctx, r, s, slot)
	for statusOf(err) == statusDelay {
		// This may be the transport's repeat of a call that is still running. Only
		// the same slot and number can tell, so the slot is kept.
		if !c.backOff(ctx, r, err) {
			r.err = fmt.Errorf("%w (%w)", r.err, xprt.ErrMayHaveRun)
			c.abandon(r, s, slot)
			return false
		}
		err = c.sequence(ctx, r, s, slot)
	}

	switch status := statusOf(err); {
	case err == nil, status == statusRetryUncachedRep, status == statusSeqFalseRetry:
		slot.next++
		s.free <- slot
	case endsSession(status):
		s.lose()
		r.mayHaveRun = r.repeated
		return true
	default:
		c.abandon(r, s, slot)
		return false
	}

	switch r.status {
	case statusDelay, statusGrace:
		return r.once == 0 || r.results <= r.once
	case statusRetryUncachedRep, statusSeqFalseRetry:
		// The call ran before its connection was lost, and the reply was not kept.
		if r.once != 0 {
			r.decoder = decoder{err: fmt.Errorf("%w (%w)", refusal{r.status, prefix4}, xprt.ErrMayHaveRun)}
		}
		return r.once == 0
	}
	return false
}

// endsSession reports whether SEQUENCE's status says that the server lacks the
// session, or disagrees about its slots. The COMPOUND has not run.
func endsSession(status Status) bool {
	switch status {
	case statusBadSession, statusDeadSession, statusStaleClientID, statusSeqMisordered, statusBadSlot, statusBadHighSlot:
		return true
	}
	return false
}

// abandon gives up on a failed call, and settles its slot in the background.
func (c *v4) abandon(r *request, s *session, slot *slot) {
	end := func() {}
	if r.touches[0] != (scope{}) {
		end = c.doubts.add(r.touches)
	}
	c.spawn(func() {
		defer end()
		c.settle(s, slot)
	})
}

// settle frees a slot whose call was abandoned, so that it is not known whether
// the server has used up its number. It sends a SEQUENCE alone with that same
// number. The server either runs it, and will then refuse the abandoned call if
// that still arrives, or answers it as a repeat once that call has ended.
// Either way the number is used up.
func (c *v4) settle(s *session, slot *slot) {
	r := c.newSequence()
	defer r.free()
	r.call.MaxReply += cachedReply // The answer may be the other call's reply.
	for s.lost.Err() == nil {
		r.call.Deadline = time.Time{} // The change is in doubt for as long as this takes.
		err := c.sequence(s.lost, r, s, slot)
		status := statusOf(err)
		if err == nil || status == statusRetryUncachedRep || status == statusSeqFalseRetry {
			slot.next++
			s.free <- slot
			return
		}
		if status != statusDelay || !c.backOff(s.lost, r, err) {
			s.lose()
		}
	}
}
