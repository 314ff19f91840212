package xprt_test

import (
	"context"
	"encoding/binary"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
)

var scaleCases = []transportCase{
	{"PageIsInline", testPageIsInline},
	{"LongCallsAreInline", testLongCallsAreInline},
	{"PagesUnderLoad", testPagesUnderLoad},
	{"IdleMemory", testIdleMemory},
	{"SmallBesideBulk", testSmallBesideBulk},
	{"CallbacksKeepTheirConnection", testCallbacksKeepTheirConnection},
}

// By default a server lets 64 connections at a time send longer calls than it sends replies.
func testLongCallsAreInline(e *env) {
	if e.onDevice() {
		e.Skip("a device lends no Receives")
	}
	l, addr := e.listen()
	s := &xprt.Server{Handler: new(testprog.Handler)}
	e.runServer(s, func() error { return s.Serve(l) })
	inline := func(cfg *xprt.Config) bool {
		c := e.dial(addr, cfg)
		e.call(c, testprog.Echo, 30_000)
		stats := c.Stats()
		if stats.WriteChunks != 1 {
			e.Errorf("the reply took %d chunks", stats.WriteChunks)
		}
		return stats.ReadChunks == 0
	}
	if inline(&xprt.Config{InlineSize: 8192}) {
		e.Error("the client's InlineSize was not kept")
	}
	for i := range 65 {
		if got := inline(nil); got != (i < 64) {
			e.Fatalf("on connection %d the call was inline: %v", i, got)
		}
	}
}

// A handler holds its call's memory, so a connection that has ended counts until that returns.
func TestLongCallsCountUntilTheirHandlersReturn(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		e := &env{T: t, ctx: t.Context(), provider: memlink.New(), host: "127.0.0.1"}
		release := make(chan struct{})
		l, addr := e.listen()
		s := &xprt.Server{Handler: xprt.HandlerFunc(func(context.Context, *xprt.Request, *xprt.Response) { <-release })}
		e.runServer(s, func() error { return s.Serve(l) })
		inlineSize := func() int {
			synctest.Wait()
			return e.dial(addr, nil).Conns()[0].InlineSend
		}
		for range 64 {
			c := e.dial(addr, noReconnect)
			e.start(e.ctx, c, testprog.NewCall(testprog.Null, 0).Prepare(c.NextXID()))
			synctest.Wait()
			e.must(c.Close())
		}
		during := inlineSize()
		close(release)
		if after := inlineSize(); during != 8<<10 || after != 32<<10 {
			t.Errorf("a new connection may send %d bytes while the handlers run, and %d after", during, after)
		}
	})
}

func testPageIsInline(e *env) {
	c := e.dial(e.serve(&xprt.Server{}), nil)
	e.call(c, testprog.Source, 4096)
	e.call(c, testprog.Sink, 4096)
	if n := c.Stats().RegMR; n != 0 {
		e.Errorf("a READ and a WRITE of 4 KiB took %d registrations", n)
	}
}

// Only pure-Go RoCE turns to chunks, whether the inline size is the default or is set to that.
func testPagesUnderLoad(e *env) {
	release := make(chan struct{})
	addr := e.serve(&xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		if binary.BigEndian.Uint32(req.Msg[20:]) == testprog.Sleep {
			<-release
		}
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})})
	defer close(release)
	for _, size := range []int{0, 8192} {
		c := e.dial(addr, &xprt.Config{InlineSize: size})
		e.call(c, testprog.Null, 0)
		for range 5 {
			e.start(e.ctx, c, testprog.NewCall(testprog.Sleep, 0).Prepare(c.NextXID()))
		}
		for _, procedure := range dataProcedures {
			e.call(c, procedure, 4096)
			e.call(c, procedure, 3000)
		}
		want := uint64(0)
		if e.network.name == "roce" {
			want = 2 // ECHO and one of SOURCE and SINK have each kind.
		}
		if s := c.Stats(); s.ReadChunks != want || s.WriteChunks != want || s.ReplyChunks+s.LongCalls != 0 {
			e.Errorf("with InlineSize %d, want %d chunks of each kind, and got %+v", size, want, s)
		}
	}
}

