// Package traceview reads traces of RPCs, joins the two ends of each call by
// its XID, and says where the time went. It reads spans as --trace writes them
// and the text of Linux's rpcrdma tracepoints, and exports both.
//
// Its strings come from the files as they are: escape them before printing.
package traceview

import (
	"cmp"
	"slices"
	"time"
)

// A Span is one work request, from post to completion.
type Span struct {
	Name, Status    string
	CQ, ID          uint32
	Start, Duration time.Duration // Start counts from its End's
	Bytes           uint32
	Silent          bool // it asked for no completion, so it has no Status and no Duration
}

// Success is the Status of a request that succeeded.
const Success = "SUCCESS"

// An End is a call as its client or its server saw it.
type End struct {
	Server bool
	XID    uint32

	// Method is empty in Linux's traces. Error is empty unless the call failed.
	Method, Chunks, Error string

	// WaitingFor is set if the call had not ended when the trace did. Duration is
	// then its age at that time.
	WaitingFor string

	// Start is on the clock of the machine that made the trace.
	Start, Duration time.Duration

	Wait    time.Duration // a client's for a credit, a server's for memory
	Map     time.Duration // a client's time to choose and register chunks
	Handler time.Duration // a server's

	// Replied is how long after Start the client got the reply, or the server
	// began to send it. It is Duration if that never happened.
	Replied time.Duration

	Spans []Span // in order of Start

	link      Link
	path      Path
	bytes     int64    // of the call and its reply
	ids       spanIDs  // empty in Linux's traces
	procedure [3]int64 // program, version and procedure, or zeros if unknown
}

// A Call has at least one of its ends.
type Call struct{ Client, Server *End }

// Main is the client's end, or failing that the server's.
func (c Call) Main() *End { return cmp.Or(c.Client, c.Server) }

// Method is the call's name at either end.
func (c Call) Method() string {
	if c.Main().Method == "" && c.Server != nil {
		return c.Server.Method
	}
	return c.Main().Method
}

// Error is the call's failure at either end, if any.
func (c Call) Error() string { return cmp.Or(c.Main().Error, cmp.Or(c.Server, c.Client).Error) }

// Join pairs the ends that have one XID and could be the same call. Where there
// are several, later ones pair first: a call that was sent twice is answered by
// its second arrival. The calls are in the order in which they started.
func Join(ends []*End) []Call {
	ends = slices.Clone(ends)
	slices.SortStableFunc(ends, func(a, b *End) int { return cmp.Compare(a.Start, b.Start) })
	servers := map[uint32][]*End{}
	for _, e := range ends {
		if e.Server {
			servers[e.XID] = append(servers[e.XID], e)
		}
	}

	const maxTries = 16 // keeps a file full of one XID from taking quadratic time
	peers := map[*End]*End{}
	for _, client := range slices.Backward(ends) {
		if client.Server {
			continue
		}
		same := servers[client.XID]
		for i := len(same) - 1; i >= max(0, len(same)-maxTries); i-- {
			if server := same[i]; sameProcedure(client, server) {
				peers[client], peers[server] = server, client
				servers[client.XID] = slices.Delete(same, i, i+1)
				break
			}
		}
	}

	var calls []Call
	for _, e := range ends {
		if !e.Server {
			calls = append(calls, Call{Client: e, Server: peers[e]})
		} else if peers[e] == nil {
			calls = append(calls, Call{Server: e})
		}
	}
	return calls
}

func sameProcedure(a, b *End) bool {
	var unknown [3]int64
	return a.procedure == b.procedure || a.procedure == unknown || b.procedure == unknown
}

// hung tells a call that hung from one that was merely in flight when its trace ended.
func (e *End) hung() bool { return e.WaitingFor != "" && e.Duration >= time.Second }

// Slowest returns the n calls that took longest, the longest first. A call that
// hung comes before any that ended.
func Slowest(calls []Call, n int) []Call {
	calls = slices.Clone(calls)
	hung := func(c Call) time.Duration {
		if e := c.Main(); e.hung() {
			return e.Duration
		}
		return 0
	}
	slices.SortStableFunc(calls, func(a, b Call) int {
		return cmp.Or(cmp.Compare(hung(b), hung(a)), cmp.Compare(b.Main().Duration, a.Main().Duration))
	})
	return calls[:min(n, len(calls))]
}

// ServerOffset is how long after the client's start the server's end began. The
// clocks are believed if they put the server's work between the client's call
// and reply. Otherwise it is put midway, and exact is false.
func (c Call) ServerOffset() (offset time.Duration, exact bool) {
	sent := c.Client.Wait + c.Client.Map
	offset = c.Server.Start - c.Client.Start
	if offset >= 0 && offset <= c.Client.Replied-c.Server.Replied {
		return offset, true
	}
	return sent + max(0, c.Client.Replied-sent-c.Server.Replied)/2, false
}
