package nfs

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	leastBufferBits = 12
	leastBuffer     = 1 << leastBufferBits
)

// heapBuffers has a pool for each power of two from leastBuffer to maxBlock.
var heapBuffers [9]sync.Pool

// A buffer is memory that counts against a budget until it is freed.
type buffer struct {
	bytes  []byte
	budget *budget
	pinned bool
}

// A budget bounds the memory of a mount's reads, or of its writes. Nobody waits for
// it: without a buffer, an operation goes straight to the server.
type budget struct {
	limit  int64
	used   atomic.Int64
	pinned *pinnedBuffers
}

func bufferClass(size int) int { return max(bits.Len(uint(size-1)), leastBufferBits) - leastBufferBits }

// get returns a buffer of at least size bytes, which is from 1 to maxBlock, or nil
// if the budget is used up. The buffer is not cleared.
func (b *budget) get(size int) *buffer {
	class := bufferClass(size)
	size = leastBuffer << class
	if b.used.Add(int64(size)) > b.limit {
		b.used.Add(-int64(size))
		return nil
	}
	buf := b.pinned.get(size)
	if buf == nil {
		buf, _ = heapBuffers[class].Get().(*buffer)
	}
	if buf == nil {
		buf = &buffer{bytes: make([]byte, size)}
	}
	buf.budget = b
	return buf
}

// free does nothing for nil.
func (buf *buffer) free() {
	if buf == nil {
		return
	}
	b := buf.budget
	buf.budget = nil
	b.used.Add(-int64(len(buf.bytes)))
	if buf.pinned {
		b.pinned.put(buf)
	} else {
		heapBuffers[bufferClass(len(buf.bytes))].Put(buf)
	}
}

// pinnedBuffers are blocks from the provider, which a NIC can use without registering
// them for each call. They count against the limit on locked memory, so there are
// only enough for one transfer in each direction.
type pinnedBuffers struct {
	memory verbs.Allocator
	size   int // of each, or 0 if there are none

	mu     sync.Mutex
	idle   []*buffer
	unmade int
	closed bool
}

func (p *pinnedBuffers) get(size int) *buffer {
	if size != p.size {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		buf := p.idle[last]
		p.idle = p.idle[:last]
		return buf
	}
	if p.unmade == 0 || p.closed {
		return nil
	}
	p.unmade--
	bytes, err := p.memory.Alloc(size)
	if err != nil {
		return nil
	}
	return &buffer{bytes: bytes, pinned: true}
}

func (p *pinnedBuffers) put(buf *buffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		p.memory.Free(buf.bytes)
	} else {
		p.idle = append(p.idle, buf)
	}
}

// close frees the idle buffers, and those in use when they come back.
func (p *pinnedBuffers) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, buf := range p.idle {
		p.memory.Free(buf.bytes)
	}
	p.idle, p.closed = nil, true
}
