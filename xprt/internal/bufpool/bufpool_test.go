package bufpool

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
)

type counting struct{ bytes atomic.Int64 }

func (c *counting) Alloc(n int) ([]byte, error) { c.bytes.Add(int64(n)); return make([]byte, n), nil }
func (c *counting) Free(b []byte)               { c.bytes.Add(-int64(len(b))) }

func TestClasses(t *testing.T) {
	sizes := map[int]int{}
	for n := 0; n < 1<<30; n += 1 + n/100 {
		index, size := classOf(n)
		if again, same := classOf(size); size < n || n > 256 && size > n+n/4 || again != index || same != size {
			t.Fatalf("%d bytes are in class %d of %d bytes", n, index, size)
		}
		if other, ok := sizes[index]; ok && other != size {
			t.Fatalf("class %d has %d and %d bytes", index, other, size)
		}
		sizes[index] = size
	}
}

func TestIdleMemoryIsBoundedAndGoesBack(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var alloc counting
		p := New(&alloc, 2048)
		get := func() []byte {
			b, err := p.Get(1000)
			if err != nil || len(b) != 1000 {
				t.Fatalf("got %d bytes, %v", len(b), err)
			}
			return b
		}
		expect := func(want int64) {
			t.Helper()
			if synctest.Wait(); alloc.bytes.Load() != want {
				t.Fatalf("%d bytes are allocated, want %d", alloc.bytes.Load(), want)
			}
		}
		for _, b := range [][]byte{get(), get(), get()} {
			p.Put(b)
		}
		expect(2048)
		for range 3 {
			p.Put(get())
			time.Sleep(trimEvery)
			synctest.Wait()
		}
		expect(1024)
		time.Sleep(2 * trimEvery)
		expect(0)

		held := get()
		p.Put(get())
		p.Close()
		expect(1024)
		p.Put(held)
		expect(0)
	})
}

func TestPoolsShareAnAllowance(t *testing.T) {
	const size = 2 * maxUncounted
	var alloc counting
	shared := &Allowance{Limit: 3 * size}
	cycle := func(p *Pool, want int64) {
		t.Helper()
		a, _ := p.Get(size)
		b, _ := p.Get(size)
		p.Put(a)
		p.Put(b)
		if got := alloc.bytes.Load(); got != want {
			t.Fatalf("%d bytes are kept, want %d", got, want)
		}
	}
	first, second := New(&alloc, 1<<20).Within(shared), New(&alloc, 1<<20).Within(shared)
	defer second.Close()
	cycle(first, 2*size)
	cycle(second, 3*size)
	cycle(first, 3*size)
	first.Close()
	cycle(second, 2*size)
}
