// Package congestion decides how much a RoCE connection may send, how fast, and how
// long it waits for an answer. Its types are plain values: they have no lock, timer
// or I/O, and are told the time, which is a duration on any clock that starts above 0.
package congestion

import (
	"cmp"
	"math"
	"time"
)

// A Controller decides how many PSNs a requester may have in flight, and how
// fast it may send them.
//
// Like TCP, it shrinks its window by a share on each sign of congestion and
// grows it by steps in between. Delay sets the size of both: while round trips
// show no queue, the window grows fast and a loss costs little. Delay alone
// shrinks it only for a very long queue, since a flow that yields to every queue
// is starved by TCP.
//
// The window may be less than one packet, which is then sent every few round
// trips. That lets more connections share a queue than it has room for packets.
type Controller struct {
	floor float64 // the smallest window
	course
	undo course // as it was before the last cut, if that may prove needless; else zero

	// Round trips, from samples that no repeat has spoiled. Before the first,
	// least is what the handshake took, and the others are 0.
	least, latest, smoothed time.Duration
	previous                time.Duration // the last sample; latest is the lesser of two, as a busy host spoils some
	leastAt                 time.Duration

	sinceMark float64 // packets delivered since the last congestion mark
	alpha     float64 // DCQCN's estimate of congestion: up to 1, and 0 before any mark
}

// A course is the window, and what the controller remembers of its cuts.
type course struct {
	window    float64
	peak      float64       // the window before the last cut
	cutAt     time.Duration // when that was; 0 if there has been none
	sinceLoss float64       // packets delivered since the last loss
	lossEvery float64       // the moving average of that, taken at each loss
}

const (
	// MinWindow and MaxWindow are the bounds of any window, in packets.
	MinWindow, MaxWindow = 1.0 / 16, 8192

	// Below smallWindow, a connection is taken to be one of a crowd.
	smallWindow = 8

	// From largeWindow on, a window grows by one packet a round trip in a queue,
	// as TCP's does, and that is enough to even out the shares.
	largeWindow = 64

	// What is left of the window after a loss: as in CUBIC, or more if there was
	// little queue, which suggests that the link lost the packet.
	keepCongested, keepUnqueued = 0.7, 0.9

	// What the window gains for each packet delivered: before the first cut; far
	// beyond the last cut; near it; and while there is a queue, or there are marks.
	// The last two are for a window of one packet, and give a larger one no more
	// than a packet a round trip.
	gainStarting = 1.0
	gainProbing  = 1.0 / 8
	gainUnqueued = 1.0 / 24
	gainQueued   = 1.0 / 34
	gainMarked   = 1.0 / 256

	// minStep is the least that a window gains in a round trip with a queue.
	minStep = 1.0 / 56

	// Losing more than one packet in rareLoss is congestion whatever the delay.
	// A shallow queue adds none, and a late starter has never seen an empty one.
	rareLoss = 32

	// markMemory is for how many packets a congestion mark slows growth.
	markMemory = 1024

	// maxBacklog is how many of its packets a connection may keep in queues.
	maxBacklog = 256

	// Timers cannot space packets within a round trip shorter than minPacedRTT,
	// and there acknowledgements do it well enough.
	minPacedRTT = 250 * time.Microsecond

	// A round trip over queuedRTT may be mostly queue, even if none was shorter.
	queuedRTT = 2 * time.Millisecond

	// jitter is the delay that is put down to the hosts, and not to a queue.
	jitter = 200 * time.Microsecond

	// leastLife is how long the shortest round trip is trusted. Routes change.
	leastLife = 10 * time.Second
)

// NewController returns a controller whose window starts at window, and never
// falls below floor.
func NewController(window, floor float64) Controller {
	return Controller{floor: floor, course: course{window: window}}
}

// Opened takes how long the handshake took, which is a round trip at least.
func (c *Controller) Opened(handshake time.Duration) { c.least = max(handshake, 1) }

// Window returns the window, in packets.
func (c *Controller) Window() float64 { return c.window }

