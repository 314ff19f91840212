// Package dial chooses among the addresses of a name.
package dial

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Resolver is a provider's Resolve for one address.
type Resolver func(context.Context, netip.AddrPort) (verbs.QP, error)

// Each returns the queue pair of the first of addrs that can be resolved, with
// those after it as its OtherAddrs. addrs must not be empty. If none can be
// resolved, the error is the first one that does not match minor, which may be nil.
func Each(ctx context.Context, addrs []netip.AddrPort, resolve Resolver, minor error) (_ verbs.QP, first error) {
	for i, addr := range addrs {
		qp, err := resolve(ctx, addr)
		switch {
		case err == nil && i == len(addrs)-1:
			return qp, nil
		case err == nil:
			return withOthers{qp, addrs[i+1:]}, nil
		case first == nil || errors.Is(first, minor):
			first = err
		}
	}
	return nil, first
}

type withOthers struct {
	verbs.QP
	others []netip.AddrPort
}

func (q withOthers) Info() verbs.Info {
	info := q.QP.Info()
	info.OtherAddrs = q.others
	return info
}

// HeadStart is how long an attempt has to succeed before the next starts too. It
// is what RFC 8305 recommends.
const HeadStart = 250 * time.Millisecond

// Race calls attempt for 0 to n-1, and returns the first number for which that
// succeeds, or else the error of attempt 0. Each starts when the one before it has
// failed or has had a head start. Race cancels the others, and waits for them.
func Race(ctx context.Context, n int, attempt func(ctx context.Context, i int) error) (int, error) {
	ctx, cancel := context.WithCancel(ctx)
	var attempts sync.WaitGroup
	defer attempts.Wait()
	defer cancel()
	errs, ended := make([]error, n), make(chan int, n)
	var waited <-chan time.Time
	for started, failed, due := 0, 0, true; failed < n; {
		if i := started; due && i < n {
			attempts.Go(func() {
				errs[i] = attempt(ctx, i)
				ended <- i
			})
			started++
			waited = time.After(HeadStart)
		}
		select {
		case <-waited:
			due = true
		case i := <-ended:
			if errs[i] == nil {
				return i, nil
			}
			failed++
			due = i == started-1
		}
	}
	return 0, errs[0]
}

// Prefer moves the hosts for which first is true to the front, and otherwise
// keeps their order.
func Prefer(hosts []netip.Addr, first func(netip.Addr) bool) []netip.Addr {
	others := slices.DeleteFunc(slices.Clone(hosts), first)
	preferred := slices.DeleteFunc(hosts, func(a netip.Addr) bool { return !first(a) })
	return append(preferred, others...)
}
