package xprt

import (
	"fmt"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
)

// plan checks a call against the protocol and the limits, and works out what it needs. It
// copies body, the inline part, and allocates nothing else that depends on the peer's numbers.
func (s *serverCall) plan(body []byte) error {
	c, p := s.conn, &s.needs
	if err := p.Plan(&s.header, body, chunks.Limits{MaxMessage: c.server.limits.maxMessage, InlineSend: c.inlineSend, PeerReads: c.peerReads}); err != nil {
		return err
	}
	if p.Long > 0 {
		body = nil // assemble checks the message, once it has been read
	}
	s.inline, s.payloads = append(s.inline[:0], body...), s.payloads[:0]
	for _, position := range p.Positions {
		s.payloads = append(s.payloads, Payload{Position: position})
	}
	req := &s.req // which reset has zeroed
	req.Msg, req.Payloads, req.WriteChunks, req.MaxReply = s.inline, s.payloads, p.WriteSizes, p.MaxReply
	req.LocalAddr, req.RemoteAddr, req.TLS = c.info.LocalAddr, c.remote, c.info.TLS
	req.Conn, req.Origin.Conn = c, serverSide{c}
	return nil
}

// pull posts the Reads of a call that has its memory. All its chunks go into
// one buffer, one after another.
func (s *serverCall) pull(onReader bool) {
	c := s.conn
	if s.needs.Pulled == 0 {
		s.dispatch(onReader)
		return
	}
	if s.pulled == nil {
		var err error
		s.pulled, err = c.pool.Get(s.needs.Pulled)
		if err != nil {
			s.fail(fmt.Errorf("allocating %d bytes for Read chunks: %w", s.needs.Pulled, err))
			return
		}
	}

	c.mu.Lock()
	if c.ended() {
		c.mu.UnlockWithNoWork()
		s.fail(s.connLost())
		return
	}
	s.note.Await(trace.ForRead)
	var read *sendq.Request
	rest := s.pulled
	for _, seg := range s.header.Reads {
		if seg.Length > 0 {
			read = s.transfer(verbs.OpRead, trace.Read, seg.Handle, seg.Offset, rest[:seg.Length])
			rest = rest[seg.Length:]
		}
	}
	read.Waiter, s.step = s, stepDispatch
	c.beginIO()
	c.sq.Post()
	c.unlockAndRun(false)
}

// transfer pushes a Read or a Write.
func (s *serverCall) transfer(op verbs.Opcode, kind trace.Kind, key uint32, addr uint64, buf []byte) *sendq.Request {
	r := s.conn.sq.New(op, kind)
	r.RemoteKey, r.RemoteAddr, r.Trace.RKey = key, addr, key
	r.SetBuffer(buf)
	r.Early = op == verbs.OpWrite && len(buf) <= s.conn.info.Caps.GroupedWrite
	s.conn.sq.Push(r, s.note.Record)
	return r
}

// assemble makes the Request from the chunks that were pulled.
func (s *serverCall) assemble() error {
	reads, rest := s.header.Reads, s.pulled
	if s.needs.Long > 0 {
		n, _ := chunks.FirstRead(reads)
		s.req.Msg, reads, rest = rest[:s.needs.Long:s.needs.Long], reads[n:], rest[s.needs.Long:]
		if !rpcmsg.Is(s.req.Msg, s.header.XID, rpcmsg.TypeCall) {
			return chunks.ErrNotCall
		}
		s.note.Name(s.req.Msg)
	}
	for i := range s.payloads {
		n, size := chunks.FirstRead(reads)
		p := &s.payloads[i]
		p.Data = chunks.WithoutPadding(rest[:size:size], word(s.req.Msg[p.Position-4:]))
		reads, rest = reads[n:], rest[size:]
	}
	return nil
}
