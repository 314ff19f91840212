package xprt

import (
	"encoding/binary"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/bufpool"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
)

const (
	// backCredits is the most backchannel calls in flight on a connection.
	backCredits = 8

	// spareReceives are posted beyond what the credits need, for strays.
	spareReceives = 4

	// readDepth is the most Reads that a server issues at once.
	readDepth = 128

	// clientReadDepth is how many a client offers to serve. It is what a ConnectX
	// has, because libevpl's server aborts if its card has less than is offered.
	clientReadDepth = 16
)

// A connState is where a connection is in its life. Any state can go to failed. A server's
// connection is never stale, and drains at Shutdown.
type connState uint8

const (
	connecting connState = iota // its handshake is under way
	open                        // takes calls
	stale                       // takes calls, but its client wants to replace it
	draining                    // takes no more calls, and ends when those that it has do
	failed                      // has ended, so nothing may be posted, but the peer may still reach its buffers
	closed                      // its queue pair is closed, and its buffers are freed
)

// A connLife is the life of a connection of any kind, and what is told of it. It is
// guarded by the connection's lock.
type connLife struct {
	observer *observe.Observer
	trace    *observe.Conn
	remote   netip.AddrPort
	state    connState
	openedAt time.Time // zero if the handshake never finished
}

// ended reports whether the connection has failed or is closed.
func (l *connLife) ended() bool { return l.state >= failed }

func (l *connLife) peer() slog.Attr { return slog.String("peer", l.remote.String()) }

// opened notes that the handshake has succeeded. how goes into the log.
func (l *connLife) opened(how ...slog.Attr) {
	l.openedAt = time.Now()
	if l.state == connecting { // It may have failed, or been told to drain, meanwhile.
		l.state = open
	}
	l.trace.Connected()
	l.observer.Log(slog.LevelInfo, "connected", append([]slog.Attr{l.peer()}, how...)...)
}

// closedFor notes that the connection is closed. orderly says that its peer ended it in
// good order.
func (l *connLife) closedFor(cause error, orderly bool) {
	l.state = closed
	switch {
	case l.openedAt.IsZero():
		l.trace.Close(cause) // Whoever tried to open it logs the failure.
	case orderly, errors.Is(cause, net.ErrClosed), errors.Is(cause, errReplaced):
		l.trace.Close(nil)
		l.observer.Log(slog.LevelInfo, "disconnected", l.peer(), slog.String("cause", cause.Error()))
	default:
		l.trace.Close(cause)
		l.observer.Log(slog.LevelWarn, "connection lost", l.peer(), slog.String("cause", cause.Error()))
	}
}

// An endpoint is what a client's and a server's connection have in common: a
// queue pair with its Receives, its send queue and its keep-alive. It is
// guarded by its owner's lock.
type endpoint struct {
	*connLife
	owner endpointOwner
	qp    verbs.QP
	info  verbs.Info // as it was before connecting; never changed
	sq    sendq.Queue

	inlineSend, inlineRecv int
	trailerLen             int // what a client that propagates adds to each Send, beyond inlineSend
	remoteInv              bool
	peerReads              bool // the peer serves Reads
	peerStated             bool // the peer sent private data

	receiveQueue
	keepAlive
}

// An endpointOwner is the client's or the server's side of a connection.
type endpointOwner interface {
	sendq.Owner

	// received handles a message, which it may not keep, and must pass wr to repost.
	// No lock is held.
	received(wc *verbs.WC, msg []byte, wr *verbs.RecvWR)

	// trim lets go of the calls kept for reuse, when the connection is idle.
	trim()
}

// init runs the application's sampler, so no lock may be held.
func (e *endpoint) init(owner endpointOwner, life *connLife, qp verbs.QP, lock observe.Locker, counters *observe.Counters, pool *bufpool.Pool) {
	e.owner, e.connLife = owner, life
	e.qp, e.info = qp, qp.Info()
	e.remote, e.trace = e.info.RemoteAddr, e.observer.Open(qp, lock, counters)
	if e.info.Caps.Lends {
		e.receives = e.info.Caps.RecvDepth
	}
	e.sq.Init(owner, qp, pool, e.trace)
	e.inlineSend, e.inlineRecv = rpcrdma.MinInline, rpcrdma.MinInline
}

