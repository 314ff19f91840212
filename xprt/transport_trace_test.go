package xprt_test

import (
	"bytes"
	"context"
	"log/slog"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	oteltrace "go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/xprt"
)

var traceCases = []transportCase{
	{"Spans", testSpans},
	{"CancelSpans", testCancelSpans},
	{"SlowExporter", testSlowExporter},
	{"Sampling", testSampling},
	{"Metrics", testMetrics},
	{"FailureIsLogged", testFailureIsLogged},
	{"RecorderHasEveryCompletion", testRecorderHasEveryCompletion},
	{"RecorderKeepsWhatStandsOut", testRecorderKeepsWhatStandsOut},
	{"RecorderIsReadUnderLoad", testRecorderIsReadUnderLoad},
	{"Propagation", testPropagation},
}

func recording() (xprt.Telemetry, *tracetest.SpanRecorder) {
	spans := tracetest.NewSpanRecorder()
	return xprt.Telemetry{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)), MethodName: testprog.MethodName}, spans
}

func attr(s sdktrace.ReadOnlySpan, key attribute.Key) attribute.Value {
	set := attribute.NewSet(s.Attributes()...)
	v, _ := set.Value(key)
	return v
}

// byName sorts spans, and checks that each completion has one, with its ID.
func (e *env) byName(spans *tracetest.SpanRecorder, stats xprt.Stats) map[string][]sdktrace.ReadOnlySpan {
	e.Helper()
	named, completions := map[string][]sdktrace.ReadOnlySpan{}, uint64(0)
	for _, s := range spans.Ended() {
		named[s.Name()] = append(named[s.Name()], s)
		if strings.HasPrefix(s.Name(), "wc_") {
			completions++
			if attr(s, "rdma.cq.id").Type() != attribute.INT64 || attr(s, "rdma.completion.id").Type() != attribute.INT64 ||
				attr(s, "rdma.wc.status").AsString() == "" || !s.Parent().IsValid() || s.EndTime().Before(s.StartTime()) {
				e.Fatalf("%s has %v", s.Name(), s.Attributes())
			}
		}
	}
	if completions != stats.Completions || len(spans.Started()) != len(spans.Ended()) {
		e.Errorf("%d spans for %d completions; %d of %d spans ended", completions, stats.Completions, len(spans.Ended()), len(spans.Started()))
	}
	return named
}

func testSpans(e *env) {
	clientTelemetry, clientSpans := recording()
	serverTelemetry, serverSpans := recording()
	inHandler := make(chan oteltrace.SpanContext, 2)
	server := &xprt.Server{Telemetry: serverTelemetry, Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		inHandler <- oteltrace.SpanContextFromContext(ctx)
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})}
	c := e.dial(e.serve(server), &xprt.Config{Telemetry: clientTelemetry})
	ctx, caller := clientTelemetry.TracerProvider.Tracer("test").Start(e.ctx, "caller")
	e.must(verified(ctx, c, testprog.Echo, 10000))
	e.must(verified(ctx, c, testprog.Long, 10000))
	caller.End()
	e.must(server.Shutdown(e.ctx))
	c.Close()

	client, served := e.byName(clientSpans, c.Stats()), e.byName(serverSpans, server.Stats())
	for name, chunks := range map[string]string{"test/ECHO": "read+write", "test/LONG": "position-zero+reply"} {
		if len(client[name]) != 1 || len(served[name]) != 1 {
			e.Fatalf("%d and %d spans are named %s", len(client[name]), len(served[name]), name)
		}
		a, b := client[name][0], served[name][0]
		if !a.Parent().Equal(caller.SpanContext()) || attr(a, "onc_rpc.xid") != attr(b, "onc_rpc.xid") ||
			attr(a, "rpcrdma.chunks").AsString() != chunks || attr(b, "rpcrdma.chunks").AsString() != chunks {
			e.Errorf("%s has %v and %v", name, a.Attributes(), b.Attributes())
		}
	}
	if !served["test/ECHO"][0].SpanContext().Equal(<-inHandler) {
		e.Error("the handler's context has another span")
	}
	if len(client["wc_fastreg"]) != 4 || len(client["wc_li"]) != 2 || len(client["wc_li_done"]) != 2 || len(served["wc_read"]) != 2 {
		e.Fatalf("the client has %v", client)
	}
	mrs := map[attribute.Value]attribute.Value{}
	for _, s := range client["wc_fastreg"] {
		mrs[attr(s, "rdma.rkey")] = attr(s, "rdma.completion.id")
	}
	for _, s := range append(client["wc_li"], client["wc_li_done"]...) {
		if id := attr(s, "rdma.completion.id"); mrs[attr(s, "rdma.rkey")] != id && !e.onDevice() { // a device may reuse a key
			e.Errorf("LOCAL_INV has completion ID %d, and its REG_MR another", id.AsInt64())
		}
	}
}

