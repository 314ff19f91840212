//go:build lab

// Package nfsd_test has Linux's NFS client mount `rpcping nfs serve`.
package nfsd_test

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func TestMain(m *testing.M) { lab.Main(m) }

// A server exports a directory to one guest, from a host of its own, as root.
type server struct {
	*lab.Process
	host       *lab.Host
	dir, state string
	guest      *lab.Guest
	flags      []string
}

func serve(t *testing.T, g *lab.Guest, flags ...string) *server {
	s := &server{host: lab.NewHost(t), dir: lab.TempDir(t), state: t.TempDir(), guest: g, flags: flags}
	s.start(t)
	return s
}

func (s *server) start(t *testing.T) {
	args := []string{"nfs", "serve", s.dir, "--state", s.state, "--allow", s.guest.Addr + "," + s.guest.Host,
		"--listen", "rdma://" + s.guest.Host + "?provider=" + s.guest.Provider, "--listen", "tcp://" + s.guest.Host}
	s.Process = s.host.Start(t, lab.Build(t, "cmd/rpcping"), append(args, s.flags...)...)
	s.WaitFor(t, "serving")
}

// v3 finds the ports without rpcbind, of which the two guests' servers could have only one.
const v3 = "rdma,vers=3,nolock,port=20049,mountport=2049,mountproto=tcp"

// TestRestart has a squashed root hold a file and a lock through a rename and kill -9.
func TestRestart(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		s := serve(t, g)
		m, old := nfsmount.New(t, g, "rdma", g.Host+":/"), nfsmount.New(t, g, v3, g.Host+":/")
		// The second server is newer than the mounts, and so would be cleaned up before them.
		defer m.Unmount(t)
		defer old.Unmount(t)
		flag := g.Run(t, "mktemp -u -p /run")
		holder := m.Start(t, fmt.Sprintf(`
			mkdir dir
			exec 3<>dir/file 4>%[1]s/dir/three
			flock -x 3
			echo stable >&3
			echo stable >&4
			sync dir/file %[1]s/dir/three
			echo holding
			until [ -e %[2]s ]; do sleep 0.2; done
			echo later >&3
			echo later >&4
			dd conv=fsync status=none </dev/null >&3
			dd conv=fsync status=none </dev/null >&4
			echo written
			while [ -e %[2]s ]; do sleep 0.2; done`, old.Dir, flag))
		holder.WaitFor(t, "holding")

		nfstest.Must(t, os.Rename(filepath.Join(s.dir, "dir"), filepath.Join(s.dir, "moved")))
		s.Signal(t, syscall.SIGKILL)
		s.Wait(t)
		backing := nfsmount.HostShell(s.dir)
		if got := backing(t, "cat moved/*; stat -c %u moved/file"); got != "stable\nstable\n65534" {
			t.Errorf("after the kill, the files and their owner are %q", got)
		}
		s.start(t)
		g.Run(t, "touch %s", flag)
		holder.WaitFor(t, "written")
		if got := backing(t, "cat moved/*"); got != "stable\nlater\nstable\nlater" {
			t.Errorf("the files have %q", got)
		}

		// Only another client can tell whether the server still knows of the lock.
		fsys, err := nfs.Mount(t.Context(), "nfs://"+g.Host+"/?vers=4.1&proto=tcp", nil)
		nfstest.Must(t, err)
		defer fsys.Close()
		f, err := fsys.OpenFile(t.Context(), "moved/file", os.O_RDWR, 0)
		nfstest.Must(t, err)
		defer f.Close()
		if locked, err := f.TryLock(nfs.Lock{}); locked || err != nil {
			t.Errorf("another client's try for Linux's lock gives %v, %v", locked, err)
		}
		g.Run(t, "rm %s", flag)
		holder.Success(t)
		nfstest.Must(t, f.Lock(nfs.Lock{}))
	})
}

func TestWorkload(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		// The other two pairs are among the slow tests.
		options := map[string]string{"rxe": "rdma", "siw": v3}[g.Driver]
		s := serve(t, g, "--no-root-squash")
		nfsmount.New(t, g, options, g.Host+":/").CheckWorkload(t, nfsmount.HostShell(s.dir), 1)
	})
}
