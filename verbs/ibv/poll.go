//go:build ibv && cgo && linux

package ibv

// #cgo noescape xr_poll
// #cgo nocallback xr_poll
// #include "shim.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/xprtrdma/xprtrdma/internal/spin"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// rxeWithInv is the flag that rxe sets in place of IBV_WC_WITH_INV.
const rxeWithInv = 1 << 2

type completion struct {
	done func(*verbs.WC)
	wc   verbs.WC
}

type poller struct {
	// Guarded by the queue pair's mu.
	delivering  bool // handlers are running, and a flush will follow
	wanted      bool // there is work that no completion announces
	sleeping    bool
	interrupted bool

	// The poller's own, but see pollDuringDelivery.
	policy      spin.Policy
	wcs         *[batchSize]C.struct_ibv_wc
	ready       []completion
	hasReceived bool
}

// wake makes the poller look at the queues.
func (q *qp) wake() {
	p := &q.poller
	p.wanted = true
	if p.sleeping && !p.interrupted {
		p.interrupted = true
		q.events.interrupt()
	}
	if q.dead {
		q.changed.Broadcast()
	}
}

// run is the poller.
func (q *qp) run() {
	finished := false
	defer func() {
		if finished {
			close(q.exited)
		} else { // a handler has ended the goroutine
			go q.run()
		}
	}()
	q.pollUntilFailure()
	q.deliverUntilClosed()
	finished = true
}

func (q *qp) pollUntilFailure() {
	p := &q.poller
	p.wcs = new([batchSize]C.struct_ibv_wc)
	work := q.work
	q.mu.Lock()
	for q.err == nil {
		q.mu.Unlock()
		err := q.events.serve(work)
		q.mu.Lock()
		q.stopSleeping()
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			q.fail(stepError("wait for completions on "+q.dev.name, err))
		}
	}
	p.policy.Got()
	if !q.dead {
		q.teardown()
	}
	q.mu.Unlock()
}

func (q *qp) deliverUntilClosed() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for {
		q.retire()
		switch {
		case len(q.poller.ready) > 0:
			q.deliver()
		case q.closed:
			return
		default:
			q.changed.Wait()
		}
	}
}

func (q *qp) stopSleeping() {
	p := &q.poller
	p.sleeping = false
	if p.interrupted {
		p.interrupted = false
		q.events.resume()
	}
}

// work polls and delivers until there is nothing to do, and reports whether the
// queue pair has failed.
func (q *qp) work(uintptr) (failed bool) {
	p := &q.poller
	q.mu.Lock()
	defer q.mu.Unlock()
	q.stopSleeping()
	for woke := true; q.err == nil; woke = false {
		p.wanted = false
		n := q.poll(woke)
		q.retire()
		if n > 0 || len(p.ready) > 0 {
			p.policy.Got()
			q.deliver()
		}
		q.pushReceives()
		q.flush(false)
		if n == batchSize || p.wanted {
			continue
		}
		q.mu.Unlock()
		again := p.policy.Again()
		q.mu.Lock()
		if !again && !p.wanted {
			p.sleeping = true
			return false
		}
	}
	return true
}

// poll takes a batch from the completion queue, and returns its size. It drops mu.
func (q *qp) poll(woke bool) int {
	var takeEvent C.int
	if woke {
		takeEvent = 1
	}
	wcs := q.poller.wcs
	q.mu.Unlock()
	n := C.xr_poll(q.cq, &wcs[0], takeEvent)
	q.mu.Lock()
	return q.reap(n)
}

// pollDuringDelivery polls in place of the poller, which is running handlers and
// may be the caller. It keeps mu, so that the poller cannot resume meanwhile.
// Handlers of what it finds are left to the poller.
func (q *qp) pollDuringDelivery() {
	if q.reap(C.xr_poll(q.cq, &q.poller.wcs[0], 0)) > 0 {
		q.wake()
	}
}

// reap takes in the result of xr_poll, and returns the number of completions.
func (q *qp) reap(n C.int) int {
	wcs := q.poller.wcs
	if n < 0 {
		q.fail(stepError("poll for completions on "+q.dev.name, errnoOf(n)))
		return 0
	}
	for i := range wcs[:n] {
		if wc := &wcs[i]; wc.wr_id&recvBit != 0 {
			q.reapRecv(wc)
		} else {
			q.reapSend(wc)
		}
	}
	if n > 0 {
		q.changed.Broadcast() // for awaitRequests
	}
	return int(n)
}

// failed handles a completion in error. During the handshake a flush waits for
// the connection manager's event, which says why.
func (q *qp) failed(op verbs.Opcode, wc *C.struct_ibv_wc) {
	if err := q.failure(op, wc); q.state == stateConnecting && wc.status == C.IBV_WC_WR_FLUSH_ERR {
		q.flushedEarly = err
	} else {
		q.fail(err)
	}
}

// failure explains an error status.
func (q *qp) failure(op verbs.Opcode, wc *C.struct_ibv_wc) error {
	switch {
	case wc.status != C.IBV_WC_WR_FLUSH_ERR:
		return fmt.Errorf("ibv: %v on %s failed with %v: %s (vendor code %#x)",
			op, q.dev.name, verbs.Status(wc.status), C.GoString(C.ibv_wc_status_str(wc.status)), wc.vendor_err)
	case q.dev.iwarp: // a closed stream flushes before the connection manager tells
		return verbs.ErrDisconnected
	}
	return fmt.Errorf("ibv: %s ended the connection and gave no reason: its link changed, or a request, the peer's or this side's, had a bad key, range or length", q.dev.name)
}

