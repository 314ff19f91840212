package stream_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func toTCP(t testing.TB, addr string) *stream.ToTCP {
	g := &stream.ToTCP{Addr: addr, Binding: nfsbind.New(nil)}
	t.Cleanup(func() { g.Close() })
	return g
}

func toRDMA(t testing.TB, f *fabric) *stream.ToRDMA {
	g := &stream.ToRDMA{Provider: f, Addr: f.addr, Binding: nfsbind.New(nil)}
	t.Cleanup(func() { g.Close() })
	return g
}

func TestToTCPMovesPayloads(t *testing.T) {
	f, l := newFabric(t), listenTCP(t)
	serveSerially(t, l, answer)
	f.serve(t, toTCP(t, l.Addr().String()))
	checkChunks(t, f.dial(t, nil))
}

func TestToRDMAMovesPayloads(t *testing.T) {
	f := newFabric(t)
	server := f.serve(t, xprt.HandlerFunc(native))
	g := toRDMA(t, f)
	checkRecords(t, dialTCP(t, serveTCP(t, &stream.Server{Handler: g})))
	checkRecords(t, newWire(must(g.Dial(t.Context()))))
	if s := server.Stats(); s.LongCalls+s.ReplyChunks != 0 || s.ReadChunks == 0 || s.WriteChunks == 0 {
		t.Errorf("want only Read and Write chunks: %+v", s)
	}

	front := newFabric(t)
	front.serve(t, g)
	checkChunks(t, front.dial(t, nil))
}

// The callback has the XID of the call that is in flight.
func TestBackchannelThroughBothGateways(t *testing.T) {
	f, l := newFabric(t), listenTCP(t)
	f.serve(t, toTCP(t, l.Addr().String()))
	client := dialTCP(t, serveTCP(t, &stream.Server{Handler: toRDMA(t, f)}))
	client.put(t, null(7))
	server := accept(t, l)
	server.expect(t, null(7))

	callback := callTo(0x40000000, 7, 1, opaque(pattern(301)))
	server.put(t, callback)
	client.expect(t, callback)
	client.put(t, success(7, words(1)))
	server.expect(t, success(7, words(1)))
	server.put(t, success(7, words(2)))
	client.expect(t, success(7, words(2)))

	server.exchange(t, callTo(0x40000000, 8, 1, opaque(pattern(9000))), refusal(8, rpcmsg.SystemErr)) // it does not fit inline
	client.Close()
	server.expectEnd(t)
}

func TestToTCPLosesItsServer(t *testing.T) {
	f, l := newFabric(t), listenTCP(t)
	f.serve(t, toTCP(t, l.Addr().String()))
	p := start(t, f.dial(t, nil), remove(1))
	for _, last := range [][]byte{nil, words(0xffffffff), words(1<<31|8, 1, 2)} {
		server := accept(t, l)
		server.expect(t, remove(1))
		if last == nil {
			server.Close()
		} else {
			must(server.Write(last))
		}
	}
	server := accept(t, l)
	server.expect(t, remove(1))
	server.put(t, success(1))
	p.expect(t, success(1))
}

func TestToTCPWaitsForItsServer(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var dials atomic.Int32
		var log bytes.Buffer
		near, far := net.Pipe()
		g := &stream.ToTCP{Logger: slog.New(slog.NewTextHandler(&log, nil)), Dial: func(context.Context, string) (net.Conn, error) {
			if dials.Add(1) < 5 {
				return nil, errors.New("nobody home")
			}
			return near, nil
		}}
		defer g.Close()
		f := newFabric(t)
		f.serve(t, g)
		c := f.dial(t, nil)
		start(t, c, null(1)).expect(t, refusal(1, rpcmsg.SystemErr))

		began := time.Now()
		p := start(t, c, remove(2))
		server := newWire(far)
		server.expect(t, remove(2))
		server.put(t, success(2))
		p.expect(t, success(2))
		synctest.Wait() // for the log, which is written on a goroutine of its own
		if took := time.Since(began); took < time.Second || !strings.Contains(log.String(), "nobody home") {
			t.Errorf("three failed attempts took %v, and logged %q", took, log.String())
		}
	})
}

