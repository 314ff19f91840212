package stream

import (
	"log/slog"
	"net/netip"
	"sync"
	"time"
)

// A logger logs each kind of event at most once a second, since a peer
// decides how often they happen. A nil logger logs nothing.
type logger struct {
	out  *slog.Logger
	mu   sync.Mutex
	last map[string]time.Time
}

func newLogger(out *slog.Logger) *logger {
	if out == nil {
		return nil
	}
	return &logger{out: out, last: make(map[string]time.Time)}
}

func (l *logger) warn(event string, peer netip.AddrPort, cause error) {
	if l == nil {
		return
	}
	l.mu.Lock()
	due := time.Since(l.last[event]) >= time.Second
	if due {
		l.last[event] = time.Now()
	}
	l.mu.Unlock()
	if due {
		l.out.Warn(event, "peer", peer.String(), "cause", cause.Error())
	}
}
