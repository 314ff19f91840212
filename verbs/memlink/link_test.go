package memlink_test

import (
	"context"
	"errors"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func connect(t testing.TB, p *memlink.Provider, l verbs.Listener, addr string, param verbs.ConnParam) (client, server verbs.QP) {
	ctx := t.Context()
	client = must(p.Resolve(ctx, addr, verbs.QPConfig{}))
	result := make(chan error)
	go func() { result <- client.Connect(ctx, param) }()
	server = must(must(l.Accept(ctx)).Open(verbs.QPConfig{}))
	t.Cleanup(func() { client.Close(); server.Close() })
	if err := errors.Join(server.Connect(ctx, param), <-result); err != nil {
		t.Fatal(err)
	}
	return client, server
}

func pair(t testing.TB, param verbs.ConnParam) (client, server verbs.QP) {
	p := memlink.New()
	return connect(t, p, must(p.Listen(t.Context(), ":1")), "127.0.0.1:1", param)
}

func TestAddresses(t *testing.T) {
	p, ctx := memlink.New(), t.Context()
	named, wild := must(p.Listen(ctx, "nfs1:20049")), must(p.Listen(ctx, "[::]:7"))
	connect(t, p, named, "nfs1:20049", verbs.ConnParam{})
	connect(t, p, named, named.Info().LocalAddr.String(), verbs.ConnParam{})
	connect(t, p, wild, "nfs1:7", verbs.ConnParam{})
	connect(t, p, wild, wild.Info().LocalAddr.String(), verbs.ConnParam{})
	for _, addr := range []string{":20049", "localhost:7"} {
		if _, err := p.Listen(ctx, addr); !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("Listen on %s: %v", addr, err)
		}
	}
	for network, addr := range map[*memlink.Provider]string{p: "nfs2:20049", memlink.New(): "nfs1:20049"} {
		if err := must(network.Resolve(ctx, addr, verbs.QPConfig{})).Connect(ctx, verbs.ConnParam{}); !errors.Is(err, verbs.ErrRefused) {
			t.Errorf("connecting to %s: %v", addr, err)
		}
	}
}

func TestTimeInABubble(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		client, server := pair(t, verbs.ConnParam{RNRRetry: 3})
		status := make(chan verbs.Status, 1)
		wr := &verbs.SendWR{Flags: verbs.Signaled, Done: func(wc *verbs.WC) { status <- wc.Status }}
		must(client.PostSend(wr))
		time.Sleep(299 * time.Millisecond)
		must(server.PostRecv(new(verbs.RecvWR)))
		if s := <-status; s != verbs.StatusSuccess {
			t.Errorf("with a Receive just in time, the Send ended with %v", s)
		}
		start := time.Now()
		must(client.PostSend(wr))
		if s := <-status; s != verbs.StatusRNRRetryExceeded || time.Since(start) != 300*time.Millisecond {
			t.Errorf("with no Receive, the Send ended with %v after %v", s, time.Since(start))
		}

		p, ctx := memlink.New(), context.Background()
		must(p.Listen(ctx, ":1"))
		if err := must(p.Resolve(ctx, ":1", verbs.QPConfig{})).Connect(ctx, verbs.ConnParam{}); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("connecting to a listener that never accepts: %v", err)
		}
	})
}

// pingPong returns a function that has handlers make n round trips. With chunk,
// each also registers a buffer, which the reply writes and invalidates.
func pingPong(t testing.TB, chunk bool) func(n int) {
	client, server := pair(t, verbs.ConnParam{})
	mr, sink, msg := must(client.AllocMR()), make([]byte, 128), [][]byte{make([]byte, 128)}
	call, reply := &verbs.SendWR{Flags: verbs.Signaled, SGL: msg}, &verbs.SendWR{Flags: verbs.Signaled, SGL: msg}
	if chunk {
		reply.Op = verbs.OpSendWithInv
		call, reply = &verbs.SendWR{Op: verbs.OpRegMR, MR: mr, Next: call}, &verbs.SendWR{Op: verbs.OpWrite, SGL: msg, Next: reply}
	}
	atClient, atServer := &verbs.RecvWR{Buf: make([]byte, 128)}, &verbs.RecvWR{Buf: make([]byte, 128)}
	left, done := 0, make(chan struct{}, 1)
	next := func() {
		if chunk {
			r := must(mr.Map(sink, verbs.RemoteWrite))
			reply.RemoteKey, reply.RemoteAddr, reply.Next.InvalidateKey = r.Key, r.Addr, r.Key
		}
		must(client.PostRecv(atClient))
		must(client.PostSend(call))
	}
	atServer.Done = func(wc *verbs.WC) {
		if wc.Status == verbs.StatusSuccess {
			must(server.PostRecv(atServer))
			must(server.PostSend(reply))
		}
	}
	atClient.Done = func(wc *verbs.WC) {
		if left--; wc.Status != verbs.StatusSuccess {
			panic(client.Err())
		} else if left > 0 {
			next()
		} else {
			done <- struct{}{}
		}
	}
	must(server.PostRecv(atServer))
	return func(n int) {
		left = n
		next()
		<-done
	}
}

func TestNoAllocation(t *testing.T) {
	run := pingPong(t, true)
	if n := testing.AllocsPerRun(100, func() { run(10) }); n > 0 {
		t.Errorf("%v allocations in 10 round trips", n)
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	b.Run("inline", func(b *testing.B) { b.ReportAllocs(); pingPong(b, false)(b.N) })
	b.Run("chunk", func(b *testing.B) { b.ReportAllocs(); pingPong(b, true)(b.N) })
}
