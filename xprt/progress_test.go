package xprt_test

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// These tests show that a call which is stuck costs only itself.

// A sluggard is the test program with calls that take as long as they ask for.
// It notes how often each has run.
type sluggard struct {
	// dropsRepeats makes it a server like Linux's: a call goes on when its
	// connection ends, a repeat of it is dropped while it runs, and a repeat that
	// comes later is answered at once.
	dropsRepeats bool

	mu      sync.Mutex
	runs    map[uint32]int
	running map[uint32]bool
}

const never = 1000 * time.Hour

func slow(c *xprt.Client, d time.Duration) *xprt.Call {
	return &xprt.Call{Msg: callMsg(c.NextXID(), testprog.Sleep, uint32(d/time.Millisecond))}
}

// withChunks gives a slow call a Read chunk and a Write chunk, which comes back
// filled with the Pattern.
func withChunks(call *xprt.Call) *xprt.Call {
	call.Payloads = []xprt.Payload{{Position: len(call.Msg), Data: testprog.Pattern(20000)}}
	call.Sinks = [][]byte{make([]byte, 8192)}
	return call
}

func (s *sluggard) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	if rpcmsg.MethodOf(req.Msg).Procedure != testprog.Sleep {
		new(testprog.Handler).ServeRPC(ctx, req, resp)
		return
	}
	xid, d := xidOf(req.Msg), time.Duration(xidOf(req.Msg[rpcmsg.MinCallLen:]))*time.Millisecond
	s.mu.Lock()
	if s.runs == nil {
		s.runs, s.running = map[uint32]int{}, map[uint32]bool{}
	}
	repeat, running := s.dropsRepeats && s.runs[xid] > 0, s.running[xid]
	if !repeat {
		s.runs[xid]++
		s.running[xid] = true
	}
	s.mu.Unlock()
	switch {
	case repeat && running:
		<-ctx.Done()
	case repeat:
	case s.dropsRepeats && d < never:
		time.Sleep(d)
		s.mu.Lock()
		s.running[xid] = false
		s.mu.Unlock()
	default:
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	resp.Msg = replyMsg(xid, 8192)
	if len(req.WriteChunks) > 0 {
		resp.Payloads = append(resp.Payloads, xprt.Payload{Position: len(resp.Msg), Data: testprog.Pattern(8192)})
	}
}

func (s *sluggard) timesRun(call *xprt.Call) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.runs[xidOf(call.Msg)]
}

// othersGoThrough checks that a healthy call ends within 2 s.
func (e *env) othersGoThrough(c *xprt.Client) {
	e.Helper()
	e.takes(0, 2*time.Second, func() { e.call(c, testprog.Echo, 10000) })
}

// settles checks that the client is back to one idle connection, once all is over.
func (e *env) settles(c *xprt.Client) {
	e.Helper()
	time.Sleep(2 * time.Minute)
	e.call(c, testprog.Null, 0)
	synctest.Wait()
	if s := c.Stats(); s.Connections != 1 || s.InFlight != 0 || s.MRsInUse != 0 {
		e.Errorf("%+v", s)
	}
}

// onEachKindOfDevice runs a case on a software provider, and on one that has a
// NIC's rules for cancelling.
func onEachKindOfDevice(t *testing.T, run func(server, client *env)) {
	for name, cfg := range map[string]faulty.Config{"software": {}, "nic": {NoDetach: true}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(e *env) {
				client, _ := e.faulty(cfg)
				run(e, client)
			})
		})
	}
}

func TestCancelledCallsHoldUpNobody(t *testing.T) {
	for name, tc := range map[string]struct {
		warm     bool
		stuck    int
		together bool
	}{
		"the first call":        {false, 1, true},
		"every credit":          {true, 64, true},
		"64 on a new one":       {false, 64, true},
		"64, one after another": {false, 64, false},
	} {
		t.Run(name, func(t *testing.T) {
			onEachKindOfDevice(t, func(server, e *env) {
				c := e.dial(server.serve(&xprt.Server{Handler: &sluggard{}, Credits: 64}), nil)
				if tc.warm {
					e.call(c, testprog.Null, 0)
				}
				var wg sync.WaitGroup
				for range tc.stuck {
					wg.Go(func() {
						ctx, cancel := context.WithTimeout(e.ctx, 100*time.Millisecond)
						defer cancel()
						if _, err := c.RoundTrip(ctx, withChunks(slow(c, never))); !errors.Is(err, context.DeadlineExceeded) {
							e.Error(err)
						}
					})
					if !tc.together {
						wg.Wait()
					}
				}
				wg.Wait()
				e.othersGoThrough(c)
				e.settles(c)
			})
		})
	}
}

