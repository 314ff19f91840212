package observe

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/xprtrdma/xprtrdma/trace"
)

// inFlight finds the calls in flight, when there is a recorder. It knows every
// Record that exists and asks each, so a call pays nothing to be found.
type inFlight struct {
	armed atomic.Bool // the timer is set

	mu      sync.Mutex
	records []weak.Pointer[Record] // weak, so that the pool can shrink
	timer   *time.Timer            // runs logHanging
	unwatch func()                 // nil once the Observer is closed
}

func (o *Observer) startWatching() {
	if o.settings.Recorder != nil {
		o.inFlight.unwatch = o.settings.Recorder.Watch(o.callsInFlight)
	}
}

func (o *Observer) stopWatching() {
	f := &o.inFlight
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.unwatch != nil {
		f.unwatch()
		f.unwatch = nil
	}
	if f.timer != nil {
		f.timer.Stop()
	}
}

func (f *inFlight) add(r *Record) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.records) == cap(f.records) {
		// Dropping the collected ones only now takes constant time on average.
		// The copy leaves the old list whole for whoever is reading it.
		live := slices.DeleteFunc(slices.Clone(f.records), func(p weak.Pointer[Record]) bool { return p.Value() == nil })
		f.records = slices.Grow(live, len(live))
	}
	f.records = append(f.records, weak.Make(r))
}

// each calls visit with the lock of each Record whose call has begun and is not
// in the recorder yet.
func (f *inFlight) each(visit func(*Record)) {
	f.mu.Lock()
	records := f.records
	f.mu.Unlock()
	for _, p := range records {
		if r := p.Value(); r != nil {
			r.mu.Lock()
			if r.holds.Load() > 0 && r.hasCall {
				visit(r)
			}
			r.mu.Unlock()
		}
	}
}

func (o *Observer) callsInFlight() (records []trace.Record) {
	o.inFlight.each(func(r *Record) {
		records = append(records, trace.Record{Conn: r.conn.described, Call: r.callSoFar(), Completions: slices.Clone(r.completions)})
	})
	return records
}

// callSoFar returns a copy of a call that may be in flight. The lock must be held.
func (r *Record) callSoFar() *trace.Call {
	call := r.call
	if call.WaitingFor == trace.ForCredit && r.o.connections.Load() == 0 {
		call.WaitingFor = trace.ForConnection
	}
	if r.call.WaitingFor == trace.ForCredit && r.sent == 0 || call.WaitingFor == trace.ForMemory {
		call.Wait = call.Duration()
	}
	return &call
}

// watchForHanging makes sure that logHanging will run. The timer is set only
// while there are calls, so an idle client or server never wakes.
func (o *Observer) watchForHanging() {
	f := &o.inFlight
	if f.armed.Load() || f.armed.Swap(true) {
		return
	}
	interval := min(max(o.settings.Recorder.Slow()/2, 50*time.Millisecond), time.Second)
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.unwatch == nil:
	case f.timer == nil:
		f.timer = time.AfterFunc(interval, o.logHanging)
	default:
		f.timer.Reset(interval)
	}
}

// logHanging logs each call that has become slow, once.
func (o *Observer) logHanging() {
	o.inFlight.armed.Store(false) // first, so that a call which begins meanwhile sets the timer itself
	now, young := trace.Now(), false
	o.inFlight.each(func(r *Record) {
		switch age := now.Sub(r.call.Start); {
		case r.call.End != 0 || r.loggedHanging:
		case age < o.settings.Recorder.Slow():
			young = true
		default:
			r.loggedHanging = true
			o.Log(slog.LevelWarn, "call unanswered", r.conn.peer(),
				slog.Uint64("xid", uint64(r.call.XID)), slog.String("method", r.call.Name()),
				slog.Duration("age", age), slog.String("waiting_for", r.callSoFar().WaitingFor.String()))
		}
	})
	if young {
		o.watchForHanging()
	}
}
