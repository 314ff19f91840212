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
		l.message = l.keep(p)
	default:
		if l.pieces == nil {
			l.pieces = messageLoans.Get().(*loan)
		}
		l.pieces.bytes = append(l.pieces.bytes[:offset], p...)
		l.message = l.pieces.bytes
	}
}

// ReceiveWhole completes the oldest Receive with p, a whole Send, within a batch. If
// there is no Receive or it is too small, it does nothing and returns nil. Otherwise
// it is as Receive.
//
// stays promises that p stays as it is until EndBatch or EndBatchOrPause has returned,
// and for ever if a handler ends the goroutine there. That can save a copy.
func (q *QP) ReceiveWhole(p []byte, stays bool) *verbs.WC {
	l := &q.lent
	if l.done == nil {
		if room, ok := q.RecvRoom(); !ok || len(p) > room {
			return nil
		}
		q.FillRecv(0, p, true)
		return q.Receive(len(p))
	}
	if l.used >= l.depth || len(p) > l.size {
		return nil
	}
	if !stays || q.cq.delivering { // another goroutine would run the handler, at any time
		p = l.keep(p)
	}
	e := q.completeLent()
	e.message, e.wc.Len = p, len(p)
	return &e.wc
}

// keep copies a whole message into the batch's loan.
func (l *lentReceives) keep(p []byte) []byte {
	if l.shared == nil {
		l.shared = batchLoans.Get().(*loan)
		l.shared.bytes = l.shared.bytes[:0]
	}
	start := len(l.shared.bytes)
	l.shared.bytes = append(l.shared.bytes, p...)
	return l.shared.bytes[start:]
}

// completeLent queues the completion of the next lent Receive.
func (q *QP) completeLent() *completion {
	l := &q.lent
	l.used++
	if l.lastID++; l.lastID > uint32(l.depth) {
		l.lastID = 1
	}
	e := q.cq.add()
	e.lent, e.wc = true, verbs.WC{}
	e.wc.CID.Queue, e.wc.CID.Completion, e.wc.Op = q.Attr.RecvCQ, l.lastID, verbs.OpRecv
	q.cq.announce()
	return e
}

// Receive completes the oldest Receive with n bytes of a Send. The caller may
// fill in more of the completion before its next call on q.
func (q *QP) Receive(n int) *verbs.WC {
	var e *completion
	if l := &q.lent; l.done != nil {
		e = q.completeLent()
		e.message, e.loan = l.message, l.pieces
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

// ReceiveDatagram completes the oldest Receive with a datagram. If there is no
// Receive, or it is too small, it returns nil. It allocates only when the sender
// changes.
func (q *QP) ReceiveDatagram(p []byte, from verbs.Destination) *verbs.WC {
	wc := q.ReceiveWhole(p, false)
	if wc == nil {
		return nil
	}
	if q.lastFrom == nil || *q.lastFrom != from {
		q.lastFrom = new(from)
	}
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
