package simulation

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// The procedures all take some opaques and return one.
const (
	procInline   uint32 = iota + 1
	procSlow            // runs on a worker, and takes its time
	procCallBack        // and also calls the client
)

// spoiled fills a buffer that its owner has got back. It is in no Pattern.
const spoiled = 0xfe

// maxCancelTime is the grace, the unmap's bound, and roce's wait for a DREP.
const maxCancelTime = 100*time.Millisecond + 2*time.Second + 300*time.Millisecond

// A call is a plan being carried out. Its XID is its index.
type call struct {
	plan
	xprt.Call
	xid           uint32
	buffers       [][]byte // all that the client was lent
	ctx           context.Context
	stop          context.CancelFunc
	runs, running atomic.Int32

	sendings, settlings atomic.Int32 // the calls of BeforeSend and of Settled

	// These are guarded by the run's mu.
	started   bool
	cancelled time.Time
	ends      int
	err       error
}

// content is the bytes of the call's opaque i. The result is -1.
func (c *call) content(i, size int) []byte {
	shift := (int(c.xid)*7 + (i+1)*61) % 251
	return testprog.Pattern(shift + size)[shift:]
}

func newCall(p plan, xid uint32) *call {
	c := &call{plan: p, xid: xid}
	c.ctx, c.stop = context.WithCancel(context.Background())
	header := rpcmsg.Call{XID: xid, Method: rpcmsg.Method{Program: testprog.Program, Version: 1, Procedure: p.procedure}}
	c.Msg = header.Append(nil)
	for i, size := range p.args {
		c.Msg = binary.BigEndian.AppendUint32(c.Msg, uint32(size))
		if data := c.content(i, size); p.argsInMsg {
			c.Msg = append(append(c.Msg, data...), rpcmsg.Padding(size)...)
		} else {
			c.Payloads = append(c.Payloads, xprt.Payload{Position: len(c.Msg), Data: bytes.Clone(data)})
			c.buffers = append(c.buffers, c.Payloads[i].Data)
		}
	}
	c.MaxReply, c.AtMostOnce = rpcmsg.MinReplyLen+4+p.slack, p.atMostOnce
	if p.noSink {
		c.MaxReply += rpcmsg.Padded(p.result)
	} else {
		c.Sinks = [][]byte{make([]byte, p.result)}
	}
	c.buffers = append(append(c.buffers, c.Sinks...), c.Msg)
	return c
}

func spoil(b []byte) {
	for i := range b {
		b[i] = spoiled
	}
}

func (r *run) start(c *call) {
	r.mu.Lock()
	c.started = true
	if c.deadline > 0 {
		c.Deadline = time.Now().Add(c.deadline)
		c.cancelled = c.Deadline
	}
	r.mu.Unlock()
	if c.hooked {
		c.BeforeSend = func(*xprt.Call) error {
			c.sendings.Add(1)
			return nil
		}
		c.Settled = func(err error) {
			if c.settlings.Add(1); err == nil && c.sendings.Load() == 1 && c.running.Load() > 0 {
				r.problem("call %d was settled while it ran", c.xid)
			}
		}
	}
	end := func(reply *xprt.Reply, err error) { r.end(c, reply, err) }
	if c.blocking {
		go func() { end(r.client.RoundTrip(c.ctx, &c.Call)) }()
	} else if err := r.client.Start(c.ctx, &c.Call, end); err != nil {
		end(nil, err)
	}
}

// end checks a call as it returns, and then uses its buffers for something else.
func (r *run) end(c *call, reply *xprt.Reply, err error) {
	if slices.ContainsFunc(c.buffers, r.clientSide.Exposed) || err == nil && r.clientSide.Exposed(reply.Msg) {
		r.problem("call %d returned (%v) while the peer could reach its buffers", c.xid, err)
	}
	if err == nil {
		if !bytes.Equal(c.resultOf(reply), c.content(-1, c.result)) {
			r.problem("call %d has the wrong bytes in its result", c.xid)
		}
		reply.Release()
	}
	for _, b := range c.buffers {
		spoil(b)
	}
	r.mu.Lock()
	c.ends++
	c.err = err
	first, cancelled := c.ends == 1, c.cancelled
	r.mu.Unlock()
	if !cancelled.IsZero() && time.Since(cancelled) > maxCancelTime {
		r.problem("call %d returned %v after it was cancelled", c.xid, time.Since(cancelled))
	}
	if first {
		r.ended <- struct{}{}
	}
}

