//go:build interop

package nfsclient_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// guestProvider speaks the wire of the guest's device, or inside the guest drives it.
func guestProvider(t *testing.T, g *lab.Guest) verbs.Provider {
	name := g.Provider
	if lab.Inside() {
		name = "ibv"
	}
	p, err := provider.New(name, nil)
	must(t, err)
	return p
}

// exported makes an empty directory in the guest, and returns it and its URL.
func exported(t *testing.T, g *lab.Guest, version string) (dir, url string) {
	dir = g.Run(t, "mktemp -d -p /export")
	t.Cleanup(func() { g.Run(t, "rm -rf %s", dir) })
	if version == "3" {
		return dir, "nfs://" + g.Addr + dir
	}
	return dir, "nfs://" + g.Addr + strings.TrimPrefix(dir, "/export")
}

func TestKnfsd(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		for _, version := range versions {
			t.Run(version, func(t *testing.T) {
				dir, url := exported(t, g, version)
				nfstest.Run(t, nfstest.Target{
					Mount: mounter(url, nfs.Config{Version: version, Provider: guestProvider(t, g)}), Large: large, Entries: entries,
					Fill: func(t *testing.T, name string, _ int) {
						// The large directory takes long to make, so it is moved from test to test.
						g.Run(t, "test -d /export/many || { mkdir /export/many; cd /export/many; seq 0 %d | xargs touch; }", entries-1)
						g.Run(t, "mv /export/many %s/%s", dir, name)
						t.Cleanup(func() { g.Run(t, "mv %s/%s /export/many", dir, name) })
					},
				})
				if left := g.Run(t, "grep -rl xprtrdma /proc/fs/nfsd/clients --include info | wc -l || true"); left != "1" && version == "4.1" {
					t.Errorf("knfsd has %s of our clients; want only the mount that is still open", left)
				}
			})
		}
	})
}

func TestKnfsdOnIBV(t *testing.T) {
	binary := lab.BuildIBVTest(t, "integration/interop/nfsclient", "lab", "interop")
	lab.Each(t, func(t *testing.T, g *lab.Guest) { t.Log(g.RunTests(t, binary, "^TestKnfsd$")) })
}

func TestKnfsdOverTCP(t *testing.T) {
	g := lab.SIW(t)
	for _, version := range versions {
		t.Run(version, func(t *testing.T) {
			_, url := exported(t, g, version)
			cfg := nfs.Config{Version: version, TCP: true}
			cfg.Transport.Connections = 2
			nfstest.Run(t, nfstest.Target{Mount: mounter(url, cfg), Large: large, Lacks: []string{"LargeDirectory", "IOFS"}})
		})
	}
}

func TestKnfsdAgreesWithALocalDirectory(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		// Stopped in the middle of a Read, knfsd can destroy its queue pair with its own MRs still out.
		g.AllowWarning("ib_destroy_qp_user", "svc_rdma_free", "nfsd_destroy_serv")
		for _, version := range versions {
			t.Run(version, func(t *testing.T) {
				_, url := exported(t, g, version)
				p := &cuttable{Provider: guestProvider(t, g)}
				nfstest.Model{
					Seed: 3, Steps: 500, MaxIO: 100_000, Cut: p.cut, CutOneIn: 25, Restarts: 1,
					Restart: func() {
						// No dial is let through meanwhile, to spare siw a connection while its listener is going away.
						p.dialing.Lock()
						defer p.dialing.Unlock()
						g.Run(t, "knfsd restart")
					},
				}.Run(t, mounter(url, nfs.Config{Version: version, Provider: p, DoubtTime: doubtTime})(t, ""))
			})
		}
	})
}

func TestKnfsdSharedByTwoMounts(t *testing.T) {
	g := lab.SIW(t)
	for _, version := range versions {
		t.Run(version, func(t *testing.T) {
			_, url := exported(t, g, version)
			mount := mounter(url, nfs.Config{Version: version, TCP: true, DoubtTime: doubtTime})
			nfstest.Sharing{Seed: 3, Steps: 40, MaxIO: 100_000, Restart: func() { g.Run(t, "knfsd restart") }, Restarts: 1}.
				Run(t, mount(t, ""), mount(t, ""))
		})
	}
}

