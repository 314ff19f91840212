package nfs

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
)

// A scope is what a change touches: an entry of a directory, or if name is empty,
// the bytes of a file from first to last.
type scope struct {
	handle      handle // empty if the directory is not known, which stands for any
	name        string
	first, last int64
}

func entryScope(dir handle, name string) scope { return scope{handle: dir, name: name} }

func fileScope(h handle) scope { return scope{handle: h, last: math.MaxInt64} }

func byteScope(h handle, offset int64, size int) scope {
	return scope{handle: h, first: offset, last: offset + int64(size) - 1}
}

func (s scope) meets(other scope) bool {
	switch {
	case s == scope{}, other == scope{}:
		return false
	case s.handle != other.handle && s.handle != "" && other.handle != "":
		return false
	}
	return s.name == other.name && s.first <= other.last && other.first <= s.last
}

// A doubt is a change that the server may still make, though its caller has gone on:
// it was cancelled, or it was sent twice and only one sending has been answered.
type doubt struct {
	touches [2]scope
	ended   chan struct{}

	// unreachable says that the server has been out of reach for Config.DoubtTime. Later
	// changes wait for its word all the same, as they need it anyway, but Unmount does not.
	unreachable bool
}

// doubts keeps changes in doubt from overtaking later ones. Servers run calls side
// by side, so a WRITE in doubt could land on a file that has been written anew, or
// a REMOVE take a name's next file. What touches the same bytes or the same name
// waits, and nothing else does.
type doubts struct {
	count atomic.Int32 // of open, so that the usual case takes no lock
	mu    sync.Mutex
	open  map[*doubt]struct{}
}

// add notes a change as in doubt until end is called, which must be once.
func (ds *doubts) add(touches [2]scope) (end func()) { return ds.put(&doubt{touches: touches}) }

func (ds *doubts) put(d *doubt) (end func()) {
	d.ended = make(chan struct{})
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if ds.open == nil {
		ds.open = map[*doubt]struct{}{}
	}
	ds.open[d] = struct{}{}
	ds.count.Add(1)
	return func() {
		ds.mu.Lock()
		defer ds.mu.Unlock()
		delete(ds.open, d)
		ds.count.Add(-1)
		close(d.ended)
	}
}

func (ds *doubts) any() bool { return ds.count.Load() > 0 }

// find returns a doubt that meets the scope, or if that is nil, one that Unmount waits for.
func (ds *doubts) find(s *scope) *doubt {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	for d := range ds.open {
		switch {
		case s == nil && d.unreachable:
		case s == nil, s.meets(d.touches[0]), s.meets(d.touches[1]):
			return d
		}
	}
	return nil
}

// await returns once no doubt meets the scope, or if that is nil, once there is none.
func (c *caller) await(ctx context.Context, s *scope) error {
	if !c.doubts.any() {
		return nil
	}
	deadline := c.deadline()
	for d := c.doubts.find(s); d != nil; d = c.doubts.find(s) {
		if err := c.wait(ctx, d.ended, deadline); err != nil {
			return fmt.Errorf("waiting for the server to end an earlier change, which was cancelled or sent twice: %w", err)
		}
	}
	return nil
}
