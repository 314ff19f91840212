package stream_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestListenerMovesPayloads(t *testing.T) {
	for _, concurrent := range []bool{false, true} {
		f := newFabric(t)
		serveSerially(t, f.listen(t, &stream.Config{Binding: nfsbind.New(nil), Concurrent: concurrent}), answer)
		checkChunks(t, f.dial(t, nil))
	}
}

func TestNoBinding(t *testing.T) {
	f := newFabric(t)
	server := new(xprt.Server)
	serveSerially(t, f.listen(t, &stream.Config{Server: server}), answer)
	g := &stream.ToRDMA{Provider: f, Addr: f.addr}
	defer g.Close()
	checkRecords(t, newWire(must(g.Dial(t.Context()))))
	if s := server.Stats(); s.LongCalls == 0 || s.ReplyChunks == 0 || s.ReadChunks+s.WriteChunks != 0 {
		t.Errorf("want only long calls and Reply chunks: %+v", s)
	}
}

// The clock is the bubble's, so the times are exact.
func TestLanesRunCallsSideBySide(t *testing.T) {
	for lanes, want := range map[int]time.Duration{0: 10, 8: 40, 1: 320} {
		bubble.Test(t, func(t *testing.T) {
			f := newFabric(t)
			serveSerially(t, f.listen(t, &stream.Config{Lanes: lanes}), func(call []byte) []byte {
				time.Sleep(10 * time.Millisecond)
				return answer(call)
			})
			c := f.dial(t, nil)
			start(t, c, null(99)).expect(t, success(99)) // brings the credits
			began := time.Now()
			var calls []pending
			for xid := range uint32(32) {
				calls = append(calls, start(t, c, null(xid)))
			}
			for xid, p := range calls {
				p.expect(t, success(uint32(xid)))
			}
			if took := time.Since(began); took != want*time.Millisecond {
				t.Errorf("with Lanes %d, 32 calls of 10 ms took %v", lanes, took)
			}
		})
	}
}

func TestConcurrentServerAnswersInAnyOrder(t *testing.T) {
	f := newFabric(t)
	l := f.listen(t, &stream.Config{Concurrent: true})
	c := f.dial(t, &xprt.Config{Reconnects: xprt.ReconnectNever})
	first := start(t, c, null(99))
	w := accept(t, l)
	w.expect(t, null(99))
	w.put(t, success(99))
	first.expect(t, success(99))

	var calls []pending
	for xid := range uint32(32) {
		calls = append(calls, start(t, c, null(xid)))
		w.expect(t, null(xid))
	}
	for xid := range uint32(32) {
		go func() { _ = w.send(success(31-xid, pattern(400))) }() // a failure shows as a missing reply
	}
	for xid, p := range calls {
		p.expect(t, success(uint32(xid), pattern(400)))
	}

	last := start(t, c, null(100))
	w.expect(t, null(100))
	w.Close()
	if got := <-last; !errors.Is(got.err, xprt.ErrConnLost) {
		t.Fatalf("after the server closed its connection: %x, %v", got.msg, got.err)
	}
}

// With one lane and one credit, a leak of either stops the next call.
func oneOfEach() *stream.Config {
	return &stream.Config{Binding: nfsbind.New(nil), Lanes: 1, Server: &xprt.Server{Credits: 1, InlineSize: 8192, MaxMessage: 1 << 16}}
}

