// Peer is one end of a benchmark's trial, for what rpcping has no flags for. A
// server prints its address and runs until it is killed. A client runs package
// load, and prints its figures as rpcping bench --json does.
//
// The benchmark also builds it into older commits. So only the files with the tag
// !old may use what the first release lacks.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

var (
	programName = flag.String("program", "test", "what to serve or call: a key of programs")
	transport   = flag.String("transport", "iwarp", "tcp, memlink or a provider's name")
	to          = flag.String("to", "", "the server's address")
	serve       = flag.Bool("serve", false, "be the server; with neither this nor -to, be both ends")
	dir         = flag.String("dir", "", "a directory that both ends share, or the one to export")
	service     = flag.String("service", "krb5", "for Kerberos: krb5, krb5i or krb5p")
	op          = flag.String("op", "null", "the operation, which depends on the program")
	size        = flag.Int("size", 0, "bytes in an operation")
	depth       = flag.Int("depth", 1, "operations at once")
	async       = flag.Bool("async", false, "use Start")
	duration    = flag.Duration("duration", time.Second, "how long to run, after 0.2 s of warm-up")
	count       = flag.Int64("count", 0, "make this many operations, in place of -duration")
)

var providerConfig provider.Config

// A program is a server and its client.
type program struct {
	// serve starts the server, and returns its address. It is nil if the server is
	// somebody else's.
	serve func(context.Context) (addr string, err error)

	// prepare connects, and gives cfg its work.
	prepare func(ctx context.Context, addr string, cfg *load.Config) (load.Client, error)
}

var programs = map[string]program{
	"test":  {serveTest, prepareTest},
	"typed": {serveTyped, prepareTyped},
	"gonfs": {serveGoNFS, prepareGoNFS},
	"relay": {serve: serveRelay},
	"nfs":   {prepare: prepareFiles},
}

func main() {
	log.SetFlags(0)
	flag.BoolVar(&providerConfig.NoPolling, "no-polling", false, "never poll before sleeping")
	flag.Parse()
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	p, ok := programs[*programName]
	if !ok {
		return fmt.Errorf("this build has no program %q", *programName)
	}
	addr := *to
	if p.serve != nil && (*serve || addr == "") {
		if addr, err = p.serve(ctx); err != nil {
			return err
		}
	}
	if *serve {
		fmt.Println(addr)
		select {}
	}
	cfg := load.Config{Depth: *depth, Async: *async, Count: *count, Timeout: time.Minute}
	if *count == 0 {
		cfg.Warmup, cfg.Duration = 200*time.Millisecond, *duration
	}
	client, err := p.prepare(ctx, addr, &cfg)
	if err != nil {
		return err
	}
	result, err := load.Run(ctx, client, cfg)
	if err != nil {
		return err
	}
	if result.Calls == 0 {
		return errors.New("no operation ended in time")
	}
	return printResult(result)
}

func printResult(r *load.Result) error {
	var out struct {
		Rate    float64            `json:"calls_per_s"`
		Latency map[string]float64 `json:"latency_us"`
		RPCs    float64            `json:"rpcs_per_op"`
	}
	out.Rate, out.RPCs = float64(r.Calls)/r.Elapsed.Seconds(), rpcsPerOperation()
	out.Latency = map[string]float64{"p50": 1e6 * r.Latency.Quantile(0.5).Seconds(), "p99": 1e6 * r.Latency.Quantile(0.99).Seconds()}
	return json.NewEncoder(os.Stdout).Encode(out)
}

// link is the network of both ends, when they are one process.
var link = memlink.New()

func newProvider() (verbs.Provider, error) {
	if *transport == "memlink" {
		return link, nil
	}
	return provider.New(*transport, &providerConfig)
}

// listenAddr gives each server a host of its own, since roce needs one.
func listenAddr() string { return netip.AddrPortFrom(loopback.Addr(), 0).String() }

func listenRDMA(ctx context.Context) (verbs.Listener, error) {
	p, err := newProvider()
	if err != nil {
		return nil, err
	}
	return xprt.Listen(ctx, p, listenAddr())
}

// serveHandler starts a server on the transport.
func serveHandler(ctx context.Context, h xprt.Handler) (addr string, err error) {
	if *transport == "tcp" {
		l, err := net.Listen("tcp", listenAddr())
		if err != nil {
			return "", err
		}
		go func() { log.Fatal((&stream.Server{Handler: h}).Serve(l)) }()
		return l.Addr().String(), nil
	}
	l, err := listenRDMA(ctx)
	if err != nil {
		return "", err
	}
	go func() { log.Fatal((&xprt.Server{Handler: h}).Serve(l)) }()
	return l.Info().LocalAddr.String(), nil
}

func dial(ctx context.Context, addr string) (load.Client, error) {
	if *transport == "tcp" {
		return xprt.DialTCP(ctx, nil, addr, nil)
	}
	p, err := newProvider()
	if err != nil {
		return nil, err
	}
	var cfg xprt.Config
	if *transport == "memlink" {
		cfg.InlineSize = 4 << 10 // as with Linux, so that 4 KiB takes a chunk
	}
	return xprt.Dial(ctx, p, addr, &cfg)
}

func serveTest(ctx context.Context) (string, error) { return serveHandler(ctx, new(testprog.Handler)) }

func prepareTest(ctx context.Context, addr string, cfg *load.Config) (load.Client, error) {
	chooseProcedure(cfg)
	return dial(ctx, addr)
}

func chooseProcedure(cfg *load.Config) {
	cfg.Procedure = map[string]uint32{"null": testprog.Null, "read": testprog.Source, "write": testprog.Sink}[*op]
	cfg.Size = *size
}
