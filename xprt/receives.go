package xprt

import (
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A receiveQueue is an endpoint's Receives. A software provider lends a buffer to
// each message as it comes, and then there is nothing to post. On any other, the
// endpoint posts buffers of its own, and adds to them as its load grows.
type receiveQueue struct {
	receiveSize int
	receives    int // how many are posted, or have messages that are being handled
	slabs       [][]byte
}

// addReceives posts n more Receives, which then stay posted.
func (e *endpoint) addReceives(n int) error {
	// The odd stride keeps the buffers' first lines out of one cache set.
	stride := e.receiveSize + 64
	slab, err := e.info.Provider.Alloc(n * stride)
	if err != nil {
		return fmt.Errorf("allocating receive buffers: %w", err)
	}
	e.slabs = append(e.slabs, slab)
	wrs := make([]verbs.RecvWR, n)
	for i := range wrs {
		wr := &wrs[i]
		e.receives++
		wr.CID = verbs.CID{Queue: e.info.RecvCQ, Completion: uint32(e.receives)}
		wr.Buf = slab[i*stride:][:e.receiveSize:e.receiveSize]
		wr.Done = func(wc *verbs.WC) { e.onReceive(wc, wr.Buf, wr) }
		if _, err := e.qp.PostRecv(wr); err != nil {
			return fmt.Errorf("posting a Receive: %w", err)
		}
	}
	return nil
}

// onReceive handles a Receive whose message starts buf. wr is nil if buf is lent.
func (e *endpoint) onReceive(wc *verbs.WC, buf []byte, wr *verbs.RecvWR) {
	defer e.sq.EndCompletion(wc) // also if the application's code ends this goroutine
	if wc.Status == verbs.StatusSuccess && wc.Op == verbs.OpRecv {
		e.owner.received(wc, buf[:wc.Len], wr)
	} else {
		e.receiveFailed(wc)
	}
}

// repost gives a Receive back, once its message has been copied out.
func (e *endpoint) repost(wr *verbs.RecvWR) {
	e.heard = true
	if wr != nil && !e.ended() {
		e.sq.Repost(wr)
	}
}

func (e *endpoint) receiveFailed(wc *verbs.WC) {
	e.owner.Lock()
	defer e.owner.UnlockAndRun()
	e.traceAside(wc)
	switch {
	case e.ended():
	case wc.Status == verbs.StatusSuccess:
		e.fail(fmt.Errorf("the peer sent a %v, which RPC does not use", wc.Op))
	default:
		e.fail(fmt.Errorf("a Receive failed with %w", wc.Status))
	}
}

// traceAside counts and traces a Receive that belongs to no call.
func (e *endpoint) traceAside(wc *verbs.WC) {
	record := e.trace.Aside()
	e.trace.Received(record, wc)
	record.Release()
}
