//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
)

const (
	localWrite   = C.IBV_ACCESS_LOCAL_WRITE
	windowParent = C.IBV_ACCESS_MW_BIND
	remoteRead   = C.IBV_ACCESS_REMOTE_READ
	remoteWrite  = C.IBV_ACCESS_REMOTE_WRITE
	remoteAtomic = C.IBV_ACCESS_REMOTE_ATOMIC
	remoteAny    = remoteRead | remoteWrite | remoteAtomic

	// relaxed lets the card's writes reach memory in any order, though still before
	// the completion that follows them. Some hosts need that for full speed, and mlx5
	// does it only when asked. It is asked for only memory that stays registered,
	// because on older kernels it bypasses mlx5's cache of keys, and makes each
	// registration a command to the firmware.
	relaxed = C.IBV_ACCESS_RELAXED_ORDERING
)

// A domain is a protection domain and the spans registered in it.
//
// The key of a plain registration works on every queue pair of its domain, so
// a queue pair that hands out such keys has a domain to itself. The others share
// one: a window works only on the queue pair that bound it, and a server hands
// out no key at all.
type domain struct {
	pd     *C.struct_ibv_pd
	access C.uint // of spans
	shared bool
	users  int // guarded by the device's mu

	// The second cache has the parents of windows whose user may rely on the order
	// of the peer's Writes. All else is registered in the first.
	loose, ordered cache

	strict atomic.Bool // the driver has refused relaxed ordering
}

// A cache holds the registrations that outlast their requests.
type cache struct {
	*domain
	order C.uint   // relaxed, or 0
	regs  sync.Map // *span to *registration; written under cacheMu
}

// A span is memory that is registered whole on its first use, and stays so.
type span struct {
	mem    []byte
	latest atomic.Pointer[registration] // saves most searches of a cache
	regs   map[*cache]*registration     // guarded by cacheMu
}

func (s *span) holds(b []byte) bool {
	offset, size := address(b)-address(s.mem), uintptr(len(s.mem))
	return offset < size && uintptr(len(b)) <= size-offset
}

// A registration is a range of memory that a device may use. It is either a
// span's, and then the cache holds one reference, or a single buffer's.
type registration struct {
	mr     *C.struct_ibv_mr
	refs   atomic.Int32
	lkey   C.uint32_t
	access C.uint
	size   int // as the memlock limit counts it
	need   need
	cache  *cache // that it was made for, or nil
	pin    runtime.Pinner

	// backing is memory that goes back to the heap once the key is dead.
	backing []byte
}

var (
	cacheMu sync.Mutex         // held while a span's registration is added or destroyed
	cached  = map[*span]bool{} // the spans that have one; guarded by cacheMu

	spareRegistrations = sync.Pool{New: func() any { return new(registration) }}
)

func newDomain(context *C.struct_ibv_context, windows, shared bool) (*domain, error) {
	pd, err := C.ibv_alloc_pd(context)
	if pd == nil {
		return nil, stepError("allocate a protection domain", err)
	}
	d := &domain{pd: pd, access: localWrite, shared: shared}
	d.loose.domain, d.loose.order = d, relaxed
	d.ordered.domain = d
	if windows {
		d.access |= windowParent
	}
	return d, nil
}

// close frees a domain that no queue pair uses any more.
func (d *domain) close() {
	cacheMu.Lock()
	for _, c := range []*cache{&d.loose, &d.ordered} {
		for s := range c.regs.Range {
			// A failure is harmless, because the peer has no key to this memory.
			_ = s.(*span).forget(c).release()
		}
	}
	cacheMu.Unlock()
	C.ibv_dealloc_pd(d.pd)
}

// find returns a reference to a registration that includes a and has that access,
// or nil. a may be nil.
func (c *cache) find(a *arena, access C.uint) *registration {
	if a == nil {
		return nil
	}
	if a.parent != nil && c.shared {
		if r := c.findSpan(&a.parent.span, access); r != nil {
			return r
		}
	}
	return c.findSpan(&a.span, access)
}

func (c *cache) findSpan(s *span, access C.uint) *registration {
	r := s.latest.Load()
	if r == nil || r.cache != c {
		v, ok := c.regs.Load(s)
		if !ok {
			return nil
		}
		r = v.(*registration)
	}
	if r.access&access != access {
		return nil
	}
	for n := r.refs.Load(); n > 0; n = r.refs.Load() {
		if r.refs.CompareAndSwap(n, n+1) {
			return r
		}
	}
	return nil
}

// cover returns a reference to a registration that includes b, and gives the
// peer nothing. It makes system calls unless b's arena is registered already.
func (c *cache) cover(b []byte, access C.uint, n need) (*registration, error) {
	a := heap.find(b)
	if r := c.find(a, access); r != nil {
		return r, nil
	}
	if a != nil {
		if r := c.add(a, len(b), access, n); r != nil {
			return r, nil
		}
	}
	return c.register(b, access, n)
}

