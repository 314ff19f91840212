package xprt_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/authority"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func (e *env) serveStream(s *stream.Server) string {
	e.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	e.must(err)
	e.runServer(s, func() error { return s.Serve(l) })
	return l.Addr().String()
}

// A tap is a client's connection that keeps all that crosses it, and may change what it sends.
type tap struct {
	*net.TCPConn
	change func(sent int, p []byte)

	mu   sync.Mutex
	sent int
	seen bytes.Buffer
}

func (t *tap) dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	t.TCPConn, _ = conn.(*net.TCPConn)
	return t, err
}

func (t *tap) Read(p []byte) (int, error) {
	n, err := t.TCPConn.Read(p)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.seen.Write(p[:n])
	return n, err
}

func (t *tap) Write(p []byte) (int, error) {
	p = bytes.Clone(p)
	t.mu.Lock()
	if t.change != nil {
		t.change(t.sent, p)
	}
	t.sent += len(p)
	t.seen.Write(p)
	t.mu.Unlock()
	return t.TCPConn.Write(p)
}

// tryTLS dials, and makes one call.
func (e *env) tryTLS(dial func(context.Context, string) (net.Conn, error), addr string, cfg *tls.Config) error {
	c, err := xprt.DialTCP(e.ctx, dial, addr, &xprt.Config{TLS: cfg, Reconnects: xprt.ReconnectNever})
	if err != nil {
		return err
	}
	defer c.Close()
	return verified(e.ctx, c, testprog.Echo, 100000)
}

// counted is the test program, and counts its calls.
func counted(calls *atomic.Int32) xprt.Handler {
	return xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		calls.Add(1)
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})
}

func TestTLSHidesTheBytesAndNamesTheClient(t *testing.T) {
	e, ca := newEnv(t, tcpNetwork), authority.New(t)
	var session atomic.Pointer[tls.ConnectionState]
	addr := e.serveStream(&stream.Server{
		TLS: &tls.Config{Certificates: ca.Issue("127.0.0.1"), ClientCAs: ca.Pool, ClientAuth: tls.RequireAndVerifyClientCert},
		Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			session.Store(req.TLS)
			new(testprog.Handler).ServeRPC(ctx, req, resp)
		}),
	})
	var wire tap
	e.must(e.tryTLS(wire.dial, addr, &tls.Config{RootCAs: ca.Pool, Certificates: ca.Issue("client.example")}))
	if wire.seen.Len() < 200000 || bytes.Contains(wire.seen.Bytes(), testprog.Pattern(300)[260:]) {
		t.Errorf("%d bytes crossed, and the data may be among them", wire.seen.Len())
	}
	if s := session.Load(); s.Version != tls.VersionTLS13 || s.NegotiatedProtocol != "sunrpc" || s.VerifiedChains[0][0].DNSNames[0] != "client.example" {
		t.Errorf("the handler saw %+v", s)
	}
}

func TestTLSNeverFallsBack(t *testing.T) {
	ca, other := authority.New(t), authority.New(t)
	good, trusting := &tls.Config{Certificates: ca.Issue("127.0.0.1")}, &tls.Config{RootCAs: ca.Pool}
	const flavorAt = 4 + 24 + 3 // the last byte of the probe's flavor
	for name, c := range map[string]struct {
		server, client *tls.Config
		change         func(sent int, p []byte)
		want           string
	}{
		"a server without TLS": {nil, trusting, nil, "does not offer RPC with TLS"},
		"a stripped probe": {good, trusting, func(sent int, p []byte) {
			if at := flavorAt - sent; at >= 0 && at < len(p) {
				p[at] = rpcmsg.AuthNone
			}
		}, "removed the offer"},
		"a flipped bit": {good, trusting, func(sent int, p []byte) {
			if at := 50000 - sent; at >= 0 && at < len(p) {
				p[at] ^= 1
			}
		}, "connection lost"},
		"an unknown authority": {good, &tls.Config{RootCAs: other.Pool}, nil, "add the certificate"},
		"no name":              {&tls.Config{Certificates: ca.Issue()}, trusting, nil, "with a subjectAltName"},
		"another name":         {&tls.Config{Certificates: ca.Issue("192.0.2.9")}, trusting, nil, "dial a name that the certificate has"},
		"a wildcard":           {&tls.Config{Certificates: ca.Issue("*.example")}, &tls.Config{RootCAs: ca.Pool, ServerName: "a.example"}, nil, "only by a wildcard"},
		"TLS 1.2":              {good, &tls.Config{RootCAs: ca.Pool, MaxVersion: tls.VersionTLS12}, nil, "starting TLS"},
		"no certificate":       {&tls.Config{Certificates: good.Certificates, ClientCAs: ca.Pool, ClientAuth: tls.RequireAndVerifyClientCert}, trusting, nil, "connection lost"},
		"plain text":           {good, nil, nil, "AUTH_TOOWEAK"},
	} {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t, tcpNetwork)
			var calls atomic.Int32
			addr := e.serveStream(&stream.Server{TLS: c.server, Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
				if rpcmsg.MethodOf(req.Msg).Procedure != testprog.Null {
					calls.Add(1)
				}
				new(testprog.Handler).ServeRPC(ctx, req, resp)
			})})
			wire := tap{change: c.change}
			if err := e.tryTLS(wire.dial, addr, c.client); err == nil || !strings.Contains(err.Error(), c.want) || calls.Load() != 0 {
				t.Errorf("%d calls ran, and the error is %v", calls.Load(), err)
			}
		})
	}
}

