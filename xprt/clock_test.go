package xprt_test

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// inBubble runs a case on memlink and a simulated clock.
func inBubble(t *testing.T, run func(*env)) {
	bubble.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(context.Background(), 24*time.Hour)
		t.Cleanup(cancel)
		run(&env{T: t, ctx: ctx, provider: memlink.New(), host: "192.0.2.2"})
	})
}

// faulty returns e with its provider wrapped, and audits that when the case ends.
func (e *env) faulty(cfg faulty.Config) (*env, *faulty.Provider) {
	wrapped, p := *e, faulty.New(e.provider, cfg)
	wrapped.provider = p
	e.Cleanup(func() {
		synctest.Wait()
		if err := p.Audit(); err != nil {
			e.Error(err)
		}
	})
	return &wrapped, p
}

// strike returns a wrapper's settings with a fault at the nth such step, and all later ones.
func strike(fault faulty.Fault, step faulty.Step, op verbs.Opcode, n int32) faulty.Config {
	var seen atomic.Int32
	return faulty.Config{
		Latency: func() time.Duration { return 0 },
		Hook: func(s faulty.Step, o verbs.Opcode) faulty.Fault {
			if s == step && o == op && seen.Add(1) >= n {
				return fault
			}
			return faulty.None
		},
	}
}

// takes checks how long f runs.
func (e *env) takes(least, most time.Duration, f func()) {
	e.Helper()
	began := time.Now()
	f()
	if d := time.Since(began); d < least || d > most {
		e.Errorf("that took %v, want %v to %v", d, least, most)
	}
}

func TestDeadPeer(t *testing.T) {
	const interval = 15 * time.Second
	for name, cfg := range map[string]*roce.Config{"roce gives up": nil, "the probe times out": {ACKTimeout: time.Second, RetryCount: 100}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(e *env) {
				network := simnet.New(simnet.Config{Faults: simnet.Faults{Delay: time.Millisecond}})
				e.provider = network.Provider(e.host, cfg)
				serverEnv, serverSide := e.faulty(faulty.Config{})
				e.provider = network.Provider("192.0.2.1", cfg)
				clientEnv, clientSide := e.faulty(faulty.Config{})
				server := &xprt.Server{}
				c := clientEnv.dial(serverEnv.serve(server), nil)
				e.call(c, testprog.Echo, 10000)
				time.Sleep(time.Hour)
				e.call(c, testprog.Echo, 10000)
				if n := c.Stats().Reconnects; n != 0 {
					e.Errorf("an idle connection to a live peer was replaced %d times", n)
				}

				network.SetCut(true)
				time.Sleep(3*interval + time.Second)
				if a, b := c.Stats(), server.Stats(); a.Connections != 0 || a.MRs != 0 || b.Connections != 0 {
					e.Errorf("client: %+v\nserver: %+v", a, b)
				}
				time.Sleep(interval) // for the pools
				e.must(errors.Join(clientSide.Audit(), serverSide.Audit()))
				network.SetCut(false)
				e.call(c, testprog.Echo, 10000)
			})
		})
	}
}

func TestIOTimeout(t *testing.T) {
	for _, op := range []verbs.Opcode{verbs.OpRead, verbs.OpWrite} {
		inBubble(t, func(e *env) {
			stalling, _ := e.faulty(strike(faulty.Stall, faulty.Run, op, 1))
			server := &xprt.Server{IOTimeout: 4 * time.Second}
			c := e.dial(stalling.serve(server), noReconnect)
			e.call(c, testprog.Null, 0)
			conn := server.Conns()[0]
			e.takes(4*time.Second, 5*time.Second, func() { e.wantError(verified(e.ctx, c, testprog.Echo, 10000), xprt.ErrConnLost) })
			synctest.Wait()
			if cause, s := context.Cause(conn.Context()), server.Stats(); !strings.Contains(cause.Error(), "IOTimeout") || s.Memory != 0 {
				e.Errorf("a stalled %v ended with %q, and %d bytes reserved", op, cause, s.Memory)
			}
		})
	}
}

