package nfs_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// wantOneSession checks that the first session has lasted, with its slots in order.
func (r *rig) wantOneSession(t *testing.T) {
	t.Helper()
	if sessions, misordered := r.Calls("CREATE_SESSION"), r.Calls("MISORDERED"); sessions != 1 || misordered != 0 {
		t.Errorf("%d sessions were made, and %d calls were out of order", sessions, misordered)
	}
}

// useEverySlot returns a hook, and a function that returns only once the hook has
// had a call on each slot at the same time.
func useEverySlot(t *testing.T) (hook func(op string), use func(*nfs.FS)) {
	var together sync.WaitGroup
	together.Add(nfstest.Slots)
	hook = func(op string) {
		if op == "MAKE" {
			together.Done()
			together.Wait()
		}
	}
	return hook, func(fsys *nfs.FS) {
		var g errgroup.Group
		for i := range nfstest.Slots {
			g.Go(func() error { return fsys.Mkdir(t.Context(), fmt.Sprint("slot", i), 0o755) })
		}
		must(t, g.Wait())
	}
}

// A call can be cancelled before its SEQUENCE has run, or after.
func TestSlotsSurviveCancels(t *testing.T) {
	for _, stuckAt := range []string{"SEQUENCE", "READ"} {
		t.Run(stuckAt, func(t *testing.T) {
			var toStick atomic.Int32
			stuck, release := make(chan struct{}), make(chan struct{})
			hook, use := useEverySlot(t)
			r := start(t, "4.1", faults{Before: func(op string, _ int) nfstest.Status {
				if hook(op); op == stuckAt && toStick.Add(-1) >= 0 {
					stuck <- struct{}{}
					<-release
				}
				return 0
			}})
			fsys := r.mount(t, nfs.Config{})
			f := create(t, fsys)

			ctx, cancel := context.WithCancel(t.Context())
			var reads sync.WaitGroup
			toStick.Store(nfstest.Slots)
			for range 2 * nfstest.Slots {
				reads.Go(func() { wantError(t, errOf(f.WithContext(ctx).ReadAt(make([]byte, block), 0)), context.Canceled) })
			}
			for range nfstest.Slots {
				<-stuck
			}
			cancel()
			reads.Wait()
			close(release)
			use(fsys)
			if r.Calls("CREATE_SESSION") != 1 {
				t.Error("the session was replaced")
			}
		})
	}
}

// The transport repeats a call whose connection is lost. The repeat may come while
// the call still runs, or after it.
func TestLostConnectionRunsAChangeOnce(t *testing.T) {
	for _, op := range []string{"REMOVE", "READ"} {
		for _, stillRunning := range []bool{false, true} {
			t.Run(fmt.Sprint(op, stillRunning), func(t *testing.T) {
				var r *rig
				var cut atomic.Bool
				repeats := make(chan struct{}, 100)
				r = start(t, "4.1", faults{Before: func(got string, n int) nfstest.Status {
					if got == "SEQUENCE" && cut.Load() && len(repeats) < 2 {
						repeats <- struct{}{}
					}
					if got == op && n == 1 {
						cut.Store(true)
						if r.Cut(); stillRunning {
							<-repeats
							<-repeats
						}
					}
					return 0
				}})
				r.SetFile("f", []byte("data"))
				fsys := r.mount(t, nfs.Config{})
				if got, err := fsys.ReadFile(t.Context(), "f"); err != nil || string(got) != "data" {
					t.Errorf("%q, %v", got, err)
				}
				if must(t, fsys.Remove(t.Context(), "f")); r.Calls("REMOVE") != 1 {
					t.Errorf("REMOVE ran %d times", r.Calls("REMOVE"))
				}
				r.wantOneSession(t)
			})
		}
	}
}

func TestServerAsksForPatience(t *testing.T) {
	for _, tc := range []struct {
		version, op string
		status      nfstest.Status
	}{
		{"3", "CREATE", nfstest.Delay}, {"3", "WRITE", nfstest.Delay},
		{"4.1", "CREATE", nfstest.Grace}, {"4.1", "WRITE", nfstest.Delay}, {"4.1", "PUTFH", nfstest.Delay},
		{"4.1", "SEQUENCE", nfstest.Delay}, {"4.1", "CREATE_SESSION", nfstest.Delay}, {"4.1", "RECLAIM_COMPLETE", nfstest.Delay},
	} {
		r := start(t, tc.version, faults{Before: func(op string, n int) nfstest.Status {
			return map[bool]nfstest.Status{true: tc.status}[op == tc.op && n <= 2]
		}})
		must(t, r.mount(t, nfs.Config{}).WriteFile(t.Context(), "f", []byte("data"), 0o644))
		r.wantStable(t, "f", []byte("data"))
	}
}

func TestPatienceEnds(t *testing.T) {
	t.Parallel()
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{Before: always("READ", nfstest.Delay)})
		f := create(t, r.mount(t, nfs.Config{Timeout: -1}))
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
		defer cancel()
		wantError(t, errOf(f.WithContext(ctx).Read(make([]byte, 1))), context.DeadlineExceeded)

		f = create(t, r.mount(t, nfs.Config{Timeout: 3 * time.Second}))
		if _, err := f.Read(make([]byte, 1)); !errors.Is(err, syscall.EAGAIN) && !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("past the Timeout: %v", err)
		}
	})
}

