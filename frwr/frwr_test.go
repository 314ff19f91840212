package frwr_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/frwr"
	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/testkit/faulty"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A pair is a host, which lends its memory, connected to a peer.
type pair struct {
	*testing.T
	ctx        context.Context
	host, peer verbs.QP
	pool       *frwr.Pool

	toHost, toPeer chan verbs.WC
}

// everyProvider runs a test on each software provider or, with
// XPRTRDMA_TEST_IBV set to the address of an RDMA device, on that device.
func everyProvider(t *testing.T, test func(*pair)) {
	run := func(p verbs.Provider, host string) {
		t.Run(p.Name(), func(t *testing.T) { test(newPair(t, p, p, host)) })
	}
	if host := os.Getenv("XPRTRDMA_TEST_IBV"); host != "" {
		run(ibv.New(nil), host)
		return
	}
	run(memlink.New(), "127.0.0.1")
	run(iwarp.New(nil), "127.0.0.1")
	if runtime.GOOS == "linux" {
		run(roce.New(nil), loopback.Addr().String())
	}
}

func newPair(t *testing.T, hostSide, peerSide verbs.Provider, addr string) *pair {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	p := &pair{T: t, ctx: ctx}
	l, err := peerSide.Listen(ctx, net.JoinHostPort(addr, "0"))
	p.must(err)
	t.Cleanup(func() { l.Close() })
	p.host, err = hostSide.Resolve(ctx, l.Info().LocalAddr.String(), verbs.QPConfig{})
	p.must(err)
	p.toHost = p.receive(p.host)
	param, connected := verbs.ConnParam{ResponderResources: 1, InitiatorDepth: 1}, make(chan error, 1)
	go func() { connected <- p.host.Connect(ctx, param) }()
	req, err := l.Accept(ctx)
	p.must(err)
	p.peer, err = req.Open(verbs.QPConfig{})
	p.must(err)
	p.toPeer = p.receive(p.peer)
	p.must(p.peer.Connect(ctx, param))
	p.must(<-connected)
	p.pool = frwr.NewPool(p.host)
	return p
}

