//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// rxeWithInv is the flag that rxe sets in place of IBV_WC_WITH_INV.
const rxeWithInv = 1 << 2

type completion struct {
	done func(*verbs.WC)
	wc   verbs.WC
}

const (
	// companyTurns is for how many turns a post from outside a handler is remembered.
	companyTurns = 16

	// maxHandlers is how many run before what they have posted goes to the device. If a
	// whole window of calls travelled together, each end would idle while the other worked.
	maxHandlers = 16
)

// A turn is the state of running a queue pair's handlers, and posting what they have
// left. The queue pair's mu guards it.
type turn struct {
	due        bool // a turn is scheduled or running
	wanted     bool // there is work that the running one may have missed
	delivering bool // handlers are running, and a flush will follow
	slow       bool // the last turn held up a shared poller
	company    int  // not 0 if goroutines other than handlers have posted lately
	apart      func()
	ready      []completion
	current    verbs.WC // the running handler's
}

// wake sees to it that the queues are looked at.
func (q *qp) wake() {
	switch t := &q.turn; {
	case q.err != nil:
		q.changed.Broadcast() // for finish
	case t.due:
		t.wanted = true
	case t.slow:
		t.due = true
		go t.apart()
	default:
		t.due = true
		q.group.schedule(q)
	}
}

// takeTurn delivers what has completed, and posts what waits. It reports whether only
// handlers have posted lately, so that no goroutine is likely to want the poller's core.
func (q *qp) takeTurn() (alone bool) {
	var start time.Time
	if q.group.shared {
		start = time.Now()
	}
	t, returned := &q.turn, false
	q.mu.Lock()
	defer func() { // also if a handler ends the goroutine
		t.due, t.slow = false, q.group.shared && time.Since(start) > slowTurn
		unfinished := t.wanted || len(t.ready) > 0 || !returned
		if unfinished || q.err != nil {
			q.wake()
		}
		q.mu.Unlock()
	}()
	t.wanted = false
	if q.retire(); len(t.ready) > 0 {
		q.deliver()
	}
	q.pushReceives()
	q.push(false)
	t.company, returned = max(t.company-1, 0), true
	return t.company == 0
}

// finish tears down a queue pair that has failed, and then flushes its requests
// until it is closed.
func (q *qp) finish() {
	returned := false
	q.mu.Lock()
	defer func() {
		q.mu.Unlock()
		if returned {
			close(q.exited)
		} else { // A handler has ended the goroutine.
			go q.finish()
		}
	}()
	for q.turn.due {
		q.changed.Wait()
	}
	if !q.dead {
		q.teardown()
	}
	for !returned {
		q.retire()
		switch {
		case len(q.turn.ready) > 0:
			q.deliver()
		case q.closed:
			returned = true
		default:
			q.changed.Wait()
		}
	}
}

// reap takes in completions of the device's.
func (q *qp) reap(wcs []C.struct_ibv_wc) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for i := range wcs {
		if wc := &wcs[i]; wc.wr_id&recvBit != 0 {
			q.reapRecv(wc)
		} else {
			q.reapSend(wc)
		}
	}
	q.wake()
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
		return fmt.Errorf("ibv: %v on %s failed with %w: %s (vendor code %#x)",
			op, q.dev.name, verbs.Status(wc.status), C.GoString(C.ibv_wc_status_str(wc.status)), wc.vendor_err)
	case q.dev.iwarp: // a closed stream flushes before the connection manager tells
		return verbs.ErrDisconnected
	}
	return fmt.Errorf("ibv: %s ended the connection and gave no reason: its link changed, or a request, the peer's or this side's, had a bad key, range or length", q.dev.name)
}

func (q *qp) reapSend(wc *C.struct_ibv_wc) {
	s := &q.sq
	n, end := s.head+uint64(uint32(wc.wr_id)-uint32(s.head)), s.pushed
	piece := wc.wr_id&pieceBit != 0
	if piece {
		end = min(s.pushed+1, s.tail) // A request counts as pushed only with its last piece.
	}
	if n >= end {
		return
	}
	w := s.request(n)
	if wc.status != C.IBV_WC_WR_FLUSH_ERR && !s.failed {
		s.implied = max(s.implied, n)
	}
	if wc.status != C.IBV_WC_SUCCESS {
		w.status, s.failed = verbs.Status(wc.status), true
		q.failed(w.op, wc)
		return
	}
	s.freed = max(s.freed, w.given)
	if isRead(w.op) {
		s.reads--
		for i := range w.holds {
			copy(w.holds[i].user, w.holds[i].buf)
		}
	}
	if piece {
		q.nextPiece(w)
		return
	}
	w.reported = true
	s.implied = max(s.implied, n+1)
	if isRead(w.op) {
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
	if !r.hasReceived {
		r.hasReceived = true
		close(q.received)
	}
	q.retireRecv(&c)
}

func (q *qp) retireRecv(c *verbs.WC) {
	w := q.rq.at(q.rq.head)
	q.letGo(&w.hold)
	q.complete(w.done, c)
	*w = recvWQE{}
	q.rq.head++
}

// complete queues a completion for deliver.
func (q *qp) complete(done func(*verbs.WC), c *verbs.WC) {
	if done == nil {
		return
	}
	t := &q.turn
	t.ready = append(t.ready, completion{})
	e := &t.ready[len(t.ready)-1]
	// The fields go one by one, for the reason that hold.moveTo gives.
	e.done, e.wc.CID, e.wc.Status, e.wc.Op, e.wc.Flags = done, c.CID, c.Status, c.Op, c.Flags
	e.wc.Len, e.wc.Imm, e.wc.InvalidatedKey, e.wc.From = c.Len, c.Imm, c.InvalidatedKey, c.From
}

// retire moves finished requests to the list for deliver, in queue order. Those
// that have failed wait until the device has let go of their buffers.
func (q *qp) retire() {
	for s := &q.sq; s.head < s.tail; {
		w := s.request(s.head)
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
			q.complete(w.done, &c)
		}
		clear(w.sgl)
		w.done, w.mr, w.to = nil, nil, nil
		q.sq.spare = append(q.sq.spare, s.pop())
	}
	for r := &q.rq; q.dead && r.head < r.tail; {
		w := r.at(r.head)
		q.retireRecv(&verbs.WC{CID: w.cid, Op: verbs.OpRecv, Status: cmp.Or(w.status, verbs.StatusFlushed)})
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

// deliver runs the first handlers of the retired requests. It drops mu.
func (q *qp) deliver() {
	t := &q.turn
	t.delivering = true
	ready := t.ready[:min(len(t.ready), maxHandlers)] // Others may append to t.ready meanwhile.
	q.mu.Unlock()
	started := 0
	defer func() { // also if a handler ends the goroutine; the next turn runs the rest
		q.mu.Lock()
		t.ready, t.delivering = slices.Delete(t.ready, 0, started), false
	}()
	for i := range ready {
		t.current = ready[i].wc
		if started++; started < len(ready) {
			t.current.Flags |= verbs.Followed
		}
		ready[i].done(&t.current)
	}
}
