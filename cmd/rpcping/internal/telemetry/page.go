package telemetry

import (
	"cmp"
	"context"
	_ "embed"
	"html/template"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
)

// oldestCalls is how many calls in flight the status page lists.
const oldestCalls = 20

const roleKey = attribute.Key("rpcrdma.role")

//go:embed page.html
var pageText string

var pageTemplate = template.Must(template.New("").Funcs(template.FuncMap{
	"time":  units.Duration,
	"bytes": func(n int64) string { return units.Bytes(float64(n)) },
}).Parse(pageText))

// A page is what the status page shows. Its figures are those of /metrics.
type page struct {
	Service, Host string
	Up            time.Duration
	Health        error

	OpenConns, Dropped int64
	Conns, Operations  []*row

	InFlight int
	Oldest   []trace.Record
}

// A row has the figures of a connection or an operation.
type row struct {
	Role, Name, Provider string
	Calls, Resends       int64
	Sent, Received       int64
	Failures, Network    map[string]int64 // by error.type, and by the counter's name
	RoundTrip            time.Duration
	time, wait, handler  time.Duration
	attrs                attribute.Set // of one of its points

	bounds []float64 // of the histogram's buckets, in seconds
	counts []uint64
}

func (r *row) Mean() time.Duration        { return r.time / time.Duration(max(r.Calls, 1)) }
func (r *row) MeanWait() time.Duration    { return r.wait / time.Duration(max(r.Calls, 1)) }
func (r *row) MeanHandler() time.Duration { return r.handler / time.Duration(max(r.Calls, 1)) }

// P99 gives the bound of the bucket that holds the 99th percentile.
func (r *row) P99() string {
	var below uint64
	for i, bound := range r.bounds {
		if below += r.counts[i]; 100*below >= 99*uint64(r.Calls) {
			return "≤ " + units.Duration(time.Duration(bound*float64(time.Second)+0.5))
		}
	}
	return "longer"
}

// A table gathers the points of several metrics into rows.
type table map[[3]string]*row

func text(attrs attribute.Set, key attribute.Key) string {
	if value, ok := attrs.Value(key); ok {
		return value.String()
	}
	return ""
}

func (t table) row(attrs attribute.Set, role, name, distinction string) *row {
	key := [3]string{role, name, distinction}
	if t[key] == nil {
		t[key] = &row{Role: key[0], Name: name, Provider: cmp.Or(text(attrs, flight.ProviderKey), "tcp"), attrs: attrs, Failures: map[string]int64{}, Network: map[string]int64{}}
	}
	return t[key]
}

func (t table) conn(attrs attribute.Set) *row {
	peer := net.JoinHostPort(text(attrs, semconv.NetworkPeerAddressKey), text(attrs, semconv.NetworkPeerPortKey))
	return t.row(attrs, text(attrs, roleKey), peer, text(attrs, flight.QueueIDKey)+text(attrs, semconv.NetworkLocalPortKey))
}

func (t table) operation(attrs attribute.Set, role string) *row {
	name := (&trace.Call{Method: text(attrs, semconv.RPCMethodKey), Operation: text(attrs, semconv.NfsOperationNameKey)}).Name()
	if attrs.HasValue(spans.BackwardKey) {
		name += " (backchannel)"
	}
	return t.row(attrs, role, name, "")
}

// roleOf works out the role of a histogram's point, which has none of its own.
func roleOf(histogram string, attrs attribute.Set) string {
	role := "client"
	if serves := histogram == "rpc.server.call.duration"; serves != attrs.HasValue(spans.BackwardKey) {
		role = "server"
	}
	if attrs.HasValue(semconv.NetworkTransportKey) {
		return "tcp_" + role
	}
	return role
}

// sorted returns the rows by role, and the busiest first.
func (t table) sorted() []*row {
	return slices.SortedFunc(maps.Values(t), func(a, b *row) int {
		return cmp.Or(cmp.Compare(a.Role, b.Role), cmp.Compare(b.Calls, a.Calls), cmp.Compare(a.Name, b.Name))
	})
}

