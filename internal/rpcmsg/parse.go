package rpcmsg

import (
	"encoding/binary"
	"errors"
)

// The errors of Parse.
var (
	ErrTruncated  = errors.New("RPC header is cut off")
	ErrType       = errors.New("RPC message is of the wrong type")
	ErrRPCVersion = errors.New("RPC version is not 2")
	ErrAuthLength = errors.New("RPC credential or verifier is longer than 400 bytes")
	ErrReplyStat  = errors.New("RPC reply has an unknown status")
)

// Is reports whether msg starts as a message of that type with that XID.
func Is(msg []byte, xid, msgType uint32) bool {
	return len(msg) >= 8 && binary.BigEndian.Uint64(msg) == uint64(xid)<<32|uint64(msgType)
}

// MethodOf returns the procedure that a call names, or zeros if it is cut off.
func MethodOf(call []byte) Method {
	if len(call) < 24 {
		return Method{}
	}
	return Method{binary.BigEndian.Uint32(call[12:]), binary.BigEndian.Uint32(call[16:]), binary.BigEndian.Uint32(call[20:])}
}

// ControlsContext reports whether a call makes or ends a context of RPCSEC_GSS (RFC 2203,
// section 5), and so is for no procedure of the program that it names.
func ControlsContext(call []byte) bool {
	return len(call) >= 40 && word(call, 24) == AuthGSS && word(call, 36) != 0
}

// Parse decodes the header at the start of msg and returns its length. On an
// error the fields before the fault are set.
func (c *Call) Parse(msg []byte) (n int, err error) {
	*c = Call{}
	if c.XID, err = start(msg, TypeCall); err != nil {
		return 0, err
	}
	if word(msg, 8) != RPCVersion { // RFC 5531, section 9
		return 0, ErrRPCVersion
	}
	c.Method = MethodOf(msg)
	if len(msg) >= MinCallLen && [16]byte(msg[24:]) == [16]byte{} { // AUTH_NONE twice
		c.Cred.Body, c.Verf.Body = msg[32:32:32], msg[40:40:40]
		return MinCallLen, nil
	}
	if n, err = c.Cred.parse(msg, 24); err != nil {
		return 0, err
	}
	return c.Verf.parse(msg, n)
}

// Refusal returns the reply that RFC 5531, section 9, has for a call on which
// Parse failed with err.
func (c *Call) Refusal(err error) Reply {
	switch {
	case errors.Is(err, ErrRPCVersion):
		return Reply{XID: c.XID, Denied: true, Stat: RPCMismatch, Low: RPCVersion, High: RPCVersion}
	case errors.Is(err, ErrAuthLength) && c.Cred.Body == nil:
		return Reply{XID: c.XID, Denied: true, Stat: AuthError, AuthStat: AuthBadCred}
	case errors.Is(err, ErrAuthLength): // the credential was parsed, so the verifier is at fault
		return Reply{XID: c.XID, Denied: true, Stat: AuthError, AuthStat: AuthBadVerf}
	}
	return Reply{XID: c.XID, Stat: GarbageArgs}
}

// Parse decodes the header at the start of msg and returns its length.
func (r *Reply) Parse(msg []byte) (n int, err error) {
	*r = Reply{}
	// Nearly every reply is accepted, has an empty verifier and says SUCCESS.
	if len(msg) >= MinReplyLen && word(msg, 4) == TypeReply && [16]byte(msg[8:]) == [16]byte{} {
		r.XID, r.Verf.Body = word(msg, 0), msg[20:20:20]
		return MinReplyLen, nil
	}
	if r.XID, err = start(msg, TypeReply); err != nil {
		return 0, err
	}
	switch word(msg, 8) {
	case 0:
		if n, err = r.Verf.parse(msg, 12); err != nil {
			return 0, err
		}
	case 1:
		r.Denied, n = true, 12
	default:
		return 0, ErrReplyStat
	}
	if len(msg) < n+4 {
		return 0, ErrTruncated
	}
	r.Stat, n = word(msg, n), n+4
	switch left := len(msg) - n; {
	case !r.Denied && (r.Stat != ProgMismatch || left < 8): // some servers leave the range out
		return n, nil
	case r.Denied && r.Stat > AuthError:
		return 0, ErrReplyStat
	case r.Denied && r.Stat == AuthError && left >= 4:
		r.AuthStat = word(msg, n)
		return n + 4, nil
	case left < 8:
		return 0, ErrTruncated
	}
	r.Low, r.High = word(msg, n), word(msg, n+4)
	return n + 8, nil
}

func word(msg []byte, offset int) uint32 { return binary.BigEndian.Uint32(msg[offset:]) }

// start checks that msg has the type, and a word after it.
func start(msg []byte, msgType uint32) (xid uint32, err error) {
	if len(msg) >= 4 {
		xid = word(msg, 0)
	}
	switch {
	case len(msg) >= 8 && word(msg, 4) != msgType:
		return xid, ErrType
	case len(msg) < 12:
		return xid, ErrTruncated
	}
	return xid, nil
}

// parse decodes the credential or verifier at offset, and returns where it ends.
func (a *Auth) parse(msg []byte, offset int) (int, error) {
	if len(msg) < offset+8 {
		return 0, ErrTruncated
	}
	size, body := word(msg, offset+4), msg[offset+8:]
	a.Flavor = word(msg, offset)
	switch {
	case size > MaxAuth: // RFC 5531, section 8.2
		return 0, ErrAuthLength
	case len(body) < Padded(int(size)):
		return 0, ErrTruncated
	}
	a.Body = body[:size:size]
	return offset + 8 + Padded(int(size)), nil
}
