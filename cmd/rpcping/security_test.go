package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/testkit/krb5test"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
)

// writeCertificate makes NAME.crt and NAME.key in the working directory, for loopback.
// The certificate is its own authority, and is saved as Windows would.
func writeCertificate(t *testing.T, name string, hosts ...net.IP) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	nfstest.Must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: hosts, DNSNames: []string{"localhost"}}
	template.Subject.CommonName = name
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	nfstest.Must(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	nfstest.Must(t, err)
	text := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}))
	writeFile(t, name+".crt", []byte("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n")))
	writeFile(t, name+".key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
}

var (
	asServer = []string{"--tls-cert", "server.crt", "--tls-key", "server.key"}
	asClient = []string{"--tls-cert", "client.crt", "--tls-key", "client.key"}
)

func TestTLS(t *testing.T) {
	t.Chdir(t.TempDir())
	host := loopback.Addr()
	writeCertificate(t, "server", host.AsSlice())
	writeCertificate(t, "client")
	listen := []string{"--listen", host.String() + ":0"}
	addr, _ := startServe(t, slices.Concat(listen, asServer)...)
	rpcping(t, "bench", addr, "--op", "echo", "--size", "100k", "-c", "4", "--verify", "--tls-ca", "server.crt").want(t, cli.ExitOK, "over iwarp")
	rpcping(t, "doctor", addr, "--tls-ca", "server.crt", "--timeout", "1m").want(t, cli.ExitOK, "ok   packets in")
	rpcping(t, addr, "-c", "1", "--tls-ca", "client.crt").want(t, cli.ExitFailed, "authority", "(--tls-ca)")
	rpcping(t, addr, "-c", "1", "--provider", "iwarp").want(t, cli.ExitFailed, "cannot connect")
	rpcping(t, addr, "--tls-ca", "server.key").want(t, cli.ExitFailed, "server.key has no certificate")
	rpcping(t, "serve", "--tls-cert", "server.crt", "--tls-key", "client.key").want(t, cli.ExitFailed, "does not match")

	addr, _ = startServe(t, slices.Concat(listen, asServer, []string{"--tls-client-ca", "client.crt"})...)
	ping := []string{addr, "-c", "1", "--tls-ca", "server.crt"}
	rpcping(t, ping...).want(t, cli.ExitFailed, "certificate")
	rpcping(t, append(ping, asClient...)...).want(t, cli.ExitOK)
}

// Each hop has TLS, and each dials a name, which is all that the certificate has.
func TestTLSThroughBridges(t *testing.T) {
	t.Chdir(t.TempDir())
	writeCertificate(t, "server")
	named := func(url string) string { return strings.Replace(url, "127.0.0.1", "localhost", 1) }
	flags := append([]string{"--tls-ca", "server.crt"}, asServer...)
	server, _ := startServe(t, append([]string{"--listen", "127.0.0.1:0"}, asServer...)...)
	tcp, _ := startBridge(t, "tcp://:0", "rdma://"+named(server), flags...)
	rdma, _ := startBridge(t, "rdma://127.0.0.1:0", named(tcp), flags...)
	for range 2 { // The second client's hops are dialled by address.
		benchJSON(t, named(rdma), "--op", "echo", "--size", "70001", "-c", "4", "--verify", "--tls-ca", "server.crt")
	}
	plain, _ := startBridge(t, "rdma://127.0.0.1:0", tcp)
	rpcping(t, "bench", plain, "--provider", "iwarp", "--op", "echo", "-c", "1").want(t, cli.ExitFailed, "TOOWEAK")
}

func TestKerberos(t *testing.T) {
	realm := krb5test.New(t, "nfs/127.0.0.1", 18)
	t.Setenv("KRB5CCNAME", realm.Login(t, "alice", time.Hour))
	addr, _ := startServe(t, "--provider", "iwarp", "--listen", "127.0.0.1:0", "--keytab", realm.Keytab, "--sec", "krb5i")
	echo := func(flags ...string) outcome {
		return rpcping(t, append([]string{"bench", addr, "--provider", "iwarp", "--op", "echo", "--size", "70001", "-c", "4", "--verify"}, flags...)...)
	}
	echo("--sec", "krb5i").want(t, cli.ExitOK)
	echo("--sec", "krb5p").want(t, cli.ExitOK)
	echo("--sec", "krb5").want(t, cli.ExitFailed, "TOOWEAK")
	echo().want(t, cli.ExitFailed, "TOOWEAK")
	ping := []string{addr, "--provider", "iwarp", "-c", "1", "--sec", "krb5p"}
	rpcping(t, ping...).want(t, cli.ExitOK, "1 succeeded")
	t.Setenv("KRB5CCNAME", t.TempDir()+"/none")
	rpcping(t, ping...).want(t, cli.ExitFailed, "kinit")
	rpcping(t, "serve", "--keytab", t.TempDir()+"/none").want(t, cli.ExitFailed, "no such file")
}