// A delay after the change has been made must not make it again.
func TestDelayAfterAChange(t *testing.T) {
	var mounted atomic.Bool
	r := start(t, "4.1", faults{Before: func(op string, _ int) nfstest.Status {
		return map[bool]nfstest.Status{true: nfstest.Delay}[op == "GETFH" && mounted.Load()]
	}})
	fsys := r.mount(t, nfs.Config{})
	mounted.Store(true)
	if wantError(t, errOf(fsys.Create(t.Context(), "f")), syscall.EAGAIN); r.Calls("CREATE") != 1 {
		t.Errorf("OPEN ran %d times", r.Calls("CREATE"))
	}
}

func TestManyCallersShareOneRecovery(t *testing.T) {
	var grace atomic.Int32
	r := start(t, "4.1", faults{Before: func(op string, _ int) nfstest.Status {
		return map[bool]nfstest.Status{true: nfstest.Grace}[op == "CREATE" && grace.Add(-1) >= 0]
	}})
	var told atomic.Int32
	fsys := r.mount(t, nfs.Config{Waiting: func(cause error) {
		if wantText(t, cause, "grace time"); told.Add(1) > 40 {
			t.Error("Waiting was called with no pause to tell of")
		}
	}})
	r.Restart()
	grace.Store(40)
	var g errgroup.Group
	for i := range 30 {
		g.Go(func() error { return fsys.WriteFile(t.Context(), fmt.Sprint(i), []byte("data"), 0o644) })
	}
	if must(t, g.Wait()); r.Calls("CREATE_SESSION") != 2 || told.Load() == 0 {
		t.Errorf("%d sessions were made, and %d pauses were told of", r.Calls("CREATE_SESSION"), told.Load())
	}
	if must(t, fsys.Close()); r.Mounts() != 0 {
		t.Errorf("the server still holds %d clients and sessions", r.Mounts())
	}
}

func TestFailedRecoveryIsTriedAgain(t *testing.T) {
	var refuse atomic.Bool
	r := start(t, "4.1", faults{Before: func(op string, _ int) nfstest.Status {
		return map[bool]nfstest.Status{true: nfstest.Access}[op == "EXCHANGE_ID" && refuse.Load()]
	}})
	fsys := r.mount(t, nfs.Config{})
	refuse.Store(true)
	r.Restart()
	wantError(t, errOf(fsys.Stat(t.Context(), ".")), fs.ErrPermission)
	refuse.Store(false)
	if _, err := fsys.Stat(t.Context(), "."); err != nil { // It may have joined an attempt that was refused.
		must(t, errOf(fsys.Stat(t.Context(), ".")))
	}
}

// Only the renewal of the lease can find out about the restart.
func TestIdleMountComesBackAfterARestart(t *testing.T) {
	t.Parallel()
	back := make(chan struct{})
	r := start(t, "4.1", faults{Before: at("RECLAIM_COMPLETE", 2, func() nfstest.Status { close(back); return 0 })})
	r.mount(t, nfs.Config{})
	r.Restart()
	select {
	case <-back:
	case <-time.After(time.Minute):
		t.Error("the client did not renew its lease")
	}
}

// A lossyConn loses the reply to one call, and says so.
type lossyConn struct {
	nfs.Conn
	lose atomic.Bool
}

func (c *lossyConn) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	reply, err := c.Conn.RoundTrip(ctx, call)
	if err == nil && len(call.Payloads) > 0 && c.lose.Swap(false) {
		reply.Release()
		return nil, xprt.ErrConnLost
	}
	return reply, err
}

func TestSlotSurvivesAFailedCall(t *testing.T) {
	hook, use := useEverySlot(t)
	r := start(t, "4.1", faults{Before: func(op string, _ int) nfstest.Status { hook(op); return 0 }})
	conn := &lossyConn{Conn: r.dial(t)}
	fsys := r.mount(t, nfs.Config{Conn: conn})
	conn.lose.Store(true)
	wantError(t, errOf(create(t, fsys).WriteAt([]byte("x"), 0)), xprt.ErrConnLost)
	use(fsys)
	r.wantOneSession(t)
}

func TestServerTakesSlotsAway(t *testing.T) {
	r := start(t, "4.1", faults{Slots: 2})
	fsys := r.mount(t, nfs.Config{})
	var g errgroup.Group
	for range 100 {
		g.Go(func() error { return errOf(fsys.Stat(t.Context(), ".")) })
	}
	must(t, g.Wait())
	r.wantOneSession(t)
}

func TestConnectionMustBeBound(t *testing.T) {
	var r *rig
	r = start(t, "4.1", faults{Before: func(op string, _ int) nfstest.Status {
		return map[bool]nfstest.Status{true: nfstest.ConnNotBound}[op == "SEQUENCE" && r.Calls("BIND_CONN_TO_SESSION") == 0]
	}})
	must(t, errOf(r.mount(t, nfs.Config{}).Stat(t.Context(), ".")))
	r.wantOneSession(t)
}
