package cli

import (
	"context"
	"encoding/json"
	"strings"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/histogram"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A Measurement is what a client command counted.
type Measurement struct {
	Calls   uint64 // failed ones included
	Errors  uint64
	Bytes   uint64 // of payload
	Mallocs uint64 // the process's, once connected
	Elapsed time.Duration
	Latency *histogram.Histogram
}

// A MeteredClient counts and times the calls that go through it.
type MeteredClient struct {
	*xprt.Client
	Tally
}

// A Tally holds the counts and times of calls.
type Tally struct {
	mu     sync.Mutex
	Result Measurement
}

// NewTally returns an empty tally.
func NewTally() Tally { return Tally{Result: Measurement{Latency: new(histogram.Histogram)}} }

// Meter returns c with an empty tally.
func Meter(c *xprt.Client) *MeteredClient {
	return &MeteredClient{c, NewTally()}
}

// RoundTrip makes a call and counts it.
func (c *MeteredClient) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	return c.Tally.RoundTrip(ctx, c.Client, call)
}

// RoundTrip makes a call on t and counts it. It is safe for concurrent use.
func (c *Tally) RoundTrip(ctx context.Context, t xprt.RoundTripper, call *xprt.Call) (*xprt.Reply, error) {
	start := time.Now()
	reply, err := t.RoundTrip(ctx, call)
	took := time.Since(start)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.Result.Calls++; err != nil {
		c.Result.Errors++
	} else {
		c.Result.Latency.Add(took)
	}
	return reply, err
}

// A Report is the object that --json prints. A command adds fields by embedding it.
type Report struct {
	Provider      string        `json:"provider"`
	Calls         uint64        `json:"calls"`
	Errors        uint64        `json:"errors"`
	Seconds       float64       `json:"seconds"`
	CallsPerS     float64       `json:"calls_per_s"`
	BytesPerS     float64       `json:"bytes_per_s"`
	Latency       latencyReport `json:"latency_us"`
	AllocsPerCall float64       `json:"allocs_per_call"`
	Stats         statsReport   `json:"stats"`
}

type latencyReport struct {
	Min  float64 `json:"min"`
	P50  float64 `json:"p50"`
	P99  float64 `json:"p99"`
	Max  float64 `json:"max"`
	Mean float64 `json:"mean"`
}

type statsReport struct {
	RegMR       uint64  `json:"reg_mr"`
	LocalInv    uint64  `json:"local_inv"`
	RemoteInv   uint64  `json:"remote_inv"`
	Completions uint64  `json:"completions"`
	Reconnects  uint64  `json:"reconnects"`
	Resends     uint64  `json:"resends"`
	Flushed     uint64  `json:"flushed"`
	Failed      uint64  `json:"failed"`
	Strays      uint64  `json:"strays"`
	ReadChunks  uint64  `json:"read_chunks"`
	WriteChunks uint64  `json:"write_chunks"`
	ReplyChunks uint64  `json:"reply_chunks"`
	LongCalls   uint64  `json:"long_calls"`
	CreditWaits uint64  `json:"credit_waits"`
	CreditWait  float64 `json:"credit_wait_s"`
	Retransmits uint64  `json:"retransmits"`
	SocketDrops uint64  `json:"socket_drops"`

	TelemetryDropped uint64 `json:"telemetry_dropped"`
}

// NewReport takes the name of the provider that was used, and the stats of a
// client that has been closed.
func NewReport(provider string, m Measurement, s xprt.Stats) Report {
	r := Report{
		Provider: provider, Calls: m.Calls, Errors: m.Errors, Seconds: m.Elapsed.Seconds(),
		CallsPerS:     units.Ratio(m.Calls, m.Elapsed.Seconds()),
		BytesPerS:     units.Ratio(m.Bytes, m.Elapsed.Seconds()),
		AllocsPerCall: units.Ratio(m.Mallocs, float64(m.Calls)),
		Stats: statsReport{
			RegMR: s.RegMR, LocalInv: s.LocalInv, RemoteInv: s.RemoteInv, Completions: s.Completions,
			Reconnects: s.Reconnects, Resends: s.Resends, Flushed: s.Flushed, Failed: s.Failed, Strays: s.Strays,
			ReadChunks: s.ReadChunks, WriteChunks: s.WriteChunks, ReplyChunks: s.ReplyChunks, LongCalls: s.LongCalls,
			CreditWaits: s.CreditWaits, CreditWait: s.CreditWait.Seconds(),
			Retransmits: s.Retransmits, SocketDrops: s.SocketDrops, TelemetryDropped: s.TelemetryDropped,
		},
	}
	if h := m.Latency; h != nil {
		r.Latency = latencyReport{units.Micros(h.Min()), units.Micros(h.Quantile(0.5)), units.Micros(h.Quantile(0.99)), units.Micros(h.Max()), units.Micros(h.Mean())}
	}
	return r
}

// PrintJSON prints v on one line under --json, and otherwise nothing.
func (e *Env) PrintJSON(v any) error {
	if !e.JSON {
		return nil
	}
	b, err := json.Marshal(v)
	if err == nil {
		e.Stdout.Printf("%s\n", b)
	}
	return err
}

// PrintHistogram draws latencies as bars, if a person is watching.
func (e *Env) PrintHistogram(h *histogram.Histogram) {
	if !e.Stdout.Live || h.Count() < 2 {
		return
	}
	// The rows end at 1, 2, 5, 10, 20, 50... µs.
	var bounds []time.Duration
	var counts []uint64
	var below, most uint64
	for step, decade := 0, time.Microsecond; below < h.Count(); step++ {
		bound := decade * [...]time.Duration{1, 2, 5}[step%3]
		if step%3 == 2 {
			decade *= 10
		}
		if n := h.Below(bound); n > 0 {
			bounds, counts = append(bounds, bound), append(counts, n-below)
			below, most = n, max(most, n-below)
		}
	}
	room := min(max(e.Stdout.Width()-36, 1), 40)
	for i, n := range counts {
		bar := strings.Repeat("█", int((n*uint64(room)+most-1)/most))
		e.Printf("  < %6v %10d %5.1f%% %s\n", bounds[i], n, 100*units.Ratio(n, float64(h.Count())), e.Stdout.Paint(terminal.Cyan, bar))
	}
}
