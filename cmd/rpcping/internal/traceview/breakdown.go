package traceview

import (
	"slices"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/histogram"
	"github.com/xprtrdma/xprtrdma/trace"
)

// A Part is one stage of a call's life.
type Part int

// The parts, in order. A call has WireAndServer in place of Wire and Server
// when only its client was traced.
const (
	CreditWait    Part = iota // for a credit or a connection
	Registration              // choosing chunks and mapping their memory
	WireAndServer             // from posting the call to receiving the reply
	Wire                      // of that, what is not Server, so RDMA Reads and Writes too
	Server                    // waiting for memory and for a goroutine, and the handler
	Invalidation              // from the reply to the last LOCAL_INV
	Finish                    // what the client does after that
	NumParts
)

func (p Part) String() string {
	return [NumParts]string{"credit wait", "registration", "wire and server", "wire", "server", "invalidation", "finish"}[p]
}

// A Breakdown is the time in each part.
type Breakdown [NumParts]time.Duration

// Largest is the part that took longest.
func (b Breakdown) Largest() Part { return Part(slices.Index(b[:], slices.Max(b[:]))) }

// Breakdown splits the duration of the call's Main end.
func (c Call) Breakdown() Breakdown {
	var b Breakdown
	left := c.Main().Duration
	take := func(d time.Duration) time.Duration {
		d = max(0, min(d, left))
		left -= d
		return d
	}
	if c.Client == nil {
		b[Server] = take(c.Server.working())
		b[Wire] = left
		return b
	}

	b[CreditWait] = take(c.Client.Wait)
	b[Registration] = take(c.Client.Map)
	away := take(c.Client.Replied - b[CreditWait] - b[Registration])
	if c.Server == nil {
		b[WireAndServer] = away
	} else {
		b[Server] = min(away, c.Server.working())
		b[Wire] = away - b[Server]
	}
	var invalidated time.Duration
	for _, s := range c.Client.Spans {
		if strings.HasPrefix(s.Name, "wc_li") {
			invalidated = max(invalidated, s.Start+s.Duration)
		}
	}
	b[Invalidation] = take(invalidated - c.Client.Replied)
	b[Finish] = left
	return b
}

// working is a server's time before its reply, less that spent pulling Read chunks.
func (e *End) working() time.Duration {
	if e.WaitingFor == trace.ForRead.String() || e.WaitingFor == trace.ForSend.String() {
		return e.Wait // The request that it waits for has no span yet.
	}
	total, covered := e.Replied, time.Duration(0)
	for _, s := range e.Spans {
		if end := s.Start + s.Duration; s.Name == "wc_read" && end > covered {
			total -= end - max(s.Start, covered)
			covered = end
		}
	}
	return max(total, 0)
}

// Parts lists the parts that the call's ends can tell apart.
func (c Call) Parts() []Part {
	switch {
	case c.Client == nil:
		return []Part{Wire, Server}
	case c.Server == nil:
		return []Part{CreditWait, Registration, WireAndServer, Invalidation, Finish}
	}
	return []Part{CreditWait, Registration, Wire, Server, Invalidation, Finish}
}

// BestKnown returns the calls that have both ends. If there are none it returns
// those that have a client, and failing that all. It leaves out the calls that
// had not ended, unless there are no others.
func BestKnown(calls []Call) []Call {
	if ended := slices.DeleteFunc(slices.Clone(calls), func(c Call) bool { return c.Main().WaitingFor != "" }); len(ended) > 0 {
		calls = ended
	}
	for _, lacks := range []func(Call) bool{
		func(c Call) bool { return c.Client == nil || c.Server == nil },
		func(c Call) bool { return c.Client == nil },
	} {
		if some := slices.DeleteFunc(slices.Clone(calls), lacks); len(some) > 0 {
			return some
		}
	}
	return calls
}

// A Summary is the distribution of many calls' times.
type Summary struct {
	Total histogram.Histogram
	Parts [NumParts]histogram.Histogram
}

// Summarize is meant for calls that have the same Parts, as BestKnown's do.
func Summarize(calls []Call) *Summary {
	s := new(Summary)
	for _, c := range calls {
		s.Total.Add(c.Main().Duration)
		for p, d := range c.Breakdown() {
			s.Parts[p].Add(d)
		}
	}
	return s
}

// Mean is the average call's breakdown.
func (s *Summary) Mean() Breakdown {
	var b Breakdown
	for p := range b {
		b[p] = s.Parts[p].Mean()
	}
	return b
}
