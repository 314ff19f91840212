package xprt_test

import (
	"bytes"
	"context"
	"sync"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// These cases have our client call our server.
var callCases = []transportCase{
	{"ChunkKinds", testChunkKinds},
	{"ShortResult", testShortResult},
	{"ReplyTooLarge", testReplyTooLarge},
	{"BlockedHandler", testBlockedHandler},
	{"SeveralConnections", testSeveralConnections},
	{"Backchannel", testBackchannel},
	{"BackchannelUnderLoad", testBackchannelUnderLoad},
}

var dataProcedures = []uint32{testprog.Echo, testprog.Sink, testprog.Source, testprog.Long}

func testSizes(e *env) {
	addr, step := e.serve(&xprt.Server{}), 1
	if e.onDevice() {
		step = 7
	}
	for _, inline := range []int{1024, 4096} {
		c := e.dial(addr, &xprt.Config{InlineSize: inline})
		sizes := []int{0, 1, 2, 3, 4, 400, 1025, 4097, 65537, 1<<20 + 1}
		for size := inline - 130; size < inline+5; size += step {
			sizes = append(sizes, size)
		}
		for _, size := range sizes {
			for _, procedure := range dataProcedures {
				e.call(c, procedure, size)
			}
		}
	}
}

func testChunkKinds(e *env) {
	addr := e.serve(&xprt.Server{})
	for _, remote := range []bool{true, false} {
		for _, tc := range []struct {
			procedure                uint32
			size                     int
			read, write, long, reply uint64
		}{
			{testprog.Echo, 100, 0, 0, 0, 0},
			{testprog.Sink, 8192, 1, 0, 0, 0},
			{testprog.Source, 8192, 0, 1, 0, 0},
			{testprog.Echo, 8192, 1, 1, 0, 0},
			{testprog.Long, 8192, 0, 0, 1, 1},
		} {
			c := e.dial(addr, &xprt.Config{NoRemoteInvalidation: !remote})
			e.call(c, tc.procedure, tc.size)
			s, keys := c.Stats(), tc.read+tc.write+tc.long+tc.reply
			var remoteInv uint64
			if keys == 1 && c.Conns()[0].RemoteInvalidation {
				remoteInv = 1
			}
			if s.ReadChunks != tc.read || s.WriteChunks != tc.write || s.LongCalls != tc.long || s.ReplyChunks != tc.reply ||
				s.RegMR != keys || s.RemoteInv != remoteInv || s.LocalInv != keys-remoteInv || s.MRsInUse != 0 || s.InFlight != 0 {
				e.Errorf("%+v with remote invalidation %v: %+v", tc, remote, s)
			}
			c.Close()
		}
	}
}

// echoAll returns each opaque of the call as a payload, and then its last word.
func echoAll(_ context.Context, req *xprt.Request, resp *xprt.Response) {
	resp.Msg = append(resp.Msg, replyMsg(xidOf(req.Msg))...)
	at := rpcmsg.MinCallLen
	for at < len(req.Msg)-4 {
		data, next, err := req.Payload(at)
		if err != nil {
			panic(err)
		}
		resp.Msg = words(resp.Msg, uint32(len(data)))
		resp.Payloads = append(resp.Payloads, xprt.Payload{Position: len(resp.Msg), Data: data})
		at = next
	}
	resp.Msg = append(resp.Msg, req.Msg[at:]...)
}

func testSeveralPayloads(e *env) {
	c := e.dial(e.serve(&xprt.Server{Handler: xprt.HandlerFunc(echoAll)}), nil)
	for _, maxReply := range []int{0, 8192} { // the second rules Write chunks out
		for _, sizes := range [][]int{{6}, {6, 1}, {5001}, {5001, 0, 7002}, {0, 9000}, {9000, 0}, {3, 70001, 2, 1}} {
			call := &xprt.Call{Msg: callMsg(c.NextXID(), 9), MaxReply: maxReply}
			for i, n := range sizes {
				call.Msg = words(call.Msg, uint32(n))
				call.Payloads = append(call.Payloads, xprt.Payload{Position: len(call.Msg), Data: testprog.Pattern(i + n)[i:]})
				call.Sinks = append(call.Sinks, make([]byte, n))
			}
			call.Msg = words(call.Msg, 0x7a11)
			reply, err := c.RoundTrip(e.ctx, call)
			e.must(err)
			at := rpcmsg.MinReplyLen
			for i, p := range call.Payloads {
				var data []byte
				data, at, err = reply.Payload(i, at)
				e.must(err)
				if !bytes.Equal(data, p.Data) || !bytes.Equal(call.Sinks[i], p.Data) {
					e.Errorf("sizes %v, MaxReply %d: payload %d is wrong", sizes, maxReply, i)
				}
			}
			if !bytes.Equal(reply.Msg[at:], words(nil, 0x7a11)) {
				e.Errorf("sizes %v, MaxReply %d: the payloads are followed by %x", sizes, maxReply, reply.Msg[at:])
			}
			reply.Release()
		}
	}
}

func testShortResult(e *env) {
	server := &xprt.Server{}
	c, sink := e.dial(e.serve(server), nil), make([]byte, 64<<10)
	for i := range 40 {
		n := 100 * (i % 2)
		reply, err := c.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(c.NextXID(), testprog.Source, uint32(n)), Sinks: [][]byte{sink}})
		e.must(err)
		if !bytes.Equal(reply.Placed[0], testprog.Pattern(n)) {
			e.Fatalf("%d bytes were placed, want %d", len(reply.Placed[0]), n)
		}
		reply.Release()
	}
	if s := c.Stats(); s.MRs != 1 || s.MRsInUse != 0 {
		e.Errorf("%d MRs, %d in use", s.MRs, s.MRsInUse)
	}
	e.eventually("the server's memory is back", func() bool { return server.Stats().Memory == 0 })
}

