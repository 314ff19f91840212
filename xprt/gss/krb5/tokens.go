package krb5

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/oiweiwei/gokrb5.fork/v9/iana/keyusage"
	"github.com/oiweiwei/gokrb5.fork/v9/types"
)

// Each message's token starts with a header (RFC 4121, section 4.2.6): two bytes for
// its kind, one of flags, five that depend on the kind, and a sequence number.
const (
	headerLen = 16

	kindMIC  = 0x0404
	kindWrap = 0x0504

	sentByAcceptor = 1
	sealed         = 2
	acceptorSubkey = 4

	// A Wrap token's header counts its filler here, and how far its body is rotated.
	fillerAt, rotationAt = 4, 6
)

var (
	errMalformed = errors.New("the Kerberos token is malformed")
	errForged    = errors.New("the Kerberos signature is wrong: the message was changed on its way")
)

// A secContext is a [gss.Context]. It does not check the peer's sequence numbers, since
// RPCSEC_GSS has its own (RFC 2203, section 5.2.2).
type secContext struct {
	out, in *keySet
	flags   byte // of the tokens that this side sends
	expiry  time.Time
	seq     atomic.Uint64
}

func newContext(key types.EncryptionKey, flags byte, seq int64, expiry time.Time) (*secContext, error) {
	initiator, err := newKeySet(key, keyusage.GSSAPI_INITIATOR_SEAL, keyusage.GSSAPI_INITIATOR_SIGN)
	if err != nil {
		return nil, err
	}
	acceptor, err := newKeySet(key, keyusage.GSSAPI_ACCEPTOR_SEAL, keyusage.GSSAPI_ACCEPTOR_SIGN)
	if err != nil {
		return nil, err
	}
	c := &secContext{out: initiator, in: acceptor, flags: flags, expiry: expiry}
	if flags&sentByAcceptor != 0 {
		c.out, c.in = acceptor, initiator
	}
	c.seq.Store(uint64(uint32(seq)))
	return c, nil
}

func (c *secContext) Expiry() time.Time { return c.expiry }

// Sizes follows from the layout of a Wrap token: its header, and then encrypted a
// confounder, the message and a copy of the header, and last the HMAC.
func (c *secContext) Sizes() (mic, header, trailer int) {
	return headerLen + c.out.macLen, headerLen + blockLen, headerLen + c.out.macLen
}

func (c *secContext) appendHeader(b []byte, kind uint16, flags byte, middle string) []byte {
	b = append(binary.BigEndian.AppendUint16(b, kind), c.flags|flags)
	return binary.BigEndian.AppendUint64(append(b, middle...), c.seq.Add(1)-1)
}

// fromPeer reports whether a token has the kind and the flags that the peer must send.
func (c *secContext) fromPeer(token []byte, kind uint16, flags byte) bool {
	const known = sentByAcceptor | sealed | acceptorSubkey
	return binary.BigEndian.Uint16(token) == kind && token[2]&known == (c.flags^sentByAcceptor)|flags
}

func (c *secContext) AppendMIC(b, msg []byte, more ...[]byte) []byte {
	w := c.out.workers.Get().(*worker)
	defer c.out.workers.Put(w)
	w.checksum.Reset()
	w.checksum.Write(msg)
	for _, piece := range more {
		w.checksum.Write(piece)
	}
	b = c.appendHeader(b, kindMIC, 0, "\xff\xff\xff\xff\xff")
	w.checksum.Write(b[len(b)-headerLen:])
	return append(b, w.checksum.Sum(w.sum[:0])[:c.out.macLen]...)
}

func (c *secContext) VerifyMIC(mic, msg []byte) error {
	if len(mic) != headerLen+c.in.macLen || !c.fromPeer(mic, kindMIC, 0) {
		return errMalformed
	}
	w := c.in.workers.Get().(*worker)
	defer c.in.workers.Put(w)
	w.checksum.Reset()
	w.checksum.Write(msg)
	w.checksum.Write(mic[:headerLen])
	if !hmac.Equal(mic[headerLen:], w.checksum.Sum(w.sum[:0])[:c.in.macLen]) {
		return errForged
	}
	return nil
}

func (c *secContext) Wrap(token []byte) {
	header := c.appendHeader(token[:0], kindWrap, sealed, "\xff\x00\x00\x00\x00")
	rand.Read(token[headerLen:][:blockLen])
	copy(token[len(token)-c.out.macLen-headerLen:], header)
	c.out.seal(token[headerLen:])
}

func (c *secContext) Unwrap(token []byte) (n int, err error) {
	_, front, back := c.Sizes()
	if len(token) < front+back || !c.fromPeer(token, kindWrap, sealed) {
		return 0, errMalformed
	}
	header, body := token[:headerLen], token[headerLen:]
	if n = len(token) - front - back - int(binary.BigEndian.Uint16(header[fillerAt:])); n < 0 {
		return 0, errMalformed
	}
	// Windows moves the end of the body to its start (RFC 4121, section 4.2.5).
	if rotation := int(binary.BigEndian.Uint16(header[rotationAt:])) % len(body); rotation > 0 {
		end := slices.Clone(body[:rotation])
		copy(body[copy(body, body[rotation:]):], end)
	}
	binary.BigEndian.PutUint16(header[rotationAt:], 0) // as it is in the encrypted copy
	if !c.in.open(body) || !bytes.Equal(header, token[len(token)-back:][:headerLen]) {
		return 0, errForged
	}
	return n, nil
}
