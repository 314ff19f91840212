package roce

import (
	"errors"
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A responder carries out the peer's requests, each once and in order.
type responder struct {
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
	rate    responseRate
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

func (q *qp) handleRequest(p *arrival) {
	s := &q.resp
	psn := wire.Near(s.expected, p.PSN)
	switch {
	case s.refusal != nil:
	case psn == s.expected:
		s.heard = p.at
		if q.execute(p) && s.gap.isOpen() {
			q.executeHeld(psn, p.at)
		}
	case before(s.expected, psn):
		q.Attr.OutOfOrder++
		s.gap.saw(psn, p.at)
		s.gap.hold(q.nic, p, psn, s.expected)
	case p.Op.Is(wire.Send | wire.Write):
		s.gap.duplicate(psn)
		s.ackTwice = q.ownKind && s.answer == answerACK
		s.answer = max(s.answer, answerACK)
	default:
		q.repeatResponse(psn, p)
	}
}

// reportGap makes a NAK due for the expected packet.
func (q *qp) reportGap() {
	s := &q.resp
	s.answer, s.gap.reported = max(s.answer, answerSequence), true
	if !q.ownKind {
		s.gap.drop(q.nic)
	}
	q.Wake()
}

// executeHeld carries out the packets that came before the missing one at psn,
// which has just been carried out itself.
func (q *qp) executeHeld(psn uint32, now time.Duration) {
	s, g := &q.resp, &q.resp.gap
	// Once a NAK has left, a peer that goes back sends all the dropped packets again.
	goingBack := g.discard && s.answer <= answerACK
	g.fill(psn)
	s.answer = answerACK
	g.expire(q.nic, now-q.holdTime(), s.expected)
	for h := g.take(q.nic, s.expected); h != nil; h = g.take(q.nic, s.expected) {
		if q.misfit(&h.arrival) != nil {
			// It may be a stray. If it is the peer's, it comes again and is refused then.
			q.nic.releaseHeld(h)
			break
		}
		ok := q.execute(&h.arrival)
		q.nic.releaseHeld(h)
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
func (q *qp) holdTime() time.Duration {
	return 8*max(q.cm.roundTrip, q.req.rtt.mean) + 50*time.Millisecond
}

// misfit says why p cannot be the next packet, or returns nil.
func (q *qp) misfit(p *arrival) error {
	message, first := q.resp.message, p.Op.Is(wire.First)
	if first != (message == 0) || (!first && !p.Op.Is(message)) {
		return errSequence
	}
	if n := len(p.payload); n > q.Attr.MTU || (!p.Op.Is(wire.Last) && n != q.Attr.MTU) {
		return errLength
	}
	return nil
}

// execute carries out the packet at the expected PSN, and reports whether it could.
func (q *qp) execute(p *arrival) bool {
	s := &q.resp
	if err := q.misfit(p); err != nil {
		q.refuse(wire.NAKInvalid, err)
		return false
	}
	last := p.Op.Is(wire.Last)
	used := uint32(1)
	switch {
	case p.Op.Is(wire.Send | wire.Write):
		if !q.executeData(p) {
			return false
		}
		s.acked, s.canACK = s.expected, true
		if p.AckReq || last {
			s.answer = max(s.answer, answerACK)
		}
	default:
		if used = q.executeRead(p); used == 0 {
			return false
		}
		s.canACK = s.canACK && q.ownKind && s.expected+used-s.acked < maxACKAge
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
func (q *qp) executeData(p *arrival) bool {
	s := &q.resp
	room, posted := q.RecvRoom()
	if !posted && p.Op.Is(wire.Send|wire.ImmDt) {
		// After the delay, the peer sends everything again from this packet.
		s.gap.saw(s.expected, p.at)
		s.gap.drop(q.nic)
		s.answer, s.gap.reported = answerRNR, true
		s.rnrs = min(s.rnrs+1, maxRNRDelay)
		return false
	}
	if p.Op.Is(wire.Write) {
		return q.executeWrite(p)
	}
	if len(p.payload) > room-s.placed {
		q.postpone(&refusal{s.expected, wire.NAKInvalid, verbs.StatusLocalLength,
			fmt.Errorf("a Send is longer than the Receive of %d bytes", room)})
		return false
	}
	if p.Op.Is(wire.IETH) {
		if err := q.Invalidate(p.Imm); err != nil {
			q.refuse(wire.NAKAccess, fmt.Errorf("a Send With Invalidate of key %#x: %w", p.Imm, err))
			return false
		}
	}
	s.message = wire.Send
	q.FillRecv(s.placed, p.payload, p.Op.Is(wire.Last))
	s.placed += len(p.payload)
	if p.Op.Is(wire.Last) {
		q.deliver(p, verbs.OpRecv)
	}
	return true
}

func (q *qp) executeWrite(p *arrival) bool {
	s := &q.resp
	var err error
	if p.Op.Is(wire.First) {
		if p.Len > soft.MaxMessage {
			q.refuse(wire.NAKInvalid, errLength)
			return false
		}
		s.addr, s.key, s.length = p.Addr, p.Key, int(p.Len)
		err = q.Check(s.key, s.addr, s.length, verbs.RemoteWrite)
	}
	if left := s.length - s.placed - len(p.payload); left < 0 || (left == 0) != p.Op.Is(wire.Last) {
		q.refuse(wire.NAKInvalid, errLength)
		return false
	}
	if err == nil {
		err = q.Place(s.key, s.addr+uint64(s.placed), p.payload)
	}
	if err != nil {
		q.refuse(wire.NAKAccess, fmt.Errorf("a Write of %d bytes to key %#x: %w", s.length, s.key, err))
		return false
	}
	s.message = wire.Write
	s.placed += len(p.payload)
	if p.Op.Is(wire.ImmDt) {
		q.deliver(p, verbs.OpRecvWriteImm)
	}
	return true
}

// deliver completes a Receive with the message that p ends.
func (q *qp) deliver(p *arrival, op verbs.Opcode) {
	q.resp.received = true
	wc := q.Receive(q.resp.placed)
	wc.Op = op
	switch {
	case p.Op.Is(wire.ImmDt):
		wc.Flags, wc.Imm = verbs.WithImm, p.Imm
	case p.Op.Is(wire.IETH):
		wc.Flags, wc.InvalidatedKey = verbs.WithInv, p.Imm
	}
}

// refuse ends the connection over the packet at the expected PSN.
func (q *qp) refuse(s wire.Syndrome, cause error) {
	q.postpone(&refusal{psn: q.resp.expected, syndrome: s, cause: cause})
}

// postpone ends the connection as soon as the responses before r have been sent.
func (q *qp) postpone(r *refusal) {
	q.resp.refusal = r
	q.refuseIfDue()
}

func (q *qp) refuseIfDue() {
	r := q.resp.refusal
	if r == nil || q.resp.pending() {
		return
	}
	if r.receive != verbs.StatusSuccess {
		q.FailRecv(r.receive)
	}
	q.Fail(fmt.Errorf("roce: refused a request from %v: %w", q.peer, r.cause))
}

// addAnswer adds the ACK or NAK that is due. It never overtakes a response.
func (q *qp) addAnswer(b *burst) {
	s := &q.resp
	if s.answer == answerNone || s.pending() || (s.holdACK && len(b.marks) == 0) {
		return
	}
	p := q.acknowledgement(s.acked, wire.ACK)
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

func (q *qp) acknowledgement(psn uint32, s wire.Syndrome) wire.Packet {
	return wire.Packet{Op: wire.Acknowledge, QPN: q.peerQPN, PSN: psn, Syndrome: s, MSN: q.resp.msn}
}

// lastWord returns the ACK or NAK to send as the connection ends, so that the peer
// learns which of its requests were carried out.
func (q *qp) lastWord() (p wire.Packet, ok bool) {
	s := &q.resp
	if s.refusal != nil {
		return q.acknowledgement(s.refusal.psn, s.refusal.syndrome), true
	}
	return q.acknowledgement(s.acked, wire.ACK), s.canACK && s.heard != 0
}
