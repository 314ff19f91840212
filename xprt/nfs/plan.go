package nfs

import (
	"cmp"
	"sync"
)

// A plan is how large transfers in one direction are cut up.
type plan struct {
	block int // bytes in a call
	depth int // calls in flight
}

// plan takes the block size that the user asked for, or 0, and the server's.
func (c *caller) plan(asked int, sizes blockSizes) plan {
	// A NIC must pin what is in flight, and this is half the usual limit on locked memory.
	const inFlight, page = 4 << 20, 4096
	most := min(cmp.Or(sizes.most, sizes.preferred, defaultBlock), maxBlock)
	if most > page {
		most -= most % page
	}
	block := int(min(cmp.Or(uint64(asked), sizes.preferred, most), most))
	depth := min(max(inFlight/block, 4), 32) * max(c.Transport.Connections, 1) * len(c.routes)
	return plan{block, cmp.Or(c.Depth, min(depth, maxDepth))}
}

// run cuts size bytes into blocks, and calls move for each, with up to p.depth at
// once. move returns how many of its bytes it moved. After one that falls short no
// more are started. The result is the number of bytes up to the first gap, and the
// error there.
//
// The blocks in flight are left to end, since cancelling a call can cost a NIC its
// connection, and a cancelled WRITE could land at any later time.
func (p plan) run(size int, move func(start, end int) (int, error)) (n int, err error) {
	var mu sync.Mutex
	next := 0
	n = size
	work := func() {
		mu.Lock()
		defer mu.Unlock()
		for next < n {
			start := next
			next += min(p.block, size-start)
			end := next
			mu.Unlock()
			moved, moveErr := move(start, end)
			mu.Lock()
			if moved < end-start && start+moved < n {
				n, err = start+moved, moveErr
			}
		}
	}
	var helpers sync.WaitGroup
	for range min(p.depth-1, (size-1)/p.block) {
		helpers.Go(work)
	}
	work()
	helpers.Wait()
	return n, err
}
