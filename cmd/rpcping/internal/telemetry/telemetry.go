// Package telemetry sets up the OpenTelemetry SDK for a command: a trace file,
// a flight recorder, an HTTP server for metrics, and the exporters that the
// OTEL_* variables ask for. With none of them it sets up nothing, and sends
// nothing anywhere.
package telemetry

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"
	tracenoop "go.opentelemetry.io/otel/trace/noop"

	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/durations"
)

const (
	// closeTimeout bounds the wait for a receiver or a file that takes nothing.
	closeTimeout = 5 * time.Second

	// queueSize replaces the SDK's 2048 spans, which a few milliseconds of calls fill.
	queueSize = 1 << 16
)

// Config says what to set up, beyond what the environment says.
type Config struct {
	Service, Version string

	// TraceFile, unless empty, gets every span, whatever sampler is asked for.
	// With Slow it gets only those that the recorder keeps.
	TraceFile string

	// Slow, unless zero, turns the recorder on with that threshold.
	Slow time.Duration

	// StatusAddr, unless empty, is where to serve the metrics and the status
	// page by HTTP. It turns the recorder on too.
	StatusAddr string

	// Warn is told of each variable that is ignored, of the first failure to
	// export, and of the first to write the trace file. It must be set.
	Warn func(error)
}

// Telemetry holds the providers, which do nothing unless something was asked for.
type Telemetry struct {
	TracerProvider oteltrace.TracerProvider
	MeterProvider  metric.MeterProvider

	// Durations is nil unless the readers collect the durations from it.
	Durations *xprt.Durations

	// TraceOneIn is the part of the sampler that the transport must apply.
	TraceOneIn int

	// Recorder and Status are nil unless they were asked for.
	Recorder *trace.Recorder
	Status   *StatusServer

	resource *resource.Resource
	tracer   *sdktrace.TracerProvider
	meter    *sdkmetric.MeterProvider
	file     *traceFile
	failed   func(error) // warns of the first failure to export
}

// Start sets up what cfg and the environment ask for. Only what cfg asks for can
// fail: a variable that cannot be used gets a warning.
func Start(ctx context.Context, cfg Config) (*Telemetry, error) {
	var once sync.Once
	t := &Telemetry{
		TracerProvider: tracenoop.NewTracerProvider(),
		MeterProvider:  metricnoop.NewMeterProvider(),
		TraceOneIn:     1,
		failed:         func(err error) { once.Do(func() { cfg.Warn(fmt.Errorf("telemetry: %w", err)) }) },
	}
	if cfg.Slow > 0 || cfg.StatusAddr != "" {
		t.Recorder = trace.NewRecorder(&trace.RecorderConfig{Slow: cfg.Slow})
	}
	warned := map[string]bool{} // both signals may stumble on one variable
	warn := func(err error) {
		if !warned[err.Error()] {
			warned[err.Error()] = true
			cfg.Warn(err)
		}
	}
	buckets := new(xprt.Durations)
	producer := durations.NewProducer(buckets)
	exporters, readers := spanExporters(ctx, warn), metricReaders(ctx, producer, warn)
	if len(exporters) == 0 && len(readers) == 0 && cfg.TraceFile == "" && cfg.StatusAddr == "" {
		return t, nil
	}

	otel.SetErrorHandler(otel.ErrorHandlerFunc(t.failed))
	var err error
	t.resource, err = resource.New(ctx, resource.WithService(), resource.WithHost(), resource.WithProcessPID(),
		resource.WithAttributes(semconv.ServiceName(cfg.Service), semconv.ServiceVersion(cfg.Version)), resource.WithFromEnv())
	if err != nil {
		warn(fmt.Errorf("telemetry: %w", err)) // the attributes that did parse are kept
	}
	if err := errors.Join(t.startTraces(cfg, exporters, warn), t.startMetrics(cfg, readers, producer)); err != nil {
		t.Abandon()
		return nil, errors.Join(err, t.Close())
	}
	if t.meter != nil && bucketsSuit() {
		t.Durations = buckets
	}
	return t, nil
}

