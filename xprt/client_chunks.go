package xprt

import (
	"bytes"
	"fmt"
	"log/slog"

	"github.com/xprtrdma/xprtrdma/frwr"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// maxWriteChunks is the most Sinks that are offered as Write chunks.
	maxWriteChunks = 16

	// entryLen is what a Read or Write chunk of one segment adds to a header.
	entryLen = 24
)

// An offer is what one sending of a call on RDMA holds, besides its header.
type offer struct {
	owner    *rdmaWire // whose pools it has used, if any
	chunks   trace.Chunks
	bestSend int // see rdmaWire.bestSend

	mrs    frwr.Set
	keys   int   // its share of rdmaWire.keys
	copied int64 // its share of rdmaDialer.copied

	// These are the transport's own buffers.
	message     []byte // a large Send, until it is posted
	longCall    []byte
	replyChunk  []byte // the Reply chunk, or else the padded stand-ins for sinks
	chunkUnused bool   // the reply came inline, so replyChunk is still zero
	owesSinks   bool   // the call has succeeded, and replyChunk has data for its sinks; see offerSinks

	segmentLimit int
}

// handOver returns an offer that has taken over the keys, for a placeholder.
func (o *offer) handOver() offer {
	keys := offer{owner: o.owner, mrs: o.mrs, keys: o.keys, copied: o.copied}
	o.mrs, o.keys, o.copied = frwr.Set{}, 0, 0
	return keys
}

// free gives back the MRs and buffers of r, which has left its connection.
func (o *offer) free(r *rpc) {
	w := o.owner
	w.mrs.Release(&o.mrs)
	if o.copied > 0 {
		w.dialer.copied.Add(-o.copied)
	}
	if o.message != nil {
		w.buffers.Put(o.message)
	}
	if o.longCall != nil {
		w.buffers.Put(o.longCall)
	}
	if o.replyChunk != nil {
		if o.owesSinks && r.reply != nil {
			r.fillSinks()
		}
		if !o.chunkUnused {
			clear(o.replyChunk)
		}
		w.zeroed.Put(o.replyChunk)
	}
	o.owner = nil
}

// beginHeader starts the header of a call's Send.
func (w *rdmaWire) beginHeader(r *rpc) {
	h := &r.keep().header
	h.Reset()
	h.XID, h.Version, h.Credits, h.Proc = r.XID, rpcrdma.Version, uint32(w.cc.maxCredits), rpcrdma.ProcMsg
}

// isSmall reports whether a call needs neither a chunk nor a large copy, and so
// has nothing for marshal to do.
func (w *rdmaWire) isSmall(r *rpc) bool {
	return w.replyFitsInline(r) && rpcrdma.MinHeaderLen+r.size.call <= min(w.inlineSend, maxLockedCopy)
}

// bestSend returns the length past which a payload should go in a chunk though it fits
// inline, or 0. The provider's advice outweighs a registration only on a busy connection.
func (w *rdmaWire) bestSend() int {
	const busy = 4
	if w.cc.calls.Len() <= busy {
		return 0
	}
	return w.info.Caps.BestSend
}

// replyFitsInline reports whether the largest reply fits a Receive. The inline
// threshold counts the transport header too (RFC 8166, 3.3.2).
func (w *rdmaWire) replyFitsInline(r *rpc) bool {
	size := rpcrdma.MinHeaderLen + r.size.maxReply
	limit := w.inlineRecv
	if size <= r.bestSend && len(r.call.Sinks) == 1 {
		limit = min(limit, r.bestSend)
	}
	return size+r.size.sinks <= limit
}

// marshal chooses and maps a call's chunks, and enters them in its header. If the
// Send is large, it also encodes that into r.message. It runs with no lock held.
//
// It never combines what Linux's server gets wrong: two Read chunks, a
// position-zero chunk with another, or a Write chunk with a Reply chunk.
func marshal(r *rpc) (err error) {
	w, h, call := r.owner, &r.kept.header, r.call
	r.segmentLimit = w.segmentLimit(r)
	if r.chunks, err = w.offerReplyRoom(r); err != nil {
		return err
	}
	p, limit := onlyPayload(call.Payloads), w.inlineSend
	if p != nil && len(call.Msg) < r.bestSend/2 {
		limit = min(limit, r.bestSend)
	}
	switch {
	case h.Len()+r.size.call <= limit:
	case p != nil && h.Len()+r.segments(len(p.Data))*entryLen+len(call.Msg) <= w.inlineSend: // RFC 8166, 3.5.2
		r.chunks |= trace.ReadChunk
		err = w.offerRead(r, p.Position, p.Data)
	default: // RFC 8166, 3.5.3
		r.chunks |= trace.PositionZero
		h.Proc = rpcrdma.ProcNoMsg
		err = w.offerLongCall(r)
	}
	if err != nil {
		return err
	}

	msg, payloads, size := r.inlinePart()
	size += h.Len()
	switch {
	case size > w.inlineSend:
		return fmt.Errorf("%w: the call needs %d segments, which do not fit in a Send of %d bytes", ErrTooLarge, r.mrs.Len(), w.inlineSend)
	case size > maxLockedCopy:
		b, err := w.buffers.Get(size + w.trailerLen)
		if err != nil {
			return fmt.Errorf("allocating a send buffer: %w", err)
		}
		r.message = w.appendTrailer(rpcmsg.AppendWhole(h.Append(b[:0]), msg, payloads), r.record)
	}
	return nil
}

