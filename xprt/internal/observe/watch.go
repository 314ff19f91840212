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
// Record and every Conn that exists and asks each, so a call pays little to be found.
type watcher struct {
	records weakList[Record] // weak, so that the pool can shrink
	conns   weakList[Conn]   // One that has closed may still have calls in their handlers.

	armed atomic.Bool // the timer is set

	mu      sync.Mutex
	timer   *time.Timer // runs look
	unwatch func()      // nil without a recorder, and once the Observer is closed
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

// A weakList is a list that keeps nothing alive. It is safe for concurrent use.
type weakList[T any] struct {
	mu   sync.Mutex
	list []weak.Pointer[T]
}

func (l *weakList[T]) add(item *T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.list) == cap(l.list) {
		// Dropping the collected ones only now takes constant time on average.
		// The copy leaves the old list whole for whoever is reading it.
		live := slices.DeleteFunc(slices.Clone(l.list), func(p weak.Pointer[T]) bool { return p.Value() == nil })
		l.list = slices.Grow(live, len(live))
	}
	l.list = append(l.list, weak.Make(item))
}

func (l *weakList[T]) all(yield func(*T) bool) {
	l.mu.Lock()
	list := l.list
	l.mu.Unlock()
	for _, p := range list {
		if item := p.Value(); item != nil && !yield(item) {
			return
		}
	}
}

// each calls visit, under the lock that guards it, with each call that has begun and
// is not in the recorder yet, and with the requests that its entry has no room for.
func (w *watcher) each(visit func(*recordState, []trace.Completion)) {
	for r := range w.records.all {
		r.mu.Lock()
		if r.holds.Load() > 0 && r.method != nil && r.entry.Start != 0 {
			visit(&r.recordState, r.others)
		}
		r.mu.Unlock()
	}
	for c := range w.conns.all {
		c.lock.Lock()
		for b := c.briefs; b != nil; b = b.next {
			visit(&b.recordState, nil)
		}
		c.lock.UnlockWithNoWork()
	}
}

func (o *Observer) callsInFlight() (records []trace.Record) {
	o.watcher.each(func(r *recordState, others []trace.Completion) { records = append(records, r.soFar(others)) })
	return records
}

// soFar returns a copy of a call that may be in flight.
func (r *recordState) soFar(others []trace.Completion) trace.Record {
	record := r.detail().Record(&r.entry, others)
	call := record.Call
	if r.stage == trace.Ended {
		return record
	}
	call.WaitingFor, call.Resends, call.Network = r.stage, int(r.resends), r.conn.path.since(r.entry.Start)
	if r.stage == trace.ForCredit && r.entry.Send.At == 0 || r.stage == trace.ForMemory {
		call.Wait = call.Duration()
	}
	if r.stage == trace.ForCredit && !r.conn.o.hasConns() {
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
	o.watcher.each(func(r *recordState, others []trace.Completion) {
		switch age := time.Duration(now - r.entry.Start); {
		case r.stage == trace.Ended || r.loggedHanging:
		case age < o.slow:
			young = true
		default:
			r.loggedHanging = true
			call := r.soFar(others).Call
			o.Log(slog.LevelWarn, "call unanswered", r.conn.peer(),
				slog.Uint64("xid", uint64(call.XID)), slog.String("method", call.Name()),
				slog.Duration("age", age), slog.String("waiting_for", call.WaitingFor.String()))
		}
	})
	if young {
		o.watch()
	}
}