func TestTLSServerTakesWhatItAllowsInPlainText(t *testing.T) {
	e, ca := newEnv(t, tcpNetwork), authority.New(t)
	var calls atomic.Int32
	cfg := &tls.Config{RootCAs: ca.Pool, Certificates: ca.Issue("127.0.0.1")}
	e.must(e.tryTLS(nil, e.serveStream(&stream.Server{TLS: cfg, Plain: []uint32{testprog.Program}, Handler: counted(&calls)}), nil))

	addr := e.serveStream(&stream.Server{TLS: cfg, Handler: counted(&calls)})
	plain := e.dial(addr, nil)
	e.call(plain, testprog.Null, 0)
	e.network.tls = cfg
	// The probe counts only as the first call of a connection, and never inside TLS.
	for _, c := range []*xprt.Client{plain, e.dial(addr, nil)} {
		probe := rpcmsg.Call{XID: 1, Cred: rpcmsg.Auth{Flavor: rpcmsg.AuthTLS}}
		reply, err := c.RoundTrip(e.ctx, &xprt.Call{Msg: probe.Append(nil)})
		e.must(err)
		denial := rpcmsg.Reply{XID: 1, Denied: true, Stat: rpcmsg.AuthError, AuthStat: rpcmsg.AuthBadCred}
		if !bytes.Equal(reply.Msg, denial.Append(nil)) {
			t.Errorf("a late probe got %x", reply.Msg)
		}
	}
	if calls.Load() != 2 {
		t.Errorf("the handler had %d calls", calls.Load())
	}
}

func TestTLSHandshakeHasATimeLimit(t *testing.T) {
	e, ca := newEnv(t, tcpNetwork), authority.New(t)
	conn, err := net.Dial("tcp", e.serveStream(&stream.Server{
		TLS: &tls.Config{Certificates: ca.Issue("127.0.0.1")}, IOTimeout: 10 * time.Millisecond, Handler: new(testprog.Handler),
	}))
	e.must(err)
	defer conn.Close()
	probe := rpcmsg.Call{XID: 1, Cred: rpcmsg.Auth{Flavor: rpcmsg.AuthTLS}}
	_, err = conn.Write(probe.Append(words(nil, 1<<31|rpcmsg.MinCallLen)))
	e.must(err)
	e.must(conn.SetDeadline(time.Now().Add(patience)))
	if _, err := io.ReadAll(conn); err != nil {
		t.Errorf("a client that makes no handshake: %v", err)
	}
}

func TestTLSThroughAGateway(t *testing.T) {
	e, ca := newEnv(t, tcpNetwork), authority.New(t)
	var calls atomic.Int32
	cfg := &tls.Config{RootCAs: ca.Pool, Certificates: ca.Issue("127.0.0.1")}
	gateway := &stream.ToTCP{Addr: e.serveStream(&stream.Server{TLS: cfg, Handler: counted(&calls)}), TLS: cfg}
	defer gateway.Close()
	e.must(e.tryTLS(nil, e.serveStream(&stream.Server{TLS: cfg, Handler: gateway}), cfg))
	if err := e.tryTLS(nil, e.serveStream(&stream.Server{Handler: gateway}), cfg); !errors.Is(err, xprt.ErrNoTLS) || calls.Load() != 1 {
		t.Errorf("a gateway without TLS, before a server with it: %v", err)
	}
}

// The client connects again to the address that answered, and the certificate has only the name.
func TestTLSOnRDMA(t *testing.T) {
	e, ca := newEnv(t, tcpNetwork), authority.New(t)
	cfg := &tls.Config{RootCAs: ca.Pool, Certificates: ca.Issue("localhost")}
	if _, err := xprt.Dial(e.ctx, memlink.New(), "localhost", &xprt.Config{TLS: cfg}); err == nil || !strings.Contains(err.Error(), "iwarp.Config") {
		t.Errorf("Dial with Config.TLS: %v", err)
	}
	e.provider = iwarp.New(&iwarp.Config{TLS: cfg})
	_, port, _ := net.SplitHostPort(e.serve(&xprt.Server{Handler: xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		if req.TLS == nil {
			t.Error("the handler sees no session")
		}
		if xidOf(req.Msg) == 1 {
			req.Conn.Close()
		}
		new(testprog.Handler).ServeRPC(ctx, req, resp)
	})}))
	c := e.dial("localhost:"+port, nil)
	_, err := c.RoundTrip(e.ctx, &xprt.Call{Msg: callMsg(1, testprog.Null), AtMostOnce: true})
	e.wantError(err, xprt.ErrConnLost)
	e.call(c, testprog.Echo, 100000)
}
