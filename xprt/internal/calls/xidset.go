package calls

import (
	"sync"
	"sync/atomic"
)

// An XIDSet has the XIDs that a client has in use, wherever their calls are. Each XID
// belongs to one of a few slots, and takes no lock if it finds that free. One that does
// not goes in a map, whose lock is taken last.
type XIDSet struct {
	slots [xidGroups][32]atomic.Uint64

	mu       sync.Mutex
	overflow map[uint32]struct{}
}

// Consecutive XIDs are in different groups of slots, and so in different cache
// lines, because they go to different connections.
const xidGroups = 8

// A slot has its XID in the upper half, if slotTaken is set. The rest counts the
// slot's XIDs that are in the map.
const (
	slotTaken    = 1
	slotOverflow = 2
)

func (x *XIDSet) slot(xid uint32) *atomic.Uint64 {
	group := &x.slots[xid%xidGroups]
	return &group[xid/xidGroups%uint32(len(group))]
}

func holding(xid uint32) uint64 { return uint64(xid)<<32 | slotTaken }

// holds reports whether xid itself is in a slot with that value.
func holds(slot uint64, xid uint32) bool { return slot&slotTaken != 0 && uint32(slot>>32) == xid }

// Claim adds xid, and reports whether it was free.
func (x *XIDSet) Claim(xid uint32) bool {
	slot := x.slot(xid)
	return slot.CompareAndSwap(0, holding(xid)) || x.claimBeside(slot, xid)
}

func (x *XIDSet) claimBeside(slot *atomic.Uint64, xid uint32) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	if _, used := x.overflow[xid]; used {
		return false
	}
	for {
		old := slot.Load()
		switch {
		case holds(old, xid):
			return false
		case old&slotTaken == 0:
			if slot.CompareAndSwap(old, old+holding(xid)) {
				return true
			}
		case slot.CompareAndSwap(old, old+slotOverflow):
			if x.overflow == nil {
				x.overflow = map[uint32]struct{}{}
			}
			x.overflow[xid] = struct{}{}
			return true
		}
	}
}

// Release removes an XID that the caller has claimed.
func (x *XIDSet) Release(xid uint32) {
	slot := x.slot(xid)
	if holds(slot.Load(), xid) {
		slot.Add(-holding(xid))
		return
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.overflow, xid)
	slot.Add(^uint64(slotOverflow - 1))
}

// Trim lets go of the memory that a burst of calls has left behind.
func (x *XIDSet) Trim() {
	x.mu.Lock()
	defer x.mu.Unlock()
	if len(x.overflow) == 0 {
		x.overflow = nil
	}
}
