package stream_test

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// The tests' calls and budgets are a sixteenth of a bridge's.
const (
	ioSize     = 64 << 10
	maxMessage = 1<<20 + 4096
	memory     = 16 << 20
)

func smallServer(h xprt.Handler) *stream.Server {
	return &stream.Server{Handler: h, MaxMessage: maxMessage, MemoryBudget: memory}
}

// hung is a handler that answers no call with an XID under 1000 until it is opened.
type hung struct{ open chan struct{} }

func newHung() hung { return hung{make(chan struct{})} }

func (h hung) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	if xidOf(req.Msg) < 1000 {
		select {
		case <-h.open:
		case <-ctx.Done():
		}
	}
	native(ctx, req, resp)
}

// flood sends n calls, as fast as the server takes them.
func flood(w *wire, n uint32, call func(xid uint32) []byte) {
	go func() {
		for xid := range n {
			if w.send(call(xid)) != nil {
				return
			}
		}
	}()
}

func writeOf(size int) func(uint32) []byte {
	args := write(0, size)[4:]
	return func(xid uint32) []byte { return slices.Concat(words(xid), args) }
}

func wantIdle(t *testing.T, s *stream.Server) {
	t.Helper()
	synctest.Wait()
	if stats := s.Stats(); stats.Memory != 0 || stats.InFlight != 0 {
		t.Errorf("%+v", stats)
	}
}

// Sixteen clients offer several times the budget. They must wait, not starve a
// seventeenth, and all be answered in the end.
func TestFloodWaits(t *testing.T) {
	readOf := func(xid uint32) []byte { return read(xid, ioSize) }
	for name, c := range map[string]struct {
		calls         uint32
		call          func(uint32) []byte
		stalled, rdma bool // the server is; or else the clients do not read
	}{
		"WRITEs to a stalled server": {20, writeOf(ioSize), true, true},
		"the longest records":        {2, writeOf(1 << 20), true, true},
		"READs that nobody takes":    {20, readOf, false, true},
		"the same from a TCP server": {20, readOf, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				h := newHung()
				if !c.stalled {
					close(h.open)
				}
				s := smallServer(nil)
				var passed atomic.Uint32
				counted := xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
					passed.Add(1)
					h.ServeRPC(ctx, req, resp)
				})
				if c.rdma {
					f := newFabric(t)
					f.serve(t, counted)
					s.Handler = toRDMA(t, f)
				} else {
					g := toTCP(t, "")
					g.Dial, s.Handler = servePipes(t, &stream.Server{Handler: counted}).dialFunc, g
				}
				l := servePipes(t, s)
				var clients []*wire
				for range 16 {
					w := l.dial()
					w.exchange(t, null(1000), success(1000)) // an RDMA client has one credit until then
					clients = append(clients, w)
				}
				passed.Store(0)
				for _, w := range clients {
					flood(w, c.calls, c.call)
				}
				time.Sleep(20 * time.Second)
				size := max(len(c.call(0)), len(answer(c.call(0))))
				if n, stats := int(passed.Load()), s.Stats(); n*size > memory/2 || n*size < memory/8 || stats.Memory > memory || stats.Connections != 16 {
					t.Errorf("%d calls of %d bytes were passed on: %+v", n, size, stats)
				}
				within(t, 0, func() { l.dial().exchange(t, remove(1000), success(1000)) })

				if c.stalled {
					close(h.open)
				}
				for _, w := range clients {
					go func() {
						for range c.calls {
							if reply, err := w.next(); err != nil || !bytes.Equal(reply, answer(c.call(xidOf(reply)))) {
								t.Errorf("got %.64x, %v", reply, err)
								return
							}
						}
					}()
				}
				wantIdle(t, s)
				if stats := s.Stats(); stats.Calls != uint64(16*c.calls+17) || stats.CreditWaits == 0 {
					t.Errorf("%+v", stats)
				}
			})
		})
	}
}

