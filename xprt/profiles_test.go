package xprt_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func noPad(int) int { return 0 }

// wrongPad gives an item of 3 bytes 3 more, and one of 1 byte only 1.
func wrongPad(n int) int { return n % 4 }

// No other NFS/RDMA implementation is packaged with RDMA, so these are scripts. What they do was
// seen in patched builds of Ganesha V6-dev.17, Vitastor 3.0.8 and libevpl that once ran against
// this library. These facts were only read in the source: Ganesha's segment limit, libevpl's abort,
// and all of illumos and libnfs. Grants and Read depths are otherwise plausible values.
var serverProfiles = []serverProfile{
	{
		name: "Ganesha", readDepth: 1, grants: []uint32{32}, acceptDelay: 500 * time.Millisecond,
		maxSegment: 1 << 20, inlinePad: wrongPad, chunkPad: wrongPad, emptyWrite: true,
	},
	{
		name: "Vitastor", readDepth: 16, grants: []uint32{16, 3, 0, 1, 9}, lateReceives: true,
		oneWriteSegment: true, noLongCalls: true, inlinePad: noPad, chunkPad: noPad,
	},
	{
		name: "libevpl", readDepth: 16, grants: []uint32{64},
		abortsOverDepth: true, noLongCalls: true, inlinePad: rpcmsg.Pad, chunkPad: noPad,
	},
	{name: "illumos", readDepth: 4, grants: []uint32{32}, needsPadRoom: true, inlinePad: rpcmsg.Pad, chunkPad: rpcmsg.Pad},
}

// TestProfiles runs our client against a script of each other server, and our
// server against one of each other client, on every provider.
func TestProfiles(t *testing.T) {
	for _, n := range networks() {
		for _, profile := range serverProfiles {
			t.Run(n.name+"/"+profile.name, func(t *testing.T) {
				e := newEnv(t, n)
				if n.name != "roce" { // where a slow accept draws repeats, and MRAs
					profile.acceptDelay = 0
				}
				addr := e.script(profile)
				c := e.dial(addr, noReconnect)
				profile.testSizes(e, c)
				profile.testTypedReads(e, c)
				profile.testOverlap(e, c)
				profile.testCancel(e, c)
				profile.testGateway(e, addr)
			})
		}
		t.Run(n.name+"/libevpl client", func(t *testing.T) { testLibevplClient(newEnv(t, n)) })
		t.Run(n.name+"/libnfs client", func(t *testing.T) { testLibnfsClient(newEnv(t, n)) })
	}
}

func (p serverProfile) testSizes(e *env, c *xprt.Client) {
	sizes := []int{0, 1, 2, 3, 4, 29, 30, 31, 8193, 8194, 8195, 65536, 1<<20 - 1}
	for size := 900; size < 1030; size += 3 {
		sizes = append(sizes, size)
	}
	if !p.oneWriteSegment {
		sizes = append(sizes, 2<<20+1)
	}
	for _, size := range sizes {
		for _, procedure := range dataProcedures {
			if procedure != testprog.Long || !p.noLongCalls || size < 900 {
				e.call(c, procedure, size)
			}
		}
	}
}

func (serverProfile) testOverlap(e *env, c *xprt.Client) {
	var callers errgroup.Group
	for i := range 100 {
		callers.Go(func() error { return verified(e.ctx, c, testprog.Echo+uint32(i%3), 9000+i) })
	}
	e.must(callers.Wait())
}

// reads are the counts and the file sizes of READs: inline, in a Write chunk, and
// cut short by the end of the file.
var reads = [][2]uint32{
	{29, 29}, {30, 30}, {31, 31}, {32, 32}, {100, 1},
	{8192, 0}, {8192, 3}, {8192, 8191}, {8192, 8192}, {8193, 8193}, {8194, 8194}, {8195, 8195}, {1 << 20, 1<<20 - 1},
}

func (serverProfile) testTypedReads(e *env, c *xprt.Client) {
	typed := oncrpc.NewClient(c, nfsProgram, 3, nil)
	for _, read := range reads {
		var result struct {
			Status, NoAttributes, Count, EOF uint32
			Data                             oncrpc.Payload
		}
		e.must(typed.Do(e.ctx, &oncrpc.Call{
			Procedure: nfsRead, Args: [5]uint32{4, read[1], 0, 0, read[0]}, Result: &result,
			Sinks: [][]byte{make([]byte, read[0])}, MaxResult: 128,
		}))
		if !bytes.Equal(result.Data, testprog.Pattern(int(read[1]))) {
			e.Errorf("READ %v gives %d bytes, or wrong ones", read, len(result.Data))
		}
	}
}

