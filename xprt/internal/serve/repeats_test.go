package serve

import (
	"slices"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
)

func TestWhenRepeatsArePassedOn(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var s Repeats
		var passed []time.Duration
		began := time.Now()
		s.Raise() // before the call has been sent
		s.Watch(func() { passed = append(passed, time.Since(began)/time.Second) })
		for _, at := range []time.Duration{5, 15, 21, 22, 100, 101} {
			time.Sleep(at*time.Second - time.Since(began))
			s.Raise()
		}
		s.Stop()
		time.Sleep(time.Hour)
		if want := []time.Duration{20, 40, 100}; !slices.Equal(passed, want) {
			t.Errorf("passed on at %d s, want %d", passed, want)
		}
	})
}
