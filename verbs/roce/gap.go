package roce

import (
	"slices"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/congestion"
)

// A gap is a packet that is missing from a sequence of PSNs, with the packets
// that have come after it. A responder has one for requests, and a requester one
// for responses. The zero value is a sequence with nothing missing.
//
// The missing packet may only be late. But waiting for it delays the repair of
// each real loss, so a gap is reported at once until the path is seen to reorder.
type gap struct {
	opened    time.Duration // when the first packet came after it; 0 if none is missing
	behind    int           // how many have come after it
	latest    uint32        // the PSN of the last of those
	highest   uint32        // and the highest of their PSNs
	highestAt time.Duration // when that came
	reported  bool          // the peer has been asked to send it again

	held    []*heldPacket // copies of the packets after it, in order of PSN
	discard bool          // the peer will send all of those again, so none is held

	tolerance int    // how many packets may come after a gap before it is reported
	reports   int    // gaps reported since the path last reordered
	doubted   uint32 // the PSN that filled the last reported gap, if doubting
	doubting  bool
}

const (
	minTolerance, maxTolerance = 3, 24

	// forgetReordering is how many reports it takes to set the tolerance back to 0.
	forgetReordering = 16

	// maxHeldBytes bounds the held packets of all the queue pairs on a NIC, and
	// maxHeldAhead how far after its gap a held packet may lie.
	maxHeldBytes = 16 << 20
	maxHeldAhead = maxSpan * congestion.MaxWindow
)

// A heldPacket is a copy of an arrival.
type heldPacket struct {
	arrival
	psn uint32 // widened to 32 bits
}

var heldPackets = sync.Pool{New: func() any { return new(heldPacket) }}

// cost is about how much memory h takes.
func (h *heldPacket) cost() int64 { return int64(cap(h.payload)) + 160 }

func (n *nic) releaseHeld(h *heldPacket) {
	n.heldBytes.Add(-h.cost())
	heldPackets.Put(h)
}

func (g *gap) isOpen() bool { return g.opened != 0 }

// saw notes a packet that has come after the missing one.
func (g *gap) saw(psn uint32, now time.Duration) {
	switch {
	case !g.isOpen():
		g.opened, g.highest, g.highestAt = now, psn, now
	case g.reported && !before(g.latest, psn):
		// The PSNs have stopped rising. The peer has sent packets again, and
		// the missing one was lost once more.
		g.reported, g.behind = false, maxTolerance
	}
	if before(g.highest, psn) {
		g.highest, g.highestAt = psn, now
	}
	g.latest = psn
	g.behind++
}

// hold keeps a copy of p, which lies after the missing PSN, if there is room.
func (g *gap) hold(n *nic, p *arrival, psn, missing uint32) {
	if g.discard || psn-missing > maxHeldAhead || n.heldBytes.Load() > maxHeldBytes {
		return
	}
	i, found := g.search(psn)
	if found { // the newer copy is the one to trust, and has longer to live
		n.releaseHeld(g.held[i])
		g.held = slices.Delete(g.held, i, i+1)
	}
	h := heldPackets.Get().(*heldPacket)
	payload := append(h.payload[:0], p.payload...)
	h.arrival, h.psn = *p, psn
	h.payload = payload
	n.heldBytes.Add(h.cost())
	g.held = slices.Insert(g.held, i, h)
}

func (g *gap) search(psn uint32) (i int, found bool) {
	return slices.BinarySearchFunc(g.held, psn, func(h *heldPacket, psn uint32) int { return int(int32(h.psn - psn)) })
}

// heldFrom returns the first PSN that is held, from psn on.
func (g *gap) heldFrom(psn uint32) (first uint32, ok bool) {
	if i, _ := g.search(psn); i < len(g.held) {
		return g.held[i].psn, true
	}
	return 0, false
}

// expire forgets what came after the gap before the given time.
func (g *gap) expire(n *nic, since time.Duration, expected uint32) {
	g.held = slices.DeleteFunc(g.held, func(h *heldPacket) bool {
		old := h.at < since
		if old {
			n.releaseHeld(h)
		}
		return old
	})
	if g.highestAt < since {
		g.highest = expected - 1
		if len(g.held) > 0 {
			g.highest = g.held[len(g.held)-1].psn
		}
	}
}

// take removes the held packet at psn and returns it, or else nil. It drops
// those before psn. The caller gives the packet to releaseHeld.
func (g *gap) take(n *nic, psn uint32) *heldPacket {
	for len(g.held) > 0 && !before(psn, g.held[0].psn) {
		h := g.held[0]
		g.held[0], g.held = nil, g.held[1:]
		if h.psn == psn {
			return h
		}
		n.releaseHeld(h)
	}
	return nil
}

// drop releases the held packets, and holds none until the gap is filled.
func (g *gap) drop(n *nic) {
	for _, h := range g.held {
		n.releaseHeld(h)
	}
	g.held, g.discard = nil, true
}

// deadline returns when the gap must be reported, or 0 if there is no need. A
// late packet is waited for as long as patience.
func (g *gap) deadline(patience time.Duration) time.Duration {
	switch {
	case !g.isOpen() || g.reported:
		return 0
	case g.behind > g.tolerance:
		return g.opened
	}
	return g.opened + patience
}

// fill notes that the missing packet, psn, has come.
func (g *gap) fill(psn uint32) {
	if g.reported {
		g.doubted, g.doubting = psn, true
		g.reports++
	} else {
		g.tolerance, g.reports = min(max(g.tolerance, minTolerance, g.behind), maxTolerance), 0
	}
	if g.reports == forgetReordering {
		g.tolerance = 0
	}
	g.opened, g.behind, g.reported, g.discard = 0, 0, false, false
}

// reopen notes that another packet is missing before those that have been seen.
func (g *gap) reopen(now time.Duration) {
	g.opened, g.behind = now, max(len(g.held), 1)
	if len(g.held) > 0 {
		g.opened = g.held[0].at
	}
}

// duplicate notes a packet that has come twice. If it is the one that was last
// reported missing, both the original and the repeat arrived: it was only late.
func (g *gap) duplicate(psn uint32) {
	if g.doubting && psn == g.doubted {
		g.tolerance, g.reports = min(max(2*g.tolerance, minTolerance), maxTolerance), 0
		g.doubting = false
	}
}
