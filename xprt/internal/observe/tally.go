package observe

import (
	"context"
	"maps"
	"math"
	"math/bits"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
)

const (
	// maxSeries bounds the series of a client, a server or a group of them, as the
	// SDK's default limit does.
	maxSeries = 2000

	// maxMeasurements is how many ended calls may wait for a plain meter: about
	// half a second's worth at the highest rates.
	maxMeasurements = 256 << 10
)

// limits are the upper bounds of the buckets of durations. They start far below
// the conventional ones, as an RDMA call does.
var limits = [...]time.Duration{
	1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, 2e6, 5e6, 1e7, 2e7, 5e7, 1e8, 2e8, 5e8, 1e9, 2e9, 5e9, 1e10, 6e10, math.MaxInt64,
}

// firstBucket has the bucket of the shortest duration with each number of bits.
var firstBucket = func() (first [65]int) {
	for n := 1; n < 64; n++ {
		first[n], _ = slices.BinarySearch(limits[:], 1<<(n-1))
	}
	return first
}()

// Bounds returns the buckets' upper bounds in seconds. The last bucket has none.
func Bounds() (seconds []float64) {
	for _, limit := range limits[:len(limits)-1] {
		seconds = append(seconds, float64(limit)/1e9)
	}
	return seconds
}

// Totals are the sums over some calls that have ended.
type Totals struct {
	Buckets           [len(limits)]uint64
	Calls             uint64
	Time, Least, Most time.Duration

	wait, work              time.Duration
	resends, sent, received uint64
}

func (t *Totals) add(u *Totals) {
	if t.Calls == 0 || u.Calls > 0 && u.Least < t.Least {
		t.Least = u.Least
	}
	t.Most = max(t.Most, u.Most)
	for i, n := range u.Buckets {
		t.Buckets[i] += n
	}
	t.Calls += u.Calls
	t.Time += u.Time
	t.wait += u.wait
	t.work += u.work
	t.resends += u.resends
	t.sent += u.sent
	t.received += u.received
}

// A Series is a kind of call with one outcome, in a kind of client or server.
type Series struct {
	Served bool

	role              Role
	server            string // as a client dialled it
	method, operation string
	status            trace.Status
	errorType         string
}

// Name returns the name of the series' histogram, whose unit is the second.
func (s Series) Name() string {
	if s.Served {
		return "rpc.server.call.duration"
	}
	return "rpc.client.call.duration"
}

// DurationDescription describes both histograms.
const DurationDescription = "The time that a call takes."

// Attributes returns those of the series' point in that histogram. They have no
// role, since a plain meter spends time on each attribute of each call.
func (s Series) Attributes() attribute.Set {
	attrs := append(s.operationAttributes(), semconv.RPCSystemNameKey.String("onc_rpc"))
	attrs = (&flight.Conn{Server: s.server}).AppendShared(attrs)
	if s.role.overTCP() {
		attrs = append(attrs, semconv.NetworkTransportTCP)
	}
	attrs = spans.AppendText(attrs, semconv.RPCStatusCodeKey, s.status.String())
	return attribute.NewSet(spans.AppendText(attrs, semconv.ErrorTypeKey, s.errorType)...)
}

func (s Series) operationAttributes() []attribute.KeyValue {
	attrs := spans.AppendText([]attribute.KeyValue{semconv.RPCMethodKey.String(s.method)}, semconv.NfsOperationNameKey, s.operation)
	if s.Served != s.role.serves() {
		attrs = append(attrs, spans.BackwardKey.Bool(true))
	}
	return attrs
}

// A table has the totals of several series.
type table map[Series]*Totals

func (t table) add(s Series, totals *Totals) {
	if t[s] == nil && len(t) >= maxSeries {
		s = Series{Served: s.Served, role: s.role, method: other}
	}
	if t[s] == nil {
		t[s] = new(Totals)
	}
	t[s].add(totals)
}

func (t table) addAll(u table) {
	for s, totals := range u {
		t.add(s, totals)
	}
}

// A tally sums up one connection's calls. Its lock is nearly always taken under
// the connection's, so it is seldom contended.
type tally struct {
	mu     sync.Mutex
	closed bool // its rows have gone to the Observer
	rows   map[outcome]*row

	// succeeded has the rows of some methods' successful calls, to spare those the map.
	succeeded [16]*row
}

type outcome struct {
	method    *method
	status    trace.Status
	errorType string
}

type row struct {
	outcome
	series Series
	Totals
	options []metric.RecordOption // for a plain meter; they belong to its goroutine
}

