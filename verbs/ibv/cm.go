//go:build ibv && cgo && linux

package ibv

// #cgo LDFLAGS: -lrdmacm -libverbs
// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"
	"unsafe"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A manager is the process's share of librdmacm: one event channel and one
// goroutine, which exist while there are connection IDs.
type manager struct {
	// mu also covers every call in which librdmacm may open or close a
	// context, and rdma_get_cm_event, which uses an ID's queue pair.
	mu         sync.Mutex
	channel    *C.struct_rdma_event_channel
	events     *eventFile
	users      int // IDs, including those being destroyed
	destroying int // IDs that are out of ids, and may still use their device
	ids        map[*C.struct_rdma_cm_id]*cmID
	devices    map[*C.struct_ibv_context]*device
	watches    map[*C.struct_ibv_context]*removalWatch
}

var cm = manager{
	ids:     make(map[*C.struct_rdma_cm_id]*cmID),
	devices: make(map[*C.struct_ibv_context]*device),
	watches: make(map[*C.struct_ibv_context]*removalWatch),
}

// A cmID is a connection, a request for one, or a listener.
type cmID struct {
	c   *C.struct_rdma_cm_id
	dev *device // nil until the ID is bound to a device

	steps chan cmEvent  // the events that set-up waits for
	over  chan struct{} // closed once ended is set

	// Guarded by cm.mu.
	ended     error
	onEnd     func(error)
	onRequest func(*cmID, cmEvent, error)
}

type cmEvent struct {
	kind, status int
	peer         verbs.ConnParam
}

var errAddrChange = errors.New("ibv: the address has moved to another device or port")

// newID returns an ID, which the caller must destroy.
func (m *manager) newID(space C.enum_rdma_port_space) (*cmID, error) {
	m.mu.Lock()
	if err := m.open(); err != nil {
		m.mu.Unlock()
		return nil, err
	}
	var c *C.struct_rdma_cm_id
	if rc, err := C.rdma_create_id(m.channel, &c, nil, space); rc != 0 {
		m.users++
		m.leaveAndUnlock()
		return nil, stepError("create a connection ID", err)
	}
	defer m.mu.Unlock()
	return m.adopt(c), nil
}

func (m *manager) adopt(c *C.struct_rdma_cm_id) *cmID {
	id := &cmID{c: c, steps: make(chan cmEvent, 2), over: make(chan struct{})}
	m.ids[c] = id
	m.users++
	return id
}

func (m *manager) open() error {
	if m.channel != nil {
		return nil
	}
	channel, err := C.rdma_create_event_channel()
	if channel == nil {
		if err := eachDevice(func(*C.struct_ibv_device) {}); err != nil {
			return err
		}
		if err := checkHost("/"); err != nil {
			return err
		}
		if errors.Is(err, syscall.EPERM) {
			return noDevice("can be opened: /dev/infiniband/rdma_cm: %v: give a container --device /dev/infiniband", err)
		}
		return stepError("open /dev/infiniband/rdma_cm", err)
	}
	events, err := newEventFile(int(channel.fd), "connection manager")
	if err != nil {
		C.rdma_destroy_event_channel(channel)
		return err
	}
	m.channel, m.events = channel, events
	go func() {
		defer C.rdma_destroy_event_channel(channel)
		defer events.close()
		_ = events.serve(func(uintptr) bool {
			for m.dispatch(channel) {
			}
			return false
		})
	}()
	return nil
}

func (m *manager) leaveAndUnlock() {
	if m.users--; m.users == 0 {
		m.events.interrupt()
		m.channel, m.events = nil, nil
	}
	m.mu.Unlock()
}

// dispatch handles one event, and reports whether there may be more.
func (m *manager) dispatch(channel *C.struct_rdma_event_channel) bool {
	var raw C.struct_xr_cm_event
	m.mu.Lock()
	if err := errnoOf(C.xr_get_cm_event(channel, &raw)); err != nil {
		m.mu.Unlock()
		return errors.Is(err, syscall.EINTR)
	}
	// The depths come as this side should use them, so they are crossed over.
	e := cmEvent{kind: int(raw.kind), status: int(raw.status), peer: verbs.ConnParam{
		ResponderResources: int(raw.initiator_depth),
		InitiatorDepth:     int(raw.responder_resources),
		RNRRetry:           int(raw.rnr_retry),
	}}
	if raw.length > 0 {
		e.peer.PrivateData = C.GoBytes(unsafe.Pointer(&raw.data), C.int(raw.length))
	}
	if e.kind == C.RDMA_CM_EVENT_CONNECT_REQUEST {
		id, listener := m.adopt(raw.id), m.ids[raw.listener]
		err := id.attach()
		m.mu.Unlock()
		if listener == nil || err == nil && id.dev == nil {
			id.reject()
		} else {
			listener.onRequest(id, e, err)
		}
		return true
	}
	var end error
	id := m.ids[raw.id]
	if id != nil {
		end = id.handle(e)
	}
	m.mu.Unlock()
	if end != nil {
		id.end(end)
	}
	return true
}

