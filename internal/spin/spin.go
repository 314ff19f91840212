// Package spin decides when a reader may poll before it sleeps.
//
// Polling saves a wake-up, which is most of a small call's latency, but burns
// a core. So a reader polls only while its recent waits were short and a core
// is spare, and an idle connection uses no CPU.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// limit is the longest poll. It covers a server's time to open and read a small file,
	// for which half as long gives little more than half the rate.
	limit = 100 * time.Microsecond

	// maxTries ends a poll when the clock stands still or ticks coarsely, as
	// in a synctest bubble or on Windows.
	maxTries = 1000

	// yieldEvery is how often a poll yields when the reader is alone.
	yieldEvery = 128

	// maxSkip is the most waits that a reader sleeps through before it tries
	// polling again.
	maxSkip = 1024

	// forgiven is about how many polls must succeed for each that fails, if polling is to
	// go on. One that fails may have kept the very goroutine that it waited for from
	// running, which costs several times what a success saves.
	forgiven = 6
)

// pollers counts the readers of this process that are polling.
var pollers atomic.Int32

// A Policy holds one reader's history. The zero value is ready, and belongs to
// one goroutine. A reader uses it like this:
//
//	for !tryRead() {
//		if !p.Again() {
//			sleepUntilReadable()
//		}
//	}
//	p.Got()
type Policy struct {
	// Off forbids polling.
	Off bool

	// Alone says that no goroutine is likely to be waiting for the reader's
	// core. A poll then seldom yields, since each yield wakes an idle thread.
	Alone bool

	start   time.Time // of the current wait, if waiting
	waiting bool
	polling bool
	tries   int  // in the current poll
	short   bool // the last wait that ended in sleep was short enough to poll for
	skip    int  // waits to sleep through before polling again
	backoff int
	procs   int32
}

// Again is called after a try that found nothing. It reports whether to try
// again at once; if so, it has yielded to the goroutines that were runnable,
// unless the reader is Alone.
func (p *Policy) Again() bool {
	if p.Off {
		return false
	}
	if !p.waiting {
		p.waiting, p.start, p.tries = true, time.Now(), 0
		p.polling = p.admit()
	} else if p.polling && (p.tries >= maxTries || time.Since(p.start) > limit) {
		p.stop()
		p.skip, p.backoff = p.backoff, min(2*p.backoff+forgiven, maxSkip)
	}
	if p.polling {
		if p.tries++; !p.Alone || p.tries%yieldEvery == 0 {
			runtime.Gosched()
		}
	}
	return p.polling
}

func (p *Policy) admit() bool {
	if !p.short {
		return false
	}
	if p.skip > 0 {
		p.skip--
		return false
	}
	if p.procs == 0 {
		p.procs = int32(min(runtime.GOMAXPROCS(0), runtime.NumCPU()))
	}
	if pollers.Add(1) > p.procs/2 {
		pollers.Add(-1)
		return false
	}
	return true
}

func (p *Policy) stop() {
	p.polling = false
	pollers.Add(-1)
}

// Got ends a wait. Call it after every try that found something, and when the
// reader ends.
func (p *Policy) Got() {
	switch {
	case p.polling:
		p.stop()
		p.backoff -= (p.backoff + forgiven - 1) / forgiven
	case p.waiting:
		// A wait that slept includes the wake-up that polling would save.
		p.short = time.Since(p.start) < 2*limit
	}
	p.waiting = false
}