// A cancelled call's sink stays as it is, although the server answers it later.
func (serverProfile) testCancel(e *env, c *xprt.Client) {
	if e.onDevice() {
		return // where that ends the connection
	}
	ctx, cancel := context.WithCancel(e.ctx)
	call := testprog.NewCall(testprog.Source, 70001)
	ended := e.start(ctx, c, call.Prepare(c.NextXID()))
	cancel()
	r := await(e, ended)
	if r.reply.Release(); r.err != nil {
		e.wantError(r.err, context.Canceled)
	}
	before := bytes.Clone(call.Sinks[0])
	e.call(c, testprog.Source, 70001)
	if !bytes.Equal(call.Sinks[0], before) {
		e.Error("the sink changed after its call had ended")
	}
}

// Whatever the server sends, a gateway's client gets a record that is right to the byte.
func (serverProfile) testGateway(e *env, addr string) {
	g := &stream.ToRDMA{Provider: e.provider, Addr: addr, Binding: nfsbind.New(nil)}
	defer g.Close()
	conn, err := g.Dial(e.ctx)
	e.must(err)
	defer conn.Close()
	records := record.NewReader(conn, 2<<20)
	exchange := func(call, want []byte) {
		e.Helper()
		_, err := conn.Write(append(words(nil, 1<<31|uint32(len(call))), call...))
		e.must(err)
		got, err := records.Next()
		e.must(err)
		defer got.Release()
		if !bytes.Equal(got.B, want) {
			e.Errorf("the call %x gets a record of %d bytes, want %d, or wrong ones", call, len(got.B), len(want))
		}
	}
	for i, read := range reads {
		xid, n := uint32(i), read[1]
		header := rpcmsg.Call{XID: xid, Method: rpcmsg.Method{Program: nfsProgram, Version: 3, Procedure: nfsRead}}
		exchange(words(header.Append(nil), 4, n, 0, 0, read[0]),
			slices.Concat(replyMsg(xid, 0, 0, n, 1, n), testprog.Pattern(int(n)), rpcmsg.Padding(int(n))))
	}
	// A program that the binding does not know gets a Reply chunk of over 1 MiB.
	exchange(callMsg(99, testprog.Source, 8), append(replyMsg(99, 8), testprog.Pattern(8)...))
}

// libevpl asks for one credit and ignores the grant, and its inline calls are
// longer than the 1,024 bytes that having no private data allows.
func testLibevplClient(e *env) {
	const credits, size = 16, 3001
	g := newGate()
	p := e.rawClient(e.serve(&xprt.Server{Credits: credits, Handler: g}), nil)
	ask := func(xid uint32, call []byte) {
		h := header(xid)
		h.Credits = 1
		p.send(h, call)
	}
	ask(1, slices.Concat(callMsg(1, testprog.Sink, size), testprog.Pattern(size), rpcmsg.Padding(size)))
	if m := p.receive(); m.Credits != credits || !bytes.Equal(m.body, replyMsg(1, size)) {
		e.Fatalf("got %+v", m)
	}
	for xid := range uint32(2 * credits) {
		ask(xid, callMsg(xid, testprog.Sleep, 0))
		await(e, g.entered)
	}
	close(g.open)
	for range 2 * credits {
		if m := p.receive(); !bytes.Equal(m.body, replyMsg(m.XID)) {
			e.Fatalf("got %+v", m)
		}
	}
}

// libnfs issues no Reads and sends no private data. It offers a Reply chunk of
// 64 KiB with every call but READ, and sends a large WRITE as a long call of three
// segments, of which the first and the last have one key.
func testLibnfsClient(e *env) {
	qp, err := e.provider.Resolve(e.ctx, e.serve(&xprt.Server{}), verbs.QPConfig{})
	e.must(err)
	p, err := e.newPeer(noReads{qp}, nil)
	e.must(err)
	for xid, size := range []int{0, 100, 65537} {
		h, room := header(uint32(xid)), make([]byte, 64<<10)
		h.HasReply, h.Reply = true, rpcrdma.Chunk{p.expose(room, verbs.RemoteWrite)}
		call, data := callMsg(h.XID, testprog.Sink, uint32(size)), bytes.Clone(testprog.Pattern(size))
		body := slices.Concat(call, data)
		if size > 1024 {
			head := p.expose(slices.Concat(call, rpcmsg.Padding(size)), verbs.RemoteRead)
			pad := rpcrdma.Segment{Handle: head.Handle, Offset: head.Offset + uint64(len(call)), Length: uint32(rpcmsg.Pad(size))}
			head.Length = uint32(len(call))
			h.Proc, body = rpcrdma.ProcNoMsg, nil
			h.Reads = []rpcrdma.ReadSegment{{Segment: head}, {Segment: p.expose(data, verbs.RemoteRead)}, {Segment: pad}}
		}
		p.send(h, body)
		if m := p.receive(); m.invalidated != 0 || m.Reply.Size() != 0 || !bytes.Equal(m.body, replyMsg(h.XID, uint32(size))) {
			e.Errorf("%d bytes: got %+v", size, m)
		}
		p.retract()
	}
}

