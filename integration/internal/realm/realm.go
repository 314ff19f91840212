//go:build linux

// Package realm runs MIT's KDC in the lab's namespace, and has a guest's NFS client and
// server use it.
package realm

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
)

// A Realm is a running KDC. Its principals have keys of all four AES enctypes.
type Realm struct {
	Name   string
	Config string // a krb5.conf for its clients, which turns every use of DNS off

	tree lab.Tree
	addr string
	kdc  *lab.Process
}

// Start runs a KDC at addr until the test ends.
func Start(t *testing.T, name, addr string) *Realm {
	t.Helper()
	r := &Realm{Name: name, tree: lab.Unpack(t, "krb5-kdc", "krb5-admin-server", "krb5-user"), addr: addr}
	dir := lab.TempDir(t)
	r.Config = filepath.Join(dir, "krb5.conf")
	config := fmt.Sprintf(`
[libdefaults]
default_realm = %[1]s
dns_lookup_kdc = false
dns_canonicalize_hostname = false
rdns = false
[realms]
%[1]s = {
	kdc = %[2]s
	kdc_listen = %[2]s
	kdc_tcp_listen = %[2]s
	database_name = %[3]s/principals
	key_stash_file = %[3]s/stash
	supported_enctypes = aes256-sha1:normal aes128-sha1:normal aes256-sha2:normal aes128-sha2:normal
}
[dbmodules]
db_module_dir = %[4]s
[logging]
kdc = STDERR
`, name, addr, dir, r.tree.Path("/usr/lib/x86_64-linux-gnu/krb5/plugins/kdb"))
	if err := os.WriteFile(r.Config, []byte(config), 0o644); err != nil {
		t.Fatal(err)
	}
	r.start(t, "/usr/sbin/kdb5_util", "create", "-s", "-P", "a password for tests").Success(t)
	r.Restart(t)
	return r
}

// Restart starts the KDC anew, so that it reads Config again.
func (r *Realm) Restart(t *testing.T) {
	t.Helper()
	if r.kdc != nil {
		r.kdc.Signal(t, syscall.SIGTERM)
		r.kdc.Wait(t)
	}
	r.kdc = r.start(t, "/usr/sbin/krb5kdc", "-n")
	r.kdc.WaitForPort(t, r.addr)
}

func (r *Realm) start(t *testing.T, program string, args ...string) *lab.Process {
	t.Helper()
	cmd := exec.Command(r.tree.Path(program), args...)
	cmd.Env = append(cmd.Environ(), r.tree.Env(), "KRB5_CONFIG="+r.Config, "KRB5_KDC_PROFILE="+r.Config)
	return lab.StartCommand(t, cmd)
}

// Admin runs a command of kadmin's.
func (r *Realm) Admin(t *testing.T, args ...string) {
	t.Helper()
	r.start(t, "/usr/sbin/kadmin.local", args...).Success(t)
}

// Add makes principals, and returns a keytab that has them all.
func (r *Realm) Add(t *testing.T, principals ...string) (keytab string) {
	t.Helper()
	keytab = filepath.Join(lab.TempDir(t), "keytab")
	for _, principal := range principals {
		r.Admin(t, "addprinc", "-randkey", principal)
		r.Admin(t, "ktadd", "-k", keytab, principal)
	}
	return keytab
}

// Kinit runs kinit.
func (r *Realm) Kinit(t *testing.T, args ...string) {
	t.Helper()
	r.start(t, "/usr/bin/kinit", args...).Success(t)
}

// Join starts the realm LAB.TEST at the tests' end of a guest's link, and has the guest
// use it until the test ends. To the guest, each of hosts is a name of the tests' end.
//
// The guest gets the keys of nfs/guest, and of nfs/ with its address and with each of
// hosts. Join returns a keytab with them too. knfsd exports with the flavors of sec.
func Join(t *testing.T, g *lab.Guest, sec string, hosts ...string) (r *Realm, keytab string) {
	t.Helper()
	r = Start(t, "LAB.TEST", net.JoinHostPort(g.Host, "88"))
	principals := []string{"nfs/guest", "nfs/" + g.Addr}
	for _, host := range hosts {
		principals = append(principals, "nfs/"+host)
	}
	keytab = r.Add(t, principals...)
	lab.StartCommand(t, exec.Command("cp", r.Config, keytab, g.Share)).Success(t)

	const export = "exportfs -o rw,insecure,no_root_squash,no_subtree_check,fsid=0,sec=%s '*:/export'"
	t.Cleanup(func() { g.Run(t, export, "sys") })
	g.Run(t, `
		mv /share/krb5.conf /etc/
		mv /share/keytab /etc/krb5.keytab
		rm -f /tmp/krb5cc*
		printf '%s host %s\n127.0.0.3 guest\n127.0.0.1 localhost\n' >/etc/hosts
		printf '[General]\nDomain = lab.test\n[Mapping]\nNobody-User = nobody\nNobody-Group = nogroup\n' >/etc/idmapd.conf
		modprobe -a rpcsec_gss_krb5 cts
		mkdir -p /run/rpc_pipefs
		mountpoint -q /run/rpc_pipefs || mount -t rpc_pipefs pipefs /run/rpc_pipefs
		`+export, g.Host, strings.Join(hosts, " "), sec)
	// With -n the server takes any key in its keytab.
	g.Start(t, "exec rpc.svcgssd -f -n")
	g.Start(t, "exec rpc.idmapd -f")
	// Debian 12's rpc.gssd now and then dies of a null pointer during a mount.
	g.Start(t, "until rpc.gssd -f; do echo crashed >>/run/gssd-crashes; done")
	waitForDaemons(t, g)
	return r, keytab
}

func waitForDaemons(t *testing.T, g *lab.Guest) {
	t.Helper()
	for _, file := range []string{"auth.rpcsec.init/channel", "rpc_pipefs/gssd"} {
		g.Run(t, "timeout 60 sh -c 'until ls -l /proc/[0-9]*/fd 2>/dev/null | grep -q %s; do sleep 0.2; done'", file)
	}
}

// Mount is [nfsmount.New] for a guest that has joined a realm. It checks that the mount
// has come to use flavor.
func Mount(t *testing.T, g *lab.Guest, options, source, flavor string) *nfsmount.Mount {
	t.Helper()
	m, err := nfsmount.Try(t, g, options, source)
	if err != nil && g.Run(t, "sleep 1; cat /run/gssd-crashes 2>/dev/null && rm /run/gssd-crashes || true") != "" {
		t.Logf("rpc.gssd crashed, so this is tried again: %v", err)
		waitForDaemons(t, g)
		m, err = nfsmount.Try(t, g, options, source)
	}
	if err != nil {
		t.Fatal(err)
	}
	if line := g.Run(t, "grep ' %s ' /proc/mounts", m.Dir); !strings.Contains(line, "sec="+flavor+",") {
		t.Errorf("the mount does not use %s: %s", flavor, line)
	}
	return m
}
