package nfs_test

import (
	"io"
	"slices"
	"testing"

	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func TestSpansOfFileOperations(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		recorder := tracetest.NewSpanRecorder()
		tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
		cfg := nfs.Config{TraceNames: true}
		cfg.Transport.Telemetry.TracerProvider = tracer
		r := start(t, version, faults{Before: always("WRITE", nfstest.NoSpace)})
		r.SetFile("f", nfstest.Noise(10*block))
		fsys := r.mount(t, cfg)

		ctx, job := tracer.Tracer("test").Start(t.Context(), "job")
		f, err := fsys.Open(ctx, "f")
		must(t, err)
		must(t, errOf(io.Copy(io.Discard, f)))
		must(t, f.Close())
		wantText(t, fsys.WriteFile(ctx, "g", []byte("data"), 0o644), "no space")
		must(t, fsys.Close())

		inTrace, byName := 0, map[string]sdktrace.ReadOnlySpan{}
		for _, span := range recorder.Ended() {
			if span.SpanContext().TraceID() == job.SpanContext().TraceID() {
				inTrace++
				byName[span.Name()] = span
			}
		}
		for name, path := range map[string]string{"Open": "f", "WriteTo": "f", "WriteFile": "g"} {
			span := byName[name]
			if span == nil || !slices.Contains(span.Attributes(), semconv.FilePathKey.String(path)) || (span.Status().Code == codes.Error) != (name == "WriteFile") {
				t.Fatalf("the span of %s is %+v", name, span)
			}
		}
		if want := 3 + r.Calls("READ") + r.Calls("WRITE"); inTrace < want {
			t.Errorf("the caller's trace has %d spans; want the %d of its operations, READs and WRITEs", inTrace, want)
		}
	})
}