func TestStalledClientsStarveNobody(t *testing.T) {
	inBubble(t, func(e *env) {
		const size, budget = 64 << 10, 2 << 20
		stalling, _ := e.faulty(strike(faulty.Stall, faulty.Run, verbs.OpRead, 1))
		server := &xprt.Server{MaxMessage: 2 * size, MemoryBudget: budget}
		stalledAddr := stalling.serve(server)
		healthy := e.dial(e.serve(server), nil)
		for range 6 {
			c := e.dial(stalledAddr, noReconnect)
			e.call(c, testprog.Null, 0)
			for range 40 {
				e.start(e.ctx, c, testprog.NewCall(testprog.Sink, size).Prepare(c.NextXID()))
			}
			synctest.Wait()
		}
		if s := server.Stats(); s.Memory < budget/2 {
			e.Fatalf("the stalled clients hold only %d bytes", s.Memory)
		}
		e.takes(0, 0, func() {
			for _, n := range []int{0, 9000, size, size} {
				e.call(healthy, testprog.Echo, n)
			}
		})
		time.Sleep(2 * time.Minute)
		if s := server.Stats(); s.Memory != 0 || s.Connections != 1 {
			e.Errorf("%+v", s)
		}
	})
}

// faultyClient is rawServer for a client on a wrapped provider.
func (e *env) faultyClient(wrapper faulty.Config, cfg *xprt.Config) (*xprt.Client, *peer, *faulty.Provider) {
	wrapped, provider := e.faulty(wrapper)
	l, addr := e.listen()
	accepted := e.accept(l, usualPrivate)
	c := wrapped.dial(addr, cfg)
	p := await(e, accepted)
	p.exchange(c, 32)
	return c, p, provider
}

func TestUnmapBound(t *testing.T) {
	for _, answered := range []bool{false, true} {
		inBubble(t, func(e *env) {
			c, p, provider := e.faultyClient(strike(faulty.Stall, faulty.Run, verbs.OpLocalInv, 1), nil)
			ctx, cancel := context.WithCancel(e.ctx)
			call := withSink(c)
			ended := e.start(ctx, c, call)
			if m := p.receive(); answered {
				p.send(header(m.XID), replyMsg(m.XID, 0))
			}
			time.Sleep(time.Second)
			cancel()
			e.takes(2*time.Second, 2*time.Second, func() {
				if err := await(e, ended).err; !answered {
					e.wantError(err, context.Canceled)
				}
			})
			if provider.Exposed(call.Sinks[0]) {
				e.Error("the peer can still reach the sink")
			}
			await(e, p.qp.Done())
		})
	}
}

func TestAbandonedCallReplacesConnection(t *testing.T) {
	inBubble(t, func(e *env) {
		c, p, l := e.rawServer(nil)
		p.exchange(c, 1)
		call := withSink(c)
		p.cancelled(c, call)
		accepted, waiting := e.accept(l, usualPrivate), e.start(e.ctx, c, null(c))
		e.takes(time.Second, 2*time.Second, func() { p = await(e, accepted) })
		m := p.receive()
		if m.XID == xidOf(call.Msg) {
			e.Fatal("the cancelled call went out again")
		}
		p.send(&m.Header, replyMsg(m.XID))
		e.must(await(e, waiting).err)
		synctest.Wait()
		if s := c.Stats(); s.InFlight != 0 || s.MRsInUse != 0 {
			e.Errorf("%+v", s)
		}
	})
}

