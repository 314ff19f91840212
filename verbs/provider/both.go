package provider

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/backlog"
)

// A bothListener yields the requests of two listeners, and is described by the first.
type bothListener struct {
	listeners [2]verbs.Listener
	requests  chan verbs.ConnRequest
	warnings  chan error
	ctx       context.Context // ends at Close
	cancel    context.CancelFunc
	running   sync.WaitGroup
}

func listenByBoth(first, second verbs.Listener) *bothListener {
	b := &bothListener{listeners: [2]verbs.Listener{first, second}, requests: make(chan verbs.ConnRequest), warnings: make(chan error, 1)}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	for _, l := range b.listeners {
		b.running.Go(func() { b.relayRequests(l) })
		b.running.Go(func() { b.relayWarnings(l.Info().Warnings) })
	}
	return b
}

// relayRequests holds one of l's requests at a time for Accept. If l fails, as roce
// does when its socket breaks, the other listener carries on.
func (b *bothListener) relayRequests(l verbs.Listener) {
	for {
		r, err := l.Accept(b.ctx)
		if err != nil {
			b.warn(err)
			return
		}
		select {
		case b.requests <- r:
		case <-time.After(backlog.DefaultMaxAge):
			r.Reject()
		case <-b.ctx.Done():
			r.Reject()
			return
		}
	}
}

func (b *bothListener) relayWarnings(from <-chan error) {
	for {
		select {
		case err := <-from:
			b.warn(err)
		case <-b.ctx.Done():
			return
		}
	}
}

func (b *bothListener) warn(err error) {
	if b.ctx.Err() != nil {
		return
	}
	select {
	case b.warnings <- err:
	default:
	}
}

func (b *bothListener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	select {
	case r := <-b.requests:
		return r, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-b.ctx.Done():
		return nil, fmt.Errorf("auto: accept: %w", net.ErrClosed)
	}
}

func (b *bothListener) Info() verbs.Info {
	info := b.listeners[0].Info()
	info.Note, info.Warnings = b.listeners[1].Info().Note, b.warnings
	return info
}

func (b *bothListener) Close() error {
	b.cancel()
	b.running.Wait()
	return errors.Join(b.listeners[0].Close(), b.listeners[1].Close())
}