func (t *Telemetry) startTraces(cfg Config, exporters []sdktrace.SpanExporter, warn func(error)) (err error) {
	var s sampler
	switch {
	case cfg.TraceFile == "" && len(exporters) == 0:
		return nil
	case cfg.TraceFile == "" && cfg.Slow > 0 && getenv("OTEL_TRACES_SAMPLER") == "":
		s.parentBased = true // the SDK's default, every call, would bury the slow ones
	case cfg.TraceFile == "":
		s = samplerFromEnv(warn)
	case cfg.Slow == 0:
		s.ratio = 1
	}
	// The SDK would warn of a sampler that it does not know, though it is given another.
	t.tracer, err = withEnv(map[string]string{"OTEL_TRACES_SAMPLER": ""}, func() (*sdktrace.TracerProvider, error) {
		return sdktrace.NewTracerProvider(sdktrace.WithResource(t.resource), sdktrace.WithSampler(s)), nil
	})
	if err != nil {
		return err
	}
	t.TracerProvider, t.TraceOneIn = t.tracer, s.oneIn()

	var opts []sdktrace.BatchSpanProcessorOption
	if getenv("OTEL_BSP_MAX_QUEUE_SIZE") == "" {
		opts = append(opts, sdktrace.WithMaxQueueSize(queueSize))
	}
	if cfg.TraceFile == "" {
		// The SDK would drop spans without a count. If it blocks instead, the
		// transport's queue drops whole calls, the kept ones last, and counts them.
		opts = append(opts, sdktrace.WithBlocking())
	}
	for _, exporter := range exporters {
		t.tracer.RegisterSpanProcessor(sdktrace.NewBatchSpanProcessor(exporter, opts...))
	}
	if cfg.TraceFile != "" {
		if t.file, err = createTraceFile(cfg.TraceFile, cfg.Warn); err != nil {
			return err
		}
		t.tracer.RegisterSpanProcessor(sdktrace.NewSimpleSpanProcessor(NewExporter(t.file)))
	}
	return nil
}

func (t *Telemetry) startMetrics(cfg Config, readers []sdkmetric.Reader, buckets sdkmetric.Producer) (err error) {
	if cfg.StatusAddr != "" {
		if t.Status, err = listenForStatus(cfg.StatusAddr, t.Recorder, t.resource, buckets); err == nil {
			readers = append(readers, t.Status.reader)
			defer t.Status.start()
		}
	}
	if len(readers) > 0 {
		opts := []sdkmetric.Option{sdkmetric.WithResource(t.resource)}
		for _, reader := range readers {
			opts = append(opts, sdkmetric.WithReader(reader))
		}
		t.meter = sdkmetric.NewMeterProvider(opts...)
		t.MeterProvider = t.meter
	}
	return err
}

// Abandon makes Close leave the trace file as Start found it, if no span has
// been written.
func (t *Telemetry) Abandon() {
	if t.file != nil {
		t.file.abandon()
	}
}

// Close exports what is left. Its error says that the trace file is not whole;
// a receiver's failure is only warned of.
func (t *Telemetry) Close() error {
	if t.Status != nil {
		t.Status.close()
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	var wg sync.WaitGroup
	shutDown := func(what string, f func(context.Context) error) {
		if err := within(ctx, func() error { return f(ctx) }); err != nil {
			t.failed(fmt.Errorf("the last %s were not taken: %w", what, err))
		}
	}
	if t.tracer != nil {
		wg.Go(func() { shutDown("spans", t.tracer.Shutdown) })
	}
	if t.meter != nil {
		wg.Go(func() { shutDown("metrics", t.meter.Shutdown) })
	}
	wg.Wait()
	if t.file == nil {
		return nil
	}
	ctx, cancel = context.WithTimeoutCause(context.Background(), closeTimeout, errors.New("the trace is incomplete: its file takes no more"))
	defer cancel()
	return within(ctx, t.file.Close)
}

// within returns f's error, or gives up on f when ctx ends. A write to a full
// pipe cannot be interrupted, and nor can what waits for it.
func within(ctx context.Context, f func() error) error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
