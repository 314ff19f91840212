package soft

import (
	"sync"

	"github.com/xprtrdma/xprtrdma/verbs"
)

type recvWQE struct {
	cid  verbs.CID
	done func(*verbs.WC)
	buf  []byte
}

// lentReceives stand in for the receive queue where QPConfig.Lent is set.
type lentReceives struct {
	done        func(*verbs.WC, []byte) // nil if the user posts its own Receives
	depth, size int
	used        int    // Receives whose completions wait to be delivered
	lastID      uint32 // from 1 to depth

	message []byte // what has come of the Send under way
	pieces  *loan  // holds message, if that did not come in one piece
	shared  *loan  // holds the messages of the waiting completions that did
}

// A loan is memory for messages. All queue pairs share the loans, and each grows
// to the most that it has held, until the garbage collector frees it from its pool.
type loan struct{ bytes []byte }

func newLoan() any { return new(loan) }

// Most messages of a batch share one loan, which saves work. One that comes in
// pieces has a smaller loan of its own, since a peer can keep that for as long as it likes.
var batchLoans, messageLoans = sync.Pool{New: newLoan}, sync.Pool{New: newLoan}

// RecvRoom returns the size of the oldest Receive, if one is posted.
func (q *QP) RecvRoom() (size int, ok bool) {
	if l := &q.lent; l.done != nil {
		return l.size, l.used < l.depth
	}
	if q.rq.len() == 0 {
		return 0, false
	}
	return len(q.rq.at(q.rq.head).buf), true
}

// FillRecv copies the next piece of a Send into the oldest Receive, which has
// offset bytes of it so far. The piece must fit. last says that Receive will follow
// before Mu is dropped, unless the queue pair fails.
func (q *QP) FillRecv(offset int, p []byte, last bool) {
	switch l := &q.lent; {
	case l.done == nil:
		copy(q.rq.at(q.rq.head).buf[offset:], p)
	case offset == 0 && last:
		if l.shared == nil {
			l.shared = batchLoans.Get().(*loan)
			l.shared.bytes = l.shared.bytes[:0]
		}
		start := len(l.shared.bytes)
		l.shared.bytes = append(l.shared.bytes, p...)
		l.message = l.shared.bytes[start:]
	default:
		if l.pieces == nil {
			l.pieces = messageLoans.Get().(*loan)
		}
		l.pieces.bytes = append(l.pieces.bytes[:offset], p...)
		l.message = l.pieces.bytes
	}
}

// FillRecvInPlace is FillRecv for a whole Send, within a batch. It saves the copy
// where it can, so p must stay as it is until EndBatch or EndBatchOrPause has returned.
// If a handler ends the goroutine there, p must never change again.
func (q *QP) FillRecvInPlace(p []byte) {
	if q.lent.done == nil || q.cq.delivering { // another goroutine would run the handler, at any time
		q.FillRecv(0, p, true)
		return
	}
	q.lent.message = p
}

// Receive completes the oldest Receive with n bytes of a Send. The caller may
// fill in more of the completion before its next call on q.
func (q *QP) Receive(n int) *verbs.WC {
	var e *completion
	if l := &q.lent; l.done != nil {
		l.used++
		if l.lastID++; l.lastID > uint32(l.depth) {
			l.lastID = 1
		}
		e = q.complete(nil, verbs.CID{Queue: q.Attr.RecvCQ, Completion: l.lastID})
		e.lent, e.message, e.loan = true, l.message, l.pieces
		l.message, l.pieces = nil, nil
	} else {
		r := q.rq.at(q.rq.head)
		q.rq.head++
		e = q.complete(r.done, r.cid)
		*r = recvWQE{}
	}
	e.wc.Op, e.wc.Len = verbs.OpRecv, n
	return &e.wc
}

// handleLent runs the handler of a lent Receive, with no lock held.
func (q *QP) handleLent(e *completion) {
	q.lent.done(&e.wc, e.message)
	if e.loan != nil {
		messageLoans.Put(e.loan)
	}
	e.message, e.loan = nil, nil
}

// ReceiveDatagram completes the oldest Receive with a datagram. If there is no
// Receive, or it is too small, it returns nil. It allocates only when the sender
// changes.
func (q *QP) ReceiveDatagram(p []byte, from verbs.Destination) *verbs.WC {
	if room, ok := q.RecvRoom(); !ok || len(p) > room {
		return nil
	}
	if q.lastFrom == nil || *q.lastFrom != from {
		q.lastFrom = new(from)
	}
	q.FillRecv(0, p, true)
	wc := q.Receive(len(p))
	wc.From = q.lastFrom
	return wc
}

// FailRecv completes the oldest Receive with an error status. The caller then
// calls Fail, before it drops Mu.
func (q *QP) FailRecv(status verbs.Status) {
	q.lent.message = nil
	q.Receive(0).Status = status
}

func (q *QP) flushReceives(opened bool) {
	if q.lent.done != nil && opened {
		q.FailRecv(verbs.StatusFlushed)
	}
	for q.rq.len() > 0 {
		q.FailRecv(verbs.StatusFlushed)
	}
}
