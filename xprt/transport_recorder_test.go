package xprt_test

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// recorderOnly traces no call but those that its recorder keeps. Its sampler
// would drop every root.
func recorderOnly(slow time.Duration) (xprt.Telemetry, *tracetest.SpanRecorder) {
	spans := tracetest.NewSpanRecorder()
	return xprt.Telemetry{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans), sdktrace.WithSampler(sdktrace.ParentBased(sdktrace.NeverSample()))),
		TraceOneIn:     xprt.TraceNone, MethodName: testprog.MethodName, Recorder: trace.NewRecorder(&trace.RecorderConfig{Slow: slow}),
	}, spans
}

// callSpans returns the spans that are calls, by XID.
func callSpans(spans *tracetest.SpanRecorder) map[uint32]sdktrace.ReadOnlySpan {
	calls := map[uint32]sdktrace.ReadOnlySpan{}
	for _, s := range spans.Ended() {
		if attr(s, "rpc.method").AsString() != "" {
			calls[uint32(attr(s, trace.XIDKey).AsInt64())] = s
		}
	}
	return calls
}

func childNames(spans *tracetest.SpanRecorder, parent sdktrace.ReadOnlySpan) (names []string) {
	for _, s := range spans.Ended() {
		if s.Parent().SpanID() == parent.SpanContext().SpanID() {
			names = append(names, s.Name())
		}
	}
	return names
}

func testRecorderHasEveryCompletion(e *env) {
	const each = 100
	clientTelemetry, spans := recorderOnly(time.Hour)
	serverTelemetry, _ := recorderOnly(time.Hour)
	server := &xprt.Server{Telemetry: serverTelemetry}
	c := e.dial(e.serve(server), &xprt.Config{Telemetry: clientTelemetry})
	for _, procedure := range []uint32{testprog.Null, testprog.Echo, testprog.Source, testprog.Long} {
		_, err := load.Run(e.ctx, c, load.Config{Procedure: procedure, Size: 9000, Depth: 8, Count: each, Verify: true})
		e.must(err)
	}
	e.must(server.Shutdown(e.ctx))
	c.Close()

	for recorder, stats := range map[*trace.Recorder]xprt.Stats{clientTelemetry.Recorder: c.Stats(), serverTelemetry.Recorder: server.Stats()} {
		var calls, completions, silent uint64
		for _, r := range recorder.Snapshot() {
			registered := map[uint32]bool{}
			for _, wc := range r.Completions {
				if wc.Silent {
					silent++
				} else {
					completions++
				}
				if wc.Kind == trace.FastReg {
					registered[wc.CID.Completion] = true
				}
				if r.Call != nil && strings.Contains(wc.Name(), "_li") && !registered[wc.CID.Completion] {
					e.Fatalf("a LOCAL_INV has the ID of no REG_MR of its call: %+v", r.Completions)
				}
			}
			if r.Call != nil {
				calls++
				if call := r.Call; call.Status != trace.Success || call.End < call.Start || call.Sent == 0 || call.Received == 0 || !strings.HasPrefix(call.Method, "test/") {
					e.Fatalf("got %+v", call)
				}
			}
		}
		if calls != 4*each || completions != stats.Completions || silent < each/2 {
			e.Errorf("%d calls, %d silent requests and %d completions, of %d counted", calls, silent, completions, stats.Completions)
		}
	}
	if n := len(callSpans(spans)); n != 0 {
		e.Errorf("%d ordinary calls became spans", n)
	}
	if race.Enabled || e.onDevice() {
		return
	}

	clientTelemetry.Logger, clientTelemetry.Propagate = slog.New(slog.DiscardHandler), true
	clientTelemetry.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	c = e.dial(e.serve(&xprt.Server{Telemetry: clientTelemetry}), &xprt.Config{Telemetry: clientTelemetry})
	call := testprog.NewCall(testprog.Echo, 9000)
	if n := testing.AllocsPerRun(1000, func() {
		reply, err := c.RoundTrip(e.ctx, call.Prepare(c.NextXID()))
		e.must(err)
		reply.Release()
	}); n != 0 {
		e.Errorf("%v allocations for a call that is recorded and measured", n)
	}
}

// A logTap sends each record on, as one line.
type logTap chan string

func (tap logTap) Write(line []byte) (int, error) {
	tap <- string(line)
	return len(line), nil
}

func (e *env) awaitLog(tap logTap, parts ...string) {
	e.Helper()
	for {
		line := await(e, (<-chan string)(tap))
		if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
			return
		}
	}
}

