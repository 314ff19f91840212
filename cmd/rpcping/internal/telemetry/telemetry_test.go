package telemetry

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	oteltrace "go.opentelemetry.io/otel/trace"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/trace"
)

func TestMain(m *testing.M) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "OTEL_") {
			os.Unsetenv(name)
		}
	}
	goleak.VerifyTestMain(m)
}

// setenv takes NAME=VALUE pairs without their OTEL_.
func setenv(t *testing.T, settings string) {
	for setting := range strings.FieldsSeq(settings) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv("OTEL_"+name, value)
	}
}

// A journal collects strings from several goroutines.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *journal) add(s string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, s)
}

func (j *journal) count(part string) (n int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, line := range j.lines {
		if strings.Contains(line, part) {
			n++
		}
	}
	return n
}

func start(t *testing.T, file string) (*Telemetry, *journal) {
	t.Helper()
	warnings := new(journal)
	tel, err := Start(t.Context(), Config{Service: "the-service", TraceFile: file, Warn: func(err error) { warnings.add(err.Error()) }})
	if err != nil {
		t.Fatal(err)
	}
	return tel, warnings
}

func emit(tel *Telemetry, spans int) {
	for range spans {
		_, span := tel.TracerProvider.Tracer("test").Start(context.Background(), "the-span")
		span.End()
	}
	counter, _ := tel.MeterProvider.Meter("test").Int64Counter("the.counter")
	counter.Add(context.Background(), 1)
}

func TestNothingUnlessAsked(t *testing.T) {
	tel, _ := start(t, "")
	if tel.tracer != nil || tel.meter != nil || tel.Close() != nil {
		t.Error("the SDK was set up")
	}
}

