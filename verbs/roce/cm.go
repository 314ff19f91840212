package roce

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A CM message is repeated until it is answered, at intervals that double.
const (
	firstCMInterval   = 50 * time.Millisecond
	firstDREQInterval = 10 * time.Millisecond
	maxCMInterval     = 400 * time.Millisecond
	dreqTimeout       = 3 * time.Second

	// maxServiceTime bounds a handshake with a peer that asks for patience.
	maxServiceTime = time.Minute
)

type cmState uint8

const (
	idle        cmState = iota
	requested           // the REQ is out
	replied             // the REP is out
	established         // the only state in which packets flow
	hangingUp           // the DREQ is out
	ended
)

// A connection is the connection manager's state for a queue pair.
type connection struct {
	state             cmState
	localID, remoteID uint32
	request           *request      // on the passive side
	opened            chan struct{} // closed on reaching established
	peerKnows         bool          // the peer ended the connection itself

	hello *wire.Message // our REQ or REP
	sent  time.Duration // when out was last sent

	out      *wire.Message // what is being repeated
	interval time.Duration
	began    time.Duration
	giveUp   time.Duration
}

// A party is what a communication ID stands for: a queue pair or a probe. The
// reader passes it the CM messages for that ID. Its methods take its lock.
type party interface {
	host() netip.Addr

	// handleCM reports whether m was indeed meant for the party.
	handleCM(m *wire.Message) bool

	// undeliverable says that a packet of the party's did not arrive.
	undeliverable(error)
}

func (n *nic) party(id uint32, host netip.Addr) party {
	n.mu.Lock()
	defer n.mu.Unlock()
	if p := n.parties[id]; p != nil && p.host() == host {
		return p
	}
	return nil
}

// sendCM sends m at once, from port 4791. If the socket has no room, it is lost.
func (n *nic) sendCM(to netip.Addr, trafficClass uint8, m *wire.Message) {
	p := wire.Packet{Op: wire.DatagramSend, QPN: wire.CMQPN, Key: wire.CMQKey, SrcQPN: wire.CMQPN}
	b := n.newBurst(to, trafficClass, false)
	b.add(&p, wire.MADLen, m.Marshal())
	_, _ = b.write(n.socket)
	n.freeBurst(b)
}

// answerTo returns the start of a message that answers m.
func answerTo(m *wire.Message, kind wire.Kind) *wire.Message {
	return &wire.Message{Kind: kind, Transaction: m.Transaction, LocalID: m.RemoteID, RemoteID: m.LocalID}
}

func (n *nic) reject(to netip.Addr, m *wire.Message, reason wire.Reason) {
	rej := answerTo(m, wire.REJ)
	rej.Reason, rej.GUID = reason, n.guid
	if m.Kind == wire.REP {
		rej.Subject = wire.AboutREP
	}
	n.sendCM(to, 0, rej)
}

func (n *nic) handleCM(from netip.Addr, m *wire.Message) {
	switch {
	case m.Kind == wire.REQ:
		n.handleREQ(from, m)
		return
	case m.Kind == wire.REJ && m.RemoteID == 0:
		n.handleCancel(from, m)
		return
	}
	p := n.party(m.RemoteID, from)
	known := p != nil && p.handleCM(m)
	switch {
	case m.Kind == wire.DREQ:
		n.sendCM(from, 0, answerTo(m, wire.DREP))
	case m.Kind == wire.REP && !known:
		n.reject(from, m, wire.BadCommID)
	}
}

// Connect implements verbs.QP.
func (q *qp) Connect(ctx context.Context, param verbs.ConnParam) error {
	if err := q.startHandshake(ctx, param); err != nil {
		return err
	}
	select {
	case <-q.cm.opened:
		return nil
	case <-q.Done():
	case <-ctx.Done():
	}
	q.Mu.Lock()
	defer q.Mu.Unlock()
	select {
	case <-q.cm.opened: // if it has ended since, Err says so
		return nil
	default:
	}
	if q.Failure() == nil {
		q.failHandshake(ctx.Err())
	}
	return q.Failure()
}

func (q *qp) failHandshake(cause error) {
	verb := "dial"
	if q.cm.request != nil {
		verb = "accept"
	}
	q.Fail(&verbs.OpError{Provider: "roce", Op: verb, Addr: q.Attr.RemoteAddr.String(), Err: q.nic.blameCard(cause)})
}

func clampDepth(n int) uint8 { return uint8(min(max(n, 0), soft.MaxReadDepth)) }

