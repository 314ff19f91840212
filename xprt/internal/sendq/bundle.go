package sendq

import (
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

const (
	// maxBundled is the longest Send that joins a bundle.
	maxBundled = 8 << 10

	// A bundle's buffer has room for bundleDepth Sends like its first, and at least minBundle bytes.
	bundleDepth = 8
	minBundle   = 4 << 10

	// maxPostedForBundle keeps a peer that does not read from holding a bundle's buffer in
	// every slot. It is more than the silent requests of a connection that keeps up.
	maxPostedForBundle = 2 * maxSilent
)

// Bundled returns room for a Send of size bytes, in one request with the other Sends that the
// present batch of completions causes. See [verbs.Bundle]. The Send is then pushed, and the
// caller fills the room, which has no length yet. call is as in [Request].
//
// Bundled returns nil if the Send needs a request of its own. That is so for a call with a
// Record, whose completion is of interest.
func (q *Queue) Bundled(size int, note *observe.Note, call bool) []byte {
	if !q.gathering || size > q.maxBundled || note.Record != nil {
		return nil
	}
	r := q.waiting.tail
	if r == nil || r != q.bundle || len(r.SGL) == cap(r.SGL) || cap(r.large)-len(r.large) < size {
		if r = q.newBundle(size, call); r == nil {
			return nil
		}
	}
	at, n := len(r.large), len(r.SGL)
	room := r.large[at : at+size : at+size]
	r.large, r.SGL = r.large[:at+size], r.SGL[:n+1]
	r.SGL[n], r.Trace.Bytes = room, uint32(size)
	note.Pushing(&r.Trace, r.CID)
	return room[:0]
}

func (q *Queue) newBundle(size int, call bool) *Request {
	if q.posted.len > maxPostedForBundle || q.meter.busy() {
		return nil
	}
	b, err := q.pool.Get(max(bundleDepth*size, minBundle))
	if err != nil {
		return nil // A Send of its own takes less memory, and reports a failure.
	}
	r := q.New(verbs.OpSend, trace.Send)
	if r.bundled == nil {
		r.bundled = make([][]byte, 0, q.maxBundle)
	}
	r.Flags, r.Call = verbs.Bundle, call
	r.large, r.SGL, q.bundle = b[:0], r.bundled, r
	q.Push(r, nil)
	return r
}
