// Package bench is 'rpcping bench', which puts load on the test program.
package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/xprt"
)

const benchWarmup = 200 * time.Millisecond

// Procedures has the procedure of each --op.
var Procedures = map[string]uint32{
	"null": testprog.Null, "read": testprog.Source, "write": testprog.Sink, "echo": testprog.Echo, "long": testprog.Long,
}

// Command is 'rpcping bench'.
var Command = &cli.Command{
	Name:    "bench",
	Summary: "Measure rate and latency against 'rpcping serve'",
	Usage:   []string{"ADDR --op null|read|write|echo|long [--size BYTES] [--depth N]\n      [--conns N] [--async] [-c N | --duration D] [--verify]"},
	About: `
Puts load on the test program that 'rpcping serve' provides.

  null   no payload
  read   the server returns --size bytes, by Write chunk if they are many
  write  the server takes them, by Read chunk, and returns only their length
  echo   both at once; bytes count in each direction
  long   as echo, but inside the messages: a long call and a Reply chunk

A wrong answer is counted and the run goes on. A call with no answer ends it.`,
	Examples: []string{
		"rpcping bench server1 --op null --depth 32 --async",
		"rpcping bench server1 --op read --size 1MiB --depth 4 --duration 10",
		"rpcping bench server1 --op echo --size 64k -c 1000 --verify --trace client.json",
	},
	Role:  cli.Connects,
	Setup: setupBench,
}

// A Case is what a run does, as --json reports it.
type Case struct {
	Op    string `json:"op"`
	Size  int    `json:"size"`
	Depth int    `json:"depth"`
	Conns int    `json:"conns"`
	Async bool   `json:"async"`
}

func setupBench(fs *cli.Flags) cli.RunFunc {
	op := fs.Choice("op", "null", []string{"null", "read", "write", "echo", "long"}, "the `OP`: null, read, write, echo or long")
	size := fs.Size("size", 4096, 0, math.MaxInt, "`BYTES` of payload in a call; null ignores it")
	depth := fs.Count("depth", 1, 1, 4096, "keep `N` calls in flight for each connection")
	conns := fs.Count("conns", 1, 1, 1024, "use `N` connections")
	async := fs.Bool("async", false, "start each call from the last one's completion, not from a goroutine that blocks")
	count := fs.Count("count,c", 0, 1, math.MaxInt, "make `N` calls in all")
	duration := fs.Duration("duration", 3*time.Second, time.Microsecond, "run for this `DURATION`, after 0.2 s of warm-up (default 3s, without -c)")
	verify := fs.Bool("verify", false, "check every byte that comes back, not only lengths")
	kerberos := cli.DeclareKerberos(fs, cli.Connects)
	maxMessage := fs.Size("max-message", cli.DefaultMessage, 2*cli.HeaderRoom, 1<<30, "the longest call or reply in `BYTES` (default 16 MiB + 64 KiB)")

	return func(ctx context.Context, e *cli.Env, args []string) error {
		addr, err := cli.AddrArg(args)
		if err != nil {
			return err
		}
		if *op == "null" {
			*size = 0
		}
		cfg := load.Config{
			Procedure: Procedures[*op], Size: *size, Verify: *verify, Depth: *depth * *conns, Async: *async,
			Count: int64(*count), Timeout: e.Timeout,
		}
		switch {
		case *size > *maxMessage-cli.HeaderRoom:
			return cli.Usagef("--size %s is over the limit of %s; to go past it, raise --max-message here and on the server",
				units.ExactSize(*size), units.ExactSize(*maxMessage-cli.HeaderRoom))
		case *async && kerberos.Asked():
			return cli.Usagef("--async does not go with Kerberos, whose calls block")
		case *count == 0:
			cfg.Duration, cfg.Warmup = *duration, benchWarmup
		case fs.Given("duration"):
			return cli.Usagef("give -c or --duration, not both")
		}
		if err := cfg.Validate(); err != nil {
			return cli.Usagef("%w", err)
		}
		clientCfg := e.ClientConfig()
		clientCfg.Connections, clientCfg.MaxMessage = *conns, *maxMessage
		if clientCfg.Credits == 0 && *depth > 128 {
			clientCfg.Credits = *depth
		}
		return Case{*op, *size, *depth, *conns, *async}.run(ctx, e, addr, kerberos, clientCfg, cfg)
	}
}

