package simulation

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

const (
	forever = xprt.ReconnectForever
	never   = xprt.ReconnectNever
)

// A run is a scenario being played.
type run struct {
	*scenario
	net                    *simnet.Network
	clientSide, serverSide *faulty.Provider
	client                 *xprt.Client
	server                 server
	spans                  *tracetest.SpanRecorder
	recorder               *trace.Recorder // of both ends
	all                    []*call
	ended                  chan struct{}
	background             sync.WaitGroup
	lent                   atomic.Int32 // responses whose Done is still to come
	backXID                atomic.Uint32

	mu       sync.Mutex
	random   *rand.Rand
	armed    bool
	steps    int
	history  []string // of the events that struck
	problems []error
}

// A server is either kind.
type server interface {
	Shutdown(context.Context) error
	Close() error
	Stats() xprt.Stats
}

// play runs a scenario in a bubble of its own.
func play(t *testing.T, s *scenario) (r *run) {
	r = &run{scenario: s, random: rand.New(rand.NewPCG(s.seed, 2))}
	defer func() {
		if p := recover(); p != nil { // the bubble's, if goroutines are left
			r.problem("%v", p)
		}
	}()
	bubble.Test(t, func(*testing.T) { r.play() })
	return r
}

func (r *run) problem(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.problems = append(r.problems, fmt.Errorf(format, args...))
}

func (r *run) err() error { return errors.Join(r.problems...) }

// undisturbed reports whether nothing in the scenario may end a connection.
func (r *run) undisturbed() bool {
	cancels := r.has(event.cancels) || slices.ContainsFunc(r.calls, func(p plan) bool { return p.deadline > 0 })
	lossy := r.network != nil && r.network.Loss+r.network.Corrupt+r.network.Reorder > 0
	if r.onTCP && cancels {
		return false // A cancelled call may block the stream, so it costs the connection.
	}
	// Where packets are lost, a LOCAL_INV may wait past its bound behind a Send.
	return !r.has(func(e event) bool { return !e.cancels() }) && (!cancels || !r.scenario.client.NoDetach && !lossy)
}

func (r *run) play() {
	r.ended = make(chan struct{}, len(r.calls)+1)
	for i, p := range append(slices.Clip(r.calls), plan{procedure: procInline, args: []int{3000}, result: 3000}) {
		r.all = append(r.all, newCall(p, uint32(i)))
	}
	last := r.all[len(r.calls)]
	if err := r.connect(); err != nil {
		r.problem("setting up: %v", err)
		return
	}

	r.setArmed(true)
	for _, c := range r.all[:len(r.calls)] {
		time.Sleep(c.after)
		r.start(c)
	}
	r.await(len(r.calls))
	r.setArmed(false)

	// Long enough for a cancelled call to be given up and a dead peer noticed.
	time.Sleep(2 * time.Minute)
	r.checkIdle()
	r.start(last)
	r.await(1)
	r.close()
	for _, c := range r.all {
		r.judge(c)
	}
}

