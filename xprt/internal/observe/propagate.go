package observe

import (
	"bytes"
	"context"
	"encoding/binary"
	"regexp"

	oteltrace "go.opentelemetry.io/otel/trace"
)

// Neither RFC 5531 nor RFC 8166 has a field for a trace's context, so two ends
// of this library may agree on one.
//
// The client's offer follows its private data of RFC 8797, which has other peers
// ignore it: "otel", a version, three zeros, and the client's random seed (8 bytes).
// A server accepts by repeating the offer and adding "okay", so that one which
// merely echoes private data is not taken to have accepted.
//
// Each of the client's Sends then ends in a trailer: "otel", a zero, the W3C
// flags, two zeros, the trace ID (16) and the span ID (8). The IDs are zeros for a
// call with no span. A trailer that is not understood costs only that link.
const (
	offerStart = "otel\x02\x00\x00\x00"
	offerLen   = len(offerStart) + 8
	accepted   = "okay"

	// TrailerLen is the length of the trailer that ends each of a client's Sends
	// once both ends have agreed. It is fixed and always there, so nothing that
	// a trailer holds can move the end of the message before it.
	TrailerLen = 32

	// trailerStart identifies a trailer.
	trailerStart = "otel"
)

// offerForm finds an offer. Versions 1 and 2 differ only in that a client of the
// first does not look for the word of acceptance.
var offerForm = regexp.MustCompile("otel[\x01\x02]\x00\x00\x00")

// AppendOffer appends to a client's private data its offer to propagate, if it
// makes one, or to a server's its acceptance, if Agree has found an offer.
func (c *Conn) AppendOffer(private []byte) []byte {
	if c.o.settings.Propagate && !c.o.serves {
		return binary.BigEndian.AppendUint64(append(private, offerStart...), c.o.seed)
	}
	return append(private, c.acceptance...)
}

// Agree takes the peer's private data, before any call.
func (c *Conn) Agree(private []byte) {
	switch {
	case !c.o.settings.Propagate:
	case c.o.serves:
		if at := offerForm.FindIndex(private); at != nil && len(private)-at[0] >= offerLen {
			c.seed = binary.BigEndian.Uint64(private[at[1]:])
			if c.Propagates() {
				c.acceptance = string(private[at[0]:][:offerLen]) + accepted
			}
		}
	case bytes.Contains(private, append(c.AppendOffer(nil), accepted...)):
		c.seed = c.o.seed
	}
}

// Propagates reports whether both ends have agreed to.
func (c *Conn) Propagates() bool { return c.seed != 0 }

// AppendTrailer appends the trailer for a Send of r's call. It has the call's
// span, or else its caller's, and zeros if there is neither or r is nil.
func (r *Record) AppendTrailer(send []byte) []byte {
	var sc oteltrace.SpanContext
	if r != nil && r.span != nil && r.traced {
		sc = r.span.SpanContext()
	}
	if r != nil && r.caller != nil && !sc.IsSampled() {
		sc = r.caller.SpanContext()
	}
	traceID, spanID := sc.TraceID(), sc.SpanID()
	send = append(append(send, trailerStart...), 0, byte(sc.TraceFlags()), 0, 0)
	return append(append(send, traceID[:]...), spanID[:]...)
}

// CutTrailer splits a Send that a server has received. The trailer is nil
// unless both ends propagate and the Send ends in one.
func (c *Conn) CutTrailer(send []byte) (message, trailer []byte) {
	if n := len(send) - TrailerLen; c.seed != 0 && n >= 0 && string(send[n:n+len(trailerStart)]) == trailerStart {
		return send[:n], send[n:]
	}
	return send, nil
}

// hasCaller reports whether a trailer has a span ID.
func hasCaller(trailer []byte) bool { return [8]byte(trailer[24:]) != [8]byte{} }

// parseTrailer returns the caller's span, or nil for a trailer that is empty or malformed.
func parseTrailer(trailer []byte) oteltrace.Span {
	if len(trailer) != TrailerLen || trailer[4] != 0 {
		return nil
	}
	sc := oteltrace.NewSpanContext(oteltrace.SpanContextConfig{
		TraceFlags: oteltrace.TraceFlags(trailer[5]) & (oteltrace.FlagsSampled | oteltrace.FlagsRandom),
		TraceID:    oteltrace.TraceID(trailer[8:24]),
		SpanID:     oteltrace.SpanID(trailer[24:]),
		Remote:     true,
	})
	if !sc.IsValid() {
		return nil
	}
	return oteltrace.SpanFromContext(oteltrace.ContextWithSpanContext(context.Background(), sc))
}

// sharedTraceID is the trace of a call that had no span while it ran, and gets
// one afterwards. Both ends work it out from the client's seed and the XID, so
// their spans meet in one trace though nothing went with the call.
func sharedTraceID(seed uint64, xid uint32) (id oteltrace.TraceID) {
	if seed != 0 {
		const odd = 0x9e3779b97f4a7c15 // multiplying by it maps different XIDs to different, scattered IDs
		mixed := (seed ^ uint64(xid)) * odd
		binary.BigEndian.PutUint64(id[:], mixed^seed<<32|1)
		binary.BigEndian.PutUint64(id[8:], mixed)
	}
	return id
}
