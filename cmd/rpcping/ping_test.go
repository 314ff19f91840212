package main

import (
	"context"
	"encoding/json"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// closedAddr is an address on which a server has just stopped listening.
func closedAddr(t *testing.T) string {
	addr, stop := startServe(t, "--provider", "iwarp")
	stop()
	return addr
}

func TestPing(t *testing.T) {
	addr, _ := startServe(t, "--provider", "iwarp")
	res := rpcping(t, "-c", "2", addr, "-i", "1ms", "--provider", "iwarp")
	form := strings.NewReplacer("ADDR", regexp.QuoteMeta(addr), "MS", `\d+\.\d{3}`).Replace(`^RPCPING ADDR nfs version 3 over iwarp
reply from ADDR: seq=1 time=MS ms
reply from ADDR: seq=2 time=MS ms

--- ADDR rpcping statistics ---
2 calls, 2 succeeded, 0% failed, time \d+ms
rtt min/avg/max/mdev = MS/MS/MS/MS ms
$`)
	if res.want(t, cli.ExitOK); !regexp.MustCompile(form).MatchString(res.stdout) {
		t.Errorf("got\n%s", res.stdout)
	}
}

func TestPingJSONAndTrace(t *testing.T) {
	addr, _ := startServe(t, "--provider", "iwarp")
	trace := filepath.Join(t.TempDir(), "trace.json")
	res := rpcping(t, addr, "-c", "20", "-i", "0", "--provider", "iwarp", "--json", "--trace", trace)
	res.want(t, cli.ExitOK, `"provider":"iwarp"`, `"calls":20,`, `"errors":0,`, `"seconds":`, `"calls_per_s":`, `"bytes_per_s":0,`, `"allocs_per_call":`,
		`"latency_us":{"min":`, `"p50":`, `"p99":`, `"max":`, `"stats":{"reg_mr":0,"local_inv":0,"remote_inv":0,"completions":`, `"reconnects":0`)
	var r cli.Report
	if err := json.Unmarshal([]byte(res.stdout), &r); err != nil {
		t.Fatal(err)
	}
	if l := r.Latency; l.Min <= 0 || l.Min > l.P50 || l.P50 > l.P99 || l.P99 > l.Max || r.CallsPerS != 20/r.Seconds {
		t.Errorf("%+v", r)
	}
	if spans := completionSpans(t, trace); spans != r.Stats.Completions || spans < 40 {
		t.Errorf("%d spans for %d completions", spans, r.Stats.Completions)
	}
}

func TestPingRefused(t *testing.T) {
	addr := nfstest.Start(t, iwarp.New(nil), loopback.Addr(), nfstest.Faults{Only: 3}).Addr.String()
	res := rpcping(t, addr, "-c", "2", "-i", "0", "--provider", "iwarp", "--vers", "4")
	if res.want(t, cli.ExitFailed, "seq=2: the server has only version 3"); !strings.Contains(res.stdout, "2 calls, 0 succeeded, 100% failed") {
		t.Errorf("got\n%s", res.stdout)
	}
	rpcping(t, addr, "-c", "1", "--provider", "iwarp", "--prog", "mount").want(t, cli.ExitFailed, "PROG_UNAVAIL")
}

func TestPingClosedPort(t *testing.T) {
	addr := closedAddr(t)
	res := rpcping(t, addr, "--provider", "iwarp", "--json")
	if res.want(t, cli.ExitFailed, "refused"); strings.Count(res.stderr, addr) != 1 || strings.Count(res.stderr, "\n") != 1 || res.stdout != "" {
		t.Errorf("%+v", res)
	}
}

func TestPingReconnects(t *testing.T) {
	var calls atomic.Int32
	s := new(xprt.Server)
	addr := serveAltered(t, s, func(ctx context.Context, _ *xprt.Response) {
		if calls.Add(1) == 2 {
			s.Conns()[0].Close()
			<-ctx.Done()
		}
	})
	rpcping(t, addr, "-c", "3", "-i", "0", "--provider", "iwarp").want(t, cli.ExitOK, "3 succeeded", "1 reconnect,")
}

func TestPingInterrupted(t *testing.T) {
	for _, answers := range []int32{0, 3} {
		ctx, interrupt := context.WithCancel(t.Context())
		var calls atomic.Int32
		addr := serveAltered(t, new(xprt.Server), func(ctx context.Context, _ *xprt.Response) {
			if calls.Add(1) > answers {
				interrupt()
				<-ctx.Done()
			}
		})
		res := rpcpingContext(ctx, addr, "-i", "0", "--provider", "iwarp")
		// On a stalled machine the last call counts as failed.
		if !strings.Contains(res.stdout, string('0'+answers)+" succeeded") || (res.status == cli.ExitOK) != strings.Contains(res.stdout, " 0% failed") {
			t.Errorf("after %d replies: %+v", answers, res)
		}
		if answers == 0 {
			res.want(t, cli.ExitFailed, "with no reply")
		}
	}
}

func TestPortInUse(t *testing.T) {
	addr, _ := startServe(t, "--provider", "iwarp")
	res := rpcping(t, "serve", "--listen", addr, "--provider", "iwarp")
	if res.want(t, cli.ExitFailed, "cannot listen on "+addr); strings.Count(res.stderr, addr) != 1 {
		t.Error(res.stderr)
	}
}
