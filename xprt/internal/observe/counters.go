package observe

import (
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// The indexes of Counters.N. xprt.Stats says what they mean.
const (
	Calls = iota
	Errors
	Strays
	BytesSent
	BytesReceived
	ReadChunks
	WriteChunks
	ReplyChunks
	LongCalls
	RegMR
	LocalInv
	RemoteInv
	CreditWaits
	CreditWaitNanos
	Reconnects
	Resends
	Refused

	// The Observer counts these itself.
	retransmits
	socketDrops
	droppedRecords
	droppedMeasurements
	droppedLogs

	// These are levels, which are set only in a snapshot.
	Connections
	Credits
	InFlight
	MRs
	MRsInUse
	Memory

	numCounters
)

// An Outcome is a kind of completion with a status.
type Outcome struct {
	Kind   trace.Kind
	Status verbs.Status
}

// Counters are plain numbers, guarded by a lock that their owner holds anyway.
type Counters struct {
	N         [numCounters]uint64
	succeeded [trace.Atomic + 1]uint64
	failed    map[Outcome]uint64
}

func (c *Counters) count(o Outcome, n uint64) {
	if o.Status == verbs.StatusSuccess {
		c.succeeded[o.Kind] += n
		return
	}
	if c.failed == nil {
		c.failed = make(map[Outcome]uint64)
	}
	c.failed[o] += n
}

// Completions yields the count of each outcome that has occurred.
func (c *Counters) Completions(yield func(Outcome, uint64) bool) {
	for k, n := range c.succeeded {
		if n > 0 && !yield(Outcome{Kind: trace.Kind(k)}, n) {
			return
		}
	}
	for o, n := range c.failed {
		if !yield(o, n) {
			return
		}
	}
}

// Add adds other to c.
func (c *Counters) Add(other *Counters) {
	for i, n := range other.N {
		c.N[i] += n
	}
	for o, n := range other.Completions {
		c.count(o, n)
	}
}
