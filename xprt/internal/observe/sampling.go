package observe

import (
	"context"
	"encoding/binary"
	"math/rand/v2"

	oteltrace "go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

// chooses reports whether head sampling takes the call with this XID. It goes
// by the XID alone, so two ends choose the same calls, and an end that takes
// fewer takes some of the other's. Multiplying by 2³² over the golden ratio
// spreads consecutive XIDs evenly, with no period that a workload could match.
func (o *Observer) chooses(xid uint32) bool { return uint64(xid*2654435769) < o.threshold }

// offers reports whether a call goes to the tracer and the hook, if there are any.
// caller may be nil.
func (o *Observer) offers(xid uint32, caller oteltrace.Span) bool {
	return o.chooses(xid) || caller != nil && caller.SpanContext().IsSampled()
}

// callerIn is callerOf, but saves the search if nothing would be done with the span.
func (o *Observer) callerIn(ctx context.Context) oteltrace.Span {
	if !o.exporting() && !o.settings.Propagate {
		return nil
	}
	return callerOf(ctx)
}

// passedOver is the span in a handler's context when sampling did not choose
// the call. It is valid and not sampled, so a parent-based sampler drops the
// spans that the handler starts. One context serves all such calls, which keeps
// them free. Its IDs differ each time, so that a sampler which keeps those spans
// all the same does not gather them into one endless trace.
type passedOver struct{ noop.Span }

func (passedOver) SpanContext() oteltrace.SpanContext { return inventedSpan(oteltrace.TraceID{}) }

// inventedSpan returns a new span context that is not sampled, in the given
// trace if that is valid.
func inventedSpan(traceID oteltrace.TraceID) oteltrace.SpanContext {
	cfg := oteltrace.SpanContextConfig{TraceID: traceID}
	if !traceID.IsValid() {
		binary.BigEndian.PutUint64(cfg.TraceID[:], rand.Uint64()|1)
		binary.BigEndian.PutUint64(cfg.TraceID[8:], rand.Uint64())
	}
	binary.BigEndian.PutUint64(cfg.SpanID[:], rand.Uint64()|1)
	return oteltrace.NewSpanContext(cfg)
}

// HandlerContext returns the context for the connection's handlers, from which
// [Record.Context] derives that of a traced call.
func (c *Conn) HandlerContext(ctx context.Context) context.Context {
	if !c.o.tracing.Load() {
		return ctx
	}
	return oteltrace.ContextWithSpan(ctx, passedOver{})
}

// noSpan is the span of a context that has none.
var noSpan = oteltrace.SpanFromContext(context.Background())

// callerOf returns the span in ctx, or nil unless that is a real one.
func callerOf(ctx context.Context) oteltrace.Span {
	span := oteltrace.SpanFromContext(ctx)
	if _, ok := span.(passedOver); ok || span == noSpan {
		return nil
	}
	return span
}

// startLate starts a span that head sampling passed over, and that has turned
// out to matter. start does so under the span in its context.
//
// The API has no way to overrule a sampler, but the usual ones follow the
// parent's decision. So the parent is presented as sampled, and a root that is
// refused is tried again under an invented one. A parent that has only a trace
// ID gives a root in that trace.
func startLate(parent oteltrace.SpanContext, start func(context.Context) context.Context) context.Context {
	if !parent.IsValid() {
		ctx := start(oteltrace.ContextWithSpanContext(context.Background(), parent))
		if oteltrace.SpanFromContext(ctx).IsRecording() {
			return ctx
		}
		parent = inventedSpan(parent.TraceID())
	}
	return start(oteltrace.ContextWithSpanContext(context.Background(), parent.WithTraceFlags(parent.TraceFlags().WithSampled(true))))
}
