package cli

import (
	"bytes"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/terminal"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/histogram"
	"github.com/xprtrdma/xprtrdma/internal/testkit/parsetest"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
)

func TestParseProgram(t *testing.T) {
	parsetest.Check(t, ParseProgram, map[string]uint32{
		"nfs": 100003, "NFS": 100003, "mountd": 100005, "test": 0x20004990, "100003": 100003, "0x20004990": 0x20004990, "0100": 100, "4294967295": 1<<32 - 1,
	}, "", "nsf", "-1", "4294967296", "0x")
}

func TestFabricFlags(t *testing.T) {
	e := new(Env)
	fs := newFlagSet()
	e.declareFlags(fs, &Command{Role: Listens})
	if err := fs.Parse(strings.Fields("--traffic-class 104 --mtu 1024 --ack-timeout 1s --segment-size 1k --no-gso")); err != nil {
		t.Fatal(err)
	}
	for _, f := range fs.after {
		f()
	}
	if want := (provider.Config{TrafficClass: 104, MTU: 1024, ACKTimeout: time.Second, SegmentSize: 1024, NoGSO: true}); e.ProviderConfig != want {
		t.Errorf("got %+v, want %+v", e.ProviderConfig, want)
	}
}

func TestHistogram(t *testing.T) {
	var h histogram.Histogram
	for _, d := range []time.Duration{7, 7, 7, 30} {
		h.Add(d * time.Microsecond)
	}
	var screen bytes.Buffer
	e := &Env{Stdout: terminal.New(&screen)}
	if e.PrintHistogram(&h); screen.Len() > 0 {
		t.Errorf("in a pipe it printed %q", &screen)
	}
	e.Stdout.Live = true
	e.PrintHistogram(&h)
	want := "< 10µs 3 75.0% " + strings.Repeat("█", 40) + " < 20µs 0 0.0% < 50µs 1 25.0% " + strings.Repeat("█", 14)
	if got := strings.Join(strings.Fields(screen.String()), " "); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestParseSize(t *testing.T) {
	parsetest.Check(t, units.ParseSize, map[string]int{
		"0": 0, "65536": 65536, "65,536": 65536, "64k": 65536, "64K": 65536, "64KB": 65536, "64KiB": 65536, "64 KiB": 65536, " 64ki ": 65536,
		"010": 10, "010k": 10240, "100 B": 100, "1.5M": 3 << 19, ".5k": 512, "1.k": 1024, "1g": 1 << 30, "99999999999999999999T": math.MaxInt,
	}, "", "k", "1.5", "0.3k", "-1k", "1e3", "0x10", "64kk", "64 K B", "1,5k", "1/2k", "NaN")
}

func TestParseDuration(t *testing.T) {
	parsetest.Check(t, units.ParseDuration, map[string]time.Duration{
		"0": 0, "0.2": 200 * time.Millisecond, ".5": 500 * time.Millisecond, "200ms": 200 * time.Millisecond, "200 ms": 200 * time.Millisecond,
		"5": 5 * time.Second, "2min": 2 * time.Minute, "1m30s": 90 * time.Second, "10us": 10 * time.Microsecond, "10µs": 10 * time.Microsecond,
	}, "", "fast", "1e3", "Inf", "1,5", "99999999999999999999")
}
