package xprt

import (
	"errors"
	"fmt"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// reply posts the handler's reply, whose whole length is size. A worker sets
// mayYield: if other calls are running, it may wait a moment for their replies, so
// that all leave in one system call.
func (s *serverCall) reply(size int64, mayYield bool) {
	c := s.conn
	c.mu.Lock()
	c.unanswered--
	more := mayYield && c.unanswered > 0
	if lent := s.post(size); !lent {
		s.settle()
	}
	c.unlockAndRun(more)
}

// post posts the Writes and the Send as one chain. It reports whether the
// provider now holds the handler's buffers, in which case Completed follows.
func (s *serverCall) post(size int64) (lent bool) {
	c, h, resp := s.conn, &s.header, &s.resp
	if c.ended() {
		s.err = s.connLost()
		return false
	}
	if s.needs.Kinds == 0 && size <= int64(s.needs.MaxReply) {
		c.counters.N[observe.BytesSent] += uint64(size)
		if err := c.sendSmall(&s.note, h.XID, c.grant.Credits, resp.Msg, resp.Payloads, int(size), false); err != nil {
			c.fail(err)
			s.err = s.connLost()
		}
		return false
	}
	var (
		key        uint32
		invalidate bool
	)
	if s.needs.Kinds != 0 && c.remoteInv {
		key, invalidate = chunks.KeyToInvalidate(h)
	}
	h.Reads, h.Credits, h.Proc = h.Reads[:0], uint32(c.grant.Credits), rpcrdma.ProcMsg
	var (
		rest int
		err  error
	)
	s.unplaced, rest, err = chunks.Fit(h, resp.Payloads, s.unplaced[:0], size, c.server.limits.maxMessage, c.inlineSend)
	if err != nil {
		s.refuse(err)
		return false
	}
	long := h.Len()+rest > c.inlineSend // it then goes in the Reply chunk (RFC 8166, section 3.5.3)
	inline := rest
	if long {
		h.Proc, inline = rpcrdma.ProcNoMsg, 0
	}
	send, b, err := c.sq.NewSend(h.Len() + inline)
	if err != nil {
		c.fail(err)
		s.err = s.connLost()
		return false
	}

	for i, chunk := range h.Writes {
		w := chunkWriter{call: s, chunk: chunk}
		if i < len(resp.Payloads) && len(chunk) > 0 {
			w.write(resp.Payloads[i].Data)
		}
		lent = w.close() || lent
	}
	w := chunkWriter{call: s, chunk: h.Reply}
	if long {
		rpcmsg.Pieces(resp.Msg, s.unplaced, w.write)
	}
	lent = w.close() || lent

	b = h.Append(b)
	if !long {
		b = rpcmsg.AppendWhole(b, resp.Msg, s.unplaced)
	}
	send.SetBuffer(b)
	send.Pulled = s.needs.Pulled
	if invalidate {
		send.Op, send.InvalidateKey, send.Trace.Invalidated = verbs.OpSendWithInv, key, key
		c.counters.N[observe.RemoteInv]++
	}
	if lent {
		send.Waiter, s.step = s, stepEnd
		c.beginIO()
	}
	c.counters.N[observe.BytesSent] += uint64(size)
	c.sq.Push(send, s.note.Pushing(&send.Trace, send.CID))
	c.sq.Post()
	return lent
}

// refuse answers the call with ERR_CHUNK, if the connection is still there.
// The connection's lock must be held.
func (s *serverCall) refuse(cause error) {
	c := s.conn
	s.err = cause
	if c.ended() || errors.Is(cause, ErrConnLost) {
		return
	}
	s.err = fmt.Errorf("%w: %w", errRefused, cause)
	c.logRefusal(s.header.XID, cause)
	h := chunks.ErrorHeader(s.header.XID, rpcrdma.Version, c.grant.Credits)
	send, err := c.newSend(nil, &h, nil, nil, 0)
	if err != nil {
		c.fail(err)
		return
	}
	c.sq.Push(send, s.note.Pushing(&send.Trace, send.CID))
	c.sq.Post()
}

var errRefused = errors.New("answered with ERR_CHUNK")

// A chunkWriter pushes the Writes that fill a chunk from its start.
type chunkWriter struct {
	call  *serverCall
	chunk rpcrdma.Chunk // the segments that are not yet full
	used  uint32        // of chunk[0]
	wrote bool
}

// write needs room for p in the chunk.
func (w *chunkWriter) write(p []byte) {
	for len(p) > 0 {
		seg := &w.chunk[0]
		if w.used == seg.Length {
			w.chunk, w.used = w.chunk[1:], 0
			continue
		}
		n := min(uint32(len(p)), seg.Length-w.used)
		w.call.transfer(verbs.OpWrite, trace.Write, seg.Handle, seg.Offset+uint64(w.used), p[:n])
		p, w.used, w.wrote = p[n:], w.used+n, true
	}
}

// close sets the segments' lengths to what was written, which is how the client
// learns it (RFC 8166, section 3.4.6). It reports whether anything was written.
func (w *chunkWriter) close() bool {
	for i := range w.chunk {
		w.chunk[i].Length, w.used = w.used, 0
	}
	return w.wrote
}
