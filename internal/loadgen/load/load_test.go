package load

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// connect serves the test program. after runs on the nth call's response, and
// served counts the calls.
func connect(t *testing.T, after func(ctx context.Context, n int64, resp *xprt.Response)) (client *xprt.Client, served *atomic.Int64) {
	t.Helper()
	network, served := memlink.New(), new(atomic.Int64)
	l, err := xprt.Listen(t.Context(), network, "server:0")
	if err != nil {
		t.Fatal(err)
	}
	var program testprog.Handler
	server := &xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		program.ServeRPC(ctx, req, resp)
		if n := served.Add(1); after != nil {
			after(ctx, n, resp)
		}
	})}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	if client, err = xprt.Dial(t.Context(), network, l.Info().LocalAddr.String(), nil); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client, served
}

func bothWays(t *testing.T, test func(t *testing.T, async bool)) {
	t.Run("blocking", func(t *testing.T) { test(t, false) })
	t.Run("async", func(t *testing.T) { test(t, true) })
}

func TestCountIsTheTotal(t *testing.T) {
	bothWays(t, func(t *testing.T, async bool) {
		for procedure, bytes := range map[uint32]int64{testprog.Null: 0, testprog.Echo: 2, testprog.Sink: 1, testprog.Source: 1, testprog.Long: 2} {
			for _, count := range []int64{3, 201} {
				client, served := connect(t, nil)
				r, err := Run(t.Context(), client, Config{Procedure: procedure, Size: 9001, Depth: 8, Count: count, Async: async, Verify: true, Memory: memlink.New()})
				if err != nil {
					t.Fatal(err)
				}
				got := fmt.Sprint(r.Calls, served.Load(), r.Latency.Count(), r.Errors, r.Bytes)
				if want := fmt.Sprint(count, count, count, 0, count*bytes*9001); got != want || r.Elapsed < r.Latency.Max() {
					t.Errorf("procedure %d: calls, served, timed, errors and bytes are %s in %v, want %s", procedure, got, r.Elapsed, want)
				}
			}
		}
	})
}

func TestWarmupIsNotCounted(t *testing.T) {
	bothWays(t, func(t *testing.T, async bool) {
		client, served := connect(t, nil)
		r, err := Run(t.Context(), client, Config{Depth: 2, Async: async, Warmup: time.Millisecond, Duration: 20 * time.Millisecond})
		if err != nil || r.Calls > served.Load() || r.Elapsed < 20*time.Millisecond {
			t.Errorf("%d of %d calls in %v: %v", r.Calls, served.Load(), r.Elapsed, err)
		}

		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		client, _ = connect(t, func(_ context.Context, n int64, _ *xprt.Response) {
			if n == 100 {
				cancel()
			}
		})
		if r, err = Run(ctx, client, Config{Async: async, Warmup: time.Hour, Duration: time.Hour}); err != nil || r.Calls != 0 || r.Elapsed != 0 {
			t.Errorf("a run that ended in its warm-up counted %d calls in %v: %v", r.Calls, r.Elapsed, err)
		}
	})
}

func TestWrongAnswersAreCounted(t *testing.T) {
	bothWays(t, func(t *testing.T, async bool) {
		client, _ := connect(t, func(_ context.Context, n int64, resp *xprt.Response) {
			if n%10 == 0 {
				resp.Msg[rpcmsg.MinReplyLen+3]++
			}
		})
		r, err := Run(t.Context(), client, Config{Procedure: testprog.Sink, Size: 8, Depth: 4, Count: 50, Async: async})
		if !errors.Is(err, testprog.ErrWrong) || r.Calls != 50 || r.Errors != 5 || r.Bytes != 45*8 {
			t.Errorf("%d calls, %d errors, %d bytes: %v", r.Calls, r.Errors, r.Bytes, err)
		}
	})
}

func TestSilenceEndsTheLoad(t *testing.T) {
	bothWays(t, func(t *testing.T, async bool) {
		client, _ := connect(t, func(ctx context.Context, _ int64, _ *xprt.Response) { <-ctx.Done() })
		r, err := Run(t.Context(), client, Config{Count: 1 << 40, Timeout: 10 * time.Millisecond, Async: async})
		if !errors.Is(err, context.DeadlineExceeded) || r.Errors != 1 || r.Calls != 1 {
			t.Errorf("%d calls, %d errors: %v", r.Calls, r.Errors, err)
		}
	})
}

func TestCancellingIsNoFailure(t *testing.T) {
	bothWays(t, func(t *testing.T, async bool) {
		client, _ := connect(t, func(ctx context.Context, n int64, _ *xprt.Response) {
			if n > 200 {
				<-ctx.Done()
			}
		})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		r, err := Run(ctx, client, Config{Depth: 2, Async: async, Progress: func(r *Result) {
			if r.Calls > 0 {
				cancel()
			}
		}})
		if err != nil || r.Errors != 0 || r.Calls == 0 || r.Calls > 200 {
			t.Errorf("%d calls, %d errors: %v", r.Calls, r.Errors, err)
		}
	})
}

func TestBadConfigs(t *testing.T) {
	for _, cfg := range []Config{
		{Procedure: 6}, {Size: -1}, {Depth: MaxDepth + 1}, {Count: 1, Duration: 1},
		{Procedure: testprog.Source, Size: 16 << 20, Depth: 257},
	} {
		if r, err := Run(t.Context(), nil, cfg); r != nil || err == nil {
			t.Errorf("%+v was accepted", cfg)
		}
	}
}

func TestCallsDoNotAllocate(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	bothWays(t, func(t *testing.T, async bool) {
		client, _ := connect(t, nil)
		r, err := Run(t.Context(), client, Config{Procedure: testprog.Echo, Size: 9000, Depth: 4, Count: 10000, Async: async, Verify: true, Timeout: time.Minute})
		if err != nil || r.AllocsPerCall > 0.1 { // the pools fill during the run
			t.Errorf("%v allocations for each call: %v", r.AllocsPerCall, err)
		}
	})
}

func TestOperationsTakeThePlaceOfCalls(t *testing.T) {
	var callers, ran atomic.Int64
	failure := errors.New("the disk is full")
	cfg := Config{Depth: 4, Count: 100, NewOperation: func() Operation {
		callers.Add(1)
		return func(context.Context) error {
			if ran.Add(1) > 100 {
				return failure
			}
			return nil
		}
	}}
	if r, err := Run(t.Context(), nil, cfg); err != nil || r.Calls != 100 || ran.Load() != 100 || callers.Load() != 4 {
		t.Errorf("%d callers ran %d: %v", callers.Load(), ran.Load(), err)
	}
	if r, err := Run(t.Context(), nil, cfg); err != failure || r.Calls > 4 {
		t.Errorf("%d operations were tried after a failure: %v", r.Calls, err)
	}
	cfg.Async = true
	if r, err := Run(t.Context(), nil, cfg); r != nil || err == nil {
		t.Error("operations were taken as asynchronous")
	}
}

func TestCallsOfTheCallersOwn(t *testing.T) {
	bothWays(t, func(t *testing.T, async bool) {
		client, served := connect(t, nil)
		echo := func() Call { return testprog.NewCall(testprog.Echo, 100) }
		r, err := Run(t.Context(), client, Config{NewCall: echo, Depth: 2, Count: 10, Async: async})
		if err != nil || r.Calls != 10 || served.Load() != 10 || client.Stats().BytesReceived < 1000 {
			t.Errorf("%d were served, with %+v: %v", served.Load(), client.Stats(), err)
		}
	})
}