func testReplyTooLarge(e *env) {
	c := e.dial(e.serve(&xprt.Server{Handler: xprt.HandlerFunc(echoAll), MaxMessage: 64 << 10}), nil)
	for name, tc := range map[string]struct{ size, sink, maxReply int }{
		"no chunk":          {size: 8192},
		"small Reply chunk": {size: 8192, maxReply: 4096},
		"small Write chunk": {size: 8192, sink: 8191},
		"over MaxMessage":   {size: 65 << 10, sink: 65 << 10},
	} {
		msg := callMsg(c.NextXID(), 9, uint32(tc.size), 0)
		_, err := c.RoundTrip(e.ctx, &xprt.Call{
			Msg: msg, Payloads: []xprt.Payload{{Position: len(msg) - 4, Data: testprog.Pattern(tc.size)}},
			Sinks: [][]byte{make([]byte, tc.sink)}, MaxReply: tc.maxReply,
		})
		e.Log(name)
		e.wantError(err, xprt.ErrChunk, xprt.ErrMayHaveRun)
	}
	// Room beyond the limit is no fault.
	reply, err := c.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(c.NextXID(), 9, 0), MaxReply: 1 << 20})
	e.must(err)
	reply.Release()
	if s := c.Stats(); s.Reconnects != 0 || s.MRsInUse != 0 {
		e.Errorf("%+v", s)
	}
}

func testOverlap(e *env) {
	g := newGate()
	c := e.dial(e.serve(&xprt.Server{Handler: g, Credits: 4 * 32}), nil) // A device starts with a quarter.
	e.call(c, testprog.Null, 0)
	var calls []<-chan result
	for range 32 {
		calls = append(calls, e.start(e.ctx, c, gated(c)))
	}
	for range calls {
		await(e, g.entered)
	}
	close(g.open)
	for _, ended := range calls {
		e.must(await(e, ended).err)
	}
}

func testBlockedHandler(e *env) {
	const credits = 4
	g := newGate()
	c := e.dial(e.serve(&xprt.Server{Handler: g, Credits: credits}), nil)
	e.call(c, testprog.Null, 0)
	calls := []<-chan result{e.start(e.ctx, c, gated(c))}
	await(e, g.entered)
	for range 20 {
		e.call(c, testprog.Null, 0)
	}
	for range 3 * credits {
		calls = append(calls, e.start(e.ctx, c, gated(c)))
	}
	for range credits - 1 {
		await(e, g.entered)
	}
	if s := c.Stats(); s.InFlight != credits || len(g.entered) != 0 {
		e.Errorf("%d calls in flight and %d more handlers, with %d credits", s.InFlight, len(g.entered), credits)
	}
	close(g.open)
	for _, ended := range calls {
		e.must(await(e, ended).err)
	}
	if s := c.Stats(); s.CreditWaits != 2*credits+1 {
		e.Errorf("%d calls waited for a credit", s.CreditWaits)
	}
}

