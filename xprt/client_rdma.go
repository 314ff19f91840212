package xprt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/frwr"
	"github.com/xprtrdma/xprtrdma/internal/pin"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/alarm"
	"github.com/xprtrdma/xprtrdma/xprt/internal/bufpool"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/policy"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
)

const (
	// maxIdleBytes is the most that the process's clients keep for reuse, in Reply
	// chunks and send buffers that no call holds. A gateway has a client for each of its own.
	maxIdleBytes = 64 << 20

	// maxCopied bounds the bytes of cancelled calls that a Client's software
	// providers keep, to serve a server's late Read.
	maxCopied = 64 << 20

	// receiveBatch is how many Receives a client adds as its depth grows.
	receiveBatch = 8

	// maxLockedCopy is the most bytes of a call that are copied under the
	// connection's lock. Dropping the lock for fewer would cost more than it saves.
	maxLockedCopy = 8192

	// busyCalls is how many calls in flight make a connection busy, for verbs.Caps.BestSend.
	busyCalls = 4

	// memlockTimeout is how long a call waits for room to lock its memory, while no other
	// call of its connection holds any.
	memlockTimeout = 10 * time.Second

	// maxReplySegments bounds the header of a reply, which repeats its call's.
	maxReplySegments = 1024

	// pulseInterval is how long calls wait with no reply before the server is probed.
	pulseInterval = time.Second
)

var (
	idleBuffers = bufpool.Allowance{Limit: maxIdleBytes}

	errTooMuchToCopy = fmt.Errorf("%w: cancelled calls have over %d MiB that the server may still read", errReplaced, maxCopied>>20)
)

// Dial connects to addr by RDMA. Its port is 20049 if it has none. cfg may be nil.
// ctx bounds only this call, which does not retry. A failure to connect is an
// [*OpError].
func Dial(ctx context.Context, p verbs.Provider, addr string, cfg *Config) (*Client, error) {
	if p == nil {
		return nil, errNoProvider
	}
	if cfg != nil && cfg.TLS != nil {
		return nil, errors.New("xprt: Config.TLS is for DialTCP; on RDMA, give it to the provider, as in iwarp.Config")
	}
	d := &rdmaDialer{provider: p}
	return newClient(ctx, withPort(addr), cfg, observe.Client, d.open)
}

// An rdmaDialer makes the wires of one Client, and has what they share.
type rdmaDialer struct {
	provider verbs.Provider
	server   pin.Server
	copied   atomic.Int64 // bytes that providers hold for cancelled calls; see maxCopied

	warnedOfReplyChunk, warnedOfOddSink atomic.Bool
}

// An rdmaWire carries a connection's calls by RPC-over-RDMA (RFC 8166).
type rdmaWire struct {
	// These do not change once the connection is open, and the pools have locks of their own.
	cc       *clientConn
	dialer   *rdmaDialer
	reserved int // Receives that are not for replies
	chunks   chunks.Conn

	header rpcrdma.Header // of the message being received; belongs to the receive handler

	endpoint
	keys  int // that calls have registered; each may yet need a slot for a LOCAL_INV
	pulse pulse
}

