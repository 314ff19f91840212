//go:build interop

package bridge_test

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
)

// bridgeName is the host name that clients mount, and so ask a ticket for.
const bridgeName = "bridge.lab.test"

// joinRealm starts a KDC of MIT's at the tests' end of the guest's link, and has
// the guest's client and server use it.
func joinRealm(t *testing.T, g *lab.Guest) {
	t.Helper()
	tree, dir := lab.Unpack(t, "krb5-kdc", "krb5-admin-server"), lab.TempDir(t)
	config := fmt.Sprintf(`
[libdefaults]
default_realm = LAB.TEST
dns_lookup_kdc = false
dns_canonicalize_hostname = false
rdns = false
[realms]
LAB.TEST = {
	kdc = %[1]s
	kdc_listen = %[1]s:88
	kdc_tcp_listen = %[1]s:88
	database_name = %[2]s/principals
	key_stash_file = %[2]s/stash
}
[dbmodules]
db_module_dir = %[3]s
[logging]
kdc = STDERR
`, g.Host, dir, tree.Path("/usr/lib/x86_64-linux-gnu/krb5/plugins/kdb"))
	file := filepath.Join(g.Share, "krb5.conf")
	if err := os.WriteFile(file, []byte(config), 0o644); err != nil {
		t.Fatal(err)
	}
	run := func(program string, args ...string) *lab.Process {
		cmd := exec.Command(tree.Path("/usr/sbin/"+program), args...)
		cmd.Env = append(cmd.Environ(), tree.Env(), "KRB5_CONFIG="+file, "KRB5_KDC_PROFILE="+file)
		return lab.StartCommand(t, cmd)
	}
	run("kdb5_util", "create", "-s", "-P", "a password for tests").Success(t)
	for _, principal := range []string{"nfs/guest", "nfs/" + bridgeName} {
		run("kadmin.local", "addprinc", "-randkey", principal).Success(t)
		run("kadmin.local", "ktadd", "-k", filepath.Join(g.Share, "krb5.keytab"), principal).Success(t)
	}
	run("krb5kdc", "-n").WaitForPort(t, g.Host+":88")

	g.Run(t, `
		cp /share/krb5.conf /etc/
		mv /share/krb5.keytab /etc/
		printf '%s %s\n127.0.0.3 guest\n127.0.0.1 localhost\n' >/etc/hosts
		modprobe -a rpcsec_gss_krb5 cts
		mkdir -p /run/rpc_pipefs
		mountpoint -q /run/rpc_pipefs || mount -t rpc_pipefs pipefs /run/rpc_pipefs
		exportfs -o rw,insecure,no_root_squash,no_subtree_check,fsid=0,sec=sys:krb5:krb5i:krb5p '*:/export'`, g.Host, bridgeName)
	// With -n the server takes any key in its keytab, and so the bridge's name.
	g.Start(t, "exec rpc.svcgssd -f -n")
	g.Start(t, "exec rpc.idmapd -f")
	// Debian 12's rpc.gssd now and then dies of a null pointer during a mount.
	g.Start(t, "until rpc.gssd -f; do echo crashed >>/run/gssd-crashes; done")
	waitForDaemons(t, g)
}

func waitForDaemons(t *testing.T, g *lab.Guest) {
	t.Helper()
	for _, file := range []string{"auth.rpcsec.init/channel", "rpc_pipefs/gssd"} {
		g.Run(t, "timeout 60 sh -c 'until ls -l /proc/[0-9]*/fd 2>/dev/null | grep -q %s; do sleep 0.2; done'", file)
	}
}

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
	m, err := nfsmount.Try(t, g, options, bridgeName+":"+source)
	if err != nil && g.Run(t, "sleep 1; cat /run/gssd-crashes 2>/dev/null && rm /run/gssd-crashes || true") != "" {
		t.Logf("rpc.gssd crashed, so this is tried again: %v", err)
		waitForDaemons(t, g)
		m, err = nfsmount.Try(t, g, options, bridgeName+":"+source)
	}
	if err != nil {
		t.Fatal(err)
	}
	if line := g.Run(t, "grep ' %s ' /proc/mounts", m.Dir); !strings.Contains(line, "sec="+flavor+",") || !strings.Contains(line, ",proto="+transport+",") {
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
		joinRealm(t, g)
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
