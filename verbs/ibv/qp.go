//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

type state uint8

const (
	stateInit state = iota
	stateConnecting
	stateReady
)

// A qp is a device's queue pair behind queues of its own, which hold the
// handlers, the requests that wait for a Flush, and those that are emulated.
//
// Its group's poller gives it turns, in which the handlers run. After an error a
// goroutine of its own destroys the device's queue pair and then flushes the requests
// itself. That needs nothing of the peer, and nothing of a device that may have gone.
type qp struct {
	provider  *Provider
	id        *cmID
	dev       *device
	passive   bool
	windows   bool
	datagrams *datagrams // nil on a connected queue pair

	// Set by start, and freed by teardown.
	c       *C.struct_ibv_qp
	asked   C.struct_ibv_qp_cap // the sizes with which c was made
	noKeys  bool
	domain  *domain
	pool    pool
	group   *group
	member  uint64 // the queue pair's number in its group
	entries int    // of the group's completion queue that are kept for it

	port        *port
	portAtStart tally

	connected chan struct{} // closed on entering stateReady
	received  chan struct{} // closed by the first Receive to complete
	done      chan struct{} // closed once err is set
	exited    chan struct{} // closed when the last handler has run

	mu           sync.Mutex
	changed      sync.Cond // for the waits in finish, teardown and MR.Close
	info         verbs.Info
	started      bool
	state        state
	canRead      bool
	handshake    chan struct{} // closed once shakeHands has stopped using the device
	err          error
	flushedEarly error // a flush during the handshake, kept until the handshake ends
	dead         bool  // the device has let go of every buffer
	closed       bool
	busy         int // calls that use the device without holding mu

	sq    sendQueue
	rq    recvQueue
	mrs   mrTable
	trash trash
	turn  turn
}

// lastCQ starts far above the numbers that the software providers use.
var lastCQ atomic.Uint32

const firstCQ = 1 << 30

// newQP takes over id. The caller goes on with start.
func (p *Provider) newQP(id *cmID) *qp {
	q := &qp{
		provider: p, id: id, dev: id.dev,
		connected: make(chan struct{}), received: make(chan struct{}),
		done: make(chan struct{}), exited: make(chan struct{}),
	}
	q.changed.L = &q.mu
	q.trash.run = q.sweepInBackground
	q.turn.apart = func() { q.takeTurn() }
	cq := firstCQ + lastCQ.Add(2)
	q.info = verbs.Info{Provider: p, LocalAddr: id.localAddr(), RemoteAddr: id.remoteAddr(), SendCQ: cq - 1, RecvCQ: cq}
	q.windows, q.info.Note = q.dev.useWindows(p.mode)
	q.info.Note = q.dev.withDepthNote(q.info.Note)
	q.info.Registration = registrationName(q.windows)
	return q
}

// start makes the device's queues, or frees the ID.
func (q *qp) start(cfg verbs.QPConfig) error {
	readMemlockLimit()
	heap.addUser(1)
	if err := q.create(cfg); err != nil {
		q.destroyQueues()
		q.leaveDevice()
		heap.addUser(-1)
		return err
	}
	q.port = q.dev.port(q.id.c.port_num)
	q.portAtStart = q.port.count()
	q.dev.setQP(q.c.qp_num, q)
	q.mu.Lock()
	q.started = true
	if q.err != nil { // The group has failed meanwhile.
		go q.finish()
	}
	q.mu.Unlock()
	q.id.notify(q.Disconnect)
	return nil
}

// Info implements verbs.QP.
func (q *qp) Info() verbs.Info {
	now := q.port.count()
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err == nil {
		q.info.PortErrors = max(q.info.PortErrors, now.errors-q.portAtStart.errors)
		q.info.PortCongestion = max(q.info.PortCongestion, now.congestion-q.portAtStart.congestion)
	}
	return q.info
}

// Done implements verbs.QP.
func (q *qp) Done() <-chan struct{} { return q.done }

// Err implements verbs.QP.
func (q *qp) Err() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.err
}

