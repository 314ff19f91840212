package record

import (
	"math/bits"
	"sync"
)

// A Buffer is pooled memory. Using it after Release is a fault; not releasing
// it is not.
type Buffer struct {
	B []byte
}

// Class n holds 1<<n bytes and the slack, so that a power of two with its
// headers does not take the next power.
const (
	minClass = 9
	maxClass = 30
	slack    = 512
)

var pools [maxClass + 1]sync.Pool

func classOf(size int) int {
	return max(bits.Len(uint(max(size-slack, 1)-1)), minClass)
}

// Get returns a buffer of that length. It may hold the bytes of another
// message: send only what has been written to it since.
func Get(size int) *Buffer {
	class := classOf(size)
	if class > maxClass {
		return &Buffer{make([]byte, size)}
	}
	b, ok := pools[class].Get().(*Buffer)
	if !ok {
		b = &Buffer{make([]byte, 1<<class+slack)}
	}
	b.B = b.B[:size]
	return b
}

// Release gives the buffer back. A nil Buffer is allowed.
func (b *Buffer) Release() {
	if b == nil {
		return
	}
	if class := classOf(cap(b.B)); class <= maxClass && cap(b.B) == 1<<class+slack {
		pools[class].Put(b)
	}
}
