package observe

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
)

// maxConnSeries is the most connections that have series of their own.
const maxConnSeries = 256

const (
	keyRole      = attribute.Key("rpcrdma.role")
	keyChunkKind = attribute.Key("rpcrdma.chunk.kind")
	keySignal    = attribute.Key("rpcrdma.signal")
	keyWCKind    = attribute.Key("rdma.wc.kind")
	keyMROp      = attribute.Key("rdma.mr.operation")
	keyMRState   = attribute.Key("rdma.mr.state")
)

// A point is one of an instrument's values, which is in Counters.N.
type point struct {
	counter int
	attr    attribute.KeyValue // may be missing
}

func only(counter int) []point { return []point{{counter: counter}} }

// instruments describes the metrics that are observed when they are collected.
// Those with no points here are by operation, by connection or by outcome.
var instruments = map[string]struct {
	level             bool // it can go down
	unit, description string
	points            []point
}{
	"rpcrdma.calls":      {false, "{call}", "Calls that have ended.", only(Calls)},
	"rpcrdma.errors":     {false, "{call}", "Calls that failed in the transport, or whose handler did.", only(Errors)},
	"rpcrdma.strays":     {false, "{message}", "Messages dropped, such as replies that matched no call.", only(Strays)},
	"rpcrdma.waits":      {false, "{call}", "Calls that waited for a credit, a connection or memory.", only(CreditWaits)},
	"rpcrdma.wait.time":  {false, "ns", "The time that calls waited for a credit, a connection or memory.", only(CreditWaitNanos)},
	"rpcrdma.reconnects": {false, "{connection}", "Connections made to replace others.", only(Reconnects)},
	"rpcrdma.resends":    {false, "{call}", "Calls sent again.", only(Resends)},
	"rpcrdma.refused":    {false, "{connection}", "Connections that a server turned down.", only(Refused)},
	"rdma.retransmits":   {false, "{packet}", "Packets sent again.", only(retransmits)},
	"rdma.socket.drops":  {false, "{packet}", "Packets that the receiving socket dropped.", only(socketDrops)},
	"rdma.completions":   {false, "{completion}", "Work completions.", nil},
	"rpcrdma.io": {false, "By", "The bytes of RPC messages, payloads included.", []point{
		{BytesSent, semconv.NetworkIODirectionTransmit}, {BytesReceived, semconv.NetworkIODirectionReceive},
	}},
	"rpcrdma.chunks": {false, "{chunk}", "Chunks offered.", []point{
		{ReadChunks, keyChunkKind.String("read")}, {WriteChunks, keyChunkKind.String("write")},
		{ReplyChunks, keyChunkKind.String("reply")}, {LongCalls, keyChunkKind.String("position-zero")},
	}},
	"rdma.mr.operations": {false, "{operation}", "Registrations and invalidations.", []point{
		{RegMR, keyMROp.String("reg_mr")}, {LocalInv, keyMROp.String("local_inv")}, {RemoteInv, keyMROp.String("remote_inv")},
	}},
	"rpcrdma.telemetry.dropped": {false, "{item}", "Telemetry lost to a full queue or a panic.", []point{
		{droppedRecords, keySignal.String("traces")}, {droppedMeasurements, keySignal.String("metrics")}, {droppedLogs, keySignal.String("logs")},
	}},

	"rpcrdma.connections": {true, "{connection}", "Open connections.", only(Connections)},
	"rpcrdma.credits":     {true, "{credit}", "Credits granted.", only(Credits)},
	"rpcrdma.in_flight":   {true, "{call}", "Calls that hold a credit.", only(InFlight)},
	"rpcrdma.memory":      {true, "By", "What is reserved of a server's budget.", only(Memory)},
	"rdma.mrs": {true, "{region}", "Memory regions.", []point{
		{MRs, keyMRState.String("allocated")}, {MRsInUse, keyMRState.String("in_use")},
	}},

	"rpcrdma.operation.io":        {false, "By", "The bytes of one operation's calls and replies.", nil},
	"rpcrdma.operation.wait.time": {false, "ns", "The time that one operation's calls waited for a credit, a connection or memory.", nil},
	"rpcrdma.operation.resends":   {false, "{call}", "One operation's calls that were sent again.", nil},

	"rpcrdma.connection.calls":        {false, "{call}", "Calls that ended on one connection.", nil},
	"rpcrdma.connection.failures":     {false, "{call}", "Calls on one connection that failed or were refused.", nil},
	"rpcrdma.connection.io":           {false, "By", "The bytes of one connection's calls and replies.", nil},
	"rpcrdma.connection.call.time":    {false, "ns", "The total time of one connection's calls.", nil},
	"rpcrdma.connection.wait.time":    {false, "ns", "The time that one connection's calls waited for a credit, a connection or memory.", nil},
	"rpcrdma.connection.handler.time": {false, "ns", "The time that one connection's calls spent in the handler.", nil},
	"rpcrdma.connection.network":      {false, "{packet}", "Signs of loss and congestion on one connection's path.", nil},
	"rpcrdma.connection.round_trip":   {true, "ns", "One connection's smoothed round-trip time.", nil},
}

