//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// maxMapping is the most that one key covers: mlx5's windows end at 2 GiB.
	maxMapping = 1 << 30

	// maxLockedCopy is the most that Map copies without dropping mu.
	maxLockedCopy = 16 << 10
)

type mrState uint8

const (
	mrFree   mrState = iota
	mrMapped         // has a buffer and a key, and waits for REG_MR
	mrValid
	mrClosed
)

// An mr is a window, or a slot for one plain registration at a time. Its state
// changes when a request is posted, not when it runs. Its queue pair's mu
// guards it.
type mr struct {
	q         *qp
	id        uint32
	state     mrState
	window    *C.struct_ibv_mw
	windowKey uint32 // the last that the window was given
	usedUntil uint64 // one past the last send request that names the window
	boundIn   uint64 // one more than the send queue's posts, when it was last bound
	key       uint32
	access    C.uint
	early     bool // mapped before Connect, so the key works with no REG_MR
	plain     bool // the key is a registration's own
	hold           // reg is the window's parent, or else what the key belongs to

	copied   bool // as in verbs.Region
	detached bool
	sink     []byte // the user's buffer, while it is owed what the peer writes to the copy
}

type mrTable struct {
	all      map[*mr]struct{}
	byWindow map[uint32]*mr // by key, less its tag
	lastID   uint32
	exposed  int  // plain registrations that MRs hold
	revoking bool // teardown is freeing the windows
}

// AllocMR implements verbs.QP.
func (q *qp) AllocMR() (verbs.MR, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, net.ErrClosed
	}
	if q.noKeys {
		return nil, invalid("AllocMR on a queue pair that was opened with NoKeys")
	}
	t := &q.mrs
	if t.all == nil {
		t.all, t.byWindow = make(map[*mr]struct{}), make(map[uint32]*mr)
	}
	t.lastID++
	m := &mr{q: q, id: t.lastID}
	if err := m.allocWindow(); err != nil {
		return nil, err
	}
	t.all[m] = struct{}{}
	return m, nil
}

// allocWindow gives the MR a window, if it needs one. It drops mu.
func (m *mr) allocWindow() (err error) {
	q := m.q
	if !q.windows || m.window != nil || q.err != nil {
		return nil
	}
	var window *C.struct_ibv_mw
	q.unlocked(func() { window, err = C.ibv_alloc_mw(q.domain.pd, C.IBV_MW_TYPE_2) })
	if window == nil {
		return fmt.Errorf("%w (the NoWindows setting does without)", stepError("allocate a memory window", err))
	}
	m.window, m.windowKey = window, uint32(window.rkey)
	q.mrs.byWindow[m.windowKey>>8] = m
	return nil
}

// ID implements verbs.MR.
func (m *mr) ID() uint32 { return m.id }

func rights(access verbs.Access) (remote, local C.uint) {
	if access&verbs.RemoteRead != 0 {
		remote |= remoteRead
	}
	if access&verbs.RemoteWrite != 0 {
		remote, local = remote|remoteWrite, localWrite
	}
	if access&verbs.RemoteAtomic != 0 {
		remote, local = remote|remoteAtomic, localWrite
	}
	return remote, local
}

// Map implements verbs.MR.
func (m *mr) Map(buf []byte, access verbs.Access) (verbs.Region, error) {
	if len(buf) == 0 {
		return verbs.Region{}, invalid("cannot map an empty buffer")
	}
	buf = buf[:min(len(buf), maxMapping)]
	q := m.q
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case m.state == mrClosed, q.closed:
		return verbs.Region{}, net.ErrClosed
	case m.state == mrValid && !m.detached:
		return verbs.Region{}, invalid("MR %d is still registered; invalidate it first", m.id)
	}
	m.unmap()
	// After an error the key will never be sent, and the caller learns why from
	// the flush of its requests.
	if err := m.expose(buf, access); err != nil && q.err == nil {
		return verbs.Region{}, err
	}
	m.state = mrMapped
	m.early = q.state == stateInit
	return verbs.Region{Key: m.key, Addr: uint64(address(m.buf)), Len: len(buf), Copied: m.copied}, nil
}

// expose registers buf and chooses its key. It drops mu.
func (m *mr) expose(buf []byte, access verbs.Access) (err error) {
	q := m.q
	remote, local := rights(access)
	// A window cannot be bound before the connection opens.
	m.plain = !q.windows || q.state == stateInit
	if m.plain {
		q.isolate()
	} else {
		err = m.allocWindow()
	}
	if err != nil || q.err != nil {
		return err
	}
	h := hold{buf: buf}
	mayCopy := access&verbs.MayCopy != 0 && q.state != stateInit && (remote == remoteRead || remote == remoteWrite)
	patient := access&verbs.NoWait == 0
	if m.plain {
		err = q.holdForKey(&h, remote|local, mayCopy, patient)
	} else {
		err = q.holdForWindow(&h, local, mayCopy, patient)
	}
	if err != nil {
		q.letGo(&h)
		return err
	}
	// A sink is filled too, so that what the peer does not write comes back as it was.
	if h.user != nil && len(buf) <= maxLockedCopy {
		copy(h.buf, buf)
	} else if h.user != nil {
		q.unlocked(func() { copy(h.buf, buf) })
	}
	m.hold, m.access, m.copied = h, remote, mayCopy && h.user != nil
	if m.copied && remote == remoteWrite {
		m.sink = buf
	}
	if m.plain {
		m.key = uint32(m.reg.mr.rkey)
		q.mrs.exposed++
	} else {
		m.windowKey = m.windowKey&^0xff | (m.windowKey+1)&0xff
		m.key = m.windowKey
	}
	return nil
}

