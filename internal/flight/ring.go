package flight

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

// An Entry is all that is written for a small call that succeeds. Its fields are
// those of trace.Call, and its times are readings of [Now].
type Entry struct {
	Method     *Method // nil if the entry is only for work requests
	Start, End int64

	Wait time.Duration
	Work time.Duration // a client's time to map memory, or a server's in the handler

	XID, Sent, Received uint32
	NFSStatus           uint16
	Chunks, Status      uint8

	// Send is a Send that asked for no completion, and Receive a Receive that
	// succeeded. Any other work request is stored in full, beside the entry.
	Send, Receive Step
}

// A Method is what all calls of one kind have in common.
type Method struct {
	Program, Version, Procedure uint32
	Name, Operation             string
	Served, Backward            bool
}

// A Step is a work request whose kind, queue and status go without saying.
type Step struct {
	At                     int64
	ID, Bytes, Invalidated uint32

	// Place is its position among the call's requests, from 1. It is 0 if there is none.
	Place uint8
}

// A Source knows what an entry leaves out, such as its connection.
type Source[Record, Completion any] interface {
	// Record returns the entry in full. It must copy what it keeps of its arguments.
	Record(e *Entry, others []Completion) Record
}

// A Ring is the memory of a trace.Recorder. New entries go over the oldest.
type Ring[Record, Completion any] struct {
	slow time.Duration

	// Entries go into blocks. Connections are spread over a few lanes that each
	// fill a block of their own, so that they seldom share a lock.
	blocks []block[Record, Completion]
	lanes  [16]atomic.Pointer[block[Record, Completion]]

	mu       sync.Mutex                   // guards the rest, and is taken before a block's
	full     []*block[Record, Completion] // those that no lane has, as a circular list
	oldest   int                          // in full
	inFlight map[*func() []Record]bool
}

type block[Record, Completion any] struct {
	mu             sync.Mutex
	entries, taken int // how much of slots and of others is in use
	slots          [128]slot[Record, Completion]
	others         [blockRequests]Completion
}

const blockRequests = 144

type slot[Record, Completion any] struct {
	source Source[Record, Completion]
	others int // They follow those of the slot before.
	entry  Entry
}

// NewRing returns a ring of about size bytes, which must be at least 512 KiB so
// that there are more blocks than lanes.
func NewRing[Record, Completion any](size int, slow time.Duration) *Ring[Record, Completion] {
	r := &Ring[Record, Completion]{slow: slow, inFlight: map[*func() []Record]bool{}}
	r.blocks = make([]block[Record, Completion], size/int(unsafe.Sizeof(r.blocks[0])))
	for i := range r.blocks {
		r.full = append(r.full, &r.blocks[i])
	}
	return r
}

// Slow returns the duration from which a call stands out.
func (r *Ring[Record, Completion]) Slow() time.Duration { return r.slow }

// Add copies an entry and its other work requests into a lane. Requests that one
// block cannot hold go to entries that have no call.
func (r *Ring[Record, Completion]) Add(lane uint16, source Source[Record, Completion], e *Entry, others []Completion) {
	n := min(len(others), blockRequests)
	b := r.lockRoom(lane, n)
	s := &b.slots[b.entries]
	s.source, s.others, s.entry = source, n, *e
	b.entries++
	b.taken += copy(b.others[b.taken:], others[:n])
	b.mu.Unlock()
	if n < len(others) {
		r.Add(lane, source, &noCall, others[n:])
	}
}

// AddBrief is Add for an entry that has no other requests.
func (r *Ring[Record, Completion]) AddBrief(lane uint16, source Source[Record, Completion], e *Entry) {
	b := r.lockRoom(lane, 0)
	s := &b.slots[b.entries]
	s.source, s.entry = source, *e
	b.entries++
	b.mu.Unlock()
}

// lockRoom locks and returns the lane's block, which has room for an entry and its requests.
func (r *Ring[Record, Completion]) lockRoom(lane uint16, requests int) *block[Record, Completion] {
	current := &r.lanes[lane%uint16(len(r.lanes))]
	for {
		b := current.Load()
		if b != nil {
			b.mu.Lock()
			if b.entries < len(b.slots) && b.taken+requests <= blockRequests {
				return b
			}
			b.mu.Unlock()
		}
		r.replace(current, b)
	}
}

// AddAlone adds a work request that belongs to no call.
func (r *Ring[Record, Completion]) AddAlone(lane uint16, source Source[Record, Completion], request Completion) {
	r.Add(lane, source, &noCall, []Completion{request})
}

var noCall Entry

// replace empties the oldest block and gives it to a lane whose own is full, or
// that has none yet.
func (r *Ring[Record, Completion]) replace(lane *atomic.Pointer[block[Record, Completion]], full *block[Record, Completion]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if lane.Load() != full {
		return // Another connection of the lane was first.
	}
	b := r.full[r.oldest]
	if full == nil {
		r.full = slices.Delete(r.full, r.oldest, r.oldest+1)
	} else {
		r.full[r.oldest] = full
		r.oldest++
	}
	r.oldest %= len(r.full)

	b.mu.Lock()
	// The block has long left the CPU's cache. Clearing it fetches it in one sweep,
	// which is much quicker than waiting for a few lines of it at each call.
	clear(b.slots[:b.entries])
	clear(b.others[:b.taken])
	b.entries, b.taken = 0, 0
	b.mu.Unlock()
	lane.Store(b)
}

// Records returns the entries whose source is wanted, in no order.
func (r *Ring[Record, Completion]) Records(wanted func(Source[Record, Completion]) bool) (records []Record) {
	scratch := new(block[Record, Completion])
	for i := range r.blocks {
		// The copy keeps allocation out of the time for which writers wait.
		b := &r.blocks[i]
		b.mu.Lock()
		slots := scratch.slots[:copy(scratch.slots[:], b.slots[:b.entries])]
		others := scratch.others[:copy(scratch.others[:], b.others[:b.taken])]
		b.mu.Unlock()

		for i := range slots {
			s := &slots[i]
			if wanted(s.source) {
				records = append(records, s.source.Record(&s.entry, others[:s.others]))
			}
			others = others[s.others:]
		}
	}
	return records
}

// Watch makes what calls returns part of [Ring.Pending], until stop is called.
func (r *Ring[Record, Completion]) Watch(calls func() []Record) (stop func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.inFlight[&calls] = true
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.inFlight, &calls)
	}
}

// Pending returns the calls that have not been added yet, in no order. Some have
// ended, and wait only for a last completion.
func (r *Ring[Record, Completion]) Pending() (records []Record) {
	r.mu.Lock()
	sources := slices.Collect(maps.Keys(r.inFlight))
	r.mu.Unlock()
	for _, calls := range sources {
		records = append(records, (*calls)()...)
	}
	return records
}
