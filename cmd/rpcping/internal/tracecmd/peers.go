package tracecmd

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/traceview"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

// listedPeers is how many peers are printed.
const listedPeers = 10

var waitAdvice = map[string]string{
	"read":    "The client is not giving its data: it may be frozen or cut off.",
	"send":    "The client is not taking replies: it may be frozen or cut off.",
	"handler": "The server's handler is stuck, as on its disk.",
	"memory":  "The server's memory budget is used up.",
	"credit":  "Earlier calls hold all the credits.",
}

// printPeers prints each peer's figures, and under them what is wrong there.
// Those with something wrong come first. One peer with nothing wrong is left out.
func printPeers(e *cli.Env, peers []*traceview.Peer) {
	var troubled, others []*traceview.Peer
	for _, p := range peers {
		if len(findings(p)) > 0 {
			troubled = append(troubled, p)
		} else {
			others = append(others, p)
		}
	}
	if len(troubled) == 0 && len(others) < 2 {
		return
	}
	const row = "%-22s %7v %10s %10s  %s"
	e.Printf("\n%s\n", e.Stdout.Paint(terminal.Bold, fmt.Sprintf(row, "peer", "calls", "mean", "longest", "mostly")))
	for _, p := range append(troubled, others...)[:min(len(peers), listedPeers)] {
		mostly := p.Mostly.String()
		if p.Local != "" {
			mostly += ", seen from " + terminal.Safe(p.Local)
		}
		e.Printf(row+"\n", terminal.Safe(p.Peer), p.Calls, units.Duration(p.Mean), units.Duration(p.Longest), mostly)
		for _, finding := range findings(p) {
			e.Printf("  %s\n", e.Stdout.Paint(terminal.Red, terminal.Safe(finding)))
		}
	}
	if more := len(peers) - listedPeers; more > 0 {
		e.Printf("(%d more; --peer shows one)\n", more)
	}
}

func findings(p *traceview.Peer) (lines []string) {
	const most = 4 // of each kind, since the names come from the file
	for _, name := range slices.Sorted(maps.Keys(p.Errors))[:min(len(p.Errors), most)] {
		lines = append(lines, fmt.Sprintf("%s failed: %s.", units.Plural(p.Errors[name], "call"), name))
	}
	for _, stage := range slices.Sorted(maps.Keys(p.Hung))[:min(len(p.Hung), most)] {
		lines = append(lines, strings.TrimSpace(fmt.Sprintf("%s hung, waiting for: %s. %s", units.Plural(p.Hung[stage], "call"), stage, waitAdvice[stage])))
	}
	switch {
	case p.LossIsTheCause():
		lines = append(lines, "The cause is packet loss: "+describePath(p.Path))
	case p.Lossy:
		lines = append(lines, "The path loses packets: "+describePath(p.Path))
	case p.Path.PortCongestion > 0:
		lines = append(lines, "The path is congested: "+describePath(p.Path))
	}
	return lines
}

func describePath(p traceview.Path) string {
	var parts []string
	add := func(n int64, what string) {
		if n > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", n, what))
		}
	}
	add(p.Retransmits, "sent again")
	add(p.OutOfOrder, "out of order")
	add(p.SocketDrops, "dropped by the socket")
	add(p.PortErrors, "in the port's error counters")
	add(p.PortCongestion, "in the port's congestion counters")
	if p.RoundTrip > 0 {
		parts = append(parts, "with a round trip of "+units.Duration(p.RoundTrip))
	}
	return strings.Join(parts, ", ") + "."
}
