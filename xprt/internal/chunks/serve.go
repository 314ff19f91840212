package chunks

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/trace"
)

// ErrNotCall says that a message has a good transport header, and is no call.
var ErrNotCall = errors.New("the RPC message is not a call with the transport header's XID")

func tooLong(size int64, limit int) error {
	return fmt.Errorf("message too large: %d bytes or more, and MaxMessage is %d", size, limit)
}

// Limits are those of a server's connection.
type Limits struct {
	MaxMessage, InlineSend int
	PeerReads              bool // the client serves Reads
}

// Needs is what a call that has come to a server takes to be served.
type Needs struct {
	Kinds  trace.Chunks
	Size   int   // of the whole call
	Pulled int   // the bytes in all its Read chunks
	Long   int   // those in the one at position zero
	Memory int64 // what its Read chunks and the room that it offers can take

	MaxReply int // the room for the reply, without what goes to Write chunks
	Room     int // and with that

	Positions  []int // of its payloads, in the message without them
	WriteSizes []int // of its Write chunks
}

// Plan checks the chunks of a call whose inline part is body against the protocol and the
// limits, and makes n what it needs. It sorts the header's Read list.
func (n *Needs) Plan(h *rpcrdma.Header, body []byte, l Limits) error {
	n.Kinds, n.Size = 0, len(body)
	n.Pulled, n.Long, n.Memory = 0, 0, 0
	n.Positions, n.WriteSizes = n.Positions[:0], n.WriteSizes[:0]
	if len(h.Reads) > 0 {
		if err := n.planReads(h, len(body), l); err != nil {
			return err
		}
	}
	switch {
	case n.Size > l.MaxMessage:
		return tooLong(int64(n.Size), l.MaxMessage)
	case n.Long > 0:
	case h.Proc == rpcrdma.ProcNoMsg: // RFC 8166, section 3.5.3
		return errors.New("RDMA_NOMSG has no position-zero Read chunk")
	case !rpcmsg.Is(body, h.XID, rpcmsg.TypeCall): // RFC 8166, section 4.2.1
		return ErrNotCall
	}
	return n.planReply(h, l)
}

// planReads turns the Read chunks' positions, which count the whole message,
// into those of payloads, which do not count earlier payloads.
func (n *Needs) planReads(h *rpcrdma.Header, inline int, l Limits) error {
	reads, limit := h.Reads, l.MaxMessage
	if !l.PeerReads {
		return errors.New("it has Read chunks, but the client connected with no responder resources")
	}
	if len(reads) > 1 {
		slices.SortStableFunc(reads, func(a, b rpcrdma.ReadSegment) int { return cmp.Compare(a.Position, b.Position) })
	}

	var (
		msgLen = int64(inline) // the length of the message without its payloads
		taken  int64           // the length of the payloads so far, with their padding
		least  = int64(8)      // the lowest position that the next payload may have
	)
	for len(reads) > 0 {
		segments, size := FirstRead(reads)
		position := int64(reads[0].Position)
		reads = reads[segments:]
		if position == 0 {
			if inline > 0 && h.Proc == rpcrdma.ProcMsg { // RFC 8166, section 3.5.3
				return errors.New("it has both inline bytes and a position-zero Read chunk")
			}
			n.Kinds |= trace.PositionZero
			msgLen = size
		} else {
			at := position - taken
			if at < least || at > msgLen { // RFC 8166, section 3.4.5
				return fmt.Errorf("the Read chunk at position %d overlaps another or lies outside the message", position)
			}
			n.Kinds |= trace.ReadChunk
			n.Positions = append(n.Positions, int(at))
			least, taken = at, taken+(size+3)&^3
		}
		if msgLen+taken > int64(limit) {
			return tooLong(msgLen+taken, limit)
		}
		n.Pulled += int(size)
	}
	if n.Kinds&trace.PositionZero != 0 {
		n.Long = int(msgLen)
		if n.Long < 8 {
			return ErrNotCall
		}
	}
	n.Size, n.Memory = int(msgLen+taken), int64(n.Pulled)
	return nil
}

