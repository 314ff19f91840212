package roce

import "time"

const (
	// minTimeout is the shortest wait for an answer. Timers are no finer.
	minTimeout = time.Millisecond

	// maxBackoff is the longest, in units of Config.ACKTimeout.
	maxBackoff = 16

	// turnTime is how long a busy host may take over one connection's packets.
	turnTime = 400 * time.Microsecond
)

// An rttEstimator times a few packets in each round trip, and keeps the mean
// and the deviation of RFC 6298, section 2.
type rttEstimator struct {
	mean, deviation time.Duration // 0 before the first sample

	timings [4]timing // the first n are in use, oldest first
	n       int
}

// A timing is a packet whose answer is awaited.
type timing struct {
	end    uint32 // the PSN after it
	sent   time.Duration
	idle   bool // nothing was in flight before its burst
	probed bool // a probe has been sent since, and the answer may be to that
}

// start times the packet before end, unless one was timed just now.
func (e *rttEstimator) start(end uint32, now time.Duration, idle bool) {
	if e.n == 0 || (e.n < len(e.timings) && now-e.timings[e.n-1].sent > max(e.mean/4, minPacedRTT)) {
		e.timings[e.n] = timing{end: end, sent: now, idle: idle}
		e.n++
	}
}

// cancel drops the timings, whose packets wait behind one that is sent again.
func (e *rttEstimator) cancel() { e.n = 0 }

// probed notes that a probe was sent. The timings still count towards the
// timeout, or a peer that had slowed down would be probed for ever.
func (e *rttEstimator) probed() {
	for i := range e.n {
		e.timings[i].probed = true
	}
}

// answered ends the timings of the PSNs before oldest, and tells c what it learns.
func (e *rttEstimator) answered(oldest uint32, now time.Duration, c *controller) {
	done := 0
	for done < e.n && !before(oldest, e.timings[done].end) {
		done++
	}
	if done == 0 {
		return
	}
	t := e.timings[done-1]
	e.n = copy(e.timings[:], e.timings[done:e.n])
	sample, first := max(now-t.sent, 1), e.mean == 0
	switch {
	case !t.probed:
		first = c.smoothed == 0
		c.measured(sample, now, t.idle)
	case !first:
		// If the packet was lost, the sample includes the timeout. The bound
		// keeps each timeout from making the next one longer.
		sample = min(sample, 2*e.mean+minTimeout)
	}
	if first {
		e.mean, e.deviation = sample, sample/2
		return
	}
	e.deviation += ((sample - e.mean).Abs() - e.deviation) / 4
	e.mean += (sample - e.mean) / 8
}

// leastTimeout is minTimeout on a path that loses packets, and up to eight times
// that on one which has long lost none. On a busy connection the timer rings once
// for each timeout, and waking a thread every millisecond costs a tenth of the rate.
func (c *controller) leastTimeout() time.Duration {
	const cleanRun = 8192 // packets
	return minTimeout * time.Duration(min(1+c.sinceLoss/cleanRun, 8))
}

// timeout is how long to wait for progress before the next probe.
//
// A connection's own round trips say nothing of a crowd that has only just become
// busy. The packets of all the connections that wait on one socket stand in the same
// queues, so each allows time for the others. Without that, they would all
// probe, and their probes would lengthen those queues.
func (q *qp) timeout() time.Duration {
	r := &q.req
	t, limit := q.cfg.ACKTimeout, maxBackoff*q.cfg.ACKTimeout
	if r.rtt.mean != 0 {
		t = r.rtt.mean + max(4*r.rtt.deviation, r.rtt.mean/2, r.control.leastTimeout())
	}
	t = max(t, time.Duration(q.nic.waiting.Load())*turnTime)
	for i := 0; i < r.backoff && t < limit; i++ {
		t *= 2
	}
	return min(t, limit)
}
