package bridge

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/service"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// remindEvery is how often a stall that lasts is logged again.
const remindEvery = time.Minute

var errStopping = errors.New("the bridge is stopping")

// A watch notices when the server stalls: from the clients' calls that wait for
// it, and if asked, from NULL calls of its own.
type watch struct {
	*bridge
	current atomic.Pointer[cohort]

	// These belong to checkCalls.
	earlier []*cohort
	warned  time.Time // zero while no call is overdue

	probed  chan struct{} // closed once trouble is known
	mu      sync.Mutex
	trouble error
}

// A cohort is the calls that began between two checks. Counting those costs a
// call two atomic additions, and no reading of the clock.
type cohort struct {
	waiting atomic.Int64
	ended   time.Time
}

func newWatch(b *bridge) *watch {
	w := &watch{bridge: b, probed: make(chan struct{})}
	w.current.Store(new(cohort))
	return w
}

// count returns h, with its calls watched.
func (w *watch) count(h xprt.Handler) xprt.Handler {
	return xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		c := w.current.Load()
		c.waiting.Add(1)
		defer c.waiting.Add(-1)
		h.ServeRPC(ctx, req, resp)
	})
}

// checkCalls starts a new cohort, and logs if calls are overdue or have ceased to be.
func (w *watch) checkCalls() {
	last, now := w.current.Swap(new(cohort)), time.Now()
	last.ended = now
	// A call may have loaded the last cohort and not yet counted itself, so that one is kept in any case.
	w.earlier = append(slices.DeleteFunc(w.earlier, func(c *cohort) bool { return c.waiting.Load() == 0 }), last)
	var overdue int64
	for _, c := range w.earlier {
		if now.Sub(c.ended) >= w.stall {
			overdue += c.waiting.Load()
		}
	}
	switch {
	case overdue > 0 && (w.warned.IsZero() || now.Sub(w.warned) >= remindEvery):
		w.warned = now
		waited := now.Sub(w.earlier[0].ended).Round(w.Tick)
		w.log(slog.LevelWarn, "the server is stalling", slog.Int64("calls", overdue), slog.Duration("waited", waited))
	case overdue == 0 && !w.warned.IsZero():
		w.warned = time.Time{}
		w.log(slog.LevelInfo, "no call waits for the server any longer")
	}
}

func (w *watch) log(level slog.Level, message string, attrs ...slog.Attr) {
	w.Log.Log(level, message, append(attrs, slog.String("server", w.to.String()))...)
}

// health returns why the server is not answering, or nil. It needs b.probe,
// and waits only for the first probe.
func (b *bridge) health(ctx context.Context) error {
	select {
	case <-b.watch.probed:
	case <-ctx.Done():
		return ctx.Err()
	}
	b.watch.mu.Lock()
	defer b.watch.mu.Unlock()
	return b.watch.trouble
}

// setHealth reports whether the server has gone from answering to not, or back.
func (w *watch) setHealth(err error) (changed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	select {
	case <-w.probed:
	default:
		close(w.probed)
	}
	changed, w.trouble = (err == nil) != (w.trouble == nil), err
	return changed
}

// probeUntil makes a NULL call at each tick. It keeps one connection while that works.
func (w *watch) probeUntil(ctx context.Context) {
	var conn *xprt.Client
	hangUp := func() {
		if conn != nil {
			_ = conn.Close() // it has nothing to report
			conn = nil
		}
	}
	defer hangUp()
	defer w.setHealth(errStopping)

	probe := func() {
		limited, cancel := context.WithTimeout(ctx, w.stall)
		defer cancel()
		var err error
		if conn == nil {
			conn, err = w.connect(limited)
		}
		if err == nil {
			err = callNull(limited, conn)
		}
		if errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("no reply to a NULL call within %v (--stall)", w.stall)
		}
		switch {
		case ctx.Err() != nil:
		case err != nil:
			if w.setHealth(fmt.Errorf("the server at %s does not answer: %w", w.to, err)) {
				w.log(slog.LevelWarn, "the server does not answer", service.Cause(err))
			}
			hangUp()
		case w.setHealth(nil):
			w.log(slog.LevelInfo, "the server answers again")
		}
	}
	probe()
	service.Every(ctx, w.Tick, probe)
}

func (w *watch) connect(ctx context.Context) (*xprt.Client, error) {
	// One reconnect covers a server that has merely closed the connection.
	cfg := &xprt.Config{Credits: 1, Reconnects: 1}
	if !w.to.IsRDMA() {
		cfg.TLS = w.tls
		return xprt.DialTCP(ctx, w.dialPlain, w.to.Addr, cfg)
	}
	addr, err := w.rdmaServer(ctx)
	if err != nil {
		return nil, err
	}
	return xprt.Dial(ctx, w.to.Provider, addr.String(), cfg)
}

// callNull takes a refusal of the program or its version for a sign of life. It
// does not take SYSTEM_ERR, which is how another bridge says that its server is down.
func callNull(ctx context.Context, c *xprt.Client) error {
	call := rpcmsg.Call{XID: c.NextXID(), Method: rpcmsg.Method{Program: cli.NFSProgram, Version: 3}}
	reply, err := c.RoundTrip(ctx, &xprt.Call{Msg: call.Append(nil), MaxReply: rpcmsg.MaxReplyHeader})
	if err != nil {
		return err
	}
	defer reply.Release()
	if stat, _, ok := accepted(reply.Msg); ok && stat == rpcmsg.SystemErr {
		return errors.New("a NULL call got SYSTEM_ERR")
	}
	return nil
}
