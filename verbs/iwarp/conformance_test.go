package iwarp

import (
	"net"
	"testing"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// portable returns a provider that does its I/O as on Windows.
func portable(cfg *Config) *Provider {
	p := New(cfg)
	p.newSocket = func(c net.Conn, _ bool) sock.Socket { return sock.Portable(c) }
	return p
}

func TestConformance(t *testing.T) {
	client, server := trusting(t)
	for _, tc := range []struct {
		name           string
		client, server *Provider
	}{
		{"Default", New(nil), New(nil)},
		{"CRC", New(&Config{CRC: true}), New(&Config{NoPolling: true})},
		{"Revision1", New(&Config{Revision: 1}), New(&Config{CRC: true, SegmentSize: 1400})},
		{"TinyBuffers", New(&Config{SocketBuffer: 8192}), New(&Config{SocketBuffer: 8192})},
		{"Portable", portable(nil), portable(nil)},
		{"TLS", New(&Config{TLS: client}), New(&Config{TLS: server})},
		{"TLSTinyBuffers", New(&Config{TLS: client, SocketBuffer: 8192}), New(&Config{TLS: server, SocketBuffer: 8192})},
	} {
		t.Run(tc.name, func(t *testing.T) {
			if testing.Short() && tc.name != "Default" {
				t.Skip("it is slow")
			}
			var cfg verbstest.Config
			if tc.client.cfg.Revision == 1 {
				cfg.Skip = map[string]string{"Setup/PrivateData": "MPA revision 1 carries no Read depths"}
			}
			verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
				return verbstest.Network{Client: tc.client, Server: tc.server, Addr: "127.0.0.1:0"}
			}, &cfg)
		})
	}
}
