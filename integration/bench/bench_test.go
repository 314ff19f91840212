//go:build linux

package main

import (
	"bytes"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/collector/pdata/pmetric"
)

func TestGroups(t *testing.T) {
	readme, err := os.ReadFile("README.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, g := range groups(false) {
		if !strings.Contains(string(readme), "| `"+g.name+"` |") {
			t.Errorf("the README lacks the group %s", g.name)
		}
		names := []string{""}
		for _, c := range g.columns {
			if slices.Contains(names, c.name) || !slices.Contains(names, c.of) || !slices.Contains(names, c.insteadOfBase) {
				t.Errorf("%s: %q comes twice, or before the column that it needs", g.name, c.name)
			}
			names = append(names, c.name)
		}
	}
}

func TestMultiplesCompareLikeWithLike(t *testing.T) {
	const near, far = 65, 400
	r := rowResult{
		"ours":   {{Rate: 1999, apart: near}, {Rate: 9000, apart: near}, {Rate: 8000, apart: near}},
		"theirs": {{Rate: 1000, apart: near}, {Rate: 1000, apart: far}, {Rate: 1000, apart: far}},
		"moved":  {{Rate: 1999, apart: far}},
	}
	for of, want := range map[string]string{"theirs": "1.99", "moved": "1.00?", "failed": ""} {
		if got := r.multiple("ours", of); got != want {
			t.Errorf("of %s: %q, want %q", of, got, want)
		}
	}
}

func TestTables(t *testing.T) {
	g := client().narrow(regexp.MustCompile("walk"), regexp.MustCompile("xprt/nfs$"))
	g.columns = append(g.columns, tcp)
	result := rowResult{
		"libnfs":           {{Rate: 3000, RPCs: 87, apart: 60}, {Rate: 1000, RPCs: 87, apart: 70}},
		"xprt/nfs":         {{Rate: 6000, RPCs: 18, apart: 60}, {Rate: 2000, RPCs: 18, apart: 70}},
		atBase("xprt/nfs"): {{Rate: 1500, apart: 60}, {Rate: 500, apart: 70}},
	}
	var out strings.Builder
	(&options{base: "v1", rounds: 2, duration: time.Second}).printGroup(&out, g, []rowResult{result})
	for _, want := range []string{
		"medians of 2 × 1s. A round trip between the cores took 60 to 70 ns",
		"| Case | libnfs | xprt/nfs, of libnfs | TCP |",
		"| A walk of 512 files | 2,000 (87) | 2.00 (18) | failed |",
		"| A walk of 512 files | 4.00 |  |",
	} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("no %q in:\n%s", want, &out)
		}
	}
}

func TestBadOptions(t *testing.T) {
	for args, want := range map[string]string{
		"-groups nothing": "there are transport, ",
		"-rows nothing":   "match nothing",
		"-rounds 0":       "-rounds",
		"transport":       "unexpected argument",
	} {
		if _, err := parseOptions(strings.Fields(args)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", args, err)
		}
	}
	if _, err := newRig("--no-such-commit"); err == nil || !strings.Contains(err.Error(), "names no commit") {
		t.Errorf("a bad -base: %v", err)
	}
}

func TestARun(t *testing.T) {
	if testing.Short() {
		t.Skip("it builds rpcping and the peer")
	}
	o, err := parseOptions([]string{"-rounds", "1", "-duration", "500ms", "-rows", "read 4 KiB", "-columns", "async|TCP"})
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := o.run(t.Context(), &out); err != nil || !regexp.MustCompile(`depth 32 \| [\d,.]+ \| [\d,.]+ \|\n`).MatchString(out.String()) {
		t.Errorf("%v:\n%s", err, &out)
	}
}

func TestDroppedTelemetryFailsARun(t *testing.T) {
	for _, dropped := range []int64{0, 1} {
		metrics := pmetric.NewMetrics()
		m := metrics.ResourceMetrics().AppendEmpty().ScopeMetrics().AppendEmpty().Metrics().AppendEmpty()
		m.SetName("rpcrdma.telemetry.dropped")
		m.SetEmptySum().DataPoints().AppendEmpty().SetIntValue(dropped)
		body, err := new(pmetric.ProtoMarshaler).MarshalMetrics(metrics)
		if err != nil {
			t.Fatal(err)
		}
		r := startReceiver()
		r.ServeHTTP(nil, httptest.NewRequest("POST", "/v1/metrics", bytes.NewReader(body)))
		if err := r.close(); (err != nil) != (dropped > 0) {
			t.Errorf("with %d dropped: %v", dropped, err)
		}
	}
}
