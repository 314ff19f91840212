package xprt_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// These cases drive our server by hand.
var serverCases = []transportCase{
	{"Layouts", testLayouts},
	{"UnusedReplyChunk", testUnusedReplyChunk},
	{"NoPrivateData", testNoPrivateData},
	{"OversizeCall", testOversizeCall},
	{"BadHeaders", testBadHeaders},
	{"RepeatedCall", testRepeatedCall},
	{"CreditOverrun", testCreditOverrun},
	{"HandlerFaults", testHandlerFaults},
	{"HookFaults", testHookFaults},
	{"DoneOnFlush", testDoneOnFlush},
}

// A layout is a random legal call of echoAll, with what its reply must hold.
type layout struct {
	p      *peer
	rng    *rand.Rand
	h      *rpcrdma.Header
	items  [][]byte
	writes [][]byte // the buffers behind the Write chunks
	reply  []byte
}

// cut exposes b as uneven segments, some of them empty.
func (l *layout) cut(b []byte, access verbs.Access) (chunk rpcrdma.Chunk) {
	whole := l.p.expose(b, access)
	for left := l.rng.IntN(4); ; left-- {
		seg := whole
		if left > 0 {
			seg.Length = l.rng.Uint32N(whole.Length+1) * uint32(min(l.rng.IntN(6), 1))
		}
		if l.rng.IntN(3) == 0 && seg.Length > 0 { // under a key of its own
			seg = l.p.expose(b[len(b)-int(whole.Length):][:seg.Length], access)
		}
		chunk = append(chunk, seg)
		whole.Length, whole.Offset = whole.Length-seg.Length, whole.Offset+uint64(seg.Length)
		if left == 0 {
			return chunk
		}
	}
}

func (l *layout) addRead(position int, b []byte) {
	for _, seg := range l.cut(b, verbs.RemoteRead) {
		l.h.Reads = append(l.h.Reads, rpcrdma.ReadSegment{Position: uint32(position), Segment: seg})
	}
}

func appendOpaque(b, data []byte) []byte {
	return append(append(words(b, uint32(len(data))), data...), rpcmsg.Padding(len(data))...)
}

// build returns the call's inline part, and the reply without its placed payloads.
func (l *layout) build(threshold int) (inline, want []byte) {
	inline, want = callMsg(l.h.XID, 9), replyMsg(l.h.XID)
	position, offered := len(inline), l.rng.IntN(4)
	for i := range l.rng.IntN(4) {
		item := make([]byte, l.rng.IntN([]int{8, 600, threshold, 40000}[l.rng.IntN(4)]))
		for j := range item {
			item[j] = byte(l.rng.Uint32())
		}
		l.items = append(l.items, item)
		position += 4
		switch l.rng.IntN(3) {
		case 0:
			inline = appendOpaque(inline, item)
		case 1:
			inline = words(inline, uint32(len(item)))
			l.addRead(position, item)
		default: // with its padding
			inline = words(inline, uint32(len(item)))
			l.addRead(position, slices.Concat(item, rpcmsg.Padding(len(item))))
		}
		position += rpcmsg.Padded(len(item))

		if i >= offered || l.rng.IntN(5) == 0 {
			want = appendOpaque(want, item)
			if i < offered {
				l.writes, l.h.Writes = append(l.writes, nil), append(l.h.Writes, nil) // an empty chunk means inline
			}
			continue
		}
		want = words(want, uint32(len(item)))
		sink := make([]byte, len(item)+l.rng.IntN(3)*l.rng.IntN(100))
		l.writes, l.h.Writes = append(l.writes, sink), append(l.h.Writes, l.cut(sink, verbs.RemoteWrite))
	}
	inline, want = words(inline, 0x7a11), words(want, 0x7a11)

	if l.h.Len()+len(want) > threshold || l.rng.IntN(3) == 0 {
		l.reply = make([]byte, len(want)+l.rng.IntN(2)*l.rng.IntN(9000))
		l.h.Reply, l.h.HasReply = l.cut(l.reply, verbs.RemoteWrite), true
	}
	if l.h.Len()+len(inline) > threshold || l.rng.IntN(4) == 0 {
		others := l.h.Reads
		l.h.Proc, l.h.Reads = rpcrdma.ProcNoMsg, nil
		l.addRead(0, inline)
		l.h.Reads, inline = append(l.h.Reads, others...), nil
	}
	return inline, want
}

