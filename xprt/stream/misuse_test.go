package stream_test

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/slowlog"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// hookedServer returns a server that calls hook from each place where it runs the
// application's code. With inline set, the handler runs on the reader.
func hookedServer(inline bool, hook func(place string)) *stream.Server {
	return &stream.Server{
		Accept: func(net.Conn) error { hook("Accept"); return nil },
		Handler: hooked{func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			resp.Done = func() { hook("Done") }
			hook("handler")
			native(ctx, req, resp)
		}, func() bool { hook("Inline"); return inline }},
	}
}

type hooked struct {
	xprt.HandlerFunc
	inline func() bool
}

func (h hooked) Inline(_, _, _ uint32) bool { return h.inline() }

func inEachPlace(t *testing.T, run func(t *testing.T, inline bool, place string)) {
	for _, place := range []string{"Accept", "Inline", "handler", "Done"} {
		for _, inline := range []bool{false, true} {
			t.Run(place, func(t *testing.T) { bubble.Test(t, func(t *testing.T) { run(t, inline, place) }) })
		}
	}
}

func TestCloseFromTheApplicationsCode(t *testing.T) {
	inEachPlace(t, func(t *testing.T, inline bool, place string) {
		var s *stream.Server
		closed := make(chan error, 1)
		s = hookedServer(inline, func(at string) {
			if at == place {
				closed <- s.Close()
			}
		})
		w := servePipes(t, s).dial()
		within(t, 0, func() {
			for err := w.send(null(1)); err == nil; {
				_, err = w.next()
			}
			<-closed
			if err := s.Shutdown(t.Context()); err != nil {
				t.Error(err)
			}
		})
	})
}

// As in net/http, code that ends its goroutine may cost its connection, but no more.
func TestGoexitCostsOnlyItsConnection(t *testing.T) {
	inEachPlace(t, func(t *testing.T, inline bool, place string) {
		var exits, handled, done atomic.Int32
		s := hookedServer(inline, func(at string) {
			switch at {
			case "handler":
				handled.Add(1)
			case "Done":
				done.Add(1)
			}
			if at == place && exits.Add(1) == 1 {
				runtime.Goexit()
			}
		})
		l := servePipes(t, s)
		w := l.dial()
		if place != "Accept" {
			w.put(t, null(1))
		}
		_, _ = w.next() // a reply, or the end
		l.dial().exchange(t, null(2), success(2))
		wantIdle(t, s)
		if exits.Load() < 2 || done.Load() != handled.Load() {
			t.Errorf("the handler ran %d times, and Done %d", handled.Load(), done.Load())
		}
		if err := s.Shutdown(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

func TestGoexitInDialCostsOnlyItsCall(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		g, server := toTCP(t, ""), servePipes(t, &stream.Server{Handler: xprt.HandlerFunc(native)})
		var dials atomic.Int32
		g.Dial = func(ctx context.Context, addr string) (net.Conn, error) {
			if dials.Add(1) == 1 {
				runtime.Goexit()
			}
			return server.dialFunc(ctx, addr)
		}
		w := servePipes(t, &stream.Server{Handler: g}).dial()
		w.exchange(t, null(1), refusal(1, rpcmsg.SystemErr))
		w.exchange(t, null(2), success(2))
	})
}

func TestKeptRequestIsSpoiled(t *testing.T) {
	if !race.Enabled {
		t.Skip("requests are reused unless the race detector is on")
	}
	bubble.Test(t, func(t *testing.T) {
		kept := map[*xprt.Request][]byte{}
		w := servePipes(t, &stream.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			kept[req] = req.Msg
			native(ctx, req, resp)
		})}).dial()
		for xid := range uint32(8) {
			w.exchange(t, remove(xid), success(xid))
			synctest.Wait()
		}
		for _, msg := range kept {
			if len(kept) != 8 || len(bytes.Trim(msg, "\xdb")) > 0 {
				t.Fatalf("8 calls had %d requests, one of which is now %x", len(kept), msg)
			}
		}
	})
}

// stuckLog is a log handler that blocks until it is closed, and then panics.
type stuckLog struct {
	slog.Handler
	closed chan struct{}
}

func (stuckLog) Enabled(context.Context, slog.Level) bool { return true }

func (h stuckLog) Handle(context.Context, slog.Record) error {
	<-h.closed
	panic("in the log handler")
}

func TestStuckLoggerStopsNothing(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		h := stuckLog{closed: make(chan struct{})}
		defer close(h.closed)
		w := servePipes(t, &stream.Server{Telemetry: xprt.Telemetry{Logger: slog.New(h)}, Handler: xprt.HandlerFunc(func(context.Context, *xprt.Request, *xprt.Response) {})}).dial()
		within(t, 102*time.Second, func() {
			for xid := range uint32(100) {
				w.exchange(t, null(xid), refusal(xid, rpcmsg.SystemErr))
				time.Sleep(time.Second)
			}
		})
	})
}

func TestCloseWaitsForTheLog(t *testing.T) {
	for name, open := range map[string]func(*testing.T, *slog.Logger) (xprt.Handler, io.Closer){
		"ToTCP": func(_ *testing.T, log *slog.Logger) (xprt.Handler, io.Closer) {
			g := &stream.ToTCP{Logger: log}
			return g, g
		},
		"ToRDMA": func(_ *testing.T, log *slog.Logger) (xprt.Handler, io.Closer) {
			g := &stream.ToRDMA{Config: &xprt.Config{Telemetry: xprt.Telemetry{Logger: log}}}
			return g, g
		},
		"Listener": func(t *testing.T, log *slog.Logger) (lanes xprt.Handler, l io.Closer) {
			l = newFabric(t).listen(t, &stream.Config{
				Server: &xprt.Server{Telemetry: xprt.Telemetry{Logger: log}},
				Wrap:   func(h xprt.Handler) xprt.Handler { lanes = h; return h },
			})
			return lanes, l
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				var out slowlog.Writer
				h, c := open(t, slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelWarn})))
				h.ServeRPC(t.Context(), &xprt.Request{Msg: null(1)[:12]}, new(xprt.Response))
				c.Close()
				if n := out.Records.Load(); n != 1 {
					t.Errorf("%d records were written when Close returned, want the one of the bad call", n)
				}
			})
		})
	}
}
