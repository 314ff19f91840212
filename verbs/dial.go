package verbs

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Dial resolves addr and gives the queue pair to connect, which posts Receives and
// calls [QP.Connect]. If that fails, Dial does the same with each of
// [Info.OtherAddrs] until one succeeds. The addresses share the time that ctx has
// left, and the error tells of each. The queue pairs are connect's to close.
func Dial(ctx context.Context, p Provider, addr string, cfg QPConfig, connect func(context.Context, QP) error) error {
	qp, err := p.Resolve(ctx, addr, cfg)
	if err != nil {
		return err
	}
	info := qp.Info()
	part, cancel := share(ctx, 1+len(info.OtherAddrs))
	failures := connect(part, qp)
	cancel()
	for i, other := range info.OtherAddrs {
		if failures == nil || ctx.Err() != nil || errors.Is(failures, ErrInvalidRequest) {
			break
		}
		part, cancel := share(ctx, len(info.OtherAddrs)-i)
		if qp, err = info.Provider.Resolve(part, other.String(), cfg); err == nil {
			err = connect(part, qp)
		}
		cancel()
		if err == nil {
			return nil
		}
		failures = fmt.Errorf("%w; %w", failures, err)
	}
	return failures
}

// share gives one of n addresses its part of the time that ctx has left.
func share(ctx context.Context, n int) (context.Context, context.CancelFunc) {
	const least = 2 * time.Second // as in package net
	if deadline, ok := ctx.Deadline(); ok && n > 1 {
		return context.WithTimeout(ctx, max(time.Until(deadline)/time.Duration(n), least))
	}
	return ctx, func() {}
}
