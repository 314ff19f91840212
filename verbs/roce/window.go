package roce

import (
	"sync/atomic"
	"time"
)

// The congestion window is not the only limit on a requester. RoCE has no flow
// control, and what does not fit the receiver's socket is lost. So a requester
// also keeps no more PSNs in flight than a socket like its own holds.
const (
	firstWindow = 16

	// Loopback has no queue but the socket, so its window starts here and never
	// shrinks below. What looks like congestion there is mostly a busy host.
	loopbackWindow = 64

	// Packets on the wire take no room in a socket. So the limit, which is at
	// most shortPathWindow, counts once for each socketTime of the round trip.
	// On loopback there is no wire, and a long round trip means a full socket.
	shortPathWindow = 256
	socketTime      = time.Millisecond
	maxWindow       = 8192
)

func (q *qp) initWindow() {
	r := &q.req
	// The kernel charges a lone packet about twice its size, but a run that
	// loopback carries in one piece little more than its size. It may keep a
	// quarter of the buffer charged after the packets have been read.
	cost := 2*q.Attr.MTU + 512
	r.control.window, r.control.floor = firstWindow, minWindow
	if q.peer.IsLoopback() {
		r.control.window, r.control.floor = loopbackWindow, loopbackWindow
		if !q.cfg.NoGSO && q.nic.socket.Segments() {
			cost = q.Attr.MTU + 768
		}
	}
	r.socketRoom = q.nic.socket.ReceiveBuffer() / 4 * 3 / cost
	r.limit = q.windowLimit()
}

// windowLimit returns the most PSNs that the receiver's socket allows in flight.
// Bulk transfers share the socket evenly.
func (q *qp) windowLimit() int {
	r := &q.req
	limit := r.socketRoom
	if n := q.nic.bulk.Load(); n > 1 {
		limit /= int(n)
	}
	limit = max(min(limit, shortPathWindow), 2)
	if rtt := r.control.least; rtt > socketTime && !q.peer.IsLoopback() {
		return int(min(time.Duration(limit)*rtt/socketTime, maxWindow))
	}
	return limit
}

// window returns how many PSNs may be in flight.
func (r *requester) window() int { return min(r.control.packets(), r.limit) }

// inUse returns the window that a loss or a mark is blamed on. Cutting the part
// that was not being used would slow nothing down.
func (r *requester) inUse() float64 {
	return min(float64(r.limit), max(float64(r.used), r.control.window/2))
}

// setBulk notes whether the queue pair is among those that share the socket.
func (q *qp) setBulk(bulk bool) { count(&q.nic.bulk, &q.req.bulk, bulk) }

// count puts a queue pair into one of its NIC's totals, or takes it out. counted
// says whether it is in.
func count(total *atomic.Int32, counted *bool, want bool) {
	switch {
	case want == *counted:
		return
	case want:
		total.Add(1)
	default:
		total.Add(-1)
	}
	*counted = want
}
