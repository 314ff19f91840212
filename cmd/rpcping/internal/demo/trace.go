package demo

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/telemetry"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/tracecmd"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/traceview"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// traceDemo runs work on a new pair with those settings at both ends, and
// returns the calls that were traced. Their spans take the same way as those of
// --trace and 'rpcping trace'.
func traceDemo(ctx context.Context, e *cli.Env, settings xprt.Telemetry, work func(*xprt.Client) error) ([]traceview.Call, error) {
	var spans bytes.Buffer
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSyncer(telemetry.NewExporter(&spans)), sdktrace.WithSampler(sdktrace.AlwaysSample()))
	settings.TracerProvider, settings.MethodName, settings.Lossless = tracer, cli.MethodName, true
	pair, err := startDemoPair(ctx, e, new(testprog.Handler), settings)
	if err != nil {
		return nil, err
	}
	err = work(pair.client)
	pair.close()
	if err = cmp.Or(err, ctx.Err(), tracer.Shutdown(ctx)); err != nil {
		return nil, e.Explain(err)
	}
	file, err := traceview.Read(ctx, &spans, tracecmd.Limit)
	if err != nil {
		return nil, fmt.Errorf("the calls' trace: %w", err)
	}
	if len(file.Ends) == 0 {
		return nil, errors.New("the calls left no spans")
	}
	return traceview.Join(file.Ends), nil
}

// drawDemoCall traces some calls with chunks, and draws the median one.
func drawDemoCall(ctx context.Context, e *cli.Env) error {
	calls, err := traceDemo(ctx, e, xprt.Telemetry{}, func(c *xprt.Client) error {
		_, err := load.Run(ctx, c, load.Config{Procedure: testprog.Echo, Size: 512 << 10, Count: 15, Verify: true, Timeout: e.Timeout})
		return err
	})
	if err != nil {
		return err
	}
	slower := traceview.Slowest(traceview.BestKnown(calls), len(calls)/2+1)
	e.Printf("\nOne more echo, traced: each wc_ row is a work request, from post to completion.\n\n")
	tracecmd.DrawWaterfall(e.Stdout, slower[len(slower)-1])
	return nil
}

// findSlowDemoCall plants one slow call among many that are not traced, and
// draws what the recorder keeps.
func findSlowDemoCall(ctx context.Context, e *cli.Env) error {
	const threshold, planted = 50 * time.Millisecond, 100 * time.Millisecond
	settings := xprt.Telemetry{TraceOneIn: xprt.TraceNone, Recorder: trace.NewRecorder(&trace.RecorderConfig{Slow: threshold})}
	var made uint64
	kept, err := traceDemo(ctx, e, settings, func(c *xprt.Client) error {
		run := func(cfg load.Config) error {
			cfg.Timeout = e.Timeout
			_, err := load.Run(ctx, c, cfg)
			return err
		}
		if err := run(load.Config{Procedure: testprog.Null, Count: 1}); err != nil { // its reply brings the credits
			return err
		}
		var both errgroup.Group
		both.Go(func() error {
			return run(load.Config{Procedure: testprog.Null, Depth: 32, Async: true, Duration: 2 * planted})
		})
		both.Go(func() error {
			return run(load.Config{Procedure: testprog.Sleep, Size: int(planted.Milliseconds()), Count: 1})
		})
		err := both.Wait()
		made = c.Stats().Calls
		return err
	})
	if err != nil {
		return err
	}
	e.Printf("\nThen %d calls with only the recorder on, one of them planted to take %v.\n", made, planted)
	e.Printf("It kept %s over %v. A post_ row is a request that asked for no completion.\n\n", units.Plural(len(kept), "call"), threshold)
	tracecmd.DrawWaterfall(e.Stdout, traceview.Slowest(kept, 1)[0])
	return nil
}
