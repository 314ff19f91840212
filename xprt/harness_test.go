package xprt_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/authority"
	"github.com/xprtrdma/xprtrdma/internal/testkit/rxewindows"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/shm"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds every wait of a test. It is no measure of speed.
const patience = 2 * time.Minute

// A network gives a case its provider, and an address to listen on. With tiny
// set, the provider's socket buffers are as small as it allows.
type network struct {
	name string
	open func(tiny bool) (p verbs.Provider, host string)
	tls  *tls.Config // of both ends, on TCP
}

// networks lists the software providers, or with XPRTRDMA_TEST_IBV set to an
// address of an RDMA device, only that device.
func networks() []network {
	if host := os.Getenv("XPRTRDMA_TEST_IBV"); host != "" {
		return []network{{name: "ibv", open: func(bool) (verbs.Provider, string) {
			p := ibv.New(nil)
			if os.Getenv("XPRTRDMA_TEST_IBV_MODE") == "windows" {
				rxewindows.Allow(p)
			}
			return p, host
		}}}
	}
	size := func(tiny bool, n int) int {
		if tiny {
			return n
		}
		return 0
	}
	all := []network{
		{name: "memlink", open: func(bool) (verbs.Provider, string) { return memlink.New(), "127.0.0.1" }},
		{name: "iwarp", open: func(tiny bool) (verbs.Provider, string) {
			return iwarp.New(&iwarp.Config{SocketBuffer: size(tiny, 4096)}), "127.0.0.1"
		}},
	}
	if runtime.GOOS == "linux" {
		all = append(all, network{name: "shm", open: func(bool) (verbs.Provider, string) { return shm.New(nil), "127.0.0.1" }})
		all = append(all, network{name: "roce", open: func(tiny bool) (verbs.Provider, string) {
			return roce.New(&roce.Config{ReceiveBuffer: size(tiny, 32<<10)}), loopback.Addr().String()
		}})
	}
	return all
}

type transportCase struct {
	name string
	run  func(*env)
}

// TestTransport runs one body of cases on every provider.
func TestTransport(t *testing.T) {
	for _, n := range networks() {
		t.Run(n.name, func(t *testing.T) {
			if testing.Short() && n.name != networks()[0].name {
				t.Skip("one provider is enough for -short")
			}
			runSuite(t, n)
		})
	}
}

func runSuite(t *testing.T, n network) {
	for _, c := range slices.Concat(everyWireCases, callCases, serverCases, clientCases, cancelCases, reconnectCases, lifeCases, traceCases, scaleCases) {
		t.Run(c.name, func(t *testing.T) { c.run(newEnv(t, n)) })
	}
}

// TestTransportOnTCP runs the cases that do not look at chunks, grants or completions.
func TestTransportOnTCP(t *testing.T) {
	ca := authority.New(t)
	secure := tcpNetwork
	secure.name, secure.tls = "tls", &tls.Config{RootCAs: ca.Pool, Certificates: ca.Issue("127.0.0.1")}
	for _, n := range []network{tcpNetwork, secure} {
		for _, c := range everyWireCases {
			t.Run(n.name+"/"+c.name, func(t *testing.T) { c.run(newEnv(t, n)) })
		}
	}
}

var tcpNetwork = network{name: "tcp", open: func(bool) (verbs.Provider, string) { return nil, "127.0.0.1" }}

func (e *env) onTCP() bool { return e.provider == nil }

// serveTCP starts a stream.Server with those settings of s that it has too.
func (e *env) serveTCP(s *xprt.Server, addr string) (*stream.Server, string) {
	e.Helper()
	l, err := net.Listen("tcp", addr)
	e.must(err)
	server := &stream.Server{Handler: s.Handler, MaxCalls: s.Credits, MaxMessage: s.MaxMessage, Telemetry: s.Telemetry, TLS: e.network.tls}
	e.runServer(server, func() error { return server.Serve(l) })
	return server, l.Addr().String()
}

func (e *env) runServer(s io.Closer, serve func() error) {
	served := make(chan error, 1)
	go func() { served <- serve() }()
	e.Cleanup(func() {
		s.Close()
		if err := <-served; !errors.Is(err, xprt.ErrServerClosed) {
			e.Errorf("Serve returned %v", err)
		}
	})
}

// serveAt starts the network's kind of server at addr, and returns it with its address.
func (e *env) serveAt(s *xprt.Server, addr string) (io.Closer, string) {
	e.Helper()
	if s.Handler == nil {
		s.Handler = &testprog.Handler{}
	}
	if e.onTCP() {
		return e.serveTCP(s, addr)
	}
	if s.InlineSize == 0 {
		s.InlineSize = 8192 // for calls too, so that one of a few pages takes a chunk on every provider
	}
	l, err := xprt.Listen(e.ctx, e.provider, addr)
	e.must(err)
	e.runServer(s, func() error { return s.Serve(l) })
	return s, l.Info().LocalAddr.String()
}

