package congestion

import (
	"math"
	"testing"
	"time"
)

// settled returns a controller that has had one loss, long ago, on a path of 10 ms.
func settled(window float64) *Controller {
	c := &Controller{course: course{window: window, peak: window, cutAt: 1, sinceLoss: 1000, lossEvery: 1000}, least: time.Hour}
	c.measured(10*time.Millisecond, time.Second, true)
	return c
}

// round delivers one window, with the given round trip.
func (c *Controller) round(rtt time.Duration) {
	c.measured(rtt, time.Second, false)
	c.measured(rtt, time.Second, false)
	for range c.Packets() {
		c.Delivered(1, MaxWindow)
	}
}

func TestWindowFollowsDelay(t *testing.T) {
	for _, c := range []struct {
		name        string
		rtt         time.Duration
		least, most float64
	}{
		{"no queue", 10 * time.Millisecond, 1030, 1125},
		{"a short queue", 12 * time.Millisecond, 1000.5, 1001.5},
		{"a long queue", 50 * time.Millisecond, 800, 900},
	} {
		control := settled(1000)
		if control.round(c.rtt); control.window < c.least || control.window > c.most {
			t.Errorf("with %s, a window of 1000 became %.1f", c.name, control.window)
		}
	}
}

func TestSmallWindowsCatchUp(t *testing.T) {
	share := func(window float64) float64 { return settled(window).queuedStep() / window }
	for w := MinWindow; w < MaxWindow; w *= 2 {
		if small, large := share(w), share(2*w); small < 1.05*large {
			t.Errorf("a window of %v grows by %.4f of itself, and one twice as large by %.4f", w, small, large)
		}
	}
}

func TestUnsteadyRoundTripsMeanAQueue(t *testing.T) {
	for rtt, keep := range map[time.Duration]float64{10 * time.Millisecond: keepUnqueued, 12 * time.Millisecond: keepCongested} {
		c := settled(20)
		c.round(rtt)
		c.window = 20
		if c.Lost(time.Minute, 20); c.window != 20*keep {
			t.Errorf("after round trips of %v, a loss left a window of %v", rtt, c.window)
		}
	}
}

func TestOneCutInARoundTrip(t *testing.T) {
	c := settled(100)
	c.round(20 * time.Millisecond)
	c.window = 100
	c.Lost(time.Minute, 100)
	c.Lost(time.Minute+time.Millisecond, 100)
	if c.Marked(time.Minute+2*time.Millisecond, 100); c.window != 100*keepCongested {
		t.Errorf("the window is %v", c.window)
	}
}

func TestOnlyANeedlessTimeoutIsUndone(t *testing.T) {
	c := settled(2)
	c.TimedOut(time.Minute, 2)
	if c.Duplicated(); c.window != 2 {
		t.Errorf("after a needless timeout, the window is %v", c.window)
	}
	c.TimedOut(2*time.Minute, 2)
	c.Lost(2*time.Minute, 2)
	if c.Duplicated(); c.window != 2*keepCongested {
		t.Errorf("after a timeout and a NAK, the window is %v", c.window)
	}
}

func TestWhatASignOfCongestionLeaves(t *testing.T) {
	type event func(c *Controller, now time.Duration, inUse float64)
	lost, marked := (*Controller).Lost, (*Controller).Marked
	for _, tc := range []struct {
		name                 string
		window, floor, inUse float64
		event                event
		want                 float64
	}{
		{"a loss with no queue", 100, MinWindow, 100, lost, 90},
		{"a loss with half of the window in use", 100, MinWindow, 50, lost, 45},
		{"a loss in a crowd", 2, MinWindow, 2, lost, 1.4},
		{"a loss at the floor", 64, 64, 64, lost, 64},
		{"the first mark", 100, MinWindow, 100, marked, 50},
		{"a mark below one packet", 0.5, MinWindow, 0.5, marked, 0.35},
	} {
		c := settled(tc.window)
		c.floor = tc.floor
		if tc.event(c, time.Minute, tc.inUse); math.Abs(c.Window()-tc.want) > 1e-9 {
			t.Errorf("%s left a window of %v, want %v", tc.name, c.Window(), tc.want)
		}
	}
}

func TestWindowAsPacketsAndPauses(t *testing.T) {
	for _, tc := range []struct {
		window   float64
		packets  int
		interval time.Duration
	}{
		{0.25, 1, 40 * time.Millisecond}, // one packet in four round trips
		{4, 6, 2500 * time.Microsecond},  // timers release them, with a quarter to spare
		{1000, 1000, 8888},               // a little faster than one window in a round trip
	} {
		c := settled(tc.window)
		if packets, interval := c.Packets(), c.Interval(false); packets != tc.packets || interval != tc.interval {
			t.Errorf("a window of %v is %d packets, %v apart; want %d and %v", tc.window, packets, interval, tc.packets, tc.interval)
		}
	}
}

func TestTimeout(t *testing.T) {
	const ms = time.Millisecond
	for _, tc := range []struct {
		name   string
		sample time.Duration
		clean  int // packets since the last loss
		crowd  int
		want   time.Duration
	}{
		{"no estimate", 0, 0, 1, 67 * ms},
		{"a long path", 10 * ms, 0, 1, 30 * ms},
		{"a short path", ms / 10, 0, 1, ms + ms/10},
		{"one that has long lost nothing", ms / 10, 100000, 1, 8*ms + ms/10},
		{"a crowd", ms / 10, 0, 1000, 400 * ms},
	} {
		var e RTT
		c := NewController(16, MinWindow)
		if tc.sample > 0 {
			e.Start(0, time.Second, true) // The PSNs wrap here.
			e.Answered(0, time.Second+tc.sample, &c)
		}
		c.Delivered(tc.clean, 16)
		if got := e.Timeout(&c, 67*ms, tc.crowd); got != tc.want {
			t.Errorf("with %s, the timeout is %v, want %v", tc.name, got, tc.want)
		}
	}
}

func TestPacer(t *testing.T) {
	const interval = 100 * time.Microsecond
	var p Pacer
	for _, step := range []struct {
		at    time.Duration
		burst int
		want  int
	}{
		{time.Second, 0, 16}, // a millisecond of credit, and half of one ahead
		{time.Second, 0, 0},
		{time.Second + 6*interval, 0, 6},
		{2 * time.Second, 30, 36},
	} {
		got := p.Allowance(step.at, interval, step.burst)
		if p.Spend(got, interval); got != step.want {
			t.Errorf("at %v, %d packets may leave, want %d", step.at, got, step.want)
		}
	}
}

func TestResponseRate(t *testing.T) {
	const ms = time.Millisecond
	r := NewResponseRate(1000)
	for _, step := range []struct {
		name string
		do   func()
		want float64
	}{
		{"a repeat", func() { r.Repeated(time.Second) }, 32},
		{"another for the same loss", func() { r.Repeated(time.Second + 5*ms) }, 32},
		{"a CNP", func() { r.Notified(time.Second + 5*ms) }, 16},
		{"packets below the target", func() { r.Sent(512) }, 24},
		{"packets above it", func() { r.Sent(512) }, 26},
	} {
		if step.do(); r.rate != step.want {
			t.Errorf("after %s, the rate is %v, want %v", step.name, r.rate, step.want)
		}
	}
}