func testRecorderKeepsWhatStandsOut(e *env) {
	const slow = 50 * time.Millisecond
	telemetry, spans := recorderOnly(slow)
	serverTelemetry, serverSpans := recorderOnly(slow)
	clientLog, serverLog := make(logTap, 1000), make(logTap, 1000)
	telemetry.Logger, serverTelemetry.Logger = slog.New(slog.NewTextHandler(clientLog, nil)), slog.New(slog.NewTextHandler(serverLog, nil))
	g := newGate()
	server := &xprt.Server{Handler: g, Telemetry: serverTelemetry}
	c := e.dial(e.serve(server), &xprt.Config{Telemetry: telemetry})
	e.call(c, testprog.Null, 0)
	ctx, caller := telemetry.TracerProvider.Tracer("test").Start(e.ctx, "caller") // which is not sampled
	want := map[uint32]string{}
	begin := func(ctx context.Context, call *xprt.Call, reason string) <-chan result {
		want[xidOf(call.Msg)] = reason
		return e.start(ctx, c, call)
	}

	slowCall, before := gated(c), time.Now()
	ended := begin(ctx, slowCall, "slow")
	e.awaitLog(clientLog, "call unanswered", "test/SLEEP")
	e.awaitLog(serverLog, "call unanswered", "test/SLEEP")
	if hung := telemetry.Recorder.InFlight(); len(hung) != 1 || hung[0].Call.XID != xidOf(slowCall.Msg) {
		e.Errorf("in flight: %+v", hung)
	}
	<-g.entered
	g.open <- struct{}{}
	e.must(await(e, ended).err)
	after := time.Now()

	e.must(await(e, begin(ctx, &xprt.Call{Msg: callMsg(c.NextXID(), 99)}, "failed")).err)

	ended = begin(ctx, gated(c), "resent")
	e.must((<-g.entered).Close())
	<-g.entered
	close(g.open)
	e.must(await(e, ended).err)

	g = newGate()
	other := e.dial(e.serve(&xprt.Server{Handler: g}), &xprt.Config{Telemetry: telemetry})
	doomed, cancel := context.WithCancel(e.ctx)
	cancelled := gated(other)
	want[xidOf(cancelled.Msg)], ended = "canceled", e.start(doomed, other, cancelled)
	<-g.entered
	cancel()
	e.wantError(await(e, ended).err, context.Canceled)
	other.Close()
	c.Close()
	server.Close()

	got, calls := map[uint32]string{}, callSpans(spans)
	for xid, s := range calls {
		if s.Name() != "test/NULL" { // which a busy machine may make slow
			got[xid] = attr(s, trace.KeptKey).AsString()
		}
	}
	if !maps.Equal(got, want) {
		e.Fatalf("kept %v, want %v", got, want)
	}
	s := calls[xidOf(slowCall.Msg)]
	if took := s.EndTime().Sub(s.StartTime()); s.Parent().SpanID() != caller.SpanContext().SpanID() || took < slow || took > after.Sub(before) {
		e.Errorf("the slow call took %v, under %v", took, s.Parent())
	}
	if names := childNames(spans, s); !slices.Equal(names, []string{"post_send", "wc_receive"}) {
		e.Errorf("the slow call has the children %q", names)
	}
	if served := callSpans(serverSpans)[xidOf(slowCall.Msg)]; served == nil || attr(served, "rpcrdma.handler_ns").AsInt64() == 0 {
		e.Errorf("the server kept %v", served)
	}
}

func TestHangingCallsSayWhatTheyWaitFor(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		e := &env{T: t, ctx: t.Context(), provider: memlink.New(), host: "127.0.0.1"}
		log, g := make(logTap, 1000), newGate()
		telemetry := xprt.Telemetry{Recorder: trace.NewRecorder(&trace.RecorderConfig{Slow: 100 * time.Millisecond}), Logger: slog.New(slog.NewTextHandler(log, nil))}
		server := &xprt.Server{Handler: g, Credits: 1, Telemetry: telemetry}
		c := e.dial(e.serve(server), &xprt.Config{Telemetry: telemetry})
		e.start(e.ctx, c, gated(c))
		e.start(e.ctx, c, gated(c))
		logged := func() (stages []string) {
			time.Sleep(300 * time.Millisecond)
			for len(log) > 0 {
				if _, stage, ok := strings.Cut(<-log, "waiting_for="); ok {
					stages = append(stages, strings.TrimSpace(stage))
				}
			}
			slices.Sort(stages)
			return stages
		}
		if got := logged(); !slices.Equal(got, []string{"credit", "handler", "reply"}) {
			t.Errorf("at first, the calls wait for %q", got)
		}
		server.Close()
		synctest.Wait()
		e.start(e.ctx, c, gated(c))
		if got := logged(); !slices.Equal(got, []string{"connection"}) { // the others are not logged again
			t.Errorf("with the server gone, they wait for %q", got)
		}
	})
}

func TestFailedConnectionHasItsLastCompletions(t *testing.T) {
	e := newEnv(t, networks()[0])
	telemetry, spans := recorderOnly(time.Hour)
	c, p, _ := e.rawServer(&xprt.Config{Telemetry: telemetry})
	_ = p.post(sendOf(make([]byte, 9000))) // which is too long for a Receive
	e.eventually("the connection has ended", func() bool { return c.Stats().Connections == 0 })
	c.Close()
	ended := spans.Ended()
	if len(ended) != 1 || ended[0].Name() != "rpcrdma.connection" {
		t.Fatalf("got %v", ended)
	}
	var events []string
	for _, event := range ended[0].Events() {
		events = append(events, event.Name+" "+event.Attributes[2].Value.String())
	}
	if len(events) < 3 || !strings.HasPrefix(events[0], "post_send") || events[1] != "wc_receive SUCCESS" || !slices.Contains(events, "wc_receive LOC_LEN_ERR") {
		t.Errorf("got %q", events)
	}
}

