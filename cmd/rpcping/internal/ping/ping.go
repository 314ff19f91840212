// Package ping is rpcping's default command, which sends NULL calls and prints their times.
package ping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/histogram"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// Command is 'rpcping ADDR'.
var Command = &cli.Command{
	Name:    "ping",
	Summary: "Test, measure and bridge ONC RPC and NFS over RDMA",
	Usage:   []string{"ADDR [-c N] [-i DURATION] [--prog N] [--vers N]"},
	About: `
Sends NULL calls over RPC-over-RDMA and prints their round-trip times. ADDR is
HOST[:PORT], with IPv6 in brackets and port 20049 by default.`,
	Examples: []string{
		"rpcping demo",
		"rpcping nfs1 -c 5",
		"rpcping 2001:db8::2 --provider roce --vers 4 -i 0.2",
		"rpcping nfs put big.bin nfs1:/export/big.bin --trace put.json",
	},
	Role:  cli.Connects,
	Setup: setupPing,
}

// A pinger sends one NULL call at a time.
type pinger struct {
	*cli.Env
	program, version uint32
	count            int // 0 for no end
	interval         time.Duration
	quiet            bool
	kerberos         *cli.Kerberos

	peer    string
	result  cli.Measurement
	lastErr error

	// For the status line.
	calls, failures atomic.Uint64
	sent            atomic.Int64 // when the call in flight began, since epoch; 0 if there is none
	epoch           time.Time
}

func setupPing(fs *cli.Flags) cli.RunFunc {
	count := fs.Count("count,c", 0, 1, math.MaxInt, "stop after `N` calls (default: at Ctrl-C)")
	interval := fs.Duration("interval,i", time.Second, 0, "start a call every `DURATION`, such as 0.2 or 200ms")
	quiet := fs.BoolP("quiet", "q", false, "print only the first line and the summary")
	version := fs.Count("vers", 0, 0, math.MaxInt32, "version `N` of the program (default: its usual one, 3 for NFS)")
	kerberos := cli.DeclareKerberos(fs, cli.Connects)
	prog := fs.Program("prog", "the program: a number `N`, or a name such as nfs, nfsacl or test")

	return func(ctx context.Context, e *cli.Env, args []string) error {
		if len(args) == 0 {
			return cli.Usagef("give an address to ping, or a command: %s", strings.Join(e.CommandNames(), ", "))
		}
		hint := cli.Suggest(args[0], e.CommandNames())
		if len(args) > 1 && !strings.ContainsAny(args[0], ".:") && hint != "" {
			return cli.Usagef("unknown command %q%s", args[0], hint)
		}
		addr, err := cli.AddrArg(args)
		if err != nil {
			return err
		}
		p := &pinger{Env: e, program: *prog, version: uint32(*version), count: *count, interval: *interval, quiet: *quiet, kerberos: kerberos}
		if !fs.Given("vers") {
			p.version = cmp.Or(cli.UsualVersion(*prog), 3)
		}
		err = p.run(ctx, addr)
		if _, ok := errors.AsType[*net.DNSError](err); ok {
			return fmt.Errorf("%w%s", err, hint)
		}
		return err
	}
}

func (p *pinger) run(ctx context.Context, addr string) error {
	c, info, err := p.Dial(ctx, addr, nil)
	if err != nil {
		return err
	}
	name := addr
	if p.peer = info.Verbs.RemoteAddr.String(); p.peer != addr {
		name += " (" + p.peer + ")"
	}
	p.Printf("RPCPING %s %s version %d over %s\n", name, cli.ProgramName(p.program), p.version, info.Verbs.Provider.Name())
	if note := info.Verbs.Note; note != "" {
		p.Printf("%s\n", p.Stdout.Paint(terminal.Dim, "("+cli.OneLine(note)+")"))
	}

	p.result.Latency = new(histogram.Histogram)
	before := load.Mallocs()
	p.epoch = time.Now()
	stopProgress := p.Stderr.ShowProgress(p.progress)
	calls, done := p.kerberos.Protect(c, addr)
	p.loop(ctx, calls)
	p.result.Elapsed, p.result.Mallocs = time.Since(p.epoch), load.Mallocs()-before
	p.result.Calls, p.result.Errors = p.calls.Load(), p.failures.Load()
	stopProgress()
	done()
	_ = c.Close() // the calls have ended, so nothing is left to fail

	p.summarize(addr, c.Stats())
	if err := p.PrintJSON(cli.NewReport(info.Verbs.Provider.Name(), p.result, c.Stats())); err != nil {
		return err
	}
	if p.result.Errors > 0 {
		return cli.ErrReported
	}
	return nil
}

