package tracecmd

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/traceview"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

const (
	waterfallColumns = "%-14s %4s %6s %9s %9s "
	waterfallText    = 47 // the width of those
	waterfallRows    = 24 // for each end
)

// A waterfall draws one call's times against a common scale.
type waterfall struct {
	t      *terminal.Terminal
	length time.Duration
	cells  int
}

func DrawWaterfall(t *terminal.Terminal, c traceview.Call) {
	main := c.Main()
	title := slices.DeleteFunc([]string{c.Method(), fmt.Sprintf("xid %#08x", main.XID), main.Chunks}, func(s string) bool { return s == "" })
	t.Printf("%s", t.Paint(terminal.Bold, terminal.Safe(strings.Join(title, ", "))))
	t.Printf("%s", describeTrouble(t, main))
	t.Printf("\n%s\n", t.Paint(terminal.Dim, strings.TrimRight(fmt.Sprintf(waterfallColumns, "", "cq", "cid", "start", "time"), " ")))

	w := waterfall{t: t, length: main.Duration, cells: 32}
	if t.Live {
		w.cells = min(max(t.Width()-waterfallText-1, 8), 60)
	}
	if c.Client == nil || c.Server == nil {
		w.end(main, 0)
		return
	}
	offset, exact := c.ServerOffset()
	w.length = max(w.length, offset+c.Server.Duration)
	w.end(c.Client, 0)
	w.end(c.Server, offset)
	if !exact {
		t.Printf("%s\n", t.Paint(terminal.Dim, "The two clocks differ, so the server is drawn midway through the client's wait."))
	}
}

// end draws one end, which starts at offset.
func (w waterfall) end(e *traceview.End, offset time.Duration) {
	type stage = traceview.Span // one with no Status that is not Silent is no work request
	name, color := "client", terminal.Cyan
	stages := []stage{{Name: "credit wait", Duration: e.Wait}, {Name: "map", Start: e.Wait, Duration: e.Map}}
	if e.Server {
		name, color = "server", terminal.Magenta
		stages = []stage{{Name: "memory wait", Duration: e.Wait}, {Name: "handler", Start: max(0, e.Replied-e.Handler), Duration: e.Handler}}
	}
	rows := append(slices.DeleteFunc(stages, func(s stage) bool { return s.Duration == 0 }), e.Spans...)
	slices.SortStableFunc(rows, func(a, b stage) int { return cmp.Compare(a.Start, b.Start) })

	w.row(stage{Name: name, Duration: e.Duration}, offset, color)
	for i, s := range rows {
		const last = waterfallRows / 3
		if hidden := len(rows) - waterfallRows; hidden > 1 && i >= waterfallRows-last && i < len(rows)-last {
			if i == waterfallRows-last {
				w.t.Printf("  (%d more)\n", hidden)
			}
			continue
		}
		s.Name = "  " + s.Name
		w.row(s, offset, color)
	}
}

func (w waterfall) row(s traceview.Span, offset time.Duration, color terminal.Style) {
	var cq, id, status string
	glyph := "░"
	if s.Silent {
		cq, id, glyph = strconv.FormatUint(uint64(s.CQ), 10), strconv.FormatUint(uint64(s.ID), 10), "│"
	} else if s.Status != "" {
		cq, id, glyph = strconv.FormatUint(uint64(s.CQ), 10), strconv.FormatUint(uint64(s.ID), 10), "█"
		if s.Status != traceview.Success {
			color, status = terminal.Red, " "+terminal.Safe(s.Status)
		}
	}
	cell := func(d time.Duration) int {
		return int(math.Round(float64(w.cells) * min(max(float64(d)/float64(max(w.length, 1)), 0), 1)))
	}
	start := max(0, offset+s.Start)
	from := min(cell(start), w.cells-1)
	bar := strings.Repeat(glyph, max(1, cell(start+s.Duration)-from))
	w.t.Printf(waterfallColumns+"%s%s\n", terminal.Safe(s.Name), cq, id, units.Duration(start), units.Duration(s.Duration),
		strings.Repeat(" ", from), w.t.Paint(color, bar+status))
}
