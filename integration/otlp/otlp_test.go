//go:build lab

// Package otlp checks that a run against knfsd reaches the OpenTelemetry
// Collector's receiver, and that its trace joins knfsd's own.
package otlp

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/pcommon"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	tracenoop "go.opentelemetry.io/otel/trace/noop"
	"go.uber.org/zap"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
)

func TestMain(m *testing.M) { lab.Main(m) }

// A collector keeps what the receiver passes on.
type collector struct {
	mu       sync.Mutex
	services map[string]bool
	spans    []ptrace.Span
	metrics  map[string]pmetric.Metric // the latest of each
}

func (*collector) Capabilities() consumer.Capabilities { return consumer.Capabilities{} }

func (*collector) GetExtensions() map[component.ID]component.Component { return nil }

func (c *collector) ConsumeTraces(_ context.Context, traces ptrace.Traces) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := ptrace.NewTraces()
	traces.CopyTo(kept)
	for _, resource := range kept.ResourceSpans().All() {
		c.services[text(resource.Resource().Attributes(), "service.name")] = true
		for _, scope := range resource.ScopeSpans().All() {
			for _, span := range scope.Spans().All() {
				c.spans = append(c.spans, span)
			}
		}
	}
	return nil
}

func (c *collector) ConsumeMetrics(_ context.Context, metrics pmetric.Metrics) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := pmetric.NewMetrics()
	metrics.CopyTo(kept)
	for _, resource := range kept.ResourceMetrics().All() {
		c.services[text(resource.Resource().Attributes(), "service.name")] = true
		for _, scope := range resource.ScopeMetrics().All() {
			for _, metric := range scope.Metrics().All() {
				c.metrics[metric.Name()] = metric
			}
		}
	}
	return nil
}

func text(attributes pcommon.Map, key string) string {
	if value, ok := attributes.Get(key); ok {
		return value.AsString()
	}
	return ""
}

// total is the sum of a counter's points, or of a histogram's counts.
func (c *collector) total(t *testing.T, name string) (n int) {
	metric, ok := c.metrics[name]
	switch {
	case !ok:
		t.Errorf("the metric %s did not arrive", name)
	case metric.Type() == pmetric.MetricTypeHistogram:
		for _, point := range metric.Histogram().DataPoints().All() {
			n += int(point.Count())
		}
	default:
		for _, point := range metric.Sum().DataPoints().All() {
			n += int(point.IntValue())
		}
	}
	return n
}

// startCollector receives by "grpc" or "http".
func startCollector(t *testing.T, protocol string) (c *collector, url string) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	c = &collector{services: map[string]bool{}, metrics: map[string]pmetric.Metric{}}
	addr := netip.AddrPortFrom(loopback.Addr(), 4318).String() // in the lab's own namespace
	factory := otlpreceiver.NewFactory()
	cfg := factory.CreateDefaultConfig()
	check(confmap.NewFromStringMap(map[string]any{"protocols::" + protocol + "::endpoint": addr}).Unmarshal(cfg))
	settings := receiver.Settings{ID: component.NewID(factory.Type())}
	settings.Logger, settings.TracerProvider, settings.MeterProvider = zap.NewNop(), tracenoop.NewTracerProvider(), metricnoop.NewMeterProvider()
	settings.Resource = pcommon.NewResource()

	_, err := factory.CreateTraces(t.Context(), settings, cfg, c)
	check(err)
	r, err := factory.CreateMetrics(t.Context(), settings, cfg, c) // one receiver serves both
	check(err)
	check(r.Start(t.Context(), c))
	t.Cleanup(func() { check(r.Shutdown(context.Background())) })
	return c, "http://" + addr
}

type report struct {
	Stats struct {
		Completions int
		RegMR       int `json:"reg_mr"`
	}
}