// planReply adds the Write chunks and the Reply chunk that the call offers to what
// it needs. A client may offer
// more than MaxMessage: that is no fault, but the excess is not used.
func (n *Needs) planReply(h *rpcrdma.Header, l Limits) error {
	limit := int64(l.MaxMessage)
	inline := l.InlineSend - rpcrdma.MinHeaderLen
	if len(h.Writes) == 0 && !h.HasReply {
		n.Room, n.MaxReply = inline, min(inline, l.MaxMessage)
		return nil
	}
	reads := h.Reads
	h.Reads = nil
	inline = l.InlineSend - h.Len() // the reply repeats the other two lists (RFC 8166, sections 4.3.2 and 4.3.3)
	h.Reads = reads
	if inline < 0 {
		return fmt.Errorf("its chunk lists do not fit in a reply of %d bytes", l.InlineSend)
	}
	long := h.Reply.Size()
	room := long
	for _, chunk := range h.Writes {
		size := chunk.Size()
		room += size
		n.Kinds |= trace.WriteChunk
		n.WriteSizes = append(n.WriteSizes, int(min(size, limit)))
	}
	if h.HasReply {
		n.Kinds |= trace.ReplyChunk
	}
	room = min(room, limit)
	n.Memory += room
	n.Room = int(room) + inline
	n.MaxReply = int(min(max(long, int64(inline)), limit))
	return nil
}

// Fit checks a reply of that whole size against the room that h offers, before anything is
// written (RFC 8166, section 4.5.3). It appends to unplaced the payloads that have no Write
// chunk, and returns the length of the reply with only those. Payloads and chunks pair in
// order, and a chunk with no segments means inline (section 4.3.2).
func Fit[P rpcmsg.Payload](h *rpcrdma.Header, payloads, unplaced []P, size int64, maxMessage, inlineSend int) (_ []P, rest int, err error) {
	if size > int64(maxMessage) {
		return unplaced, 0, tooLong(size, maxMessage)
	}
	rest = int(size)
	for i, p := range payloads {
		if i >= len(h.Writes) || len(h.Writes[i]) == 0 {
			unplaced = append(unplaced, p)
			continue
		}
		n := rpcmsg.Len(p)
		if room := h.Writes[i].Size(); int64(n) > room {
			return unplaced, 0, fmt.Errorf("a payload of %d bytes does not fit its Write chunk of %d", n, room)
		}
		rest -= rpcmsg.Padded(n)
	}
	if h.Len()+rest > inlineSend && int64(rest) > h.Reply.Size() {
		return unplaced, 0, fmt.Errorf("a reply of %d bytes fits neither inline nor a Reply chunk of %d", rest, h.Reply.Size())
	}
	return unplaced, rest, nil
}

// FirstRead returns the number of segments in the first chunk of a sorted Read
// list, and their length. Segments with one position are one chunk (RFC 8166,
// section 3.4.5).
func FirstRead(reads []rpcrdma.ReadSegment) (segments int, size int64) {
	for segments < len(reads) && reads[segments].Position == reads[0].Position {
		size += int64(reads[segments].Length)
		segments++
	}
	return segments, size
}

// WithoutPadding cuts the XDR padding that a client may leave in a Read chunk
// (RFC 8166, section 3.4.5.2). length is the word before the chunk, which for an
// opaque is its length. The item may be of another type, so the tail is cut only if
// it is all zeros: padding the payload again then gives back the same message.
func WithoutPadding(data []byte, length uint32) []byte {
	switch {
	case uint64(length) >= uint64(len(data)):
		return data
	case string(data[length:]) != string(rpcmsg.Padding(int(length))):
		return data
	}
	return data[:length:length]
}

// KeyToInvalidate returns the key for a Send With Invalidate (RFC 8797, section
// 4.1), if the call has exactly one. With several, one might be shared
// with other calls, as the key of Linux's pad segment is.
func KeyToInvalidate(h *rpcrdma.Header) (key uint32, ok bool) {
	several, used := false, false
	see := func(seg rpcrdma.Segment) {
		several = several || ok && seg.Handle != key
		used = used || seg.Length > 0
		key, ok = seg.Handle, true
	}
	for _, seg := range h.Reads {
		see(seg.Segment)
	}
	for _, chunk := range h.Writes {
		for _, seg := range chunk {
			see(seg)
		}
	}
	for _, seg := range h.Reply {
		see(seg)
	}
	return key, used && !several && key != 0
}
