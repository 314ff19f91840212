// Package rpcmsg encodes and decodes the call and reply headers of ONC RPC
// (RFC 5531). It does no I/O and does not allocate.
package rpcmsg

import "encoding/binary"

const (
	// RPCVersion is the only version of the RPC protocol.
	RPCVersion = 2

	// MaxAuth is the longest body of a credential or verifier.
	MaxAuth = 400

	// MinCallLen and MinReplyLen are the lengths of a call's header and of an
	// accepted reply's, with empty credential and verifier.
	MinCallLen  = 40
	MinReplyLen = 24

	// MaxReplyHeader is the longest header of a reply, PROG_MISMATCH's range included.
	MaxReplyHeader = MinReplyLen + MaxAuth + 8
)

// The two types of message.
const (
	TypeCall  = 0
	TypeReply = 1
)

// The authentication flavors.
const (
	AuthNone  = 0
	AuthSys   = 1
	AuthShort = 2
	AuthGSS   = 6
	AuthTLS   = 7
)

// The accept_stat of an accepted reply.
const (
	Success      = 0
	ProgUnavail  = 1
	ProgMismatch = 2
	ProcUnavail  = 3
	GarbageArgs  = 4
	SystemErr    = 5
)

// The reject_stat of a denied reply.
const (
	RPCMismatch = 0
	AuthError   = 1
)

// The auth_stat of a reply that is denied with AuthError.
const (
	AuthBadCred      = 1
	AuthRejectedCred = 2
	AuthBadVerf      = 3
	AuthTooWeak      = 5
)

// An Auth is a credential or a verifier. When parsed, Body is part of the message.
type Auth struct {
	Flavor uint32
	Body   []byte
}

// A Method names a procedure.
type Method struct {
	Program, Version, Procedure uint32
}

// A Call is the header of a call.
type Call struct {
	XID uint32
	Method
	Cred, Verf Auth
}

// A Reply is the header of a reply.
type Reply struct {
	XID    uint32
	Denied bool
	Stat   uint32 // the accept_stat, or if Denied the reject_stat
	Verf   Auth   // unless Denied

	Low, High uint32 // for ProgMismatch and RPCMismatch
	AuthStat  uint32 // for AuthError
}

// Pad is the number of zero bytes that XDR puts after n bytes.
func Pad(n int) int { return -n & 3 }

// Padded is n with its padding.
func Padded(n int) int { return (n + 3) &^ 3 }

// Padding returns the zeros that follow n bytes. They must not be changed.
func Padding(n int) []byte { return zeros[:Pad(n):Pad(n)] }

var zeros [4]byte

// Append appends the encoded header to b.
func (c *Call) Append(b []byte) []byte {
	b = AppendWords(b, c.XID, TypeCall, RPCVersion, c.Program, c.Version, c.Procedure)
	return c.Verf.append(c.Cred.append(b))
}

// Append appends the encoded header to b.
func (r *Reply) Append(b []byte) []byte {
	if r.Denied {
		b = AppendWords(b, r.XID, TypeReply, 1, r.Stat)
		if r.Stat == RPCMismatch {
			return AppendWords(b, r.Low, r.High)
		}
		return AppendWords(b, r.AuthStat)
	}
	b = AppendWords(r.Verf.append(AppendWords(b, r.XID, TypeReply, 0)), r.Stat)
	if r.Stat == ProgMismatch {
		b = AppendWords(b, r.Low, r.High)
	}
	return b
}

// AppendAccepted appends the header of an accepted reply with no verifier.
func AppendAccepted(b []byte, xid, stat uint32) []byte {
	b = binary.BigEndian.AppendUint64(b, uint64(xid)<<32|TypeReply)
	b = binary.BigEndian.AppendUint64(b, AuthNone)        // after MSG_ACCEPTED, which is 0
	return binary.BigEndian.AppendUint64(b, uint64(stat)) // after the verifier's length
}

func (a Auth) append(b []byte) []byte {
	b = append(AppendWords(b, a.Flavor, uint32(len(a.Body))), a.Body...)
	return append(b, Padding(len(a.Body))...)
}

// AppendWords appends XDR words.
func AppendWords(b []byte, words ...uint32) []byte {
	for _, w := range words {
		b = binary.BigEndian.AppendUint32(b, w)
	}
	return b
}

// FlavorOf returns the flavor of a call's credential, or AuthNone if it is cut off.
func FlavorOf(call []byte) uint32 {
	const at = 24
	if len(call) < at+4 {
		return AuthNone
	}
	return binary.BigEndian.Uint32(call[at:])
}
