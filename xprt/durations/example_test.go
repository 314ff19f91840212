package durations_test

import (
	"context"
	"fmt"
	"log"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/durations"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

func Example() {
	buckets := new(xprt.Durations)
	reader := sdkmetric.NewManualReader(sdkmetric.WithProducer(durations.NewProducer(buckets)))
	telemetry := xprt.Telemetry{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)), Durations: buckets}

	ctx, network := context.Background(), memlink.New()
	l, err := xprt.Listen(ctx, network, "server")
	if err != nil {
		log.Fatal(err)
	}
	server := &xprt.Server{Handler: new(oncrpc.Mux)} // which has no program
	go server.Serve(l)                               //nolint:errcheck // it ends at Close
	defer server.Close()
	client, err := xprt.Dial(ctx, network, "server", &xprt.Config{Telemetry: telemetry})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	_ = oncrpc.NewClient(client, 100003, 3, nil).Do(ctx, &oncrpc.Call{Procedure: 1})

	var collected metricdata.ResourceMetrics
	if err := reader.Collect(ctx, &collected); err != nil {
		log.Fatal(err)
	}
	m := collected.ScopeMetrics[1].Metrics[0] // The provider's own metrics come first.
	point := m.Data.(metricdata.Histogram[float64]).DataPoints[0]
	errorType, _ := point.Attributes.Value("error.type")
	fmt.Println(m.Name, point.Count, errorType.AsString())
	// Output: rpc.client.call.duration 1 PROG_UNAVAIL
}
