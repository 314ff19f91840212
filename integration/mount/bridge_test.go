//go:build lab

package mount_test

import (
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
)

func startBridge(t *testing.T, g *lab.Guest, listen, to string, flags ...string) *lab.Process {
	t.Helper()
	args := append([]string{"bridge", "--provider", g.Provider, "--listen", listen, "--to", to, "--allow", g.Addr + "," + g.Host}, flags...)
	bridge := lab.Start(t, lab.Build(t, "cmd/rpcping"), args...)
	bridge.WaitFor(t, "bridging")
	return bridge
}

// bridgeToKnfsd puts RDMA in front of knfsd's TCP port.
func bridgeToKnfsd(t *testing.T, g *lab.Guest) *lab.Process {
	t.Helper()
	return startBridge(t, g, "rdma://"+g.Host, "tcp://"+g.Addr)
}

// mountBridge mounts a directory of knfsd's by RDMA to the tests' end of the link.
func mountBridge(t *testing.T, g *lab.Guest, options, dir string) *nfsmount.Mount {
	t.Helper()
	if strings.HasPrefix(options, "vers=3") {
		options += ",nolock,mountproto=tcp,mountport=20048,mounthost=" + g.Addr
	} else {
		dir = "/" + path.Base(dir)
	}
	return nfsmount.New(t, g, options+",proto=rdma,port=20049", g.Host+":"+dir)
}

func TestBridge(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		bridgeToKnfsd(t, g)
		for _, c := range []struct {
			options    string
			transports int
		}{
			{"vers=3", 1}, {"vers=4.0", 1}, {"vers=4.1", 1}, {"vers=4.2", 1}, {"vers=4.2,nconnect=4", 4},
		} {
			t.Run(c.options, func(t *testing.T) {
				if g.Linux61(t) {
					c.transports = 1 // it ignores nconnect over RDMA
				}
				dir := nfsmount.ExportDir(t, g)
				mountBridge(t, g, c.options, dir).CheckWorkload(t, nfsmount.GuestShell(g, dir), c.transports)
			})
		}
	})
}

func TestBridgeWithOutsidePrograms(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		bridgeToKnfsd(t, g)
		m := mountBridge(t, g, "vers=4.2", nfsmount.ExportDir(t, g))
		t.Run("Git", m.CheckGit)
		t.Run("Stress", m.CheckStress)
		m.CheckHealthy(t, 1)
	})
}

func TestDelegationRecall(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		t.Run("FromOurServer", func(t *testing.T) {
			bridgeToKnfsd(t, g)
			dir := nfsmount.ExportDir(t, g)
			m := mountBridge(t, g, "vers=4.1", dir)
			events := checkRecall(t, m, dir)
			for _, name := range []string{"xprtrdma_cb_call", "xprtrdma_cb_reply"} {
				if !slices.ContainsFunc(events, func(e lab.Event) bool { return e.Name == name }) {
					t.Errorf("the kernel's client traced no %s", name)
				}
			}
			m.CheckHealthy(t, 1)
		})
		t.Run("ToOurClient", func(t *testing.T) {
			startBridge(t, g, "tcp://"+g.Host+":2049", "rdma://"+g.Addr)
			dir := nfsmount.ExportDir(t, g)
			checkRecall(t, nfsmount.New(t, g, "vers=4.1,proto=tcp", g.Host+":/"+path.Base(dir)), dir)
		})
	})
}

// checkRecall has the client take a delegation, and a write on the server take it back.
func checkRecall(t *testing.T, m *nfsmount.Mount, dir string) []lab.Event {
	t.Helper()
	trace := m.Guest.Trace(t, "nfs4:nfs4_cb_recall", "nfsd:nfsd_cb_recall_done", "rpcrdma:xprtrdma_cb_call", "rpcrdma:xprtrdma_cb_reply")
	out := m.Run(t, `
		timeout 60 sh -c 'until grep -q "callback state: UP" /proc/fs/nfsd/clients/*/info; do sleep 0.1; done'
		echo before >`+dir+`/file
		exec 3<file
		grep -h 'type: deleg' /proc/fs/nfsd/clients/*/states
		echo after >>`+dir+`/file
		exec 3<&-
		cat file`)
	if !strings.HasSuffix(out, "before\nafter") {
		t.Errorf("the client does not see the write that recalled its delegation:\n%s", out)
	}
	events := trace.Stop(t)
	for name, field := range map[string]string{"nfs4_cb_recall": "error", "nfsd_cb_recall_done": "status"} {
		if !slices.ContainsFunc(events, func(e lab.Event) bool { return e.Name == name && e.Field(field) == "0" }) {
			t.Errorf("the kernel traced no successful %s:\n%s", name, trace.Text)
		}
	}
	return events
}
