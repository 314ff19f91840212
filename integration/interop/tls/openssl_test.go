//go:build interop

// Package tls_test runs RPC with TLS (RFC 9289) against OpenSSL, and against Linux with tlshd.
package tls_test

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

var must = nfstest.Must

// certify has OpenSSL make ca.pem in dir, and cert.pem and key.pem for the names. Both
// ends use that certificate, and demand it of the other.
func certify(t *testing.T, dir, names string) *tls.Config {
	t.Helper()
	cmd := exec.Command("sh", "-ec", `
		new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
		$new -subj /CN=authority -keyout ca.key -out ca.pem
		$new -subj /CN=host -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName=$0`, names)
	cmd.Dir = dir
	lab.StartCommand(t, cmd).Success(t)
	cert, err := tls.LoadX509KeyPair(filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem"))
	must(t, err)
	ca, err := os.ReadFile(filepath.Join(dir, "ca.pem"))
	must(t, err)
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(ca)
	return &tls.Config{Certificates: []tls.Certificate{cert}, RootCAs: pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert}
}

func listen(t *testing.T, addr string) net.Listener {
	t.Helper()
	l, err := net.Listen("tcp", addr)
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func serve(t *testing.T, addr string, server *stream.Server) string {
	l := listen(t, addr)
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	return l.Addr().String()
}

// relay passes one connection on to addr, once first has had its say on either side. It
// stands in for the part of RFC 9289 that OpenSSL lacks.
func relay(t *testing.T, addr string, first func(client, server net.Conn)) string {
	l := listen(t, "127.0.0.1:0")
	var running sync.WaitGroup
	running.Go(func() {
		client, err := l.Accept()
		if err != nil {
			return
		}
		defer client.Close()
		server, err := net.Dial("tcp", addr)
		if err != nil {
			t.Error(err)
			return
		}
		first(client, server)
		running.Go(func() {
			_, _ = io.Copy(server, client)
			server.Close()
		})
		_, _ = io.Copy(client, server)
	})
	t.Cleanup(func() {
		l.Close()
		running.Wait()
	})
	return l.Addr().String()
}

const authTLS = 7

var startTLS = rpcmsg.Auth{Body: []byte("STARTTLS")}

// openSSL runs one of its programs with conn as its plain side.
func openSSL(t *testing.T, dir string, conn net.Conn, args ...string) *lab.Process {
	t.Helper()
	defer conn.Close()
	file, err := conn.(*net.TCPConn).File()
	must(t, err)
	defer file.Close()
	cmd := exec.Command("openssl", append(args, "-quiet", "-tls1_3", "-CAfile", "ca.pem", "-cert", "cert.pem", "-key", "key.pem", "-verify_return_error")...)
	cmd.Dir, cmd.Stdin, cmd.Stdout = dir, file, file
	return lab.StartCommand(t, cmd)
}

func echoes(t *testing.T, c *xprt.Client) {
	t.Helper()
	for _, size := range []int{1, 16<<10 + 1, 1<<20 + 3} {
		must(t, testprog.NewCall(testprog.Echo, size).Make(t.Context(), c))
	}
}

func TestOpenSSL(t *testing.T) {
	dir := t.TempDir()
	config := certify(t, dir, "IP:127.0.0.1")
	for name, alpn := range map[string][]string{"ALPN": {"-alpn", "sunrpc"}, "NoALPN": nil} {
		t.Run("OurClient,"+name, func(t *testing.T) {
			plain, err := net.Dial("tcp", serve(t, "127.0.0.1:0", &stream.Server{Handler: new(testprog.Handler)}))
			must(t, err)
			const addr = "127.0.0.1:4433"
			openSSL(t, dir, plain, append([]string{"s_server", "-accept", addr, "-Verify", "1"}, alpn...)...).WaitForPort(t, addr)
			front := relay(t, addr, func(client, _ net.Conn) {
				var probe rpcmsg.Call
				msg := make([]byte, record.MarkLen+rpcmsg.MinCallLen)
				_, _ = io.ReadFull(client, msg)
				if _, err := probe.Parse(msg[record.MarkLen:]); err != nil || probe.Procedure != 0 || probe.Cred.Flavor != authTLS {
					t.Errorf("the probe is %+v, %v", probe, err)
				}
				_ = record.Write(client, (&rpcmsg.Reply{XID: probe.XID, Verf: startTLS}).Append(nil))
			})
			c, err := xprt.DialTCP(t.Context(), nil, front, &xprt.Config{TLS: config, Reconnects: xprt.ReconnectNever})
			must(t, err)
			defer c.Close()
			echoes(t, c)
		})

		t.Run("OurServer,"+name, func(t *testing.T) {
			addr := serve(t, "127.0.0.1:0", &stream.Server{Handler: new(testprog.Handler), TLS: config})
			back := relay(t, addr, func(_, server net.Conn) {
				probe := rpcmsg.Call{XID: 7, Method: rpcmsg.Method{Program: testprog.Program, Version: testprog.Version}, Cred: rpcmsg.Auth{Flavor: authTLS}}
				_ = record.Write(server, probe.Append(nil))
				want := (&rpcmsg.Reply{XID: 7, Verf: startTLS}).Append(nil)
				got := make([]byte, record.MarkLen+len(want))
				if _, err := io.ReadFull(server, got); err != nil || string(got[record.MarkLen:]) != string(want) {
					t.Errorf("the answer to the probe is %x, %v", got, err)
				}
			})
			l := listen(t, "127.0.0.1:0")
			c, err := xprt.DialTCP(t.Context(), nil, l.Addr().String(), &xprt.Config{Reconnects: xprt.ReconnectNever})
			must(t, err)
			defer c.Close()
			plain, err := l.Accept()
			must(t, err)
			openSSL(t, dir, plain, append([]string{"s_client", "-connect", back, "-verify_ip", "127.0.0.1"}, alpn...)...)
			echoes(t, c)
		})
	}
}
