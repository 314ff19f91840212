package memlink

import (
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A link is a connection. Its goroutine is the reader of both ends, so a
// ping-pong that handlers drive never changes goroutine.
type link struct {
	ends [2]*qp // the active side, then the passive; also the order of their locks

	// work has bit n set when end n needs attention, or is asleep.
	work atomic.Uint32
	wake chan struct{}

	delivering *qp // the end whose handlers the goroutine is running, or ran last
}

const asleep = 1 << 2

func newLink(active, passive *qp) *link {
	return &link{ends: [2]*qp{active, passive}, wake: make(chan struct{}, 1)}
}

func (l *link) lock() {
	l.ends[0].Mu.Lock()
	l.ends[1].Mu.Lock()
}

// poke asks for one end's send queue and state to be looked at. It never blocks.
func (l *link) poke(side uint32) {
	if l.work.Or(1<<side) == asleep {
		l.wake <- struct{}{}
	}
}

func (l *link) run() {
	defer func() {
		if l.delivering != nil { // a handler has ended the goroutine, which holds that end's Mu
			l.delivering.Mu.Unlock()
			l.work.Or(1<<0 | 1<<1)
			go l.run()
		}
	}()
	if l.delivering != nil { // The goroutine before this one may have left a batch open.
		for _, end := range l.ends {
			end.Mu.Lock()
			l.delivering = end
			end.EndBatch()
			end.Mu.Unlock()
		}
	}
	for {
		work := l.work.Swap(0)
		if work == 0 && l.work.CompareAndSwap(0, asleep) {
			<-l.wake
		}
		for side := range l.ends {
			if work>>side&1 != 0 && !l.serve(l.ends[side], l.ends[1-side]) {
				l.delivering = nil
				return
			}
		}
	}
}

// serve carries out what from has posted and runs the handlers, the sender's
// first. It reports whether the connection is still up.
func (l *link) serve(from, to *qp) bool {
	l.lock()
	// Most sends are silent, and then the sender can do without a batch. A
	// completion that comes all the same gets a goroutine of its own.
	signalled := false
	for seq := from.Head(); seq != from.Released() && !signalled; seq++ {
		signalled = from.WQE(seq).Flags&verbs.Signaled != 0
	}
	if signalled {
		from.BeginBatch()
	}
	to.BeginBatch()
	up := func() bool { return from.Failure() == nil && to.Failure() == nil }
	for up() && from.Head() != from.Released() && execute(from, to) {
	}
	alive := up()
	if !alive {
		from.Fail(verbs.ErrDisconnected)
		to.Fail(verbs.ErrDisconnected)
	}
	if signalled {
		to.Mu.Unlock()
		l.delivering = from
		from.EndBatch()
		from.Mu.Unlock()
		to.Mu.Lock()
	} else {
		from.Mu.Unlock()
	}
	l.delivering = to
	to.EndBatch()
	to.Mu.Unlock()
	return alive
}
