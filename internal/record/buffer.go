package record

import (
	"math/bits"
	"runtime"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
)

// A Buffer is pooled memory. Using it after Release is a fault; not releasing
// it is not.
type Buffer struct {
	B []byte
}

const (
	// slack is added to each size of buffer, so that a round payload with its
	// headers does not take the next size.
	slack = 512

	// The buffers that are pooled have from 1<<minShift to 1<<maxShift bytes,
	// besides the slack.
	minShift = 9
	maxShift = 30

	// A gateway gives records to RDMA cards. Package ibv copies those of up to maxCopied
	// bytes. It is told of the larger buffers, so that it registers each once, on its
	// first use by a card, and not for every record.
	maxCopied = 128<<10 + slack
)

var pools [4*(maxShift-minShift) + 1]sync.Pool

// classOf rounds size up to one of four capacities per doubling, so that at most a
// fifth of a buffer is wasted. The class is -1 for a size that is too large to pool.
func classOf(size int) (class, capacity int) {
	n := size - slack
	switch {
	case n <= 1<<minShift:
		return 0, 1<<minShift + slack
	case n > 1<<maxShift:
		return -1, size
	}
	shift := bits.Len(uint(n-1)) - 3 // a step is an eighth of the next power of two
	steps := (n-1)>>shift + 1        // n rounded up to whole steps, 5 to 8 of them
	return 4*(shift+2-minShift) + steps - 4, steps<<shift + slack
}

// Capacity is the memory that a buffer of that length takes.
func Capacity(size int) int {
	_, capacity := classOf(size)
	return capacity
}

// Get returns a buffer of that length. It may hold the bytes of another
// message: send only what has been written to it since.
func Get(size int) *Buffer {
	class, capacity := classOf(size)
	if class >= 0 {
		if b, ok := pools[class].Get().(*Buffer); ok {
			b.B = b.B[:size]
			return b
		}
	}
	b := &Buffer{make([]byte, size, capacity)}
	if capacity > maxCopied && ibv.Register(b.B[:capacity]) == nil {
		runtime.AddCleanup(b, ibv.Unregister, b.B[:capacity]) // Until then the bytes cannot be freed.
	}
	return b
}

// Release gives the buffer back. A nil Buffer is allowed. Under the race detector
// the buffer is spoiled and never reused, so that a late use of it is caught.
func (b *Buffer) Release() {
	if b == nil {
		return
	}
	if race.Enabled {
		race.Spoil(b.B)
		return
	}
	if class, capacity := classOf(cap(b.B)); class >= 0 && cap(b.B) == capacity {
		pools[class].Put(b)
	}
}