// load makes verified calls from several goroutines.
func (e *env) load(c *xprt.Client, callers, calls, size int) {
	var wg sync.WaitGroup
	for i := range callers {
		wg.Go(func() {
			for j := range calls {
				if err := verified(e.ctx, c, dataProcedures[(i+j)%len(dataProcedures)], size+i); err != nil {
					e.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func testBulkBothWays(e *env) {
	e.provider, e.host = e.network.open(true)
	c := e.dial(e.serve(&xprt.Server{}), &xprt.Config{Reconnects: xprt.ReconnectNever})
	e.load(c, 8, 4, 256<<10)
}

func testSeveralConnections(e *env) {
	server := &xprt.Server{}
	c := e.dial(e.serve(server), &xprt.Config{Connections: 3})
	e.load(c, 8, 8, 9000)
	conns := c.Conns()
	for _, info := range conns {
		if info.Credits == 1 {
			e.Errorf("a connection has %d credits, and so carried no call", info.Credits)
		}
	}
	if len(conns) != 3 {
		e.Fatalf("%d connections", len(conns))
	}
	e.must(server.Conns()[0].Close())
	for c.Stats().Reconnects == 0 {
		e.call(c, testprog.Echo, 9000)
	}
}

// The client's own calls, which it holds back while it handles a batch of
// replies, must not count against the backchannel's credits.
func testBackchannelUnderLoad(e *env) {
	const depth = 64
	server := &xprt.Server{}
	c := e.dial(e.serve(server), &xprt.Config{Backchannel: &testprog.Handler{}, Reconnects: xprt.ReconnectNever})
	e.call(c, testprog.Null, 0)
	conn := server.Conns()[0]

	load, stop := context.WithCancel(e.ctx)
	defer stop()
	ended := make(chan error, depth)
	for range depth {
		var next func(*xprt.Reply, error)
		next = func(reply *xprt.Reply, err error) {
			reply.Release()
			if err == nil && load.Err() == nil {
				if err = c.Start(e.ctx, null(c), next); err == nil {
					return
				}
			}
			ended <- err
		}
		next(nil, nil)
	}
	callbacks := uint32(200)
	if e.onDevice() {
		callbacks = 10
	}
	for xid := range callbacks {
		_, err := conn.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(xid, testprog.Null)})
		e.must(err)
	}
	stop()
	for range depth {
		e.must(await(e, ended))
	}
}

func testBackchannel(e *env) {
	g, server := newGate(), &xprt.Server{}
	addr := e.serve(server)
	c := e.dial(addr, &xprt.Config{Backchannel: g})
	e.call(c, testprog.Null, 0)
	conn := server.Conns()[0]

	var wg sync.WaitGroup
	for i := range 30 { // more than the credits
		wg.Go(func() {
			call := testprog.NewCall(testprog.Echo, 100+i)
			call.Verify = true
			reply, err := conn.RoundTrip(e.ctx, call.Prepare(uint32(i)))
			if err == nil {
				err = call.Check(reply)
			}
			if err != nil {
				e.Error(err)
			}
		})
	}
	wg.Wait()
	_, err := conn.RoundTrip(e.ctx, testprog.NewCall(testprog.Sink, 9000).Prepare(1))
	e.wantError(err, xprt.ErrTooLarge)
	_, err = conn.RoundTrip(e.ctx, testprog.NewCall(testprog.Source, 9000).Prepare(1))
	e.wantError(err, xprt.ErrChunk)

	// A call in each direction may have the same XID.
	ctx, cancel := context.WithCancel(e.ctx)
	wg.Go(func() { _, err = conn.RoundTrip(ctx, &xprt.Call{Msg: callMsg(77, testprog.Sleep, 0)}) })
	await(e, g.entered)
	reply, forwardErr := c.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(77, testprog.Null)})
	e.must(forwardErr)
	reply.Release()
	cancel()
	wg.Wait()
	e.wantError(err, context.Canceled, xprt.ErrMayHaveRun)

	c.Close()
	await(e, conn.Context().Done())
	_, err = conn.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(1, testprog.Null)})
	e.wantError(err, xprt.ErrConnLost)

	e.call(e.dial(addr, nil), testprog.Null, 0)
	reply, err = server.Conns()[0].RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(5, testprog.Null)})
	e.must(err)
	if !bytes.Equal(reply.Msg, rpcmsg.AppendAccepted(nil, 5, rpcmsg.ProgUnavail)) {
		e.Errorf("a client with no handler answered %x", reply.Msg)
	}
}

// The counts cover both ends, since they share the process.
func testNoAllocation(e *env) {
	if race.Enabled || e.onDevice() || e.network.tls != nil {
		e.Skip("the race detector allocates, and so may TLS and a registration per call")
	}
	program := &testprog.Handler{}
	for name, handler := range map[string]xprt.Handler{"inline": program, "pool": xprt.HandlerFunc(program.ServeRPC)} {
		c := e.dial(e.serve(&xprt.Server{Handler: handler}), nil)
		for _, procedure := range append([]uint32{testprog.Null}, dataProcedures...) {
			call, ended := testprog.NewCall(procedure, 20000), make(chan result, 1)
			call.Deadline = time.Now().Add(patience)
			done := func(reply *xprt.Reply, err error) { ended <- result{reply, err} }
			both := func() {
				reply, err := c.RoundTrip(e.ctx, call.Prepare(c.NextXID()))
				e.must(err)
				reply.Release()
				e.must(c.Start(e.ctx, call.Prepare(c.NextXID()), done))
				r := <-ended
				e.must(r.err)
				r.reply.Release()
			}
			testing.AllocsPerRun(100, both)
			if n := testing.AllocsPerRun(100, both); n != 0 {
				e.Errorf("%s, procedure %d: %v allocations for two calls", name, procedure, n)
			}
		}
	}
}
