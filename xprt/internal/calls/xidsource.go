package calls

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
)

// An XIDSource makes a client's XIDs. A call goes first to the connection whose index
// is its XID modulo their number, so choosing the XID also chooses the connection.
//
// Connections take turns, but for a call that a callback starts: that one gets the
// connection which has just run the callback. Each connection's calls then stay on
// its reader's core, and share no memory with those of another.
type XIDSource struct {
	lanes []xidLane // one for each connection
	turn  atomic.Uint32

	// hints holds *xidHints. A sync.Pool nearly always gives a core back what it last
	// put in, which stands in for a goroutine's own variable. A wrong hint costs only speed.
	hints sync.Pool
}

type xidLane struct {
	count atomic.Uint64
	_     [120]byte // keeps the next lane out of this one's cache lines
}

// An xidHint has the lane of the call whose callback is running, plus 1, or else 0.
type xidHint struct {
	lane atomic.Uint32
	_    [124]byte
}

// Init starts the sequence at random, for a client with that many connections.
func (x *XIDSource) Init(connections int) {
	x.lanes = make([]xidLane, connections)
	start := uint64(rand.Uint32())
	for i := range x.lanes {
		x.lanes[i].count.Store(start)
	}
	x.hints.New = func() any { return new(xidHint) }
}

// Next returns a fresh XID.
func (x *XIDSource) Next() uint32 {
	n := uint64(len(x.lanes))
	if n == 1 {
		return uint32(x.lanes[0].count.Add(1))
	}
	lane := x.hint().lane.Load()
	if lane == 0 {
		lane = 1 + x.turn.Add(1)%uint32(n)
	}
	// A lane starts again before its XIDs would overflow into another lane's.
	return uint32(x.lanes[lane-1].count.Add(1)%(1<<32/n)*n) + lane - 1
}

func (x *XIDSource) hint() *xidHint {
	h := x.hints.Get().(*xidHint)
	x.hints.Put(h)
	return h
}

// Steer runs the callback of the call that had xid, such that the calls which it
// starts get XIDs of the same connection.
func (x *XIDSource) Steer(xid uint32, callback func()) {
	h := x.hint()
	h.lane.Store(1 + xid%uint32(len(x.lanes)))
	defer h.lane.Store(0)
	callback()
}