type noReads struct{ verbs.QP }

func (q noReads) Connect(ctx context.Context, param verbs.ConnParam) error {
	param.InitiatorDepth = 0
	return q.QP.Connect(ctx, param)
}

// What Linux's client takes is taken, but only if the data is whole.
func TestLenientReplies(t *testing.T) {
	e := newEnv(t, networks()[0])
	c, p, _ := e.rawServer(noReconnect)
	data := []byte("12345")
	for name, tc := range map[string]struct {
		inline  []byte
		claimed uint32
		change  func(*message)
		whole   bool
	}{
		"no padding":          {inline: data, whole: true},
		"too much padding":    {inline: []byte("12345\x00\x00\x00\x00\x00"), whole: true},
		"cut short inline":    {inline: data[:4]},
		"a longer chunk":      {claimed: 100, whole: true},
		"a shorter chunk":     {claimed: 4},
		"a blank segment":     {claimed: 5, change: func(m *message) { m.Writes[0][0] = rpcrdma.Segment{Length: 5} }, whole: true},
		"an extra segment":    {claimed: 5, change: func(m *message) { m.Writes[0] = append(m.Writes[0], rpcrdma.Segment{}) }, whole: true},
		"an extra empty list": {claimed: 5, change: func(m *message) { m.Writes = append(m.Writes, nil) }, whole: true},
	} {
		ended := e.start(e.ctx, c, withSink(c))
		m := p.receive()
		if tc.claimed > 0 {
			p.run(writeOf(m.Writes[0][0], data))
		}
		m.Writes[0][0].Length = tc.claimed
		if tc.change != nil {
			tc.change(&m)
		}
		head := replyMsg(m.XID, uint32(len(data)))
		p.send(&m.Header, append(head, tc.inline...))
		r := await(e, ended)
		e.must(r.err)
		got, next, err := r.reply.Payload(0, len(head)-4)
		if tc.whole && (!bytes.Equal(got, data) || next > len(r.reply.Msg)) || !tc.whole && !errors.Is(err, xprt.ErrBadReply) {
			e.Errorf("%s: got %q, %d, %v", name, got, next, err)
		}
		r.reply.Release()
	}
}

// So is what Linux's server takes.
func TestLenientCalls(t *testing.T) {
	e := newEnv(t, networks()[0])
	p := e.rawClient(e.serve(&xprt.Server{}), usualPrivate)
	for _, tc := range []struct {
		inline, chunk string
		whole         bool
	}{{"12345", "", true}, {"1234", "", false}, {"", "12345 and more", true}, {"", "1234", false}} {
		h, call := header(1), callMsg(1, testprog.Sink, 5)
		if tc.chunk != "" {
			h.Reads = []rpcrdma.ReadSegment{{Position: uint32(len(call)), Segment: p.expose([]byte(tc.chunk), verbs.RemoteRead)}}
		}
		p.send(h, append(call, tc.inline...))
		want := rpcmsg.AppendAccepted(nil, 1, rpcmsg.GarbageArgs)
		if tc.whole {
			want = replyMsg(1, 5)
		}
		if got := p.receive().body; !bytes.Equal(got, want) {
			e.Errorf("%+v gets %x", tc, got)
		}
	}
}

// Short segments must not cost a call its place inline, however large it is.
func TestSegmentsOfHugeCalls(t *testing.T) {
	e := newEnv(t, networks()[0])
	const size = 48 << 20
	addr := e.serve(&xprt.Server{MaxMessage: size + 1024, Handler: &testprog.Handler{MaxSource: size}, MemoryBudget: 1 << 29})
	c := e.dial(addr, &xprt.Config{InlineSize: 1024, MaxMessage: size + 1024})
	for _, n := range []int{37 << 20, size} {
		e.call(c, testprog.Sink, n)
	}
}