// check compares a returned chunk with the one offered, and its buffer with want.
func (l *layout) check(what string, got, offered rpcrdma.Chunk, buf, want []byte) {
	l.p.Helper()
	left := uint32(len(want))
	expected := slices.Clone(offered)
	for i := range expected {
		expected[i].Length = min(left, expected[i].Length)
		left -= expected[i].Length
	}
	if !slices.Equal(got, expected) {
		l.p.Fatalf("call %d: %s came back as %v, want %v", l.h.XID, what, got, expected)
	}
	if !bytes.Equal(buf[:len(want)], want) || len(bytes.Trim(buf[len(want):], "\x00")) > 0 {
		l.p.Fatalf("call %d: %s has the wrong bytes", l.h.XID, what)
	}
}

func (l *layout) keys() map[uint32]bool {
	keys := map[uint32]bool{}
	for _, r := range l.h.Reads {
		keys[r.Handle] = true
	}
	for _, seg := range slices.Concat(append(slices.Clone(l.h.Writes), l.h.Reply)...) {
		keys[seg.Handle] = true
	}
	return keys
}

func testLayouts(e *env) {
	addr, calls := e.serve(&xprt.Server{Handler: xprt.HandlerFunc(echoAll), InlineSize: 16 << 10, Credits: 2}), 60
	if e.onDevice() {
		calls = 15
	}
	for seed, threshold := range []int{1024, 2048, 4096, 16384} {
		rng := rand.New(rand.NewPCG(uint64(seed), 8166))
		probe := e.rawClient(addr, nil)
		invalidate := seed%2 == 0 && probe.qp.Info().Caps.RemoteInvalidation
		p := e.rawClient(addr, &rpcrdma.PrivateData{SendSize: threshold, RecvSize: threshold, RemoteInvalidation: invalidate})
		for i := range calls {
			l := &layout{p: p, rng: rng, h: header(uint32(1000*seed + i))}
			inline, want := l.build(threshold)
			p.send(l.h, inline)
			m := p.receive()
			p.retract()
			if m.XID != l.h.XID || m.Credits != 2 || m.Proc == rpcrdma.ProcError || len(m.Reads) > 0 ||
				len(m.Writes) != len(l.h.Writes) || m.HasReply != l.h.HasReply {
				e.Fatalf("call %+v got %+v", l.h, m.Header)
			}
			if keys := l.keys(); m.invalidated != 0 && (!invalidate || len(keys) != 1 || !keys[m.invalidated]) {
				e.Fatalf("call %+v had key %#x invalidated", l.h, m.invalidated)
			}
			for j, chunk := range l.h.Writes {
				if len(chunk) > 0 {
					l.check("a Write chunk", m.Writes[j], chunk, l.writes[j], l.items[j])
				}
			}
			if m.Proc == rpcrdma.ProcNoMsg {
				l.check("the Reply chunk", m.Reply, l.h.Reply, l.reply, want)
				want = nil
			} else {
				l.check("the unused Reply chunk", m.Reply, l.h.Reply, l.reply, nil)
			}
			if !bytes.Equal(m.body, want) {
				e.Fatalf("call %d: the inline reply is wrong", l.h.XID)
			}
		}
	}
}

func testUnusedReplyChunk(e *env) {
	p, h := e.rawClient(e.serve(&xprt.Server{}), usualPrivate), header(1)
	h.Reply, h.HasReply = rpcrdma.Chunk{p.expose(make([]byte, 8192), verbs.RemoteWrite)}, true
	if h.Len() != 48 {
		e.Fatalf("the header has %d bytes", h.Len())
	}
	p.send(h, callMsg(1, testprog.Null))
	if m := p.receive(); m.Proc != rpcrdma.ProcMsg || m.Reply.Size() != 0 || !bytes.Equal(m.body, replyMsg(1)) {
		e.Errorf("got %+v", m)
	}
}

