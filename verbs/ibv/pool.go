//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"slices"
	"sync"
	"time"
)

const (
	minPoolShift = 8

	// The blocks for one size of slot double from minBlock bytes to maxBlock, or
	// to maxCopy where locked memory is short.
	minBlock = 16 << 10
	maxBlock = 1 << 20

	// blockLifetime is how long a block may lie unused before it is freed.
	blockLifetime = 10 * time.Second
)

// A pool is memory that stays open to one connection's peer, so that a small buffer
// can be copied in place of being given a key of its own.
//
// Its keys are in the connection's own domain. The blocks that the peer can read start
// as zeros, and hold nothing but what is meant for that peer. The others it can only write.
type pool struct {
	// mu is apart from the queue pair's, because any goroutine that needs locked memory
	// may take idle blocks away.
	mu      sync.Mutex
	classes [2][maxCopyShift - minPoolShift + 1][]*block // by direction and size
	timer   *time.Timer                                  // runs while there are blocks
}

// A block is a registration that is cut into equal slots.
type block struct {
	pool  *pool
	reg   *registration
	slots int

	// Guarded by the pool's mu.
	free [][]byte
	used bool // since the timer last fired
}

// pools has those that have blocks. It is a set of *pool.
var pools sync.Map

// class returns the list of blocks for a buffer, and the size of their slots.
func (p *pool) class(size int, sink bool) (list *[]*block, slot int) {
	direction, shift := 0, max(shiftFor(size), minPoolShift)
	if sink {
		direction = 1
	}
	return &p.classes[direction][shift-minPoolShift], 1 << shift
}

// take returns a free slot, or a nil block.
func (p *pool) take(size int, sink bool) ([]byte, *block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	list, _ := p.class(size, sink)
	for _, b := range *list {
		if last := len(b.free) - 1; last >= 0 {
			buf := b.free[last]
			b.free, b.used = b.free[:last], true
			return buf[:size], b
		}
	}
	return nil, nil
}

// grow is take, but registers another block in d if it has to.
func (p *pool) grow(d *domain, size int, sink bool, n need) ([]byte, *block, error) {
	if buf, b := p.take(size, sink); b != nil {
		return buf, b, nil
	}
	limit, access := maxBlock, C.uint(remoteRead)
	if !memlockIsAmple() {
		limit = maxCopy
	}
	if sink {
		access = localWrite | remoteWrite
	}
	p.mu.Lock()
	list, slot := p.class(size, sink)
	length := min(max(slot, minBlock)<<min(len(*list), 8), limit)
	p.mu.Unlock()

	mem, err := heap.getZeroed(length)
	if err != nil {
		return nil, nil, err
	}
	b := &block{pool: p, slots: length / slot, used: true}
	if b.reg, err = d.register(mem, access|relaxed, n); err != nil {
		heap.put(mem)
		return nil, nil, err
	}
	b.reg.backing = mem
	b.free = slices.AppendSeq(make([][]byte, 0, b.slots), slices.Chunk(mem[slot:], slot))

	p.mu.Lock()
	defer p.mu.Unlock()
	*list = append(*list, b)
	if p.timer == nil {
		p.timer = time.AfterFunc(blockLifetime, p.age)
		pools.Store(p, nil)
	}
	return mem[:size:slot], b, nil
}

// put takes back a slot.
func (b *block) put(buf []byte) {
	b.pool.mu.Lock()
	b.free = append(b.free, buf)
	b.pool.mu.Unlock()
	announceRoom()
}

func (b *block) idle() bool { return len(b.free) == b.slots }

// age frees the blocks that have not been used since it last ran.
func (p *pool) age() {
	p.drop(func(b *block) bool {
		stale := b.idle() && !b.used
		b.used = false
		return stale
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.timer != nil {
		p.timer.Reset(blockLifetime)
	}
}

// dropMu is held while blocks are freed, so that close waits for whoever else is
// freeing some. It comes before a pool's mu.
var dropMu sync.Mutex

// drop frees the blocks that unwanted picks, which runs under mu.
func (p *pool) drop(unwanted func(*block) bool) {
	dropMu.Lock()
	defer dropMu.Unlock()
	var dropped []*block
	left := 0
	p.mu.Lock()
	for direction := range p.classes {
		for i, list := range p.classes[direction] {
			var kept []*block
			for _, b := range list {
				if unwanted(b) {
					dropped = append(dropped, b)
				} else {
					kept = append(kept, b)
				}
			}
			p.classes[direction][i] = kept
			left += len(kept)
		}
	}
	if left == 0 && p.timer != nil {
		p.timer.Stop()
		p.timer = nil
		pools.Delete(p)
	}
	p.mu.Unlock()
	for _, b := range dropped {
		_ = b.reg.release() // After a failure the memory is never used again.
	}
}

// close frees all blocks. Nothing may use the pool any more.
func (p *pool) close() { p.drop(func(*block) bool { return true }) }

// evictBlocks frees idle blocks until size bytes are free, and returns how many are.
func evictBlocks(size int) (freed int) {
	for p := range pools.Range {
		if freed >= size {
			break
		}
		p.(*pool).drop(func(b *block) bool {
			if freed >= size || !b.idle() {
				return false
			}
			freed += b.reg.size
			return true
		})
	}
	return freed
}
