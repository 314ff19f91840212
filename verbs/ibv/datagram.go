//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	grhSize   = 40   // the network header in front of a received datagram
	maxRoutes = 1024 // kept once no request is outstanding
	hopLimit  = 64

	// An address handle holds the link address that the neighbour had when it was
	// made. So that a failover is followed, it is replaced at this age.
	routeLifetime = 10 * time.Second
)

// datagrams is the state of an unreliable datagram queue pair. The device
// receives into slots of the full MTU, because it would write the header into
// the user's buffer, and fail the queue pair for a datagram too long for it.
type datagrams struct {
	local    verbs.Destination
	port     C.uint8_t
	gidIndex C.uint8_t

	slab           hold
	slotSize       int
	offered, taken int // slots are used in turn

	routes   map[netip.Addr]*route
	replaced []*route // until their last request has completed
}

// A route is an address handle. Making one waits for neighbour discovery.
type route struct {
	ah        *C.struct_ibv_ah // nil if the address cannot be reached
	known     bool
	made      time.Time
	usedUntil uint64 // one past the last send request that names it
}

type datagramQP struct{ *qp }

// Local implements verbs.DatagramQP.
func (q datagramQP) Local() verbs.Destination { return q.datagrams.local }

func (p *Provider) openDatagram(ctx context.Context, local netip.Addr, qkey uint32, cfg verbs.QPConfig) (verbs.DatagramQP, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if local = local.Unmap(); !local.IsValid() || local.IsUnspecified() {
		return nil, invalid("a datagram queue pair needs a local address")
	}
	id, err := cm.newID(C.RDMA_PS_UDP)
	if err != nil {
		return nil, err
	}
	d := &datagrams{local: verbs.Destination{Addr: local, QKey: qkey}, routes: make(map[netip.Addr]*route)}
	mtu, err := d.findPort(id)
	if err != nil {
		id.destroy()
		return nil, err
	}
	q := p.newQP(id)
	q.datagrams, q.state = d, stateReady
	q.info.MTU, q.info.LocalAddr = mtu, netip.AddrPortFrom(local, 0)
	if err := q.start(cfg); err != nil {
		return nil, err
	}
	q.mu.Lock()
	err = q.enableDatagrams()
	q.mu.Unlock()
	if err != nil {
		q.Close()
		return nil, err
	}
	return datagramQP{q}, nil
}

// findPort finds the port and the GID that have the local address.
func (d *datagrams) findPort(id *cmID) (mtu int, err error) {
	if err := id.bind(netip.AddrPortFrom(d.local.Addr, 0)); err != nil {
		return 0, err
	}
	d.port = id.c.port_num
	var attr C.struct_ibv_port_attr
	if err := errnoOf(C.xr_query_port(id.dev.context, d.port, &attr)); err != nil {
		return 0, stepError("query a port of "+id.dev.name, err)
	}
	if id.dev.iwarp || attr.link_layer != C.IBV_LINK_LAYER_ETHERNET {
		return 0, fmt.Errorf("ibv: %w: datagrams need RoCE, which %s does not speak", errors.ErrUnsupported, id.dev.name)
	}
	gid := d.local.Addr.As16()
	var index C.uint8_t
	if err := errnoOf(C.xr_find_gid(id.dev.context, d.port, (*C.uint8_t)(&gid[0]), &index)); err != nil {
		return 0, stepError(fmt.Sprintf("find the RoCEv2 GID of %v on %s", d.local.Addr, id.dev.name), err)
	}
	d.gidIndex = index
	return 128 << attr.active_mtu, nil
}

// enableDatagrams takes a new queue pair to its working state. mu is held.
func (q *qp) enableDatagrams() (err error) {
	if q.err != nil {
		return q.err
	}
	d, caps := q.datagrams, &q.info.Caps
	d.local.QPN = uint32(q.c.qp_num)
	caps.Ops, caps.RemoteInvalidation, caps.RNRRetry = opSet(verbs.OpSend, verbs.OpSendWithImm), false, false
	for _, step := range []struct {
		state C.enum_ibv_qp_state
		mask  C.int
	}{
		{C.IBV_QPS_INIT, C.IBV_QP_PKEY_INDEX | C.IBV_QP_PORT | C.IBV_QP_QKEY},
		{C.IBV_QPS_RTR, 0},
		{C.IBV_QPS_RTS, C.IBV_QP_SQ_PSN},
	} {
		attr := C.struct_ibv_qp_attr{qp_state: step.state, port_num: d.port, qkey: C.uint32_t(d.local.QKey)}
		if err := errnoOf(C.ibv_modify_qp(q.c, &attr, C.IBV_QP_STATE|step.mask)); err != nil {
			return stepError(fmt.Sprintf("enable a datagram queue pair with Q_Key %#x", d.local.QKey), err)
		}
	}
	d.slotSize = grhSize + q.info.MTU
	if d.slab.buf, _, err = heap.get(caps.RecvDepth * d.slotSize); err != nil {
		return err
	}
	d.slab.user = d.slab.buf
	return q.register(&d.slab, &q.domain.loose, localWrite, forMessage, false)
}

