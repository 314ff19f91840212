package roce

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// rnrForever is the RNR retry count that never runs out.
const rnrForever = 7

// handleResponse handles the peer's answer to a request of ours.
func (q *qp) handleResponse(p *arrival) {
	r := &q.req
	r.answered = true
	psn := wire.Near(r.oldest, p.PSN)
	if psn-r.oldest >= r.fresh-r.oldest { // a duplicate, or nothing that we sent
		r.control.duplicated()
		if p.Op != wire.Acknowledge {
			r.gap.duplicate(psn)
		}
		return
	}
	// Every response acknowledges the packets before it.
	end := psn
	if p.Op == wire.Acknowledge && p.Syndrome.IsACK() {
		end++
	}
	if before(r.executed, end) {
		r.executed = end
	}
	complete := q.acknowledge(end, p.at)
	switch nak := p.Op.Is(wire.AETH) && !p.Syndrome.IsACK(); {
	case q.Failure() != nil:
	case nak:
		q.handleNAK(psn, p.Syndrome, p.at)
	case !complete: // responses to a Read are missing
		q.Attr.OutOfOrder++
		r.gap.saw(psn, p.at)
		if p.Op != wire.Acknowledge {
			r.gap.hold(q.nic, p, psn, r.oldest)
		}
	case p.Op != wire.Acknowledge:
		q.handleResult(p, p.at)
		if r.gap.isOpen() || before(r.oldest, r.executed) {
			q.catchUp(psn, p.at)
		}
	}
}

// catchUp takes the responses and the ACKs that came before the missing response
// at psn, which has now come.
func (q *qp) catchUp(psn uint32, now time.Duration) {
	r := &q.req
	wentBack := r.gap.discard || !r.gap.isOpen()
	if r.gap.isOpen() {
		r.gap.fill(psn)
	}
	for q.Failure() == nil {
		q.acknowledge(r.executed, now)
		h := r.gap.take(q.nic, r.oldest)
		if h == nil {
			break
		}
		q.handleResult(&h.arrival, now)
		q.nic.releaseHeld(h)
	}
	if before(r.oldest, r.executed) && !wentBack {
		r.gap.reopen(now)
	}
}

// acknowledge retires the Sends and Writes before end. It stops and returns
// false at a Read or an atomic, which only its own response completes.
func (q *qp) acknowledge(end uint32, now time.Duration) bool {
	r := &q.req
	from := r.oldest
	for r.oldest != end && q.Failure() == nil {
		w := q.WQE(q.Head())
		if soft.IsRead(w.Op) {
			break
		}
		r.carriedFull = r.carriedFull || w.Len >= q.Attr.MTU
		r.oldest = w.PSN + q.packets(w.Len)
		if before(end, r.oldest) {
			r.oldest = end
			break
		}
		if q.Head() >= r.lent { // a write in progress is sending its buffers again
			q.Hold()
		}
		q.Retire()
	}
	if r.oldest != from {
		q.progress(r.oldest-from, now)
	}
	return r.oldest == end
}

// handleResult takes the Read response or atomic result at the oldest PSN.
func (q *qp) handleResult(p *arrival, now time.Duration) {
	r, w := &q.req, q.WQE(q.Head())
	off := int(r.oldest-w.PSN) * q.Attr.MTU
	atomic := w.Op == verbs.OpCompareSwap || w.Op == verbs.OpFetchAdd
	switch {
	case atomic && p.Op == wire.AtomicAcknowledge:
		var old [8]byte
		binary.NativeEndian.PutUint64(old[:], p.Operand)
		w.Scatter(0, old[:])
	case soft.IsRead(w.Op) && !atomic && p.Op != wire.AtomicAcknowledge && len(p.payload) == min(w.Len-off, q.Attr.MTU):
		w.Scatter(off, p.payload)
		r.carriedFull = r.carriedFull || len(p.payload) == q.Attr.MTU
	default:
		q.FailRequest(q.Head(), verbs.StatusBadResponse,
			fmt.Errorf("roce: %v answered %v with opcode %#02x and %d bytes", q.peer, w.Op, uint8(p.Op), len(p.payload)))
		return
	}
	r.oldest++
	if r.oldest == r.reads[0] {
		r.reads = slices.Delete(r.reads, 0, 1)
	}
	if r.oldest-w.PSN == q.packets(w.Len) {
		q.Retire()
	}
	q.progress(1, now)
}

// progress notes that oldest has moved on by n.
func (q *qp) progress(n uint32, now time.Duration) {
	if q.Failure() != nil {
		return
	}
	r := &q.req
	if before(r.next, r.oldest) { // the originals arrived after all
		r.next, r.seq = r.oldest, q.Head()
	}
	if before(r.executed, r.oldest) {
		r.executed = r.oldest
	}
	if r.repair.gaps > 0 && !before(r.oldest, r.repair.ahead) {
		r.repair.gaps = 0
	}
	r.waiting, r.wentBack = waiting{}, 0
	r.sweep.active = r.sweep.active && before(r.oldest, r.sweep.until)
	r.stalled = r.stalled && before(r.oldest, r.stalledAt)
	r.rtt.answered(r.oldest, now, &r.control)
	// A window that is not being used has proved nothing, and does not grow.
	r.control.delivered(int(n), float64(min(r.limit, 2*r.used)))
	if r.oldest == r.fresh {
		q.alarm.deadline = 0
		count(&q.nic.waiting, &r.waits, false)
	} else {
		q.alarm.set(now, q.timeout())
	}
	if max(r.seq, q.Head()) != q.Released() {
		q.Wake()
	} else if r.oldest == r.fresh {
		q.setBulk(false)
	}
}

func (q *qp) handleNAK(psn uint32, s wire.Syndrome, now time.Duration) {
	r := &q.req
	switch {
	case s == wire.NAKSequence:
		q.lost(now)
	case !s.IsRNR():
		q.refused(psn, s)
	case r.rnrWait:
	case r.rnrRetry != rnrForever && r.rnrs == r.rnrRetry:
		q.FailRequest(q.find(psn), verbs.StatusRNRRetryExceeded,
			fmt.Errorf("roce: %v has no Receive posted, after %d retries", q.peer, r.rnrs))
	default:
		r.waiting = waiting{rnrs: r.rnrs + 1, rnrWait: true}
		q.rewind(r.oldest)
		q.alarm.set(now, s.Delay())
	}
}

// refused fails the request that drew a fatal NAK.
func (q *qp) refused(psn uint32, s wire.Syndrome) {
	status, why := verbs.StatusRemoteOp, "it could not carry it out"
	switch s {
	case wire.NAKInvalid:
		status, why = verbs.StatusRemoteInvalid, "it is not valid there, or longer than the Receive"
	case wire.NAKAccess:
		status, why = verbs.StatusRemoteAccess, "the key, the range or the rights are wrong"
	}
	seq := q.find(psn)
	q.FailRequest(seq, status, fmt.Errorf("roce: %v refused %v: %s", q.peer, q.WQE(seq).Op, why))
}
