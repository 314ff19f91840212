//go:build ibv && cgo && linux

package ibv

// #cgo noescape xr_post_send
// #cgo nocallback xr_post_send
// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	batchSize = C.XR_BATCH

	// maxRounds bounds the posts that one caller makes for others.
	maxRounds = 8

	// A request of signalSize is always signalled, so that it gives up its
	// locked memory when it is done and not when a later one is.
	signalSize = 32 << 10

	// A request that finds no room under the memlock limit waits for others to
	// finish, and tries again at this interval for this long.
	memlockInterval = 2 * time.Millisecond
	memlockPatience = 10 * time.Second
)

// A sendBatch is the argument of one post. It holds no Go pointer.
type sendBatch struct {
	wrs        [batchSize]C.struct_xr_send
	sges       [C.XR_BATCH_SGES]C.struct_ibv_sge
	nWRs, nSGE int
}

// batches are shared, so that many connections keep few of them in the CPU's cache.
var batches = sync.Pool{New: func() any { return new(sendBatch) }}

func handleOf[T any](p *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(p))) }

// Flush implements verbs.QP.
func (q *qp) Flush(more bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.flush(more)
}

// flush gives the device the waiting requests, unless another goroutine is
// about to: one that is pushing, or one whose handlers are running. It drops mu.
func (q *qp) flush(yield bool) {
	if !q.turn.delivering {
		q.turn.company = companyTurns
		q.push(yield)
	}
}

// push is flush, even while handlers are running.
func (q *qp) push(yield bool) {
	s := &q.sq
	if s.pushed == s.tail || q.state != stateReady || q.err != nil {
		return
	}
	if s.pushing {
		s.again = true
		return
	}
	s.pushing = true
	if yield {
		q.unlocked(runtime.Gosched)
	}
	for round := 1; ; round++ {
		s.again = false
		if more := q.pushBatch() || s.again; !more || s.pushed == s.tail || q.err != nil {
			break
		}
		if round == maxRounds {
			q.wake()
			break
		}
	}
	s.pushing = false
	q.changed.Broadcast()
	if q.emulatedDue() {
		q.wake()
	}
}

// emulatedDue reports whether a completion is due that the device will not announce.
func (q *qp) emulatedDue() bool {
	for n := q.sq.head; n < q.sq.pushed; n++ {
		switch w := q.sq.request(n); {
		case !w.emulated, w.signaled, w.ticket > q.trash.gone:
			return false
		case w.flags&verbs.Signaled != 0:
			return true
		}
	}
	return false
}

// pushBatch posts as many requests as one call takes, and reports whether the
// next may be ready too.
func (q *qp) pushBatch() (more bool) {
	s, b := &q.sq, batches.Get().(*sendBatch)
	defer batches.Put(b)
	b.nWRs, b.nSGE = 0, 0
	var last *sendWQE
	var fault error
	for more = true; s.pushed < s.tail && q.err == nil; s.pushed++ {
		w := s.request(s.pushed)
		if !q.fits(b, w) {
			break
		}
		if more, fault = q.prepare(w); !more {
			break
		}
		if w.partial {
			q.add(b, w)
			b.wrs[b.nWRs-1].id |= pieceBit
			last, more = w, false
			break
		}
		// An emulated completion implies the requests before it, so one of the
		// device's must vouch for them: the last of this batch, or else an empty Write.
		if w.emulated && w.flags&verbs.Signaled != 0 && s.silent > s.implied {
			if last != nil {
				q.signal(b, last)
			} else {
				w.wr = C.struct_xr_send{id: w.wr.id, opcode: C.IBV_WR_RDMA_WRITE, key: emptyKey}
				q.add(b, w)
				last = w
			}
		} else if !w.emulated {
			q.add(b, w)
			last = w
		}
		if w.flags&verbs.Signaled != 0 {
			s.wanted = s.pushed + 1
		}
	}
	if q.err != nil {
		return false
	}
	if last != nil {
		if q.mrs.exposed > 0 || !more {
			// With this completion, a later emulated LOCAL_INV needs no empty Write to
			// vouch for the batch, and requests that wait for locked memory get some back.
			q.signal(b, last)
		}
		q.pushReceives() // The peer may answer these Sends at once.
		q.busy++
		q.mu.Unlock()
		rc := C.xr_post_send(q.c, &b.wrs[0], C.int(b.nWRs), &b.sges[0])
		q.mu.Lock()
		q.busy--
		if rc != 0 {
			q.postFailed("post send requests", errnoOf(rc))
		}
	}
	s.posts++
	q.changed.Broadcast()
	if fault != nil {
		q.fail(fault)
	}
	return more
}

// fits reports whether w can go in the same post as the batch.
func (q *qp) fits(b *sendBatch, w *sendWQE) bool {
	switch {
	case b.nWRs == 0:
		return true
	case b.nWRs == len(b.wrs), b.nSGE+len(w.sgl)+1 > len(b.sges):
		return false
	case q.dev.broadcom && w.length == 0 && !w.emulated:
		return false
	case w.mr != nil: // A post binds a window at most once; see xr_post_send.
		return w.mr.boundIn != q.sq.posts+1
	}
	return true
}

