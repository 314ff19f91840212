package xprt

import (
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
)

const (
	// receiveBatch is how many Receives a client adds as its depth grows.
	receiveBatch = 8

	// maxLockedCopy is the most bytes of a call that are copied under the
	// connection's lock. Dropping the lock for fewer would cost more than it saves.
	maxLockedCopy = 4096
)

// send posts a call that the connection has just taken, or ends it with an error.
// It is called with the lock held and returns with it held, but drops it
// meanwhile to map chunks or to copy a large message. If the connection fails
// first, the call stays unsent, for teardown to queue again.
func (cc *clientConn) send(r *rpc) {
	r.onePacket = cc.prefersChunks()
	small := r.call.BeforeSend == nil && cc.isSmall(r)
	if !small || r.record.Traced() {
		r.record.Mapping()
	}
	// The reply's Receive must be posted before the call is (RFC 8166, 3.3.1).
	if cc.calls.len+cc.reserved > cc.receives {
		if err := cc.addReceives(min(receiveBatch, cc.maxCredits+cc.reserved-cc.receives)); err != nil {
			cc.fail(err)
			return
		}
	}

	cc.beginHeader(r)
	var (
		chunks trace.Chunks
		err    error
	)
	if !small {
		cc.marshallers++
		cc.mu.UnlockWithNoWork()
		if err = r.call.beforeSend(r.size); err == nil {
			chunks, err = cc.marshal(r)
		}
		cc.mu.Lock()
		cc.marshallers--
		if cc.marshallers == 0 && cc.marshalled != nil {
			close(cc.marshalled)
		}
	}
	var send *sendq.Request
	switch {
	case cc.ended():
		return
	case r.cause != nil:
		err = r.cause // it was cancelled meanwhile, and the peer has heard nothing of it
	case err == nil:
		send, err = cc.newCallSend(r, chunks)
	}
	if err != nil {
		cc.end(r, nil, err)
		return
	}
	r.record.Sending(cc.trace, chunks)
	cc.post(r, send, chunks)
}

// newCallSend returns the Send of a call whose header is complete.
func (cc *clientConn) newCallSend(r *rpc, chunks trace.Chunks) (*sendq.Request, error) {
	if b := r.message; b != nil {
		r.message = nil
		return cc.sq.NewSendOf(b), nil
	}
	msg, payloads, size := r.inlinePart(chunks)
	return cc.newSend(r.record, r.offered, msg, payloads, size)
}

// post posts a REG_MR for each of the call's keys and then its Send, as one chain.
func (cc *clientConn) post(r *rpc, send *sendq.Request, chunks trace.Chunks) {
	n := &cc.counters.N
	r.state = sent
	r.sends++
	if r.sends > 1 {
		n[observe.Resends]++
		cc.awaitResent(r)
	}
	n[observe.BytesSent] += uint64(r.size.call)
	if chunks != 0 {
		countChunks(&cc.counters, chunks, 1, len(r.offered.Writes))
		r.keys = r.mrs.Len()
		cc.keys += r.keys
		n[observe.RegMR] += uint64(r.keys)
		cc.pushChain(r, r.mrs.Register(nil), trace.FastReg, trace.FastReg, nil)
	}
	send.Call = true
	cc.sq.Push(send, r.record)
	cc.sq.Post()
}

func countChunks(c *observe.Counters, chunks trace.Chunks, reads, writes int) {
	if chunks&trace.PositionZero != 0 {
		c.N[observe.LongCalls]++
	}
	if chunks&trace.ReadChunk != 0 {
		c.N[observe.ReadChunks] += uint64(reads)
	}
	if chunks&trace.ReplyChunk != 0 {
		c.N[observe.ReplyChunks]++
	}
	c.N[observe.WriteChunks] += uint64(writes)
}
