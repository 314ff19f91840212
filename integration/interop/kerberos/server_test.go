//go:build interop

package kerberos_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/internal/realm"
	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// A server is our NFS server, at the tests' end of a guest's link.
type server struct {
	g          *lab.Guest
	dir, state string
	keytab     string
	rdma       *xprt.Server
	stop       func()
}

func (s *server) start(t *testing.T, least gss.Service) {
	t.Helper()
	acceptor, err := krb5.NewAcceptor(s.keytab)
	must(t, err)
	dir, err := nfsd.OpenDir(s.dir, &nfsd.DirConfig{StateDir: s.state})
	must(t, err)
	handler, err := nfsd.New(dir, &nfsd.Config{
		Allow:        []netip.Prefix{netip.MustParsePrefix(s.g.Addr + "/32")},
		Kerberos:     acceptor,
		Security:     least,
		NoRootSquash: true,
		UserOf: func(caller gss.Caller) (*nfsd.User, error) {
			return map[string]*nfsd.User{"nfs/guest@LAB.TEST": {}}[caller.Principal], nil
		},
		Lease:     10 * time.Second,
		Telemetry: xprt.Telemetry{Logger: slog.New(slog.NewTextHandler(t.Output(), nil))},
	})
	must(t, err)
	p, err := provider.New(s.g.Provider, nil)
	must(t, err)
	rdmaListener, err := xprt.Listen(context.Background(), p, net.JoinHostPort(s.g.Host, "20049"))
	must(t, err)
	tcpListener, err := net.Listen("tcp", net.JoinHostPort(s.g.Host, "2049"))
	must(t, err)
	rdma, tcp := &xprt.Server{Handler: handler}, &stream.Server{Handler: handler}
	var serving sync.WaitGroup
	serving.Go(func() { _ = rdma.Serve(rdmaListener) })
	serving.Go(func() { _ = tcp.Serve(tcpListener) })
	s.rdma, s.stop = rdma, func() {
		rdma.Close()
		tcp.Close()
		serving.Wait()
		handler.Close()
		dir.Close()
	}
}

// mount leaves the choice of service to the client if options does.
func (s *server) mount(t *testing.T, host, version, options string, want gss.Service) *nfsmount.Mount {
	t.Helper()
	options += "proto=rdma,port=20049,vers=" + version
	if version == "3" {
		options += ",nolock,mountproto=tcp,mountport=2049"
	}
	return realm.Mount(t, s.g, options, host+":/", want.String())
}

// copyScript moves a file each way through a mount, in sizes that need each kind of chunk.
const copyScript = `
	[ -e /run/secret ] || head -c 1200003 /dev/urandom >/run/secret
	dd if=/run/secret of=file bs=1M oflag=direct status=none
	dd if=file bs=1M iflag=direct status=none | cmp /run/secret
	echo small >small
	ls | grep -x small >/dev/null
`

// through keeps a file moving while fault runs, and then compares what the server has.
func (s *server) through(t *testing.T, m *nfsmount.Mount, fault func()) {
	t.Helper()
	load := m.Start(t, `rm -f file /run/stop; while [ -z "$last" ]; do [ ! -e /run/stop ] || last=1`+copyScript+`echo copied; done`)
	load.WaitFor(t, "copied")
	fault()
	s.g.Run(t, "touch /run/stop")
	load.Success(t)
	if got, want := nfsmount.HostShell(s.dir)(t, "cksum <file; stat -c %u file"), s.g.Run(t, "cksum </run/secret; echo 0"); got != want {
		t.Errorf("the server's file has the sum and the owner %q, want %q", got, want)
	}
	if stats := m.Stats(t); stats.BadReplies != 0 {
		t.Errorf("mountstats has %+v", stats)
	}
}

func (s *server) cut() {
	for _, conn := range s.rdma.Conns() {
		conn.Close()
	}
}

func TestLinuxClient(t *testing.T) {
	const domain = ".lab.test" // rpc.gssd replaces a name that has no dot.
	const name = "nfsd" + domain
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		hosts := []string{name}
		for _, enctype := range enctypes {
			hosts = append(hosts, enctype+domain)
		}
		r, keytab := realm.Join(t, g, "sys", hosts...)
		s := &server{g: g, dir: lab.TempDir(t), state: t.TempDir(), keytab: keytab}
		s.start(t, 0)
		t.Cleanup(func() { s.stop() })

		// This comes first, while rpc.gssd has no longer ticket. It is the granting ticket that
		// expires: with only the server's cut short, Linux fails writes in that one's last second.
		t.Run("Expiry", func(t *testing.T) {
			r.Admin(t, "modprinc", "-maxlife", briefLife.String(), "nfs/guest")
			defer r.Admin(t, "modprinc", "-maxlife", "1h", "nfs/guest")
			s.through(t, s.mount(t, name, "4.1", "sec=krb5p,", gss.Privacy), func() { time.Sleep(briefLife + 2*time.Second) })
		})
		for _, version := range []string{"3", "4.1"} {
			for _, service := range services {
				t.Run(fmt.Sprint(version, ",", service), func(t *testing.T) {
					m := s.mount(t, name, version, fmt.Sprint("sec=", service, ","), service)
					s.through(t, m, s.cut)
					if got := m.Run(t, "chown 1:2 small; stat -c %u:%g small; rm small"); got != "1:2" {
						t.Errorf("after chown the owners are %s", got)
					}
				})
			}
		}
		t.Run("Capture", func(t *testing.T) {
			must(t, os.WriteFile(filepath.Join(s.dir, "plan"), []byte("attack at dawn"), 0o644))
			for _, service := range services[1:] {
				m, capture := s.mount(t, name, "3", fmt.Sprint("sec=", service, ","), service), g.Capture(t)
				m.Run(t, "cp plan copy; sync copy")
				if seen := capture.Decode(t, `frame contains "at dawn"`, "frame.number"); (len(seen) > 0) != (service == gss.Integrity) {
					t.Errorf("with %v, %d packets show the file's bytes", service, len(seen))
				}
			}
		})
		// The client finds krb5p by itself, and the server takes nothing less.
		restart := func() {
			s.stop()
			s.start(t, gss.Privacy)
		}
		restart()
		for _, version := range []string{"3", "4.1"} {
			t.Run("Restart,"+version, func(t *testing.T) { s.through(t, s.mount(t, name, version, "", gss.Privacy), restart) })
		}
		for _, enctype := range enctypes {
			t.Run(enctype, func(t *testing.T) {
				r.Admin(t, "setstr", "nfs/"+enctype+domain, "session_enctypes", enctype)
				s.through(t, s.mount(t, enctype+domain, "3", "sec=krb5p,", gss.Privacy), func() {})
			})
		}
		for _, sec := range []string{"sys", "krb5i"} {
			if _, err := nfsmount.Try(t, g, "proto=rdma,port=20049,vers=4.1,sec="+sec, name+":/"); err == nil {
				t.Errorf("a mount with sec=%s succeeds", sec)
			}
		}
	})
}
