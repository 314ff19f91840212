package roce

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

const connectedOps verbs.OpSet = 1<<(verbs.OpLocalInv+1) - 1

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

// A qp is a reliably connected queue pair.
type qp struct {
	base
	peer         netip.Addr // never changes
	peerQPN      uint32
	ownKind      bool // the peer runs this package
	trafficClass uint8
	route        route
	idents       identTracker
	doubted      time.Duration // when the peer was last asked for a packet that shows its count

	cm   connection
	req  requester
	resp responder

	// alarm is the connection manager's, except while the connection is
	// established: then it is the requester's.
	alarm alarm

	// reminder rings when a pacer allows more, or a gap has waited long enough.
	reminder alarm
}

// newQP returns a queue pair on n. The caller has acquired n, and the queue
// pair's Close releases it.
func (p *Provider) newQP(n *nic, cfg verbs.QPConfig, port uint16, peer netip.AddrPort, mtu int) *qp {
	q := &qp{peer: peer.Addr(), trafficClass: p.cfg.TrafficClass}
	q.init(p, n, q, cfg, connectedOps)
	q.Attr.LocalAddr, q.Attr.RemoteAddr = netip.AddrPortFrom(n.addr, port), peer
	q.Attr.Caps.RNRRetry, q.Attr.Caps.SilentDeath = true, true
	q.setMTU(mtu)
	q.alarm.ring = q.onAlarm
	q.reminder.ring = q.onReminder
	q.cm.opened = make(chan struct{})
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.qpn, q.cm.localID = n.addEndpoint(q), n.addParty(q)
	return q
}

// Info implements verbs.QP.
func (q *qp) Info() verbs.Info {
	info := q.base.Info()
	q.Mu.Lock()
	defer q.Mu.Unlock()
	info.RoundTrip = q.req.control.smoothed
	return info
}

// setMTU sets the MTU, and the advice that follows from it.
//
// The kernel takes a run of equal packets as one message, which is most of this
// provider's speed. Writes and Sends in turn break every run, and so do Sends of
// a full packet and a short one. Below the largest MTU, such Sends are long runs themselves.
func (q *qp) setMTU(mtu int) {
	q.Attr.MTU, q.Attr.Caps.GroupedWrite, q.Attr.Caps.BestSend = mtu, wire.MaxMTU, 0
	if mtu == wire.MaxMTU {
		q.Attr.Caps.BestSend = mtu
	}
}

func (q *qp) receive(p *arrival) (first bool) {
	if p.from != q.peer || p.Op.Is(wire.DETH) {
		return false
	}
	q.Mu.Lock()
	defer q.Mu.Unlock()
	if q.ownKind && p.id >= packetio.MaxSegments {
		return false // the ICRC fits only with an IPv4 ID that this sender never uses
	}
	if q.cm.state == replied {
		q.establish() // the RTU is lost or late
	}
	if q.cm.state != established {
		return false
	}
	first = q.beginBatch()
	if !q.ownKind && !q.idents.believes(p) {
		q.doubt(p)
		return first
	}
	if p.marked {
		q.handleMark(p)
	}
	switch {
	case p.Op == wire.CNP: // a NIC may send these from any port
		q.handleCNP(p.at)
		return first
	case p.Op.Is(wire.Response):
		q.handleResponse(p)
	default:
		q.handleRequest(p)
	}
	q.route.heard(p.port)
	return first
}

// doubt treats p as lost, since its ICRC fits only with an unlikely identification.
// In case the peer's count has truly jumped, it first draws an ACK, which shows that.
func (q *qp) doubt(p *arrival) {
	if p.at-q.doubted >= minTimeout {
		q.doubted = p.at
		q.drawACK()
	}
	if s := &q.resp; !p.Op.Is(wire.Response) && !before(wire.Near(s.expected, p.PSN), s.expected) {
		s.gap.saw(wire.Near(s.expected, p.PSN), p.at) // No later packet may come to reveal the gap.
	}
}

// drawACK sends a Write whose PSN has been used. It is not carried out, but is acknowledged.
func (q *qp) drawACK() {
	q.sendOne(&wire.Packet{Op: wire.WriteOnly, QPN: q.peerQPN, PSN: q.req.oldest - 1, AckReq: true})
}

func (q *qp) endBatch(r *reader) {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	s := &q.resp
	if q.cm.state == established {
		q.checkGaps(r.packet.at)
	}
	// A Receive's handler is likely to post a reply, which can take the ACK along.
	s.holdACK = s.received && s.answer == answerACK
	if s.answer != answerNone && !s.holdACK {
		q.Wake()
	}
	q.inBatch, s.received = false, false
	q.EndBatch()
	r.alone = q.Alone() && r.alone
	if s.holdACK {
		r.owing = append(r.owing, q)
	}
}

// releaseACK sends the ACK that endBatch held back, unless a reply has taken it along.
func (q *qp) releaseACK() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	if q.resp.holdACK {
		q.resp.holdACK = false
		q.Wake()
		q.Kick()
	}
}

// Transmit implements soft.Wire. The ACK goes last, where it can join the data's
// GSO message, of which only the last packet may be shorter than the others.
func (q *qp) Transmit() soft.Progress {
	b := q.newBurst()
	defer q.nic.freeBurst(b)
	q.addCNP(b)
	q.addResponses(b)
	q.addRequests(b)
	q.addAnswer(b)
	if len(b.marks) == 0 {
		q.refuseIfDue()
		return soft.Idle
	}
	unsent, progress, tooBig := q.flush(b)
	if tooBig {
		q.Fail(fmt.Errorf("roce: %w: the path to %v does not carry packets with %d bytes of data; lower the MTU", verbs.ErrMTU, q.peer, q.Attr.MTU))
	}
	q.req.lent = noRequest
	for i := len(unsent) - 1; i >= 0 && q.Failure() == nil; i-- {
		switch m := unsent[i]; {
		case m.op == wire.CNP:
			q.resp.notify = true
		case m.op.Is(wire.Response):
			q.takeBackResponse(m)
		default:
			q.rewind(m.psn)
		}
	}
	return progress
}

// newBurst returns an empty burst to the peer, to be given to freeBurst.
func (q *qp) newBurst() *burst {
	b := q.nic.newBurst(q.peer, q.trafficClass, !q.cfg.NoGSO)
	b.TrafficClass |= packetio.ECNCapable
	b.setSourcePort(q.route.port())
	return b
}

// sendOne sends a packet with no data at once. If the socket has no room, it is lost.
func (q *qp) sendOne(p *wire.Packet) {
	b := q.newBurst()
	b.add(p, 0)
	_, _ = b.write(q.nic.socket)
	q.nic.freeBurst(b)
}

// Abort implements soft.Wire.
func (q *qp) Abort(error) {
	q.countDrops()
	q.setBulk(false)
	count(&q.nic.waiting, &q.req.waits, false)
	q.alarm.stop()
	q.reminder.stop()
	q.req.gap.drop(q.nic)
	q.resp.gap.drop(q.nic)
	q.nic.removeEndpoint(q.qpn)
	q.nic.removeSender(q)
	q.hangUp()
}

func (q *qp) onReminder() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	if now := q.nic.now(); q.reminder.due(now) && q.cm.state == established {
		q.checkGaps(now)
		q.Wake()
		q.Kick()
	}
}

func (q *qp) onAlarm() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	switch now := q.nic.now(); {
	case !q.alarm.due(now):
	case q.cm.state == established:
		q.timeOut(now)
		q.Kick()
	default:
		q.repeatCM(now)
	}
}
