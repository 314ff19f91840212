// Package load keeps calls in flight and measures them. A call costs it one
// reading of the clock and no allocation.
//
// The benchmark builds this package into older commits to compare with them, so
// it uses only what the first release exports.
package load

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/histogram"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// Limits on a Config.
const (
	MaxDepth = 1 << 16

	// MaxInFlight bounds Size times Depth.
	MaxInFlight = min(4<<30, math.MaxInt/2+1)
)

const progressInterval = 200 * time.Millisecond

// A Client makes a load's calls. It is xprt.RoundTripper, which older commits lack.
type Client interface {
	RoundTrip(context.Context, *xprt.Call) (*xprt.Reply, error)
	NextXID() uint32
}

// A Call is what one caller sends again and again, as a [testprog.Call] is.
type Call interface {
	// Prepare gives the call its XID, and returns it ready to send.
	Prepare(xid uint32) *xprt.Call

	// Check says whether reply is the right answer. It does not release it.
	Check(reply *xprt.Reply) error
}

// An Operation is work that one caller does again and again, such as reading a file.
type Operation func(context.Context) error

// Config describes a load. With neither Count nor Duration it lasts until the
// context ends.
type Config struct {
	Procedure uint32 // of package testprog
	Size      int    // as for testprog.NewCall; ignored for NULL
	Verify    bool   // as testprog.Call.Verify

	// NewCall or NewOperation, if set, gives each caller its work in place of a
	// call of the test program. Operations need no client, and cannot be Async.
	NewCall      func() Call
	NewOperation func() Operation

	// Depth is the calls in flight, over all of the client's connections. The
	// default is 1.
	Depth int

	// Async issues each call from the completion of the one before, which takes
	// an [xprt.Client]. Otherwise each call in flight has a goroutine that blocks.
	Async bool

	// Count is the number of calls to make.
	Count int64

	// Duration is how long to go on starting calls, after Warmup. Calls that
	// succeed during Warmup are not counted. Count takes neither.
	Duration, Warmup time.Duration

	// Timeout bounds each call. The default is no bound.
	Timeout time.Duration

	// Memory, if set, supplies the payload buffers while it can, so that a NIC
	// need not register them for each call.
	Memory verbs.Allocator

	// Progress, if set, is called five times a second with the result so far,
	// which it must not keep. It runs on Run's goroutine.
	Progress func(*Result)
}

// A Result is what a load measured.
type Result struct {
	Calls   int64         // that ended, failed ones included
	Errors  int64         // of those, the ones that failed
	Bytes   int64         // of payload that the others moved, in both directions
	Elapsed time.Duration // from the end of the warm-up to the end of the last call

	// Latency has the calls that succeeded.
	Latency histogram.Histogram

	// AllocsPerCall is the whole process's, warm-up included.
	AllocsPerCall float64
}

// Validate says what is wrong with c, if anything.
func (c *Config) Validate() error {
	switch {
	case c.Procedure > testprog.Sleep:
		return fmt.Errorf("the test program has no procedure %d", c.Procedure)
	case c.Size < 0 || c.Depth < 0 || c.Count < 0 || c.Duration < 0 || c.Warmup < 0 || c.Timeout < 0:
		return errors.New("a size, depth, count or time is negative")
	case c.Count > 0 && (c.Duration > 0 || c.Warmup > 0):
		return errors.New("a load has a count or a duration, not both")
	case c.Depth > MaxDepth:
		return fmt.Errorf("%d calls in flight are too many; the most is %d", c.Depth, MaxDepth)
	case c.payload() > MaxInFlight/c.callers():
		return fmt.Errorf("%d calls of %d bytes in flight are over the limit of %d GiB; lower the size or the depth", c.callers(), c.Size, MaxInFlight>>30)
	}
	return nil
}

func (c *Config) callers() int {
	if c.Count > 0 && c.Count < int64(c.Depth) {
		return int(c.Count)
	}
	return max(c.Depth, 1)
}

// payload is the length of a call's argument or result.
func (c *Config) payload() int {
	if c.Procedure == testprog.Null || c.Procedure == testprog.Sleep {
		return 0
	}
	return c.Size
}

// A run is what the callers of one load share. Its times count from base.
type run struct {
	Config
	client  Client
	starter *xprt.Client // the same client, for Async
	base    time.Time
	end     time.Duration // no call starts after it

	started atomic.Int64 // kept only with a Count
	stopped atomic.Bool
	running sync.WaitGroup

	mu       sync.Mutex
	latency  histogram.Histogram
	warmups  int64
	failures int64
	last     time.Duration // when the latest call ended
	err      error         // the first
}

// Run puts the load on client. The error is that of the first call to fail. The
// Result is nil only if cfg is not valid, or does not suit the client.
//
// A wrong answer is counted and the load goes on. A call that gets no answer
// ends it. So does ctx, and the calls which that cuts short are not counted.
func Run(ctx context.Context, client Client, cfg Config) (*Result, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	r := &run{Config: cfg, client: client, end: math.MaxInt64}
	r.starter, _ = client.(*xprt.Client)
	if cfg.Async && (r.starter == nil || cfg.NewOperation != nil) {
		return nil, errors.New("these calls can only block, and cannot be asynchronous")
	}
	if cfg.Duration > 0 && cfg.Duration < r.end-cfg.Warmup {
		r.end = cfg.Warmup + cfg.Duration
	}
	callers, free := r.newCallers(ctx)
	defer free()
	result := new(Result)

	before := Mallocs()
	r.base = time.Now()
	r.running.Add(len(callers))
	for _, c := range callers {
		switch {
		case cfg.Async:
			c.start(time.Since(r.base))
		case cfg.NewOperation != nil:
			go c.operate()
		default:
			go c.loop()
		}
	}
	r.wait(result)
	allocs := Mallocs() - before

	r.snapshot(result)
	result.AllocsPerCall = float64(allocs) / float64(max(1, result.Calls+r.warmups))
	return result, r.err
}

// wait returns when the callers have finished. It shows progress in scratch.
func (r *run) wait(scratch *Result) {
	if r.Progress == nil {
		r.running.Wait()
		return
	}
	finished := make(chan struct{})
	go func() {
		r.running.Wait()
		close(finished)
	}()
	ticker := time.NewTicker(progressInterval)
	defer ticker.Stop()
	for {
		select {
		case <-finished:
			return
		case <-ticker.C:
			r.snapshot(scratch)
			r.Progress(scratch)
		}
	}
}

func (r *run) snapshot(to *Result) {
	r.mu.Lock()
	defer r.mu.Unlock()
	succeeded := int64(r.latency.Count())
	to.Latency = r.latency
	to.Calls, to.Errors = succeeded+r.failures, r.failures
	to.Bytes = succeeded * int64(r.payload())
	if r.Procedure == testprog.Echo || r.Procedure == testprog.Long {
		to.Bytes *= 2
	}
	to.Elapsed = max(0, r.last-r.Warmup)
}

// Mallocs is the number of heap allocations that the process has made.
func Mallocs() uint64 {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return m.Mallocs
}
