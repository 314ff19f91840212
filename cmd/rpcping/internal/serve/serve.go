// Package serve is 'rpcping serve', the server of the test program.
package serve

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
)

// Command is 'rpcping serve'.
var Command = &cli.Command{
	Name:    "serve",
	Summary: "Serve the test program, and NULL of any program",
	Usage:   []string{"[--listen ADDR]"},
	About: `
Serves the test program (0x20004990, version 1) for 'rpcping bench', and answers
the NULL call of every program. Other calls get PROG_UNAVAIL. Anyone who can
reach the address can call it. Ctrl-C or SIGTERM stops it, after up to 2 s for
the calls in progress.`,
	Examples: []string{
		"rpcping serve",
		"rpcping serve --listen 192.0.2.1 --provider roce",
		"rpcping serve --listen 127.0.0.1:0 --trace server.json",
	},
	Role:    cli.Listens,
	Metrics: true,
	Setup:   setupServe,
}

func setupServe(fs *cli.Flags) cli.RunFunc {
	listen := fs.String("listen", ":"+address.RDMAPort, "listen on `ADDR`; no host means every address, and port 0 a free port")
	pool := fs.Bool("pool", false, "run handlers on the pool of goroutines, not on the connection's reader")
	limits := cli.DeclareLimits(fs)
	kerberos := cli.DeclareKerberos(fs, cli.Listens)

	return func(ctx context.Context, e *cli.Env, args []string) error {
		if len(args) > 0 {
			return cli.Usagef("unexpected argument %q; the address goes after --listen", args[0])
		}
		addr, err := cli.ParseListenAddr(*listen)
		if err != nil {
			return err
		}
		s, err := limits.Server(e)
		if err != nil {
			return err
		}
		s.Handler = &testprog.Handler{MaxSource: s.MaxMessage}
		if *pool {
			s.Handler = xprt.HandlerFunc(s.Handler.ServeRPC)
		}
		acceptor, err := kerberos.Acceptor()
		if err != nil {
			return err
		}
		if acceptor != nil {
			front := &gss.Server{Acceptor: acceptor, Handler: s.Handler, Least: kerberos.Service, Logger: e.Logger(slog.LevelWarn)}
			defer front.Close()
			s.Handler = front
		}
		return serveUntilDone(ctx, e, s, addr, *limits.Drain)
	}
}

func serveUntilDone(ctx context.Context, e *cli.Env, s *xprt.Server, addr string, drain time.Duration) error {
	l, err := xprt.Listen(ctx, e.Provider, addr)
	if err != nil {
		return err
	}
	info := l.Info()
	e.Printf("listening on %s over %s\n", info.LocalAddr, cli.DescribeProvider(info))
	e.AnnounceMetrics(nil)
	stopProgress := e.Stderr.ShowProgress(func() string {
		stats := s.Stats()
		return units.Plural(stats.Connections, "connection") + ", " + describeServed(stats)
	})
	err = runServer(ctx, e, s, l, drain)
	stopProgress()
	if err != nil {
		return err
	}
	stats := s.Stats()
	e.Printf("served %s, %s\n", describeServed(stats), units.Plural(stats.Completions, "completion"))
	return nil
}

// runServer serves l until that fails or ctx ends. It then gives the calls in
// progress the time to drain, and closes s.
func runServer(ctx context.Context, e *cli.Env, s *xprt.Server, l verbs.Listener, drain time.Duration) error {
	ended := make(chan error, 1)
	go func() { ended <- s.Serve(l) }()
	select {
	case err := <-ended:
		return errors.Join(err, s.Close())
	case <-ctx.Done():
	}
	draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), drain)
	defer cancel()
	if s.Shutdown(draining) != nil {
		e.Warnf("calls still in progress after %v were cut off (--drain)", drain)
	}
	err := s.Close()
	if serveErr := <-ended; !errors.Is(serveErr, xprt.ErrServerClosed) {
		return serveErr
	}
	return err
}

func describeServed(s xprt.Stats) string {
	return fmt.Sprintf("%s, %d failed, %s in, %s out",
		units.Plural(s.Calls, "call"), s.Errors, units.Bytes(float64(s.BytesReceived)), units.Bytes(float64(s.BytesSent)))
}