func TestKeptCallHasTheRoundTripTime(t *testing.T) {
	for _, n := range append(networks(), tcpNetwork) {
		if n.name != "iwarp" && n.name != "tcp" || runtime.GOOS != "linux" {
			continue
		}
		e := newEnv(t, n)
		recorder := trace.NewRecorder(&trace.RecorderConfig{Slow: time.Millisecond})
		telemetry := xprt.Telemetry{Recorder: recorder}
		server, addr := e.serveAt(&xprt.Server{Telemetry: telemetry}, e.host+":0")
		e.call(e.dial(addr, &xprt.Config{Telemetry: telemetry}), testprog.Sleep, 5)
		server.Close()
		calls := slices.DeleteFunc(recorder.Snapshot(), func(r trace.Record) bool { return r.Call == nil })
		if len(calls) != 2 || calls[0].Call.Network.RoundTrip == 0 || calls[1].Call.Network.RoundTrip == 0 {
			t.Errorf("%s: got %+v", n.name, calls)
		}
	}
}

func TestStuckHandlerOutlivesItsConnectionInTheRecorder(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		e := &env{T: t, ctx: t.Context(), provider: memlink.New(), host: "127.0.0.1"}
		recorder, letGo := trace.NewRecorder(nil), make(chan struct{})
		server := &xprt.Server{Telemetry: xprt.Telemetry{Recorder: recorder}, Handler: xprt.HandlerFunc(func(context.Context, *xprt.Request, *xprt.Response) { <-letGo })}
		c := e.dial(e.serve(server), nil)
		e.start(e.ctx, c, null(c))
		synctest.Wait()
		c.Close()
		synctest.Wait()
		runtime.GC()
		if hung := recorder.InFlight(); len(hung) != 1 || hung[0].Call.WaitingFor != trace.ForHandler || len(hung[0].Completions) != 1 {
			t.Errorf("in flight: %+v", hung)
		}
		close(letGo)
		synctest.Wait()
		if hung := recorder.InFlight(); len(hung) != 0 {
			t.Errorf("still in flight: %+v", hung)
		}
	})
}

// The calls pass between their connections' Notes, Records and the recorder while it is read.
func testRecorderIsReadUnderLoad(e *env) {
	const each = 400
	recorder := trace.NewRecorder(&trace.RecorderConfig{Slow: 100 * time.Microsecond})
	telemetry := xprt.Telemetry{Recorder: recorder, Logger: slog.New(slog.DiscardHandler), Durations: new(xprt.Durations)}
	server := &xprt.Server{Telemetry: telemetry, Credits: 8}
	c := e.dial(e.serve(server), &xprt.Config{Telemetry: telemetry, Connections: 2})
	var loads errgroup.Group
	for _, cfg := range []load.Config{{Async: true}, {Procedure: testprog.Sleep}, {Procedure: testprog.Echo, Size: 9000}} {
		cfg.Depth, cfg.Count = 8, each
		loads.Go(func() error {
			_, err := load.Run(e.ctx, c, cfg)
			return err
		})
	}
	loaded := make(chan error, 1)
	go func() { loaded <- loads.Wait() }()
	for len(loaded) == 0 {
		for _, r := range recorder.InFlight() {
			if r.Call.Start == 0 || r.Call.WaitingFor == trace.Ended || r.Call.Method == "" {
				e.Errorf("in flight: %+v", r.Call)
			}
		}
		runtime.Gosched()
	}
	e.must(<-loaded)
	e.must(server.Shutdown(e.ctx))
	if calls := slices.DeleteFunc(recorder.Snapshot(), func(r trace.Record) bool { return r.Call == nil }); len(calls) != 2*3*each {
		e.Errorf("%d calls were recorded", len(calls))
	}
}

func TestHookNeedsNoSDK(t *testing.T) {
	e := newEnv(t, networks()[0])
	var calls, completions uint64
	c := e.dial(e.serve(&xprt.Server{}), &xprt.Config{Telemetry: xprt.Telemetry{Hook: func(_ context.Context, r *trace.Record) {
		if r.Call != nil && r.Call.Chunks == trace.ReadChunk|trace.WriteChunk {
			calls++
		}
		completions += uint64(len(r.Completions))
	}}})
	e.call(c, testprog.Echo, 9000)
	c.Close()
	if calls != 1 || completions != c.Stats().Completions {
		t.Errorf("%d calls and %d completions, of %d counted", calls, completions, c.Stats().Completions)
	}
	_, err := xprt.Dial(e.ctx, e.provider, "127.0.0.1:1", &xprt.Config{Telemetry: xprt.Telemetry{Recorder: new(trace.Recorder)}})
	if err == nil || errors.As(err, new(*xprt.OpError)) {
		t.Errorf("with a zero Recorder: %v", err)
	}
}