// Least returns the shortest round trip.
func (c *Controller) Least() time.Duration { return c.least }

// Smoothed returns the average round trip, or 0 before the first sample.
func (c *Controller) Smoothed() time.Duration { return c.smoothed }

// HidesGaps reports whether too few packets follow a lost one to reveal the gap.
func (c *Controller) HidesGaps() bool { return c.window < smallWindow/2 }

// measured takes a round trip. idle says that the connection had nothing else in
// flight, so that its own packets added no delay.
func (c *Controller) measured(rtt, now time.Duration, idle bool) {
	rtt = max(rtt, 1)
	if c.smoothed == 0 {
		c.smoothed = rtt
	}
	if rtt <= c.least || (idle && c.window >= 2 && now-c.leastAt > leastLife) {
		c.least, c.leastAt = rtt, now
	}
	c.latest, c.previous = min(rtt, cmp.Or(c.previous, rtt)), rtt
	c.smoothed += (rtt - c.smoothed) / 4
}

// hasRoom reports whether the path shows no sign of being full.
func (c *Controller) hasRoom() bool {
	return c.latest <= c.least+c.least/16+jitter && !c.lossy() && !c.recentlyMarked() && !c.hiddenQueue()
}

// hiddenQueue reports whether the shortest round trip may itself include a queue,
// as it does for a connection that joined a crowd. Such a one would take a full
// queue for a short one, and so grow faster and yield less than the others. What
// gives the queue away is that the round trips are not steady.
func (c *Controller) hiddenQueue() bool {
	return c.window < largeWindow && c.cutAt != 0 && c.least > queuedRTT && c.smoothed > c.least+c.least/32+jitter
}

func (c *Controller) lossy() bool {
	return c.lossEvery > 0 && max(c.lossEvery, c.sinceLoss/2) < rareLoss
}

func (c *Controller) recentlyMarked() bool { return c.alpha > 0 && c.sinceMark < markMemory }

// Delivered notes that n packets have arrived. The window grows to limit at most.
func (c *Controller) Delivered(n int, limit float64) {
	packets := float64(n)
	c.sinceLoss += packets
	c.sinceMark += packets
	if c.sinceLoss > 2*smallWindow { // a duplicate would have come by now
		c.undo.window = 0
	}
	if c.alpha > 0 { // it loses 1/256 a round trip
		c.alpha -= c.alpha * min(packets/max(c.window, 1)/256, 0.5)
	}
	var gain float64
	switch {
	case c.window*float64(c.latest-c.least) > maxBacklog*float64(c.latest):
		// The queue's share of the round trip is also its share of the window.
		c.window = max(c.window-packets*gainProbing, maxBacklog)
		return
	case c.window >= limit:
		return
	case c.recentlyMarked():
		gain = min(gainMarked/min(c.window, 1), 1/c.window)
	case !c.hasRoom():
		gain = c.queuedStep() / c.window
	case c.cutAt == 0:
		gain = gainStarting
	case c.window > c.peak*5/4+smallWindow: // the path has more room than it had
		gain = gainProbing
	default:
		gain = gainUnqueued
	}
	c.window = min(c.window+packets*gain, limit)
}

// queuedStep returns what the window gains in a round trip with a queue. A cut
// takes the same share of every window. If growth did not give a small one a
// larger share, nothing would even out windows that are cut equally often.
func (c *Controller) queuedStep() float64 {
	if c.window >= largeWindow {
		return 1
	}
	return min(max(gainQueued*math.Pow(c.window, 7.0/8), minStep), 1)
}

// Lost answers a loss. inUse is how much of the window was being used.
func (c *Controller) Lost(now time.Duration, inUse float64) {
	c.undo = course{}
	if c.justCut(now) {
		return
	}
	keep := keepCongested
	if c.cutAt != 0 && c.latest > 0 && c.window >= smallWindow/2 && !c.lossy() && !c.hiddenQueue() {
		// Giving up the share of the round trip that is spent in queues empties them.
		keep = min(max(float64(c.least+jitter)/float64(c.latest), keepCongested), keepUnqueued)
	}
	if c.lossEvery == 0 {
		c.lossEvery = c.sinceLoss + 1
	}
	c.lossEvery += (c.sinceLoss + 1 - c.lossEvery) / 4
	c.sinceLoss = 0
	c.cut(now, inUse, keep)
}