func (b Case) run(ctx context.Context, e *cli.Env, addr string, kerberos *cli.Kerberos, clientCfg *xprt.Config, cfg load.Config) error {
	c, info, err := e.Dial(ctx, addr, clientCfg)
	if err != nil {
		return err
	}
	e.Printf("BENCH %s over %s\n%s\n", addr, cli.DescribeProvider(info.Verbs), b)
	cfg.Memory = info.Verbs.Provider
	if e.Stderr.Live {
		cfg.Progress = func(r *load.Result) { e.Stderr.SetStatus(benchProgress(&cfg, r)) }
	}
	calls, done := kerberos.Protect(c, addr)
	result, callErr := load.Run(ctx, calls, cfg)
	done()
	e.Stderr.SetStatus("")
	_ = c.Close() // the calls have ended, so nothing is left to fail

	r := Report(info.Verbs.Provider.Name(), result, c.Stats())
	printBenchSummary(e, r, result)
	err = e.PrintJSON(struct {
		cli.Report
		Case
	}{r, b})
	switch {
	case callErr != nil:
		return fmt.Errorf("%s: %d of %s failed; the first: %w", addr, result.Errors, units.Plural(result.Calls, "call"), e.Explain(callErr))
	case result.Calls == 0 && ctx.Err() != nil:
		return errors.New("interrupted before any call was counted")
	}
	return err
}

func (b Case) String() string {
	s := b.Op
	if b.Op != "null" {
		size := units.ExactSize(b.Size)
		if !strings.HasSuffix(size, "B") {
			size = units.Plural(b.Size, "byte")
		}
		s += " of " + size
	}
	s += fmt.Sprintf(", depth %d, %s", b.Depth, units.Plural(b.Conns, "connection"))
	if b.Async {
		return s + ", async"
	}
	return s + ", blocking"
}

// Report returns the part of --json that describes a load.
func Report(provider string, r *load.Result, stats xprt.Stats) cli.Report {
	report := cli.NewReport(provider, cli.Measurement{
		Calls: uint64(r.Calls), Errors: uint64(r.Errors), Bytes: uint64(r.Bytes), Elapsed: r.Elapsed, Latency: &r.Latency,
	}, stats)
	report.AllocsPerCall = r.AllocsPerCall
	return report
}

func loadRates(r *load.Result) string {
	s := fmt.Sprintf("%.0f calls/s", units.Ratio(uint64(r.Calls), r.Elapsed.Seconds()))
	if r.Bytes > 0 {
		s += ", " + units.Bytes(units.Ratio(uint64(r.Bytes), r.Elapsed.Seconds())) + "/s"
	}
	return s
}

func benchProgress(cfg *load.Config, r *load.Result) string {
	if r.Calls == 0 {
		return "waiting for the first replies"
	}
	done := float64(r.Calls) / float64(max(cfg.Count, 1))
	if cfg.Count == 0 {
		done = r.Elapsed.Seconds() / cfg.Duration.Seconds()
	}
	return fmt.Sprintf("%3.0f%%  %s, p99 %s, %d failed", 100*min(done, 1), loadRates(r), units.Duration(r.Latency.Quantile(0.99)), r.Errors)
}

func printBenchSummary(e *cli.Env, r cli.Report, result *load.Result) {
	row := func(name, format string, a ...any) { e.Printf("%-8s %s\n", name, fmt.Sprintf(format, a...)) }
	h, s := &result.Latency, r.Stats
	e.Printf("\n")
	row("calls", "%d in %s, %d failed, %.2f allocations each", r.Calls, units.Duration(result.Elapsed), r.Errors, r.AllocsPerCall)
	if h.Count() == 0 {
		return
	}
	row("rate", "%s", e.Stdout.Paint(terminal.Bold, loadRates(result)))
	row("latency", "min %s, p50 %s, p99 %s, max %s",
		units.Duration(h.Min()), units.Duration(h.Quantile(0.5)), units.Duration(h.Quantile(0.99)), units.Duration(h.Max()))
	e.PrintHistogram(h)
	row("verbs", "%s, %d REG_MR, %d LOCAL_INV, %d invalidated remotely", units.Plural(s.Completions, "completion"), s.RegMR, s.LocalInv, s.RemoteInv)
	if s.CreditWait > 0.1*h.Mean().Seconds()*float64(r.Calls) {
		row("credits", "%s waited for one; see --credits, here and on the server", units.Plural(s.CreditWaits, "call"))
	}
	if s.Reconnects+s.Retransmits+s.SocketDrops > 0 {
		row("network", "%s, %s, %s", units.Plural(s.Reconnects, "reconnect"), units.Plural(s.Retransmits, "retransmit"), units.Plural(s.SocketDrops, "socket drop"))
	}
}
