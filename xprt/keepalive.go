package xprt

import (
	"errors"
	"time"

	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
)

var errSilentPeer = errors.New("the peer did not answer a keep-alive probe")

// keepAlive is what an endpoint remembers from one keep-alive tick to the next.
type keepAlive struct {
	heard   bool // a message has come since the last tick
	probing bool // a probe has been posted and has not completed
}

// supervise probes the peer until the connection ends. setting is the KeepAlive
// interval, and negative for no probes. No lock may be held.
func (e *endpoint) supervise(setting time.Duration) {
	interval := setting
	if setting < 0 {
		interval = defaultKeepAlive // still needed to give back idle memory
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-e.qp.Done():
			return
		case <-ticker.C:
			e.owner.Lock()
			e.tick(setting > 0)
			e.owner.UnlockAndRun()
		}
	}
}

// tick probes a peer that has sent no message since the last tick, and gives it up if that
// probe has not completed by the next.
func (e *endpoint) tick(probe bool) {
	switch {
	case e.heard || e.ended():
		e.heard = false
	case e.probing:
		e.fail(errSilentPeer)
	default:
		e.sq.Trim()
		e.owner.trim()
		if probe {
			e.probing = true
			e.probe(e.peerReads, (*probeWaiter)(e))
		}
	}
}

// probe posts a Read or a Write of no bytes. On iWARP only a Read needs an
// answer, but Linux's server takes none, and siw refuses one while it is sending.
func (e *endpoint) probe(read bool, w sendq.Waiter) {
	op, kind := verbs.OpWrite, trace.Write
	if read {
		op, kind = verbs.OpRead, trace.Read
	}
	r := e.sq.New(op, kind)
	r.RemoteKey, r.RemoteAddr, r.Waiter = 0, 0, w
	e.postAside(r)
}

type probeWaiter endpoint

func (w *probeWaiter) Completed(bool) { w.probing = false }
