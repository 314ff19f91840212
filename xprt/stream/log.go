package stream

import (
	"log/slog"
	"net/netip"

	"github.com/xprtrdma/xprtrdma/internal/logqueue"
)

// A logger takes the reasons for failures to the application's, by way of a queue.
type logger struct {
	log func(level slog.Level, event string, attrs ...slog.Attr)

	// queue is for its owner to flush at the end. It is nil if log is a server's observer's.
	queue *logqueue.Queue
}

// newLogger returns one with a queue of its own. out may be nil.
func newLogger(out *slog.Logger) *logger {
	q := logqueue.New(out)
	return &logger{log: q.Log, queue: q}
}

func (l *logger) warn(event string, peer netip.AddrPort, cause error) {
	l.log(slog.LevelWarn, event, slog.String("peer", peer.String()), slog.String("cause", cause.Error()))
}
