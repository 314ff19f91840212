package soft

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// PostSend implements verbs.QP.
func (q *QP) PostSend(wr *verbs.SendWR) (bad *verbs.SendWR, err error) {
	deferred := wr != nil && wr.Flags&verbs.Deferred != 0
	q.Mu.Lock()
	for ; wr != nil; wr = wr.Next {
		var length int
		if length, err = q.check(wr); err != nil {
			break
		}
		q.enqueue(wr, length)
	}
	q.advance()
	if !deferred && !q.batching.Load() {
		q.tx.company = companyBatches
		q.Kick()
	}
	q.Mu.Unlock()
	return wr, err
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", verbs.ErrInvalidRequest, fmt.Sprintf(format, args...))
}

// check makes the checks that rxe makes at posting time, and returns the
// request's length.
func (q *QP) check(wr *verbs.SendWR) (int, error) {
	caps := &q.Attr.Caps
	switch {
	case q.state == stateClosed:
		return 0, net.ErrClosed
	case q.state == stateInit:
		return 0, invalid("the queue pair is not connected yet")
	case !caps.Ops.Has(wr.Op):
		return 0, fmt.Errorf("%w: this %s queue pair has no %v", errors.ErrUnsupported, q.Attr.Provider.Name(), wr.Op)
	case q.sq.used() >= caps.SendDepth:
		return 0, fmt.Errorf("%w: %d send requests are outstanding", verbs.ErrQueueFull, caps.SendDepth)
	case len(wr.SGL) > caps.MaxSGE:
		return 0, invalid("%d buffers, and the limit is %d", len(wr.SGL), caps.MaxSGE)
	case len(wr.SGL) > caps.MaxReadSGE && IsRead(wr.Op):
		return 0, invalid("%d buffers in a %v, and the limit is %d", len(wr.SGL), wr.Op, caps.MaxReadSGE)
	}
	var length int64
	for _, b := range wr.SGL {
		length += int64(len(b))
	}
	if length > MaxMessage {
		return 0, invalid("%d bytes, and the limit is %d", length, MaxMessage)
	}
	if wr.Flags&(verbs.Inline|verbs.Detach|verbs.Bundle) == 0 && wr.Op <= verbs.OpWriteWithImm && !q.Datagram {
		return int(length), nil // the usual Send or Write
	}
	if wr.Flags&verbs.Inline != 0 {
		if wr.Op > verbs.OpWriteWithImm {
			return 0, invalid("%v cannot be inline", wr.Op)
		}
		if length > int64(caps.MaxInline) {
			return 0, invalid("%d inline bytes, and the limit is %d", length, caps.MaxInline)
		}
	}
	if wr.Flags&verbs.Detach != 0 && (wr.Op != verbs.OpLocalInv || wr.Flags&verbs.Signaled == 0) {
		return 0, invalid("Detach is for a signalled LOCAL_INV")
	}
	if wr.Flags&verbs.Bundle != 0 {
		return int(length), q.checkBundle(wr)
	}
	return int(length), q.checkOperands(wr, int(length))
}

func (q *QP) checkBundle(wr *verbs.SendWR) error {
	switch {
	case q.Attr.Caps.MaxBundle == 0:
		return fmt.Errorf("%w: this %s queue pair has no bundles", errors.ErrUnsupported, q.Attr.Provider.Name())
	case wr.Op != verbs.OpSend || wr.Flags&verbs.Inline != 0:
		return invalid("Bundle is for a plain SEND that is not inline")
	case len(wr.SGL) == 0 || slices.ContainsFunc(wr.SGL, func(b []byte) bool { return len(b) == 0 }):
		return invalid("neither a bundle nor a Send in it may be empty")
	}
	return nil
}

func (q *QP) checkOperands(wr *verbs.SendWR, length int) error {
	if q.Datagram {
		switch {
		case wr.To == nil || !wr.To.Addr.IsValid():
			return invalid("a datagram needs a destination")
		case length > q.Attr.MTU:
			return invalid("a datagram of %d bytes, and the MTU is %d", length, q.Attr.MTU)
		}
	}
	if IsRead(wr.Op) && !q.sq.canRead && q.state == stateReady {
		return invalid("%v on a connection whose Read depth is 0", wr.Op)
	}
	switch wr.Op {
	case verbs.OpCompareSwap, verbs.OpFetchAdd:
		if length != 8 || wr.RemoteAddr%8 != 0 {
			return invalid("%v needs 8 bytes at an address aligned to 8", wr.Op)
		}
	case verbs.OpRegMR, verbs.OpLocalInv, verbs.OpReadWithInv:
		if mr, ok := wr.MR.(*MR); !ok || mr == nil || mr.q != q {
			return invalid("%v needs an MR of this queue pair", wr.Op)
		}
	}
	return nil
}

// IsRead reports whether op is a Read or an atomic: one that only the peer's
// response completes.
func IsRead(op verbs.Opcode) bool { return op >= verbs.OpRead && op <= verbs.OpFetchAdd }

// PostRecv implements verbs.QP.
func (q *QP) PostRecv(wr *verbs.RecvWR) (bad *verbs.RecvWR, err error) {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	for ; wr != nil; wr = wr.Next {
		if q.state == stateClosed {
			return wr, net.ErrClosed
		}
		if q.Attr.Caps.Lends {
			return wr, invalid("this queue pair lends its Receives")
		}
		if depth := q.Attr.Caps.RecvDepth; q.rq.len() >= depth {
			return wr, fmt.Errorf("%w: %d Receives are outstanding", verbs.ErrQueueFull, depth)
		}
		w := q.rq.push()
		w.cid, w.done, w.buf = wr.CID, wr.Done, wr.Buf
		if q.state == stateError {
			q.FailRecv(verbs.StatusFlushed)
		}
	}
	return nil, nil
}
