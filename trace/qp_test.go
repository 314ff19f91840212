package trace_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

// A wrapping provider wraps the queue pairs that it dials.
type wrapping struct {
	verbs.Provider
	cfg trace.Config
}

func (p wrapping) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := p.Provider.Resolve(ctx, addr, cfg)
	if err != nil {
		return nil, err
	}
	return trace.Wrap(ctx, qp, p.cfg), nil
}

func TestWrappedQueuePairKeepsTheContract(t *testing.T) {
	recorder := trace.NewRecorder(nil)
	verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
		p := memlink.New()
		return verbstest.Network{Client: wrapping{p, trace.Config{Recorder: recorder}}, Server: p, Addr: "127.0.0.1:0"}
	}, nil)
	if len(recorder.Snapshot()) == 0 {
		t.Error("nothing was recorded")
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// connect returns a wrapped queue pair whose peer does nothing.
func connect(t *testing.T, cfg trace.Config) *trace.QP {
	ctx, network := t.Context(), memlink.New()
	l, err := network.Listen(ctx, "server:1")
	must(t, err)
	defer l.Close()
	inner, err := network.Resolve(ctx, "server:1", verbs.QPConfig{})
	must(t, err)
	qp, connected := trace.Wrap(ctx, inner, cfg), make(chan error)
	go func() { connected <- qp.Connect(ctx, verbs.ConnParam{}) }()
	req, err := l.Accept(ctx)
	must(t, err)
	peer, err := req.Open(verbs.QPConfig{})
	must(t, err)
	t.Cleanup(func() { qp.Close(); peer.Close() })
	must(t, peer.Connect(ctx, verbs.ConnParam{}))
	must(t, <-connected)
	return qp
}

// cycle returns a function that registers an MR silently and invalidates it.
func cycle(t *testing.T, qp verbs.QP) func() {
	mr, err := qp.AllocMR()
	must(t, err)
	buf, done, cid := make([]byte, 100), make(chan struct{}, 1), verbs.CID{Queue: qp.Info().SendCQ, Completion: mr.ID()}
	inv := &verbs.SendWR{Op: verbs.OpLocalInv, MR: mr, CID: cid, Flags: verbs.Signaled, Done: func(*verbs.WC) { done <- struct{}{} }}
	reg := &verbs.SendWR{Op: verbs.OpRegMR, MR: mr, CID: cid, Next: inv}
	return func() {
		_, err := mr.Map(buf, verbs.RemoteRead)
		must(t, err)
		_, err = qp.PostSend(reg)
		must(t, err)
		<-done
	}
}

func TestAllThreeGetTheSameRequests(t *testing.T) {
	var hooked, recorded []trace.Completion
	recorder, spans := trace.NewRecorder(nil), tracetest.NewSpanRecorder()
	qp := connect(t, trace.Config{
		Recorder:       recorder,
		Hook:           func(_ context.Context, r *trace.Record) { hooked = append(hooked, r.Completions...) },
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)),
	})
	_, err := qp.PostRecv(&verbs.RecvWR{})
	must(t, err)
	cycle(t, qp)()
	must(t, qp.Close())

	for _, r := range recorder.Snapshot() {
		recorded = append(recorded, r.Completions...)
	}
	var names []string
	for _, s := range spans.Ended() {
		names = append(names, s.Name())
	}
	if want := []string{"post_fastreg", "wc_li_done", "wc_receive", "rpcrdma.connection"}; !slices.Equal(names, want) || !slices.Equal(hooked, recorded) {
		t.Fatalf("spans %q, hooked %v, recorded %v", names, hooked, recorded)
	}
	reg, inv, receive := hooked[0], hooked[1], hooked[2]
	if reg.CID != inv.CID || reg.RKey == 0 || reg.RKey != inv.RKey || reg.Bytes != 100 || inv.Completed < inv.Posted || receive.Status != verbs.StatusFlushed {
		t.Errorf("got %+v", hooked)
	}
}

func TestRecordingAllocatesNothing(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector allocates")
	}
	if n := testing.AllocsPerRun(500, cycle(t, connect(t, trace.Config{Recorder: trace.NewRecorder(nil)}))); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestHookThatBlocksAndPanics(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const cycles = 8300 // of two requests, which is more than the queue holds
		letGo := make(chan struct{})
		qp := connect(t, trace.Config{Hook: func(context.Context, *trace.Record) { <-letGo; panic("planted") }})
		once := cycle(t, qp)
		for range cycles {
			once()
		}
		must(t, qp.Close())
		if qp.Dropped() == 0 {
			t.Error("nothing was dropped")
		}
		close(letGo)
		synctest.Wait()
		if n := qp.Dropped(); n != 2*cycles {
			t.Errorf("%d of %d were counted as lost", n, 2*cycles)
		}
	})
}

func TestLosslessPostsWaitForTheHook(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const cycles = 8300
		hooked := 0
		qp := connect(t, trace.Config{Lossless: true, Hook: func(context.Context, *trace.Record) { time.Sleep(time.Millisecond); hooked++ }})
		once := cycle(t, qp)
		for range cycles {
			once()
		}
		must(t, qp.Close())
		if hooked != 2*cycles || qp.Dropped() != 0 {
			t.Errorf("the hook had %d requests, and %d were dropped", hooked, qp.Dropped())
		}
	})
}
