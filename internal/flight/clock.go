// Package flight holds what package trace shares with the transports and no user
// needs: the clock, the recorder's memory, and the spans of connections and work
// requests. Package trace imports it, so where it handles that package's types
// it takes them as type parameters.
package flight

import (
	"sync/atomic"
	"time"
)

var (
	// epoch lies just before the process's start, so that no reading is zero.
	epoch = time.Now().Add(-time.Second)

	// stepped is how far the wall clock has been set forward since epoch.
	stepped atomic.Int64
)

// Now reads the process's monotonic clock, in nanoseconds.
func Now() int64 { return int64(time.Since(epoch)) }

// Wall returns a reading of [Now] by the wall clock as that is set at present,
// since it may be set while a process runs. The two clocks cannot be read at one
// instant, so small differences are ignored: they would make equal times unequal.
func Wall(t int64) time.Time {
	const tolerance = 100 * time.Millisecond
	now, start := time.Now(), epoch.Round(0)
	if step := now.Round(0).Sub(start) - now.Sub(epoch); (step - time.Duration(stepped.Load())).Abs() > tolerance {
		stepped.Store(int64(step))
	}
	return start.Add(time.Duration(stepped.Load() + t))
}
