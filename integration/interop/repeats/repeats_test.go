//go:build interop

// Package repeats_test loses a connection while knfsd is running a slow REMOVE.
// knfsd drops a repeat of a call that is still running, and expects another.
package repeats_test

import (
	"context"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	export    = "/mnt/freezable"
	mountPort = 20048
)

// exportFreezable has knfsd export an ext4 file system, since tmpfs cannot be frozen.
func exportFreezable(t *testing.T, g *lab.Guest) {
	if out, err := exec.Command("mke2fs", "-qF", "-t", "ext4", filepath.Join(g.Share, "freezable"), "4M").CombinedOutput(); err != nil {
		t.Fatalf("mke2fs: %v: %s", err, out)
	}
	g.Run(t, `modprobe loop; mv /share/freezable /run/; mkdir -p %[1]s; mount -o loop /run/freezable %[1]s
		chmod 777 %[1]s; touch %[1]s/victim %[1]s/other
		exportfs -o rw,insecure,no_root_squash,no_subtree_check,fsid=77 '*:%[1]s'`, export)
	t.Cleanup(func() {
		g.Run(t, `fsfreeze -u %[1]s || true; exportfs -u '*:%[1]s'; exportfs -f; umount -l %[1]s; rm /run/freezable`, export)
	})
}

// removeAcrossACut starts a REMOVE that cannot end, and calls cut once knfsd is running it.
func removeAcrossACut(t *testing.T, g *lab.Guest, url string, cfg *nfs.Config, cut func()) {
	exportFreezable(t, g)
	cfg.Version = "3"
	fsys, err := nfs.Mount(t.Context(), url+export, cfg)
	if err != nil {
		t.Fatal(err)
	}
	defer fsys.Close()
	others := func() {
		t.Helper()
		for range 10 {
			if _, err := fsys.Stat(t.Context(), "other"); err != nil {
				t.Fatal(err)
			}
		}
	}
	others()

	const cacheHits = `awk '$1 == "rc" { print $2 }' /proc/net/rpc/nfsd`
	trace, hits := g.Trace(t, "nfsd:nfsd_drc_found"), g.Run(t, "fsfreeze -f %s; %s", export, cacheHits)
	removed := make(chan error, 1)
	go func() { removed <- fsys.Remove(t.Context(), "victim") }()
	g.Run(t, `until grep -qs '(nfsd) D' /proc/[0-9]*/stat; do sleep 0.1; done`)

	cut()
	g.Run(t, `until (( $(%s) > %s )); do sleep 0.2; done`, cacheHits, hits)
	began := time.Now()
	others()
	t.Logf("ten other calls took %v while the REMOVE was stuck", time.Since(began))
	if len(removed) > 0 {
		t.Fatalf("the REMOVE ended on a frozen file system: %v", <-removed)
	}

	g.Run(t, "fsfreeze -u %s", export)
	began = time.Now()
	if err := <-removed; err != nil { // a second run would say that there is no such file
		t.Errorf("the REMOVE: %v", err)
	}
	t.Logf("it was answered %v after the thaw", time.Since(began))
	others()
	g.Run(t, "test ! -e %s/victim", export)

	var results []string
	for _, e := range trace.Stop(t) {
		results = append(results, e.Field("result"))
	}
	if !slices.Contains(results, "DROPIT") {
		t.Errorf("knfsd dropped no repeat")
	}
	t.Logf("knfsd's reply cache gave %s", strings.Join(results, ", "))
}

// A cutter is a provider whose connections can be ended.
type cutter struct {
	verbs.Provider
	mu  sync.Mutex
	qps []verbs.QP
}

func (c *cutter) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := c.Provider.Resolve(ctx, addr, cfg)
	if err == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.qps = append(c.qps, qp)
	}
	return qp, err
}

func (c *cutter) cut() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, qp := range c.qps {
		qp.Disconnect(verbs.ErrDisconnected)
	}
}

func startBridge(t *testing.T, flags ...string) *lab.Process {
	bridge := lab.Start(t, lab.Build(t, "cmd/rpcping"), append([]string{"bridge"}, flags...)...)
	bridge.WaitFor(t, "bridging")
	return bridge
}

func TestNative(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		p, err := provider.New(g.Provider, nil)
		if err != nil {
			t.Fatal(err)
		}
		c := &cutter{Provider: p}
		removeAcrossACut(t, g, "nfs://"+g.Addr, &nfs.Config{Provider: c, MountPort: mountPort}, c.cut)
	})
}

// The client's TCP connection stays up, and the bridge loses its own to knfsd.
func TestBridgeToRDMA(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		bridge := startBridge(t, "--provider", g.Provider, "--allow", g.Host, "--listen", "tcp://"+g.Host, "--to", "rdma://"+g.Addr, "--keepalive", "2s")
		removeAcrossACut(t, g, "nfs://"+g.Host, &nfs.Config{TCP: true, MountPort: 2049}, func() {
			restore := g.Drop(t, 100)
			bridge.WaitFor(t, "connection lost")
			restore()
		})
	})
}

// The client loses its RDMA connection, and the bridge passes its repeat on by TCP.
func TestBridgeToTCP(t *testing.T) {
	g := lab.SIW(t)
	startBridge(t, "--provider", "iwarp", "--allow", g.Host, "--listen", "rdma://"+g.Host, "--listen", "tcp://"+g.Host, "--to", "tcp://"+g.Addr)
	c := &cutter{Provider: iwarp.New(nil)}
	removeAcrossACut(t, g, "nfs://"+g.Host, &nfs.Config{Provider: c, MountPort: 2049}, c.cut)
}
