package telemetry

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/trace"
)

// A sampler does what OTEL_TRACES_SAMPLER asks, and also takes every call that
// the recorder has kept. The SDK's own samplers cannot be used, because they go
// by the trace ID, which the two ends of a call do not share, and because they
// cost every call an allocation.
type sampler struct {
	ratio       float64 // of the calls that have no parent
	parentBased bool    // a peer's decision is followed
}

func samplerFromEnv(warn func(error)) sampler {
	name := strings.ToLower(getenv("OTEL_TRACES_SAMPLER"))
	kind, parentBased := strings.CutPrefix(name, "parentbased_")
	switch kind {
	case "always_on":
		return sampler{1, parentBased}
	case "always_off":
		return sampler{0, parentBased}
	case "traceidratio":
		// Two ends with one ratio are meant to agree, so this follows the peer too.
		arg := getenv("OTEL_TRACES_SAMPLER_ARG")
		if ratio, err := strconv.ParseFloat(arg, 64); err == nil && ratio >= 0 && ratio <= 1 {
			return sampler{ratio, parentBased || ratio > 0 && ratio < 1}
		}
		if arg != "" {
			warn(fmt.Errorf("ignoring OTEL_TRACES_SAMPLER_ARG, which is %q; it must be a number from 0 to 1", arg))
		}
		return sampler{1, parentBased}
	}
	if name != "" {
		warn(fmt.Errorf("ignoring OTEL_TRACES_SAMPLER, which is %q; it must be always_on, always_off or traceidratio, with or without parentbased_", name))
	}
	return sampler{1, true}
}

// oneIn is the part of the ratio that the transport applies, at no cost to the
// other calls. It is -1 for none.
func (s sampler) oneIn() int {
	const slack = 1e-9 // 1/ratio may fall just short of the whole number that was meant
	if s.ratio == 0 {
		return -1
	}
	return int(min(1/s.ratio+slack, math.MaxInt32))
}

// ShouldSample implements [sdktrace.Sampler].
func (s sampler) ShouldSample(p sdktrace.SamplingParameters) sdktrace.SamplingResult {
	parent := oteltrace.SpanContextFromContext(p.ParentContext)
	result := sdktrace.SamplingResult{Decision: sdktrace.Drop, Tracestate: parent.TraceState()}
	if s.takes(p, parent) {
		result.Decision = sdktrace.RecordAndSample
	}
	return result
}

func (s sampler) takes(p sdktrace.SamplingParameters, parent oteltrace.SpanContext) bool {
	xid := int64(-1)
	for _, a := range p.Attributes {
		switch a.Key {
		case trace.KeptKey:
			return true
		case trace.XIDKey:
			xid = a.Value.AsInt64()
		}
	}
	switch {
	case parent.IsValid() && (s.parentBased || !parent.IsRemote()):
		return parent.IsSampled()
	case s.ratio == 0:
		return false
	case xid < 0 && s.oneIn() == 1 && p.Name != flight.ConnectionSpan:
		return rand.Float64() < s.ratio // It is a file operation, whose calls will follow it.
	case xid < 0:
		return true
	}
	// What oneIn leaves of the ratio also goes by the XID, so that both ends agree.
	return rand.New(rand.NewPCG(uint64(xid), 0)).Float64() < s.ratio*float64(s.oneIn())+1e-9
}

// Description implements [sdktrace.Sampler].
func (s sampler) Description() string { return fmt.Sprintf("XIDRatioBased{%g}", s.ratio) }
