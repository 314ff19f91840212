package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestPlan(t *testing.T) {
	readme, err := os.ReadFile("README.md")
	if err != nil {
		t.Fatal(err)
	}
	keys := map[string]bool{}
	for _, g := range groups() {
		if !strings.Contains(string(readme), "`"+g.name+"`") {
			t.Errorf("the README lacks the group %s", g.name)
		}
		for _, r := range g.rows {
			names := []string{""}
			for _, c := range r.cells {
				if slices.Contains(names, c.name) || !slices.Contains(names, c.base) || keys[g.key(r)] {
					t.Errorf("%s: %q comes twice, or before its base %q", g.key(r), c.name, c.base)
				}
				names = append(names, c.name)
			}
			keys[g.key(r)] = true
		}
	}
}

func TestReport(t *testing.T) {
	g := groups()[0].narrow(regexp.MustCompile("read 1 MiB"), regexp.MustCompile("iwarp"))
	result := newRowResult(time.Second)
	for name, rates := range map[string][]float64{tcp.name: {3000, 1000, 2000}, blocking.name: {1799}, async.name: {2000, 2100}} {
		for _, rate := range rates {
			result.Samples[name] = append(result.Samples[name], sample{Rate: rate, CPU: 1234.5})
		}
	}
	result.Failures[async.name] = 1
	var out strings.Builder
	printReport(&out, []group{g}, results{g.key(g.rows[0]): result})
	for _, want := range []string{
		"| read 1 MiB, depth 4 | 2,000 | **0.89** (0.9, missed) | 1.02 (1) (**failed** in 1 of 3 rounds) |",
		"| read 1 MiB, depth 4 | tcp | 2,000 | ±25% | 2,000 |  |  | 0 | 0 | 1,230 |",
	} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("no line %q in:\n%s", want, &out)
		}
	}
}

func TestARunInPieces(t *testing.T) {
	o := &options{rounds: 1, duration: 500 * time.Millisecond, out: t.TempDir()}
	for _, g := range []group{depthSweep(), sizeSweep()} {
		o.groups = []group{g.narrow(regexp.MustCompile(`null, depth 4$|read 64 KiB`), regexp.MustCompile("iwarp, async"))}
		if err := o.run(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	saved, err := loadResults(filepath.Join(o.out, "results.json"))
	if err != nil || len(saved) != 2 {
		t.Fatalf("%d rows were saved: %v", len(saved), err)
	}
	for key, result := range saved {
		if share, ok := result.share(async.against(tcp, 0)); !ok || share <= 0 {
			t.Errorf("%s: %+v", key, result)
		}
	}
	for _, name := range []string{"latency.svg", "throughput.svg"} {
		svg, err := os.ReadFile(filepath.Join(o.out, name))
		if err != nil || xml.Unmarshal(svg, new(struct{})) != nil || !strings.Contains(string(svg), "<circle") || strings.Contains(string(svg), "NaN") {
			t.Errorf("%s: %v\n%s", name, err, svg)
		}
	}
}
