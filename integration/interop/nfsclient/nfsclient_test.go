//go:build interop

// Package nfsclient_test runs package nfs against other people's servers: Linux's
// in the guests, and go-nfs, rclone and NFS-Ganesha behind the bridge.
package nfsclient_test

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	large   = 3<<20 + 1
	entries = 20_000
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

// go-nfs misreads the arguments of LINK, and rclone is built on it.
func TestGoNFS(t *testing.T) {
	const ip = "127.0.0.2"
	dir := lab.TempDir(t)
	lab.Start(t, lab.Build(t, "examples/gonfs"), "-provider", "iwarp", "-host", ip, "-port", "20050", dir).WaitFor(t, "serving")
	startBridge(t, ip, ip+":20048")
	nfstest.Run(t, local(dir, "nfs://"+ip, nfs.Config{MountPort: 20048}, "HardLinks"))
}

// rclone keeps no permissions.
func TestRclone(t *testing.T) {
	const ip = "127.0.0.3"
	dir := lab.TempDir(t)
	lab.NewHost(t).StartRclone(t, ip+":2049", dir, "--links")
	startBridge(t, ip, ip+":2049")
	nfstest.Run(t, local(dir, "nfs://"+ip, nfs.Config{MountPort: 2049}, "HardLinks", "Modes"))
}

func TestGanesha(t *testing.T) {
	const ip = "127.0.0.4"
	dir, host := lab.TempDir(t), lab.NewHost(t)
	host.StartRpcbind(t)
	host.StartGanesha(t, ip, dir)
	startBridge(t, ip, ip+":2049")
	for _, version := range versions {
		t.Run(version, func(t *testing.T) {
			must(t, os.Mkdir(filepath.Join(dir, version), 0o777))
			target := local(filepath.Join(dir, version), "nfs://"+ip+"/export/"+version, nfs.Config{Version: version})
			nfstest.Run(t, target)

			must(t, os.Mkdir(filepath.Join(dir, version, "model"), 0o777))
			p := &cuttable{Provider: iwarp.New(nil)}
			fsys := mounter("nfs://"+ip+"/export/"+version, nfs.Config{Version: version, Provider: p})(t, "model")
			nfstest.Model{Seed: 2, Steps: 2000, MaxIO: 100_000, Cut: p.cut, CutOneIn: 20}.Run(t, fsys)
		})
	}
}
