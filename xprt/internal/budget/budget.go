// Package budget shares a server's memory between the calls of its
// connections. It only counts bytes, and allocates none.
//
// A call claims all that it needs at once, so that no call waits for memory
// while it holds some. Connections take turns, and the last parts of the
// budget are kept for connections that hold nothing and for small calls. So a
// few stalled clients cannot starve the others, nor a flood of large calls the
// small ones.
package budget

import (
	"slices"
	"sync"
	"time"
)

// A Budget is safe for concurrent use. Its lock also guards its accounts and
// their claims.
type Budget struct {
	total int64

	mu      sync.Mutex
	used    int64
	waiting []*Account // those with claims that wait, in the order of their turns

	// departed has the accounts whose client has gone, which still hold memory
	// and have not been asked for it, oldest first. lingering is what they hold.
	departed  []*Account
	lingering int64
}

// New returns a budget of total bytes.
func New(total int64) *Budget { return &Budget{total: total} }

// An Account is one connection's part of a budget.
type Account struct {
	budget  *Budget
	held    int64
	waiting []*Claim
	reclaim func() // is set while the account is in budget.departed
}

// Open returns a new account. One that holds nothing needs no closing.
func (b *Budget) Open() *Account { return &Account{budget: b} }

// A Claim is one call's memory. The zero value holds none. It must not be
// copied between Reserve and Release.
type Claim struct {
	account *Account
	size    int64
	waiter  Waiter // is set while the claim waits
	urgent  bool
	since   time.Time
	waited  time.Duration
}

// A Waiter hears that its claim has been granted. Granted runs under the
// budget's lock, so it must not block or use the budget.
type Waiter interface{ Granted() }

// isSmall reports whether a claim may use the parts that are kept for small calls.
func (b *Budget) isSmall(size int64) bool { return size <= b.total/256 }

// share is the most that one connection holds, when it has several calls.
func (b *Budget) share() int64 { return b.total/4 + b.total/32 }

// fits reports whether c can be granted now.
//
//	A call that is      on a connection that holds   may fill the budget to   and its connection to
//	large               some                         5/8                      1/4
//	small (1/256)       some                         6/8                      9/32
//	large               nothing                      7/8
//	small               nothing                      31/32
//	tiny (1/4096)       nothing                      all of it
func (b *Budget) fits(c *Claim) bool {
	eighth, small := b.total/8, b.isSmall(c.size)
	first := c.account.held == 0 || c.urgent
	used, held := b.used+c.size, c.account.held+c.size
	switch {
	case first && c.size <= b.total/4096: // so that a new client's first calls get in, whatever others hold
		return used <= b.total
	case first && small:
		return used <= b.total-b.total/32
	case first:
		return used <= 7*eighth || b.used == 0 // a claim that could never fit runs alone
	case small:
		return used <= 6*eighth && held <= b.share()
	default:
		return used <= 5*eighth && held <= b.total/4
	}
}

// add changes what the account holds by n bytes.
func (a *Account) add(n int64) {
	b := a.budget
	b.used += n
	a.held += n
	if a.reclaim == nil {
		return
	}
	b.lingering += n
	if a.held == 0 && len(a.waiting) == 0 {
		a.reclaim = nil
		b.departed = remove(b.departed, a)
	}
}

// TryReserve claims size bytes for c, if they can be had at once.
func (a *Account) TryReserve(c *Claim, size int64) bool {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	if a.takeAtOnce(c, size) {
		return true
	}
	c.account = nil
	return false
}

func (a *Account) takeAtOnce(c *Claim, size int64) bool {
	b := a.budget
	*c = Claim{}
	c.account, c.size = a, size
	mayPass := len(b.waiting) == 0 || b.isSmall(size) && len(a.waiting) == 0
	if !mayPass || !b.fits(c) {
		return false
	}
	a.add(size)
	return true
}