// prepare reports whether w can go now, or why it never can. It may drop mu.
func (q *qp) prepare(w *sendWQE) (ready bool, fault error) {
	switch {
	case w.partial, q.sq.given-q.sq.freed >= q.sq.depth:
		return false, nil
	case w.flags&verbs.Fence != 0 && q.sq.reads > 0:
		// The device's own fence would not do: siw refuses it on a Read, and
		// what is read may yet have to be copied to its buffer.
		return false, nil
	case !w.emulated && q.waitForInitiator():
		return false, nil
	case w.fault != nil:
		w.status = verbs.StatusBind
		return false, w.fault
	case w.mr != nil && handleOf(w.mr.window) != w.wr.handle:
		w.status = verbs.StatusBind
		return false, errors.New("ibv: an MR was closed or unmapped before its REG_MR ran")
	case w.to != nil && !q.datagrams.resolved(w):
		return false, nil
	}
	for len(w.sgl) > 0 {
		err := q.holdBuffers(w)
		if err == nil && q.err == nil {
			q.sq.starved = time.Time{}
			break
		}
		q.releaseSend(w)
		switch {
		case q.err != nil:
			return false, nil
		case outOfMemlock(err) && isTransfer(w.op) && w.piece != pageSize:
			w.piece = max(cmp.Or(w.piece/2, maxCopy), pageSize)
		case q.waitForMemlock(err, cmp.Or(w.piece, w.length)):
			return false, nil
		default:
			w.status = verbs.StatusLocalProtection
			return false, err
		}
	}
	return true, nil
}

func isTransfer(op verbs.Opcode) bool { return op == verbs.OpRead || op == verbs.OpWrite }

// holdBuffers prepares w's buffers, or its next piece. It may drop mu.
func (q *qp) holdBuffers(w *sendWQE) error {
	u, n := useSource, forMessage
	switch {
	case w.op == verbs.OpRead && q.dev.sinkNeedsKey:
		u = useKeyedSink
	case isRead(w.op):
		u = useSink
	case w.length <= q.info.Caps.MaxInline && len(w.sgl) == 1: // Before rdma-core 44, irdma inlines only the first.
		u = useInline
		w.wr.flags |= C.IBV_SEND_INLINE
	}
	if isTransfer(w.op) && w.piece != pageSize {
		n = forTransfer
	}
	for _, b := range w.sgl {
		size := min(len(b), cmp.Or(w.piece, len(b)))
		var h hold
		h.buf = b[:size]
		if err := q.hold(&h, u, n); err != nil {
			return err
		}
		w.holds = append(w.holds, hold{})
		h.moveTo(&w.holds[len(w.holds)-1])
		if w.piece > 0 {
			w.partial = size < len(b) || len(w.sgl) > 1
			break
		}
	}
	return nil
}

// nextPiece moves on from the piece of w that has completed.
func (q *qp) nextPiece(w *sendWQE) {
	size := len(w.holds[0].buf)
	q.releaseSend(w)
	if w.sgl[0] = w.sgl[0][size:]; len(w.sgl[0]) == 0 {
		w.sgl = slices.Delete(w.sgl, 0, 1)
	}
	w.wr.addr += C.uint64_t(size)
	w.partial, w.signaled, w.piece = false, false, min(2*w.piece, maxCopy)
}

// waitForMemlock arranges another try, if err may pass for that many bytes.
func (q *qp) waitForMemlock(err error, size int) bool {
	s := &q.sq
	if !outOfMemlock(err) || int64(size) >= ceiling() {
		return false
	}
	if s.starved.IsZero() {
		s.starved = time.Now()
	} else if time.Since(s.starved) > memlockPatience {
		return false
	}
	q.retryAfter(memlockInterval)
	return true
}

// waitForInitiator arranges another try, if the peer must still be given time to send
// first. The poller makes that try sooner when a Receive completes.
func (q *qp) waitForInitiator() bool {
	if q.rq.hasReceived || q.sq.holdUntil.IsZero() {
		return false
	}
	left := time.Until(q.sq.holdUntil)
	if left > 0 {
		q.retryAfter(left)
	}
	return left > 0
}

// retryAfter has the waiting requests looked at again once d has passed.
func (q *qp) retryAfter(d time.Duration) {
	if s := &q.sq; s.retry == nil {
		s.retry = time.AfterFunc(d, func() { q.Flush(false) })
	} else {
		s.retry.Reset(d)
	}
}

// add appends w, which is the request at pushed, to the batch.
func (q *qp) add(b *sendBatch, w *sendWQE) {
	s := &q.sq
	wr := &b.wrs[b.nWRs]
	*wr = w.wr
	b.nWRs++
	if w.length > 0 {
		for i := range w.holds {
			b.sges[b.nSGE+i] = w.holds[i].sge()
		}
		wr.sges = C.uint32_t(len(w.holds))
	} else if q.dev.siw {
		// It sends the first SGE of a Read without looking at their number.
		b.sges[b.nSGE], wr.sges = C.struct_ibv_sge{}, 1
	}
	b.nSGE += int(wr.sges)

	s.given++
	w.given, s.silent = s.given, s.pushed+1
	if w.mr != nil {
		w.mr.boundIn = s.posts + 1
	}
	if isRead(w.op) {
		s.reads++
	}
	if q.needsSignal(w) {
		q.signal(b, w)
	}
}

// needsSignal reports whether the device must report w, whatever follows it.
func (q *qp) needsSignal(w *sendWQE) bool {
	switch s := &q.sq; {
	case w.flags&verbs.Signaled != 0:
	case s.given-s.signalled >= s.depth/2: // Only a completion frees the device's slots.
	case w.length >= signalSize, w.piece > 0:
	case w.to != nil: // Its address handle is freed after it.
	// On siw a later completion implies neither that a Read is done, nor that
	// TCP has let go of the pages of an unsignalled request, which it borrows.
	case isRead(w.op), q.dev.siw && w.length >= pageSize:
	default:
		return false
	}
	return true
}

// signal asks the device to report w, which is the last in the batch.
func (q *qp) signal(b *sendBatch, w *sendWQE) {
	b.wrs[b.nWRs-1].flags |= C.IBV_SEND_SIGNALED
	w.signaled, q.sq.silent, q.sq.signalled = true, 0, q.sq.given
}