func TestCancelGrace(t *testing.T) {
	inBubble(t, func(e *env) {
		const grace = 300 * time.Millisecond
		c, p, provider := e.faultyClient(faulty.Config{NoDetach: true}, &xprt.Config{CancelGrace: grace})
		ctx, cancel := context.WithCancel(e.ctx)
		ended := e.start(ctx, c, withSink(c))
		m := p.receive()
		cancel()
		time.Sleep(grace - 1)
		p.run(writeOf(m.Writes[0][0], testprog.Pattern(8192)))
		p.send(&m.Header, replyMsg(m.XID, 8192))
		e.must(await(e, ended).err)

		e.takes(0, 0, func() { p.cancelled(c, null(c)) }) // which has nothing to unmap
		call := withSink(c)
		e.takes(grace, grace, func() { m = p.cancelled(c, call) })
		if provider.Exposed(call.Sinks[0]) || p.post(writeOf(m.Writes[0][0], []byte("late"))) == verbs.StatusSuccess {
			e.Error("the peer can still reach the sink")
		}
	})
}

// The late Write of a cancelled call would otherwise land in the next call that
// has the same sink.
func TestCancelWhereKeysRecur(t *testing.T) {
	inBubble(t, func(e *env) {
		c, p, _ := e.faultyClient(faulty.Config{NoDetach: true, KeysRecur: true}, noReconnect)
		p.cancelled(c, null(c)) // which has no key
		synctest.Wait()
		e.must(p.qp.Err())

		call, next := withSink(c), withSink(c)
		next.Sinks = call.Sinks
		p.cancelled(c, call)
		_, err := c.RoundTrip(e.ctx, next)
		e.wantError(err, xprt.ErrConnLost)
		if errors.Is(err, xprt.ErrMayHaveRun) {
			e.Error("the sink was offered again on the same connection")
		}
		e.takes(0, 0, func() { await(e, p.qp.Done()) })
	})
}

// No timer may be needed to find out that the request with the waiter never went in.
func TestChainPostedInPart(t *testing.T) {
	onClient := func(op verbs.Opcode, provoke func(*peer, context.CancelFunc), want error) func(*env) {
		return func(e *env) {
			wrapper := strike(faulty.Fail, faulty.PostSend, op, 2)
			wrapper.MaxMap = 3000
			c, p, provider := e.faultyClient(wrapper, noReconnect)
			ctx, cancel := context.WithCancel(e.ctx)
			defer cancel()
			call := withSink(c)
			ended := e.start(ctx, c, call)
			provoke(p, cancel)
			e.wantError(await(e, ended).err, want)
			if provider.Exposed(call.Sinks[0]) {
				e.Error("the peer can still reach the sink")
			}
			await(e, p.qp.Done())
		}
	}
	onServer := func(op verbs.Opcode) func(*env) {
		return func(e *env) {
			serverEnv, _ := e.faulty(strike(faulty.Fail, faulty.PostSend, op, 2))
			clientEnv, _ := e.faulty(faulty.Config{MaxMap: 3000})
			server := &xprt.Server{}
			e.wantError(verified(e.ctx, clientEnv.dial(serverEnv.serve(server), noReconnect), testprog.Echo, 8192), xprt.ErrConnLost)
			e.must(server.Shutdown(e.ctx))
		}
	}
	for name, run := range map[string]func(*env){
		"registration": onClient(verbs.OpRegMR, func(*peer, context.CancelFunc) {}, faulty.ErrInjected),
		"sync unmap":   onClient(verbs.OpLocalInv, func(p *peer, cancel context.CancelFunc) { p.receive(); cancel() }, context.Canceled),
		"async unmap": onClient(verbs.OpLocalInv, func(p *peer, _ context.CancelFunc) {
			m := p.receive()
			_ = p.post(sendOf(append(m.Append(nil), replyMsg(m.XID, 8192)...)))
		}, nil),
		"Reads":  onServer(verbs.OpRead),
		"Writes": onServer(verbs.OpWrite),
	} {
		t.Run(name, func(t *testing.T) { inBubble(t, func(e *env) { e.takes(0, 0, func() { run(e) }) }) })
	}
}

