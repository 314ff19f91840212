//go:build ibv && cgo && linux

package ibv_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"runtime"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/testkit/standin"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// These tests count what whole RPCs cost on a stand-in, over both ends.

const (
	maxCopy = 128 << 10

	// linuxInline is the inline size that a Linux peer agrees to.
	linuxInline = 4096
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A rig is a server on the stand-in.
type rig struct {
	provider *ibv.Provider
	addr     string
	windows  bool
}

func newRig(t testing.TB, cfg ibv.Config, h xprt.Handler) *rig {
	if standin.Driver() == "" {
		t.Skip("this runs on a stand-in")
	}
	r := &rig{provider: ibv.New(&cfg), windows: standin.HasWindows() && !cfg.NoWindows}
	l, err := xprt.Listen(t.Context(), r.provider, standin.Addr+":0")
	must(t, err)
	r.addr = l.Info().LocalAddr.String()
	server, served := &xprt.Server{Handler: h, MaxConns: 2000}, make(chan error)
	go func() { served <- server.Serve(l) }()
	t.Cleanup(func() {
		server.Close()
		<-served
	})
	return r
}

// eachRig runs f in each registration mode that the stand-in has.
func eachRig(t *testing.T, h xprt.Handler, f func(*testing.T, *rig)) {
	t.Run("per-call", func(t *testing.T) { f(t, newRig(t, ibv.Config{NoWindows: true}, h)) })
	if standin.HasWindows() {
		t.Run("windows", func(t *testing.T) { f(t, newRig(t, ibv.Config{}, h)) })
	}
}

// dial returns a client that has only one connection in its life.
func (r *rig) dial(t testing.TB, inline int) *xprt.Client {
	c, err := xprt.Dial(t.Context(), r.provider, r.addr, &xprt.Config{InlineSize: inline, Reconnects: xprt.ReconnectNever})
	must(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// roundTrip makes a call, and checks its result.
func roundTrip(ctx context.Context, c xprt.RoundTripper, call *testprog.Call) error {
	reply, err := c.RoundTrip(ctx, call.Prepare(c.NextXID()))
	if err != nil {
		return err
	}
	defer reply.Release()
	return call.Check(reply)
}

func verified(procedure uint32, size int) *testprog.Call {
	call := testprog.NewCall(procedure, size)
	call.Verify = true
	return call
}

// wantNoRegistrations allows for the few that come of a pool's growth.
func wantNoRegistrations(t *testing.T, what string, run func(calls int64) error) {
	t.Helper()
	const calls = 50
	must(t, run(calls))
	before := standin.Count().Regs
	must(t, run(calls))
	if n := standin.Count().Regs - before; n > calls/5 && !race.Enabled { // under which no buffer is reused
		t.Errorf("%s: %d calls took %d registrations", what, calls, n)
	}
}

func TestSmallChunksRegisterNothing(t *testing.T) {
	eachRig(t, &testprog.Handler{}, func(t *testing.T, r *rig) {
		c := r.dial(t, linuxInline)
		for _, cfg := range []load.Config{
			{Procedure: testprog.Echo, Size: 4096},
			{Procedure: testprog.Echo, Size: maxCopy},
			{Procedure: testprog.Echo, Size: 50_001, Memory: r.provider},
			{Procedure: testprog.Source, Size: maxCopy, Memory: r.provider},
			{Procedure: testprog.Long, Size: 100_001},
		} {
			wantNoRegistrations(t, fmt.Sprintf("%+v", cfg), func(calls int64) error {
				cfg.Count, cfg.Verify = calls, true
				_, err := load.Run(t.Context(), c, cfg)
				return err
			})
		}
	})
}

// echoBinding knows the test program's ECHO, with no credential.
type echoBinding struct{}

func (echoBinding) Call(call []byte, payloads []xprt.Payload, plan *xprt.Plan) error {
	const args = 40
	if len(call) > args {
		plan.MaxReply, plan.Sinks = 64, append(plan.Sinks, int(binary.BigEndian.Uint32(call[args:])))
		if len(payloads) == 0 {
			plan.Items = append(plan.Items, args)
		}
	}
	return nil
}

func (echoBinding) Reply(_, reply []byte, _ [][]byte, items []int) ([]int, error) {
	const result = 24
	if len(reply) > result {
		items = append(items, result)
	}
	return items, nil
}

func serveTCP(t *testing.T, h xprt.Handler) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	server, served := &stream.Server{Handler: h}, make(chan error)
	go func() { served <- server.Serve(l) }()
	t.Cleanup(func() {
		server.Close()
		<-served
	})
	return l.Addr().String()
}

// A call goes from TCP to RDMA and back to TCP, through both halves of the bridge.
func TestBridgeRegistersNothing(t *testing.T) {
	if !standin.HasWindows() {
		t.Skip("this runs on a stand-in with windows")
	}
	toTCP := &stream.ToTCP{Addr: serveTCP(t, &testprog.Handler{}), Binding: echoBinding{}}
	t.Cleanup(func() { toTCP.Close() })
	r := newRig(t, ibv.Config{}, toTCP)
	toRDMA := &stream.ToRDMA{Provider: r.provider, Addr: r.addr, Binding: echoBinding{}}
	t.Cleanup(func() { toRDMA.Close() })
	c, err := xprt.DialTCP(t.Context(), nil, serveTCP(t, toRDMA), nil)
	must(t, err)
	defer c.Close()
	for _, size := range []int{50_000, 1 << 20} {
		call := verified(testprog.Echo, size)
		wantNoRegistrations(t, fmt.Sprint(size, " bytes"), func(calls int64) (err error) {
			for ; calls > 0 && err == nil; calls-- {
				err = roundTrip(t.Context(), c, call)
			}
			return err
		})
	}
}

// A gate holds each call of ECHO until it is opened.
type gate struct {
	testprog      testprog.Handler
	arrived, open chan struct{}
}

func (g *gate) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	if len(req.Payloads) > 0 {
		g.arrived <- struct{}{}
		<-g.open
	}
	g.testprog.ServeRPC(ctx, req, resp)
}

// cancel makes a call, and cancels it once it is held.
func (g *gate) cancel(t *testing.T, c *xprt.Client, call *testprog.Call) {
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-g.arrived
		cancel()
	}()
	if err := roundTrip(ctx, c, call); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

func TestCancelSparesTheConnection(t *testing.T) {
	g := &gate{arrived: make(chan struct{}), open: make(chan struct{})}
	eachRig(t, g, func(t *testing.T, r *rig) {
		c := r.dial(t, linuxInline)
		must(t, roundTrip(t.Context(), c, verified(testprog.Null, 0))) // which brings the credits
		for range 5 {
			call := verified(testprog.Echo, maxCopy)
			g.cancel(t, c, call)
			sink := bytes.Clone(call.Sinks[0])
			g.open <- struct{}{} // The server now writes to the key of a call that has returned.
			for range 20 {
				must(t, roundTrip(t.Context(), c, verified(testprog.Source, maxCopy)))
			}
			if !bytes.Equal(call.Sinks[0], sink) {
				t.Fatal("the sink of a cancelled call has changed")
			}
		}
	})
}

// A large chunk is not copied, so its key must be dead when the call returns.
func TestCancelEndsALargeKey(t *testing.T) {
	g := &gate{arrived: make(chan struct{}), open: make(chan struct{})}
	eachRig(t, g, func(t *testing.T, r *rig) {
		c, call := r.dial(t, linuxInline), verified(testprog.Echo, 2*maxCopy)
		must(t, roundTrip(t.Context(), c, verified(testprog.Null, 0)))
		g.cancel(t, c, call)
		sink := bytes.Clone(call.Sinks[0])
		g.open <- struct{}{}
		for roundTrip(t.Context(), c, verified(testprog.Null, 0)) == nil { // until the late Write has been refused
		}
		if !bytes.Equal(call.Sinks[0], sink) {
			t.Error("the sink of a cancelled call has changed")
		}
	})
}

// Both ends share the usual limit, and the calls in flight want several times as much.
func TestAnyCallsUnder8MiB(t *testing.T) {
	if d := standin.Driver(); d != "mlx5" && d != "irdma" {
		t.Skip("this runs on one stand-in with windows, and one for iWARP")
	}
	for _, hidden := range []bool{false, true} {
		t.Run(fmt.Sprint("hidden=", hidden), func(t *testing.T) { testUnder8MiB(t, hidden) })
	}
}

func testUnder8MiB(t *testing.T, hidden bool) {
	eachRig(t, &testprog.Handler{}, func(t *testing.T, r *rig) {
		ibv.LimitMemlock(t, 8<<20, hidden)
		c := r.dial(t, linuxInline)
		for range 20 {
			must(t, roundTrip(t.Context(), c, verified(testprog.Source, 1<<20)))
		}
		var group sync.WaitGroup
		for caller := range uint64(24) {
			group.Go(func() {
				random := rand.New(rand.NewPCG(caller, 1))
				for range 6 {
					procedure := []uint32{testprog.Echo, testprog.Sink, testprog.Source, testprog.Long}[random.IntN(4)]
					size := []int{100, 5000, maxCopy, 300_001, 1 << 20}[random.IntN(5)]
					if err := roundTrip(t.Context(), c, verified(procedure, size)); err != nil {
						t.Errorf("procedure %d with %d bytes: %v", procedure, size, err)
						return
					}
				}
			})
		}
		group.Wait()
		for _, cfg := range []load.Config{{Size: 1 << 20}, {Size: 1 << 20, Memory: r.provider}, {Size: maxCopy}} {
			cfg.Procedure, cfg.Depth, cfg.Count, cfg.Async = testprog.Echo, 40, 80, true
			_, err := load.Run(t.Context(), c, cfg)
			must(t, err)
		}
	})
}

func heapInUse() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc + m.StackInuse)
}

