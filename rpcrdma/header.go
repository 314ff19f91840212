// Package rpcrdma encodes and decodes RPC-over-RDMA version 1: the transport
// header of RFC 8166 and the private data of RFC 8797. It does no I/O, and a
// [Header] that is reused does not allocate.
package rpcrdma

import (
	"encoding/binary"
	"slices"
)

const (
	// Version is the protocol version that this package speaks.
	Version = 1

	// MinHeaderLen is the length of a message's header that has no chunks.
	MinHeaderLen = 28

	fixedLen   = 16
	segmentLen = 16
)

// A Proc is the kind of a message.
type Proc uint32

// The kinds of message. RDMA_MSGP and RDMA_DONE are retired, and never sent.
const (
	ProcMsg   Proc = 0 // RDMA_MSG: the RPC message follows the header
	ProcNoMsg Proc = 1 // RDMA_NOMSG: the RPC message is in a chunk
	ProcMsgP  Proc = 2
	ProcDone  Proc = 3
	ProcError Proc = 4 // RDMA_ERROR
)

// An ErrCode is the reason in an RDMA_ERROR.
type ErrCode uint32

// The reasons.
const (
	CodeVers  ErrCode = 1 // ERR_VERS
	CodeChunk ErrCode = 2 // ERR_CHUNK
)

// A Segment is one registered range of the requester's memory.
type Segment struct {
	Handle uint32
	Length uint32
	Offset uint64
}

// A ReadSegment is part of the Read chunk at Position, which counts bytes of
// the whole RPC message, with nothing taken out.
type ReadSegment struct {
	Position uint32
	Segment
}

// A Chunk is a Write chunk or a Reply chunk.
type Chunk []Segment

// Size is the sum of the segments' lengths.
func (c Chunk) Size() int64 {
	var n int64
	for _, s := range c {
		n += int64(s.Length)
	}
	return n
}

// A Header is a transport header.
type Header struct {
	XID     uint32
	Version uint32
	Credits uint32
	Proc    Proc

	// The chunk lists, for ProcMsg and ProcNoMsg. Reply counts only with HasReply.
	Reads    []ReadSegment
	Writes   []Chunk
	Reply    Chunk
	HasReply bool

	// For ProcError, the reason, and for CodeVers the versions on offer.
	Code                    ErrCode
	VersionLow, VersionHigh uint32
}

// Reset empties the lists and the error, and keeps the lists' memory.
func (h *Header) Reset() {
	h.Reads, h.Writes, h.Reply, h.HasReply = h.Reads[:0], h.Writes[:0], h.Reply[:0], false
	h.Code, h.VersionLow, h.VersionHigh = 0, 0, 0
}

// AddWrite appends an empty Write chunk, reusing the memory of one that Reset
// dropped. The pointer is valid until the next call.
func (h *Header) AddWrite() *Chunk {
	n := len(h.Writes)
	h.Writes = slices.Grow(h.Writes, 1)[:n+1]
	h.Writes[n] = h.Writes[n][:0]
	return &h.Writes[n]
}

// Len is the number of bytes that Append adds.
func (h *Header) Len() int {
	switch h.Proc {
	case ProcMsg, ProcNoMsg:
	case ProcError:
		if h.Code == CodeVers {
			return fixedLen + 12
		}
		return fixedLen + 4
	default:
		return fixedLen
	}
	n := MinHeaderLen + len(h.Reads)*(8+segmentLen)
	for _, c := range h.Writes {
		n += 8 + len(c)*segmentLen
	}
	if h.HasReply {
		n += 4 + len(h.Reply)*segmentLen
	}
	return n
}

// Append appends the encoded header to b.
func (h *Header) Append(b []byte) []byte {
	b = appendPair(b, h.XID, h.Version)
	b = appendPair(b, h.Credits, uint32(h.Proc))
	switch h.Proc {
	case ProcMsg, ProcNoMsg:
		return h.appendLists(b)
	case ProcError:
		b = binary.BigEndian.AppendUint32(b, uint32(h.Code))
		if h.Code == CodeVers {
			b = appendPair(b, h.VersionLow, h.VersionHigh)
		}
	}
	return b
}

func (h *Header) appendLists(b []byte) []byte {
	for _, r := range h.Reads {
		b = r.append(appendPair(b, 1, r.Position))
	}
	b = binary.BigEndian.AppendUint32(b, 0)
	for _, c := range h.Writes {
		b = c.append(b)
	}
	if !h.HasReply {
		return appendPair(b, 0, 0)
	}
	return h.Reply.append(binary.BigEndian.AppendUint32(b, 0))
}

func (c Chunk) append(b []byte) []byte {
	b = appendPair(b, 1, uint32(len(c)))
	for _, s := range c {
		b = s.append(b)
	}
	return b
}

func (s Segment) append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(appendPair(b, s.Handle, s.Length), s.Offset)
}

func appendPair(b []byte, x, y uint32) []byte {
	return binary.BigEndian.AppendUint64(b, uint64(x)<<32|uint64(y))
}
