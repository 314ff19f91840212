//go:build ibv && cgo && linux

package ibv

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// Buffers never overlap, come zeroed and aligned, and leave nothing mapped.
func TestAllocAndFree(t *testing.T) {
	for _, limit := range []int64{8 << 20, ampleMemlock} {
		memlock.limit.Store(limit)
		allocAndFree(t, limit == ampleMemlock)
	}
}

func allocAndFree(t *testing.T, carved bool) {
	p, random := New(nil), rand.New(rand.NewPCG(1, 2))
	sizes := []int{0, 1, 64, 65, 256, 4096, maxSlot, maxSlot + 1, slabSize, 200_000}
	var live [][]byte
	free := func(i int) {
		b := live[i]
		if len(b) > 0 && bytes.Count(b, b[:1]) != len(b) {
			t.Fatalf("a buffer of %d bytes was overwritten", len(b))
		}
		p.Free(b[:0])
		live = slices.Delete(live, i, i+1)
	}
	heap.addUser(1)
	for step := range 1500 {
		if len(live) > 0 && random.IntN(100) < 45 {
			free(random.IntN(len(live)))
			continue
		}
		size := sizes[random.IntN(len(sizes))]
		b, err := p.Alloc(size)
		if err != nil || len(b) != size || address(b)%8 != 0 || bytes.Count(b, []byte{0}) != size {
			t.Fatalf("Alloc(%d): %d bytes at %#x, %v; want them aligned and zero", size, len(b), address(b), err)
		}
		if a := heap.find(b); a == nil || heap.find(b[size/2:size/2+size/4]) != a {
			t.Fatalf("a buffer of %d bytes is not found in its arena", size)
		}
		if (heap.find(b).parent != nil) != carved {
			t.Fatalf("a buffer of %d bytes: want it on huge pages: %t", size, carved)
		}
		copy(b, bytes.Repeat([]byte{byte(step) | 1}, size))
		live = append(live, b)
	}
	for len(live) > 0 {
		free(0)
	}
	if n := len(heap.spare); n == 0 || n > maxSpareArenas {
		t.Errorf("%d arenas are kept for a queue pair, want 1 to %d", n, maxSpareArenas)
	}
	heap.addUser(-1)
	if n := len(heap.mappings()); n != 0 {
		t.Errorf("%d arenas are left", n)
	}
}

func TestAllocMisuse(t *testing.T) {
	p := New(nil)
	for _, size := range []int{-1, maxAlloc + 1} {
		if _, err := p.Alloc(size); !errors.Is(err, verbs.ErrInvalidRequest) {
			t.Errorf("Alloc(%d): %v", size, err)
		}
	}
	kept, twice := alloc(t, p, 100), alloc(t, p, 100)
	p.Free(nil)
	p.Free(make([]byte, 100))
	p.Free(kept[8:])
	p.Free(twice)
	p.Free(twice)
	a, b := alloc(t, p, 100), alloc(t, p, 100)
	if address(a) == address(b) || address(a) == address(kept) || address(b) == address(kept) {
		t.Error("a wrong Free made two buffers share a slot")
	}
}
