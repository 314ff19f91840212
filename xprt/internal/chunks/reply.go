package chunks

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
)

// Unmarshal checks the header of a reply that is no RDMA_ERROR against what its call
// offered. It appends to placed the part of each sink that the server says it has written,
// and returns the length of the message in the Reply chunk, which is 0 if that is inline. It
// reads nothing from the chunks, which the peer can still write to.
func (o *Offer) Unmarshal(h *rpcrdma.Header, sinks, placed [][]byte) (_ [][]byte, long int, err error) {
	offered := o.Header
	writes := min(len(offered.Writes), len(h.Writes))
	switch {
	case len(h.Reads) > 0: // RFC 8166, 4.3.1
		return placed, 0, errors.New("it has a Read list")
	case len(h.Writes) > writes && slices.ContainsFunc(h.Writes[writes:], isUsed): // RFC 8166, 4.3.2
		return placed, 0, fmt.Errorf("it has %d Write chunks, and %d were offered", len(h.Writes), len(offered.Writes))
	}
	if long, err = filled(h.Reply, offered.Reply, 0); err != nil {
		return placed, 0, fmt.Errorf("its Reply chunk %w", err)
	}
	if (h.Proc == rpcrdma.ProcNoMsg) != (long > 0) { // RFC 8166, 3.5.3
		return placed, 0, errors.New("it must be either inline or in its Reply chunk")
	}
	for i, sink := range sinks {
		n := 0
		if i < writes {
			if n, err = filled(h.Writes[i], offered.Writes[i], MaxPadding); err != nil {
				return placed, 0, fmt.Errorf("its Write chunk %d %w", i, err)
			}
		}
		placed = append(placed, sink[:min(n, len(sink)):len(sink)])
	}
	return placed, long, nil
}

func isUsed(chunk rpcrdma.Chunk) bool { return chunk.Size() > 0 }

// MaxPadding is the most bytes by which XDR rounds an item up.
const MaxPadding = 3

// filled returns how many bytes a returned chunk says it holds. They must run
// from the start of the chunk that was offered, without a gap (RFC 8166, 3.4.6).
//
// Linux's client only adds up the lengths, so servers get away with more. What
// leaves no doubt about the data is accepted here too: empty segments that were
// not offered, a handle and an offset that are left blank, and up to slack bytes
// of padding counted past the end of the chunk.
func filled(got, offered rpcrdma.Chunk, slack int) (int, error) {
	n, full := 0, true
	for i, s := range got {
		if s.Length == 0 {
			full = false
			continue
		}
		if i >= len(offered) {
			return 0, fmt.Errorf("has %d segments, and %d were offered", len(got), len(offered))
		}
		want := offered[i]
		limit := int64(want.Length)
		if i == len(offered)-1 {
			limit += int64(slack)
		}
		switch blank := s.Handle == 0 && s.Offset == 0; {
		case !blank && (s.Handle != want.Handle || s.Offset != want.Offset):
			return 0, errors.New("has a segment that was not offered")
		case int64(s.Length) > limit:
			return 0, fmt.Errorf("claims %d bytes in a segment of %d", s.Length, want.Length)
		case !full:
			return 0, fmt.Errorf("has a gap before segment %d", i)
		}
		n, full = n+int(min(s.Length, want.Length)), s.Length >= want.Length
	}
	return n, nil
}

// HasReplyChunk reports whether the offer has a buffer of its own that the server may
// write to. If so, one of TakeReplyChunk and Accept must follow a good reply, once the
// peer can no longer change it.
func (o *Offer) HasReplyChunk() bool { return o.replyChunk != nil }

// TakeReplyChunk hands over the Reply chunk, which belongs to [Conn.Zeroed].
func (o *Offer) TakeReplyChunk() []byte {
	chunk := o.replyChunk
	o.replyChunk = nil
	return chunk
}

// Accept notes that the reply's message has come inline. It reports false if a result was
// too long for its sink: the server has put data, and not padding, in the room for the
// padding. Only servers that send private data are held to that, since older ones may pad
// with anything.
func (o *Offer) Accept(sinks [][]byte) bool {
	if o.Header.HasReply {
		o.chunkUnused = true
		return true
	}
	rest := o.replyChunk
	for _, sink := range sinks {
		if NeedsPadding(sink) && o.Conn.PeerStated {
			end := rpcmsg.Padded(len(sink))
			if !bytes.Equal(rest[len(sink):end], rpcmsg.Padding(len(sink))) {
				return false
			}
			rest = rest[end:]
		}
	}
	o.owesSinks = true
	return true
}
