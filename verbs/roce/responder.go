package roce

import (
	"errors"
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/congestion"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A responder carries out the peer's requests, each once and in order.
type responder struct {
	*link

	expected uint32 // the next PSN
	msn      uint32

	// acked is the PSN that an ACK names: the last packet of a Send or Write
	// that was carried out. Naming a Read would let rxe complete it without data.
	acked uint32

	// canACK says that acked may be named. Once a Read has followed, the responses
	// acknowledge it. An ACK among or after them would make rxe forget that it is
	// inside a Read, and end the connection at the next response. This package
	// takes such an ACK, unless it is so old that the PSNs have wrapped.
	canACK bool

	// The Send or Write whose first packet has come and whose last has not, if any.
	message wire.Trait // Send, Write or 0
	placed  int
	addr    uint64
	key     uint32
	length  int

	answer   answer
	received bool // this batch has completed a Receive
	ackTwice bool // a second ACK is to tell the peer that its probe was needless
	holdACK  bool // the ACK waits briefly for other packets to leave with

	gap   gap
	heard time.Duration // when the last packet in sequence came
	rnrs  int           // RNR NAKs for expected

	notify   bool          // a CNP is due
	notified time.Duration // when the last one was

	responses
	rate    congestion.ResponseRate
	refusal *refusal
}

// An answer is the Acknowledge packet that is due. A later value replaces an
// earlier one, since a NAK also acknowledges all that precedes its PSN.
type answer uint8

const (
	answerNone answer = iota
	answerACK
	answerSequence
	answerRNR
)

// A refusal is a request that ends the connection, once those before it have
// been answered.
type refusal struct {
	psn      uint32
	syndrome wire.Syndrome
	receive  verbs.Status // for the oldest Receive, if it is to blame
	cause    error
}

// maxACKAge is how many PSNs may follow the last Send or Write before we stop
// acknowledging it. PSNs have 24 bits, so the peer would take a much older one for
// a new one. By then the responses to the Reads in between have acknowledged it.
const maxACKAge = 1 << 22

// The delay in an RNR NAK starts at 1.28 ms, and doubles up to 82 ms.
const firstRNRDelay, maxRNRDelay = 14, 26

var (
	errSequence = errors.New("a packet does not continue the message before it")
	errLength   = errors.New("a packet has the wrong length for its place in the message")
)

// start takes what the handshake has settled: the first PSN, and how many Reads the
// peer may have in flight. room is how many packets its socket is taken to hold.
func (s *responder) start(psn uint32, depth, room int) {
	s.expected, s.acked, s.canACK = psn, psn-1, true
	s.depth, s.rate = depth, congestion.NewResponseRate(room)
}

// checkGap reports a gap in the requests that has waited for patience, or a pause
// in mid-message that has lasted too long.
func (s *responder) checkGap(patience, now time.Duration) {
	if s.isDue(s.gap.deadline(patience), now) {
		s.reportGap()
	}
	if s.isDue(s.silenceDeadline(), now) {
		s.reportSilence(now)
	}
}

// missed notes a request that came and could not be used. No later packet may come
// to reveal the gap.
func (s *responder) missed(p *arrival) {
	if psn := wire.Near(s.expected, p.PSN); !before(psn, s.expected) {
		s.gap.saw(psn, p.at)
	}
}

// handle takes a request of the peer's.
func (s *responder) handle(p *arrival) {
	psn := wire.Near(s.expected, p.PSN)
	switch {
	case s.refusal != nil:
	case psn == s.expected:
		s.heard = p.at
		if s.execute(p) && s.gap.isOpen() {
			s.executeHeld(psn, p.at)
		}
	case before(s.expected, psn):
		s.Attr.OutOfOrder++
		s.gap.saw(psn, p.at)
		s.gap.hold(s.nic, p, psn, s.expected)
	case p.Op.Is(wire.Send | wire.Write):
		s.gap.duplicate(psn)
		s.ackTwice = s.ownKind && s.answer == answerACK
		s.answer = max(s.answer, answerACK)
	default:
		s.repeatResponse(psn, p)
	}
}

// reportGap makes a NAK due for the expected packet.
func (s *responder) reportGap() {
	s.answer, s.gap.reported = max(s.answer, answerSequence), true
	if !s.ownKind {
		s.gap.drop(s.nic)
	}
	s.Wake()
}

// executeHeld carries out the packets that came before the missing one at psn,
// which has just been carried out itself.
func (s *responder) executeHeld(psn uint32, now time.Duration) {
	g := &s.gap
	// Once a NAK has left, a peer that goes back sends all the dropped packets again.
	goingBack := g.discard && s.answer <= answerACK
	g.fill(psn)
	s.answer = answerACK
	g.expire(s.nic, now-s.holdTime(), s.expected)
	for h := g.take(s.nic, s.expected); h != nil; h = g.take(s.nic, s.expected) {
		if s.misfit(&h.arrival) != nil {
			// It may be a stray. If it is the peer's, it comes again and is refused then.
			s.nic.releaseHeld(h)
			break
		}
		ok := s.execute(&h.arrival)
		s.nic.releaseHeld(h)
		if !ok {
			return
		}
	}
	if !goingBack && g.highest-s.expected <= maxHeldAhead {
		g.reopen(now)
	}
}

// holdTime is how long a request is held: long enough for a few repairs. One that
// has waited longer is more likely a stray, and must not take the real one's place.
func (s *responder) holdTime() time.Duration {
	return 8*s.roundTrip() + 50*time.Millisecond
}

// misfit says why p cannot be the next packet, or returns nil.
func (s *responder) misfit(p *arrival) error {
	message, first := s.message, p.Op.Is(wire.First)
	if first != (message == 0) || (!first && !p.Op.Is(message)) {
		return errSequence
	}
	if n := len(p.payload); n > s.Attr.MTU || (!p.Op.Is(wire.Last) && n != s.Attr.MTU) {
		return errLength
	}
	return nil
}

// execute carries out the packet at the expected PSN, and reports whether it could.
func (s *responder) execute(p *arrival) bool {
	if err := s.misfit(p); err != nil {
		s.refuse(wire.NAKInvalid, err)
		return false
	}
	last := p.Op.Is(wire.Last)
	used := uint32(1)
	switch {
	case p.Op.Is(wire.Send | wire.Write):
		if !s.executeData(p) {
			return false
		}
		s.acked, s.canACK = s.expected, true
		if p.AckReq || last {
			s.answer = max(s.answer, answerACK)
		}
	default:
		if used = s.executeRead(p); used == 0 {
			return false
		}
		s.canACK = s.canACK && s.ownKind && s.expected+used-s.acked < maxACKAge
	}
	s.expected += used
	if last {
		s.msn++
		s.message, s.placed = 0, 0
	}
	s.rnrs = 0
	return true
}

// executeData places a packet of a Send or Write, and reports whether it could.
func (s *responder) executeData(p *arrival) bool {
	if p.Op == wire.SendOnly && s.ReceiveWhole(p.payload, false) != nil {
		s.received = true
		return true
	}
	room, posted := s.RecvRoom()
	if !posted && p.Op.Is(wire.Send|wire.ImmDt) {
		// After the delay, the peer sends everything again from this packet.
		s.gap.saw(s.expected, p.at)
		s.gap.drop(s.nic)
		s.answer, s.gap.reported = answerRNR, true
		s.rnrs = min(s.rnrs+1, maxRNRDelay)
		return false
	}
	if p.Op.Is(wire.Write) {
		return s.executeWrite(p)
	}
	if len(p.payload) > room-s.placed {
		s.postpone(&refusal{s.expected, wire.NAKInvalid, verbs.StatusLocalLength,
			fmt.Errorf("a Send is longer than the Receive of %d bytes", room)})
		return false
	}
	if p.Op.Is(wire.IETH) {
		if err := s.Invalidate(p.Imm); err != nil {
			s.refuse(wire.NAKAccess, fmt.Errorf("a Send With Invalidate of key %#x: %w", p.Imm, err))
			return false
		}
	}
	s.message = wire.Send
	s.FillRecv(s.placed, p.payload, p.Op.Is(wire.Last))
	s.placed += len(p.payload)
	if p.Op.Is(wire.Last) {
		s.deliver(p, verbs.OpRecv)
	}
	return true
}

func (s *responder) executeWrite(p *arrival) bool {
	var err error
	if p.Op.Is(wire.First) {
		if p.Len > soft.MaxMessage {
			s.refuse(wire.NAKInvalid, errLength)
			return false
		}
		s.addr, s.key, s.length = p.Addr, p.Key, int(p.Len)
		err = s.Check(s.key, s.addr, s.length, verbs.RemoteWrite)
	}
	if left := s.length - s.placed - len(p.payload); left < 0 || (left == 0) != p.Op.Is(wire.Last) {
		s.refuse(wire.NAKInvalid, errLength)
		return false
	}
	if err == nil {
		err = s.Place(s.key, s.addr+uint64(s.placed), p.payload)
	}
	if err != nil {
		s.refuse(wire.NAKAccess, fmt.Errorf("a Write of %d bytes to key %#x: %w", s.length, s.key, err))
		return false
	}
	s.message = wire.Write
	s.placed += len(p.payload)
	if p.Op.Is(wire.ImmDt) {
		s.deliver(p, verbs.OpRecvWriteImm)
	}
	return true
}

// deliver completes a Receive with the message that p ends.
func (s *responder) deliver(p *arrival, op verbs.Opcode) {
	s.received = true
	wc := s.Receive(s.placed)
	wc.Op = op
	switch {
	case p.Op.Is(wire.ImmDt):
		wc.Flags, wc.Imm = verbs.WithImm, p.Imm
	case p.Op.Is(wire.IETH):
		wc.Flags, wc.InvalidatedKey = verbs.WithInv, p.Imm
	}
}

// refuse ends the connection over the packet at the expected PSN.
func (s *responder) refuse(syndrome wire.Syndrome, cause error) {
	s.postpone(&refusal{psn: s.expected, syndrome: syndrome, cause: cause})
}

// postpone ends the connection as soon as the responses before r have been sent.
func (s *responder) postpone(r *refusal) {
	s.refusal = r
	s.refuseIfDue()
}

func (s *responder) refuseIfDue() {
	r := s.refusal
	if r == nil || s.pending() {
		return
	}
	if r.receive != verbs.StatusSuccess {
		s.FailRecv(r.receive)
	}
	s.Fail(fmt.Errorf("roce: refused a request from %v: %w", s.peer, r.cause))
}

// addAnswer adds the ACK or NAK that is due. It never overtakes a response.
func (s *responder) addAnswer(b *burst) {
	if s.answer == answerNone || s.pending() || (s.holdACK && len(b.marks) == 0) {
		return
	}
	p := s.acknowledgement(s.acked, wire.ACK)
	switch s.answer {
	case answerSequence:
		p.PSN, p.Syndrome = s.expected, wire.NAKSequence
	case answerRNR:
		p.PSN, p.Syndrome = s.expected, wire.RNR|wire.Syndrome(min(firstRNRDelay+2*(s.rnrs-1), maxRNRDelay))
	}
	if s.answer != answerACK || s.canACK {
		b.add(&p, 0)
		if s.ackTwice && s.answer == answerACK {
			b.add(&p, 0)
		}
	}
	s.answer, s.holdACK, s.ackTwice = answerNone, false, false
}

func (s *responder) acknowledgement(psn uint32, syndrome wire.Syndrome) wire.Packet {
	return wire.Packet{Op: wire.Acknowledge, QPN: s.peerQPN, PSN: psn, Syndrome: syndrome, MSN: s.msn}
}

// lastWord returns the ACK or NAK to send as the connection ends, so that the peer
// learns which of its requests were carried out.
func (s *responder) lastWord() (p wire.Packet, ok bool) {
	if s.refusal != nil {
		return s.acknowledgement(s.refusal.psn, s.refusal.syndrome), true
	}
	return s.acknowledgement(s.acked, wire.ACK), s.canACK && s.heard != 0
}

// A response answers a Read or an atomic. It is kept after it has been sent,
// since the peer may ask again.
type response struct {
	psn, msn uint32
	packets  uint32
	first    uint32 // the packet from which the peer last asked for it
	next     uint32 // the packet to send next
	end      uint32 // the packet after those that the peer last asked for
	sent     uint32 // how many have been sent at least once

	refused int // how often it was due again after its key had been invalidated

	atomic bool
	old    uint64 // an atomic's result

	key    uint32
	addr   uint64
	length int
}

// responses are the latest of a responder, as many as the peer may have in
// flight. They are numbered from the first ever.
type responses struct {
	ring   []response // grows to depth, which is a power of two or 0
	depth  int
	count  uint64
	cursor uint64 // those before it have nothing to send
}

func (s *responses) at(i uint64) *response { return &s.ring[i&uint64(s.depth-1)] }

// pending reports whether any has packets to send, and moves cursor to it.
func (s *responses) pending() bool {
	for ; s.cursor != s.count; s.cursor++ {
		if r := s.at(s.cursor); r.next != r.packets {
			return true
		}
	}
	return false
}

// holding returns the response that psn lies in, and its number. It looks from
// the newest, since an old one may have the same PSNs from before they wrapped.
func (s *responses) holding(psn uint32) (*response, uint64) {
	for age := range uint64(len(s.ring)) {
		i := s.count - 1 - age
		if r := s.at(i); psn-r.psn < r.packets {
			return r, i
		}
	}
	return nil, 0
}

// hasRoom reports whether the peer may send another Read or atomic. That takes
// the place of the oldest response. If some of that has never been sent, the
// peer still has it in flight, and so is exceeding the agreed depth.
func (s *responses) hasRoom() bool {
	return len(s.ring) < s.depth || (s.depth > 0 && s.at(s.count).sent == s.at(s.count).packets)
}

func (s *responses) push(r response) {
	if len(s.ring) < s.depth {
		s.ring = append(s.ring, r)
	} else {
		*s.at(s.count) = r
	}
	s.count++
	s.cursor = max(s.cursor, s.count-uint64(len(s.ring)))
}

var (
	errReadDepth = errors.New("more Reads and atomics at once than were agreed")
	errAlignment = errors.New("an atomic's address is not aligned to 8")
)

// executeRead queues the response to a Read or an atomic, and returns the
// number of PSNs that it takes, or 0 if it is refused.
func (s *responder) executeRead(p *arrival) uint32 {
	r := response{psn: s.expected, msn: s.msn + 1, packets: 1, atomic: p.Op != wire.ReadRequest, key: p.Key, addr: p.Addr}
	var err error
	switch {
	case !s.hasRoom():
		err = errReadDepth
	case r.atomic && p.Addr%8 != 0:
		err = errAlignment
	case !r.atomic && p.Len > soft.MaxMessage:
		err = errLength
	}
	if err != nil {
		s.refuse(wire.NAKInvalid, err)
		return 0
	}
	switch p.Op {
	case wire.ReadRequest:
		r.length, r.packets = int(p.Len), s.packets(int(p.Len))
		err = s.Check(p.Key, p.Addr, r.length, verbs.RemoteRead)
	case wire.CompareSwap:
		r.old, err = s.Atomic(verbs.OpCompareSwap, p.Key, p.Addr, p.Compare, p.Operand)
	default:
		r.old, err = s.Atomic(verbs.OpFetchAdd, p.Key, p.Addr, 0, p.Operand)
	}
	if err != nil {
		s.refuse(wire.NAKAccess, r.explain(err))
		return 0
	}
	r.end = r.packets
	s.push(r)
	s.Wake()
	return r.packets
}

func (r *response) explain(err error) error {
	if r.atomic {
		return fmt.Errorf("an atomic on key %#x: %w", r.key, err)
	}
	return fmt.Errorf("a Read of %d bytes from key %#x: %w", r.length, r.key, err)
}

// repeatResponse answers a repeated Read, which may start part-way, or atomic.
func (s *responder) repeatResponse(psn uint32, p *arrival) {
	r, i := s.holding(psn)
	if r == nil {
		return
	}
	if psn-r.psn >= r.sent { // it has yet to be sent for the first time
		if s.ownKind { // the ACK tells the peer that its probe was needless
			s.answer = max(s.answer, answerACK)
		}
		return
	}
	first, end := psn-r.psn, r.packets
	if s.ownKind && p.Op == wire.ReadRequest && p.Len <= soft.MaxMessage { // it may lack only a part
		end = min(first+s.packets(int(p.Len)), r.packets)
		if r.next < r.sent { // and has just asked for another
			first, end = min(first, r.next), max(end, r.end)
		}
	}
	r.first, r.next, r.end = first, first, end
	s.cursor = min(s.cursor, i)
	s.rate.Repeated(p.at)
	s.Wake()
}

// takeBackResponse makes a packet due again for which the socket had no room.
func (s *responder) takeBackResponse(m mark) {
	if m.op == wire.Acknowledge {
		s.answer = max(s.answer, answerACK) // a lost NAK is made up for by the peer's probe
	} else if r, i := s.holding(m.psn); r != nil {
		r.next = max(r.first, min(r.next, m.psn-r.psn))
		s.cursor = min(s.cursor, i)
	}
}

var responseOpcodes = [4]wire.Opcode{
	wire.ReadResponseMiddle, wire.ReadResponseFirst, wire.ReadResponseLast, wire.ReadResponseOnly,
}

// addResponses adds as many packets as the pacer and the burst have room for.
func (s *responder) addResponses(b *burst) {
	if !s.pending() {
		return
	}
	room := burstPackets
	if !s.ownKind {
		now := s.nic.now()
		room = min(room, s.rate.Allowance(now))
		if room == 0 {
			s.reminder.setBy(now, s.rate.Turn())
		}
	}
	n := 0
	for ; n < room && s.pending(); n++ {
		s.addResponse(b, s.at(s.cursor))
	}
	if !s.ownKind {
		s.rate.Sent(n)
	}
}

func (s *responder) addResponse(b *burst, r *response) {
	p := wire.Packet{Op: wire.AtomicAcknowledge, QPN: s.peerQPN, PSN: r.psn + r.next, Syndrome: wire.ACK, MSN: r.msn, Operand: r.old}
	var data []byte
	if !r.atomic {
		off := int(r.next) * s.Attr.MTU
		var err error
		if data, err = s.Source(r.key, r.addr+uint64(off), min(r.length-off, s.Attr.MTU)); err != nil {
			s.revoked(b, r, err)
			return
		}
		p.Op = responseOpcodes[position(r.next == r.first, r.next+1 == r.end)]
		if s.evens(r.length) {
			p.Op = wire.ReadResponseOnly
		}
	}
	b.add(&p, len(data), data)
	r.next++
	if r.next > r.sent {
		r.sent = r.next
	} else {
		s.Attr.Retransmits++
	}
	if r.next == r.end { // go on with whatever has never been sent
		r.next, r.end = r.sent, r.packets
	}
}

// insistence is how many repeats of a Read show that the peer lacks its responses.
const insistence = 3

// revoked abandons a Read whose key has been invalidated since it came.
func (s *responder) revoked(b *burst, r *response, err error) {
	psn := r.psn + r.next
	r.next = r.packets
	if r.sent == r.packets {
		// This may be a stray copy of a Read that completed long ago. Only the
		// peer knows: it ignores the NAK if so, and hangs up if not.
		//
		// But rxe takes any NAK for one about the Read that it is inside. So while
		// there is a later Read, another implementation must first insist.
		r.refused++
		if s.ownKind || r == s.at(s.count-1) || r.refused >= insistence {
			nak := s.acknowledgement(psn, wire.NAKAccess)
			b.add(&nak, 0)
		}
		return
	}
	s.cursor = s.count
	s.refusal = &refusal{psn: psn, syndrome: wire.NAKAccess, cause: r.explain(err)}
}

// minSilence is the shortest pause in mid-message that is taken for a loss.
// A needless NAK makes the peer send much again, so it is not shorter.
const minSilence = 4 * time.Millisecond

// silenceDeadline returns when the pause in the peer's message will have lasted
// too long, or 0. A NIC asks for few ACKs and has no probe, so if the end of its
// burst is lost it waits a whole ACK timeout. This package's requester probes.
func (s *responder) silenceDeadline() time.Duration {
	if s.message == 0 || s.ownKind || s.gap.isOpen() {
		return 0
	}
	// A peer that pauses by itself draws needless NAKs, and their duplicates
	// raise the gap's tolerance.
	rtt := s.roundTrip()
	return s.heard + (minSilence+2*rtt)*time.Duration(1+s.gap.tolerance)
}

// reportSilence sends a NAK for the packet that should have come next.
func (s *responder) reportSilence(now time.Duration) {
	if late := now - s.silenceDeadline(); late > minSilence/2 {
		// This process did not run, and the packets may be waiting in the socket.
		s.heard += late + minSilence/2
		s.reminder.setBy(now, s.silenceDeadline())
		return
	}
	s.gap.saw(s.expected, now)
	s.reportGap()
}

// cnpInterval is the least time between a queue pair's CNPs, as in DCQCN.
const cnpInterval = 50 * time.Microsecond

// marked makes a CNP due, unless one was just now.
func (s *responder) marked(now time.Duration) {
	if now-s.notified >= cnpInterval {
		s.notify, s.notified = true, now
		s.Wake()
	}
}

// addCNP adds the CNP that is due. It goes ahead of the ACK of the marked packet.
func (s *responder) addCNP(b *burst) {
	if s.notify {
		s.notify = false
		b.add(&wire.Packet{Op: wire.CNP, QPN: s.peerQPN}, 0)
	}
}
