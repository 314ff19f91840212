package soft

import (
	"errors"
	"net"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"weak"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A rig is a queue pair on a wire that the test controls. Its tests run in a
// synctest bubble, which also fails them if a goroutine is left behind.
type rig struct {
	QP
	t *testing.T

	// These are guarded by Mu.
	next   uint64        // the first request that is not yet written
	writes []int         // how many requests each write took
	full   bool          // the socket has no room
	stall  chan struct{} // if set, the next write stays pinned until it is closed
	before func()        // runs in the next write, ahead of Pin

	writable chan struct{}

	logMu sync.Mutex
	log   []verbs.WC
}

func withRig(t *testing.T, test func(*rig)) {
	bubble.Test(t, func(t *testing.T) {
		r := &rig{t: t, writable: make(chan struct{})}
		r.Init(nil, r, verbs.QPConfig{SendDepth: 8}, 1<<(verbs.OpLocalInv+1)-1)
		r.SetReady(1)
		defer r.Drain()
		test(r)
	})
}

func (r *rig) Transmit() Progress {
	if r.full {
		return Blocked
	}
	if n := int(r.Released() - max(r.next, r.Head())); n > 0 {
		r.writes = append(r.writes, n)
	}
	r.next = r.Released()
	stall, before := r.stall, r.before
	r.stall, r.before = nil, nil
	if before != nil {
		before()
	}
	r.Pin()
	if stall != nil {
		<-stall
	}
	r.Unpin()
	if r.next < r.Released() {
		return More
	}
	return Idle
}

func (r *rig) WaitWritable() {
	select {
	case <-r.writable:
	case <-r.Done():
	}
}

func (r *rig) Abort(error) {}

func (r *rig) locked(f func()) {
	r.Mu.Lock()
	defer r.Mu.Unlock()
	f()
}

func (r *rig) batch(f func()) {
	r.locked(func() {
		r.BeginBatch()
		f()
		r.EndBatch()
	})
}

// stallNext makes the next write stay pinned until release is called.
func (r *rig) stallNext() (release func()) {
	stall := make(chan struct{})
	r.locked(func() { r.stall = stall })
	return func() { close(stall) }
}

func (r *rig) note(wc *verbs.WC) {
	r.logMu.Lock()
	defer r.logMu.Unlock()
	r.log = append(r.log, *wc)
}

func (r *rig) post(wr verbs.SendWR) {
	if wr.Done == nil {
		wr.Done = r.note
	}
	if _, err := r.PostSend(&wr); err != nil {
		r.t.Error(err)
	}
}

func (r *rig) postRecv(done func(*verbs.WC)) {
	if _, err := r.PostRecv(&verbs.RecvWR{Done: done}); err != nil {
		r.t.Error(err)
	}
}

func (r *rig) register(buf []byte) (verbs.MR, verbs.Region) {
	mr, err := r.AllocMR()
	if err != nil {
		r.t.Fatal(err)
	}
	region, err := mr.Map(buf, verbs.RemoteRead)
	if err != nil {
		r.t.Fatal(err)
	}
	r.post(verbs.SendWR{Op: verbs.OpRegMR, MR: mr})
	return mr, region
}

func (r *rig) wantWrites(want ...int) {
	r.t.Helper()
	synctest.Wait()
	r.locked(func() {
		if !slices.Equal(r.writes, want) {
			r.t.Errorf("the writes took %v requests, want %v", r.writes, want)
		}
	})
}

func (r *rig) wantCompletions(want ...verbs.Status) {
	r.t.Helper()
	synctest.Wait()
	r.logMu.Lock()
	defer r.logMu.Unlock()
	if !slices.EqualFunc(r.log, want, func(wc verbs.WC, s verbs.Status) bool { return wc.Status == s }) {
		r.t.Errorf("got completions %+v, want %v", r.log, want)
	}
}

func TestPostsLeaveTogether(t *testing.T) {
	withRig(t, func(r *rig) {
		r.post(verbs.SendWR{Flags: verbs.Deferred})
		r.post(verbs.SendWR{Flags: verbs.Deferred})
		r.wantWrites()
		r.Flush(true)
		r.wantWrites(2)

		for range 3 {
			r.postRecv(func(*verbs.WC) { r.post(verbs.SendWR{}) })
		}
		r.batch(func() { r.Receive(0); r.Receive(0); r.Receive(0) })
		r.wantWrites(2, 3)
	})
}

// A batch that comes and goes while the delivering goroutine writes must not
// leave later posts waiting for the end of a batch.
func TestBatchDuringDeliverersWrite(t *testing.T) {
	withRig(t, func(r *rig) {
		release := r.stallNext()
		r.postRecv(func(*verbs.WC) { r.post(verbs.SendWR{}) })
		r.locked(func() { r.Receive(0) })
		r.wantWrites(1)
		r.batch(func() {})
		release()
		synctest.Wait()
		r.post(verbs.SendWR{})
		r.wantWrites(1, 1)
	})
}

func TestFullSocketBlocksNobody(t *testing.T) {
	withRig(t, func(r *rig) {
		r.locked(func() { r.full = true })
		r.post(verbs.SendWR{})
		r.postRecv(func(*verbs.WC) { r.post(verbs.SendWR{}) })
		r.batch(func() { r.Receive(0) })
		r.wantWrites()
		r.locked(func() { r.full = false })
		r.writable <- struct{}{}
		r.wantWrites(2)

		r.locked(func() { r.full = true })
		r.post(verbs.SendWR{}) // leaves a flusher waiting, for Drain to end
	})
}

func TestInvalidationWaitsForPinnedWrite(t *testing.T) {
	for name, revoke := range map[string]func(*rig, verbs.MR){
		"LOCAL_INV": func(r *rig, mr verbs.MR) { r.post(verbs.SendWR{Op: verbs.OpLocalInv, Flags: verbs.Signaled, MR: mr}) },
		"Detach": func(r *rig, mr verbs.MR) {
			r.post(verbs.SendWR{Op: verbs.OpLocalInv, Flags: verbs.Signaled | verbs.Detach, MR: mr})
		},
		"MR.Close": func(r *rig, mr verbs.MR) { mr.Close(); r.note(new(verbs.WC)) },
		"Drain":    func(r *rig, _ verbs.MR) { r.Drain(); r.note(new(verbs.WC)) },
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(r *rig) {
				mr, region := r.register(make([]byte, 8))
				release := r.stallNext()
				go r.locked(func() {
					r.before = func() {
						if _, err := r.Source(region.Key, region.Addr, 8); err != nil {
							t.Error(err)
						}
					}
					r.Wake()
					r.Kick()
				})
				synctest.Wait()
				go revoke(r, mr)
				r.wantCompletions()
				release()
				r.wantCompletions(verbs.StatusSuccess)
			})
		})
	}
}

