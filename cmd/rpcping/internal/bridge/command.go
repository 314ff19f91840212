package bridge

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// Command is 'rpcping bridge'.
var Command = &cli.Command{
	Name:    "bridge",
	Summary: "Put RDMA in front of a TCP server, or TCP in front of an RDMA one",
	Usage: []string{
		"--listen rdma://[ADDR] [--listen tcp://[ADDR] --rpcbind] --to tcp://ADDR",
		"--listen tcp://[ADDR] --to rdma://ADDR",
	},
	About: `
Passes calls on between RDMA and TCP, and NFSv4.1's callbacks back. It knows
NFS versions 3 to 4.2. The port is 20049 for rdma:// and 2049 for tcp://. With
no host, rdma:// listens on every address and tcp:// on loopback only.

Linux sends part of an RDMA mount over TCP: rpcbind look-ups, MOUNT, and the
making of Kerberos contexts. A tcp:// listener and --rpcbind carry those, so
that 'mount -t nfs -o rdma' needs no other option.

The server sees this host's address and each client's own credentials. So
whoever can reach the bridge has all the access that the server gives this host:
narrow that with --allow or --allow-file, which SIGHUP reads again. Ctrl-C or
SIGTERM stops the bridge, after --drain for the calls in progress.`,
	Examples: []string{
		"rpcping bridge --listen rdma://192.0.2.1 --listen tcp://192.0.2.1 --rpcbind --to tcp://127.0.0.1 --allow 192.0.2.0/24",
		"rpcping bridge --listen 'rdma://?provider=roce' --listen 'rdma://?provider=iwarp' --to tcp://127.0.0.1 --reserved-port",
		"rpcping bridge --listen tcp://:12049 --to rdma://192.0.2.2",
	},
	Role:    cli.Listens,
	Metrics: true,
	Setup:   setupBridge,
}

func setupBridge(fs *cli.Flags) cli.RunFunc {
	cfg := Config{Routes: map[uint32]Route{}, Allow: new(AllowList)}
	listen := fs.StringArray("listen", nil, "take calls on `URL`, rdma://[ADDR][?provider=NAME] or tcp://[ADDR]; port 0 means a free port; may be repeated")
	to := fs.String("to", "", "pass them to the server at `URL`, tcp://ADDR or rdma://ADDR")
	fs.BoolVar(&cfg.Rpcbind, "rpcbind", false, "make the listeners known on port 111, through this host's rpcbind or in its place")
	fs.Func("allow", "take only clients in this `LIST` of addresses and prefixes, such as 192.0.2.7,10.0.0.0/8 (default all)", cfg.Allow.Add)
	fs.StringVar(&cfg.Allow.File, "allow-file", "", "take only the clients in `FILE` and in --allow; SIGHUP reads it again")
	fs.Func("route", "send one program over TCP to another server: `PROGRAM=HOST:PORT`; may be repeated", func(s string) error { return addRoute(cfg.Routes, s) })
	fs.BoolVar(&cfg.ReservedPort, "reserved-port", false, "make TCP connections from a port below 1024, as a 'secure' export demands")
	fs.BoolVar(&cfg.NoCache, "no-cache", false, "keep no replies for the calls that a client sends again")
	fs.Source(&cfg.Source)
	stall := fs.Duration("stall", 5*time.Second, time.Millisecond, "warn, and fail /healthz, when the server takes this `DURATION` to answer")
	maxIO := fs.Size("max-io", 1<<20, 4096, testprog.MaxSize, "lower the server's READ and WRITE sizes to `BYTES` (default 1 MiB)")
	maxReply := fs.Size("max-reply", 0, 1024, 1<<30, "offer an RDMA server `BYTES` for a reply of unknown size (default 1 MiB + 64 KiB)")
	maxUnbounded := fs.Size("max-unbounded", 0, 1024, testprog.MaxSize, "offer an RDMA server `BYTES` for an ACL or an extended attribute (default 128 KiB)")
	maxCalls := fs.Count("max-calls", 0, 1, math.MaxInt32, "run `N` calls of a TCP client at once (default 128)")
	limits := cli.DeclareLimits(fs)

	return func(ctx context.Context, e *cli.Env, args []string) (err error) {
		if len(args) > 0 {
			return cli.Usagef("unexpected argument %q; the URLs go after --listen and --to", args[0])
		}
		if fs.Given("allow-file") && cfg.Allow.File == "" {
			return cli.Usagef("--allow-file names no file")
		}
		if err := setEndpoints(e, &cfg, *listen, *to); err != nil {
			return err
		}
		if need := max(*maxIO+cli.HeaderRoom, *maxReply, *maxUnbounded); need > *limits.MaxMessage {
			return cli.Usagef("--max-message must be at least %s, to hold what --max-io, --max-reply and --max-unbounded allow", units.ExactSize(need))
		}
		// A client sees only that its call failed, so the reason has to show here.
		log := newLogQueue(e.Stderr)
		defer log.close()
		cfg.Log = bridgeLogger(e, log, slog.LevelInfo)
		e.Telemetry.Logger = bridgeLogger(e, log, slog.LevelWarn)
		if cfg.RDMA, err = limits.Server(e); err != nil {
			return err
		}
		cfg.TCP = &stream.Server{
			MaxCalls: *maxCalls, MaxMessage: *limits.MaxMessage, MaxConns: *limits.MaxConns,
			MemoryBudget: int64(*limits.Memory), IOTimeout: *limits.IoTimeout, Telemetry: e.Telemetry,
		}
		if cfg.To.Provider == nil {
			// The lower default is for clients that each cost an RDMA connection's receive buffers.
			cfg.TCP.MaxConns = cmp.Or(cfg.TCP.MaxConns, 4096)
		}
		cfg.Client = e.ClientConfig()
		cfg.Client.MaxMessage, cfg.Client.KeepAlive = *limits.MaxMessage, *limits.KeepAlive
		cfg.Client.ConnectTimeout = cmp.Or(*limits.Handshake, cfg.Client.ConnectTimeout)
		cfg.NFS = nfsbind.Config{MaxIO: *maxIO, MaxUnbounded: *maxUnbounded}
		cfg.MaxReply, cfg.Stall, cfg.Drain = *maxReply, *stall, *limits.Drain
		cfg.Probe = e.MetricsAddr != ""
		defer limitHeap(&cfg)()
		return runBridge(ctx, e, cfg)
	}
}

