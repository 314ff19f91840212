package roce

import "time"

// An alarm is a timer that is cheap to postpone or cancel: neither touches the
// runtime's timer, which rings early instead and is set again.
type alarm struct {
	ring     func() // takes the lock and asks due
	timer    *time.Timer
	deadline time.Duration // on the NIC's clock; 0 cancels
	rings    time.Duration // when timer will; 0 if it is not running
}

func (a *alarm) set(now, wait time.Duration) {
	a.deadline = now + wait
	if a.rings != 0 && a.rings <= a.deadline {
		return
	}
	a.rings = a.deadline
	if a.timer == nil {
		a.timer = time.AfterFunc(wait, a.ring)
	} else {
		a.timer.Reset(wait)
	}
}

// due reports whether the deadline has come, and if so cancels it.
func (a *alarm) due(now time.Duration) bool {
	a.rings = 0
	switch {
	case a.deadline == 0:
		return false
	case now < a.deadline:
		a.set(now, a.deadline-now)
		return false
	}
	a.deadline = 0
	return true
}

func (a *alarm) stop() {
	a.deadline, a.rings = 0, 0
	if a.timer != nil {
		a.timer.Stop()
	}
}
