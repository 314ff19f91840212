package chunks

import (
	"errors"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
)

// A MessageKind is what a message that comes to a client is.
type MessageKind uint8

// The kinds.
const (
	Stray    MessageKind = iota // answers nothing, and is dropped
	Answer                      // a reply or an RDMA_ERROR
	Callback                    // a call on the backchannel
)

// KindOf tells a message's direction before its XID is looked up, since each direction
// has its own XIDs (RFC 8167, 2.4). body is its inline part.
func KindOf(h *rpcrdma.Header, parseErr error, body []byte) MessageKind {
	switch {
	case parseErr == nil && h.Proc == rpcrdma.ProcMsg && rpcmsg.Is(body, h.XID, rpcmsg.TypeCall):
		return Callback
	case parseErr == nil && h.Proc == rpcrdma.ProcNoMsg && len(h.Reads) > 0 && h.Reads[0].Position == 0:
		return Callback
	case parseErr == nil:
		return Answer
	case errors.Is(parseErr, rpcrdma.ErrShort): // RFC 8166, 4.5
		return Stray
	case h.Proc == rpcrdma.ProcDone: // RFC 8166, 4.6.2
		return Stray
	}
	return Answer // It fails the call that it names.
}

// Any reports whether a header has a chunk of any kind.
func Any(h *rpcrdma.Header) bool { return len(h.Reads) > 0 || len(h.Writes) > 0 || h.HasReply }

// AnswersCallback reports whether a message is the client's answer to a call
// of the server's. Only the RPC message's type tells the direction (RFC 8167,
// section 4.1), and only a responder sends RDMA_ERROR (RFC 8166, section 4.2.4).
func AnswersCallback(h *rpcrdma.Header, body []byte) bool {
	if h.Proc == rpcrdma.ProcError {
		return true
	}
	return h.Proc == rpcrdma.ProcMsg && !Any(h) && rpcmsg.Is(body, h.XID, rpcmsg.TypeReply)
}

// ErrorHeader is the RDMA_ERROR that answers a call with that XID and version
// (RFC 8166, 4.5.1 and 4.5.2).
func ErrorHeader(xid, version uint32, credits int) rpcrdma.Header {
	h := rpcrdma.Header{XID: xid, Version: version, Credits: uint32(credits), Proc: rpcrdma.ProcError, Code: rpcrdma.CodeChunk}
	if version != rpcrdma.Version {
		h.Code, h.VersionLow, h.VersionHigh = rpcrdma.CodeVers, rpcrdma.Version, rpcrdma.Version
	}
	return h
}
