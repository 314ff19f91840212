// Package observe turns a client's or a server's calls and work completions
// into counters, the records of package trace, spans, metrics and log records.
//
// The I/O path only notes facts and times in a [Note] or a [Record]. The application's
// code (span processors, meters, hooks and log handlers) runs later, behind
// bounded queues that drop and count what does not fit, and its panics are
// contained. The exceptions are the functions that name a call, and the start
// of a sampled span, which the handler and the peer need at once.
package observe

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/internal/queue"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
)

// Scope is the instrumentation scope of all spans and metrics.
const Scope = spans.Scope

// Settings has the fields of xprt.Telemetry, which converts to it.
type Settings struct {
	TracerProvider oteltrace.TracerProvider
	MeterProvider  metric.MeterProvider
	Durations      *Durations
	TraceOneIn     int
	MethodName     func(program, version, procedure uint32) string
	Logger         *slog.Logger
	OperationName  func(call []byte) string
	Recorder       *trace.Recorder
	Hook           trace.Hook
	Propagate      bool
	Lossless       bool
}

// Check says what is wrong with the settings.
func (s *Settings) Check() error {
	switch {
	case s.Recorder != nil && s.Recorder.Slow() == 0:
		return errors.New("the Recorder must come from trace.NewRecorder")
	case s.TraceOneIn < -1 || s.TraceOneIn > math.MaxInt32:
		return fmt.Errorf("TraceOneIn is %d; it must be from 1 to %d, TraceNone, or 0 for the default", s.TraceOneIn, math.MaxInt32)
	}
	return nil
}

// A Role is the kind of client or server that is observed. It is the value of
// the attribute rpcrdma.role.
type Role string

// The roles.
const (
	Client    Role = "client"
	Server    Role = "server"
	TCPClient Role = "tcp_client"
	TCPServer Role = "tcp_server"
)

func (r Role) serves() bool { return r == Server || r == TCPServer }

func (r Role) overTCP() bool { return r == TCPClient || r == TCPServer }

// A Source is the client or server that an Observer watches. The Observer
// calls its functions with no lock held.
type Source struct {
	Role Role

	// Addr is the address that a client dials.
	Addr string

	// Snapshot returns the counters and the levels. It may be nil.
	Snapshot func() *Counters

	// Resume, if set, is called when Backlogged has turned false.
	Resume func()

	// ErrorType names a call's error, from a small set.
	ErrorType func(error) string
}

// An Observer serves one client or server. It is safe for concurrent use.
type Observer struct {
	settings Settings
	source   Source
	serves   bool // the source is a server
	tracer   oteltrace.Tracer
	meters   *meters
	groups   []*group // those that include it

	// ring is the recorder's memory, or nil. Without one, no call is slow.
	ring *flight.Ring[trace.Record, trace.Completion]
	slow time.Duration

	// threshold is what the hash of an XID must be below for its call to be traced.
	threshold uint64

	// seed is what a client tells servers that it propagates to. See sharedTraceID.
	seed uint64

	// Each new connection finds out whether a tracer and a meter are listening,
	// and so whether any call needs a Record.
	tracing, timing, busy atomic.Bool

	// unconnected stands for the connection of a call that has none.
	unconnected Conn

	methods methods
	records sync.Pool
	watcher watcher

	exports      queue.Queue[func()]
	behind       atomic.Bool // see Backlogged
	measurements queue.Queue[measurement]
	logs         *logqueue.Queue

	// autopsies limits how often the recorder is searched for a failed
	// connection's last completions.
	autopsies logqueue.Limit

	// mu guards the rest. Only the lock of a tally is taken under it.
	mu            sync.Mutex
	conns         map[*Conn]bool // that are open
	closedCalls   table
	closedNetwork trace.Network
}

// New returns an Observer, which must be closed.
func New(s Settings, src Source) *Observer {
	o := newObserver(s, src)
	o.seed, o.conns, o.closedCalls = rand.Uint64()|1, map[*Conn]bool{}, table{}
	o.methods.known, o.methods.others = map[methodKey]*method{}, map[bool]*method{}
	o.unconnected.o, o.unconnected.plain = o, &detail{conn: &trace.Conn{Server: src.Addr}}
	o.busy.Store(o.exporting() || o.observesAll())
	o.records.New = func() any {
		r := &Record{o: o}
		if o.ring != nil {
			o.watcher.records.add(r)
		}
		return r
	}
	if o.ring != nil {
		o.watcher.unwatch = o.ring.Watch(o.callsInFlight)
	}
	if s.MeterProvider == nil {
		s.MeterProvider = otel.GetMeterProvider()
	}
	o.measurements.Handle, o.measurements.Gather = o.recordEach, 10*time.Millisecond
	o.meters = metersOf(s.MeterProvider, src.Role)
	o.groups = []*group{&o.meters.group}
	if s.Durations != nil {
		o.groups = append(o.groups, &s.Durations.group)
	}
	for _, g := range o.groups {
		g.admit(o)
	}
	return o
}

