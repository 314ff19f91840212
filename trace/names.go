package trace

import "go.opentelemetry.io/otel/attribute"

// The attributes of a call's span that a sampler can go by, besides its method.
const (
	// XIDKey holds [Call.XID], which both ends of the call have.
	XIDKey = attribute.Key("onc_rpc.xid")

	// KeptKey holds [Call.Kept]. A sampler that is not parent-based must take the
	// spans that start with it, and their children, to get what a [Recorder] keeps.
	KeptKey = attribute.Key("rpcrdma.kept")
)

// A Kind says what a work request was for.
type Kind uint8

// The kinds. All but the last are named after Linux's completion tracepoints.
const (
	FastReg      Kind = iota // REG_MR
	Send                     // any form of Send
	Receive                  // a Receive
	LocalInv                 // a LOCAL_INV other than the last of its chain
	LocalInvWake             // the last LOCAL_INV of a sync unmap
	LocalInvDone             // the last LOCAL_INV of an async unmap
	Read                     // an RDMA Read
	Write                    // an RDMA Write
	Atomic                   // a compare-and-swap or a fetch-and-add
)

// String returns the name of the kind's completions, such as "wc_send".
func (k Kind) String() string {
	return nameOf(k, "wc_fastreg", "wc_send", "wc_receive", "wc_li", "wc_li_wake", "wc_li_done", "wc_read", "wc_write", "wc_atomic")
}

// Chunks is the set of chunk kinds that a call has (RFC 8166, section 3.4).
type Chunks uint8

// The chunk kinds.
const (
	PositionZero Chunks = 1 << iota
	ReadChunk
	WriteChunk
	ReplyChunk
)

// String returns "inline", or names such as "read+write".
func (c Chunks) String() string {
	s := ""
	for i, name := range [...]string{"position-zero", "read", "write", "reply"} {
		if c>>i&1 != 0 {
			s += "+" + name
		}
	}
	if s == "" {
		return "inline"
	}
	return s[1:]
}

// A Status is what an RPC reply says of its call (RFC 5531, section 9).
type Status uint8

// The statuses.
const (
	NoStatus Status = iota // there was no reply, or none that could be read
	Success
	ProgUnavail
	ProgMismatch
	ProcUnavail
	GarbageArgs
	SystemErr
	RPCMismatch
	AuthError
	OtherStatus // an accept_stat that RFC 5531 does not define
)

// String returns the RFC's name, such as "SYSTEM_ERR". It returns "" for NoStatus
// and "_OTHER" for OtherStatus.
func (s Status) String() string {
	return nameOf(s, "", "SUCCESS", "PROG_UNAVAIL", "PROG_MISMATCH", "PROC_UNAVAIL", "GARBAGE_ARGS", "SYSTEM_ERR", "RPC_MISMATCH", "AUTH_ERROR")
}

// A Reason says why a call stood out to a [Recorder].
type Reason uint8

// The reasons. A call that has several gets the one that is listed first.
const (
	Ordinary Reason = iota // it did not stand out
	Canceled               // its caller gave up
	Failed                 // it has a [Call.ErrorType]
	Resent                 // it was sent more than once
	Slow                   // it took at least [Recorder.Slow]
)

// String returns the reason in lower case, or "" for Ordinary.
func (r Reason) String() string { return nameOf(r, "", "canceled", "failed", "resent", "slow") }

// A Stage says what a call in flight is waiting for.
type Stage uint8

// The stages.
const (
	Ended           Stage = iota // nothing: the call is over
	ForConnection                // a client has none that can take calls
	ForCredit                    // a client has as many calls out as the server allows
	ForReply                     // a client has sent the call
	ForInvalidation              // a client's LOCAL_INVs have not completed
	ForMemory                    // a server's budget is used up
	ForRead                      // a server is pulling the Read chunks
	ForHandler                   // a server's handler is running, or waits for a goroutine
	ForSend                      // a server's reply has not left yet
)

// String returns what is waited for, such as "credit", or "" for Ended.
func (s Stage) String() string {
	return nameOf(s, "", "connection", "credit", "reply", "invalidation", "memory", "read", "handler", "send")
}

func nameOf[T ~uint8](value T, names ...string) string {
	if int(value) < len(names) {
		return names[value]
	}
	return "_OTHER"
}