// A measurement is a call's duration on its way to a plain meter. The API has no
// histogram that can be filled in bulk, so each is recorded by itself.
type measurement struct {
	row      *row
	duration time.Duration
}

// measure counts a call that has ended.
func (c *Conn) measure(r *recordState) {
	t, e := &c.tally, &r.entry
	t.mu.Lock()
	if t.closed {
		t.mu.Unlock()
		c.o.unconnected.measure(r)
		return
	}
	m := r.method.measuredAs
	row := t.succeeded[m.slot%uint32(len(t.succeeded))]
	if row == nil || row.method != m || r.ending != nil || r.reply.status != trace.Success {
		row = t.find(outcome{m, r.reply.status, r.detail().errorType}, &c.o.source)
	}
	d := time.Duration(e.End - e.Start)
	bucket := firstBucket[bits.Len64(uint64(d))]
	for d > limits[bucket] {
		bucket++
	}
	row.Buckets[bucket]++
	row.Calls++
	row.Time += d
	row.Least, row.Most = min(row.Least, d), max(row.Most, d)
	row.wait += e.Wait
	row.work += e.Work
	row.resends += uint64(r.resends)
	row.sent += uint64(e.Sent)
	row.received += uint64(e.Received)
	t.mu.Unlock()
	if c.o.settings.Durations == nil {
		c.o.measurements.Put(measurement{row, d}, maxMeasurements)
	}
}

func (t *tally) find(key outcome, src *Source) *row {
	if t.rows[key] == nil {
		if t.rows == nil {
			t.rows = map[outcome]*row{}
		}
		m := key.method
		t.rows[key] = &row{outcome: key, Totals: Totals{Least: math.MaxInt64}, series: Series{
			Served: m.Served, role: src.Role, server: src.Addr, method: m.Name, operation: m.Operation, status: key.status, errorType: key.errorType,
		}}
	}
	if key.status == trace.Success && key.errorType == "" {
		t.succeeded[key.method.slot%uint32(len(t.succeeded))] = t.rows[key]
	}
	return t.rows[key]
}

// addTo adds the tally's rows to a table. With last set, it then takes no more calls.
func (t *tally) addTo(sum table, last bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, row := range t.rows {
		sum.add(row.series, &row.Totals)
	}
	t.closed = t.closed || last
}

// recordEach gives durations to a plain meter.
func (o *Observer) recordEach(batch []measurement) {
	o.guard("MeterProvider", func() {
		for ; len(batch) > 0; batch = batch[1:] {
			row := batch[0].row
			if row.options == nil {
				row.options = []metric.RecordOption{metric.WithAttributeSet(row.series.Attributes())}
			}
			o.meters.histogram(row.series.Served).Record(context.Background(), batch[0].duration.Seconds(), row.options...)
		}
	})
	o.measurements.Dropped.Add(uint64(len(batch))) // those that a panic left
}

// A group sums up some Observers. It outlives them, so that its counts never go
// back and a program's last export has them.
type group struct {
	mu       sync.Mutex // No other lock is taken under it.
	live     map[*Observer]bool
	counters Counters // of those that have closed
	calls    table    // likewise
}

// admit makes the group include o, whose source must be ready for Snapshot.
func (g *group) admit(o *Observer) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.live == nil {
		g.live, g.calls = map[*Observer]bool{}, table{}
	}
	g.live[o] = true
}

// retire keeps the counts of an Observer that is closing, and forgets it.
func (g *group) retire(o *Observer) {
	counters, calls := o.snapshot(), o.calls()
	clear(counters.N[Connections:])
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.live[o] {
		delete(g.live, o)
		g.counters.Add(counters)
		g.calls.addAll(calls)
	}
}

// sum returns the counters of the Observers that have closed, the calls of all,
// and those that have not closed.
func (g *group) sum() (retired *Counters, calls table, live []*Observer) {
	retired, calls = new(Counters), table{}
	g.mu.Lock()
	retired.Add(&g.counters)
	calls.addAll(g.calls)
	live = slices.Collect(maps.Keys(g.live))
	g.mu.Unlock()
	for _, o := range live {
		calls.addAll(o.calls())
	}
	return retired, calls, live
}

// Durations is xprt.Durations.
type Durations struct{ group group }

// Histograms returns the totals of each series that d has had.
func Histograms(d *Durations) map[Series]*Totals {
	_, calls, _ := d.group.sum()
	return calls
}