func (q *qp) reapSend(wc *C.struct_ibv_wc) {
	s, n := &q.sq, uint64(wc.wr_id)
	if n < s.head || n >= s.pushed {
		return
	}
	w := s.at(n)
	if wc.status != C.IBV_WC_WR_FLUSH_ERR && !s.failed {
		s.implied = max(s.implied, n)
	}
	if wc.status != C.IBV_WC_SUCCESS {
		w.status, s.failed = verbs.Status(wc.status), true
		q.failed(w.op, wc)
		return
	}
	w.reported = true
	s.implied = max(s.implied, n+1)
	if isRead(w.op) {
		s.reads--
		for i := range w.holds {
			copy(w.holds[i].user, w.holds[i].buf)
		}
		q.releaseSend(w)
	}
}

func (q *qp) reapRecv(wc *C.struct_ibv_wc) {
	r := &q.rq
	if r.failed || r.head == r.tail {
		return
	}
	w := r.at(r.head)
	if wc.status != C.IBV_WC_SUCCESS {
		w.status, r.failed = verbs.Status(wc.status), true
		q.failed(verbs.OpRecv, wc)
		return
	}
	c := verbs.WC{CID: w.cid, Op: verbs.OpRecv, Len: int(wc.byte_len)}
	switch {
	case q.datagrams != nil:
		if !q.takeDatagram(wc, w.hold.buf, &c) {
			return
		}
	case wc.opcode == C.IBV_WC_RECV_RDMA_WITH_IMM:
		c.Op = verbs.OpRecvWriteImm
	case w.hold.user != nil:
		copy(w.hold.user, w.hold.buf[:min(c.Len, len(w.hold.buf))])
	}
	if wc.wc_flags&C.IBV_WC_WITH_IMM != 0 {
		c.Flags, c.Imm = verbs.WithImm, binary.BigEndian.Uint32(wc.anon0[:])
	} else if wc.wc_flags&C.IBV_WC_WITH_INV != 0 || q.dev.rxe && wc.wc_flags&rxeWithInv != 0 {
		c.Flags, c.InvalidatedKey = verbs.WithInv, binary.NativeEndian.Uint32(wc.anon0[:])
		q.mrs.invalidated(c.InvalidatedKey)
	}
	if !q.poller.hasReceived {
		q.poller.hasReceived = true
		close(q.received)
	}
	q.retireRecv(c)
}

func (q *qp) retireRecv(c verbs.WC) {
	w := q.rq.at(q.rq.head)
	q.letGo(&w.hold)
	q.poller.ready = append(q.poller.ready, completion{w.done, c})
	w.done = nil
	q.rq.head++
}

// retire moves finished requests to the list for deliver, in queue order. Those
// that have failed wait until the device has let go of their buffers.
func (q *qp) retire() {
	s, p := &q.sq, &q.poller
	for ; s.head < s.tail; s.head++ {
		w := s.at(s.head)
		c := verbs.WC{CID: w.cid, Op: w.op, Len: w.length}
		succeeded := !s.flushing && q.hasSucceeded(w)
		if succeeded {
			q.releaseSend(w)
			succeeded = w.ticket <= q.trash.gone
		}
		if !succeeded {
			if !q.dead {
				break
			}
			c.Status, s.flushing = cmp.Or(w.status, verbs.StatusFlushed), true
		} else if w.emulated {
			c.Flags = verbs.Emulated
		}
		if !succeeded || w.flags&verbs.Signaled != 0 {
			p.ready = append(p.ready, completion{w.done, c})
		}
		clear(w.sgl)
		w.done, w.mr, w.to = nil, nil, nil
	}
	for r := &q.rq; q.dead && r.head < r.tail; {
		w := r.at(r.head)
		q.retireRecv(verbs.WC{CID: w.cid, Op: verbs.OpRecv, Status: cmp.Or(w.status, verbs.StatusFlushed)})
	}
}

// hasSucceeded reports on the request at the head of the send queue. One that
// is not signalled stays outstanding until a later one vouches for it.
func (q *qp) hasSucceeded(w *sendWQE) bool {
	s := &q.sq
	switch {
	case s.head >= s.pushed, w.status != verbs.StatusSuccess:
		return false
	case w.signaled:
		return w.reported
	case s.head < s.implied:
		return true
	}
	return w.emulated && q.err == nil && s.head < s.wanted
}

// deliver runs the handlers of the retired requests. It drops mu.
func (q *qp) deliver() {
	p := &q.poller
	p.delivering = true
	ready := p.ready // pollDuringDelivery may append to p.ready
	q.mu.Unlock()
	started := 0
	defer func() { // also if a handler ends the goroutine; the next poller runs the rest
		q.mu.Lock()
		p.ready, p.delivering = slices.Delete(p.ready, 0, started), false
	}()
	for i := range ready {
		started++
		if c := &ready[i]; c.done != nil {
			c.done(&c.wc)
		}
	}
}