func (q *qp) startHandshake(ctx context.Context, param verbs.ConnParam) error {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	c := &q.cm
	limit := wire.MaxREQData
	if c.request != nil {
		limit = wire.MaxREPData
	}
	switch {
	case q.Failure() != nil:
	case c.state != idle:
		return errors.New("roce: Connect was called twice")
	case ctx.Err() != nil:
		q.failHandshake(ctx.Err())
	case q.nic.failure() != nil:
		q.failHandshake(q.nic.failure())
	case len(param.PrivateData) > limit:
		q.failHandshake(fmt.Errorf("%d bytes of private data, and the limit is %d", len(param.PrivateData), limit))
	}
	if q.Failure() != nil {
		return q.Failure()
	}
	m := &wire.Message{
		LocalID: c.localID, QPN: q.qpn, GUID: q.nic.guid, PSN: q.nic.network.FirstPSN() & wire.Mask24,
		ResponderResources: clampDepth(param.ResponderResources), InitiatorDepth: clampDepth(param.InitiatorDepth),
		RNRRetry: uint8(min(max(param.RNRRetry, 0), rnrForever)), Data: bytes.Clone(param.PrivateData),
	}
	if c.request == nil {
		m.Kind, m.Transaction = wire.REQ, q.newTransaction()
		m.From, m.To, m.MTU, m.TrafficClass = q.Attr.LocalAddr, q.Attr.RemoteAddr, q.Attr.MTU, q.trafficClass
		m.Timeout, m.Retry = wire.TimeoutOf(q.cfg.ACKTimeout), uint8(min(q.cfg.RetryCount, 7))
		c.state = requested
	} else {
		req := &c.request.req
		m.Kind, m.Transaction, m.RemoteID = wire.REP, req.Transaction, req.LocalID
		m.ResponderResources = min(m.ResponderResources, req.InitiatorDepth)
		m.InitiatorDepth = min(m.InitiatorDepth, req.ResponderResources)
		q.agree(m, req)
		c.state = replied
	}
	c.hello = m
	q.startCM(m, firstCMInterval, q.cfg.ConnectTimeout)
	return nil
}

func (q *qp) newTransaction() uint64 {
	return uint64(q.nic.network.Random())<<32 | uint64(q.cm.localID)
}

// agree sets the queue pair up from the REQ and the REP. The PSN and the RNR
// retry count in each govern the sending of the other side.
func (q *qp) agree(ours, theirs *wire.Message) {
	q.cm.remoteID, q.peerQPN = theirs.LocalID, theirs.QPN
	q.ownKind = theirs.GUID>>16 == ownGUID
	q.nic.addSender(q)
	q.initRoute()
	q.Attr.Peer = statedIn(theirs)

	q.req.start(theirs.PSN, q.deepened(int(min(ours.InitiatorDepth, theirs.ResponderResources))), int(theirs.RNRRetry))
	depth := 0
	if n := ours.ResponderResources; n > 0 {
		depth = q.deepened(1 << bits.Len8(n-1)) // rxe rounds its depth up like this
	}
	q.resp.start(ours.PSN, depth, q.req.socketRoom)
}

// cardReadDepth is as many Reads as common cards serve at once.
const cardReadDepth = 16

// deepened returns the Read depth to use where depth was agreed. A side that dials
// cannot offer more than cardReadDepth, since some servers give up if their card has
// less than is offered. But small Reads go half as fast at that depth. So two ends that
// both run this package take it to mean the most that they can serve.
func (q *qp) deepened(depth int) int {
	if q.ownKind && depth >= cardReadDepth {
		return soft.MaxReadDepth
	}
	return depth
}

func statedIn(m *wire.Message) verbs.ConnParam {
	return verbs.ConnParam{
		PrivateData:        bytes.Clone(m.Data),
		ResponderResources: int(m.ResponderResources),
		InitiatorDepth:     int(m.InitiatorDepth),
		RNRRetry:           int(m.RNRRetry),
	}
}

func (q *qp) establish() {
	now := q.nic.now()
	q.cm.state, q.cm.out, q.handshake = established, nil, now-q.cm.sent
	q.req.control.Opened(now - q.cm.began)
	if q.ownKind { // it bears needless probes well, so the first timeout can be short
		q.rtt.Assume(q.handshake)
	}
	q.alarm.stop()
	q.SetReady(q.req.readDepth)
	close(q.cm.opened)
}

// startCM sends m, and repeats it for the given time.
func (q *qp) startCM(m *wire.Message, interval, limit time.Duration) {
	c, now := &q.cm, q.nic.now()
	c.out, c.interval, c.began, c.giveUp = m, interval, now, now+limit
	q.repeatCM(now)
}

