// Package policy has the rules by which a client decides when to dial again, when a
// connection has stalled, when to send a call again, and which calls to send under
// overload, alike on every kind of connection; and that by which a server grants credits.
// They are plain values, with no lock, timer or I/O: their owner tells them what has happened, and acts on
// their answers.
package policy

import (
	"math/rand/v2"
	"time"
)

// firstAttemptTime bounds the attempt that follows a loss at once. A Linux server
// that is shutting down can still take that request, and then never answers it.
const firstAttemptTime = 3 * time.Second

// Redial decides when a client dials again, and when it gives up.
type Redial struct {
	Limit      int           // the attempts that may follow one another with no reply
	Timeout    time.Duration // of each
	MaxBackoff time.Duration // the longest pause before one

	attempts   int  // since a new connection last had a reply
	stalls     int  // how often connections have stalled since then, while calls waited
	justLost   bool // no attempt has followed the loss of a connection yet
	unprompted bool // no call was waiting at the latest loss or attempt
}

// A Loss describes the end of a connection that was taking calls.
type Loss struct {
	Replaced bool // the client gave it up
	Answered bool // it has had a reply

	// Unused is how long it was open, if it never carried a call.
	Unused time.Duration
}

// Lost notes a loss, and reports whether the attempts start afresh. They do if the
// connection has shown that the server can be reached. One that was only accepted has
// not, since a server may accept and then hang up.
func (r *Redial) Lost(loss Loss) (afresh bool) {
	if !loss.Replaced {
		r.stalls, r.justLost = 0, true
	}
	if loss.Replaced || loss.Answered || loss.Unused > r.MaxBackoff {
		r.attempts = 0
		return true
	}
	return false
}

// Answered notes that a new connection, or one that had stalled, has had a reply.
func (r *Redial) Answered() { r.attempts, r.stalls = 0, 0 }

// Replaced notes that the server has accepted a connection in place of one that is
// still open. So there is no outage to give up on.
func (r *Redial) Replaced() { r.attempts = 0 }

// Stalled notes that connections have stalled. Replacing them backs off as
// reconnecting does, since the server may merely be slow.
func (r *Redial) Stalled() { r.stalls++ }

// Calm notes that no call has waited for a while.
func (r *Redial) Calm() { r.stalls = 0 }

// AfterStall reports whether the latest connections are replacements for stalled ones.
func (r *Redial) AfterStall() bool { return r.stalls > 0 }

// SetUnprompted notes whether the client is dialling, or has lost a connection, with
// no call waiting for one.
func (r *Redial) SetUnprompted(unprompted bool) { r.unprompted = unprompted }

// Prompted notes that a call waits for a connection, and reports whether the attempts
// start afresh. They do if the earlier ones were made for no call.
func (r *Redial) Prompted() (afresh bool) {
	if afresh = r.unprompted; afresh {
		r.attempts, r.unprompted = 0, false
	}
	return afresh
}

// Attempts is how many attempts have followed one another with no reply.
func (r *Redial) Attempts() int { return r.attempts }

// Exhausted reports whether the calls that wait for a connection should fail.
func (r *Redial) Exhausted() bool { return r.attempts >= r.Limit }

// Next counts an attempt, and returns the pause before it and its timeout. The first
// has no pause. The later pauses double up to MaxBackoff, less a jitter of up to half,
// which keeps the clients of a restarted server from coming back in step.
func (r *Redial) Next() (pause, timeout time.Duration) {
	r.attempts++
	timeout = r.Timeout
	if r.attempts == 1 && r.justLost && r.Limit > 1 {
		timeout = min(timeout, firstAttemptTime)
	}
	r.justLost = false
	if n := max(r.attempts, r.stalls); n > 1 {
		pause = r.MaxBackoff >> max(10-n, 0)
		pause -= rand.N(pause/2 + 1)
	}
	return pause, timeout
}