// Clients that wait far longer than IOTimeout for their turn at a slow server are not stalled.
func TestLongQueueLosesNoClient(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		f := newFabric(t)
		f.serve(t, xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
			time.Sleep(time.Second)
			resp.Msg = success(xidOf(req.Msg))
		}))
		g := toRDMA(t, f)
		g.Binding = nil // so each call makes room for a long reply
		s := smallServer(g)
		s.IOTimeout = 3 * time.Second
		l := servePipes(t, s)
		var clients sync.WaitGroup
		for range 40 {
			w := l.dial()
			flood(w, 3, writeOf(ioSize))
			clients.Go(func() {
				for range 3 {
					if _, err := w.next(); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
		clients.Wait()
	})
}

func TestClientLeavesBehindBlockedCalls(t *testing.T) {
	for name, c := range map[string]struct {
		calls uint32
		call  func(uint32) []byte
		limit time.Duration
		cause string
	}{
		"one more than MaxCalls": {129, remove, 0, "EOF"},
		"more than its memory":   {999, writeOf(ioSize), 100 * time.Millisecond, "waiting for memory"},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				s := smallServer(xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
					newHung().ServeRPC(ctx, req, resp)
					if err := context.Cause(ctx); err != nil && !strings.Contains(err.Error(), c.cause) {
						t.Errorf("a handler was cancelled with %q, want a word of %q", err, c.cause)
					}
				}))
				s.MaxConns = 1
				l := servePipes(t, s)
				w := l.dial()
				flood(w, c.calls, c.call)
				synctest.Wait()
				w.Close()
				time.Sleep(c.limit)
				wantIdle(t, s)
				l.dial().exchange(t, null(1000), success(1000))
			})
		})
	}
}

// The calls of a client that leaves with data unsent look like those of one that waits.
func TestStalledClientsYieldTheBudget(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		s := smallServer(newHung())
		l := servePipes(t, s)
		for range 120 {
			flood(l.dial(), 999, writeOf(ioSize))
			synctest.Wait()
		}
		time.Sleep(40 * time.Second)
		if n := s.Stats().Connections; n != 120 {
			t.Errorf("%d clients wait for a server that answers nobody, want all 120", n)
		}
		w := l.dial()
		within(t, time.Second, func() {
			w.exchange(t, null(1000), success(1000))
			w.exchange(t, write(1001, ioSize), success(1001))
		})
	})
}

func TestDepartedClientsYieldTheBudget(t *testing.T) {
	const clients = 120
	writeCall := func(xid uint32) *xprt.Call {
		msg := write(xid, ioSize)
		at := len(msg) - ioSize
		return &xprt.Call{Msg: msg[:at], Payloads: []xprt.Payload{{Position: at, Data: msg[at:]}}}
	}
	t.Run("RDMA", func(t *testing.T) {
		bubble.Test(t, func(t *testing.T) {
			h, g := newHung(), toTCP(t, "")
			g.Dial = servePipes(t, &stream.Server{Handler: h}).dialFunc
			f, cache := newFabric(t), drc.New(g, &drc.Config{Filter: nfsbind.NonIdempotent})
			s := &xprt.Server{Handler: cache, MaxMessage: maxMessage, MemoryBudget: memory / 2}
			background(t, s, func() error { return s.Serve(f.listener) })
			for i := range uint32(clients) {
				c := f.dial(t, nil)
				start(t, c, null(1000)).expect(t, success(1000))
				if i == 0 {
					start(t, c, remove(999))
				}
				for xid := range uint32(4) {
					if err := c.Start(t.Context(), writeCall(4*i+xid), func(*xprt.Reply, error) {}); err != nil {
						t.Fatal(err)
					}
				}
				synctest.Wait()
				c.Close()
			}
			c := f.dial(t, nil)
			within(t, 0, func() {
				if reply := must(c.RoundTrip(t.Context(), writeCall(1000))); !bytes.Equal(reply.Msg, success(1000)) {
					t.Errorf("got %x", reply.Msg)
				}
			})

			// The oldest client's REMOVE holds no memory, so it still runs only once.
			before := cache.Stats()
			p := start(t, c, remove(999))
			synctest.Wait()
			close(h.open)
			p.expect(t, success(999))
			if after := cache.Stats(); after.Misses != before.Misses {
				t.Errorf("the REMOVE ran again: %+v", after)
			}
		})
	})
	t.Run("TCP", func(t *testing.T) {
		bubble.Test(t, func(t *testing.T) {
			f := newFabric(t)
			f.serve(t, newHung())
			l := servePipes(t, smallServer(drc.New(toRDMA(t, f), nil)))
			for i := range uint32(clients) {
				w := l.dial()
				flood(w, 4, func(xid uint32) []byte { return write(4*i+xid, ioSize) })
				synctest.Wait()
				w.Close()
			}
			within(t, time.Second, func() { l.dial().exchange(t, write(1000, ioSize), success(1000)) })
		})
	})
}

