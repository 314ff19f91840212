package nfs_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func wantLocked(t *testing.T, f *nfs.File, want bool) {
	t.Helper()
	if got, err := f.TryLock(nfs.Lock{}); got != want || err != nil {
		t.Errorf("TryLock is %v: %v", got, err)
	}
}

func TestLockIsClaimedBackAfterARestart(t *testing.T) {
	r := start(t, "4.1", faults{})
	f := create(t, r.mount(t, nfs.Config{}))
	must(t, errors.Join(f.Lock(nfs.Lock{Length: 10}), errOf(f.WriteAt([]byte("one"), 0))))
	for range 2 {
		r.Restart()
		must(t, errOf(f.WriteAt([]byte("two"), 3)))
	}
	other := open(t, r.mount(t, nfs.Config{}), os.O_RDWR)
	wantLocked(t, other, false)
	must(t, f.Unlock(nfs.Lock{Length: 10}))
	r.wantStable(t, "f", []byte("onetwo"))
	wantLocked(t, other, true)
}

// The server lets another client into a range, and restarts before it has said so.
func TestLockThatWasGivenUpIsNotClaimedBack(t *testing.T) {
	for name, letIn := range map[string]func(*nfs.File) error{
		"Unlock":        func(f *nfs.File) error { return f.Unlock(nfs.Lock{}) },
		"a shared lock": func(f *nfs.File) error { return f.Lock(nfs.Lock{Shared: true}) },
	} {
		t.Run(name, func(t *testing.T) {
			var r *rig
			var other *nfs.File
			var armed atomic.Bool
			r = start(t, "4.1", faults{After: func(op string, _ int) {
				if (op == "LOCK" || op == "LOCKU") && armed.Swap(false) {
					if got, err := other.TryLock(nfs.Lock{Shared: true}); !got {
						t.Error("the other client is kept out:", err)
					}
					r.Restart()
					if _, err := other.Stat(); err != nil { // It claims its lock back first.
						t.Error(err)
					}
					r.Cut()
				}
			}})
			f := create(t, r.mount(t, nfs.Config{}))
			other = open(t, r.mount(t, nfs.Config{}), os.O_RDWR)
			must(t, f.Lock(nfs.Lock{}))
			armed.Store(true)
			must(t, letIn(f))
			must(t, other.Unlock(nfs.Lock{}))
			wantLocked(t, other, name == "Unlock")
			must(t, f.Close())
		})
	}
}

// The server forgets what is open, in each of the ways that it can.
func TestStateThatIsLost(t *testing.T) {
	for name, lose := range map[string]func(*nfstest.Server){
		"a restart with no grace time": (*nfstest.Server).Restart,
		"the lease runs out":           (*nfstest.Server).Expire,
		"the state is revoked":         (*nfstest.Server).Revoke,
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, "4.1", faults{NoGrace: true})
			fsys := r.mount(t, nfs.Config{})
			locked, plain := create(t, fsys), create(t, fsys)
			idle, err := fsys.Create(t.Context(), "idle")
			must(t, errors.Join(err, idle.Lock(nfs.Lock{}), locked.Lock(nfs.Lock{})))
			lose(r.Server)

			must(t, errors.Join(errOf(plain.WriteAt([]byte("kept"), 0)), plain.Close()))
			for _, err := range []error{
				errOf(locked.WriteAt([]byte("unguarded"), 0)), errOf(locked.Write([]byte("unguarded"))), errOf(locked.Read(make([]byte, 1))),
				locked.Lock(nfs.Lock{}), locked.Close(), idle.Unlock(nfs.Lock{}), idle.Close(),
			} {
				wantError(t, err, nfs.ErrLockLost)
			}
			r.wantStable(t, "f", []byte("kept"))
			wantLocked(t, open(t, fsys, os.O_RDWR), true)
		})
	}
}

// Another client may have had the lock since, so the data that it guarded must stay lost.
func TestDataIsNotWrittenAgainWithoutItsLock(t *testing.T) {
	r := start(t, "4.1", faults{NoGrace: true})
	f := create(t, r.mount(t, nfs.Config{}))
	must(t, errors.Join(f.Lock(nfs.Lock{}), errOf(f.WriteAt([]byte("old"), 0))))
	r.Restart()
	r.SetFile("f", []byte("new"))
	wantError(t, f.Close(), nfs.ErrLockLost, nfs.ErrDataLost)
	r.wantStable(t, "f", []byte("new"))
}

// A session that is out of step is replaced, and the client's locks stay.
func TestLockOutlivesItsSession(t *testing.T) {
	const misordered = 10063
	var upset atomic.Bool
	r := start(t, "4.1", faults{NoGrace: true, Before: func(op string, _ int) nfstest.Status {
		return map[bool]nfstest.Status{true: misordered}[op == "SEQUENCE" && upset.Swap(false)]
	}})
	f := create(t, r.mount(t, nfs.Config{}))
	must(t, f.Lock(nfs.Lock{}))
	upset.Store(true)
	if must(t, errors.Join(errOf(f.Write([]byte("data"))), f.Close())); r.Calls("CREATE_SESSION") != 2 {
		t.Errorf("%d sessions were made", r.Calls("CREATE_SESSION"))
	}
}

func TestCancelledCallsLeaveNothingHeld(t *testing.T) {
	stuck, release := make(chan struct{}), make(chan struct{})
	r := start(t, "4.1", faults{After: func(op string, n int) {
		if (op == "OPEN" || op == "LOCK") && n == 1 {
			stuck <- struct{}{}
			<-release
		}
	}})
	cancelled := func(op func(context.Context) error) {
		ctx, cancel := context.WithCancel(t.Context())
		go func() { <-stuck; cancel() }()
		wantError(t, op(ctx), context.Canceled)
		release <- struct{}{}
	}
	r.SetFile("f", nil)
	fsys := r.mount(t, nfs.Config{})
	cancelled(func(ctx context.Context) error { return errOf(fsys.Open(ctx, "f")) })
	eventually(t, "the file is closed", func() bool { return r.Opens() == 0 })

	f := open(t, fsys, os.O_RDWR)
	cancelled(func(ctx context.Context) error { return f.WithContext(ctx).Lock(nfs.Lock{}) })
	must(t, open(t, fsys, os.O_RDWR).Lock(nfs.Lock{}))
}

