package xprt_test

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// These are a span processor and a meter that do something wrong.
type misbehaving struct {
	*tracetest.SpanRecorder
	wrong func()
}

func (m misbehaving) OnEnd(sdktrace.ReadOnlySpan) { m.wrong() }

type (
	misbehavingProvider struct {
		noop.MeterProvider
		wrong func()
	}
	misbehavingMeter struct {
		noop.Meter
		wrong func()
	}
	misbehavingHistogram struct {
		noop.Float64Histogram
		wrong func()
	}
)

func (m *misbehavingProvider) Meter(string, ...metric.MeterOption) metric.Meter {
	return misbehavingMeter{wrong: m.wrong}
}

func (m misbehavingMeter) Float64Histogram(string, ...metric.Float64HistogramOption) (metric.Float64Histogram, error) {
	return misbehavingHistogram{wrong: m.wrong}, nil
}

func (misbehavingHistogram) Enabled(context.Context) bool                              { return true }
func (m misbehavingHistogram) Record(context.Context, float64, ...metric.RecordOption) { m.wrong() }

// A callingHandler is a log handler that takes no lock, which simulated time could not wait on.
type callingHandler struct {
	slog.Handler
	wrong func()
}

func (callingHandler) Enabled(context.Context, slog.Level) bool    { return true }
func (h callingHandler) Handle(context.Context, slog.Record) error { h.wrong(); return nil }

func TestMisbehavingTelemetryStopsNothing(t *testing.T) {
	for name, calls := range map[string]int{"blocks": 8500, "panics": 100, "exits": 100} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				letGo := make(chan struct{})
				wrong := map[string]func(){"blocks": func() { <-letGo }, "panics": func() { panic("planted") }, "exits": runtime.Goexit}[name]
				telemetry := xprt.Telemetry{
					TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(misbehaving{tracetest.NewSpanRecorder(), wrong})),
					MeterProvider:  &misbehavingProvider{wrong: wrong},
					Logger:         slog.New(callingHandler{slog.DiscardHandler, wrong}),
					Hook:           func(context.Context, *trace.Record) { wrong() },
				}
				e := &env{T: t, ctx: t.Context(), provider: memlink.New(), host: "127.0.0.1"}
				server := &xprt.Server{Telemetry: telemetry}
				c := e.dial(e.serve(server), &xprt.Config{Telemetry: telemetry})
				start := time.Now()
				for range calls {
					e.call(c, testprog.Null, 0)
				}
				c.Close()
				ctx, cancel := context.WithTimeout(e.ctx, 100*time.Millisecond)
				defer cancel()
				e.must(server.Shutdown(ctx))
				if took := time.Since(start); took > 1100*time.Millisecond {
					t.Errorf("the calls and the closing took %v", took)
				}
				if name != "exits" && (c.Stats().TelemetryDropped < 100 || server.Stats().TelemetryDropped < 100) {
					t.Errorf("the client counted %d losses, and the server %d", c.Stats().TelemetryDropped, server.Stats().TelemetryDropped)
				}
				close(letGo)
			})
		})
	}
}

func TestBothEndsSampleTheSameCalls(t *testing.T) {
	e := newEnv(t, networks()[0])
	clientTelemetry, clientSpans := recording()
	serverTelemetry, serverSpans := recording()
	clientTelemetry.TraceOneIn, serverTelemetry.TraceOneIn = 10, 10
	server := &xprt.Server{Telemetry: serverTelemetry, Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		_, span := serverTelemetry.TracerProvider.Tracer("test").Start(ctx, "in the handler")
		defer span.End()
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})}
	c := e.dial(e.serve(server), &xprt.Config{Telemetry: clientTelemetry})
	for i := range uint32(400) {
		e.call(c, i%2, 8)
	}
	e.must(server.Shutdown(e.ctx))
	c.Close()

	made, served := slices.Sorted(maps.Keys(callSpans(clientSpans))), slices.Sorted(maps.Keys(callSpans(serverSpans)))
	count := map[string]int{}
	for _, s := range serverSpans.Ended() {
		count[s.Name()]++
	}
	if !slices.Equal(made, served) || len(made) > 45 || count["test/NULL"] < 15 || count["test/ECHO"] < 15 || count["in the handler"] != len(served) {
		t.Errorf("the client traced %x and the server %x, with the spans %v", made, served, count)
	}
}

func TestMeterProvidersAreNotKept(t *testing.T) {
	const clients = 20
	e := newEnv(t, networks()[0])
	addr := e.serve(&xprt.Server{})
	var collected atomic.Int32
	for range clients {
		provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
		runtime.AddCleanup(provider, func(n *atomic.Int32) { n.Add(1) }, &collected)
		c, err := xprt.Dial(e.ctx, e.provider, addr, &xprt.Config{Telemetry: xprt.Telemetry{MeterProvider: provider}})
		e.must(err)
		e.call(c, testprog.Null, 0)
		c.Close()
		e.must(provider.Shutdown(e.ctx))
	}
	e.eventually("every provider has been collected", func() bool { runtime.GC(); return collected.Load() == clients })
}

// total sums the points of a metric that have the attributes, or counts a histogram's.
func total(collected *metricdata.ResourceMetrics, name string, attrs ...attribute.KeyValue) (n int64) {
	has := func(set attribute.Set) bool {
		return !slices.ContainsFunc(attrs, func(a attribute.KeyValue) bool { v, _ := set.Value(a.Key); return v != a.Value })
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		if m.Name != name {
			continue
		}
		sum, _ := m.Data.(metricdata.Sum[int64])
		for _, p := range sum.DataPoints {
			if has(p.Attributes) {
				n += p.Value
			}
		}
		histogram, _ := m.Data.(metricdata.Histogram[float64])
		for _, p := range histogram.DataPoints {
			if has(p.Attributes) {
				n += int64(p.Count)
			}
		}
	}
	return n
}

