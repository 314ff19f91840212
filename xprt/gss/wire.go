package gss

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	xdr "github.com/rasky/go-xdr/xdr2"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// The numbers of RFC 2203, section 5.
const (
	version = 1

	procData         = 0
	procInit         = 1
	procContinueInit = 2
	procDestroy      = 3

	maxSeq = 1 << 31

	// These two ask the client for a new context.
	authCredProblem = 13
	authCtxProblem  = 14
)

const (
	// credAt is where a call has its credential.
	credAt = 24

	// credLen is the length of a credential's body without its handle's bytes.
	credLen = 20

	// maxToken bounds a context's tokens. Active Directory's reach 48,000 bytes.
	maxToken = 64 << 10
)

var be = binary.BigEndian

// A credential is rpc_gss_cred_vers_1_t. Every call has one, so it is coded by hand.
type credential struct {
	proc, seq uint32
	service   Service
	handle    []byte
}

// append appends the credential with its flavor and length.
func (c credential) append(b []byte) []byte {
	size := credLen + rpcmsg.Padded(len(c.handle))
	b = rpcmsg.AppendWords(b, rpcmsg.AuthGSS, uint32(size), version, c.proc, c.seq, uint32(c.service), uint32(len(c.handle)))
	return append(append(b, c.handle...), rpcmsg.Padding(len(c.handle))...)
}

func parseCredential(body []byte) (c credential, ok bool) {
	if len(body) < credLen || be.Uint32(body) != version {
		return c, false
	}
	c = credential{proc: be.Uint32(body[4:]), seq: be.Uint32(body[8:]), service: Service(be.Uint32(body[12:]))}
	c.handle, _, ok = cutOpaque(body[16:])
	return c, ok
}

// initArg and initRes are rpc_gss_init_arg and rpc_gss_init_res.
type (
	initArg struct {
		Token []byte
	}
	initRes struct {
		Handle               []byte
		Major, Minor, Window uint32
		Token                []byte
	}
)

func appendXDR[T initArg | initRes](b []byte, v T) []byte {
	buf := bytes.NewBuffer(b)
	_, _ = xdr.Marshal(buf, v) // These types always encode, and a Buffer takes all.
	return buf.Bytes()
}

func parseXDR[T initArg | initRes](body []byte) (v T, err error) {
	limit := min(len(body)+1, maxToken) // never 0, which would mean no limit
	if _, err := xdr.UnmarshalLimited(bytes.NewReader(body), &v, uint(limit)); err != nil {
		// The decoder's error may quote the bytes, which are a token's.
		return v, fmt.Errorf("the message that makes a context is cut off, or has a token of over %d bytes", maxToken)
	}
	return v, nil
}

// cutOpaque splits b into the XDR opaque at its start and what follows that.
func cutOpaque(b []byte) (data, rest []byte, ok bool) {
	if len(b) < 4 || uint64(be.Uint32(b)) > uint64(len(b)-4) {
		return nil, nil, false
	}
	n, b := int(be.Uint32(b)), b[4:]
	return b[:n], b[min(rpcmsg.Padded(n), len(b)):], true
}

// A protection is a context with the service that a message uses.
type protection struct {
	context Context
	service Service
}

// verifierLen is the length of a verifier's body, with its padding.
func (p protection) verifierLen() int {
	mic, _, _ := p.context.Sizes()
	return rpcmsg.Padded(mic)
}

// overhead is how much longer a message is with its verifier and a protected body.
func (p protection) overhead() int {
	_, header, trailer := p.context.Sizes()
	switch p.service {
	case Integrity:
		return 2*p.verifierLen() + 12
	case Privacy:
		return p.verifierLen() + 8 + rpcmsg.Padded(header+trailer)
	}
	return p.verifierLen()
}

// appendMIC appends the signature of a message as an XDR opaque.
func (p protection) appendMIC(b, msg []byte, more ...[]byte) []byte {
	mic, _, _ := p.context.Sizes()
	b = p.context.AppendMIC(rpcmsg.AppendWords(b, uint32(mic)), msg, more...)
	return append(b, rpcmsg.Padding(mic)...)
}

// appendAccepted appends the header of an accepted reply, up to its status. Its
// verifier signs a number: the call's, or for a new context the window.
func (p protection) appendAccepted(b []byte, xid, number uint32) []byte {
	at := len(b)
	b = rpcmsg.AppendWords(b, number, rpcmsg.TypeReply, 0, rpcmsg.AuthGSS) // The XID's place lends it room.
	b = p.appendMIC(b, b[at:at+4])
	be.PutUint32(b[at:], xid)
	return b
}

// A sealed is a message that is ready for the transport.
type sealed struct {
	msg      []byte
	payloads []xprt.Payload

	memory xprt.ReplyMemory // the server's, or nil
	buf    *record.Buffer   // holds msg, unless memory does
}