// limitHeap makes the collector work harder when a bridge from TCP to RDMA nears what
// its limits allow, which by default is 896 MiB. Its buffers come and go with its
// clients, and their garbage could otherwise double that. GOMEMLIMIT overrides it.
func limitHeap(cfg *Config) (undo func()) {
	const perConn = 384 << 10
	hasRDMA := slices.ContainsFunc(cfg.Listen, func(l Endpoint) bool { return l.Provider != nil })
	if hasRDMA || os.Getenv("GOMEMLIMIT") != "" {
		return func() {}
	}
	memory := cmp.Or(cfg.TCP.MemoryBudget, max(256<<20, 8*int64(cfg.TCP.MaxMessage)))
	before := debug.SetMemoryLimit(2*min(memory, 1<<56) + int64(cmp.Or(cfg.TCP.MaxConns, 1024))*perConn)
	return func() { debug.SetMemoryLimit(before) }
}

// setEndpoints parses --listen and --to, and gives each RDMA one its provider.
func setEndpoints(e *cli.Env, cfg *Config, listen []string, to string) error {
	endpoint := func(flag, s string, settings provider.Config) (Endpoint, error) {
		u, err := parseBridgeURL(flag, s)
		end := Endpoint{Addr: u.addr}
		if err == nil && u.rdma {
			end.Provider, err = provider.New(cmp.Or(u.provider, e.ProviderName), &settings)
		}
		return end, err
	}
	if len(listen) == 0 {
		return cli.Usagef("missing --listen URL")
	}
	for _, s := range listen {
		end, err := endpoint("--listen", s, e.ProviderConfig)
		if err != nil {
			return err
		}
		cfg.Listen = append(cfg.Listen, end)
	}
	outgoing := e.ProviderConfig
	outgoing.Source = cfg.Source
	var err error
	if cfg.To, err = endpoint("--to", to, outgoing); err != nil {
		return err
	}
	if !slices.ContainsFunc(cfg.Listen, func(l Endpoint) bool { return (l.Provider == nil) != (cfg.To.Provider == nil) }) {
		return cli.Usagef("one of --listen and --to must be rdma://, and the other tcp://")
	}
	return nil
}

func runBridge(ctx context.Context, e *cli.Env, cfg Config) error {
	if cfg.Allow.File != "" {
		if _, err := cfg.Allow.Load(); err != nil {
			return fmt.Errorf("--allow-file: %w", err)
		}
	}
	defer reloadOnHangup(cfg.Allow, cfg.Log)()
	b, err := Open(ctx, cfg)
	if err != nil {
		return err
	}
	var lines strings.Builder
	for _, l := range b.Listeners {
		over := "tcp"
		if l.Provider != nil {
			over = cli.DescribeProvider(l.Info)
		} else if cfg.To.Provider != nil {
			over = cfg.To.Provider.Name()
		}
		fmt.Fprintf(&lines, "bridging %s to %s over %s\n", l.Endpoint, cfg.To, over)
	}
	e.Printf("%s", &lines)
	e.AnnounceMetrics(b.Health)
	defer tellSystemd(ctx, cfg.Log)()
	return b.Run(ctx)
}
