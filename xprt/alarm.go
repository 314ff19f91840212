package xprt

import "time"

// An alarm is a timer that is made when it is first set. It is guarded by its owner's
// lock, which ring must take.
type alarm struct {
	ring    func()
	timer   *time.Timer
	stopped bool
}

// set makes the alarm ring after d, in place of any earlier time.
func (a *alarm) set(d time.Duration) {
	switch {
	case a.stopped:
	case a.timer == nil:
		a.timer = time.AfterFunc(d, a.ring)
	default:
		a.timer.Reset(d)
	}
}

// stop ends the alarm for good.
func (a *alarm) stop() {
	a.stopped = true
	if a.timer != nil {
		a.timer.Stop()
	}
}