// inlinePart returns what of a call follows the header in its Send, and the
// length of that.
func (r *rpc) inlinePart() (msg []byte, payloads []Payload, size int) {
	switch {
	case r.chunks&trace.PositionZero != 0:
		return nil, nil, 0
	case r.chunks&trace.ReadChunk != 0:
		return r.call.Msg, nil, len(r.call.Msg)
	}
	return r.call.Msg, r.call.Payloads, r.size.call
}

// offerReplyRoom offers what the largest reply needs.
func (w *rdmaWire) offerReplyRoom(r *rpc) (trace.Chunks, error) {
	h, size := &r.kept.header, r.size
	if w.replyFitsInline(r) {
		return 0, nil
	}
	sinks := r.call.Sinks
	for len(sinks) > 0 && len(sinks[len(sinks)-1]) == 0 {
		sinks = sinks[:len(sinks)-1] // Linux's server refuses an empty Write chunk
	}
	if n := len(sinks); n > 0 && n <= maxWriteChunks && rpcrdma.MinHeaderLen+n*entryLen+size.maxReply <= w.inlineRecv {
		if err := w.offerSinks(r, sinks); err != nil {
			return 0, err
		}
		if h.Len()+size.maxReply <= w.inlineRecv {
			return trace.WriteChunk, nil
		}
		w.mrs.Release(&r.mrs) // a sink took more segments than expected
		if r.replyChunk != nil {
			w.zeroed.Put(r.replyChunk)
		}
		w.beginHeader(r)
	}
	w.warnOfReplyChunk(r)
	var err error
	r.replyChunk, err = w.zeroed.Get(size.maxReply + size.sinks)
	if err != nil {
		return 0, fmt.Errorf("allocating a Reply chunk: %w", err)
	}
	h.HasReply = true
	return trace.ReplyChunk, w.offerWrite(r, &h.Reply, r.replyChunk)
}

// onlyPayload returns the payload that has bytes, if exactly one has.
func onlyPayload(payloads []Payload) (only *Payload) {
	for i := range payloads {
		if len(payloads[i].Data) > 0 {
			if only != nil {
				return nil
			}
			only = &payloads[i]
		}
	}
	return only
}

func (w *rdmaWire) offerLongCall(r *rpc) (err error) {
	if r.size.call == len(r.call.Msg) {
		return w.offerRead(r, 0, r.call.Msg)
	}
	r.longCall, err = w.buffers.Get(r.size.call)
	if err != nil {
		return fmt.Errorf("allocating a long call: %w", err)
	}
	return w.offerRead(r, 0, rpcmsg.AppendWhole(r.longCall[:0], r.call.Msg, r.call.Payloads))
}

func (w *rdmaWire) offerRead(r *rpc, position int, buf []byte) error {
	for len(buf) > 0 {
		region, err := w.mrs.Map(&r.mrs, buf, verbs.RemoteRead|verbs.MayCopy)
		if err != nil {
			return err
		}
		for at := 0; at < region.Len; at += r.segmentLimit {
			r.kept.header.Reads = append(r.kept.header.Reads, rpcrdma.ReadSegment{Position: uint32(position), Segment: r.segmentAt(region, at)})
		}
		buf = buf[region.Len:]
	}
	return nil
}

func (w *rdmaWire) offerWrite(r *rpc, chunk *rpcrdma.Chunk, buf []byte) error {
	for len(buf) > 0 {
		region, err := w.mrs.Map(&r.mrs, buf, verbs.RemoteWrite|verbs.MayCopy)
		if err != nil {
			return err
		}
		for at := 0; at < region.Len; at += r.segmentLimit {
			*chunk = append(*chunk, r.segmentAt(region, at))
		}
		buf = buf[region.Len:]
	}
	return nil
}

// segmentAt returns the segment of a region that starts at that offset. All of a
// region's segments have its key, so the server can still invalidate it.
func (r *rpc) segmentAt(region verbs.Region, at int) rpcrdma.Segment {
	return rpcrdma.Segment{Handle: region.Key, Length: uint32(min(region.Len-at, r.segmentLimit)), Offset: region.Addr + uint64(at)}
}

const (
	// maxSegment is the longest segment that NFS-Ganesha takes.
	maxSegment = 1 << 20

	// maxSplits keeps a call well within the 256 segments that a [Server] allows by default.
	maxSplits = 64
)

