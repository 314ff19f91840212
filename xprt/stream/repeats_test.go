package stream_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// within fails the test unless f takes at most limit, on a simulated clock.
func within(t *testing.T, limit time.Duration, f func()) {
	t.Helper()
	began := time.Now()
	f()
	if took := time.Since(began); took > limit {
		t.Errorf("that took %v, want at most %v", took, limit)
	}
}

// repeatEvery sends call at once and then at each interval, until stop is called.
func repeatEvery(w *wire, interval time.Duration, call []byte) (stop func()) {
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		for w.send(call) == nil {
			select {
			case <-time.After(interval):
			case <-ctx.Done():
				return
			}
		}
	}()
	return stop
}

// pipeToTCP returns a gateway whose connections to its server come out of the channel.
func pipeToTCP(t *testing.T) (*stream.ToTCP, <-chan *wire) {
	servers := make(chan *wire, 256)
	g := toTCP(t, "")
	g.Dial = func(context.Context, string) (net.Conn, error) {
		near, far := net.Pipe()
		servers <- newWire(far)
		return near, nil
	}
	return g, servers
}

func TestToRDMAPassesRepeatsOn(t *testing.T) {
	for name, call := range map[string][]byte{"REMOVE": remove(1), "READ": read(1, 50000), "WRITE": write(1, 50000)} {
		for drops := int32(1); drops <= 3; drops++ {
			t.Run(name, func(t *testing.T) {
				bubble.Test(t, func(t *testing.T) {
					f := newFabric(t)
					var copies, others atomic.Int32
					back := f.serve(t, xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
						switch xid := xidOf(req.Msg); {
						case xid == 1 && copies.Add(1) <= drops:
							<-ctx.Done()
						case xid == 2:
							others.Add(1)
							time.Sleep(25 * time.Second)
						}
						native(ctx, req, resp)
					}))
					front := &stream.Server{Handler: toRDMA(t, f)}
					w := servePipes(t, front).dial()
					w.exchange(t, null(9), success(9))
					w.put(t, remove(2)) // is in flight when the first repeat goes, and must not be disturbed
					// No repeat may cross the reply, since that one would be a new call.
					stop := repeatEvery(w, 14*time.Second, call)
					within(t, time.Duration(drops)*30*time.Second, func() {
						if drops > 1 {
							w.expect(t, success(2))
						}
						w.expect(t, answer(call))
					})
					stop()
					if drops == 1 {
						w.expect(t, success(2))
					}
					time.Sleep(5 * time.Minute)
					w.exchange(t, null(3), success(3))
					synctest.Wait()
					if copies.Load() != drops+1 || others.Load() != 1 || front.Stats().Memory != 0 || len(back.Conns()) != 1 {
						t.Errorf("the server saw %d copies and %d of the other call, and has %d connections: %+v",
							copies.Load(), others.Load(), len(back.Conns()), front.Stats())
					}
				})
			})
		}
	}
}

// The server runs every copy, each for longer than the client waits between repeats.
func TestSlowCallGetsItsFirstReply(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		f := newFabric(t)
		var copies atomic.Uint32
		f.serve(t, xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			resp.Msg = success(xidOf(req.Msg), words(copies.Add(1)))
			select {
			case <-time.After(50 * time.Second):
			case <-ctx.Done():
			}
		}))
		w := servePipes(t, &stream.Server{Handler: toRDMA(t, f)}).dial()
		defer repeatEvery(w, 7*time.Second, remove(1))()
		within(t, 50*time.Second, func() { w.expect(t, success(1, words(1))) })
		if n := copies.Load(); n != 3 {
			t.Errorf("the server saw %d copies, want one for each 20 s", n)
		}
	})
}

func TestToTCPPassesOnARepeatFromRDMA(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		g, servers := pipeToTCP(t)
		f := newFabric(t)
		s := f.serve(t, drc.New(g, &drc.Config{Filter: nfsbind.NonIdempotent}))
		p := start(t, f.dial(t, nil), remove(1))
		server := <-servers
		server.expect(t, remove(1)) // and drops it
		time.Sleep(15 * time.Second)
		s.Conns()[0].Close() // which is how an RDMA client repeats a call
		within(t, 15*time.Second, func() {
			server.expect(t, remove(1))
			server.put(t, success(1))
			p.expect(t, success(1))
		})
	})
}

func TestToTCPPassesOnARepeatFromTCP(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		g, servers := pipeToTCP(t)
		w := servePipes(t, &stream.Server{Handler: g}).dial()
		call := write(1, 50000)
		defer repeatEvery(w, 15*time.Second, call)()
		server := <-servers
		for range 3 {
			within(t, 30*time.Second, func() { server.expect(t, call) })
		}
		server.put(t, success(1))
		server.put(t, success(1)) // it was only slow, and answers twice
		w.expect(t, success(1))
		w.put(t, null(2))
		server.expect(t, null(2))
		server.put(t, success(2))
		w.expect(t, success(2))
	})
}

// A copy of the first call would have the sequence number that the server has seen.
func TestRepeatOfASignedCallDisconnects(t *testing.T) {
	header := rpcmsg.Call{XID: 1, Method: rpcmsg.Method{Program: nfsProgram, Version: 3}, Cred: rpcmsg.Auth{Flavor: rpcmsg.AuthGSS, Body: words(1, 0, 7, 1, 0)}}
	for _, rdma := range []bool{false, true} {
		bubble.Test(t, func(t *testing.T) {
			f := newFabric(t)
			f.serve(t, xprt.HandlerFunc(func(ctx context.Context, _ *xprt.Request, _ *xprt.Response) { <-ctx.Done() }))
			s := &stream.Server{Handler: toRDMA(t, f)}
			if !rdma {
				s.Handler, _ = pipeToTCP(t)
			}
			w := servePipes(t, s).dial()
			defer repeatEvery(w, 15*time.Second, header.Append(nil))()
			within(t, 30*time.Second, func() { w.expectEnd(t) })
		})
	}
}

// A repeat of a call that has been answered must not count for another client's call.
func TestRepeatEndsWithItsCall(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		g, servers := pipeToTCP(t)
		front := servePipes(t, &stream.Server{Handler: drc.New(g, &drc.Config{Filter: nfsbind.NonIdempotent})})
		hasty, patient := front.dial(), front.dial()
		hasty.put(t, remove(1))
		first := <-servers
		first.expect(t, remove(1))
		hasty.put(t, remove(1))
		synctest.Wait()
		first.put(t, success(1))
		hasty.expect(t, success(1))

		patient.put(t, remove(2))
		second := <-servers
		second.expect(t, remove(2))
		time.Sleep(time.Minute) // on the simulated clock
		second.put(t, success(2))
		patient.expect(t, success(2))
		patient.put(t, null(3))
		second.expect(t, null(3)) // and no second REMOVE
		second.put(t, success(3))
		patient.expect(t, success(3))
	})
}