// This reads the variables and exports nothing.
func TestExportersThatAreAskedFor(t *testing.T) {
	const endpoint = "EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1 "
	for _, tc := range []struct{ settings, want, warning string }{
		{"EXPORTER_OTLP_PROTOCOL=grpc SERVICE_NAME=x", "", ""},
		{"EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1:1", "", ""},
		{endpoint + "SDK_DISABLED=TRUE", "", ""},
		{endpoint + "METRICS_EXPORTER=none", "", ""},
		{endpoint, "otlp http/protobuf", ""},
		{"METRICS_EXPORTER=Console,OTLP,console", "console otlp http/protobuf", ""},
		{endpoint + "EXPORTER_OTLP_PROTOCOL=http/protobuf EXPORTER_OTLP_METRICS_PROTOCOL=GRPC", "otlp grpc", ""},
		{"EXPORTER_OTLP_ENDPOINT=127.0.0.1:1", "", "OTEL_EXPORTER_OTLP_ENDPOINT is not"},
		{endpoint + "EXPORTER_OTLP_METRICS_ENDPOINT=http://:1", "", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT is not"},
		{endpoint + "EXPORTER_OTLP_PROTOCOL=http/json", "otlp http/protobuf", "using http/protobuf"},
		{"METRICS_EXPORTER=smoke,console", "console", `ignoring "smoke"`},
	} {
		t.Run(tc.settings, func(t *testing.T) {
			setenv(t, tc.settings)
			var got []string
			var warning string
			for _, env := range signal("METRICS").exporters([]string{"otlp", "console"}, func(err error) { warning += err.Error() }) {
				got = append(got, strings.Fields(env["OTEL_METRICS_EXPORTER"]+" "+env["OTEL_EXPORTER_OTLP_PROTOCOL"])...)
			}
			if strings.Join(got, " ") != tc.want || !strings.Contains(warning, tc.warning) || tc.warning == "" && warning != "" {
				t.Errorf("got %q and the warning %q", got, warning)
			}
		})
	}
}

func TestSamplerFromEnv(t *testing.T) {
	for settings, want := range map[string]struct {
		oneIn  int
		warned bool
	}{
		"":                                      {1, false},
		"TRACES_SAMPLER=parentbased_always_off": {-1, false},
		"TRACES_SAMPLER=traceidratio":           {1, false},
		"TRACES_SAMPLER=parentbased_traceidratio TRACES_SAMPLER_ARG=1e-5": {100_000, false},
		"TRACES_SAMPLER=traceidratio TRACES_SAMPLER_ARG=1e-300":           {math.MaxInt32, false},
		"TRACES_SAMPLER=traceidratio TRACES_SAMPLER_ARG=NaN":              {1, true},
		"TRACES_SAMPLER=traceidratio TRACES_SAMPLER_ARG=10":               {1, true},
		"TRACES_SAMPLER=xray": {1, true},
	} {
		t.Run(settings, func(t *testing.T) {
			setenv(t, settings)
			warned := false
			if got := samplerFromEnv(func(error) { warned = true }); got.oneIn() != want.oneIn || warned != want.warned {
				t.Errorf("got %+v; warned: %v", got, warned)
			}
		})
	}
}

func TestSamplerTakesTheRestOfItsRatioAndEveryKeptCall(t *testing.T) {
	takes := func(s sampler, attrs ...attribute.KeyValue) bool {
		return s.takes(sdktrace.SamplingParameters{Attributes: attrs}, oteltrace.SpanContext{})
	}
	for ratio, want := range map[float64]int{0: 0, 0.01: 10_000, 0.4: 8000, 0.75: 7500} {
		s, n := sampler{ratio: ratio}, 0
		for xid := range 10_000 {
			if takes(s, trace.XIDKey.Int(xid)) {
				n++
			}
			if !takes(s, trace.XIDKey.Int(xid), trace.KeptKey.String("slow")) {
				t.Fatalf("%v: a kept call was dropped", ratio)
			}
		}
		if n < want*97/100 || n > want*103/100 {
			t.Errorf("%v: it took %d of the 10,000 that it was offered", ratio, n)
		}
	}
}

func TestSamplerTakesItsRatioOfFileOperations(t *testing.T) {
	taken := map[string]int{}
	for range 10_000 {
		for _, name := range []string{"WriteFile", flight.ConnectionSpan} {
			if (sampler{ratio: 0.6}).takes(sdktrace.SamplingParameters{Name: name}, oteltrace.SpanContext{}) {
				taken[name]++
			}
		}
	}
	if n := taken["WriteFile"]; n < 5000 || n > 7000 || taken[flight.ConnectionSpan] != 10_000 {
		t.Errorf("of 10,000 each it took %v", taken)
	}
}

func TestTraceFileHasEverySpan(t *testing.T) {
	setenv(t, "TRACES_SAMPLER=always_off SDK_DISABLED=true")
	name := filepath.Join(t.TempDir(), "trace.json")
	for _, spans := range []int{3000, 1, 0} { // each replaces a longer file
		tel, _ := start(t, name)
		emit(tel, spans)
		if err := tel.Close(); err != nil || tel.TraceOneIn != 1 {
			t.Fatal(tel.TraceOneIn, err)
		}
		text, _ := os.ReadFile(name)
		for line := range bytes.Lines(text) {
			var span struct{ Name string }
			if err := json.Unmarshal(line, &span); err != nil || span.Name != "the-span" {
				t.Fatalf("%s: %v", line, err)
			}
		}
		if got := bytes.Count(text, []byte("\n")); got != spans {
			t.Errorf("%d lines for %d spans", got, spans)
		}
	}
}

func TestWriteErrorIsReported(t *testing.T) {
	tel, warnings := start(t, filepath.Join(t.TempDir(), "trace.json"))
	tel.file.f.Close()
	emit(tel, 2000)
	if err := tel.Close(); err == nil || warnings.count("tracing has stopped") != 1 {
		t.Errorf("%v, after the warnings %q", err, warnings.lines)
	}
}

func TestOTLP(t *testing.T) {
	receivers := map[string]func(*testing.T, *journal) string{
		"http/protobuf": func(t *testing.T, got *journal) string {
			s := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				got.add(string(body))
			}))
			t.Cleanup(s.Close)
			return s.URL
		},
		"grpc": func(t *testing.T, got *journal) string {
			l, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				t.Fatal(err)
			}
			s := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
				var request emptypb.Empty
				if err := stream.RecvMsg(&request); err != nil {
					return err
				}
				got.add(string(request.ProtoReflect().GetUnknown()))
				return stream.SendMsg(new(emptypb.Empty))
			}))
			go func() { _ = s.Serve(l) }()
			t.Cleanup(s.Stop)
			return l.Addr().String()
		},
	}
	receivers["http/json"] = receivers["http/protobuf"]
	for protocol, receive := range receivers {
		t.Run(protocol, func(t *testing.T) {
			got := new(journal)
			setenv(t, "EXPORTER_OTLP_INSECURE=true TRACES_SAMPLER=traceidratio TRACES_SAMPLER_ARG=0.01 EXPORTER_OTLP_PROTOCOL="+protocol+" EXPORTER_OTLP_ENDPOINT="+receive(t, got))
			tel, warnings := start(t, "")
			emit(tel, 1)
			asJSON := strings.Count(protocol, "json") // which only the spans can be, so the metrics get a warning
			if err := tel.Close(); err != nil || warnings.count("") != asJSON || tel.TraceOneIn != 100 {
				t.Errorf("one in %d, %v, %q", tel.TraceOneIn, err, warnings.lines)
			}
			if got.count("the-span") != 1 || got.count("the.counter") != 1 || got.count("the-service") != 2 ||
				got.count("service.instance.id") != 2 || got.count(`"resourceSpans"`) != asJSON {
				t.Errorf("received %q", got.lines)
			}
		})
	}
}