// A Send over 1,024 bytes would end the connection, whose Receives are that small.
func testNoPrivateData(e *env) {
	p := e.rawClient(e.serve(&xprt.Server{}), nil)
	for n := 936; n < 960; n++ {
		h, long := header(uint32(n)), make([]byte, 2048)
		h.Reply, h.HasReply = rpcrdma.Chunk{p.expose(long, verbs.RemoteWrite)}, true
		p.send(h, callMsg(h.XID, testprog.Source, uint32(n)))
		m, want := p.receive(), appendOpaque(replyMsg(h.XID), testprog.Pattern(n))
		p.retract()
		if fits := h.Len()+len(want) <= 1024; fits != (m.Proc == rpcrdma.ProcMsg) || !bytes.Equal(append(m.body, long[:m.Reply.Size()]...), want) {
			e.Fatalf("a reply of %d bytes came as %+v", len(want), m.Header)
		}
	}
}

func testOversizeCall(e *env) {
	server := &xprt.Server{}
	addr := e.serve(server)
	p := e.rawClient(addr, usualPrivate)
	p.null()
	conn, other := server.Conns()[0], e.dial(addr, nil)
	_ = p.post(sendOf(append(header(1).Append(nil), make([]byte, 9000)...)))
	await(e, conn.Context().Done())
	if cause := context.Cause(conn.Context()); cause == context.Canceled {
		e.Errorf("the connection ended with %v", cause)
	}
	e.call(other, testprog.Echo, 9000)
}

func testBadHeaders(e *env) {
	p := e.rawClient(e.serve(&xprt.Server{MaxSegments: 8, MaxMessage: 1 << 20}), usualPrivate)
	data := p.expose(make([]byte, 64), verbs.RemoteRead)
	withReads := func(proc rpcrdma.Proc, body []byte, reads ...rpcrdma.ReadSegment) []byte {
		h := header(1)
		h.Proc, h.Reads = proc, reads
		return append(h.Append(nil), body...)
	}
	at := func(position uint32) rpcrdma.ReadSegment {
		return rpcrdma.ReadSegment{Position: position, Segment: data}
	}
	huge := rpcrdma.ReadSegment{Position: 44, Segment: rpcrdma.Segment{Handle: 1, Length: 1<<32 - 1}}
	call, fixed := callMsg(1, testprog.Sink, 64), words(nil, 1, 1, 32, 0)
	for name, msg := range map[string][]byte{
		"no lists":               fixed,
		"no terminator":          words(fixed[:16:16], 1, 44, 1, 64, 0, 0),
		"cut in a segment":       words(fixed[:16:16], 1, 44, 1),
		"huge Write chunk":       words(fixed[:16:16], 0, 1, 1<<32-1),
		"RDMA_MSGP":              words(nil, 1, 1, 32, 2, 0, 0, 0, 0, 0),
		"unknown kind":           words(nil, 1, 1, 32, 9, 0, 0, 0),
		"no message":             withReads(rpcrdma.ProcMsg, nil),
		"another XID":            withReads(rpcrdma.ProcMsg, callMsg(2, testprog.Null)),
		"too many segments":      withReads(rpcrdma.ProcMsg, call, slices.Repeat([]rpcrdma.ReadSegment{at(44)}, 9)...),
		"odd position":           withReads(rpcrdma.ProcMsg, call, at(42)),
		"position past the end":  withReads(rpcrdma.ProcMsg, call, at(48)),
		"position in the header": withReads(rpcrdma.ProcMsg, call, at(4)),
		"overlap":                withReads(rpcrdma.ProcMsg, call, at(40), at(44)),
		"over MaxMessage":        withReads(rpcrdma.ProcMsg, call, huge, huge),
		"NOMSG with no chunk":    withReads(rpcrdma.ProcNoMsg, nil),
		"inline and long":        withReads(rpcrdma.ProcMsg, call, at(0)),
		"long, but no call":      withReads(rpcrdma.ProcNoMsg, nil, at(0)),
	} {
		p.run(sendOf(msg))
		if m := p.receive(); m.XID != 1 || m.Proc != rpcrdma.ProcError || m.Code != rpcrdma.CodeChunk || m.Credits == 0 {
			e.Errorf("%s: got %+v", name, m.Header)
		}
	}

	p.run(sendOf(words(nil, 7, 2, 32, 0, 0xffffffff)))
	if m := p.receive(); m.XID != 7 || m.Code != rpcrdma.CodeVers || m.VersionLow != 1 || m.VersionHigh != 1 {
		e.Errorf("version 2: got %+v", m.Header)
	}
	for _, dropped := range [][]byte{{1}, words(nil, 1, 1, 32, 3), words(nil, 1, 1, 32, 4, 2), append(header(1).Append(nil), replyMsg(1)...)} {
		p.run(sendOf(dropped))
	}
	p.null()
}

