package soft

import (
	"errors"
	"slices"

	"github.com/xprtrdma/xprtrdma/verbs"
)

type completion struct {
	done func(*verbs.WC)
	wc   verbs.WC

	// These are for a lent Receive, whose handler takes the place of done.
	lent    bool
	message []byte
	loan    *loan // holds message, unless the batch's loan does
}

// A completionQueue holds completions until the one goroutine that is
// delivering runs their handlers: the reader at the end of its batch, or else
// a goroutine started for the purpose.
type completionQueue struct {
	pending, spare []completion // spare is the last batch's array, for reuse
	inBatch        bool
	delivering     bool // a goroutine is in deliver, or has been started for it
	held           bool // Hold keeps the pending completions from their handlers
	run            func()

	// started counts the handlers of the current batch that have been called. Only
	// the goroutine that is delivering uses it, and needs no lock to do so.
	started int
}

// complete queues a successful completion for the caller to fill in.
func (q *QP) complete(done func(*verbs.WC), cid verbs.CID) *completion {
	e := q.cq.add()
	e.done, e.lent, e.wc = done, false, verbs.WC{CID: cid}
	q.cq.announce()
	return e
}

// add returns a new last element. It has no message or loan, and the rest is stale.
func (c *completionQueue) add() *completion {
	n := len(c.pending)
	if n == cap(c.pending) {
		c.pending = append(c.pending, completion{})
	}
	c.pending = c.pending[:n+1]
	return &c.pending[n]
}

// announce sees to it that the pending completions are delivered.
func (c *completionQueue) announce() {
	if !c.inBatch && !c.delivering {
		c.startDelivery()
	}
}

func (c *completionQueue) startDelivery() {
	c.delivering = true
	go c.run()
}

// BeginBatch makes completions and posted requests wait for EndBatch, which
// must follow without any blocking in between. Mu may be dropped meanwhile.
// Only one goroutine, the reader, makes batches on a queue pair.
func (q *QP) BeginBatch() {
	q.cq.inBatch = true
	q.batching.Store(true)
}

// EndBatch runs the handlers and then writes, dropping Mu to do so.
//
// A handler may end the goroutine with runtime.Goexit. The queue pair then fails,
// and another goroutine finishes the delivery. The caller's deferred calls run with
// Mu held, and must drop it.
func (q *QP) EndBatch() { q.endBatch(false) }

// EndBatchOrPause is EndBatch for a reader that can read without waiting. Handlers
// that keep the wire busy with bulk data would keep that reader from its input. So
// after a write for which the wire called WroteBulk, this may return true with the
// batch still open. The reader must then take what input there is, and call it again.
func (q *QP) EndBatchOrPause() (paused bool) { return q.endBatch(true) }

// WroteBulk notes that the write in progress was a long one.
func (q *QP) WroteBulk() { q.tx.bulk = true }

func (q *QP) endBatch(mayPause bool) (paused bool) {
	c := &q.cq
	c.inBatch = false
	if c.delivering {
		return false // another goroutine is running handlers, and will also do the write
	}
	c.delivering = true
	return q.deliver(mayPause)
}

func (q *QP) deliverAlone() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.deliver(false)
}

// deliver runs handlers and writes what they post, until neither is left. The
// caller has set delivering.
func (q *QP) deliver(mayPause bool) (paused bool) {
	c := &q.cq
	for round := 0; ; round++ {
		for c.held {
			q.idle.Wait()
		}
		if len(c.pending) > 0 {
			if round >= maxDeliveryRounds {
				go c.run() // so that handlers which keep causing completions do not stop the reader from reading
				return false
			}
			q.runHandlers()
		}
		if q.batching.Load() != c.inBatch {
			q.batching.Store(c.inBatch)
		}
		if c.inBatch && len(c.pending) == 0 {
			break // the reader's EndBatch takes over
		}
		q.tx.bulk = false
		if q.claim() {
			q.write()
		}
		if mayPause && q.tx.bulk && len(c.pending) > 0 && q.err == nil {
			c.delivering = false
			q.BeginBatch()
			return true
		}
		// The write drops Mu, and a whole batch may have come and gone meanwhile.
		if len(c.pending) == 0 && q.batching.Load() == c.inBatch {
			break
		}
	}
	c.delivering = false
	if q.err != nil {
		q.idle.Broadcast()
	}
	return false
}

const (
	// maxDeliveryRounds is how often deliver runs handlers before it leaves the rest
	// to a new goroutine.
	maxDeliveryRounds = 8

	// From splitBatch completions on, what the first half of the handlers post is
	// written before the second half run. The peer can then work meanwhile. With a
	// single write, all calls in flight would travel together, and each end would
	// be idle while the other worked.
	splitBatch = 24
)

func (q *QP) runHandlers() {
	c := &q.cq
	batch := c.pending
	c.pending, c.spare = c.spare, nil
	// Lent Receives are free again before any handler can invite the peer to use them.
	messages := q.lent.shared
	q.lent.used, q.lent.shared = 0, nil
	if q.Freed != nil {
		q.Freed()
	}
	if !q.batching.Load() {
		q.batching.Store(true)
	}
	defer q.handOver(batch)
	half := 0
	if len(batch) >= splitBatch {
		half = len(batch) / 2
		q.handle(batch[:half])
		if q.claim() {
			q.write()
		}
	}
	q.handle(batch[half:])
	c.spare, c.started = batch[:0], 0
	if messages != nil {
		batchLoans.Put(messages)
	}
}

var errHandlerExited = errors.New("a completion handler ended its goroutine")

// handOver does nothing unless a handler of batch has ended the goroutine. It
// then ends the connection, starts another goroutine for the remaining handlers, and
// takes Mu again as the callers expect.
func (q *QP) handOver(batch []completion) {
	if c := &q.cq; c.started > 0 {
		q.Mu.Lock()
		c.pending, c.started = slices.Concat(batch[c.started:], c.pending), 0
		q.Fail(errHandlerExited)
		go c.run()
	}
}

// handle drops Mu to run handlers.
func (q *QP) handle(batch []completion) {
	q.Mu.Unlock()
	for i := range batch {
		e := &batch[i]
		if i+1 < len(batch) && (batch[i+1].lent || batch[i+1].done != nil) && e.wc.Status == verbs.StatusSuccess {
			e.wc.Flags |= verbs.Followed
		}
		q.cq.started++
		switch {
		case e.lent:
			q.lent.done(&e.wc, e.message)
			e.message = nil
			if e.loan != nil {
				messageLoans.Put(e.loan)
				e.loan = nil
			}
		case e.done != nil:
			e.done(&e.wc)
		}
	}
	q.Mu.Lock()
}
