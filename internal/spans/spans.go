// Package spans turns the record of a call into OpenTelemetry spans.
package spans

import (
	"cmp"
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/trace"
)

// Scope is the instrumentation scope of the transports' spans and metrics.
const Scope = "github.com/xprtrdma/xprtrdma/xprt"

// Tracer returns the tracer of that scope.
func Tracer(provider oteltrace.TracerProvider) oteltrace.Tracer {
	return provider.Tracer(Scope, oteltrace.WithSchemaURL(semconv.SchemaURL))
}

// The attributes that hold the fields of a [trace.Call] and of its [trace.Network].
const (
	ProgramKey    = attribute.Key("onc_rpc.program.number")
	NFSStatusKey  = attribute.Key("nfs.status")
	ChunksKey     = attribute.Key("rpcrdma.chunks")
	SentKey       = attribute.Key("rpcrdma.bytes.sent")
	ReceivedKey   = attribute.Key("rpcrdma.bytes.received")
	WaitKey       = attribute.Key("rpcrdma.wait_ns")
	MapKey        = attribute.Key("rpcrdma.map_ns")
	HandlerKey    = attribute.Key("rpcrdma.handler_ns")
	ResendsKey    = attribute.Key("rpcrdma.resends")
	BackwardKey   = attribute.Key("rpcrdma.backward")
	WaitingForKey = attribute.Key("rpcrdma.waiting_for")

	RoundTripKey      = attribute.Key("rpcrdma.network.round_trip_ns")
	RetransmitsKey    = attribute.Key("rpcrdma.network.retransmits")
	OutOfOrderKey     = attribute.Key("rpcrdma.network.out_of_order")
	SocketDropsKey    = attribute.Key("rpcrdma.network.socket_drops")
	PortErrorsKey     = attribute.Key("rpcrdma.network.port_errors")
	PortCongestionKey = attribute.Key("rpcrdma.network.port_congestion")
)

// In metrics, EventKey names one of the network's counters by what follows
// NetworkPrefix in its attribute.
const (
	EventKey      = attribute.Key("rpcrdma.network.event")
	NetworkPrefix = "rpcrdma.network."
)

// Request is what a [trace.Completion] converts to, for its span.
type Request = flight.Request[trace.Kind, trace.Time]

// Start starts a call's span, at the call's true start and as a child of the span
// in ctx, and returns a context that carries it. [End] does the rest.
func Start(ctx context.Context, tracer oteltrace.Tracer, c *trace.Call) context.Context {
	kind := oteltrace.SpanKindClient
	if c.Served {
		kind = oteltrace.SpanKindServer
	}
	ctx, _ = tracer.Start(ctx, c.Name(), oteltrace.WithSpanKind(kind), oteltrace.WithTimestamp(c.Start.Wall()),
		oteltrace.WithAttributes(appendIdentity(make([]attribute.KeyValue, 0, 5), c)...))
	return ctx
}

// End makes a span of each of the record's work requests, as children of the span
// in ctx. If the record has a call, ctx must come from [Start], and that span is
// filled in and ended. The span of a call that is still in flight ends at the present.
func End(ctx context.Context, tracer oteltrace.Tracer, r *trace.Record) {
	for i := range r.Completions {
		(*Request)(&r.Completions[i]).Span(ctx, tracer)
	}
	c := r.Call
	if c == nil {
		return
	}
	span := oteltrace.SpanFromContext(ctx)
	span.SetName(c.Name()) // A long call's procedure is not known at its start.
	attrs := appendDetails(appendIdentity(make([]attribute.KeyValue, 0, 28), c), c)
	if !c.Served {
		attrs = (*flight.Conn)(r.Conn).AppendLocal(attrs)
	}
	span.SetAttributes((*flight.Conn)(r.Conn).AppendShared(attrs)...)
	if c.Err != nil {
		span.SetStatus(codes.Error, c.Err.Error())
	} else if c.ErrorType != "" {
		span.SetStatus(codes.Error, c.ErrorType)
	}
	span.End(oteltrace.WithTimestamp(flight.Wall(cmp.Or(int64(c.End), flight.Now()))))
}

// appendIdentity appends the attributes that a sampler can use.
func appendIdentity(attrs []attribute.KeyValue, c *trace.Call) []attribute.KeyValue {
	attrs = append(attrs,
		semconv.RPCSystemNameKey.String("onc_rpc"),
		semconv.RPCMethodKey.String(cmp.Or(c.Method, "_OTHER")),
		trace.XIDKey.Int64(int64(c.XID)),
	)
	attrs = AppendText(attrs, semconv.NfsOperationNameKey, c.Operation)
	return AppendText(attrs, trace.KeptKey, c.Kept.String())
}

func appendDetails(attrs []attribute.KeyValue, c *trace.Call) []attribute.KeyValue {
	attrs = append(attrs,
		ProgramKey.Int64(int64(c.Program)),
		semconv.OncRPCVersionKey.Int64(int64(c.Version)),
		semconv.OncRPCProcedureNumberKey.Int64(int64(c.Procedure)),
		ChunksKey.String(c.Chunks.String()),
		SentKey.Int(c.Sent),
		ReceivedKey.Int(c.Received),
		WaitKey.Int64(int64(c.Wait)),
	)
	if c.Served {
		attrs = append(attrs, HandlerKey.Int64(int64(c.Handler)))
	} else {
		attrs = append(attrs, MapKey.Int64(int64(c.Map)), ResendsKey.Int(c.Resends))
	}
	if c.Backward {
		attrs = append(attrs, BackwardKey.Bool(true))
	}
	attrs = AppendText(attrs, semconv.RPCStatusCodeKey, c.Status.String())
	attrs = AppendText(attrs, NFSStatusKey, c.NFSStatus)
	attrs = AppendText(attrs, semconv.ErrorTypeKey, c.ErrorType)
	attrs = AppendText(attrs, WaitingForKey, c.WaitingFor.String())
	return AppendNetwork(attrs, c.Network)
}

// AppendNetwork appends those of the network's figures that are not zero.
func AppendNetwork(attrs []attribute.KeyValue, n trace.Network) []attribute.KeyValue {
	for _, a := range [...]attribute.KeyValue{
		RoundTripKey.Int64(int64(n.RoundTrip)),
		RetransmitsKey.Int64(int64(n.Retransmits)),
		OutOfOrderKey.Int64(int64(n.OutOfOrder)),
		SocketDropsKey.Int64(int64(n.SocketDrops)),
		PortErrorsKey.Int64(int64(n.PortErrors)),
		PortCongestionKey.Int64(int64(n.PortCongestion)),
	} {
		if a.Value.AsInt64() != 0 {
			attrs = append(attrs, a)
		}
	}
	return attrs
}

// AppendText appends an attribute, unless its text is empty.
func AppendText(attrs []attribute.KeyValue, key attribute.Key, text string) []attribute.KeyValue {
	if text == "" {
		return attrs
	}
	return append(attrs, key.String(text))
}