func TestSlowFirstCallsFinishWhereTheyAre(t *testing.T) {
	for _, n := range []int{1, 40} {
		inBubble(t, func(e *env) {
			s := &sluggard{}
			c := e.dial(e.serve(&xprt.Server{Handler: s}), nil)
			var calls []*xprt.Call
			var ends []<-chan result
			for i := range n {
				calls = append(calls, withChunks(slow(c, 20*time.Second)))
				calls[i].AtMostOnce = true
				ends = append(ends, e.start(e.ctx, c, calls[i]))
			}
			e.takes(20*time.Second, 22*time.Second, func() {
				e.othersGoThrough(c)
				for i, ended := range ends {
					if r := await(e, ended); r.err != nil || s.timesRun(calls[i]) != 1 {
						e.Errorf("call %d ran %d times: %v", i, s.timesRun(calls[i]), r.err)
					}
				}
			})
			e.settles(c)
		})
	}
}

func TestResentSlowCallHoldsUpNobody(t *testing.T) {
	onEachKindOfDevice(t, func(serverEnv, e *env) {
		server := &xprt.Server{Handler: &sluggard{}}
		c := e.dial(serverEnv.serve(server), nil)
		e.call(c, testprog.Null, 0)
		ended := e.start(e.ctx, c, withChunks(slow(c, 20*time.Second)))
		time.Sleep(time.Second)
		server.Conns()[0].Close()
		// With no reply cache it starts afresh each time, until the wait is long enough.
		e.takes(20*time.Second, time.Minute, func() {
			for len(ended) == 0 {
				e.othersGoThrough(c)
				time.Sleep(300 * time.Millisecond)
			}
		})
		e.must(await(e, ended).err)
		e.settles(c)
	})
}

func TestNeverAnsweredCallCostsNoOtherCall(t *testing.T) {
	inBubble(t, func(e *env) {
		s := &sluggard{}
		c := e.dial(e.serve(&xprt.Server{Handler: s}), nil)
		e.call(c, testprog.Null, 0)
		stuck := slow(c, never)
		stuck.Deadline = time.Now().Add(time.Second)
		e.wantError(await(e, e.start(e.ctx, c, stuck)).err, context.DeadlineExceeded)
		time.Sleep(55 * time.Second)
		once := slow(c, 10*time.Second)
		once.AtMostOnce = true
		e.takes(10*time.Second, 10*time.Second, func() { e.must(await(e, e.start(e.ctx, c, once)).err) })
		synctest.Wait()
		if st := c.Stats(); st.Reconnects != 1 || st.Connections != 1 || st.InFlight != 0 {
			e.Errorf("the connection was not replaced: %+v", st)
		}
	})
}

// A server that drops calls, and whose callers set no deadline, would otherwise
// take a client's credits one by one.
func TestDroppedCallsHoldUpNobodyForLong(t *testing.T) {
	inBubble(t, func(e *env) {
		c := e.dial(e.serve(&xprt.Server{Handler: &sluggard{}, Credits: 4}), nil)
		e.call(c, testprog.Null, 0)
		for range 4 {
			e.start(e.ctx, c, slow(c, never))
		}
		e.takes(15*time.Second, 16*time.Second, func() { e.call(c, testprog.Null, 0) })
	})
}

func TestDroppedRepeatGoesAgain(t *testing.T) {
	for name, tc := range map[string]struct {
		takes, within time.Duration
		besideLive    bool
	}{
		"a short call":          {200 * time.Millisecond, 3 * time.Second, false},
		"a long call":           {20 * time.Second, 35 * time.Second, false},
		"beside another's call": {5 * time.Second, 10 * time.Second, true},
	} {
		t.Run(name, func(t *testing.T) {
			onEachKindOfDevice(t, func(serverEnv, e *env) {
				s := &sluggard{dropsRepeats: true}
				server := &xprt.Server{Handler: s}
				c := e.dial(serverEnv.serve(server), nil)
				e.call(c, testprog.Null, 0)
				calls := []*xprt.Call{slow(c, tc.takes), withChunks(slow(c, tc.takes))}
				var ends []<-chan result
				for _, call := range calls {
					ends = append(ends, e.start(e.ctx, c, call))
				}
				time.Sleep(50 * time.Millisecond)
				server.Conns()[0].Close()
				time.Sleep(time.Millisecond)

				other := slow(c, time.Minute)
				other.AtMostOnce = true
				var otherEnded <-chan result
				e.takes(0, tc.within, func() {
					e.othersGoThrough(c)
					if tc.besideLive { // so that the connection cannot simply be closed
						otherEnded = e.start(e.ctx, c, other)
					}
					for i, ended := range ends {
						if r := await(e, ended); r.err != nil || s.timesRun(calls[i]) != 1 {
							e.Errorf("call %d ran %d times: %v", i, s.timesRun(calls[i]), r.err)
						}
					}
				})
				if !bytes.Equal(calls[1].Sinks[0], testprog.Pattern(8192)) {
					e.Error("the sink has the wrong bytes")
				}
				if tc.besideLive {
					e.must(await(e, otherEnded).err)
				}
				e.settles(c)
			})
		})
	}
}

