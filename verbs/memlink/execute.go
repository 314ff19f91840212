package memlink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

// execute carries out from's oldest request against to, with both locks held.
// It returns false if the request must wait for a Receive.
func execute(from, to *qp) bool {
	w := from.WQE(from.Head())
	if w.Op == verbs.OpSend && (len(w.SGL) == 1 || w.Flags&verbs.Bundle != 0) {
		// A Send that has no fitting Receive is left to wait or fail below, as any other.
		for to.ReceiveWhole(w.SGL[from.bundled], false) != nil {
			from.rnr.end()
			if from.bundled++; from.bundled == len(w.SGL) {
				from.bundled = 0
				from.Retire()
				return true
			}
		}
	}
	var room int
	if w.Op <= verbs.OpSendWithInv || w.Op == verbs.OpWriteWithImm {
		var ok bool
		if room, ok = to.RecvRoom(); !ok {
			notReady(from, to)
			return false
		}
		from.rnr.end()
	}

	status := verbs.StatusRemoteAccess
	var err error
	switch w.Op {
	case verbs.OpWrite, verbs.OpWriteWithImm:
		err = write(w, to)
	case verbs.OpRead, verbs.OpReadWithInv:
		var src []byte
		src, err = to.Source(w.RemoteKey, w.RemoteAddr, w.Len)
		w.Scatter(0, src)
	case verbs.OpCompareSwap, verbs.OpFetchAdd:
		var old uint64
		if old, err = to.Atomic(w.Op, w.RemoteKey, w.RemoteAddr, w.Compare, w.Operand); err == nil {
			var word [8]byte
			w.Scatter(0, binary.NativeEndian.AppendUint64(word[:0], old))
		}
	default:
		status, err = verbs.StatusRemoteInvalid, send(w, w.SGL[from.bundled:], to, room)
	}
	if err != nil {
		op := w.Op
		to.Fail(fmt.Errorf("memlink: refused the peer's %v: %w", op, err))
		from.FailRequest(from.Head(), status, fmt.Errorf("memlink: the peer refused a %v: %w", op, err))
	} else {
		from.Retire()
	}
	return true
}

func gather(dst []byte, w *soft.WQE) {
	for _, b := range w.SGL {
		dst = dst[copy(dst, b):]
	}
}

// send delivers one Send of w, whose bytes start sgl.
func send(w *soft.WQE, sgl [][]byte, to *qp, room int) error {
	length := w.Len
	if w.Flags&verbs.Bundle != 0 {
		length = len(sgl[0])
	}
	if length > room {
		to.FailRecv(verbs.StatusLocalLength)
		return fmt.Errorf("%d bytes are too long for a Receive of %d", length, room)
	}
	if w.Op == verbs.OpSendWithInv {
		if err := to.Invalidate(w.Imm); err != nil {
			return err
		}
	}
	offset := 0
	for _, b := range sgl {
		to.FillRecv(offset, b, offset+len(b) == length)
		offset += len(b)
	}
	wc := to.Receive(length)
	switch w.Op {
	case verbs.OpSendWithImm:
		wc.Flags, wc.Imm = verbs.WithImm, w.Imm
	case verbs.OpSendWithInv:
		wc.Flags, wc.InvalidatedKey = verbs.WithInv, w.Imm
	}
	return nil
}

func write(w *soft.WQE, to *qp) error {
	dst, err := to.Sink(w.RemoteKey, w.RemoteAddr, w.Len)
	if err != nil {
		return err
	}
	gather(dst, w)
	if w.Op == verbs.OpWriteWithImm {
		wc := to.Receive(w.Len)
		wc.Op, wc.Flags, wc.Imm = verbs.OpRecvWriteImm, verbs.WithImm, w.Imm
	}
	return nil
}

const (
	rnrForever = 7

	// rnrDelay is the time that each permitted repeat of a Send adds to its wait.
	rnrDelay = 100 * time.Millisecond
)

var errNoReceive = errors.New("memlink: the peer has no Receive posted")

// An rnrWait times a Send that may be repeated only so often. The Send is not
// polled: PostRecv wakes the link.
type rnrWait struct {
	timer    *time.Timer // nil unless a Send is waiting
	deadline time.Time
}

func (r *rnrWait) end() {
	if r.timer != nil {
		r.timer.Stop()
		r.timer = nil
	}
}

// notReady makes from's oldest request wait for a Receive at to, or fails it.
func notReady(from, to *qp) {
	switch retries, r := from.Attr.Peer.RNRRetry, &from.rnr; {
	case retries == rnrForever:
	case retries > 0 && r.timer == nil:
		wait := time.Duration(retries) * rnrDelay
		r.deadline = time.Now().Add(wait)
		r.timer = time.AfterFunc(wait, func() { from.link.poke(from.side) })
	case retries == 0 || !time.Now().Before(r.deadline):
		from.FailRequest(from.Head(), verbs.StatusRNRRetryExceeded, errNoReceive)
		return
	}
	to.starved.Store(true)
}
