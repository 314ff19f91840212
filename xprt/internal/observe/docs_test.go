package observe_test

import (
	"context"
	"errors"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	oteltrace "go.opentelemetry.io/otel/trace"
	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// exercise makes calls with every kind of chunk, cancels one, and dials by TCP
// too. It calls collect while the connections are open.
func exercise(t *testing.T, telemetry xprt.Telemetry, collect func()) {
	network := memlink.New()
	l, err := xprt.Listen(t.Context(), network, "server:0")
	check(t, err)
	doomed, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	server := &xprt.Server{Telemetry: telemetry, Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		if slices.Contains(req.WriteChunks, 1<<16) {
			cancel()
			<-ctx.Done()
		}
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})}
	go func() { _ = server.Serve(l) }()
	defer server.Close()
	client, err := xprt.Dial(t.Context(), network, l.Info().LocalAddr.String(), &xprt.Config{Telemetry: telemetry})
	check(t, err)
	defer client.Close()

	for procedure := uint32(testprog.Null); procedure <= testprog.Long; procedure++ {
		_, err := load.Run(t.Context(), client, load.Config{Procedure: procedure, Size: 9000, Count: 1})
		check(t, err)
	}
	if _, err := client.RoundTrip(doomed, testprog.NewCall(testprog.Source, 1<<16).Prepare(client.NextXID())); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}

	near, far := net.Pipe()
	defer far.Close()
	overTCP, err := xprt.DialTCP(t.Context(), func(context.Context, string) (net.Conn, error) { return near, nil }, "server:1", &xprt.Config{Telemetry: telemetry})
	check(t, err)
	defer overTCP.Close()
	collect()
}

type set map[string]bool

func (s set) addKeys(attributes []attribute.KeyValue) {
	for _, a := range attributes {
		s[string(a.Key)] = true
	}
}

// addMatches adds the form's group, wherever it matches in the library's source.
func (s set) addMatches(t *testing.T, form string) {
	for _, dir := range []string{".", "../..", "../../../trace", "../../../internal/flight", "../../../internal/spans", "../../drc"} {
		paths, err := filepath.Glob(dir + "/*.go")
		check(t, err)
		for _, path := range slices.DeleteFunc(paths, func(p string) bool { return strings.HasSuffix(p, "_test.go") }) {
			source, err := os.ReadFile(path)
			check(t, err)
			for _, m := range regexp.MustCompile(form).FindAllSubmatch(source, -1) {
				s[string(m[1])] = true
			}
		}
	}
}

// TestDocsListWhatIsEmitted compares the tables of docs/tracing.md with a real
// run, and with the source for what a run does not reach.
func TestDocsListWhatIsEmitted(t *testing.T) {
	recorder, reader := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader()
	var collected metricdata.ResourceMetrics
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
	drc.New(new(testprog.Handler), &drc.Config{MeterProvider: meters})
	exercise(t, xprt.Telemetry{
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder), sdktrace.WithSampler(sdktrace.AlwaysSample())),
		MeterProvider:  meters,
		MethodName:     testprog.MethodName,
		OperationName:  func([]byte) string { return "OP" },
	}, func() { check(t, reader.Collect(t.Context(), &collected)) })
	spans, attributes, metrics, messages, errorTypes := set{}, set{}, set{}, set{}, set{}
	for _, s := range recorder.Ended() {
		if attributes.addKeys(s.Attributes()); s.SpanKind() == oteltrace.SpanKindInternal {
			spans[s.Name()] = true
		}
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		var kind string
		switch data := m.Data.(type) {
		case metricdata.Histogram[float64]:
			kind = "histogram"
			for _, p := range data.DataPoints {
				attributes.addKeys(p.Attributes.ToSlice())
			}
		case metricdata.Sum[int64]:
			kind = map[bool]string{true: "counter", false: "level"}[data.IsMonotonic]
			for _, p := range data.DataPoints {
				attributes.addKeys(p.Attributes.ToSlice())
			}
		}
		metrics[m.Name+" | "+kind+" | "+m.Unit] = true
	}
	// Whether these have points depends on the network.
	metrics["rpcrdma.connection.network | counter | {packet}"], metrics["rpcrdma.connection.round_trip | level | ns"] = true, true
	spans.addMatches(t, `"(wc_\w+)"`)
	attributes.addMatches(t, `attribute\.Key\("(.+?)"\)`)
	messages.addMatches(t, `\.Log\((?:slog\.Level\w+|level), "(.+?)"`)
	errorTypes.addMatches(t, `(?m)^\t\{[\w.]+, "(\w+)"\},$`)

	text, err := os.ReadFile("../../../docs/tracing.md")
	check(t, err)
	for heading, emitted := range map[string]set{"Spans": spans, "Attributes": attributes, "Metrics": metrics, "Log": messages} {
		_, section, _ := strings.Cut(string(text), "\n## "+heading+"\n")
		section, _, _ = strings.Cut(section, "\n## ")
		for line := range strings.Lines(section) {
			if !strings.HasPrefix(line, "| `") {
				continue
			}
			cells := strings.Split(strings.ReplaceAll(line, "`", ""), " | ")
			for name := range strings.SplitSeq(cells[0][len("| "):], ", ") {
				if heading == "Metrics" {
					name += " | " + cells[1] + " | " + cells[2]
				}
				if !emitted[name] {
					t.Errorf("%s: the docs list %q, which the code lacks", heading, name)
				}
				delete(emitted, name)
			}
		}
		if len(emitted) > 0 {
			t.Errorf("%s: the docs lack %q", heading, slices.Sorted(maps.Keys(emitted)))
		}
	}
	row := regexp.MustCompile("(?m)^\\| `error.type` .*").Find(text)
	for name := range errorTypes {
		if !strings.Contains(string(row), "`"+name+"`") {
			t.Errorf("the docs lack the error.type %q", name)
		}
	}
	if len(errorTypes) == 0 {
		t.Error("no error.type was found in the source")
	}
}
