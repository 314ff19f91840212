package iwarp

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/authority"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// trusting returns the settings of two ends that check each other's certificates.
func trusting(t testing.TB) (client, server *tls.Config) {
	ca := authority.New(t)
	return &tls.Config{RootCAs: ca.Pool, Certificates: ca.Issue("client")},
		&tls.Config{ClientCAs: ca.Pool, ClientAuth: tls.RequireAndVerifyClientCert, Certificates: ca.Issue("127.0.0.1", "server")}
}

func TestTLSFailuresNameCauseAndCure(t *testing.T) {
	stranger, stale := authority.New(t), authority.New(t)
	stale.Expiry = time.Now().Add(-time.Hour)
	for name, tc := range map[string]struct {
		change        func(client, server *Config)
		dial, warning string
	}{
		"unknown authority": {func(c, _ *Config) { c.TLS.RootCAs = stranger.Pool }, "unknown authority; add the certificate", "bad certificate"},
		"another name":      {func(c, _ *Config) { c.TLS.ServerName = "other" }, "not other; dial a name", "bad certificate"},
		"expired": {func(c, s *Config) { c.TLS.RootCAs, s.TLS.Certificates = stale.Pool, stale.Issue("127.0.0.1") },
			"renew the certificate", "bad certificate"},
		"no client certificate": {func(c, _ *Config) { c.TLS.Certificates = nil }, "certificate required; check that", "didn't provide a certificate"},
		"client without TLS":    {func(c, _ *Config) { c.TLS = nil }, "only inside TLS; turn TLS on", "does not use TLS"},
		"server without TLS":    {func(_, s *Config) { s.TLS = nil }, "it may not use TLS", ""},
	} {
		t.Run(name, func(t *testing.T) {
			var client, server Config
			client.TLS, server.TLS = trusting(t)
			tc.change(&client, &server)
			l := listen(t, New(&server))
			if _, err := connectTo(t, New(&client), l.Info().LocalAddr.String(), verbs.QPConfig{}); err == nil || !strings.Contains(err.Error(), tc.dial) {
				t.Errorf("the client got %v, want %q", err, tc.dial)
			}
			if tc.warning == "" {
				return
			}
			if err := await(t, l.Info().Warnings); !strings.Contains(err.Error(), tc.warning) {
				t.Errorf("the listener warns %q, want %q", err, tc.warning)
			}
		})
	}
}

func TestTLSInsistsOnItsProtocol(t *testing.T) {
	client, server := trusting(t)
	other, err := tls.Listen("tcp", "127.0.0.1:0", server)
	must(t, err)
	defer other.Close()
	received := make(chan int64, 1)
	go func() {
		if conn, err := other.Accept(); err == nil {
			defer conn.Close()
			n, _ := io.Copy(io.Discard, conn)
			received <- n
		}
	}()
	if _, err := connectTo(t, New(&Config{TLS: client}), other.Addr().String(), verbs.QPConfig{}); !errors.Is(err, errALPN) || await(t, received) != 0 {
		t.Errorf("another service gave %v, or was sent something", err)
	}

	// The settings that a callback gives get the protocol too.
	l := listen(t, New(&Config{TLS: &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return server, nil }}}))
	conn, err := tls.Dial("tcp", l.Info().LocalAddr.String(), client)
	must(t, err)
	defer conn.Close()
	if err := await(t, l.Info().Warnings); !errors.Is(err, errALPN) {
		t.Errorf("another service's client gave %v", err)
	}
	pair(t, New(&Config{TLS: client}), l, verbs.QPConfig{})

	if _, err := New(&Config{TLS: new(tls.Config)}).Listen(t.Context(), "127.0.0.1:0"); !errors.Is(err, errNoCertificate) {
		t.Errorf("a listener with no certificate gave %v", err)
	}
}

// A tap is a Network on TCP that keeps what its diallers write, and can damage it.
// Its connections have no system calls of their own, as on Windows.
type tap struct {
	mu      sync.Mutex
	written []byte
	damage  bool
}

type tapped struct {
	net.Conn
	tap *tap
}

func (*tap) Name() string { return "tap" }

func (n *tap) Dial(ctx context.Context, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	return tapped{conn, n}, err
}

func (*tap) Listen(ctx context.Context, addr string) (net.Listener, error) {
	return new(net.ListenConfig).Listen(ctx, "tcp", addr)
}

func (c tapped) Write(p []byte) (int, error) {
	c.tap.mu.Lock()
	c.tap.written = append(c.tap.written, p...)
	if c.tap.damage {
		p = bytes.Clone(p)
		p[len(p)/2] ^= 1
	}
	c.tap.mu.Unlock()
	return c.Conn.Write(p)
}

func (c tapped) CloseWrite() error { return c.Conn.(*net.TCPConn).CloseWrite() }

func TestTLSHidesAndGuardsTheBytes(t *testing.T) {
	clientTLS, serverTLS := trusting(t)
	wire := new(tap)
	l := listen(t, New(&Config{TLS: serverTLS, Network: wire}))
	client, server := pair(t, New(&Config{TLS: clientTLS, Network: wire}), l, verbs.QPConfig{ServerName: "server"})
	if info := server.Info(); info.Provider.Name() != "tap" || info.TLS.ServerName != "server" || info.TLS.PeerCertificates[0].Subject.CommonName != "client" {
		t.Errorf("the server sees %s and %+v", info.Provider.Name(), info.TLS)
	}
	if state := client.Info().TLS; state.Version != tls.VersionTLS13 || state.NegotiatedProtocol != alpn {
		t.Errorf("the client sees %+v", state)
	}

	data, sink := pattern(200<<10), make([]byte, 200<<10)
	server.recv(sink)
	client.post(verbs.SendWR{SGL: [][]byte{data}})
	server.expect(verbs.StatusSuccess)
	wire.mu.Lock()
	if !bytes.Equal(sink, data) || bytes.Contains(wire.written, data[:16]) || bytes.Contains(wire.written, []byte(requestKey)) {
		t.Error("the data came changed, or went in the clear")
	}
	wire.damage = true
	wire.mu.Unlock()

	server.recv(sink)
	client.post(verbs.SendWR{SGL: [][]byte{data[:100]}})
	if server.expect(verbs.StatusFlushed); !strings.Contains(server.Err().Error(), "bad record MAC") {
		t.Errorf("a flipped bit gave %v", server.Err())
	}
}
