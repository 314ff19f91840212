package traceview

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
)

// The span kinds, which have the same numbers in the SDK and in OTLP.
const (
	kindInternal = 1
	kindServer   = 2
	kindClient   = 3
	kindLast     = 5
)

// A jsonSpan is what is needed of a span in a --trace file.
type jsonSpan struct {
	Name                string
	SpanContext, Parent spanIDs
	SpanKind            int
	StartTime, EndTime  time.Time
	Status              struct{ Code, Description string }
	Attributes          attributes
	Events              []struct {
		Name       string
		Time       time.Time
		Attributes attributes
	}
	Resource             attributes
	InstrumentationScope jsonScope
}

type spanIDs struct{ TraceID, SpanID string }

type jsonScope struct{ Name, Version, SchemaURL string }

// attributes holds each value as it was written.
type attributes map[attribute.Key]json.RawMessage

// UnmarshalJSON takes an object, a list of {"name": value}, or a list of the
// older SDKs' {"Key": "name", "Value": {"Type": ..., "Value": value}}.
func (a *attributes) UnmarshalJSON(text []byte) error {
	if bytes.HasPrefix(text, []byte("{")) {
		return json.Unmarshal(text, (*map[attribute.Key]json.RawMessage)(a))
	}
	var list []map[attribute.Key]json.RawMessage
	if err := json.Unmarshal(text, &list); err != nil {
		return err
	}
	*a = make(attributes, len(list))
	for _, item := range list {
		var name attribute.Key
		var typed struct{ Value json.RawMessage }
		if len(item) == 2 && json.Unmarshal(item["Key"], &name) == nil && json.Unmarshal(item["Value"], &typed) == nil {
			(*a)[name] = typed.Value
		} else {
			maps.Copy(*a, item)
		}
	}
	return nil
}

// number and text return zero for an attribute that is missing or of another type.
func (a attributes) number(key attribute.Key) int64 {
	n, _ := strconv.ParseInt(string(a[key]), 10, 64)
	return n
}

func (a attributes) text(key attribute.Key) string {
	var text string
	if raw := a[key]; raw == nil || json.Unmarshal(raw, &text) != nil {
		return ""
	}
	return text
}

func parseSpan(text []byte) (*jsonSpan, error) {
	s := new(jsonSpan)
	if err := json.Unmarshal(text, s); err != nil {
		return nil, fmt.Errorf("it is not a span: %w", err)
	}
	isID := func(id string, digits int) bool {
		return len(id) == digits && strings.Trim(id, "0123456789abcdef") == ""
	}
	// The trace's ID and the parent's are not needed to explain a call.
	s.SpanContext.TraceID = cmp.Or(s.SpanContext.TraceID, s.SpanContext.SpanID+s.SpanContext.SpanID)
	switch {
	case !isID(s.SpanContext.SpanID, 16) || !isID(s.SpanContext.TraceID, 32) || s.Parent.SpanID != "" && !isID(s.Parent.SpanID, 16):
		return nil, errors.New("it is JSON but not a span; a trace comes from --trace, not from --json or --export")
	case s.StartTime.Unix() < 0 || s.EndTime.Year() > 2200 || s.EndTime.Before(s.StartTime):
		return nil, errors.New("the span's times are missing, or it ends before it starts")
	}
	return s, nil
}

// A spanParser takes spans in any order. Until finish, a Span's Start is absolute.
type spanParser struct {
	*builder
	ends        map[string]*End // by the ID of the span that is or will be its own
	used, limit int

	export    func(*jsonSpan) error // may be nil
	exportErr error

	damaged, firstDamaged, lastDamaged int   // lines
	firstRefusal                       error // of something that is a JSON object
}

func (p *spanParser) damage(line int) {
	if line != p.lastDamaged {
		p.damaged++
		p.firstDamaged, p.lastDamaged = cmp.Or(p.firstDamaged, line), line
	}
}

func (p *spanParser) object(text []byte, line int) {
	s, err := parseSpan(text)
	if err != nil {
		if p.firstRefusal == nil && p.damaged == 0 {
			p.firstRefusal = fmt.Errorf("line %d: %w", line, err)
		}
		p.damage(line)
		return
	}
	if p.export != nil && p.exportErr == nil {
		p.exportErr = p.export(s)
	}
	if p.used < p.limit {
		p.used++
		p.add(s)
	}
}