func (r *row) addBytes(p metricdata.DataPoint[int64]) {
	if text(p.Attributes, semconv.NetworkIODirectionKey) == "transmit" {
		r.Sent += p.Value
	} else {
		r.Received += p.Value
	}
}

func (r *row) addFailures(attrs attribute.Set, n int64) {
	if errorType := text(attrs, semconv.ErrorTypeKey); errorType != "" {
		r.Failures[errorType] += n
	}
}

// addConn takes a point of the metric rpcrdma.connection.NAME.
func (r *row) addConn(name string, p metricdata.DataPoint[int64]) {
	switch name {
	case "io":
		r.addBytes(p)
	case "calls":
		r.Calls += p.Value
	case "failures":
		r.addFailures(p.Attributes, p.Value)
	case "call.time":
		r.time += time.Duration(p.Value)
	case "wait.time":
		r.wait += time.Duration(p.Value)
	case "handler.time":
		r.handler += time.Duration(p.Value)
	case "round_trip":
		r.RoundTrip = time.Duration(p.Value)
	case "network":
		r.Network[text(p.Attributes, spans.EventKey)] += p.Value
	}
}

func (r *row) addDurations(p metricdata.HistogramDataPoint[float64]) {
	r.Calls += int64(p.Count)
	r.time += time.Duration(p.Sum * float64(time.Second))
	r.addFailures(p.Attributes, int64(p.Count))
	if r.counts == nil {
		r.bounds, r.counts = p.Bounds, make([]uint64, len(p.BucketCounts))
	}
	for i, n := range p.BucketCounts {
		r.counts[i] += n
	}
}

// figures returns a page with the figures of /metrics.
func (s *StatusServer) figures(ctx context.Context) (*page, error) {
	var collected metricdata.ResourceMetrics
	if err := s.reader.Collect(ctx, &collected); err != nil {
		return nil, err
	}
	var metrics []metricdata.Metrics
	for _, scoped := range collected.ScopeMetrics {
		metrics = append(metrics, scoped.Metrics...)
	}
	pg, conns, operations := new(page), table{}, table{}
	for _, m := range metrics {
		histogram, _ := m.Data.(metricdata.Histogram[float64])
		for _, p := range histogram.DataPoints {
			operations.operation(p.Attributes, roleOf(m.Name, p.Attributes)).addDurations(p)
		}
		sum, _ := m.Data.(metricdata.Sum[int64])
		for _, p := range sum.DataPoints {
			switch m.Name {
			case "rpcrdma.connections":
				pg.OpenConns += p.Value
			case "rpcrdma.telemetry.dropped":
				pg.Dropped += p.Value
			case "rpcrdma.operation.io":
				operations.operation(p.Attributes, text(p.Attributes, roleKey)).addBytes(p)
			case "rpcrdma.operation.wait.time":
				operations.operation(p.Attributes, text(p.Attributes, roleKey)).wait += time.Duration(p.Value)
			case "rpcrdma.operation.resends":
				operations.operation(p.Attributes, text(p.Attributes, roleKey)).Resends += p.Value
			}
			if name, ok := strings.CutPrefix(m.Name, "rpcrdma.connection."); ok {
				conns.conn(p.Attributes).addConn(name, p)
			}
		}
	}
	pg.Conns, pg.Operations = conns.sorted(), operations.sorted()
	return pg, nil
}

func (s *StatusServer) servePage(w http.ResponseWriter, r *http.Request) {
	pg, err := s.figures(r.Context())
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	pg.Service, pg.Host = text(*s.resource.Set(), semconv.ServiceNameKey), text(*s.resource.Set(), semconv.HostNameKey)
	pg.Up, pg.Health = time.Since(s.started).Round(time.Second), (*s.health.Load())(r.Context())
	inFlight := s.recorder.InFlight()
	pg.InFlight, pg.Oldest = len(inFlight), inFlight[:min(len(inFlight), oldestCalls)]
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'")
	_ = pageTemplate.Execute(w, pg) // it fails only if the visitor has left
}
