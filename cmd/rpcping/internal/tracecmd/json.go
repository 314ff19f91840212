package tracecmd

import (
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/traceview"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

// A Report is what 'rpcping trace --json' prints.
type Report struct {
	Files []traceFileReport `json:"files"`

	// Calls counts them all. The parts are of those that were seen best.
	Calls      int                   `json:"calls"`
	Unanswered int                   `json:"unanswered"`
	Seen       string                `json:"seen,omitempty"`
	SeenCalls  int                   `json:"seen_calls"`
	Parts      map[string]partReport `json:"parts"`
	Mostly     string                `json:"mostly,omitempty"`
	Slowest    []callReport          `json:"slowest"`
}

type traceFileReport struct {
	Name         string         `json:"name"`
	Made         int            `json:"calls_made"`
	Served       int            `json:"calls_served"`
	Failed       int            `json:"calls_failed"`
	Completions  int            `json:"completions"`
	Statuses     map[string]int `json:"statuses"`
	DamagedLines int            `json:"damaged_lines"`
}

type partReport struct {
	Mean  float64 `json:"mean_us"`
	P50   float64 `json:"p50_us"`
	P99   float64 `json:"p99_us"`
	Share float64 `json:"share"`
}

type callReport struct {
	XID        uint32             `json:"xid"`
	Method     string             `json:"method"`
	Chunks     string             `json:"chunks"`
	Time       float64            `json:"time_us"`
	Parts      map[string]float64 `json:"parts_us"`
	Mostly     string             `json:"mostly"`
	Error      string             `json:"error,omitempty"`
	WaitingFor string             `json:"waiting_for,omitempty"`
}

func partKey(p traceview.Part) string { return strings.ReplaceAll(p.String(), " ", "_") }

func inMicroseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func reportTraceFile(name string, f *traceview.File) traceFileReport {
	r := traceFileReport{Name: name, Completions: f.Completions, Statuses: f.Failures, DamagedLines: f.Damaged}
	for _, end := range f.Ends {
		if end.Server {
			r.Served++
		} else {
			r.Made++
		}
		if end.Error != "" {
			r.Failed++
		}
	}
	return r
}

func reportTrace(files []traceFileReport, all []traceview.Call, slowest int) Report {
	r := Report{Files: files, Calls: len(all), Unanswered: countUnanswered(all), Parts: map[string]partReport{}, Slowest: []callReport{}}
	if len(all) == 0 {
		return r
	}
	calls := traceview.BestKnown(all)
	summary := traceview.Summarize(calls)
	r.Seen, r.SeenCalls, r.Mostly = "both", len(calls), partKey(summary.Mean().Largest())
	if calls[0].Server == nil {
		r.Seen = "client"
	} else if calls[0].Client == nil {
		r.Seen = "server"
	}
	for _, part := range append(calls[0].Parts(), traceview.NumParts) {
		name, h := "total", &summary.Total
		if part < traceview.NumParts {
			name, h = partKey(part), &summary.Parts[part]
		}
		r.Parts[name] = partReport{
			inMicroseconds(h.Mean()), inMicroseconds(h.Quantile(0.5)), inMicroseconds(h.Quantile(0.99)),
			units.Ratio(uint64(h.Mean()), float64(summary.Total.Mean())),
		}
	}
	for _, c := range traceview.Slowest(all, slowest) {
		end, breakdown := c.Main(), c.Breakdown()
		call := callReport{
			XID: end.XID, Method: c.Method(), Chunks: end.Chunks, Time: inMicroseconds(end.Duration), Parts: map[string]float64{},
			Mostly: partKey(breakdown.Largest()), Error: end.Error, WaitingFor: end.WaitingFor,
		}
		for _, part := range c.Parts() {
			call.Parts[partKey(part)] = inMicroseconds(breakdown[part])
		}
		r.Slowest = append(r.Slowest, call)
	}
	return r
}
