package tracecmd

import (
	"strings"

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
	Peers      []peerReport          `json:"peers"`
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

type peerReport struct {
	Peer        string         `json:"peer"`
	Local       string         `json:"local,omitempty"`
	Calls       int            `json:"calls"`
	Mean        float64        `json:"mean_us"`
	Mostly      string         `json:"mostly"` // a part, or packet_loss
	Errors      map[string]int `json:"errors"`
	Hung        map[string]int `json:"hung"`
	Retransmits int64          `json:"retransmits"`
	OutOfOrder  int64          `json:"out_of_order"`
	RoundTrip   float64        `json:"round_trip_us"`
}

func reportPeer(p *traceview.Peer) peerReport {
	r := peerReport{
		Peer: p.Peer, Local: p.Local, Calls: p.Calls, Mean: units.Micros(p.Mean), Mostly: partKey(p.Mostly), Errors: p.Errors, Hung: p.Hung,
		Retransmits: p.Path.Retransmits, OutOfOrder: p.Path.OutOfOrder, RoundTrip: units.Micros(p.Path.RoundTrip),
	}
	if p.LossIsTheCause() {
		r.Mostly = "packet_loss"
	}
	return r
}

type callReport struct {
	Peer       string             `json:"peer,omitempty"`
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

func reportTrace(files []traceFileReport, all []traceview.Call, peers []*traceview.Peer, slowest int) Report {
	r := Report{Files: files, Calls: len(all), Unanswered: countUnanswered(all), Parts: map[string]partReport{}, Peers: []peerReport{}, Slowest: []callReport{}}
	for _, p := range peers {
		r.Peers = append(r.Peers, reportPeer(p))
	}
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
			units.Micros(h.Mean()), units.Micros(h.Quantile(0.5)), units.Micros(h.Quantile(0.99)),
			units.Ratio(uint64(h.Mean()), float64(summary.Total.Mean())),
		}
	}
	for _, c := range traceview.Slowest(all, slowest) {
		end, breakdown := c.Main(), c.Breakdown()
		call := callReport{
			Peer: c.Link().Peer, XID: end.XID, Method: c.Method(), Chunks: end.Chunks, Time: units.Micros(end.Duration), Parts: map[string]float64{},
			Mostly: partKey(breakdown.Largest()), Error: end.Error, WaitingFor: end.WaitingFor,
		}
		for _, part := range c.Parts() {
			call.Parts[partKey(part)] = units.Micros(breakdown[part])
		}
		r.Slowest = append(r.Slowest, call)
	}
	return r
}
