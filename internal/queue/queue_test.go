package queue

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
)

// The clock stands still in this test, so only a crowd can start a round.
func TestCrowdDoesNotWait(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		q, handled := &Queue[int]{Gather: time.Hour}, 0
		put := func(n int) {
			for i := range n {
				q.Put(i, 4*crowd)
			}
		}
		q.Handle = func(items []int) {
			if handled == 0 {
				put(crowd) // This one forms during a round.
			}
			handled += len(items)
		}
		put(crowd - 1)
		if synctest.Wait(); q.Len() != crowd-1 {
			t.Errorf("%d items are left before there was a crowd", q.Len())
		}
		put(1)
		if synctest.Wait(); handled != 2*crowd {
			t.Errorf("%d items were handled, of %d", handled, 2*crowd)
		}
	})
}
