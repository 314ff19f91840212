package sendq

import (
	"time"

	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A send queue works in order, so a small reply waits for all the bulk data that was
// posted before it. Where small replies and a stream of bulk data share a connection,
// the queue therefore holds the bulk data back, and posts it in pieces, only as fast
// as they complete. A small reply then waits for a few pieces at most. A small reply
// is that of a call with no bulk data in either direction.
const (
	// pieceSize is the most bytes in a piece. A larger Read or Write is bulk data.
	pieceSize = 128 << 10

	// minPieces is the smallest window: one piece on the wire, and one to follow it.
	minPieces = 2

	// streamBytes of bulk data between two small replies start the metering. It
	// stops when maxUnmixed pieces have gone with no small reply among them.
	streamBytes = 2 << 20
	maxUnmixed  = 128

	// Where pieces keep taking longer than slowPiece, the path is long or slow. A window
	// could cost much of its rate there, so the metering rests. A slow piece adds 2 to
	// the slowness, and a quick one takes 1 off.
	slowPiece   = time.Millisecond
	maxSlowness = 24
	rest        = 10 * time.Second
)

// A meter is the bulk data that a queue holds back.
type meter struct {
	held list

	// inChain says that the chain being pushed has bulk data. The rest of it must
	// keep its place behind that data, as a reply's Send must follow its Writes.
	inChain bool

	streamed int64 // bulk bytes pushed since the last small reply
	left     int   // pieces to go until the metering stops

	// out pieces are posted, and window may be. On a long path it takes more than
	// minPieces to keep the wire busy.
	out, window   int
	quickest      time.Duration // from posting a piece to its completion
	untimedWrites int           // how many more Write pieces will not count towards those

	slowness   int
	restsUntil time.Time
}

func isBulk(r *Request) bool {
	return r.Trace.Bytes > pieceSize && (r.Op == verbs.OpWrite || r.Op == verbs.OpRead)
}

// busy reports whether bulk data is about, so that each Send must pass through takes.
func (m *meter) busy() bool { return m.inChain || m.streamed > 0 }

// takes notes a request that is being pushed, and reports whether it is held back.
func (m *meter) takes(r *Request) bool {
	switch {
	case isBulk(r):
		m.streamed += int64(r.Trace.Bytes)
		m.inChain = true
	case !m.inChain:
		if m.streamed > 0 && r.Trace.Kind == trace.Send && r.Pulled <= pieceSize {
			if m.left > 0 || m.streamed >= streamBytes && time.Now().After(m.restsUntil) {
				m.left = maxUnmixed
			}
			m.streamed = 0
		}
		return false
	}
	if m.left == 0 && m.held.head == nil {
		return false
	}
	m.held.push(r)
	return true
}

// feed moves what the window allows from the meter to the requests that wait to
// be posted.
func (q *Queue) feed() {
	m := &q.meter
	for r := m.held.head; r != nil; r = m.held.head {
		if r.Op != verbs.OpWrite && r.Op != verbs.OpRead || m.left == 0 {
			q.waiting.push(m.held.pop())
			continue
		}
		if m.out >= max(m.window, minPieces) {
			return
		}
		if isBulk(r) {
			r = q.cutPiece(r)
		} else {
			m.held.pop()
		}
		m.out++
		m.left--
		r.fedAt, r.fedAs = time.Now(), m.out
		q.waiting.push(r)
	}
}

// cutPiece returns a request for the first piece of r, and leaves r with the rest.
func (q *Queue) cutPiece(r *Request) *Request {
	piece, data := q.New(r.Op, r.Trace.Kind), r.sgl[0]
	piece.RemoteKey, piece.RemoteAddr, piece.Trace.RKey = r.RemoteKey, r.RemoteAddr, r.Trace.RKey
	piece.SetBuffer(data[:pieceSize])
	piece.record = r.record.Hold()
	r.RemoteAddr += pieceSize
	r.SetBuffer(data[pieceSize:])
	return piece
}

// completed fits the window to the time that a piece took.
//
// Of that time, quickest was spent on the path and the rest behind other pieces. So of
// the fedAs pieces then posted, the path held fedAs × quickest / took. The window is
// half as much again, which lets it grow.
func (m *meter) completed(r *Request) {
	m.out--
	if r.Trace.Bytes < pieceSize {
		return
	}
	now := time.Now()
	took := max(now.Sub(r.fedAt), 1)
	if took < slowPiece {
		m.slowness = max(m.slowness-1, 0)
	} else if m.slowness += 2; m.slowness >= maxSlowness {
		m.left, m.slowness, m.restsUntil = 0, 0, now.Add(rest)
	}

	// On iWARP a Write completes when TCP has taken it, and a Read after a round trip.
	// Their times cannot be compared, so while there are Reads only those are used.
	switch {
	case r.Op == verbs.OpRead:
		if m.untimedWrites == 0 {
			m.quickest = 0
		}
		m.untimedWrites = maxUnmixed
	case m.untimedWrites > 0:
		m.untimedWrites--
		return
	}
	switch {
	case m.quickest == 0 || took < m.quickest:
		m.quickest = took
	case r.fedAs <= minPieces && took > 3*m.quickest:
		m.quickest += m.quickest / 16 // So few pieces cannot be the cause. The path may have changed.
	}
	m.window = int(1.5*float64(r.fedAs)*float64(m.quickest)/float64(took) + 0.5)
}
