// Package observe turns a client's or a server's calls and work completions
// into counters, the records of package trace, spans, metrics and log records.
//
// The I/O path only notes facts and times in a [Record]. The application's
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
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/internal/queue"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
)

// Scope is the instrumentation scope of all spans and metrics.
const Scope = "github.com/xprtrdma/xprtrdma/xprt"

// Settings has the fields of xprt.Telemetry, which converts to it.
type Settings struct {
	TracerProvider oteltrace.TracerProvider
	MeterProvider  metric.MeterProvider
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

	// threshold is what the hash of an XID must be below for its call to be traced.
	threshold uint64

	// seed is what a client tells servers that it propagates to. See sharedTraceID.
	seed uint64

	// unconnected stands for the connection of a call that has none yet.
	unconnected Conn

	// Each new connection finds out whether a tracer and a meter are listening.
	tracing, timing atomic.Bool

	connections atomic.Int32 // that are open

	methods  methods
	records  sync.Pool
	inFlight inFlight

	exports      queue.Queue[export]
	behind       atomic.Bool // see Backlogged
	measurements queue.Queue[measurement]
	logs         *logqueue.Queue

	// autopsies limits how often the recorder is searched for a failed
	// connection's last completions.
	autopsies logqueue.Limit
}

// New returns an Observer, which must be closed.
func New(s Settings, src Source) *Observer {
	if s.TracerProvider == nil {
		s.TracerProvider = otel.GetTracerProvider()
	}
	if s.MeterProvider == nil {
		s.MeterProvider = otel.GetMeterProvider()
	}
	o := &Observer{settings: s, source: src, serves: src.Role.serves(), seed: rand.Uint64() | 1}
	if s.TraceOneIn >= 0 {
		o.threshold = (math.MaxUint32 + 1) / uint64(max(s.TraceOneIn, 1))
	}
	o.unconnected = Conn{o: o, described: &trace.Conn{Server: src.Addr}}
	o.tracer = s.TracerProvider.Tracer(Scope, oteltrace.WithSchemaURL(semconv.SchemaURL))
	o.records.New = func() any { return o.newRecord() }
	o.exports.Handle, o.exports.Handled, o.exports.Gather = o.export, o.checkBacklog, 2*time.Millisecond
	o.measurements.Handle, o.measurements.Gather = o.measure, 10*time.Millisecond
	o.logs = logqueue.New(s.Logger)
	o.meters = metersOf(s.MeterProvider, src.Role)
	o.meters.admit(o)
	o.startWatching()
	return o
}

// closeWait is how long Close waits for the application's code.
const closeWait = time.Second

// Close waits for what is queued, and ends the source's metrics. It gives up
// when ctx ends or after closeWait, and what is left is then handled in the
// background. If the settings are lossless, it waits for spans for as long as
// they keep being taken.
func (o *Observer) Close(ctx context.Context) {
	o.stopWatching()
	if o.settings.Lossless {
		o.waitWhileExporting(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, closeWait)
	defer cancel()
	o.measurements.Wait(ctx, 0)
	o.exports.Wait(ctx, 0)
	o.logs.Wait(ctx)
	o.meters.retire(o)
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
		o.Log(slog.LevelError, "telemetry panicked", slog.String("in", what), slog.String("cause", err.Error()))
	}
	return err == nil
}

func contained(f func()) (err error) {
	defer contain.Panic(&err)
	f()
	return nil
}
