package soft

import "github.com/xprtrdma/xprtrdma/verbs"

type recvWQE struct {
	cid  verbs.CID
	done func(*verbs.WC)
	buf  []byte
}

// RecvBuffer returns the buffer of the oldest Receive, if one is posted. It
// may be written only while Mu stays held.
func (q *QP) RecvBuffer() (buf []byte, ok bool) {
	if q.rq.len() == 0 {
		return nil, false
	}
	return q.rq.at(q.rq.head).buf, true
}

// Receive completes the oldest Receive with n bytes of a Send. The caller may
// fill in more of the completion before its next call on q.
func (q *QP) Receive(n int) *verbs.WC {
	r := q.rq.at(q.rq.head)
	q.rq.head++
	wc := q.complete(r.done, r.cid)
	wc.Op, wc.Len = verbs.OpRecv, n
	*r = recvWQE{}
	return wc
}

// ReceiveFrom is Receive for a datagram. It allocates only when the sender
// changes.
func (q *QP) ReceiveFrom(n int, from verbs.Destination) *verbs.WC {
	if q.lastFrom == nil || *q.lastFrom != from {
		q.lastFrom = new(from)
	}
	wc := q.Receive(n)
	wc.From = q.lastFrom
	return wc
}

// FailRecv completes the oldest Receive with an error status. The caller then
// calls Fail, before it drops Mu.
func (q *QP) FailRecv(status verbs.Status) { q.Receive(0).Status = status }