func TestSlowAloneSamplesNothing(t *testing.T) {
	s := httptest.NewServer(http.NotFoundHandler())
	defer s.Close()
	for sampler, want := range map[string]int{"": -1, "always_on": 1} {
		setenv(t, "EXPORTER_OTLP_TRACES_ENDPOINT="+s.URL+" TRACES_SAMPLER="+sampler)
		tel, err := Start(t.Context(), Config{Slow: 1, Warn: func(err error) { t.Error(err) }})
		if err != nil || tel.TraceOneIn != want || tel.Recorder == nil || tel.Close() != nil {
			t.Errorf("with the sampler %q: %+v, %v", sampler, tel, err)
		}
	}
}

func TestRefusingReceiverIsWarnedOfOnce(t *testing.T) {
	s := httptest.NewServer(http.NotFoundHandler())
	defer s.Close()
	setenv(t, "EXPORTER_OTLP_ENDPOINT="+s.URL)
	tel, warnings := start(t, "")
	emit(tel, 1)
	if err := tel.Close(); err != nil || warnings.count("") != 1 || warnings.count("404") != 1 {
		t.Errorf("%v, %q", err, warnings.lines)
	}
}

func TestPrometheusFromTheEnvironment(t *testing.T) {
	host := loopback.Addr().String()
	setenv(t, "METRICS_EXPORTER=prometheus EXPORTER_PROMETHEUS_PORT=19464 EXPORTER_PROMETHEUS_HOST="+host)
	tel, warnings := start(t, "")
	defer tel.Close()
	emit(tel, 0)
	if _, body := get(t, "http://"+host+":19464/metrics"); !strings.Contains(body, "the_counter_total") {
		t.Errorf("%s, after the warnings %q", body, warnings.lines)
	}
}

func get(t *testing.T, url string) (status int, body string) {
	t.Helper()
	resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		t.Fatal(err)
	}
	return resp.StatusCode, string(text)
}

func TestStatusServer(t *testing.T) {
	tel, err := Start(t.Context(), Config{StatusAddr: "127.0.0.1:0", Warn: func(err error) { t.Error(err) }})
	if err != nil {
		t.Fatal(err)
	}
	defer tel.Close()
	url := tel.Status.URL()
	if status, _ := get(t, url+"healthz"); status != http.StatusServiceUnavailable {
		t.Errorf("%d before the server is ready", status)
	}
	tel.Status.SetHealth(nil)
	if status, body := get(t, url+"healthz"); status != http.StatusOK || body != "ok\n" {
		t.Errorf("%d %s", status, body)
	}

	tel.Status.SetHealth(func(context.Context) error { return errors.New("<i>frozen") })
	hung := trace.Record{Conn: &trace.Conn{Server: "<b>:1"}, Call: &trace.Call{XID: 0xabc, Method: "<u>", Start: trace.Time(flight.Now()), WaitingFor: trace.ForCredit}}
	defer (*flight.Ring[trace.Record, trace.Completion])(tel.Recorder).Watch(func() []trace.Record { return []trace.Record{hung} })()
	_, page := get(t, url)
	for _, want := range []string{"&lt;i&gt;frozen", "&lt;b&gt;:1", "&lt;u&gt;", "0x00000abc", ">credit", "</html>"} {
		if !strings.Contains(page, want) {
			t.Errorf("the page lacks %q:\n%s", want, page)
		}
	}
	if _, body := get(t, url+"trace"); !strings.Contains(body, `{"rpcrdma.waiting_for":"credit"}`) {
		t.Errorf("the trace is %s", body)
	}
	if _, err := Start(t.Context(), Config{StatusAddr: tel.Status.listener.Addr().String()}); err == nil {
		t.Error("a second server took the address")
	}
}

// Start changes settings of the whole process, which commands that start together must not
// race on or leave changed.
func TestStartsTogether(t *testing.T) {
	t.Setenv("OTEL_TRACES_SAMPLER", "always_on")
	var wg sync.WaitGroup
	for range 8 {
		file := filepath.Join(t.TempDir(), "trace")
		wg.Go(func() {
			tel, err := Start(t.Context(), Config{TraceFile: file, Warn: func(err error) { t.Error(err) }})
			if err == nil {
				err = tel.Close()
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if got := os.Getenv("OTEL_TRACES_SAMPLER"); got != "always_on" {
		t.Errorf("OTEL_TRACES_SAMPLER is left as %q", got)
	}
}
