//go:build interop

// Package nfsd_test runs other people's clients and programs against `rpcping nfs serve`.
package nfsd_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
)

func TestMain(m *testing.M) { lab.Main(m) }

// serve exports a new directory as root, with rpcbind, and returns its path.
func serve(t *testing.T, flags ...string) string {
	dir := lab.TempDir(t)
	args := append([]string{"nfs", "serve", dir, "--state", t.TempDir(), "--rpcbind"}, flags...)
	lab.NewHost(t).Start(t, lab.Build(t, "cmd/rpcping"), args...).WaitFor(t, "serving")
	return dir
}

// TestLinux mounts with no port, and with no version or with 3.
func TestLinux(t *testing.T) {
	t.Run("Boot", func(t *testing.T) { lab.Each(t, func(*testing.T, *lab.Guest) {}) })
	flags := []string{"--no-root-squash"}
	for _, g := range []*lab.Guest{lab.RXE(t), lab.SIW(t)} {
		// To a server of version 4, two clients with one name are one that keeps restarting.
		g.Run(t, "hostname guest-%s", g.Driver)
		t.Cleanup(func() { g.Run(t, "hostname guest") })
		flags = append(flags, "--allow", g.Addr, "--listen", "rdma://"+g.Host+"?provider="+g.Provider, "--listen", "tcp://"+g.Host)
	}
	dir := serve(t, flags...)
	for version, options := range map[string]string{"4.1": "rdma", "3": "rdma,vers=3,nolock"} {
		t.Run(version, func(t *testing.T) {
			lab.Each(t, func(t *testing.T, g *lab.Guest) {
				sub := g.Driver + version
				m := nfsmount.New(t, g, options, g.Host+":/")
				m.Run(t, "grep ' "+m.Dir+" .*vers="+version+",' /proc/mounts; mkdir "+sub)
				m = m.Within(sub)
				m.CheckWorkload(t, nfsmount.HostShell(filepath.Join(dir, sub)), 1)
				t.Run("Git", m.CheckGit)
				t.Run("Stress", m.CheckStress)
			})
		})
	}
}

// TestLibnfs uses version 3, since Debian's libnfs has no 4.1.
func TestLibnfs(t *testing.T) {
	tree, dir, local := lab.Unpack(t, "libnfs-utils"), serve(t), lab.TempDir(t)
	run := func(program string, args ...string) string {
		t.Helper()
		cmd := exec.Command(tree.Path("/usr/bin/"+program), args...)
		cmd.Env = append(cmd.Environ(), tree.Env())
		return lab.StartCommand(t, cmd).Success(t)
	}
	data := nfstest.Noise(5<<20 + 1)
	nfstest.Must(t, os.WriteFile(local+"/out", data, 0o644))
	nfsmount.HostShell(dir)(t, "mkdir -m 777 sub; cd sub; seq -f 'entry-%g' 3000 | xargs touch")

	run("nfs-cp", local+"/out", "nfs://127.0.0.1/sub/file")
	run("nfs-cp", "nfs://127.0.0.1/sub/file", local+"/back")
	for _, name := range []string{dir + "/sub/file", local + "/back"} {
		if got, err := os.ReadFile(name); !bytes.Equal(got, data) {
			t.Errorf("%s has %d bytes that are not the %d that were sent: %v", name, len(got), len(data), err)
		}
	}
	if list := run("nfs-ls", "-R", "nfs://127.0.0.1/"); strings.Count(list, "sub/entry-") != 3000 || !strings.Contains(list, "5242881") {
		t.Errorf("the listing has %d of 3000 entries, or lacks the file's size:\n%.500s", strings.Count(list, "sub/entry-"), list)
	}
}
