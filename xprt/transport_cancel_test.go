package xprt_test

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

var cancelCases = []transportCase{
	{"CancelThenWrite", testCancelThenWrite},
	{"CancelThenRead", testCancelThenRead},
	{"CancelKeepsCredit", testCancelKeepsCredit},
	{"CancelByDeadline", testCancelByDeadline},
	{"CancelSharedContext", testCancelSharedContext},
}

// cancelled makes a call and cancels it once the server has it.
func (p *peer) cancelled(c *xprt.Client, call *xprt.Call) message {
	p.Helper()
	ctx, cancel := context.WithCancel(p.ctx)
	ended := make(chan error, 1)
	go func() {
		_, err := c.RoundTrip(ctx, call)
		ended <- err
	}()
	m := p.receive()
	cancel()
	p.wantError(await(p.env, ended), context.Canceled, xprt.ErrMayHaveRun)
	return m
}

func testCancelThenWrite(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	other, call := e.start(e.ctx, c, null(c)), withSink(c)
	otherXID := p.receive().XID
	m := p.cancelled(c, call)
	sink := call.Sinks[0]
	copy(sink, testprog.Pattern(len(sink)))
	_ = p.post(writeOf(m.Writes[0][0], bytes.Repeat([]byte{0xee}, len(sink))))

	// On a device too the late Write spares the connection, since so small a sink was copied.
	late := sendOf(append(m.Append(nil), replyMsg(m.XID, 8192)...))
	if c.Conns()[0].RemoteInvalidation {
		late.Op, late.InvalidateKey = verbs.OpSendWithInv, m.Writes[0][0].Handle
	}
	p.run(late)
	p.send(header(otherXID), replyMsg(otherXID))
	e.must(await(e, other).err)
	if !bytes.Equal(sink, testprog.Pattern(len(sink))) {
		e.Error("the buffer changed after its call returned")
	}
	if s := c.Stats(); s.RegMR != 1 || s.LocalInv != 1 || s.RemoteInv != 0 || s.MRsInUse != 0 || s.InFlight != 0 {
		e.Errorf("%+v", s)
	}
}

// A server that stores what it reads must get the call's bytes.
func testCancelThenRead(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	data := bytes.Clone(testprog.Pattern(8192))
	m := p.cancelled(c, &xprt.Call{Msg: callMsg(1, testprog.Sink, 8192), Payloads: []xprt.Payload{{Position: 44, Data: data}}})
	clear(data)
	got, seg := make([]byte, 8192), m.Reads[0]
	status := p.post(verbs.SendWR{Op: verbs.OpRead, SGL: [][]byte{got}, RemoteKey: seg.Handle, RemoteAddr: seg.Offset})
	if status != verbs.StatusSuccess || !bytes.Equal(got, testprog.Pattern(8192)) {
		e.Errorf("the late Read ended with %v, or saw the buffer's new bytes", status)
	}
	p.exchange(c, 32)
}

func testCancelKeepsCredit(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	p.exchange(c, 1)
	call := null(c)
	m := p.cancelled(c, call)
	_, err := c.RoundTrip(e.ctx, call)
	e.wantError(err, xprt.ErrXIDInUse)

	ctx, cancel := context.WithCancelCause(e.ctx)
	queued, next := e.start(ctx, c, null(c)), null(c)
	ended, why := e.start(e.ctx, c, next), errors.New("why")
	cancel(why)
	if err = await(e, queued).err; errors.Is(err, xprt.ErrMayHaveRun) {
		e.Errorf("a call that was never sent: %v", err)
	}
	e.wantError(err, context.Canceled, why)

	p.send(&m.Header, replyMsg(m.XID))
	if m = p.receive(); m.XID != xidOf(next.Msg) {
		e.Fatalf("the credit went to XID %#x", m.XID)
	}
	p.send(&m.Header, replyMsg(m.XID))
	e.must(await(e, ended).err)
}

func testCancelByDeadline(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	patient, hasty, late := null(c), withSink(c), null(c)
	patient.Deadline, late.Deadline = time.Now().Add(time.Hour), time.Now().Add(-time.Second)
	ended := e.start(e.ctx, c, patient)
	m := p.receive()

	_, err := c.RoundTrip(e.ctx, late)
	if e.wantError(err, context.DeadlineExceeded); errors.Is(err, xprt.ErrMayHaveRun) {
		e.Errorf("a call was sent after its deadline")
	}
	hasty.Deadline = time.Now().Add(10 * time.Millisecond)
	_, err = c.RoundTrip(e.ctx, hasty)
	e.wantError(err, context.DeadlineExceeded)

	p.send(&m.Header, replyMsg(m.XID))
	e.must(await(e, ended).err)
}

func testCancelSharedContext(e *env) {
	c, _, _ := e.rawServer(noReconnect)
	ctx, cancel := context.WithCancel(e.ctx)
	var calls []<-chan result
	for range 20 {
		calls = append(calls, e.start(ctx, c, withSink(c)), e.start(ctx, c, null(c)))
	}
	cancel()
	for _, ended := range calls {
		e.wantError(await(e, ended).err, context.Canceled)
	}
	e.wantError(c.Start(ctx, null(c), func(*xprt.Reply, error) { e.Error("done was called") }), context.Canceled)
}
