package observe

import (
	"net"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// A path remembers up to maxReadings readings, at least readingsApart apart.
	maxReadings   = 8
	readingsApart = time.Second

	// callsShare is how long one reading does for the calls that end. A reading
	// may take a system call, and every call may be traced.
	callsShare = time.Millisecond
)

// A path follows the network's counters for a connection. No call pays to read
// them at its start. One that turns out to matter is compared with an earlier
// reading instead. A path is safe for concurrent use.
type path struct {
	mu      sync.Mutex
	counted func() (trace.Network, bool) // nil if there is no connection
	latest  reading
	earlier []reading // the oldest first
}

type reading struct {
	at int64
	trace.Network
}

func countersOfQP(qp verbs.QP) func() (trace.Network, bool) {
	return func() (trace.Network, bool) {
		info := qp.Info()
		return trace.Network{
			RoundTrip: info.RoundTrip, Retransmits: info.Retransmits, OutOfOrder: info.OutOfOrder, SocketDrops: info.SocketDrops,
			PortErrors: info.PortErrors, PortCongestion: info.PortCongestion,
		}, true
	}
}

func countersOfTCP(conn net.Conn) func() (trace.Network, bool) {
	return func() (trace.Network, bool) {
		stats, ok := packetio.ReadTCPStats(conn)
		return trace.Network{RoundTrip: stats.RoundTrip, Retransmits: stats.Retransmits, OutOfOrder: stats.OutOfOrder}, ok
	}
}

// read returns the counters since the connection began, as they were at most
// maxAge ago.
func (p *path) read(maxAge time.Duration) trace.Network {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := flight.Now()
	if p.counted == nil || time.Duration(now-p.latest.at) < maxAge {
		return p.latest.Network
	}
	if n := len(p.earlier); n == 0 || time.Duration(p.latest.at-p.earlier[n-1].at) >= readingsApart {
		p.earlier = append(p.earlier[max(n-maxReadings+1, 0):], p.latest)
	}
	p.latest.at = now
	if counters, ok := p.counted(); ok {
		p.latest.Network = counters
	}
	return p.latest.Network
}

// since returns what has been counted since the last reading before start. If
// that has been forgotten, it counts from the oldest.
func (p *path) since(start int64) trace.Network {
	n := p.read(callsShare)
	p.mu.Lock()
	defer p.mu.Unlock()
	var before reading
	for i, r := range p.earlier {
		if i == 0 || r.at <= start {
			before = r
		}
	}
	return trace.Network{
		RoundTrip:      n.RoundTrip,
		Retransmits:    growth(before.Retransmits, n.Retransmits),
		OutOfOrder:     growth(before.OutOfOrder, n.OutOfOrder),
		SocketDrops:    growth(before.SocketDrops, n.SocketDrops),
		PortErrors:     growth(before.PortErrors, n.PortErrors),
		PortCongestion: growth(before.PortCongestion, n.PortCongestion),
	}
}

// growth allows for a counter that has been reset.
func growth(from, to uint64) uint64 { return max(from, to) - from }
