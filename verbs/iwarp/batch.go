package iwarp

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

const (
	maxBatch  = 2 << 20 // bytes offered to one write
	maxFrames = 512

	// A payload of up to copyLimit bytes is cheaper to copy than to give a piece
	// of its own.
	copyLimit = 1024
)

// A batch is the FPDUs of one write. Headers and small payloads are coalesced in
// buf, and larger payloads stay where they are. Only a connection that is writing
// or has a full socket holds a batch.
type batch struct {
	crc     bool
	mss     int           // the most bytes in a record, or 0 for no limit
	records []sock.Record // runs of whole FPDUs, each of which TCP is given as one message
	buf     []byte        // never grows, since pieces point into it
	cut     int           // buf[cut:] is in no piece yet
	pieces  [][]byte
	frames  []frameEnd
	size    int
	sum     uint32 // of the FPDU being added

	// backlog is a copy of the bytes that must go out next, once the socket has
	// room. It ends at the end of an FPDU.
	backlog []byte
	spill   []byte // backs backlog
}

// A frameEnd says where an FPDU ends in its batch, and what is to be sent after it.
type frameEnd struct {
	size int
	next cursor
}

var batches = sync.Pool{New: func() any { return &batch{buf: make([]byte, 0, 64<<10)} }}

func newBatch(crc bool) *batch {
	b := batches.Get().(*batch)
	b.crc, b.mss = crc, 0
	return b
}

// aligned reports whether each record should start a TCP segment. See cut for why
// the CRC needs that.
func (b *batch) aligned() bool { return b.crc || b.mss > 0 }

func (b *batch) free() {
	b.reset()
	batches.Put(b)
}

// reset forgets everything but the backlog.
func (b *batch) reset() {
	clear(b.pieces)
	b.buf, b.cut, b.pieces, b.frames, b.size = b.buf[:0], 0, b.pieces[:0], b.frames[:0], 0
	b.records = b.records[:0]
}

// hasRoom reports whether any one FPDU would fit.
func (b *batch) hasRoom() bool {
	return cap(b.buf)-len(b.buf) >= untaggedLen+copyLimit+2*crcLen &&
		len(b.pieces)+soft.MaxSGE+3 <= sock.MaxPieces && len(b.frames) < maxFrames
}

// begin starts an FPDU. Calls of add and one of end follow.
func (b *batch) begin(h *header) {
	b.makeRoom(h)
	start := len(b.buf)
	b.buf, b.sum = h.append(b.buf), 0
	if b.crc {
		b.sum = crc32.Checksum(b.buf[start:], castagnoli)
	}
}

func (b *batch) add(h *header, p []byte) {
	if h.payload <= copyLimit {
		b.buf = append(b.buf, p...)
		p = b.buf[len(b.buf)-len(p):]
	} else {
		b.seal()
		b.pieces = append(b.pieces, p)
	}
	if b.crc {
		b.sum = crc32.Update(b.sum, castagnoli, p)
	}
}

func (b *batch) end(h *header) {
	b.buf = appendTrailer(b.buf, h, b.sum, b.crc)
	b.size += h.len() + h.payload + h.trailerLen()
}

// addSends adds an FPDU for each of the messages, which are whole plain Sends from
// number msn on. It is for a batch that is not aligned, and has room to copy them.
func (b *batch) addSends(msn uint32, messages [][]byte) {
	buf := b.buf
	for i, m := range messages {
		start, end := len(buf), untaggedLen+len(m)
		size := (end+3)&^3 + crcLen
		buf = buf[:start+size]
		fpdu := buf[start:]
		binary.BigEndian.PutUint64(fpdu[size-8:], 0) // the padding and the CRC field
		h := (*[untaggedLen]byte)(fpdu)
		binary.BigEndian.PutUint64(h[:], uint64(end-2)<<48|uint64(lastSend)<<32)
		binary.BigEndian.PutUint64(h[8:], queueSend<<32|uint64(msn+uint32(i)))
		binary.BigEndian.PutUint32(h[16:], 0)
		copy(fpdu[untaggedLen:], m)
	}
	b.size += len(buf) - len(b.buf)
	b.buf = buf
}

func (b *batch) addReadRequest(n uint64, r readRequest) {
	h := readHeader(n)
	b.makeRoom(&h)
	start := len(b.buf)
	b.buf, b.sum = r.append(h.append(b.buf)), 0
	if b.crc {
		b.sum = crc32.Checksum(b.buf[start:], castagnoli)
	}
	b.end(&h)
}

// seal makes a piece of what has been coalesced since the last one.
func (b *batch) seal() {
	if b.cut < len(b.buf) {
		b.pieces = append(b.pieces, b.buf[b.cut:])
		b.cut = len(b.buf)
	}
}

// keep handles a write that took only the first n bytes. It copies the rest of
// the FPDU that was cut, and as many more of its record as fit, into the backlog, so that no
// region is held while the socket is full. It returns what is to be sent after those.
func (b *batch) keep(n int) cursor {
	record := b.records[slices.IndexFunc(b.records, func(r sock.Record) bool { return r.Bytes > n })]
	last := 0
	for last+1 < len(b.frames) && b.frames[last+1].size <= min(n+maxFPDU, record.Bytes) {
		last++
	}
	if b.spill == nil {
		b.spill = make([]byte, maxFPDU)
	}
	b.backlog = b.spill[:b.frames[last].size-n]
	dst := b.backlog
	for _, p := range b.pieces {
		skip := min(n, len(p))
		n -= skip
		dst = dst[copy(dst, p[skip:]):]
	}
	return b.frames[last].next
}
