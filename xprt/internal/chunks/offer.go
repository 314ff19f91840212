// Package chunks has the rules of RPC-over-RDMA's chunks (RFC 8166, section 3.4): which
// ones a client offers with a call, what it accepts in their place in a reply, and how a
// server takes them. It posts nothing, and knows nothing of credits or of time limits.
package chunks

import (
	"encoding/binary"
	"fmt"

	"github.com/xprtrdma/xprtrdma/frwr"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/bufpool"
)

const (
	// MaxWriteChunks is the most sinks that are offered as Write chunks.
	MaxWriteChunks = 16

	// entryLen is what a Read or Write chunk of one segment adds to a header.
	entryLen = 24

	// maxSegment is the longest segment that NFS-Ganesha takes.
	maxSegment = 1 << 20

	// maxSplits keeps a call well within the 256 segments that our server allows by default.
	maxSplits = 64

	// anySegment is a limit on a segment's length that no message reaches.
	anySegment = 1 << 30
)

// A Conn is what a client's connection gives to the offers of its calls. Its fields do
// not change while calls are made, and its pools have locks of their own.
type Conn struct {
	MRs     *frwr.Pool
	Buffers *bufpool.Pool

	// Zeroed has the Reply chunks, cleared, so that a server which claims more than it
	// wrote cannot bring back another call's bytes.
	Zeroed *bufpool.Pool

	// The inline thresholds count the transport header too (RFC 8166, 3.3.2).
	InlineSend, InlineRecv int

	PeerStated bool // the server sent private data
}

// A Size has a call's lengths, with XDR padding.
type Size struct {
	Call     int // its message and payloads
	MaxReply int // without what goes to its sinks
	Sinks    int
}

// ReplyFitsInline reports whether the largest reply to a call with that many sinks needs
// no chunk. bestSend is as in [Offer].
func (c *Conn) ReplyFitsInline(size Size, sinks, bestSend int) bool {
	rest, limit := rpcrdma.MinHeaderLen+size.MaxReply, c.InlineRecv
	if rest <= bestSend && sinks == 1 {
		limit = min(limit, bestSend)
	}
	return rest+size.Sinks <= limit
}

// An Offer is the chunks of one sending of a call, with the MRs and the buffers behind
// them. The zero value has none. Set the first four fields before [Marshal].
type Offer struct {
	Conn *Conn

	// Header is that of the call's Send, and has no chunks at first.
	Header *rpcrdma.Header

	// BestSend, unless zero, is the length past which a payload goes in a chunk
	// although it fits inline. See [verbs.Caps].
	BestSend int

	// Hints are added to the rights with which buffers are mapped.
	Hints verbs.Access

	Kinds trace.Chunks
	MRs   frwr.Set

	longCall     []byte
	replyChunk   []byte // the Reply chunk, or else the padded stand-ins for sinks
	chunkUnused  bool   // the reply came inline, so replyChunk is still zero
	owesSinks    bool   // the call has succeeded, and replyChunk has data for its sinks
	segmentLimit int
}