func (r *run) connect() error {
	var clientInner, serverInner verbs.Provider
	hosts := [2]string{"192.0.2.1", "192.0.2.2"}
	if r.ipv6 {
		hosts = [2]string{"2001:db8::1", "2001:db8::2"}
	}
	if r.network == nil {
		clientInner = memlink.New()
		serverInner = clientInner
	} else {
		cfg := *r.network
		cfg.Faults = simnet.Faults{Delay: cfg.Delay}
		r.net = simnet.New(cfg)
		clientInner, serverInner = r.net.Provider(hosts[0], nil), r.net.Provider(hosts[1], nil)
	}
	r.clientSide = r.wrap(clientInner, r.scenario.client, "client")
	r.serverSide = r.wrap(serverInner, r.scenario.server, "server")

	var telemetry xprt.Telemetry
	if r.traced {
		r.spans = tracetest.NewSpanRecorder()
		telemetry.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans))
		if r.seed&4 != 0 {
			r.recorder = trace.NewRecorder(&trace.RecorderConfig{Slow: time.Millisecond, Size: 1 << 20})
			telemetry.Recorder, telemetry.TraceOneIn, telemetry.Propagate = r.recorder, 3, true
		}
	}
	if r.has(func(e event) bool { return e >= closeServer }) {
		r.reconnects = min(r.reconnects, 2)
	}
	cfg := &xprt.Config{
		Credits: r.clientCredits, InlineSize: r.inline, Connections: r.connections, Reconnects: r.reconnects,
		Backchannel: &testprog.Handler{}, Telemetry: telemetry,
	}
	var budget int64
	if r.tightBudget {
		budget = 4 * 3 * maxSize
	}
	var err error
	if r.onTCP {
		server, l := &stream.Server{Handler: r, MaxCalls: r.credits, MaxMessage: 3 * maxSize, MemoryBudget: 2 * budget, Telemetry: telemetry}, newPipeListener()
		l.wrap = func(conn net.Conn) net.Conn { return faultyConn{conn, r, "server"} }
		r.serve(server, func() error { return server.Serve(l) })
		r.client, err = xprt.DialTCP(context.Background(), func(context.Context, string) (net.Conn, error) {
			if r.step("client", faulty.Connect, 0) != faulty.None {
				return nil, faulty.ErrInjected
			}
			return faultyConn{l.dial(), r, "client"}, nil
		}, "server:2049", cfg)
	} else {
		server := &xprt.Server{Handler: r, Credits: r.credits, InlineSize: r.inline, MaxMessage: 3 * maxSize, MemoryBudget: budget, Telemetry: telemetry}
		var l verbs.Listener
		if l, err = xprt.Listen(context.Background(), r.serverSide, hosts[1]); err != nil {
			return err
		}
		r.serve(server, func() error { return server.Serve(l) })
		r.client, err = xprt.Dial(context.Background(), r.clientSide, hosts[1], cfg)
	}
	time.Sleep(time.Second) // for the server's half of the handshake
	return err
}

func (r *run) serve(s server, serve func() error) {
	r.server = s
	r.background.Go(func() {
		if err := serve(); !errors.Is(err, xprt.ErrServerClosed) {
			r.problem("Serve: %v", err)
		}
	})
}

// A faultyConn is an end of a stream, each of whose reads is a step. It reads in pieces
// and takes its time, so that events strike while records are half written.
type faultyConn struct {
	net.Conn
	run  *run
	side string
}

func (c faultyConn) Read(p []byte) (int, error) {
	r := c.run
	r.mu.Lock()
	delay, most := upTo(r.random, r.latency), oneOf(r.random, 3, 100, 3000, 1<<20)
	r.mu.Unlock()
	time.Sleep(delay)
	n, err := c.Conn.Read(p[:min(len(p), most)])
	if err != nil {
		return n, err
	}
	switch r.step(c.side, faulty.Run, verbs.OpRecv) {
	case faulty.None:
		return n, nil
	case faulty.Stall:
		time.Sleep(time.Second)
	}
	c.Close()
	return 0, faulty.ErrInjected
}

func (r *run) wrap(inner verbs.Provider, cfg faulty.Config, side string) *faulty.Provider {
	cfg.Hook = func(step faulty.Step, op verbs.Opcode) faulty.Fault { return r.step(side, step, op) }
	if r.latency > 0 {
		cfg.Latency = func() time.Duration {
			r.mu.Lock()
			defer r.mu.Unlock()
			return 1 + upTo(r.random, r.latency)
		}
	}
	return faulty.New(inner, cfg)
}

func (r *run) setArmed(armed bool) {
	r.mu.Lock()
	r.armed = armed
	r.mu.Unlock()
	if r.net != nil && armed {
		r.net.SetFaults(r.network.Faults)
	} else if r.net != nil {
		r.net.SetFaults(simnet.Faults{Delay: r.network.Delay})
	}
}