// holdForKey gives h a registration whose own key opens its buffer, or a copy. It may drop mu.
func (q *qp) holdForKey(h *hold, access C.uint, mayCopy, patient bool) error {
	switch {
	case mayCopy && len(h.buf) <= maxCopy:
		return q.borrow(h, access&remoteWrite != 0, forChunk, patient)
	case !patient:
		return verbs.ErrWouldBlock
	case mayCopy:
		return q.registerOrCopy(h, &q.domain.loose, access, forChunk, patient)
	}
	return q.register(h, &q.domain.loose, access, forChunk, patient)
}

// holdForWindow gives h a window's parent for its buffer, or for a copy. It may drop mu.
func (q *qp) holdForWindow(h *hold, local C.uint, mayCopy, patient bool) error {
	c, a, access := &q.domain.loose, heap.find(h.buf), windowParent|local
	if local != 0 && !mayCopy {
		c = &q.domain.ordered
	}
	switch h.reg = c.find(a, access); {
	case h.reg != nil:
		return nil
	case !patient && a == nil && (!mayCopy || len(h.buf) > maxCopy):
		return verbs.ErrWouldBlock
	case mayCopy:
		return q.registerOrCopy(h, c, access, forChunk, patient)
	}
	err := q.register(h, c, access, forChunk, patient)
	if errors.Is(err, syscall.EFAULT) && local == 0 {
		// A window's parent must be writable memory, and the buffer is not.
		if err = h.substitute(); err == nil {
			err = q.register(h, c, access, forChunk, patient)
		}
	}
	return err
}

// copyBack gives the user what the peer has written to a copy. It is called whenever
// a valid key ends, and the user's buffer is never touched after that.
func (m *mr) copyBack() {
	if m.state == mrValid {
		copy(m.sink, m.buf)
		m.sink = nil
	}
}

// Unmap implements verbs.MR.
func (m *mr) Unmap() {
	m.q.mu.Lock()
	defer m.q.mu.Unlock()
	if m.state != mrClosed {
		m.unmap()
	}
}

// unmap returns once the MR's current key is dead. It may drop mu.
func (m *mr) unmap() {
	m.copyBack()
	if m.state == mrValid && !m.plain {
		m.freeWindow()
	}
	m.state, m.copied, m.detached = mrFree, false, false
	if m.release() != 0 {
		m.q.sweep()
	}
}

// release lets go of the buffer, and returns the ticket for a plain key.
func (m *mr) release() (ticket uint64) {
	if m.reg != nil && m.plain {
		m.q.mrs.exposed--
	}
	m.sink = nil
	return m.q.letGo(&m.hold)
}

// freeWindow ends a window's key without the send queue. It drops mu.
func (m *mr) freeWindow() {
	m.awaitRequests()
	q, window := m.q, m.window
	if window == nil {
		return
	}
	delete(q.mrs.byWindow, m.windowKey>>8)
	m.window = nil
	q.busy++ // keeps teardown from going on without this window
	for posts := q.sq.posts; q.sq.pushing && q.sq.posts == posts; {
		q.changed.Wait() // the driver may be looking at it
	}
	q.busy--
	var err error
	q.unlocked(func() { err = errnoOf(C.ibv_dealloc_mw(window)) })
	if err != nil {
		q.fail(stepError("free a memory window", err))
	}
}

// The requests that name a window are waited for this long, and polled for at
// this interval.
const (
	bindPatience = time.Second
	bindInterval = 20 * time.Microsecond
)

// awaitRequests returns once the device will run no request that names the
// window. The driver gives a freed window's number to the next window, which a
// late bind would then open onto this MR's buffer. It drops mu.
//
// The requests may be unsignalled, so an empty Write goes after them, whose
// completion implies theirs. If that does not come in time, the connection ends.
func (m *mr) awaitRequests() {
	q, s := m.q, &m.q.sq
	inUse := func() bool { return m.window != nil && m.usedUntil > max(s.implied, s.head) }
	if !inUse() {
		return
	}
	if q.err == nil {
		limit := time.AfterFunc(bindPatience, func() {
			q.Disconnect(fmt.Errorf("ibv: MR %d was closed or unmapped, and its REG_MR or LOCAL_INV did not complete in %v", m.id, bindPatience))
		})
		defer limit.Stop()
	}
	for posted := false; inUse() && q.err == nil; {
		posted = posted || q.enqueue(&verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Signaled}) == nil
		q.push(false)
		q.unlocked(func() { // This may be a handler, for which the poller is waiting.
			if q.group.poll(false) == 0 {
				time.Sleep(bindInterval)
			}
		})
	}
	if inUse() {
		q.stopDevice()
	}
}

// Close implements verbs.MR.
func (m *mr) Close() error {
	q := m.q
	q.mu.Lock()
	defer q.mu.Unlock()
	m.copyBack()
	m.state = mrClosed
	m.freeWindow()
	delete(q.mrs.all, m)
	m.release()
	if !q.domain.shared {
		q.sweep() // also for a key whose LOCAL_INV has not completed
	}
	for q.mrs.revoking {
		q.changed.Wait()
	}
	return nil
}

// revokeKeys frees the windows, without which rxe cannot destroy the queue
// pair, and puts the plain keys in the trash.
func (q *qp) revokeKeys() {
	q.mrs.revoking = true
	for _, m := range q.mrs.byWindow {
		m.freeWindow()
	}
	for q.busy > 0 {
		q.changed.Wait()
	}
	for m := range q.mrs.all {
		m.copyBack()
		m.release()
	}
	q.mrs.revoking = false
	q.changed.Broadcast()
}

// invalidated notes that the peer has invalidated key.
func (t *mrTable) invalidated(key uint32) {
	if m := t.byWindow[key>>8]; m != nil && m.key == key && m.state == mrValid {
		m.copyBack()
		m.state, m.usedUntil = mrFree, 0
	}
}
