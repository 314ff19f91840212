package trace

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// scope is the instrumentation scope of a wrapped queue pair's spans.
	scope = "github.com/xprtrdma/xprtrdma/trace"

	// maxWaiting is how many requests may wait for the hook and the tracer. From
	// backlog on, a lossless queue pair waits before it posts more.
	maxWaiting = 16384
	backlog    = 256

	// Close waits this long for them.
	closeWait         = time.Second
	losslessCloseWait = 10 * time.Second
)

// startSpan starts the connection's span, and keeps the tracer if that is sampled.
func (q *QP) startSpan() {
	tracer := q.cfg.TracerProvider.Tracer(scope, oteltrace.WithSchemaURL(semconv.SchemaURL))
	attrs := (*flight.Conn)(q.conn).Attributes()
	if ctx, span := tracer.Start(q.ctx, flight.ConnectionSpan, oteltrace.WithAttributes(attrs...)); span.IsRecording() {
		q.tracer, q.ctx = tracer, ctx
	}
}

// A connSource tells the recorder whose requests it holds.
type connSource Conn

func (c *connSource) Record(_ *flight.Entry, requests []Completion) Record {
	return Record{Conn: (*Conn)(c), Completions: slices.Clone(requests)}
}

// record hands on a request that has been posted silently or has completed.
func (q *QP) record(c Completion) {
	if q.cfg.Recorder != nil {
		(*ring)(q.cfg.Recorder).AddAlone((*flight.Conn)(q.conn).Lane(), (*connSource)(q.conn), c)
	}
	if q.tracer != nil || q.cfg.Hook != nil {
		q.exports.Put(func() { q.export(c) }, maxWaiting)
	}
}

func (q *QP) export(c Completion) {
	if q.tracer != nil {
		(*flightRequest)(&c).Span(q.ctx, q.tracer)
	}
	if q.cfg.Hook != nil {
		q.cfg.Hook(context.WithoutCancel(q.ctx), &Record{Conn: q.conn, Completions: []Completion{c}})
	}
}

func (q *QP) endSpan() {
	span := oteltrace.SpanFromContext(q.ctx)
	if cause := q.Err(); !errors.Is(cause, net.ErrClosed) && !errors.Is(cause, verbs.ErrDisconnected) {
		span.SetAttributes(semconv.ErrorTypeOther)
		span.SetStatus(codes.Error, fmt.Sprint(cause))
	}
	span.End()
}

// contain runs the application's code. A panic counts as a loss, and the first
// loss goes to OpenTelemetry's error handler.
func (q *QP) contain(steps []func()) {
	for _, step := range steps {
		func() {
			defer func() {
				if p := recover(); p != nil && q.exports.Dropped.Add(1) == 1 {
					otel.Handle(fmt.Errorf("trace: a hook or a tracer panicked: %v", p))
				}
			}()
			step()
		}()
	}
}

// Dropped counts the work requests that the hook and the tracer did not get,
// because they were too far behind or had panicked.
func (q *QP) Dropped() uint64 { return q.exports.Dropped.Load() }

// Close closes the queue pair, and then gives the hook and the tracer up to a
// second to take the last completions, or 10 s if it is lossless.
func (q *QP) Close() error {
	err := q.wrapped.Close()
	q.closing.Do(func() {
		if q.tracer != nil {
			q.exports.Put(q.endSpan, maxWaiting+1)
		}
		wait := closeWait
		if q.cfg.Lossless {
			wait = losslessCloseWait
		}
		ctx, cancel := context.WithTimeout(context.Background(), wait)
		defer cancel()
		q.exports.Wait(ctx, 0)
	})
	return err
}
