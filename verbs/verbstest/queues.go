package verbstest

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A poster is what connected and datagram queue pairs have in common.
type poster interface {
	PostSend(*verbs.SendWR) (*verbs.SendWR, error)
	PostRecv(*verbs.RecvWR) (*verbs.RecvWR, error)
	Info() verbs.Info
	Close() error
}

// queues posts to a queue pair, and in every case holds each completion to the
// rules: one handler at a time, in order, at most once, silent unless
// signalled, nothing but errors after an error, and none after Close.
type queues struct {
	e       *env
	poster  poster
	failure func() error // the queue pair's Err, if it has one
	info    verbs.Info
	caps    verbs.Caps
	pingBuf []byte

	inHandler atomic.Bool

	// mu is held across each post and taken by each handler, so a handler that
	// runs inside a post deadlocks.
	mu           sync.Mutex
	sends, recvs ledger
	closed       bool
	followed     bool // the latest completion promised another
}

// A ledger records one work queue. A request's completion ID is its index.
type ledger struct {
	id      uint32
	entries []entry
	next    int // one past the latest in-order completion
	failed  bool
	wcs     chan verbs.WC
}

type entry struct {
	flags             verbs.SendFlags
	completed, unsent bool
}

// maxUnread is more completions than any case leaves unread.
const maxUnread = 2048

func (e *env) newQueues(p poster) *queues {
	info := p.Info()
	q := &queues{e: e, poster: p, info: info, caps: info.Caps}
	q.sends = ledger{id: info.SendCQ, wcs: make(chan verbs.WC, maxUnread)}
	q.recvs = ledger{id: info.RecvCQ, wcs: make(chan verbs.WC, maxUnread)}
	e.queues = append(e.queues, q)
	return q
}

func (l *ledger) add(flags verbs.SendFlags) verbs.CID {
	l.entries = append(l.entries, entry{flags: flags})
	return verbs.CID{Queue: l.id, Completion: uint32(len(l.entries) - 1)}
}

// refuse notes that the requests from cid on were not posted.
func (l *ledger) refuse(cid verbs.CID) {
	for i := int(cid.Completion); i < len(l.entries); i++ {
		l.entries[i].unsent = true
	}
}

// record returns the rule that wc breaks, or "".
func (l *ledger) record(wc *verbs.WC) string {
	i, ok := int(wc.CID.Completion), wc.Status == verbs.StatusSuccess
	if wc.CID.Queue != l.id || uint(i) >= uint(len(l.entries)) || l.entries[i].unsent {
		return "was never posted"
	}
	r := &l.entries[i]
	if r.completed {
		return "completed twice"
	}
	r.completed = true
	switch {
	case r.flags&verbs.Detach != 0:
		return ""
	case i < l.next:
		return "completed out of order"
	case ok && r.flags&verbs.Signaled == 0:
		return "was not signalled, yet its success was reported"
	case ok && l.failed:
		return "succeeded after an earlier request failed"
	case slices.ContainsFunc(l.entries[l.next:i], func(r entry) bool { return r.flags&verbs.Detach == 0 && l.owed(r) }):
		return "overtook a request that had to complete"
	}
	l.next, l.failed = i+1, !ok
	return ""
}

// owed reports whether r, which comes after the latest completion, must still
// have one of its own.
func (l *ledger) owed(r entry) bool {
	return !r.completed && !r.unsent && (l.failed || r.flags&verbs.Signaled != 0)
}

func (q *queues) complete(l *ledger, wc *verbs.WC) {
	if q.inHandler.Swap(true) {
		q.e.Error("two handlers of one queue pair ran at once")
	}
	defer q.inHandler.Store(false)
	if wc.Status != verbs.StatusSuccess && q.failure != nil && q.failure() == nil {
		q.e.Errorf("a handler saw %v while Err was nil", wc.Status)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		panic("verbstest: a handler ran after Close returned") // the test may be over
	}
	if broken := l.record(wc); broken != "" {
		q.e.Errorf("request %v (%v) %s", wc.CID, wc.Status, broken)
	}
	q.followed = wc.Status == verbs.StatusSuccess && wc.Flags&verbs.Followed != 0
	kept := *wc
	kept.Flags &^= verbs.Followed
	if wc.From != nil {
		kept.From = new(*wc.From)
	}
	select {
	case l.wcs <- kept:
	default:
		q.e.Errorf("more than %d completions are unread", maxUnread)
	}
}

