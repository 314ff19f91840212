package roce

import (
	"math"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A requester turns the send queue into packets, and sends them again from the
// first that was lost.
//
// PSNs are kept in 32 bits, of which the wire carries 24. A packet of a Send,
// Write or atomic has one. A Read has one for each packet of its response.
type requester struct {
	oldest uint32 // the first PSN that has not been answered
	next   uint32 // the PSN to send next: from oldest to fresh
	fresh  uint32 // the first PSN that has never been sent

	// executed is the PSN after those that the peer is known to have carried out.
	// It is ahead of oldest while responses to a Read are missing.
	executed uint32
	gap      gap // in those responses

	seq      uint64 // the request that next lies in, or one before it
	numbered uint64 // requests below this one have been given their PSNs
	lent     uint64 // the first request whose buffers a write in progress reads

	// reads holds the PSN after each Read request and atomic in flight. A long
	// Read is sent as several, and a repeat must end where its original did.
	reads     []uint32
	readDepth int

	unasked int // packets since the last that asked for an ACK

	control    controller
	pacer      pacer
	rtt        rttEstimator
	socketRoom int  // how many packets our socket holds
	limit      int  // windowLimit, as of the latest burst
	used       int  // the PSNs in flight after the latest burst
	bulk       bool // the queue pair is counted in nic.bulk

	waits bool // and in nic.waiting

	carriedFull bool // a full packet has got through, so the path was wide enough once

	repair    repair
	sweep     sweep
	wentBack  time.Duration // when it went back, if there has been no progress since
	stalled   bool          // a timeout has come, and not all that was then in flight is answered
	stalledAt uint32        // the PSN after what was then in flight

	waiting
	rnrRetry int // how many RNR NAKs in a row the peer allows
}

// waiting is what has happened since a requester last made progress.
type waiting struct {
	probe   bool // the alarm rang, and the probe has not been sent
	backoff int  // how often the alarm has rung
	retries int  // how many of those count against Config.RetryCount

	rnrs    int  // RNR NAKs, by which the peer says that it has no Receive posted
	rnrWait bool // the delay that the last of them asked for is running

	inquired  bool // inquire has run
	answered  bool // a response has come since it last did
	smallOnly int  // how many inquiries in a row were answered
}

const noRequest = math.MaxUint64

// before orders PSNs.
func before(a, b uint32) bool { return int32(a-b) < 0 }

// packets is the number of PSNs that a message of n bytes takes.
func (q *qp) packets(n int) uint32 {
	if n <= q.Attr.MTU {
		return 1
	}
	return uint32(n-1)/uint32(q.Attr.MTU) + 1
}

// find returns the request that holds psn, or the first that has no PSN yet.
func (q *qp) find(psn uint32) uint64 {
	seq := q.Head()
	for ; seq < q.req.numbered; seq++ {
		if w := q.WQE(seq); !w.Local() && psn-w.PSN < q.packets(w.Len) {
			break
		}
	}
	return seq
}

// A turn is what one call of addRequests may still add.
type turn struct {
	now      time.Duration // 0 until it is needed
	window   int
	room     int           // packets in the burst
	interval time.Duration // between PSNs, or 0 if they are not paced
	budget   int           // PSNs that the pacer allows
	spent    int           // PSNs added
	timed    uint32        // the first PSN of the last request added, whose answer comes soonest after it
}

func (t *turn) use(psns int) {
	t.room--
	t.spent += psns
}

// isLast reports whether the next packet is the last that the turn allows.
func (t *turn) isLast() bool { return t.room == 1 || t.spent+1 >= t.budget }

// paced reports whether the pacer lets another packet go. If it does not, the
// reminder is set for when it will.
func (q *qp) paced(t *turn) bool {
	if t.spent < t.budget {
		return true
	}
	q.reminder.setBy(t.now, q.req.pacer.turn+time.Duration(t.spent)*t.interval)
	return false
}

// addRequests adds as many packets as the window, the pacer and the burst allow.
func (q *qp) addRequests(b *burst) {
	r := &q.req
	if r.rnrWait {
		return
	}
	if r.probe {
		q.addProbe(b)
	}
	r.seq = max(r.seq, q.Head())
	repairing := r.repair.gaps > 0
	if r.seq == q.Released() && !repairing {
		return
	}
	r.limit = q.windowLimit()
	t := turn{window: r.window(), room: burstPackets, interval: r.control.interval(repairing), budget: math.MaxInt}
	if t.interval > 0 {
		// Like TCP, it lets a few packets go at once, so that small calls do not wait.
		t.now = q.nic.now()
		t.budget = r.pacer.allowance(t.now, t.interval, min(t.window/2, 10))
	}
	if repairing {
		q.addRepair(b, &t)
	}
	start, fresh := r.next, r.fresh
	q.addInOrder(b, &t)
	r.pacer.spend(t.spent, t.interval)
	if r.next == start {
		return
	}
	if t.now == 0 {
		t.now = q.nic.now()
	}
	r.used = int(r.next - r.oldest)
	if r.fresh != fresh {
		r.rtt.start(t.timed+1, t.now, start == r.oldest)
	}
	count(&q.nic.waiting, &r.waits, true)
	if q.alarm.deadline == 0 {
		q.alarm.set(t.now, q.timeout())
	}
}

// addInOrder adds the packets from r.next on.
func (q *qp) addInOrder(b *burst, t *turn) {
	r := &q.req
	for t.room > 0 && r.seq != q.Released() {
		w := q.WQE(r.seq)
		if w.Local() {
			r.seq++
			continue
		}
		if r.seq >= r.numbered {
			w.PSN, r.numbered = r.next, r.seq+1
		}
		if w.Len > q.Attr.MTU/2 {
			q.setBulk(true)
		}
		psn := r.next
		if !q.addNext(b, w, t) {
			break
		}
		t.timed = psn
		if before(r.fresh, r.next) {
			r.fresh = r.next
		}
		if r.next-w.PSN == q.packets(w.Len) {
			r.seq++
		}
	}
}

// addNext adds the packet at r.next, which lies in w, unless it must wait. The
// packet before any pause asks for an ACK, and so does each quarter of a window.
func (q *qp) addNext(b *burst, w *soft.WQE, t *turn) bool {
	r := &q.req
	inFlight := r.inFlight(t.window)
	if !soft.IsRead(w.Op) {
		if inFlight >= t.window || !q.paced(t) {
			return false
		}
		r.unasked++
		q.addData(b, r.seq, r.next, t.isLast() || inFlight+1 == t.window || 4*r.unasked >= t.window)
		r.next++
		t.use(1)
		return true
	}
	isNew := r.next == r.fresh
	var end uint32
	if isNew {
		end = w.PSN + q.packets(w.Len)
		// A short rest goes along, since alone it would waste one of the Read depth.
		if size := r.readSize(t); int(end-r.next) > min(size+size/2, t.window) {
			end = r.next + uint32(size)
		}
	} else {
		end = r.readEnd(r.next)
	}
	size := int(end - r.next)
	if (inFlight > 0 && inFlight+size > t.window) || (isNew && len(r.reads) == r.readDepth) || !q.paced(t) {
		return false
	}
	if isNew {
		r.reads = append(r.reads, end)
	}
	q.addRead(b, w, r.next, end)
	r.next = end
	t.use(size)
	return true
}

// readSize returns the most packets that one Read request asks for. They come
// back in one burst, so requests are as small as the pacer's bursts, unless
// the Read depth would then keep the window from being filled.
func (r *requester) readSize(t *turn) int {
	size := t.window / 2
	if t.interval > 0 {
		size = min(size, int(paceAhead/t.interval))
	}
	return max(size, t.window/r.readDepth, 1)
}

// readEnd returns the PSN after the Read request or atomic that holds psn.
func (r *requester) readEnd(psn uint32) uint32 {
	i := 0
	for !before(psn, r.reads[i]) {
		i++
	}
	return r.reads[i]
}

// position returns the index, in a table of opcodes, for a packet's place in its message.
func position(first, last bool) (i int) {
	if first {
		i = 1
	}
	if last {
		i += 2
	}
	return i
}

var dataOpcodes = [...][4]wire.Opcode{
	verbs.OpSend:         {wire.SendMiddle, wire.SendFirst, wire.SendLast, wire.SendOnly},
	verbs.OpSendWithImm:  {wire.SendMiddle, wire.SendFirst, wire.SendLastImm, wire.SendOnlyImm},
	verbs.OpSendWithInv:  {wire.SendMiddle, wire.SendFirst, wire.SendLastInv, wire.SendOnlyInv},
	verbs.OpWrite:        {wire.WriteMiddle, wire.WriteFirst, wire.WriteLast, wire.WriteOnly},
	verbs.OpWriteWithImm: {wire.WriteMiddle, wire.WriteFirst, wire.WriteLastImm, wire.WriteOnlyImm},
}

// addData adds one packet of request seq, a Send or a Write.
func (q *qp) addData(b *burst, seq uint64, psn uint32, ackReq bool) {
	r, w := &q.req, q.WQE(seq)
	off := int(psn-w.PSN) * q.Attr.MTU
	n := min(w.Len-off, q.Attr.MTU)
	last := off+n == w.Len
	p := wire.Packet{
		Op: dataOpcodes[w.Op][position(off == 0, last)], QPN: q.peerQPN, PSN: psn, AckReq: ackReq || last,
		Addr: w.RemoteAddr, Key: w.RemoteKey, Len: uint32(w.Len), Imm: w.Imm,
	}
	b.addRequest(&p, w, off, n)
	if p.AckReq {
		r.unasked = 0
	}
	if n > maxCopied {
		r.lent = min(r.lent, seq)
	}
	if before(psn, r.fresh) {
		q.Attr.Retransmits++
	}
}

// addRead adds an atomic, or a request for the part of a Read from psn to end.
func (q *qp) addRead(b *burst, w *soft.WQE, psn, end uint32) {
	mtu := uint32(q.Attr.MTU)
	off := (psn - w.PSN) * mtu
	p := wire.Packet{
		Op: wire.ReadRequest, QPN: q.peerQPN, PSN: psn, AckReq: true,
		Addr: w.RemoteAddr + uint64(off), Key: w.RemoteKey, Len: min(uint32(w.Len)-off, (end-psn)*mtu),
		Operand: w.Operand, Compare: w.Compare,
	}
	switch w.Op {
	case verbs.OpCompareSwap:
		p.Op = wire.CompareSwap
	case verbs.OpFetchAdd:
		p.Op = wire.FetchAdd
	}
	b.add(&p, 0)
	if before(psn, q.req.fresh) {
		q.Attr.Retransmits++
	}
}
