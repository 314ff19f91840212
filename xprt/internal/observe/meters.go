package observe

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
	"weak"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
)

// maxConnSeries is the most connections that have series of their own.
const maxConnSeries = 256

// durationBuckets start far below the conventional ones, as an RDMA call does.
var durationBuckets = []float64{
	1e-6, 2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 60,
}

// meters publishes the sum of all Observers of one role that share a
// MeterProvider. It outlives them, so that its counters never go back and a
// program's last export has them.
type meters struct {
	provider metric.MeterProvider
	role     Role

	// setUp guards the making of the instruments.
	setUp        sync.Once
	made, served metric.Float64Histogram

	// mu guards the rest. No other lock is taken under it, and none of the
	// application's code runs.
	mu         sync.Mutex
	live       map[*Observer]bool
	retired    Counters
	operations map[attribute.Set]*totals
	conns      map[*Conn]bool // those that have series
	openConns  int
}

// allMeters finds the meters of a provider. Only the provider and the Observers
// keep those alive, so all three can be collected together.
var allMeters struct {
	sync.Mutex
	list []weak.Pointer[meters]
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
	m := &meters{
		provider: provider, role: role, made: noop.Float64Histogram{}, served: noop.Float64Histogram{},
		live: map[*Observer]bool{}, operations: map[attribute.Set]*totals{}, conns: map[*Conn]bool{},
	}
	if !reflect.ValueOf(provider).Comparable() {
		return m
	}
	allMeters.Lock()
	defer allMeters.Unlock()
	allMeters.list = slices.DeleteFunc(allMeters.list, func(p weak.Pointer[meters]) bool { return p.Value() == nil })
	for _, p := range allMeters.list {
		if known := p.Value(); known != nil && known.role == role && known.provider == provider {
			return known
		}
	}
	allMeters.list = append(allMeters.list, weak.Make(m))
	return m
}

// register makes the instruments, and the callback that fills those which are observed.
func (m *meters) register() error {
	meter := m.provider.Meter(Scope, metric.WithSchemaURL(semconv.SchemaURL))
	var errs []error
	for name, histogram := range map[string]*metric.Float64Histogram{"rpc.client.call.duration": &m.made, "rpc.server.call.duration": &m.served} {
		h, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription("The time that a call takes."),
			metric.WithExplicitBucketBoundaries(durationBuckets...))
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
		m.collect(ctx, func(name string, value int64, attrs ...attribute.KeyValue) {
			out.ObserveInt64(observed[name], value, metric.WithAttributes(attrs...))
		})
		return nil
	}, all...)
	return err
}

func (m *meters) enabled() bool {
	if m.role.serves() {
		return m.served.Enabled(context.Background())
	}
	return m.made.Enabled(context.Background())
}

// operation returns the totals of a kind of call. The lock must be held. Each
// Observer bounds its own names; this bounds those of many.
func (m *meters) operation(attrs []attribute.KeyValue) *totals {
	set := attribute.NewSet(attrs...)
	if m.operations[set] == nil && len(m.operations) >= maxMethods {
		set = attribute.NewSet(keyRole.String(string(m.role)), semconv.RPCMethodKey.String(otherMethod))
	}
	if m.operations[set] == nil {
		m.operations[set] = new(totals)
	}
	return m.operations[set]
}

func (m *meters) open(c *Conn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.openConns++
	if len(m.conns) < maxConnSeries {
		m.conns[c] = true
	}
}

func (m *meters) close(c *Conn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.openConns--
	delete(m.conns, c)
}

// admit makes the metrics include o, whose source must be ready for Snapshot.
func (m *meters) admit(o *Observer) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.live[o] = true
}

// retire keeps the counters of an Observer that is closing, and forgets it.
func (m *meters) retire(o *Observer) {
	last := o.snapshot()
	clear(last.N[Connections:])
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.live[o] {
		delete(m.live, o)
		m.retired.Add(last)
	}
}

// snapshot returns the source's counters with the Observer's own.
func (o *Observer) snapshot() *Counters {
	c := new(Counters)
	if o.source.Snapshot != nil {
		c = o.source.Snapshot()
	}
	c.N[droppedRecords], c.N[droppedMeasurements], c.N[droppedLogs] = o.exports.Dropped.Load(), o.measurements.Dropped.Load(), o.logs.Dropped()
	return c
}

// sum returns the counters of all Observers, once the calls that have ended
// have been measured.
func (m *meters) sum(ctx context.Context) *Counters {
	var sum Counters
	m.mu.Lock()
	sum.Add(&m.retired)
	live := slices.Collect(maps.Keys(m.live))
	m.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, closeWait)
	defer cancel()
	for _, o := range live {
		o.measurements.Wait(ctx, 0)
		sum.Add(o.snapshot())
	}
	return &sum
}
