package main

import (
	"context"
	"encoding/json"
	"net/netip"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// benchJSON runs a bench that must succeed, over iwarp unless the flags say otherwise.
func benchJSON(t *testing.T, addr string, flags ...string) cli.Report {
	t.Helper()
	res := rpcping(t, append([]string{"bench", "--provider", "iwarp", "--json", addr}, flags...)...)
	var r cli.Report
	if err := json.Unmarshal([]byte(res.stdout), &r); err != nil || res.status != cli.ExitOK || res.stderr != "" {
		t.Fatalf("bench %v: %+v: %v", flags, res, err)
	}
	return r
}

// serveAltered serves the test program over iwarp, and lets alter change each response.
func serveAltered(t *testing.T, s *xprt.Server, alter func(context.Context, *xprt.Response)) string {
	t.Helper()
	l, err := xprt.Listen(t.Context(), iwarp.New(nil), netip.AddrPortFrom(loopback.Addr(), 0).String())
	if err != nil {
		t.Fatal(err)
	}
	s.Handler = xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		new(testprog.Handler).ServeRPC(ctx, req, resp)
		alter(ctx, resp)
	})
	go func() { _ = s.Serve(l) }()
	t.Cleanup(func() { s.Close() })
	return l.Info().LocalAddr.String()
}

func TestBenchEveryOp(t *testing.T) {
	slow(t)
	for _, provider := range []string{"iwarp", "roce"} {
		if provider == "roce" && runtime.GOOS != "linux" {
			continue
		}
		addr, _ := startServe(t, "--provider", provider)
		for op, directions := range map[string]int{"null": 0, "read": 1, "write": 1, "echo": 2, "long": 2} {
			for size, extra := range map[int][]string{0: nil, 33001: {"--async", "--depth", "64"}, 70001: {"--conns", "2", "--depth", "2"}} {
				r := benchJSON(t, addr, append(extra, "--provider", provider, "--op", op, "--size", strconv.Itoa(size), "-c", "70", "--verify")...)
				moved := int(r.BytesPerS*r.Seconds + 0.5)
				chunks := uint64(70 * directions * min(size, 1))
				if r.Provider != provider || r.Calls != 70 || r.Errors != 0 || moved != 70*directions*size ||
					r.Stats.RegMR != chunks || r.Stats.LocalInv+r.Stats.RemoteInv != chunks {
					t.Errorf("%s, %s of %d: %+v", provider, op, size, r)
				}
			}
		}
	}
}

func TestBenchForADuration(t *testing.T) {
	slow(t)
	addr, _ := startServe(t, "--provider", "iwarp")
	r := benchJSON(t, addr, "--op", "null", "--size", "1G", "--duration", "500ms")
	l := r.Latency
	if r.Seconds < 0.5 || r.Calls == 0 || r.BytesPerS != 0 || l.Min <= 0 || !slices.IsSorted([]float64{l.Min, l.P50, l.P99, l.Max}) {
		t.Errorf("%+v", r)
	}
}

func TestBenchTracesEachCompletion(t *testing.T) {
	addr, _ := startServe(t, "--provider", "iwarp")
	path := filepath.Join(t.TempDir(), "client.json")
	r := benchJSON(t, addr, "--op", "echo", "--size", "32k", "-c", "100", "--depth", "8", "--async", "--trace", path)
	if spans := completionSpans(t, path); spans != r.Stats.Completions || spans < 500 {
		t.Errorf("%d spans for %d completions", spans, r.Stats.Completions)
	}
}

func TestBenchVerifyFindsAWrongByte(t *testing.T) {
	var calls atomic.Int32
	addr := serveAltered(t, new(xprt.Server), func(_ context.Context, resp *xprt.Response) {
		if p := &resp.Payloads[0]; calls.Add(1)%5 == 3 {
			p.Data = slices.Clone(p.Data)
			p.Data[77]++
		}
	})
	for _, op := range []string{"read", "echo", "long"} {
		for _, size := range []string{"78", "100k"} {
			benchJSON(t, addr, "--op", op, "--size", size, "-c", "5")
			res := rpcping(t, "bench", addr, "--provider", "iwarp", "--op", op, "--size", size, "-c", "5", "--verify", "--json")
			if res.status != cli.ExitFailed || !strings.Contains(res.stderr, "byte 77 of") || !strings.Contains(res.stdout, `"calls":5,"errors":1,`) {
				t.Errorf("%s of %s: %+v", op, size, res)
			}
		}
	}
}

func TestBenchSummarizesOnInterrupt(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	var calls atomic.Int32
	addr := serveAltered(t, new(xprt.Server), func(ctx context.Context, _ *xprt.Response) {
		if calls.Add(1) > 10 {
			interrupt()
			<-ctx.Done()
		}
	})
	res := rpcpingContext(ctx, "bench", addr, "--provider", "iwarp", "-c", "1000")
	if res.status != cli.ExitOK || !strings.Contains(res.stdout, "calls    10 in ") || strings.ContainsAny(res.stdout+res.stderr, "\x1b\r") {
		t.Errorf("%+v", res)
	}
}

func TestBenchTimesOut(t *testing.T) {
	slow(t)
	addr := serveAltered(t, new(xprt.Server), func(ctx context.Context, _ *xprt.Response) { <-ctx.Done() })
	res := rpcping(t, "bench", addr, "--provider", "iwarp", "-c", "1000", "--timeout", "0.5")
	if res.status != cli.ExitFailed || !strings.Contains(res.stderr, addr) || strings.Count(res.stderr, "\n") != 1 {
		t.Errorf("%+v", res)
	}
}

func TestBenchUsage(t *testing.T) {
	for flags, want := range map[string]string{
		"--op copy":                            "must be one of",
		"-c 1 --duration 1":                    "not both",
		"--op read --size 17M":                 "limit of 16 MiB",
		"--op read --size 16M --depth 1000":    "lower the size or the depth",
		"--op null --depth 4096 --conns 1024":  "too many",
		"--op null --depth 0":                  "at least 1",
		"--op write --size -1 --max-message 1": "--size",
	} {
		res := rpcping(t, append([]string{"bench", loopback.Addr().String()}, strings.Fields(flags)...)...)
		if res.status != cli.ExitUsage || !strings.Contains(res.stderr, want) || res.stdout != "" {
			t.Errorf("%s: %+v", flags, res)
		}
	}
}

// BenchmarkProfile is the load from which 'make pgo' takes the profile that guides the compiler.
func BenchmarkProfile(b *testing.B) {
	for _, provider := range []string{"iwarp", "roce", "shm"} {
		for _, recorder := range []string{"", "--slow 1s"} {
			common := strings.Fields("--no-polling --provider " + provider + " " + recorder)
			addr, stop := startServe(b, common...)
			for _, load := range []string{"null", "null --async", "read --size 4k --async", "write --size 4k", "echo --size 40k --async"} {
				res := rpcpingContext(b.Context(), append(strings.Fields("bench "+addr+" --depth 32 --duration 500ms --op "+load), common...)...)
				if res.status != cli.ExitOK {
					b.Fatalf("%+v", res)
				}
			}
			stop()
		}
	}
}
