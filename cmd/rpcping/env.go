package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/telemetry"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// An env is what a command runs in: its output, and what the common flags and
// the environment ask for.
type env struct {
	stdout, stderr *terminal

	// These are set unless the command is offline.
	provider       verbs.Provider
	providerName   string // as asked for, so perhaps "auto"
	providerConfig provider.Config
	telemetry      xprt.Telemetry
	tracing        *telemetry.Telemetry

	json    bool
	timeout time.Duration // for each call, reconnecting included

	traceFile           string
	verbose             bool
	inlineSize, credits int // 0 for the library's default
}

const defaultTimeout = 60 * time.Second

// declareFlags adds the common flags of a role, except those that the command
// has declared for itself.
func (e *env) declareFlags(fs *flagSet, r role) {
	common := newFlagSet()
	e.timeout = defaultTimeout
	if r >= listens {
		name := common.choice("provider", "auto", []string{"auto", "roce", "iwarp", "ibv"}, "`NAME` of the provider: auto, roce, iwarp or ibv")
		credits := common.count("credits", 0, 1, 4096, "allow `N` calls in flight on a connection (default 128; a server's, 64)")
		inline := common.size("inline-size", 0, rpcrdma.MinInline, rpcrdma.MaxInline, "the longest Send in `BYTES`, a multiple of 1k (default 4k)")
		common.StringVar(&e.traceFile, "trace", "", "write every span to `FILE`, one JSON object a line")
		common.BoolVar(&e.verbose, "verbose", false, "log connection events to standard error")
		common.BoolVar(&e.providerConfig.NoPolling, "no-polling", false, "never poll before sleeping")
		common.BoolVar(&e.providerConfig.CRC, "crc", false, "iwarp: ask for CRC32c on every frame")
		common.BoolVar(&e.providerConfig.NoWindows, "no-windows", false, "ibv: register for each call, without memory windows")
		fs.afterParse(func() { e.providerName, e.credits, e.inlineSize = *name, *credits, *inline })
	}
	if r >= connects {
		timeout := common.duration("timeout", defaultTimeout, time.Microsecond, "fail a call after this `DURATION`, reconnecting included (default 60s)")
		common.BoolVar(&e.json, "json", false, "print one JSON object and nothing else")
		common.Func("source", "connect from this local `IP` address", func(s string) (err error) {
			if e.providerConfig.Source, err = netip.ParseAddr(strings.Trim(s, "[]")); err != nil {
				return errors.New("it is not an IP address")
			}
			return nil
		})
		fs.afterParse(func() { e.timeout = *timeout })
	}
	fs.adopt(common)
}

// start sets up the provider and the telemetry. stop flushes the telemetry.
func (e *env) start(ctx context.Context) (stop func() error, err error) {
	if e.inlineSize%rpcrdma.MinInline != 0 {
		return nil, usagef("--inline-size %d: it must be a multiple of %d", e.inlineSize, rpcrdma.MinInline)
	}
	if e.provider, err = provider.New(e.providerName, &e.providerConfig); err != nil {
		return nil, err
	}
	e.tracing, err = telemetry.Start(ctx, telemetry.Config{
		Service:   "rpcping",
		Version:   buildVersion(),
		TraceFile: e.traceFile,
		Warn:      func(err error) { e.warnf("%v", err) },
	})
	if err != nil {
		return nil, err
	}
	e.telemetry = xprt.Telemetry{
		TracerProvider: e.tracing.TracerProvider,
		MeterProvider:  e.tracing.MeterProvider,
		TraceOneIn:     e.tracing.TraceOneIn,
		MethodName:     methodName,
	}
	if e.verbose {
		e.telemetry.Logger = slog.New(slog.NewTextHandler(e.stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	return e.tracing.Close, nil
}

// clientConfig returns a client's settings. It reconnects for ever, so give
// each call a deadline of e.timeout.
func (e *env) clientConfig() *xprt.Config {
	return &xprt.Config{
		Credits:        e.credits,
		InlineSize:     e.inlineSize,
		ConnectTimeout: min(e.timeout, 30*time.Second),
		Reconnects:     xprt.ReconnectForever,
		Telemetry:      e.telemetry,
	}
}

// dial connects within e.timeout. cfg is from clientConfig, or nil for just that.
func (e *env) dial(ctx context.Context, addr string, cfg *xprt.Config) (*xprt.Client, xprt.ConnInfo, error) {
	if cfg == nil {
		cfg = e.clientConfig()
	}
	dialCtx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	start := time.Now()
	stop := e.stderr.showProgress(func() string {
		return fmt.Sprintf("connecting to %s, %.0f s", addr, time.Since(start).Seconds())
	})
	c, err := xprt.Dial(dialCtx, e.provider, addr, cfg)
	stop()
	if err != nil {
		return nil, xprt.ConnInfo{}, dialError(addr, err)
	}
	if conns := c.Conns(); len(conns) > 0 {
		return c, conns[0], nil
	}
	return c, xprt.ConnInfo{Verbs: verbs.Info{Provider: e.provider}}, nil // it is being replaced already
}

// dialError makes sure that a failed dial's error names the address.
func dialError(addr string, err error) error {
	if strings.Contains(err.Error(), addr) {
		return err
	}
	return fmt.Errorf("cannot connect to %s: %w", addr, err)
}

// server returns a server with the common flags' settings.
func (e *env) server(h xprt.Handler) *xprt.Server {
	return &xprt.Server{Handler: h, Credits: e.credits, InlineSize: e.inlineSize, Telemetry: e.telemetry}
}

// printf prints for people, and so prints nothing under --json.
func (e *env) printf(format string, a ...any) {
	if !e.json {
		e.stdout.printf(format, a...)
	}
}

// warnf prints one safe line on standard error.
func (e *env) warnf(format string, a ...any) {
	e.stderr.printf("%s %s\n", e.stderr.paint(red, "rpcping:"), oneLine(fmt.Sprintf(format, a...)))
}

// oneLine makes an error's text safe to print, and drops the library's name from it.
func oneLine(s string) string {
	return safe(strings.NewReplacer("\n", "; ", "xprt: ", "", "oncrpc: ", "").Replace(s))
}

// describeProvider names the provider in use, and says why if it was chosen.
func describeProvider(info verbs.Info) string {
	if info.Note == "" {
		return info.Provider.Name()
	}
	return fmt.Sprintf("%s (%s)", info.Provider.Name(), oneLine(info.Note))
}

// explain puts a call's timeout in a user's words.
func (e *env) explain(err error) error {
	if !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return errors.New(strings.Replace(err.Error(), context.DeadlineExceeded.Error(), fmt.Sprintf("no reply within %v (--timeout)", e.timeout), 1))
}