func TestFlushWaitsForPinnedWrite(t *testing.T) {
	withRig(t, func(r *rig) {
		release := r.stallNext()
		go r.post(verbs.SendWR{})
		synctest.Wait()
		r.Disconnect(nil)
		r.wantCompletions()
		release()
		r.wantCompletions(verbs.StatusFlushed)
		r.locked(r.Retire) // as a wire may, after Unpin
		r.wantCompletions(verbs.StatusFlushed)
	})
}

func TestFenceHoldsLocalRequests(t *testing.T) {
	withRig(t, func(r *rig) {
		mr, region := r.register(make([]byte, 8))
		check := func(want error) {
			r.locked(func() {
				if err := r.Check(region.Key, region.Addr, 8, verbs.RemoteRead); err != want {
					t.Errorf("an access gives %v, want %v", err, want)
				}
			})
		}
		r.post(verbs.SendWR{Op: verbs.OpRead})
		r.post(verbs.SendWR{Op: verbs.OpLocalInv, Flags: verbs.Fence | verbs.Signaled, MR: mr})
		r.post(verbs.SendWR{Op: verbs.OpRegMR, MR: mr}) // fails, as it was not mapped again
		r.post(verbs.SendWR{})
		r.wantWrites(1)
		check(nil)
		r.batch(r.Retire)
		check(ErrKey)
		r.wantCompletions(verbs.StatusFlushed, verbs.StatusBind, verbs.StatusFlushed)
	})
}

func TestSilentRequestsKeepTheirSlots(t *testing.T) {
	withRig(t, func(r *rig) {
		for range 8 {
			r.post(verbs.SendWR{})
			r.batch(r.Retire)
		}
		if _, err := r.PostSend(new(verbs.SendWR)); !errors.Is(err, verbs.ErrQueueFull) {
			t.Errorf("a ninth post: %v", err)
		}
		r.Disconnect(nil)
		r.post(verbs.SendWR{})
		r.wantCompletions(verbs.StatusFlushed)
	})
}

func TestDrainEndsThoughHandlersPost(t *testing.T) {
	withRig(t, func(r *rig) {
		var err error
		var again verbs.RecvWR
		again.Done = func(*verbs.WC) { _, err = r.PostRecv(&again) }
		again.Done(nil)
		r.Drain()
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("the last post: %v", err)
		}
	})
}

func TestClosedMRsKeyStaysDead(t *testing.T) {
	withRig(t, func(r *rig) {
		buf := make([]byte, 8)
		mr, old := r.register(buf)
		for range 300 { // until the tag has come round
			mr.Close()
			mr, _ = r.register(buf)
			r.post(verbs.SendWR{Flags: verbs.Signaled})
			r.batch(r.Retire)
			r.locked(func() {
				if r.Check(old.Key, old.Addr, 8, verbs.RemoteRead) == nil || len(r.keys.slots) != 1 {
					t.Fatalf("a stale key works, or the table has grown to %d", len(r.keys.slots))
				}
			})
		}
	})
}

func TestRingGrowsInOrder(t *testing.T) {
	var r ring[uint64]
	for i := range uint64(1000) {
		*r.push() = i
		if i%3 == 0 {
			if got := *r.at(r.head); got != r.head {
				t.Fatalf("element %d is %d", r.head, got)
			}
			r.head++
		}
	}
}

// A wire may keep a closed queue pair for seconds, while it waits for the peer.
func TestClosedQueuePairKeepsNoHandler(t *testing.T) {
	withRig(t, func(r *rig) {
		owner := new([1024]byte)
		gone := weak.Make(owner)
		r.postRecv(func(*verbs.WC) { owner[0]++ })
		r.Drain()
		synctest.Wait()
		if runtime.GC(); gone.Value() != nil {
			t.Error("what the handler refers to is still reachable")
		}
	})
}
