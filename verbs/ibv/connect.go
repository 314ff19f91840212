//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/dial"
)

const (
	resolveTimeoutMS = 5000
	maxReadDepth     = 128 // the field has 8 bits, and 255 is special
	retryCount       = 7
	rnrTimer         = 12 // 0.64 ms; the connection manager leaves it at 655 ms

	// An iWARP responder must not send before the initiator has (RFC 5044, section 7.1.2).
	// siw does not hold its responder back, yet its initiator fails the connection if it
	// finds data behind the MPA reply. So the provider holds back for it, and for no longer
	// than maxHold: the initiator may be waiting to be spoken to.
	maxHold = time.Second
)

type system struct {
	groups atomic.Uint32 // for taking completion vectors in turn
}

func (p *Provider) resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	list, err := lookup(ctx, addr)
	if err != nil {
		return nil, err
	}
	return dial.Each(ctx, list, func(ctx context.Context, to netip.AddrPort) (verbs.QP, error) {
		id, err := p.routedID(ctx, to)
		if err != nil {
			return nil, err
		}
		q := p.newQP(id)
		q.info.RemoteAddr = to // which has the zone, whatever the kernel reports
		if err := q.start(cfg); err != nil {
			return nil, err
		}
		return q, nil
	}, ErrNoDevice)
}

// routedID returns a connection ID that has a route to the address.
func (p *Provider) routedID(ctx context.Context, to netip.AddrPort) (*cmID, error) {
	for try := 1; ; try++ {
		id, err := cm.newID(C.RDMA_PS_TCP)
		if err != nil {
			return nil, err
		}
		if err := p.findRoute(ctx, id, to); err != nil {
			id.destroy()
			return nil, err
		}
		// siw dials from the connection manager's port, which knows nothing of TCP's.
		if !id.dev.siw || try == portAttempts || !takenInTCP(id.localAddr()) {
			return id, nil
		}
		id.destroy()
	}
}

// eachAddress tries the addresses of addr until one works. Of their errors it
// prefers one that is not ErrNoDevice.
func eachAddress[T any](ctx context.Context, addr string, try func(netip.AddrPort) (T, error)) (result T, err error) {
	if ctx.Err() != nil {
		return result, context.Cause(ctx)
	}
	list, err := lookup(ctx, addr)
	for _, a := range list {
		r, e := try(a)
		if e == nil {
			return r, nil
		}
		if err == nil || errors.Is(err, ErrNoDevice) {
			err = e
		}
	}
	return result, err
}

func (p *Provider) findRoute(ctx context.Context, id *cmID, to netip.AddrPort) error {
	// The kernel would take any device for these, and then fail to connect.
	if to.Addr().IsLoopback() || to.Addr().IsUnspecified() {
		return noDevice("reaches %v: use the address of the device's interface", to.Addr())
	}
	if source := p.cfg.Source.Unmap(); source.IsValid() {
		if source.Is4() != to.Addr().Is4() {
			return noDevice("reaches %v from %v: their IP versions differ", to.Addr(), source)
		}
		if err := id.bind(netip.AddrPortFrom(source, 0)); err != nil {
			return err
		}
	}
	if err := p.setTrafficClass(id); err != nil {
		return err
	}
	sa, err := sockaddr(to)
	if err != nil {
		return err
	}
	rc, err := C.rdma_resolve_addr(id.c, nil, sa, resolveTimeoutMS)
	if rc == 0 {
		err = id.await(ctx)
	}
	var errno syscall.Errno
	switch {
	case err == nil:
	case ctx.Err() != nil, !errors.As(err, &errno):
		return stepError(fmt.Sprint("find the link address of ", to.Addr()), err)
	case errno == syscall.ETIMEDOUT, errno == syscall.EHOSTUNREACH:
		return fmt.Errorf("ibv: no answer from %v: check the address, and that ping reaches it: %w", to.Addr(), err)
	default:
		return fmt.Errorf("%w (find the link address of %v: %w)",
			noDevice("reaches %v: compare `ip route get %[1]v` with `rdma link`", to.Addr()), to.Addr(), err)
	}
	if rc, err = C.rdma_resolve_route(id.c, resolveTimeoutMS); rc == 0 {
		err = id.await(ctx)
	}
	if err != nil {
		return stepError(fmt.Sprintf("find a path to %v over %s", to.Addr(), id.dev.name), err)
	}
	return nil
}

func (p *Provider) setTrafficClass(id *cmID) error {
	if p.cfg.TrafficClass != 0 {
		if err := setOption(id, C.RDMA_OPTION_ID_TOS, p.cfg.TrafficClass); err != nil {
			return stepError("set the traffic class", err)
		}
	}
	return nil
}

// maxPrivateData is what the handshake has room for.
func (q *qp) maxPrivateData() int {
	switch {
	case q.dev.iwarp:
		return math.MaxUint8
	case q.passive:
		return 196
	}
	return 56
}

