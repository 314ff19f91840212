package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/telemetry"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
)

// An Env is what a command runs in: its output, and what the common flags and
// the environment ask for.
type Env struct {
	program        *Program
	Stdout, Stderr *terminal.Terminal

	// These are set unless the command is offline.
	Provider       verbs.Provider
	ProviderName   string // as asked for, so perhaps "auto"
	ProviderConfig provider.Config
	Telemetry      xprt.Telemetry
	Tracing        *telemetry.Telemetry

	// These are nil without TLS. ProviderConfig has the one that fits the command's role.
	ClientTLS, ServerTLS *tls.Config
	tls                  tlsFlags

	JSON    bool
	Timeout time.Duration // for each call, reconnecting included

	TraceFile           string
	MetricsAddr         string
	Slow                time.Duration
	verbose, propagate  bool
	InlineSize, Credits int // 0 for the library's default
}

const defaultTimeout = 60 * time.Second

// declareFlags adds the common flags of a role, except those that the command
// has declared for itself.
func (e *Env) declareFlags(fs *Flags, c *Command) {
	common := newFlagSet()
	e.Timeout = defaultTimeout
	if c.Role >= Listens {
		name := common.Choice("provider", "auto", provider.Names(), "the provider's `NAME`: "+strings.Join(provider.Names(), ", "))
		credits := common.Count("credits", 0, 1, 4096, "allow `N` calls in flight on a connection (default 128; a server's, 64)")
		inline := common.Size("inline-size", 0, rpcrdma.MinInline, rpcrdma.MaxInline, "the longest Send in `BYTES`, a multiple of 1k (default 8k, and 32k for calls between pure-Go ends)")
		common.StringVar(&e.TraceFile, "trace", "", "write every span to `FILE`, one JSON object a line")
		slow := common.Duration("slow", 0, time.Nanosecond, "record every call, and trace those that take this `DURATION` or fail")
		common.BoolVar(&e.propagate, "propagate", false, "make one trace of a call's two ends, if the peer asks for that too")
		common.BoolVar(&e.verbose, "verbose", false, "log connection events to standard error")
		common.BoolVar(&e.ProviderConfig.NoPolling, "no-polling", false, "never poll before sleeping")
		common.BoolVar(&e.ProviderConfig.CRC, "crc", false, "iwarp: ask for CRC32c on every frame")
		common.BoolVar(&e.ProviderConfig.NoWindows, "no-windows", false, "ibv: register for each call, without memory windows")
		e.tls.declare(common, c)
		fabricFlags(fs, common, &e.ProviderConfig)
		fs.afterParse(func() { e.ProviderName, e.Credits, e.InlineSize, e.Slow = *name, *credits, *inline, *slow })
	}
	if c.Role >= Connects {
		timeout := common.Duration("timeout", defaultTimeout, time.Microsecond, "fail a call after this `DURATION`, reconnecting included (default 60s)")
		common.BoolVar(&e.JSON, "json", false, "print one JSON object and nothing else")
		common.Source(&e.ProviderConfig.Source)
		fs.afterParse(func() { e.Timeout = *timeout })
	}
	fs.adopt(common)
}

// start sets up the provider and e.Tracing, which the caller closes.
func (e *Env) start(ctx context.Context, c *Command, fs *Flags, args []string) (err error) {
	for _, arg := range args {
		if e.TraceFile != "" && sameFile(arg, e.TraceFile) {
			return Usagef("--trace would overwrite %s", arg)
		}
	}
	if e.InlineSize%rpcrdma.MinInline != 0 {
		return Usagef("--inline-size %d: it must be a multiple of %d", e.InlineSize, rpcrdma.MinInline)
	}
	if e.ClientTLS, e.ServerTLS, err = e.tls.configs(c, fs.Given); err != nil {
		return err
	}
	if e.ProviderConfig.TLS = e.ClientTLS; c.Role == Listens {
		e.ProviderConfig.TLS = e.ServerTLS
	}
	if e.Provider, err = provider.New(e.ProviderName, &e.ProviderConfig); err != nil {
		return Usagef("%w", err)
	}
	e.Tracing, err = telemetry.Start(ctx, telemetry.Config{
		Service:    "rpcping",
		Version:    e.Version(),
		TraceFile:  e.TraceFile,
		Slow:       e.Slow,
		StatusAddr: e.MetricsAddr,
		Warn:       func(err error) { e.Warnf("%v", err) },
	})
	if err != nil {
		return err
	}
	e.Telemetry = xprt.Telemetry{
		TracerProvider: e.Tracing.TracerProvider,
		MeterProvider:  e.Tracing.MeterProvider,
		Durations:      e.Tracing.Durations,
		TraceOneIn:     e.Tracing.TraceOneIn,
		MethodName:     MethodName,
		OperationName:  nfsbind.OperationName,
		Recorder:       e.Tracing.Recorder,
		Propagate:      e.propagate,
		Lossless:       e.TraceFile != "",
	}
	if e.verbose || e.Slow > 0 { // The second is for the calls that hang.
		e.Telemetry.Logger = e.Logger(slog.LevelWarn)
	}
	return nil
}

