package bridge

import (
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

// settingFlags turns the library's name for a limit into the flag that sets it.
var settingFlags = strings.NewReplacer(
	"MaxReply and Sinks", "--max-reply and --max-unbounded", "MaxReply", "--max-reply", "MaxUnbounded", "--max-unbounded",
	"MaxMessage", "--max-message", "MaxSegments", "--max-segments", "MaxConns", "--max-conns", "MaxCalls", "--max-calls",
	"MemoryBudget", "--memory", "HandshakeTimeout", "--handshake-timeout", "ConnectTimeout", "--handshake-timeout",
	"IOTimeout", "--io-timeout", "KeepAlive", "--keepalive", "InlineSize", "--inline-size", "Credits", "--credits",
)

// bridgeLogger logs from level up, or with --verbose everything.
func bridgeLogger(e *cli.Env, w io.Writer, level slog.Level) *slog.Logger {
	if e.Verbose {
		level = slog.LevelDebug
	}
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{
		Level: level,
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == "cause" {
				a.Value = slog.StringValue(settingFlags.Replace(a.Value.String()))
			}
			return a
		},
	}))
}

const (
	logQueueLines = 1024
	logFlushTime  = 2 * time.Second
)

// A logQueue writes lines on a goroutine of its own, and drops those that it has
// no room for. So a log reader that is stuck holds up neither the health check,
// nor a reload, nor the end of the bridge.
type logQueue struct {
	lines   chan []byte
	dropped atomic.Uint64
	closing chan struct{}
	flushed chan struct{}
}

func newLogQueue(w io.Writer) *logQueue {
	q := &logQueue{lines: make(chan []byte, logQueueLines), closing: make(chan struct{}), flushed: make(chan struct{})}
	write := func(line []byte) {
		_, _ = w.Write(line) // there is nowhere else to report to
		if n := q.dropped.Swap(0); n > 0 {
			fmt.Fprintf(w, "rpcping: %s of the log dropped, because standard error was not read\n", units.Plural(n, "line"))
		}
	}
	go func() {
		defer close(q.flushed)
		for {
			select {
			case line := <-q.lines:
				write(line)
			case <-q.closing:
				for range len(q.lines) {
					write(<-q.lines)
				}
				return
			}
		}
	}()
	return q
}

func (q *logQueue) Write(line []byte) (int, error) {
	select {
	case q.lines <- slices.Clone(line):
	default:
		q.dropped.Add(1)
	}
	return len(line), nil
}

// close gives the lines that wait logFlushTime to be written.
func (q *logQueue) close() {
	close(q.closing)
	select {
	case <-q.flushed:
	case <-time.After(logFlushTime):
	}
}
