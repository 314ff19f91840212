package roce

import "time"

// RoCE has no flow control: what does not fit the receiver's socket is lost.
// A requester therefore keeps no more PSNs in flight than a socket like its own
// holds, and fewer after a loss.
const (
	minWindow   = 2
	firstWindow = 64
	maxWindow   = 256

	// windowStep is what the window gains in a round trip once a loss has shown
	// its limit. It is more than TCP's, since a loss costs only one round trip.
	windowStep = 4
)

// A window is a requester's congestion window, in PSNs.
type window struct {
	capacity int // what the socket holds
	size     int
	credit   int    // PSNs answered since size last grew
	lossy    bool   // there has been a loss
	recovery uint32 // losses before this PSN belong to the last one
	bulk     bool   // counted in nic.bulk
}

func (q *qp) initWindow() {
	// The kernel charges a lone packet about twice its size, but a run that
	// loopback carries in one piece little more than its size. It may keep a
	// quarter of the buffer charged after the packets have been read.
	cost := 2*q.Attr.MTU + 512
	if q.peer.IsLoopback() && !q.cfg.NoGSO && q.nic.socket.Segments() {
		cost = q.Attr.MTU + 768
	}
	q.req.window = window{capacity: q.nic.socket.ReceiveBuffer() / 4 * 3 / cost, size: firstWindow}
}

// windowSize is the number of PSNs that may be in flight. Bulk transfers share
// the socket evenly.
func (q *qp) windowSize() int {
	w := &q.req.window
	share := w.capacity
	if n := q.nic.bulk.Load(); n > 1 {
		share /= int(n)
	}
	return max(minWindow, min(w.size, share))
}

func (q *qp) setBulk(bulk bool) {
	if w := &q.req.window; bulk != w.bulk {
		if w.bulk = bulk; bulk {
			q.nic.bulk.Add(1)
		} else {
			q.nic.bulk.Add(-1)
		}
	}
}

func (w *window) grow(answered int) {
	if !w.lossy {
		w.size = min(w.size+answered, maxWindow)
	} else if w.credit += answered; w.credit >= w.size {
		w.size, w.credit = min(w.size+windowStep, maxWindow), 0
	}
}

// shrink answers the loss of psn, when the window in use was size.
func (w *window) shrink(psn, fresh uint32, size int) {
	if !w.lossy || w.recovery-psn-1 >= maxWindow {
		w.size, w.credit = max(size*2/3, minWindow), 0
		w.lossy, w.recovery = true, fresh
	}
}

const (
	// minTimeout is the shortest wait for an answer. Timers are no finer.
	minTimeout = time.Millisecond

	// maxBackoff is the longest, in units of Config.ACKTimeout.
	maxBackoff = 16
)

// An rttEstimator times one packet at a time, as in RFC 6298. A probe does not
// spoil the sample, or a peer that had slowed down would be probed for ever.
type rttEstimator struct {
	mean, deviation, least time.Duration
	measured               bool

	end  uint32        // the PSN after the timed one
	sent time.Duration // 0 if none is being timed
}

func (e *rttEstimator) start(end uint32, now time.Duration) {
	if e.sent == 0 {
		e.end, e.sent = end, now
	}
}

func (e *rttEstimator) cancel() { e.sent = 0 }

func (e *rttEstimator) answered(oldest uint32, now time.Duration) {
	if e.sent == 0 || before(oldest, e.end) {
		return
	}
	sample := max(now-e.sent, 0)
	e.sent = 0
	if !e.measured {
		e.mean, e.deviation, e.least, e.measured = sample, sample/2, sample, true
		return
	}
	e.deviation += ((sample - e.mean).Abs() - e.deviation) / 4
	e.mean += (sample - e.mean) / 8
	e.least = min(e.least, sample)
}

// timeout is how long to wait for progress before the next probe.
func (q *qp) timeout() time.Duration {
	r := &q.req
	t, limit := q.cfg.ACKTimeout, maxBackoff*q.cfg.ACKTimeout
	if r.rtt.measured {
		t = r.rtt.mean + max(4*r.rtt.deviation, minTimeout)
	}
	for i := 0; i < r.backoff && t < limit; i++ {
		t *= 2
	}
	return min(t, limit)
}

// Nothing acknowledges a Read response. This package asks for no more at once
// than it can hold, but other requesters ask for megabytes. Their responses
// leave at a rate, which halves when they ask for something again.
const (
	pacerTick  = time.Millisecond
	minQuota   = 4
	maxQuota   = 4096
	quotaEvery = 64 // packets sent for each one that the quota gains
)

type pacer struct {
	quota  int // packets in a tick
	used   int // of this tick's quota
	credit int
	tick   time.Duration // when this one began
	slowed time.Duration
	alarm  alarm
}

// allowance returns how many packets may leave now. At 0 the alarm is set.
func (p *pacer) allowance(now time.Duration) int {
	if now-p.tick >= pacerTick {
		p.tick, p.used = now, 0
	}
	if p.used >= p.quota {
		p.alarm.set(now, p.tick+pacerTick-now)
		return 0
	}
	return p.quota - p.used
}

func (p *pacer) spend(n int) {
	p.used += n
	p.credit += n
	p.quota, p.credit = min(p.quota+p.credit/quotaEvery, maxQuota), p.credit%quotaEvery
}

// slow answers a repeated Read. One loss repeats all that were in flight.
func (p *pacer) slow(now time.Duration) {
	if now-p.slowed >= 10*pacerTick {
		p.quota, p.slowed = max(p.quota/2, minQuota), now
	}
}

func (q *qp) onPacer() {
	q.Mu.Lock()
	defer q.Mu.Unlock()
	if q.resp.pacer.alarm.due(q.nic.now()) {
		q.Wake()
		q.Kick()
	}
}
