// Package queue stands between the I/O path and the application's code, which
// may block: span processors, hooks, meters and log handlers.
package queue

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Queue hands items to a function in order, on a goroutine that exists only
// while there are some. Putting never waits: what does not fit is dropped and
// counted. It is safe for concurrent use, once its fields are set.
type Queue[T any] struct {
	// Handle takes a few items at a time, with no lock held. If it ends its
	// goroutine, another carries on with the next few.
	Handle func([]T)

	// Handled, if set, is called after each few have left the queue's length.
	Handled func()

	// Gather is how long the first item waits for company, since starting a
	// goroutine for each would cost more than handling it. A crowd does not wait.
	Gather time.Duration

	// Dropped counts the items that did not fit. Handle may add those that it loses.
	Dropped atomic.Uint64

	length atomic.Int32 // items put and not yet handled

	mu       sync.Mutex
	incoming []T
	batch    []T // being handled; swapped with incoming when it is used up
	next     int // in batch
	state    state
	timer    *time.Timer // runs work
	finished uint64      // items handled so far
	waiters  []waiter
}

type state uint8

const (
	idle      state = iota // the queue is empty
	gathering              // the timer is set
	working                // work is running
)

// A waiter's channel is closed once that many items have been handled.
type waiter struct {
	finished uint64
	reached  chan struct{}
}

const (
	// stride is the most items that Handle gets at once.
	stride = 64

	// crowd is how many items end the wait for company, so that the queue
	// overflows only if Handle is too slow.
	crowd = 1024

	// keptItems is the most room that an idle queue holds on to.
	keptItems = 16 << 10
)

// Len returns how many items have been put and not yet handled.
func (q *Queue[T]) Len() int { return int(q.length.Load()) }

// Put adds an item, unless the queue already has limit of them.
func (q *Queue[T]) Put(item T, limit int) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.Len() >= limit {
		q.Dropped.Add(1)
		return false
	}
	q.length.Add(1)
	q.incoming = append(q.incoming, item)
	if q.state == idle {
		q.schedule(q.Gather)
	} else if q.Len() == crowd {
		q.hurry()
	}
	return true
}

// hurry ends the wait for company, if the queue is in it.
func (q *Queue[T]) hurry() {
	if q.state == gathering && q.timer.Stop() {
		q.schedule(0)
	}
}

func (q *Queue[T]) schedule(after time.Duration) {
	q.state = gathering
	if q.timer == nil {
		q.timer = time.AfterFunc(after, q.work)
	} else {
		q.timer.Reset(after)
	}
}

func (q *Queue[T]) work() {
	q.mu.Lock()
	q.state = working
	if q.next == len(q.batch) {
		q.batch, q.incoming, q.next = q.incoming, q.batch[:0], 0
	}
	q.mu.Unlock()
	defer q.rest() // also if the application's code ends this goroutine
	for q.next < len(q.batch) {
		q.step(q.batch[q.next:min(q.next+stride, len(q.batch))])
	}
}

func (q *Queue[T]) step(items []T) {
	q.next += len(items)
	defer q.finish(items)
	q.Handle(items)
}

func (q *Queue[T]) finish(items []T) {
	clear(items)
	q.mu.Lock()
	q.length.Add(-int32(len(items)))
	q.finished += uint64(len(items))
	q.waiters = slices.DeleteFunc(q.waiters, func(w waiter) bool {
		if w.finished > q.finished {
			return false
		}
		close(w.reached)
		return true
	})
	q.mu.Unlock()
	if q.Handled != nil {
		q.Handled()
	}
}

// rest ends a round of work, and arranges the next if there is more to do.
func (q *Queue[T]) rest() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.next == len(q.batch) && cap(q.batch) > keptItems && len(q.batch) < cap(q.batch)/8 {
		q.batch, q.next = nil, 0 // the burst that needed the room is over
	}
	switch left := q.length.Load(); {
	case left == 0:
		q.state = idle
	case len(q.waiters) > 0, left >= crowd:
		q.schedule(0)
	default:
		q.schedule(q.Gather)
	}
}

// Wait returns true once all but the newest spare of the items now queued have
// been handled, or false if ctx ends first.
func (q *Queue[T]) Wait(ctx context.Context, spare int) bool {
	q.mu.Lock()
	left := q.Len() - spare
	if left <= 0 {
		q.mu.Unlock()
		return true
	}
	w := waiter{q.finished + uint64(left), make(chan struct{})}
	q.waiters = append(q.waiters, w)
	q.hurry()
	q.mu.Unlock()

	select {
	case <-w.reached:
		return true
	case <-ctx.Done():
		q.mu.Lock()
		defer q.mu.Unlock()
		q.waiters = slices.DeleteFunc(q.waiters, func(other waiter) bool { return other == w })
		return false
	}
}
