// Package tracecmd is 'rpcping trace'. It prints and draws what package traceview
// finds in a trace.
package tracecmd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/traceview"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

// Limit is the most spans and events to read, over all files.
const Limit = 2 << 20

// Command is 'rpcping trace'.
var Command = &cli.Command{
	Name:    "trace",
	Summary: "Say where the time in a trace went",
	Usage:   []string{"FILE... [--slowest N] [--draw N] [--xid XID] [--peer ADDR] [--json]", "--export otlp|perfetto FILE..."},
	About: `
Splits the calls' time into credit wait, registration, wire, server and
invalidation, lists the slowest calls, and draws their work completions. For
each peer it names the errors, the calls that hang, and packet loss.

A FILE comes from --trace, or is the text of Linux's rpcrdma tracepoints; - is
standard input. Give both ends' files to tell the wire from the server. They are
joined by XID, so the two clocks need not agree.`,
	Examples: []string{
		"rpcping trace put.json",
		"rpcping trace client.json server.json --draw 3",
		"rpcping trace put.json knfsd.txt --xid 0x5f3a9c01",
		"rpcping trace --export perfetto client.json server.json >perfetto.json",
	},
	Role:  cli.Offline,
	Setup: setupTrace,
}

func setupTrace(fs *cli.Flags) cli.RunFunc {
	slowest := fs.Count("slowest", 5, 0, math.MaxInt, "list the `N` slowest calls")
	draw := fs.Count("draw", 1, 0, math.MaxInt, "draw the `N` slowest calls")
	asJSON := fs.Bool("json", false, "print one JSON object and nothing else")
	export := fs.Choice("export", "", []string{"otlp", "perfetto"}, "write the spans to standard output in this `FORMAT`: otlp or perfetto")
	peer := fs.String("peer", "", "take only the calls with this `ADDR` at either end: an IP address, with or without a port")
	var xid uint32
	fs.Func("xid", "draw only the call with this `XID`, in decimal or after 0x", func(s string) error {
		var ok bool
		if xid, ok = units.ParseWord(s); !ok {
			return errors.New("it must be a 32-bit number, such as 0x5f3a9c01")
		}
		return nil
	})

	return func(ctx context.Context, e *cli.Env, args []string) error {
		if len(args) == 0 {
			return cli.Usagef("missing FILE")
		}
		if *export != "" {
			if *asJSON || slices.ContainsFunc([]string{"xid", "peer", "slowest", "draw"}, fs.Given) {
				return cli.Usagef("--export writes every span, and takes no other flag")
			}
			return exportTraces(ctx, e, *export, args)
		}
		e.JSON = *asJSON
		files, err := readTraces(ctx, e, args, traceview.Read)
		if err != nil {
			return err
		}
		var ends []*traceview.End
		var reports []traceFileReport
		for i, file := range files {
			ends, reports = append(ends, file.Ends...), append(reports, reportTraceFile(args[i], file))
			e.Printf("%s: %s\n", terminal.Safe(args[i]), describeTrace(reports[i]))
			for _, lost := range file.Lost {
				e.Printf("  a connection failed, with %s\n", terminal.Safe(lost))
			}
		}
		calls := traceview.Join(ends)
		if fs.Given("peer") {
			if calls = slices.DeleteFunc(calls, func(c traceview.Call) bool { return !c.Involves(*peer) }); len(calls) == 0 {
				return fmt.Errorf("no call has %s at either end; without --peer, the peers are listed", *peer)
			}
		}
		if fs.Given("xid") {
			if calls = slices.DeleteFunc(calls, func(c traceview.Call) bool { return c.Main().XID != xid }); len(calls) == 0 {
				return fmt.Errorf("no call has the XID %#08x", xid)
			}
			*draw = len(calls)
		}
		switch {
		case e.JSON:
			return e.PrintJSON(reportTrace(reports, calls, traceview.ByPeer(calls, files), *slowest))
		case len(calls) == 0:
			printRequests(e, files)
		case !fs.Given("xid"):
			printBreakdown(e, calls)
			printPeers(e, traceview.ByPeer(calls, files))
			printSlowest(e, traceview.Slowest(calls, *slowest))
		}
		for _, c := range traceview.Slowest(calls, *draw) {
			e.Printf("\n")
			DrawWaterfall(e.Stdout, c)
		}
		return nil
	}
}