// newObserver returns an Observer that can only make spans and log.
func newObserver(s Settings, src Source) *Observer {
	if s.TracerProvider == nil {
		s.TracerProvider = otel.GetTracerProvider()
	}
	o := &Observer{settings: s, source: src, serves: src.Role.serves(), slow: math.MaxInt64}
	o.tracer, o.logs = spans.Tracer(s.TracerProvider), logqueue.New(s.Logger)
	if s.TraceOneIn >= 0 {
		o.threshold = (math.MaxUint32 + 1) / uint64(max(s.TraceOneIn, 1))
	}
	if s.Recorder != nil {
		o.ring, o.slow = (*flight.Ring[trace.Record, trace.Completion])(s.Recorder), s.Recorder.Slow()
	}
	o.exports.Handle, o.exports.Handled, o.exports.Gather = o.export, o.checkBacklog, 50*time.Millisecond
	// Each round takes a core from a busy connection, so they are few, unless calls wait for them.
	if o.settings.Lossless {
		o.exports.Gather = 2 * time.Millisecond
	}
	return o
}

// observesAll reports whether even a call that is not traced needs a Record.
func (o *Observer) observesAll() bool {
	return o.ring != nil || o.timing.Load() || o.settings.Propagate
}

// closeWait is how long Close waits for the application's code.
const closeWait = time.Second

// Close waits for what is queued, and ends the source's metrics. It gives up
// when ctx ends or after closeWait, and what is left is then handled in the
// background. If the settings are lossless, it waits for spans for as long as
// they keep being taken.
func (o *Observer) Close(ctx context.Context) {
	o.watcher.stop()
	o.drain(ctx)
	for _, g := range o.groups {
		g.retire(o)
	}
}

func (o *Observer) drain(ctx context.Context) {
	if o.settings.Lossless {
		o.waitWhileExporting(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, closeWait)
	defer cancel()
	o.measurements.Wait(ctx, 0)
	o.exports.Wait(ctx, 0)
	o.logs.Wait(ctx)
}

func (o *Observer) addConn(c *Conn) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.conns[c] = true
}

// removeConn keeps the counts of a connection that has closed.
func (o *Observer) removeConn(c *Conn) {
	network := c.path.read(0)
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.conns, c)
	c.tally.addTo(o.closedCalls, true)
	o.closedNetwork.Retransmits += network.Retransmits
	o.closedNetwork.SocketDrops += network.SocketDrops
}

func (o *Observer) openConns() []*Conn {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.conns))
}

func (o *Observer) hasConns() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.conns) > 0
}

// calls returns the totals of all calls that have ended.
func (o *Observer) calls() table {
	o.mu.Lock()
	defer o.mu.Unlock()
	sum := table{}
	sum.addAll(o.closedCalls)
	o.unconnected.tally.addTo(sum, false)
	for c := range o.conns {
		c.tally.addTo(sum, false)
	}
	return sum
}

// Network returns the packets that all of the source's connections so far have
// sent again, and those that their sockets have dropped.
func (o *Observer) Network() (resent, dropped uint64) {
	o.mu.Lock()
	sum, conns := o.closedNetwork, slices.Collect(maps.Keys(o.conns))
	o.mu.Unlock()
	for _, c := range conns {
		network := c.path.read(0)
		sum.Retransmits += network.Retransmits
		sum.SocketDrops += network.SocketDrops
	}
	return sum.Retransmits, sum.SocketDrops
}

// snapshot returns the source's counters with the Observer's own.
func (o *Observer) snapshot() *Counters {
	c := new(Counters)
	if o.source.Snapshot != nil {
		c = o.source.Snapshot()
	}
	c.N[retransmits], c.N[socketDrops] = o.Network()
	c.N[droppedRecords] = o.exports.Dropped.Load()
	c.N[droppedMeasurements] = o.measurements.Dropped.Load()
	c.N[droppedLogs] = o.logs.Dropped()
	return c
}

// Dropped counts the traced records, the measurements and the log records that
// were lost to a full queue or to a panic.
func (o *Observer) Dropped() uint64 {
	return o.exports.Dropped.Load() + o.measurements.Dropped.Load() + o.logs.Dropped()
}

// Log queues a record for the logger, as [logqueue.Queue.Log] does. Locks may be held.
func (o *Observer) Log(level slog.Level, msg string, attrs ...slog.Attr) {
	o.logs.Log(level, msg, attrs...)
}

// guard runs the application's code, and reports whether it returned. A panic
// is logged, with what naming the code.
func (o *Observer) guard(what string, f func()) bool {
	err := contained(f)
	if err != nil {
		o.logPanic(what, err)
	}
	return err == nil
}

func (o *Observer) logPanic(what string, err error) {
	o.Log(slog.LevelError, "telemetry panicked", slog.String("in", what), slog.String("cause", err.Error()))
}

func contained(f func()) (err error) {
	defer contain.Panic(&err)
	f()
	return nil
}