func TestDrainingConnectionsAreBounded(t *testing.T) {
	inBubble(t, func(e *env) {
		c := e.dial(e.serve(&xprt.Server{Handler: &sluggard{}}), nil)
		ctx, cancel := context.WithCancel(e.ctx)
		for range 50 {
			e.start(ctx, c, slow(c, never))
		}
		time.Sleep(time.Hour)
		if s := c.Stats(); s.Connections != 9 || s.Reconnects != 8 || s.Calls != 0 {
			e.Errorf("%+v", s)
		}
		cancel()
		e.takes(0, 7*time.Second, func() { e.call(c, testprog.Null, 0) })
		e.settles(c)
	})
}

// Every connection's first call looks stalled there, yet the client must come to
// use its credits.
func TestServerThatIsSimplySlow(t *testing.T) {
	for _, latency := range []time.Duration{3 * time.Second, 20 * time.Second} {
		inBubble(t, func(e *env) {
			c := e.dial(e.serve(&xprt.Server{Handler: &sluggard{}, Credits: 16}), nil)
			var ends []<-chan result
			for range 16 * 20 {
				ends = append(ends, e.start(e.ctx, c, slow(c, latency)))
			}
			e.takes(0, 24*latency, func() {
				for _, ended := range ends {
					e.must(await(e, ended).err)
				}
			})
			if s := c.Stats(); s.Resends != 0 || s.Reconnects > 10 {
				e.Errorf("%+v", s)
			}
		})
	}
}

func TestRefusedReplacement(t *testing.T) {
	inBubble(t, func(e *env) {
		c := e.dial(e.serve(&xprt.Server{Handler: &sluggard{}, MaxConns: 1}), nil)
		first := e.start(e.ctx, c, slow(c, time.Minute))
		e.takes(time.Minute, time.Minute, func() { e.call(c, testprog.Null, 0) })
		e.must(await(e, first).err)
		e.settles(c)
		if s := c.Stats(); s.Reconnects != 0 {
			e.Errorf("the connection that recovered was not kept: %+v", s)
		}
	})
}

func TestCopiesOfCancelledCallsAreBounded(t *testing.T) {
	inBubble(t, func(e *env) {
		const size = 16 << 20
		var detached atomic.Int64
		c, p, _ := e.faultyClient(faulty.Config{Tamper: func(wr *verbs.SendWR) {
			if wr.Flags&verbs.Detach != 0 {
				detached.Add(size)
			}
		}}, nil)
		ctx, cancel := context.WithCancel(e.ctx)
		data := make([]byte, size)
		var ends []<-chan result
		for range 32 {
			ends = append(ends, e.start(ctx, c, &xprt.Call{Msg: callMsg(c.NextXID(), testprog.Sink, size), Payloads: []xprt.Payload{{Position: 44, Data: data}}}))
			p.receive()
		}
		cancel()
		e.takes(0, 100*time.Millisecond, func() {
			for _, ended := range ends {
				e.wantError(await(e, ended).err, context.Canceled)
			}
			await(e, p.qp.Done())
		})
		if n := detached.Load(); n != 64<<20 {
			e.Errorf("%d MiB were copied", n>>20)
		}
	})
}

