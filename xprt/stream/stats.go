package stream

import (
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// counters are a Server's. Their methods do nothing on nil, which is what a link
// of no Server has.
type counters struct {
	calls, errors, strays, refused atomic.Uint64
	sent, received                 atomic.Uint64
	waits                          atomic.Uint64
	waited                         atomic.Int64
}

func (c *counters) countReceived(size int, wait time.Duration) {
	if c != nil {
		c.received.Add(uint64(size))
		c.countWait(wait)
	}
}

func (c *counters) countWait(wait time.Duration) {
	if c != nil && wait > 0 {
		c.waits.Add(1)
		c.waited.Add(int64(wait))
	}
}

func (c *counters) countReply(size int, err error) {
	if c != nil {
		c.calls.Add(1)
		c.sent.Add(uint64(size))
		if err != nil {
			c.errors.Add(1)
		}
	}
}

func (c *counters) countStray() {
	if c != nil {
		c.strays.Add(1)
	}
}

// Stats returns those of the counters that have a meaning on a stream: Calls,
// Errors, Strays (such as repeats that were dropped), BytesSent, BytesReceived,
// CreditWaits and CreditWait (for memory), Refused, Retransmits, TelemetryDropped,
// Connections, InFlight and Memory. It works after Close too.
func (s *Server) Stats() xprt.Stats {
	s.once.Do(s.init)
	c := &s.counters
	stats := xprt.Stats{
		Calls: c.calls.Load(), Errors: c.errors.Load(), Strays: c.strays.Load(), Refused: c.refused.Load(),
		BytesSent: c.sent.Load(), BytesReceived: c.received.Load(),
		CreditWaits: c.waits.Load(), CreditWait: time.Duration(c.waited.Load()),
		Memory: s.memory.calls.InUse() + s.memory.replies.InUse(), TelemetryDropped: s.observer.Dropped(),
	}
	stats.Retransmits, _ = s.observer.Network()
	for _, k := range s.life.Conns() {
		k.mu.Lock()
		stats.InFlight += k.running + len(k.queued)
		if !k.closed {
			stats.Connections++
		}
		k.mu.Unlock()
	}
	return stats
}

// snapshot returns the Stats in the form that the metrics take.
func (s *Server) snapshot() *observe.Counters {
	stats, c := s.Stats(), new(observe.Counters)
	c.N[observe.Calls], c.N[observe.Errors], c.N[observe.Strays], c.N[observe.Refused] = stats.Calls, stats.Errors, stats.Strays, stats.Refused
	c.N[observe.BytesSent], c.N[observe.BytesReceived] = stats.BytesSent, stats.BytesReceived
	c.N[observe.CreditWaits], c.N[observe.CreditWaitNanos] = stats.CreditWaits, uint64(stats.CreditWait)
	c.N[observe.InFlight], c.N[observe.Memory] = uint64(stats.InFlight), uint64(stats.Memory)
	return c
}