func TestBadCallNeverReachesALane(t *testing.T) {
	f := newFabric(t)
	serveSerially(t, f.listen(t, oneOfEach()), func(call []byte) []byte {
		if !bytes.Equal(call, null(2)) {
			t.Errorf("the server got %x", call)
		}
		return success(xidOf(call))
	})
	c := f.dial(t, nil)
	garbage := refusal(1, rpcmsg.GarbageArgs)
	for _, bad := range []struct{ call, want []byte }{
		{null(1)[:8], garbage},
		{null(1)[:36], garbage},
		{words(1, 0, 3, nfsProgram, 3, 0, 0, 0, 0, 0), words(1, 1, 1, rpcmsg.RPCMismatch, 2, 2)},
		{words(1, 0, 2, nfsProgram, 3, 0, 1, 0xfffffff0, 0, 0), words(1, 1, 1, rpcmsg.AuthError, 1)},
		{callTo(nfsProgram, 1, 1, words(0xfffffff0)), garbage},
		{callTo(nfsProgram, 1, procRemove, handle, words(0x7ffffff0)), garbage},
	} {
		start(t, c, bad.call).expect(t, bad.want)
		start(t, c, null(2)).expect(t, success(2))
	}
	for _, position := range []int{8, 28, 44} { // a chunk that would shift what was checked
		reply := must(c.RoundTrip(t.Context(), &xprt.Call{Msg: remove(1), Payloads: []xprt.Payload{{Position: position, Data: pattern(8192)}}}))
		if !bytes.Equal(reply.Msg, garbage) {
			t.Errorf("a Read chunk at %d got %x", position, reply.Msg)
		}
		reply.Release()
	}
}

func TestBadReplyCostsOneCall(t *testing.T) {
	f := newFabric(t)
	l := f.listen(t, oneOfEach())
	c := f.dial(t, nil)
	for name, bytes := range map[string][]byte{
		"a closed lane":    nil,
		"an oversized one": words(1<<31 | 1<<16 + 1),
		"fragments over":   slices.Concat(words(1<<16), make([]byte, 1<<16), words(1)),
		"an empty record":  words(1 << 31),
		"no type":          words(1<<31|8, 1, 7),
		"another XID":      append(words(1<<31|24), success(2)...),
	} {
		p := start(t, c, null(1))
		w := accept(t, l)
		w.expect(t, null(1))
		if bytes == nil {
			w.Close()
		} else if _, err := w.Write(bytes); err == nil {
			t.Errorf("%s: Write did not fail", name)
		}
		p.expect(t, refusal(1, rpcmsg.SystemErr))
		w.expectEnd(t)
	}
	serveSerially(t, l, answer)
	start(t, c, null(1)).expect(t, success(1))
}

func TestReplyThatLiesAboutItsPayload(t *testing.T) {
	f := newFabric(t)
	serveSerially(t, f.listen(t, oneOfEach()), func(call []byte) []byte { return answer(call)[:readHeader+100] })
	reply := must(f.dial(t, nil).RoundTrip(t.Context(), &xprt.Call{Msg: read(1, 8192), Sinks: [][]byte{make([]byte, 8192)}}))
	if !bytes.Equal(reply.Msg, refusal(1, rpcmsg.SystemErr)) || len(reply.Placed[0]) != 0 {
		t.Fatalf("got %x and %d bytes", reply.Msg, len(reply.Placed[0]))
	}
}

func TestLaneClosedWhileIdleIsReplaced(t *testing.T) {
	f := newFabric(t)
	l := f.listen(t, oneOfEach())
	c := f.dial(t, nil)
	for xid := range uint32(3) {
		p := start(t, c, null(xid))
		w := accept(t, l)
		w.expect(t, null(xid))
		w.put(t, success(xid))
		p.expect(t, success(xid))
		w.Close()
	}
}

func TestReplyBeforeTheCallIsRead(t *testing.T) {
	f := newFabric(t)
	l := f.listen(t, nil)
	call := write(1, 100000)
	p := start(t, f.dial(t, nil), call)
	w := accept(t, l)
	got := make([]byte, 4+len(call))
	must(io.ReadFull(w, got[:8]))
	w.put(t, success(1))
	must(io.ReadFull(w, got[8:]))
	if !bytes.Equal(got[4:], call) {
		t.Error("the rest of the call changed")
	}
	p.expect(t, success(1))
}

