package load

import (
	"context"
	"errors"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/xprt"
)

const (
	// Up to this many bytes in flight, each caller sends from a buffer of its
	// own, as a real program would. Past it no cache helps anyway, and they share.
	maxPrivate = 64 << 20

	// flushInterval bounds how stale the progress is.
	flushInterval = 50 * time.Millisecond
)

// A caller has one call in flight at a time. Only the goroutine that starts or
// completes that call touches it.
type caller struct {
	*run
	ctx       context.Context
	call      Call
	operation Operation                // in place of call
	done      func(*xprt.Reply, error) // completed, bound once
	issued    time.Duration

	// Latencies gather here, to keep the run's lock and histogram off the path
	// of each call.
	batch     [64]time.Duration
	batched   int
	uncounted int64
	flushed   time.Duration
}

// newCallers returns the callers, and a function to call once they have finished.
func (r *run) newCallers(ctx context.Context) (callers []*caller, free func()) {
	var cancels []context.CancelFunc
	var allocated [][]byte
	private := func(content []byte) []byte {
		if r.Memory != nil && len(content) > 0 {
			if b, err := r.Memory.Alloc(len(content)); err == nil {
				allocated = append(allocated, b)
				return append(b[:0:len(content)], content...)
			}
		}
		return append([]byte(nil), content...)
	}

	newTestCall := func() Call {
		call := testprog.NewCall(r.Procedure, r.Size)
		call.Verify = r.Verify
		if r.payload() <= maxPrivate/r.callers() {
			for i, p := range call.Payloads {
				call.Payloads[i].Data = private(p.Data)
			}
			for i, sink := range call.Sinks {
				call.Sinks[i] = private(sink)
			}
		}
		return call
	}

	callers = make([]*caller, r.callers())
	for i := range callers {
		c := &caller{run: r, ctx: ctx}
		c.done = c.completed
		switch {
		case r.NewOperation != nil:
			c.operation = r.NewOperation()
		case r.NewCall != nil:
			c.call = r.NewCall()
		default:
			c.call = newTestCall()
		}
		if !r.Async { // goroutines that wait on one context contend for its channel
			own, cancel := context.WithCancel(ctx)
			c.ctx, cancels = own, append(cancels, cancel)
		}
		callers[i] = c
	}
	unwatch := context.AfterFunc(ctx, func() { r.stopped.Store(true) })
	return callers, func() {
		unwatch()
		for _, cancel := range cancels {
			cancel()
		}
		for _, b := range allocated {
			r.Memory.Free(b)
		}
	}
}

// operate is a caller that has an Operation.
func (c *caller) operate() {
	for now := time.Since(c.base); c.goesOn(now); {
		c.issued = now
		err := c.operation(c.ctx)
		now = time.Since(c.base)
		c.count(now, err, false)
	}
}

// loop is a blocking caller.
func (c *caller) loop() {
	for now := time.Since(c.base); c.goesOn(now); {
		now = c.record(c.client.RoundTrip(c.ctx, c.next(now)))
	}
}

// start and completed are an asynchronous caller.
func (c *caller) start(now time.Duration) {
	for c.goesOn(now) {
		err := c.starter.Start(c.ctx, c.next(now), c.done)
		if err == nil {
			return
		}
		now = c.record(nil, err)
	}
}

func (c *caller) completed(reply *xprt.Reply, err error) { c.start(c.record(reply, err)) }

// goesOn reports whether to make another call. If not, the caller has finished.
func (c *caller) goesOn(now time.Duration) bool {
	switch {
	case now >= c.end:
	case c.stopped.Load():
	case c.Count > 0 && c.started.Add(1) > c.Count:
	default:
		return true
	}
	c.flush(now)
	c.running.Done()
	return false
}

// next returns the call to make.
func (c *caller) next(now time.Duration) *xprt.Call {
	call := c.call.Prepare(c.client.NextXID())
	if c.Verify { // checking and spoiling the bytes is no part of a call's latency
		now = time.Since(c.base)
	}
	c.issued = now
	if c.Timeout > 0 {
		call.Deadline = c.base.Add(now).Add(c.Timeout)
	}
	return call
}

// record checks and counts a call that has ended, and returns the time.
func (c *caller) record(reply *xprt.Reply, err error) time.Duration {
	now := time.Since(c.base)
	answered := err == nil
	if answered {
		err = c.call.Check(reply)
		reply.Release()
	}
	c.count(now, err, answered)
	return now
}

func (c *caller) count(now time.Duration, err error, answered bool) {
	switch {
	case err != nil:
		c.fail(err, answered)
	case now < c.Warmup:
		c.uncounted++
	default:
		c.batch[c.batched] = now - c.issued
		if c.batched++; c.batched == len(c.batch) || now-c.flushed > flushInterval {
			c.flush(now)
		}
	}
}

func (c *caller) fail(err error, answered bool) {
	if !answered && !errors.Is(err, xprt.ErrChunk) && !errors.Is(err, xprt.ErrBadReply) {
		c.stopped.Store(true)
		if cause := c.ctx.Err(); cause != nil && errors.Is(err, cause) {
			return
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failures++; c.err == nil {
		c.err = err
	}
}

func (c *caller) flush(now time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, d := range c.batch[:c.batched] {
		c.latency.Add(d)
	}
	c.warmups += c.uncounted
	c.last = max(c.last, now)
	c.batched, c.uncounted, c.flushed = 0, 0, now
}