func exportTraces(ctx context.Context, e *cli.Env, format string, names []string) error {
	exporter := traceview.NewOTLPExporter(e.Stdout)
	if format == "perfetto" {
		exporter = traceview.NewPerfettoExporter(e.Stdout)
	}
	_, err := readTraces(ctx, e, names, exporter.Read)
	if err == nil {
		err = exporter.Close()
	}
	if e.Stdout.Failure() != nil {
		return cli.ErrReported // run reports that
	}
	return err
}

// A traceReader is [traceview.Read], or does what it does.
type traceReader func(ctx context.Context, r io.Reader, limit int) (*traceview.File, error)

// readTraces reads the files, and warns of what it had to leave out.
func readTraces(ctx context.Context, e *cli.Env, names []string, read traceReader) (files []*traceview.File, err error) {
	for _, name := range names {
		stop := e.Stderr.ShowProgress(func() string { return "reading " + name })
		file, err := readTrace(ctx, name, Limit/len(names), read)
		stop()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, cli.WithoutPath(err))
		}
		for _, warning := range file.Warnings {
			e.Warnf("%s: %s", name, warning)
		}
		files = append(files, file)
	}
	return files, nil
}

func readTrace(ctx context.Context, name string, limit int, read traceReader) (*traceview.File, error) {
	f := os.Stdin
	if name != "-" {
		var err error
		if f, err = os.Open(name); err != nil {
			return nil, err
		}
	}
	defer f.Close()
	defer context.AfterFunc(ctx, func() { f.Close() })() // trace_pipe never ends by itself
	file, err := read(ctx, f, limit)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return file, err
}

func describeTrace(f traceFileReport) string {
	var parts []string
	if f.Made > 0 || f.Served == 0 {
		parts = append(parts, units.Plural(f.Made, "call")+" made")
	}
	if f.Served > 0 {
		parts = append(parts, units.Plural(f.Served, "call")+" served")
	}
	if f.Failed > 0 {
		parts = append(parts, fmt.Sprintf("%d failed", f.Failed))
	}
	var statuses []string
	for _, status := range slices.Sorted(maps.Keys(f.Statuses)) {
		statuses = append(statuses, fmt.Sprintf("%d %s", f.Statuses[status], terminal.Safe(status)))
	}
	s := strings.Join(append(parts, units.Plural(f.Completions, "completion")), ", ")
	if len(statuses) > 0 {
		s += " (" + strings.Join(statuses[:min(len(statuses), 8)], ", ") + ")"
	}
	return s
}

var partAdvice = [traceview.NumParts]string{
	traceview.CreditWait:    "Calls queued for a credit or a connection: raise the credits at both ends, or add connections.",
	traceview.Registration:  "On a NIC, use memory windows or buffers from the provider's Alloc.",
	traceview.WireAndServer: "Add the server's trace to tell the two apart.",
	traceview.Wire:          "That is the network, moving the data, and queueing behind other calls' data.",
	traceview.Server:        "That is its handler, such as a disk behind it, and its waits for memory and for a thread.",
	traceview.Invalidation:  "Remote invalidation would save it for calls with one chunk.",
	traceview.Finish:        "The client was slow to end calls whose replies had come.",
}

