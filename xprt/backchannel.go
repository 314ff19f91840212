package xprt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// The backchannel (RFC 8167) carries calls from the server to the client. It
// has its own XIDs and credits, and as in Linux its messages are inline only.

func backHeader(xid uint32) rpcrdma.Header {
	return rpcrdma.Header{XID: xid, Version: rpcrdma.Version, Credits: backCredits, Proc: rpcrdma.ProcMsg}
}

var errCallbackAbandoned = fmt.Errorf("the client did not answer a cancelled callback within %v", abandonTimeout)

// An outcome is the end of a backchannel call, on its way to the caller.
type outcome struct {
	reply *Reply
	err   error
}

// A backchannel is a server connection's calls to its client.
type backchannel struct {
	credits int // granted; 0 until the first reply
	calls   map[uint32]*backCall
	waiting []*backCall // for a credit
	sent    int
}

type backCall struct {
	call     *Call // nil once cancelled
	size     int
	record   *observe.Record // nil once cancelled
	result   chan outcome
	queuedAt time.Time
	answered func() // set once cancelled; stops the timer that would end the connection
}

// NextXID returns a fresh XID for a call on the backchannel.
func (c *ServerConn) NextXID() uint32 { return c.lastXID.Add(1) }

// RoundTrip makes a call to the client, on the backchannel. The call and its
// reply must fit inline, and the client must have said that it takes such
// calls, as NFSv4.1 does with CREATE_SESSION. A call is never sent again,
// because only the client can reconnect. A cancelled call keeps its credit, so
// the connection ends if that is still unanswered after 60 s. An error is an
// [*OpError], and [Call.Settled] gets it at once.
func (c *ServerConn) RoundTrip(ctx context.Context, call *Call) (*Reply, error) {
	reply, err := c.callBack(ctx, call)
	if err != nil {
		if call != nil && call.Settled != nil && errors.Is(err, ErrMayHaveRun) {
			call.Settled(err)
		}
		return nil, &OpError{Op: "callback", Addr: c.info.RemoteAddr.String(), Err: err}
	}
	return reply, nil
}

func (c *ServerConn) callBack(ctx context.Context, call *Call) (_ *Reply, err error) {
	size, err := measure(call, maxMaxMessage)
	if err != nil {
		return nil, err
	}
	if room := c.inlineSend - rpcrdma.MinHeaderLen; size.Call > room {
		return nil, fmt.Errorf("%w: a backchannel call of %d bytes, and %d fit inline", ErrTooLarge, size.Call, room)
	}
	if !call.Deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, call.Deadline)
		defer cancel()
	}
	if ctx.Err() != nil {
		return nil, contextError(ctx)
	}
	if err := call.beforeSend(size); err != nil {
		return nil, err
	}

	record := c.observer.Call(ctx, call.Msg, size.Call)
	defer func() { record.End(err) }()
	bc := &backCall{call: call, size: size.Call, record: record, result: make(chan outcome, 1)}
	if err := c.queueBackCall(bc); err != nil {
		return nil, err
	}
	select {
	case o := <-bc.result:
		return o.reply, o.err
	case <-ctx.Done():
		err = contextError(ctx)
	case <-c.ctx.Done():
		err = fmt.Errorf("%w: %w", ErrConnLost, context.Cause(c.ctx))
	}
	return c.cancelBackCall(bc, err)
}

func (c *ServerConn) queueBackCall(bc *backCall) error {
	c.mu.Lock()
	defer c.unlockAndRun(false)
	b, xid := &c.back, word(bc.call.Msg)
	if b.calls[xid] != nil {
		return fmt.Errorf("%w: %#x", ErrXIDInUse, xid)
	}
	if b.calls == nil {
		b.calls = make(map[uint32]*backCall)
		if !c.ended() {
			if err := c.coverCredits(); err != nil {
				c.fail(err)
			}
		}
	}
	b.calls[xid], bc.queuedAt = bc, time.Now()
	b.waiting = append(b.waiting, bc)
	c.sendBackCalls()
	return nil
}

func (c *ServerConn) sendBackCalls() {
	b := &c.back
	for len(b.waiting) > 0 && b.sent < max(b.credits, 1) && !c.ended() {
		bc := b.waiting[0]
		b.waiting = slices.Delete(b.waiting, 0, 1)
		b.sent++
		h := backHeader(word(bc.call.Msg))
		bc.record.Waited(time.Since(bc.queuedAt))
		bc.record.Sending(c.trace, 0)
		c.sendInline(bc.record, &h, bc.call.Msg, bc.call.Payloads, bc.size)
	}
}

// cancelBackCall ends a call with err, unless its reply has just come. One
// that was sent keeps its XID and credit until then.
func (c *ServerConn) cancelBackCall(bc *backCall, err error) (*Reply, error) {
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	b := &c.back
	if len(bc.result) > 0 {
		o := <-bc.result
		return o.reply, o.err
	}
	if i := slices.Index(b.waiting, bc); i >= 0 {
		b.waiting = slices.Delete(b.waiting, i, i+1)
		delete(b.calls, word(bc.call.Msg))
		return nil, fmt.Errorf("waiting for a backchannel credit: %w", err)
	}
	qp := c.qp
	overdue := time.AfterFunc(abandonTimeout, func() { qp.Disconnect(errCallbackAbandoned) })
	unwatch := context.AfterFunc(c.ctx, func() { overdue.Stop() })
	bc.call, bc.record, bc.answered = nil, nil, func() { unwatch(); overdue.Stop() }
	return nil, sentError{err}
}

// backchannelReply takes in a reply or an RDMA_ERROR.
func (c *ServerConn) backchannelReply(h *rpcrdma.Header, msg []byte, wc *verbs.WC) {
	b := &c.back
	bc := b.calls[h.XID]
	if bc == nil || slices.Contains(b.waiting, bc) {
		c.traceAside(wc)
		c.counters.N[observe.Strays]++
		return
	}
	if bc.record == nil {
		c.traceAside(wc)
	} else {
		c.trace.Received(bc.record, wc)
	}
	delete(b.calls, h.XID)
	b.sent--
	b.credits = int(min(h.Credits, backCredits))
	switch {
	case bc.call == nil:
		bc.answered()
	case h.Proc == rpcrdma.ProcError:
		bc.result <- outcome{err: sentError{refusal(h)}}
	default:
		bc.record.Replied(msg, len(msg))
		reply := &Reply{Msg: bytes.Clone(msg)}
		for _, sink := range bc.call.Sinks {
			reply.Placed = append(reply.Placed, sink[:0:len(sink)])
		}
		bc.result <- outcome{reply: reply}
	}
	c.sendBackCalls()
}
