package xprt

import (
	"fmt"
	"log/slog"

	"go.opentelemetry.io/otel/metric"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// Telemetry says where spans, metrics and log records go.
//
// Span processors, hooks, meters and log handlers run on goroutines of their own,
// behind queues for each client or server: of 8,192 traced calls and as many again
// that the recorder kept, 262,144 durations, and 1,024 log records. One that blocks
// or panics costs only what it would have been given, which is counted in
// [Stats.TelemetryDropped]. Close waits up to 1 s for the queues, and Shutdown no
// longer than its context. The SDK's batch processor drops spans without a count
// unless it is made WithBlocking, which is safe here.
//
// The sampler, a processor's OnStart for a sampled call, MethodName and
// OperationName run on the call's own goroutine. Their panics are contained, but
// they must not block.
type Telemetry struct {
	// TracerProvider and MeterProvider default to the global ones. A global
	// provider that is installed later takes effect on the next connection.
	TracerProvider oteltrace.TracerProvider
	MeterProvider  metric.MeterProvider

	// Durations, if set, gets the calls' durations in place of the MeterProvider,
	// at a fraction of the cost. Package durations hands them to the SDK.
	Durations *Durations

	// TraceOneIn offers only one call in n to the tracer and the Hook, besides
	// those whose caller has a sampled span. Unlike a sampler, it costs the other
	// calls nothing. It chooses by the XID, so two ends choose the same calls,
	// and an end that takes fewer takes some of the other's. In a call that it
	// passes over, a parent-based sampler drops the handler's spans too.
	// The default is 1, and [TraceNone] chooses none.
	TraceOneIn int

	// MethodName names a procedure in spans and metrics, such as "nfs3/READ".
	// It returns "" for one that it does not know. A client then uses the
	// numbers, and a server "_OTHER". It must not block.
	MethodName func(program, version, procedure uint32) string

	// Logger gets connection events, failed completions and, with a Recorder,
	// calls that hang. Of each message at most 50 pass in 10 s, and the next says
	// how many were suppressed. The default is to log nothing.
	Logger *slog.Logger

	// OperationName names the main operation of a call that has several, as
	// nfsbind.OperationName does for an NFSv4 COMPOUND, or returns "". It gets a
	// peer's bytes without their payloads. It must not block or keep them, and
	// its names must come from a small set.
	OperationName func(call []byte) string

	// Recorder, if set, notes every call and completion. A call that turns out
	// slow, failed, cancelled or resent is then traced afterwards, whatever
	// TraceOneIn chose. The API cannot overrule a sampler, so the call's parent is
	// presented as sampled, and a root that is refused is tried again under an
	// invented parent. For a sampler that is not parent-based, see [trace.KeptKey].
	Recorder *trace.Recorder

	// Hook, if set, gets the record of each call that is traced. It needs no
	// TracerProvider.
	Hook trace.Hook

	// Propagate makes one trace of a call's two ends, if the peer asks for that
	// too. Each of the client's Sends then has 32 bytes less room. Any other
	// peer sees plain RFC 8166, and so does every peer over TCP. W3C tracestate and
	// baggage are not carried, and nor is anything on the backchannel. A server
	// that propagates lets its clients decide which calls it traces.
	Propagate bool

	// Lossless makes new calls wait once 1,024 are queued for the tracer or the
	// Hook, and Close wait until those have taken nothing for 5 s. Callbacks, and
	// calls that fail while they wait, still add to the queue. So records are
	// still dropped once 131,072 are queued, and completions that belong to no
	// call once 65,536 are.
	Lossless bool
}

// Durations holds histograms of calls' durations, for package durations. The zero
// value is ready. Any number of clients and servers may share one.
type Durations = observe.Durations

// TraceNone, as [Telemetry.TraceOneIn], leaves only the calls that the Recorder
// keeps and those whose caller has a sampled span.
const TraceNone = -1

func (t *Telemetry) check() error {
	if err := (*observe.Settings)(t).Check(); err != nil {
		return fmt.Errorf("xprt: %w", err)
	}
	return nil
}