func TestThousandConnections(t *testing.T) {
	if standin.Driver() != "mlx5" || testing.Short() || race.Enabled {
		t.Skip("this runs on one stand-in, and takes much memory")
	}
	eachRig(t, &testprog.Handler{}, func(t *testing.T, r *rig) {
		before := heapInUse()
		clients := make([]*xprt.Client, 1000)
		for i := range clients {
			clients[i] = r.dial(t, 0)
		}
		idle, heap := standin.Count(), heapInUse()-before
		t.Logf("idle: %d MiB in MRs, %d in queues and %d in Go's heap; %d CQs", idle.MRBytes>>20, idle.QueueBytes>>20, heap>>20, idle.CQs)
		if total := idle.MRBytes + idle.QueueBytes + heap; total >= 500<<20 {
			t.Errorf("idle connections take %d MiB", total>>20)
		}
		var group sync.WaitGroup
		for _, c := range clients {
			group.Go(func() {
				call := testprog.NewCall(testprog.Sink, 64<<10)
				for range 10 {
					if err := roundTrip(t.Context(), c, call); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		group.Wait()
		busy := standin.Count()
		if t.Logf("busy: %d MRs of %d MiB", busy.MRs, busy.MRBytes>>20); busy.MRs >= 5000 {
			t.Errorf("busy connections have %d MRs", busy.MRs)
		}
	})
}
