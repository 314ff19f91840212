package iwarp

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

type receiver struct {
	// The FPDU under way: its header, the payload that has been placed, and the
	// bytes still to come, trailer included.
	h      header
	placed int
	left   int

	// raw is a copy of that header. In shared memory, the peer could change the
	// original between two looks at it.
	raw    [untaggedLen]byte
	shared bool // the input is such memory

	heard     bool // an FPDU has arrived
	rtrSend   bool // the first Send is the ready-to-receive message, and takes no Receive
	completed bool // this batch has completed a request

	sends      uint32 // whole Sends so far
	sendOffset int    // payload so far of the Send under way

	answered   uint64 // this side's Reads whose response is whole
	unretired  int    // those of them that are still on the send queue
	readOffset int    // payload so far of the response under way

	ird       int
	requested uint64        // the peer's Read Requests so far
	requests  []readRequest // a ring of those not yet answered, by number
}

func (r *receiver) request(n uint64) *readRequest { return &r.requests[n%uint64(len(r.requests))] }

// parse carries out as much of the stream in b as it can, and returns how many
// bytes that was. Payload is placed as it comes, unless a CRC must be checked first.
func (q *qp) parse(b []byte) int {
	r := &q.rx
	rest := b
	for len(rest) > 0 && q.Failure() == nil {
		if r.left == 0 {
			rest = q.takeWhole(rest)
			n := q.beginSegment(rest)
			if n == 0 {
				break
			}
			rest = rest[n:]
		}
		n := min(r.left, len(rest))
		if p := rest[:min(n, r.h.payload-r.placed)]; len(p) > 0 {
			q.place(p, len(p) == r.h.payload && n == r.left)
		}
		rest = rest[n:]
		if r.left -= n; r.left == 0 && q.Failure() == nil {
			q.endSegment()
		}
	}
	return len(b) - len(rest)
}

// The control bytes of a Send's and of a Write's only or last segment.
const (
	lastSend  = (ddpLast|version)<<8 | version<<6 | uint16(opSend)
	lastWrite = (ddpTagged|ddpLast|version)<<8 | version<<6 | uint16(opWrite)
)

// takeWhole carries out the plain Sends and the Writes that start b, for as long as
// each is a whole FPDU that ends its message, and is in order. It returns the rest.
// Most traffic is like that. Whatever it passes over, it leaves to beginSegment, which
// also words the errors. It reads no field twice.
func (q *qp) takeWhole(b []byte) []byte {
	r := &q.rx
	if q.crc || !r.heard || r.sendOffset != 0 {
		return b
	}
	for len(b) >= untaggedLen+crcLen {
		first := binary.BigEndian.Uint32(b)
		end := 2 + int(first>>16)
		size := (end+3)&^3 + crcLen
		if size > len(b) || end < untaggedLen {
			break
		}
		switch uint16(first) {
		case lastSend:
			queueAndMSN, offset := binary.BigEndian.Uint64(b[8:]), binary.BigEndian.Uint32(b[16:])
			if queueAndMSN != queueSend<<32|uint64(r.sends+1) || offset != 0 || q.ReceiveWhole(b[untaggedLen:end], !r.shared) == nil {
				return b
			}
			r.sends++
			r.completed = true
		case lastWrite:
			if q.Place(binary.BigEndian.Uint32(b[4:]), binary.BigEndian.Uint64(b[8:]), b[taggedLen:end]) != nil {
				return b
			}
		default:
			return b
		}
		b = b[size:]
	}
	return b
}

// beginSegment checks the FPDU that starts b, and returns how many bytes it took:
// none if it needs more, or if the queue pair has failed. The checks are those of
// RFC 5044, section 8, RFC 5041, section 7.1, and RFC 5040, section 7.2.
func (q *qp) beginSegment(b []byte) int {
	r, h := &q.rx, &q.rx.h
	if len(b) < 4 {
		return 0
	}
	raw := r.raw[:]
	if len(b) >= len(raw) {
		r.raw = [untaggedLen]byte(b) // which takes no call
	} else {
		copy(raw, b)
	}
	n, size := headerLen(raw), fpduLen(raw)
	switch {
	case size < n+crcLen:
		q.terminate(termFraming, nil, "the peer sent an FPDU too short for its header")
		return 0
	case len(b) < n || q.crc && len(b) < size:
		return 0
	case q.crc && !crcMatches(b[:size]):
		q.terminate(termCRC, nil, "an FPDU arrived damaged")
		return 0
	}
	if code := h.parse(raw); code != termNone {
		q.terminate(code, raw[:n], "the peer sent the header %x", raw[:n])
		return 0
	}
	r.placed = 0
	switch h.op {
	case opWrite:
		if err := q.Check(h.stag, h.offset, h.payload, verbs.RemoteWrite); err != nil {
			q.refuseWrite(err)
		}
	case opReadResponse:
		q.checkResponse()
	case opReadRequest, opTerminate:
		if len(b) < size {
			return 0
		}
		q.control(b[n : n+h.payload])
		n, r.placed = n+h.payload, h.payload
	default:
		q.checkSend()
	}
	if q.Failure() != nil {
		return 0
	}
	r.left = size - n
	return n
}

