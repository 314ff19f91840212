package nfs

import (
	"context"
	"math"
	"math/bits"
	"sync/atomic"
	"time"
)

const (
	// firstRead is how much of a file is read with its OPEN, and the least that is read ahead.
	firstRead = 64 << 10

	// idleTime is how long data that was read ahead outlasts its file's last Read, at
	// least. After twice as long its memory is free for others.
	idleTime = time.Second
)

// readAhead is the data in front of a file's offset. The file's turn guards it.
type readAhead struct {
	queue []*chunk // in the file's order, with no gaps
	since uint64   // what the mount's clock read before the first of them was asked for

	end  int64 // where the latest Read ended
	run  int64 // how many bytes have been read in sequence up to there
	size int64 // the file's, as far as is known, which only says how far to read ahead

	used  bool // since the timer was set
	timer atomic.Pointer[time.Timer]
}

// A chunk is one READ. Its results are set before done is closed.
type chunk struct {
	buf    *buffer
	offset int64
	size   int

	done chan struct{}
	n    int
	eof  bool
	err  error

	// A chunk that is no longer wanted is left to end, since cancelling a call can cost
	// a NIC its connection. So the second of the reader and the READ frees the buffer.
	released atomic.Bool
}

var arrived = func() chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}()

func (c *chunk) release() {
	if c.released.Swap(true) {
		c.buf.free()
	}
}

// next returns the offset that follows the queue, or offset if that is empty.
func (a *readAhead) next(offset int64) int64 {
	if len(a.queue) == 0 {
		return offset
	}
	last := a.queue[len(a.queue)-1]
	return last.offset + int64(last.size)
}

func (a *readAhead) pop() {
	a.queue[0].release()
	a.queue[0], a.queue = nil, a.queue[1:]
}

func (a *readAhead) drop() {
	for len(a.queue) > 0 {
		a.pop()
	}
}

// learn takes the outcome of a read up to an offset.
func (a *readAhead) learn(offset int64, eof bool) {
	switch {
	case eof:
		a.size = offset
	case offset > a.size:
		a.size = math.MaxInt64 // It has grown.
	}
}

// spareSize returns the size for a read that is not from the queue. It is small if
// that should only find the end.
func (a *readAhead) spareSize(offset int64) int {
	if offset >= a.size {
		return 512
	}
	return spareBuffer
}

// advance moves the file's offset past bytes that have been read.
func (f *file) advance(n int) {
	a := &f.ahead
	if a.end != f.offset && len(a.queue) == 0 {
		a.run = 0
	}
	f.offset += int64(n)
	a.end, a.run = f.offset, a.run+int64(n)
}

// prime queues the bytes that came with the file's OPEN, and takes over their buffer.
func (f *file) prime(buf *buffer, o opened, since uint64) {
	c := &chunk{buf: buf, size: o.read, done: arrived, n: o.read, eof: o.eof}
	c.released.Store(true)
	f.ahead.queue, f.ahead.since = []*chunk{c}, since
	f.watchIdle()
}

// buffered returns the bytes at the file's offset if they are, or should be, read ahead,
// and whether the file ended behind them. They are valid until the turn ends. It returns
// nil if the caller should itself read the bytes that it wants.
func (f *file) buffered(ctx context.Context, want int) (data []byte, last bool, err error) {
	a := &f.ahead
	if err := f.expose(ctx, f.offset, math.MaxInt64); err != nil {
		return nil, false, err
	}
	if f.bucket.changed.Load() > a.since {
		if len(a.queue) > 0 || f.inode != nil {
			a.run = 0 // Between writes, reading ahead would be wasted.
		}
		a.drop()
	}
	for len(a.queue) > 0 && (f.offset < a.queue[0].offset || f.offset-a.queue[0].offset >= int64(a.queue[0].size)) {
		a.pop()
	}
	if len(a.queue) == 0 {
		a.since = f.fsys.inodes.clock.Load()
		switch {
		case f.offset != a.end, a.run == 0 && f.offset > 0: // It is not yet a sequence.
			return nil, false, nil
		case want > f.fsys.reads.block, int64(want) >= a.size-f.offset: // A copy would gain nothing.
			return nil, false, nil
		}
	}
	if f.readOn(want); len(a.queue) == 0 {
		return nil, false, nil
	}

	c, waited := a.queue[0], false
	select {
	case <-c.done:
	default:
		waited = true
		select {
		case <-c.done:
		case <-ctx.Done():
			return nil, false, ctx.Err()
		}
	}
	a.used = true
	if c.eof {
		a.size = c.offset + int64(c.n)
	}
	if at := int(f.offset - c.offset); at < c.n {
		return c.buf.bytes[at:c.n], c.eof, nil
	}
	a.drop()
	if waited || isVerdict(c.err) { // Any other failure may be long past.
		return nil, false, c.err
	}
	return nil, false, nil
}

// readOn starts the READs that keep the queue ahead of the offset by twice what has
// been read in sequence, up to the mount's depth.
func (f *file) readOn(want int) {
	a, plan := &f.ahead, f.fsys.reads
	most := int64(plan.depth) * int64(plan.block)
	window := min(max(2*(a.run+int64(want)), firstRead), most)
	for next := a.next(f.offset); next-f.offset < window && next < a.size && len(a.queue) < plan.depth; {
		size := min(max(int64(1)<<(bits.Len64(uint64(window))-1), firstRead), int64(plan.block))
		size -= next % size
		if left := a.size - next; left < size {
			size = min(left&^3+4, size) // The spare bytes find the end.
		}
		if checkRange(next, int(size)) != nil {
			return
		}
		c := &chunk{buf: f.fsys.ahead.get(int(size)), offset: next, size: int(size), done: make(chan struct{})}
		if c.buf == nil {
			return
		}
		if !f.fsys.caller.background.spawn(func() {
			defer c.release()
			defer close(c.done)
			c.n, c.eof, c.err = f.readBlock(f.background, c.buf.bytes[:c.size], c.offset)
		}) {
			c.buf.free()
			return
		}
		if a.queue = append(a.queue, c); len(a.queue) == 1 {
			f.watchIdle()
		}
		next += size
	}
}

// watchIdle sets the timer that frees the queue once the file has been left alone.
// It must be the caller's turn.
func (f *file) watchIdle() {
	a := &f.ahead
	if a.timer.Load() == nil {
		a.timer.Store(time.AfterFunc(math.MaxInt64, f.checkIdle))
	}
	a.used = false
	a.timer.Load().Reset(idleTime)
}

func (f *file) checkIdle() {
	a := &f.ahead
	if !f.turn.TryAcquire(1) {
		a.timer.Load().Reset(idleTime)
		return
	}
	defer f.turn.Release(1)
	if a.used && len(a.queue) > 0 && !f.closed.Load() {
		f.watchIdle()
	} else {
		a.drop()
	}
}

// stopReading frees the queue of a file that has been closed. If a Read is under way,
// the timer does that later.
func (f *file) stopReading() {
	if f.turn.TryAcquire(1) {
		defer f.turn.Release(1)
		f.ahead.drop()
		if timer := f.ahead.timer.Load(); timer != nil {
			timer.Stop()
		}
	}
}
