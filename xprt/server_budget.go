package xprt

import (
	"slices"
	"sync"
	"time"
)

// A budget shares the server's memory between the calls that have chunks. A
// call reserves all that it needs at once, so none can wait while it holds some.
//
// The last parts of the budget are kept for connections that hold nothing and
// for small calls. So a few stalled clients cannot starve the others, nor a
// flood of large calls the small ones.
type budget struct {
	total int64

	mu      sync.Mutex
	used    int64
	waiting []*account // with calls that wait, in turn
}

// An account is one connection's part of the budget.
type account struct {
	held    int64
	waiting []*serverCall
}

func (b *budget) small(need int64) bool { return need <= b.total/256 }

func (b *budget) fits(a *account, need int64) bool {
	eighth, share := b.total/8, b.total/4
	switch small := b.small(need); {
	case a.held == 0 && small:
		return b.used+need <= b.total
	case a.held == 0:
		return b.used+need <= 7*eighth
	case small:
		return b.used+need <= 6*eighth && a.held+need <= share+share/8
	default:
		return b.used+need <= 5*eighth && a.held+need <= share
	}
}

func (b *budget) take(s *serverCall) {
	b.used += s.need
	s.conn.account.held += s.need
	s.reserved = true
}

// reserve reports whether the call has its memory. If not, a worker takes the
// call on when it has.
func (b *budget) reserve(s *serverCall) bool {
	a := &s.conn.account
	b.mu.Lock()
	defer b.mu.Unlock()
	if (len(b.waiting) == 0 || b.small(s.need) && len(a.waiting) == 0) && b.fits(a, s.need) {
		b.take(s)
		return true
	}
	if len(a.waiting) == 0 {
		b.waiting = append(b.waiting, a)
	}
	s.since = time.Now()
	at := len(a.waiting)
	if b.small(s.need) { // it goes ahead of its connection's large calls
		if i := slices.IndexFunc(a.waiting, func(w *serverCall) bool { return !b.small(w.need) }); i >= 0 {
			at = i
		}
	}
	a.waiting = slices.Insert(a.waiting, at, s)
	b.grant()
	return false
}

func (b *budget) release(s *serverCall) {
	b.mu.Lock()
	b.used -= s.need
	s.conn.account.held -= s.need
	b.grant()
	b.mu.Unlock()
}

// grant gives memory to the connections in turn, one call each.
func (b *budget) grant() {
	starving := false // a connection that holds nothing is waiting for a large part
	for i := 0; i < len(b.waiting); {
		a := b.waiting[i]
		s := a.waiting[0]
		if starving && !b.small(s.need) || !b.fits(a, s.need) {
			starving = starving || a.held == 0
			i++
			continue
		}
		b.take(s)
		a.waiting = slices.Delete(a.waiting, 0, 1)
		if b.waiting = slices.Delete(b.waiting, i, i+1); len(a.waiting) > 0 {
			b.waiting = append(b.waiting, a)
		}
		s.wait = max(time.Since(s.since), 1)
		s.conn.server.workers.run(s)
	}
}

// withdraw takes a connection's calls out of the queue, and returns them.
func (b *budget) withdraw(a *account) []*serverCall {
	b.mu.Lock()
	defer b.mu.Unlock()
	calls := a.waiting
	a.waiting = nil
	b.waiting = slices.DeleteFunc(b.waiting, func(other *account) bool { return other == a })
	b.grant()
	return calls
}

func (b *budget) inUse() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}
