package rping

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type outcome struct {
	*Result
	err error
}

func runBoth(ctx context.Context, t *testing.T, p verbs.Provider, clientCfg, serverCfg Config) (client, server outcome) {
	t.Helper()
	l, err := p.Listen(ctx, netip.AddrPortFrom(loopback.Addr(), 0).String())
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	served := make(chan struct{})
	go func() {
		defer close(served)
		var req verbs.ConnRequest
		if req, server.err = l.Accept(ctx); server.err == nil {
			server.Result, server.err = Serve(t.Context(), req, serverCfg)
		}
	}()
	client.Result, client.err = Dial(ctx, p, l.Info().LocalAddr.String(), clientCfg)
	<-served
	return client, server
}

type posted = [verbs.OpLocalInv + 1]uint64

func TestModes(t *testing.T) {
	const n = 300 // so that key tags and round numbers wrap
	const (
		send, sendInv, write = verbs.OpSend, verbs.OpSendWithInv, verbs.OpWrite
		read, readInv        = verbs.OpRead, verbs.OpReadWithInv
		reg, inv             = verbs.OpRegMR, verbs.OpLocalInv
	)
	for _, tc := range []struct {
		name           string
		cfg            Config
		client, server posted
		remoteInv      uint64
		inFlight       int
		bytes          uint64 // in a round
	}{
		{"fastreg", Config{}, posted{send: 2 * n, reg: 2 * n, inv: 2 * n}, posted{send: 2 * n, read: n, write: n, reg: n, inv: n}, 0, 1, 128},
		{"fixed", Config{Fixed: true, Size: 5000}, posted{send: 2 * n}, posted{send: 2 * n, read: n, write: n}, 0, 1, 10000},
		{"one byte", Config{Fixed: true, Size: 1}, posted{send: 2 * n}, posted{send: 2 * n, read: n, write: n}, 0, 1, 2},
		{"server_inv", Config{ServerInvalidate: true}, posted{send: 2 * n, reg: 2 * n}, posted{sendInv: 2 * n, read: n, write: n, reg: n, inv: n}, 2 * n, 1, 128},
		{"read_inv", Config{ReadInvalidate: true}, posted{send: 2 * n, reg: 2 * n, inv: 2 * n}, posted{send: 2 * n, readInv: n, write: n, reg: n}, 0, 1, 128},
		{"rlat", Config{Mode: ReadLatency}, posted{send: 1, reg: 1, read: n}, posted{send: 1, reg: 1}, 0, 1, 64},
		{"wlat", Config{Mode: WriteLatency, Fixed: true}, posted{send: 1, write: n}, posted{send: 1, write: n}, 0, 1, 128},
		{"bw", Config{Mode: Bandwidth, Size: 20000, Depth: 16}, posted{send: 1, reg: 1, write: n, read: 1}, posted{send: 1, reg: 1}, 0, 16, 20000},
		{"duplex", Config{Mode: Bandwidth, Duplex: true}, posted{send: 1, reg: 1, write: n, read: 1}, posted{send: 1, reg: 1}, 0, 64, 64},
		{"fr", Config{Mode: FastReg, Size: 1 << 20, Depth: 20}, posted{reg: n, inv: n}, posted{}, 0, 10, 0},
	} {
		for _, p := range []verbs.Provider{memlink.New(), iwarp.New(nil), roce.New(&roce.Config{Source: loopback.Addr()})} {
			if p.Name() == "roce" && runtime.GOOS != "linux" {
				continue
			}
			t.Run(tc.name+"/"+p.Name(), func(t *testing.T) {
				tc.cfg.Count, tc.cfg.Timeout = n, time.Minute
				client, server := runBoth(t.Context(), t, p, tc.cfg, tc.cfg)
				if client.err != nil || server.err != nil {
					t.Fatalf("client: %v; server: %v", client.err, server.err)
				}
				if tc.cfg.Duplex {
					if server.Posted[write] == 0 {
						t.Error("the server wrote nothing")
					}
					server.Posted[write] = 0 // it writes until the client leaves
				}
				if client.Posted != tc.client || server.Posted != tc.server {
					t.Errorf("by opcode, the client posted %v and the server %v; want %v and %v", client.Posted, server.Posted, tc.client, tc.server)
				}
				if client.Rounds != n || client.Bytes != n*tc.bytes || client.RemoteInv != tc.remoteInv || client.MaxInFlight != tc.inFlight {
					t.Errorf("%d rounds, %d bytes, %d remote invalidations, %d in flight", client.Rounds, client.Bytes, client.RemoteInv, client.MaxInFlight)
				}
			})
		}
	}
}