func printBreakdown(e *cli.Env, all []traceview.Call) {
	calls := traceview.BestKnown(all)
	seen := "at both ends"
	if calls[0].Server == nil {
		seen = "by the client"
	} else if calls[0].Client == nil {
		seen = "by the server"
	}
	e.Printf("\n%s seen %s", units.Plural(len(calls), "call"), seen)
	unanswered := countUnanswered(all) - countUnanswered(calls)
	var left []string
	if rest := len(all) - len(calls) - unanswered; rest > 0 {
		left = append(left, fmt.Sprintf("%d with no match", rest))
	}
	if unanswered > 0 {
		left = append(left, fmt.Sprintf("%d unanswered", unanswered))
	}
	if len(left) > 0 {
		e.Printf("; the table leaves out %s", strings.Join(left, " and "))
	}

	const row = "%-16s %10s %10s %10s %6s %s"
	e.Printf("\n%s\n", e.Stdout.Paint(terminal.Bold, strings.TrimRight(fmt.Sprintf(row, "", "mean", "p50", "p99", "share", ""), " ")))
	summary := traceview.Summarize(calls)
	total := float64(summary.Total.Mean())
	for _, part := range append(calls[0].Parts(), traceview.NumParts) {
		name, h := "total", &summary.Total
		if part < traceview.NumParts {
			name, h = part.String(), &summary.Parts[part]
		}
		share := units.Ratio(uint64(h.Mean()), total)
		line := fmt.Sprintf(row, name, units.Duration(h.Mean()), units.Duration(h.Quantile(0.5)), units.Duration(h.Quantile(0.99)),
			fmt.Sprintf("%.0f%%", 100*share), "")
		if width := int(math.Round(20 * share)); part < traceview.NumParts && width > 0 {
			line += e.Stdout.Paint(terminal.Cyan, strings.Repeat("█", width))
		}
		e.Printf("%s\n", strings.TrimRight(line, " "))
	}
	largest := summary.Mean().Largest()
	e.Printf("\nMost time went to: %s.\n%s\n", e.Stdout.Paint(terminal.Bold, largest.String()), partAdvice[largest])
	if calls[0].Client == nil {
		e.Printf("A server sees only the wire's time for chunks. Give the client's trace too, to see the rest.\n")
	}
}

func printSlowest(e *cli.Env, calls []traceview.Call) {
	if len(calls) == 0 {
		return
	}
	const row = "%-10s %10s  %-16s %-10s %-22s %s"
	e.Printf("\n%s\n", e.Stdout.Paint(terminal.Bold, fmt.Sprintf(row, "slowest", "time", "method", "chunks", "peer", "mostly")))
	for _, c := range calls {
		end := c.Main()
		mostly := c.Breakdown().Largest().String() + describeTrouble(e.Stdout, end)
		e.Printf(row+"\n", fmt.Sprintf("%#08x", end.XID), units.Duration(end.Duration), terminal.Safe(c.Method()), terminal.Safe(end.Chunks), terminal.Safe(c.Link().Peer), mostly)
	}
}

// describeTrouble says that a call failed or had not ended, after a comma.
func describeTrouble(t *terminal.Terminal, end *traceview.End) string {
	switch {
	case end.WaitingFor != "":
		return ", " + t.Paint(terminal.Red, "unanswered, waiting for: "+terminal.Safe(end.WaitingFor))
	case end.Error != "":
		return ", " + t.Paint(terminal.Red, "failed: "+terminal.Safe(end.Error))
	}
	return ""
}

func countUnanswered(calls []traceview.Call) (n int) {
	for _, c := range calls {
		if c.Main().WaitingFor != "" {
			n++
		}
	}
	return n
}

// printRequests sums up the completions of traces that have no call, such as rping's.
func printRequests(e *cli.Env, files []*traceview.File) {
	const row, most = "%-16s %10v %10s %10s", 32
	for _, file := range files {
		names := slices.Sorted(maps.Keys(file.Requests))
		if len(names) > 0 {
			e.Printf("\n%s\n", e.Stdout.Paint(terminal.Bold, fmt.Sprintf(row, "completion", "count", "mean", "longest")))
		}
		for _, name := range names[:min(len(names), most)] {
			r := file.Requests[name]
			e.Printf(row+"\n", terminal.Safe(name), r.Count, units.Duration(r.Total/time.Duration(r.Count)), units.Duration(r.Longest))
		}
	}
}
