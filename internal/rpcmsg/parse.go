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

// Parse decodes the header at the start of msg and returns its length. On an
// error the fields before the fault are set.
func (c *Call) Parse(msg []byte) (int, error) {
	p := parser{b: msg}
	c.XID = p.word()
	p.expect(TypeCall, ErrType)
	p.expect(RPCVersion, ErrRPCVersion)
	c.Method = Method{p.word(), p.word(), p.word()}
	c.Cred = p.auth()
	c.Verf = p.auth()
	return p.off, p.err
}

// Parse decodes the header at the start of msg and returns its length.
func (r *Reply) Parse(msg []byte) (int, error) {
	p := parser{b: msg}
	*r = Reply{XID: p.word()}
	p.expect(TypeReply, ErrType)
	switch p.word() {
	case 0:
		r.Verf = p.auth()
		if r.Stat = p.word(); r.Stat == ProgMismatch && len(msg)-p.off >= 8 { // some servers leave the range out
			r.Low, r.High = p.word(), p.word()
		}
	case 1:
		r.Denied = true
		switch r.Stat = p.word(); r.Stat {
		case RPCMismatch:
			r.Low, r.High = p.word(), p.word()
		case AuthError:
			r.AuthStat = p.word()
		default:
			p.fail(ErrReplyStat)
		}
	default:
		p.fail(ErrReplyStat)
	}
	return p.off, p.err
}

// A parser remembers its first error, after which it reads zeros.
type parser struct {
	b   []byte
	off int
	err error
}

func (p *parser) fail(err error) {
	if p.err == nil {
		p.err = err
	}
}

func (p *parser) take(n int) []byte {
	if p.err != nil || len(p.b)-p.off < n {
		p.fail(ErrTruncated)
		return nil
	}
	p.off += n
	return p.b[p.off-n : p.off]
}

func (p *parser) word() uint32 {
	if b := p.take(4); b != nil {
		return binary.BigEndian.Uint32(b)
	}
	return 0
}

func (p *parser) expect(want uint32, err error) {
	if p.word() != want {
		p.fail(err)
	}
}

func (p *parser) auth() Auth {
	flavor, n := p.word(), p.word()
	if n > MaxAuth {
		p.fail(ErrAuthLength)
	}
	if b := p.take(Padded(int(n & 0xffff))); b != nil {
		return Auth{flavor, b[:n:n]}
	}
	return Auth{Flavor: flavor}
}