func TestLocksExcludeLinux(t *testing.T) {
	g := lab.SIW(t)
	dir, url := exported(t, g, "4.1")
	f, err := mounter(url, nfs.Config{Provider: guestProvider(t, g)})(t, "").Create(t.Context(), "f")
	must(t, err)
	g.Run(t, "mkdir -p /mnt/locks; mount -t nfs -o vers=4.1 127.0.0.1:%s /mnt/locks", strings.TrimPrefix(dir, "/export"))
	t.Cleanup(func() { g.Run(t, "umount -l /mnt/locks") })
	const try = "flock -n /mnt/locks/f echo got || echo refused"

	must(t, f.Lock(nfs.Lock{Offset: 5, Length: 1}))
	if got := g.Run(t, try); got != "refused" {
		t.Errorf("under our lock, Linux says %q", got)
	}
	must(t, f.Unlock(nfs.Lock{}))
	holder := g.Start(t, "flock /mnt/locks/f -c 'echo holding; until test -e /run/let-go; do sleep 0.1; done; printf Linux >/mnt/locks/f'; rm /run/let-go")
	holder.WaitFor(t, "holding")
	if locked, err := f.TryLock(nfs.Lock{}); locked || err != nil {
		t.Errorf("under Linux's lock, TryLock is %v: %v", locked, err)
	}
	g.Run(t, "touch /run/let-go")
	must(t, f.Lock(nfs.Lock{}))
	if got, err := io.ReadAll(f); err != nil || string(got) != "Linux" {
		t.Errorf("%q, %v", got, err)
	}
	holder.Success(t)
}

// With fsid=0, /export/x is /x in version 4.1, where /export/x is another directory.
func TestKnfsdWhereAPathMeansTwoDirectories(t *testing.T) {
	g := lab.SIW(t)
	dir, url := exported(t, g, "3")
	g.Run(t, "mkdir -p /export%s", dir)
	t.Cleanup(func() { g.Run(t, "rm -r /export/export") })
	if got := mounter(url, nfs.Config{Provider: guestProvider(t, g)})(t, "").Version(); got != "3" {
		t.Errorf("version %s", got)
	}
}

func TestCheckpointExample(t *testing.T) {
	g := lab.SIW(t)
	dir, url := exported(t, g, "4.1")
	g.Run(t, "chmod 777 %s", dir)
	lab.Run(t, lab.Build(t, "examples/checkpoint"), url)
	if got := g.Run(t, "cd %s; stat -c '%%n %%s' *", dir); got != "latest 4194304\nlock 0" {
		t.Errorf("the directory has\n%s", got)
	}
}

func TestLoaderExample(t *testing.T) {
	g := lab.SIW(t)
	dir, url := exported(t, g, "3")
	g.Run(t, "cd %s; chmod 755 .; mkdir d; truncate -s 9M d/shard; touch empty", dir)
	got := strings.Split(lab.Run(t, lab.Build(t, "examples/loader"), url), "\n")
	if slices.Sort(got); !slices.Equal(got, []string{`"d/shard": 9437184 bytes`, `"empty": 0 bytes`}) {
		t.Errorf("the loader printed\n%s", got)
	}
}

// The lease is 10 s. A mount that is idle for longer keeps its client ID.
func TestKnfsdWithoutVersion3(t *testing.T) {
	g := lab.SIW(t)
	const restart = "knfsd stop; rpc.nfsd --rdma=20049 --grace-time 10 --lease-time 10 %s 3 8; echo Y >/proc/fs/nfsd/v4_end_grace || true"
	g.Run(t, restart, "-N")
	t.Cleanup(func() { g.Run(t, restart, "-V") })
	_, url := exported(t, g, "4.1")
	fsys := mounter(url, nfs.Config{Provider: guestProvider(t, g)})(t, "")
	const describe = "grep -h 'clientid\\|status' $(grep -l xprtrdma /proc/fs/nfsd/clients/*/info)"
	before, after := g.Run(t, describe), g.Run(t, "sleep 25; "+describe)
	if fsys.Version() != "4.1" || after != before || !strings.Contains(after, "status: confirmed") {
		t.Errorf("version %s; the client was\n%s\nand is\n%s", fsys.Version(), before, after)
	}
}

// A cuttable is a provider whose latest connection a test can end.
type cuttable struct {
	verbs.Provider
	dialing sync.Mutex
	latest  verbs.QP
}

func (p *cuttable) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	p.dialing.Lock()
	defer p.dialing.Unlock()
	qp, err := p.Provider.Resolve(ctx, addr, cfg)
	if err == nil {
		p.latest = qp
	}
	return qp, err
}

func (p *cuttable) cut() {
	p.dialing.Lock()
	defer p.dialing.Unlock()
	p.latest.Disconnect(errors.New("cut by the test"))
}
