package congestion

import "time"

// MinTimeout is the shortest wait for an answer. Timers are no finer.
const MinTimeout = time.Millisecond

// An RTT times a few packets in each round trip, and keeps the mean
// and the deviation of RFC 6298, section 2.
type RTT struct {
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

// Start times the packet before end, unless one was timed just now.
func (e *RTT) Start(end uint32, now time.Duration, idle bool) {
	if e.n == 0 || (e.n < len(e.timings) && now-e.timings[e.n-1].sent > max(e.mean/4, minPacedRTT)) {
		e.timings[e.n] = timing{end: end, sent: now, idle: idle}
		e.n++
	}
}

// Cancel drops the timings, whose packets wait behind one that is sent again.
func (e *RTT) Cancel() { e.n = 0 }

// Probed notes that a probe was sent. The timings still count towards the
// timeout, or a peer that had slowed down would be probed for ever.
func (e *RTT) Probed() {
	for i := range e.n {
		e.timings[i].probed = true
	}
}

// Answered ends the timings of the PSNs before oldest, and tells c what it learns.
func (e *RTT) Answered(oldest uint32, now time.Duration, c *Controller) {
	done := 0
	for done < e.n && int32(oldest-e.timings[done].end) >= 0 {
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
		sample = min(sample, 2*e.mean+MinTimeout)
	}
	if first {
		e.mean, e.deviation = sample, sample/2
		return
	}
	e.deviation += ((sample - e.mean).Abs() - e.deviation) / 4
	e.mean += (sample - e.mean) / 8
}

// leastTimeout is MinTimeout on a path that loses packets, and up to eight times
// that on one which has long lost none. On a busy connection the timer rings once
// for each timeout, and waking a thread every millisecond costs a tenth of the rate.
func (c *Controller) leastTimeout() time.Duration {
	const cleanRun = 8192 // packets
	return MinTimeout * time.Duration(min(1+c.sinceLoss/cleanRun, 8))
}

// Assume takes a round trip as the estimate, until there is a sample.
func (e *RTT) Assume(roundTrip time.Duration) {
	e.mean, e.deviation = max(roundTrip, 1), max(roundTrip/2, MinTimeout)
}

// Mean returns the average round trip, or 0 if there is no estimate.
func (e *RTT) Mean() time.Duration { return e.mean }

// turnTime is how long a busy host may take over one connection's packets.
const turnTime = 400 * time.Microsecond

// Timeout returns how long to wait for progress before the first probe. initial is
// that wait while there is no estimate.
//
// crowd is how many connections on the socket are waiting for answers. A connection's
// own round trips say nothing of a crowd that has only just become busy. The packets
// of all stand in the same queues, so each allows time for the others. Without
// that, they would all probe, and their probes would lengthen those queues.
func (e *RTT) Timeout(c *Controller, initial time.Duration, crowd int) time.Duration {
	t := initial
	if e.mean != 0 {
		t = e.mean + max(4*e.deviation, e.mean/2, c.leastTimeout())
	}
	return max(t, time.Duration(crowd)*turnTime)
}
