// Package durations hands the calls' durations to OpenTelemetry's SDK in bulk.
//
// OpenTelemetry's API has no histogram that can be filled in bulk, so with only a
// MeterProvider each call's duration is recorded by itself, which costs more than
// a small call does. With [xprt.Telemetry.Durations] set, a call adds to a bucket
// instead, and a reader that has this package's producer collects the buckets,
// under the same names and attributes.
//
// The histograms are cumulative, their bounds are fixed, and the provider's views
// do not apply to them. This is the only package of the library that imports the SDK.
package durations

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/sdk/instrumentation"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// NewProducer returns a producer of the histograms in d, for [metric.WithProducer].
// Make it before d is used. Any number of readers may share it.
func NewProducer(d *xprt.Durations) metric.Producer { return &producer{d, time.Now()} }

type producer struct {
	durations *xprt.Durations
	start     time.Time
}

// Produce implements [metric.Producer].
func (p *producer) Produce(context.Context) ([]metricdata.ScopeMetrics, error) {
	points := map[string][]metricdata.HistogramDataPoint[float64]{}
	for series, t := range observe.Histograms(p.durations) {
		points[series.Name()] = append(points[series.Name()], metricdata.HistogramDataPoint[float64]{
			Attributes: series.Attributes(), StartTime: p.start, Time: time.Now(),
			Bounds: observe.Bounds(), BucketCounts: t.Buckets[:], Count: t.Calls, Sum: t.Time.Seconds(),
			Min: metricdata.NewExtrema(t.Least.Seconds()), Max: metricdata.NewExtrema(t.Most.Seconds()),
		})
	}
	if len(points) == 0 {
		return nil, nil
	}
	scoped := metricdata.ScopeMetrics{Scope: instrumentation.Scope{Name: observe.Scope, SchemaURL: semconv.SchemaURL}}
	for name, points := range points {
		scoped.Metrics = append(scoped.Metrics, metricdata.Metrics{
			Name: name, Description: observe.DurationDescription, Unit: "s",
			Data: metricdata.Histogram[float64]{Temporality: metricdata.CumulativeTemporality, DataPoints: points},
		})
	}
	return []metricdata.ScopeMetrics{scoped}, nil
}
