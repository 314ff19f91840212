//go:build ibv && cgo && linux

package ibv

import (
	"cmp"
	"fmt"
	"math/bits"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	minSlotShift = 6
	maxSlotShift = 15
	maxSlot      = 1 << maxSlotShift // a larger allocation is an arena of its own

	// slabSize is small because, without windows, every connection that
	// touches an arena is charged for all of it.
	slabSize = 64 << 10

	// Empty arenas keep their registrations for the next Alloc, up to these
	// limits, and only while a queue pair exists.
	maxSpareBytes  = 32 << 20
	maxSpareArenas = 64

	maxAlloc = 1<<31 - 1<<20
)

var pageSize = os.Getpagesize()

// An arena is one mapping, cut into equal slots. It is the unit of registration.
type arena struct {
	mem  []byte
	slot int

	// Guarded by the heap's mu.
	free  []int  // slot numbers
	inUse []bool // by slot number

	regs map[*domain]*registration // guarded by cacheMu
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// An allocator hands out memory from arenas, and finds them by address.
type allocator struct {
	index atomic.Pointer[[]*arena] // sorted by address; replaced, never changed

	mu         sync.Mutex
	partial    [maxSlotShift + 1][]*arena // by slot shift: slabs with slots both used and free
	spare      []*arena
	spareBytes int
	users      int
}

// heap serves every provider, because the memlock limit is the process's.
var heap allocator

func (*Provider) alloc(size int) ([]byte, error) {
	if size < 0 || size > maxAlloc {
		return nil, invalid("cannot allocate %d bytes", size)
	}
	buf, fresh, err := heap.get(size)
	if !fresh {
		clear(buf)
	}
	return buf, err
}

func (*Provider) free(buf []byte) { heap.put(buf) }

func (h *allocator) arenas() []*arena {
	if list := h.index.Load(); list != nil {
		return *list
	}
	return nil
}

// find returns the arena that holds all of b, or nil.
func (h *allocator) find(b []byte) *arena {
	list, at := h.arenas(), address(b)
	lo, hi := 0, len(list)
	for lo < hi {
		if mid := (lo + hi) / 2; address(list[mid].mem) <= at {
			lo = mid + 1
		} else {
			hi = mid
		}
	}
	if lo == 0 {
		return nil
	}
	a := list[lo-1]
	if offset, size := at-address(a.mem), uintptr(len(a.mem)); offset >= size || uintptr(len(b)) > size-offset {
		return nil
	}
	return a
}

// get returns size bytes, which are zero if fresh is set.
func (h *allocator) get(size int) (buf []byte, fresh bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if size > maxSlot {
		length := (size + pageSize - 1) &^ (pageSize - 1)
		a, fresh, err := h.emptyArena(length, length)
		if err != nil {
			return nil, false, err
		}
		return a.take(size), fresh, nil
	}
	shift := max(bits.Len(uint(max(size, 1)-1)), minSlotShift)
	list := &h.partial[shift]
	if len(*list) == 0 {
		a, _, err := h.emptyArena(slabSize, 1<<shift)
		if err != nil {
			return nil, false, err
		}
		*list = append(*list, a)
	}
	last := len(*list) - 1
	a := (*list)[last]
	buf = a.take(size)
	if len(a.free) == 0 {
		*list = slices.Delete(*list, last, last+1)
	}
	return buf, false, nil
}

func (a *arena) take(size int) []byte {
	n := a.free[len(a.free)-1]
	a.free, a.inUse[n] = a.free[:len(a.free)-1], true
	// The capacity is never 0, or the slice would not keep its address.
	return a.mem[n*a.slot:][:size:max(size, 1)]
}

func (h *allocator) emptyArena(length, slot int) (a *arena, fresh bool, err error) {
	for i, a := range slices.Backward(h.spare) {
		if len(a.mem) == length && a.slot == slot {
			h.spare = slices.Delete(h.spare, i, i+1)
			h.spareBytes -= length
			return a, false, nil
		}
	}
	mem, err := unix.Mmap(-1, 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, false, stepError(fmt.Sprintf("allocate %d bytes", length), err)
	}
	slots := length / slot
	a = &arena{mem: mem, slot: slot, free: make([]int, slots), inUse: make([]bool, slots)}
	for i := range a.free {
		a.free[i] = slots - 1 - i
	}
	list := h.arenas()
	at, _ := slices.BinarySearchFunc(list, a, func(x, y *arena) int { return cmp.Compare(address(x.mem), address(y.mem)) })
	list = slices.Concat(list[:at], []*arena{a}, list[at:])
	h.index.Store(&list)
	return a, true, nil
}

// put takes back a buffer from get. It ignores any other, and one freed twice.
func (h *allocator) put(buf []byte) {
	a := h.find(buf[:0])
	if a == nil {
		return
	}
	offset := int(address(buf) - address(a.mem))
	n := offset / a.slot
	h.mu.Lock()
	if offset%a.slot != 0 || !a.inUse[n] {
		h.mu.Unlock()
		return
	}
	a.free, a.inUse[n] = append(a.free, n), false
	empty := len(a.free) == len(a.inUse)
	if a.slot <= maxSlot {
		list := &h.partial[bits.TrailingZeros(uint(a.slot))]
		if empty {
			*list = slices.DeleteFunc(*list, func(x *arena) bool { return x == a })
		} else if len(a.free) == 1 {
			*list = append(*list, a)
		}
	}
	if empty {
		h.spare = append(h.spare, a)
		h.spareBytes += len(a.mem)
	}
	h.trimAndUnlock()
}

// addUser counts a queue pair in or out.
func (h *allocator) addUser(delta int) {
	h.mu.Lock()
	h.users += delta
	h.trimAndUnlock()
}

// trimAndUnlock unmaps the oldest spare arenas until the rest are within limits.
func (h *allocator) trimAndUnlock() {
	var doomed []*arena
	for len(h.spare) > 0 && (h.users == 0 || len(h.spare) > maxSpareArenas || h.spareBytes > maxSpareBytes) {
		doomed = append(doomed, h.spare[0])
		h.spareBytes -= len(h.spare[0].mem)
		h.spare = slices.Delete(h.spare, 0, 1)
	}
	if doomed != nil {
		list := slices.DeleteFunc(slices.Clone(h.arenas()), func(a *arena) bool { return slices.Contains(doomed, a) })
		h.index.Store(&list)
	}
	h.mu.Unlock()
	for _, a := range doomed {
		a.uncache()
		_ = unix.Munmap(a.mem) // fails only for what is not a mapping
	}
}
