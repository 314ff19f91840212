package policy

import "time"

const (
	// StallTime is how long calls wait on a connection that has no free credit and gets
	// no reply, if any of its credits is held by a call that may never be answered.
	StallTime = time.Second

	// slowStallTime is the same where all its calls are ordinary ones.
	slowStallTime = 15 * time.Second

	// BlockTime is how old a cancelled call on a stream must be before it counts as
	// blocking the calls behind it. A younger one may have its reply on the way.
	BlockTime = 50 * time.Millisecond
)

// Patience is how long a connection with no free credit may go without a reply while
// calls wait. It is doubtful if it has never had a reply, or if any of its calls has
// been cancelled or sent again.
func Patience(doubtful bool, recent RoundTrip) time.Duration {
	if doubtful {
		return StallTime
	}
	// A full connection is how a server holds its clients back, so only a silence
	// that is long for this server counts.
	return max(slowStallTime, 4*time.Duration(recent))
}

// Silence measures how long a connection has had no reply. It is told the count of
// replies now and then, so that a reply need not read the clock. The zero value has
// not begun to measure.
type Silence struct {
	since   time.Time // when it first saw this count
	replies uint64
}

// Observe returns for how long the count of replies has been what it is now.
func (s *Silence) Observe(now time.Time, replies uint64) time.Duration {
	if s.since.IsZero() || s.replies != replies {
		s.since, s.replies = now, replies
	}
	return now.Sub(s.since)
}
