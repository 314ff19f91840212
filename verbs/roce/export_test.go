package roce

import (
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// SkipPSNs moves a responder on by n, in place of traffic that no test has time for.
func SkipPSNs(v verbs.QP, n uint32) {
	q := v.(*qp)
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.resp.expected += n
}

// OwnGUID lets a scripted peer pass for this package.
const OwnGUID = ownGUID

// CoarsenPacer makes a queue pair's pacer wake only at multiples of tick. An idle
// Go process on Linux sleeps for whole milliseconds, and then runs all the timers
// that are due, whereas a simulated clock runs each at its exact time.
func CoarsenPacer(v verbs.QP, tick time.Duration) {
	q := v.(*qp)
	q.Mu.Lock()
	defer q.Mu.Unlock()
	q.reminder.stop()
	q.reminder = alarm{ring: func() {
		time.AfterFunc(time.Until(time.Now().Add(tick-1).Truncate(tick)), q.onReminder)
	}}
}

// Disguise makes the peers of a listener and of a queue pair that has not connected
// take them for another implementation.
func Disguise(l verbs.Listener, v verbs.QP) {
	l.(*listener).nics[0].guid = 1
	v.(*qp).nic.guid = 2
}