// With a buffer for each credit, these connections would take over 30 MiB each.
func testIdleMemory(e *env) {
	if e.onDevice() {
		return // Its buffers are not on the heap. TestGrantFollowsLoad covers it.
	}
	live := func() int64 {
		runtime.GC()
		runtime.GC() // which empties the pools
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	addr := e.serve(&xprt.Server{Credits: 4096})
	e.call(e.dial(addr, nil), testprog.Null, 0)
	const conns = 50
	before := live()
	for range conns {
		e.call(e.dial(addr, &xprt.Config{Credits: 4096}), testprog.Null, 0)
	}
	if each := (live() - before) / conns; each > 128<<10 {
		e.Errorf("both ends of an idle connection hold %d bytes", each)
	}
}

// Small calls make the server cut the bulk data into pieces, and no byte may suffer.
func testSmallBesideBulk(e *env) {
	const size, streams, rounds = 1<<20 + 4001, 3, 4
	recorder := trace.NewRecorder(nil)
	addr := e.serve(&xprt.Server{Telemetry: xprt.Telemetry{Recorder: recorder}})
	var c *xprt.Client
	// A slow machine soon stops the metering, so each direction has a connection's first turn.
	for _, procedure := range []uint32{testprog.Source, testprog.Sink} {
		c = e.dial(addr, nil)
		e.call(c, procedure, 2*size)
		e.call(c, testprog.Null, 0)
		e.call(c, procedure, size)
	}
	var wg sync.WaitGroup
	for i := range streams {
		wg.Go(func() {
			for j := range rounds {
				if err := verified(e.ctx, c, testprog.Null, 0); err != nil {
					e.Error(err)
				}
				if err := verified(e.ctx, c, dataProcedures[(i+j)%len(dataProcedures)], size+i); err != nil {
					e.Error(err)
				}
			}
		})
	}
	wg.Wait()
	pieces := map[trace.Kind]int{}
	for _, record := range recorder.Snapshot() {
		for _, done := range record.Completions {
			if done.Bytes == 128<<10 && record.Call != nil {
				pieces[done.Kind]++
			}
		}
	}
	if pieces[trace.Read] == 0 || pieces[trace.Write] == 0 {
		e.Errorf("the server's calls have these pieces: %v", pieces)
	}
}

func testCallbacksKeepTheirConnection(e *env) {
	const connections = 3
	var (
		mu    sync.Mutex
		calls = map[*xprt.ServerConn]int{}
		xids  = map[uint32]bool{}
	)
	c := e.dial(e.serve(&xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		mu.Lock()
		calls[req.Conn]++
		xids[binary.BigEndian.Uint32(req.Msg)] = true
		mu.Unlock()
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})}), &xprt.Config{Connections: connections})
	for range 10 * connections {
		e.call(c, testprog.Null, 0)
	}
	mu.Lock()
	for _, n := range calls {
		if n != 10 {
			e.Errorf("a connection took %d of %d blocking calls", n, 10*connections)
		}
	}
	clear(calls)
	mu.Unlock()

	// In turns, a chain's next call would never be on the same connection. The hint
	// that keeps it there is sometimes lost, and often under the race detector.
	const chain = 300
	ended, left, stayed, last := make(chan error, 1), chain, 0, uint32(0)
	var next func(*xprt.Reply, error)
	next = func(reply *xprt.Reply, err error) {
		reply.Release()
		if left--; err == nil && left >= 0 {
			xid := c.NextXID()
			if xid%connections == last%connections {
				stayed++
			}
			last = xid
			if err = c.Start(e.ctx, &xprt.Call{Msg: callMsg(xid, testprog.Null)}, next); err == nil {
				return
			}
		}
		ended <- err
	}
	next(nil, nil)
	e.must(await(e, ended))
	mu.Lock()
	defer mu.Unlock()
	if stayed < chain/2 || len(xids) != chain+10*connections {
		e.Errorf("%d of %d calls kept their connection, and there were %d XIDs in all", stayed, chain, len(xids))
	}
}

// With NoDetach and without Lend, faulty's queue pairs pass for a NIC's.
func TestGrantFollowsLoad(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		e := &env{T: t, ctx: t.Context(), provider: faulty.New(memlink.New(), faulty.Config{NoDetach: true}), host: "127.0.0.1"}
		server := &xprt.Server{}
		addr := e.serve(server)
		c := e.dial(addr, noReconnect)
		for range 50 {
			e.call(c, testprog.Null, 0)
			time.Sleep(time.Second)
		}
		if got := c.Conns()[0].Credits; got != 16 {
			t.Errorf("a client that makes a call a second has %d credits", got)
		}

		var wg sync.WaitGroup
		for range 400 {
			wg.Go(func() {
				if err := verified(e.ctx, c, testprog.Sleep, 1000); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		if got := []int{c.Conns()[0].Credits, server.Conns()[0].Info().Credits}; !slices.Equal(got, []int{64, 64}) {
			t.Errorf("with slow handlers and many callers, the two ends have %v credits", got)
		}

		quick := e.dial(addr, noReconnect)
		e.load(quick, 64, 4, 100)
		if got := quick.Conns()[0].Credits; got != 64 {
			t.Errorf("with quick handlers, a busy client has %d credits", got)
		}

		silent := e.rawClient(addr, nil)
		silent.send(header(1), callMsg(1, testprog.Null))
		if got := silent.receive().Credits; got != 64 {
			t.Errorf("a client with no private data starts with %d credits", got)
		}
	})
}