// segmentLimit returns the most bytes that the call may put in one segment. It
// is maxSegment, unless the call is so large that its header might then not fit
// inline. Such a call is of no use to the servers that need short segments.
func (w *rdmaWire) segmentLimit(r *rpc) int {
	splits := r.size.call/maxSegment + (r.size.maxReply+r.size.sinks)/maxSegment
	const otherChunks = 4 // a Read chunk, a Reply chunk, and two that stand for the header's fixed part
	if splits > maxSplits || (splits+len(r.call.Sinks)+otherChunks)*entryLen > min(w.inlineSend, w.inlineRecv) {
		return maxMaxMessage
	}
	return maxSegment
}

// segments returns how many segments a buffer of size bytes takes, if one key covers it.
func (r *rpc) segments(size int) int { return (size-1)/r.segmentLimit + 1 }

// Some servers, as illumos's, need room in a Write chunk for the XDR padding,
// although they must not write it (RFC 8166, 3.4.6.2). Linux's client adds a
// segment for it, but Vitastor refuses a Write chunk of two. So in place of a sink
// whose length is no multiple of 4, the client offers a longer buffer of its own,
// and copies the data from there. Those of one call lie end to end in replyChunk,
// which a call with Write chunks has no other use for.

func needsPadding(sink []byte) bool { return len(sink)%4 != 0 }

// offerSinks offers a Write chunk for each of sinks.
func (w *rdmaWire) offerSinks(r *rpc, sinks [][]byte) (err error) {
	size := 0
	for _, sink := range sinks {
		if needsPadding(sink) {
			size += rpcmsg.Padded(len(sink))
			w.warnOfOddSink(r, len(sink))
		}
	}
	if size > 0 {
		if r.replyChunk, err = w.zeroed.Get(size); err != nil {
			return fmt.Errorf("allocating a Write chunk: %w", err)
		}
	}
	rest := r.replyChunk
	for _, sink := range sinks {
		if needsPadding(sink) {
			n := rpcmsg.Padded(len(sink))
			sink, rest = rest[:n], rest[n:]
		}
		if err := w.offerWrite(r, r.kept.header.AddWrite(), sink); err != nil {
			return err
		}
	}
	return nil
}

// overflows reports whether the server has put data, and not padding, in the room
// for the padding. The result was then too long for its sink. Only servers that
// send private data are held to that, since older ones may pad with anything.
func (r *rpc) overflows() bool {
	rest := r.replyChunk
	for _, sink := range r.call.Sinks {
		if rest != nil && needsPadding(sink) && r.owner.peerStated {
			end := rpcmsg.Padded(len(sink))
			if !bytes.Equal(rest[len(sink):end], rpcmsg.Padding(len(sink))) {
				return true
			}
			rest = rest[end:]
		}
	}
	return false
}

// fillSinks copies what the server has placed in the client's own buffers to the
// sinks that they stood for.
func (r *rpc) fillSinks() {
	rest := r.replyChunk
	for i, sink := range r.call.Sinks {
		if needsPadding(sink) {
			copy(r.reply.Placed[i], rest)
			rest = rest[rpcmsg.Padded(len(sink)):]
		}
	}
}

// A caller gives Sinks to avoid a copy, and the data is right with or without
// one. So only the log can tell it of a copy, which it does once for each cause.

// warnOfReplyChunk is for a call whose Sinks get no Write chunks. Sinks that fit
// inline would be filled by a copy in any case.
func (w *rdmaWire) warnOfReplyChunk(r *rpc) {
	if rpcrdma.MinHeaderLen+r.size.sinks <= w.inlineRecv || w.dialer.warnedOfReplyChunk.Swap(true) {
		return
	}
	cause := fmt.Sprintf("the call has %d Sinks, and the rest of its reply may have %d bytes; Write chunks need at most %d Sinks, and a rest that fits inline, in %d bytes",
		len(r.call.Sinks), r.size.maxReply, maxWriteChunks, w.inlineRecv)
	w.warnOfCopy(r, cause, "bound the result, with oncrpc's max tags or MaxResult, or with Call.MaxReply; or raise InlineSize at both ends")
}

// warnOfOddSink is for a sink whose length is no multiple of 4. A small one,
// such as for the end of a file, is too common and too cheap to mention.
func (w *rdmaWire) warnOfOddSink(r *rpc, size int) {
	if size >= 64<<10 && !w.dialer.warnedOfOddSink.Swap(true) {
		w.warnOfCopy(r, fmt.Sprintf("a sink has %d bytes, and some servers need room for the XDR padding", size), "make its length a multiple of 4")
	}
}

func (w *rdmaWire) warnOfCopy(r *rpc, cause, cure string) {
	m := rpcmsg.MethodOf(r.call.Msg)
	w.observer.Log(slog.LevelWarn, "sinks are filled by a copy", w.peer(),
		slog.String("procedure", fmt.Sprintf("%d.%d/%d", m.Program, m.Version, m.Procedure)), slog.String("cause", cause), slog.String("cure", cure))
}
