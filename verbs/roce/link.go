package roce

import (
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/congestion"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A base is what both kinds of queue pair have. Mu guards all that changes,
// here and in the types that embed it.
type base struct {
	soft.QP
	cfg     *Config
	nic     *nic
	qpn     uint32
	inBatch bool
	closed  sync.Once
}

func (q *base) init(p *Provider, n *nic, w soft.Wire, cfg verbs.QPConfig, ops verbs.OpSet) {
	q.Init(p, w, cfg, ops)
	q.cfg, q.nic = &p.cfg, n
}

// beginBatch begins the reader's batch on this queue pair, unless an earlier
// packet has. It reports whether it did.
func (q *base) beginBatch() bool {
	if q.inBatch {
		return false
	}
	q.inBatch = true
	q.BeginBatch()
	return true
}

// Info implements verbs.QP.
func (q *base) Info() verbs.Info {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	if q.Failure() == nil {
		q.countDrops()
	}
	return q.Attr
}

// countDrops takes on the socket's drops that no queue pair has counted yet.
func (q *base) countDrops() {
	n := q.nic
	n.mu.Lock()
	defer n.mu.Unlock()
	drops := n.socket.Drops()
	q.Attr.SocketDrops += uint64(drops - n.drops)
	n.drops = drops
}

// WaitWritable implements soft.Wire.
func (q *base) WaitWritable() { q.nic.socket.WaitWritable() }

// Close implements verbs.QP.
func (q *base) Close() error {
	q.Drain()
	q.closed.Do(q.nic.release)
	return nil
}

// flush writes b with Mu dropped, and returns the packets that were not sent.
// tooBig says that the path cannot carry the first of them.
func (q *base) flush(b *burst) (unsent []mark, progress soft.Progress, tooBig bool) {
	q.Pin()
	unsent, err := b.write(q.nic.socket)
	q.Unpin()
	if errors.Is(err, packetio.ErrFull) {
		return unsent, soft.Blocked, false
	}
	return unsent, soft.More, errors.Is(err, packetio.ErrTooBig)
}

// A link is what the requester and the responder of a connection share. Neither
// knows of the other, or of the connection manager.
type link struct {
	base
	peer         netip.Addr // never changes
	peerQPN      uint32
	ownKind      bool // the peer runs this package
	trafficClass uint8
	route        route

	rtt       congestion.RTT
	handshake time.Duration // from the last repeat of our REQ or REP to its answer

	// alarm is the connection manager's, except while the connection is
	// established: then it is the requester's.
	alarm alarm

	// reminder rings when a pacer allows more, or a gap has waited long enough.
	reminder alarm
}

// maxEvened is the longest Write or Read that is sent as packets with equal headers.
const maxEvened = 64 << 10

// evens reports whether each packet of a Write or of a Read's response, of n bytes
// in all, goes as if it were a whole one.
//
// Otherwise the first and the last have longer headers than those between. That
// breaks the runs of equal packets which the kernel takes as one message, and a few
// packets then cost as much as many. Only this package is known to take such responses.
func (l *link) evens(n int) bool { return l.ownKind && n <= maxEvened }

// roundTrip errs on the long side, since the handshake may include the peer's own work.
func (l *link) roundTrip() time.Duration { return max(l.handshake, l.rtt.Mean()) }

// newBurst returns an empty burst to the peer, to be given to freeBurst.
func (l *link) newBurst() *burst {
	b := l.nic.newBurst(l.peer, l.trafficClass, !l.cfg.NoGSO)
	b.TrafficClass |= packetio.ECNCapable
	b.setSourcePort(l.route.port())
	return b
}

// sendOne sends a packet with no data at once. If the socket has no room, it is lost.
func (l *link) sendOne(p *wire.Packet) {
	b := l.newBurst()
	b.add(p, 0)
	_, _ = b.write(l.nic.socket)
	l.nic.freeBurst(b)
}

// drawACK sends a Write with a PSN that has been used. It is not carried out, but is acknowledged.
func (l *link) drawACK(used uint32) {
	l.sendOne(&wire.Packet{Op: wire.WriteOnly, QPN: l.peerQPN, PSN: used, AckReq: true})
}

// packets is the number of PSNs that a message of n bytes takes.
func (l *link) packets(n int) uint32 {
	if n <= l.Attr.MTU {
		return 1
	}
	return uint32(n-1)/uint32(l.Attr.MTU) + 1
}

// isDue reports whether deadline has come. If it is still to come, the reminder
// is set to ring by then. A deadline of 0 never comes.
func (l *link) isDue(deadline, now time.Duration) bool {
	if deadline > now {
		l.reminder.setBy(now, deadline)
	}
	return deadline != 0 && deadline <= now
}

// before orders PSNs.
func before(a, b uint32) bool { return int32(a-b) < 0 }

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
