package nfs

import (
	"context"
	"errors"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// sequenceArgsSize is that of a session's ID and four words.
const sequenceArgsSize = 32

// compound is the part of a request that only version 4 uses.
type compound struct {
	countAt    int    // the offset in the message of the number of operations
	sequenceAt int    // the offset of SEQUENCE's arguments
	ops        uint32 // how many operations the call has

	// once is the place, counted from 1, of an operation that must not run twice, or 0.
	once uint32

	// needed, if not 0, is how many operations must succeed for the reply to stand. The
	// call is not sent again for the sake of those after them.
	needed uint32

	// state, if set, is the open file whose ID belongs at the offset stateAt.
	state   *openState
	stateAt int

	// session is the one that the call was last sent in. If pinned is set it is given
	// beforehand, and the call fails with BADSESSION rather than go in another.
	session *session
	pinned  bool

	// mayHaveRun says that the change was sent in a session that has been lost since.
	mayHaveRun bool

	// replyLost says that the call has run once, and that nobody has kept its reply.
	replyLost bool

	// settled is set if the call was abandoned, and is closed when it can no longer run.
	settled chan struct{}

	// status and results are the reply's status and its number of results. The
	// server stops at the first operation that fails.
	status  Status
	results uint32
}

// newCompound starts a COMPOUND (RFC 8881, section 16.2).
func (c *v4) newCompound(cred rpcmsg.Auth) *request {
	r := c.newRequest(nfsproto.ProgramNFS, 4, nfsproto.ProcCompound, cred)
	r.args.String("") // the tag
	r.args.Word(c.minor)
	r.countAt = r.args.Reserve()
	return r
}

// newSequence starts a COMPOUND with a SEQUENCE, whose arguments are filled in
// each time that it is sent.
func (c *v4) newSequence() *request {
	r := c.newCompound(*c.cred.Load())
	r.putOp(nfsproto.OpSequence)
	r.sequenceAt = len(r.args.Msg)
	r.args.Fixed(make([]byte, sequenceArgsSize))
	return r
}

func (r *request) putOp(op uint32) {
	r.ops++
	r.args.SetWord(r.countAt, r.ops)
	r.args.Word(op)
}

// putState appends the ID of an open file's state, which is filled in each time that
// the call is sent. For nil it appends the anonymous ID.
func (r *request) putState(state *openState) {
	r.state, r.stateAt = state, len(r.args.Msg)
	r.args.StateID(nfsproto.StateID{})
}

// overwrite returns an encoder that replaces what the message has from an offset on.
func (r *request) overwrite(offset int) nfsproto.Encoder {
	return nfsproto.Encoder{Msg: r.args.Msg[:offset]}
}

// onlyOnce marks the latest operation as one that must not run twice. The server
// then keeps the reply, to answer the repeat that follows a lost connection.
func (r *request) onlyOnce(touches ...scope) {
	r.once = r.ops
	r.changes(touches...)
}

func (r *request) pin(s *session) { r.session, r.pinned = s, true }

// result moves past the code and the status of the next result, which must be
// op's. It fails the decoder if op failed, and returns the decoder's error.
func (r *request) result(op uint32) error {
	r.skipResult(op)
	return r.err()
}

// skipResult is result for a caller that looks at the error later.
func (r *request) skipResult(op uint32) {
	switch got, status := r.res.Word(), Status(r.res.Word()); {
	case status != 0 && r.mayHaveRun:
		r.res.Fail(mayHaveRun(refusal{status, nfsproto.NFS4}))
	case status != 0:
		r.res.Fail(refusal{status, nfsproto.NFS4})
	case r.res.Err == nil && got != op:
		r.res.Fail(badReply("it has the result of operation %d in place of %d", got, op))
	}
}

// exchange sends a COMPOUND once, and leaves the decoder at its first result, or failed.
func (c *v4) exchange(ctx context.Context, r *request) error {
	r.status, r.results = 0, 0
	if err := c.roundTrip(ctx, r); err != nil {
		return err
	}
	r.status = Status(r.res.Word())
	r.res.Opaque(nfsproto.MaxOpaque) // the tag
	r.results = r.res.Word()
	if r.results == 0 && r.status != 0 {
		r.res.Fail(refusal{r.status, nfsproto.NFS4})
	}
	return r.err()
}

// send sends a COMPOUND that starts with SEQUENCE, and leaves the decoder past
// SEQUENCE's result, or failed. It sends it again, in a new session if need be,
// for as long as the server's answer shows that that is right.
func (c *v4) send(ctx context.Context, r *request) {
	err := c.inTurn(ctx, r)
	for refusedStates := 0; err == nil; {
		var again error
		if again, err = c.attempt(ctx, r); again == nil {
			break
		}
		if refusesState(statusOf(again)) {
			if refusedStates++; refusedStates > maxReopens {
				break
			}
		}
		err = c.backOff(ctx, &r.pacer, again)
	}
	if r.mayHaveRun {
		err = mayHaveRun(err)
		if len(c.routes) > 1 { // The lost session's server may be cut off, and still at work.
			time.AfterFunc(c.DoubtTime, c.doubts.add(r.touches))
		}
	}
	if err != nil {
		_ = r.fail(err)
	}
}

// attempt sends the COMPOUND in one slot. It returns a reason to send it again, or an
// error, or neither if the reply stands. The rules are those of RFC 8881, section 2.10.6.
func (c *v4) attempt(ctx context.Context, r *request) (again, err error) {
	slot, id, err := c.prepare(ctx, r)
	if err != nil {
		return nil, err
	}
	s := r.session
	err = c.sequence(ctx, r, s, slot)
	if errors.Is(err, gss.ErrAuth) && !errors.Is(err, xprt.ErrMayHaveRun) {
		s.slots.release(slot, false) // The call has not run, so there is nothing to settle.
		return nil, err
	}
	for statusOf(err) == nfsproto.ErrDelay {
		// This may be the transport's repeat of a call that is still running. Only
		// the same slot and number can tell, so the slot is kept.
		if err := c.backOff(ctx, &r.pacer, err); err != nil {
			c.abandon(r, slot)
			return nil, mayHaveRun(err)
		}
		err = c.sequence(ctx, r, s, slot)
	}

	switch status := statusOf(err); {
	case err == nil, status == nfsproto.ErrRetryUncachedRep, status == nfsproto.ErrSeqFalseRetry:
		s.slots.release(slot, true)
	case status == nfsproto.ErrConnNotBound:
		s.slots.release(slot, false)
		c.bind(ctx, s, r.route)
		return err, nil
	case status == nfsproto.ErrBadHighSlot, status == nfsproto.ErrBadSlot && slot.id > 0:
		s.slots.refuse(slot.id)
		s.slots.release(slot, false)
		r.mayHaveRun = r.repeated
		return err, nil
	case endsSession(status):
		s.lose(status)
		r.mayHaveRun = r.repeated
		return err, nil
	default:
		c.abandon(r, slot)
		if r.repeated { // A server that denies the repeat may have run the first.
			err = mayHaveRun(err)
		}
		return nil, err
	}

	switch {
	case r.status == nfsproto.ErrRetryUncachedRep, r.status == nfsproto.ErrSeqFalseRetry:
		// The call ran before its connection was lost, and the reply was not kept.
		r.replyLost = true
		if r.once != 0 {
			return nil, mayHaveRun(refusal{r.status, nfsproto.NFS4})
		}
	case r.once != 0 && r.results > r.once: // The change has been made.
		return nil, nil
	case r.needed != 0 && r.results > r.needed:
		return nil, nil
	case r.status == nfsproto.ErrDelay, r.status == nfsproto.ErrGrace:
	case r.state != nil && refusesState(r.status):
		c.revoked(r.state, id)
	default:
		return nil, nil
	}
	return refusal{r.status, nfsproto.NFS4}, nil
}

// prepare takes a slot, and gives the call its session and the ID that its state has there.
func (c *v4) prepare(ctx context.Context, r *request) (sl slot, id nfsproto.StateID, err error) {
	for {
		switch {
		case ctx.Err() != nil:
			err = ctx.Err()
		case r.pinned && r.session.lost.Err() != nil:
			err = statusBadSession
		case r.pinned:
		case r.state != nil:
			r.session, id, err = c.reopen(ctx, r.state, r.deadline)
			e := r.overwrite(r.stateAt)
			e.StateID(id)
		default:
			r.session, err = c.current(ctx, r.deadline)
		}
		if err != nil {
			return sl, id, err
		}
		if sl, err = r.session.acquire(ctx, r.deadline); !errors.Is(err, statusBadSession) {
			return sl, id, err
		}
	}
}

// sequence sends the COMPOUND once, as the slot's call. It returns nil if the
// server's SEQUENCE succeeded, and otherwise the decoder's error.
func (c *v4) sequence(ctx context.Context, r *request, s *session, slot slot) error {
	args := r.overwrite(r.sequenceAt)
	args.Fixed(s.id[:])
	args.Words(slot.number, slot.id, s.slots.highest())
	args.Bool(r.once != 0)
	r.routes = s.routes
	if err := c.exchange(ctx, r); err != nil {
		return err
	}
	r.skipResult(nfsproto.OpSequence)
	r.res.Take(int64(len(s.id)) + 8) // the ID, the number and the slot
	allowed, wanted := r.res.Word(), r.res.Word()
	r.res.Word() // The flags tell of revoked state, but so does its next use.
	if r.res.Err == nil {
		s.slots.resize(allowed, wanted)
	}
	return r.err()
}

// endsSession reports whether SEQUENCE's status says that the server lacks the
// session, or disagrees about its slots. That sending has not run.
func endsSession(status Status) bool {
	switch status {
	case nfsproto.ErrBadSession, nfsproto.ErrDeadSession, nfsproto.ErrStaleClientID, nfsproto.ErrExpired,
		nfsproto.ErrSeqMisordered, nfsproto.ErrBadSlot:
		return true
	}
	return false
}

// abandon gives up on a failed call, and settles its slot in the background. Until
// then a change is in doubt.
func (c *v4) abandon(r *request, slot slot) {
	s, touches, settled := r.session, r.touches, make(chan struct{})
	end, unreachable := func() {}, func() {}
	if touches[0] != (scope{}) {
		end = c.doubts.add(touches)
		unreachable = func() {
			defer end()
			end = c.doubts.put(&doubt{touches: touches, unreachable: true})
		}
	}
	r.settled = settled
	c.chores.spawn(func() {
		defer close(settled)
		if c.settle(s, slot, unreachable) {
			end()
		} else {
			time.AfterFunc(c.DoubtTime, end)
		}
	})
}

// settle frees a slot whose call was abandoned, so that it is not known whether
// the server has used up its number. It sends a SEQUENCE alone with that same
// number. The server either runs it, and will then refuse the abandoned call if
// that still arrives, or answers it as a repeat once that call has ended.
// Either way the number is used up. settle reports whether the server has shown
// that the call is over. It calls unreachable each time that there has been no
// connection for Config.DoubtTime.
func (c *v4) settle(s *session, slot slot, unreachable func()) bool {
	r := c.newSequence()
	defer r.free()
	r.call.MaxReply += cachedReply // The answer may be the other call's reply.
	for {
		r.deadline = time.Now().Add(max(c.DoubtTime, longestPause))
		err := c.sequence(c.active, r, s, slot)
		r.deadline = time.Time{}
		switch status := statusOf(err); {
		case err == nil, status == nfsproto.ErrRetryUncachedRep, status == nfsproto.ErrSeqFalseRetry:
			s.slots.release(slot, true)
			return true
		case status == nfsproto.ErrDelay && c.backOff(c.active, &r.pacer, errAbandoned) == nil:
		case errors.Is(err, context.DeadlineExceeded):
			if !errors.Is(err, xprt.ErrMayHaveRun) {
				unreachable()
			}
		default:
			s.lose(status)
			return endsSession(status) && !errors.Is(err, errNoRoute)
		}
	}
}

var errAbandoned = errors.New("an abandoned call is still running")
