package nfsd_test

import (
	"os"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

// memoryDir returns an empty directory on a tmpfs, where syncing takes no time.
func memoryDir(t testing.TB) string {
	dir, err := os.MkdirTemp("/dev/shm", "nfsd")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

func openDir(t testing.TB, path, state string) *nfsd.Dir {
	t.Helper()
	dir, err := nfsd.OpenDir(path, &nfsd.DirConfig{StateDir: state})
	must(t, err)
	t.Cleanup(func() { must(t, dir.Close()) })
	return dir
}

var trusting = &nfsd.Config{NoRootSquash: true}

func TestClientSuite(t *testing.T) {
	for _, version := range []string{"3", "4.1"} {
		for _, proto := range []string{"rdma", "tcp"} {
			t.Run(version+"/"+proto, func(t *testing.T) {
				s := newSite(t, newServer(t, openDir(t, memoryDir(t), memoryDir(t)), trusting))
				nfstest.Run(t, nfstest.Target{
					Mount:   func(t *testing.T, dir string) *nfs.FS { return s.mount(t, version, proto, dir) },
					Large:   3<<20 + 5,
					Entries: 2000,
					Lacks:   []string{"4.2"},
				})
			})
		}
	}
}

func TestClientModel(t *testing.T) {
	for seed, version := range []string{"3", "4.1"} {
		t.Run(version, func(t *testing.T) {
			path, state := memoryDir(t), memoryDir(t)
			dir := openDir(t, path, state)
			s := newSite(t, newServer(t, dir, trusting))
			var faults sync.Mutex
			nfstest.Model{
				CutOneIn: 100,
				Cut: func() {
					faults.Lock()
					defer faults.Unlock()
					s.stop()
					s.start(s.handler.Load())
				},
				Seed:     uint64(seed),
				Steps:    1000,
				MaxIO:    100 << 10,
				Restarts: 3,
				Restart: func() {
					faults.Lock()
					defer faults.Unlock()
					s.stop()
					must(t, s.handler.Load().Close())
					must(t, dir.Close())
					dir = openDir(t, path, state)
					s.start(newServer(t, dir, trusting))
				},
			}.Run(t, s.mount(t, version, "rdma", ""))
		})
	}
}
