//go:build linux

package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A rowResult has each column's samples, in the order of the rounds. A column
// that failed has none.
type rowResult map[string][]sample

// figure is what a table shows of a sample.
func figure(s sample) float64 { return cmp.Or(s.instructions, s.Rate) }

// quantile is over the samples that have the value, and is 0 if none has.
func quantile(samples []sample, q float64, value func(sample) float64) float64 {
	var values []float64
	for _, s := range samples {
		if v := value(s); v > 0 {
			values = append(values, v)
		}
	}
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	at := q * float64(len(values)-1)
	below := int(at)
	return values[below] + (at-float64(below))*(values[min(below+1, len(values)-1)]-values[below])
}

func median(samples []sample, value func(sample) float64) float64 {
	return quantile(samples, 0.5, value)
}

// multiple is the median, over the rounds, of one column's figure over another's.
// A round in which the cores moved between the two counts only if all are so, and
// the multiple then has a question mark.
func (r rowResult) multiple(column, of string) string {
	var like, unlike []sample
	for i := range min(len(r[column]), len(r[of])) {
		a, b := r[column][i], r[of][i]
		ratio := sample{Rate: figure(a) / figure(b)}
		if max(a.apart, b.apart) > 1.5*min(a.apart, b.apart) {
			unlike = append(unlike, ratio)
		} else {
			like = append(like, ratio)
		}
	}
	// Rounding down keeps a multiple from looking like one that it did not reach.
	format := func(ratios []sample) string {
		return fmt.Sprintf("%.2f", math.Floor(100*median(ratios, figure)+1e-9)/100)
	}
	switch {
	case len(like) > 0:
		return format(like)
	case len(unlike) > 0:
		return format(unlike) + "?"
	}
	return ""
}

// cell is a column's figure, or its multiple of another's, and its calls for an operation.
func (r rowResult) cell(c contender) string {
	samples := r[c.name]
	if len(samples) == 0 {
		return "failed"
	}
	text := formatNumber(median(samples, figure))
	if c.of != "" {
		text = r.multiple(c.name, c.of)
	}
	if rpcs := median(samples, func(s sample) float64 { return s.RPCs }); rpcs > 0 {
		text += fmt.Sprintf(" (%s)", formatNumber(rpcs))
	}
	return text
}

func (o *options) printGroup(w io.Writer, g group, results []rowResult) {
	fmt.Fprintf(w, "%s\n\n", o.caption(g, results))
	printTable(w, g, results, g.columns, rowResult.cell, func(c contender) string {
		if c.of != "" {
			return c.name + ", of " + c.of
		}
		return c.name
	})
	if o.base != "" {
		fmt.Fprintf(w, "As multiples of commit %s, in the same run:\n\n", o.base)
		ours := slices.DeleteFunc(slices.Clone(g.columns), func(c contender) bool { return c.foreign })
		cell := func(r rowResult, c contender) string {
			return r.multiple(c.name, atBase(cmp.Or(c.insteadOfBase, c.name)))
		}
		printTable(w, g, results, ours, cell, func(c contender) string {
			if c.insteadOfBase != "" {
				return c.name + ", of its " + c.insteadOfBase
			}
			return c.name
		})
	}
	if o.details && !g.columns[0].countInstructions {
		printDetails(w, g, results)
	}
}

// caption says what a table's numbers are, and how they were taken.
func (o *options) caption(g group, results []rowResult) string {
	if g.columns[0].countInstructions {
		return fmt.Sprintf("Group `%s`: instructions in user space, over both ends.", g.name)
	}
	var all []sample
	for _, r := range results {
		for _, samples := range r {
			all = append(all, samples...)
		}
	}
	text := fmt.Sprintf("Group `%s`: calls a second", g.name)
	if g.columns[0].needsTree {
		text = fmt.Sprintf("Group `%s`: operations a second, with the RPCs for each in brackets", g.name)
	}
	if !g.once {
		text += fmt.Sprintf(", as medians of %d × %v", o.rounds, o.duration)
	}
	apart := func(q float64) float64 { return quantile(all, q, func(s sample) float64 { return s.apart }) }
	if apart(1) == 0 {
		return text + "."
	}
	return text + fmt.Sprintf(". A round trip between the cores took %.0f to %.0f ns, with a median of %.0f.", apart(0), apart(1), apart(0.5))
}

func printTable(w io.Writer, g group, results []rowResult, columns []contender, cell func(rowResult, contender) string, heading func(contender) string) {
	headings := []string{"Case"}
	for _, c := range columns {
		headings = append(headings, heading(c))
	}
	printHeader(w, 1, headings...)
	for i, row := range g.rows {
		cells := []string{row.name}
		for _, c := range columns {
			cells = append(cells, cell(results[i], c))
		}
		printRow(w, cells...)
	}
	fmt.Fprintln(w)
}

func printDetails(w io.Writer, g group, results []rowResult) {
	printHeader(w, 2, "Case", "Column", "Rate", "Spread", "p50, µs", "p99, µs", "CPU for each, µs", "Server, MiB", "Cores apart, ns")
	for i, row := range g.rows {
		for _, c := range g.columns {
			for _, name := range []string{c.name, atBase(c.name)} {
				if samples := results[i][name]; len(samples) > 0 {
					printRow(w, append([]string{row.name, name}, details(samples)...)...)
				}
			}
		}
	}
	fmt.Fprintln(w)
}

func details(samples []sample) []string {
	rate := median(samples, figure)
	spread := (quantile(samples, 0.75, figure) - quantile(samples, 0.25, figure)) / 2 / rate
	cells := []string{formatNumber(rate), fmt.Sprintf("±%.0f%%", 100*spread)}
	for _, value := range []func(sample) float64{
		func(s sample) float64 { return s.Latency.P50 },
		func(s sample) float64 { return s.Latency.P99 },
		func(s sample) float64 { return s.cpu },
		func(s sample) float64 { return s.serverMemory },
		func(s sample) float64 { return s.apart },
	} {
		cells = append(cells, formatNumber(median(samples, value)))
	}
	return cells
}

func printHeader(w io.Writer, textColumns int, names ...string) {
	printRow(w, names...)
	fmt.Fprintf(w, "|%s%s\n", strings.Repeat("---|", textColumns), strings.Repeat("--:|", len(names)-textColumns))
}

func printRow(w io.Writer, cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }

// formatNumber gives three significant digits, with commas between thousands. Zero
// stands for a figure that was not taken.
func formatNumber(x float64) string {
	if x == 0 {
		return ""
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'e', 2, 64), 64)
	s := strconv.FormatFloat(rounded, 'f', -1, 64)
	for i := len(s) - 3; i > 0 && rounded >= 1000; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

func formatSize(n int) string {
	if n >= mib {
		return fmt.Sprint(n/mib, " MiB")
	}
	return fmt.Sprint(n/kib, " KiB")
}
