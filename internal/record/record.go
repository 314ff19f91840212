// Package record is the record marking that carries ONC RPC on a byte stream
// (RFC 5531, section 11). It writes one fragment per record and reads any number.
package record

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
)

const (
	// MarkLen is the length of the mark in front of a fragment.
	MarkLen = 4

	// MaxFragment is the most that one mark can announce.
	MaxFragment = 1<<31 - 1

	lastFragment = 1 << 31

	// firstTrust is how much memory a mark alone can claim on a new stream.
	firstTrust = 16 << 10
)

// ErrTooLarge says that a record is over the limit. The stream is of no
// further use.
var ErrTooLarge = errors.New("RPC record is too large")

// Mark returns the mark for a record of size bytes, at most MaxFragment.
func Mark(size int) (mark [MarkLen]byte) {
	binary.BigEndian.PutUint32(mark[:], lastFragment|uint32(size))
	return mark
}

// Write writes msg as one record, in one system call if w is a socket.
func Write(w io.Writer, msg []byte) error {
	if int64(len(msg)) > MaxFragment {
		return fmt.Errorf("%w: %d bytes", ErrTooLarge, len(msg))
	}
	mark := Mark(len(msg))
	_, err := (&net.Buffers{mark[:], msg}).WriteTo(w)
	return err
}

// An Assembler makes records of the bytes that it is fed, wherever they are cut.
//
// It checks each mark against the limit before it buffers, and does not take a
// mark's word for how much memory to hold: that is a small multiple of the
// longest record, whole or begun, that has really arrived. So a stream's first
// long record is moved as it grows, and those after it are not.
type Assembler struct {
	// Limit is the longest record, over all its fragments.
	Limit int

	mark    [MarkLen]byte
	marked  int  // bytes of mark that have arrived
	left    int  // bytes of the fragment still to come
	last    bool // the fragment ends its record
	buf     *Buffer
	longest int // of the records so far
	err     error

	onLong func(capacity int) error // see Reader.OnLong
	isLong bool                     // onLong has been called for this record
}

// Feed takes bytes from p until a record is whole or p is used up. It returns
// how many it took, and the record if there is one, which the caller then owns.
func (a *Assembler) Feed(p []byte) (n int, rec *Buffer, err error) {
	for n < len(p) && rec == nil && a.err == nil {
		copied := copy(a.space(), p[n:])
		n += copied
		rec = a.advance(copied)
	}
	return n, rec, a.err
}

// space returns where the stream's next bytes belong. It is never empty.
func (a *Assembler) space() []byte {
	if a.left == 0 {
		return a.mark[a.marked:]
	}
	have := len(a.buf.B)
	if have == cap(a.buf.B) {
		size := a.trusted(have)
		if !a.last {
			size = max(size, have+min(have, a.Limit-have)) // or small fragments would cost quadratic time
		}
		grown := Get(size)
		grown.B = grown.B[:copy(grown.B, a.buf.B)]
		a.buf.Release()
		a.buf = grown
	}
	return a.buf.B[have:min(have+a.left, cap(a.buf.B))]
}

// trusted is the size of buffer to take for a record of which have bytes are here:
// room for the rest of the fragment, but for no more than the stream has already sent
// in one record.
func (a *Assembler) trusted(have int) int {
	return have + min(a.left, max(have, a.longest, firstTrust))
}

// advance notes that n bytes were put in space, and returns the record if they end it.
func (a *Assembler) advance(n int) *Buffer {
	if a.left > 0 {
		a.buf.B = a.buf.B[:len(a.buf.B)+n]
		a.left -= n
	} else {
		a.marked += n
		if a.marked < MarkLen || !a.beginFragment() {
			return nil
		}
	}
	if a.left > 0 || !a.last {
		return nil
	}
	rec := a.buf
	a.buf, a.longest, a.isLong = nil, max(a.longest, len(rec.B)), false
	return rec
}

// beginFragment takes in a whole mark, and reports whether the fragment may follow.
func (a *Assembler) beginFragment() bool {
	word := binary.BigEndian.Uint32(a.mark[:])
	a.marked, a.left, a.last = 0, int(word&MaxFragment), word&lastFragment != 0
	total := int64(a.left)
	if a.buf != nil {
		total += int64(len(a.buf.B))
	}
	if total > int64(a.Limit) {
		a.err = fmt.Errorf("%w: %d bytes or more, and the limit is %d", ErrTooLarge, total, a.Limit)
		return false
	}
	if a.onLong != nil && !a.isLong && total > firstTrust {
		most := a.Limit
		if a.last {
			most = int(total)
		}
		a.isLong, a.err = true, a.onLong(Capacity(most))
		if a.err != nil {
			return false
		}
	}
	if a.buf == nil {
		a.buf = Get(a.trusted(0))
		a.buf.B = a.buf.B[:0]
	}
	return true
}

// A Reader reads records from a stream, with an Assembler's bounds.
type Reader struct {
	in *bufio.Reader
	a  Assembler
}

// NewReader returns a Reader of records of up to limit bytes. It reads ahead.
func NewReader(r io.Reader, limit int) *Reader {
	return &Reader{in: bufio.NewReaderSize(r, 64<<10), a: Assembler{Limit: limit}}
}

// OnLong has f called once for each record of more than 16 KiB, before more than
// that is buffered. f gets the most memory that the record can take, which for one
// in several fragments is that of the limit. It may block. If it fails, so does Next.
func (r *Reader) OnLong(f func(capacity int) error) { r.a.onLong = f }

// RefusedXID returns the first word of the record at which Next has failed with
// [ErrTooLarge], if the stream has it.
func (r *Reader) RefusedXID() (xid uint32, ok bool) {
	var head []byte
	if r.a.buf != nil {
		head = r.a.buf.B[:min(4, len(r.a.buf.B))]
	}
	rest, err := r.in.Peek(4 - len(head))
	if err != nil {
		return 0, false
	}
	return binary.BigEndian.Uint32(slices.Concat(head, rest)), true
}

// Inside reports whether a record has begun and not yet ended.
func (r *Reader) Inside() bool { return r.a.buf != nil || r.a.marked > 0 }

// Next returns the next record, which the caller owns. The error is [io.EOF]
// if the stream ends between records, and [io.ErrUnexpectedEOF] if inside one.
// After a timeout, Next may be called again.
func (r *Reader) Next() (*Buffer, error) {
	for r.a.err == nil {
		n, err := r.in.Read(r.a.space())
		if rec := r.a.advance(n); rec != nil {
			return rec, nil
		}
		if err == io.EOF && r.Inside() {
			err = io.ErrUnexpectedEOF
		}
		if err != nil && r.a.err == nil {
			return nil, err
		}
	}
	return nil, r.a.err
}