// An env is one case's surroundings. What it starts ends with the case.
type env struct {
	*testing.T
	ctx      context.Context
	network  network
	provider verbs.Provider
	host     string
}

func newEnv(t *testing.T, n network) *env {
	running := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, running) })
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	e := &env{T: t, ctx: ctx, network: n}
	e.provider, e.host = n.open(false)
	return e
}

// onDevice reports whether the provider is a device, which may be emulated and slow.
func (e *env) onDevice() bool { return e.network.name == "ibv" }

func (e *env) must(err error) {
	e.Helper()
	if err != nil {
		e.Fatal(err)
	}
}

func (e *env) wantError(err error, targets ...error) {
	e.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			e.Fatalf("got error %v, want one that matches %q", err, target)
		}
	}
}

func (e *env) listen() (verbs.Listener, string) {
	e.Helper()
	l, err := xprt.Listen(e.ctx, e.provider, net.JoinHostPort(e.host, "0"))
	e.must(err)
	e.Cleanup(func() { l.Close() })
	return l, l.Info().LocalAddr.String()
}

// serve starts s, by default with the test program, and returns its address.
func (e *env) serve(s *xprt.Server) string {
	e.Helper()
	_, addr := e.serveAt(s, net.JoinHostPort(e.host, "0"))
	return addr
}

func (e *env) dial(addr string, cfg *xprt.Config) *xprt.Client {
	e.Helper()
	var (
		c   *xprt.Client
		err error
	)
	if e.onTCP() {
		settings := *cmp.Or(cfg, new(xprt.Config))
		settings.TLS = e.network.tls
		c, err = xprt.DialTCP(e.ctx, nil, addr, &settings)
	} else {
		c, err = xprt.Dial(e.ctx, e.provider, addr, cfg)
	}
	e.must(err)
	e.Cleanup(func() { c.Close() })
	return c
}

// verified makes one call of the test program and checks every byte.
func verified(ctx context.Context, c *xprt.Client, procedure uint32, size int) error {
	return testprog.NewCall(procedure, size).Make(ctx, c)
}

func (e *env) call(c *xprt.Client, procedure uint32, size int) {
	e.Helper()
	if err := verified(e.ctx, c, procedure, size); err != nil {
		e.Fatalf("procedure %d with %d bytes: %v", procedure, size, err)
	}
}

// A result is the end of a call from start.
type result struct {
	reply *xprt.Reply
	err   error
}

func (e *env) start(ctx context.Context, c *xprt.Client, call *xprt.Call) <-chan result {
	e.Helper()
	ended := make(chan result, 1)
	e.must(c.Start(ctx, call, func(reply *xprt.Reply, err error) {
		select {
		case ended <- result{reply, err}:
		default:
			e.Error("a call ended twice")
		}
	}))
	return ended
}

func await[T any](e *env, ch <-chan T) T {
	e.Helper()
	select {
	case v := <-ch:
		return v
	case <-e.ctx.Done():
		e.Fatal("gave up waiting")
		panic("unreachable")
	}
}

// eventually waits for a counter, which has no event to wait on.
func (e *env) eventually(what string, holds func() bool) {
	e.Helper()
	tick := time.NewTicker(time.Millisecond)
	defer tick.Stop()
	for !holds() {
		select {
		case <-tick.C:
		case <-e.ctx.Done():
			e.Fatalf("gave up waiting until %s", what)
		}
	}
}

// callMsg is a call of the test program whose arguments are the values.
func callMsg(xid, procedure uint32, values ...uint32) []byte {
	call := rpcmsg.Call{XID: xid, Method: rpcmsg.Method{Program: testprog.Program, Version: testprog.Version, Procedure: procedure}}
	return words(call.Append(nil), values...)
}

func replyMsg(xid uint32, values ...uint32) []byte {
	return words(rpcmsg.AppendAccepted(nil, xid, rpcmsg.Success), values...)
}

func xidOf(msg []byte) uint32 { return binary.BigEndian.Uint32(msg) }

// A gate is the test program, except that SLEEP waits to be let through.
type gate struct {
	entered chan *xprt.ServerConn
	open    chan struct{}
}

func newGate() *gate {
	return &gate{entered: make(chan *xprt.ServerConn, 1024), open: make(chan struct{})}
}

func (g *gate) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	if rpcmsg.MethodOf(req.Msg).Procedure != testprog.Sleep {
		new(testprog.Handler).ServeRPC(ctx, req, resp)
		return
	}
	g.entered <- req.Conn
	select {
	case <-g.open:
	case <-ctx.Done():
	}
	resp.Msg = replyMsg(xidOf(req.Msg))
}

func gated(c *xprt.Client) *xprt.Call {
	return &xprt.Call{Msg: callMsg(c.NextXID(), testprog.Sleep, 0)}
}
