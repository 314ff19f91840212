package nfsproto

import (
	"encoding/binary"
	"errors"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
)

// The errors of a Decoder.
var (
	ErrShort   = errors.New("a length runs past the end of the message")
	ErrTooLong = errors.New("an item is longer than its limit")
)

// An Encoder appends XDR items (RFC 4506) to a message.
type Encoder struct{ Msg []byte }

// Word appends an unsigned int.
func (e *Encoder) Word(w uint32) { e.Msg = binary.BigEndian.AppendUint32(e.Msg, w) }

// Words appends several unsigned ints.
func (e *Encoder) Words(words ...uint32) {
	msg := e.Msg
	for _, w := range words {
		msg = binary.BigEndian.AppendUint32(msg, w)
	}
	e.Msg = msg
}

// Uint64 appends an unsigned hyper.
func (e *Encoder) Uint64(v uint64) { e.Msg = binary.BigEndian.AppendUint64(e.Msg, v) }

// Bool appends and returns v, so that an optional item can follow in an if statement.
func (e *Encoder) Bool(v bool) bool {
	var w uint32
	if v {
		w = 1
	}
	e.Word(w)
	return v
}

// Fixed appends an opaque of fixed length, which must be a multiple of 4.
func (e *Encoder) Fixed(b []byte) { e.Msg = append(e.Msg, b...) }

// Opaque appends an opaque of variable length.
func (e *Encoder) Opaque(b []byte) {
	e.Word(uint32(len(b)))
	e.Msg = append(append(e.Msg, b...), rpcmsg.Padding(len(b))...)
}

// String appends a string.
func (e *Encoder) String(s string) {
	e.Word(uint32(len(s)))
	e.Msg = append(append(e.Msg, s...), rpcmsg.Padding(len(s))...)
}

// Reserve appends a word whose value is not known yet, and returns its offset.
func (e *Encoder) Reserve() (offset int) {
	e.Word(0)
	return len(e.Msg) - 4
}

// SetWord replaces the word at an offset.
func (e *Encoder) SetWord(offset int, w uint32) { binary.BigEndian.PutUint32(e.Msg[offset:], w) }

// SetLength sets the word at an offset to the number of bytes that follow it.
func (e *Encoder) SetLength(offset int) { e.SetWord(offset, uint32(len(e.Msg)-offset-4)) }

// A Decoder takes XDR items from a message. It keeps its first error, and from
// then on returns zeros and does not move, so that a caller checks once, at the
// end. A loop over a count from the message must stop at an error.
type Decoder struct {
	Msg []byte
	Off int // of the next item
	Err error
}

// Fail sets Err, unless that is set.
func (d *Decoder) Fail(err error) {
	if d.Err == nil {
		d.Err = err
	}
}

// Left returns the number of bytes after Off.
func (d *Decoder) Left() int { return len(d.Msg) - d.Off }

// Take returns the next n bytes of the message, or nil if there are not so many.
func (d *Decoder) Take(n int64) []byte {
	if d.Err != nil || uint64(n) > uint64(d.Left()) {
		d.Fail(ErrShort)
		return nil
	}
	start := d.Off
	d.Off += int(n)
	return d.Msg[start:d.Off:d.Off]
}

// Word returns an unsigned int.
func (d *Decoder) Word() uint32 {
	if d.Err != nil || d.Left() < 4 {
		d.Fail(ErrShort)
		return 0
	}
	d.Off += 4
	return binary.BigEndian.Uint32(d.Msg[d.Off-4:])
}

// Uint64 returns an unsigned hyper.
func (d *Decoder) Uint64() uint64 {
	if b := d.Take(8); b != nil {
		return binary.BigEndian.Uint64(b)
	}
	return 0
}

// Bool returns a bool. As in Linux, any word but 0 is true.
func (d *Decoder) Bool() bool { return d.Word() != 0 }

// Opaque returns an opaque of at most limit bytes, as a part of the message. Its
// padding may be missing at the end of the message, where some peers leave it out.
func (d *Decoder) Opaque(limit int) []byte {
	n := int64(d.Word())
	if n > int64(limit) {
		d.Fail(ErrTooLong)
	}
	b := d.Take(n)
	d.Off += min(rpcmsg.Pad(len(b)), d.Left())
	return b
}

// String returns a copy of a string of at most limit bytes.
func (d *Decoder) String(limit int) string { return string(d.Opaque(limit)) }