func (q *qp) repeatCM(now time.Duration) {
	switch c := &q.cm; {
	case now < c.giveUp:
		q.nic.sendCM(q.peer, q.trafficClass, c.out)
		c.sent = now
		q.alarm.set(now, min(c.interval, c.giveUp-now))
		c.interval = min(2*c.interval, maxCMInterval)
	case c.state == hangingUp:
		q.endCM()
	default:
		q.failHandshake(silence(q.peer, now-c.began))
	}
}

func (q *qp) host() netip.Addr { return q.peer }

func (q *qp) handleCM(m *wire.Message) bool {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	c := &q.cm
	if c.state == requested {
		return q.handleAnswer(m)
	}
	if q.hasRestarted(m) {
		q.endedByPeer(errRestarted)
	}
	if c.state == idle || c.state == ended || m.LocalID != c.remoteID {
		return false
	}
	switch m.Kind {
	case wire.REP: // our RTU was lost, and knfsd serves no call without it
		if c.state == established && c.request == nil {
			q.nic.sendCM(q.peer, q.trafficClass, answerTo(m, wire.RTU))
		}
	case wire.RTU:
		if c.state == replied {
			q.establish()
		}
	case wire.MRA:
		if c.state == replied {
			q.bePatient(m)
		}
	case wire.REJ:
		switch {
		case c.state == replied:
			q.endedByPeer(rejection(m.Reason, q.Attr.RemoteAddr.Port()))
		case m.Reason == wire.BadCommID:
			q.endedByPeer(errRestarted)
		default:
			q.endedByPeer(verbs.ErrDisconnected)
		}
	case wire.DREQ:
		if m.QPN == q.qpn {
			q.handleDREQ(m)
		}
	case wire.DREP:
		if c.state == hangingUp {
			q.endCM()
		}
	}
	return true
}

// handleAnswer handles the answer to our REQ.
func (q *qp) handleAnswer(m *wire.Message) bool {
	c := &q.cm
	switch {
	case m.Kind == wire.REP && validQPN(m.QPN):
		q.agree(c.out, m)
		q.nic.sendCM(q.peer, q.trafficClass, answerTo(m, wire.RTU))
		q.establish()
	case m.Kind == wire.MRA:
		q.bePatient(m)
	case m.Kind != wire.REJ:
		return false
	case m.Transaction != c.out.Transaction && m.Reason == wire.BadMTU: // about an earlier try
	case m.Reason == wire.BadMTU && q.Attr.MTU > wire.MinMTU:
		q.setMTU(q.Attr.MTU / 2)
		c.out.MTU, c.out.Transaction = q.Attr.MTU, q.newTransaction()
		q.repeatCM(q.nic.now())
	default:
		q.endedByPeer(rejection(m.Reason, q.Attr.RemoteAddr.Port()))
	}
	return true
}

// bePatient extends the handshake by the time that an MRA asks for.
func (q *qp) bePatient(mra *wire.Message) {
	c := &q.cm
	c.giveUp = max(c.giveUp, min(q.nic.now()+mra.Timeout.Duration(), c.began+maxServiceTime))
}

// handleDREQ ends the connection. The DREQ of a peer that runs this package
// repeats its last ACK or NAK, as a syndrome and a PSN, in case that was lost.
// The byte after those is dreqNarrow if the path's MTU is why it hangs up.
func (q *qp) handleDREQ(m *wire.Message) {
	if q.cm.state == replied {
		q.establish() // the peer got that far
	}
	if word := binary.BigEndian.Uint32(m.Data); q.ownKind && word != 0 && q.cm.state == established {
		q.cm.peerKnows = true
		q.req.handle(&arrival{
			Packet: wire.Packet{Op: wire.Acknowledge, Syndrome: wire.Syndrome(word >> 24), PSN: word & wire.Mask24},
			at:     q.nic.now(),
		})
	}
	if q.ownKind && m.Data[4] == dreqNarrow {
		q.endedByPeer(errNarrow)
		return
	}
	q.endedByPeer(verbs.ErrDisconnected)
}

const dreqNarrow = 1

var errNarrow = fmt.Errorf("%w: only small packets get through between it and this host: %w for a link on the path, so raise that or lower the MTU",
	verbs.ErrDisconnected, verbs.ErrMTU)

