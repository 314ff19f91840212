//go:build interop

package bridge_test

import (
	"fmt"
	"path"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/internal/realm"
	"github.com/xprtrdma/xprtrdma/integration/lab"
)

// bridgeName is the host name that clients mount, and so ask a ticket for.
const bridgeName = "bridge.lab.test"

// copyScript moves a file each way through a mount, in sizes that need each kind
// of chunk, and compares it with what the server has in dir.
func copyScript(dir string) string {
	return `
		[ -e /run/secret ] || head -c 1200003 /dev/urandom >/run/secret
		dd if=/run/secret of=file bs=1M oflag=direct status=none
		cmp /run/secret ` + dir + `/file
		dd if=file bs=1M iflag=direct status=none | cmp /run/secret
		echo small >small
		[ "$(cat ` + dir + `/small)" = small ]
		ls | grep -x small >/dev/null
	`
}

func mountKerberos(t *testing.T, g *lab.Guest, transport, version, flavor string) (m *nfsmount.Mount, dir string) {
	t.Helper()
	dir = nfsmount.ExportDir(t, g)
	options, source := fmt.Sprintf("%s,vers=%s,sec=%s", transport, version, flavor), "/"+path.Base(dir)
	if version == "3" {
		options, source = options+",nolock", dir
	}
	m = realm.Mount(t, g, options, bridgeName+":"+source, flavor)
	if line := g.Run(t, "grep ' %s ' /proc/mounts", m.Dir); !strings.Contains(line, ",proto="+transport+",") {
		t.Errorf("the mount is %s", line)
	}
	return m, dir
}

func everyFlavor(t *testing.T, g *lab.Guest, transport string) {
	for _, version := range []string{"3", "4.0", "4.2"} {
		for _, flavor := range []string{"krb5", "krb5i", "krb5p"} {
			t.Run(version+","+flavor, func(t *testing.T) {
				m, dir := mountKerberos(t, g, transport, version, flavor)
				m.Run(t, copyScript(dir))
			})
		}
	}
}

// copyThrough makes a fault while copies go on, and has one more succeed after it.
func copyThrough(t *testing.T, m *nfsmount.Mount, dir string, fault func()) {
	t.Helper()
	load := m.Start(t, `while [ -z "$last" ]; do [ ! -e `+dir+`/stop ] || last=1`+copyScript(dir)+`echo copied; done`)
	load.WaitFor(t, "copied")
	fault()
	m.Guest.Run(t, "touch %s/stop", dir)
	load.Success(t)
}

func TestKerberos(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		realm.Join(t, g, "sys:krb5:krb5i:krb5p", bridgeName)
		host := lab.NewHost(t)

		t.Run("RDMAToTCP", func(t *testing.T) {
			flags := append(frontFor(g), "--to", "tcp://"+g.Addr)
			bridge := startBridge(t, host, flags...)
			everyFlavor(t, g, "rdma")

			m, dir := mountKerberos(t, g, "rdma", "4.2", "krb5p")
			defer m.Unmount(t) // while the second bridge runs
			copyThrough(t, m, dir, func() {
				bridge.Signal(t, syscall.SIGKILL)
				bridge.Wait(t)
				startBridge(t, host, flags...)
			})
			if s := m.Stats(t); s.Connects < 2 || s.BadReplies != 0 {
				t.Errorf("mountstats has %+v; want a second connect and no bad reply", s)
			}
		})

		t.Run("TCPToRDMA", func(t *testing.T) {
			// Stopped in the middle of a Read, knfsd can destroy its queue pair with its own MRs still out.
			g.AllowWarning("ib_destroy_qp_user", "svc_rdma_free", "nfsd_destroy_serv")
			bridge := startBridge(t, host, "--listen", "tcp://"+g.Host, "--rpcbind", "--allow", g.Addr, "--to", "rdma://"+g.Addr+"?provider="+g.Provider)
			everyFlavor(t, g, "tcp")

			m, dir := mountKerberos(t, g, "tcp", "3", "krb5i")
			copyThrough(t, m, dir, func() {
				g.Run(t, "knfsd stop")
				bridge.WaitFor(t, "level=WARN")
				g.Run(t, "knfsd start")
			})
		})
	})
}
