//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	defaultDepth = 128
	maxDepth     = 1 << 14
	minSGE       = 2 // a header and a payload

	// The device's send queue is a window onto the provider's own, which grows with
	// its use. So the device's need only be deep enough to keep the link busy. It
	// is deeper for the first fewQPs of a device, where locked memory is ample.
	shallowQueue = 128
	deepQueue    = 512
	fewQPs       = 32

	// These are about what a card locks for each slot of a queue.
	sendSlotBytes = 512
	recvSlotBytes = 32
)

// inlineSizes are tried in turn, because no verb reports the limit.
var inlineSizes = []C.uint32_t{192, 96, 64, 48, 0}

// create makes the device's queues, and fills in the capabilities.
func (q *qp) create(cfg verbs.QPConfig) (err error) {
	attr := &q.dev.attr
	limit := min(int(attr.max_qp_wr), int(attr.max_cqe)/2, maxDepth)
	sendDepth, deviceDepth := min(cmp.Or(max(cfg.SendDepth, 0), defaultDepth), maxDepth), shallowQueue
	if q.dev.population() < fewQPs && memlockIsAmple() {
		deviceDepth = deepQueue
	}
	want := C.struct_ibv_qp_cap{
		max_send_wr:  C.uint32_t(min(sendDepth, deviceDepth, limit)),
		max_recv_wr:  C.uint32_t(min(cmp.Or(max(cfg.RecvDepth, 0), defaultDepth), limit)),
		max_send_sge: C.uint32_t(min(attr.max_sge, C.XR_MAX_SGE)),
		max_recv_sge: 1,
	}
	q.noKeys = cfg.NoKeys || q.datagrams != nil
	if q.domain, err = q.dev.joinDomain(q.windows, q.windows || q.noKeys && !q.dev.sinkNeedsKey); err != nil {
		return err
	}
	if err := q.joinGroup(&want); err != nil {
		return err
	}
	got, err := q.negotiateQP(want)
	if err != nil {
		return err
	}
	// A driver may succeed and give less than was asked. More is of no use, since
	// the completion queue has been sized.
	sges := int(min(got.max_send_sge, q.asked.max_send_sge))
	q.sq.depth = uint64(min(got.max_send_wr, q.asked.max_send_wr))
	q.info.Caps = verbs.Caps{
		Ops:                q.dev.ops(),
		SendDepth:          sendDepth,
		RecvDepth:          int(min(got.max_recv_wr, q.asked.max_recv_wr)),
		MaxSGE:             sges,
		MaxReadSGE:         min(max(int(attr.max_sge_rd), 1), sges),
		MaxInline:          int(min(got.max_inline_data, q.asked.max_inline_data)),
		RemoteInvalidation: q.windows,
		RNRRetry:           !q.dev.iwarp,
		KeysRecur:          q.dev.keysRecur(q.windows),
		PinsReceives:       true,
		SilentDeath:        !q.dev.iwarp,
	}
	if c := &q.info.Caps; min(int(q.sq.depth), c.RecvDepth, c.MaxSGE) < 1 {
		return fmt.Errorf("ibv: create a queue pair on %s: the driver gave %d send requests of %d buffers, and %d Receives",
			q.dev.name, q.sq.depth, c.MaxSGE, c.RecvDepth)
	}
	return nil
}

func slots(c *C.struct_ibv_qp_cap) int { return int(c.max_send_wr + c.max_recv_wr) }

func ringBytes(c *C.struct_ibv_qp_cap) int {
	return int(c.max_send_wr)*sendSlotBytes + int(c.max_recv_wr)*recvSlotBytes
}

// halveDepth halves the deeper queue, and reports whether one was deep enough for that.
func halveDepth(c *C.struct_ibv_qp_cap) bool {
	deeper := &c.max_send_wr
	if c.max_recv_wr > c.max_send_wr {
		deeper = &c.max_recv_wr
	}
	if *deeper <= defaultDepth {
		return false
	}
	*deeper = max(*deeper/2, defaultDepth)
	return true
}

