package bridge

import (
	"fmt"
	"io"
	"strings"
	"testing"
)

func TestLogQueueOutlastsAStuckReader(t *testing.T) {
	r, w := io.Pipe()
	q := newLogQueue(w)
	for range logQueueLines + 10 {
		fmt.Fprintln(q, "a line")
	}
	go func() {
		close(q.closing)
		<-q.flushed
		w.Close()
	}()
	text, _ := io.ReadAll(r)
	if n := strings.Count(string(text), "a line\n"); n < logQueueLines || !strings.Contains(string(text), fmt.Sprintf(" %d lines of the log dropped", logQueueLines+10-n)) {
		t.Errorf("%d lines came, starting with %.100q", n, text)
	}
}