// meters publishes the sum of all Observers of one role that share a MeterProvider.
type meters struct {
	provider metric.MeterProvider
	role     Role
	group

	// setUp guards the making of the instruments.
	setUp        sync.Once
	made, served metric.Float64Histogram
}

// allMeters finds the meters of a provider. Only the provider and the Observers
// keep those alive, so all three can be collected together.
var allMeters struct {
	sync.Mutex
	weakList[meters]
}

// metersOf returns the meters of a provider and a role, ready for use.
func metersOf(provider metric.MeterProvider, role Role) *meters {
	m := findMeters(provider, role)
	m.setUp.Do(func() {
		if err := m.register(); err != nil {
			otel.Handle(err)
		}
	})
	return m
}

func findMeters(provider metric.MeterProvider, role Role) *meters {
	m := &meters{provider: provider, role: role, made: noop.Float64Histogram{}, served: noop.Float64Histogram{}}
	if !reflect.ValueOf(provider).Comparable() {
		return m
	}
	allMeters.Lock()
	defer allMeters.Unlock()
	for known := range allMeters.all {
		if known.role == role && known.provider == provider {
			return known
		}
	}
	allMeters.add(m)
	return m
}

// register makes the instruments, and the callback that fills those which are observed.
func (m *meters) register() error {
	meter := m.provider.Meter(Scope, metric.WithSchemaURL(semconv.SchemaURL))
	var errs []error
	for served, histogram := range map[bool]*metric.Float64Histogram{false: &m.made, true: &m.served} {
		h, err := meter.Float64Histogram(Series{Served: served}.Name(), metric.WithUnit("s"),
			metric.WithDescription(DurationDescription), metric.WithExplicitBucketBoundaries(Bounds()...))
		if errs = append(errs, err); err == nil {
			*histogram = h
		}
	}
	observed, all := map[string]metric.Int64Observable{}, []metric.Observable{}
	for name, d := range instruments {
		var err error
		if d.level {
			observed[name], err = meter.Int64ObservableUpDownCounter(name, metric.WithUnit(d.unit), metric.WithDescription(d.description))
		} else {
			observed[name], err = meter.Int64ObservableCounter(name, metric.WithUnit(d.unit), metric.WithDescription(d.description))
		}
		all, errs = append(all, observed[name]), append(errs, err)
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	_, err := meter.RegisterCallback(func(ctx context.Context, out metric.Observer) error {
		m.collect(ctx, func(name string, value uint64, attrs ...attribute.KeyValue) {
			out.ObserveInt64(observed[name], int64(value), metric.WithAttributes(attrs...), metric.WithAttributes(keyRole.String(string(m.role))))
		})
		return nil
	}, all...)
	return err
}

func (m *meters) histogram(served bool) metric.Float64Histogram {
	if served {
		return m.served
	}
	return m.made
}

func (m *meters) enabled() bool { return m.histogram(m.role.serves()).Enabled(context.Background()) }

// An observeFunc publishes one point of an instrument, and adds the role to it.
type observeFunc func(name string, value uint64, attrs ...attribute.KeyValue)

// collect publishes every point, once a plain meter has had the calls that have ended.
func (m *meters) collect(ctx context.Context, observe observeFunc) {
	counters, calls, live := m.sum()
	ctx, cancel := context.WithTimeout(ctx, closeWait)
	defer cancel()
	var conns []*Conn
	for _, o := range live {
		o.measurements.Wait(ctx, 0)
		counters.Add(o.snapshot())
		conns = append(conns, o.openConns()...)
	}
	if m.role.overTCP() {
		counters.N[Connections] = uint64(len(conns))
	}
	m.observeCounters(counters, observe)

	operations := table{}
	for s, totals := range calls {
		operations.add(Series{Served: s.Served, role: s.role, method: s.method, operation: s.operation}, totals)
	}
	for s, totals := range operations {
		attrs := s.operationAttributes()
		totals.observeIO("rpcrdma.operation.io", attrs, observe)
		observe("rpcrdma.operation.wait.time", uint64(totals.wait), attrs...)
		observe("rpcrdma.operation.resends", totals.resends, attrs...)
	}

	slices.SortFunc(conns, func(a, b *Conn) int { return cmp.Compare(a.opened, b.opened) })
	for _, c := range conns[:min(len(conns), maxConnSeries)] {
		c.observe(observe)
	}
}

func (m *meters) observeCounters(counters *Counters, observe observeFunc) {
	for name, d := range instruments {
		for _, p := range d.points {
			always := p.counter == Connections || p.attr.Key == keySignal
			switch n := counters.N[p.counter]; {
			case n == 0 && m.role.overTCP() && !always: // Most of them never apply.
			case p.attr.Valid():
				observe(name, n, p.attr)
			default:
				observe(name, n)
			}
		}
	}
	for o, n := range counters.Completions {
		observe("rdma.completions", n, keyWCKind.String(o.Kind.String()), flight.StatusKey.String(o.Status.String()))
	}
}

func (c *Conn) observe(observe observeFunc) {
	attrs := c.attributes()
	if c.plain.sendCQ != 0 {
		attrs = append(attrs, flight.QueueIDKey.Int64(int64(c.plain.sendCQ)))
	}
	attrs = slices.Clip(attrs)

	var (
		sum      Totals
		handler  time.Duration
		calls    = table{}
		failures = map[string]uint64{}
	)
	c.tally.addTo(calls, false)
	for s, totals := range calls {
		sum.add(totals)
		if s.Served {
			handler += totals.work
		}
		if s.errorType != "" {
			failures[s.errorType] += totals.Calls
		}
	}
	sum.observeIO("rpcrdma.connection.io", attrs, observe)
	observe("rpcrdma.connection.calls", sum.Calls, attrs...)
	observe("rpcrdma.connection.failures", 0, attrs...) // so that there is a series before the first
	for errorType, n := range failures {
		observe("rpcrdma.connection.failures", n, append(attrs, semconv.ErrorTypeKey.String(errorType))...)
	}
	observe("rpcrdma.connection.handler.time", uint64(handler), attrs...)
	observe("rpcrdma.connection.call.time", uint64(sum.Time), attrs...)
	observe("rpcrdma.connection.wait.time", uint64(sum.wait), attrs...)
	for _, a := range spans.AppendNetwork(nil, c.path.read(callsShare)) {
		if n := uint64(a.Value.AsInt64()); a.Key == spans.RoundTripKey {
			observe("rpcrdma.connection.round_trip", n, attrs...)
		} else {
			observe("rpcrdma.connection.network", n, append(attrs, spans.EventKey.String(strings.TrimPrefix(string(a.Key), spans.NetworkPrefix)))...)
		}
	}
}

func (t *Totals) observeIO(name string, attrs []attribute.KeyValue, observe observeFunc) {
	observe(name, t.sent, append(slices.Clip(attrs), semconv.NetworkIODirectionTransmit)...)
	observe(name, t.received, append(slices.Clip(attrs), semconv.NetworkIODirectionReceive)...)
}
