package iwarp

import (
	"slices"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/soft"
)

// A cursor is a place in the outgoing stream, between two FPDUs. A batch moves it
// on, and a short write moves it back.
type cursor struct {
	seq       uint64 // the next request of the send queue
	reads     uint64 // Read Requests so far
	responses uint64 // whole Read Responses so far
	offset    int    // payload so far of the message under way
	sends     uint32 // whole Sends so far
	bundled   uint8  // those of them that are from request seq, if it is a bundle

	// responding says whether the message under way, or else the last one, is a
	// Read Response.
	responding bool
}

// A pendingRead is one of this side's Reads that awaits its response.
type pendingRead struct {
	w   *soft.WQE // nil for a ready-to-receive message
	seq uint64
}

type sender struct {
	cursor
	written uint64 // TCP has taken the requests below this
	budget  int    // bytes to offer the next write; 0 until connected
	firm    uint64 // Read Responses that TCP has taken whole, so that a short write cannot undo them

	ord     int
	pending []pendingRead // a ring, by the number of the Read

	held   bool   // the initiator has yet to send
	opener rtrSet // an empty message to send at the next chance

	segmentSize  int  // the most payload in an FPDU
	fit          bool // each FPDU must also lie within one TCP segment
	owesGreeting bool // this is the responder, and it has yet to answer a greeting

	stalled *batch // holds the backlog while the socket is full
	err     error  // of a write; no more are made

	busy  bool      // a write is in progress, without Mu
	quiet sync.Cond // tells hangUp that busy has ended
}

func (t *sender) read(n uint64) *pendingRead { return &t.pending[n%uint64(len(t.pending))] }

// unsent returns a copy of the bytes that must precede any further FPDU.
func (t *sender) unsent() []byte {
	if t.stalled == nil {
		return nil
	}
	return slices.Clone(t.stalled.backlog)
}

// Transmit implements soft.Wire.
func (q *qp) Transmit() soft.Progress {
	t := &q.tx
	if t.held || t.err != nil {
		return soft.Idle
	}
	if t.stalled != nil { // Transmit runs again only once WaitWritable has written its backlog.
		t.stalled.free()
		t.stalled = nil
		q.noteWritten()
	}
	b := newBatch(q.crc)
	if t.fit {
		b.mss = q.mss()
	}
	q.fill(b)
	if b.size == 0 || q.Failure() != nil {
		b.free()
		return soft.Idle
	}

	t.busy = true
	q.Pin()
	n, err := q.tryWrite(b)
	short := err == nil && n < b.size
	var next cursor
	if short {
		next = b.keep(n)
	}
	q.Unpin()
	q.endWrite(err)

	if short {
		b.reset()
		t.cursor, t.stalled, t.budget = next, b, max(2*n, maxSegment)
		if q.rx.answered > t.reads && q.Failure() == nil {
			q.terminate(termOpcode, nil, "the peer answered a Read that had not been sent")
		}
		return soft.Blocked
	}
	b.free()
	if err != nil || q.Failure() != nil {
		return soft.Idle
	}
	if n >= maxSegment {
		q.WroteBulk()
	}
	t.budget = min(2*t.budget, maxBatch)
	q.noteWritten()
	if t.opener != 0 || q.responseReady() || q.nextRequest() != nil {
		return soft.More
	}
	return soft.Idle
}

// WaitWritable implements soft.Wire, by writing the backlog.
func (q *qp) WaitWritable() {
	t := &q.tx
	q.Mu.Lock()
	defer q.Mu.Unlock()
	if q.Failure() != nil {
		return
	}
	b := t.stalled
	t.busy = true
	q.Mu.Unlock()
	n, err := q.writeBacklog(b)
	q.Mu.Lock()
	b.backlog = b.backlog[n:]
	q.endWrite(err)
}

// drainTime bounds the reader's work after a write has failed.
const drainTime = 2 * time.Second

func (q *qp) endWrite(err error) {
	q.tx.busy = false
	switch {
	case q.Failure() != nil:
		q.tx.quiet.Signal()
	case err != nil:
		// The reader fails the queue pair, once it has delivered what the peer sent
		// before it went: perhaps a Terminate that says why.
		q.tx.err = err
		_ = q.conn.SetReadDeadline(time.Now().Add(drainTime))
	}
}

func (q *qp) noteWritten() {
	q.tx.written, q.tx.firm = q.tx.seq, q.tx.responses
	q.retire()
}

// retire completes, in order, the requests that TCP has taken and, if they are
// Reads, the peer has answered. A response can arrive before the write that sent
// its request has returned, so both the reader and the writer call this.
func (q *qp) retire() {
	for q.Head() < q.tx.written && q.Failure() == nil {
		if soft.IsRead(q.WQE(q.Head()).Op) {
			if q.rx.unretired == 0 {
				return
			}
			q.rx.unretired--
		}
		q.Retire()
	}
}

func (q *qp) responseReady() bool { return q.tx.responses < q.rx.requested }

// nextRequest moves the cursor over local requests, and returns the request that
// it then points at, if that can be sent now.
func (q *qp) nextRequest() *soft.WQE {
	t := &q.tx
	for t.seq = max(t.seq, q.Head()); t.seq < q.Released(); t.seq++ {
		switch w := q.WQE(t.seq); {
		case w.Local():
		case soft.IsRead(w.Op) && t.reads >= q.rx.answered+uint64(t.ord):
			return nil
		default:
			return w
		}
	}
	return nil
}

