package roce

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A request is a REQ that a listener has taken. Its NIC remembers it until the
// connection ends, to tell repeats from new ones.
type request struct {
	requestKey
	nic      *nic
	listener *listener
	req      wire.Message
	decided  atomic.Bool
	qp       atomic.Pointer[qp] // set by Open
}

type requestKey struct {
	peer netip.Addr
	id   uint32 // the peer's communication ID
}

// An endedRequest is a REQ that was rejected, or whose connection has ended. It is
// remembered so that a late repeat of it gets a REJ, and is not taken for a new one.
type endedRequest struct {
	requestKey
	reason wire.Reason
}

const maxEndedRequests = 256

func (n *nic) handleREQ(from netip.Addr, m *wire.Message) {
	key := requestKey{from, m.LocalID}
	var reason wire.Reason
	n.mu.Lock()
	r, l := n.requests[key], n.listeners[m.To.Port()]
	if i := slices.IndexFunc(n.ended, func(e endedRequest) bool { return e.requestKey == key }); i >= 0 {
		reason = n.ended[i].reason
	}
	n.mu.Unlock()
	if r != nil {
		r.repeated()
		return
	}
	if reason == 0 {
		reason = n.vet(from, m, l)
	}
	if reason != 0 {
		n.reject(from, m, reason)
		return
	}
	r = &request{requestKey: key, nic: n, listener: l, req: *m}
	r.req.Data = bytes.Clone(m.Data)
	n.mu.Lock()
	n.requests[key] = r
	n.mu.Unlock()
	if reason, ok := l.offer(r); !ok {
		r.refuse(reason)
	}
}

// vet returns the reason to reject a new REQ, or 0.
func (n *nic) vet(from netip.Addr, m *wire.Message, l *listener) wire.Reason {
	switch {
	case l == nil:
		return wire.NoListener
	case m.Transport != 0:
		return wire.BadTransport
	case m.From.Addr() != from || m.To.Addr() != n.addr:
		return wire.BadGID
	case !validQPN(m.QPN):
		return wire.Unsupported
	}
	_, link, err := n.network.Route(n.addr, from)
	if err != nil {
		return wire.NoResources
	}
	mtu, err := l.provider.pathMTU(link)
	switch {
	case err != nil:
		l.queue.Warn(fmt.Errorf("roce: refused %v: %w: %w", from, verbs.ErrMTU, err))
	case m.MTU != 0 && m.MTU <= mtu:
		return 0
	case m.GUID>>16 != ownGUID: // This package dials again with a smaller one.
		l.queue.Warn(fmt.Errorf("roce: refused %v: %w: its packets have %d bytes of data, and this side takes %d on a link whose MTU is %d; "+
			"give the interfaces at both ends the same MTU", from, verbs.ErrMTU, m.MTU, mtu, link))
	}
	return wire.BadMTU
}

// repeated answers a repeat of the REQ: with the REP if there is one, or else
// with an MRA, which asks the peer to wait longer.
func (r *request) repeated() {
	if q := r.qp.Load(); q != nil {
		q.Mu.Lock()
		defer q.Mu.Unlock()
		if q.cm.state == replied {
			r.nic.sendCM(r.peer, q.trafficClass, q.cm.out)
		}
		if q.cm.state != idle {
			return
		}
	}
	mra := answerTo(&r.req, wire.MRA)
	mra.Timeout = wire.TimeoutOf(r.listener.provider.cfg.HandshakeTimeout)
	r.nic.sendCM(r.peer, 0, mra)
}

// handleCancel handles the REJ of a peer that gave up before it had our ID.
func (n *nic) handleCancel(from netip.Addr, m *wire.Message) {
	n.mu.Lock()
	r := n.requests[requestKey{from, m.LocalID}]
	n.mu.Unlock()
	if r == nil || m.Subject != wire.AboutOther && m.Reason != wire.TimedOut {
		return
	}
	if r.listener.queue.Withdraw(r) {
		r.forget(wire.Stale)
	} else if q := r.qp.Load(); q != nil {
		q.Mu.Lock()
		q.endedByPeer(rejection(m.Reason, 0))
		q.Mu.Unlock()
	}
}

func (r *request) refuse(reason wire.Reason) {
	r.forget(reason)
	r.nic.reject(r.peer, &r.req, reason)
}

// forget makes the NIC answer repeats of the REQ with a REJ.
func (r *request) forget(reason wire.Reason) {
	n := r.nic
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.requests[r.requestKey] != r {
		return
	}
	delete(n.requests, r.requestKey)
	if len(n.ended) == maxEndedRequests {
		n.ended = slices.Delete(n.ended, 0, 1)
	}
	n.ended = append(n.ended, endedRequest{r.requestKey, reason})
}

func (r *request) Info() verbs.Info {
	return verbs.Info{Provider: r.listener.provider, LocalAddr: r.req.To, RemoteAddr: r.req.From, Peer: statedIn(&r.req)}
}

func (r *request) Open(cfg verbs.QPConfig) (verbs.QP, error) {
	if r.decided.Swap(true) {
		return nil, errors.New("roce: the connection request has already been opened or rejected")
	}
	q := r.listener.provider.newQP(r.nic, cfg, r.req.To.Port(), r.req.From, r.req.MTU)
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.cm.request, q.Attr.Peer = r, statedIn(&r.req)
	q.trafficClass = cmp.Or(q.trafficClass, r.req.TrafficClass)
	r.qp.Store(q)
	return q, nil
}

func (r *request) Reject() {
	if !r.decided.Swap(true) {
		r.refuse(wire.Consumer)
		r.nic.release()
	}
}
