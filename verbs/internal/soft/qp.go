// Package soft is the half of a queue pair that the software providers share:
// the two work queues, the key table, completion delivery and the right to
// write. It knows nothing of any wire.
//
// One mutex, [QP.Mu], guards a queue pair and its provider's state for it.
// The methods of verbs.QP take it themselves. Every other exported method
// needs it held, unless its comment says otherwise.
//
// A reader handles a batch like this:
//
//	q.Mu.Lock()
//	q.BeginBatch()
//	... parse, place data, Receive, Retire ...
//	q.EndBatch() // runs the handlers, then writes what they posted
//	q.Mu.Unlock()
package soft

import (
	"cmp"
	"net"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// The limits of every software queue pair.
const (
	MaxSGE       = 32
	MaxInline    = 512
	MaxDepth     = 1 << 16
	MaxReadDepth = 128       // Reads served or issued at once
	MaxMessage   = 1<<31 - 1 // bytes in one request
	defaultDepth = 128
)

// A Wire is the provider's half of a queue pair.
type Wire interface {
	// Transmit makes at most one non-blocking write of whatever is ready. It
	// is called with Mu held, by the one goroutine that has the right to
	// write, and never in the error state. It may drop Mu only between Pin and
	// Unpin.
	Transmit() Progress

	// WaitWritable blocks until a write may succeed or the queue pair has
	// failed. It is called without Mu, after Transmit returned Blocked.
	WaitWritable()

	// Abort is called once, with Mu held, when the queue pair enters its error
	// state. It must not block. It drops the wire's references to requests,
	// and starts telling the peer. A Transmit may be between Pin and Unpin.
	Abort(cause error)
}

type state uint8

const (
	stateInit state = iota
	stateReady
	stateError
	stateClosed
)

// A QP is embedded in a provider's queue pair, and gives it every method of
// verbs.QP but Connect and Close.
type QP struct {
	Mu sync.Mutex

	// Attr is what Info returns. The provider fills in what Init does not.
	Attr verbs.Info

	// Datagram makes posting check for a destination and against Attr.MTU.
	Datagram bool

	// Freed, if set, is called with Mu held when lent Receives come free.
	Freed func()

	wire  Wire
	state state
	err   error
	done  chan struct{}
	idle  sync.Cond // signalled at Unpin, and when a goroutine stops delivering or writing

	sq   sendQueue
	rq   ring[recvWQE]
	lent lentReceives
	keys keyTable
	cq   completionQueue
	tx   transmitter

	detaches detachQueue

	lastFrom *verbs.Destination // shared by completions, so never changed in place

	// batching is true while the reader is in a batch or handlers are running. A
	// post need not write then, because all that was posted is written when they
	// end. It is atomic so that Flush can read it without Mu.
	batching atomic.Bool
}

var lastCQ atomic.Uint32

// Init prepares q, which offers ops. It needs no lock.
func (q *QP) Init(p verbs.Provider, w Wire, cfg verbs.QPConfig, ops verbs.OpSet) {
	q.wire = w
	q.done = make(chan struct{})
	q.idle.L = &q.Mu
	q.cq.run = q.deliverAlone
	q.tx.run = q.flusher
	q.Attr.Provider = p
	q.Attr.Registration = "frwr"
	q.Attr.RecvCQ = lastCQ.Add(2)
	q.Attr.SendCQ = q.Attr.RecvCQ - 1
	q.Attr.Caps = verbs.Caps{
		Ops:                ops,
		SendDepth:          min(cmp.Or(max(cfg.SendDepth, 0), defaultDepth), MaxDepth),
		RecvDepth:          min(cmp.Or(max(cfg.RecvDepth, 0), defaultDepth), MaxDepth),
		MaxSGE:             MaxSGE,
		MaxReadSGE:         MaxSGE,
		MaxInline:          MaxInline,
		RemoteInvalidation: true,
		Detach:             true,
		Lends:              cfg.Lent != nil,
	}
	q.lent = lentReceives{done: cfg.Lent, depth: q.Attr.Caps.RecvDepth, size: max(cfg.LentSize, 0)}
}

// SetReady lets send requests be posted. readDepth is how many Reads and
// atomics the wire will have outstanding; at 0 they are refused when posted.
func (q *QP) SetReady(readDepth int) {
	if q.state == stateInit {
		q.state = stateReady
		q.sq.canRead = readDepth > 0
	}
}

// Failure is Err for a caller that holds Mu.
func (q *QP) Failure() error { return q.err }

// Fail moves the queue pair to its error state and flushes both queues. Only
// the first call has an effect.
func (q *QP) Fail(cause error) {
	if q.err != nil {
		return
	}
	opened := q.state == stateReady
	q.err = cause
	q.state = stateError
	q.Hold()
	q.wire.Abort(cause)
	q.flushSends()
	q.flushReceives(opened)
	close(q.done)
}

// Info implements verbs.QP.
func (q *QP) Info() verbs.Info {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	return q.Attr
}

// Done implements verbs.QP.
func (q *QP) Done() <-chan struct{} { return q.done }

// Err implements verbs.QP.
func (q *QP) Err() error {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	return q.err
}

// Disconnect implements verbs.QP.
func (q *QP) Disconnect(cause error) {
	if cause == nil {
		cause = net.ErrClosed
	}
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.Fail(cause)
}

// Drain is the shared part of Close, and takes Mu itself. It fails the queue
// pair, waits for the handlers and the writer, and revokes every key.
func (q *QP) Drain() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.Fail(net.ErrClosed)
	for q.tx.writing || len(q.detaches.pending) > 0 {
		q.idle.Wait()
	}
	// No buffer is in use now. Refusing posts from here on keeps a handler that
	// posts again after each flush from holding up Close for ever.
	q.state = stateClosed
	for q.cq.delivering || len(q.cq.pending) > 0 {
		q.idle.Wait()
	}
	q.keys.closeAll()
	// These still point to the handlers of old completions. The wire may keep
	// q for a while yet, which must not keep the user's memory from being freed.
	q.cq.pending, q.cq.spare, q.lent.done = nil, nil, nil
}

// Alloc implements verbs.Allocator for a provider that can use any memory.
func Alloc(size int) ([]byte, error) {
	if size < 0 || size > MaxMessage-8 {
		return nil, invalid("cannot allocate %d bytes", size)
	}
	return make([]byte, size, (size+7)&^7), nil
}
