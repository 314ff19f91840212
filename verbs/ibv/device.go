//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"syscall"
	"unsafe"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// PCI vendors, and what the software devices put in their place.
const (
	vendorMellanox = 0x02c9
	vendorBroadcom = 0x14e4
	vendorIntel    = 0x8086
	vendorRXE      = 0xffffff
	vendorSIW      = 0x626d74
)

// traits are what a device can do, and where it departs from the verbs.
type traits struct {
	name            string
	attr            C.struct_ibv_device_attr
	iwarp, rxe, siw bool

	// Broadcom's driver can corrupt inline data from rdma-core 47 to 56, and before 50 gives an
	// empty Write the length of the request before it in a chain. No verb tells the version.
	broadcom bool
}

func queryTraits(context *C.struct_ibv_context) (traits, error) {
	t := traits{name: C.GoString(C.ibv_get_device_name(context.device))}
	if err := errnoOf(C.ibv_query_device(context, &t.attr)); err != nil {
		return t, stepError("query "+t.name, err)
	}
	t.iwarp = context.device.transport_type == C.IBV_TRANSPORT_IWARP
	t.rxe, t.siw = t.attr.vendor_id == vendorRXE, t.attr.vendor_id == vendorSIW
	t.broadcom = t.attr.vendor_id == vendorBroadcom
	return t, nil
}

// useWindows chooses the registration mode. Without windows it says why.
func (t *traits) useWindows(want windowPolicy) (windows bool, note string) {
	switch {
	case want == noWindows:
		return false, ""
	case t.iwarp || t.attr.device_cap_flags&C.IBV_DEVICE_MEM_WINDOW_TYPE_2B == 0:
		return false, t.name + " has no usable type 2B memory windows"
	case t.rxe && want == unsafeWindows, t.attr.vendor_id == vendorMellanox:
		return true, ""
	case t.rxe:
		return false, t.name + " does not enforce the bounds of memory windows"
	}
	return false, "the memory windows of " + t.name + " are not known to be sound"
}

func registrationName(windows bool) string {
	if windows {
		return "windows"
	}
	return "per-call"
}

func opSet(ops ...verbs.Opcode) (set verbs.OpSet) {
	for _, op := range ops {
		set |= 1 << op
	}
	return set
}

// ops returns the opcodes of a connected queue pair.
func (t *traits) ops() verbs.OpSet {
	set := opSet(verbs.OpSend, verbs.OpWrite, verbs.OpRead, verbs.OpRegMR, verbs.OpLocalInv)
	// The flag is the kernel's. Broadcom's user-space driver refuses the opcode
	// before rdma-core 47, and no verb tells its version.
	if t.attr.device_cap_flags&C.IBV_DEVICE_MEM_MGT_EXTENSIONS != 0 && t.attr.vendor_id != vendorBroadcom {
		set |= opSet(verbs.OpSendWithInv)
	}
	if !t.iwarp {
		set |= opSet(verbs.OpSendWithImm, verbs.OpWriteWithImm)
		if t.attr.atomic_cap != C.IBV_ATOMIC_NONE {
			set |= opSet(verbs.OpCompareSwap, verbs.OpFetchAdd)
		}
	}
	return set
}

// keysRecur reports whether a new key may be one that has just ended. A card's
// driver chooses the key of a plain registration, and mlx5 takes it from a cache
// of those that were deregistered. rxe and siw move on to another.
func (t *traits) keysRecur(windows bool) bool { return !windows && !t.rxe && !t.siw }

// accepted returns what the peer stated in accepting a connection. siw, and
// Intel's driver on iWARP, do not cross the depths over as the others do.
func (t *traits) accepted(e cmEvent) verbs.ConnParam {
	peer := e.peer
	if t.siw || t.iwarp && t.attr.vendor_id == vendorIntel {
		peer.InitiatorDepth, peer.ResponderResources = peer.ResponderResources, peer.InitiatorDepth
	}
	return peer
}

// A device is a context that librdmacm has opened, for as long as connection
// IDs of this package are bound to it.
type device struct {
	traits
	context *C.struct_ibv_context
	events  *eventFile
	ids     int // guarded by cm.mu

	// sinkNeedsKey says that a Read's sink must be open to remote writes, as on
	// every iWARP device but siw.
	sinkNeedsKey bool

	mu     sync.Mutex
	shared map[bool]*domain   // by whether their queue pairs use windows
	qps    map[C.uint32_t]*qp // by number
	ports  map[C.uint8_t]*port

	groupsMu sync.Mutex
	groups   map[kin][]*group
}

func openDevice(context *C.struct_ibv_context) (*device, error) {
	t, err := queryTraits(context)
	if err != nil {
		return nil, err
	}
	d := &device{
		traits: t, context: context, sinkNeedsKey: t.iwarp && !t.siw,
		shared: make(map[bool]*domain), qps: make(map[C.uint32_t]*qp),
		ports: make(map[C.uint8_t]*port), groups: make(map[kin][]*group),
	}
	if d.events, err = newEventFile(int(context.async_fd), "events of "+t.name); err != nil {
		return nil, err
	}
	go func() { _ = d.events.serve(d.readEvents) }()
	return d, nil
}