// Marshal chooses and maps a call's chunks, and enters them in the offer's header. After
// an error the offer must still be freed.
//
// It never combines what Linux's server gets wrong: two Read chunks, a position-zero
// chunk with another, or a Write chunk with a Reply chunk.
func Marshal[P rpcmsg.Payload](o *Offer, msg []byte, payloads []P, sinks [][]byte, size Size) (err error) {
	c, h := o.Conn, o.Header
	o.segmentLimit = maxSegment
	if size.Call >= maxSegment || size.MaxReply+size.Sinks >= maxSegment {
		o.segmentLimit = c.segmentLimit(size, len(sinks))
	}
	if err := o.offerReplyRoom(sinks, size); err != nil {
		return err
	}
	position, data := rpcmsg.OnlyPayload(payloads)
	limit := c.InlineSend
	if data != nil && len(msg) < o.BestSend/2 {
		limit = min(limit, o.BestSend)
	}
	if h.Len()+size.Call <= limit {
		return nil
	}
	segments := (len(data)-1)/o.segmentLimit + 1
	if data != nil && h.Len()+segments*entryLen+len(msg) <= c.InlineSend { // RFC 8166, 3.5.2
		o.Kinds |= trace.ReadChunk
		return o.offerRead(position, data)
	}
	o.Kinds |= trace.PositionZero // RFC 8166, 3.5.3
	h.Proc = rpcrdma.ProcNoMsg
	if size.Call > len(msg) {
		if o.longCall, err = c.Buffers.Get(size.Call); err != nil {
			return fmt.Errorf("allocating a long call: %w", err)
		}
		msg = rpcmsg.AppendWhole(o.longCall[:0], msg, payloads)
	}
	return o.offerRead(0, msg)
}

// segmentLimit returns the most bytes that a call may put in one segment. It is
// maxSegment, unless the call is so large that its header might then not fit inline.
// Such a call is of no use to the servers that need short segments.
func (c *Conn) segmentLimit(size Size, sinks int) int {
	splits := size.Call/maxSegment + (size.MaxReply+size.Sinks)/maxSegment
	const otherChunks = 4 // a Read chunk, a Reply chunk, and two that stand for the header's fixed part
	if splits > maxSplits || (splits+sinks+otherChunks)*entryLen > min(c.InlineSend, c.InlineRecv) {
		return anySegment
	}
	return maxSegment
}

// offerReplyRoom offers what the largest reply needs.
func (o *Offer) offerReplyRoom(sinks [][]byte, size Size) (err error) {
	c, h := o.Conn, o.Header
	if c.ReplyFitsInline(size, len(sinks), o.BestSend) {
		return nil
	}
	for len(sinks) > 0 && len(sinks[len(sinks)-1]) == 0 {
		sinks = sinks[:len(sinks)-1] // Linux's server refuses an empty Write chunk
	}
	switch n := len(sinks); {
	case n == 0, n > MaxWriteChunks:
	case rpcrdma.MinHeaderLen+n*entryLen+size.MaxReply > c.InlineRecv:
	default:
		if err := o.offerSinks(sinks); err != nil {
			return err
		}
		if h.Len()+size.MaxReply <= c.InlineRecv {
			o.Kinds = trace.WriteChunk
			return nil
		}
		o.Withdraw() // A sink took more segments than expected.
	}
	if o.replyChunk, err = c.Zeroed.Get(size.MaxReply + size.Sinks); err != nil {
		return fmt.Errorf("allocating a Reply chunk: %w", err)
	}
	o.Kinds, h.HasReply = trace.ReplyChunk, true
	return o.offerWrite(&h.Reply, o.replyChunk)
}

// NeedsPadding reports whether a sink is filled by a copy, even from a Write chunk.
//
// Some servers, as illumos's, need room in a Write chunk for the XDR padding, although
// they must not write it (RFC 8166, 3.4.6.2). Linux's client adds a segment for it, but
// Vitastor refuses a Write chunk of two. So in place of such a sink the client offers a
// longer buffer of its own. Those of one call lie end to end in replyChunk, which a call
// with Write chunks has no other use for.
func NeedsPadding(sink []byte) bool { return len(sink)%4 != 0 }

// offerSinks offers a Write chunk for each of sinks.
func (o *Offer) offerSinks(sinks [][]byte) (err error) {
	size := 0
	for _, sink := range sinks {
		if NeedsPadding(sink) {
			size += rpcmsg.Padded(len(sink))
		}
	}
	if size > 0 {
		if o.replyChunk, err = o.Conn.Zeroed.Get(size); err != nil {
			return fmt.Errorf("allocating a Write chunk: %w", err)
		}
	}
	rest := o.replyChunk
	for _, sink := range sinks {
		if NeedsPadding(sink) {
			n := rpcmsg.Padded(len(sink))
			sink, rest = rest[:n], rest[n:]
		}
		if err := o.offerWrite(o.Header.AddWrite(), sink); err != nil {
			return err
		}
	}
	return nil
}

