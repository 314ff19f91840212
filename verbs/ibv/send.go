//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// emptyKey stands in for key 0 in a Read or Write of no bytes. The peer is not
// meant to look at that key, yet Chelsio's cards have refused 0.
const emptyKey = 1

// A sendWQE is a request in the send queue.
type sendWQE struct {
	done   func(*verbs.WC)
	cid    verbs.CID
	op     verbs.Opcode
	flags  verbs.SendFlags
	status verbs.Status

	emulated bool // the device does not carry it out
	signaled bool // the device will report it
	reported bool

	// A Read or Write that finds too little room to lock its buffers goes in pieces of up
	// to piece bytes, one at a time. partial says that the device has one that is not the last.
	partial bool
	piece   int

	length int
	given  uint64 // the send queue's given, once the device had this request
	sgl    [][]byte
	holds  []hold
	ticket uint64 // of the trash; the request is not complete until it is served
	fault  error  // why it must fail when its turn comes
	mr     *mr
	to     *route
	wr     C.struct_xr_send
}

// Requests are numbered in posting order. Those from head to pushed have been
// given to the device or emulated, and those from pushed to tail are waiting.
type sendQueue struct {
	ring[*sendWQE]
	spare   []*sendWQE
	pushed  uint64
	implied uint64 // those before it that are not signaled have succeeded
	silent  uint64 // one past the last given to the device, if that is not signaled
	wanted  uint64 // one past the last pushed whose poster asked for a completion
	reads   int    // Reads and atomics that the device has

	// The device's queue has depth slots. Of the requests that it has been given, the
	// first freed have left theirs, and the last to be signalled was number signalled.
	depth, given, freed, signalled uint64

	failed   bool // the device has reported an error
	flushing bool // a request has completed in error, so all later ones do

	pushing bool   // a goroutine has the right to post to the device
	again   bool   // and another has called flush meanwhile
	posts   uint64 // counts the times that it has done so

	starved   time.Time   // since when the next request has been waiting for memlock
	holdUntil time.Time   // before then, nothing is sent unless a Receive has completed
	retry     *time.Timer // set once a request has waited for either
}

func (s *sendQueue) request(n uint64) *sendWQE { return *s.at(n) }

// blank returns a cleared request, which is not in the queue yet.
func (s *sendQueue) blank() *sendWQE {
	last := len(s.spare) - 1
	if last < 0 {
		return new(sendWQE)
	}
	w := s.spare[last]
	s.spare = s.spare[:last]
	sgl, holds := w.sgl[:0], w.holds[:0]
	*w = sendWQE{}
	w.sgl, w.holds = sgl, holds
	return w
}

func isRead(op verbs.Opcode) bool { return op >= verbs.OpRead && op <= verbs.OpFetchAdd }

var opcodes = [...]C.uint32_t{
	verbs.OpSend:         C.IBV_WR_SEND,
	verbs.OpSendWithImm:  C.IBV_WR_SEND_WITH_IMM,
	verbs.OpSendWithInv:  C.IBV_WR_SEND_WITH_INV,
	verbs.OpWrite:        C.IBV_WR_RDMA_WRITE,
	verbs.OpWriteWithImm: C.IBV_WR_RDMA_WRITE_WITH_IMM,
	verbs.OpRead:         C.IBV_WR_RDMA_READ,
	verbs.OpCompareSwap:  C.IBV_WR_ATOMIC_CMP_AND_SWP,
	verbs.OpFetchAdd:     C.IBV_WR_ATOMIC_FETCH_AND_ADD,
	verbs.OpRegMR:        C.IBV_WR_BIND_MW,
	verbs.OpLocalInv:     C.IBV_WR_LOCAL_INV,
}

// PostSend implements verbs.QP.
func (q *qp) PostSend(wr *verbs.SendWR) (bad *verbs.SendWR, err error) {
	deferred := wr != nil && wr.Flags&verbs.Deferred != 0
	q.mu.Lock()
	defer q.mu.Unlock()
	for ; wr != nil; wr = wr.Next {
		if err = q.enqueue(wr); err != nil {
			break
		}
	}
	if q.err != nil {
		q.wake()
	} else if !deferred {
		q.flush(false)
	}
	return wr, err
}