// Logger logs to standard error from level up, or with --verbose everything.
func (e *Env) Logger(level slog.Level) *slog.Logger {
	if e.verbose {
		level = slog.LevelDebug
	}
	return slog.New(slog.NewTextHandler(e.Stderr, &slog.HandlerOptions{Level: level}))
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return a == b || errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// ClientConfig returns a client's settings. It reconnects for ever, so give
// each call a deadline of e.Timeout.
func (e *Env) ClientConfig() *xprt.Config {
	return &xprt.Config{
		Credits:        e.Credits,
		InlineSize:     e.InlineSize,
		ConnectTimeout: min(e.Timeout, 30*time.Second),
		Reconnects:     xprt.ReconnectForever,
		Telemetry:      e.Telemetry,
	}
}

// Dial connects within e.Timeout. cfg is from ClientConfig, or nil for just that.
func (e *Env) Dial(ctx context.Context, addr string, cfg *xprt.Config) (*xprt.Client, xprt.ConnInfo, error) {
	if cfg == nil {
		cfg = e.ClientConfig()
	}
	ctx, cancel := context.WithTimeout(ctx, e.Timeout)
	defer cancel()
	start := time.Now()
	defer e.Stderr.ShowProgress(func() string {
		return fmt.Sprintf("connecting to %s, %.0f s", addr, time.Since(start).Seconds())
	})()
	c, info, err := Connect(ctx, e.Provider, addr, cfg)
	if err != nil {
		return nil, info, DialError(addr, err)
	}
	return c, info, nil
}

// Connect is xprt.Dial, and a description of the first connection.
func Connect(ctx context.Context, p verbs.Provider, addr string, cfg *xprt.Config) (*xprt.Client, xprt.ConnInfo, error) {
	c, err := xprt.Dial(ctx, p, addr, cfg)
	if err != nil {
		return nil, xprt.ConnInfo{}, expired(err, fmt.Sprintf("no answer within %v", cfg.ConnectTimeout))
	}
	conns := c.Conns()
	if len(conns) == 0 {
		return nil, xprt.ConnInfo{}, errors.Join(errors.New("the peer accepted the connection and hung up at once"), c.Close())
	}
	return c, conns[0], nil
}

// Server returns a server with the common flags' settings.
func (e *Env) Server(h xprt.Handler) *xprt.Server {
	return &xprt.Server{Handler: h, Credits: e.Credits, InlineSize: e.InlineSize, Telemetry: e.Telemetry}
}

// Printf prints for people, and so prints nothing under --json.
func (e *Env) Printf(format string, a ...any) {
	if !e.JSON {
		e.Stdout.Printf(format, a...)
	}
}

// Warnf prints one safe line on standard error, with any error in a user's words.
func (e *Env) Warnf(format string, a ...any) {
	for i := range a {
		if err, ok := a[i].(error); ok {
			a[i] = Wording{}.Of(err)
		}
	}
	e.Stderr.Printf("%s %s\n", e.Stderr.Paint(terminal.Red, "rpcping:"), OneLine(fmt.Sprintf(format, a...)))
}

// DescribeProvider names the provider in use, and says why if it was chosen.
func DescribeProvider(info verbs.Info) string {
	if info.Note == "" {
		return info.Provider.Name()
	}
	return fmt.Sprintf("%s (%s)", info.Provider.Name(), OneLine(info.Note))
}