// handle passes on a step of set-up, or returns the error that ends the ID.
func (id *cmID) handle(e cmEvent) error {
	if err := id.attach(); err != nil {
		return err
	}
	switch e.kind {
	case C.RDMA_CM_EVENT_ADDR_RESOLVED, C.RDMA_CM_EVENT_ROUTE_RESOLVED, C.RDMA_CM_EVENT_ESTABLISHED:
		if id.dev == nil {
			return syscall.ENODEV
		}
		select {
		case id.steps <- e:
		default:
		}
		return nil
	case C.RDMA_CM_EVENT_ADDR_ERROR, C.RDMA_CM_EVENT_ROUTE_ERROR:
		return statusError(e.status)
	case C.RDMA_CM_EVENT_UNREACHABLE:
		return fmt.Errorf("ibv: the peer's connection manager does not answer: %w", statusError(e.status))
	case C.RDMA_CM_EVENT_CONNECT_ERROR:
		return stepError("connect", statusError(e.status))
	case C.RDMA_CM_EVENT_REJECTED:
		return rejection(&id.dev.traits, e.status)
	case C.RDMA_CM_EVENT_DISCONNECTED:
		return verbs.ErrDisconnected
	case C.RDMA_CM_EVENT_ADDR_CHANGE:
		return errAddrChange
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		if id.dev == nil {
			return removedError("the device")
		}
		if w := cm.watches[id.dev.context]; w != nil {
			w.announced = true
			w.timer.Reset(removalInterval / 10)
		}
		return removedError(id.dev.name)
	}
	return nil
}

func statusError(status int) error {
	if status < 0 {
		return syscall.Errno(-status)
	}
	return fmt.Errorf("status %d", status)
}

// Reasons in an InfiniBand REJ.
const (
	rejInvalidServiceID = 8
	rejInvalidMTU       = 26
	rejConsumer         = 28
)

func rejection(t *traits, status int) error {
	switch {
	case t.siw && status == -int(syscall.ECONNREFUSED), !t.iwarp && status == rejInvalidServiceID:
		return verbs.ErrRefused
	case t.siw, !t.iwarp && status == rejConsumer:
		return verbs.ErrRejected
	case !t.iwarp && status == rejInvalidMTU:
		return fmt.Errorf("%w: %w for its link: give both interfaces the same MTU", verbs.ErrRejected, verbs.ErrMTU)
	case t.iwarp: // drivers differ on which status stands for which
		return fmt.Errorf("%w, or %w", verbs.ErrRefused, verbs.ErrRejected)
	}
	return fmt.Errorf("%w, for reason %d", verbs.ErrRejected, status)
}

// attach takes a share of the device, if librdmacm has bound the ID to one.
// It never binds one to a device whose node GUID is 0. cm.mu is held.
func (id *cmID) attach() (err error) {
	if id.dev != nil || id.c.verbs == nil {
		return nil
	}
	d := cm.devices[id.c.verbs]
	if d == nil {
		if d, err = openDevice(id.c.verbs); err != nil {
			return err
		}
		cm.devices[d.context] = d
		cm.watchRemoval(d)
	}
	d.ids++
	id.dev = d
	return nil
}

// end notes the first reason why the ID is of no more use, and tells its owner.
func (id *cmID) end(cause error) {
	cm.mu.Lock()
	if id.ended != nil {
		cm.mu.Unlock()
		return
	}
	id.ended = cause
	close(id.over)
	onEnd := id.onEnd
	cm.mu.Unlock()
	if onEnd != nil {
		onEnd(cause)
	}
}

// notify sets the function that end calls, and calls it if the ID has ended.
func (id *cmID) notify(onEnd func(error)) {
	cm.mu.Lock()
	id.onEnd = onEnd
	cause := id.ended
	cm.mu.Unlock()
	if cause != nil {
		onEnd(cause)
	}
}

// endAll ends the IDs that are bound to a device.
func (m *manager) endAll(context *C.struct_ibv_context, cause error) {
	var list []*cmID
	m.mu.Lock()
	for _, id := range m.ids {
		if id.dev != nil && id.dev.context == context {
			list = append(list, id)
		}
	}
	m.mu.Unlock()
	for _, id := range list {
		id.end(cause)
	}
}

// await waits for the next step of address or route resolution.
func (id *cmID) await(ctx context.Context) error {
	select {
	case <-id.steps:
		return nil
	case <-id.over:
		return id.ended
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// bind gives the ID a local address, and with it a device unless it is a wildcard.
func (id *cmID) bind(addr netip.AddrPort) error {
	sa, err := sockaddr(addr)
	if err != nil {
		return err
	}
	cm.mu.Lock()
	defer cm.mu.Unlock()
	rc, err := C.rdma_bind_addr(id.c, sa)
	switch {
	case rc == 0 && (id.c.verbs != nil || addr.Addr().IsUnspecified()):
		return id.attach()
	case rc == 0, errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.EADDRNOTAVAIL):
		return noDevice("has the address %v: `rdma link` lists the interfaces that have one", addr.Addr())
	}
	return stepError("bind "+addr.String(), err)
}

func setOption[T uint8 | int32](id *cmID, name C.int, value T) error {
	if rc, err := C.rdma_set_option(id.c, C.RDMA_OPTION_ID, name, unsafe.Pointer(&value), C.size_t(unsafe.Sizeof(value))); rc != 0 {
		return err
	}
	return nil
}

// reject refuses a connection request and destroys its ID.
func (id *cmID) reject() {
	C.rdma_reject(id.c, nil, 0)
	id.destroy()
}

// destroy frees the ID. Whatever was made on its device must have been freed.
func (id *cmID) destroy() {
	cm.mu.Lock()
	delete(cm.ids, id.c)
	// librdmacm may close the context with its last ID, so this must stop first.
	if d := id.dev; d != nil {
		if d.ids--; d.ids == 0 {
			delete(cm.devices, d.context)
			d.events.close()
		}
	}
	cm.destroying++
	cm.mu.Unlock()

	C.rdma_destroy_id(id.c)

	cm.mu.Lock()
	cm.destroying--
	cm.leaveAndUnlock()
}
