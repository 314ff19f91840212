package bubble

import (
	"runtime"
	"testing"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/race"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestProcessors(t *testing.T) {
	const outside = 3
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(outside))
	inside := outside
	if race.Enabled {
		inside = 1
	}
	check := func(when string, want int) {
		if got := runtime.GOMAXPROCS(0); got != want {
			t.Errorf("%s there are %d processors, want %d", when, got, want)
		}
	}

	started, end, ended := make(chan struct{}), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		t.Run("first", func(t *testing.T) {
			Test(t, func(*testing.T) {
				check("in the first bubble", inside)
				close(started)
				<-end
			})
		})
	}()
	<-started
	Test(t, func(*testing.T) {
		close(end)
		<-ended
		check("in a bubble that outlives the first", inside)
	})
	check("after both", outside)
}
