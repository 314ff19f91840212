package rsocket

import (
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// inbound is the receiving half of a stream: the ring, and what the peer has
// been allowed to put into it. Positions count from the start of the stream.
type inbound struct {
	ring   []byte
	region verbs.Region

	consumed, arrived, granted uint64 // bytes

	// ends holds the position at which each unread message ends. Its length is
	// the number of credits.
	ends                []uint64
	head, tail, renewed uint64 // messages consumed, arrived, and consumed at the last credit update
}

func (in *inbound) buffered() int { return int(in.arrived - in.consumed) }

func (in *inbound) end(message uint64) *uint64 { return &in.ends[message%uint64(len(in.ends))] }

// arrive notes a message for n bytes that the peer has written.
func (in *inbound) arrive(n int) error {
	if room := in.granted - in.arrived; uint64(n) > room {
		return fmt.Errorf("the peer claims to have written %d bytes, where %d were on offer", n, room)
	}
	if in.tail-in.head == uint64(len(in.ends)) {
		return fmt.Errorf("the peer overran its %d credits", len(in.ends))
	}
	in.arrived += uint64(n)
	*in.end(in.tail) = in.arrived
	in.tail++
	in.retire() // an empty message is consumed at once
	return nil
}

func (in *inbound) read(p []byte) int {
	p = p[:min(len(p), in.buffered())]
	n := copy(p, in.ring[in.consumed%ringSize:])
	copy(p[n:], in.ring)
	in.consumed += uint64(len(p))
	in.retire()
	return len(p)
}

func (in *inbound) retire() {
	for in.head != in.tail && *in.end(in.head) <= in.consumed {
		in.head++
	}
}

// renew returns the credit update that is due, if one is. Whenever half the
// ring is free, the update offers it as a target, for the given turn.
func (in *inbound) renew() (m message, offer target, turn uint64, due bool) {
	const half = ringSize / 2
	if in.granted-in.consumed <= half {
		offer = target{in.region.Addr + in.granted%ringSize, in.region.Key, half}
		turn = in.granted / half
		in.granted += half
	} else if in.head-in.renewed < uint64(len(in.ends)/2) {
		return 0, offer, 0, false
	}
	in.renewed = in.head
	return opCredits | message(uint16(in.head)+uint16(len(in.ends))), offer, turn, true
}