func (d *device) readEvents(uintptr) (stop bool) {
	for {
		var kind C.int
		var qpn C.uint32_t
		switch err := errnoOf(C.xr_get_async_event(d.context, &kind, &qpn)); {
		case errors.Is(err, syscall.EAGAIN):
			return false
		case err != nil, kind == C.IBV_EVENT_DEVICE_FATAL:
			// endAll takes cm.mu, which is held by whoever closes this file and waits for
			// this function. So it needs a goroutine of its own.
			go cm.endAll(d.context, fmt.Errorf("ibv: %s has failed or was removed", d.name))
			return true
		case qpn != 0:
			d.mu.Lock()
			q := d.qps[qpn]
			d.mu.Unlock()
			if q != nil {
				q.Disconnect(fmt.Errorf("ibv: %s reports: %s", d.name, C.GoString(C.ibv_event_type_str(uint32(kind)))))
			}
		}
	}
}

// setQP routes the events of a queue pair to q, which may be nil.
func (d *device) setQP(qpn C.uint32_t, q *qp) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if q == nil {
		delete(d.qps, qpn)
	} else {
		d.qps[qpn] = q
	}
}

func (d *device) population() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.qps)
}

func (d *device) port(number C.uint8_t) *port {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ports[number] == nil {
		d.ports[number] = newPort(fmt.Sprintf("%s/ports/%d", C.GoString(&d.context.device.ibdev_path[0]), number))
		d.ports[number].count() // Later readings count from this one.
	}
	return d.ports[number]
}

// joinDomain returns the domain for a new queue pair, which must leave it.
func (d *device) joinDomain(windows, shared bool) (dom *domain, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if dom = d.shared[windows]; dom == nil || !shared {
		if dom, err = newDomain(d.context, windows, shared); err != nil {
			return nil, err
		}
	}
	if shared {
		d.shared[windows] = dom
	}
	dom.users++
	return dom, nil
}

func (d *device) leaveDomain(dom *domain) {
	d.mu.Lock()
	dom.users--
	last := dom.users == 0
	if last {
		maps.DeleteFunc(d.shared, func(_ bool, x *domain) bool { return x == dom })
	}
	d.mu.Unlock()
	if last {
		dom.close()
	}
}

// eachDevice calls f for each device that libibverbs has a driver for. If there
// is none, it says why.
func eachDevice(f func(*C.struct_ibv_device)) error {
	var n C.int
	if list := C.ibv_get_device_list(&n); list != nil {
		defer C.ibv_free_device_list(list)
		for _, dev := range unsafe.Slice(list, n) {
			f(dev)
		}
	}
	if n == 0 {
		return noDevice("has a user-space driver: install ibverbs-providers")
	}
	return nil
}

func devices() (list []Device, err error) {
	err = eachDevice(func(dev *C.struct_ibv_device) {
		d, err := describe(dev)
		if err != nil {
			d = Device{Name: C.GoString(C.ibv_get_device_name(dev)), Err: err}
		}
		list = append(list, d)
	})
	return list, err
}

func describe(dev *C.struct_ibv_device) (Device, error) {
	if err := checkHost("/"); err != nil {
		return Device{}, err
	}
	context, err := C.ibv_open_device(dev)
	if context == nil {
		return Device{}, stepError("open /dev/infiniband/"+C.GoString(&dev.dev_name[0]), err)
	}
	defer C.ibv_close_device(context)
	t, err := queryTraits(context)
	if err != nil {
		return Device{}, err
	}
	if t.attr.node_guid == 0 {
		return Device{}, fmt.Errorf("ibv: librdmacm cannot use %s, whose node GUID is 0: "+
			"give the virtual function a MAC address or node GUID on its host, and bind its driver again", t.name)
	}
	windows, note := t.useWindows(automatic)
	d := Device{Name: t.name, Link: "InfiniBand", Registration: registrationName(windows), Note: t.withDepthNote(note)}
	if !t.rxe && !t.siw {
		d.Firmware = C.GoString(&t.attr.fw_ver[0])
	}
	for port := range t.attr.phys_port_cnt {
		var attr C.struct_ibv_port_attr
		if err := errnoOf(C.xr_query_port(context, port+1, &attr)); err != nil {
			return Device{}, stepError("query a port of "+t.name, err)
		}
		d.Active = d.Active || attr.state == C.IBV_PORT_ACTIVE
		if attr.link_layer == C.IBV_LINK_LAYER_ETHERNET {
			d.Link = "RoCE"
		}
	}
	if t.iwarp {
		d.Link = "iWARP"
	}
	return d, nil
}
