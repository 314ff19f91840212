//go:build interop

// Package kerberos_test runs packages gss and krb5 against MIT's KDC, and against Linux's
// NFS client and server.
package kerberos_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/internal/realm"
	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
)

func TestMain(m *testing.M) { lab.Main(m) }

var (
	must     = nfstest.Must
	services = []gss.Service{gss.None, gss.Integrity, gss.Privacy}
	enctypes = []string{"aes128-sha1", "aes256-sha1", "aes128-sha2", "aes256-sha2"}
)

// configWith returns a list of krb5.conf files in which settings go before those of files.
func configWith(t *testing.T, settings string, files ...string) string {
	path := filepath.Join(t.TempDir(), "krb5.conf")
	must(t, os.WriteFile(path, []byte(settings), 0o644))
	return strings.Join(append([]string{path}, files...), ":")
}

func TestKDC(t *testing.T) {
	home, other := realm.Start(t, "HOME.TEST", "127.0.0.1:8801"), realm.Start(t, "OTHER.TEST", "127.0.0.1:8802")
	t.Setenv("KRB5_CONFIG", home.Config)
	alice, server, far := home.Add(t, "alice"), home.Add(t, "nfs/filer.home.test", "nfs/localhost"), other.Add(t, "nfs/filer.other.test")
	home.Admin(t, "modprinc", "+requires_preauth", "alice")
	for _, r := range []*realm.Realm{home, other} {
		r.Admin(t, "addprinc", "-pw", "what the two realms share", "krbtgt/OTHER.TEST@HOME.TEST")
	}
	meet := func(i *krb5.Initiator, target, keytab string) error {
		token, finish, err := i.Initiate(t.Context(), target)
		if err != nil {
			return err
		}
		acceptor, err := krb5.NewAcceptor(keytab)
		must(t, err)
		answer, _, caller, err := acceptor.Accept(token)
		if err == nil && caller.Principal != "alice@HOME.TEST" {
			t.Errorf("the caller is %+v", caller)
		}
		_, err = finish(answer)
		return err
	}
	refused := func(err error, want string) {
		t.Helper()
		if t.Log(err); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	const filer, farFiler = "nfs@filer.home.test", "nfs@filer.other.test"

	for _, enctype := range enctypes {
		config := configWith(t, "[libdefaults]\npermitted_enctypes = "+enctype, home.Config)
		must(t, meet(&krb5.Initiator{Keytab: alice, ConfigFile: config}, filer, server))
	}
	caches := lab.TempDir(t)
	for _, cache := range []string{"FILE:" + caches + "/cache", "DIR:" + caches + "/collection"} {
		home.Kinit(t, "-k", "-t", alice, "-c", cache, "alice")
		must(t, meet(&krb5.Initiator{Cache: cache}, filer, server))
	}

	// The first KDC is down, and the server has another name than the one that is typed.
	config := configWith(t, "[libdefaults]\ndns_canonicalize_hostname = fallback\nrdns = true\n[realms]\nHOME.TEST = {\nkdc = 127.0.0.1:8803\n}", home.Config)
	must(t, meet(&krb5.Initiator{Keytab: alice, ConfigFile: config}, "nfs@127.0.0.1", server))

	// Another realm is found by the client's settings, by name, and by the KDC's referral.
	const mapping = "[domain_realm]\n.other.test = OTHER.TEST\n"
	both := home.Config + ":" + other.Config
	must(t, meet(&krb5.Initiator{Keytab: alice, ConfigFile: configWith(t, mapping, both)}, farFiler, far))
	must(t, meet(&krb5.Initiator{Keytab: alice, ConfigFile: both}, "nfs/filer.other.test@OTHER.TEST", far))
	text, err := os.ReadFile(home.Config)
	must(t, err)
	plain := configWith(t, string(text), other.Config)
	must(t, os.WriteFile(home.Config, fmt.Append(text[:0:0], string(text), mapping), 0o644))
	home.Restart(t)
	must(t, meet(&krb5.Initiator{Keytab: alice, ConfigFile: plain}, farFiler, far))

	refused(meet(&krb5.Initiator{Keytab: alice}, "nfs@absent.home.test", server), "no such principal")
	home.Admin(t, "addprinc", "-randkey", "-e", "rc4-hmac:normal", "nfs/old")
	refused(meet(&krb5.Initiator{Keytab: alice}, "nfs@old", server), "AES")

	// A ticket that was kept from before the server's new key is given up.
	keeper := &krb5.Initiator{Keytab: alice}
	must(t, meet(keeper, filer, server))
	rekeyed := filepath.Join(caches, "rekeyed")
	home.Admin(t, "ktadd", "-k", rekeyed, "nfs/filer.home.test")
	refused(meet(keeper, filer, rekeyed), "older than its key")
	must(t, meet(keeper, filer, rekeyed))

	for _, preauth := range []string{"+requires_preauth", "-requires_preauth"} {
		home.Admin(t, "modprinc", preauth, "alice")
		home.Admin(t, "cpw", "-randkey", "alice")
		refused(meet(&krb5.Initiator{Keytab: alice}, filer, rekeyed), "make a new keytab")
	}
	home.Admin(t, "ktadd", "-k", alice, "alice") // It now has an old key and a new one.
	must(t, meet(&krb5.Initiator{Keytab: alice}, filer, rekeyed))
	home.Admin(t, "delprinc", "alice")
	refused(meet(&krb5.Initiator{Keytab: alice}, filer, rekeyed), "no principal")
}
