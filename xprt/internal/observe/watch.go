package observe

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/trace"
)

// A watcher finds the calls in flight, when there is a recorder. It knows every
// Record that exists and asks each, so a call pays nothing to be found.
type watcher struct {
	armed atomic.Bool // the timer is set

	mu      sync.Mutex
	records []weak.Pointer[Record] // weak, so that the pool can shrink
	timer   *time.Timer            // runs look
	unwatch func()                 // nil without a recorder, and once the Observer is closed
}

func (w *watcher) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unwatch != nil {
		w.unwatch()
		w.unwatch = nil
	}
	if w.timer != nil {
		w.timer.Stop()
	}
}

func (w *watcher) add(r *Record) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.records) == cap(w.records) {
		// Dropping the collected ones only now takes constant time on average.
		// The copy leaves the old list whole for whoever is reading it.
		live := slices.DeleteFunc(slices.Clone(w.records), func(p weak.Pointer[Record]) bool { return p.Value() == nil })
		w.records = slices.Grow(live, len(live))
	}
	w.records = append(w.records, weak.Make(r))
}

// each calls visit with the lock of each Record whose call has begun and is not
// in the recorder yet.
func (w *watcher) each(visit func(*Record)) {
	w.mu.Lock()
	records := w.records
	w.mu.Unlock()
	for _, p := range records {
		if r := p.Value(); r != nil {
			r.mu.Lock()
			if r.holds.Load() > 0 && r.method != nil && r.entry.Start != 0 {
				visit(r)
			}
			r.mu.Unlock()
		}
	}
}

func (o *Observer) callsInFlight() (records []trace.Record) {
	o.watcher.each(func(r *Record) { records = append(records, r.soFar()) })
	return records
}

// soFar returns a copy of a call that may be in flight. The lock must be held.
func (r *Record) soFar() trace.Record {
	record := r.detail().Record(&r.entry, r.others)
	call := record.Call
	if r.stage == trace.Ended {
		return record
	}
	call.WaitingFor, call.Resends, call.Network = r.stage, int(r.resends), r.conn.path.since(r.entry.Start)
	if r.stage == trace.ForCredit && r.entry.Send.At == 0 || r.stage == trace.ForMemory {
		call.Wait = call.Duration()
	}
	if r.stage == trace.ForCredit && !r.o.hasConns() {
		call.WaitingFor = trace.ForConnection
	}
	return record
}

// watch notes that the connection has a call in flight.
func (c *Conn) watch() {
	if !c.watched.Load() {
		c.watched.Store(true)
		c.o.watch()
	}
}

// watch makes sure that look will run, if there is a recorder. The timer is set
// only while there are calls, so an idle client or server never wakes.
func (o *Observer) watch() {
	w := &o.watcher
	if w.armed.Load() || w.armed.Swap(true) {
		return
	}
	interval := min(max(o.slow/2, 50*time.Millisecond), time.Second)
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.unwatch == nil:
	case w.timer == nil:
		w.timer = time.AfterFunc(interval, o.look)
	default:
		w.timer.Reset(interval)
	}
}

// look reads the network's counters for the connections that have had calls, and
// logs each call that has become slow, once.
func (o *Observer) look() {
	// The flags are cleared first, so that a call which begins meanwhile sets the timer itself.
	o.watcher.armed.Store(false)
	for _, c := range o.openConns() {
		if c.watched.Swap(false) {
			c.path.read(readingsApart)
		}
	}
	if o.logs == nil {
		return
	}
	now, young := flight.Now(), false
	o.watcher.each(func(r *Record) {
		switch age := time.Duration(now - r.entry.Start); {
		case r.stage == trace.Ended || r.loggedHanging:
		case age < o.slow:
			young = true
		default:
			r.loggedHanging = true
			call := r.soFar().Call
			o.Log(slog.LevelWarn, "call unanswered", r.conn.peer(),
				slog.Uint64("xid", uint64(call.XID)), slog.String("method", call.Name()),
				slog.Duration("age", age), slog.String("waiting_for", call.WaitingFor.String()))
		}
	})
	if young {
		o.watch()
	}
}
