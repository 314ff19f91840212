package nfs

import (
	"math/bits"
	"sync"
)

// wantSlots is as many calls as one RDMA connection has in flight.
const wantSlots = 128

// A slot carries one call at a time. The server knows a repeat by its number.
type slot struct {
	id, number uint32
}

// slots is a session's table of slots (RFC 8881, section 2.10.6.1). It hands out the
// lowest that is free, so that the server can take the others away.
type slots struct {
	mu      sync.Mutex
	used    [wantSlots / 64]uint64 // a bit for each
	last    [wantSlots]uint32      // the number that each has used up
	usable  uint32                 // how many the server wants in use
	kept    uint32                 // how many it remembers
	waiting int                    // callers that have found none free

	// freed wakes one of those callers. It has room for one signal.
	freed chan struct{}
}

func (t *slots) init(count uint32) {
	t.usable, t.kept, t.freed = count, count, make(chan struct{}, 1)
}

// take returns a slot, unless none is free or others have been waiting. The caller
// then counts as waiting. It must either receive from freed and call again with
// woken set, or call giveUp.
func (t *slots) take(woken bool) (s slot, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.id = t.lowestFree()
	if s.id >= t.usable || t.waiting > 0 && !woken {
		if !woken {
			t.waiting++
		}
		return s, false
	}
	t.used[s.id/64] |= 1 << (s.id % 64)
	s.number = t.last[s.id] + 1
	if woken {
		t.waiting--
		t.wake()
	}
	return s, true
}

func (t *slots) giveUp() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.waiting--
}

func (t *slots) lowestFree() uint32 {
	for i, word := range t.used {
		if free := bits.TrailingZeros64(^word); free < 64 {
			return uint32(64*i + free)
		}
	}
	return wantSlots
}

func (t *slots) wake() {
	if t.waiting > 0 && t.lowestFree() < t.usable {
		select {
		case t.freed <- struct{}{}:
		default:
		}
	}
}

// highest returns the highest slot that is in use.
func (t *slots) highest() uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := len(t.used) - 1; i >= 0; i-- {
		if t.used[i] != 0 {
			return uint32(64*i + bits.Len64(t.used[i]) - 1)
		}
	}
	return 0
}

// release frees a slot. usedUp says whether the server has seen its number.
func (t *slots) release(s slot, usedUp bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.used[s.id/64] &^= 1 << (s.id % 64)
	if usedUp && s.id < t.kept {
		t.last[s.id] = s.number
	}
	t.wake()
}

// resize takes the highest slot that the server allows, and the highest that it
// would like. A slot that it has taken away starts afresh if it comes back.
func (t *slots) resize(allowed, wanted uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	kept := min(allowed, wantSlots-1) + 1
	clear(t.last[min(kept, t.kept):t.kept])
	t.kept, t.usable = kept, min(wanted, kept-1)+1
	t.wake()
}

// refuse stops the use of slots from id up, until the server next says otherwise.
func (t *slots) refuse(id uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.usable = min(t.usable, max(id, 1))
}
