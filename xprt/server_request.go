package xprt

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
	"github.com/xprtrdma/xprtrdma/xprt/internal/sendq"
)

var errNotCall = errors.New("the RPC message is not a call with the transport header's XID")

// plan checks a call's chunks against the protocol and the limits, and works
// out what it needs. It copies body, the inline part, and allocates nothing else
// that depends on the peer's numbers.
func (s *serverCall) plan(body []byte) error {
	c, h := s.conn, &s.header
	s.size = len(body)
	s.payloads, s.writeSizes = s.payloads[:0], s.writeSizes[:0]
	if len(h.Reads) > 0 {
		if err := s.planReads(len(body)); err != nil {
			return err
		}
	}
	switch limit := c.server.limits.maxMessage; {
	case s.size > limit:
		return tooLong(int64(s.size), limit)
	case s.chunks&trace.PositionZero != 0:
		body = nil // assemble checks the message, once it has been read
	case h.Proc == rpcrdma.ProcNoMsg: // RFC 8166, section 3.5.3
		return errors.New("RDMA_NOMSG has no position-zero Read chunk")
	case !rpcmsg.Is(body, h.XID, rpcmsg.TypeCall): // RFC 8166, section 4.2.1
		return errNotCall
	}
	maxReply, err := s.planReply()
	if err != nil {
		return err
	}
	s.inline = append(s.inline[:0], body...)
	req := &s.req // which reset has zeroed
	req.Msg, req.Payloads, req.WriteChunks = s.inline, s.payloads, s.writeSizes
	req.MaxReply, req.RemoteAddr, req.Conn = maxReply, c.info.RemoteAddr, c
	req.LocalAddr, req.TLS, req.Origin.Conn = c.info.LocalAddr, c.info.TLS, serverSide{c}
	return nil
}

func tooLong(size int64, limit int) error {
	return fmt.Errorf("%w: %d bytes or more, and MaxMessage is %d", ErrTooLarge, size, limit)
}

// planReads turns the Read chunks' positions, which count the whole message,
// into those of payloads, which do not count earlier payloads.
func (s *serverCall) planReads(inline int) error {
	reads, limit := s.header.Reads, s.conn.server.limits.maxMessage
	if !s.conn.peerReads {
		return errors.New("it has Read chunks, but the client connected with no responder resources")
	}
	slices.SortStableFunc(reads, func(a, b rpcrdma.ReadSegment) int { return cmp.Compare(a.Position, b.Position) })

	var (
		msgLen = int64(inline) // the length of the message without its payloads
		taken  int64           // the length of the payloads so far, with their padding
		least  = int64(8)      // the lowest position that the next payload may have
	)
	for len(reads) > 0 {
		n, size := chunks.FirstRead(reads)
		position := int64(reads[0].Position)
		reads = reads[n:]
		if position == 0 {
			if inline > 0 && s.header.Proc == rpcrdma.ProcMsg { // RFC 8166, section 3.5.3
				return errors.New("it has both inline bytes and a position-zero Read chunk")
			}
			s.chunks |= trace.PositionZero
			msgLen = size
		} else {
			at := position - taken
			if at < least || at > msgLen { // RFC 8166, section 3.4.5
				return fmt.Errorf("the Read chunk at position %d overlaps another or lies outside the message", position)
			}
			s.chunks |= trace.ReadChunk
			s.payloads = append(s.payloads, Payload{Position: int(at)})
			least, taken = at, taken+(size+3)&^3
		}
		if msgLen+taken > int64(limit) {
			return tooLong(msgLen+taken, limit)
		}
		s.pulledSize += int(size)
	}
	if s.chunks&trace.PositionZero != 0 {
		s.longSize = int(msgLen)
		if s.longSize < 8 {
			return errNotCall
		}
	}
	s.size, s.need = int(msgLen+taken), int64(s.pulledSize)
	return nil
}

// planReply adds the Write chunks and the Reply chunk that the call offers to what
// it needs from the budget, and returns its [Request.MaxReply]. A client may offer
// more than MaxMessage: that is no fault, but the excess is not used.
func (s *serverCall) planReply() (maxReply int, err error) {
	c, h := s.conn, &s.header
	limit := int64(c.server.limits.maxMessage)
	inline := c.inlineSend - rpcrdma.MinHeaderLen
	if len(h.Writes) == 0 && !h.HasReply {
		s.room = inline
		return min(inline, int(limit)), nil
	}
	reads := h.Reads
	h.Reads = nil
	inline = c.inlineSend - h.Len() // the reply repeats the other two lists (RFC 8166, sections 4.3.2 and 4.3.3)
	h.Reads = reads
	if inline < 0 {
		return 0, fmt.Errorf("its chunk lists do not fit in a reply of %d bytes", c.inlineSend)
	}
	long := h.Reply.Size()
	room := long
	for _, chunk := range h.Writes {
		size := chunk.Size()
		room += size
		s.chunks |= trace.WriteChunk
		s.writeSizes = append(s.writeSizes, int(min(size, limit)))
	}
	if h.HasReply {
		s.chunks |= trace.ReplyChunk
	}
	room = min(room, limit)
	s.need += room
	s.room = int(room) + inline
	return int(min(max(long, int64(inline)), limit)), nil
}

// pull posts the Reads of a call that has its memory. All its chunks go into
// one buffer, one after another.
func (s *serverCall) pull(onReader bool) {
	c := s.conn
	if s.pulledSize == 0 {
		s.dispatch(onReader)
		return
	}
	if s.pulled == nil {
		var err error
		s.pulled, err = c.pool.Get(s.pulledSize)
		if err != nil {
			s.fail(fmt.Errorf("allocating %d bytes for Read chunks: %w", s.pulledSize, err))
			return
		}
	}

	c.mu.Lock()
	if c.ended() {
		c.mu.UnlockWithNoWork()
		s.fail(s.connLost())
		return
	}
	s.record.Await(trace.ForRead)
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
	s.conn.sq.Push(r, s.record)
	return r
}

// assemble makes the Request from the chunks that were pulled.
func (s *serverCall) assemble() error {
	reads, rest := s.header.Reads, s.pulled
	if s.longSize > 0 {
		n, _ := chunks.FirstRead(reads)
		s.req.Msg, reads, rest = rest[:s.longSize:s.longSize], reads[n:], rest[s.longSize:]
		if !rpcmsg.Is(s.req.Msg, s.header.XID, rpcmsg.TypeCall) {
			return errNotCall
		}
		s.record.Name(s.req.Msg)
	}
	for i := range s.payloads {
		n, size := chunks.FirstRead(reads)
		p := &s.payloads[i]
		p.Data = chunks.WithoutPadding(rest[:size:size], word(s.req.Msg[p.Position-4:]))
		reads, rest = reads[n:], rest[size:]
	}
	return nil
}
