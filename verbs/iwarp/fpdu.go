package iwarp

import (
	"encoding/binary"
	"hash/crc32"
)

// An FPDU is MPA's 2-byte length, a DDP segment, padding to a multiple of 4,
// and a CRC field. The header lengths here include MPA's length.
const (
	taggedLen      = 16
	untaggedLen    = 20
	readRequestLen = 28
	crcLen         = 4
	maxFPDU        = 2 + 0xffff + 3 + crcLen

	// maxSegment keeps within RFC 5044's limit of 64,768 bytes with the header,
	// and cuts payloads at multiples of a cache line.
	maxSegment = 64704
	minSegment = 64

	ddpTagged = 0x80
	ddpLast   = 0x40
	version   = 1 // of both DDP and RDMAP
)

// An opcode is an RDMAP message type.
type opcode uint8

const (
	opWrite opcode = iota
	opReadRequest
	opReadResponse
	opSend
	opSendInv
	opSendSE
	opSendSEInv
	opTerminate
)

func (op opcode) tagged() bool { return op == opWrite || op == opReadResponse }

// The untagged queues.
const (
	queueSend = iota
	queueRead
	queueTerminate
)

func (op opcode) queue() uint32 {
	switch op {
	case opReadRequest:
		return queueRead
	case opTerminate:
		return queueTerminate
	}
	return queueSend
}

// A header is the DDP and RDMAP header of one segment.
type header struct {
	op      opcode
	last    bool
	stag    uint32 // the target if tagged, else the key to invalidate
	msn     uint32 // if untagged
	offset  uint64 // the target's address if tagged, else the offset in the message
	payload int    // bytes
}

func (h *header) len() int {
	if h.op.tagged() {
		return taggedLen
	}
	return untaggedLen
}

// trailerLen is the length of the padding and the CRC field.
func (h *header) trailerLen() int { return -h.payload&3 + crcLen }

func (h *header) append(b []byte) []byte {
	control := version | bit[uint8](h.last, ddpLast) | bit[uint8](h.op.tagged(), ddpTagged)
	b = binary.BigEndian.AppendUint32(b, uint32(h.len()-2+h.payload)<<16|uint32(control)<<8|version<<6|uint32(h.op))
	b = binary.BigEndian.AppendUint32(b, h.stag)
	if h.op.tagged() {
		return binary.BigEndian.AppendUint64(b, h.offset)
	}
	b = binary.BigEndian.AppendUint32(b, h.op.queue())
	return binary.BigEndian.AppendUint64(b, uint64(h.msn)<<32|h.offset)
}

// fpduLen returns the length of the FPDU that starts with b's first two bytes.
func fpduLen(b []byte) int { return (2+int(binary.BigEndian.Uint16(b))+3)&^3 + crcLen }

// headerLen returns the length of the header that starts with b's first three bytes.
func headerLen(b []byte) int {
	if b[2]&ddpTagged != 0 {
		return taggedLen
	}
	return untaggedLen
}

// parse decodes the header at the start of b, which holds all of it.
func (h *header) parse(b []byte) termCode {
	tagged := b[2]&ddpTagged != 0
	h.op, h.last = opcode(b[3]&0x0f), b[2]&ddpLast != 0
	h.payload = int(binary.BigEndian.Uint16(b)) + 2 - headerLen(b)
	h.stag = binary.BigEndian.Uint32(b[4:])
	switch {
	case h.payload < 0:
		return termFraming
	case b[2]&3 != version && tagged:
		return termTaggedVersion
	case b[2]&3 != version:
		return termUntaggedVersion
	case b[3]>>6 != version:
		return termRDMAPVersion
	case h.op > opTerminate || h.op.tagged() != tagged:
		return termOpcode
	case tagged:
		h.msn, h.offset = 0, binary.BigEndian.Uint64(b[8:])
	case binary.BigEndian.Uint32(b[8:]) != h.op.queue():
		return termQueue
	default:
		h.msn, h.offset = binary.BigEndian.Uint32(b[12:]), uint64(binary.BigEndian.Uint32(b[16:]))
	}
	return termNone
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// appendFPDU appends a whole FPDU. h.payload is len(payload).
func appendFPDU(b []byte, h *header, payload []byte, crc bool) []byte {
	start := len(b)
	b = append(h.append(b), payload...)
	var sum uint32
	if crc {
		sum = crc32.Checksum(b[start:], castagnoli)
	}
	return appendTrailer(b, h, sum, crc)
}

// appendTrailer appends the padding and the CRC field. sum covers what precedes them.
func appendTrailer(b []byte, h *header, sum uint32, crc bool) []byte {
	if pad := -h.payload & 3; pad > 0 {
		b = append(b, "\x00\x00\x00"[:pad]...)
		if crc {
			sum = crc32.Update(sum, castagnoli, b[len(b)-pad:])
		}
	}
	return binary.LittleEndian.AppendUint32(b, sum)
}

func crcMatches(fpdu []byte) bool {
	n := len(fpdu) - crcLen
	return crc32.Checksum(fpdu[:n], castagnoli) == binary.LittleEndian.Uint32(fpdu[n:])
}

// A readRequest is the payload of a Read Request.
type readRequest struct {
	sinkSTag, sourceSTag     uint32
	sinkOffset, sourceOffset uint64
	size                     uint32
}

func (r *readRequest) append(b []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, r.sinkSTag)
	b = binary.BigEndian.AppendUint64(b, r.sinkOffset)
	b = binary.BigEndian.AppendUint32(b, r.size)
	b = binary.BigEndian.AppendUint32(b, r.sourceSTag)
	return binary.BigEndian.AppendUint64(b, r.sourceOffset)
}

func parseReadRequest(b []byte) readRequest {
	return readRequest{
		sinkSTag:     binary.BigEndian.Uint32(b),
		sinkOffset:   binary.BigEndian.Uint64(b[4:]),
		size:         binary.BigEndian.Uint32(b[12:]),
		sourceSTag:   binary.BigEndian.Uint32(b[16:]),
		sourceOffset: binary.BigEndian.Uint64(b[20:]),
	}
}

// readHeader returns the header of a connection's nth Read Request, from 0.
func readHeader(n uint64) header {
	return header{op: opReadRequest, last: true, msn: uint32(n + 1), payload: readRequestLen}
}

// sinkSTag names the sink of this side's nth Read. It is good for that Read's
// response alone, so a sink needs no registration and no Write can reach it.
func sinkSTag(n uint64) uint32 { return uint32(n)<<8 | 1 }
