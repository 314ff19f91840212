// Package trace describes RDMA work completions and the calls that they belong
// to, and keeps the latest of them in a flight recorder.
//
// A [Record] is a [Call] with its [Completion]s. There are three ways to get
// records, and they can be combined:
//
//   - A [Recorder] notes all of them in fixed memory, cheaply enough to be left
//     on, and can be asked for the last moments at any time.
//   - A [Hook] receives those that are traced, with no OpenTelemetry SDK.
//   - A TracerProvider receives the same ones as OpenTelemetry spans.
//
// Package xprt takes all three in its Telemetry. Any other user of packages
// verbs and frwr gets the same completions from [Wrap].
package trace
