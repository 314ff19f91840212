package policy

import "time"

const (
	// firstResendWait is how long a call that has been sent again after a loss waits
	// for its reply before it goes once more.
	firstResendWait = 2 * time.Second

	// lastResendWait is the least that it waits when it may not go again.
	lastResendWait = time.Minute

	// maxResendWait only keeps the doubling from overflowing. There is no useful
	// ceiling, because a server with no reply cache starts a call afresh each time, and
	// must in the end be given long enough for it.
	maxResendWait = 1 << 20 * time.Second
)

// Resend decides how long each sending of one call waits for a reply. The zero value
// is that of a call which has not been sent.
//
// A server drops the repeat of a call that it is still running, and expects another,
// as Linux's does. The first sending's reply went to the connection that was lost,
// so without a limit on that wait the call would never end.
type Resend struct {
	sends int
	wait  time.Duration // twice the latest wait that was in vain
}

// Sent counts a sending.
func (r *Resend) Sent() { r.sends++ }

// Sends is how often the call has been sent.
func (r *Resend) Sends() int { return r.sends }

// Spent reports whether the call may not go again, if it may be repeated limit times.
func (r *Resend) Spent(limit int) bool { return r.sends > limit }

// Wait returns how long the latest sending waits. For the first one that is first,
// where 0 means for ever.
func (r *Resend) Wait(first time.Duration, limit int) time.Duration {
	switch {
	case r.sends == 1:
		return first
	case r.Spent(limit):
		return max(r.wait, lastResendWait)
	}
	return max(r.wait, firstResendWait)
}

// Silent notes that a sending has waited so long in vain.
func (r *Resend) Silent(waited time.Duration) { r.wait = 2 * min(waited, maxResendWait) }
