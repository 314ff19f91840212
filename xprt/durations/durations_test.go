package durations_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/metric/metricdata/metricdatatest"
	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/durations"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// histograms makes calls of known lengths on two clients, of which one has closed
// by the time of the collection.
func histograms(t *testing.T, buckets *xprt.Durations, opts ...sdkmetric.ManualReaderOption) map[string]metricdata.Metrics {
	found := map[string]metricdata.Metrics{}
	bubble.Test(t, func(t *testing.T) {
		reader, network := sdkmetric.NewManualReader(opts...), memlink.New()
		telemetry := xprt.Telemetry{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)), Durations: buckets, MethodName: testprog.MethodName}
		var delay atomic.Int64
		server := &xprt.Server{Telemetry: telemetry, Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			time.Sleep(time.Duration(delay.Load()))
			new(testprog.Handler).ServeRPC(ctx, req, resp)
		})}
		l, err := xprt.Listen(t.Context(), network, "server:1")
		must(t, err)
		go func() { _ = server.Serve(l) }()
		defer server.Close()
		for _, closes := range []bool{true, false} {
			client, err := xprt.Dial(t.Context(), network, "server:1", &xprt.Config{Telemetry: telemetry})
			must(t, err)
			defer client.Close()
			// The sums of these are exact as floating-point numbers. Two lie on a bucket's bound.
			for i, d := range []time.Duration{0, time.Second / 512, time.Second / 2, time.Second, 4 * time.Second} {
				delay.Store(int64(d))
				call := testprog.NewCall(testprog.Null, 0).Prepare(client.NextXID())
				call.Msg[15] += byte(i % 2) // which makes it another program's
				_, err := client.RoundTrip(t.Context(), call)
				must(t, err)
			}
			if closes {
				client.Close()
			}
		}
		synctest.Wait()
		var collected metricdata.ResourceMetrics
		must(t, reader.Collect(t.Context(), &collected))
		for _, scoped := range collected.ScopeMetrics {
			for _, m := range scoped.Metrics {
				if _, ok := m.Data.(metricdata.Histogram[float64]); !ok {
					continue
				}
				if _, twice := found[m.Name]; twice || scoped.Scope != collected.ScopeMetrics[0].Scope {
					t.Errorf("%s is there twice, or has the scope %v", m.Name, scoped.Scope)
				}
				found[m.Name] = m
			}
		}
	})
	return found
}

func TestBucketsAreWhatTheSDKWouldMake(t *testing.T) {
	buckets := new(xprt.Durations)
	plain, bulk := histograms(t, nil), histograms(t, buckets, sdkmetric.WithProducer(durations.NewProducer(buckets)))
	for _, name := range []string{"rpc.client.call.duration", "rpc.server.call.duration"} {
		metricdatatest.AssertEqual(t, plain[name], bulk[name], metricdatatest.IgnoreTimestamp())
		points := bulk[name].Data.(metricdata.Histogram[float64]).DataPoints
		if len(points) != 2 || !slices.ContainsFunc(points, func(p metricdata.HistogramDataPoint[float64]) bool { return p.Count == 6 && p.Sum == 9 }) {
			t.Errorf("%s has %+v", name, points)
		}
	}
}
