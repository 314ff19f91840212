package iwarp

import (
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/sock"
)

// stagingSize keeps what was read in the core's cache until it is placed.
const stagingSize = 256 << 10

var (
	stagingBuffers = sync.Pool{New: func() any { return new([stagingSize]byte) }}
	frameBuffers   = sync.Pool{New: func() any { return new([maxFPDU]byte) }}
)

// A staging area holds the bytes that have been read and not yet parsed. It has a
// buffer only while there are some, or while the reader is awake in a read.
type staging struct {
	from       sock.Socket
	buf        *[stagingSize]byte
	start, end int
	parked     *[maxFPDU]byte // has the bytes in place of buf, from Park until Room
}

// Peek implements input.
func (s *staging) Peek(wait, alone bool) (_ []byte, err error) {
	var n int
	if wait {
		n, err = s.from.Read(s, alone)
	} else {
		n, err = s.from.TryRead(s.Room())
	}
	s.end += n
	return s.bytes(), err
}

// Room returns the space for the next read.
func (s *staging) Room() []byte {
	switch {
	case s.buf == nil:
		s.buf = stagingBuffers.Get().(*[stagingSize]byte)
		if s.parked != nil {
			copy(s.buf[:], s.parked[:s.end])
			frameBuffers.Put(s.parked)
			s.parked = nil
		}
	case s.end > stagingSize/2:
		s.start, s.end = 0, copy(s.buf[:], s.bytes())
	}
	return s.buf[s.end:]
}

func (s *staging) bytes() []byte {
	if s.buf == nil {
		return nil
	}
	return s.buf[s.start:s.end]
}

// Discard drops n bytes, and gives up the buffer if that leaves none.
func (s *staging) Discard(n int) {
	if s.start += n; s.start == s.end && s.buf != nil {
		stagingBuffers.Put(s.buf)
		s.buf, s.start, s.end = nil, 0, 0
	}
}

// Park gives up the buffer before a sleep, so that a peer which stops inside a
// frame holds little memory. What parse has left is less than one FPDU.
func (s *staging) Park() {
	if s.buf == nil {
		return
	}
	kept := staging{from: s.from}
	if s.start != s.end {
		kept.parked = frameBuffers.Get().(*[maxFPDU]byte)
		kept.end = copy(kept.parked[:], s.bytes())
	}
	stagingBuffers.Put(s.buf)
	*s = kept
}