// step carries out the event, if any, of the next step of either side.
func (r *run) step(side string, step faulty.Step, op verbs.Opcode) faulty.Fault {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.armed {
		return faulty.None
	}
	e := r.events[r.steps]
	if r.steps++; e != 0 {
		what := fmt.Sprintf("%v at the %s's %v", e, side, step)
		if step >= faulty.PostSend {
			what += " of " + op.String()
		}
		r.history = append(r.history, what)
	}
	switch {
	case e == failStep:
		return faulty.Fail
	case e == stallQueue && step == faulty.Run && r.latency > 0:
		return faulty.Stall
	case e == cutLink && r.net != nil:
		outage := upTo(r.random, oneOf(r.random, 10*time.Millisecond, 3*time.Second, 40*time.Second))
		r.background.Go(func() {
			r.net.SetCut(true)
			time.Sleep(outage)
			r.net.SetCut(false)
		})
	case e == resetConn || e == stallQueue || e == cutLink:
		return faulty.Reset
	case e.cancels():
		r.cancel(e)
	case e == closeClient:
		r.background.Go(func() { r.client.Close() })
	case e == closeServer:
		r.background.Go(func() { r.server.Close() })
	case e == shutDownServer:
		r.background.Go(r.shutDown)
	}
	return faulty.None
}

// cancel needs mu.
func (r *run) cancel(e event) {
	calls := slices.DeleteFunc(slices.Clone(r.all), func(c *call) bool { return !c.started || c.ends > 0 || c.ctx.Err() != nil })
	if e == cancelNewest {
		slices.Reverse(calls)
	}
	for _, c := range calls {
		if c.cancelled.IsZero() || c.cancelled.After(time.Now()) {
			c.cancelled = time.Now()
		}
		if c.stop(); e != cancelAll {
			return
		}
	}
}

func (r *run) await(calls int) {
	timeout := time.After(15 * time.Minute)
	for range calls {
		select {
		case <-r.ended:
		case <-timeout:
			r.problem("a call hangs: %+v", r.client.Stats())
			return
		}
	}
}

func (r *run) checkIdle() {
	c, s := r.client.Stats(), r.server.Stats()
	if c.InFlight != 0 || c.MRsInUse != 0 || s.InFlight != 0 || s.Memory != 0 || s.Connections != c.Connections || r.lent.Load() != 0 {
		r.problem("not idle, with %d responses lent\nclient: %+v\nserver: %+v", r.lent.Load(), c, s)
	}
	if r.undisturbed() && (c.Connections != r.connections || c.Reconnects != 0 || c.Strays+s.Strays != 0 || c.RegMR != c.LocalInv+c.RemoteInv) {
		r.problem("a connection was disturbed: %+v", c)
	}
}

func (r *run) shutDown() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	if err := r.server.Shutdown(ctx); err != nil {
		r.problem("Shutdown: %v", err)
		r.server.Close()
	}
}

func (r *run) close() {
	if r.seed&2 == 0 {
		r.client.Close()
	}
	r.shutDown()
	r.client.Close()
	r.background.Wait()
	synctest.Wait()
	if err := errors.Join(r.clientSide.Audit(), r.serverSide.Audit()); err != nil {
		r.problem("%w", err)
	}
	if r.traced && len(r.spans.Started()) != len(r.spans.Ended()) {
		r.problem("%d spans began and %d ended", len(r.spans.Started()), len(r.spans.Ended()))
	}
	if r.recorder != nil {
		r.auditRecorder()
	}
}

// auditRecorder checks that the recorder has one entry for each completion counted.
func (r *run) auditRecorder() {
	var recorded uint64
	for _, record := range r.recorder.Snapshot() {
		for _, c := range record.Completions {
			if !c.Silent {
				recorded++
			}
		}
		if call := record.Call; call != nil && call.End < call.Start {
			r.problem("a call ended before it began: %+v", call)
		}
	}
	if counted := r.client.Stats().Completions + r.server.Stats().Completions; recorded != counted {
		r.problem("%d completions were counted and %d recorded", counted, recorded)
	}
}
