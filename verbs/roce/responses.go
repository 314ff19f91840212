package roce

import (
	"errors"
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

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
func (q *qp) executeRead(p *arrival) uint32 {
	s := &q.resp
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
		q.refuse(wire.NAKInvalid, err)
		return 0
	}
	switch p.Op {
	case wire.ReadRequest:
		r.length, r.packets = int(p.Len), q.packets(int(p.Len))
		err = q.Check(p.Key, p.Addr, r.length, verbs.RemoteRead)
	case wire.CompareSwap:
		r.old, err = q.Atomic(verbs.OpCompareSwap, p.Key, p.Addr, p.Compare, p.Operand)
	default:
		r.old, err = q.Atomic(verbs.OpFetchAdd, p.Key, p.Addr, 0, p.Operand)
	}
	if err != nil {
		q.refuse(wire.NAKAccess, r.explain(err))
		return 0
	}
	r.end = r.packets
	s.push(r)
	q.Wake()
	return r.packets
}

func (r *response) explain(err error) error {
	if r.atomic {
		return fmt.Errorf("an atomic on key %#x: %w", r.key, err)
	}
	return fmt.Errorf("a Read of %d bytes from key %#x: %w", r.length, r.key, err)
}

// repeatResponse answers a repeated Read, which may start part-way, or atomic.
func (q *qp) repeatResponse(psn uint32, p *arrival) {
	s := &q.resp
	r, i := s.holding(psn)
	if r == nil {
		return
	}
	if psn-r.psn >= r.sent { // it has yet to be sent for the first time
		if q.ownKind { // the ACK tells the peer that its probe was needless
			s.answer = max(s.answer, answerACK)
		}
		return
	}
	first, end := psn-r.psn, r.packets
	if q.ownKind && p.Op == wire.ReadRequest && p.Len <= soft.MaxMessage { // it may lack only a part
		end = min(first+q.packets(int(p.Len)), r.packets)
		if r.next < r.sent { // and has just asked for another
			first, end = min(first, r.next), max(end, r.end)
		}
	}
	r.first, r.next, r.end = first, first, end
	s.cursor = min(s.cursor, i)
	s.rate.slow(p.at, repeatQuiet)
	q.Wake()
}

// takeBackResponse makes a packet due again for which the socket had no room.
func (q *qp) takeBackResponse(m mark) {
	s := &q.resp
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
func (q *qp) addResponses(b *burst) {
	s := &q.resp
	if !s.pending() {
		return
	}
	room := burstPackets
	if !q.ownKind {
		now := q.nic.now()
		room = min(room, s.rate.allowance(now))
		if room == 0 {
			q.reminder.setBy(now, s.rate.turn)
		}
	}
	n := 0
	for ; n < room && s.pending(); n++ {
		q.addResponse(b, s.at(s.cursor))
	}
	if !q.ownKind {
		s.rate.sent(n)
	}
}

func (q *qp) addResponse(b *burst, r *response) {
	p := wire.Packet{Op: wire.AtomicAcknowledge, QPN: q.peerQPN, PSN: r.psn + r.next, Syndrome: wire.ACK, MSN: r.msn, Operand: r.old}
	var data []byte
	if !r.atomic {
		off := int(r.next) * q.Attr.MTU
		var err error
		if data, err = q.Source(r.key, r.addr+uint64(off), min(r.length-off, q.Attr.MTU)); err != nil {
			q.revoked(b, r, err)
			return
		}
		p.Op = responseOpcodes[position(r.next == r.first, r.next+1 == r.end)]
	}
	b.add(&p, len(data), data)
	r.next++
	if r.next > r.sent {
		r.sent = r.next
	} else {
		q.Attr.Retransmits++
	}
	if r.next == r.end { // go on with whatever has never been sent
		r.next, r.end = r.sent, r.packets
	}
}

// insistence is how many repeats of a Read show that the peer lacks its responses.
const insistence = 3

// revoked abandons a Read whose key has been invalidated since it came.
func (q *qp) revoked(b *burst, r *response, err error) {
	s := &q.resp
	psn := r.psn + r.next
	r.next = r.packets
	if r.sent == r.packets {
		// This may be a stray copy of a Read that completed long ago. Only the
		// peer knows: it ignores the NAK if so, and hangs up if not.
		//
		// But rxe takes any NAK for one about the Read that it is inside. So while
		// there is a later Read, another implementation must first insist.
		r.refused++
		if q.ownKind || r == s.at(s.count-1) || r.refused >= insistence {
			nak := q.acknowledgement(psn, wire.NAKAccess)
			b.add(&nak, 0)
		}
		return
	}
	s.cursor = s.count
	s.refusal = &refusal{psn: psn, syndrome: wire.NAKAccess, cause: r.explain(err)}
}
