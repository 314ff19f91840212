package bufpool

import "sync/atomic"

// maxUncounted is the largest buffer that an Allowance leaves out. A pool has only
// as many of those as it has had calls in flight, and counting them would make
// every small call write to memory that all connections share.
const maxUncounted = 16 << 10

// An Allowance bounds the bytes that many pools together keep in large buffers
// that are not in use.
type Allowance struct {
	// Limit is that bound. It must not change.
	Limit int64

	used atomic.Int64
}

// take reports whether a pool may keep one more buffer of n bytes. A nil Allowance
// has no limit.
func (a *Allowance) take(n int) bool {
	if a == nil || n <= maxUncounted || a.used.Add(int64(n)) <= a.Limit {
		return true
	}
	a.give(n)
	return false
}

func (a *Allowance) give(n int) {
	if a != nil && n > maxUncounted {
		a.used.Add(-int64(n))
	}
}
