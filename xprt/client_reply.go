package xprt

import (
	"errors"
	"fmt"
	"slices"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
)

func badReply(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrBadReply, fmt.Sprintf(format, args...))
}

// refusal is the error that an RDMA_ERROR stands for (RFC 8166, 4.5).
func refusal(h *rpcrdma.Header) error {
	if h.Code == rpcrdma.CodeVers {
		return fmt.Errorf("%w: it has versions %d to %d", ErrVersion, h.VersionLow, h.VersionHigh)
	}
	return ErrChunk
}

// unmarshal checks a reply's header against what the call offered, and fills in
// reply, which has the inline bytes. It reads nothing from the chunks, which the
// peer can still write to.
func (r *rpc) unmarshal(h *rpcrdma.Header, reply *Reply) error {
	switch {
	case h.Proc == rpcrdma.ProcError:
		return refusal(h)
	case len(h.Reads) > 0: // RFC 8166, 4.3.1
		return badReply("it has a Read list")
	case slices.ContainsFunc(h.Writes[min(len(r.kept.header.Writes), len(h.Writes)):], isUsed): // RFC 8166, 4.3.2
		return badReply("it has %d Write chunks, and %d were offered", len(h.Writes), len(r.kept.header.Writes))
	}
	long, err := filled(h.Reply, r.kept.header.Reply, 0)
	if err != nil {
		return badReply("its Reply chunk %v", err)
	}
	if (h.Proc == rpcrdma.ProcNoMsg) != (long > 0) { // RFC 8166, 3.5.3
		return badReply("it must be either inline or in its Reply chunk")
	}

	for i, sink := range r.call.Sinks {
		n := 0
		if i < min(len(h.Writes), len(r.kept.header.Writes)) {
			n, err = filled(h.Writes[i], r.kept.header.Writes[i], maxPadding)
			if err != nil {
				return badReply("Write chunk %d %v", i, err)
			}
		}
		reply.Placed = append(reply.Placed, sink[:min(n, len(sink)):len(sink)])
	}
	reply.dirty = long
	if long == 0 {
		reply.Msg = reply.inline
	}
	return nil
}

func isUsed(chunk rpcrdma.Chunk) bool { return chunk.Size() > 0 }

// maxPadding is the most bytes by which XDR rounds an item up.
const maxPadding = 3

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

// complete finishes the reply of a call that has a replyChunk, once the peer can no
// longer change it.
func (o *offer) complete(r *rpc, reply *Reply) error {
	switch {
	case reply.dirty > 0:
		reply.Msg = o.replyChunk[:reply.dirty:reply.dirty]
		reply.chunk, reply.pool, o.replyChunk = o.replyChunk, o.owner.zeroed, nil
	case r.kept.header.HasReply:
		o.chunkUnused = true
	case r.overflows():
		return ErrChunk
	default:
		o.owesSinks = true
	}
	return nil
}
