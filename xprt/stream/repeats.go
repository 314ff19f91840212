package stream

import (
	"context"
	"fmt"
	"sync"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/serve"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
)

const (
	// maxRepeats is how many repeats of one client a ToRDMA has in flight. Each
	// takes a connection.
	maxRepeats = 16

	// repeatLife is how long a ToRDMA waits for the answer to a repeat. It outlasts
	// the next repeat, or a server that is slower than that could never answer.
	repeatLife = 3 * serve.Hold
)

// repeats returns the signal that is raised when the client repeats the exchange's
// call. It is nil if nothing in front of the gateway holds repeats back.
func (x *exchange) repeats(from peer) *serve.Repeats {
	signal := x.req.Origin.Repeats // a reply cache's
	if k, ok := from.(*link); ok {
		if signal == nil {
			signal = new(serve.Repeats)
		}
		k.signalRepeats(xidOf(x.req.Msg), signal)
	}
	return signal
}

// roundTrip makes the call of x, which has been prepared, and passes its client's
// repeats on. It returns the exchange that has the first reply, having freed the others.
//
// RPC-over-RDMA has no repeats on one connection, since each would hold a credit.
// So a repeat goes on a connection of its own, which disturbs no other call. The
// first copy stays in flight meanwhile: it may only be slow, and its reply is the
// true one if the call is not idempotent.
func (g *ToRDMA) roundTrip(ctx context.Context, x *exchange, s *session[*uplink], u *uplink) (_ *exchange, err error) {
	signal := x.repeats(s.peer)
	if signal == nil {
		x.reply, err = u.RoundTrip(ctx, &x.call)
		return x, err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var repeats struct {
		sync.WaitGroup
		first    sync.Once
		answered *exchange
	}
	signal.Watch(func() {
		if x.isSigned() {
			go s.hangUp()
			return
		}
		repeats.Go(func() {
			y := x.clone()
			if err := g.sendRepeat(ctx, y, s, u); err == nil {
				repeats.first.Do(func() { repeats.answered, y = y, nil })
				cancel()
			} else if ctx.Err() == nil {
				g.log.warn("repeat not passed on", x.req.RemoteAddr, err)
			}
			y.free()
		})
	})
	x.reply, err = u.RoundTrip(ctx, &x.call)
	signal.Stop()
	cancel()
	repeats.Wait()

	y := repeats.answered
	if err == nil || y == nil {
		y.free()
		return x, err
	}
	x.free()
	y.resp.Done = y.release
	return y, nil
}

// sendRepeat makes the call of y on a new connection, which it closes again.
func (g *ToRDMA) sendRepeat(ctx context.Context, y *exchange, s *session[*uplink], u *uplink) error {
	ctx, cancel := context.WithTimeout(ctx, repeatLife)
	defer cancel()
	if err := u.repeats.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("waiting for a connection: %w", err)
	}
	defer u.repeats.Release(1)
	if err := g.prepare(ctx, y, u.repeatMemory); err != nil {
		return err
	}
	cfg := g.configFor(s)
	cfg.Credits, cfg.Connections, cfg.Reconnects = 1, 1, xprt.ReconnectNever
	c, err := g.dial(ctx, &cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	y.reply, err = c.RoundTrip(ctx, &y.call)
	return err
}

// resend writes a call that awaits its reply once more, as a client on TCP does.
// It does nothing if the last copy has yet to be written.
func (k *link) resend(xid uint32) {
	k.mu.Lock()
	if c := k.awaited[xid]; c != nil && c.steps.CompareAndSwap(1, 2) {
		c.repeated = true
		tcp.Set(&c.Message, c.msg, c.payloads)
		k.out.Lend(&c.Message)
	}
	k.mu.Unlock()
	go k.out.Flush(false) // Its caller holds a lock, and a Flush may end other calls.
}
