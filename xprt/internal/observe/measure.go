package observe

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/xprtrdma/xprtrdma/trace"
)

// maxMeasurements is how many ended calls may wait for the meter: about half a
// second's worth at the highest rates.
const maxMeasurements = 256 << 10

// A measurement is what the metrics need of a call that has ended. The API has
// no histogram that can be filled in bulk, so each call is recorded by itself,
// but in batches and away from the I/O path.
type measurement struct {
	method         *method
	conn           *Conn
	errorType      string
	duration, wait time.Duration
	sent, received uint32
	resends        uint32
	status         trace.Status
}

func measurementOf(r *Record) measurement {
	c := &r.call
	return measurement{
		method: r.method, conn: r.conn, errorType: c.ErrorType, status: c.Status, duration: c.End.Sub(c.Start), wait: c.Wait,
		sent: uint32(c.Sent), received: uint32(c.Received), resends: uint32(c.Resends),
	}
}

// totals are the sums of the measurements of an operation or a connection.
type totals struct {
	calls, failures, resends int64
	sent, received           int64
	duration, wait           time.Duration
}

func (t *totals) add(m *measurement) {
	t.calls++
	if m.errorType != "" || m.status > trace.Success {
		t.failures++
	}
	t.resends += int64(m.resends)
	t.sent += int64(m.sent)
	t.received += int64(m.received)
	t.duration += m.duration
	t.wait += m.wait
}

// measured is the part of a method that belongs to the goroutine which handles
// measurements.
type measured struct {
	totals    *totals
	succeeded []metric.RecordOption
}

func (o *Observer) measure(batch []measurement) {
	o.meters.mu.Lock()
	for i := range batch {
		m := &batch[i]
		if m.method.totals == nil {
			m.method.totals = o.meters.operation(append(o.operationAttributes(m.method), keyRole.String(string(o.source.Role))))
		}
		m.method.totals.add(m)
		m.conn.totals.add(m)
	}
	o.meters.mu.Unlock()

	o.guard("MeterProvider", func() {
		for ; len(batch) > 0; batch = batch[1:] {
			m := &batch[0]
			histogram := o.meters.made
			if m.method.served {
				histogram = o.meters.served
			}
			histogram.Record(context.Background(), m.duration.Seconds(), o.durationOptions(m)...)
		}
	})
	o.measurements.Dropped.Add(uint64(len(batch))) // those that a panic left
}

// operationAttributes returns the attributes that name a kind of call.
func (o *Observer) operationAttributes(m *method) []attribute.KeyValue {
	attrs := []attribute.KeyValue{semconv.RPCMethodKey.String(m.name)}
	if m.operation != "" {
		attrs = append(attrs, semconv.NfsOperationNameKey.String(m.operation))
	}
	if m.served != o.serves {
		attrs = append(attrs, trace.BackwardKey.Bool(true))
	}
	return attrs
}

func (o *Observer) durationOptions(m *measurement) []metric.RecordOption {
	usual := m.status == trace.Success && m.errorType == ""
	if usual && m.method.succeeded != nil {
		return m.method.succeeded
	}
	attrs := append(o.operationAttributes(m.method), semconv.RPCSystemNameKey.String("onc_rpc"))
	attrs = append(attrs, o.unconnected.described.Attributes()...) // a client's server.address and server.port
	// The SDK spends time on each attribute of each call, so there is no role here.
	if o.source.Role.overTCP() {
		attrs = append(attrs, semconv.NetworkTransportTCP)
	}
	if m.status != trace.NoStatus {
		attrs = append(attrs, semconv.RPCStatusCodeKey.String(m.status.String()))
	}
	if m.errorType != "" {
		attrs = append(attrs, semconv.ErrorTypeKey.String(m.errorType))
	}
	options := []metric.RecordOption{metric.WithAttributeSet(attribute.NewSet(attrs...))}
	if usual {
		m.method.succeeded = options
	}
	return options
}