func TestIdleClientWithBackchannelDialsAgain(t *testing.T) {
	inBubble(t, func(e *env) {
		var refuse atomic.Bool
		server := &xprt.Server{Accept: func(verbs.Info) error {
			if refuse.Load() {
				return errors.New("not now")
			}
			return nil
		}}
		addr := e.serve(server)
		e.dial(addr, &xprt.Config{Backchannel: &testprog.Handler{}})
		e.dial(addr, nil)
		for _, outage := range []time.Duration{0, time.Hour} {
			synctest.Wait()
			refuse.Store(outage > 0)
			for _, conn := range server.Conns() {
				conn.Close()
			}
			time.Sleep(outage)
			refuse.Store(false)
			time.Sleep(6 * time.Second)
			conns := server.Conns()
			if len(conns) != 1 {
				e.Fatalf("after an outage of %v there are %d connections", outage, len(conns))
			}
			_, err := conns[0].RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(1, testprog.Null)})
			e.must(err)
		}
	})
}

func TestCallDoesNotSleepOutAnotherBackoff(t *testing.T) {
	for name, cfg := range map[string]xprt.Config{
		"a second connection": {Connections: 2},
		"a backchannel":       {Backchannel: &testprog.Handler{}},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(e *env) {
				var refuse atomic.Bool
				server := &xprt.Server{Accept: func(verbs.Info) error {
					if refuse.Load() {
						return errors.New("not now")
					}
					return nil
				}}
				cfg.MaxBackoff = time.Minute
				c := e.dial(e.serve(server), &cfg)
				synctest.Wait()
				refuse.Store(true)
				server.Conns()[0].Close()
				time.Sleep(10 * time.Minute)
				for _, conn := range server.Conns() {
					conn.Close()
				}
				synctest.Wait()
				refuse.Store(false)
				e.takes(0, 0, func() { e.call(c, testprog.Null, 0) })
			})
		})
	}
}

// A server that is shutting down may take a connection request and never answer it.
func TestUnansweredFirstRedial(t *testing.T) {
	inBubble(t, func(e *env) {
		c, p, l := e.rawServer(nil)
		ended := e.start(e.ctx, c, null(c))
		p.receive()
		p.qp.Close()
		ignored, err := l.Accept(e.ctx)
		e.must(err)
		defer ignored.Reject()
		e.takes(3*time.Second, 4*time.Second, func() { p = await(e, e.accept(l, usualPrivate)) })
		m := p.receive()
		p.send(&m.Header, replyMsg(m.XID))
		e.must(await(e, ended).err)
	})
}

func TestErrorsSayWhatWasAwaited(t *testing.T) {
	inBubble(t, func(e *env) {
		server := &xprt.Server{Handler: &sluggard{}}
		addr := e.serve(server)
		c := e.dial(addr, &xprt.Config{MaxWaiting: 2})
		expect := func(err error, target error, text string) {
			e.Helper()
			var op *xprt.OpError
			if !errors.As(err, &op) || op.Op != "call" || op.Addr != addr || !errors.Is(err, target) || !strings.Contains(err.Error(), text) {
				e.Errorf("got %v, want an OpError that matches %q and says %q", err, target, text)
			}
		}
		timed := func(d time.Duration) *xprt.Call {
			call := slow(c, never)
			call.Deadline = time.Now().Add(d)
			return call
		}
		e.start(e.ctx, c, slow(c, 500*time.Millisecond))
		unsent, sent := e.start(e.ctx, c, timed(100*time.Millisecond)), e.start(e.ctx, c, timed(time.Second))
		expect(c.Start(e.ctx, null(c), func(*xprt.Reply, error) {}), xprt.ErrOverloaded, "2 calls are waiting for a credit")
		_, err := c.RoundTrip(e.ctx, timed(50*time.Millisecond))
		expect(err, context.DeadlineExceeded, "after waiting 50ms for a credit")
		expect(await(e, unsent).err, context.DeadlineExceeded, "after waiting 100ms for a credit")
		expect(await(e, sent).err, xprt.ErrMayHaveRun, "after waiting 500ms for a credit")

		server.Close()
		synctest.Wait()
		_, err = c.RoundTrip(e.ctx, timed(time.Second))
		expect(err, verbs.ErrRefused, "after waiting 1s for a connection")
		e.takes(4*time.Second, 10*time.Second, func() { _, err = c.RoundTrip(e.ctx, null(c)) })
		expect(err, xprt.ErrConnLost, "for a connection")
	})
}

