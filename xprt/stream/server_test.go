package stream_test

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// pipes is a listener that works in a synctest bubble.
type pipes struct {
	server *stream.Server
	conns  chan net.Conn
	ctx    context.Context
	cancel func()
}

func servePipes(t testing.TB, s *stream.Server) *pipes {
	l := &pipes{server: s, conns: make(chan net.Conn)}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	background(t, s, func() error { return s.Serve(l) })
	return l
}

func (l *pipes) Addr() net.Addr { return nil }
func (l *pipes) Close() error   { l.cancel(); return nil }

func (l *pipes) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (l *pipes) dial() *wire {
	near, far := net.Pipe()
	l.conns <- far
	return newWire(near)
}

// dialFunc is dial for a ToTCP.
func (l *pipes) dialFunc(context.Context, string) (net.Conn, error) { return l.dial().Conn, nil }

// A gate is a handler whose REMOVEs wait to be let through.
type gate struct {
	entered atomic.Int32
	open    chan struct{}
}

func newGate() *gate { return &gate{open: make(chan struct{})} }

func (g *gate) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	if rpcmsg.MethodOf(req.Msg).Procedure == procRemove {
		g.entered.Add(1)
		select {
		case <-g.open:
		case <-ctx.Done():
		}
	}
	native(ctx, req, resp)
}

func TestServerMovesPayloads(t *testing.T) {
	checkRecords(t, dialTCP(t, serveTCP(t, &stream.Server{Handler: xprt.HandlerFunc(native)})))
}

func TestServerDropsARepeatedXID(t *testing.T) {
	g := newGate()
	w := dialTCP(t, serveTCP(t, &stream.Server{Handler: g}))
	for range 3 {
		w.put(t, remove(1))
	}
	w.exchange(t, null(2), success(2))
	close(g.open)
	w.expect(t, success(1))
	w.exchange(t, null(3), success(3))
	if n := g.entered.Load(); n != 1 {
		t.Errorf("the call ran %d times", n)
	}
}

func TestServerEndsOnlyTheBadConnection(t *testing.T) {
	addr := serveTCP(t, &stream.Server{Handler: xprt.HandlerFunc(native), MaxMessage: 1000})
	good := dialTCP(t, addr)
	for _, bad := range [][]byte{
		[]byte("GET / HTTP/1.1\r\n\r\n"),
		words(1<<31 | 1001),
		slices.Concat(words(600), make([]byte, 600), words(600)),
		words(1<<31|4, 1),
		words(1<<31|8, 1, 2),
	} {
		w := dialTCP(t, addr)
		must(w.Write(bad))
		w.expectEnd(t)
		good.exchange(t, null(1), success(1))
	}
	good.put(t, success(5)) // a reply to no call is dropped
	good.exchange(t, read(1, 2000), refusal(1, rpcmsg.SystemErr))
}

func TestServerSurvivesItsHandler(t *testing.T) {
	faults := []func(*xprt.Response){
		func(*xprt.Response) { panic("handler") },
		func(*xprt.Response) {},
		func(resp *xprt.Response) { resp.Msg = success(99) },
		func(resp *xprt.Response) { resp.Msg, resp.Payloads = success(3), []xprt.Payload{{Position: 28}} },
	}
	done := make(chan struct{})
	w := dialTCP(t, serveTCP(t, &stream.Server{MaxCalls: 1, Handler: xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		resp.Done = func() {
			done <- struct{}{}
			panic("Done")
		}
		faults[xidOf(req.Msg)](resp)
	})}))
	for xid := range uint32(len(faults)) {
		w.exchange(t, null(xid), refusal(xid, rpcmsg.SystemErr))
		<-done
	}
}

type undecided struct{ xprt.Handler }

func (undecided) Inline(_, _, _ uint32) bool { panic("Inline") }

