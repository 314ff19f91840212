package iwarp

import (
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// readLoop is the connection's one reader.
func (q *qp) readLoop() { q.readInto(new(staging), true) }

func (q *qp) readInto(in *staging, alive bool) {
	delivering, parsed := false, 0
	defer func() {
		if delivering { // a handler has ended the goroutine, which holds Mu
			go q.readInto(in.without(parsed), q.Failure() == nil)
			q.Mu.Unlock()
		}
	}()
	for alone, paused := false, false; alive; {
		var n int
		var err error
		if paused {
			n, err = q.sock.TryRead(in.Room())
		} else {
			n, err = q.sock.Read(in, alone)
		}
		in.end += n
		q.Mu.Lock()
		q.BeginBatch()
		q.rx.completed = false
		if err != nil {
			q.Fail(q.lost(err))
		} else {
			parsed = q.parse(in.bytes())
		}
		delivering = true
		paused = q.EndBatchOrPause()
		in.consume(parsed) // only now, since the handlers were lent these bytes
		parsed = 0
		if alone = q.Alone(); q.rx.completed && !alone && !paused {
			q.YieldToWoken()
		}
		delivering = false
		alive = q.Failure() == nil
		q.Mu.Unlock()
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