func testCancelSpans(e *env) {
	telemetry, spans := recording()
	c, p, _ := e.rawServer(&xprt.Config{Telemetry: telemetry})
	p.cancelled(c, withSink(c))
	c.Close()
	named := e.byName(spans, c.Stats())
	if len(named["wc_li_wake"]) != 1 || attr(named["test/SOURCE"][0], "error.type").AsString() != "canceled" {
		e.Errorf("got %v", named)
	}
}

// A heldProcessor blocks in OnEnd until it is let go.
type heldProcessor struct {
	*tracetest.SpanRecorder
	letGo chan struct{}
}

func (p heldProcessor) OnEnd(s sdktrace.ReadOnlySpan) {
	<-p.letGo
	p.SpanRecorder.OnEnd(s)
}

func testSlowExporter(e *env) {
	const calls = 1500
	held := heldProcessor{tracetest.NewSpanRecorder(), make(chan struct{})}
	c := e.dial(e.serve(&xprt.Server{}), &xprt.Config{Telemetry: xprt.Telemetry{TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(held)), Lossless: true}})
	var ends []<-chan result
	for range calls {
		ends = append(ends, e.start(e.ctx, c, null(c)))
	}
	e.eventually("calls wait for the exporter", func() bool { return c.Stats().InFlight == 0 })
	if n := c.Stats().Calls; n == calls {
		e.Errorf("all %d calls ran ahead of the exporter", n)
	}
	close(held.letGo)
	for _, ended := range ends {
		e.must(await(e, ended).err)
	}
	c.Close()
	e.byName(held.SpanRecorder, c.Stats())
}

func testSampling(e *env) {
	addr := e.serve(&xprt.Server{})
	telemetry, spans := recording()
	telemetry.TraceOneIn = 10
	c := e.dial(addr, &xprt.Config{Telemetry: telemetry})
	for range 50 {
		e.call(c, testprog.Null, 0)
	}
	c.Close()
	sampled := 0
	for _, s := range spans.Ended() {
		if s.Name() == "test/NULL" {
			sampled++
		}
	}
	if sampled < 4 || sampled > 6 {
		e.Errorf("%d of 50 calls were sampled", sampled)
	}
	if race.Enabled || e.onDevice() {
		return
	}

	// A tracer may allocate for a call that it drops, but not for its completions.
	allocs := func(tp oteltrace.TracerProvider, procedure uint32) float64 {
		c, call := e.dial(addr, &xprt.Config{Telemetry: xprt.Telemetry{TracerProvider: tp}}), testprog.NewCall(procedure, 10000)
		return testing.AllocsPerRun(500, func() {
			reply, err := c.RoundTrip(e.ctx, call.Prepare(c.NextXID()))
			e.must(err)
			reply.Release()
		})
	}
	if n := allocs(noop.NewTracerProvider(), testprog.Echo); n != 0 {
		e.Errorf("%v allocations with a no-op tracer", n)
	}
	never := sdktrace.NewTracerProvider(sdktrace.WithSampler(sdktrace.NeverSample()))
	if few, many := allocs(never, testprog.Null), allocs(never, testprog.Echo); many != few {
		e.Errorf("with nothing sampled, %v allocations for NULL and %v with chunks", few, many)
	}
}

func testMetrics(e *env) {
	reader := sdkmetric.NewManualReader()
	telemetry := xprt.Telemetry{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}
	server := &xprt.Server{Telemetry: telemetry}
	addr := e.serve(server)
	var completions uint64
	for range 2 { // the counts of closed clients add up
		c := e.dial(addr, &xprt.Config{Telemetry: telemetry})
		e.call(c, testprog.Echo, 10000)
		c.Close()
		completions += c.Stats().Completions
	}
	e.must(server.Shutdown(e.ctx))

	var collected metricdata.ResourceMetrics
	e.must(reader.Collect(e.ctx, &collected))
	got := map[string]uint64{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, point := range data.DataPoints {
				role, _ := point.Attributes.Value("rpcrdma.role")
				got[role.AsString()+" "+m.Name] += uint64(point.Value)
			}
		case metricdata.Histogram[float64]:
			for _, point := range data.DataPoints { // a reply's Send is flushed if its client closes first
				got[m.Name] += point.Count
			}
		}
	}
	for name, want := range map[string]uint64{
		"rpc.client.call.duration": 2, "rpc.server.call.duration": 2, "client rpcrdma.calls": 2, "server rpcrdma.calls": 2,
		"client rpcrdma.chunks": 4, "client rdma.mr.operations": 8, "client rdma.completions": completions, "client rpcrdma.connections": 0,
	} {
		if got[name] != want {
			e.Errorf("%s is %d, want %d", name, got[name], want)
		}
	}
}

func testFailureIsLogged(e *env) {
	var log bytes.Buffer
	logger := slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	c, p, _ := e.rawServer(&xprt.Config{Telemetry: xprt.Telemetry{Logger: logger}})
	_ = p.post(sendOf(make([]byte, 9000)))
	e.eventually("the connection has ended", func() bool { return c.Stats().Connections == 0 })
	c.Close()
	if text := log.String(); !strings.Contains(text, "rdma.completion.id=") || strings.Count(text, "\n") > 5 {
		e.Errorf("the log is:\n%s", text)
	}
}