func testRepeatedCall(e *env) {
	cached := words(replyMsg(1), 9000)
	addr := e.serve(&xprt.Server{Handler: xprt.HandlerFunc(func(_ context.Context, _ *xprt.Request, resp *xprt.Response) {
		resp.Msg, resp.Payloads = cached, []xprt.Payload{{Position: len(cached), Data: testprog.Pattern(9000)}}
	})})
	for range 2 {
		p, h, sink := e.rawClient(addr, usualPrivate), header(1), make([]byte, 9000)
		h.Writes = []rpcrdma.Chunk{{p.expose(sink, verbs.RemoteWrite)}}
		p.send(h, callMsg(1, testprog.Source, 9000))
		m := p.receive()
		p.qp.Close()
		if !slices.Equal(m.Writes[0], h.Writes[0]) || !bytes.Equal(sink, testprog.Pattern(9000)) || !bytes.Equal(m.body, cached) {
			e.Errorf("offered %v and got %v", h.Writes, m.Writes)
		}
	}
}

func testCreditOverrun(e *env) {
	g := newGate()
	p := e.rawClient(e.serve(&xprt.Server{Handler: g, Credits: 2}), usualPrivate)
	for xid := uint32(0); ; xid++ {
		if xid > 20 {
			e.Fatal("the server runs any number of handlers")
		}
		_ = p.post(sendOf(append(header(xid).Append(nil), callMsg(xid, testprog.Sleep, 0)...)))
		select {
		case <-g.entered:
		case <-p.qp.Done():
			return
		}
	}
}

func testHandlerFaults(e *env) {
	var done atomic.Int32
	faults := []func(*xprt.Response){
		func(*xprt.Response) { panic("fault") },
		func(resp *xprt.Response) { resp.Msg = nil },
		func(resp *xprt.Response) { resp.Msg[0]++ },
		func(resp *xprt.Response) { resp.Payloads = []xprt.Payload{{Position: 100}} },
		func(resp *xprt.Response) {
			if _, err := resp.Alloc(1 << 20); err != nil { // the call offered no room
				panic(err)
			}
		},
	}
	server := &xprt.Server{Handler: xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		resp.Msg, resp.Done = replyMsg(xidOf(req.Msg)), func() { done.Add(1); panic("in Done") }
		faults[xidOf(req.Msg)](resp)
	})}
	p := e.rawClient(e.serve(server), usualPrivate)
	for xid := range uint32(len(faults)) {
		p.send(header(xid), callMsg(xid, testprog.Null))
		if m := p.receive(); !bytes.Equal(m.body, rpcmsg.AppendAccepted(nil, xid, rpcmsg.SystemErr)) {
			e.Errorf("fault %d: got %x", xid, m.body)
		}
	}
	e.must(server.Shutdown(e.ctx))
	if s := server.Stats(); int(done.Load()) != len(faults) || int(s.Errors) != len(faults) {
		e.Errorf("Done ran %d times, and %d errors were counted", done.Load(), s.Errors)
	}
}

