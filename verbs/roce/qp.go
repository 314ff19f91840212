package roce

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/congestion"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

const connectedOps verbs.OpSet = 1<<(verbs.OpLocalInv+1) - 1

// A qp is a reliably connected queue pair. It passes packets and alarms to its
// requester and its responder, and cm.go opens and ends its connection.
type qp struct {
	link
	cm   connection
	req  requester
	resp responder

	idents  identTracker
	doubted time.Duration // when the peer was last asked for a packet that shows its count
}

// newQP returns a queue pair on n. The caller has acquired n, and the queue
// pair's Close releases it.
func (p *Provider) newQP(n *nic, cfg verbs.QPConfig, port uint16, peer netip.AddrPort, mtu int) *qp {
	q := &qp{link: link{peer: peer.Addr(), trafficClass: p.cfg.TrafficClass}}
	q.req.link, q.resp.link = &q.link, &q.link
	q.req.silent = q.askIfRestarted
	q.init(p, n, q, cfg, connectedOps)
	q.Attr.LocalAddr, q.Attr.RemoteAddr = netip.AddrPortFrom(n.addr, port), peer
	q.Attr.Caps.RNRRetry, q.Attr.Caps.SilentDeath = true, true
	q.Attr.Caps.MaxBundle = soft.MaxSGE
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
	info.RoundTrip = q.req.control.Smoothed()
	return info
}

// setMTU sets the MTU, and the advice that follows from it.
//
// The kernel takes a run of equal packets as one message, which is most of this
// provider's speed. Writes and Sends in turn break every run, and so do Sends of
// a full packet and a short one. Below the largest MTU, such Sends are long runs themselves.
func (q *qp) setMTU(mtu int) {
	q.Attr.MTU = mtu
	q.Attr.Caps.GroupedWrite, q.Attr.Caps.BestSend = maxEvened/2, 0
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
		q.req.handle(p)
	default:
		q.resp.handle(p)
	}
	q.route.heard(p.port)
	return first
}

// doubt treats p as lost, since its ICRC fits only with an unlikely identification.
// In case the peer's count has truly jumped, it first draws an ACK, which shows that.
func (q *qp) doubt(p *arrival) {
	if p.at-q.doubted >= congestion.MinTimeout {
		q.doubted = p.at
		q.drawACK(q.req.oldest - 1)
	}
	if !p.Op.Is(wire.Response) {
		q.resp.missed(p)
	}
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
	q.resp.addCNP(b)
	q.resp.addResponses(b)
	q.req.addRequests(b)
	q.resp.addAnswer(b)
	if len(b.marks) == 0 {
		q.resp.refuseIfDue()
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
			q.resp.takeBackResponse(m)
		default:
			q.req.rewind(m.psn)
		}
	}
	return progress
}

// Abort implements soft.Wire.
func (q *qp) Abort(error) {
	q.countDrops()
	q.req.stop()
	q.alarm.stop()
	q.reminder.stop()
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
		q.req.timeOut(now)
		q.Kick()
	default:
		q.repeatCM(now)
	}
}

// checkGaps reports the gaps that have waited long enough, and sets the
// reminder for the others.
func (q *qp) checkGaps(now time.Duration) {
	patience := max(min(q.req.control.Least(), q.cfg.ACKTimeout)/4, congestion.MinTimeout)
	q.resp.checkGap(patience, now)
	q.req.checkGap(patience, now)
}

// handleMark acts on a packet that a congested switch has marked in place of dropping
// it (RFC 3168). RoCEv2 has the receiver tell the sender, with a congestion
// notification packet, or CNP.
func (q *qp) handleMark(p *arrival) {
	switch {
	case p.Op == wire.Acknowledge || p.Op == wire.CNP:
		// Slowing the peer's requests would not make these fewer.
	case !p.Op.Is(wire.Response):
		q.resp.marked(p.at)
	default:
		// Our own Reads cause the responses, so we ask for less. Another
		// implementation also paces them itself, and must be told.
		q.req.marked(p.at)
		if !q.ownKind {
			q.resp.marked(p.at)
		}
	}
}

// handleCNP slows down what we are sending. A CNP does not say whether the
// marked packet was a request or a response.
func (q *qp) handleCNP(now time.Duration) {
	if q.req.oldest != q.req.fresh {
		q.req.marked(now)
	}
	if q.resp.count > 0 {
		q.resp.rate.Notified(now)
	}
}