func (q *qp) undeliverable(err error) {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	switch q.cm.state {
	case requested, replied:
		if !errors.Is(err, syscall.EMSGSIZE) {
			q.endedByPeer(unreachable(q.peer, err))
		}
	case established: // other errors may be temporary, but a closed port means that the peer is gone
		if errors.Is(err, syscall.ECONNREFUSED) {
			q.endedByPeer(fmt.Errorf("%w: its UDP port %d is closed", verbs.ErrDisconnected, wire.Port))
		}
	case hangingUp:
		q.endCM()
	}
}

// endedByPeer ends a connection whose peer need not be told.
func (q *qp) endedByPeer(cause error) {
	q.cm.peerKnows = true
	switch q.cm.state {
	case hangingUp, ended:
		q.endCM()
	case established:
		q.Fail(fmt.Errorf("roce: %v: %w", q.Attr.RemoteAddr, cause))
	default:
		q.failHandshake(cause)
	}
}

// hangUp tells the peer that the queue pair has failed.
func (q *qp) hangUp() {
	switch c := &q.cm; {
	case c.peerKnows:
	case c.state == idle && c.request != nil:
		c.request.refuse(wire.Consumer)
	case c.state == requested:
		q.nic.sendCM(q.peer, q.trafficClass, &wire.Message{
			Kind: wire.REJ, Transaction: c.out.Transaction, LocalID: c.localID,
			Subject: wire.AboutOther, Reason: wire.TimedOut, GUID: q.nic.guid,
		})
	case c.state == replied:
		rej := *c.out
		rej.Kind, rej.Subject, rej.Reason = wire.REJ, wire.AboutOther, wire.Consumer
		q.nic.sendCM(q.peer, q.trafficClass, &rej)
		fallthrough // the peer may have taken the REP, and Linux then ignores a REJ
	case c.state == established:
		q.sendDREQ()
		if !q.req.peerGone {
			return
		}
	}
	q.endCM()
}

func (q *qp) sendDREQ() {
	c := &q.cm
	m := &wire.Message{Kind: wire.DREQ, Transaction: q.newTransaction(), LocalID: c.localID, RemoteID: c.remoteID, QPN: q.peerQPN}
	var data [5]byte // see handleDREQ
	if p, ok := q.resp.lastWord(); ok {
		q.sendOne(&p)
		binary.BigEndian.PutUint32(data[:], uint32(p.Syndrome)<<24|p.PSN&wire.Mask24)
	}
	if errors.Is(q.Failure(), verbs.ErrMTU) {
		data[4] = dreqNarrow
	}
	if q.ownKind {
		m.Data = data[:]
	}
	c.state = hangingUp
	q.nic.addLingering(1)
	q.startCM(m, firstDREQInterval, dreqTimeout)
}

// endCM makes the connection manager forget the queue pair.
func (q *qp) endCM() {
	c := &q.cm
	if c.state == ended {
		return
	}
	q.alarm.stop()
	q.nic.removeParty(c.localID)
	if c.request != nil {
		c.request.forget(wire.Stale)
	}
	if c.state == hangingUp {
		q.nic.addLingering(-1)
	}
	c.state, c.out = ended, nil
}

// askIfRestarted repeats a message of the handshake to a peer that has gone silent.
//
// A restarted peer cannot answer the packets of a connection that it does not
// know, since they do not name their sender. But it answers a repeated
// handshake, with our communication ID, which no stray packet has. This
// package rejects an unknown REP. Linux ignores one, but takes a REQ for new.
func (q *qp) askIfRestarted() {
	m := q.cm.hello
	if q.ownKind {
		m = &wire.Message{Kind: wire.REP, Transaction: m.Transaction, LocalID: q.cm.localID, RemoteID: q.cm.remoteID}
	}
	q.nic.sendCM(q.peer, q.trafficClass, m)
}

// hasRestarted reports whether m answers the REQ that askIfRestarted repeated as if it
// were new. A peer that still has the connection does not answer at all.
func (q *qp) hasRestarted(m *wire.Message) bool {
	c := &q.cm
	return c.state == established && q.req.inquired && !q.ownKind && c.request == nil &&
		m.Transaction == c.hello.Transaction && m.LocalID != c.remoteID &&
		(m.Kind == wire.REP || (m.Kind == wire.REJ && m.Reason == wire.NoListener))
}

var errRestarted = fmt.Errorf("%w: it no longer knows the connection, and may have restarted", verbs.ErrDisconnected)

func (q *qp) initRoute() {
	passive := q.cm.request != nil
	q.route = route{own: wire.Port, spread: !passive, following: passive}
	if !q.peer.IsLoopback() {
		q.route.own = q.nic.socket.SourcePort(q.qpn)
	}
}
