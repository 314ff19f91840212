//go:build linux

package main

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"go.opentelemetry.io/collector/pdata/pmetric"
)

// A receiver takes OTLP over HTTP and throws it away. It looks only at the metric
// by which each end says that it has dropped telemetry.
type receiver struct {
	*httptest.Server
	dropped atomic.Bool
}

func startReceiver() *receiver {
	r := new(receiver)
	r.Server = httptest.NewServer(r)
	return r
}

// variables make a program export here, and its metrics several times in a round.
func (r *receiver) variables() []string {
	return []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + r.URL, "OTEL_METRIC_EXPORT_INTERVAL=250"}
}

func (r *receiver) ServeHTTP(_ http.ResponseWriter, req *http.Request) {
	if req.URL.Path != "/v1/metrics" {
		_, _ = io.Copy(io.Discard, req.Body)
		return
	}
	body, _ := io.ReadAll(req.Body) // A server is killed in mid-export.
	metrics, err := new(pmetric.ProtoUnmarshaler).UnmarshalMetrics(body)
	if err != nil {
		return
	}
	for _, resource := range metrics.ResourceMetrics().All() {
		for _, scope := range resource.ScopeMetrics().All() {
			for _, m := range scope.Metrics().All() {
				r.look(m)
			}
		}
	}
}

func (r *receiver) look(m pmetric.Metric) {
	if m.Name() != "rpcrdma.telemetry.dropped" {
		return
	}
	for _, point := range m.Sum().DataPoints().All() {
		if point.IntValue() > 0 {
			r.dropped.Store(true)
		}
	}
}

// close fails if an end has dropped anything, since its rate would then flatter it.
func (r *receiver) close() error {
	r.Close()
	if r.dropped.Load() {
		return errors.New("an end dropped some telemetry")
	}
	return nil
}
