package observe

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// maxSampled is how many records may wait for the tracer and the hook. There
	// is room up to maxKept for those that stood out, which matter more.
	maxSampled = 8192
	maxKept    = 2 * maxSampled

	// backlog is the number of waiting records at which new calls wait, if the
	// settings are lossless. Not everything can be made to wait: calls that time
	// out or are refused meanwhile, callbacks, and completions that belong to no
	// call. So there are limits even then, the lower one for those completions.
	backlog     = 1024
	maxAside    = 64 << 10
	maxLossless = 128 << 10

	// stuckAfter is how long a lossless Close waits for an exporter that takes nothing.
	stuckAfter = 5 * time.Second

	// A failed connection's span has up to lastCompletions events, and of them
	// up to lastFlushes flushes, of which there is one for each posted Receive.
	lastCompletions = 64
	lastFlushes     = 8
)

// exporting reports whether there is a hook or a tracer to take records.
func (o *Observer) exporting() bool { return o.settings.Hook != nil || o.tracing.Load() }

// hasRoom reports whether a call that head sampling has chosen can be queued, and
// counts it as lost if not.
func (o *Observer) hasRoom() bool {
	if o.exports.Len() >= o.exportLimit(true, trace.Ordinary) {
		o.exports.Dropped.Add(1)
		return false
	}
	return true
}

// exportLimit is the queue's length from which a record is dropped.
func (o *Observer) exportLimit(hasCall bool, kept trace.Reason) int {
	switch lossless := o.settings.Lossless; {
	case lossless && hasCall:
		return maxLossless
	case lossless:
		return maxAside
	case kept != trace.Ordinary:
		return maxKept
	}
	return maxSampled
}

// queueExport has f run in the background, where it may call the tracer and the hook.
func (o *Observer) queueExport(f func(), limit int) {
	o.exports.Put(f, limit)
	if o.settings.Lossless && o.exports.Len() >= backlog {
		o.behind.Store(true)
	}
}

func (o *Observer) export(queued []func()) {
	for _, f := range queued {
		o.exportWith("TracerProvider", f)
	}
}

func (o *Observer) exportWith(what string, f func()) {
	if !o.guard(what, f) {
		o.exports.Dropped.Add(1)
	}
}

// Backlogged reports whether new calls must wait, because the settings are
// lossless and records are being made faster than the application takes them.
func (o *Observer) Backlogged() bool { return o.behind.Load() && o.exports.Len() >= backlog }

// checkBacklog tells the source when the backlog is over.
func (o *Observer) checkBacklog() {
	if o.exports.Len() < backlog && o.behind.Swap(false) && o.source.Resume != nil {
		o.source.Resume()
	}
}

// WaitBacklog blocks while Backlogged is true, or until ctx ends.
func (o *Observer) WaitBacklog(ctx context.Context) {
	for o.Backlogged() && o.exports.Wait(ctx, backlog-1) {
	}
}

// waitWhileExporting waits until the queue is empty, the exporter is stuck or ctx ends.
func (o *Observer) waitWhileExporting(ctx context.Context) {
	for moving := true; moving && o.exports.Len() > 0; {
		step, cancel := context.WithTimeout(ctx, stuckAfter)
		moving = o.exports.Wait(step, max(o.exports.Len()-1, 0))
		cancel()
	}
}

// queueExport copies a finished record for the tracer and the hook, if they want it.
func (r *Record) queueExport() {
	o, d := r.o, r.detail()
	switch {
	case r.method == nil && len(r.others) == 0:
		return
	case r.traced:
	case d.kept == trace.Ordinary || !o.exporting():
		return
	}
	record, ctx := d.Record(&r.entry, r.others), r.Context(context.Background())
	started, caller, seed := r.span, r.caller, r.conn.seed
	o.queueExport(func() {
		o.exportWith("TracerProvider", func() {
			switch {
			case started != nil && started.IsRecording():
				spans.End(ctx, o.tracer, &record)
			case d.kept != trace.Ordinary && o.tracing.Load():
				ctx = o.traceKept(&record, caller, seed)
			}
		})
		if o.settings.Hook != nil {
			o.exportWith("Hook", func() { o.settings.Hook(ctx, &record) })
		}
	}, o.exportLimit(r.method != nil, d.kept))
}

// traceKept makes the spans of a call that had none while it ran.
func (o *Observer) traceKept(record *trace.Record, caller oteltrace.Span, seed uint64) context.Context {
	parent := keptParent(caller, record.Call.Kept)
	if !parent.IsValid() && !record.Call.Backward {
		parent = parent.WithTraceID(sharedTraceID(seed, record.Call.XID))
	}
	ctx := startLate(parent, func(ctx context.Context) context.Context { return spans.Start(ctx, o.tracer, record.Call) })
	if oteltrace.SpanFromContext(ctx).IsRecording() {
		spans.End(ctx, o.tracer, record)
	}
	return ctx
}

func (c *Conn) startSpan(ctx context.Context, opts ...oteltrace.SpanStartOption) context.Context {
	opts = append(opts, oteltrace.WithTimestamp(flight.Wall(c.opened)), oteltrace.WithAttributes(c.attributes()...))
	ctx, _ = c.o.tracer.Start(ctx, flight.ConnectionSpan, opts...)
	return ctx
}

// endSpan ends the span of a connection that has closed. One that failed gets a
// span even if it was not sampled, provided that there is a recorder.
func (c *Conn) endSpan(err error) {
	span := c.span
	if span == nil {
		span = oteltrace.SpanFromContext(startLate(oteltrace.SpanContext{}, func(ctx context.Context) context.Context {
			return c.startSpan(ctx, oteltrace.WithAttributes(trace.KeptKey.String(trace.Failed.String())))
		}))
	}
	span.SetAttributes(spans.AppendNetwork(nil, c.path.read(readingsApart))...)
	if err != nil {
		span.SetAttributes(semconv.ErrorTypeKey.String(c.o.source.ErrorType(err)))
		span.SetStatus(codes.Error, err.Error())
		for _, last := range c.lastRequests() {
			span.AddEvent(last.Name(), oteltrace.WithTimestamp(flight.Wall(last.Last())), oteltrace.WithAttributes(last.Attributes()...))
		}
	}
	span.End(oteltrace.WithTimestamp(flight.Wall(c.closed)))
}

// lastRequests searches the recorder for the connection's last work requests.
func (c *Conn) lastRequests() (found []spans.Request) {
	if c.o.ring == nil || c.Counters == nil {
		return nil
	}
	if _, ok := c.o.autopsies.Allow(time.Now()); !ok {
		return nil
	}
	// A call that was sent again is recorded with its last connection.
	records := c.o.ring.Records(func(source flight.Source[trace.Record, trace.Completion]) bool {
		d, ok := source.(*detail)
		return ok && (d.conn == c.plain.conn || d.resends > 0)
	})
	for _, record := range append(records, c.o.callsInFlight()...) {
		for _, req := range record.Completions {
			if req.CID.Queue == c.plain.sendCQ || req.CID.Queue == c.plain.recvCQ {
				found = append(found, spans.Request(req))
			}
		}
	}
	slices.SortStableFunc(found, func(a, b spans.Request) int { return cmp.Compare(a.Last(), b.Last()) })
	flushes := 0
	found = slices.DeleteFunc(found, func(req spans.Request) bool {
		if req.Status != verbs.StatusFlushed {
			return false
		}
		flushes++
		return flushes > lastFlushes
	})
	return found[max(len(found)-lastCompletions, 0):]
}
