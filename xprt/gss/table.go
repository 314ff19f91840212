package gss

import (
	"crypto/rand"
	"sync"
	"sync/atomic"
	"time"
)

// window is how far behind the highest sequence number a call's may be. It leaves
// room for the calls of many connections, which overtake one another.
const window = 4096

// A replayWindow remembers which sequence numbers a context has seen (RFC 2203,
// section 5.3.3.1).
type replayWindow struct {
	mu      sync.Mutex
	highest uint32
	seen    [window / 64]uint64 // a ring with one bit for each number
}

// admit reports whether seq is within the window and new, and notes it.
func (w *replayWindow) admit(seq uint32) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case seq <= w.highest && w.highest-seq >= window:
		return false
	case seq > w.highest && seq-w.highest >= window:
		w.highest, w.seen = seq, [window / 64]uint64{}
	}
	for w.highest < seq {
		w.highest++
		w.seen[w.highest%window/64] &^= 1 << (w.highest % 64)
	}
	word, bit := &w.seen[seq%window/64], uint64(1)<<(seq%64)
	isNew := *word&bit == 0
	*word |= bit
	return isNew
}

// A handle names a context. It is random, so that none is used again after a restart.
type handle [16]byte

// An entry is a context as its server sees it.
type entry struct {
	context Context
	caller  Caller
	tag     [tagLen - 4]byte // stands for the principal; see Server.Handler
	handle  handle
	made    int64        // in nanoseconds of Unix time
	used    atomic.Int64 // likewise, or 0 if no call has used it yet
	window  replayWindow
	sharing *int // how many contexts its principal has
}

// A table holds a bounded number of contexts.
type table struct {
	mu         sync.RWMutex
	entries    map[handle]*entry
	principals map[string]*int
}

func (t *table) find(h []byte) *entry {
	if len(h) != len(handle{}) {
		return nil
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.entries[handle(h)]
}

// add gives e a handle and enters it, in place of others if there are limit already.
func (t *table) add(e *entry, limit int) {
	rand.Read(e.handle[:])
	now := time.Now()
	e.made = now.UnixNano()

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil {
		t.entries, t.principals = map[handle]*entry{}, map[string]*int{}
	}
	if len(t.entries) >= limit {
		t.evict(now, limit)
	}
	if t.principals[e.caller.Principal] == nil {
		t.principals[e.caller.Principal] = new(int)
	}
	e.sharing = t.principals[e.caller.Principal]
	*e.sharing++
	t.entries[e.handle] = e
}

// evict removes the contexts that have ended. If none has, it removes the one that
// will be missed least, whose client then makes another.
func (t *table) evict(now time.Time, limit int) {
	var victim *entry
	for _, e := range t.entries {
		if !now.Before(e.context.Expiry()) {
			t.removeLocked(e)
		} else if victim == nil || e.goesBefore(victim) {
			victim = e
		}
	}
	if len(t.entries) >= limit {
		t.removeLocked(victim)
	}
}

// goesBefore orders contexts for eviction. The principal with the most pays first, so
// that one who makes very many pushes out only its own. Then the idlest goes. A context
// that was never used counts as the idlest, since a replayed token makes only such.
func (e *entry) goesBefore(other *entry) bool {
	used, otherUsed := e.used.Load(), other.used.Load()
	switch {
	case *e.sharing != *other.sharing:
		return *e.sharing > *other.sharing
	case used != otherUsed:
		return used < otherUsed
	}
	return e.made < other.made
}

func (t *table) remove(e *entry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries[e.handle] == e {
		t.removeLocked(e)
	}
}

func (t *table) removeLocked(e *entry) {
	delete(t.entries, e.handle)
	if *e.sharing--; *e.sharing == 0 {
		delete(t.principals, e.caller.Principal)
	}
}