// Reserve claims size bytes for c, and reports whether it has them at once. If
// not, w is told when it has, which can be before Reserve returns.
func (a *Account) Reserve(c *Claim, size int64, w Waiter) bool {
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.takeAtOnce(c, size) {
		return true
	}

	if len(a.waiting) == 0 {
		b.waiting = append(b.waiting, a)
	}
	c.waiter, c.since = w, time.Now()
	at := len(a.waiting)
	for b.isSmall(size) && at > 0 && !b.isSmall(a.waiting[at-1].size) { // it goes ahead of its connection's large claims
		at--
	}
	a.waiting = slices.Insert(a.waiting, at, c)
	b.grant()
	return false
}

// Active reports whether the claim has been made and not yet released.
func (c *Claim) Active() bool { return c.account != nil }

// Waited is how long a claim that has been granted had to wait, or 0 if it was
// granted at once.
func (c *Claim) Waited() time.Duration { return c.waited }

// Release gives back the claim's memory, or takes it out of the queue if it
// still waits. It does nothing if the claim is not active.
func (c *Claim) Release() {
	a := c.account
	if a == nil {
		return
	}
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if c.waiter != nil {
		a.dequeue(c)
		c.size = 0
	}
	a.add(-c.size)
	c.account = nil
	b.grant()
}

// Resize corrects a claim that has been granted, once its true size is known.
// It does not wait, so growing can take the budget past its total.
func (c *Claim) Resize(size int64) {
	b := c.account.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	c.account.add(size - c.size)
	c.size = size
	b.grant()
}

// Hurry lets a claim that waits have what is kept for connections that hold
// nothing. It is for a claim without which its connection cannot free memory.
func (c *Claim) Hurry() {
	b := c.account.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if !c.urgent {
		c.urgent = true
		b.grant()
	}
}

func (a *Account) dequeue(c *Claim) {
	c.waiter = nil
	a.waiting = remove(a.waiting, c)
	if len(a.waiting) == 0 {
		a.budget.waiting = remove(a.budget.waiting, a)
	}
}

// grant gives memory to the connections in turn, one claim each, for as long as any fits.
func (b *Budget) grant() {
	// Once a connection that holds nothing has been passed over, no large claim
	// behind it is granted. Otherwise the memory that it waits for might never gather.
	starving := false
	for i := 0; i < len(b.waiting); {
		a := b.waiting[i]
		c := a.waiting[0]
		if starving && !b.isSmall(c.size) || !b.fits(c) {
			starving = starving || a.held == 0
			i++
			continue
		}
		a.add(c.size)
		a.waiting = slices.Delete(a.waiting, 0, 1)
		b.waiting = slices.Delete(b.waiting, i, i+1)
		if len(a.waiting) > 0 {
			b.waiting = append(b.waiting, a)
		}
		w := c.waiter
		c.waiter, c.waited = nil, max(time.Since(c.since), 1)
		w.Granted()
	}
	if len(b.waiting) > 0 {
		b.reclaimExcess()
	}
}

// Withdraw takes the account's waiting claims out of the queue, and returns
// their waiters, which will not be told. Those claims are no longer active.
func (a *Account) Withdraw() []Waiter {
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	var waiters []Waiter
	for _, c := range a.waiting {
		waiters = append(waiters, c.waiter)
		*c = Claim{}
	}
	a.waiting, b.waiting = nil, remove(b.waiting, a)
	b.grant()
	return waiters
}

// InUse returns the bytes that are granted.
func (b *Budget) InUse() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// Starving reports whether a connection that holds nothing is waiting.
func (b *Budget) Starving() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.ContainsFunc(b.waiting, (*Account).starving)
}

// Starving reports whether the account holds nothing and is waiting.
func (a *Account) Starving() bool {
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	return a.starving()
}

func (a *Account) starving() bool { return a.held == 0 && len(a.waiting) > 0 }

func remove[T comparable](list []T, item T) []T {
	if i := slices.Index(list, item); i >= 0 {
		return slices.Delete(list, i, i+1)
	}
	return list
}
