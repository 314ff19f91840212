package nfs_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const block = nfstest.BlockSize

var must = nfstest.Must

type faults = nfstest.Faults

// A rig is a server, and the version by which to mount it.
type rig struct {
	*nfstest.Server
	provider verbs.Provider
	version  string
	tcp      bool
}

// start takes a version that may end in " over TCP".
func start(t *testing.T, version string, f faults) *rig {
	version, tcp := strings.CutSuffix(version, " over TCP")
	p := memlink.New()
	return &rig{nfstest.Start(t, p, netip.MustParseAddr("127.0.0.1"), f), p, version, tcp}
}

func eachVersion(t *testing.T, test func(t *testing.T, version string)) {
	for _, version := range []string{"3", "4.1"} {
		t.Run(version, func(t *testing.T) { test(t, version) })
	}
}

func eachVersionAndTransport(t *testing.T, test func(t *testing.T, version string)) {
	for _, version := range []string{"3", "4.1", "3 over TCP", "4.1 over TCP"} {
		t.Run(version, func(t *testing.T) { test(t, version) })
	}
}

// tryMount closes the mount when the test ends.
func (r *rig) tryMount(t *testing.T, dir string, cfg nfs.Config) (*nfs.FS, error) {
	cfg.Provider = r.provider
	cfg.DoubtTime = cmp.Or(cfg.DoubtTime, time.Millisecond)
	url := r.URL(dir, r.version)
	if r.tcp {
		url = r.TCPURL(dir, r.version)
	}
	fsys, err := nfs.Mount(t.Context(), url, &cfg)
	if err == nil {
		t.Cleanup(func() { fsys.Close() })
	}
	return fsys, err
}

func (r *rig) mount(t *testing.T, cfg nfs.Config) *nfs.FS {
	t.Helper()
	fsys, err := r.tryMount(t, nfstest.Export, cfg)
	must(t, err)
	return fsys
}

func (r *rig) wantStable(t *testing.T, name string, want []byte) {
	t.Helper()
	if got, _ := r.File(name); !bytes.Equal(got, want) {
		t.Errorf("the server has %d stable bytes, which are not the %d that were written", len(got), len(want))
	}
}

func wantError(t *testing.T, err error, kinds ...error) {
	t.Helper()
	for _, kind := range kinds {
		if !errors.Is(err, kind) {
			t.Errorf("got %v; want an error that matches %q", err, kind)
		}
	}
}

func errOf[T any](_ T, err error) error { return err }

func create(t *testing.T, fsys *nfs.FS) *nfs.File {
	t.Helper()
	f, err := fsys.Create(t.Context(), "f")
	must(t, err)
	return f
}

func open(t *testing.T, fsys *nfs.FS, flag int) *nfs.File {
	t.Helper()
	f, err := fsys.OpenFile(t.Context(), "f", flag, 0o644)
	must(t, err)
	return f
}

// eventually waits for something that the client does by itself.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

// at returns a hook that runs f ahead of the nth operation of a name.
func at(op string, nth int, f func() nfstest.Status) func(string, int) nfstest.Status {
	return func(got string, n int) nfstest.Status {
		if got == op && n == nth {
			return f()
		}
		return 0
	}
}

// always returns a hook that fails every operation of a name.
func always(op string, status nfstest.Status) func(string, int) nfstest.Status {
	return func(got string, _ int) nfstest.Status { return map[string]nfstest.Status{op: status}[got] }
}

func TestSuite(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		version string
		faults  faults
		tcp     bool
	}{
		"3":                           {version: "3"},
		"4.1":                         {version: "4.1"},
		"3 over TCP":                  {version: "3", tcp: true},
		"4.1 over TCP":                {version: "4.1", tcp: true},
		"4.1 with short transfers":    {version: "4.1", faults: faults{MaxIO: 999}},
		"4.1 with no anonymous state": {version: "4.1", faults: faults{NoAnonymous: true}},
		"3 with nothing optional":     {version: "3", faults: faults{Terse: true, MaxIO: 5001, Before: always("READDIRPLUS", nfstest.NotSupp)}},
		"3 with no COMMIT":            {version: "3", faults: faults{Eager: true, Before: always("COMMIT", nfstest.ProcUnavail)}},
		"3 with no ACCESS":            {version: "3", faults: faults{Before: always("ACCESS", nfstest.ProcUnavail)}},
		"3 with no FSINFO":            {version: "3", faults: faults{Before: always("FSINFO", nfstest.NotSupp)}},
		"3 with no list of exports":   {version: "3", faults: faults{Mount: nfstest.OnlyExport}},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, tc.version, tc.faults)
			nfstest.Run(t, nfstest.Target{
				Mount: func(t *testing.T, dir string) *nfs.FS {
					url := r.URL(path.Join(nfstest.Export, dir), r.version) + "&nconnect=2"
					if tc.tcp {
						url = r.TCPURL(path.Join(nfstest.Export, dir), r.version)
					}
					fsys, err := nfs.Mount(t.Context(), url, &nfs.Config{Provider: r.provider})
					must(t, err)
					t.Cleanup(func() { must(t, fsys.Close()) })
					return fsys
				},
				Fill: func(_ *testing.T, dir string, entries int) {
					for i := range entries {
						r.SetFile(fmt.Sprint(dir, "/", i), nil)
					}
				},
				Large: 70*block + 1, Entries: 1100, Lacks: []string{"Holes", "4.2"}, // The server holds files whole.
			})
		})
	}
}

func TestAgreesWithALocalDirectory(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux's errors")
	}
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{})
		nfstest.Model{Seed: 1, Steps: 1500, MaxIO: 6 * block, Cut: r.Cut, CutOneIn: 20, Restart: r.Restart, Restarts: 3}.Run(t, r.mount(t, nfs.Config{DoubtTime: -1}))
	})
}

func TestTwoMountsShareFiles(t *testing.T) {
	t.Parallel()
	eachVersion(t, func(t *testing.T, version string) {
		for _, graceless := range []bool{false, true} {
			r := start(t, version, faults{NoGrace: graceless})
			nfstest.Sharing{Seed: 1, Steps: 100, MaxIO: 4 * block, Restart: r.Restart, Restarts: 3, Graceless: graceless}.
				Run(t, r.mount(t, nfs.Config{}), r.mount(t, nfs.Config{}))
		}
	})
}
