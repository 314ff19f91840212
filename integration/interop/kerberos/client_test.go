//go:build interop

package kerberos_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/internal/realm"
	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// A client is our mount of a directory of knfsd's.
type client struct {
	*nfs.FS
	g   *lab.Guest
	dir string
	cut atomic.Bool // The next Send ends the connection.
}

// mountKnfsd leaves the choice to the client if service is zero.
func mountKnfsd(t *testing.T, g *lab.Guest, version string, service gss.Service, initiator *krb5.Initiator) *client {
	t.Helper()
	c := &client{g: g, dir: nfsmount.ExportDir(t, g)}
	p, err := provider.New(g.Provider, nil)
	must(t, err)
	p = faulty.New(p, faulty.Config{Hook: func(step faulty.Step, _ verbs.Opcode) faulty.Fault {
		if step == faulty.Complete && c.cut.Swap(false) {
			return faulty.Reset
		}
		return faulty.None
	}})
	dir := c.dir
	if version != "3" {
		dir = "/" + path.Base(dir)
	}
	c.FS, err = nfs.Mount(t.Context(), fmt.Sprintf("nfs://%s%s?vers=%s", g.Addr, dir, version), &nfs.Config{Provider: p, Kerberos: initiator, Security: service})
	must(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// exchange writes a file and reads it back.
func (c *client) exchange(ctx context.Context, name string, data []byte) error {
	if err := c.WriteFile(ctx, name, data, 0o600); err != nil {
		return err
	}
	got, err := c.ReadFile(ctx, name)
	if err == nil && !bytes.Equal(got, data) {
		return fmt.Errorf("%s reads as other bytes than the %d that were written", name, len(data))
	}
	return err
}

func random(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

// compare moves files whose sizes need each kind of chunk, and compares what knfsd has.
func (c *client) compare(t *testing.T) {
	t.Helper()
	want := ""
	for i, size := range []int{1, 3801, 3950, 1<<20 + 3} {
		data := random(size)
		must(t, c.exchange(t.Context(), fmt.Sprint(i), data))
		want += fmt.Sprintf("%x  %d\n", sha256.Sum256(data), i)
	}
	if got := c.g.Run(t, "cd %s; sha256sum ?", c.dir); got+"\n" != want {
		t.Errorf("the server has\n%s\nwant\n%s", got, want)
	}
}

// through keeps files moving while fault runs.
func (c *client) through(t *testing.T, fault func()) {
	t.Helper()
	var load sync.WaitGroup
	var stop atomic.Bool
	for i, size := range []int{100, 300_001} {
		load.Go(func() {
			for last := false; !last && !t.Failed(); {
				last = stop.Load()
				if err := c.exchange(t.Context(), fmt.Sprint("load", i), random(size)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	defer load.Wait()
	defer stop.Store(true)
	c.compare(t)
	fault()
	c.compare(t)
}

// briefLife is how long the tickets last that are to expire during a test.
const briefLife = 12 * time.Second

func TestOurClient(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		r, _ := realm.Join(t, g, "krb5:krb5i:krb5p")
		keytab := r.Add(t, "daemon", "bin")
		r.Admin(t, "modprinc", "-maxlife", briefLife.String(), "bin")
		daemon := &krb5.Initiator{Keytab: keytab, ConfigFile: r.Config}

		for _, version := range []string{"3", "4.1"} {
			for _, service := range services {
				t.Run(fmt.Sprint(version, ",", service), func(t *testing.T) {
					c := mountKnfsd(t, g, version, service, daemon)
					c.through(t, func() { c.cut.Store(true) })
					if owner := g.Run(t, "stat -c %%U %s/0", c.dir); owner != "daemon" || c.cut.Load() {
						t.Errorf("the file belongs to %s, or no connection was cut", owner)
					}
				})
			}
		}

		for _, enctype := range enctypes {
			t.Run(enctype, func(t *testing.T) {
				config := configWith(t, "[libdefaults]\npermitted_enctypes = "+enctype, r.Config)
				mountKnfsd(t, g, "3", gss.Privacy, &krb5.Initiator{Keytab: keytab, ConfigFile: config}).compare(t)
			})
		}

		t.Run("Negotiation", func(t *testing.T) {
			const export = "exportfs -o rw,insecure,no_root_squash,no_subtree_check,fsid=0,sec=%s '*:/export'"
			g.Run(t, export, "krb5i")
			defer g.Run(t, export, "krb5:krb5i:krb5p")
			for _, version := range []string{"3", "4.1"} {
				mountKnfsd(t, g, version, 0, daemon).compare(t)
			}
		})

		// With Kerberos, knfsd has names for owners where it otherwise has numbers.
		t.Run("Owners", func(t *testing.T) {
			c := mountKnfsd(t, g, "4.1", gss.None, daemon)
			must(t, c.exchange(t.Context(), "file", nil))
			info, err := c.Stat(t.Context(), "file")
			must(t, err)
			if attr := nfs.AttrOf(info); !strings.HasPrefix(attr.Owner, "daemon@") {
				t.Errorf("the file has %+v", attr)
			}
		})

		t.Run("Capture", func(t *testing.T) {
			for _, service := range services[1:] {
				c, capture := mountKnfsd(t, g, "4.1", service, daemon), g.Capture(t)
				for _, repeats := range []int{10, 10_000} {
					must(t, c.exchange(t.Context(), "secret", bytes.Repeat([]byte("attack at dawn;"), repeats)))
				}
				if seen := capture.Decode(t, `frame contains "at dawn"`, "frame.number"); (len(seen) > 0) != (service == gss.Integrity) {
					t.Errorf("with %v, %d packets show the file's bytes", service, len(seen))
				}
			}
		})

		t.Run("Expiry", func(t *testing.T) {
			cache := lab.TempDir(t) + "/cache"
			r.Kinit(t, "-k", "-t", keytab, "-c", cache, "bin")
			user := mountKnfsd(t, g, "3", gss.None, &krb5.Initiator{Cache: cache, ConfigFile: r.Config})
			c := mountKnfsd(t, g, "4.1", gss.Privacy, &krb5.Initiator{Keytab: keytab, Principal: "bin", ConfigFile: r.Config})
			c.through(t, func() { time.Sleep(briefLife + 2*time.Second) })

			if _, err := user.Stat(t.Context(), "."); !errors.Is(err, gss.ErrAuth) || !strings.Contains(err.Error(), "expired") {
				t.Errorf("with an expired ticket: %v", err)
			}
			r.Kinit(t, "-k", "-t", keytab, "-c", cache, "bin")
			must(t, user.exchange(t.Context(), "again", random(100)))
		})

		t.Run("Restart", func(t *testing.T) {
			// Stopped in the middle of a Read, knfsd can destroy its queue pair with its own MRs still out.
			g.AllowWarning("ib_destroy_qp_user", "svc_rdma_free", "nfsd_destroy_serv")
			v3, v4 := mountKnfsd(t, g, "3", gss.Privacy, daemon), mountKnfsd(t, g, "4.1", gss.Integrity, daemon)
			v3.through(t, func() {
				v4.through(t, func() { g.Run(t, "knfsd stop; echo 1 >/proc/net/rpc/auth.rpcsec.context/flush; knfsd start") })
			})
		})
	})
}