// add registers a's mapping or else a, of which size bytes are wanted. It returns a
// reference, or nil if neither can be registered.
func (c *cache) add(a *arena, size int, access C.uint, n need) *registration {
	r := &registration{cache: c} // Readers of the cache may look at it late, so it is never reused.
	if a.parent != nil && c.shared && memlockIsAmple() && c.tryRegister(r, a.parent.mem, c.access|c.order) == nil {
		return c.remember(&a.parent.span, r)
	}
	r.need = n
	try := func() error { return c.tryRegister(r, a.mem, c.access|c.order) }
	var err error
	if len(a.mem) > max(slabSize, 2*size) {
		err = try() // A little of a large arena is not worth pushing others out for.
	} else {
		err = withRoom(len(a.mem), try)
	}
	if errors.Is(err, syscall.EFAULT) && access == 0 {
		err = c.tryRegister(r, a.mem, c.order) // It is the user's memory, and can only be read.
	}
	if err != nil {
		return nil
	}
	return c.remember(&a.span, r)
}

func (c *cache) remember(s *span, r *registration) *registration {
	cacheMu.Lock()
	defer cacheMu.Unlock()
	if s.regs[c] != nil {
		return r
	}
	if s.regs == nil {
		s.regs = make(map[*cache]*registration)
	}
	r.refs.Add(1)
	s.regs[c], cached[s] = r, true
	c.regs.Store(s, r)
	s.latest.Store(r)
	return r
}

// forget takes the span out of c, and returns the cache's reference. cacheMu is held.
func (s *span) forget(c *cache) *registration {
	r := s.regs[c]
	delete(s.regs, c)
	c.regs.Delete(s)
	s.latest.CompareAndSwap(r, nil)
	if len(s.regs) == 0 {
		delete(cached, s)
	}
	return r
}

// uncache ends the registrations of a span that has left the heap.
func (s *span) uncache() {
	cacheMu.Lock()
	defer cacheMu.Unlock()
	for c := range s.regs {
		_ = s.forget(c).release() // A failure is harmless, because the peer has no key to this memory.
	}
}

// evictSpans deregisters idle spans until size bytes are free, and returns how many are.
func evictSpans(size int) (freed int) {
	cacheMu.Lock()
	defer cacheMu.Unlock()
	for s := range cached {
		for c, r := range s.regs {
			if freed >= size {
				return freed
			}
			if r.refs.CompareAndSwap(1, 0) {
				freed += r.size
				_ = s.forget(c).destroy() // A failure is harmless, because the peer has no key to this memory.
			}
		}
	}
	return freed
}

// register registers exactly b.
func (d *domain) register(b []byte, access C.uint, n need) (*registration, error) {
	r := spareRegistrations.Get().(*registration)
	r.need = n
	if err := withRoom(pagesOf(b), func() error { return d.tryRegister(r, b, access) }); err != nil {
		return nil, lockError(fmt.Sprintf("register %d bytes", len(b)), pagesOf(b), err)
	}
	return r, nil
}

// tryRegister makes r a registration of b, with one reference.
func (d *domain) tryRegister(r *registration, b []byte, access C.uint) (err error) {
	r.size, r.access = pagesOf(b), access
	if !reserve(r.size, r.need) {
		return syscall.ENOMEM
	}
	r.pin.Pin(&b[0])
	if r.mr, err = d.regMR(b, access); r.mr == nil {
		r.pin.Unpin()
		if outOfMemlock(err) {
			noteRefusal()
		}
		unreserve(r.size, r.need)
		return cmp.Or(err, errNoReason)
	}
	r.lkey = r.mr.lkey
	r.refs.Store(1)
	return nil
}

// regMR does without relaxed ordering if the driver refuses it, and then does not
// ask again. libibverbs itself drops the flag on a kernel that does not know it.
func (d *domain) regMR(b []byte, access C.uint) (*C.struct_ibv_mr, error) {
	addr, size := C.uintptr_t(address(b)), C.size_t(len(b))
	relax := access&relaxed != 0 && !d.strict.Load()
	if relax {
		mr, err := C.xr_reg_mr(d.pd, addr, size, access)
		if mr != nil || outOfMemlock(err) || errors.Is(err, syscall.EFAULT) {
			return mr, err
		}
	}
	mr, err := C.xr_reg_mr(d.pd, addr, size, access&^relaxed)
	if relax && mr != nil {
		d.strict.Store(true)
	}
	return mr, err
}

// pagesOf returns the size of the pages that b touches.
func pagesOf(b []byte) int { return roundUp(int(address(b))&(pageSize-1)+len(b), pageSize) }

// unref drops a reference. After the last, the caller must call destroy.
func (r *registration) unref() (last bool) { return r.refs.Add(-1) == 0 }

// release drops a reference, and may make a system call.
func (r *registration) release() error {
	if r == nil || !r.unref() {
		return nil
	}
	return r.destroy()
}

func (r *registration) destroy() error {
	err := errnoOf(C.ibv_dereg_mr(r.mr))
	r.pin.Unpin()
	unreserve(r.size, r.need)
	announceRoom()
	backing := r.backing
	r.mr, r.backing = nil, nil
	if r.cache == nil {
		spareRegistrations.Put(r)
	}
	if err != nil && !errors.Is(err, syscall.EIO) { // With EIO the device has gone, and the key with it.
		return stepError("deregister memory", err)
	}
	if backing != nil {
		heap.put(backing)
	}
	return nil
}
