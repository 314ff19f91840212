package soft

import (
	"slices"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A WQE, or work queue element, is the queue's copy of a send request. Its address
// is stable, and it is valid until it retires, that is, leaves the queue, or the queue pair fails.
type WQE struct {
	Op         verbs.Opcode
	Flags      verbs.SendFlags
	Len        int
	SGL        [][]byte // holds no empty buffer
	RemoteKey  uint32
	RemoteAddr uint64
	Imm        uint32 // immediate data, or for OpSendWithInv the key
	Compare    uint64
	Operand    uint64
	To         verbs.Destination

	// These are for the wire's own use.
	PSN, Packets uint32

	cid    verbs.CID
	done   func(*verbs.WC)
	mr     *MR
	status verbs.Status // to report if the queue pair fails
	first  [1][]byte    // the array of SGL, which saves an allocation for requests with one buffer
	inline []byte
}

// Local reports whether the request never reaches the wire. By the time the
// wire sees one it has run, and the wire only steps over it.
func (w *WQE) Local() bool { return w.Op >= verbs.OpRegMR }

// Span returns the longest run of the request's bytes that starts at off and
// lies in one buffer, cut to n bytes. off must be below Len.
func (w *WQE) Span(off, n int) []byte {
	for _, b := range w.SGL {
		if off < len(b) {
			return b[off:][:min(n, len(b)-off)]
		}
		off -= len(b)
	}
	return nil
}

// Scatter copies p into the request's buffers at off. It must fit.
func (w *WQE) Scatter(off int, p []byte) {
	for len(p) > 0 {
		n := copy(w.Span(off, len(p)), p)
		off, p = off+n, p[n:]
	}
}

// The send queue numbers its requests. Those below head have retired. Those
// from head to released may go on the wire. Those from released on wait behind
// a Fence.
type sendQueue struct {
	ring[*WQE] // each slot keeps its element for the next request there
	released   uint64
	reads      int // released Reads and atomics that have not retired
	silent     int // unsignalled requests that have retired; as on a NIC, they keep their slots until a later completion
	canRead    bool
}

func (s *sendQueue) used() int { return s.len() + s.silent }

// Head is the number of the oldest request that has not retired.
func (q *QP) Head() uint64 { return q.sq.head }

// Released is one past the number of the last request that the wire may send.
// Local requests retire by themselves once they are the oldest, so a wire that
// keeps a cursor must not let it fall behind Head.
func (q *QP) Released() uint64 { return q.sq.released }

// WQE returns request seq, which must be from Head up to Released.
func (q *QP) WQE(seq uint64) *WQE { return *q.sq.at(seq) }

// enqueue adds a request to the queue. advance must follow, once for a whole chain.
func (q *QP) enqueue(wr *verbs.SendWR, length int) {
	s := &q.sq
	if wr.Flags&verbs.Detach != 0 {
		if q.advance(); q.state == stateReady && s.released == s.tail {
			q.startDetach(wr)
			return
		}
	}
	slot := s.push()
	if *slot == nil {
		*slot = new(WQE)
		(*slot).SGL = (*slot).first[:0]
	}
	(*slot).fill(wr, length)
	if q.state == stateError {
		q.flushSends()
	}
}

func (w *WQE) fill(wr *verbs.SendWR, length int) {
	w.Op, w.Flags, w.Len = wr.Op, wr.Flags, length
	w.cid, w.done, w.status = wr.CID, wr.Done, verbs.StatusFlushed
	if wr.Op != verbs.OpSend {
		w.fillOperands(wr)
	}
	if wr.To != nil {
		w.To = *wr.To
	}
	if wr.Flags&verbs.Inline != 0 && length > 0 {
		w.inline = w.inline[:0]
		for _, b := range wr.SGL {
			w.inline = append(w.inline, b...)
		}
		w.SGL = append(w.SGL, w.inline)
		return
	}
	switch {
	case length == 0:
	case len(wr.SGL) == 1:
		w.SGL = w.SGL[:1]
		w.SGL[0] = wr.SGL[0]
	case wr.Flags&verbs.Bundle != 0:
		w.SGL = append(w.SGL, wr.SGL...)
	default:
		w.SGL = slices.DeleteFunc(append(w.SGL, wr.SGL...), func(b []byte) bool { return len(b) == 0 })
	}
}

// fillOperands copies what a plain Send does without.
func (w *WQE) fillOperands(wr *verbs.SendWR) {
	w.RemoteKey, w.RemoteAddr, w.Imm = wr.RemoteKey, wr.RemoteAddr, wr.Imm
	switch wr.Op {
	case verbs.OpSendWithInv:
		w.Imm = wr.InvalidateKey
	case verbs.OpCompareSwap, verbs.OpFetchAdd:
		w.Compare, w.Operand = wr.Compare, wr.Operand
	case verbs.OpRegMR, verbs.OpLocalInv, verbs.OpReadWithInv:
		w.mr = wr.MR.(*MR)
	}
}

// advance releases requests up to the first Fence that must wait, runs the
// local ones among them, and retires local requests that have become the
// oldest. Running them here, once, keeps retransmission from repeating them.
func (q *QP) advance() {
	s := &q.sq
	for s.released != s.tail {
		w := *s.at(s.released)
		if w.Flags&verbs.Fence != 0 && s.reads > 0 {
			break
		}
		s.released++
		switch {
		case w.Local():
			if err := w.mr.run(w); err != nil {
				q.FailRequest(s.released-1, verbs.StatusBind, err)
				return
			}
			continue
		case IsRead(w.Op):
			s.reads++
		}
		q.tx.wanted = true
	}
	for s.head != s.released && (*s.at(s.head)).Local() {
		q.pop(verbs.StatusSuccess)
	}
}

// Retire completes the oldest request, which the wire has finished.
//
// If a pinned write might still be reading that request's buffers, as a
// retransmission can, call Hold first. Retire may fail the queue pair, by
// releasing a local request that fails. In the error state it does nothing.
func (q *QP) Retire() {
	if q.err != nil {
		return
	}
	w := *q.sq.at(q.sq.head)
	if IsRead(w.Op) {
		q.sq.reads--
		if w.Op == verbs.OpReadWithInv {
			w.mr.invalidate()
		}
	}
	q.pop(verbs.StatusSuccess)
	if s := &q.sq; s.released != s.tail || s.head != s.tail && (*s.at(s.head)).Local() {
		q.advance()
	}
}

// FailRequest fails the queue pair, with status for request seq and a flush
// for all others.
func (q *QP) FailRequest(seq uint64, status verbs.Status, cause error) {
	if q.err == nil && seq-q.sq.head < uint64(q.sq.len()) {
		(*q.sq.at(seq)).status = status
	}
	q.Fail(&requestError{cause, status})
}

// A requestError has the words of its cause, and also matches the request's status.
type requestError struct {
	cause  error
	status verbs.Status
}

func (e *requestError) Error() string   { return e.cause.Error() }
func (e *requestError) Unwrap() []error { return []error{e.cause, e.status} }

func (q *QP) flushSends() {
	s := &q.sq
	for s.len() > 0 {
		q.pop((*s.at(s.head)).status)
	}
	s.released, s.reads, s.silent = s.tail, 0, 0
}

func (q *QP) pop(status verbs.Status) {
	s := &q.sq
	w := *s.at(s.head)
	s.head++
	if status != verbs.StatusSuccess || w.Flags&verbs.Signaled != 0 {
		wc := &q.complete(w.done, w.cid).wc
		wc.Status, wc.Op, wc.Len = status, w.Op, w.Len
		s.silent = 0
	} else {
		s.silent++
	}
	for i := range w.SGL {
		w.SGL[i] = nil
	}
	w.SGL, w.done, w.mr = w.SGL[:0], nil, nil
	if q.tx.pinned {
		w.inline = nil // the write in progress may be reading it
	}
}
