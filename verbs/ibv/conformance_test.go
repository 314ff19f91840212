//go:build ibv && cgo && linux

package ibv

import (
	"cmp"
	"context"
	"flag"
	"math"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/testkit/standin"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

const (
	// envAddr holds an IP address of the device to test.
	envAddr = "IBV_TEST_ADDR"

	// envUnsafe allows windows on rxe, which can crash the kernel.
	envUnsafe = "IBV_TEST_UNSAFE_WINDOWS"
)

var caseTimeout = flag.Duration("case-timeout", time.Minute, "the time for each case of the conformance suite")

func TestMain(m *testing.M) {
	if standin.Driver() != "" {
		askKernel = func() (int64, bool) { return cmp.Or(standInLimit.Load(), math.MaxInt64), seemsExempt.Load() }
	}
	goleak.VerifyTestMain(m)
}

var (
	standInLimit atomic.Int64
	seemsExempt  atomic.Bool
)

// LimitMemlock sets the stand-in's limit until the test ends. If hidden is set, the process
// seems exempt from it, as in a user namespace.
func LimitMemlock(t *testing.T, bytes int, hidden bool) {
	set := func(bytes int, hidden bool) {
		standInLimit.Store(int64(bytes))
		seemsExempt.Store(hidden)
		readMemlockLimit()
	}
	standin.Charge(t, standin.Costs{Memlock: bytes})
	set(bytes, hidden)
	t.Cleanup(func() { set(0, false) })
}

// A target is the device under test.
type target struct {
	traits
	host string
}

func (d target) anyPort() string { return net.JoinHostPort(d.host, "0") }

func findTarget(t *testing.T) target {
	t.Helper()
	d := target{host: os.Getenv(envAddr)}
	if d.host == "" {
		t.Skipf("set %s to an IP address of an RDMA device", envAddr)
	}
	l, err := New(nil).Listen(context.Background(), d.anyPort())
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	d.traits = l.(*listener).ids[0].dev.traits
	t.Cleanup(func() {
		// An iWARP dial that was abandoned frees its queues in the background.
		if !eventually(func() bool { return memlock.locked.Load() == 0 && len(heap.mappings()) == 0 }) {
			t.Errorf("%d bytes are still locked, and %d mappings are left", memlock.locked.Load(), len(heap.mappings()))
		}
	})
	return d
}

// eventually waits for what happens in the background, and has no event to wait on.
func eventually(done func() bool) bool {
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// eachMode runs f in each registration mode that the device has.
func eachMode(t *testing.T, f func(t *testing.T, d target, p *Provider)) {
	d := findTarget(t)
	t.Run("per-call", func(t *testing.T) { f(t, d, New(&Config{NoWindows: true})) })
	p := New(nil)
	if os.Getenv(envUnsafe) != "" {
		p.mode = unsafeWindows
	}
	if windows, _ := d.useWindows(p.mode); windows {
		t.Run("windows", func(t *testing.T) { f(t, d, p) })
	}
}

func TestConformance(t *testing.T) {
	eachMode(t, func(t *testing.T, d target, p *Provider) {
		verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
			return verbstest.Network{Client: p, Server: p, Addr: d.anyPort()}
		}, &verbstest.Config{Skip: d.defects(p), Timeout: *caseTimeout})
	})
}

// defects names the cases that a software device fails by its own fault.
func (d target) defects(p *Provider) map[string]string {
	skip := make(map[string]string)
	if windows, _ := d.useWindows(p.mode); windows && d.rxe {
		const noBounds = "rxe does not enforce a window's bounds"
		skip["Keys/WriteBounds"], skip["Keys/ReadBounds"], skip["Keys/AtomicBounds"] = noBounds, noBounds, noBounds
	}
	return skip
}