// place puts the next piece of the segment's payload where it belongs. whole says
// that p is all of it, and that the trailer has come too.
func (q *qp) place(p []byte, whole bool) {
	r := &q.rx
	switch r.h.op {
	case opWrite:
		if err := q.Place(r.h.stag, r.h.offset+uint64(r.placed), p); err != nil {
			q.refuseWrite(err)
		}
	case opReadResponse:
		q.tx.read(r.answered).w.Scatter(r.readOffset, p)
		r.readOffset += len(p)
	default:
		q.FillRecv(r.sendOffset, p, whole && r.h.last)
		r.sendOffset += len(p)
	}
	r.placed += len(p)
}

func (q *qp) endSegment() {
	r := &q.rx
	if !r.heard {
		q.opened()
	}
	switch {
	case !r.h.last:
	case r.h.op == opWrite && r.h.payload == 0 && r.h.offset == greeting:
		q.greeted()
	case r.h.op == opReadResponse:
		q.endResponse()
	case r.h.op >= opSend:
		q.endSend()
	}
}

// checkSend lets through only the next bytes of the next Send, and only if they
// fit its Receive (RFC 5041, section 7.1).
func (q *qp) checkSend() {
	r, h := &q.rx, &q.rx.h
	r.rtrSend = r.rtrSend && !r.heard && h.payload == 0 && h.last
	switch room, posted := q.RecvRoom(); {
	case h.msn != r.sends+1:
		q.refuse(termMSN, "the peer sent Send %d in place of %d", h.msn, r.sends+1)
	case h.offset != uint64(r.sendOffset):
		q.refuse(termOffset, "the peer's Send goes on at byte %d in place of %d", h.offset, r.sendOffset)
	case r.rtrSend:
	case !posted:
		q.refuse(termNoBuffer, "the peer's Send found no Receive")
	case h.payload > room-r.sendOffset:
		q.FailRecv(verbs.StatusLocalLength)
		q.refuse(termTooLong, "the peer sent at least %d bytes to a Receive of %d", h.offset+uint64(h.payload), room)
	}
}

func (q *qp) endSend() {
	r, h := &q.rx, &q.rx.h
	n := r.sendOffset
	r.sends, r.sendOffset = r.sends+1, 0
	if r.rtrSend {
		return
	}
	r.completed = true
	switch {
	case h.op == opSend || h.op == opSendSE:
		q.Receive(n)
	case q.Invalidate(h.stag) != nil:
		q.refuse(termInvalidate, "the peer's Send With Invalidate names STag %#x", h.stag)
	default:
		wc := q.Receive(n)
		wc.Flags, wc.InvalidatedKey = verbs.WithInv, h.stag
	}
}

// checkResponse lets through only the next bytes of the oldest Read (RFC 5040,
// section 5.2.2).
func (q *qp) checkResponse() {
	r, h := &q.rx, &q.rx.h
	if r.answered >= q.tx.reads {
		q.refuse(termOpcode, "the peer sent a Read Response to no Read")
		return
	}
	read, size := q.tx.read(r.answered), 0
	if read.w != nil {
		size = read.w.Len
	}
	code, left := termSinkBounds, size-r.readOffset
	switch {
	case size > 0 && h.stag != sinkSTag(r.answered):
		code = termSinkSTag
	case size > 0 && h.offset != uint64(r.readOffset):
	case h.payload > left || h.last && h.payload < left:
	default:
		return
	}
	q.violation = &violation{code: code, headers: h.append(nil), detail: fmt.Sprintf(
		"the peer answered a Read of %d bytes, at byte %d, with %d bytes for STag %#x at %d", size, r.readOffset, h.payload, h.stag, h.offset)}
	q.failRead(r.answered, verbs.StatusBadResponse, q.violation)
}