// Disconnect implements verbs.QP.
func (q *qp) Disconnect(cause error) {
	if cause == nil {
		cause = net.ErrClosed
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.fail(cause)
}

func (q *qp) fail(cause error) {
	if q.err == nil {
		q.err = cause
		close(q.done)
		q.changed.Broadcast()
		if q.started {
			go q.finish()
		}
	}
}

// Close implements verbs.QP.
func (q *qp) Close() error {
	q.mu.Lock()
	q.closed = true
	q.fail(net.ErrClosed)
	q.wake()
	q.mu.Unlock()
	<-q.exited
	return nil
}

// unlocked calls f without mu. Teardown waits for it.
func (q *qp) unlocked(f func()) {
	q.busy++
	q.mu.Unlock()
	f()
	q.mu.Lock()
	q.busy--
	q.changed.Broadcast()
}

// teardown takes the connection, every key and every buffer away from the
// device, and lets go of it. mu is held.
func (q *qp) teardown() {
	for q.busy > 0 {
		q.changed.Wait()
	}
	handshake := q.handshake
	var stuck bool
	q.unlocked(func() {
		stuck = !q.awaitHandshake(handshake)
		q.hangUp(handshake != nil && !stuck)
		q.group.drain() // What has completed stands.
		q.stopReaping()
	})
	q.revokeKeys()
	if !stuck {
		q.unlocked(q.destroyQueues)
	}
	q.releaseBuffers()
	for q.busy > 0 {
		q.changed.Wait()
	}
	q.sweep()
	q.unlocked(q.pool.close)
	q.dead = true
	q.changed.Broadcast()

	if stuck {
		// The queue pair never opened, is in its error state and has no registered
		// buffer, so it can wait for the handshake without anyone waiting for it.
		go func() {
			<-handshake
			q.destroyQueues()
			q.leaveDevice()
		}()
	} else {
		q.unlocked(q.leaveDevice)
	}
	q.unlocked(func() { heap.addUser(-1) })
}

// awaitHandshake waits for shakeHands, unless that is waiting for the peer.
func (q *qp) awaitHandshake(handshake <-chan struct{}) (over bool) {
	if handshake == nil {
		return true
	}
	var patience <-chan time.Time
	if q.dev.iwarp && !q.passive {
		patience = time.After(connectPatience)
	}
	select {
	case <-handshake:
		return true
	case <-patience:
		return false
	}
}

const connectPatience = 500 * time.Millisecond

// hangUp stops the device's queue pair, and tells the peer if it knows of it.
func (q *qp) hangUp(tell bool) {
	if tell {
		C.rdma_disconnect(q.id.c)
	}
	q.stopDevice()
}

// stopDevice moves the device's queue pair to its error state, in which it runs
// no more requests.
func (q *qp) stopDevice() {
	if q.c != nil {
		C.ibv_modify_qp(q.c, &C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, C.IBV_QP_STATE)
	}
}

// postFailed handles the driver's refusal of a post. Once the peer has hung up,
// cxgb4 refuses with EINVAL and siw with ENOTCONN, where the verbs would have
// them flush. That can come before any event tells of the hang-up.
func (q *qp) postFailed(step string, err error) {
	var attr C.struct_ibv_qp_attr
	switch {
	case q.err != nil:
	case !q.dev.iwarp || q.state == stateInit,
		C.ibv_query_qp(q.c, &attr, C.IBV_QP_STATE, new(C.struct_ibv_qp_init_attr)) != 0,
		attr.qp_state == C.IBV_QPS_RTS:
		q.fail(stepError(step, err))
	case q.state == stateConnecting:
		q.flushedEarly = verbs.ErrDisconnected // the connection manager's event may say more
	default:
		q.fail(verbs.ErrDisconnected)
	}
}

func (q *qp) leaveDevice() {
	if q.domain != nil {
		q.dev.leaveDomain(q.domain)
	}
	if q.passive && q.handshake == nil {
		q.id.reject()
	} else {
		q.id.destroy()
	}
}
