//go:build interop

// Package nfsclient_test runs package nfs against other people's servers: Linux's
// in the guests, and go-nfs, rclone and NFS-Ganesha behind the bridge.
package nfsclient_test

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	large   = 3<<20 + 1
	entries = 20_000

	// doubtTime keeps the tests that cut connections short. Their servers have reply caches.
	doubtTime = 100 * time.Millisecond
)

var (
	must     = nfstest.Must
	versions = []string{"3", "4.1"}
)

// mounter returns a function that mounts directories below the one that url names.
func mounter(url string, cfg nfs.Config) func(*testing.T, string) *nfs.FS {
	return func(t *testing.T, dir string) *nfs.FS {
		t.Helper()
		fsys, err := nfs.Mount(t.Context(), url+path.Join("/", dir), &cfg)
		must(t, err)
		t.Cleanup(func() { must(t, fsys.Close()) })
		return fsys
	}
}

// local describes a server in the namespace, which has dir as url.
func local(dir, url string, cfg nfs.Config, lacks ...string) nfstest.Target {
	cfg.Provider = iwarp.New(nil)
	return nfstest.Target{
		Mount: mounter(url, cfg), Large: large, Entries: entries, Lacks: lacks,
		Fill: func(t *testing.T, name string, entries int) {
			must(t, os.Mkdir(filepath.Join(dir, name), 0o755))
			for i := range entries {
				must(t, os.WriteFile(filepath.Join(dir, name, fmt.Sprint(i)), nil, 0o644))
			}
		},
	}
}

// startBridge puts RDMA on the default port of ip, in front of a server's TCP port.
func startBridge(t *testing.T, ip, to string) {
	lab.Start(t, lab.Build(t, "cmd/rpcping"), "bridge", "--provider", "iwarp", "--listen", "rdma://"+ip, "--to", "tcp://"+to).WaitFor(t, "bridging")
}

// go-nfs misreads the arguments of LINK, makes no special files, and keeps a path for
// each handle. rclone is built on it.
var goNFSLacks = []string{"HardLinks", "SpecialFiles", "LastingHandles", "Owners"}

func TestGoNFS(t *testing.T) {
	const ip = "127.0.0.2"
	dir := lab.TempDir(t)
	lab.Start(t, lab.Build(t, "examples/gonfs"), "-provider", "iwarp", "-host", ip, "-port", "20050", dir).WaitFor(t, "serving")
	startBridge(t, ip, ip+":20048")
	nfstest.Run(t, local(dir, "nfs://"+ip, nfs.Config{MountPort: 20048}, goNFSLacks...))
}

// rclone keeps no permissions.
func TestRclone(t *testing.T) {
	const ip = "127.0.0.3"
	dir := lab.TempDir(t)
	lab.NewHost(t).StartRclone(t, ip+":2049", dir, "--links")
	startBridge(t, ip, ip+":2049")
	nfstest.Run(t, local(dir, "nfs://"+ip, nfs.Config{MountPort: 2049}, append(goNFSLacks, "Modes")...))
}

func TestGanesha(t *testing.T) {
	const ip = "127.0.0.4"
	dir, host := lab.TempDir(t), lab.NewHost(t)
	host.StartRpcbind(t)
	ganesha := host.StartGanesha(t, ip, dir)
	top := t
	restart := func() {
		ganesha.Signal(top, syscall.SIGKILL)
		<-ganesha.Done()
		ganesha = host.StartGanesha(top, ip, dir)
	}
	startBridge(t, ip, ip+":2049")
	for _, version := range versions {
		t.Run(version, func(t *testing.T) {
			must(t, os.Mkdir(filepath.Join(dir, version), 0o777))
			target := local(filepath.Join(dir, version), "nfs://"+ip+"/export/"+version, nfs.Config{Version: version}, "LinkTimes", "Xattrs")
			nfstest.Run(t, target)

			t.Run("Sharing", func(t *testing.T) {
				must(t, os.Mkdir(filepath.Join(dir, version, "shared"), 0o777))
				mount := mounter("nfs://"+ip+"/export/"+version, nfs.Config{Version: version, TCP: true, DoubtTime: doubtTime})
				nfstest.Sharing{Seed: 2, Steps: 200, MaxIO: 100_000, Restart: restart, Restarts: 1, Graceless: true}.
					Run(t, mount(t, "shared"), mount(t, "shared"))
			})

			must(t, os.Mkdir(filepath.Join(dir, version, "model"), 0o777))
			p := &cuttable{Provider: iwarp.New(nil)}
			fsys := mounter("nfs://"+ip+"/export/"+version, nfs.Config{Version: version, Provider: p, DoubtTime: doubtTime})(t, "model")
			t.Run("Model", func(t *testing.T) {
				nfstest.Model{Seed: 2, Steps: 2000, MaxIO: 100_000, Cut: p.cut, CutOneIn: 20}.Run(t, fsys)
			})
		})
	}
}

// It needs port 111, and so the lab's namespace.
func TestPortThatOnlyRpcbindKnows(t *testing.T) {
	host := netip.MustParseAddr("127.0.0.5")
	addr := netip.AddrPortFrom(host, nfstest.Start(t, memlink.New(), host, nfstest.Faults{}).MountPort)
	var responder rpcbind.Responder
	must(t, responder.Set(append(rpcbind.Mappings("tcp", addr, 100003, 3, 4), rpcbind.Mappings("tcp", addr, 100005, 3)...)))
	l, err := net.Listen("tcp", netip.AddrPortFrom(host, 111).String())
	must(t, err)
	go func() { _ = responder.Serve(t.Context(), l) }() // until the test ends
	for _, version := range versions {
		fsys := mounter("nfs://"+host.String()+nfstest.Export, nfs.Config{TCP: true, Version: version})(t, "")
		must(t, fsys.WriteFile(t.Context(), version, nil, 0o644))
	}
}
