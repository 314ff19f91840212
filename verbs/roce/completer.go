package roce

import (
	"encoding/binary"
	"fmt"
	"slices"
	"syscall"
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
	psn := wire.Near(r.oldest, p.PSN)
	if psn-r.oldest >= r.fresh-r.oldest {
		return // a duplicate, or nothing that we sent
	}
	// Every response acknowledges the packets before it.
	end := psn
	if p.Op == wire.Acknowledge && p.Syndrome.IsACK() {
		end++
	}
	complete := q.acknowledge(end, p.at)
	switch nak := p.Op.Is(wire.AETH) && !p.Syndrome.IsACK(); {
	case q.Failure() != nil:
	case nak:
		q.handleNAK(psn, p.Syndrome, p.at)
	case !complete:
		// Responses to a Read are missing. Those behind the gap keep rising,
		// unless they answer our repeat and the first was lost once more.
		if r.wentBack == 0 || before(psn, r.stray) {
			q.goBack(p.at)
		}
		r.stray = psn
	case p.Op != wire.Acknowledge:
		q.handleResult(p)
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
		if r.oldest = w.PSN + q.packets(w.Len); before(end, r.oldest) {
			r.oldest = end
			break
		}
		if q.Head() >= r.lent {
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
func (q *qp) handleResult(p *arrival) {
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
	default:
		q.FailRequest(q.Head(), verbs.StatusBadResponse,
			fmt.Errorf("roce: %v answered %v with opcode %#02x and %d bytes", q.peer, w.Op, uint8(p.Op), len(p.payload)))
		return
	}
	if r.oldest++; r.oldest == r.reads[0] {
		r.reads = slices.Delete(r.reads, 0, 1)
	}
	if r.oldest-w.PSN == q.packets(w.Len) {
		q.Retire()
	}
	q.progress(1, p.at)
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
	r.backoff, r.retries, r.rnrs, r.wentBack = 0, 0, 0, 0
	r.probe, r.rnrWait = false, false
	r.rtt.answered(r.oldest, now)
	r.window.grow(int(n))
	if r.oldest == r.fresh {
		q.alarm.deadline = 0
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
		q.goBack(now)
	case !s.IsRNR():
		q.refused(psn, s)
	case r.rnrWait:
	case r.rnrRetry != rnrForever && r.rnrs == r.rnrRetry:
		q.FailRequest(q.find(psn), verbs.StatusRNRRetryExceeded,
			fmt.Errorf("roce: %v has no Receive posted, after %d retries", q.peer, r.rnrs))
	default:
		r.rnrs++
		r.rnrWait, r.probe, r.backoff, r.retries = true, false, 0, 0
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

// goBack sends everything again from the oldest packet, which was lost.
func (q *qp) goBack(now time.Duration) {
	r := &q.req
	if r.rnrWait || (r.wentBack != 0 && now-r.wentBack < r.rtt.least) {
		return // this is no news of the repeat
	}
	r.wentBack = now
	r.window.shrink(r.oldest, r.fresh, q.windowSize())
	q.rewind(r.oldest)
}

// timeOut acts on the alarm of an established connection.
func (q *qp) timeOut(now time.Duration) {
	r := &q.req
	if r.rnrWait {
		r.rnrWait = false
	} else {
		if q.timeout() >= q.cfg.ACKTimeout {
			r.retries++
		}
		if r.retries > q.cfg.RetryCount {
			q.cm.peerGone = true
			q.FailRequest(q.Head(), verbs.StatusRetryExceeded,
				fmt.Errorf("roce: %w: %v stopped answering, through %d retries", syscall.ETIMEDOUT, q.peer, q.cfg.RetryCount))
			return
		}
		if r.retries > 2 { // an outage says nothing about round trips
			r.rtt.cancel()
		}
		r.backoff++
		r.probe, r.wentBack = true, 0
	}
	q.alarm.set(now, q.timeout())
	q.Wake()
}
