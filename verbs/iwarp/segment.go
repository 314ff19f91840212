package iwarp

import (
	"cmp"

	"github.com/xprtrdma/xprtrdma/internal/sock"
)

// Cards take an FPDU best when it lies whole in one TCP segment (RFC 5044,
// section 5.1), and Intel's take one that is longer than the MTU for a CRC
// error. Software reads a stream, and is much faster with large FPDUs. So FPDUs
// are fitted to segments until the peer shows that it runs this package.

const (
	// emptySTag stands in for STag 0 in a Read or Write of no bytes. A receiver
	// must not check that STag (RFC 5041, section 5.2), yet Chelsio's cards have
	// refused 0.
	emptySTag = 1

	// greeting, which spells "xprtrdma", is the tagged offset of the empty Write
	// by which two ends that run this package know each other. The initiator has
	// to send such a Write anyway, and other receivers ignore its offset. The
	// responder sends one only in answer.
	greeting = 0x7870727472646d61

	// assumedMSS is for a system that does not tell. It fits IPv6's smallest MTU.
	assumedMSS = 1208

	// minMSS leaves room for any header, whatever the peer's TCP has asked for.
	minMSS = 128

	// safeStart is a length that TCP sends in one segment on any path.
	safeStart = 512
)

// stagFor returns the STag to put in a Read or Write of size bytes.
func stagFor(key uint32, size int) uint32 {
	if key == 0 && size == 0 {
		return emptySTag
	}
	return key
}

// greeted handles the peer's greeting.
func (q *qp) greeted() {
	q.tx.fit = false
	if q.tx.owesGreeting {
		q.tx.owesGreeting, q.tx.opener = false, rtrWrite
		q.Wake()
	}
}

// cut sizes the next segment of a message that has left bytes to go. It fails if
// the segment must wait for the next batch.
//
// siw sees a false CRC error if TCP parts an FPDU's padding from its CRC. So with
// CRC on, a padded FPDU is kept short and at the start of a write.
func (q *qp) cut(b *batch, h *header, left int) bool {
	n := min(left, q.tx.segmentSize)
	if b.mss > 0 {
		n = min(n, (b.mss-h.len()-crcLen)&^3)
	}
	if q.crc && n%4 != 0 && b.size+untaggedLen+n+2*crcLen > safeStart {
		n &^= 3
		if n == 0 {
			return false
		}
	}
	h.payload, h.last = n, n == left
	return true
}

// makeRoom starts another record, unless the FPDU that h opens fits into the
// same TCP segment as those before it.
func (b *batch) makeRoom(h *header) {
	if b.mss > 0 && b.size+h.len()+h.payload+h.trailerLen() > b.recordStart()+b.mss {
		b.endRecord()
	}
}

func (b *batch) recordStart() int {
	if len(b.records) == 0 {
		return 0
	}
	return b.records[len(b.records)-1].Bytes
}

func (b *batch) endRecord() {
	b.seal()
	b.records = append(b.records, sock.Record{Bytes: b.size, Pieces: len(b.pieces)})
}

// mss returns the most bytes that TCP now puts in a segment. That changes with the
// path and the peer's window.
func (q *qp) mss() int {
	if q.tcp == nil {
		return assumedMSS
	}
	return max(cmp.Or(q.tcp.MSS(), assumedMSS), minMSS)
}

// tryWrite writes as much of b as it can without waiting.
func (q *qp) tryWrite(b *batch) (int, error) {
	if q.tcp != nil && b.aligned() {
		return q.tcp.TryWriteRecords(b.pieces, b.records)
	}
	return q.out.TryWrite(b.pieces)
}

// writeBacklog waits until it has written all of b's backlog.
func (q *qp) writeBacklog(b *batch) (int, error) {
	if q.tcp != nil && b.aligned() {
		return q.tcp.WriteRecord(b.backlog)
	}
	return q.out.Write(b.backlog)
}