func TestRemoveWhoseReplyIsLostRunsOnce(t *testing.T) {
	f, l := newFabric(t), listenTCP(t)
	cache := drc.New(toTCP(t, l.Addr().String()), &drc.Config{Filter: nfsbind.NonIdempotent})
	s := f.serve(t, cache)
	c := f.dial(t, nil)
	first := start(t, c, null(9))
	server := accept(t, l)
	server.expect(t, null(9))
	server.put(t, success(9))
	first.expect(t, success(9))

	reading := start(t, c, read(2, 100)) // is cancelled, and must not take the REMOVE with it
	server.expect(t, read(2, 100))
	p := start(t, c, remove(1))
	server.expect(t, remove(1))
	s.Conns()[0].Close()

	second := accept(t, l)
	second.expect(t, read(2, 100))
	second.put(t, answer(read(2, 100)))
	reading.expect(t, answer(read(2, 100)))
	server.put(t, success(1, words(42)))
	p.expect(t, success(1, words(42)))
	server.expectEnd(t)
	if s := cache.Stats(); s.Hits != 1 || s.Misses != 1 {
		t.Errorf("%+v", s)
	}
}

func TestToRDMAOutlivesItsConnections(t *testing.T) {
	f := newFabric(t)
	var calls atomic.Int32
	f.serve(t, xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		if calls.Add(1) <= 2 {
			req.Conn.Close()
		}
		native(ctx, req, resp)
	}))
	w := dialTCP(t, serveTCP(t, &stream.Server{Handler: toRDMA(t, f)}))
	w.exchange(t, read(1, 50000), answer(read(1, 50000)))
}

func TestToRDMAWithNoServer(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		f := &fabric{Provider: memlink.New(), addr: "192.0.2.1:20049"}
		g := toRDMA(t, f)
		g.Config = &xprt.Config{Reconnects: xprt.ReconnectForever}
		if _, err := g.Dial(t.Context()); !errors.Is(err, verbs.ErrRefused) {
			t.Errorf("Dial: %v", err)
		}
		front := newFabric(t)
		front.serve(t, g)
		c := front.dial(t, nil)
		start(t, c, null(1)).expect(t, refusal(1, rpcmsg.SystemErr))
		p := start(t, c, remove(2))
		time.Sleep(5 * time.Second)
		f.listener = must(xprt.Listen(t.Context(), f, f.addr))
		f.serve(t, xprt.HandlerFunc(native))
		p.expect(t, success(2))
	})
}

func TestToRDMALogsEachWaitingClientOnce(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const clients, calls = 2, 5
		var log bytes.Buffer
		g := toRDMA(t, &fabric{Provider: memlink.New(), addr: "192.0.2.1:20049"})
		g.Config = &xprt.Config{Reconnects: xprt.ReconnectForever}
		g.Config.Telemetry.Logger = slog.New(slog.NewTextHandler(&log, nil))
		front := servePipes(t, &stream.Server{Handler: g})
		for range clients {
			w := front.dial()
			for xid := range uint32(calls) {
				w.put(t, remove(xid))
			}
		}
		time.Sleep(5 * time.Second)
		synctest.Wait()
		if n := strings.Count(log.String(), "waiting for the server"); n != clients {
			t.Errorf("%d warnings for %d clients", n, clients)
		}
	})
}

func TestToRDMALimitsWhatACallAsksFor(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		f := newFabric(t)
		release := make(chan struct{})
		var running atomic.Int32
		s := &xprt.Server{MemoryBudget: 1 << 40, Handler: xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
			if len(req.WriteChunks) > 0 {
				running.Add(1)
				<-release
			}
			resp.Msg = success(xidOf(req.Msg), words(5, 0))
		})}
		background(t, s, func() error { return s.Serve(f.listener) })
		g := toRDMA(t, f)
		g.Binding = nfsbind.New(&nfsbind.Config{MaxIO: -1})
		w := newWire(must(g.Dial(t.Context())))
		w.exchange(t, read(1, 1<<29), refusal(1, rpcmsg.SystemErr))
		w.exchange(t, null(1), success(1, words(5, 0)))
		for xid := range uint32(8) {
			w.put(t, read(xid, 16<<20))
		}
		synctest.Wait()
		if n := running.Load(); n != 4 {
			t.Errorf("%d READs of 16 MiB have their buffers, want 4", n)
		}
		close(release)
		for range 8 {
			must(w.next())
		}
	})
}

