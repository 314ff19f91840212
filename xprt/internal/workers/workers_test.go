package workers

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
)

// A bubble fails its test if a worker is left when it ends.

type task func()

func (t task) Work() { t() }

func (p *Pool) countIdle() int {
	synctest.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.idle)
}

func TestPoolGrowsAndShrinks(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var p Pool
		for range 10 {
			p.Run(task(func() { time.Sleep(time.Second) }))
		}
		time.Sleep(time.Second)
		if n := p.countIdle(); n != 10 {
			t.Fatalf("%d workers have run their tasks side by side, want 10", n)
		}
		for range 30 {
			p.Run(task(func() {}))
			time.Sleep(trimEvery / 10)
		}
		if n := p.countIdle(); n != 1 {
			t.Errorf("%d workers are kept for one task at a time", n)
		}
		time.Sleep(2 * trimEvery)
		if n := p.countIdle(); n != 0 {
			t.Errorf("%d workers are kept for no task", n)
		}
	})
}

func TestRunAfterGoexitAndClose(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var p Pool
		ran := make(chan struct{})
		signal := task(func() { ran <- struct{}{} })
		p.Run(task(runtime.Goexit))
		synctest.Wait()
		p.Run(signal)
		p.Close() // while that task runs
		p.Run(signal)
		<-ran
		<-ran
		if n := p.countIdle(); n != 0 {
			t.Errorf("%d workers outlive Close", n)
		}
	})
}