// On a NIC a Map can take milliseconds.
func TestSlowMapHoldsUpNobody(t *testing.T) {
	e := newEnv(t, network{name: "memlink", open: func(bool) (verbs.Provider, string) { return memlink.New(), "127.0.0.1" }})
	addr := e.serve(&xprt.Server{})
	entered, proceed := make(chan struct{}), make(chan struct{})
	var maps atomic.Int32
	e.provider = faulty.New(e.provider, faulty.Config{Hook: func(step faulty.Step, _ verbs.Opcode) faulty.Fault {
		if step == faulty.Map && maps.Add(1) == 1 {
			close(entered)
			<-proceed
		}
		return faulty.None
	}})
	c := e.dial(addr, nil)
	e.call(c, testprog.Null, 0)
	ctx, cancel := context.WithCancel(e.ctx)
	ended := make(chan error, 1)
	go func() { ended <- verified(ctx, c, testprog.Source, 10000) }()
	await(e, entered)
	e.call(c, testprog.Echo, 10000)
	cancel()
	close(proceed)
	if err := await(e, ended); err != nil {
		e.wantError(err, context.Canceled)
	}
}

// Calls that are sent again and never answered stall one new connection after
// another, and none of those ever has a reply.
func TestEndlessRepeatsHoldUpNobody(t *testing.T) {
	for idle := time.Second; idle < time.Hour; idle += idle / 2 {
		inBubble(t, func(e *env) {
			server := &xprt.Server{Handler: &sluggard{}}
			c := e.dial(e.serve(server), &xprt.Config{Reconnects: xprt.ReconnectForever})
			e.call(c, testprog.Null, 0)
			for range 3 {
				e.start(e.ctx, c, slow(c, never))
			}
			synctest.Wait()
			server.Conns()[0].Close()
			time.Sleep(idle)
			e.othersGoThrough(c)
		})
	}
}

func TestIdleTimeIsNoStall(t *testing.T) {
	inBubble(t, func(e *env) {
		c := e.dial(e.serve(&xprt.Server{Handler: &sluggard{}, Credits: 4}), nil)
		e.call(c, testprog.Null, 0)
		for range 3 {
			for range 8 {
				e.start(e.ctx, c, slow(c, 400*time.Millisecond))
			}
			time.Sleep(time.Minute)
		}
		if s := c.Stats(); s.Reconnects != 0 || s.Errors != 0 {
			e.Errorf("%+v", s)
		}
	})
}

func TestConnectionsThatStallTogether(t *testing.T) {
	inBubble(t, func(e *env) {
		const n = 12
		c := e.dial(e.serve(&xprt.Server{Handler: &sluggard{}}), &xprt.Config{Connections: n})
		for range n {
			stuck := slow(c, never)
			stuck.Deadline = time.Now().Add(100 * time.Millisecond)
			e.start(e.ctx, c, stuck)
		}
		e.othersGoThrough(c)
	})
}

func TestOnlyConnectionIsKeptWhileItIsOfUse(t *testing.T) {
	inBubble(t, func(e *env) {
		c, p, _ := e.rawServer(noReconnect)
		p.exchange(c, 2)
		p.cancelled(c, null(c))
		time.Sleep(time.Hour)

		// It is also of use while a live call holds the last credit.
		ended := e.start(e.ctx, c, null(c))
		h := header(p.receive().XID)
		h.Credits = 2
		time.Sleep(time.Hour)
		p.send(h, replyMsg(h.XID))
		e.must(await(e, ended).err)

		p.cancelled(c, null(c))
		e.takes(0, time.Minute, func() { e.wantError(verified(e.ctx, c, testprog.Null, 0), xprt.ErrConnLost) })
	})
}

func TestLastAllowedSendEnds(t *testing.T) {
	inBubble(t, func(e *env) {
		server := &xprt.Server{Handler: &sluggard{dropsRepeats: true}}
		c := e.dial(e.serve(server), &xprt.Config{Reconnects: 1})
		ended := e.start(e.ctx, c, withChunks(slow(c, 5*time.Second)))
		time.Sleep(time.Second)
		server.Conns()[0].Close()
		e.takes(time.Minute, time.Minute, func() { e.wantError(await(e, ended).err, xprt.ErrConnLost, xprt.ErrMayHaveRun) })
	})
}

func TestAnotherCallsErrorAsCause(t *testing.T) {
	inBubble(t, func(e *env) {
		c, p, _ := e.rawServer(noReconnect)
		ended := e.start(e.ctx, c, null(c))
		p.receive()
		p.qp.Close()
		ctx, cancel := context.WithCancelCause(e.ctx)
		cancel(await(e, ended).err)
		if _, err := c.RoundTrip(ctx, null(c)); !errors.Is(err, context.Canceled) || errors.Is(err, xprt.ErrMayHaveRun) {
			e.Errorf("a call that was never sent: %v", err)
		}
	})
}
