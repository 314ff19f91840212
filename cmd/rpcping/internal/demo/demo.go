// Package demo is 'rpcping demo', which runs servers and their clients in one process.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/bench"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// Command is 'rpcping demo'.
var Command = &cli.Command{
	Name:    "demo",
	Summary: "Run a server and a client in one process, and draw a call's trace",
	Usage:   []string{""},
	About: `
Starts a server and a client on loopback, over iwarp unless --provider names
another. It moves and checks data through each kind of chunk, serves a directory
by NFS and reads it back, draws the work completions of one call, and lets the
recorder find one slow call among many. It needs no privilege, module or device.`,
	Examples: []string{"rpcping demo", "rpcping demo --provider roce", "rpcping demo --trace demo.json && rpcping trace demo.json"},
	Role:     cli.Connects,
	Setup:    func(*cli.Flags) cli.RunFunc { return runDemo },
}

var demoCases = []bench.Case{
	{Op: "null", Depth: 1},
	{Op: "null", Depth: 32, Async: true},
	{Op: "write", Size: 1 << 20, Depth: 4},
	{Op: "read", Size: 1 << 20, Depth: 4},
	{Op: "echo", Size: 64 << 10, Depth: 4},
	{Op: "long", Size: 64 << 10, Depth: 4},
}

func runDemo(ctx context.Context, e *cli.Env, args []string) (err error) {
	if err := cli.WantArgs(args); err != nil {
		return err
	}
	if e.ProviderName == "auto" {
		if e.Provider, err = provider.New("iwarp", &e.ProviderConfig); err != nil {
			return err
		}
	}
	pair, err := startDemoPair(ctx, e, new(testprog.Handler), e.Telemetry)
	if err != nil {
		return err
	}
	e.Printf("RPC-over-RDMA on %s over %s, with every byte that comes back checked\n\n", pair.addr, e.Provider.Name())
	total, err := pair.moveData(ctx, e)
	pair.close()

	stats := pair.client.Stats()
	stats.Completions += pair.server.Stats().Completions // --trace has both ends' spans
	if err = errors.Join(err, e.PrintJSON(bench.Report(e.Provider.Name(), total, stats))); err != nil || e.JSON {
		return err
	}
	if err := readBackFiles(ctx, e); err != nil {
		return e.Explain(err)
	}
	if err := drawDemoCall(ctx, e); err != nil {
		return err
	}
	return findSlowDemoCall(ctx, e)
}

// A demoPair is a server and its client.
type demoPair struct {
	addr   string
	server *xprt.Server
	client *xprt.Client
	served sync.WaitGroup
}

func startDemoPair(ctx context.Context, e *cli.Env, h xprt.Handler, telemetry xprt.Telemetry) (*demoPair, error) {
	l, err := xprt.Listen(ctx, e.Provider, "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &demoPair{addr: l.Info().LocalAddr.String(), server: e.Server(h)}
	cfg := e.ClientConfig()
	cfg.Telemetry, p.server.Telemetry = telemetry, telemetry
	p.served.Go(func() { _ = p.server.Serve(l) }) // if it fails, so does the dial
	if p.client, _, err = e.Dial(ctx, p.addr, cfg); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

// close returns once both ends have made their last spans. Their errors would
// say only that they are closed.
func (p *demoPair) close() {
	if p.client != nil {
		_ = p.client.Close()
	}
	_ = p.server.Close()
	p.served.Wait()
}

// moveData runs the cases and returns their sum.
func (p *demoPair) moveData(ctx context.Context, e *cli.Env) (*load.Result, error) {
	const row = "%-12s %5v  %-24s %9v %11s %10s"
	e.Printf("%s\n", e.Stdout.Paint(terminal.Bold, fmt.Sprintf(row, "call", "depth", "carried by", "calls/s", "data/s", "median")))
	total := new(load.Result)
	var allocs float64
	for _, b := range demoCases {
		cfg := load.Config{
			Procedure: bench.Procedures[b.Op], Size: b.Size, Depth: b.Depth, Async: b.Async,
			Verify: true, Timeout: e.Timeout, Memory: e.Provider,
		}
		if e.TraceFile != "" && e.Slow == 0 {
			cfg.Count = 50 // keeps the file small
		} else {
			cfg.Duration = 300 * time.Millisecond
		}
		before := p.client.Stats()
		r, err := load.Run(ctx, p.client, cfg)
		total.Calls, total.Errors = total.Calls+r.Calls, total.Errors+r.Errors
		total.Bytes, total.Elapsed = total.Bytes+r.Bytes, total.Elapsed+r.Elapsed
		total.Latency.Merge(&r.Latency)
		allocs += r.AllocsPerCall * float64(r.Calls)
		total.AllocsPerCall = allocs / float64(max(total.Calls, 1))
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return total, fmt.Errorf("%s: %w", b.Op, e.Explain(err))
		}

		name, data := b.Op, "-"
		if b.Size > 0 {
			name, data = name+" "+units.ExactSize(b.Size), units.Bytes(units.Ratio(uint64(r.Bytes), r.Elapsed.Seconds()))
		}
		e.Printf(row+"\n", name, b.Depth, chunksUsed(before, p.client.Stats()),
			int(units.Ratio(uint64(r.Calls), r.Elapsed.Seconds())), data, units.Duration(r.Latency.Quantile(0.5)))
	}
	return total, nil
}

// chunksUsed names the kinds of chunk that were offered between two snapshots.
func chunksUsed(before, after xprt.Stats) string {
	var kinds []string
	for _, kind := range []struct {
		name string
		used bool
	}{
		{"long call", after.LongCalls > before.LongCalls},
		{"Read chunk", after.ReadChunks > before.ReadChunks},
		{"Write chunk", after.WriteChunks > before.WriteChunks},
		{"Reply chunk", after.ReplyChunks > before.ReplyChunks},
	} {
		if kind.used {
			kinds = append(kinds, kind.name)
		}
	}
	return cmp.Or(strings.Join(kinds, ", "), "inline")
}
