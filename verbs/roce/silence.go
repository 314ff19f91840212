package roce

import (
	"fmt"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// This file finds out why a peer has gone silent. It may have lost the end of a
// message, have restarted, be behind a path that drops large packets, or be dead.

const (
	// minSilence is the shortest pause in mid-message that is taken for a loss.
	// A needless NAK makes the peer send much again, so it is not shorter.
	minSilence = 4 * time.Millisecond

	// inquireAfter is the timeout from which the peer is asked what is wrong.
	inquireAfter = 50 * time.Millisecond

	// narrowProof is how many such timeouts in a row, each with an answer to a
	// small packet, show that the path drops large ones.
	narrowProof = 6
)

// silenceDeadline returns when the pause in the peer's message will have lasted
// too long, or 0. A NIC asks for few ACKs and has no probe, so if the end of its
// burst is lost it waits a whole ACK timeout. This package's requester probes.
func (q *qp) silenceDeadline() time.Duration {
	s := &q.resp
	if s.message == 0 || q.ownKind || s.gap.isOpen() {
		return 0
	}
	// A peer that pauses by itself draws needless NAKs, and their duplicates
	// raise the gap's tolerance.
	rtt := max(q.cm.roundTrip, q.req.rtt.mean)
	return s.heard + (minSilence+2*rtt)*time.Duration(1+s.gap.tolerance)
}

// reportSilence sends a NAK for the packet that should have come next.
func (q *qp) reportSilence(now time.Duration) {
	s := &q.resp
	if late := now - q.silenceDeadline(); late > minSilence/2 {
		// This process did not run, and the packets may be waiting in the socket.
		s.heard += late + minSilence/2
		q.reminder.setBy(now, q.silenceDeadline())
		return
	}
	s.gap.saw(s.expected, now)
	q.reportGap()
}

// giveUp counts a timeout, and reports whether it has failed the queue pair.
func (q *qp) giveUp() bool {
	r := &q.req
	waited := q.timeout()
	if waited >= q.cfg.ACKTimeout {
		r.retries++
	}
	if waited >= min(inquireAfter, q.cfg.ACKTimeout) && r.backoff > 0 {
		q.inquire()
	}
	var cause error
	switch {
	// A full queue, too, may have room only for small packets. So a path that has
	// carried large ones gets all its retries.
	case r.smallOnly >= narrowProof && (!r.carriedFull || r.retries > q.cfg.RetryCount):
		q.cm.narrow = true
		cause = fmt.Errorf("roce: %w: %v stopped answering packets with %d bytes of data, but answers small ones; %s",
			syscall.ETIMEDOUT, q.peer, q.oldestSize(), narrowAdvice)
	case r.retries > q.cfg.RetryCount:
		q.cm.peerGone = true
		cause = fmt.Errorf("roce: %w: %v stopped answering, through %d retries", syscall.ETIMEDOUT, q.peer, q.cfg.RetryCount)
	default:
		q.route.timedOut()
		return false
	}
	q.FailRequest(q.Head(), verbs.StatusRetryExceeded, cause)
	return true
}

const narrowAdvice = "a link on the path has a smaller MTU than its ends, so raise that or lower the MTU"

// oldestSize returns how much data the oldest packet in flight has, or for a
// Read its response.
func (q *qp) oldestSize() int {
	w := q.WQE(q.Head())
	return min(w.Len-int(q.req.oldest-w.PSN)*q.Attr.MTU, q.Attr.MTU)
}

// inquire sends two small packets that change nothing at a peer that is well.
func (q *qp) inquire() {
	r := &q.req
	if r.answered && r.inquired && q.oldestSize() > wire.MinMTU {
		r.smallOnly++
	} else {
		r.smallOnly = 0
	}
	r.answered, r.inquired = false, true

	if q.oldestSize() > wire.MinMTU {
		q.drawACK()
	}

	// A restarted peer cannot answer the packets of a connection that it does not
	// know, since they do not name their sender. But it answers a repeated
	// handshake, with our communication ID, which no stray packet has. This
	// package rejects an unknown REP. Linux ignores one, but takes a REQ for new.
	m := q.cm.hello
	if q.ownKind {
		m = &wire.Message{Kind: wire.REP, Transaction: m.Transaction, LocalID: q.cm.localID, RemoteID: q.cm.remoteID}
	}
	q.nic.sendCM(q.peer, q.trafficClass, m)
}

// hasRestarted reports whether m answers the REQ that inquire repeated as if it
// were new. A peer that still has the connection does not answer at all.
func (q *qp) hasRestarted(m *wire.Message) bool {
	c := &q.cm
	return c.state == established && q.req.inquired && !q.ownKind && c.request == nil &&
		m.Transaction == c.hello.Transaction && m.LocalID != c.remoteID &&
		(m.Kind == wire.REP || (m.Kind == wire.REJ && m.Reason == wire.NoListener))
}

var (
	errRestarted = fmt.Errorf("%w: it no longer knows the connection, and may have restarted", verbs.ErrDisconnected)
	errNarrow    = fmt.Errorf("%w: only small packets get through between it and this host; %s", verbs.ErrDisconnected, narrowAdvice)
)
