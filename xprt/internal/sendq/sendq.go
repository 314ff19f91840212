// Package sendq drives a queue pair's send queue. It counts the slots, signals
// only what must be signalled, holds back what does not fit, owns the send
// buffers, and hands every completion to the trace.
package sendq

import (
	"fmt"
	"time"

	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/bufpool"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

const (
	// smallBuffer is the size of the send buffer that a request keeps.
	smallBuffer = 256

	// A request is signalled after this many silent ones, or when silent ones
	// hold this many bytes of pooled buffers.
	maxSilent      = 32
	maxSilentBytes = 64 << 10
)

// A Waiter hears that a request has ended, once, with the owner's lock held.
// If ok is false the connection is ending, and only its teardown proves that
// the peer has lost its access.
type Waiter interface {
	Completed(ok bool)
}

// A Request is one work request. It comes from [Queue.New] or
// [Queue.NewSend], and belongs to the queue again from [Queue.Push].
type Request struct {
	verbs.SendWR

	// Waiter, if set, makes the request signalled.
	Waiter Waiter

	// Early lets the request pass others that are being held back until the end
	// of a batch of completions.
	Early bool

	// Call marks a Send that carries one of the owner's own calls, and so is
	// left out of [Queue.WaitingSends].
	Call bool

	// Pulled, on a reply's Send, is how many bytes were read for its call.
	Pulled int

	// Trace describes the request in its span.
	Trace trace.Completion

	q            *Queue
	id           uint32
	record       *observe.Record
	succeeded    func(*verbs.WC) // see PostSend
	link         *Request
	sgl          [1][]byte
	small, large []byte
	bundled      [][]byte // the memory of SGL, if the request has been a bundle

	// The meter let it go at fedAt, which made fedAs pieces outstanding. fedAs is 0
	// for any other request.
	fedAt time.Time
	fedAs int
}

// SetBuffer makes b the request's one buffer.
func (r *Request) SetBuffer(b []byte) {
	r.sgl[0], r.Trace.Bytes = b, uint32(len(b))
	r.SGL = r.sgl[:]
}

// An Owner has the lock that guards a Queue.
type Owner interface {
	Lock()

	// UnlockAndRun drops the lock, and then does what could not be done under it.
	// It flushes the queue pair if [Queue.TakeFlush] says so, and it may run the
	// application's code.
	UnlockAndRun()
}

// A Queue is guarded by its owner's lock, which it takes to handle a
// completion. Whoever drops that lock after posting must first call TakeFlush.
type Queue struct {
	owner Owner
	qp    verbs.QP
	alloc verbs.Allocator
	pool  *bufpool.Pool
	trace *observe.Conn
	cq    uint32
	depth int

	maxSilent int // fewer than the constant, in a shallow queue

	posted, waiting       list
	early                 list // Early requests of this batch, which will go in front of waiting
	meter                 meter
	chain                 chain
	bundle                *Request // the latest, which may take more Sends while it is the last that waits
	maxBundle, maxBundled int      // the most Sends in one, and their longest; 0 if the provider has none
	waitingSends          int
	free                  *Request
	lastID                uint32
	silent                int // requests posted since the last signalled one
	silentBytes           int
	open                  bool
	unflushed             bool

	// gathering holds posts back until the last completion of a batch. Only
	// completion handlers change it, so they may read it without the lock.
	gathering bool
	receives  *verbs.RecvWR // to be posted again at the end of the batch
}

// Init prepares q, which holds all requests back until Start. Send buffers
// that are not small come from pool.
func (q *Queue) Init(owner Owner, qp verbs.QP, pool *bufpool.Pool, tc *observe.Conn) {
	info := qp.Info()
	*q = Queue{owner: owner, qp: qp, alloc: info.Provider, pool: pool, trace: tc, cq: info.SendCQ, depth: info.Caps.SendDepth}
	q.maxSilent = min(maxSilent, q.depth/4)
	if q.maxBundle = info.Caps.MaxBundle; q.maxBundle > 0 {
		q.maxBundled = maxBundled
	}
}

// Start says that the queue pair is connected.
func (q *Queue) Start() {
	q.open = true
	q.Post()
}

// Room is the number of free slots, less the requests that wait for one. It leaves out
// bulk data that is being metered, which only a server has.
func (q *Queue) Room() int { return q.depth - q.posted.len - q.waiting.len - q.early.len }

// Depth is the number of slots.
func (q *Queue) Depth() int { return q.depth }

// WaitingSends counts the Sends that answer the peer and are not yet posted. A
// peer that keeps to its credits cannot have many.
func (q *Queue) WaitingSends() int { return q.waitingSends }

// New returns a blank request.
func (q *Queue) New(op verbs.Opcode, kind trace.Kind) *Request {
	r := q.free
	if r != nil {
		q.free = r.link
	} else {
		q.lastID++
		r = &Request{q: q, id: q.lastID}
		r.Done = r.completed
	}
	// Here and in other hot places a struct is zeroed and then filled in. Assigning a
	// literal with values builds it on the stack first, and the copy stalls the CPU.
	r.Trace = trace.Completion{}
	r.Trace.Kind = kind
	r.Op, r.Flags, r.Early, r.Call, r.Pulled = op, 0, false, false, 0
	r.CID.Queue, r.CID.Completion = q.cq, r.id
	return r
}

// NewSend returns a Send, and its buffer of size bytes for the caller to fill.
// The buffer is returned with no length, to append to.
func (q *Queue) NewSend(size int) (*Request, []byte, error) {
	r := q.New(verbs.OpSend, trace.Send)
	var (
		b   = r.small
		err error
	)
	if size > smallBuffer {
		b, err = q.pool.Get(size)
		r.large = b
	} else if b == nil {
		b, err = q.alloc.Alloc(smallBuffer)
		r.small = b
	}
	if err != nil {
		q.recycle(r)
		return nil, nil, fmt.Errorf("allocating a send buffer: %w", err)
	}
	r.SetBuffer(b[:size])
	return r, b[:0:size], nil
}

// NewSendOf returns a Send of b, which must come from the queue's pool and now
// belongs to the request. It lets a large buffer be filled with no lock held.
func (q *Queue) NewSendOf(b []byte) *Request {
	r := q.New(verbs.OpSend, trace.Send)
	r.large = b
	r.SetBuffer(b)
	return r
}

// Push adds r to the chain that Post will post. Its completion goes to record.
func (q *Queue) Push(r *Request, record *observe.Record) {
	r.record = record.Hold()
	if r.Trace.Kind == trace.Send && !r.Call {
		q.waitingSends++
	}
	switch {
	case (q.meter.busy() || isBulk(r)) && q.meter.takes(r):
	case q.gathering && r.Early:
		q.early.push(r)
	default:
		q.waiting.push(r)
	}
}

// BeginCompletion holds posts back if another completion follows wc, so that
// what a batch of completions causes is posted as one chain. Every handler of
// the queue pair must end with EndCompletion.
func (q *Queue) BeginCompletion(wc *verbs.WC) { q.gathering = q.gathering || followed(wc) }

// EndCompletion posts what was held back, if wc was the last of its batch. No
// lock may be held.
func (q *Queue) EndCompletion(wc *verbs.WC) {
	if q.gathering && !followed(wc) {
		q.endBatch()
	}
}

func (q *Queue) endBatch() {
	q.owner.Lock()
	q.gathering, q.bundle = false, nil
	// The Receives go first, since the Sends invite the peer to use them.
	if chain := q.receives; chain != nil {
		q.receives = nil
		q.postRecv(chain)
	}
	q.waiting.prepend(&q.early)
	q.Post()
	q.owner.UnlockAndRun()
}

// Repost posts a Receive again, once its message has been copied out. Within a
// batch of completions it waits for the others, as the Sends do.
func (q *Queue) Repost(wr *verbs.RecvWR) {
	if q.gathering {
		wr.Next, q.receives = q.receives, wr
		return
	}
	wr.Next = nil
	q.postRecv(wr)
}

func (q *Queue) postRecv(chain *verbs.RecvWR) {
	if _, err := q.qp.PostRecv(chain); err != nil {
		q.open = false
		q.qp.Disconnect(fmt.Errorf("posting a Receive: %w", err))
	}
}

func followed(wc *verbs.WC) bool {
	return wc.Flags&verbs.Followed != 0 && wc.Status == verbs.StatusSuccess
}

// Post posts what was pushed as one chain, or as much of it as fits. The rest
// follows as slots come free. If posting fails, it ends the connection, and
// the waiters hear of it from Close.
func (q *Queue) Post() {
	q.meter.inChain = false
	if q.gathering {
		return
	}
	if q.meter.held.head != nil {
		q.feed()
	}
	if q.waiting.head != nil {
		q.post()
	}
}

func (q *Queue) post() {
	first, room := q.waiting.head, q.depth-q.posted.len
	if room <= 0 || !q.open {
		return
	}
	n := 0
	for r := first; ; r = r.link {
		q.chooseSignal(r)
		r.record = q.trace.Posted(r.record, &r.Trace, &r.SendWR)
		n++
		if n == room || r.link == nil {
			r.Next = nil
			break
		}
		r.Next = &r.link.SendWR
	}
	first.Flags |= verbs.Deferred
	bad, err := q.qp.PostSend(&first.SendWR)
	q.unflushed = true
	for ; n > 0 && &q.waiting.head.SendWR != bad; n-- {
		r := q.waiting.pop()
		if r.Trace.Kind == trace.Send && !r.Call {
			q.waitingSends--
		}
		// A detach completes out of order, so it says nothing of the others.
		if r.Flags&verbs.Detach == 0 {
			q.posted.push(r)
		}
	}
	if err != nil {
		q.open = false
		q.qp.Disconnect(fmt.Errorf("posting a send request: %w", err))
	}
}

// chooseSignal asks for a completion only where one is needed: if something waits
// for it, if it is traced, or to free the slots and buffers of silent requests.
func (q *Queue) chooseSignal(r *Request) {
	if r.Flags&verbs.Detach != 0 {
		r.Flags |= verbs.Signaled
		return
	}
	q.silent++
	q.silentBytes += cap(r.large)
	switch {
	case r.Waiter != nil, r.succeeded != nil, r.fedAs > 0:
	case r.record.Traced():
	case q.silent >= q.maxSilent, q.silentBytes >= maxSilentBytes:
	default:
		return
	}
	r.Flags |= verbs.Signaled
	q.silent, q.silentBytes = 0, 0
}

// TakeFlush reports whether the caller must flush the queue pair once it has
// dropped the lock.
func (q *Queue) TakeFlush() bool {
	was := q.unflushed
	q.unflushed = false
	return was
}

func (r *Request) completed(wc *verbs.WC) {
	q := r.q
	defer q.EndCompletion(wc) // also if the application's code ends this goroutine
	q.owner.Lock()
	q.BeginCompletion(wc)
	if r.Flags&verbs.Detach == 0 {
		for earlier := q.posted.pop(); earlier != r; earlier = q.posted.pop() {
			q.recycle(earlier) // it succeeded silently
		}
	}
	q.trace.Completion(r.record, &r.Trace, wc)
	ok := wc.Status == verbs.StatusSuccess
	if !ok && q.open {
		q.open = false
		q.qp.Disconnect(fmt.Errorf("%v failed with %w", r.Op, wc.Status))
	}
	if r.fedAs > 0 {
		q.meter.completed(r)
		r.fedAs = 0
	}
	succeeded := r.succeeded
	q.end(r, ok)
	if ok && succeeded != nil {
		succeeded(wc)
	}
	q.Post()
	q.owner.UnlockAndRun()
}

func (q *Queue) end(r *Request, ok bool) {
	waiter := r.Waiter
	q.recycle(r)
	if waiter != nil {
		waiter.Completed(ok)
	}
}

func (q *Queue) recycle(r *Request) {
	if r.large != nil {
		q.pool.Put(r.large)
		r.large = nil
	}
	r.record.Release()
	r.record, r.Waiter, r.succeeded = nil, nil, nil
	r.MR, r.SGL, r.sgl[0] = nil, nil, nil
	r.link, q.free = q.free, r
}

// Trim frees the requests that are not in use.
func (q *Queue) Trim() {
	for ; q.free != nil; q.free = q.free.link {
		if q.free.small != nil {
			q.alloc.Free(q.free.small)
		}
	}
}

// Close fails the requests that are left, and frees the buffers. The queue
// pair must be closed, and nothing may be pushed afterwards.
func (q *Queue) Close() {
	q.open = false
	for q.posted.head != nil {
		q.end(q.posted.pop(), false)
	}
	q.waiting.prepend(&q.early)
	q.meter.held.prepend(&q.waiting)
	for q.meter.held.head != nil {
		q.end(q.meter.held.pop(), false)
	}
	q.waitingSends = 0
	q.Trim()
}
