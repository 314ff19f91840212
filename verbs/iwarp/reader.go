package iwarp

import (
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// An input shows the bytes that have come and are not yet parsed. Its methods are as
// in sock.Shared.
type input interface {
	Peek(wait, alone bool) ([]byte, error)
	Discard(n int)
}

// readLoop is the connection's one reader.
func (q *qp) readLoop() {
	// It also ends with Mu held if a handler ends the goroutine. Other handlers may
	// then still be lent its input, so that buffer is left to the garbage collector.
	defer func() {
		q.Mu.Unlock()
		go q.hangUp() // which must not delay a panic
	}()
	q.Mu.Lock()
	for alone, paused := false, false; q.Failure() == nil; {
		q.Mu.Unlock()
		input, err := q.in.Peek(!paused, alone)
		q.Mu.Lock()
		q.BeginBatch()
		q.rx.completed = false
		parsed := 0
		if err != nil {
			q.Fail(q.lost(err))
		} else {
			parsed = q.parse(input)
		}
		paused = q.EndBatchOrPause()
		q.in.Discard(parsed) // only now, since the handlers were lent these bytes
		if alone = q.Alone(); q.rx.completed && !alone && !paused {
			q.YieldToWoken()
		}
	}
}

// lost describes the end of the stream.
func (q *qp) lost(err error) error {
	if q.tx.err != nil { // the write took the socket's error, and left the read only an end of file
		err = q.tx.err
	}
	if hungUp(err) {
		return fmt.Errorf("%s: %w", q.provider.Name(), verbs.ErrDisconnected)
	}
	return fmt.Errorf("%s: lost the connection to %v: %w", q.provider.Name(), q.Attr.RemoteAddr, bare(err))
}
