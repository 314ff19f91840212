package bridge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/service"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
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

The server sees this host's address and each client's own credentials, so a
client has all the access that the server gives this host. A listener that is
not on loopback therefore needs --allow or --allow-file. Ctrl-C or SIGTERM stops
the bridge, after --drain for the calls in progress.`,
	Examples: []string{
		"rpcping bridge --listen rdma://192.0.2.1 --listen tcp://192.0.2.1 --rpcbind --to tcp://127.0.0.1 --allow 192.0.2.0/24",
		"rpcping bridge --listen 'rdma://?provider=roce' --listen 'rdma://?provider=iwarp' --to tcp://127.0.0.1 --allow-file clients.txt",
		"rpcping bridge --listen tcp://:12049 --to rdma://192.0.2.2",
	},
	Role:    cli.Listens,
	Metrics: true,
	Onward:  true,
	Reloads: true,
	Setup:   setupBridge,
}

func setupBridge(fs *cli.Flags) cli.RunFunc {
	b := &bridge{routes: map[uint32]route{}}
	flags := service.DeclareFlags(fs)
	to := fs.String("to", "", "pass calls to the server at `URL`, tcp://ADDR or rdma://ADDR")
	fs.Func("route", "send one program over TCP to another server: `PROGRAM=HOST:PORT`; may be repeated", b.addRoute)
	fs.BoolVar(&b.reservedPort, "reserved-port", false, "make TCP connections from a port below 1024, as a 'secure' export demands")
	fs.BoolVar(&b.noCache, "no-cache", false, "keep no replies for the calls that a client sends again")
	fs.Source(&b.source)
	stall := fs.Duration("stall", 5*time.Second, time.Millisecond, "warn, and fail /healthz, when the server takes this `DURATION` to answer")
	maxIO := fs.Size("max-io", 1<<20, 4096, testprog.MaxSize, "lower the server's READ and WRITE sizes to `BYTES` (default 1 MiB)")
	maxReply := fs.Size("max-reply", 0, 1024, 1<<30, "offer an RDMA server `BYTES` for a reply of unknown size (default 1 MiB + 64 KiB)")
	maxUnbounded := fs.Size("max-unbounded", 0, 1024, testprog.MaxSize, "offer an RDMA server `BYTES` for an ACL or an extended attribute (default 128 KiB)")

	return func(ctx context.Context, e *cli.Env, args []string) (err error) {
		if len(args) > 0 {
			return cli.Usagef("unexpected argument %q; the URLs go after --listen and --to", args[0])
		}
		if b.Service, err = flags.Service(ctx, e); err != nil {
			return err
		}
		if err := b.setServer(e, *to); err != nil {
			return err
		}
		limits := flags.Limits
		if need := max(*maxIO+cli.HeaderRoom, *maxReply, *maxUnbounded); need > *limits.MaxMessage {
			return cli.Usagef("--max-message must be at least %s, to hold what --max-io, --max-reply and --max-unbounded allow", units.ExactSize(need))
		}
		if b.to.IsRDMA() {
			// Each client costs an RDMA connection's receive buffers.
			b.TCP.MaxConns = cmp.Or(*limits.MaxConns, 1024)
		}
		b.client = e.ClientConfig()
		b.client.MaxMessage, b.client.KeepAlive = *limits.MaxMessage, *limits.KeepAlive
		b.client.ConnectTimeout = cmp.Or(*limits.Handshake, b.client.ConnectTimeout)
		b.nfs = nfsbind.Config{MaxIO: *maxIO, MaxUnbounded: *maxUnbounded}
		b.maxReply, b.stall = *maxReply, *stall
		b.probe = e.MetricsAddr != ""
		defer b.limitHeap()()
		return b.Daemon(ctx, func(ctx context.Context) error { return b.openAndTell(ctx, e) }, b.run)
	}
}

// setServer parses --to.
func (b *bridge) setServer(e *cli.Env, to string) (err error) {
	if to == "" {
		return cli.Usagef("missing --to URL")
	}
	outgoing := e.ProviderConfig
	outgoing.Source, outgoing.TLS = b.source, nil
	b.to, err = service.ParseEndpoint(e, to, address.Peer, outgoing)
	if b.tls = e.ClientTLSFor(b.to.Addr); err == nil && b.tls != nil {
		outgoing.TLS = b.tls // It has the host's name, which only the first parse could give.
		b.to, err = service.ParseEndpoint(e, to, address.Peer, outgoing)
	}
	if err != nil {
		return cli.Usagef("--to %q: %w", to, err)
	}
	if !slices.ContainsFunc(b.Listen, func(l service.Endpoint) bool { return l.IsRDMA() != b.to.IsRDMA() }) {
		return cli.Usagef("one of --listen and --to must be rdma://, and the other tcp://")
	}
	return nil
}

// addRoute parses the value of --route.
func (b *bridge) addRoute(s string) error {
	name, addr, ok := strings.Cut(s, "=")
	if !ok {
		return errors.New("write PROGRAM=HOST:PORT, such as mount=192.0.2.2:20048")
	}
	program, err := cli.ParseProgram(name)
	if err != nil {
		return fmt.Errorf("the program: %w", err)
	}
	host, port, err := address.Split(strings.TrimPrefix(addr, "tcp://"), "0")
	switch {
	case err != nil:
		return err
	case host == "" || port == "0":
		return errors.New("it needs both a host and a port")
	case b.routes[program].addr != "":
		return fmt.Errorf("%s has a route already", cli.ProgramName(program))
	}
	b.routes[program] = route{net.JoinHostPort(host, port), max(cli.UsualVersion(program), 1)}
	return nil
}

func (b *bridge) openAndTell(ctx context.Context, e *cli.Env) error {
	if err := b.open(ctx); err != nil {
		return err
	}
	var lines strings.Builder
	for _, l := range b.Listeners {
		over := l.Over()
		if !l.IsRDMA() && b.to.IsRDMA() {
			over = b.to.Provider.Name()
		}
		fmt.Fprintf(&lines, "bridging %s to %s over %s\n", l.Endpoint, b.to, over)
	}
	e.Printf("%s", &lines)
	e.AnnounceMetrics(b.health)
	return nil
}

// limitHeap makes the collector work harder when a bridge from TCP to RDMA nears what
// its limits allow, which by default is 896 MiB. Its buffers come and go with its
// clients, and their garbage could otherwise double that. GOMEMLIMIT overrides it.
func (b *bridge) limitHeap() (undo func()) {
	const perConn = 384 << 10
	hasRDMA := slices.ContainsFunc(b.Listen, service.Endpoint.IsRDMA)
	if hasRDMA || os.Getenv("GOMEMLIMIT") != "" {
		return func() {}
	}
	memory := cmp.Or(b.TCP.MemoryBudget, max(256<<20, 8*int64(b.TCP.MaxMessage)))
	before := debug.SetMemoryLimit(2*min(memory, 1<<56) + int64(b.TCP.MaxConns)*perConn)
	return func() { debug.SetMemoryLimit(before) }
}
