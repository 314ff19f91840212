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

	// slabSize is small because a domain that is not shared is charged for all of
	// each arena that it touches.
	slabSize = 64 << 10

	// Where locked memory is ample, arenas of up to maxCarved bytes are cut from
	// mappings on huge pages, which are pinned ten times as fast as small ones. The
	// mappings grow with the heap, from one huge page to maxShared bytes.
	hugePage  = 2 << 20
	maxCarved = 4 << 20
	maxShared = 16 << 20

	// Empty arenas keep their registrations for the next Alloc, up to these
	// limits, and only while a queue pair exists.
	maxSpareBytes  = 32 << 20
	maxSpareArenas = 256

	maxAlloc = 1<<31 - 4<<20
)

var pageSize = os.Getpagesize()

// An arena is a span that is cut into equal slots.
type arena struct {
	span
	slot   int      // 0 for memory from Register, which has no slots
	parent *mapping // nil if the arena is all of its mapping

	// Guarded by the heap's mu.
	free  []int  // slot numbers
	inUse []bool // by slot number
}

// A mapping is memory that holds one arena, or is shared by several. A shared domain
// registers the latter whole, so that a new arena costs no system call.
type mapping struct {
	span
	mapped []byte // as mmap returned it, or nil for memory from Register

	only      *arena
	pages     []atomic.Pointer[arena] // if only is nil: the owner of each page
	freePages int                     // guarded by the heap's mu
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func roundUp(n, powerOfTwo int) int { return (n + powerOfTwo - 1) &^ (powerOfTwo - 1) }

// shiftFor returns the least n for which 1<<n is at least size.
func shiftFor(size int) int { return bits.Len(uint(max(size, 1) - 1)) }

// An allocator hands out memory from arenas, and finds them by address.
type allocator struct {
	index atomic.Pointer[[]*mapping] // sorted by address; replaced, never changed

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
	return heap.getZeroed(size)
}

func (*Provider) free(buf []byte) { heap.put(buf) }

func (h *allocator) mappings() []*mapping {
	if list := h.index.Load(); list != nil {
		return *list
	}
	return nil
}

// find returns the arena that holds all of b, or nil.
func (h *allocator) find(b []byte) *arena {
	list, at := h.mappings(), address(b)
	lo, hi := 0, len(list)
	for lo < hi {
		if mid := (lo + hi) / 2; address(list[mid].mem) <= at {
			lo = mid + 1
		} else {
			hi = mid
		}
	}
	if lo == 0 || !list[lo-1].holds(b) {
		return nil
	}
	m := list[lo-1]
	if m.only != nil {
		return m.only
	}
	if a := m.pages[m.pageOf(b)].Load(); a != nil && a.holds(b) {
		return a
	}
	return nil
}

func (m *mapping) pageOf(b []byte) int {
	return int(address(b)-address(m.mem)) >> bits.TrailingZeros(uint(pageSize))
}

func (h *allocator) getZeroed(size int) ([]byte, error) {
	buf, fresh, err := h.get(size)
	if !fresh {
		clear(buf)
	}
	return buf, err
}

// get returns size bytes, which are zero if fresh is set.
func (h *allocator) get(size int) (buf []byte, fresh bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if size > maxSlot {
		length := roundUp(size, pageSize)
		a, fresh, err := h.emptyArena(length, length)
		if err != nil {
			return nil, false, err
		}
		return a.take(size), fresh, nil
	}
	shift := max(shiftFor(size), minSlotShift)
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
	slots := length / slot
	a = &arena{slot: slot, free: make([]int, slots), inUse: make([]bool, slots)}
	for i := range a.free {
		a.free[i] = slots - 1 - i
	}
	if h.users == 0 {
		readMemlockLimit() // Otherwise the last queue pair to open has read it.
	}
	if length <= maxCarved && memlockIsAmple() {
		return a, false, h.carve(a, length)
	}
	m, err := newMapping(length)
	if err != nil {
		return nil, false, err
	}
	a.mem, m.only = m.mem, a
	h.insert(m)
	return a, true, nil
}

// carve gives a its memory from a shared mapping.
func (h *allocator) carve(a *arena, length int) error {
	total := 0
	for _, m := range h.mappings() {
		if m.carve(a, length) {
			return nil
		}
		total += len(m.pages) * pageSize
	}
	m, err := newMapping(roundUp(max(length, min(total, maxShared)), hugePage))
	if err != nil {
		return err
	}
	m.freePages = len(m.mem) / pageSize
	m.pages = make([]atomic.Pointer[arena], m.freePages)
	m.carve(a, length)
	h.insert(m)
	return nil
}

// carve gives a the first free run of that length, and reports whether there was one.
func (m *mapping) carve(a *arena, length int) bool {
	need, run := length/pageSize, 0
	for i := 0; i < len(m.pages) && need <= m.freePages; i++ {
		if run++; m.pages[i].Load() != nil {
			run = 0
		}
		if run == need {
			a.parent, a.mem = m, m.mem[(i+1-need)*pageSize:][:length]
			m.assign(a.mem, a)
			m.freePages -= need
			return true
		}
	}
	return false
}

func (m *mapping) assign(mem []byte, owner *arena) {
	first := m.pageOf(mem)
	for i := range len(mem) / pageSize {
		m.pages[first+i].Store(owner)
	}
}

func newMapping(length int) (*mapping, error) {
	align := pageSize
	if length >= hugePage {
		align = hugePage
	}
	mapped, err := unix.Mmap(-1, 0, length+align-pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, stepError(fmt.Sprintf("allocate %d bytes", length), err)
	}
	m := &mapping{mapped: mapped}
	m.mem = mapped[-address(mapped)&uintptr(align-1):][:length]
	if length >= hugePage {
		_ = unix.Madvise(m.mem, unix.MADV_HUGEPAGE) // A kernel without them gives small pages.
	}
	return m, nil
}

func (h *allocator) insert(m *mapping) {
	list := h.mappings()
	at, _ := slices.BinarySearchFunc(list, m, func(x, y *mapping) int { return cmp.Compare(address(x.mem), address(y.mem)) })
	list = slices.Concat(list[:at], []*mapping{m}, list[at:])
	h.index.Store(&list)
}

// remove takes an arena out of the heap. It returns the mapping that this has left
// unused, or nil.
func (h *allocator) remove(a *arena) (unused *mapping) {
	if m := a.parent; m != nil {
		m.assign(a.mem, nil)
		if m.freePages += len(a.mem) / pageSize; m.freePages < len(m.pages) {
			return nil
		}
	}
	list := h.mappings()
	at := slices.IndexFunc(list, func(m *mapping) bool { return m == a.parent || m.only == a })
	unused, list = list[at], slices.Concat(list[:at], list[at+1:])
	h.index.Store(&list)
	return unused
}

// put takes back a buffer from get. It ignores any other, and one freed twice.
func (h *allocator) put(buf []byte) {
	a := h.find(buf[:0])
	if a == nil || a.slot == 0 {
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
	if h.users += delta; h.users == 0 {
		memlock.refusal.Store(nil)
	}
	h.trimAndUnlock()
}

// trimAndUnlock gives up the oldest spare arenas until the rest are within limits.
func (h *allocator) trimAndUnlock() {
	var arenas []*arena
	var mappings []*mapping
	for len(h.spare) > 0 && (h.users == 0 || len(h.spare) > maxSpareArenas || h.spareBytes > maxSpareBytes) {
		a := h.spare[0]
		h.spare = slices.Delete(h.spare, 0, 1)
		h.spareBytes -= len(a.mem)
		arenas = append(arenas, a)
		if m := h.remove(a); m != nil {
			mappings = append(mappings, m)
		}
	}
	h.mu.Unlock()
	for _, a := range arenas {
		a.uncache()
	}
	for _, m := range mappings {
		m.uncache()
		_ = unix.Munmap(m.mapped) // fails only for what is not a mapping
	}
}

// adopt makes an arena of the user's own memory.
func adopt(mem []byte) error {
	heap.mu.Lock()
	defer heap.mu.Unlock()
	for _, m := range heap.mappings() {
		if address(m.mem) < address(mem)+uintptr(len(mem)) && address(mem) < address(m.mem)+uintptr(len(m.mem)) {
			return invalid("cannot register memory that is registered already, or comes from Alloc")
		}
	}
	m := &mapping{only: new(arena)}
	m.mem, m.only.mem = mem, mem
	heap.insert(m)
	return nil
}

// disown undoes adopt. It ignores any other memory.
func disown(mem []byte) {
	heap.mu.Lock()
	a := heap.find(mem[:0])
	adopted := a != nil && a.slot == 0 && address(a.mem) == address(mem)
	if adopted {
		heap.remove(a)
	}
	heap.mu.Unlock()
	if adopted {
		a.uncache()
	}
}