func TestFigures(t *testing.T) {
	e := newEnv(t, networks()[0])
	reader := sdkmetric.NewManualReader()
	telemetry, spans := recording()
	telemetry.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	telemetry.OperationName = func(call []byte) string {
		return map[bool]string{true: "OP"}[rpcmsg.MethodOf(call).Procedure == testprog.Long]
	}
	server := &xprt.Server{Telemetry: telemetry, Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		switch xid := xidOf(req.Msg); xid {
		case 1:
			resp.Msg = rpcmsg.AppendAccepted(nil, xid, rpcmsg.SystemErr)
		case 2:
			resp.Msg = (&rpcmsg.Reply{XID: xid, Denied: true, Stat: rpcmsg.AuthError, AuthStat: 1}).Append(nil)
		default:
			new(testprog.Handler).ServeRPC(ctx, req, resp)
		}
	})}
	c := e.dial(e.serve(server), &xprt.Config{Telemetry: telemetry, Backchannel: new(testprog.Handler)})
	for xid := range uint32(3) {
		_, err := c.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(xid, testprog.Null)})
		e.must(err)
	}
	e.call(c, testprog.Long, 10000)
	_, err := server.Conns()[0].RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(7, testprog.Null)})
	e.must(err)
	var collected metricdata.ResourceMetrics
	e.eventually("both ends have measured all five calls", func() bool {
		e.must(reader.Collect(e.ctx, &collected))
		return total(&collected, "rpcrdma.connection.calls") == 10
	})

	is, backward := attribute.String, attribute.Bool("rpcrdma.backward", true)
	client, long := is("rpcrdma.role", "client"), []attribute.KeyValue{is("rpc.method", "test/LONG"), is("nfs.operation.name", "OP")}
	for i, tc := range [][2]int64{
		{total(&collected, "rpc.client.call.duration", is("rpc.status_code", "SYSTEM_ERR"), is("server.address", "127.0.0.1")), 1},
		{total(&collected, "rpc.server.call.duration", is("rpc.status_code", "AUTH_ERROR")), 1},
		{total(&collected, "rpc.server.call.duration", long...), 1},
		{total(&collected, "rpc.server.call.duration", backward), 1},
		{total(&collected, "rpc.client.call.duration", backward), 1},
		{total(&collected, "rpcrdma.operation.io", append(long, client, is("network.io.direction", "transmit"))...), 40 + 4 + 10000},
		{total(&collected, "rpcrdma.connection.failures", client, is("rdma.provider", "memlink")), 2},
		{total(&collected, "rpcrdma.errors"), 0},
	} {
		if tc[0] != tc[1] {
			t.Errorf("figure %d is %d, want %d", i, tc[0], tc[1])
		}
	}
	c.Close()
	server.Close()
	refused := callSpans(spans)[1]
	if attr(refused, "rpc.status_code").AsString() != "SYSTEM_ERR" || refused.Status().Description != "SYSTEM_ERR" || attr(refused, "server.port").AsInt64() == 0 {
		t.Errorf("the refused call has %v", refused.Attributes())
	}
	if !slices.ContainsFunc(spans.Ended(), func(s sdktrace.ReadOnlySpan) bool { return s.Name() == "test/OP" }) {
		t.Error("no span is named after the operation")
	}
}

func TestLosslessHoldsBackCallsOverTCP(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		letGo, hooked, made := make(chan struct{}), 0, 0
		s := pipeServer{serve: (*pipeConn).answer}
		c := s.client(t, &xprt.Config{Telemetry: xprt.Telemetry{Lossless: true, Hook: func(context.Context, *trace.Record) { <-letGo; hooked++ }}})
		var err error
		for ; err == nil && made < 2000; made++ {
			err = tcpTry(c, tcpQuick, time.Minute)
		}
		if made != 1025 || !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, xprt.ErrMayHaveRun) {
			t.Errorf("call %d ended with %v", made, err)
		}
		time.AfterFunc(time.Second, func() { close(letGo) })
		err = tcpTry(c, tcpQuick, time.Minute)
		c.Close()
		if err != nil || hooked != made+1 {
			t.Errorf("once the hook moves: %v, and it has had %d calls", err, hooked)
		}
	})
}

func TestStatsCountEachSocketDropOnce(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		network := simnet.New(simnet.Config{Faults: simnet.Faults{Delay: 10 * time.Microsecond}})
		l, err := xprt.Listen(t.Context(), network.Provider("192.0.2.2", &roce.Config{ReceiveBuffer: 65536}), "192.0.2.2")
		e := &env{T: t, ctx: t.Context()}
		e.must(err)
		server := &xprt.Server{Handler: new(testprog.Handler)}
		e.runServer(server, func() error { return server.Serve(l) })
		c, err := xprt.Dial(e.ctx, network.Provider("192.0.2.1", nil), "192.0.2.2", &xprt.Config{Connections: 8})
		e.must(err)
		_, err = load.Run(e.ctx, c, load.Config{Procedure: testprog.Sink, Size: 256 << 10, Depth: 16, Count: 32})
		e.must(err)
		open, want := server.Stats().SocketDrops, uint64(network.Stats().Overflowed)
		c.Close()
		server.Close()
		if closed := server.Stats().SocketDrops; want == 0 || open != want || closed != want || c.Stats().Retransmits == 0 {
			t.Errorf("the socket dropped %d packets; the server counted %d, and %d once closed", want, open, closed)
		}
	})
}