// TimedOut is Lost for a packet that may only be late, as when a host is busy.
func (c *Controller) TimedOut(now time.Duration, inUse float64) {
	before := c.course
	c.Lost(now, inUse)
	c.undo = before
}

// Duplicated notes that a packet arrived twice, so the last timeout was needless.
func (c *Controller) Duplicated() {
	if c.undo.window > 0 {
		c.course, c.undo = c.undo, course{}
	}
}

// Marked answers a congestion mark as DCQCN does. The first halves the window,
// and later ones take less from it the rarer they are.
func (c *Controller) Marked(now time.Duration, inUse float64) {
	c.sinceMark, c.undo = 0, course{}
	if c.alpha == 0 {
		c.alpha = 1
	}
	if !c.justCut(now) {
		c.alpha += (1 - c.alpha) / 16
		keep := 1 - c.alpha/2
		if c.window < 1 { // there are many such flows, and all are marked at once
			keep = max(keep, keepCongested)
		}
		c.cut(now, inUse, keep)
	}
}

// justCut reports whether it is too soon for the last cut to have had its effect.
func (c *Controller) justCut(now time.Duration) bool {
	return c.cutAt != 0 && now-c.cutAt <= c.smoothed
}

func (c *Controller) cut(now time.Duration, inUse, keep float64) {
	c.peak = min(c.window, inUse)
	c.window, c.cutAt = max(c.peak*keep, c.floor), now
}

// LongPath reports whether a round trip is long enough to pace packets within it.
func (c *Controller) LongPath() bool { return c.least >= minPacedRTT }

// fractional reports whether the pacer, and not the count of packets in flight,
// enforces the window. That is more exact for a small one. It is also fairer: a
// packet that an ACK releases takes the place in the queue of the one that was
// acknowledged, and so is dropped less often than one that a timer releases.
func (c *Controller) fractional() bool {
	return c.window < 1 || (c.window < smallWindow && c.smoothed > time.Millisecond) || c.Contending()
}

// Contending reports whether the connection may share a queue with others whose
// Packets are released by timers. Its own must then be too, or it would lose
// fewer than they do, and the more it grew, the fewer it would lose.
//
// A connection that began behind a standing queue takes it for part of the path,
// so any round trip over queuedRTT counts. Loopback, whose floor is higher, has
// no such queue.
func (c *Controller) Contending() bool {
	starting := c.cutAt == 0 && c.hasRoom()
	return c.window < largeWindow && c.floor < 1 && !starting &&
		c.smoothed > min(max(2*c.least, time.Millisecond), queuedRTT)
}

// Packets returns how many PSNs may be in flight.
func (c *Controller) Packets() int {
	switch {
	case c.Contending():
		// Without the extra quarter, a growing queue would make each packet wait
		// for an ACK, just when it matters what releases them.
		return int(c.window*5/4) + 1
	case c.fractional():
		return int(c.window) + 1
	}
	return int(c.window)
}

// Interval returns the time from one packet to the next, or 0 for no pacing. It
// spreads a window over a little less than a round trip, to leave room to grow.
func (c *Controller) Interval(repairing bool) time.Duration {
	speed := 1.125
	switch {
	case c.window < 1:
		// A pause that followed a short round trip would make the queue swing: the
		// emptier it got, the faster all its flows would send.
		pause := float64(max(c.smoothed, 2*time.Millisecond)) * (1/c.window - 1)
		return c.smoothed + time.Duration(pause)
	case c.fractional():
		speed = 1
	case !c.LongPath():
		return 0
	case repairing:
		speed = 1
	case c.cutAt == 0 && c.hasRoom():
		speed = 2
	}
	return time.Duration(float64(c.smoothed) / (c.window * speed))
}