// Every call waits for a callback, whose reply comes behind them all.
func TestCallbackReplyPassesBlockedCalls(t *testing.T) {
	for name, c := range map[string]struct {
		calls uint32
		call  func(uint32) []byte
		fits  bool
	}{
		"more than MaxCalls":        {200, remove, true},
		"more than a client's part": {60, writeOf(ioSize), true},
		"more than the budget":      {200, writeOf(ioSize), false},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				f, h := newFabric(t), newHung()
				back := f.serve(t, h)
				s := smallServer(toRDMA(t, f))
				w := servePipes(t, s).dial()
				w.exchange(t, null(1000), success(1000))
				callback := callTo(0x40000000, 7, 1)
				go func() {
					if reply, err := back.Conns()[0].RoundTrip(t.Context(), &xprt.Call{Msg: callback}); err == nil && bytes.Equal(reply.Msg, success(7)) {
						close(h.open)
					}
				}()
				w.expect(t, callback)
				flood(w, c.calls+1, func(xid uint32) []byte {
					if xid == c.calls {
						return success(7)
					}
					return c.call(xid)
				})
				if !c.fits {
					within(t, 31*time.Second, func() { w.expectEnd(t) })
					return
				}
				within(t, time.Second, func() {
					for range c.calls {
						if reply := must(w.next()); !bytes.Equal(reply, success(xidOf(reply))) {
							t.Fatalf("got %x", reply)
						}
					}
				})
			})
		})
	}
}

func TestSilenceInsideARecord(t *testing.T) {
	mark := record.Mark(100000)
	for name, begun := range map[string][]byte{
		"in its mark":       mark[:2],
		"in its body":       append(mark[:], make([]byte, 50000)...),
		"between fragments": slices.Concat(words(8), words(1, rpcmsg.TypeCall)),
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				s := smallServer(xprt.HandlerFunc(native))
				w := servePipes(t, s).dial()
				call := null(1)
				must(w.Write(words(1<<31 | uint32(len(call)))))
				for _, b := range call { // slow is not silent
					time.Sleep(29 * time.Second)
					must(w.Write([]byte{b}))
				}
				w.expect(t, success(1))
				time.Sleep(time.Hour) // nor is idle
				must(w.Write(begun))
				within(t, 30*time.Second, func() { w.expectEnd(t) })
				wantIdle(t, s)
			})
		})
	}
}

func TestTricklingClientsYieldTheBudget(t *testing.T) {
	for name, trickle := range map[string]func(w *wire) func([]byte) (int, error){
		"sending": func(w *wire) func([]byte) (int, error) {
			_, _ = w.Write(words(1<<31 | 1<<20))
			return w.Write
		},
		"reading": func(w *wire) func([]byte) (int, error) {
			_ = w.send(read(1, 1<<20))
			return w.Read
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				f := newFabric(t)
				f.serve(t, xprt.HandlerFunc(native))
				l := servePipes(t, smallServer(toRDMA(t, f)))
				for range 6 {
					go func() {
						for step := trickle(l.dial()); ; time.Sleep(7 * time.Second) {
							if _, err := step(make([]byte, 1)); err != nil {
								return
							}
						}
					}()
				}
				time.Sleep(time.Second)
				w := l.dial()
				within(t, 40*time.Second, func() {
					w.exchange(t, write(1, 1<<20), success(1))
					w.exchange(t, read(2, 1<<20), answer(read(2, 1<<20)))
				})
				l.server.Close()
				time.Sleep(7 * time.Second)
			})
		})
	}
}

// Each call makes room for a reply of unknown length twice, as the bridge's search for MOUNT does.
func TestSecondGatewayAfterARefusal(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const program, clients = 100005, 20
		refusing, serving := newFabric(t), newFabric(t)
		refusing.serve(t, stream.Route(nil, nil))
		serving.serve(t, xprt.HandlerFunc(native))
		first, second := toRDMA(t, refusing), toRDMA(t, serving)
		l := servePipes(t, smallServer(xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			var refused xprt.Response
			first.ServeRPC(ctx, req, &refused)
			defer refused.Done()
			time.Sleep(time.Second)
			second.ServeRPC(ctx, req, resp)
		})))
		var wires []*wire
		for i := range clients {
			wires = append(wires, l.dial())
			wires[i].put(t, callTo(program, 1, procNull))
		}
		for _, w := range wires {
			w.expect(t, success(1))
		}
	})
}

func TestLongRecordInFragments(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		h := newHung()
		s := smallServer(h)
		w := servePipes(t, s).dial()
		for piece := range slices.Chunk(write(1, ioSize), 4000) {
			must(w.Write(append(words(uint32(len(piece))), piece...)))
		}
		synctest.Wait()
		during := s.Stats().Memory
		must(w.Write(words(1 << 31)))
		synctest.Wait()
		if after := s.Stats().Memory; during < maxMessage || after < ioSize || after > 3*ioSize {
			t.Errorf("it held %d bytes while its length was unknown, and then %d", during, after)
		}
		close(h.open)
		w.expect(t, success(1))
		wantIdle(t, s)
	})
}

func TestMemoryBudgetIsChecked(t *testing.T) {
	err := (&stream.Server{Handler: newHung(), MemoryBudget: 64 << 20}).Serve(listenTCP(t))
	if err == nil || !strings.Contains(err.Error(), "4 times MaxMessage") {
		t.Errorf("got %v", err)
	}
}