type undecided struct{ xprt.Handler }

func (undecided) Inline(_, _, _ uint32) bool { panic("in Inline") }

// A peer chooses the arguments of these hooks, so their panics must not end the server.
func testHookFaults(e *env) {
	var conns atomic.Int32
	telemetry, spans := recording()
	telemetry.MethodName = func(_, _, _ uint32) string { panic("in MethodName") }
	server := &xprt.Server{Handler: undecided{&testprog.Handler{}}, Telemetry: telemetry, Accept: func(verbs.Info) error {
		if conns.Add(1) == 1 {
			panic("in Accept")
		}
		return nil
	}}
	addr := e.serve(server)
	_, err := xprt.Dial(e.ctx, e.provider, addr, nil)
	e.wantError(err, verbs.ErrRejected)
	e.call(e.dial(addr, nil), testprog.Echo, 10000)
	e.must(server.Shutdown(e.ctx))
	if !slices.ContainsFunc(spans.Ended(), func(s sdktrace.ReadOnlySpan) bool { return s.Name() == "onc_rpc" }) {
		e.Error("the call has no span under the name for an unknown procedure")
	}
}

func testDoneOnFlush(e *env) {
	done := make(chan struct{})
	server := &xprt.Server{Handler: xprt.HandlerFunc(func(_ context.Context, _ *xprt.Request, resp *xprt.Response) {
		resp.Msg, resp.Done = replyMsg(1, 1<<20), func() { close(done) }
		resp.Payloads = []xprt.Payload{{Position: len(resp.Msg), Data: testprog.Pattern(1 << 20)}}
	})}
	p, h := e.rawClient(e.serve(server), usualPrivate), header(1)
	h.Writes = []rpcrdma.Chunk{{{Handle: 0xbad00, Length: 1 << 20}}}
	_ = p.post(sendOf(append(h.Append(nil), callMsg(1, testprog.Null)...)))
	await(e, done)
	await(e, p.qp.Done())
	e.must(server.Shutdown(e.ctx))
	if s := server.Stats(); s.Memory != 0 || s.InFlight != 0 {
		e.Errorf("%+v", s)
	}
}

// A handler that leaves part of its buffer unwritten must not send what another
// client has just written.
func testUnwrittenBytes(e *env) {
	const size, written = 256 << 10, 1001
	addr := e.serve(&xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		var (
			data []byte
			err  error
		)
		switch rpcmsg.MethodOf(req.Msg).Procedure {
		case 100:
			data, err = resp.Alloc(size)
		case 101:
			data, err = resp.Fill(size, func(buf []byte) (int, error) { return copy(buf, make([]byte, written)), nil })
			data = data[:cap(data)]
		default:
			new(testprog.Handler).ServeRPC(ctx, req, resp)
			return
		}
		if err != nil {
			e.Error(err)
		}
		resp.Msg = replyMsg(xidOf(req.Msg), uint32(len(data)))
		resp.Payloads = append(resp.Payloads, xprt.Payload{Position: len(resp.Msg), Data: data})
	})})
	writer, reader := e.dial(addr, nil), e.dial(addr, nil)
	for range 4 {
		for procedure, want := range map[uint32]int{100: size, 101: written} {
			e.call(writer, testprog.Echo, size)
			reply, err := reader.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(reader.NextXID(), procedure), Sinks: [][]byte{make([]byte, size)}})
			e.must(err)
			data, _, err := reply.Payload(0, rpcmsg.MinReplyLen)
			e.must(err)
			if !bytes.Equal(data, make([]byte, want)) {
				e.Fatalf("procedure %d sent %d bytes, of which %d are not zero", procedure, len(data), len(data)-bytes.Count(data, []byte{0}))
			}
			reply.Release()
		}
	}
}
