package tcp

import "runtime"

// The states of a stream's reader, as its Outbox knows them.
const (
	waiting    = iota // it is reading, or is held up, and will write nothing
	delivering        // it is handling what it has read, and will then write
	yielding          // it is letting the goroutines that it has woken run, and will then write
)

// companyReads is for how many reads a Flush from another goroutine is remembered.
const companyReads = 16

// A Source is the receiving half of a stream.
type Source interface {
	// Read waits for bytes. alone says that no other goroutine is likely to want the
	// reader's core meanwhile.
	Read(p []byte, alone bool) (int, error)
}

// A Reader reads a stream, and holds back its Outbox from each Read until the next. So
// all that is queued in answer to one batch of records leaves in one system call.
type Reader struct {
	Source Source
	Outbox *Outbox
}

// Read implements [io.Reader].
func (r Reader) Read(p []byte) (int, error) {
	o := r.Outbox
	alone := o.company.Load() <= 0
	if !alone {
		o.company.Add(-1)
		// What the woken goroutines queue leaves together, and before the reader wakes
		// any more. Otherwise all calls would come to travel as one batch, and each end
		// would be idle while the other worked.
		o.reading.Store(yielding)
		runtime.Gosched()
	}
	o.Release()
	n, err := r.Source.Read(p, alone)
	if n > 0 {
		o.reading.Store(delivering)
	}
	return n, err
}

// Release writes what the reader has held back, and stops it from holding back more
// until its next Read. The reader must call it before it waits for anything else.
func (o *Outbox) Release() {
	o.reading.Store(waiting)
	o.flush(false)
}
