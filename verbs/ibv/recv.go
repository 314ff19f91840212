//go:build ibv && cgo && linux

package ibv

// #cgo noescape xr_post_recv
// #cgo nocallback xr_post_recv
// #include "shim.h"
import "C"

import (
	"fmt"
	"math"
	"net"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// Receives wait for the end of the turn, or for the next Send, only while the device
// has this many others.
const recvReserve = 16

type recvWQE struct {
	done   func(*verbs.WC)
	cid    verbs.CID
	status verbs.Status
	hold   hold
}

// Receives are numbered in posting order. The device has those from head to
// pushed, and batch has those from pushed to tail.
type recvQueue struct {
	ring[recvWQE]
	pushed      uint64
	batch       []C.struct_xr_recv
	failed      bool // the device has reported an error
	hasReceived bool
}

// PostRecv implements verbs.QP.
func (q *qp) PostRecv(wr *verbs.RecvWR) (bad *verbs.RecvWR, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for ; wr != nil; wr = wr.Next {
		if err = q.enqueueRecv(wr); err != nil {
			break
		}
	}
	if q.err != nil {
		q.wake()
	} else if !q.turn.delivering || q.rq.pushed < q.rq.head+recvReserve {
		q.pushReceives()
	}
	return wr, err
}

func (q *qp) enqueueRecv(wr *verbs.RecvWR) (err error) {
	r := &q.rq
	var h hold
	h.buf = wr.Buf[:min(len(wr.Buf), math.MaxInt32)]
	if len(wr.Buf) > 0 && q.err == nil && q.datagrams == nil {
		if err = q.hold(&h, useSink, forMessage); err != nil && q.err == nil {
			return err
		}
	}
	// These come second because hold may have dropped mu.
	if depth := q.info.Caps.RecvDepth; q.closed || r.tail-r.head >= uint64(depth) {
		q.letGo(&h)
		if q.closed {
			return net.ErrClosed
		}
		return fmt.Errorf("%w: %d Receives are outstanding", verbs.ErrQueueFull, depth)
	}
	w := r.add()
	w.done, w.cid = wr.Done, wr.CID
	h.moveTo(&w.hold)
	switch {
	case q.err != nil:
	case q.datagrams != nil:
		q.offerSlot()
	default:
		q.offer(w.hold.sge())
	}
	return nil
}

// offer adds a buffer to those that pushReceives gives the device.
func (q *qp) offer(sge C.struct_ibv_sge) {
	r := &q.rq
	wr := C.struct_xr_recv{id: C.uint64_t(recvBit | q.member<<memberShift), sge: sge, sges: 1}
	if sge.length == 0 && !q.dev.siw { // siw refuses a Receive with no SGE
		wr.sges = 0
	}
	if r.batch = append(r.batch, wr); len(r.batch) == batchSize {
		q.pushReceives()
	}
}

// pushReceives keeps mu, because no driver makes a system call for it.
func (q *qp) pushReceives() {
	r := &q.rq
	if len(r.batch) > 0 && q.err == nil {
		if rc := C.xr_post_recv(q.c, &r.batch[0], C.int(len(r.batch))); rc != 0 {
			q.postFailed("post Receives", errnoOf(rc))
		}
	}
	r.batch, r.pushed = r.batch[:0], r.tail
}
