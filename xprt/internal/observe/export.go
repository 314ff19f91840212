package observe

import (
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"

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

// An export is a Record for the tracer and the hook, or else a connection that
// has ended.
type export struct {
	record *Record
	conn   *Conn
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

func (o *Observer) queueExport(e export, limit int) bool {
	queued := o.exports.Put(e, limit)
	if o.settings.Lossless && o.exports.Len() >= backlog {
		o.behind.Store(true)
	}
	return queued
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

func (o *Observer) export(items []export) {
	for _, e := range items {
		if r := e.record; r == nil {
			o.exportWith("TracerProvider", e.conn.endSpan)
		} else {
			r.export()
			r.free()
		}
	}
}

func (o *Observer) exportWith(what string, f func()) {
	if !o.guard(what, f) {
		o.exports.Dropped.Add(1)
	}
}

// export gives a finished record to the tracer and the hook.
func (r *Record) export() {
	o, record := r.o, &trace.Record{Conn: r.conn.described, Call: r.callOrNil(), Completions: r.completions}
	ctx := r.Context(context.Background())
	o.exportWith("TracerProvider", func() {
		recording := r.recording
		if !recording && r.call.Kept != trace.Ordinary && o.tracing.Load() {
			parent := r.caller
			if !parent.IsValid() && !r.call.Backward {
				parent = parent.WithTraceID(sharedTraceID(r.conn.seed, r.call.XID))
			}
			ctx = startLate(parent, func(ctx context.Context) context.Context { return record.StartSpan(ctx, o.tracer) })
			recording = oteltrace.SpanFromContext(ctx).IsRecording()
		}
		if recording {
			record.EndSpan(ctx, o.tracer)
		}
	})
	if o.settings.Hook != nil {
		o.exportWith("Hook", func() { o.settings.Hook(ctx, record) })
	}
}

func (c *Conn) startSpan(ctx context.Context, opts ...oteltrace.SpanStartOption) context.Context {
	opts = append(opts, oteltrace.WithTimestamp(c.opened.Wall()), oteltrace.WithAttributes(c.described.Attributes()...))
	ctx, _ = c.o.tracer.Start(ctx, trace.ConnectionSpan, opts...)
	return ctx
}

// endSpan ends the span of a connection that has closed. One that failed gets a
// span even if it was not sampled, provided that there is a recorder.
func (c *Conn) endSpan() {
	span := c.span
	if span == nil {
		span = oteltrace.SpanFromContext(startLate(oteltrace.SpanContext{}, func(ctx context.Context) context.Context {
			return c.startSpan(ctx, oteltrace.WithAttributes(trace.KeptKey.String(trace.Failed.String())))
		}))
	}
	if c.err != nil {
		span.SetAttributes(semconv.ErrorTypeKey.String(c.o.source.ErrorType(c.err)))
		span.SetStatus(codes.Error, c.err.Error())
		for _, last := range c.lastCompletions() {
			span.AddEvent(last.Name(), oteltrace.WithTimestamp(max(last.Posted, last.Completed).Wall()), oteltrace.WithAttributes(last.Attributes()...))
		}
	}
	span.End(oteltrace.WithTimestamp(c.closed.Wall()))
}

func (c *Conn) lastCompletions() []trace.Completion {
	if c.o.settings.Recorder == nil || c.described.Provider == "tcp" {
		return nil
	}
	if _, ok := c.o.autopsies.Allow(time.Now()); !ok {
		return nil
	}
	flushes := 0
	all := slices.DeleteFunc(c.o.settings.Recorder.Completions(c.sendCQ, c.recvCQ), func(last trace.Completion) bool {
		if last.Status != verbs.StatusFlushed {
			return false
		}
		flushes++
		return flushes > lastFlushes
	})
	return all[max(len(all)-lastCompletions, 0):]
}
