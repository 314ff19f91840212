package iwarp

import "sync"

// stagingSize keeps what was read in the core's cache until it is placed.
const stagingSize = 256 << 10

var (
	stagingBuffers = sync.Pool{New: func() any { return new([stagingSize]byte) }}
	frameBuffers   = sync.Pool{New: func() any { return new([maxFPDU]byte) }}
)

// A staging area holds the bytes that have been read and not yet parsed. It has a
// buffer only while there are some, or while the reader is awake in a read.
type staging struct {
	buf        *[stagingSize]byte
	start, end int
	parked     *[maxFPDU]byte // has the bytes in place of buf, from Park until Room
}

// Room returns the space for the next read, of which the caller adds to end what it fills.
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

// consume drops n bytes, and gives up the buffer if that leaves none.
func (s *staging) consume(n int) {
	if s.start += n; s.start == s.end && s.buf != nil {
		stagingBuffers.Put(s.buf)
		*s = staging{}
	}
}

// Park gives up the buffer before a sleep, so that a peer which stops inside a
// frame holds little memory. What parse has left is less than one FPDU.
func (s *staging) Park() {
	if s.buf == nil {
		return
	}
	var kept staging
	if s.start != s.end {
		kept.parked = frameBuffers.Get().(*[maxFPDU]byte)
		kept.end = copy(kept.parked[:], s.bytes())
	}
	stagingBuffers.Put(s.buf)
	*s = kept
}

// without returns a new staging area with all but the first n bytes of s. It leaves
// s's buffer to the garbage collector, since handlers may yet read it.
func (s *staging) without(n int) *staging {
	rest := new(staging)
	if s.buf != nil {
		rest.end = copy(rest.Room(), s.bytes()[n:])
	}
	return rest
}