func TestUnmountRightAfterACancelledOpen(t *testing.T) {
	s := newServed(t)
	must(t, os.WriteFile(s.dir+"/f", nil, 0o644))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	srv, returned := s.server(t), make(chan struct{})
	var armed atomic.Bool
	s.listen(t, "127.0.0.1", xprt.HandlerFunc(func(conn context.Context, req *xprt.Request, resp *xprt.Response) {
		srv.ServeRPC(conn, req, resp)
		if armed.Swap(false) {
			cancel()
			<-returned
		}
	}))
	fsys := s.mount(t, "", "4.1", nfs.Config{})
	armed.Store(true)
	wantError(t, errOf(fsys.Open(ctx, "f")), context.Canceled)
	err := fsys.Close()
	close(returned)
	must(t, err)
	// After a restart, the server would keep others waiting for any client that is listed here.
	lists, _ := filepath.Glob(s.state + "/*/clients.json")
	if list, err := os.ReadFile(strings.Join(lists, " ")); err != nil || !bytes.Contains(list, []byte(`"clients":null`)) {
		t.Errorf("the server's list of clients is %s, %v", list, err)
	}
}

func TestFilesThatNobodyCloses(t *testing.T) {
	r := start(t, "4.1", faults{})
	r.SetFile("f", nil)
	fsys := r.mount(t, nfs.Config{})
	kept := open(t, fsys, os.O_RDONLY)
	for range 20 {
		open(t, fsys, os.O_RDONLY)
	}
	eventually(t, "those that are garbage are closed", func() bool { runtime.GC(); return r.Opens() == 1 })
	must(t, kept.Lock(nfs.Lock{Shared: true}))
	if must(t, fsys.Close()); r.Opens()+r.Mounts() != 0 {
		t.Errorf("the server still has %d opens, and %d clients and sessions", r.Opens(), r.Mounts())
	}
}

func TestUnlockOfNothingAfterTheStateIsLost(t *testing.T) {
	r := start(t, "4.1", faults{})
	f := create(t, r.mount(t, nfs.Config{}))
	must(t, errors.Join(f.Lock(nfs.Lock{}), f.Unlock(nfs.Lock{})))
	r.Revoke()
	must(t, errors.Join(f.Unlock(nfs.Lock{}), f.Lock(nfs.Lock{}), f.Close()))
}

// The READ that goes with an OPEN is only a head start.
func TestOpenWhoseReadIsDelayed(t *testing.T) {
	r := start(t, "4.1", faults{Before: at("READ", 1, func() nfstest.Status { return nfstest.Delay })})
	r.SetFile("f", []byte("data"))
	f := open(t, r.mount(t, nfs.Config{}), os.O_RDONLY)
	if data, err := io.ReadAll(f); string(data) != "data" || err != nil || r.Calls("OPEN") != 1 {
		t.Errorf("read %q, %v, after %d OPENs", data, err, r.Calls("OPEN"))
	}
}

// An OPEN has run although its GETATTR is delayed. So it is not sent again, and the
// file is closed if the caller gives up.
func TestOpenWhoseAttributesAreDelayed(t *testing.T) {
	var delays atomic.Int32
	r := start(t, "4.1", faults{Before: func(op string, _ int) nfstest.Status {
		return map[bool]nfstest.Status{true: nfstest.Delay}[op == "GETATTR" && delays.Add(-1) >= 0]
	}})
	r.SetFile("f", []byte("data"))
	fsys := r.mount(t, nfs.Config{})
	delays.Store(2)
	f := open(t, fsys, os.O_RDONLY)
	if data, err := io.ReadAll(f); string(data) != "data" || err != nil || r.Calls("OPEN") != 1 {
		t.Errorf("read %q, %v, after %d OPENs", data, err, r.Calls("OPEN"))
	}
	must(t, f.Close())

	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	impatient := r.mount(t, nfs.Config{Waiting: func(error) { giveUp() }})
	delays.Store(math.MaxInt32)
	wantError(t, errOf(impatient.Open(ctx, "f")), context.Canceled)
	eventually(t, "the file is closed", func() bool { return r.Opens() == 0 })
}

// A cancelOn cancels a context when a COMPOUND has failed with a status.
type cancelOn struct {
	nfs.Conn
	status uint32
	cancel func()
}

func (c cancelOn) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	reply, err := c.Conn.RoundTrip(ctx, call)
	if err == nil && bytes.HasPrefix(reply.Msg[rpcmsg.MinReplyLen:], binary.BigEndian.AppendUint32(nil, c.status)) {
		c.cancel()
	}
	return reply, err
}

// The OPEN has run, and its caller gives up before it is sent again to learn the ID.
func TestOpenWhoseReplyWasNotKept(t *testing.T) {
	r := loseReply(t, "4.1", "OPEN", faults{}, func(*rig) {})
	r.SetFile("f", []byte("data"))
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	fsys := r.mount(t, nfs.Config{Wrap: func(c *xprt.Client) nfs.Conn { return cancelOn{c, nfsproto.ErrRetryUncachedRep, giveUp} }})
	wantError(t, errOf(fsys.Open(ctx, "f")), context.Canceled)
	eventually(t, "the file is closed", func() bool { return r.Opens() == 0 })
}
