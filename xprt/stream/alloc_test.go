//go:build !race

package stream_test

import "testing"

// The race detector makes sync.Pool drop items, so this runs only without it.
func TestLaneAllocatesNothing(t *testing.T) {
	for _, size := range []int{100, 65536} {
		if n := testing.AllocsPerRun(200, reader(t, size)); n != 0 {
			t.Errorf("a READ of %d bytes takes %v allocations", size, n)
		}
	}
}
