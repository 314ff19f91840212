//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"syscall"
)

// maxCopy is the size up to which copying a buffer costs less than registering it.
// It rests on UCX's figures for a registration: 16 µs, and 0.06 ns a byte.
const (
	maxCopyShift = 17
	maxCopy      = 1 << maxCopyShift
)

// A hold is what lets the device use a buffer.
type hold struct {
	buf   []byte        // what the device uses
	user  []byte        // if not nil, buf is a private copy of this
	reg   *registration // nil for inline data
	block *block        // if not nil, buf and reg are this block's
}

// moveTo is *to = *h. That would read in wide words what has just been written in narrow
// ones, which stalls the CPU.
func (h *hold) moveTo(to *hold) { to.buf, to.user, to.reg, to.block = h.buf, h.user, h.reg, h.block }

func (h *hold) sge() C.struct_ibv_sge {
	sge := C.struct_ibv_sge{addr: C.uint64_t(address(h.buf)), length: C.uint32_t(len(h.buf))}
	if h.reg != nil {
		sge.lkey = h.reg.lkey
	}
	return sge
}

// substitute puts memory from the heap in the place of the user's. Its bytes are
// left over from other uses.
func (h *hold) substitute() error {
	size := len(h.buf)
	if size <= maxCopy {
		size = 1 << shiftFor(size) // so that spare arenas fit
	}
	buf, _, err := heap.get(size)
	if err == nil {
		h.buf, h.user = buf[:len(h.buf)], h.buf
	}
	return err
}

// A use is what the device does with a buffer.
type use uint8

const (
	useSource use = iota
	useInline     // the driver copies it while posting
	useSink
	useKeyedSink // the sink of an iWARP Read, which the peer writes to by key
)

// hold prepares h.buf, which is not empty, for a request. It drops mu if it has to register.
func (q *qp) hold(h *hold, u use, n need) (err error) {
	b := h.buf
	access := [...]C.uint{useSink: localWrite, useKeyedSink: localWrite | remoteWrite}[u]
	a := heap.find(b)
	switch {
	case u == useInline && a != nil:
		return nil
	case u == useInline:
		err = h.substitute()
	case q.prefersPool(len(b), u, a):
		err = q.borrow(h, u == useKeyedSink, n, false)
	default:
		if h.reg = q.domain.loose.find(a, access); h.reg != nil {
			return nil
		}
		err = q.registerOrCopy(h, &q.domain.loose, access, n, false)
	}
	if err != nil {
		q.letGo(h)
	} else if h.user != nil && access == 0 {
		copy(h.buf, b)
	}
	return err
}

// prefersPool reports whether a request's buffer, which lies in a or outside the
// heap, should be copied through the connection's pool. A domain that is not shared
// would otherwise come to register every arena that connections have in common.
func (q *qp) prefersPool(size int, u use, a *arena) bool {
	switch {
	case size > maxCopy, q.domain.shared, u == useSink:
		return false
	case u == useKeyedSink, a == nil:
		return true
	case q.noKeys: // A server's connections take their buffers from one store.
		return true
	}
	return a.slot != 0 && a.slot <= maxSlot // a slab
}

// borrow puts a slot of the pool in the place of h's buffer. It drops mu if the pool has to grow.
func (q *qp) borrow(h *hold, sink bool, n need, patient bool) error {
	size := len(h.buf)
	buf, b := q.pool.take(size, sink)
	if b == nil {
		d := q.domain
		err := q.lock(size, n, patient, func() (err error) {
			buf, b, err = q.pool.grow(d, size, sink, n)
			return err
		})
		if err != nil {
			return err
		}
	}
	*h = hold{buf: buf, user: h.buf, reg: b.reg, block: b}
	return nil
}

// registerOrCopy is register, but substitutes memory from the heap if the buffer is small
// and has no arena, or if Linux will not pin it, as with a mapped file.
func (q *qp) registerOrCopy(h *hold, c *cache, access C.uint, n need, patient bool) error {
	if len(h.buf) > maxCopy || heap.find(h.buf) != nil {
		if err := q.register(h, c, access, n, patient); !errors.Is(err, syscall.EFAULT) {
			return err
		}
	}
	if err := h.substitute(); err != nil {
		return err
	}
	return q.register(h, c, access, n, patient)
}

// register gives h a registration of its buffer. That is one of exactly the buffer if
// access has remote rights, and otherwise one from c if possible. It may drop mu.
func (q *qp) register(h *hold, c *cache, access C.uint, n need, patient bool) error {
	b := h.buf
	r := c.find(heap.find(b), access)
	var err error
	if r == nil {
		err = q.lock(len(b), n, patient, func() (err error) {
			if access&remoteAny != 0 {
				r, err = c.register(b, access, n)
			} else {
				r, err = c.cover(b, access, n)
			}
			return err
		})
	}
	h.reg = r
	return err
}

// lock calls try, which locks about size bytes, without mu. Only a chunk can be patient,
// as inTurn describes.
func (q *qp) lock(size int, n need, patient bool, try func() error) (err error) {
	// A driver that deregisters slowly thus slows those who register.
	if q.trash.pending() >= maxTrash {
		q.sweep()
	}
	for retried := false; q.err == nil; retried = true {
		q.unlocked(func() {
			if n == forChunk {
				err = inTurn(size, patient, q.done, try)
			} else {
				err = try()
			}
		})
		if retried || n == forChunk || !outOfMemlock(err) {
			return err
		}
		q.sweep()
	}
	return q.err
}

// letGo undoes hold. If that has to end a key, it returns a ticket of the trash.
func (q *qp) letGo(h *hold) (ticket uint64) {
	switch {
	case h.block != nil:
		h.block.put(h.buf)
		h.reg = nil
	case h.user == nil:
	case h.reg != nil && h.reg.access&remoteAny != 0:
		h.reg.backing = h.buf
	default:
		heap.put(h.buf)
	}
	ticket = q.discard(h.reg)
	*h = hold{}
	return ticket
}

// releaseBuffers lets go of the buffers of all outstanding requests.
func (q *qp) releaseBuffers() {
	for n := q.sq.head; n < q.sq.tail; n++ {
		q.releaseSend(q.sq.request(n))
	}
	for n := q.rq.head; n < q.rq.tail; n++ {
		q.letGo(&q.rq.at(n).hold)
	}
	if q.datagrams != nil {
		q.letGo(&q.datagrams.slab)
	}
}