func (c *call) resultOf(reply *xprt.Reply) []byte {
	bad := []byte{spoiled}
	want := binary.BigEndian.AppendUint32(rpcmsg.AppendAccepted(nil, c.xid, rpcmsg.Success), uint32(c.result))
	rest, ok := bytes.CutPrefix(reply.Msg, want)
	if !ok {
		return bad
	}
	if c.noSink {
		if len(rest) < c.result || !bytes.Equal(rest[c.result:], rpcmsg.Padding(c.result)) {
			return bad
		}
		return rest[:c.result]
	}
	data, next, err := reply.Payload(0, rpcmsg.MinReplyLen)
	if err != nil || next != len(reply.Msg) {
		return bad
	}
	return data
}

// judge checks a call once all is quiet.
func (r *run) judge(c *call) {
	runs := c.runs.Load()
	switch {
	case c.ends != 1:
		r.problem("call %d ended %d times", c.xid, c.ends)
	case c.err == nil && runs == 0, c.atMostOnce && runs > 1, c.err != nil && runs > 0 && !errors.Is(c.err, xprt.ErrMayHaveRun):
		r.problem("call %d ran %d times, and ended with: %v", c.xid, runs, c.err)
	case c.err != nil && !r.excused(c):
		r.problem("call %d failed with no excuse: %v", c.xid, c.err)
	}
	if owed := errors.Is(c.err, xprt.ErrMayHaveRun); c.hooked && (runs > c.sendings.Load() || c.settlings.Load() > 1 || owed != (c.settlings.Load() == 1)) {
		r.problem("call %d ran %d times, was signed %d times and settled %d times, and ended with: %v", c.xid, runs, c.sendings.Load(), c.settlings.Load(), c.err)
	}
	for _, b := range c.buffers {
		if c.ends > 0 && bytes.Count(b, []byte{spoiled}) != len(b) {
			r.problem("a buffer of call %d changed after the call returned", c.xid)
		}
	}
}

// excused reports whether the scenario explains a call's error.
func (r *run) excused(c *call) bool {
	is := func(target error) bool { return errors.Is(c.err, target) }
	has := func(e event) bool { return r.has(func(other event) bool { return other == e }) }
	switch {
	case is(context.Canceled) || is(context.DeadlineExceeded) && !is(xprt.ErrConnLost):
		return !c.cancelled.IsZero()
	case is(xprt.ErrConnLost):
		return !r.undisturbed() && (c.atMostOnce || r.reconnects != forever)
	case is(net.ErrClosed):
		return has(closeClient)
	}
	return has(failStep) && (is(faulty.ErrInjected) || is(xprt.ErrChunk)) // an allocation failed
}

// Inline implements xprt.InlineHandler.
func (r *run) Inline(_, _, procedure uint32) bool { return procedure == procInline }

// ServeRPC checks every byte of a call, cancelled or not, as a server that
// stores them would need.
func (r *run) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	xid := binary.BigEndian.Uint32(req.Msg)
	c := r.all[xid]
	c.runs.Add(1)
	c.running.Add(1)
	defer c.running.Add(-1)
	if c.procedure == procCallBack && !r.onTCP {
		r.callBack(ctx, req.Conn)
	}
	if c.procedure != procInline {
		time.Sleep(c.handling)
	}
	at := rpcmsg.MinCallLen
	for i, size := range c.args {
		data, next, err := req.Payload(at)
		if err != nil || !bytes.Equal(data, c.content(i, size)) {
			r.problem("call %d has the wrong bytes in argument %d (%v)", xid, i, err)
		}
		at = next
	}

	result, err := resp.Alloc(c.result)
	if err != nil || c.ownersBuffer {
		result = make([]byte, c.result)
	}
	copy(result, c.content(-1, c.result))
	resp.Msg = binary.BigEndian.AppendUint32(rpcmsg.AppendAccepted(resp.Msg, xid, rpcmsg.Success), uint32(c.result))
	resp.Payloads = append(resp.Payloads, xprt.Payload{Position: len(resp.Msg), Data: result})
	r.lent.Add(1)
	resp.Done = func() {
		if r.lent.Add(-1); r.serverSide.Exposed(result) {
			r.problem("Done of call %d came while the provider had its buffer", xid)
		}
		spoil(result)
	}
}

func (r *run) callBack(ctx context.Context, conn *xprt.ServerConn) {
	back := testprog.NewCall(testprog.Echo, 300)
	back.Verify = true
	reply, err := conn.RoundTrip(ctx, back.Prepare(r.backXID.Add(1)))
	if err == nil {
		err = back.Check(reply)
		reply.Release()
	}
	if err != nil && ctx.Err() == nil {
		r.problem("a backchannel call: %v", err)
	}
}
