package rping

import (
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// Command is 'rpcping rping'.
var Command = &cli.Command{
	Name:    "rping",
	Summary: "Ping at the level of the verbs, as rping and krping do",
	Usage:   []string{"[--listen] ADDR [-c N] [--size BYTES] [--mode MODE]"},
	About: `
Speaks the protocol of librdmacm's rping and the kernel's krping, with no RPC:
the server fetches a text by RDMA Read and returns it by RDMA Write, and the
client checks it. The port is 20049 by default, and rping's own is 7174. Give
both ends the same --mode, --server-inv and --duplex. A server serves one
client and exits, unless it is --persistent.`,
	Examples: []string{
		"rpcping rping --listen 192.0.2.1:7174 --provider roce",
		"rpcping rping 192.0.2.2:7174 --provider roce -c 5",
		"rpcping rping 192.0.2.1 --mode bw --size 64k -c 10000",
	},
	Role:  cli.Connects,
	Setup: setupRping,
}

func setupRping(fs *cli.Flags) cli.RunFunc {
	var cfg Config
	listen := fs.Bool("listen", false, "be the server, on ADDR")
	persistent := fs.Bool("persistent", false, "server: serve one client after another, until Ctrl-C")
	count := fs.Count("count,c", 0, 1, math.MaxInt, "stop after `N` rounds (default: at Ctrl-C); a server of ping or wlat fails on fewer")
	size := fs.Size("size", 64, 1, MaxSize, "`BYTES` in a transfer; a server takes up to this or 64k")
	mode := fs.Choice("mode", "ping", []string{"ping", "rlat", "wlat", "bw", "fr"},
		"`MODE`: ping, rlat (Read latency), wlat (Write latency), bw (Write bandwidth) or fr (registration stress)")
	depth := fs.Count("depth", 64, 1, MaxDepth, "bw and fr: keep `N` requests in flight")
	quiet := fs.BoolP("quiet", "q", false, "print only the first line and the summary")
	fs.BoolVar(&cfg.Fixed, "fixed-mr", false, "register each buffer once, in place of fast registration in each round")
	fs.BoolVar(&cfg.ServerInvalidate, "server-inv", false, "the server invalidates the client's keys, by Send With Invalidate")
	fs.BoolVar(&cfg.ReadInvalidate, "read-inv", false, "server: fetch by Read With Invalidate")
	fs.BoolVar(&cfg.Duplex, "duplex", false, "bw: the server writes too")

	return func(ctx context.Context, e *cli.Env, args []string) error {
		cfg.Mode, cfg.Count, cfg.Size, cfg.Depth, cfg.Timeout = Mode(*mode), *count, *size, *depth, e.Timeout
		if err := cfg.Check(); err != nil {
			return cli.Usagef("%v", err)
		}
		r := &rpinger{Env: e, cfg: cfg, quiet: *quiet}
		if !*listen {
			if *persistent {
				return cli.Usagef("--persistent is for a server; add --listen")
			}
			addr, err := cli.AddrArg(args)
			if err != nil {
				return err
			}
			return r.dial(ctx, addr)
		}
		if *persistent && e.JSON {
			return cli.Usagef("--json describes one run, so it cannot go with --persistent")
		}
		if err := cli.WantArgs(args, "ADDR"); err != nil {
			return err
		}
		addr, err := cli.ParseListenAddr(args[0])
		if err != nil {
			return err
		}
		return r.listen(ctx, addr, *persistent)
	}
}

type rpinger struct {
	*cli.Env
	cfg   Config
	quiet bool
}

func (r *rpinger) dial(ctx context.Context, addr string) error {
	connected, err := r.run(ctx, func(ctx context.Context, cfg Config) (*Result, error) {
		return Dial(ctx, r.Provider, addr, cfg)
	})
	if !connected {
		return cli.DialError(addr, r.Explain(err))
	}
	return err
}

func (r *rpinger) listen(ctx context.Context, addr string, persistent bool) error {
	l, err := r.Provider.Listen(ctx, addr)
	if err != nil {
		return err
	}
	defer l.Close()
	r.Printf("listening on %s over %s\n", l.Info().LocalAddr, cli.DescribeProvider(l.Info()))
	for {
		req, err := l.Accept(ctx)
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		_, err = r.run(ctx, func(ctx context.Context, cfg Config) (*Result, error) { return Serve(ctx, req, cfg) })
		if !persistent {
			return err
		}
		if err != nil {
			r.Warnf("%v", err)
		}
	}
}

// run runs one end of one connection, and reports on it.
func (r *rpinger) run(ctx context.Context, end func(context.Context, Config) (*Result, error)) (connected bool, err error) {
	cfg, before := r.cfg, uint64(0)
	cfg.Connected = func(info verbs.Info) {
		registration := info.Registration
		if cfg.Fixed {
			registration = "fixed"
		}
		r.Printf("RPING %s over %s, mode %s, registration %s\n", info.RemoteAddr, cli.DescribeProvider(info), cfg.Mode, registration)
		before = load.Mallocs()
	}
	if !r.quiet && !r.JSON {
		cfg.Pinged = func(text []byte, took time.Duration) {
			r.Printf("ping data: %s time=%.3f ms\n", terminal.Safe(string(text[:min(len(text), 63)])), units.Millis(took))
		}
	}
	tracer := r.Tracing.TracerProvider.Tracer("github.com/xprtrdma/xprtrdma/cmd/rpcping")
	ctx, span := tracer.Start(ctx, "rping")
	defer span.End()
	if span.IsRecording() {
		cfg.Trace = &trace.Config{TracerProvider: r.Tracing.TracerProvider, Lossless: r.Telemetry.Lossless}
	}
	res, err := end(ctx, cfg)
	if res == nil {
		return false, err
	}
	m := cli.Measurement{Calls: res.Rounds, Bytes: res.Bytes, Mallocs: load.Mallocs() - before, Elapsed: res.Elapsed, Latency: &res.Latency}
	if err != nil {
		m.Calls, m.Errors, err = m.Calls+1, 1, fmt.Errorf("%s: %w", res.Info.RemoteAddr, err)
	}
	if jsonErr := r.summarize(res, m); err == nil {
		err = jsonErr
	}
	return true, err
}

func (r *rpinger) summarize(res *Result, m cli.Measurement) error {
	posted := make(map[string]uint64)
	var counts []string
	for op, n := range res.Posted {
		if n > 0 {
			posted[verbs.Opcode(op).String()] = n
			counts = append(counts, fmt.Sprintf("%d %v", n, verbs.Opcode(op)))
		}
	}
	counts = append(counts, units.Plural(res.RemoteInv, "remote invalidation"), units.Plural(res.Completions, "completion"))
	seconds, h := res.Elapsed.Seconds(), &res.Latency
	r.Printf("\n--- %s rping statistics ---\n", res.Info.RemoteAddr)
	r.Printf("%s in %s, %.0f rounds/s, %s/s\n", units.Plural(res.Rounds, "round"), units.Duration(res.Elapsed),
		units.Ratio(res.Rounds, seconds), units.Bytes(units.Ratio(res.Bytes, seconds)))
	if h.Count() > 0 {
		r.Printf("round min/median/p99/max = %.3f/%.3f/%.3f/%.3f ms\n",
			units.Millis(h.Min()), units.Millis(h.Quantile(0.5)), units.Millis(h.Quantile(0.99)), units.Millis(h.Max()))
	}
	r.Printf("%s\n", strings.Join(counts, ", "))

	stats := xprt.Stats{
		RegMR: res.Posted[verbs.OpRegMR], LocalInv: res.Posted[verbs.OpLocalInv], RemoteInv: res.RemoteInv,
		Completions: res.Completions, Retransmits: res.Info.Retransmits, SocketDrops: res.Info.SocketDrops,
	}
	return r.PrintJSON(struct {
		cli.Report
		Mode   Mode              `json:"mode"`
		Posted map[string]uint64 `json:"posted"`
	}{cli.NewReport(res.Info.Provider.Name(), m, stats), r.cfg.Mode, posted})
}