// put copies 4 MiB to knfsd, and returns rpcping's report.
func put(t *testing.T, g *lab.Guest, env []string, flags ...string) (r report) {
	file := filepath.Join(lab.TempDir(t), "data")
	if err := os.WriteFile(file, testprog.Pattern(4<<20), 0o644); err != nil {
		t.Fatal(err)
	}
	cmd := lab.Command(lab.Build(t, "cmd/rpcping"),
		append([]string{"nfs", "put", file, g.Addr + ":/export/otlp", "--provider", g.Provider, "--vers", "3", "--json"}, flags...)...)
	cmd.Env = env
	if out := lab.StartCommand(t, cmd).Success(t); json.Unmarshal([]byte(out), &r) != nil {
		t.Fatalf("rpcping printed more than its report:\n%s", out)
	}
	return r
}

func TestSpansAndMetricsArrive(t *testing.T) {
	g := lab.RXE(t)
	for protocol, setting := range map[string]string{"http": "http/protobuf", "grpc": "grpc"} {
		t.Run(protocol, func(t *testing.T) {
			c, url := startCollector(t, protocol)
			r := put(t, g, []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + url, "OTEL_EXPORTER_OTLP_PROTOCOL=" + setting, "OTEL_SERVICE_NAME=copier"})
			c.mu.Lock()
			defer c.mu.Unlock()

			names, byID := map[string]int{}, map[pcommon.SpanID]ptrace.Span{}
			for _, s := range c.spans {
				names[s.Name()]++
				byID[s.SpanID()] = s
			}
			var calls, completions int
			for _, s := range c.spans {
				if text(s.Attributes(), "onc_rpc.xid") != "" && s.Kind() == ptrace.SpanKindClient {
					calls++
				}
				if !strings.HasPrefix(s.Name(), "wc_") {
					continue
				}
				completions++
				_, hasParent := byID[s.ParentSpanID()]
				if a := s.Attributes(); !hasParent || text(a, "rdma.cq.id") == "" || text(a, "rdma.completion.id") == "" || text(a, "rdma.wc.status") == "" {
					t.Errorf("%s has the attributes %v; parent found: %v", s.Name(), a.AsRaw(), hasParent)
				}
			}
			t.Logf("%d metrics, and the spans %v", len(c.metrics), names)
			if names["nfs3/WRITE"] < 4 || names["wc_fastreg"] != r.Stats.RegMR || len(c.services) != 1 || !c.services["copier"] {
				t.Errorf("%d registrations, but the spans %v from %v", r.Stats.RegMR, names, c.services)
			}
			if counted := c.total(t, "rdma.completions"); completions != r.Stats.Completions || counted != completions {
				t.Errorf("%d completions, %d spans and a metric of %d", r.Stats.Completions, completions, counted)
			}
			if counted, timed := c.total(t, "rpcrdma.calls"), c.total(t, "rpc.client.call.duration"); counted != calls || timed != calls {
				t.Errorf("%d calls have spans, %d were counted and %d timed", calls, counted, timed)
			}
			if n := c.total(t, "rpcrdma.io"); n < 4<<20 {
				t.Errorf("the metric counts %d bytes", n)
			}
		})
	}
}

func TestTraceJoinsKnfsd(t *testing.T) {
	g, dir := lab.RXE(t), lab.TempDir(t)
	ours, theirs := filepath.Join(dir, "put.json"), filepath.Join(dir, "knfsd.txt")
	trace := g.Trace(t, "rpcrdma:*")
	put(t, g, []string{}, "--trace", ours)
	served := 0
	for _, e := range trace.Stop(t) {
		if e.Name == "svcrdma_decode_rqst" {
			served++
		}
	}
	if err := os.WriteFile(theirs, []byte(trace.Text), 0o644); err != nil {
		t.Fatal(err)
	}
	out := lab.Run(t, lab.Build(t, "cmd/rpcping"), "trace", ours, theirs)
	t.Log(out)
	if !strings.Contains(out, fmt.Sprintf("\n%d calls seen at both ends\n", served)) || !strings.Contains(out, "wc_read") {
		t.Errorf("not all of knfsd's %d calls were joined, or the slowest shows no Read", served)
	}
}
