// Package slowlog shows whether the code under test waits for its log.
package slowlog

import (
	"sync/atomic"
	"time"
)

// A Writer is a log's output that takes its time over each record. Use it on a
// simulated clock, where a record is counted only if something waits for it.
type Writer struct {
	// Records counts the writes that have ended.
	Records atomic.Int32
}

func (w *Writer) Write(p []byte) (int, error) {
	time.Sleep(100 * time.Millisecond)
	w.Records.Add(1)
	return len(p), nil
}
