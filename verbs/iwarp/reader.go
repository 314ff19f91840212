package iwarp

import (
	"fmt"
	"runtime"
	"sync"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const stagingSize = 1 << 20

var stagingBuffers = sync.Pool{New: func() any { return new([stagingSize]byte) }}

// A staging area holds the bytes that have been read and not yet parsed. It has a
// buffer only while there are some, or while the reader is awake in a read.
type staging struct {
	buf        *[stagingSize]byte
	start, end int
}

// room returns the space for the next read, of which the caller adds to end what it fills.
func (s *staging) room() []byte {
	switch {
	case s.buf == nil:
		s.buf = stagingBuffers.Get().(*[stagingSize]byte)
	case s.end > stagingSize/2:
		s.start, s.end = 0, copy(s.buf[:], s.bytes())
	}
	return s.buf[s.end:]
}

func (s *staging) bytes() []byte { return s.buf[s.start:s.end] }

// consume drops n bytes, and gives up the buffer if that leaves none.
func (s *staging) consume(n int) {
	if s.start += n; s.start == s.end && s.buf != nil {
		stagingBuffers.Put(s.buf)
		*s = staging{}
	}
}

// readLoop is the connection's one reader.
func (q *qp) readLoop() {
	var in staging
	for alive := true; alive; {
		err := q.sock.read(&in)
		q.Mu.Lock()
		q.BeginBatch()
		q.rx.completed = false
		if err != nil {
			q.Fail(q.lost(err))
		} else {
			in.consume(q.parse(in.bytes()))
		}
		q.EndBatch()
		alive = q.Failure() == nil
		yield := q.rx.completed
		q.Mu.Unlock()
		if yield {
			runtime.Gosched() // to those whom the handlers woke
		}
	}
	in.consume(in.end - in.start)
	q.hangUp()
}

// lost describes the end of the stream.
func (q *qp) lost(err error) error {
	if q.tx.err != nil { // the write took the socket's error, and left the read only an end of file
		err = q.tx.err
	}
	if hungUp(err) {
		return fmt.Errorf("iwarp: %w", verbs.ErrDisconnected)
	}
	return fmt.Errorf("iwarp: lost the connection to %v: %w", q.Attr.RemoteAddr, bare(err))
}
