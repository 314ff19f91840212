package xprt_test

import (
	"context"
	"log/slog"
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// BenchmarkMemlink measures round trips in which only this library runs. With
// -cpu 1, ns/op is the CPU time of both ends together.
func BenchmarkMemlink(b *testing.B) {
	for _, bc := range []struct {
		name      string
		procedure uint32
		size      int
	}{
		{"null", testprog.Null, 0},
		{"read4K", testprog.Source, 4096},
		{"write4K", testprog.Sink, 4096},
		{"echo4K", testprog.Echo, 4096},
		{"read16K", testprog.Source, 16384},
		{"write16K", testprog.Sink, 16384},
		{"long8K", testprog.Long, 8192},
	} {
		b.Run(bc.name+"/async", func(b *testing.B) { benchAsync(b, bc.procedure, bc.size, 1) })
		b.Run(bc.name+"/depth32", func(b *testing.B) { benchAsync(b, bc.procedure, bc.size, 32) })
		b.Run(bc.name+"/blocking", func(b *testing.B) {
			client, call := benchClient(b), testprog.NewCall(bc.procedure, bc.size)
			b.ReportAllocs()
			for b.Loop() {
				reply, err := client.RoundTrip(b.Context(), call.Prepare(client.NextXID()))
				if err == nil {
					err = call.Check(reply)
				}
				if err != nil {
					b.Fatal(err)
				}
				reply.Release()
			}
		})
	}
}

// benchAsync keeps depth calls in flight, each started by the callback of the last.
func benchAsync(b *testing.B, procedure uint32, size, depth int) {
	client, result := benchClient(b), make(chan error, depth)
	b.ReportAllocs()
	b.ResetTimer()
	for range depth {
		call, left := testprog.NewCall(procedure, size), b.N/depth
		var next func(*xprt.Reply, error)
		next = func(reply *xprt.Reply, err error) {
			if reply != nil {
				err = call.Check(reply)
				reply.Release()
			}
			if err == nil && left > 0 {
				left--
				if err = client.Start(context.Background(), call.Prepare(client.NextXID()), next); err == nil {
					return
				}
			}
			result <- err
		}
		next(nil, nil)
	}
	for range depth {
		if err := <-result; err != nil {
			b.Fatal(err)
		}
	}
}

// BenchmarkTelemetry is BenchmarkMemlink's blocking NULL call with each level of
// telemetry at both ends.
func BenchmarkTelemetry(b *testing.B) {
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	for name, telemetry := range map[string]xprt.Telemetry{
		"none":     {},
		"recorder": {Recorder: trace.NewRecorder(nil), Logger: slog.New(slog.DiscardHandler)},
		"metrics":  {MeterProvider: meters},
		"spans":    {TracerProvider: sdktrace.NewTracerProvider(), Lossless: true},
	} {
		b.Run(name, func(b *testing.B) {
			telemetry.MethodName = testprog.MethodName
			client, call := benchClientOf(b, &testprog.Handler{}, &xprt.Config{Telemetry: telemetry}), testprog.NewCall(testprog.Null, 0)
			b.ReportAllocs()
			for b.Loop() {
				reply, err := client.RoundTrip(context.Background(), call.Prepare(client.NextXID()))
				if err != nil {
					b.Fatal(err)
				}
				reply.Release()
			}
		})
	}
}

func benchClient(b *testing.B) *xprt.Client { return benchClientOf(b, &testprog.Handler{}, nil) }

func benchClientOf(b *testing.B, h xprt.Handler, cfg *xprt.Config) *xprt.Client {
	network := memlink.New()
	l, err := xprt.Listen(b.Context(), network, "127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	server := &xprt.Server{Handler: h, InlineSize: 8192} // so that 16 KiB takes a chunk both ways
	if cfg != nil {
		server.Telemetry = cfg.Telemetry
	}
	go func() { _ = server.Serve(l) }()
	b.Cleanup(func() { server.Close() })
	client, err := xprt.Dial(b.Context(), network, l.Info().LocalAddr.String(), cfg)
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { client.Close() })
	return client
}
