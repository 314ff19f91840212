package telemetry

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"

	"go.opentelemetry.io/contrib/exporters/autoexport"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// The exporters come from contrib's autoexport, and read their own variables.
// This file adds what the specification asks and they lack: lists of exporters,
// values in any case, and a warning in place of an error. It also differs from
// the specification in one way: nothing is exported unless a variable asks.

func getenv(name string) string { return strings.TrimSpace(os.Getenv(name)) }

// settingsMu guards settings that the whole process shares: the variables that withEnv
// changes, and autoexport's fallback producer. Tests run several commands at once.
var settingsMu sync.Mutex

// withEnv runs f with some variables changed, since autoexport and the SDK take
// those settings in no other way. It holds settingsMu while f runs.
func withEnv[T any](changes map[string]string, f func() (T, error)) (T, error) {
	settingsMu.Lock()
	defer settingsMu.Unlock()
	for name, value := range changes {
		defer os.Setenv(name, os.Getenv(name)) //nolint:errcheck // the name is a constant, and the value came from there
		if err := os.Setenv(name, value); err != nil {
			var zero T
			return zero, err
		}
	}
	return f()
}

// A signal is "TRACES" or "METRICS", as in the variables' names.
type signal string

// otlpSetting returns the variable in force for one of OTLP's settings, and its value.
func (s signal) otlpSetting(setting string) (name, value string) {
	if name = "OTEL_EXPORTER_OTLP_" + string(s) + "_" + setting; getenv(name) == "" {
		name = "OTEL_EXPORTER_OTLP_" + setting
	}
	return name, getenv(name)
}

// exporters returns, for each exporter that the environment asks for, the
// variables with which autoexport makes it. An endpoint asks for OTLP.
func (s signal) exporters(known []string, warn func(error)) (exporters []map[string]string) {
	if strings.EqualFold(getenv("OTEL_SDK_DISABLED"), "true") {
		return nil
	}
	variable := "OTEL_" + string(s) + "_EXPORTER"
	var names []string
	for name := range strings.SplitSeq(strings.ToLower(getenv(variable)), ",") {
		switch name = strings.TrimSpace(name); {
		case name == "none":
			return nil
		case name == "" || slices.Contains(names, name):
		case slices.Contains(known, name):
			names = append(names, name)
		default:
			warn(fmt.Errorf("ignoring %q in %s; it may have %s or none", name, variable, strings.Join(known, ", ")))
		}
	}
	if _, endpoint := s.otlpSetting("ENDPOINT"); len(names) == 0 && endpoint != "" {
		names = []string{"otlp"}
	}
	for _, name := range names {
		env := map[string]string{variable: name}
		if name != "otlp" || s.configureOTLP(env, warn) {
			exporters = append(exporters, env)
		}
	}
	return exporters
}

// configureOTLP adds OTLP's variables to env, and reports whether they can be used.
func (s signal) configureOTLP(env map[string]string, warn func(error)) bool {
	name, protocol := s.otlpSetting("PROTOCOL")
	switch protocol = strings.ToLower(protocol); {
	case protocol == "grpc", protocol == "http/protobuf", protocol == "http/json" && s == "TRACES":
	case protocol == "":
		protocol = "http/protobuf"
	default:
		warn(fmt.Errorf("%s is %q, in which %s cannot be sent; using http/protobuf", name, protocol, strings.ToLower(string(s))))
		protocol = "http/protobuf"
	}
	env["OTEL_EXPORTER_OTLP_PROTOCOL"], env["OTEL_EXPORTER_OTLP_"+string(s)+"_PROTOCOL"] = protocol, protocol

	name, endpoint := s.otlpSetting("ENDPOINT")
	u, err := url.Parse(endpoint)
	switch _, _, notHostPort := net.SplitHostPort(endpoint); {
	case endpoint == "", err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Hostname() != "":
	case protocol == "grpc" && notHostPort == nil && !strings.Contains(endpoint, "/"):
		env[name] = "//" + endpoint // as it is, a numeric host does not parse as a URL
	case protocol == "grpc" && err == nil && (u.Scheme == "dns" || u.Scheme == "unix"):
	default:
		// The exporters would send to their default address instead.
		warn(fmt.Errorf("%s is not a URL such as http://localhost:4318, so nothing is sent there", name))
		return false
	}
	return true
}

func spanExporters(ctx context.Context, warn func(error)) (exporters []sdktrace.SpanExporter) {
	for _, env := range signal("TRACES").exporters([]string{"otlp", "console"}, warn) {
		exporter, err := withEnv(env, func() (sdktrace.SpanExporter, error) {
			if env["OTEL_EXPORTER_OTLP_PROTOCOL"] == "http/json" {
				return otlptracehttp.New(ctx) // which has it, though autoexport refuses it
			}
			return autoexport.NewSpanExporter(ctx)
		})
		if err != nil {
			warn(fmt.Errorf("cannot export traces: %w", err))
			continue
		}
		exporters = append(exporters, exporter)
	}
	return exporters
}

// bucketsSuit reports whether the environment leaves histograms as package
// durations makes them, and leaves the choice of producers to this program.
func bucketsSuit() bool {
	is := func(name, usual string) bool { return getenv(name) == "" || strings.EqualFold(getenv(name), usual) }
	return is("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "cumulative") &&
		is("OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION", "explicit_bucket_histogram") &&
		is("OTEL_METRICS_PRODUCERS", "")
}

func metricReaders(ctx context.Context, buckets sdkmetric.Producer, warn func(error)) (readers []sdkmetric.Reader) {
	for _, env := range signal("METRICS").exporters([]string{"otlp", "prometheus", "console"}, warn) {
		reader, err := withEnv(env, func() (sdkmetric.Reader, error) {
			autoexport.WithFallbackMetricProducer(func(context.Context) (sdkmetric.Producer, error) { return buckets, nil })
			return autoexport.NewMetricReader(ctx)
		})
		if err != nil {
			warn(fmt.Errorf("cannot export metrics: %w", err))
			continue
		}
		readers = append(readers, reader)
	}
	return readers
}
