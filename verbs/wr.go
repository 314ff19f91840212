package verbs

import "strconv"

// An Opcode says what a work request does.
type Opcode uint8

// The opcodes. [Caps.Ops] says which of them a queue pair has.
const (
	OpSend         Opcode = iota // send SGL into the peer's next Receive
	OpSendWithImm                // the same, carrying Imm
	OpSendWithInv                // the same, invalidating the peer's key InvalidateKey
	OpWrite                      // write SGL to RemoteKey and RemoteAddr
	OpWriteWithImm               // the same, then use up a Receive to deliver Imm
	OpRead                       // read RemoteKey and RemoteAddr into SGL
	OpReadWithInv                // the same, then invalidate the local region MR
	OpCompareSwap                // if the remote word is Compare, store Operand; the old value goes to SGL
	OpFetchAdd                   // add Operand to the remote word; the old value goes to SGL
	OpRegMR                      // make the key of MR's latest Map valid
	OpLocalInv                   // make MR's key invalid

	OpRecv         // in completions only: a Send arrived
	OpRecvWriteImm // in completions only: a Write with immediate data arrived
)

var opcodeNames = [...]string{
	"SEND", "SEND_WITH_IMM", "SEND_WITH_INV", "RDMA_WRITE", "RDMA_WRITE_WITH_IMM", "RDMA_READ",
	"RDMA_READ_WITH_INV", "ATOMIC_CMP_AND_SWP", "ATOMIC_FETCH_AND_ADD", "REG_MR", "LOCAL_INV",
	"RECV", "RECV_RDMA_WITH_IMM",
}

// String returns the opcode's name in the verbs, such as "RDMA_WRITE".
func (o Opcode) String() string {
	if int(o) < len(opcodeNames) {
		return opcodeNames[o]
	}
	return "opcode " + strconv.Itoa(int(o))
}

// An OpSet is a set of opcodes: bit n stands for Opcode n.
type OpSet uint32

// Has reports whether op is in the set.
func (s OpSet) Has(op Opcode) bool { return s>>op&1 != 0 }

// SendFlags change how a send request runs.
type SendFlags uint8

const (
	// Signaled asks for a completion on success too. A request keeps its slot
	// in the send queue until it or a later one completes, so signal at least
	// once per queue depth.
	Signaled SendFlags = 1 << iota

	// Fence holds the request until all earlier Reads and atomics are done.
	Fence

	// Inline copies the data of a Send or Write while posting, so that its
	// buffers are free at once. The limit is [Caps.MaxInline].
	Inline

	// Deferred, on the first request of a chain, lets the provider hold the
	// chain until [QP.Flush]. PostSend then does no I/O, which suits a caller
	// that posts under a lock of its own.
	Deferred

	// Detach, on an OpLocalInv where [Caps.Detach] is set, takes the key away
	// from the mapped buffer but keeps it answering until [MR.Unmap]: Writes
	// are discarded, Reads are served from a private copy, and one Send With
	// Invalidate is accepted. So that a stalled peer cannot delay it, the
	// request overtakes earlier ones unless one of them is waiting at a Fence,
	// and its completion says nothing about them. It must be Signaled.
	Detach

	// Bundle, on an OpSend, makes each buffer of SGL a Send of its own, which
	// takes a Receive of its own at the peer. That costs less than a request for
	// each. There may be from 1 to [Caps.MaxBundle], none empty, and they cannot be
	// Inline. The request takes one slot, and has one completion for them all.
	Bundle
)

// A CID is a completion ID. The poster chooses it and gets it back in the
// completion, also after an error. It names a reusable object, such as a
// memory region or a receive buffer, rather than one operation.
type CID struct {
	Queue      uint32 // by convention [Info.SendCQ] or [Info.RecvCQ]
	Completion uint32 // for OpRegMR and OpLocalInv, by convention [MR.ID]
}

// A SendWR is a work request for the send queue.
type SendWR struct {
	Next  *SendWR // the rest of the chain, or nil
	Op    Opcode
	Flags SendFlags
	CID   CID

	// Done receives the completion, which is valid only during the call. It
	// may be nil.
	Done func(*WC)

	// SGL lists the local buffers: the source of a Send or Write, the sink of
	// a Read, or the 8 bytes that receive an atomic's result in host order.
	SGL [][]byte

	// RemoteKey and RemoteAddr locate the target of a Write, Read or atomic.
	// They are not looked at when the length is zero.
	RemoteKey  uint32
	RemoteAddr uint64

	InvalidateKey uint32 // for OpSendWithInv
	Imm           uint32 // immediate data; big-endian on the wire
	Compare       uint64 // for OpCompareSwap
	Operand       uint64 // the value to store or to add

	MR MR // for OpRegMR, OpLocalInv and OpReadWithInv

	To *Destination // on a [DatagramQP], where to send
}

// A RecvWR is a work request for the receive queue.
type RecvWR struct {
	Next *RecvWR
	CID  CID
	Done func(*WC) // as in SendWR
	Buf  []byte    // may be empty, for Writes with immediate data
}