// agree sets the inline thresholds from this side's sizes and the peer's
// private data, which it returns (RFC 8797, 4.2).
func (e *endpoint) agree(send, recv int, param verbs.ConnParam) rpcrdma.PrivateData {
	peer, stated := rpcrdma.ParsePrivateData(param.PrivateData)
	e.peerStated = stated
	e.trace.Agree(param.PrivateData)
	e.peerReads = param.ResponderResources > 0
	e.inlineSend, e.inlineRecv = min(send, peer.RecvSize), min(recv, peer.SendSize)
	return peer
}

// start opens the send queue of a queue pair that has connected.
func (e *endpoint) start() {
	info := e.info
	e.sq.Start()
	e.opened(
		slog.String("provider", info.Provider.Name()), slog.String("registration", info.Registration), slog.String("note", info.Note),
		slog.Int("inline_send", e.inlineSend), slog.Int("inline_recv", e.inlineRecv))
}

func (e *endpoint) connInfo(credits int) ConnInfo {
	return ConnInfo{Verbs: e.qp.Info(), InlineSend: e.inlineSend, InlineRecv: e.inlineRecv, Credits: credits, RemoteInvalidation: e.remoteInv}
}

// postAside posts a request that belongs to no call.
func (e *endpoint) postAside(r *sendq.Request) {
	record := e.trace.Aside()
	e.sq.Push(r, record)
	record.Release()
	e.sq.Post()
}

// newSend returns a Send of h and, if h is an RDMA_MSG, of the message. size
// is what they add to the header. record is the call's, if this end makes it.
func (e *endpoint) newSend(record *observe.Record, h *rpcrdma.Header, msg []byte, payloads []Payload, size int) (*sendq.Request, error) {
	send, b, err := e.sq.NewSend(h.Len() + size + e.trailerLen)
	if err != nil {
		return nil, err
	}
	b = h.Append(b)
	if h.Proc == rpcrdma.ProcMsg {
		b = rpcmsg.AppendWhole(b, msg, payloads)
	}
	send.SetBuffer(e.appendTrailer(b, record))
	return send, nil
}

// sendSmall sends a call or a reply of that whole size, for which no chunks were offered.
// call is as in sendq.Request.
func (e *endpoint) sendSmall(note *observe.Note, xid uint32, credits int, msg []byte, payloads []Payload, size int, call bool) (err error) {
	size += rpcrdma.MinHeaderLen + e.trailerLen
	var send *sendq.Request
	b := e.sq.Bundled(size, note, call)
	if b == nil {
		if send, b, err = e.sq.NewSend(size); err != nil {
			return err
		}
	}
	b = chunks.AppendNone(b, xid, credits)
	if len(payloads) == 0 {
		b = append(b, msg...)
	} else {
		b = rpcmsg.AppendWhole(b, msg, payloads)
	}
	e.appendTrailer(b, note.Record)
	if send != nil {
		send.Call = call
		e.sq.Push(send, note.Pushing(&send.Trace, send.CID))
		e.sq.Post()
	}
	return nil
}

// appendTrailer ends a Send with its call's trace context, if the peer expects that.
func (e *endpoint) appendTrailer(send []byte, record *observe.Record) []byte {
	if e.trailerLen == 0 {
		return send
	}
	return record.AppendTrailer(send)
}

// sendInline sends a message that has no chunks. It is traced with record, or
// with the connection if that is nil.
func (e *endpoint) sendInline(record *observe.Record, h *rpcrdma.Header, msg []byte, payloads []Payload, size int) {
	if e.ended() {
		return
	}
	switch send, err := e.newSend(nil, h, msg, payloads, size); {
	case err != nil:
		e.fail(err)
	case record == nil:
		e.postAside(send)
	default:
		e.sq.Push(send, record)
		e.sq.Post()
	}
}

// fail ends the connection. supervise's caller then cleans up.
func (e *endpoint) fail(cause error) {
	e.state = max(e.state, failed)
	e.qp.Disconnect(cause)
}

// close closes the queue pair of a connection in state failed, and returns why
// the connection ended. After it, neither the provider nor the peer touches any
// buffer. It waits for the completion handlers, so no lock may be held.
func (e *endpoint) close() error {
	_ = e.qp.Close() // the cause below is the error that matters
	return e.qp.Err()
}

// release frees what the endpoint holds after close, and wakes the send queue's
// waiters.
func (e *endpoint) release(cause error) {
	e.state = closed
	e.sq.Close()
	for _, slab := range e.slabs {
		e.info.Provider.Free(slab)
	}
	e.slabs = nil
	e.closedFor(cause, errors.Is(cause, verbs.ErrDisconnected))
}

func word(b []byte) uint32 { return binary.BigEndian.Uint32(b) }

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
