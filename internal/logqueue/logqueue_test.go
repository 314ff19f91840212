package logqueue

import (
	"context"
	"log/slog"
	"maps"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
)

// A handler gives each record to a function.
type handler struct {
	slog.Handler
	take func(slog.Record)
}

func (handler) Enabled(context.Context, slog.Level) bool { return true }

func (h handler) Handle(_ context.Context, r slog.Record) error {
	h.take(r)
	return nil
}

func TestNoRecordUsesAnothersAllowance(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		got := map[string]int{}
		q := New(slog.New(handler{take: func(r slog.Record) {
			got[r.Message]++
			for a := range r.Attrs {
				got[a.Key] += int(a.Value.Int64())
			}
		}}))
		for range Burst + 7 {
			q.Log(slog.LevelInfo, "connected")
			q.Log(slog.LevelWarn, "connection refused")
		}
		q.Log(slog.LevelWarn, "cannot accept")
		time.Sleep(Window)
		q.Log(slog.LevelInfo, "connected")
		q.Wait(t.Context())
		if want := map[string]int{"connected": Burst + 1, "connection refused": Burst, "cannot accept": 1, "suppressed": 7}; !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestLesserRecordsLeaveRoomBehindAStuckHandler(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		letGo, warned := make(chan struct{}), false
		q := New(slog.New(handler{take: func(r slog.Record) {
			<-letGo
			warned = r.Level == slog.LevelWarn
			panic("planted")
		}}))
		for range 2 * maxWaiting {
			q.Log(slog.LevelInfo, "connected")
			time.Sleep(time.Second)
		}
		q.Log(slog.LevelWarn, "cannot accept")
		close(letGo)
		q.Wait(t.Context())
		if !warned || q.Dropped() != 2*maxWaiting+1 {
			t.Errorf("the warning came: %v; %d records were counted as lost", warned, q.Dropped())
		}
	})
}

func TestFlushGivesUpOnAStuckHandler(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		letGo := make(chan struct{})
		defer close(letGo)
		q := New(slog.New(handler{take: func(slog.Record) { <-letGo }}))
		q.Log(slog.LevelWarn, "cannot accept")
		began := time.Now()
		q.Flush()
		if waited := time.Since(began); waited != time.Second {
			t.Errorf("Flush waited for %v", waited)
		}
	})
}
