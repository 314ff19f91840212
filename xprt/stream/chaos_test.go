package stream_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// Calls go through both gateways and a reply cache, in little memory, to a server
// that drops some. Clients repeat their calls, and some leave. Every call of a
// client that stays must get its right answer, and all memory must come back.
func TestGatewaysUnderFaults(t *testing.T) {
	for seed := range uint64(8) {
		bubble.Test(t, func(t *testing.T) {
			var mu sync.Mutex
			rng := rand.New(rand.NewPCG(seed, 5531))
			roll := func(n int) int {
				mu.Lock()
				defer mu.Unlock()
				return rng.IntN(n)
			}

			toServer, servers := pipeToTCP(t)
			go func() {
				for {
					select {
					case w := <-servers:
						go serveCarelessly(t.Context(), w, roll)
					case <-t.Context().Done():
						return
					}
				}
			}()
			f := newFabric(t)
			middle := &xprt.Server{Handler: drc.New(toServer, nil), MaxMessage: 32 << 10, MemoryBudget: 1 << 20}
			background(t, middle, func() error { return middle.Serve(f.listener) })
			toMiddle := toRDMA(t, f)
			toMiddle.Config = &xprt.Config{Reconnects: xprt.ReconnectForever}
			front := &stream.Server{Handler: toMiddle, MaxCalls: 4, MaxMessage: 32 << 10, MemoryBudget: 2 << 20}
			l := servePipes(t, front)

			var clients sync.WaitGroup
			for i := range uint32(6) {
				w := l.dial()
				if i%3 == 0 {
					time.AfterFunc(time.Duration(roll(60))*time.Second, func() { w.Close() })
				}
				var calls [][]byte
				for xid := 100 * i; xid < 100*i+8; xid++ {
					calls = append(calls, [][]byte{remove(xid), read(xid, roll(24000)), write(xid, roll(24000))}[roll(3)])
				}
				clients.Go(func() {
					defer w.Close()
					if err := callUntilAnswered(w, calls); err != nil && i%3 != 0 {
						t.Errorf("seed %d, client %d: %v", seed, i, err)
					}
				})
			}
			time.Sleep(time.Duration(roll(30)) * time.Second)
			if conns := middle.Conns(); len(conns) > 0 {
				conns[roll(len(conns))].Close()
			}
			clients.Wait()
			time.Sleep(5 * time.Minute)
			wantIdle(t, front)
			if s := middle.Stats(); s.Memory != 0 || s.Connections != 0 {
				t.Errorf("seed %d leaves %+v", seed, s)
			}
		})
	}
}

// serveCarelessly answers three calls in four, after up to 30 s.
func serveCarelessly(ctx context.Context, w *wire, roll func(int) int) {
	replies := make(chan []byte, 1024)
	go func() {
		for {
			select {
			case reply := <-replies:
				_ = w.send(reply) // the gateway may have gone
			case <-ctx.Done():
				return
			}
		}
	}()
	for {
		call, err := w.next()
		if err != nil {
			return
		}
		if roll(4) > 0 {
			time.AfterFunc(time.Duration(roll(1+roll(30)))*time.Second, func() { replies <- answer(call) })
		}
	}
}

// callUntilAnswered sends the calls that have no reply yet every 15 s.
func callUntilAnswered(w *wire, calls [][]byte) error {
	var unanswered sync.Map
	for _, call := range calls {
		unanswered.Store(xidOf(call), call)
	}
	go func() {
		for sent := true; sent; time.Sleep(15 * time.Second) {
			sent = false
			for _, call := range calls {
				if _, ok := unanswered.Load(xidOf(call)); ok && w.send(call) == nil {
					sent = true
				}
			}
		}
	}()
	_ = w.SetReadDeadline(time.Now().Add(time.Hour)) // if w is closed, the read says so
	for left := len(calls); left > 0; {
		reply, err := w.next()
		if err != nil {
			return err
		}
		if call, ok := unanswered.LoadAndDelete(xidOf(reply)); ok {
			if !bytes.Equal(reply, answer(call.([]byte))) {
				return fmt.Errorf("a wrong reply: %.40x", reply)
			}
			left--
		}
	}
	return nil
}
