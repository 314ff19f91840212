package roce

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/congestion"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A requester turns the send queue into packets, and sends them again from the
// first that was lost.
//
// PSNs are kept in 32 bits, of which the wire carries 24. A packet of a Send,
// Write or atomic has one. A Read has one for each packet of its response.
type requester struct {
	*link

	silent   func() // is called when the peer has long said nothing
	peerGone bool   // it has stopped answering altogether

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

	control    congestion.Controller
	pacer      congestion.Pacer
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

// start takes what the handshake has settled: the first PSN, how many Reads may be
// in flight, and how many RNR NAKs in a row the peer allows.
func (r *requester) start(psn uint32, readDepth, rnrRetry int) {
	r.oldest, r.executed = psn, psn
	r.next, r.fresh = psn, psn
	r.readDepth, r.rnrRetry = readDepth, rnrRetry
	r.lent = noRequest
	r.initWindow()
}

// stop gives up what the requester holds of its NIC.
func (r *requester) stop() {
	r.setBulk(false)
	count(&r.nic.waiting, &r.waits, false)
	r.gap.drop(r.nic)
}

// checkGap repairs a gap in the responses, if that has waited for patience.
func (r *requester) checkGap(patience, now time.Duration) {
	if r.isDue(r.gap.deadline(patience), now) {
		r.gap.reported = true
		r.lost(now)
	}
}

// marked slows the requests, and so also the responses to them, after a congestion mark.
func (r *requester) marked(now time.Duration) { r.control.Marked(now, r.inUse()) }

func isBundle(w *soft.WQE) bool { return w.Flags&verbs.Bundle != 0 }

// messagesIn returns how many messages a request is on the wire.
func messagesIn(w *soft.WQE) int {
	if isBundle(w) {
		return len(w.SGL)
	}
	return 1
}

// packetsOf returns how many PSNs a request takes.
func (r *requester) packetsOf(w *soft.WQE) (n uint32) {
	if !isBundle(w) {
		return r.packets(w.Len)
	}
	for _, message := range w.SGL {
		n += r.packets(len(message))
	}
	return n
}

// locate finds the packet at psn, which lies in w. It returns the length of its message
// and its offset there, and if the message is one of w's buffers, that buffer.
func (r *requester) locate(w *soft.WQE, psn uint32) (message []byte, length, off int) {
	i := psn - w.PSN
	switch {
	case !isBundle(w) && len(w.SGL) != 1:
		return nil, w.Len, int(i) * r.Attr.MTU
	case w.Packets == uint32(len(w.SGL)):
		return w.SGL[i], len(w.SGL[i]), 0
	}
	rest := w.SGL
	for ; i >= r.packets(len(rest[0])); rest = rest[1:] {
		i -= r.packets(len(rest[0]))
	}
	return rest[0], len(rest[0]), int(i) * r.Attr.MTU
}

// find returns the request that holds psn, or the first that has no PSN yet.
func (r *requester) find(psn uint32) uint64 {
	seq := r.Head()
	for ; seq < r.numbered; seq++ {
		if w := r.WQE(seq); !w.Local() && psn-w.PSN < w.Packets {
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
func (r *requester) paced(t *turn) bool {
	if t.spent < t.budget {
		return true
	}
	r.reminder.setBy(t.now, r.pacer.Turn+time.Duration(t.spent)*t.interval)
	return false
}

// addRequests adds as many packets as the window, the pacer and the burst allow.
func (r *requester) addRequests(b *burst) {
	if r.rnrWait {
		return
	}
	if r.probe {
		r.addProbe(b)
	}
	r.seq = max(r.seq, r.Head())
	repairing := r.repair.gaps > 0
	if r.seq == r.Released() && !repairing {
		return
	}
	r.limit = r.windowLimit()
	t := turn{window: r.window(), room: burstPackets, interval: r.control.Interval(repairing), budget: math.MaxInt}
	if t.interval > 0 {
		// Like TCP, it lets a few packets go at once, so that small calls do not wait.
		t.now = r.nic.now()
		t.budget = r.pacer.Allowance(t.now, t.interval, min(t.window/2, 10))
	}
	if repairing {
		r.addRepair(b, &t)
	}
	start, fresh := r.next, r.fresh
	r.addInOrder(b, &t)
	r.pacer.Spend(t.spent, t.interval)
	if r.next == start {
		return
	}
	if t.now == 0 {
		t.now = r.nic.now()
	}
	r.used = int(r.next - r.oldest)
	if r.fresh != fresh {
		r.rtt.Start(t.timed+1, t.now, start == r.oldest)
	}
	count(&r.nic.waiting, &r.waits, true)
	if r.alarm.deadline == 0 {
		r.alarm.set(t.now, r.timeout())
	}
}

// addInOrder adds the packets from r.next on.
func (r *requester) addInOrder(b *burst, t *turn) {
	for t.room > 0 && r.seq != r.Released() {
		w := r.WQE(r.seq)
		if w.Local() {
			r.seq++
			continue
		}
		if r.seq >= r.numbered {
			w.PSN, w.Packets = r.next, r.packetsOf(w)
			r.numbered = r.seq + 1
		}
		if w.Len > r.Attr.MTU/2*messagesIn(w) {
			r.setBulk(true)
		}
		psn := r.next
		if !r.addNext(b, w, t) {
			break
		}
		t.timed = psn
		if before(r.fresh, r.next) {
			r.fresh = r.next
		}
		if r.next-w.PSN == w.Packets {
			r.seq++
		}
	}
}

// addNext adds the packet at r.next, which lies in w, unless it must wait. The
// packet before any pause asks for an ACK, and so does each quarter of a window.
func (r *requester) addNext(b *burst, w *soft.WQE, t *turn) bool {
	inFlight := r.inFlight(t.window)
	if !soft.IsRead(w.Op) {
		if inFlight >= t.window || !r.paced(t) {
			return false
		}
		r.unasked++
		r.addData(b, r.seq, r.next, t.isLast() || inFlight+1 == t.window || 4*r.unasked >= t.window)
		r.next++
		t.use(1)
		return true
	}
	isNew := r.next == r.fresh
	var end uint32
	if isNew {
		end = w.PSN + w.Packets
		// A short rest goes along, since alone it would waste one of the Read depth.
		if size := r.readSize(t); int(end-r.next) > min(size+size/2, t.window) {
			end = r.next + uint32(size)
		}
	} else {
		end = r.readEnd(r.next)
	}
	size := int(end - r.next)
	if (inFlight > 0 && inFlight+size > t.window) || (isNew && len(r.reads) == r.readDepth) || !r.paced(t) {
		return false
	}
	if isNew {
		r.reads = append(r.reads, end)
	}
	r.addRead(b, w, r.next, end)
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
		size = min(size, int(congestion.PaceAhead/t.interval))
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

var dataOpcodes = [...][4]wire.Opcode{
	verbs.OpSend:         {wire.SendMiddle, wire.SendFirst, wire.SendLast, wire.SendOnly},
	verbs.OpSendWithImm:  {wire.SendMiddle, wire.SendFirst, wire.SendLastImm, wire.SendOnlyImm},
	verbs.OpSendWithInv:  {wire.SendMiddle, wire.SendFirst, wire.SendLastInv, wire.SendOnlyInv},
	verbs.OpWrite:        {wire.WriteMiddle, wire.WriteFirst, wire.WriteLast, wire.WriteOnly},
	verbs.OpWriteWithImm: {wire.WriteMiddle, wire.WriteFirst, wire.WriteLastImm, wire.WriteOnlyImm},
}

// addData adds one packet of request seq, a Send or a Write.
func (r *requester) addData(b *burst, seq uint64, psn uint32, ackReq bool) {
	w := r.WQE(seq)
	message, length, off := r.locate(w, psn)
	n := min(length-off, r.Attr.MTU)
	last := off+n == length
	p := wire.Packet{
		Op: dataOpcodes[w.Op][position(off == 0, last)], QPN: r.peerQPN, PSN: psn, AckReq: ackReq || last,
		Addr: w.RemoteAddr, Key: w.RemoteKey, Len: uint32(w.Len), Imm: w.Imm,
	}
	if w.Op == verbs.OpWrite && r.evens(w.Len) {
		p.Op, p.Addr, p.Len = wire.WriteOnly, w.RemoteAddr+uint64(off), uint32(n)
	}
	if message != nil {
		b.add(&p, n, message[off:][:n])
	} else {
		b.addRequest(&p, w, off, n)
	}
	if p.AckReq {
		r.unasked = 0
	}
	if n > maxCopied {
		r.lent = min(r.lent, seq)
	}
	if before(psn, r.fresh) {
		r.Attr.Retransmits++
	}
}

// addRead adds an atomic, or a request for the part of a Read from psn to end.
func (r *requester) addRead(b *burst, w *soft.WQE, psn, end uint32) {
	mtu := uint32(r.Attr.MTU)
	off := (psn - w.PSN) * mtu
	p := wire.Packet{
		Op: wire.ReadRequest, QPN: r.peerQPN, PSN: psn, AckReq: true,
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
	if before(psn, r.fresh) {
		r.Attr.Retransmits++
	}
}

// The congestion window is not the only limit on a requester. RoCE has no flow
// control, and what does not fit the receiver's socket is lost. So a requester
// also keeps no more PSNs in flight than a socket like its own holds.
const (
	firstWindow = 16

	// Loopback has no queue but the socket, so its window starts here and never
	// shrinks below. What looks like congestion there is mostly a busy host.
	loopbackWindow = 64

	// Packets on the wire take no room in a socket. So the limit, which is at
	// most shortPathWindow, counts once for each socketTime of the round trip.
	// On loopback there is no wire, and a long round trip means a full socket.
	shortPathWindow = 256
	socketTime      = time.Millisecond
)

func (r *requester) initWindow() {
	// The kernel charges a lone packet about twice its size, but a run that
	// loopback carries in one piece little more than its size. It may keep a
	// quarter of the buffer charged after the packets have been read.
	cost := 2*r.Attr.MTU + 512
	r.control = congestion.NewController(firstWindow, congestion.MinWindow)
	if r.peer.IsLoopback() {
		r.control = congestion.NewController(loopbackWindow, loopbackWindow)
		if !r.cfg.NoGSO && r.nic.socket.Segments() {
			cost = r.Attr.MTU + 768
		}
	}
	r.socketRoom = r.nic.socket.ReceiveBuffer() / 4 * 3 / cost
	r.limit = r.windowLimit()
}

// windowLimit returns the most PSNs that the receiver's socket allows in flight.
// Bulk transfers share the socket evenly.
func (r *requester) windowLimit() int {
	limit := r.socketRoom
	if n := r.nic.bulk.Load(); n > 1 {
		limit /= int(n)
	}
	limit = max(min(limit, shortPathWindow), 2)
	if rtt := r.control.Least(); rtt > socketTime && !r.peer.IsLoopback() {
		return int(min(time.Duration(limit)*rtt/socketTime, congestion.MaxWindow))
	}
	return limit
}

// window returns how many PSNs may be in flight.
func (r *requester) window() int { return min(r.control.Packets(), r.limit) }

// inUse returns the window that a loss or a mark is blamed on. Cutting the part
// that was not being used would slow nothing down.
func (r *requester) inUse() float64 {
	return min(float64(r.limit), max(float64(r.used), r.control.Window()/2))
}

// setBulk notes whether the queue pair is among those that share the socket.
func (r *requester) setBulk(bulk bool) { count(&r.nic.bulk, &r.bulk, bulk) }

// count puts a queue pair into one of its NIC's totals, or takes it out. counted
// says whether it is in.
func count(total *atomic.Int32, counted *bool, want bool) {
	switch {
	case want == *counted:
		return
	case want:
		total.Add(1)
	default:
		total.Add(-1)
	}
	*counted = want
}

// rnrForever is the RNR retry count that never runs out.
const rnrForever = 7

// handle takes the peer's answer to a request of ours.
func (r *requester) handle(p *arrival) {
	r.answered = true
	psn := wire.Near(r.oldest, p.PSN)
	if psn-r.oldest >= r.fresh-r.oldest { // a duplicate, or nothing that we sent
		r.control.Duplicated()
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
	complete := r.acknowledge(end, p.at)
	switch nak := p.Op.Is(wire.AETH) && !p.Syndrome.IsACK(); {
	case r.Failure() != nil:
	case nak:
		r.handleNAK(psn, p.Syndrome, p.at)
	case !complete: // responses to a Read are missing
		r.Attr.OutOfOrder++
		r.gap.saw(psn, p.at)
		if p.Op != wire.Acknowledge {
			r.gap.hold(r.nic, p, psn, r.oldest)
		}
	case p.Op != wire.Acknowledge:
		r.handleResult(p, p.at)
		if r.gap.isOpen() || before(r.oldest, r.executed) {
			r.catchUp(psn, p.at)
		}
	}
}

// catchUp takes the responses and the ACKs that came before the missing response
// at psn, which has now come.
func (r *requester) catchUp(psn uint32, now time.Duration) {
	wentBack := r.gap.discard || !r.gap.isOpen()
	if r.gap.isOpen() {
		r.gap.fill(psn)
	}
	for r.Failure() == nil {
		r.acknowledge(r.executed, now)
		h := r.gap.take(r.nic, r.oldest)
		if h == nil {
			break
		}
		r.handleResult(&h.arrival, now)
		r.nic.releaseHeld(h)
	}
	if before(r.oldest, r.executed) && !wentBack {
		r.gap.reopen(now)
	}
}

// acknowledge retires the Sends and Writes before end. It stops and returns
// false at a Read or an atomic, which only its own response completes.
func (r *requester) acknowledge(end uint32, now time.Duration) bool {
	from := r.oldest
	for r.oldest != end && r.Failure() == nil {
		w := r.WQE(r.Head())
		if soft.IsRead(w.Op) {
			break
		}
		r.carriedFull = r.carriedFull || w.Len >= r.Attr.MTU*messagesIn(w)
		r.oldest = w.PSN + w.Packets
		if before(end, r.oldest) {
			r.oldest = end
			break
		}
		if r.Head() >= r.lent { // a write in progress is sending its buffers again
			r.Hold()
		}
		r.Retire()
	}
	if r.oldest != from {
		r.progress(r.oldest-from, now)
	}
	return r.oldest == end
}

// handleResult takes the Read response or atomic result at the oldest PSN.
func (r *requester) handleResult(p *arrival, now time.Duration) {
	w := r.WQE(r.Head())
	off := int(r.oldest-w.PSN) * r.Attr.MTU
	atomic := w.Op == verbs.OpCompareSwap || w.Op == verbs.OpFetchAdd
	switch {
	case atomic && p.Op == wire.AtomicAcknowledge:
		var old [8]byte
		binary.NativeEndian.PutUint64(old[:], p.Operand)
		w.Scatter(0, old[:])
	case soft.IsRead(w.Op) && !atomic && p.Op != wire.AtomicAcknowledge && len(p.payload) == min(w.Len-off, r.Attr.MTU):
		w.Scatter(off, p.payload)
		r.carriedFull = r.carriedFull || len(p.payload) == r.Attr.MTU
	default:
		r.FailRequest(r.Head(), verbs.StatusBadResponse,
			fmt.Errorf("roce: %v answered %v with opcode %#02x and %d bytes", r.peer, w.Op, uint8(p.Op), len(p.payload)))
		return
	}
	r.oldest++
	if r.oldest == r.reads[0] {
		r.reads = slices.Delete(r.reads, 0, 1)
	}
	if r.oldest-w.PSN == w.Packets {
		r.Retire()
	}
	r.progress(1, now)
}

// progress notes that oldest has moved on by n.
func (r *requester) progress(n uint32, now time.Duration) {
	if r.Failure() != nil {
		return
	}
	if before(r.next, r.oldest) { // the originals arrived after all
		r.next, r.seq = r.oldest, r.Head()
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
	r.rtt.Answered(r.oldest, now, &r.control)
	// A window that is not being used has proved nothing, and does not grow.
	r.control.Delivered(int(n), float64(min(r.limit, 2*r.used)))
	if r.oldest == r.fresh {
		r.alarm.deadline = 0
		count(&r.nic.waiting, &r.waits, false)
	} else {
		r.alarm.set(now, r.timeout())
	}
	if max(r.seq, r.Head()) != r.Released() {
		r.Wake()
	} else if r.oldest == r.fresh {
		r.setBulk(false)
	}
}

func (r *requester) handleNAK(psn uint32, s wire.Syndrome, now time.Duration) {
	switch {
	case s == wire.NAKSequence:
		r.lost(now)
	case !s.IsRNR():
		r.refused(psn, s)
	case r.rnrWait:
	case r.rnrRetry != rnrForever && r.rnrs == r.rnrRetry:
		r.FailRequest(r.find(psn), verbs.StatusRNRRetryExceeded,
			fmt.Errorf("roce: %v has no Receive posted, after %d retries", r.peer, r.rnrs))
	default:
		r.waiting = waiting{rnrs: r.rnrs + 1, rnrWait: true}
		r.rewind(r.oldest)
		r.alarm.set(now, s.Delay())
	}
}

// refused fails the request that drew a fatal NAK.
func (r *requester) refused(psn uint32, s wire.Syndrome) {
	status, why := verbs.StatusRemoteOp, "it could not carry it out"
	switch s {
	case wire.NAKInvalid:
		status, why = verbs.StatusRemoteInvalid, "it is not valid there, or longer than the Receive"
	case wire.NAKAccess:
		status, why = verbs.StatusRemoteAccess, "the key, the range or the rights are wrong"
	}
	seq := r.find(psn)
	r.FailRequest(seq, status, fmt.Errorf("roce: %v refused %v: %s", r.peer, r.WQE(seq).Op, why))
}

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
func (r *requester) lost(now time.Duration) {
	p := &r.repair
	again := p.gaps > 0 && before(r.oldest, p.end)
	switch {
	case r.rnrWait:
	case r.sweep.active && r.sweep.reported != r.oldest:
		r.sweep.reported = r.oldest
	case r.sweep.active || !r.ownKind:
		r.goBack(now)
	case again && p.reported != r.oldest: // the repair has begun to arrive
		p.reported = r.oldest
	case r.next == r.oldest || (again && (before(p.next, p.end) || now-p.began < r.control.Smoothed())):
		// The packet is on its way, or about to be.
	case p.gaps == 0 || !before(r.oldest, p.until):
		r.control.Lost(now, r.inUse())
		p.gaps, p.until = 0, r.fresh
		r.startRepair(1, now)
	case again:
		r.control.Lost(now, r.inUse())
		r.startRepair(1, now)
	case r.gap.isOpen():
		r.startRepair(1, now)
	case p.gaps >= maxGaps || (p.gaps >= 2 && r.oldest-p.end < shortRun):
		r.startSweep()
	case r.oldest == p.end: // packets in a row were lost
		r.startRepair(min(shortRun, r.window()), now)
	default:
		r.startRepair(1, now)
	}
}

// startRepair makes n packets due again, from the oldest. Where responses to our
// Reads are missing, we know all the gaps, and it covers them all.
func (r *requester) startRepair(n int, now time.Duration) {
	p := &r.repair
	if r.gap.isOpen() {
		n = max(n, int(r.executed-r.oldest))
	}
	p.gaps++
	p.reported = r.oldest
	p.next, p.end = r.oldest, r.oldest+min(uint32(n), r.next-r.oldest)
	p.began, p.ahead, p.sent = now, r.next, 0
	r.pacer.Turn = max(r.pacer.Turn, now) // a queue has just overflowed, so no burst may follow
	r.rtt.Cancel()
	r.alarm.set(now, r.timeout())
	r.Wake()
}

func (r *requester) startSweep() {
	r.sweep = sweep{active: r.ownKind, until: r.fresh, reported: r.oldest}
	r.rewind(r.oldest)
}

// goBack sends everything again from the oldest packet, which was lost.
func (r *requester) goBack(now time.Duration) {
	if r.rnrWait || (r.wentBack != 0 && now-r.wentBack < r.control.Least()) {
		return // this news is older than the repeat
	}
	r.wentBack = now
	if r.gap.isOpen() && !r.ownKind {
		r.gap.drop(r.nic)
	}
	r.control.Lost(now, r.inUse())
	r.startSweep()
}

// rewind makes psn the next to be sent, if it has been sent and not answered.
func (r *requester) rewind(psn uint32) {
	if before(psn, r.oldest) {
		psn = r.oldest
	}
	if before(psn, r.next) {
		r.next, r.seq, r.repair = psn, r.find(psn), repair{}
		r.rtt.Cancel()
		r.Wake()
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
	if p.gaps == 0 || !r.control.LongPath() && !r.control.Contending() || !before(r.oldest, p.ahead) {
		return n
	}
	return max(int(r.next-p.ahead)+p.sent, n-(maxSpan-1)*window)
}

// addRepair adds the packets of the repair that are still to be sent, as far as
// the turn allows. The first does not wait for the pacer.
func (r *requester) addRepair(b *burst, t *turn) {
	p := &r.repair
	if before(p.next, r.oldest) {
		p.next = r.oldest
	}
	for before(p.next, p.end) && t.room > 0 {
		seq, end := r.find(p.next), p.next+1
		w := r.WQE(seq)
		isRead, executed := soft.IsRead(w.Op), before(p.next, r.executed)
		nextHeld, anyHeld := r.gap.heldFrom(p.next)
		if (anyHeld && nextHeld == p.next) || (executed && !isRead) {
			p.next++
			continue
		}
		if p.next != r.oldest && !r.paced(t) {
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
			r.addRead(b, w, p.next, end)
		} else {
			r.addData(b, seq, p.next, end == p.end || t.isLast())
		}
		t.use(int(end - p.next))
		p.sent += int(end - p.next)
		p.next = end
	}
}

// addProbe repeats the oldest and the newest packet in flight. Whatever was
// lost, the peer then answers with an ACK or a NAK that says where to go on. If
// the peer was only slow, little has been wasted.
func (r *requester) addProbe(b *burst) {
	r.probe = false
	if r.next == r.oldest {
		return
	}
	if w := r.WQE(r.Head()); soft.IsRead(w.Op) {
		r.addRead(b, w, r.oldest, r.reads[0])
	} else {
		r.addData(b, r.Head(), r.oldest, true)
	}
	if newest := r.next - 1; newest != r.oldest {
		if seq := r.find(newest); !soft.IsRead(r.WQE(seq).Op) {
			r.addData(b, seq, newest, true)
		}
	}
}

// timeOut acts on the alarm of an established connection.
func (r *requester) timeOut(now time.Duration) {
	switch {
	case r.rnrWait:
		r.rnrWait = false
	case r.next == r.oldest && r.pacer.Turn > now: // the pacer holds back all that is to be sent again
	case r.giveUp():
		return
	default:
		r.suspectLoss(now)
	}
	r.alarm.set(now, r.timeout())
	r.Wake()
}

// suspectLoss answers a timeout. Most come from a peer that is merely busy, so
// the window shrinks only where no NAK or gap would reveal a real loss.
func (r *requester) suspectLoss(now time.Duration) {
	r.wentBack = 0
	// A sweep's packets would have arrived by now, so the gaps that the peer reports next
	// are news. To go on ignoring them would mend one packet for each timeout.
	r.sweep.active = r.sweep.active && r.next == r.oldest
	switch {
	case r.backoff > 0:
		if r.control.Smoothed() == 0 { // the whole first window may be lost
			r.control.Lost(now, r.inUse())
		}
	case r.stalled && soft.IsRead(r.WQE(r.Head()).Op):
		// The last probe brought one Read's responses, and the next one's are
		// missing too.
		r.goBack(now)
		r.backoff, r.stalled = 1, false
		return
	case r.control.HidesGaps():
		r.control.TimedOut(now, r.inUse())
	}
	r.rtt.Probed()
	if r.retries > 2 { // an outage says nothing about round trips
		r.rtt.Cancel()
	}
	r.backoff++
	r.probe, r.stalled, r.stalledAt = true, true, r.next
}

// maxBackoff is the longest wait for an answer, in units of Config.ACKTimeout.
const maxBackoff = 16

// timeout is how long to wait for progress before the next probe.
func (r *requester) timeout() time.Duration {
	t, limit := r.rtt.Timeout(&r.control, r.cfg.ACKTimeout, int(r.nic.waiting.Load())), maxBackoff*r.cfg.ACKTimeout
	for i := 0; i < r.backoff && t < limit; i++ {
		t *= 2
	}
	return min(t, limit)
}

const (
	// inquireAfter is the timeout from which the peer is asked what is wrong.
	inquireAfter = 50 * time.Millisecond

	// narrowProof is how many such timeouts in a row, each with an answer to a
	// small packet, show that the path drops large ones.
	narrowProof = 6
)

// giveUp counts a timeout, and reports whether it has failed the queue pair.
func (r *requester) giveUp() bool {
	waited := r.timeout()
	if waited >= r.cfg.ACKTimeout {
		r.retries++
	}
	if waited >= min(inquireAfter, r.cfg.ACKTimeout) && r.backoff > 0 {
		r.inquire()
	}
	var cause error
	switch {
	// A full queue, too, may have room only for small packets. So a path that has
	// carried large ones gets all its retries.
	case r.smallOnly >= narrowProof && (!r.carriedFull || r.retries > r.cfg.RetryCount):
		cause = fmt.Errorf("roce: %w: %v stopped answering packets with %d bytes of data, but answers small ones: %w "+
			"for a link on the path, so raise that or lower the MTU", syscall.ETIMEDOUT, r.peer, r.oldestSize(), verbs.ErrMTU)
	case r.retries > r.cfg.RetryCount:
		r.peerGone = true
		cause = fmt.Errorf("roce: %w: %v stopped answering, through %d retries", syscall.ETIMEDOUT, r.peer, r.cfg.RetryCount)
	default:
		r.route.timedOut()
		return false
	}
	r.FailRequest(r.Head(), verbs.StatusRetryExceeded, cause)
	return true
}

// oldestSize returns how much data the oldest packet in flight has, or for a
// Read its response.
func (r *requester) oldestSize() int {
	_, length, off := r.locate(r.WQE(r.Head()), r.oldest)
	return min(length-off, r.Attr.MTU)
}

// inquire sends a small packet that changes nothing at a peer that is well.
func (r *requester) inquire() {
	if r.answered && r.inquired && r.oldestSize() > wire.MinMTU {
		r.smallOnly++
	} else {
		r.smallOnly = 0
	}
	r.answered, r.inquired = false, true
	if r.oldestSize() > wire.MinMTU {
		r.drawACK(r.oldest - 1)
	}
	r.silent()
}