func (p *pinger) loop(ctx context.Context, c xprt.RoundTripper) {
	client := oncrpc.NewClient(c, p.program, p.version, &oncrpc.Config{Timeout: p.Timeout})
	pause := time.NewTimer(0)
	defer pause.Stop()
	for seq := 1; ; seq++ {
		start := time.Now()
		p.sent.Store(int64(max(start.Sub(p.epoch), 1)))
		err := client.Call(ctx, 0, nil, nil)
		took := time.Since(start)
		p.sent.Store(0)
		if err != nil && ctx.Err() != nil {
			// Ctrl-C cannot be timed to miss a call, so one that it cuts off
			// fails only if the server was silent for long or throughout.
			if seq > 1 && took < time.Second {
				return
			}
			err = fmt.Errorf("interrupted after %s with no reply", units.Duration(took))
		}
		p.record(seq, took, err)
		if seq == p.count || ctx.Err() != nil {
			return
		}
		if wait := p.interval - time.Since(start); wait > 0 {
			pause.Reset(wait)
			select {
			case <-pause.C:
			case <-ctx.Done():
				return
			}
		}
	}
}

func (p *pinger) record(seq int, took time.Duration, err error) {
	p.calls.Add(1)
	if err == nil {
		p.result.Latency.Add(took)
		if !p.quiet && !p.JSON {
			p.Printf("reply from %s: seq=%d time=%.3f ms\n", p.peer, seq, units.Millis(took))
		}
		return
	}
	p.failures.Add(1)
	if !p.quiet || p.lastErr == nil || p.lastErr.Error() != err.Error() {
		p.Warnf("%s: seq=%d: %v", p.peer, seq, p.Explain(err))
	}
	p.lastErr = err
}

// progress says what the lines do not: that a reply is overdue, or under -q the count.
func (p *pinger) progress() string {
	if sent := time.Duration(p.sent.Load()); sent > 0 && time.Since(p.epoch)-sent > time.Second {
		return fmt.Sprintf("seq=%d: no reply yet, %.0f s", p.calls.Load()+1, (time.Since(p.epoch) - sent).Seconds())
	}
	if p.quiet {
		return fmt.Sprintf("%s, %d failed", units.Plural(p.calls.Load(), "call"), p.failures.Load())
	}
	return ""
}

func (p *pinger) summarize(addr string, stats xprt.Stats) {
	r, h := p.result, p.result.Latency
	p.Printf("\n--- %s rpcping statistics ---\n", addr)
	p.Printf("%s, %d succeeded, %.4g%% failed, ", units.Plural(r.Calls, "call"), r.Calls-r.Errors, 100*units.Ratio(r.Errors, float64(r.Calls)))
	if stats.Reconnects > 0 {
		p.Printf("%s, ", units.Plural(stats.Reconnects, "reconnect"))
	}
	p.Printf("time %dms\n", r.Elapsed.Milliseconds())
	if h.Count() > 0 {
		p.Printf("rtt min/avg/max/mdev = %.3f/%.3f/%.3f/%.3f ms\n", units.Millis(h.Min()), units.Millis(h.Mean()), units.Millis(h.Max()), units.Millis(h.StdDev()))
	}
	if h.Count() >= 10 {
		p.PrintHistogram(h)
	}
}
