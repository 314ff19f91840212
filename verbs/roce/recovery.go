package roce

import (
	"time"

	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

// RoCE recovers from a loss by going back: the responder drops all that follows
// a missing packet, and the requester sends it all again. Every peer gets that,
// except one that is known to hold what follows a gap, as this package does. To
// that one only the missing packets are sent, which is called a repair here. The
// packets of both methods are the standard's.
//
// A NAK names only the first missing packet, so each round trip finds one gap.
// If there turn out to be many, the requester goes back after all.
type repair struct {
	gaps      int           // how many this loss has had; 0 if none is being repaired
	reported  uint32        // the latest of them
	until     uint32        // gaps before this PSN belong to the same loss
	next, end uint32        // the PSNs of the latest repair that are still to be sent
	sent      int           // how many of them have been
	began     time.Duration // when it began
	ahead     uint32        // the PSN after those that had been sent by then
}

// A sweep is a going back to a peer that holds packets. That peer reports each
// gap as the one before it is filled, and so before its repeat can have arrived.
type sweep struct {
	active   bool
	until    uint32 // the PSN after those that are sent again
	reported uint32 // the latest gap
}

const (
	// maxSpan is how many windows may lie between the oldest PSN and the newest
	// during a repair.
	maxSpan = 3

	// A loss is repaired for maxGaps gaps at most, or for two if they are no
	// further apart than shortRun.
	maxGaps  = 5
	shortRun = 8
)

// lost acts on the news that the packet at the oldest PSN did not arrive.
func (q *qp) lost(now time.Duration) {
	r, p := &q.req, &q.req.repair
	again := p.gaps > 0 && before(r.oldest, p.end)
	switch {
	case r.rnrWait:
	case r.sweep.active && r.sweep.reported != r.oldest:
		r.sweep.reported = r.oldest
	case r.sweep.active || !q.ownKind:
		q.goBack(now)
	case again && p.reported != r.oldest: // the repair has begun to arrive
		p.reported = r.oldest
	case r.next == r.oldest || (again && (before(p.next, p.end) || now-p.began < r.control.smoothed)):
		// The packet is on its way, or about to be.
	case p.gaps == 0 || !before(r.oldest, p.until):
		r.control.lost(now, r.inUse())
		p.gaps, p.until = 0, r.fresh
		q.startRepair(1, now)
	case again:
		r.control.lost(now, r.inUse())
		q.startRepair(1, now)
	case r.gap.isOpen():
		q.startRepair(1, now)
	case p.gaps >= maxGaps || (p.gaps >= 2 && r.oldest-p.end < shortRun):
		q.startSweep()
	case r.oldest == p.end: // packets in a row were lost
		q.startRepair(min(shortRun, r.window()), now)
	default:
		q.startRepair(1, now)
	}
}

// startRepair makes n packets due again, from the oldest. Where responses to our
// Reads are missing, we know all the gaps, and it covers them all.
func (q *qp) startRepair(n int, now time.Duration) {
	r, p := &q.req, &q.req.repair
	if r.gap.isOpen() {
		n = max(n, int(r.executed-r.oldest))
	}
	p.gaps++
	p.reported = r.oldest
	p.next, p.end = r.oldest, r.oldest+min(uint32(n), r.next-r.oldest)
	p.began, p.ahead, p.sent = now, r.next, 0
	r.pacer.turn = max(r.pacer.turn, now) // a queue has just overflowed, so no burst may follow
	r.rtt.cancel()
	q.alarm.set(now, q.timeout())
	q.Wake()
}

func (q *qp) startSweep() {
	r := &q.req
	r.sweep = sweep{active: q.ownKind, until: r.fresh, reported: r.oldest}
	q.rewind(r.oldest)
}

// goBack sends everything again from the oldest packet, which was lost.
func (q *qp) goBack(now time.Duration) {
	r := &q.req
	if r.rnrWait || (r.wentBack != 0 && now-r.wentBack < r.control.least) {
		return // this news is older than the repeat
	}
	r.wentBack = now
	if r.gap.isOpen() && !q.ownKind {
		r.gap.drop(q.nic)
	}
	r.control.lost(now, r.inUse())
	q.startSweep()
}

// rewind makes psn the next to be sent, if it has been sent and not answered.
func (q *qp) rewind(psn uint32) {
	r := &q.req
	if before(psn, r.oldest) {
		psn = r.oldest
	}
	if before(psn, r.next) {
		r.next, r.seq, r.repair = psn, q.find(psn), repair{}
		r.rtt.cancel()
		q.Wake()
	}
}

// inFlight returns how many PSNs count against the window.
//
// No ACK comes while a gap is being repaired. So that a long path does not run
// empty meanwhile, and a shared queue is not left to others, the packets that
// were sent before the repair are taken to have arrived, and the pacer alone
// spaces the new ones.
func (r *requester) inFlight(window int) int {
	n, p := int(r.next-r.oldest), &r.repair
	if p.gaps == 0 || !r.control.longPath() && !r.control.contending() || !before(r.oldest, p.ahead) {
		return n
	}
	return max(int(r.next-p.ahead)+p.sent, n-(maxSpan-1)*window)
}

// addRepair adds the packets of the repair that are still to be sent, as far as
// the turn allows. The first does not wait for the pacer.
func (q *qp) addRepair(b *burst, t *turn) {
	r, p := &q.req, &q.req.repair
	if before(p.next, r.oldest) {
		p.next = r.oldest
	}
	for before(p.next, p.end) && t.room > 0 {
		seq, end := q.find(p.next), p.next+1
		w := q.WQE(seq)
		isRead, executed := soft.IsRead(w.Op), before(p.next, r.executed)
		nextHeld, anyHeld := r.gap.heldFrom(p.next)
		if (anyHeld && nextHeld == p.next) || (executed && !isRead) {
			p.next++
			continue
		}
		if p.next != r.oldest && !q.paced(t) {
			return
		}
		if isRead {
			// Asking for less than the original did is safe only once the peer
			// has had the original, which a later response proves. It would
			// otherwise take this for a new Read.
			end = r.readEnd(p.next)
			if anyHeld && before(nextHeld, end) {
				end = nextHeld
			}
			q.addRead(b, w, p.next, end)
		} else {
			q.addData(b, seq, p.next, end == p.end || t.isLast())
		}
		t.use(int(end - p.next))
		p.sent += int(end - p.next)
		p.next = end
	}
}

// addProbe repeats the oldest and the newest packet in flight. Whatever was
// lost, the peer then answers with an ACK or a NAK that says where to go on. If
// the peer was only slow, little has been wasted.
func (q *qp) addProbe(b *burst) {
	r := &q.req
	r.probe = false
	if r.next == r.oldest {
		return
	}
	if w := q.WQE(q.Head()); soft.IsRead(w.Op) {
		q.addRead(b, w, r.oldest, r.reads[0])
	} else {
		q.addData(b, q.Head(), r.oldest, true)
	}
	if newest := r.next - 1; newest != r.oldest {
		if seq := q.find(newest); !soft.IsRead(q.WQE(seq).Op) {
			q.addData(b, seq, newest, true)
		}
	}
}

// timeOut acts on the alarm of an established connection.
func (q *qp) timeOut(now time.Duration) {
	r := &q.req
	switch {
	case r.rnrWait:
		r.rnrWait = false
	case r.next == r.oldest && r.pacer.turn > now: // the pacer holds back all that is to be sent again
	case q.giveUp():
		return
	default:
		q.suspectLoss(now)
	}
	q.alarm.set(now, q.timeout())
	q.Wake()
}

// suspectLoss answers a timeout. Most come from a peer that is merely busy, so
// the window shrinks only where no NAK or gap would reveal a real loss.
func (q *qp) suspectLoss(now time.Duration) {
	r := &q.req
	r.wentBack = 0
	// A sweep's packets would have arrived by now, so the gaps that the peer reports next
	// are news. To go on ignoring them would mend one packet for each timeout.
	r.sweep.active = r.sweep.active && r.next == r.oldest
	switch {
	case r.backoff > 0:
		if r.control.smoothed == 0 { // the whole first window may be lost
			r.control.lost(now, r.inUse())
		}
	case r.stalled && soft.IsRead(q.WQE(q.Head()).Op):
		// The last probe brought one Read's responses, and the next one's are
		// missing too.
		q.goBack(now)
		r.backoff, r.stalled = 1, false
		return
	case r.control.window < smallWindow/2: // too few packets follow a lost one to reveal the gap
		r.control.timedOut(now, r.inUse())
	}
	r.rtt.probed()
	if r.retries > 2 { // an outage says nothing about round trips
		r.rtt.cancel()
	}
	r.backoff++
	r.probe, r.stalled, r.stalledAt = true, true, r.next
}
