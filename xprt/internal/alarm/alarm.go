// Package alarm has a timer for state that lives under a lock.
package alarm

import "time"

// An Alarm is a timer that is made when it is first set. It is guarded by its owner's
// lock, which Ring must take.
type Alarm struct {
	Ring    func()
	timer   *time.Timer
	stopped bool
}

// Set makes the alarm ring after d, in place of any earlier time.
func (a *Alarm) Set(d time.Duration) {
	switch {
	case a.stopped:
	case a.timer == nil:
		a.timer = time.AfterFunc(d, a.Ring)
	default:
		a.timer.Reset(d)
	}
}

// Stop ends the alarm for good.
func (a *Alarm) Stop() {
	a.stopped = true
	if a.timer != nil {
		a.timer.Stop()
	}
}
