package trace

import (
	"context"
	"net/netip"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Record is a call with its work requests, or else work requests that belong
// to no call, such as the Receives that are flushed when a connection ends.
type Record struct {
	// Conn is the connection that carried the call last. It is never nil.
	Conn *Conn

	// Call is nil if the work requests belong to no call.
	Call *Call

	Completions []Completion
}

// A Hook receives the records that are traced. It runs on a goroutine of its
// own, one record at a time for each client, server or wrapped queue pair, so
// a slow hook loses records and delays no I/O. A panic in it is contained.
//
// ctx carries the call's span, or else its caller's, if there is one. The hook
// must not change r, and must copy what it keeps, except for r.Conn.
type Hook func(ctx context.Context, r *Record)

// A Conn describes a connection. Its records all point to the same Conn, which
// never changes. A call that has not been given a connection has a Conn with
// only Server set.
type Conn struct {
	// Provider and Registration are as in [verbs.Info]. Over TCP, Provider is "tcp".
	Provider, Registration string

	LocalAddr, RemoteAddr netip.AddrPort

	// Server is the server's host and port: as a client dialled them, or the
	// local address of a server. It is empty for a wrapped queue pair.
	Server string
}

// A Call is an RPC as one of its two ends saw it.
type Call struct {
	XID                         uint32
	Program, Version, Procedure uint32

	// Method names the procedure, as in "nfs4/COMPOUND". Operation names the
	// main operation of a procedure that has several, as in "READ".
	Method, Operation string

	Served   bool // this end served the call, and the other made it
	Backward bool // it went from server to client, on the backchannel
	Chunks   Chunks
	Status   Status

	// NFSStatus is the status in a reply of NFS 3 or 4, such as "NFS3_OK" or
	// "NFS4ERR_NOENT". It is empty if the reply is encrypted by RPCSEC_GSS.
	NFSStatus string

	// Kept is set if there is a Recorder and the call stood out to it.
	Kept Reason

	// WaitingFor is set while the call is in flight, and End is zero then.
	WaitingFor Stage

	Start, End Time

	Wait    time.Duration // a client's for a credit or a connection, or a server's for memory
	Map     time.Duration // a client's time to choose chunks and map their memory
	Handler time.Duration // a server's time in the handler

	// Sent and Received are the lengths of the RPC messages, payloads included.
	Sent, Received int

	// Resends counts the times that a client sent the call again.
	Resends int

	// Err is the failure of the transport or the handler, if any.
	Err error

	// ErrorType is set if the call failed, to a name from a small set: one for Err
	// such as "timeout", a Status that is a refusal, or an NFSStatus that means
	// trouble. That is any but those which a healthy server gives to describe its
	// files and its abilities, as NOENT, EXIST, ACCESS and NOTSUPP do.
	ErrorType string

	// Network is zero unless the call is traced, kept or in flight.
	Network Network
}

// Network says how a connection's path behaved during a call, and for up to two
// seconds before it. Its fields are those of [verbs.Info], and over TCP come from
// the kernel's counters for the socket. Each is zero where the system cannot tell.
type Network struct {
	RoundTrip time.Duration

	Retransmits, OutOfOrder, SocketDrops uint64
	PortErrors, PortCongestion           uint64
}

// Name returns the name of the call's span: Method, with Operation in place of
// the procedure if there is one, as in "nfs4/READ". It is "onc_rpc" for a
// procedure that a server has no name for.
func (c *Call) Name() string {
	switch {
	case c.Method == "" || c.Method == "_OTHER":
		return "onc_rpc"
	case c.Operation != "":
		return c.Method[:strings.LastIndexByte(c.Method, '/')+1] + c.Operation
	}
	return c.Method
}

// Duration returns how long the call took, or has taken so far.
func (c *Call) Duration() time.Duration {
	if c.End == 0 {
		return Time(flight.Now()).Sub(c.Start)
	}
	return c.End.Sub(c.Start)
}

// A Completion is one work request, from its posting to its completion.
type Completion struct {
	Kind   Kind
	Status verbs.Status

	// Silent says that the request was posted without asking for a completion,
	// and so has neither Status nor Completed. If it fails after all, that
	// completion is recorded by itself.
	Silent bool

	// Emulated says that the provider made the completion, not the device.
	Emulated bool

	// CID is the completion ID. A REG_MR and its LOCAL_INV both have the MR's.
	CID verbs.CID

	Bytes       uint32 // moved or registered
	RKey        uint32 // of the MR, the Read or the Write, or 0
	Invalidated uint32 // the key that a Send With Invalidate named, at both ends, or 0

	// Posted is zero where it would say nothing, as for a Receive that no call
	// was waiting for.
	Posted, Completed Time
}

// Name returns the name of the request's span: that of its Kind, such as
// "wc_send", or for a silent request one such as "post_send".
func (c *Completion) Name() string { return (*flightRequest)(c).Name() }

type flightRequest = flight.Request[Kind, Time]

// A Time is a reading of the process's monotonic clock, in nanoseconds. It is
// cheaper to take and to store than a [time.Time]. Zero means no time.
type Time int64

// Sub returns the time from u to t.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }

// Wall returns t on the wall clock, or the zero [time.Time] for zero.
func (t Time) Wall() time.Time {
	if t == 0 {
		return time.Time{}
	}
	return flight.Wall(int64(t))
}

// String formats t as [time.Time.String] does.
func (t Time) String() string { return t.Wall().String() }