// alloc returns an empty buffer with room for size bytes. A long reply's comes from its
// server's budget if the handler has left room there. If not, it is no longer than what
// the handler holds of that budget.
func (s *sealed) alloc(size int) []byte {
	const long = 16 << 10
	if s.memory != nil && size > long {
		if b, err := s.memory.Get(size); err == nil {
			return b[:0]
		}
	}
	s.buf = record.Get(size)
	return s.buf.B[:0]
}

// A plain is a message whose arguments or results, which start at body, are yet to
// be protected. Its payloads lie within them.
type plain struct {
	msg      []byte
	payloads []xprt.Payload
	body     int
}

// seal makes the protected form of m (RFC 2203, section 5.3.2). header appends what
// goes before the body, which may be up to grow bytes longer than m's header. If
// apart, the payloads stay where they are, unless they must be encrypted. Sealing
// the same message again uses the same memory.
func (s *sealed) seal(p protection, seq uint32, m plain, apart bool, grow int, header func([]byte) []byte) {
	body, size := m.msg[m.body:], rpcmsg.Padded(len(m.msg)-m.body)
	s.payloads = s.payloads[:0]
	for _, payload := range m.payloads {
		s.payloads = append(s.payloads, xprt.Payload{Position: payload.Position - m.body, Data: payload.Data})
		size += rpcmsg.Padded(len(payload.Data))
	}
	copied := size
	apart = apart && p.service != Privacy
	if apart {
		copied = rpcmsg.Padded(len(body))
	}
	if s.msg == nil {
		s.msg = s.alloc(m.body + grow + p.overhead() + copied)
	}

	b := header(s.msg[:0])
	start := len(b) + 4 // of what is signed or encrypted, past its length
	_, front, back := p.context.Sizes()
	switch p.service {
	case Integrity:
		b = rpcmsg.AppendWords(b, uint32(4+size), seq)
	case Privacy:
		b = rpcmsg.AppendWords(b, uint32(front+4+size+back))
		b = rpcmsg.AppendWords(b[:len(b)+front], seq)
	}

	bodyAt := len(b)
	if apart {
		b = append(b, body...)
	} else {
		b = rpcmsg.AppendWhole(b, body, s.payloads)
		clear(s.payloads)
		s.payloads = s.payloads[:0]
	}
	b = append(b, rpcmsg.Padding(len(body))...)

	switch {
	case p.service == Privacy:
		b = b[:len(b)+back]
		p.context.Wrap(b[start:])
		b = append(b, rpcmsg.Padding(len(b)-start)...)
	case p.service == Integrity && len(s.payloads) > 0:
		pieces := make([][]byte, 0, 3*len(s.payloads)+1)
		rpcmsg.Pieces(b[bodyAt:], s.payloads, func(piece []byte) { pieces = append(pieces, piece) })
		b = p.appendMIC(b, b[start:bodyAt], pieces...)
	case p.service == Integrity:
		b = p.appendMIC(b, b[start:])
	}
	for i := range s.payloads {
		s.payloads[i].Position += bodyAt
	}
	s.msg = b
}

// release gives the memory back, and leaves s ready for another message.
func (s *sealed) release() {
	s.buf.Release()
	clear(s.payloads)
	*s = sealed{payloads: s.payloads[:0]}
}

var (
	errCutOff   = errors.New("its protected body is cut off")
	errWrongSeq = errors.New("its body has another sequence number than its header")
)

// open checks the protected body that starts at msg[at], and decrypts it in place.
// It returns where the arguments or results then are in msg.
func (p protection) open(seq uint32, msg []byte, at int) (start, end int, err error) {
	if p.service == None {
		return at, len(msg), nil
	}
	data, rest, ok := cutOpaque(msg[at:])
	if !ok {
		return 0, 0, errCutOff
	}
	start, size := at+4, len(data)
	if p.service == Integrity {
		mic, _, ok := cutOpaque(rest)
		if !ok {
			return 0, 0, errCutOff
		}
		err = p.context.VerifyMIC(mic, data)
	} else {
		_, header, _ := p.context.Sizes()
		start += header
		size, err = p.context.Unwrap(data)
	}
	switch {
	case err != nil:
		return 0, 0, err
	case size < 4:
		return 0, 0, errCutOff
	case be.Uint32(msg[start:]) != seq:
		return 0, 0, errWrongSeq
	}
	return start + 4, start + size, nil
}

// withHeader writes header over what lies before msg[start:end], and returns the two
// as one message. The header must be no longer than the one that it replaces.
func withHeader(header, msg []byte, start, end int) []byte {
	msg = msg[start-len(header) : end : end]
	copy(msg, header)
	return msg
}
