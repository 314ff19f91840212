// Package bubble runs tests on a simulated clock in a way that the race detector survives.
package bubble

import (
	"runtime"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/xprtrdma/xprtrdma/internal/race"
)

// Test is [synctest.Test], except that under the race detector the process has one
// processor while it runs.
//
// Go 1.26 gives all of a bubble's timers one context in the detector, yet fires a timer
// that is already due on whichever thread sets it or waits for it. Two at once corrupt that
// context, and the process crashes. The detector still finds races on one processor,
// because it goes by what is synchronised and not by what overlaps.
func Test(t *testing.T, f func(*testing.T)) {
	if race.Enabled {
		enter()
		defer leave()
	}
	synctest.Test(t, f) //nolint:forbidigo // This is the one place that may call it.
}

// Parallel tests have bubbles open at once, so the last to end restores the processors.
var (
	mu    sync.Mutex
	open  int // bubbles that are running
	procs int // GOMAXPROCS before the first of them
)

func enter() {
	mu.Lock()
	defer mu.Unlock()
	if open++; open == 1 {
		procs = runtime.GOMAXPROCS(1)
	}
}

func leave() {
	mu.Lock()
	defer mu.Unlock()
	if open--; open == 0 {
		runtime.GOMAXPROCS(procs)
	}
}
