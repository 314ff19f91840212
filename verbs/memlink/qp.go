package memlink

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

const (
	allOps = verbs.OpSet(1<<(verbs.OpLocalInv+1) - 1)

	maxPrivateData = 256

	// acceptTimeout is how long a request waits for a listener to take it.
	acceptTimeout = time.Minute
)

// A qp is one end of a connection. Mu guards its fields.
type qp struct {
	soft.QP
	p       *Provider
	request *request // on the passive side

	connecting bool
	link       *link // set once, on acceptance
	side       uint32

	rnr     rnrWait // for this end's oldest Send
	bundled int     // the Sends of its oldest request that have arrived, if that is a bundle

	// starved says that the peer's Send waits for a Receive here.
	starved atomic.Bool
}

func (p *Provider) newQP(local, remote netip.AddrPort, cfg verbs.QPConfig) *qp {
	q := &qp{p: p}
	q.Init(p, q, cfg, allOps)
	q.Freed = q.feedStarved
	q.Attr.LocalAddr, q.Attr.RemoteAddr = local, remote
	q.Attr.Caps.RNRRetry, q.Attr.Caps.MaxBundle = true, soft.MaxSGE
	return q
}

func (q *qp) Connect(ctx context.Context, param verbs.ConnParam) error {
	q.Mu.Lock()
	again, err := q.connecting, q.Failure()
	q.connecting = true
	remote := q.Attr.RemoteAddr
	q.Mu.Unlock()

	param.PrivateData = bytes.Clone(param.PrivateData)
	param.ResponderResources = min(max(param.ResponderResources, 0), soft.MaxReadDepth)
	param.InitiatorDepth = min(max(param.InitiatorDepth, 0), soft.MaxReadDepth)
	param.RNRRetry = min(max(param.RNRRetry, 0), rnrForever)
	switch {
	case err != nil:
	case again:
		err = errors.New("the queue pair was connected before")
	case ctx.Err() != nil:
		err = ctx.Err()
	case len(param.PrivateData) > maxPrivateData:
		err = fmt.Errorf("%d bytes of private data, and the limit is %d", len(param.PrivateData), maxPrivateData)
	case q.request != nil:
		err = q.accept(param)
	default:
		err = q.dial(ctx, param)
	}
	if err != nil {
		err = &verbs.OpError{Provider: "memlink", Op: "connect", Addr: remote.String(), Err: err}
		q.Disconnect(err)
	}
	return err
}

func (q *qp) dial(ctx context.Context, param verbs.ConnParam) error {
	own := q.Info()
	q.p.mu.Lock()
	l := q.p.listenerFor(own.RemoteAddr)
	q.p.mu.Unlock()
	if l == nil {
		return verbs.ErrRefused
	}
	r := &request{
		dialler:  q,
		info:     verbs.Info{Provider: q.p, LocalAddr: own.RemoteAddr, RemoteAddr: own.LocalAddr, Peer: param},
		answered: make(chan struct{}),
	}
	timeout := time.NewTimer(acceptTimeout)
	defer timeout.Stop()
	select {
	case l.requests <- r:
	case <-l.closed:
		return verbs.ErrRefused
	case <-timeout.C:
		return fmt.Errorf("the listener is not accepting: %w", os.ErrDeadlineExceeded)
	case <-ctx.Done():
		return ctx.Err()
	case <-q.Done():
		return q.Err()
	}
	select {
	case <-r.answered:
	case <-ctx.Done():
	case <-q.Done():
	}
	q.Mu.Lock()
	defer q.Mu.Unlock()
	switch {
	case q.link != nil:
		return nil
	case q.Failure() != nil:
		return q.Failure()
	case ctx.Err() != nil:
		return ctx.Err()
	}
	return verbs.ErrRejected
}

func (q *qp) accept(param verbs.ConnParam) error {
	r := q.request
	defer r.answer()
	l := newLink(r.dialler, q)
	l.lock()
	defer r.dialler.Mu.Unlock()
	defer q.Mu.Unlock()
	switch {
	case q.Failure() != nil:
		return q.Failure()
	case r.dialler.Failure() != nil || r.dialler.link != nil:
		return verbs.ErrDisconnected
	}
	r.dialler.Attr.Peer = param
	for side, end := range l.ends {
		own := l.ends[1-side].Attr.Peer
		end.link, end.side = l, uint32(side)
		end.SetReady(min(own.InitiatorDepth, end.Attr.Peer.ResponderResources))
	}
	go l.run()
	return nil
}

func (q *qp) PostRecv(wr *verbs.RecvWR) (bad *verbs.RecvWR, err error) {
	bad, err = q.QP.PostRecv(wr)
	q.feedStarved()
	return bad, err
}

// feedStarved wakes the peer's Send, if one waits for a Receive.
func (q *qp) feedStarved() {
	if q.starved.Load() && q.starved.Swap(false) {
		q.link.poke(1 - q.side)
	}
}

func (q *qp) Close() error {
	q.Drain()
	return nil
}

// Transmit leaves the work to the link, because that needs the peer's lock too.
func (q *qp) Transmit() soft.Progress {
	q.link.poke(q.side)
	return soft.Idle
}

func (q *qp) WaitWritable() {}

func (q *qp) Abort(error) {
	q.rnr.end()
	if q.link != nil {
		q.link.poke(q.side)
	} else if q.request != nil {
		q.request.answer()
	}
}