// negotiateQP asks for less and less until the driver makes a queue pair, and
// returns the sizes that the driver reports. The device's attributes are no
// guide, because each holds only while the others are small. Nor is the errno:
// drivers refuse with EINVAL, E2BIG or ENOMEM, and Broadcom's leaves it unset.
func (q *qp) negotiateQP(want C.struct_ibv_qp_cap) (got C.struct_ibv_qp_cap, err error) {
	sizes := inlineSizes
	if q.dev.broadcom {
		sizes = []C.uint32_t{0}
	}
	for {
		for _, want.max_inline_data = range sizes {
			if got, err = q.createQP(want); err == nil {
				q.asked = want
				reserve(ringBytes(&want), forMessage)
				return got, nil
			}
		}
		switch {
		case halveDepth(&want):
		case want.max_send_sge > minSGE:
			want.max_send_sge = max(want.max_send_sge/2, minSGE)
		default:
			return got, lockError("create a queue pair on "+q.dev.name, ringBytes(&want), err)
		}
	}
}

func (q *qp) createQP(want C.struct_ibv_qp_cap) (got C.struct_ibv_qp_cap, err error) {
	err = withRoom(ringBytes(&want), func() error {
		init := C.struct_ibv_qp_init_attr{send_cq: q.group.cq, recv_cq: q.group.cq, qp_type: C.IBV_QPT_RC, cap: want}
		err := q.tryCreateQP(&init)
		got = init.cap
		return err
	})
	return got, err
}

func (q *qp) tryCreateQP(init *C.struct_ibv_qp_init_attr) (err error) {
	if q.datagrams != nil {
		init.qp_type = C.IBV_QPT_UD
		if q.c, err = C.ibv_create_qp(q.domain.pd, init); q.c == nil {
			return cmp.Or(err, errNoReason)
		}
		return nil
	}
	if rc, err := C.rdma_create_qp(q.id.c, q.domain.pd, init); rc != 0 {
		return cmp.Or(err, errNoReason)
	}
	q.c = q.id.c.qp
	return nil
}

func (q *qp) destroyQP() {
	if q.c != nil {
		q.dev.setQP(q.c.qp_num, nil)
		cm.mu.Lock()
		q.id.c.qp = nil
		cm.mu.Unlock()
		C.ibv_destroy_qp(q.c)
		q.c = nil
	}
}

// isolate moves a queue pair that is not connected yet out of the shared
// domain, where a plain key would work on other connections too. The device's
// queue pair has to be made anew for that. It may drop mu before it starts.
func (q *qp) isolate() {
	for q.domain.shared && (q.busy > 0 || len(q.trash.list) > 0) {
		q.sweep()
		if q.busy > 0 {
			q.changed.Wait()
		}
	}
	if !q.domain.shared || q.err != nil {
		return
	}
	if q.state != stateInit {
		q.fail(invalid("Map ran at the same time as Connect"))
		return
	}
	private, err := q.dev.joinDomain(true, false)
	if err != nil {
		q.fail(err)
		return
	}
	for _, m := range q.mrs.byWindow {
		C.ibv_dealloc_mw(m.window)
		m.window = nil
	}
	clear(q.mrs.byWindow)
	q.destroyQP()
	r := &q.rq
	for n := r.head; n < r.tail; n++ {
		h := &r.at(n).hold
		_ = h.reg.release() // A failure is harmless, because the peer has no key to this memory.
		h.reg = nil
	}
	q.dev.leaveDomain(q.domain)
	q.domain = private

	if _, err = q.createQP(q.asked); err != nil {
		q.fail(stepError("create a queue pair on "+q.dev.name, err))
		return
	}
	q.dev.setQP(q.c.qp_num, q)
	for n := r.head; n < r.tail; n++ {
		h := &r.at(n).hold
		if len(h.buf) > 0 {
			if h.reg, err = private.loose.cover(h.buf, localWrite, forMessage); err != nil {
				q.fail(err)
				return
			}
		}
		q.offer(h.sge())
	}
	q.pushReceives()
}

// destroyQueues frees what create made, except the domain. Errors are not
// looked at: they come only from a device that has gone.
func (q *qp) destroyQueues() {
	q.destroyQP()
	unreserve(ringBytes(&q.asked), forMessage)
	if q.datagrams != nil {
		q.datagrams.forgetRoutes()
	}
	if q.group != nil {
		q.leaveGroup()
	}
}