func TestText(t *testing.T) {
	b := make([]byte, 20)
	for round, want := range map[uint64]string{0: "rdma-ping-0: ABCDEF\x00", 55: "rdma-ping-55: xyzAB\x00"} {
		if fillText(b, round); string(b) != want {
			t.Errorf("round %d has the text %q, want %q", round, b, want)
		}
	}
}

func TestMismatch(t *testing.T) {
	for _, tc := range []struct {
		client, server Config
		want           string
	}{
		{Config{ServerInvalidate: true}, Config{}, "did not invalidate"},
		{Config{Fixed: true}, Config{ServerInvalidate: true}, "fixed MR"},
		{Config{Size: 1 << 17}, Config{}, "the server's only 65536"},
		{Config{}, Config{Count: 4}, "after 3 of 4 rounds"},
		{Config{Mode: ReadLatency}, Config{}, "is it in mode rlat too?"},
		{Config{}, Config{Mode: FastReg}, "that mode fr does not have"},
		{Config{Mode: WriteLatency}, Config{Mode: ReadLatency}, "is it in mode wlat too?"},
		{Config{Mode: Bandwidth, Duplex: true}, Config{Mode: Bandwidth}, "needs duplex too"},
	} {
		tc.client.Count, tc.client.Timeout = 3, time.Second
		bubble.Test(t, func(t *testing.T) {
			client, server := runBoth(t.Context(), t, memlink.New(), tc.client, tc.server)
			if err := errors.Join(client.err, server.err); err == nil || !strings.Contains(err.Error(), tc.want) {
				t.Errorf("got error %v, want one with %q", err, tc.want)
			}
		})
	}
}

func TestWrongDataFails(t *testing.T) {
	client, _ := runBoth(t.Context(), t, corrupting{memlink.New()}, Config{Count: 1}, Config{})
	if client.err == nil || !strings.Contains(client.err.Error(), "not what was sent") {
		t.Errorf("got error %v", client.err)
	}
}

// corrupting is a provider that changes a client's source once it has been read.
type corrupting struct{ verbs.Provider }

type corruptingQP struct {
	verbs.QP
	memory *[]byte
}

func (p corrupting) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := p.Provider.Resolve(ctx, addr, cfg)
	return corruptingQP{qp, new([]byte)}, err
}

func (q corruptingQP) PostSend(wr *verbs.SendWR) (*verbs.SendWR, error) {
	switch wr.Op {
	case verbs.OpRegMR:
		*q.memory = wr.Next.SGL[0][:messageSize+1] // the outbox, and the source's first byte behind it
	case verbs.OpLocalInv:
		(*q.memory)[messageSize]++
	}
	return q.QP.PostSend(wr)
}

func TestCancelStopsCleanly(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var completions uint64
	cfg := Config{Pinged: func([]byte, time.Duration) { cancel() }}
	cfg.Trace = &trace.Config{Hook: func(_ context.Context, r *trace.Record) {
		if !r.Completions[0].Silent {
			completions++
		}
	}}
	client, server := runBoth(ctx, t, memlink.New(), cfg, Config{})
	if client.err != nil || server.err != nil || client.Rounds != 1 || completions != client.Completions {
		t.Errorf("%d rounds, %d of %d completions reported, errors %v and %v", client.Rounds, completions, client.Completions, client.err, server.err)
	}
}

func TestSilentClientTimesOut(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		cfg := Config{Pinged: func([]byte, time.Duration) { time.Sleep(time.Hour) }}
		if _, server := runBoth(t.Context(), t, memlink.New(), cfg, Config{Timeout: time.Minute}); !errors.Is(server.err, os.ErrDeadlineExceeded) {
			t.Errorf("got error %v", server.err)
		}
	})
}