func (q *qp) checkDatagram(to *verbs.Destination, length int) error {
	switch {
	case to == nil || !to.Addr.IsValid():
		return invalid("a datagram needs a destination")
	case to.Addr.Unmap().Is4() != q.datagrams.local.Addr.Is4():
		return invalid("%v cannot send to %v", q.datagrams.local.Addr, to.Addr)
	case length > q.info.MTU:
		return invalid("a datagram of %d bytes, and the MTU is %d", length, q.info.MTU)
	}
	return nil
}

// address gives w its destination, and starts finding the route if it is new.
func (q *qp) address(w *sendWQE, to *verbs.Destination) {
	d := q.datagrams
	w.wr.qpn, w.wr.key = C.uint32_t(to.QPN), C.uint32_t(to.QKey)
	d.replaced = slices.DeleteFunc(d.replaced, func(r *route) bool {
		idle := r.usedUntil <= q.sq.head
		if idle {
			C.ibv_destroy_ah(r.ah)
		}
		return idle
	})
	w.to = d.routes[to.Addr]
	if w.to != nil && w.to.known && time.Since(w.to.made) >= routeLifetime {
		d.replaced, w.to = append(d.replaced, w.to), nil
	}
	if w.to == nil {
		if len(d.routes) >= maxRoutes && q.sq.head == q.sq.tail {
			delete(d.routes, to.Addr) // if it is there, replaced has it too
			d.forgetRoutes()
		}
		w.to = &route{made: time.Now()}
		d.routes[to.Addr] = w.to
		q.busy++
		go q.findNeighbour(to.Addr, w.to)
	}
	w.to.usedUntil = q.sq.tail + 1
}

func (q *qp) findNeighbour(addr netip.Addr, r *route) {
	d := q.datagrams
	attr := C.struct_ibv_ah_attr{is_global: 1, port_num: d.port}
	attr.grh.sgid_index, attr.grh.hop_limit = d.gidIndex, hopLimit
	attr.grh.traffic_class = C.uint8_t(q.provider.cfg.TrafficClass)
	*(*[16]byte)(unsafe.Pointer(&attr.grh.dgid)) = addr.As16()
	ah := C.ibv_create_ah(q.domain.pd, &attr)

	q.mu.Lock()
	defer q.mu.Unlock()
	r.ah, r.known = ah, true
	if ah == nil {
		delete(d.routes, addr)
	}
	q.busy--
	q.changed.Broadcast()
	q.wake()
}

// resolved reports whether w's route is known. A datagram that has none is lost.
func (*datagrams) resolved(w *sendWQE) bool {
	w.wr.handle = handleOf(w.to.ah)
	w.emulated = w.to.known && w.to.ah == nil
	return w.to.known
}

func (d *datagrams) forgetRoutes() {
	for _, r := range slices.AppendSeq(d.replaced, maps.Values(d.routes)) {
		C.ibv_destroy_ah(r.ah)
	}
	clear(d.routes)
	d.replaced = nil
}

func (d *datagrams) slot(n *int) []byte {
	slot := d.slab.buf[*n:][:d.slotSize]
	*n = (*n + d.slotSize) % len(d.slab.buf)
	return slot
}

func (q *qp) offerSlot() {
	d := q.datagrams
	h := hold{buf: d.slot(&d.offered), reg: d.slab.reg}
	q.offer(h.sge())
}

// takeDatagram copies a datagram to buf and completes c, or drops it.
func (q *qp) takeDatagram(wc *C.struct_ibv_wc, buf []byte, c *verbs.WC) bool {
	d := q.datagrams
	slot := d.slot(&d.taken)
	if c.Len -= grhSize; c.Len < 0 || c.Len > len(buf) {
		q.offerSlot()
		return false
	}
	copy(buf, slot[grhSize:][:c.Len])
	// An IPv4 header takes the second half of the room for an IPv6 one.
	from := netip.AddrFrom16([16]byte(slot[8:]))
	if d.local.Addr.Is4() {
		from = netip.AddrFrom4([4]byte(slot[32:]))
	}
	c.From = &verbs.Destination{Addr: from, QPN: uint32(wc.src_qp), QKey: d.local.QKey}
	return true
}