func (d *rdmaDialer) open(ctx context.Context, c *Client) (*clientConn, error) {
	reserved := spareReceives
	if c.cfg.Backchannel != nil {
		reserved += backCredits
	}
	w := new(rdmaWire)
	cfg := verbs.QPConfig{
		// A usual call takes up to five slots: two REG_MRs, a Send and two LOCAL_INVs.
		// hasRoom keeps half of all slots free.
		SendDepth: 6*c.cfg.Credits + 128,
		RecvDepth: c.cfg.Credits + reserved,
		Lent:      func(wc *verbs.WC, msg []byte) { w.onReceive(wc, msg, nil) },
		LentSize:  max(c.cfg.InlineSize, linuxInline), // Linux's server ignores a smaller size
	}
	cfg.ServerName, _, _ = net.SplitHostPort(c.addr) // which has had its port added
	err := verbs.Dial(ctx, d.provider, d.server.Addr(c.addr), cfg, func(ctx context.Context, qp verbs.QP) error {
		*w = rdmaWire{cc: c.newConn(), dialer: d, reserved: reserved}
		w.receiveSize = cfg.LentSize
		err := w.handshake(ctx, qp)
		if err != nil {
			w.cc.discard(err)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	d.server.Answered(c.addr, w.remote.Addr())
	return w.cc, nil
}

// rdmaSide is a client's connection with its wire, as the owner of an endpoint.
type rdmaSide struct {
	*clientConn
	wire *rdmaWire
}

func (s rdmaSide) received(wc *verbs.WC, msg []byte, wr *verbs.RecvWR) { s.wire.received(wc, msg, wr) }

// handshake posts the first Receives and opens the queue pair.
func (w *rdmaWire) handshake(ctx context.Context, qp verbs.QP) (err error) {
	cc, cfg, provider := w.cc, &w.cc.client.cfg, qp.Info().Provider
	w.chunks = chunks.Conn{
		MRs:     frwr.NewPoolOn(qp, &w.sq),
		Buffers: bufpool.New(provider, maxIdleBytes).Within(&idleBuffers),
		Zeroed:  bufpool.New(provider, maxIdleBytes).Within(&idleBuffers),
	}
	cc.wire, w.pulse.alarm.Ring = w, w.onPulse
	w.init(rdmaSide{cc, w}, &cc.connLife, qp, &cc.mu, &cc.counters, w.chunks.Buffers)

	cc.credits = 1 // until the first reply (RFC 8166, 3.3.3)
	cc.maxCredits = min(cfg.Credits, w.info.Caps.RecvDepth-w.reserved)
	if cc.maxCredits < 1 {
		return fmt.Errorf("the device's receive queue has only %d slots", w.info.Caps.RecvDepth)
	}
	w.remoteInv = w.info.Caps.RemoteInvalidation && !cfg.NoRemoteInvalidation
	if !w.info.Caps.Lends {
		cc.mu.Lock()
		err = w.addReceives(w.reserved + 1)
		cc.mu.UnlockWithNoWork()
	}
	if err != nil {
		return err
	}
	private := rpcrdma.PrivateData{RemoteInvalidation: w.remoteInv, SendSize: w.callSize(), RecvSize: cfg.InlineSize}
	return w.qp.Connect(ctx, verbs.ConnParam{PrivateData: w.trace.AppendOffer(private.Append(nil)), ResponderResources: clientReadDepth, InitiatorDepth: 1})
}

// callSize returns the longest Send that this end offers to make.
func (w *rdmaWire) callSize() int {
	if w.cc.client.longCalls && w.info.Caps.Lends {
		return longCallInline
	}
	return w.cc.client.cfg.InlineSize
}

func (w *rdmaWire) start() {
	w.agree(w.callSize(), w.cc.client.cfg.InlineSize, w.qp.Info().Peer)
	if w.peerStated { // so later Receives need be no larger than it has said
		w.receiveSize = max(w.inlineRecv, linuxInline)
	}
	if w.trace.Propagates() {
		w.trailerLen = observe.TrailerLen
		w.inlineSend -= w.trailerLen
	}
	w.chunks.InlineSend, w.chunks.InlineRecv, w.chunks.PeerStated = w.inlineSend, w.inlineRecv, w.peerStated
	w.endpoint.start()
}

// hasRoom keeps a slot of the send queue for the LOCAL_INV that every key may need.
func (w *rdmaWire) hasRoom() bool { return w.sq.Room()-w.keys > w.sq.Depth()/2 }

func (w *rdmaWire) backlogged() bool { return false }

func (w *rdmaWire) takeFlush() bool { return w.sq.TakeFlush() }

func (w *rdmaWire) flush(more bool) { w.qp.Flush(more) }

func (w *rdmaWire) send(r *rpc) {
	cc := w.cc
	if w.info.Caps.SilentDeath && !w.pulse.running {
		w.startPulse()
	}
	// The reply's Receive must be posted before the call is (RFC 8166, 3.3.1).
	if cc.calls.Len()+w.reserved > w.receives {
		if err := w.addReceives(min(receiveBatch, cc.maxCredits+w.reserved-w.receives)); err != nil {
			w.fail(err)
			return
		}
	}
	if cc.calls.Len() > busyCalls {
		r.offer.BestSend = w.info.Caps.BestSend
	}

	switch {
	case rpcrdma.MinHeaderLen+r.size.Call > min(w.inlineSend, cmp.Or(r.offer.BestSend, maxLockedCopy)):
	case !w.chunks.ReplyFitsInline(r.size, len(r.call.Sinks), r.offer.BestSend):
	default: // The call is small, so only signing it needs the lock dropped.
		if r.call.BeforeSend == nil || cc.prepare(r, (*rpc).sign) {
			w.postSmall(r)
		}
		return
	}
	h := &r.keep().header
	h.Reset()
	h.XID, h.Version, h.Credits, h.Proc = r.XID, rpcrdma.Version, uint32(cc.maxCredits), rpcrdma.ProcMsg
	r.note.Mapping()
	r.offer.Header = h
	r.owner, r.offer.Conn, r.offer.Hints = w, &w.chunks, verbs.MayCopy|verbs.NoWait
	switch {
	case !cc.prepare(r, (*rpc).signAndMarshal):
	case r.offer.Hints&verbs.NoWait != 0:
		w.post(r)
	default:
		cc.unlocked++
		go w.sendSlowly(r)
	}
}

// postSmall posts a call that has no chunks.
func (w *rdmaWire) postSmall(r *rpc) {
	cc, call := w.cc, r.call
	if r.note.Traced() {
		r.note.Mapping()
	}
	r.offer.Header = &chunks.None
	r.note.Sending(w.trace, 0)
	if err := w.sendSmall(&r.note, r.XID, cc.maxCredits, call.Msg, call.Payloads, r.size.Call, true); err != nil {
		cc.end(r, nil, err)
		return
	}
	cc.noteSent(r)
}

// signAndMarshal is a step of prepare. If a buffer cannot be mapped at once, it leaves the
// call unmarshalled, and says so by taking NoWait out of the offer's hints.
func (r *rpc) signAndMarshal() error {
	if err := r.sign(); err != nil {
		return err
	}
	err := r.owner.marshal(r)
	if err != nil && errors.Is(err, verbs.ErrWouldBlock) {
		r.offer.Withdraw()
		r.offer.Hints &^= verbs.NoWait
		return nil
	}
	return err
}

// sendSlowly sends a call whose buffers a device must register, which is slow and may have
// to wait for other calls to unlock their memory. It runs on a goroutine of the call's own,
// so that such calls register side by side, and hold up no completions.
func (w *rdmaWire) sendSlowly(r *rpc) {
	cc := w.cc
	var silence policy.Silence
	for again := false; ; again = true {
		err := r.offer.InTurn(again, func() error { return w.marshal(r) })
		cc.Lock()
		switch {
		case cc.ended(), r.cause != nil:
		case err != chunks.ErrNoTurn && !errors.Is(err, verbs.ErrWouldBlock):
		case err != chunks.ErrNoTurn && w.keys == 0 && silence.Observe(time.Now(), cc.replies) > memlockTimeout:
		default:
			cc.mu.UnlockWithNoWork()
			continue
		}
		if cc.prepared(r, err) {
			w.post(r)
		}
		cc.UnlockAndRun()
		return
	}
}

// marshal chooses and maps a call's chunks. If its Send is large, it also encodes that into
// r.message. No lock is held.
func (w *rdmaWire) marshal(r *rpc) error {
	call, h := r.call, r.offer.Header
	if err := chunks.Marshal(&r.offer, call.Msg, call.Payloads, call.Sinks, r.size); err != nil {
		return err
	}
	if r.offer.HasReplyChunk() {
		w.warnOfCopies(r)
	}
	msg, payloads, size := r.inlinePart()
	switch size += h.Len(); {
	case size > w.inlineSend:
		return fmt.Errorf("%w: the call needs %d segments, which do not fit in a Send of %d bytes", ErrTooLarge, r.offer.MRs.Len(), w.inlineSend)
	case size > maxLockedCopy:
		b, err := w.chunks.Buffers.Get(size + w.trailerLen)
		if err != nil {
			return fmt.Errorf("allocating a send buffer: %w", err)
		}
		r.message = w.appendTrailer(rpcmsg.AppendWhole(h.Append(b[:0]), msg, payloads), r.note.Record)
	}
	return nil
}

// inlinePart returns what of a call follows the header in its Send, and the length of that.
func (r *rpc) inlinePart() (msg []byte, payloads []Payload, size int) {
	switch {
	case r.offer.Kinds&trace.PositionZero != 0:
		return nil, nil, 0
	case r.offer.Kinds&trace.ReadChunk != 0:
		return r.call.Msg, nil, len(r.call.Msg)
	}
	return r.call.Msg, r.call.Payloads, r.size.Call
}

// warnOfCopies logs, once for each cause, that a call's Sinks are filled by a copy. The data
// is right with or without one, so only the log can tell. Small copies are too common and
// too cheap to mention.
func (w *rdmaWire) warnOfCopies(r *rpc) {
	var cause, cure string
	odd := slices.IndexFunc(r.call.Sinks, func(sink []byte) bool { return len(sink) >= 64<<10 && chunks.NeedsPadding(sink) })
	switch long := r.offer.Header.HasReply; {
	case long && rpcrdma.MinHeaderLen+r.size.Sinks > w.inlineRecv && !w.dialer.warnedOfReplyChunk.Swap(true):
		cause = fmt.Sprintf("the call has %d Sinks, and the rest of its reply may have %d bytes; Write chunks need at most %d Sinks, and a rest that fits inline, in %d bytes",
			len(r.call.Sinks), r.size.MaxReply, chunks.MaxWriteChunks, w.inlineRecv)
		cure = "bound the result, with oncrpc's max tags or MaxResult, or with Call.MaxReply; or raise InlineSize at both ends"
	case !long && odd >= 0 && !w.dialer.warnedOfOddSink.Swap(true):
		cause = fmt.Sprintf("a sink has %d bytes, and some servers need room for the XDR padding", len(r.call.Sinks[odd]))
		cure = "make its length a multiple of 4"
	default:
		return
	}
	m := rpcmsg.MethodOf(r.call.Msg)
	w.observer.Log(slog.LevelWarn, "sinks are filled by a copy", w.peer(),
		slog.String("procedure", fmt.Sprintf("%d.%d/%d", m.Program, m.Version, m.Procedure)), slog.String("cause", cause), slog.String("cure", cure))
}

// post posts a REG_MR for each of the call's keys and then its Send, as one chain.
func (w *rdmaWire) post(r *rpc) {
	cc, kinds := w.cc, r.offer.Kinds
	send, err := w.newCallSend(r)
	if err != nil {
		cc.end(r, nil, err)
		return
	}
	r.note.Sending(w.trace, kinds)
	cc.noteSent(r)
	send.Call = true
	if kinds == 0 {
		w.sq.Push(send, r.note.Pushing(&send.Trace, send.CID))
		w.sq.Post()
		return
	}
	countChunks(&cc.counters, kinds, 1, len(r.offer.Header.Writes))
	r.keys = r.offer.MRs.Len()
	w.keys += r.keys
	cc.counters.N[observe.RegMR] += uint64(r.keys)
	w.sq.For(r.note.Record, &r.offer.MRs, trace.FastReg, send)
	_, _ = w.sq.PostSend(r.offer.MRs.Register(&send.SendWR)) // A failure ends the connection.
}

// newCallSend returns the Send of a call whose header is complete.
func (w *rdmaWire) newCallSend(r *rpc) (*sendq.Request, error) {
	if b := r.message; b != nil {
		r.message = nil
		return w.sq.NewSendOf(b), nil
	}
	msg, payloads, size := r.inlinePart()
	return w.newSend(r.note.Record, r.offer.Header, msg, payloads, size)
}

// free gives back the MRs and buffers of a call that has left the connection. No lock is held.
func (w *rdmaWire) free(r *rpc) {
	if r.reply != nil {
		r.offer.Free(r.call.Sinks, r.reply.Placed)
	} else {
		r.offer.Free(nil, nil)
	}
	if r.copied > 0 {
		w.dialer.copied.Add(-r.copied)
	}
	if r.message != nil {
		w.chunks.Buffers.Put(r.message)
	}
	r.owner = nil
}

// received handles a message, for endpointOwner.
func (w *rdmaWire) received(wc *verbs.WC, msg []byte, wr *verbs.RecvWR) {
	cc, h := w.cc, &w.header
	n, err := h.Parse(msg, maxReplySegments)
	// The message is copied out before the lock is taken, since it may be large.
	// Nearly always it is a reply, so it goes straight into one.
	reply := newReply()
	reply.inline = append(reply.inline[:0], msg[n:]...)
	kind := chunks.KindOf(h, err, reply.inline)

	cc.Lock()
	w.sq.BeginCompletion(wc)
	kept := false
	switch r := cc.awaiting(h.XID); {
	case kind == chunks.Answer && r != nil:
		kept = w.answer(r, reply, err, wc)
	case wc.Flags&verbs.WithInv != 0:
		w.traceAside(wc)
		w.fail(foreignKey(wc))
	case kind == chunks.Callback:
		w.traceAside(wc)
		w.takeCallback(reply.inline)
		reply.inline = nil // the handler has it now
	default:
		w.traceAside(wc)
		cc.counters.N[observe.Strays]++
	}
	w.repost(wr)
	cc.UnlockAndRun()
	if !kept {
		reply.Release()
	}
}

// foreignKey is the error for a server that breaks RFC 8797, 4.1.
func foreignKey(wc *verbs.WC) error {
	return fmt.Errorf("%w: the server invalidated key %#x, which that call did not offer", ErrBadReply, wc.InvalidatedKey)
}

// answer takes in the answer to r, whose header is w.header unless parseErr is
// set, and whose inline bytes are in reply. It reports whether it has kept reply.
func (w *rdmaWire) answer(r *rpc, reply *Reply, parseErr error, wc *verbs.WC) (kept bool) {
	cc := w.cc
	if r.state == abandoned {
		w.traceAside(wc)
	} else {
		r.note.Received(w.trace, wc)
	}
	if wc.Flags&verbs.WithInv != 0 {
		before := r.offer.MRs.Len()
		if !r.offer.MRs.RemoteInvalidated(wc.InvalidatedKey) {
			w.fail(foreignKey(wc))
			return false
		}
		cc.counters.N[observe.RemoteInv] += uint64(before - r.offer.MRs.Len())
	}
	if parseErr == nil {
		// A grant of zero is forbidden, and would stop the connection for good (RFC 8166, 3.3.1).
		cc.credits = int(min(max(w.header.Credits, 1), uint32(cc.maxCredits)))
	}
	if !cc.countReply(r) {
		return false
	}
	if parseErr != nil {
		r.err = fmt.Errorf("%w: %w", ErrBadReply, parseErr)
	} else if r.err = r.unmarshal(&w.header, reply); r.err == nil {
		r.reply, kept = reply, true
	}
	cc.finish(r)
	return kept
}

// unmarshal fills in reply, which has the inline bytes, from its header.
func (r *rpc) unmarshal(h *rpcrdma.Header, reply *Reply) (err error) {
	if h.Proc == rpcrdma.ProcError {
		return refusal(h)
	}
	if len(r.call.Sinks) == 0 && h.Proc == rpcrdma.ProcMsg && !chunks.Any(h) {
		reply.Msg = reply.inline
		return nil
	}
	if reply.Placed, reply.dirty, err = r.offer.Unmarshal(h, r.call.Sinks, reply.Placed); err != nil {
		return fmt.Errorf("%w: %w", ErrBadReply, err)
	}
	reply.Msg = reply.inline
	return nil
}

// refusal is the error that an RDMA_ERROR stands for (RFC 8166, 4.5).
func refusal(h *rpcrdma.Header) error {
	if h.Code == rpcrdma.CodeVers {
		return fmt.Errorf("%w: it has versions %d to %d", ErrVersion, h.VersionLow, h.VersionHigh)
	}
	return ErrChunk
}

// completeChunks finishes the reply of a call that has offered a buffer of the transport's
// own, once the peer can no longer change it.
func (r *rpc) completeChunks(reply *Reply) error {
	if reply.dirty > 0 {
		reply.chunk, reply.pool = r.offer.TakeReplyChunk(), r.offer.Conn.Zeroed
		reply.Msg = reply.chunk[:reply.dirty:reply.dirty]
	} else if !r.offer.Accept(r.call.Sinks) {
		return ErrChunk
	}
	return nil
}

// beginUnmap prepares the send queue for a LOCAL_INV for each of a call's valid keys
// (RFC 8166, 4.4.1), of which the last is traced as last. It reports false if the
// connection has failed, and teardown then sees to the call.
func (w *rdmaWire) beginUnmap(r *rpc, last trace.Kind) bool {
	if w.ended() {
		return false
	}
	r.note.Await(trace.ForInvalidation)
	w.cc.counters.N[observe.LocalInv] += uint64(r.offer.MRs.Len())
	w.sq.For(r.note.Record, &r.offer.MRs, last, nil)
	return true
}

func (w *rdmaWire) unmap(r *rpc) {
	if w.beginUnmap(r, trace.LocalInvDone) {
		w.chunks.MRs.UnmapAsync(&r.offer.MRs, r.kept.unmapped)
	}
}

// unmapped ends an async unmap. The send queue reports only success, and holds the lock.
func (r *rpc) unmapped(error) { r.reclaimed() }

func (w *rdmaWire) revoke(r *rpc) {
	detach := w.reserveDetach(r)
	if !w.beginUnmap(r, trace.LocalInvWake) {
		return
	}
	tooMuch := !detach && w.chunks.MRs.CanDetach(&r.offer.MRs)
	w.chunks.MRs.Revoke(&r.offer.MRs, detach, func(error) {
		if err := w.qp.Err(); err != nil { // as where the device gives keys out again
			w.fail(err)
		}
		r.reclaimed()
	})
	if tooMuch {
		w.cc.retire(errTooMuchToCopy) // the server's late Read will end it
	}
}

// needsGrace reports true where the server's late access would end the connection.
func (w *rdmaWire) needsGrace(r *rpc) bool { return r.offer.MRs.Len() > 0 && !w.reserveDetach(r) }

// reserveDetach reports whether a call's keys can be taken from its buffers and yet
// go on answering the server. For the Read chunks the provider makes a copy, for
// which this reserves room.
func (w *rdmaWire) reserveDetach(r *rpc) bool {
	if !w.chunks.MRs.CanDetach(&r.offer.MRs) {
		return false
	}
	if r.copied > 0 || r.offer.MRs.Copied() {
		return true
	}
	var size int64
	for _, s := range r.offer.Header.Reads {
		size += int64(s.Length)
	}
	if w.dialer.copied.Add(size) > maxCopied && size > 0 {
		w.dialer.copied.Add(-size)
		return false
	}
	r.copied = size
	return true
}

// takeCallback takes in a call from the server, whose header is w.header. It keeps msg.
func (w *rdmaWire) takeCallback(msg []byte) {
	cc := w.cc
	switch {
	case w.ended():
	case cc.backCalls+w.sq.WaitingSends() >= 2*backCredits: // RFC 8167, 4.1
		w.fail(fmt.Errorf("the server has more backchannel calls in flight than its %d credits", backCredits))
	case chunks.Any(&w.header): // RFC 8167, 5.3
		h := chunks.ErrorHeader(w.header.XID, rpcrdma.Version, backCredits)
		w.sendInline(nil, &h, nil, nil, 0)
	default:
		cc.backCalls++
		go cc.serveCallback(&Request{Msg: msg, MaxReply: w.inlineSend - rpcrdma.MinHeaderLen, LocalAddr: w.info.LocalAddr, RemoteAddr: w.remote})
	}
}

func (w *rdmaWire) answerCallback(record *observe.Record, resp *Response, size int64) error {
	cc, h := w.cc, backHeader(word(resp.Msg))
	cc.Lock()
	defer cc.UnlockAndRun()
	cc.backCalls--
	if cc.client.cfg.Backchannel == nil {
		h.Credits = 1 // It has posted no Receives for more.
	}
	if size > int64(w.inlineSend-rpcrdma.MinHeaderLen) {
		h = chunks.ErrorHeader(h.XID, rpcrdma.Version, backCredits)
		w.sendInline(record, &h, nil, nil, 0)
		return fmt.Errorf("%w: the reply does not fit inline", ErrTooLarge)
	}
	w.sendInline(record, &h, resp.Msg, resp.Payloads, int(size))
	return nil
}

func (w *rdmaWire) release(cause error) {
	w.pulse.alarm.Stop()
	w.endpoint.release(cause)
}

func (w *rdmaWire) closePools() {
	w.chunks.Buffers.Close()
	w.chunks.Zeroed.Close()
}

func (w *rdmaWire) addTo(s *observe.Counters) {
	mrs, inUse := w.chunks.MRs.Size()
	s.N[observe.MRs] += uint64(mrs)
	s.N[observe.MRsInUse] += uint64(inUse)
}

// A pulse probes a server that has calls and sends no reply. When a server on
// TCP is killed, its kernel says so. On RoCE nothing does, and the provider finds
// out only when it has something to send. The alarm runs only while calls are out.
//
// A pulse never gives a connection up. That is left to the provider, and to the
// keep-alive, whose own probe must get a whole interval to complete.
type pulse struct {
	alarm   alarm.Alarm
	running bool
	replies uint64 // the connection's count when the alarm was set
	probing bool   // a probe has been posted and has not completed
}

// Completed implements sendq.Waiter.
func (p *pulse) Completed(bool) { p.probing = false }

func (w *rdmaWire) startPulse() {
	if p := &w.pulse; w.cc.client.cfg.KeepAlive >= 0 {
		p.running, p.replies = true, w.cc.replies
		p.alarm.Set(pulseInterval)
	}
}

func (w *rdmaWire) onPulse() {
	cc, p := w.cc, &w.pulse
	cc.Lock()
	defer cc.UnlockAndRun()
	p.running = false
	if cc.ended() || cc.calls.Len() == 0 {
		return
	}
	if p.replies == cc.replies && !p.probing {
		p.probing = true
		w.probe(false, p)
	}
	w.startPulse()
}
