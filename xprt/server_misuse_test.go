package xprt_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// hooked is a handler made of its two methods.
type hooked struct {
	xprt.HandlerFunc
	inline func() bool
}

func (h hooked) Inline(_, _, _ uint32) bool { return h.inline() }

func testCloseFromAccept(e *env) {
	closed := make(chan error, 1)
	server := new(xprt.Server)
	server.Accept = func(verbs.Info) error {
		closed <- server.Close()
		return nil
	}
	if _, err := xprt.Dial(e.ctx, e.provider, e.serve(server), nil); err == nil {
		e.Error("a closed server took the connection")
	}
	e.must(await(e, closed))
	e.must(server.Shutdown(e.ctx))
}

// Each place runs on a worker, or on the provider's reader, which Close waits for.
func TestCloseFromHandlerAndDone(t *testing.T) {
	for _, inline := range []bool{false, true} {
		for _, fromDone := range []bool{false, true} {
			inBubble(t, func(e *env) {
				closed := make(chan error, 1)
				server := new(xprt.Server)
				server.Handler = hooked{func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
					new(testprog.Handler).ServeRPC(ctx, req, resp)
					if fromDone {
						resp.Done = func() { closed <- server.Close() }
					} else {
						closed <- server.Close()
					}
				}, func() bool { return inline }}
				c := e.dial(e.serve(server), noReconnect)
				e.takes(0, 2*time.Second, func() {
					e.start(e.ctx, c, testprog.NewCall(testprog.Source, 10000).Prepare(1))
					e.must(await(e, closed))
				})
				e.must(server.Shutdown(e.ctx))
				if s := server.Stats(); s.Memory != 0 || s.Connections != 0 {
					e.Errorf("%+v", s)
				}
			})
		}
	}
}

// Many calls are in flight, so that a goroutine ends in the middle of a batch. As in
// net/http, that may cost the connection, but nothing may leak or hang.
func testGoexit(e *env) {
	const calls = 60
	var exits, handled atomic.Int32
	exit := func(now bool) {
		if now && exits.Add(1) < calls { // so that the calls get through in the end
			runtime.Goexit()
		}
	}
	var conns, asked, done atomic.Int32
	server := &xprt.Server{
		Accept: func(verbs.Info) error {
			if conns.Add(1) == 1 {
				runtime.Goexit()
			}
			return nil
		},
		Handler: hooked{func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			xid := xidOf(req.Msg)
			resp.Done = func() {
				done.Add(1)
				exit(xid%5 < 2)
			}
			handled.Add(1)
			exit(xid%2 == 1)
			new(testprog.Handler).ServeRPC(ctx, req, resp)
		}, func() bool {
			n := asked.Add(1) % 7
			exit(n == 0)
			return n > 2
		}},
	}
	addr := e.serve(server)
	_, err := xprt.Dial(e.ctx, e.provider, addr, nil)
	e.wantError(err, verbs.ErrRejected)

	c := e.dial(addr, &xprt.Config{Reconnects: xprt.ReconnectForever, MaxBackoff: time.Millisecond})
	var made []*testprog.Call
	var ends []<-chan result
	for xid := range uint32(calls) {
		call := testprog.NewCall(testprog.Echo, int(xid%3)*9000)
		call.Verify = true
		made, ends = append(made, call), append(ends, e.start(e.ctx, c, call.Prepare(xid)))
	}
	for xid, ended := range ends {
		r := await(e, ended)
		e.must(r.err)
		if xid%2 == 0 || !bytes.Equal(r.reply.Msg, rpcmsg.AppendAccepted(nil, uint32(xid), rpcmsg.SystemErr)) {
			e.must(made[xid].Check(r.reply))
		}
	}
	e.must(server.Shutdown(e.ctx))
	if s := server.Stats(); done.Load() != handled.Load() || s.Errors == 0 || s.Memory != 0 || s.InFlight != 0 {
		e.Errorf("Done ran %d times: %+v", done.Load(), s)
	}
}

func TestCallbackSaysWhatItWaitedFor(t *testing.T) {
	inBubble(t, func(e *env) {
		server := new(xprt.Server)
		e.rawClient(e.serve(server), usualPrivate).null() // which answers no callback
		for xid, want := range []string{"may have run", "waiting for a backchannel credit"} {
			_, err := server.Conns()[0].RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(uint32(xid), testprog.Null), Deadline: time.Now().Add(time.Second)})
			e.wantError(err, context.DeadlineExceeded)
			if !strings.Contains(err.Error(), want) {
				e.Errorf("got %q, want %q", err, want)
			}
		}
	})
}

// exhausted is a listener that warns as one does that is out of descriptors.
type exhausted struct{ verbs.Listener }

func (l exhausted) Info() verbs.Info {
	warnings := make(chan error, 1)
	warnings <- errors.New("at its limit of 7 descriptors")
	info := l.Listener.Info()
	info.Warnings = warnings
	return info
}

func TestListenersWarningIsLogged(t *testing.T) {
	inBubble(t, func(e *env) {
		var log bytes.Buffer
		server := &xprt.Server{Handler: new(testprog.Handler), Telemetry: xprt.Telemetry{Logger: slog.New(slog.NewTextHandler(&log, nil))}}
		l, _ := e.listen()
		go func() { _ = server.Serve(exhausted{l}) }()
		time.Sleep(time.Second)
		e.must(server.Close())
		if !bytes.Contains(log.Bytes(), []byte(`WARN msg="cannot accept" cause="at its limit of 7 descriptors"`)) {
			e.Errorf("logged %q", &log)
		}
	})
}

// A handler that keeps its request is wrong. Under the race detector it must
// find nonsense there, and never a later call.
func TestKeptRequestIsSpoiled(t *testing.T) {
	if !race.Enabled {
		t.Skip("requests are reused unless the race detector is on")
	}
	inBubble(t, func(e *env) {
		type kept struct {
			req       *xprt.Request
			resp      *xprt.Response
			msg, data []byte
		}
		seen := make(chan kept, 8)
		server := &xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			seen <- kept{req, resp, req.Msg, req.Payloads[0].Data}
			new(testprog.Handler).ServeRPC(ctx, req, resp)
		})}
		c := e.dial(e.serve(server), nil)
		for range cap(seen) {
			e.call(c, testprog.Sink, 10000)
		}
		e.must(server.Shutdown(e.ctx))
		close(seen)
		requests := map[*xprt.Request]bool{}
		for k := range seen {
			if requests[k.req] || len(bytes.Trim(k.msg, "\xdb"))+len(bytes.Trim(k.data, "\xdb")) > 0 {
				e.Fatal("a request was reused, or its bytes still look valid")
			}
			requests[k.req] = true
			if _, _, err := k.req.Payload(rpcmsg.MinCallLen); !errors.Is(err, xprt.ErrInvalidCall) {
				e.Errorf("Payload after the call: %v", err)
			}
			func() {
				defer func() { _ = recover() }()
				_, err := k.resp.Alloc(1)
				e.Errorf("Alloc after the call returned %v, want a panic", err)
			}()
		}
	})
}
