package stream

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/xprtrdma/xprtrdma/xprt"
)

// A lanePool is the lanes of one RDMA connection. Each has one call at a time.
type lanePool struct {
	slots *semaphore.Weighted // counts the lanes in use; nil if only the credits limit them

	mu   sync.Mutex
	idle []*link // the latest is used first, as its goroutines and buffers are warm
}

func (*lanePool) alive() bool { return true }

func (p *lanePool) take() (k *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		k, p.idle[last] = p.idle[last], nil
		p.idle = p.idle[:last]
	}
	return k
}

func (p *lanePool) put(k *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, k)
}

// A spreader gives each call a lane of its own.
type spreader struct {
	listener *Listener
	sessions *sessions[*lanePool]
}

func newSpreader(l *Listener) *spreader {
	return &spreader{l, newSessions(func(*session[*lanePool]) (*lanePool, error) {
		if l.cfg.Lanes == 0 {
			return new(lanePool), nil
		}
		return &lanePool{slots: semaphore.NewWeighted(int64(l.cfg.Lanes))}, nil
	})}
}

func (h *spreader) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	x := begin(req, resp, h.listener.cfg.Binding, h.listener.log)
	if x == nil {
		return
	}
	s := h.sessions.join(peerOf(req), req.RemoteAddr)
	defer h.sessions.leave(s)
	if err := h.serve(ctx, x, s); err != nil {
		x.fail(ctx, err)
	}
}

func (h *spreader) serve(ctx context.Context, x *exchange, s *session[*lanePool]) error {
	pool, err := h.sessions.connect(ctx, s)
	if err != nil {
		return err
	}
	if pool.slots != nil {
		if err := pool.slots.Acquire(ctx, 1); err != nil {
			return fmt.Errorf("waiting for a lane: %w", err)
		}
		defer pool.slots.Release(1)
	}
	for {
		k := pool.take()
		reused := k != nil
		if !reused {
			if k, err = openLane(ctx, h.listener, s); err != nil {
				return err
			}
		}
		err = x.relay(ctx, k)
		if err == nil {
			pool.put(k)
			return nil
		}
		// The server may still be at work on it, so the lane is of no more use.
		// If the server had closed it while it was idle, the call can have another.
		k.fail(err)
		if !reused || !errors.Is(err, errUnsent) || ctx.Err() != nil {
			return err
		}
	}
}
