//go:build interop

// Package bridge_test runs the set-ups of docs/bridge.md against other people's servers.
package bridge_test

import (
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func startBridge(t *testing.T, host *lab.Host, flags ...string) *lab.Process {
	t.Helper()
	bridge := host.Start(t, lab.Build(t, "cmd/rpcping"), append([]string{"bridge"}, flags...)...)
	bridge.WaitFor(t, "bridging")
	return bridge
}

// frontFor is the flags of a bridge that a guest mounts with no port options.
func frontFor(g *lab.Guest) []string {
	return []string{"--listen", "rdma://" + g.Host + "?provider=" + g.Provider, "--listen", "tcp://" + g.Host, "--rpcbind", "--allow", g.Addr}
}

// wantVersion checks which version a mount has come to.
func wantVersion(t *testing.T, m *nfsmount.Mount, version string) {
	t.Helper()
	if line := m.Guest.Run(t, "grep ' %s ' /proc/mounts", m.Dir); !strings.Contains(line, "vers="+version+",") {
		t.Errorf("want version %s: %s", version, line)
	}
}

func TestRclone(t *testing.T) {
	g, host, dir := lab.RXE(t), lab.NewHost(t), lab.TempDir(t)
	host.StartRpcbind(t) // here the bridge registers; in integration/mount it answers on port 111 itself
	cache := lab.TempDir(t)
	host.StartRclone(t, "127.0.0.1:2049", dir, "--cache-dir", cache, "--vfs-write-back", "1s")
	startBridge(t, host, append(frontFor(g), "--to", "tcp://127.0.0.1")...)
	m := nfsmount.New(t, g, "rdma,nolock", g.Host+":/")
	wantVersion(t, m, "3")
	// rclone writes to its cache first, and to the directory later.
	m.CheckFiles(t, func(t *testing.T, script string) string {
		return nfsmount.HostShell(dir)(t, `while grep -rqs '"Dirty": true' `+cache+"/vfsMeta; do sleep 0.2; done\n"+script)
	}, 1)
}

func TestGanesha(t *testing.T) {
	g, host, dir := lab.SIW(t), lab.NewHost(t), lab.TempDir(t)
	rpcbind := host.StartRpcbind(t)
	host.StartGanesha(t, "127.0.0.1", dir)
	bridge := startBridge(t, host, append(frontFor(g), "--to", "tcp://127.0.0.1")...)
	for options, version := range map[string]string{"rdma": "4.2", "rdma,vers=3,nolock": "3"} {
		t.Run(options, func(t *testing.T) {
			m := nfsmount.New(t, g, options, g.Host+":/export")
			wantVersion(t, m, version)
			m.Run(t, "mkdir "+version)
			m.Within(version).CheckWorkload(t, nfsmount.HostShell(filepath.Join(dir, version)), 1)
		})
	}

	// A new rpcbind knows nothing, until the bridge tells it again.
	rpcbind.Signal(t, syscall.SIGKILL)
	rpcbind.Wait(t)
	host.StartRpcbind(t)
	listed := func() bool { return strings.Contains(g.Run(t, "rpcinfo %s", g.Host), " rdma ") }
	for start := time.Now(); !listed(); {
		if time.Since(start) > time.Minute {
			t.Fatal("the bridge does not register again")
		}
	}
	bridge.Signal(t, syscall.SIGTERM)
	if out := bridge.Success(t); listed() || strings.Contains(out, "not the bridge's") {
		t.Errorf("the bridge has left its entries in rpcbind, or warned of others':\n%s", out)
	}
}

func TestKnfsd(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		dir := nfsmount.ExportDir(t, g)
		g.Run(t, "exportfs -o rw,secure,no_root_squash,no_subtree_check,fsid=0 '*:/export'")
		t.Cleanup(func() { g.Run(t, "exportfs -o rw,insecure,no_root_squash,no_subtree_check,fsid=0 '*:/export'") })
		startBridge(t, lab.NewHost(t), append(frontFor(g), "--to", "tcp://"+g.Addr, "--reserved-port")...)
		options, source, version := "rdma", "/"+path.Base(dir), "4.2"
		if g.Driver == "siw" {
			options, source, version = "rdma,vers=3,nolock", dir, "3"
		}
		m := nfsmount.New(t, g, options, g.Host+":"+source)
		wantVersion(t, m, version)
		m.CheckWorkload(t, nfsmount.GuestShell(g, dir), 1)
	})
}
