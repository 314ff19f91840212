// Package backlog holds the connection requests that a listener has taken from
// the network and not yet handed to Accept. It bounds their number and their age.
package backlog

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"
)

const (
	// DefaultLimit has room for every client of a large server to dial at once,
	// as they do when it restarts.
	DefaultLimit = 16384

	// DefaultMaxAge is about as long as a peer waits for an answer.
	DefaultMaxAge = 10 * time.Second

	warnInterval = time.Second
)

// The reasons for which a request is refused, other than the queue's end.
var (
	ErrFull    = errors.New("too many connection requests are waiting for Accept")
	ErrExpired = errors.New("the connection request has waited too long for Accept")
)

// Config describes a queue of requests of type R.
type Config[R comparable] struct {
	Limit  int           // how many requests may wait
	MaxAge time.Duration // and for how long

	// Refuse turns down a request that has waited for MaxAge, with ErrExpired, or
	// that was waiting at Close, with Close's cause. No lock is held.
	Refuse func(r R, why error)

	// Taken, if it is set, is called for each request that Accept is about to
	// return. It runs under the queue's lock, and so cannot come after Close.
	Taken func(R)
}

// A Queue hands out requests in the order of their arrival. Each request that
// Offer takes leaves in exactly one way: by Accept, by Withdraw or by Refuse.
type Queue[R comparable] struct {
	cfg      Config[R]
	ready    chan struct{} // holds a token if Accept may have something to do
	warnings chan error

	mu      sync.Mutex
	order   list.List // of R, oldest first
	waiting map[R]entry
	err     error // why the queue has ended
	warned  time.Time
}

type entry struct {
	place  *list.Element
	expiry *time.Timer
}

// New returns an empty queue.
func New[R comparable](cfg Config[R]) *Queue[R] {
	return &Queue[R]{cfg: cfg, ready: make(chan struct{}, 1), warnings: make(chan error, 1), waiting: make(map[R]entry)}
}

// Offer queues r. If it returns an error, which is ErrFull or the cause of the
// queue's end, r is still the caller's to refuse.
func (q *Queue[R]) Offer(r R) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.err != nil:
		return q.err
	case len(q.waiting) >= q.cfg.Limit:
		q.warn(ErrFull)
		return ErrFull
	}
	q.waiting[r] = entry{q.order.PushBack(r), time.AfterFunc(q.cfg.MaxAge, func() {
		if q.Withdraw(r) {
			q.cfg.Refuse(r, ErrExpired)
		}
	})}
	q.signal()
	return nil
}

// Withdraw takes r out of the queue, and reports whether it was still there.
func (q *Queue[R]) Withdraw(r R) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.remove(r)
}

func (q *Queue[R]) remove(r R) bool {
	e, ok := q.waiting[r]
	if ok {
		e.expiry.Stop()
		q.order.Remove(e.place)
		delete(q.waiting, r)
	}
	return ok
}

func (q *Queue[R]) signal() {
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

// Warnings returns the channel for the listener's [verbs.Info].
func (q *Queue[R]) Warnings() <-chan error { return q.warnings }

// Warn sends err to Warnings. It is dropped if it comes within a second of the
// last one, or if nobody has taken that.
func (q *Queue[R]) Warn(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.warn(err)
}

func (q *Queue[R]) warn(err error) {
	if now := time.Now(); now.Sub(q.warned) >= warnInterval {
		q.warned = now
		select {
		case q.warnings <- err:
		default:
		}
	}
}

// Accept waits for a request. It fails with ctx's error, or with the cause of
// the queue's end.
func (q *Queue[R]) Accept(ctx context.Context) (R, error) {
	for {
		r, ok, err := q.take()
		if ok || err != nil {
			return r, err
		}
		select {
		case <-q.ready:
		case <-ctx.Done():
			return r, ctx.Err()
		}
	}
}

// take passes the token on whenever it leaves something for another Accept.
func (q *Queue[R]) take() (r R, ok bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err == nil && q.order.Len() > 0 {
		r, ok = q.order.Front().Value.(R), true
		q.remove(r)
		if q.cfg.Taken != nil {
			q.cfg.Taken(r)
		}
	}
	if q.err != nil || q.order.Len() > 0 {
		q.signal()
	}
	return r, ok, q.err
}

// Fail ends the queue, unless it has ended: Accept and Offer return cause from
// now on. It calls nothing, and leaves the waiting requests for Close.
func (q *Queue[R]) Fail(cause error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err == nil {
		q.err = cause
		q.signal()
	}
}

// Err returns the cause of the queue's end, or nil.
func (q *Queue[R]) Err() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.err
}

// Close ends the queue with cause, in place of any earlier one, and refuses the
// requests that are waiting.
func (q *Queue[R]) Close(cause error) {
	q.mu.Lock()
	q.err = cause
	q.signal()
	var left []R
	for q.order.Len() > 0 {
		r := q.order.Front().Value.(R)
		q.remove(r)
		left = append(left, r)
	}
	q.mu.Unlock()
	for _, r := range left {
		q.cfg.Refuse(r, cause)
	}
}