func (q *qp) enqueue(wr *verbs.SendWR) error {
	length, err := q.check(wr)
	if err != nil {
		return err
	}
	if wr.Flags&verbs.Detach != 0 {
		q.detach(wr)
		return nil
	}
	w := q.sq.blank()
	w.done, w.cid, w.op, w.flags, w.length = wr.Done, wr.CID, wr.Op, wr.Flags, length
	w.wr.id, w.wr.opcode = C.uint64_t(q.member<<memberShift|uint64(uint32(q.sq.tail))), opcodes[wr.Op]
	w.wr.addr, w.wr.key, w.wr.imm = C.uint64_t(wr.RemoteAddr), C.uint32_t(wr.RemoteKey), C.uint32_t(wr.Imm)
	switch wr.Op {
	case verbs.OpRegMR:
		q.enqueueRegMR(w, wr.MR.(*mr))
	case verbs.OpLocalInv:
		q.enqueueLocalInv(w, wr.MR.(*mr))
	case verbs.OpWrite, verbs.OpWriteWithImm, verbs.OpRead:
		if length == 0 && wr.RemoteKey == 0 {
			w.wr.key = emptyKey
		}
	case verbs.OpSendWithInv:
		w.wr.key = C.uint32_t(wr.InvalidateKey)
	case verbs.OpCompareSwap:
		w.wr.operand, w.wr.swap = C.uint64_t(wr.Compare), C.uint64_t(wr.Operand)
	case verbs.OpFetchAdd:
		w.wr.operand = C.uint64_t(wr.Operand)
	}
	if length > 0 && q.err == nil {
		if err := w.takeBuffers(wr); err != nil {
			return err
		}
	}
	if q.datagrams != nil && q.err == nil {
		q.address(w, wr.To)
	}
	q.sq.push(w)
	return nil
}

// takeBuffers copies the list of buffers, or inline data itself.
func (w *sendWQE) takeBuffers(wr *verbs.SendWR) error {
	if wr.Flags&verbs.Inline == 0 {
		for _, b := range wr.SGL {
			if len(b) > 0 {
				w.sgl = append(w.sgl, b)
			}
		}
		return nil
	}
	buf, _, err := heap.get(w.length)
	if err != nil {
		return err
	}
	rest := buf
	for _, b := range wr.SGL {
		rest = rest[copy(rest, b):]
	}
	w.holds = append(w.holds, hold{buf: buf, user: buf})
	w.wr.flags |= C.IBV_SEND_INLINE
	return nil
}

func (q *qp) enqueueRegMR(w *sendWQE, m *mr) {
	if m.state != mrMapped {
		w.fault = fmt.Errorf("ibv: REG_MR of MR %d, which is already registered, closed or not mapped", m.id)
		return
	}
	m.state = mrValid
	w.emulated = m.plain || m.reg == nil
	if w.emulated {
		return
	}
	// The request holds nothing, since the MR keeps the window's parent until the bind has
	// run. A silent bind would keep it locked until some later completion.
	w.mr, m.usedUntil = m, q.sq.tail+1
	w.wr.handle, w.wr.parent = handleOf(m.window), handleOf(m.reg.mr)
	w.wr.key, w.wr.access = C.uint32_t(m.key), m.access
	w.wr.addr, w.wr.operand = C.uint64_t(address(m.buf)), C.uint64_t(len(m.buf))
}

// enqueueLocalInv never gives the device a window that is not bound, because
// that crashes rxe.
func (q *qp) enqueueLocalInv(w *sendWQE, m *mr) {
	w.emulated = true
	m.copyBack()
	switch {
	case m.state == mrClosed:
		w.fault = fmt.Errorf("ibv: LOCAL_INV of MR %d, which is closed", m.id)
		return
	case m.state != mrValid && (m.state != mrMapped || !m.early):
		return
	case q.err != nil:
		// It will be flushed, and teardown ends the key.
	case m.block != nil:
		// The key is the pool's. The slot is kept until Unmap, in case the peer is not done.
	case !m.plain:
		// The window's parent has to outlast the binding.
		w.emulated, w.wr.key = false, C.uint32_t(m.key)
		w.holds = append(w.holds, m.hold)
		m.hold, m.usedUntil = hold{}, q.sq.tail+1
	default:
		w.ticket = m.release()
	}
	m.state = mrFree
}

