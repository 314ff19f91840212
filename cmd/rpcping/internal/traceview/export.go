package traceview

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
)

// An Exporter rewrites traces in a format that other programs read. Spans pass
// through as they are, in bounded memory. Linux's tracepoints become spans too,
// in the trace of the call's other end and on that end's clock, if it is known.
type Exporter struct {
	out    *bufio.Writer
	format format
	ends   []*End
}

// A format writes spans. Its errors are those of its bufio.Writer, which keeps them.
type format interface {
	add(s *jsonSpan)
	close()
}

// NewOTLPExporter writes OTLP's JSON, one export request a line.
func NewOTLPExporter(w io.Writer) *Exporter {
	out := bufio.NewWriter(w)
	return &Exporter{out: out, format: &otlpFormat{out: out}}
}

// NewPerfettoExporter writes one object in the JSON trace event format.
func NewPerfettoExporter(w io.Writer) *Exporter {
	out := bufio.NewWriter(w)
	return &Exporter{out: out, format: &perfettoFormat{out: out, processes: map[string]*process{}}}
}

// Read is the function [Read], and exports the trace. It exports spans past the limit too.
func (x *Exporter) Read(ctx context.Context, r io.Reader, limit int) (*File, error) {
	file, err := readFile(ctx, r, limit, func(s *jsonSpan) error {
		x.format.add(s)
		_, err := x.out.Write(nil)
		return err
	})
	if err == nil {
		x.ends = append(x.ends, file.Ends...)
	}
	return file, err
}

// Close writes the calls from Linux's tracepoints, and ends the output.
func (x *Exporter) Close() error {
	calls := Join(x.ends)
	var usual time.Duration // from Linux's clock to the spans'
	for _, c := range calls {
		if shift, ok := c.linuxShift(); ok {
			usual = shift
			break
		}
	}
	for _, c := range calls {
		shift, ok := c.linuxShift()
		if !ok {
			shift = usual
		}
		x.addLinux(c, shift)
	}
	x.format.close()
	return x.out.Flush()
}

// linuxShift returns what to add to the times of the call's end in Linux, if
// its other end is a span.
func (c Call) linuxShift() (time.Duration, bool) {
	if c.Client == nil || c.Server == nil || c.Client.linux() == c.Server.linux() {
		return 0, false
	}
	offset, _ := c.ServerOffset()
	shift := c.Client.Start + offset - c.Server.Start
	if c.Client.linux() {
		return -shift, true
	}
	return shift, true
}

func (e *End) linux() bool { return e.ids.SpanID == "" }

func randomID() string { return fmt.Sprintf("%016x", rand.Uint64()|1) }

func (x *Exporter) addLinux(c Call, shift time.Duration) {
	if (c.Client == nil || !c.Client.linux()) && (c.Server == nil || !c.Server.linux()) {
		return
	}
	parent := spanIDs{TraceID: randomID() + randomID()}
	if c.Server != nil {
		parent.TraceID = cmp.Or(c.Server.ids.TraceID, parent.TraceID)
	}
	if c.Client != nil && c.Client.linux() {
		parent = x.addLinuxEnd(c.Client, c.Method(), parent, shift)
	} else if c.Client != nil {
		parent = c.Client.ids
	}
	if c.Server == nil || !c.Server.linux() {
		return
	}
	if c.Client != nil && c.Client.linux() { // the two may be different machines
		offset, _ := c.ServerOffset()
		shift += c.Client.Start + offset - c.Server.Start
	}
	x.addLinuxEnd(c.Server, c.Method(), parent, shift)
}

// addLinuxEnd writes the spans of one end, and returns the IDs of the call's.
func (x *Exporter) addLinuxEnd(e *End, method string, parent spanIDs, shift time.Duration) spanIDs {
	kind, resource := kindClient, attributes{"service.name": rawText("xprtrdma")}
	if e.Server {
		kind, resource = kindServer, attributes{"service.name": rawText("svcrdma")}
	}
	newSpan := func(name string, kind int, parent spanIDs, start, duration time.Duration) *jsonSpan {
		s := &jsonSpan{Name: name, SpanKind: kind, Parent: parent, SpanContext: spanIDs{TraceID: parent.TraceID, SpanID: randomID()}}
		s.StartTime = time.Unix(0, int64(max(e.Start+shift+start, 0)))
		s.EndTime, s.Resource, s.InstrumentationScope.Name = s.StartTime.Add(duration), resource, "linux/rpcrdma"
		return s
	}
	call := newSpan(cmp.Or(method, "onc_rpc"), kind, parent, 0, e.Duration)
	call.Attributes = attributes{trace.XIDKey: rawNumber(e.XID), "rpc.system.name": rawText("onc_rpc")}
	if e.Chunks != "" {
		call.Attributes[spans.ChunksKey] = rawText(e.Chunks)
	}
	if e.WaitingFor != "" {
		call.Attributes[spans.WaitingForKey] = rawText(e.WaitingFor)
	}
	if e.Error != "" {
		call.Status.Code, call.Status.Description = "Error", e.Error
	}
	x.format.add(call)
	for _, s := range e.Spans {
		span := newSpan(s.Name, kindInternal, call.SpanContext, s.Start, s.Duration)
		span.Attributes = attributes{
			flight.QueueIDKey: rawNumber(s.CQ), flight.CompletionIDKey: rawNumber(s.ID),
			flight.StatusKey: rawText(s.Status), flight.BytesKey: rawNumber(s.Bytes),
		}
		x.format.add(span)
	}
	return call.SpanContext
}

func rawText(s string) json.RawMessage {
	text, _ := json.Marshal(s) // a string always can be
	return text
}

func rawNumber(n uint32) json.RawMessage { return fmt.Append(nil, n) }