// close closes the queue pair and checks that no completion is missing.
func (q *queues) close() {
	if err := q.poster.Close(); err != nil {
		q.e.Errorf("Close: %v", err)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	q.closed = true
	for _, l := range []*ledger{&q.sends, &q.recvs} {
		if i := slices.IndexFunc(l.entries[l.next:], l.owed); i >= 0 {
			q.e.Errorf("Close returned, and request %d of queue %d has not completed", l.next+i, l.id)
		}
	}
}

// tryPost links wrs into a chain and posts it.
func (q *queues) tryPost(wrs ...*verbs.SendWR) (*verbs.SendWR, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for i, wr := range wrs {
		wr.Next, wr.CID = nil, q.sends.add(wr.Flags)
		wr.Done = func(wc *verbs.WC) { q.complete(&q.sends, wc) }
		if i > 0 {
			wrs[i-1].Next = wr
		}
	}
	bad, err := q.poster.PostSend(wrs[0])
	if (bad == nil) != (err == nil) || bad != nil && !slices.Contains(wrs, bad) {
		q.e.Fatalf("PostSend returned request %p with error %v", bad, err)
	}
	if bad != nil {
		q.sends.refuse(bad.CID)
	}
	return bad, err
}

func (q *queues) post(wrs ...*verbs.SendWR) {
	q.e.Helper()
	if bad, err := q.tryPost(wrs...); err != nil {
		q.e.Fatalf("posting %v: %v", bad.Op, err)
	}
}

// do posts a chain with its last request signalled, and waits for that to
// succeed. No earlier completion may be unread.
func (q *queues) do(wrs ...*verbs.SendWR) verbs.WC {
	q.e.Helper()
	last := with(verbs.Signaled, wrs[len(wrs)-1])
	q.post(wrs...)
	return q.sent(last)
}

// sent waits for the next send completion, which must be wr's success.
func (q *queues) sent(wr *verbs.SendWR) verbs.WC {
	q.e.Helper()
	wc := q.succeeded(wr.Op.String(), &q.sends)
	if wc.CID != wr.CID || wc.Op != wr.Op {
		q.e.Fatalf("got the completion of %v %v, want that of %v %v", wc.Op, wc.CID, wr.Op, wr.CID)
	}
	return wc
}

// tryPostRecv posts a chain of Receives, and returns how many were taken.
func (q *queues) tryPostRecv(bufs ...[]byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	wrs := make([]*verbs.RecvWR, len(bufs))
	for i, buf := range bufs {
		wrs[i] = &verbs.RecvWR{Buf: buf, CID: q.recvs.add(verbs.Signaled), Done: func(wc *verbs.WC) { q.complete(&q.recvs, wc) }}
		if i > 0 {
			wrs[i-1].Next = wrs[i]
		}
	}
	bad, err := q.poster.PostRecv(wrs[0])
	n := slices.Index(wrs, bad)
	if (bad == nil) != (err == nil) || bad != nil && n < 0 {
		q.e.Fatalf("PostRecv returned request %p with error %v", bad, err)
	}
	if bad == nil {
		return len(bufs), nil
	}
	q.recvs.refuse(bad.CID)
	return n, err
}

func (q *queues) postRecv(bufs ...[]byte) {
	q.e.Helper()
	_, err := q.tryPostRecv(bufs...)
	q.e.must(err)
}

// received waits for the next Receive, which must succeed.
func (q *queues) received() verbs.WC {
	q.e.Helper()
	return q.succeeded("a Receive", &q.recvs)
}

func (q *queues) succeeded(what string, l *ledger) verbs.WC {
	q.e.Helper()
	wc := await(q.e, what, l.wcs)
	if wc.Status != verbs.StatusSuccess {
		var cause error
		if q.failure != nil {
			cause = q.failure()
		}
		q.e.Fatalf("waiting for %s: request %v ended with %v (%v)", what, wc.CID, wc.Status, cause)
	}
	return wc
}

// flushed waits for the next completion of l, which must be an error.
func (q *queues) flushed(l *ledger) verbs.WC {
	q.e.Helper()
	wc := await(q.e, "an error completion", l.wcs)
	if wc.Status == verbs.StatusSuccess {
		q.e.Fatalf("%v %v succeeded, and should have failed", wc.Op, wc.CID)
	}
	return wc
}

// alloc returns the provider's own memory, which lasts until the case ends.
func (q *queues) alloc(size int) []byte {
	q.e.Helper()
	buf, err := q.info.Provider.Alloc(size)
	q.e.must(err)
	q.e.frees = append(q.e.frees, func() { q.info.Provider.Free(buf) })
	return buf
}

// random is alloc with random contents.
func (q *queues) random(size int) []byte {
	q.e.Helper()
	return q.e.fill(q.alloc(size))
}

// slots returns n buffers of size bytes, with random contents.
func (q *queues) slots(n, size int) [][]byte {
	q.e.Helper()
	return slices.Collect(slices.Chunk(q.random(n*size), size))
}

// need skips the case unless the queue pair has op.
func (q *queues) need(op verbs.Opcode) {
	q.e.Helper()
	if !q.caps.Ops.Has(op) {
		q.e.Skipf("the queue pair has no %v", op)
	}
}