// claimWithoutWriting is a server that says of every READ that it has filled its Write chunk.
func claimWithoutWriting(t *testing.T, l verbs.Listener) {
	qp := must(must(l.Accept(t.Context())).Open(verbs.QPConfig{}))
	defer qp.Close()
	for range 32 {
		buf := make([]byte, 4096)
		must(qp.PostRecv(&verbs.RecvWR{Buf: buf, Done: func(wc *verbs.WC) {
			if wc.Status != verbs.StatusSuccess {
				return
			}
			var h rpcrdma.Header
			must(h.Parse(buf[:wc.Len], 16))
			size := uint32(h.Writes[0].Size())
			reply := append(h.Append(nil), success(h.XID, words(0, 0, size, 1, size))...)
			must(qp.PostSend(&verbs.SendWR{Op: verbs.OpSend, SGL: [][]byte{reply}}))
		}}))
	}
	if err := qp.Connect(t.Context(), verbs.ConnParam{}); err != nil {
		t.Error(err)
	}
	<-qp.Done()
}

func TestUnwrittenChunkShowsNoOtherCall(t *testing.T) {
	honest, liar := newFabric(t), newFabric(t)
	defer liar.listener.Close()
	honest.serve(t, xprt.HandlerFunc(native))
	go claimWithoutWriting(t, liar.listener)
	other := newWire(must(toRDMA(t, honest).Dial(t.Context())))
	w := newWire(must(toRDMA(t, liar).Dial(t.Context())))
	const size = 8192
	for xid := range uint32(16) {
		other.exchange(t, read(xid, size), answer(read(xid, size)))
		w.exchange(t, read(xid, size), success(xid, words(0, 0, size, 1), opaque(make([]byte, size))))
	}
}

func TestDialledConn(t *testing.T) {
	f := newFabric(t)
	conns := make(chan *xprt.ServerConn, 2)
	f.serve(t, xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		conns <- req.Conn
		native(ctx, req, resp)
	}))
	g := toRDMA(t, f)
	w := newWire(must(g.Dial(t.Context())))
	if w.RemoteAddr().String() != f.addr {
		t.Errorf("RemoteAddr is %v", w.RemoteAddr())
	}
	w.exchange(t, null(1), success(1))
	w.Close()
	<-(<-conns).Context().Done()
	if err := w.send(null(2)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Write after Close: %v", err)
	}

	w = newWire(must(g.Dial(t.Context())))
	g.Close()
	if _, err := w.next(); err != io.EOF {
		t.Errorf("Read after the gateway closed: %v", err)
	}
	if _, err := g.Dial(t.Context()); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Dial after Close: %v", err)
	}
}

func TestRoute(t *testing.T) {
	const mountProgram = 100005
	f, mountd := newFabric(t), listenTCP(t)
	f.serve(t, xprt.HandlerFunc(native))
	route := stream.Route(nil, map[uint32]xprt.Handler{nfsProgram: toRDMA(t, f), mountProgram: toTCP(t, mountd.Addr().String())})
	w := dialTCP(t, serveTCP(t, &stream.Server{Handler: route}))

	// A client on TCP stays connected when a server hangs up.
	w.put(t, callTo(mountProgram, 1, 0))
	m := accept(t, mountd)
	m.expect(t, callTo(mountProgram, 1, 0))
	m.Close()
	w.expect(t, refusal(1, rpcmsg.SystemErr))

	serveSerially(t, mountd, func(call []byte) []byte { return success(xidOf(call), words(mountProgram)) })
	w.exchange(t, callTo(mountProgram, 2, 0), success(2, words(mountProgram)))
	w.exchange(t, null(3), success(3))
	w.exchange(t, callTo(100021, 4, 0), refusal(4, rpcmsg.ProgUnavail))
	w.Close()
}

// evenInline is a handler whose even procedures are inline.
type evenInline struct{ xprt.Handler }

func (evenInline) Inline(_, _, procedure uint32) bool { return procedure%2 == 0 }

func TestRouteAndCacheKeepInline(t *testing.T) {
	plain := xprt.HandlerFunc(native)
	route := stream.Route(drc.New(plain, nil), map[uint32]xprt.Handler{1: evenInline{plain}, 2: plain, 3: nil})
	var h xprt.InlineHandler = drc.New(route, nil)
	for program := range uint32(5) {
		if even, odd := h.Inline(program, 1, 0), h.Inline(program, 1, 1); even != (program == 1) || odd {
			t.Errorf("program %d: inline is %v and %v", program, even, odd)
		}
	}
}

func TestCallWithNoConnection(t *testing.T) {
	l := listenTCP(t)
	serveSerially(t, l, answer)
	var resp xprt.Response
	toTCP(t, l.Addr().String()).ServeRPC(t.Context(), &xprt.Request{Msg: null(1)}, &resp)
	if !bytes.Equal(resp.Msg, success(1)) {
		t.Errorf("got %x", resp.Msg)
	}
	resp.Done()
}
