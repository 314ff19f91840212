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

	seq      uint64 // the request that next lies in, or one before it
	numbered uint64 // requests below this one have their PSN
	lent     uint64 // the first request whose buffers a write in progress reads

	// reads holds the PSN after each Read request and atomic in flight. A long
	// Read is sent as several, and a repeat must end where its original did.
	reads     []uint32
	readDepth int

	unasked int // packets since the last that asked for an ACK

	window  window
	rtt     rttEstimator
	probe   bool // the alarm rang, and the probe has not been sent
	backoff int  // alarms since the last progress
	retries int  // those of them that count against Config.RetryCount

	rnrRetry int // as the peer stated it
	rnrs     int // RNR NAKs since the last progress
	rnrWait  bool

	wentBack time.Duration // when, if there has been no progress since
	stray    uint32        // the latest response that came after a gap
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

// rewind makes psn the next to be sent, if it has been sent and not answered.
func (q *qp) rewind(psn uint32) {
	r := &q.req
	if before(psn, r.oldest) {
		psn = r.oldest
	}
	if before(psn, r.next) {
		r.next, r.seq = psn, q.find(psn)
		r.rtt.cancel()
		q.Wake()
	}
}

// addRequests adds as many packets as the window and the burst have room for.
func (q *qp) addRequests(b *burst) {
	r := &q.req
	if r.rnrWait {
		return
	}
	if r.probe {
		q.addProbe(b)
	}
	start, fresh := r.next, r.fresh
	r.seq = max(r.seq, q.Head())
	for room := burstPackets; room > 0 && r.seq != q.Released(); {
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
		if !q.addNext(b, w, room == 1) {
			break
		}
		room--
		if before(r.fresh, r.next) {
			r.fresh = r.next
		}
		if r.next-w.PSN == q.packets(w.Len) {
			r.seq++
		}
	}
	if r.next == start {
		return
	}
	now := q.nic.now()
	if r.fresh != fresh {
		r.rtt.start(r.fresh, now)
	}
	if q.alarm.deadline == 0 {
		q.alarm.set(now, q.timeout())
	}
}

// addNext adds the packet at r.next, which lies in w, unless it must wait. The
// packet before any pause asks for an ACK, and so does each quarter of a window.
func (q *qp) addNext(b *burst, w *soft.WQE, endsBurst bool) bool {
	r := &q.req
	window, inFlight := q.windowSize(), int(r.next-r.oldest)
	if !soft.IsRead(w.Op) {
		if inFlight >= window {
			return false
		}
		r.unasked++
		q.addData(b, r.seq, r.next, endsBurst || inFlight+1 == window || 4*r.unasked >= window)
		r.next++
		return true
	}
	var end uint32
	if r.next == r.fresh {
		left := w.PSN + q.packets(w.Len) - r.next
		end = r.next + min(left, uint32(window/min(r.readDepth, 2)))
	} else {
		end = r.readEnd(r.next)
	}
	if inFlight > 0 && int(end-r.oldest) > window {
		return false
	}
	if r.next == r.fresh {
		if len(r.reads) == r.readDepth {
			return false
		}
		r.reads = append(r.reads, end)
	}
	q.addRead(b, w, r.next, end)
	r.next = end
	return true
}

// readEnd returns the PSN after the Read request or atomic that holds psn.
func (r *requester) readEnd(psn uint32) uint32 {
	i := 0
	for !before(psn, r.reads[i]) {
		i++
	}
	return r.reads[i]
}

// addProbe repeats the oldest and the newest packet in flight. Whatever was
// lost, the peer then answers with an ACK or a NAK that says where to go on. If
// the peer was only slow, little has been wasted and the window stays as it is.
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

// The position of a packet in its message indexes the tables of opcodes.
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
