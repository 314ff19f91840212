package telemetry

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/attribute"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"
	"golang.org/x/net/netutil"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
)

// maxStatusConns bounds the memory that the server's visitors can take.
const maxStatusConns = 64

// A StatusServer serves /metrics, /healthz, /trace and a status page by HTTP.
type StatusServer struct {
	listener net.Listener
	http     http.Server
	served   sync.WaitGroup

	reader   sdkmetric.Reader
	recorder *trace.Recorder
	resource *resource.Resource
	started  time.Time
	health   atomic.Pointer[func(context.Context) error]

	// dumping is held during /trace, which takes memory and much of a core.
	dumping sync.Mutex
}

func listenForStatus(addr string, recorder *trace.Recorder, res *resource.Resource, buckets sdkmetric.Producer) (*StatusServer, error) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	reader, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo(), otelprometheus.WithProducer(buckets))
	if err != nil {
		return nil, err
	}
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("cannot serve the metrics: %w", err)
	}
	s := &StatusServer{listener: l, reader: reader, recorder: recorder, resource: res, started: time.Now()}
	s.SetHealth(func(context.Context) error { return errors.New("starting") })

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", s.serveHealth)
	mux.HandleFunc("GET /trace", s.serveTrace)
	mux.HandleFunc("GET /{$}", s.servePage)
	s.http = http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: time.Minute, MaxHeaderBytes: 64 << 10}
	return s, nil
}

func (s *StatusServer) start() {
	s.served.Go(func() {
		_ = s.http.Serve(netutil.LimitListener(s.listener, maxStatusConns)) // it ends only when it is closed
	})
}

func (s *StatusServer) close() {
	s.http.Close()
	s.served.Wait()
}

// URL returns the address of the status page.
func (s *StatusServer) URL() string { return "http://" + s.listener.Addr().String() + "/" }

// SetHealth says what /healthz asks. An error makes it answer 503 with the
// error's text, as it does until SetHealth is called. A nil check always passes.
func (s *StatusServer) SetHealth(check func(context.Context) error) {
	if check == nil {
		check = func(context.Context) error { return nil }
	}
	s.health.Store(&check)
}

func (s *StatusServer) serveHealth(w http.ResponseWriter, r *http.Request) {
	if err := (*s.health.Load())(r.Context()); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}

// serveTrace writes the recorder's contents in the form of a --trace file.
func (s *StatusServer) serveTrace(w http.ResponseWriter, r *http.Request) {
	if !s.dumping.TryLock() {
		http.Error(w, "another request for the trace is being served", http.StatusTooManyRequests)
		return
	}
	defer s.dumping.Unlock()
	w.Header().Set("Content-Type", "application/jsonl")
	out := bufio.NewWriterSize(w, 64<<10)
	defer out.Flush()
	provider := sdktrace.NewTracerProvider(sdktrace.WithResource(s.resource), sdktrace.WithSampler(sdktrace.AlwaysSample()),
		sdktrace.WithSyncer(NewExporter(forgiving{out})))
	ctx, tracer := r.Context(), spans.Tracer(provider)
	for _, record := range s.recorder.Snapshot() {
		switch {
		case ctx.Err() != nil:
			return
		case record.Call == nil:
			spans.End(ctx, tracer, &record)
		default:
			spans.End(spans.Start(ctx, tracer, record.Call), tracer, &record)
		}
	}
	// An ordinary call has none of the network's figures, so each open connection
	// gets a span with its own.
	if pg, err := s.figures(ctx); err == nil {
		for _, conn := range pg.Conns {
			attrs, _ := conn.attrs.Filter(attribute.NewAllowKeysFilter(semconv.NetworkPeerAddressKey, semconv.NetworkPeerPortKey, semconv.NetworkLocalAddressKey, semconv.NetworkLocalPortKey))
			_, span := tracer.Start(ctx, flight.ConnectionSpan, oteltrace.WithAttributes(attrs.ToSlice()...))
			span.SetAttributes(spans.RoundTripKey.Int64(int64(conn.RoundTrip)))
			for name, n := range conn.Network {
				span.SetAttributes(attribute.Int64(spans.NetworkPrefix+name, n))
			}
			span.End()
		}
	}
}

// A forgiving writer hides errors, so that a visitor who leaves is not warned
// of as a failure to export.
type forgiving struct{ w *bufio.Writer }

func (f forgiving) Write(p []byte) (int, error) {
	_, _ = f.w.Write(p)
	return len(p), nil
}