// fill adds FPDUs to b. The send queue and the Read Responses take turns by whole
// messages, because siw cannot take one message inside another.
func (q *qp) fill(b *batch) {
	t := &q.tx
	for b.size < t.budget && b.hasRoom() && q.Failure() == nil {
		w := q.nextRequest()
		if t.offset == 0 {
			t.responding = q.responseReady() && (w == nil || !t.responding)
		}
		added := true
		switch {
		case t.opener != 0 && b.size == 0 && t.offset == 0:
			q.addOpener(b)
		case t.responding:
			added = q.addResponse(b)
		case w == nil:
			added = false
		case soft.IsRead(w.Op):
			q.addRead(b, w, readRequest{size: uint32(w.Len), sourceSTag: stagFor(w.RemoteKey, w.Len), sourceOffset: w.RemoteAddr})
			t.seq++
		case q.copiesWhole(b, w):
			b.addSends(t.sends+1, w.SGL)
			t.sends += uint32(len(w.SGL))
			t.seq++
		case w.Flags&verbs.Bundle != 0:
			added = q.addBundled(b, w)
		default:
			added = q.addSegment(b, w)
		}
		if !added {
			break
		}
		b.frames = append(b.frames, frameEnd{b.size, t.cursor})
	}
	b.endRecord()
}

// copiesWhole reports whether each of w's buffers is a plain Send of one FPDU, and all
// are to be copied into b at once. They then count as one frame, which a backlog holds.
func (q *qp) copiesWhole(b *batch, w *soft.WQE) bool {
	const overhead = untaggedLen + 3 + crcLen
	t, n := &q.tx, len(w.SGL)
	switch {
	case w.Op != verbs.OpSend:
	case n != 1 && w.Flags&verbs.Bundle == 0:
	case t.offset != 0 || t.bundled != 0:
	case b.aligned():
	case w.Len > min(n*copyLimit, t.segmentSize):
	default:
		return w.Len+n*overhead <= cap(b.buf)-len(b.buf)
	}
	return false
}

// addOpener adds an empty message. It is first in its batch, so a short write
// never takes it back.
func (q *qp) addOpener(b *batch) {
	if q.tx.opener == rtrRead {
		q.addRead(b, nil, readRequest{sourceSTag: emptySTag})
	} else {
		h := header{op: opWrite, last: true, stag: emptySTag, offset: greeting}
		b.begin(&h)
		b.end(&h)
	}
	q.tx.opener = 0
}

func (q *qp) addRead(b *batch, w *soft.WQE, r readRequest) {
	t := &q.tx
	n := t.reads
	t.reads++
	*t.read(n) = pendingRead{w, t.seq}
	r.sinkSTag = sinkSTag(n)
	b.addReadRequest(n, r)
}

// addSegment adds the next segment of a Send or Write.
func (q *qp) addSegment(b *batch, w *soft.WQE) bool {
	t := &q.tx
	h := header{op: opSend, msn: t.sends + 1, offset: uint64(t.offset)}
	switch w.Op {
	case verbs.OpWrite:
		h.op, h.stag, h.offset = opWrite, stagFor(w.RemoteKey, w.Len), w.RemoteAddr+h.offset
	case verbs.OpSendWithInv:
		h.op, h.stag = opSendInv, w.Imm
	}
	if !q.cut(b, &h, w.Len-t.offset) {
		return false
	}
	b.begin(&h)
	for end := t.offset + h.payload; t.offset < end; {
		p := w.Span(t.offset, end-t.offset)
		b.add(&h, p)
		t.offset += len(p)
	}
	b.end(&h)
	if h.last {
		t.seq, t.offset = t.seq+1, 0
		if h.op != opWrite {
			t.sends++
		}
	}
	return true
}

// addBundled adds the next segment of the next Send in a bundle.
func (q *qp) addBundled(b *batch, w *soft.WQE) bool {
	t := &q.tx
	rest := w.SGL[t.bundled][t.offset:]
	h := header{op: opSend, msn: t.sends + 1, offset: uint64(t.offset)}
	if !q.cut(b, &h, len(rest)) {
		return false
	}
	b.begin(&h)
	b.add(&h, rest[:h.payload])
	b.end(&h)
	t.offset += h.payload
	if h.last {
		t.offset = 0
		t.sends++
		t.bundled++
	}
	if int(t.bundled) == len(w.SGL) {
		t.seq, t.bundled = t.seq+1, 0
	}
	return true
}

// addResponse adds the next segment of a Read Response, and checks its key again.
func (q *qp) addResponse(b *batch) bool {
	t := &q.tx
	r := q.rx.request(t.responses)
	h := header{op: opReadResponse, stag: stagFor(r.sinkSTag, int(r.size)), offset: r.sinkOffset + uint64(t.offset)}
	if !q.cut(b, &h, int(r.size)-t.offset) {
		return false
	}
	p, err := q.Source(r.sourceSTag, r.sourceOffset+uint64(t.offset), h.payload)
	if err != nil {
		q.refuseRead(t.responses, r, accessCode(err, termSourceSTag, termSourceBounds))
		return false
	}
	b.begin(&h)
	b.add(&h, p)
	b.end(&h)
	t.offset += h.payload
	if h.last {
		t.responses, t.offset = t.responses+1, 0
	}
	return true
}
