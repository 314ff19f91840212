// Package logqueue takes log records to the application's handler without
// waiting for it, and limits their rate. A peer decides how often most events
// happen, so without a limit it could fill the disk.
package logqueue

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/queue"
)

const (
	// Burst is how many records with one level and message pass in each Window.
	// The next to pass says how many were "suppressed".
	Burst  = 50
	Window = 10 * time.Second

	// maxWaiting is how many records may wait for the handler. Those below a
	// warning may fill only half of that.
	maxWaiting = 1024
)

// A Queue is safe for concurrent use. A nil Queue logs nothing.
type Queue struct {
	handler slog.Handler
	records queue.Queue[slog.Record]

	mu     sync.Mutex
	limits map[event]*Limit
}

// An event is a kind of record. Each has its own allowance, so that a frequent
// one cannot hide a rare one.
type event struct {
	level   slog.Level
	message string
}

// New returns a queue in front of logger, or nil if that is nil.
func New(logger *slog.Logger) *Queue {
	if logger == nil {
		return nil
	}
	q := &Queue{handler: logger.Handler(), limits: map[event]*Limit{}}
	q.records.Handle = func(records []slog.Record) {
		for _, r := range records {
			q.write(r)
		}
	}
	return q
}

// Log queues a record. It runs none of the application's code and does not
// block, so locks may be held. message must be a constant, with what varies in attrs.
func (q *Queue) Log(level slog.Level, message string, attrs ...slog.Attr) {
	if q == nil {
		return
	}
	now := time.Now()
	suppressed, ok := q.limit(event{level, message}).Allow(now)
	if !ok {
		return
	}
	r := slog.NewRecord(now, level, message, 0)
	r.AddAttrs(attrs...)
	if suppressed > 0 {
		r.AddAttrs(slog.Int("suppressed", suppressed))
	}
	room := maxWaiting
	if level < slog.LevelWarn {
		room /= 2
	}
	q.records.Put(r, room)
}

func (q *Queue) limit(e event) *Limit {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.limits[e] == nil {
		q.limits[e] = new(Limit)
	}
	return q.limits[e]
}

func (q *Queue) write(r slog.Record) {
	defer func() {
		if recover() != nil { // There is nowhere left to report it.
			q.records.Dropped.Add(1)
		}
	}()
	if ctx := context.Background(); q.handler.Enabled(ctx, r.Level) {
		_ = q.handler.Handle(ctx, r) // slog.Logger ignores this error too
	}
}

// Wait returns once the handler has taken the records so far, or ctx has ended.
func (q *Queue) Wait(ctx context.Context) {
	if q != nil {
		q.records.Wait(ctx, 0)
	}
}

// Flush gives the handler a second to take the records so far. The queue's owner
// calls it when it closes, so that a program that then exits has its last records.
func (q *Queue) Flush() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	q.Wait(ctx)
}

// Dropped counts the records that were lost to a full queue or to a panic.
func (q *Queue) Dropped() uint64 {
	if q == nil {
		return 0
	}
	return q.records.Dropped.Load()
}

// A Limit lets something happen [Burst] times in each [Window]. The zero value
// is ready, and it is safe for concurrent use.
type Limit struct {
	mu         sync.Mutex
	start      time.Time // of the current window
	passed     int
	suppressed int
}

// Allow reports whether it may happen now. If so, it also returns how often it
// was refused since it was last allowed.
func (l *Limit) Allow(now time.Time) (suppressed int, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now.Sub(l.start) >= Window {
		l.start, l.passed = now, 0
	}
	if l.passed >= Burst {
		l.suppressed++
		return 0, false
	}
	l.passed++
	suppressed, l.suppressed = l.suppressed, 0
	return suppressed, true
}