func (o *Offer) offerRead(position int, buf []byte) error {
	for len(buf) > 0 {
		region, err := o.Conn.MRs.Map(&o.MRs, buf, verbs.RemoteRead|o.Hints)
		if err != nil {
			return err
		}
		for at := 0; at < region.Len; at += o.segmentLimit {
			o.Header.Reads = append(o.Header.Reads, rpcrdma.ReadSegment{Position: uint32(position), Segment: o.segmentAt(region, at)})
		}
		buf = buf[region.Len:]
	}
	return nil
}

func (o *Offer) offerWrite(chunk *rpcrdma.Chunk, buf []byte) error {
	for len(buf) > 0 {
		region, err := o.Conn.MRs.Map(&o.MRs, buf, verbs.RemoteWrite|o.Hints)
		if err != nil {
			return err
		}
		for at := 0; at < region.Len; at += o.segmentLimit {
			*chunk = append(*chunk, o.segmentAt(region, at))
		}
		buf = buf[region.Len:]
	}
	return nil
}

// segmentAt returns the segment of a region that starts at that offset. All of a
// region's segments have its key, so the server can still invalidate it.
func (o *Offer) segmentAt(region verbs.Region, at int) rpcrdma.Segment {
	return rpcrdma.Segment{Handle: region.Key, Length: uint32(min(region.Len-at, o.segmentLimit)), Offset: region.Addr + uint64(at)}
}

// Withdraw undoes a Marshal whose chunks have not been sent, so that it can be tried again.
func (o *Offer) Withdraw() {
	o.chunkUnused = true
	o.Free(nil, nil)
	h := o.Header
	xid, credits := h.XID, h.Credits
	h.Reset()
	h.XID, h.Version, h.Credits, h.Proc = xid, rpcrdma.Version, credits, rpcrdma.ProcMsg
	o.Kinds, o.chunkUnused = 0, false
}

// HandOver returns an offer that has taken over the MRs, and has nothing else.
func (o *Offer) HandOver() Offer {
	keys := Offer{Conn: o.Conn, MRs: o.MRs}
	o.MRs = frwr.Set{}
	return keys
}

// Free gives back the MRs and the buffers, which the peer must no longer be able to reach.
// If the call has succeeded, placed is what [Offer.Unmarshal] returned for its sinks, and
// Free first copies there what the server has put in the offer's own buffers.
func (o *Offer) Free(sinks, placed [][]byte) {
	c := o.Conn
	c.MRs.Release(&o.MRs)
	if o.longCall != nil {
		c.Buffers.Put(o.longCall)
		o.longCall = nil
	}
	if o.replyChunk == nil {
		return
	}
	if rest := o.replyChunk; o.owesSinks && placed != nil {
		for i, sink := range sinks {
			if NeedsPadding(sink) {
				copy(placed[i], rest)
				rest = rest[rpcmsg.Padded(len(sink)):]
			}
		}
	}
	if !o.chunkUnused {
		clear(o.replyChunk)
	}
	c.Zeroed.Put(o.replyChunk)
	o.replyChunk = nil
}

// None is the header of an offer that has no chunks. It must not be changed.
var None rpcrdma.Header

// AppendNone appends the header of an RDMA_MSG that has no chunks, as most have.
func AppendNone(b []byte, xid uint32, credits int) []byte {
	b = append(b, make([]byte, rpcrdma.MinHeaderLen)...)
	h := b[len(b)-rpcrdma.MinHeaderLen:]
	binary.BigEndian.PutUint64(h, uint64(xid)<<32|rpcrdma.Version)
	binary.BigEndian.PutUint32(h[8:], uint32(credits))
	return b
}