func TestBackoff(t *testing.T) {
	const attempts, limit = 14, 256 * time.Second
	pauses := func() (pauses []time.Duration) {
		inBubble(t, func(e *env) {
			var mu sync.Mutex
			last := time.Now()
			wrapped, _ := e.faulty(faulty.Config{Hook: func(step faulty.Step, _ verbs.Opcode) faulty.Fault {
				mu.Lock()
				defer mu.Unlock()
				if step == faulty.Connect {
					pauses, last = append(pauses, time.Since(last)), time.Now()
				}
				return faulty.None
			}})
			server := &xprt.Server{}
			c := wrapped.dial(e.serve(server), &xprt.Config{Reconnects: attempts, MaxBackoff: limit})
			e.call(c, testprog.Null, 0)
			server.Close()
			e.wantError(verified(e.ctx, c, testprog.Null, 0), xprt.ErrConnLost, verbs.ErrRefused)
		})
		return pauses[1:] // without Dial's
	}
	got := pauses()
	if len(got) != attempts || got[0] != 0 {
		t.Fatalf("the pauses were %v", got)
	}
	for i, pause := range got[1:] {
		if most := min(time.Second<<i, limit); pause < most/2 || pause > most {
			t.Errorf("pause %d was %v, want %v to %v", i+1, pause, most/2, most)
		}
	}
	if slices.Equal(got, pauses()) {
		t.Error("two clients came back in step")
	}
}

// Failed attempts to add a second connection must not use up those for the first.
func TestAttemptsBesideLiveConnection(t *testing.T) {
	inBubble(t, func(e *env) {
		var refuse atomic.Bool
		g := newGate()
		server := &xprt.Server{Handler: g, Accept: func(verbs.Info) error {
			if refuse.Load() {
				return errors.New("not now")
			}
			return nil
		}}
		c := e.dial(e.serve(server), &xprt.Config{Connections: 2, MaxBackoff: 10 * time.Second})
		e.call(c, testprog.Null, 0)
		e.call(c, testprog.Null, 0)
		refuse.Store(true)
		server.Conns()[0].Close()
		synctest.Wait()
		ended := e.start(e.ctx, c, gated(c))
		conn := await(e, g.entered)
		time.Sleep(10 * time.Minute)

		conn.Close()
		time.Sleep(time.Second) // for several attempts
		refuse.Store(false)
		close(g.open)
		e.must(await(e, ended).err)
	})
}

// A client may drop a callback, which must not cost the backchannel its credit for good.
func TestAbandonedCallback(t *testing.T) {
	inBubble(t, func(e *env) {
		server := &xprt.Server{}
		p := e.rawClient(e.serve(server), usualPrivate)
		p.null()
		conn := server.Conns()[0]
		giveUp := func(xid uint32) {
			_, err := conn.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(xid, testprog.Null), Deadline: time.Now().Add(time.Second)})
			e.wantError(err, context.DeadlineExceeded, xprt.ErrMayHaveRun)
			p.receive()
		}
		giveUp(1)
		p.send(header(1), replyMsg(1)) // late, but in time
		time.Sleep(time.Hour)
		giveUp(2)
		e.takes(time.Minute, time.Minute, func() { await(e, conn.Context().Done()) })
	})
}

func TestIdleConnectionForgetsBurst(t *testing.T) {
	inBubble(t, func(e *env) {
		const depth = 64
		msgs := make(chan weak.Pointer[byte], depth+1)
		c := e.dial(e.serve(&xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			msgs <- weak.Make(&req.Msg[0])
			time.Sleep(time.Millisecond)
			new(testprog.Handler).ServeRPC(ctx, req, resp)
		})}), nil)
		e.call(c, testprog.Null, 0)
		for range depth {
			e.start(e.ctx, c, testprog.NewCall(testprog.Sink, 4000).Prepare(c.NextXID()))
		}
		time.Sleep(time.Minute)
		runtime.GC()
		kept := 0
		for range depth + 1 {
			if await(e, msgs).Value() != nil {
				kept++
			}
		}
		if kept > depth/8 {
			e.Errorf("the server keeps the buffers of %d calls", kept)
		}
	})
}