func (p *pair) must(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

// receive posts Receives for empty messages.
func (p *pair) receive(qp verbs.QP) chan verbs.WC {
	p.Cleanup(func() { qp.Close() })
	received := make(chan verbs.WC, 64)
	for range cap(received) {
		_, err := qp.PostRecv(&verbs.RecvWR{Done: func(wc *verbs.WC) { received <- *wc }})
		p.must(err)
	}
	return received
}

func await[T any](p *pair, ch <-chan T) T {
	p.Helper()
	select {
	case v := <-ch:
		return v
	case <-p.ctx.Done():
		p.Fatal("gave up waiting")
		panic("unreachable")
	}
}

// offer maps each buffer, and waits until the peer has the Send behind the REG_MRs.
func (p *pair) offer(s *frwr.Set, access verbs.Access, buffers ...[]byte) []verbs.Region {
	p.Helper()
	for _, b := range buffers {
		_, err := p.pool.Map(s, b, access)
		p.must(err)
	}
	_, err := p.host.PostSend(s.Register(&verbs.SendWR{Op: verbs.OpSend}))
	p.must(err)
	await(p, p.toPeer)
	return slices.Collect(s.Regions())
}

// run has the peer carry out a request.
func (p *pair) run(wr verbs.SendWR) verbs.Status {
	p.Helper()
	status := make(chan verbs.Status, 1)
	wr.Flags, wr.Done = verbs.Signaled, func(wc *verbs.WC) { status <- wc.Status }
	_, err := p.peer.PostSend(&wr)
	p.must(err)
	return await(p, status)
}

func (p *pair) access(op verbs.Opcode, r verbs.Region, b []byte) verbs.Status {
	p.Helper()
	return p.run(verbs.SendWR{Op: op, RemoteKey: r.Key, RemoteAddr: r.Addr, SGL: [][]byte{b}})
}

func (p *pair) unmapAsync(s *frwr.Set) error {
	p.Helper()
	unmapped := make(chan error, 1)
	p.pool.UnmapAsync(s, func(err error) { unmapped <- err })
	return await(p, unmapped)
}

func (p *pair) wantSize(total, inUse int) {
	p.Helper()
	if a, b := p.pool.Size(); a != total || b != inUse {
		p.Errorf("the pool has %d MRs with %d in use, want %d with %d", a, b, total, inUse)
	}
}

func filled(b byte) []byte { return bytes.Repeat([]byte{b}, 256<<10) }

func TestAsyncUnmap(t *testing.T) {
	everyProvider(t, func(p *pair) {
		var (
			s       frwr.Set
			regions []verbs.Region
		)
		for round := range byte(3) {
			a, b := filled(0), filled(0)
			regions = p.offer(&s, verbs.RemoteRead|verbs.RemoteWrite, a, b)
			_ = p.access(verbs.OpWrite, regions[0], filled(round+1))
			_ = p.access(verbs.OpWrite, regions[1], filled(round+2))
			_ = p.run(verbs.SendWR{Op: verbs.OpSend})
			await(p, p.toHost)
			p.wantSize(2, 2)
			p.must(p.unmapAsync(&s))
			p.wantSize(2, 0)
			if !bytes.Equal(a, filled(round+1)) || !bytes.Equal(b, filled(round+2)) || s.Len() != 0 {
				p.Fatalf("round %d: the wrong bytes, or %d keys left", round, s.Len())
			}
		}
		if p.access(verbs.OpRead, regions[0], filled(0)) == verbs.StatusSuccess {
			p.Error("a key works after its unmap")
		}
	})
}

func TestRemoteInvalidation(t *testing.T) {
	everyProvider(t, func(p *pair) {
		if !p.host.Info().Caps.RemoteInvalidation {
			p.Skip("the provider has no remote invalidation")
		}
		var s, other frwr.Set
		regions := p.offer(&s, verbs.RemoteRead, filled(1), filled(2))
		p.offer(&other, verbs.RemoteRead, filled(3))
		_ = p.run(verbs.SendWR{Op: verbs.OpSendWithInv, InvalidateKey: regions[0].Key})
		key := await(p, p.toHost).InvalidatedKey
		if other.RemoteInvalidated(key) || !s.RemoteInvalidated(key) || !s.RemoteInvalidated(key) {
			p.Fatal("the key was not told from another set's")
		}
		if left := slices.Collect(s.Regions()); s.Len() != 1 || !slices.Equal(left, regions[1:]) {
			p.Fatalf("%d keys are left: %v", s.Len(), left)
		}
		p.must(p.unmapAsync(&s))
		p.wantSize(3, 1)
		if p.access(verbs.OpRead, regions[1], filled(0)) == verbs.StatusSuccess {
			p.Error("the key that the peer left valid works after the unmap")
		}
	})
}

func TestSyncUnmap(t *testing.T) {
	everyProvider(t, func(p *pair) {
		var s frwr.Set
		buf, caps := filled(1), p.host.Info().Caps
		region := p.offer(&s, verbs.RemoteRead|verbs.RemoteWrite, buf)[0]
		p.must(p.pool.UnmapSync(p.ctx, &s))
		p.wantSize(1, 1)
		if _, err := p.pool.Map(&s, buf, verbs.RemoteRead); !errors.Is(err, verbs.ErrInvalidRequest) {
			p.Errorf("mapping into a set that is unmapped and not released: %v", err)
		}
		copy(buf, filled(2))

		_ = p.access(verbs.OpWrite, region, filled(3))
		late := filled(0)
		switch status := p.access(verbs.OpRead, region, late); {
		case caps.Detach && (status != verbs.StatusSuccess || !bytes.Equal(late, filled(1))):
			p.Errorf("the late Read ended with %v, or did not get the bytes that were offered", status)
		case !caps.Detach && status == verbs.StatusSuccess:
			p.Error("the key still works")
		}
		if !bytes.Equal(buf, filled(2)) {
			p.Error("the late Write reached the buffer")
		}
		p.pool.Release(&s)
		p.wantSize(1, 0)
	})
}

// bothUnmaps are the two posting forms, as functions that wait.
var bothUnmaps = map[string]func(*pair, *frwr.Set) error{
	"async": (*pair).unmapAsync,
	"sync":  func(p *pair, s *frwr.Set) error { return p.pool.UnmapSync(p.ctx, s) },
}

func TestUnmapAfterTheConnectionEnds(t *testing.T) {
	cause := errors.New("the link went down")
	for name, unmap := range bothUnmaps {
		t.Run(name+"/flushed", func(t *testing.T) {
			everyProvider(t, func(p *pair) {
				var s frwr.Set
				p.offer(&s, verbs.RemoteWrite, filled(0), filled(0))
				p.host.Disconnect(cause)
				if err := unmap(p, &s); !errors.Is(err, cause) {
					p.Errorf("got %v", err)
				}
				p.wantSize(0, 0)
			})
		})
		t.Run(name+"/not posted", func(t *testing.T) {
			everyProvider(t, func(p *pair) {
				var s frwr.Set
				p.offer(&s, verbs.RemoteWrite, filled(0), filled(0))
				p.must(p.host.Close())
				if err := unmap(p, &s); !errors.Is(err, net.ErrClosed) {
					p.Errorf("got %v", err)
				}
				p.wantSize(0, 0)
			})
		})
	}
}

// faultyPair has a host whose provider is wrapped, and audited at the end.
func faultyPair(t *testing.T, cfg faulty.Config) (*pair, *faulty.Provider) {
	network := memlink.New()
	wrapped := faulty.New(network, cfg)
	t.Cleanup(func() {
		if err := wrapped.Audit(); err != nil {
			t.Error(err)
		}
	})
	return newPair(t, wrapped, network, "127.0.0.1"), wrapped
}

// Each of three LOCAL_INVs fails in turn, when it is posted and when it runs.
func TestChainFailsInPart(t *testing.T) {
	for name, unmap := range bothUnmaps {
		for _, step := range []faulty.Step{faulty.PostSend, faulty.Run, faulty.Complete} {
			for victim := range 3 {
				if name == "async" && step == faulty.Complete && victim > 0 {
					continue // only its last request is signalled
				}
				t.Run(name+"/"+step.String(), func(t *testing.T) {
					seen := 0
					p, ledger := faultyPair(t, faulty.Config{Hook: func(s faulty.Step, op verbs.Opcode) faulty.Fault {
						if s != step || op != verbs.OpLocalInv {
							return faulty.None
						}
						if seen++; seen == victim+1 {
							return faulty.Fail
						}
						return faulty.None
					}})
					var s frwr.Set
					buffers := [][]byte{filled(0), filled(0), filled(0)}
					p.offer(&s, verbs.RemoteWrite, buffers...)
					if err := unmap(p, &s); !errors.Is(err, faulty.ErrInjected) || slices.ContainsFunc(buffers, ledger.Exposed) {
						p.Errorf("request %d: got %v, or the peer can still reach a buffer", victim, err)
					}
					await(p, p.peer.Done())
				})
			}
		}
	}
}

func TestSyncUnmapIsBoundedByItsContext(t *testing.T) {
	stalled := make(chan struct{})
	p, ledger := faultyPair(t, faulty.Config{
		Latency: func() time.Duration { return 0 },
		Hook: func(s faulty.Step, op verbs.Opcode) faulty.Fault {
			if s != faulty.Run || op != verbs.OpLocalInv {
				return faulty.None
			}
			close(stalled)
			return faulty.Stall
		},
	})
	var s frwr.Set
	buf := filled(0)
	p.offer(&s, verbs.RemoteWrite, buf)
	ctx, cancel := context.WithCancel(p.ctx)
	go func() { <-stalled; cancel() }()
	if err := p.pool.UnmapSync(ctx, &s); !errors.Is(err, context.Canceled) || ledger.Exposed(buf) {
		t.Errorf("got %v, or the peer can still reach the buffer", err)
	}
}

func TestSyncUnmapWhereKeysRecur(t *testing.T) {
	p, _ := faultyPair(t, faulty.Config{NoDetach: true, KeysRecur: true})
	var s frwr.Set
	p.offer(&s, verbs.RemoteWrite, filled(0))
	p.must(p.pool.UnmapSync(p.ctx, &s))
	if p.host.Err() == nil {
		t.Error("the connection is still open")
	}
}

func TestChains(t *testing.T) {
	p, _ := faultyPair(t, faulty.Config{MaxMap: 100 << 10})
	var s frwr.Set
	for buf := filled(0); len(buf) > 0; {
		region, err := p.pool.Map(&s, buf, verbs.RemoteRead)
		p.must(err)
		buf = buf[region.Len:]
	}
	send := &verbs.SendWR{Op: verbs.OpSend}
	reg, inv := s.Register(send), s.Invalidate(verbs.Fence, func(*verbs.WC) {})
	for i := range 3 {
		cid, last := verbs.CID{Queue: p.host.Info().SendCQ, Completion: reg.MR.ID()}, i == 2
		if reg.Op != verbs.OpRegMR || reg.CID != cid || reg.Flags != 0 {
			t.Errorf("REG_MR %d is %+v", i, reg)
		}
		if inv.Op != verbs.OpLocalInv || inv.CID != cid || inv.Flags&verbs.Fence == 0 || (inv.Flags&verbs.Signaled != 0) != last || (inv.Done != nil) != last {
			t.Errorf("LOCAL_INV %d is %+v", i, inv)
		}
		reg, inv = reg.Next, inv.Next
	}
	if reg != send || inv != nil {
		t.Error("a chain is too long")
	}
	p.pool.Release(&s)
	if s.Register(send) != send || s.Invalidate(0, nil) != nil {
		t.Error("an empty set has requests")
	}
}

func TestConcurrentSets(t *testing.T) {
	everyProvider(t, func(p *pair) {
		const users = 8
		var wg sync.WaitGroup
		for range users {
			wg.Go(func() {
				var s frwr.Set
				buf, unmapped := make([]byte, 4096), make(chan error, 1)
				for range 20 {
					_, err := p.pool.Map(&s, buf, verbs.RemoteWrite)
					if err == nil {
						_, err = p.host.PostSend(s.Register(nil))
					}
					p.pool.UnmapAsync(&s, func(err error) { unmapped <- err })
					if err = errors.Join(err, <-unmapped); err != nil {
						p.Error(err)
						return
					}
				}
			})
		}
		wg.Wait()
		if total, inUse := p.pool.Size(); total > users || inUse != 0 {
			p.Errorf("the pool has %d MRs with %d in use", total, inUse)
		}
	})
}

func TestNoAllocation(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector allocates")
	}
	network := memlink.New()
	p := newPair(t, network, network, "127.0.0.1")
	var s frwr.Set
	buf, unmapped := filled(0), make(chan error, 1)
	done := func(err error) { unmapped <- err }
	n := testing.AllocsPerRun(100, func() {
		_, err := p.pool.Map(&s, buf, verbs.RemoteWrite)
		p.must(err)
		_, err = p.host.PostSend(s.Register(nil))
		p.must(err)
		p.pool.UnmapAsync(&s, done)
		p.must(<-unmapped)
	})
	if n != 0 {
		t.Errorf("%v allocations for each I/O", n)
	}
}