func (q *qp) endResponse() {
	r := &q.rx
	if q.tx.read(r.answered).w != nil {
		r.unretired++
	}
	r.answered, r.readOffset, r.completed = r.answered+1, 0, true
	q.retire()
	if q.tx.seq < q.Released() {
		q.Wake() // a Read may have been waiting for this one's place
	}
}

// failRead fails the queue pair, with status for this side's nth Read if that is outstanding.
func (q *qp) failRead(n uint64, status verbs.Status, cause error) {
	if read := q.tx.read(n); n < q.tx.reads && read.w != nil {
		q.FailRequest(read.seq, status, cause)
	}
	q.Fail(cause)
}

// control carries out a Read Request or a Terminate (RFC 5040, sections 5.2.1 and 5.4).
func (q *qp) control(body []byte) {
	r, h := &q.rx, &q.rx.h
	switch {
	case h.op == opTerminate:
		q.terminated(parseTerminate(bytes.Clone(body)))
	case h.msn != uint32(r.requested+1):
		q.refuse(termMSN, "the peer sent Read Request %d in place of %d", h.msn, uint32(r.requested+1))
	case h.offset != 0:
		q.refuse(termOffset, "the peer's Read Request starts at byte %d", h.offset)
	case len(body) != readRequestLen || !h.last:
		q.refuse(termStream, "the peer's Read Request is not one segment of %d bytes", readRequestLen)
	default:
		q.queueResponse(parseReadRequest(body))
	}
}

// queueResponse checks a Read Request against the agreed depth (RFC 5040, section
// 6.1) and its key, and leaves the response to the sender.
func (q *qp) queueResponse(req readRequest) {
	r := &q.rx
	// The peer may ask again as soon as it has a response, before the write of it
	// has returned. So a response counts as sent once it is in a batch, and the ring
	// has room for those that a short write takes back.
	if r.requested-q.tx.responses >= uint64(r.ird) || r.requested-q.tx.firm >= uint64(2*r.ird) {
		q.refuse(termNoBuffer, "the peer has more than %d Reads outstanding", r.ird)
		return
	}
	err := soft.ErrBounds
	if req.size <= soft.MaxMessage {
		err = q.Check(req.sourceSTag, req.sourceOffset, int(req.size), verbs.RemoteRead)
	}
	if err != nil {
		q.refuseRead(r.requested, &req, accessCode(err, termSourceSTag, termSourceBounds))
		return
	}
	if r.requests == nil {
		r.requests = make([]readRequest, 2*r.ird)
	}
	*r.request(r.requested) = req
	r.requested++
	q.Wake()
}

// terminated fails the queue pair for the peer's Terminate. Of the requests that it
// can be about, only a Read is sure to be outstanding still.
func (q *qp) terminated(t *termination) {
	answered := q.rx.answered
	switch {
	case t.named && t.culprit.op == opReadRequest:
		q.failRead(answered+uint64(t.culprit.msn-1-uint32(answered)), t.status(), t)
	case !t.named && t.code>>8 == termSourceSTag>>8:
		q.failRead(answered, t.status(), t)
	default:
		q.Fail(t)
	}
}

// terminate fails the queue pair for a violation by the peer.
func (q *qp) terminate(code termCode, headers []byte, format string, args ...any) {
	q.violation = &violation{code: code, headers: append([]byte(nil), headers...), detail: fmt.Sprintf(format, args...)}
	q.Fail(q.violation)
}

// refuse is terminate for the segment under way.
func (q *qp) refuse(code termCode, format string, args ...any) {
	q.terminate(code, q.rx.h.append(nil), format, args...)
}

func (q *qp) refuseWrite(err error) {
	h := &q.rx.h
	q.refuse(accessCode(err, termSinkSTag, termSinkBounds), "refused the peer's Write of %d bytes to STag %#x", h.payload, h.stag)
}

// refuseRead is terminate for the peer's nth Read Request.
func (q *qp) refuseRead(n uint64, r *readRequest, code termCode) {
	h := readHeader(n)
	q.terminate(code, r.append(h.append(nil)), "refused the peer's Read of %d bytes from STag %#x", r.size, r.sourceSTag)
}