func (p *spanParser) add(s *jsonSpan) {
	a, start, duration := s.Attributes, time.Duration(s.StartTime.UnixNano()), s.EndTime.Sub(s.StartTime)
	switch silent := strings.HasPrefix(s.Name, "post_"); {
	case silent || strings.HasPrefix(s.Name, "wc_"):
		span := Span{
			Name: p.text(s.Name), Silent: silent, CQ: uint32(a.number(flight.QueueIDKey)), ID: uint32(a.number(flight.CompletionIDKey)),
			Start: start, Duration: duration, Bytes: uint32(a.number(flight.BytesKey)),
		}
		if !silent {
			span.Status = p.text(cmp.Or(a.text(flight.StatusKey), "unknown"))
			p.count(span)
		}
		parent := p.end(s.Parent.SpanID)
		parent.Spans = append(parent.Spans, span)
	case s.Name == flight.ConnectionSpan:
		link := p.link(a)
		p.paths[link] = a.path()
		if s.Status.Code == "Error" && len(p.Lost) < maxLost {
			p.Lost = append(p.Lost, fmt.Sprintf("%s: %.200s", cmp.Or(link.Peer, "an unknown peer"), s.Status.Description))
		}
	case a[trace.XIDKey] != nil:
		within := func(key attribute.Key) time.Duration { return max(0, min(time.Duration(a.number(key)), duration)) }
		e := p.end(s.SpanContext.SpanID)
		if e.Method != "" {
			break // the span is in the file twice
		}
		*e = End{
			Server: s.SpanKind == kindServer, XID: uint32(a.number(trace.XIDKey)), ids: s.SpanContext,
			Method: p.text(cmp.Or(s.Name, "_OTHER")), Chunks: p.text(a.text(spans.ChunksKey)),
			Error: p.text(a.text(semconv.ErrorTypeKey)), WaitingFor: p.text(a.text(spans.WaitingForKey)),
			Start: start, Duration: duration, Spans: e.Spans,
			link: p.link(a), path: a.path(), bytes: max(a.number(spans.SentKey), a.number(spans.ReceivedKey), 0),
			Wait: within(spans.WaitKey), Map: within(spans.MapKey), Handler: within(spans.HandlerKey),
			procedure: [3]int64{a.number(spans.ProgramKey), a.number(semconv.OncRPCVersionKey), a.number(semconv.OncRPCProcedureNumberKey)},
		}
		if status := a.text(semconv.RPCStatusCodeKey); e.Error == "" && status != Success {
			e.Error = p.text(status)
		}
		p.Ends = append(p.Ends, e)
	}
}

func (p *spanParser) link(a attributes) Link {
	addr := func(hostKey, portKey attribute.Key) string {
		if a[hostKey] == nil {
			return ""
		}
		return p.text(net.JoinHostPort(a.text(hostKey), strconv.FormatInt(a.number(portKey), 10)))
	}
	return Link{
		Peer:  addr(semconv.NetworkPeerAddressKey, semconv.NetworkPeerPortKey),
		Local: addr(semconv.NetworkLocalAddressKey, semconv.NetworkLocalPortKey),
	}
}

func (a attributes) path() Path {
	return Path{
		RoundTrip:      time.Duration(a.number(spans.RoundTripKey)),
		Retransmits:    a.number(spans.RetransmitsKey),
		OutOfOrder:     a.number(spans.OutOfOrderKey),
		SocketDrops:    a.number(spans.SocketDropsKey),
		PortErrors:     a.number(spans.PortErrorsKey),
		PortCongestion: a.number(spans.PortCongestionKey),
	}
}

func (p *spanParser) end(spanID string) *End {
	if p.ends[spanID] == nil {
		p.ends[spanID] = new(End)
	}
	return p.ends[spanID]
}

func (p *spanParser) finish() {
	switch p.Damaged = p.damaged; {
	case p.damaged == 1:
		p.Warnings = append(p.Warnings, fmt.Sprintf("1 line is damaged or cut off, and was left out: line %d", p.firstDamaged))
	case p.damaged > 1:
		p.Warnings = append(p.Warnings, fmt.Sprintf("%d lines are damaged or cut off, and were left out; the first is line %d", p.damaged, p.firstDamaged))
	}
	for _, e := range p.Ends {
		e.Replied = e.Duration
		for i := range e.Spans {
			s := &e.Spans[i]
			s.Start -= e.Start
			switch {
			case e.Server && (strings.HasSuffix(s.Name, "_write") || strings.HasSuffix(s.Name, "_send")):
				e.Replied = max(0, min(e.Replied, s.Start))
			case !e.Server && s.Name == "wc_receive" && s.Status == Success:
				e.Replied = max(0, min(e.Replied, s.Start+s.Duration))
			}
		}
	}
}
