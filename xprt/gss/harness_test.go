package gss_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/krb5test"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	be       = binary.BigEndian
	services = []gss.Service{gss.None, gss.Integrity, gss.Privacy}
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func eachService(t *testing.T, test func(*testing.T, gss.Service)) {
	for _, service := range services {
		t.Run(service.String(), func(t *testing.T) { test(t, service) })
	}
}

// A site is a realm with a server of the test program that can restart.
type site struct {
	*krb5test.Realm
	server atomic.Pointer[gss.Server]
	ran    atomic.Int32 // calls that reached the program
}

func newSite(t testing.TB, enctype int32) *site {
	s := &site{Realm: krb5test.New(t, "test/server", enctype)}
	s.restart()
	return s
}

func (s *site) restart() *gss.Server {
	program := new(testprog.Handler)
	s.server.Store(&gss.Server{
		Acceptor: must(krb5.NewAcceptor(s.Keytab)),
		Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			s.ran.Add(1)
			program.ServeRPC(ctx, req, resp)
		}),
	})
	return s.server.Load()
}

func (s *site) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	s.server.Load().ServeRPC(ctx, req, resp)
}

// client logs a user in for an hour.
func (s *site) client(t testing.TB, over xprt.RoundTripper, user string, service gss.Service) *gss.Client {
	c := gss.NewClient(over, gss.Config{Initiator: &krb5.Initiator{Cache: s.Login(t, user, time.Hour)}, Target: "test@server", Service: service})
	t.Cleanup(func() { c.Close() })
	return c
}

// try makes a call of the test program, and compares its result.
func try(ctx context.Context, c xprt.RoundTripper, procedure uint32, size int) error {
	return testprog.NewCall(procedure, size).Make(ctx, c)
}

func echo(t testing.TB, c xprt.RoundTripper) {
	t.Helper()
	if err := try(context.Background(), c, testprog.Echo, 21); err != nil {
		t.Error(err)
	}
}

// A wire is a transport that hands each call straight to a handler.
type wire struct {
	handler xprt.Handler
	xid     atomic.Uint32

	// carry, if set, takes the place of sending a data call once and delivering it.
	carry func(send func() []byte) []byte

	// control, if set, may change the reply to a call that makes or ends a context.
	control func(reply []byte) []byte

	mu    sync.Mutex
	inits int
}

func (w *wire) NextXID() uint32 { return w.xid.Add(1) }

// Offsets in a call with RPCSEC_GSS.
const procAt, seqAt, serviceAt, handleAt = 36, 40, 44, 52

func (w *wire) RoundTrip(_ context.Context, call *xprt.Call) (*xprt.Reply, error) {
	send := func() []byte {
		if call.BeforeSend != nil {
			must(0, call.BeforeSend(call))
		}
		return rpcmsg.AppendWhole(nil, call.Msg, call.Payloads)
	}
	reply := new(xprt.Reply)
	switch isData := len(call.Msg) < handleAt || be.Uint32(call.Msg[procAt:]) == 0; {
	case isData && w.carry != nil:
		reply.Msg = w.carry(send)
	case !isData && w.control != nil:
		reply.Msg = w.control(w.deliver(send()))
	default:
		reply.Msg = w.deliver(send())
	}
	for _, sink := range call.Sinks {
		reply.Placed = append(reply.Placed, sink[:0:len(sink)])
	}
	return reply, nil
}

func (w *wire) deliver(msg []byte) []byte {
	if len(msg) >= handleAt && be.Uint32(msg[procAt:]) == 1 {
		w.mu.Lock()
		w.inits++
		w.mu.Unlock()
	}
	var resp xprt.Response
	w.handler.ServeRPC(context.Background(), &xprt.Request{Msg: slices.Clone(msg), MaxReply: 1 << 20}, &resp)
	if resp.Done != nil {
		defer resp.Done()
	}
	return rpcmsg.AppendWhole(nil, resp.Msg, resp.Payloads)
}

func (w *wire) contextsMade() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.inits
}

func headerOf(reply []byte) (header rpcmsg.Reply) {
	must(header.Parse(reply))
	return header
}

func dialRDMA(t testing.TB, p verbs.Provider, h xprt.Handler, telemetry xprt.Telemetry) *xprt.Client {
	server := &xprt.Server{Handler: h, InlineSize: 8192, Telemetry: telemetry}
	l := must(xprt.Listen(t.Context(), p, "127.0.0.1:0"))
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	c := must(xprt.Dial(t.Context(), p, l.Info().LocalAddr.String(), &xprt.Config{Telemetry: telemetry}))
	t.Cleanup(func() { c.Close() })
	return c
}

// A tap records what passes a client's TCP connections, and can cut them.
type tap struct {
	mu    sync.Mutex
	seen  bytes.Buffer
	conns []net.Conn
}

type tappedConn struct {
	net.Conn
	tap *tap
}

func (c tappedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	_, _ = c.tap.Write(p[:n])
	return n, err
}

func (c tappedConn) Write(p []byte) (int, error) {
	_, _ = c.tap.Write(p)
	return c.Conn.Write(p)
}

func (p *tap) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.seen.Write(b)
}

func (p *tap) has(b []byte) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return bytes.Contains(p.seen.Bytes(), b)
}

func (p *tap) cut() {
	p.mu.Lock()
	conns := p.conns
	p.conns = nil
	p.mu.Unlock()
	for _, c := range conns {
		c.Close()
	}
}

func (p *tap) dial(t testing.TB, h xprt.Handler) xprt.RoundTripper {
	server := &stream.Server{Handler: h}
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	c := must(xprt.DialTCP(t.Context(), func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		if err != nil {
			return nil, err
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.conns = append(p.conns, conn)
		return tappedConn{conn, p}, nil
	}, l.Addr().String(), &xprt.Config{Reconnects: xprt.ReconnectForever}))
	t.Cleanup(func() { c.Close() })
	return c
}
