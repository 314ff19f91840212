package xprt

import (
	"slices"
	"sync"
	"time"
)

// workerIdle is how long a worker may stay unused before it ends.
const workerIdle = 5 * time.Second

// workers run handlers. The one that ran last runs next, since its stack has
// grown already and is still in the cache. Credits bound their number.
type workers struct {
	mu     sync.Mutex
	idle   []chan *serverCall
	unused int // the fewest that were idle since the last trim
	timer  *time.Timer
	closed bool
}

// run hands a call to a worker. It does not block.
func (p *workers) run(s *serverCall) {
	p.mu.Lock()
	last := len(p.idle) - 1
	if last < 0 {
		p.mu.Unlock()
		go p.work(s)
		return
	}
	next := p.idle[last]
	p.idle, p.unused = p.idle[:last], min(p.unused, last)
	p.mu.Unlock()
	next <- s
}

func (p *workers) work(s *serverCall) {
	next := make(chan *serverCall, 1)
	for ; s != nil; s = <-next {
		s.work()
		p.mu.Lock()
		if p.closed {
			p.mu.Unlock()
			return
		}
		p.idle = append(p.idle, next)
		if p.timer == nil {
			p.timer = time.AfterFunc(workerIdle, p.trim)
		}
		p.mu.Unlock()
	}
}

func (p *workers) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dismiss(p.unused)
	if len(p.idle) == 0 {
		p.timer = nil
	} else {
		p.timer.Reset(workerIdle)
	}
}

// dismiss ends the n workers that have been idle longest.
func (p *workers) dismiss(n int) {
	for _, next := range p.idle[:n] {
		close(next)
	}
	p.idle = slices.Delete(p.idle, 0, n)
	p.unused = len(p.idle)
}

func (p *workers) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.dismiss(len(p.idle))
	if p.timer != nil {
		p.timer.Stop()
	}
}
