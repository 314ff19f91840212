package policy

import (
	"testing"
	"time"
)

const (
	s  = time.Second
	ms = time.Millisecond
)

func TestRedial(t *testing.T) {
	fail := func(n int) func(*Redial) {
		return func(r *Redial) {
			for range n {
				r.Next()
			}
		}
	}
	lose := func(loss Loss) func(*Redial) { return func(r *Redial) { r.Lost(loss) } }
	prompt := func(r *Redial) { r.Prompted() }
	idle := func(r *Redial) { r.SetUnprompted(true) }
	stall := (*Redial).Stalled
	type events = []func(*Redial)
	for name, c := range map[string]struct {
		events         events
		pause, timeout time.Duration // the pause before its jitter
		exhausted      bool
	}{
		"a loss is followed at once, briefly":   {events{lose(Loss{Answered: true})}, 0, 3 * s, false},
		"the second attempt gets its full time": {events{lose(Loss{Answered: true}), fail(1)}, 20 * ms, 30 * s, false},
		"pauses double":                         {events{fail(3)}, 80 * ms, 30 * s, false},
		"up to the limit":                       {events{fail(20)}, 5120 * ms, 30 * s, true},
		"a handshake alone proves nothing":      {events{fail(3), lose(Loss{Unused: s})}, 80 * ms, 30 * s, false},
		"a connection that lasted does":         {events{fail(3), lose(Loss{Unused: 6 * s})}, 0, 3 * s, false},
		"and so does a reply":                   {events{fail(10), stall, stall, (*Redial).Answered}, 0, 30 * s, false},
		"a call after idle attempts":            {events{fail(10), idle, prompt}, 0, 30 * s, false},
		"a call that joins others":              {events{fail(10), prompt}, 5120 * ms, 30 * s, true},
		"stalls back off, and never give up":    {events{stall, stall, stall, fail(10), lose(Loss{Replaced: true})}, 40 * ms, 30 * s, false},
		"calm forgets stalls":                   {events{stall, stall, (*Redial).Calm}, 0, 30 * s, false},
		"a real loss does too":                  {events{stall, stall, lose(Loss{})}, 0, 3 * s, false},
	} {
		r := &Redial{Limit: 10, Timeout: 30 * s, MaxBackoff: 5120 * ms}
		for _, event := range c.events {
			event(r)
		}
		exhausted := r.Exhausted()
		pause, timeout := r.Next()
		if pause > c.pause || pause < c.pause/2 || timeout != c.timeout || exhausted != c.exhausted {
			t.Errorf("%s: a pause of %v and a timeout of %v; exhausted: %v", name, pause, timeout, exhausted)
		}
	}
}

func TestPatience(t *testing.T) {
	for _, c := range []struct {
		doubtful     bool
		recent, want time.Duration
	}{{true, 0, s}, {true, 10 * s, s}, {false, ms, 15 * s}, {false, 10 * s, 40 * s}} {
		if got := Patience(c.doubtful, RoundTrip(c.recent)); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestSilence(t *testing.T) {
	var silence Silence
	for i, c := range []struct {
		replies uint64
		want    time.Duration
	}{{0, 0}, {0, s}, {0, 2 * s}, {1, 0}, {1, s}} {
		if got := silence.Observe(time.Unix(int64(1+i), 0), c.replies); got != c.want {
			t.Errorf("look %d: silent for %v, want %v", i, got, c.want)
		}
	}
}

func TestResend(t *testing.T) {
	for name, c := range map[string]struct {
		first time.Duration
		limit int
		waits []time.Duration // of each sending
	}{
		"after a loss":           {0, 10, []time.Duration{0, 2 * s, 4 * s, 8 * s}},
		"the last gets a minute": {0, 2, []time.Duration{0, 2 * s, 60 * s}},
		"a dropped first call":   {60 * s, 2, []time.Duration{60 * s, 120 * s, 240 * s}},
		"no overflow":            {1 << 62, 10, []time.Duration{1 << 62, 2 * maxResendWait, 2 * maxResendWait}},
	} {
		var r Resend
		for i, want := range c.waits {
			r.Sent()
			wait := r.Wait(c.first, c.limit)
			if wait != want || r.Spent(c.limit) != (i == c.limit) {
				t.Errorf("%s: sending %d waits %v, want %v; spent: %v", name, r.Sends(), wait, want, r.Spent(c.limit))
			}
			r.Silent(wait)
		}
	}
}

func TestLateCalls(t *testing.T) {
	estimate := RoundTrip(0).Toward(108 * ms).Toward(44 * ms)
	for _, c := range []struct {
		left, waited time.Duration
		inFlight     int
		late, wasted bool
	}{
		{201 * ms, s, 64, false, false},
		{200 * ms, s, 64, true, false},
		{99 * ms, s, 64, true, true},
		{99 * ms, ms, 64, true, false},
		{99 * ms, s, 16, true, false},
	} {
		if estimate.Late(c.left) != c.late || estimate.Wasted(c.left, c.waited, c.inFlight, 64) != c.wasted {
			t.Errorf("with an estimate of %v: %+v does not hold", time.Duration(estimate), c)
		}
	}
}

func TestWindow(t *testing.T) {
	w := OpenWindow(16)
	for i, c := range []struct {
		expired int // of a window's worth of replies
		waiting bool
		want    int
	}{{0, true, 16}, {8, false, 16}, {4, true, 16}, {5, true, 4}, {4, true, 2}, {2, true, 1}, {1, true, 1}, {0, true, 2}} {
		const credits = 8
		for n := 0; !w.Count(n < c.expired, credits); n++ {
		}
		w.Review(credits, c.waiting)
		if !w.Admits(c.want-1) || w.Admits(c.want) {
			t.Fatalf("round %d: the window is %d, want %d", i, w.size, c.want)
		}
	}
}

func TestGrant(t *testing.T) {
	for name, c := range map[string]struct {
		calls      int
		apart      time.Duration
		asked      uint32
		unanswered int
		want       int
	}{
		"a trickle":                {100, 10 * ms, 128, 1, 16},
		"a grant's worth at once":  {16, 0, 128, 1, 32},
		"over half of it held":     {1, 0, 128, 9, 32},
		"a client that wants none": {100, 0, 16, 16, 16},
		"no more than the most":    {1000, 0, 128, 1, 48},
	} {
		g, now := NewGrant(48, true), time.Unix(1, 0)
		for range c.calls {
			now = now.Add(c.apart)
			g.Review(now, c.asked, c.unanswered)
		}
		if g.Credits != c.want {
			t.Errorf("%s: %d credits, want %d", name, g.Credits, c.want)
		}
	}
}
