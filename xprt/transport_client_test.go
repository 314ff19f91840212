package xprt_test

import (
	"bytes"
	"errors"
	"slices"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// These cases have our client call a server that is driven by hand.
var clientCases = []transportCase{
	{"FirstCredit", testFirstCredit},
	{"RepliesOutOfOrder", testRepliesOutOfOrder},
	{"SmallServer", testSmallServer},
	{"OversizeReply", testOversizeReply},
	{"BadReplies", testBadReplies},
	{"UnusedChunks", testUnusedChunks},
	{"Strays", testStrays},
	{"UnfilledReplyChunk", testUnfilledReplyChunk},
	{"ForeignInvalidation", testForeignInvalidation},
	{"InvalidCalls", testInvalidCalls},
}

var noReconnect = &xprt.Config{Reconnects: xprt.ReconnectNever}

func null(c *xprt.Client) *xprt.Call { return &xprt.Call{Msg: callMsg(c.NextXID(), testprog.Null)} }

// A grant of zero counts as one, as does a new connection.
func testFirstCredit(e *env) {
	l, addr := e.listen()
	accepted := e.accept(l, usualPrivate)
	c := e.dial(addr, nil)
	p := await(e, accepted)
	var calls []*xprt.Call
	for range 4 {
		calls = append(calls, null(c))
		e.start(e.ctx, c, calls[len(calls)-1])
	}
	for _, call := range calls {
		m := p.receive()
		if s := c.Stats(); m.XID != xidOf(call.Msg) || s.InFlight != 1 {
			e.Fatalf("got XID %#x, want %#x, with %d in flight", m.XID, xidOf(call.Msg), s.InFlight)
		}
		m.Credits = 0
		p.send(&m.Header, replyMsg(m.XID))
	}
}

func testRepliesOutOfOrder(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	var (
		calls []<-chan result
		xids  []uint32
	)
	for range 8 {
		calls, xids = append(calls, e.start(e.ctx, c, null(c))), append(xids, p.receive().XID)
	}
	for i, xid := range slices.Backward(xids) {
		h := header(xid)
		switch i {
		case 2:
			h.Proc, h.Code = rpcrdma.ProcError, rpcrdma.CodeChunk
			p.send(h, nil)
		case 5:
			h.Proc, h.Code, h.VersionLow, h.VersionHigh = rpcrdma.ProcError, rpcrdma.CodeVers, 2, 3
			p.send(h, nil)
		default:
			p.send(h, replyMsg(xid, uint32(i)))
		}
	}
	for i, ended := range calls {
		switch r := await(e, ended); {
		case i == 2:
			e.wantError(r.err, xprt.ErrChunk)
		case i == 5:
			e.wantError(r.err, xprt.ErrVersion)
		case r.err != nil || !bytes.Equal(r.reply.Msg, replyMsg(xids[i], uint32(i))):
			e.Errorf("call %d got %+v", i, r)
		}
	}
	p.exchange(c, 32)
}

// whole returns the call in m with its one Read chunk, if any, put back.
func (p *peer) whole(m message) []byte {
	if len(m.Reads) == 0 {
		return m.body
	}
	at, data := m.Reads[0].Position, p.read(m.Reads[0].Segment)
	return slices.Concat(m.body[:at], data, make([]byte, -len(data)&3), m.body[at:])
}

func testSmallServer(e *env) {
	l, addr := e.listen()
	accepted := e.accept(l, nil)
	c := e.dial(addr, noReconnect)
	p := await(e, accepted)
	for n := 944; n < 960; n++ {
		for _, procedure := range []uint32{testprog.Sink, testprog.Long} {
			xid := c.NextXID()
			want := appendOpaque(callMsg(xid, procedure), testprog.Pattern(n))
			call := &xprt.Call{Msg: want}
			if procedure == testprog.Sink {
				call.Msg, call.Payloads = want[:44], []xprt.Payload{{Position: 44, Data: testprog.Pattern(n)}}
			}
			ended := e.start(e.ctx, c, call)
			m := p.receive()
			if fits := 28+len(want) <= 1024; fits != (len(m.Reads) == 0) || !bytes.Equal(p.whole(m), want) {
				e.Fatalf("a call of %d bytes came as %+v", len(want), m.Header)
			}
			p.send(header(xid), replyMsg(xid))
			e.must(await(e, ended).err)
		}
	}
}

func testOversizeReply(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	ended := e.start(e.ctx, c, null(c))
	_ = p.post(sendOf(append(header(p.receive().XID).Append(nil), make([]byte, 9000)...)))
	e.wantError(await(e, ended).err, xprt.ErrConnLost, xprt.ErrMayHaveRun)
	if s := c.Stats(); s.Failed == 0 && !e.onDevice() { // rxe reports it as a flush
		e.Errorf("no failed completion was counted: %+v", s)
	}
}

func withSink(c *xprt.Client) *xprt.Call {
	return &xprt.Call{Msg: callMsg(c.NextXID(), testprog.Source, 8192), Sinks: [][]byte{make([]byte, 8192)}}
}

func withReplyChunk(c *xprt.Client) *xprt.Call {
	return &xprt.Call{Msg: callMsg(c.NextXID(), testprog.Null), MaxReply: 8192}
}

func testBadReplies(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	for name, tc := range map[string]struct {
		call  func(*xprt.Client) *xprt.Call
		spoil func(m *message)
	}{
		"version 2":             {null, func(m *message) { m.Version = 2 }},
		"unknown kind":          {null, func(m *message) { m.Proc = 9 }},
		"no message":            {null, func(m *message) { m.body = nil }},
		"another XID inside":    {null, func(m *message) { m.body[0]++ }},
		"a Read list":           {null, func(m *message) { m.Reads = make([]rpcrdma.ReadSegment, 1) }},
		"a chunk not offered":   {null, func(m *message) { m.Writes = []rpcrdma.Chunk{{{Length: 4}}} }},
		"NOMSG with no chunk":   {null, func(m *message) { m.Proc = rpcrdma.ProcNoMsg }},
		"longer than offered":   {withSink, func(m *message) { m.Writes[0][0].Length += 4 }},
		"another handle":        {withSink, func(m *message) { m.Writes[0][0].Handle++ }},
		"another offset":        {withSink, func(m *message) { m.Writes[0][0].Offset++ }},
		"more segments":         {withSink, func(m *message) { m.Writes[0] = append(m.Writes[0], m.Writes[0]...) }},
		"inline and long":       {withReplyChunk, func(*message) {}},
		"long, but not written": {withReplyChunk, func(m *message) { m.Proc, m.body = rpcrdma.ProcNoMsg, nil }},
	} {
		ended := e.start(e.ctx, c, tc.call(c))
		m := p.receive()
		m.body = replyMsg(m.XID)
		tc.spoil(&m)
		p.send(&m.Header, m.body)
		if err := await(e, ended).err; !errors.Is(err, xprt.ErrBadReply) {
			e.Errorf("%s: got %v", name, err)
		}
	}
	if s := c.Stats(); s.MRsInUse != 0 || s.InFlight != 0 {
		e.Errorf("%+v", s)
	}
}

// An unused chunk may come back empty, with no segments, or not at all.
func testUnusedChunks(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	for _, tc := range []struct {
		call  func(*xprt.Client) *xprt.Call
		leave func(*message)
	}{
		{withSink, func(m *message) { m.Writes[0][0].Length = 0 }},
		{withSink, func(m *message) { m.Writes[0] = nil }},
		{withSink, func(m *message) { m.Writes = nil }},
		{withReplyChunk, func(m *message) { m.Reply[0].Length = 0 }},
		{withReplyChunk, func(m *message) { m.HasReply = false }},
	} {
		ended := e.start(e.ctx, c, tc.call(c))
		m := p.receive()
		tc.leave(&m)
		want := appendOpaque(replyMsg(m.XID), []byte("abc"))
		p.send(&m.Header, want)
		r := await(e, ended)
		e.must(r.err)
		if !bytes.Equal(r.reply.Msg, want) {
			e.Errorf("got %x", r.reply.Msg)
		}
		if len(r.reply.Placed) > 0 {
			if data, next, err := r.reply.Payload(0, 24); string(data) != "abc" || next != len(want) {
				e.Errorf("the payload is %q, up to %d: %v", data, next, err)
			}
		}
	}
}

func testStrays(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	for round := range 10 {
		p.send(header(1), replyMsg(1))
		p.run(sendOf([]byte{1, 2, 3}))
		p.exchange(c, 32)
		if s := c.Stats(); int(s.Strays) != 2*(round+1) {
			e.Fatalf("%d strays in %d rounds", s.Strays, round+1)
		}
	}
}

func testUnfilledReplyChunk(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	for _, written := range []int{8192, 24} {
		ended := e.start(e.ctx, c, withReplyChunk(c))
		m := p.receive()
		want := append(replyMsg(m.XID), bytes.Repeat([]byte{0xee}, written-24)...)
		p.run(writeOf(m.Reply[0], want))
		m.Proc = rpcrdma.ProcNoMsg
		p.send(&m.Header, nil)
		r := await(e, ended)
		e.must(r.err)
		if !bytes.Equal(r.reply.Msg, append(want, make([]byte, 8192-written)...)) {
			e.Fatalf("with %d bytes written, the reply shows others", written)
		}
		r.reply.Release()
	}
}

func testForeignInvalidation(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	if !c.Conns()[0].RemoteInvalidation {
		e.Skip("the provider does not offer remote invalidation")
	}
	victim, other := e.start(e.ctx, c, withSink(c)), e.start(e.ctx, c, withSink(c))
	key, xid := p.receive().Writes[0][0].Handle, p.receive().XID
	send := sendOf(append(header(xid).Append(nil), replyMsg(xid, 0)...))
	send.Op, send.InvalidateKey = verbs.OpSendWithInv, key
	_ = p.post(send)
	e.wantError(await(e, victim).err, xprt.ErrConnLost, xprt.ErrBadReply)
	e.wantError(await(e, other).err, xprt.ErrConnLost)
}

func testInvalidCalls(e *env) {
	c, p, _ := e.rawServer(&xprt.Config{MaxMessage: 1 << 20})
	pending := null(c)
	e.start(e.ctx, c, pending)
	p.receive()
	msg, big := callMsg(1, testprog.Sink, 0), make([]byte, 1<<20)
	for _, tc := range []struct {
		call *xprt.Call
		want error
	}{
		{nil, xprt.ErrInvalidCall},
		{&xprt.Call{}, xprt.ErrInvalidCall},
		{&xprt.Call{Msg: msg[:41]}, xprt.ErrInvalidCall},
		{&xprt.Call{Msg: replyMsg(1)}, xprt.ErrInvalidCall},
		{&xprt.Call{Msg: msg, MaxReply: -1}, xprt.ErrInvalidCall},
		{&xprt.Call{Msg: msg, Payloads: []xprt.Payload{{Position: 0}}}, xprt.ErrInvalidCall},
		{&xprt.Call{Msg: msg, Payloads: []xprt.Payload{{Position: 42}}}, xprt.ErrInvalidCall},
		{&xprt.Call{Msg: msg, Payloads: []xprt.Payload{{Position: 48}}}, xprt.ErrInvalidCall},
		{&xprt.Call{Msg: msg, Payloads: []xprt.Payload{{Position: 44}, {Position: 40}}}, xprt.ErrInvalidCall},
		{&xprt.Call{Msg: msg, Payloads: []xprt.Payload{{Position: 44, Data: big}}}, xprt.ErrTooLarge},
		{&xprt.Call{Msg: msg, Sinks: [][]byte{big}}, xprt.ErrTooLarge},
		{&xprt.Call{Msg: msg, MaxReply: 1<<31 - 1}, xprt.ErrTooLarge},
		{&xprt.Call{Msg: pending.Msg}, xprt.ErrXIDInUse},
	} {
		if _, err := c.RoundTrip(e.ctx, tc.call); !errors.Is(err, tc.want) || errors.Is(err, xprt.ErrMayHaveRun) {
			e.Errorf("got %v, want %v", err, tc.want)
		}
	}
}