func TestServerSurvivesItsHooks(t *testing.T) {
	var conns atomic.Int32
	addr := serveTCP(t, &stream.Server{Handler: undecided{xprt.HandlerFunc(native)}, Accept: func(net.Conn) error {
		if conns.Add(1) == 1 {
			panic("Accept")
		}
		return nil
	}})
	dialTCP(t, addr).expectEnd(t)
	dialTCP(t, addr).exchange(t, null(1), answer(null(1)))
}

func TestServerLimits(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		g := newGate()
		var refuse atomic.Bool
		l := servePipes(t, &stream.Server{Handler: g, MaxCalls: 2, MaxConns: 1, Accept: func(net.Conn) error {
			if refuse.Load() {
				return errors.New("not now")
			}
			return nil
		}})
		refuse.Store(true)
		l.dial().expectEnd(t)
		refuse.Store(false)
		synctest.Wait()

		w := l.dial()
		for xid := range uint32(3) {
			w.put(t, remove(xid))
		}
		l.dial().expectEnd(t)
		synctest.Wait()
		if n := g.entered.Load(); n != 2 {
			t.Errorf("%d calls run, want 2", n)
		}
		close(g.open)
		for range 3 {
			must(w.next())
		}
	})
	for want, s := range map[string]*stream.Server{"Handler": {}, "MaxCalls": {Handler: newGate(), MaxCalls: -1}} {
		if err := s.Serve(listenTCP(t)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a word on %s", err, want)
		}
	}
}

func TestServerCloseEndsAnAcceptThatReads(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := &stream.Server{Handler: newGate(), Accept: func(c net.Conn) error {
			_, err := c.Read(make([]byte, 1)) // as a TLS handshake would
			return err
		}}
		w := servePipes(t, s).dial()
		synctest.Wait()
		s.Close()
		w.expectEnd(t)
	})
}

func TestServerDropsAClientThatStopsReading(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		w := servePipes(t, &stream.Server{Handler: xprt.HandlerFunc(native)}).dial()
		w.put(t, read(1, 1000))
		for range 10 { // slow is not stalled
			time.Sleep(29 * time.Second)
			must(w.Read(make([]byte, 1)))
		}
		time.Sleep(61 * time.Second)
		if _, err := w.Read(make([]byte, 1)); err != io.EOF {
			t.Errorf("after a stall: %v", err)
		}
	})
}

func TestServerShutdown(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		g := newGate()
		s := &stream.Server{Handler: g}
		l := servePipes(t, s)
		idle, busy := l.dial(), l.dial()
		busy.put(t, remove(1))
		synctest.Wait()
		ended := make(chan error, 1)
		go func() { ended <- s.Shutdown(t.Context()) }()
		idle.expectEnd(t)
		synctest.Wait()
		busy.put(t, null(2)) // comes too late
		if synctest.Wait(); len(ended) > 0 {
			t.Fatal("Shutdown returned with a call running")
		}
		close(g.open)
		busy.expect(t, success(1))
		busy.expectEnd(t)
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
}

// FuzzGateways sends any bytes through both gateways, which must end cleanly.
func FuzzGateways(f *testing.F) {
	for _, msg := range [][]byte{null(1), read(1, 9000), write(1, 9000), success(1)} {
		f.Add(slices.Concat(words(1<<31|uint32(len(msg))), msg, words(8), msg[:8], words(1<<31|uint32(len(msg)-8)), msg[8:]))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		bubble.Test(t, func(t *testing.T) {
			net := newFabric(t)
			serveSerially(t, net.listen(t, &stream.Config{Binding: nfsbind.New(nil)}), func(call []byte) []byte {
				return success(xidOf(call), call[rpcmsg.MinCallLen:])
			})
			l := servePipes(t, &stream.Server{Handler: toRDMA(t, net)})
			w := l.dial()
			go func() { _, _ = io.Copy(io.Discard, w) }()
			_, _ = w.Write(input) // it may be cut off
			synctest.Wait()
			w.Close()
			l.dial().exchange(t, null(1), success(1))
		})
	})
}
