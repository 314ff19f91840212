package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// Flags are those that every service takes.
type Flags struct {
	Limits cli.Limits

	set      *cli.Flags
	service  Service
	listen   *[]string
	maxCalls *int
}

// DeclareFlags adds a service's flags to fs. Without --listen it listens on defaults.
func DeclareFlags(fs *cli.Flags, defaults ...string) *Flags {
	f := &Flags{set: fs, Limits: cli.DeclareLimits(fs)}
	f.listen = fs.StringArray("listen", defaults, "take calls on `URL`, rdma://[ADDR][?provider=NAME] or tcp://[ADDR]; port 0 means a free port; may be repeated")
	f.maxCalls = fs.Count("max-calls", 0, 1, math.MaxInt32, "run `N` calls of a TCP client at once (default 128)")
	fs.BoolVar(&f.service.Rpcbind, "rpcbind", false, "make the listeners known on port 111, through this host's rpcbind or in its place")
	fs.Func("allow", "take only clients in this `LIST` of addresses and prefixes, such as 192.0.2.7,10.0.0.0/8 (default: loopback)", f.service.Allow.Add)
	fs.StringVar(&f.service.Allow.File, "allow-file", "", "take only the clients in `FILE` and in --allow; SIGHUP reads it again")
	return f
}

// Service returns the service that the parsed flags describe, not yet open. From
// now on the library logs its warnings too, since a client sees only that its call failed.
func (f *Flags) Service(ctx context.Context, e *cli.Env) (s *Service, err error) {
	s, limits := &f.service, f.Limits
	if f.set.Given("allow-file") && s.Allow.File == "" {
		return nil, cli.Usagef("--allow-file names no file")
	}
	if len(*f.listen) == 0 {
		return nil, cli.Usagef("missing --listen URL")
	}
	for _, text := range *f.listen {
		end, err := ParseEndpoint(e, text, address.Listen, e.ProviderConfig)
		if err != nil {
			return nil, cli.Usagef("--listen %q: %w", text, err)
		}
		if s.Allow.isDefault() && leavesThisHost(ctx, end.Addr) {
			return nil, cli.Usagef("--listen %s is not on loopback, so say whom to admit: add --allow with the clients' addresses, "+
				"as in --allow 192.0.2.0/24, or --allow-file. To admit everyone, add --allow 0.0.0.0/0,::/0", text)
		}
		s.Listen = append(s.Listen, end)
	}
	s.Log, s.Drain = logqueue.New(e.Logger(slog.LevelInfo)), *limits.Drain
	e.Telemetry.Logger = e.Logger(slog.LevelWarn)
	s.TCP = &stream.Server{
		TLS:          e.ServerTLS,
		Plain:        []uint32{cli.MountProgram}, // Linux sends MOUNT outside TLS.
		MaxCalls:     *f.maxCalls,
		MaxMessage:   *limits.MaxMessage,
		MaxConns:     cmp.Or(*limits.MaxConns, 4096),
		MemoryBudget: int64(*limits.Memory),
		IOTimeout:    *limits.IOTimeout,
		Telemetry:    e.Telemetry,
	}
	s.RDMA, err = limits.Server(e)
	return s, err
}

// leavesThisHost reports whether other hosts could reach a listener on addr. A name
// that cannot be resolved cannot be listened on either.
func leavesThisHost(ctx context.Context, addr string) bool {
	host, _, _ := net.SplitHostPort(addr)
	if host == "" {
		return true
	}
	ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	return slices.ContainsFunc(ips, func(ip netip.Addr) bool { return !ip.IsLoopback() })
}

// ParseEndpoint parses rdma://ADDR[?provider=NAME] or tcp://ADDR. parse is
// address.Listen or address.Peer, and settings are for the provider. With no host,
// TCP is on loopback.
func ParseEndpoint(e *cli.Env, text string, parse func(s, defaultPort string) (string, error), settings provider.Config) (end Endpoint, err error) {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(text), "://")
	rest, query, hasQuery := strings.Cut(rest, "?")
	rest = strings.Replace(strings.TrimSuffix(rest, "/"), "%25", "%", 1)
	badOption := fmt.Errorf("the only option is ?provider=NAME, on rdma://, with one of %s", strings.Join(provider.Names(), ", "))

	switch strings.ToLower(scheme) {
	case "tcp":
		if hasQuery {
			return end, badOption
		}
		if end.Addr, err = parse(rest, address.TCPPort); strings.HasPrefix(end.Addr, ":") {
			end.Addr = "127.0.0.1" + end.Addr
		}
		return end, err
	case "rdma":
		name := e.ProviderName
		if hasQuery {
			options, _ := url.ParseQuery(query) // What it cannot parse, it leaves out.
			name = strings.ToLower(options.Get("provider"))
			if strings.Contains(query, "&") || !slices.Contains(provider.Names(), name) {
				return end, badOption
			}
		}
		if end.Addr, err = parse(rest, address.RDMAPort); err == nil {
			end.Provider, err = provider.New(name, &settings)
		}
		return end, err
	}
	return end, errors.New("it must start with rdma:// or tcp://")
}
