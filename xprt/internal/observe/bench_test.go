package observe_test

import (
	"log/slog"
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
)

// BenchmarkCost makes calls at depth 32 on iwarp, with each level of telemetry at
// both ends. Nothing polls, so with -cpu 1 the instructions of two runs of
// different lengths give the cost of a call.
func BenchmarkCost(b *testing.B) {
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	recorder, logger := trace.NewRecorder(nil), slog.New(slog.DiscardHandler)
	levels := map[string]xprt.Telemetry{
		"none":     {},
		"recorder": {Recorder: recorder, Logger: logger},
		"metrics":  {MeterProvider: meters, Durations: new(xprt.Durations)},
		"plain":    {MeterProvider: meters},
		"all": {
			Recorder: recorder, Logger: logger, MeterProvider: meters, Durations: new(xprt.Durations),
			TracerProvider: sdktrace.NewTracerProvider(), TraceOneIn: 1000, OperationName: nfsbind.OperationName,
		},
	}
	for name, cfg := range map[string]load.Config{
		"async":    {Async: true},
		"blocking": {},
		"chunks":   {Async: true, Procedure: testprog.Source, Size: 16 << 10},
	} {
		for level, telemetry := range levels {
			b.Run(name+"/"+level, func(b *testing.B) {
				telemetry.MethodName = testprog.MethodName
				provider := iwarp.New(&iwarp.Config{NoPolling: true})
				l, err := xprt.Listen(b.Context(), provider, "127.0.0.1:0")
				check(b, err)
				server := &xprt.Server{Handler: new(testprog.Handler), Telemetry: telemetry}
				go func() { _ = server.Serve(l) }()
				defer server.Close()
				client, err := xprt.Dial(b.Context(), provider, l.Info().LocalAddr.String(), &xprt.Config{Telemetry: telemetry})
				check(b, err)
				defer client.Close()
				cfg.Depth, cfg.Count = 32, int64(b.N)
				b.ReportAllocs()
				b.ResetTimer()
				_, err = load.Run(b.Context(), client, cfg)
				check(b, err)
			})
		}
	}
}
