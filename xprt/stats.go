package xprt

import (
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// Stats is a snapshot of a client's or a server's counters, over all its
// connections so far. They are kept whether or not there is telemetry.
type Stats struct {
	Calls  uint64 // that have ended
	Errors uint64 // of those, the ones that failed in the transport or whose handler did
	Strays uint64 // messages dropped, such as replies that matched no call

	// BytesSent and BytesReceived count RPC messages, payloads included.
	BytesSent, BytesReceived uint64

	// The chunks offered. LongCalls counts position-zero Read chunks, which
	// ReadChunks does not.
	ReadChunks, WriteChunks, ReplyChunks, LongCalls uint64

	// RegMR and LocalInv count those requests. RemoteInv counts keys that a
	// Send With Invalidate retired. While connections hold, and once no call is
	// in flight, a client's RegMR is LocalInv plus RemoteInv.
	RegMR, LocalInv, RemoteInv uint64

	// Completions counts every work completion. Flushed and Failed count those
	// with the flush status and those with any other error.
	Completions, Flushed, Failed uint64

	// CreditWaits counts the calls that waited for a credit or a connection, or
	// on a server for memory. CreditWait is their total wait.
	CreditWaits uint64
	CreditWait  time.Duration

	Reconnects uint64 // connections made to replace lost ones
	Resends    uint64 // calls sent again
	Refused    uint64 // connections that a server turned down

	// Retransmits and SocketDrops are as in [verbs.Info].
	Retransmits, SocketDrops uint64

	// TelemetryDropped counts the traced calls, the measurements and the log
	// records that were lost because their receiver was too slow, or panicked.
	TelemetryDropped uint64

	// The rest are levels at the time of the snapshot.
	Connections int
	Credits     int   // granted, over all connections
	InFlight    int   // calls that hold a credit
	MRs         int   // memory regions allocated
	MRsInUse    int   // memory regions that a call holds
	Memory      int64 // bytes of a server's budget that are reserved
}

// statsOf takes a nil o for a server that has not started.
func statsOf(c *observe.Counters, o *observe.Observer) Stats {
	s := Stats{
		Calls: c.N[observe.Calls], Errors: c.N[observe.Errors], Strays: c.N[observe.Strays],
		BytesSent: c.N[observe.BytesSent], BytesReceived: c.N[observe.BytesReceived],
		ReadChunks: c.N[observe.ReadChunks], WriteChunks: c.N[observe.WriteChunks],
		ReplyChunks: c.N[observe.ReplyChunks], LongCalls: c.N[observe.LongCalls],
		RegMR: c.N[observe.RegMR], LocalInv: c.N[observe.LocalInv], RemoteInv: c.N[observe.RemoteInv],
		CreditWaits: c.N[observe.CreditWaits], CreditWait: time.Duration(c.N[observe.CreditWaitNanos]),
		Reconnects: c.N[observe.Reconnects], Resends: c.N[observe.Resends], Refused: c.N[observe.Refused],
		Connections: int(c.N[observe.Connections]), Credits: int(c.N[observe.Credits]), InFlight: int(c.N[observe.InFlight]),
		MRs: int(c.N[observe.MRs]), MRsInUse: int(c.N[observe.MRsInUse]), Memory: int64(c.N[observe.Memory]),
	}
	if o != nil {
		s.TelemetryDropped = o.Dropped()
		s.Retransmits, s.SocketDrops = o.Network()
	}
	for outcome, n := range c.Completions {
		s.Completions += n
		switch outcome.Status {
		case verbs.StatusSuccess:
		case verbs.StatusFlushed:
			s.Flushed += n
		default:
			s.Failed += n
		}
	}
	return s
}

// ConnInfo describes a connection.
type ConnInfo struct {
	// Verbs has the provider, the registration mode, and the addresses. On TCP it has
	// only the addresses, TLS and what the system counts, and its Provider is nil.
	Verbs verbs.Info

	// InlineSend and InlineRecv are the agreed inline thresholds.
	InlineSend, InlineRecv int

	// Credits is the latest grant. A client has 1 until its first reply.
	Credits int

	// RemoteInvalidation says that the client offered it. Linux's server then
	// uses it, whatever its own private data says.
	RemoteInvalidation bool
}