// Connect implements verbs.QP.
func (q *qp) Connect(ctx context.Context, param verbs.ConnParam) error {
	q.mu.Lock()
	switch {
	case q.err != nil:
		defer q.mu.Unlock()
		return q.err
	case q.state != stateInit:
		q.mu.Unlock()
		return invalid("Connect was called before")
	}
	q.state = stateConnecting
	c := q.connParam(param)
	if limit := q.maxPrivateData(); len(param.PrivateData) > limit {
		q.fail(invalid("%d bytes of private data, and the limit is %d", len(param.PrivateData), limit))
	} else if ctx.Err() != nil {
		q.fail(context.Cause(ctx))
	} else {
		q.handshake = make(chan struct{})
		go q.shakeHands(c, append([]byte(nil), param.PrivateData...))
	}
	q.mu.Unlock()

	select {
	case <-q.connected:
	case <-q.done:
	case <-ctx.Done():
		q.Disconnect(&verbs.OpError{Provider: "ibv", Op: "connect", Addr: q.Info().RemoteAddr.String(), Err: context.Cause(ctx)})
		return q.Err()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.state == stateReady {
		return nil // even if the peer has hung up since
	}
	return q.err
}

// readDepth returns the most that can be asked of a device that reports limit.
// librdmacm keeps only the low 8 bits of that, and refuses to connect with more.
func readDepth(limit C.int) int { return min(int(uint8(limit)), maxReadDepth) }

// withDepthNote adds to note if those 8 bits leave the device no Reads.
func (t *traits) withDepthNote(note string) string {
	for _, limit := range []C.int{t.attr.max_qp_rd_atom, t.attr.max_qp_init_rd_atom} {
		if limit > 0 && readDepth(limit) == 0 {
			return strings.TrimPrefix(fmt.Sprintf("%s; librdmacm takes the Read depth of %s, %d, for 0, so RDMA Reads cannot be used", note, t.name, limit), "; ")
		}
	}
	return note
}

// connParam lowers what the user asks for to what the device and the peer have.
func (q *qp) connParam(param verbs.ConnParam) C.struct_rdma_conn_param {
	serve := min(max(param.ResponderResources, 0), readDepth(q.dev.attr.max_qp_rd_atom))
	issue := min(max(param.InitiatorDepth, 0), readDepth(q.dev.attr.max_qp_init_rd_atom))
	if q.passive {
		serve, issue = min(serve, q.info.Peer.InitiatorDepth), min(issue, q.info.Peer.ResponderResources)
	}
	q.canRead = issue > 0
	return C.struct_rdma_conn_param{
		private_data_len:    C.uint8_t(len(param.PrivateData)),
		responder_resources: C.uint8_t(serve),
		initiator_depth:     C.uint8_t(issue),
		retry_count:         retryCount,
		rnr_retry_count:     C.uint8_t(min(max(param.RNRRetry, 0), 7)),
	}
}

// shakeHands has a goroutine to itself because siw makes its TCP connection
// inside rdma_connect, which no context can interrupt.
func (q *qp) shakeHands(param C.struct_rdma_conn_param, data []byte) {
	defer close(q.handshake)
	e, err := q.exchange(param, data)
	mtu := 0
	if err == nil && !q.dev.iwarp {
		attr := C.struct_ibv_qp_attr{min_rnr_timer: rnrTimer}
		C.ibv_modify_qp(q.c, &attr, C.IBV_QP_MIN_RNR_TIMER) // where this fails, retries are only slower
		if C.ibv_query_qp(q.c, &attr, C.IBV_QP_PATH_MTU, new(C.struct_ibv_qp_init_attr)) == 0 {
			mtu = 128 << attr.path_mtu
		}
	}

	q.mu.Lock()
	defer q.mu.Unlock()
	if err != nil {
		q.fail(err)
		return
	}
	if !q.passive {
		q.info.Peer = q.dev.accepted(e)
		q.canRead = q.canRead && q.info.Peer.ResponderResources > 0
	} else if q.dev.siw {
		q.sq.holdUntil = time.Now().Add(maxHold)
	}
	q.info.MTU = mtu
	q.state = stateReady
	close(q.connected)
	if q.flushedEarly != nil {
		q.fail(q.flushedEarly)
	}
	q.wake() // for what handlers have posted meanwhile
}

// exchange connects or accepts, and returns the event that opens the connection.
func (q *qp) exchange(param C.struct_rdma_conn_param, data []byte) (cmEvent, error) {
	id := q.id
	if t := q.provider.cfg.ACKTimeout; t > 0 && !q.dev.iwarp {
		if err := setOption(id, C.RDMA_OPTION_ID_ACK_TIMEOUT, ackExponent(t)); err != nil {
			return cmEvent{}, stepError("set the ACK timeout", err)
		}
	}
	step, passive := "connect", C.int(0)
	if q.passive {
		step, passive = "accept", 1
	}
	switch err := errnoOf(C.xr_connect(id.c, passive, param, unsafe.Pointer(unsafe.SliceData(data)))); {
	case errors.Is(err, syscall.ECONNREFUSED):
		return cmEvent{}, verbs.ErrRefused
	case err != nil:
		return cmEvent{}, stepError(step, err)
	}
	// Until an iWARP dial has its answer, the kernel blocks both rdma_disconnect
	// and rdma_destroy_id. So that answer is waited for here, even after an
	// error, where teardown can leave the wait behind.
	giveUp, cause := q.done, q.Err
	if q.dev.iwarp && !q.passive {
		giveUp, cause = id.over, func() error { return id.ended }
	}
	for received := q.received; ; {
		select {
		case e := <-id.steps:
			return e, nil
		case <-received:
			// Data has overtaken the handshake's last message, which may be lost.
			received = nil
			if q.passive && !q.dev.iwarp {
				C.rdma_notify(id.c, C.IBV_EVENT_COMM_EST)
			}
		case <-giveUp:
			select {
			case e := <-id.steps:
				return e, nil
			default:
				return cmEvent{}, cause()
			}
		}
	}
}

// ackExponent returns the least n for which 4.096 µs << n is at least t. It is
// never 0, which stands for no timeout.
func ackExponent(t time.Duration) (n uint8) {
	for n = 1; ackTimeoutUnit<<n < t; n++ {
	}
	return n
}
