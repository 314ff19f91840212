package serve

import (
	"sync"
	"time"
)

// Hold is how long a gateway gives its server to answer, each time that it has
// sent a call, before it passes a repeat on. Most repeats are of calls that are
// only slow, and a server with no reply cache would run those twice.
const Hold = 20 * time.Second

// Repeats tells a gateway that its client has sent one call again. The zero value
// is ready.
//
// A reply cache, and a TCP server, keep such a repeat from the handler while the
// first copy is running. But a gateway's call runs for as long as its server does
// not answer, and that server may have dropped it and be waiting for the repeat.
type Repeats struct {
	mu      sync.Mutex
	pending bool   // a repeat has come and has not been passed on
	pass    func() // nil unless a gateway is watching
	sent    time.Time
	timer   *time.Timer
}

// Raise notes a repeat. All those that come during one Hold count as one.
func (s *Repeats) Raise() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.pending {
		s.pending = true
		s.schedule()
	}
}

// Watch says that the call is being sent now. Until Stop, pass is called
// whenever a repeat is due. It runs under the lock of s, and must not block.
func (s *Repeats) Watch(pass func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pass, s.sent = pass, time.Now()
	s.schedule()
}

// Stop ends the watch. Once it has returned, pass is not called again.
func (s *Repeats) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pass = nil
	if s.timer != nil {
		s.timer.Stop()
	}
}

// Watched reports whether Watch has been called. If so, s must not be used for another
// call: it may have a repeat pending, and the client's connection may yet raise one.
func (s *Repeats) Watched() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.sent.IsZero()
}

func (s *Repeats) schedule() {
	if s.pending && s.pass != nil {
		s.timer = time.AfterFunc(Hold-time.Since(s.sent), s.due)
	}
}

func (s *Repeats) due() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending && s.pass != nil {
		s.pending, s.sent = false, time.Now()
		s.pass()
	}
}
