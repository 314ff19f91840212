//go:build interop

package tls_test

import (
	"bytes"
	"cmp"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// tlshd is where Debian 13's tlshd lies unpacked with its libraries, since Debian 12 has none.
var tlshd = filepath.Join(cmp.Or(os.Getenv("LAB_CACHE"), os.ExpandEnv("$HOME/.cache/rdma-lab")), "programs", "tlshd")

// TestMain fetches tlshd first, while there is still a way out of the lab's namespace.
func TestMain(m *testing.M) {
	const fetch = `[ -e "$0" ] || { rm -rf "$0.new"; mkdir -p "$0.new"; mmdebstrap --quiet --variant=extract --include=ktls-utils trixie "$0.new"; mv "$0.new" "$0"; }`
	if out, err := exec.Command("sh", "-ec", fetch, tlshd).CombinedOutput(); err != nil {
		log.Fatalf("unpacking tlshd: %v: %s", err, out)
	}
	lab.Main(m)
}

const secret = "attack at dawn;"

// hidden checks that a capture has traffic, and none of the secret.
func hidden(t *testing.T, capture *lab.Capture) {
	t.Helper()
	if seen := capture.Decode(t, `frame contains "STARTTLS"`, "frame.number"); len(seen) == 0 {
		t.Error("the capture has no STARTTLS")
	}
	if seen := capture.Decode(t, `frame contains "at dawn"`, "frame.number"); len(seen) > 0 {
		t.Errorf("%d packets show the file's bytes", len(seen))
	}
}

// TLS is on TCP alone, so one guest will do.
func TestLinux(t *testing.T) {
	g := lab.SIW(t)
	if g.Linux61(t) {
		t.Skip("Linux has RPC with TLS from 6.5 on")
	}
	config := certify(t, g.Share, fmt.Sprintf("DNS:host.lab.test,IP:%s,IP:%s", g.Host, g.Addr))
	lab.StartCommand(t, exec.Command("cp", "-a", tlshd+"/usr/lib/x86_64-linux-gnu", tlshd+"/usr/sbin/tlshd", g.Share)).Success(t)
	g.Run(t, `
		modprobe tls
		echo '%s host.lab.test' >>/etc/hosts
		cp /share/*.pem /run/
		for side in client server; do
			echo "[authenticate.$side]"
			echo x509.truststore=/run/ca.pem
			echo x509.certificate=/run/cert.pem
			echo x509.private_key=/run/key.pem
		done >/run/tlshd.conf`, g.Host)
	daemon := g.Start(t, "lib=/share/x86_64-linux-gnu; exec $lib/ld-linux-x86-64.so.2 --library-path $lib /share/tlshd -s -c /run/tlshd.conf")
	defer func() { t.Log(daemon.Output()) }()
	daemon.WaitFor(t, "Built from")
	g.Run(t, "timeout 60 sh -c 'until awk \"\\$2 == 16 && \\$3 != 0 && \\$4 != 0 { found = 1 } END { exit !found }\" /proc/net/netlink; do sleep 0.2; done'")
	data, capture := bytes.Repeat([]byte(secret), 80_001), g.Capture(t)

	served := lab.TempDir(t)
	dir, err := nfsd.OpenDir(served, &nfsd.DirConfig{StateDir: t.TempDir()})
	must(t, err)
	defer dir.Close()
	handler, err := nfsd.New(dir, &nfsd.Config{Allow: []netip.Prefix{netip.MustParsePrefix(g.Addr + "/32")}, NoRootSquash: true})
	must(t, err)
	defer handler.Close()
	const mountProgram = 100005
	server := &stream.Server{Handler: handler, TLS: config, Plain: []uint32{mountProgram}}
	serve(t, net.JoinHostPort(g.Host, "2049"), server)
	defer server.Close()

	for _, version := range []string{"3", "4.1"} {
		t.Run("OurClient,"+version, func(t *testing.T) {
			export := nfsmount.ExportDir(t, g)
			remote := map[string]string{"3": export, "4.1": "/" + path.Base(export)}[version]
			fsys, err := nfs.Mount(t.Context(), fmt.Sprintf("nfs://%s%s?vers=%s&proto=tcp&xprtsec=mtls", g.Addr, remote, version), &nfs.Config{TLS: config})
			must(t, err)
			defer fsys.Close()
			must(t, fsys.WriteFile(t.Context(), "file", data, 0o600))
			if got, err := fsys.ReadFile(t.Context(), "file"); err != nil || !bytes.Equal(got, data) {
				t.Errorf("the file reads as %d other bytes, %v", len(got), err)
			}
		})

		t.Run("OurServer,"+version, func(t *testing.T) {
			must(t, os.WriteFile(filepath.Join(served, "file"), data, 0o644))
			options := map[string]string{"3": "vers=3,nolock,mountport=2049,", "4.1": "vers=4.1,"}[version] + "proto=tcp,port=2049"
			nfsmount.New(t, g, options+",xprtsec=mtls", "host.lab.test:/").Run(t, "cp file copy"+version)
			if got, err := os.ReadFile(filepath.Join(served, "copy"+version)); err != nil || !bytes.Equal(got, data) {
				t.Errorf("the copy has %d other bytes, %v", len(got), err)
			}
		})
	}
	hidden(t, capture)
}
