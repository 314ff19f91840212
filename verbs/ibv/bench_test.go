//go:build ibv && cgo && linux

package ibv_test

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/testkit/standin"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// ucxCosts has what UCX assumes that a registration takes.
var ucxCosts = standin.Costs{Reg: 16 * time.Microsecond, RegPicosPerByte: 60, HeadersOnly: true}

// BenchmarkStandIn measures what calls cost the host of a ConnectX whose requests take
// no time. Each figure covers both ends. It says nothing of a card's own speed.
//
//	go test -tags ibv -run NONE -bench StandIn ./verbs/ibv
func BenchmarkStandIn(b *testing.B) {
	if standin.Driver() == "" {
		option := func(name string) string { return "-" + name + "=" + flag.Lookup(name).Value.String() }
		cmd := standin.Build(b).Command("mlx5", "NONE", "-test.v=false", option("test.bench"), option("test.benchtime"), option("test.count"))
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		must(b, cmd.Run())
		b.SkipNow() // The other process has reported.
	}
	for _, mode := range []string{"windows", "per-call"} {
		cfg := ibv.Config{NoWindows: mode == "per-call"}
		for _, memory := range []string{"alloc", "plain"} {
			for _, size := range []int{4 << 10, 64 << 10, 1 << 20} {
				b.Run(fmt.Sprintf("read/%s/%s/%dKiB", mode, memory, size>>10), func(b *testing.B) {
					benchmarkReads(b, cfg, memory == "alloc", load.Config{Size: size, Depth: 32, Async: true})
				})
			}
		}
		for _, caller := range []string{"async", "blocking"} {
			for _, wait := range []string{"polling", "sleeping"} {
				cfg := ibv.Config{NoWindows: cfg.NoWindows, NoPolling: wait == "sleeping"}
				b.Run(fmt.Sprintf("depth1/%s/%s/%s", mode, caller, wait), func(b *testing.B) {
					benchmarkReads(b, cfg, true, load.Config{Size: 4 << 10, Async: caller == "async"})
				})
			}
		}
		b.Run("1000conns/"+mode, func(b *testing.B) { benchmarkConnections(b, cfg) })
	}
}

// measure times run, which makes b.N calls, and reports what the card saw of each.
func measure(b *testing.B, run func()) {
	before, cgoCalls := standin.Count(), runtime.NumCgoCall()
	b.ResetTimer()
	run()
	b.StopTimer()
	after := standin.Count()
	for unit, n := range map[string]int64{
		"regs/op": after.Regs - before.Regs, "doorbells/op": after.Doorbells - before.Doorbells,
		"cqes/op": after.Completions - before.Completions, "irqs/op": after.Interrupts - before.Interrupts,
		"cgo/op": runtime.NumCgoCall() - cgoCalls,
	} {
		b.ReportMetric(float64(n)/float64(b.N), unit)
	}
	b.ReportMetric(float64(after.PeakBytes>>20), "pinned-MiB")
}

// benchmarkReads has a server whose data is registered already, so that the client's memory decides.
func benchmarkReads(b *testing.B, cfg ibv.Config, alloc bool, calls load.Config) {
	r := newRig(b, cfg, &testprog.Handler{})
	data := testprog.Pattern(1 << 20)
	must(b, ibv.Register(data))
	defer ibv.Unregister(data)
	standin.Charge(b, ucxCosts)
	c := r.dial(b, linuxInline)
	defer c.Close()
	if calls.Procedure = testprog.Source; alloc {
		calls.Memory = r.provider
	}
	run := func(n int) {
		calls.Count = int64(n)
		_, err := load.Run(b.Context(), c, calls)
		must(b, err)
	}
	run(256)
	measure(b, func() { run(b.N) })
}

// benchmarkConnections has one blocking NULL call in flight on each connection.
func benchmarkConnections(b *testing.B, cfg ibv.Config) {
	r := newRig(b, cfg, &testprog.Handler{})
	standin.Charge(b, ucxCosts)
	clients := make([]*xprt.Client, 1000)
	for i := range clients {
		clients[i] = r.dial(b, 0)
	}
	run := func(n int) {
		var made atomic.Int64
		var group sync.WaitGroup
		for _, c := range clients {
			group.Go(func() {
				for call := testprog.NewCall(testprog.Null, 0); made.Add(1) <= int64(n); {
					if err := roundTrip(b.Context(), c, call); err != nil {
						b.Error(err)
						return
					}
				}
			})
		}
		group.Wait()
	}
	run(64 * len(clients))
	measure(b, func() { run(b.N) })
}