func TestLaneIsAConn(t *testing.T) {
	f := newFabric(t)
	l := f.listen(t, nil)
	c := f.dial(t, nil)
	p := start(t, c, null(1))
	w := accept(t, l)
	if got, want := w.RemoteAddr().(*net.TCPAddr).AddrPort(), c.Conns()[0].Verbs.LocalAddr; got != want {
		t.Errorf("RemoteAddr is %v, want %v", got, want)
	}
	if w.LocalAddr().String() != f.addr || l.Addr().String() != f.addr {
		t.Errorf("the local addresses are %v and %v, want %v", w.LocalAddr(), l.Addr(), f.addr)
	}
	w.expect(t, null(1))

	_ = w.SetDeadline(time.Now().Add(time.Millisecond))
	if _, err := w.next(); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("Read past its deadline: %v", err)
	}
	if err := w.send(success(1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("Write past its deadline: %v", err)
	}
	_ = w.SetDeadline(time.Time{})
	w.put(t, success(1))
	p.expect(t, success(1))

	go c.Close()
	if _, err := w.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("Read after the client left: %v", err)
	}
	w.Close()
	if _, err := w.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Read after Close: %v", err)
	}
	l.Close()
	if _, err := l.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Accept after Close: %v", err)
	}
}

func TestClientLeavesInsideACall(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		f := newFabric(t)
		server := new(xprt.Server)
		l := f.listen(t, &stream.Config{Server: server})
		c := f.dial(t, nil)
		p := start(t, c, write(1, 100000))
		w := accept(t, l)
		must(io.ReadFull(w, make([]byte, 100)))
		c.Close()
		<-p
		time.Sleep(time.Minute)
		if _, err := w.Read(make([]byte, 1)); err != io.EOF || server.Stats().Memory != 0 {
			t.Errorf("Read gives %v, and the call holds %d bytes", err, server.Stats().Memory)
		}
	})
}

func TestCallSurvivesItsConnectionBehindACache(t *testing.T) {
	for _, concurrent := range []bool{false, true} {
		bubble.Test(t, func(t *testing.T) {
			f := newFabric(t)
			server := new(xprt.Server)
			var cache *drc.Cache
			l := f.listen(t, &stream.Config{Server: server, Concurrent: concurrent, Wrap: func(h xprt.Handler) xprt.Handler {
				cache = drc.New(h, &drc.Config{Filter: nfsbind.NonIdempotent})
				return cache
			}})
			p := start(t, f.dial(t, nil), remove(1))
			w := accept(t, l)
			w.expect(t, remove(1))
			server.Conns()[0].Close()
			time.Sleep(10 * time.Second) // the client has sent it again by now
			w.put(t, success(1, words(42)))
			p.expect(t, success(1, words(42)))
			w.expectEnd(t)
			if s := cache.Stats(); s.Hits != 1 || s.Misses != 1 {
				t.Errorf("%+v", s)
			}
		})
	}
}

func TestListenerShutdown(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		f := newFabric(t)
		l := f.listen(t, nil)
		p := start(t, f.dial(t, nil), null(1))
		synctest.Wait() // the call waits for a lane

		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := l.Shutdown(brief); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Shutdown with a call unanswered: %v", err)
		}
		var shutdown sync.WaitGroup
		shutdown.Go(func() {
			if err := l.Shutdown(t.Context()); err != nil {
				t.Error(err)
			}
		})
		serveSerially(t, l, answer)
		p.expect(t, success(1))
		shutdown.Wait()
	})
}

func TestBadSettingsReachAccept(t *testing.T) {
	for want, cfg := range map[string]*stream.Config{
		"Lanes is -1": {Lanes: -1},
		"Concurrent":  {Lanes: 2, Concurrent: true},
		"Wrap":        {Server: &xprt.Server{Handler: xprt.HandlerFunc(native)}},
		"Credits":     {Server: &xprt.Server{Credits: -1}},
	} {
		if _, err := newFabric(t).listen(t, cfg).Accept(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a word on %s", err, want)
		}
	}
}
