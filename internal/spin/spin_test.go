package spin

import (
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
)

// wait plays a wait of length d in which each try takes a microsecond. It
// reports whether the reader polled at all, and whether it had to sleep.
func wait(p *Policy, d time.Duration) (polled, slept bool) {
	defer p.Got()
	for end := time.Now().Add(d); time.Now().Before(end); polled = true {
		if !p.Again() {
			time.Sleep(time.Until(end))
			return polled, true
		}
		time.Sleep(time.Microsecond)
	}
	return polled, false
}

// primed returns a policy that has seen a short wait.
func primed(procs int32) *Policy {
	p := &Policy{procs: procs}
	wait(p, limit/2)
	return p
}

func inBubble(t *testing.T, test func(*testing.T)) {
	bubble.Test(t, test)
	if n := pollers.Load(); n != 0 {
		t.Errorf("%d pollers are still counted", n)
	}
}

func TestPollsOnlyAfterShortWaits(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		p := &Policy{procs: 2}
		for i, step := range []struct {
			d             time.Duration
			polled, slept bool
		}{
			{limit / 2, false, true},
			{limit / 2, true, false},
			{time.Second, true, true},
			{time.Second, false, true},
			{time.Second, false, true},
		} {
			if polled, slept := wait(p, step.d); polled != step.polled || slept != step.slept {
				t.Errorf("wait %d: polled %t and slept %t", i, polled, slept)
			}
		}
	})
}

func TestBacksOffWhenPollsMiss(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		p, polls := primed(2), 0
		for range 1000 {
			if polled, _ := wait(p, 2*limit); polled {
				polls++
			}
		}
		if polls == 0 || polls > 12 {
			t.Errorf("polled in %d of 1000 waits that were all too long", polls)
		}
	})
}

func TestLeavesCoresSpare(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		off, alone, first, second := primed(2), primed(1), primed(2), primed(2)
		off.Off = true
		if off.Again() || alone.Again() {
			t.Error("polled when off, or on the only core")
		}
		if !first.Again() || second.Again() {
			t.Error("of two cores, not exactly one polls")
		}
		first.Got()
	})
}

func TestEndsWhenTheClockStandsStill(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		p, tries := primed(2), 0
		for p.Again() {
			if tries++; tries > maxTries {
				t.Fatal("still polling")
			}
		}
		p.Got()
	})
}
