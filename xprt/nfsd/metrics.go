package nfsd

import (
	"context"
	"errors"
	"sync/atomic"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

const (
	scope   = "github.com/xprtrdma/xprtrdma/xprt/nfsd"
	keyKind = attribute.Key("nfsd.state.kind")
)

// counts are read only when metrics are collected, so that no call enters the SDK.
type counts struct {
	procedures              [len(proto.ProcNames)]atomic.Int64
	operations              [proto.OpReclaimComplete + 1]atomic.Int64
	bytesRead, bytesWritten atomic.Int64
	stale                   atomic.Int64
}

// observe runs an operation of a COMPOUND, in a span of its own if the call has one.
func (c *call) observe(number uint32) status {
	c.s.counts.operations[number].Add(1)
	parent := c.ctx
	ctx, op := c.s.spans.Start(parent, proto.OpName(number), "")
	if op == nil {
		return operations[number].run(c)
	}
	st := status(proto.ErrServerFault) // if the backend panics
	defer func() { op.FinishNFS4(uint32(st)) }()
	c.ctx = ctx
	st = operations[number].run(c)
	c.ctx = parent
	return st
}

// publish makes the counts and the size of the state into metrics.
func (s *Server) publish() {
	provider := s.cfg.Telemetry.MeterProvider
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	meter := provider.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL))
	var errs []error
	counter := func(name, unit, description string) metric.Int64ObservableCounter {
		c, err := meter.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return c
	}
	procedures := counter("nfs.server.procedure.count", "{procedure}", "Calls of version 3, by procedure.")
	operations := counter("nfs.server.operation.count", "{operation}", "Operations of version 4.1, by name.")
	bytes := counter("nfs.server.io", "By", "The data of READ and WRITE.")
	stale := counter("nfs.server.fh.stale.count", "{fh}", "Handles whose files were gone.")
	held, err := meter.Int64ObservableUpDownCounter("nfsd.state", metric.WithUnit("{item}"),
		metric.WithDescription("The clients, sessions, opens and locks of version 4.1."))
	if err = errors.Join(append(errs, err)...); err != nil {
		otel.Handle(err)
		return
	}
	s.metrics, err = meter.RegisterCallback(func(_ context.Context, out metric.Observer) error {
		observe := func(instrument metric.Int64Observable, n *atomic.Int64, attrs ...attribute.KeyValue) {
			if n := n.Load(); n > 0 {
				out.ObserveInt64(instrument, n, metric.WithAttributes(attrs...))
			}
		}
		for i, name := range proto.ProcNames {
			observe(procedures, &s.counts.procedures[i], semconv.OncRPCVersion(3), semconv.OncRPCProcedureName(name))
		}
		for i := range s.counts.operations {
			observe(operations, &s.counts.operations[i], semconv.OncRPCVersion(4), semconv.NfsOperationName(proto.OpName(uint32(i))))
		}
		observe(bytes, &s.counts.bytesRead, semconv.NetworkIODirectionTransmit)
		observe(bytes, &s.counts.bytesWritten, semconv.NetworkIODirectionReceive)
		observe(stale, &s.counts.stale)
		for kind, n := range s.state.sizes() {
			out.ObserveInt64(held, int64(n), metric.WithAttributes(keyKind.String(kind)))
		}
		return nil
	}, procedures, operations, bytes, stale, held)
	if err != nil {
		otel.Handle(err)
	}
}

func (s *state) sizes() map[string]int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return map[string]int{"client": len(s.clients), "session": len(s.sessions), "open": s.total.opens, "lock": s.total.locks}
}
