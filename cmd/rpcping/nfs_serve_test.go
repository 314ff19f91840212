//go:build linux

package main

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/testkit/krb5test"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
)

func serveDir(t *testing.T, dir string, flags ...string) (*daemon, func(line string) outcome) {
	t.Helper()
	return serveDirOn(t, "iwarp", dir, flags...)
}

// serveDirOn runs 'rpcping nfs serve', and returns a way to run a command against it.
func serveDirOn(t *testing.T, transport, dir string, flags ...string) (*daemon, func(line string) outcome) {
	t.Helper()
	host := loopback.Addr().String()
	d := launch(t, 2, append([]string{"nfs", "serve", dir, "--provider", providerFor(transport), "--state", t.TempDir(),
		"--listen", "rdma://" + host + ":0", "--listen", "tcp://" + host + ":0"}, flags...)...)
	rdma := netip.MustParseAddrPort(strings.TrimPrefix(d.urls[0], "rdma://"))
	tcp := netip.MustParseAddrPort(strings.TrimPrefix(d.urls[1], "tcp://"))
	return d, func(line string) outcome { return rpcping(t, nfsArgs(line, transport, rdma, tcp)...) }
}

func TestNFSServe(t *testing.T) {
	t.Chdir(t.TempDir())
	export := t.TempDir()
	writeFile(t, "a", nfsData)
	d, nfs := serveDir(t, export, "--no-root-squash")
	nfs("nfs put a @:/a --vers 3").want(t, cli.ExitOK)
	nfs("nfs get @:/a b --vers 4.1").want(t, cli.ExitOK)
	rpcping(t, "nfs", "get", strings.TrimPrefix(d.urls[1], "tcp://")+":/a", "c", "--tcp", "--vers", "4.1").want(t, cli.ExitOK)
	wantFiles(t, map[string][]byte{"a": nfsData, "b": nfsData, "c": nfsData})
	if res := d.stop(); res.status != cli.ExitOK || res.stderr != "" {
		t.Errorf("%+v", res)
	}

	_, nfs = serveDir(t, export, "--no-root-squash", "--read-only")
	nfs("nfs ls @:/").want(t, cli.ExitOK, "a\n")
	nfs("nfs put a @:/b").want(t, cli.ExitFailed, "read-only")
}

func TestNFSServeKeepsOutByDefault(t *testing.T) {
	export := t.TempDir()
	rpcping(t, "nfs", "serve", export, "--listen", "rdma://").want(t, cli.ExitUsage, "add --allow")
	rpcping(t, "nfs", "serve").want(t, cli.ExitUsage, "missing DIR", "'rpcping nfs serve --help'")
	rpcping(t, "nfs", "serve", export+"/none", "--state", t.TempDir()).want(t, cli.ExitFailed, "cannot export", "no such file")

	d, nfs := serveDir(t, export, "--allow", "192.0.2.0/24")
	nfs("nfs ls @:/").want(t, cli.ExitFailed, "rejected")
	if _, err := nullOverTCP(d.urls[1], 100003); err == nil {
		t.Error("a client that is not listed got a reply")
	}

	if os.Geteuid() == 0 {
		nfstest.Must(t, os.Chmod(export, 0o755))
		writeFile(t, filepath.Join(export, "secret"), nfsData)
		_, nfs = serveDir(t, export)
		nfs("nfs get @:/secret -").want(t, cli.ExitFailed, "permission denied")
	}
}

func TestNFSServeSecurely(t *testing.T) {
	t.Chdir(t.TempDir())
	writeCertificate(t, "server")
	realm := krb5test.New(t, "nfs/localhost", 18)
	t.Setenv("KRB5CCNAME", realm.Login(t, "alice", time.Hour))
	shell(t, "mkdir -m 755 export export/d; echo text >export/f; chmod 644 export/f")
	for name, tc := range map[string]struct {
		server        []string
		flags, option string
	}{
		"TLS":      {asServer, "--tls-ca server.crt", "xprtsec=tls"},
		"Kerberos": {[]string{"--keytab", realm.Keytab}, "--sec krb5i", "sec=krb5p"},
	} {
		d := launch(t, 2, append([]string{"nfs", "serve", "export", "--provider", "iwarp", "--state", t.TempDir(), "--listen", "rdma://127.0.0.1:0", "--listen", "tcp://:0"}, tc.server...)...)
		port := func(i int) string { return d.urls[i][strings.LastIndex(d.urls[i], ":")+1:] }
		for i, proto := range []string{"rdma", "tcp"} {
			for _, version := range []string{"3", "4.1"} {
				url := fmt.Sprintf("nfs://localhost:%s/f?proto=%s&vers=%s&mountport=%s", port(i), proto, version, port(1))
				get := func(url, flags string) outcome {
					return rpcping(t, append([]string{"nfs", "get", url, "-", "--provider", "iwarp"}, strings.Fields(flags)...)...)
				}
				get(url, tc.flags).want(t, cli.ExitOK, "text")
				if name == "TLS" {
					get(url, "").want(t, cli.ExitFailed)
				} else {
					get(url, "").want(t, cli.ExitOK, "text") // It finds the flavor by itself.
					get(url+"&sec=sys", "").want(t, cli.ExitFailed)
				}
				// The second directory is mounted on the first one's connection.
				df := []string{"nfs", "df", strings.Replace(url, "/f?", "/?", 1), strings.Replace(url, "/f?", "/d?", 1)}
				rpcping(t, append(df, strings.Fields(tc.flags+" --provider iwarp")...)...).want(t, cli.ExitOK, "/d\n")
				if res := get(url+"&"+tc.option, ""); res.stdout != "text\n" && !strings.Contains(res.stderr, "(--tls-ca)") {
					t.Errorf("%s by the URL: %+v", name, res)
				}
			}
		}
		d.stop()
	}
}

func TestSharedMemory(t *testing.T) {
	addr, _ := startServe(t, "--provider", "shm")
	benchJSON(t, addr, "--provider", "shm", "--op", "echo", "--size", "1M", "-c", "4", "--verify")

	t.Chdir(t.TempDir())
	writeFile(t, "a", nfsData)
	d := launch(t, 1, "nfs", "serve", ".", "--no-root-squash", "--state", t.TempDir(), "--listen", "rdma://"+loopback.Addr().String()+":0?provider=shm")
	rpcping(t, "nfs", "put", "a", strings.TrimPrefix(d.urls[0], "rdma://")+":/b", "--provider", "shm").want(t, cli.ExitOK, "over shm")
	wantFiles(t, map[string][]byte{"a": nfsData, "b": nfsData})
}