// detach parts a copy from its buffer. The device is not concerned, and so the request
// takes no place in the queue.
func (q *qp) detach(wr *verbs.SendWR) {
	m := wr.MR.(*mr)
	m.sink, m.detached = nil, true
	c := verbs.WC{CID: wr.CID, Op: verbs.OpLocalInv, Flags: verbs.Emulated}
	if q.err != nil {
		c.Status = verbs.StatusFlushed
	}
	q.complete(wr.Done, &c)
	q.wake()
}

// checkDetach is check for a request with the Detach flag.
func (q *qp) checkDetach(wr *verbs.SendWR) error {
	m, ok := wr.MR.(*mr)
	switch {
	case wr.Op != verbs.OpLocalInv, !ok, m == nil, m.q != q, !m.copied:
		return fmt.Errorf("%w: ibv has Detach only on the LOCAL_INV of a region that was copied", errors.ErrUnsupported)
	case wr.Flags&verbs.Signaled == 0:
		return invalid("a Detach must be signalled")
	}
	return nil
}

// check makes the checks of posting time, and returns the request's length.
func (q *qp) check(wr *verbs.SendWR) (int, error) {
	caps := &q.info.Caps
	maxSGE := caps.MaxSGE
	if isRead(wr.Op) {
		maxSGE = caps.MaxReadSGE
	}
	var length int64
	for _, b := range wr.SGL {
		length += int64(len(b))
	}
	switch {
	case q.closed:
		return 0, net.ErrClosed
	case q.state == stateInit && q.err == nil:
		return 0, invalid("the queue pair is not connected yet")
	case !caps.Ops.Has(wr.Op):
		return 0, fmt.Errorf("%w: this ibv queue pair on %s has no %v", errors.ErrUnsupported, q.dev.name, wr.Op)
	case wr.Flags&verbs.Detach != 0:
		return 0, q.checkDetach(wr)
	case wr.Flags&verbs.Bundle != 0:
		return 0, fmt.Errorf("%w: ibv has no Bundle", errors.ErrUnsupported)
	case q.sq.tail-q.sq.head >= uint64(caps.SendDepth):
		return 0, fmt.Errorf("%w: %d send requests are outstanding", verbs.ErrQueueFull, caps.SendDepth)
	case len(wr.SGL) > maxSGE:
		return 0, invalid("%d buffers in a %v, and %s takes %d", len(wr.SGL), wr.Op, q.dev.name, maxSGE)
	case length > math.MaxInt32:
		return 0, invalid("%d bytes, and the limit is %d", length, math.MaxInt32)
	case wr.Flags&verbs.Inline != 0 && wr.Op > verbs.OpWriteWithImm:
		return 0, invalid("%v cannot be inline", wr.Op)
	case wr.Flags&verbs.Inline != 0 && length > int64(caps.MaxInline):
		return 0, invalid("%d inline bytes, and %s takes %d", length, q.dev.name, caps.MaxInline)
	case isRead(wr.Op) && !q.canRead && q.err == nil:
		return 0, invalid("%v on a connection whose Read depth is 0", wr.Op)
	case q.datagrams != nil:
		return int(length), q.checkDatagram(wr.To, int(length))
	}
	switch wr.Op {
	case verbs.OpCompareSwap, verbs.OpFetchAdd:
		if length != 8 || len(wr.SGL) != 1 || wr.RemoteAddr%8 != 0 {
			return 0, invalid("%v needs one buffer of 8 bytes, and an address aligned to 8", wr.Op)
		}
	case verbs.OpRegMR, verbs.OpLocalInv:
		if m, ok := wr.MR.(*mr); !ok || m == nil || m.q != q {
			return 0, invalid("%v needs an MR of this queue pair", wr.Op)
		}
		return 0, nil
	}
	return int(length), nil
}

// releaseSend lets go of what the device needed for w.
func (q *qp) releaseSend(w *sendWQE) {
	for i := range w.holds {
		w.ticket = max(w.ticket, q.letGo(&w.holds[i]))
	}
	w.holds = w.holds[:0]
}
