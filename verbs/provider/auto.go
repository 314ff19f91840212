package provider

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/verbs/internal/dial"
)

// probeTime bounds the wait for a RoCE peer, since a host that has none often says nothing.
const probeTime = 3 * time.Second

// A prober can tell whether a host speaks its protocol, which its Resolve cannot.
type prober interface {
	verbs.Provider
	Probe(ctx context.Context, addr string) error
}

type auto struct {
	ibv, iwarp verbs.Provider
	roce       prober

	// lookup returns the addresses of a host, in the order in which to dial them.
	lookup func(ctx context.Context, host string) ([]netip.Addr, error)
}

func (*auto) Name() string { return "auto" }

// Alloc prefers ibv's memory, which the other providers use as well as any.
func (a *auto) Alloc(size int) ([]byte, error) {
	b, err := a.ibv.Alloc(size)
	if errors.Is(err, errors.ErrUnsupported) {
		return a.iwarp.Alloc(size)
	}
	return b, err
}

func (a *auto) Free(buf []byte) { a.ibv.Free(buf) }

// noDevice says why ibv is passed over, or returns "" if its outcome stands.
func noDevice(err error) string {
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		if devices := packetio.Devices(packetio.Root); len(devices) > 0 {
			return fmt.Sprintf("ibv: built without -tags ibv, so %s goes unused: install libibverbs-dev and librdmacm-dev, "+
				"and run CGO_ENABLED=1 go build -tags ibv", strings.Join(devices, ", "))
		}
		return "ibv: built without -tags ibv"
	case errors.Is(err, ibv.ErrNoDevice):
		return named("ibv", err).Error()
	}
	return ""
}

// named makes sure that err starts with the name of its provider.
func named(name string, err error) error {
	if strings.HasPrefix(err.Error(), name+": ") {
		return err
	}
	return fmt.Errorf("%s: %w", name, err)
}

func (a *auto) Listen(ctx context.Context, addr string) (verbs.Listener, error) {
	l, err := a.ibv.Listen(ctx, addr)
	why := noDevice(err)
	if why == "" {
		return l, err
	}
	if l, err = a.iwarp.Listen(ctx, addr); err != nil {
		return nil, fmt.Errorf("%w; %s", named("iwarp", err), why)
	}
	if local := l.Info().LocalAddr; !local.Addr().IsUnspecified() {
		// A wildcard would take UDP port 4791 from every other program on the host.
		if second, err := a.roce.Listen(ctx, local.String()); err != nil {
			why += "; " + named("roce", err).Error()
		} else {
			l = listenByBoth(l, second)
			why = "listening by roce too; " + why
		}
	}
	return notedListener{l, note(why)}, nil
}

func (a *auto) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := a.ibv.Resolve(ctx, addr, cfg)
	why := noDevice(err)
	if why == "" {
		return qp, err
	}
	qp, iwarpErr, roceErr := a.race(ctx, addr, cfg)
	switch {
	case iwarpErr == nil:
		return notedQP{qp, note(why)}, nil
	case badAddress(iwarpErr):
		return nil, iwarpErr
	case roceErr == nil && ctx.Err() == nil:
		if qp, roceErr = a.roce.Resolve(ctx, addr, cfg); roceErr == nil {
			if op, ok := errors.AsType[*verbs.OpError](iwarpErr); ok {
				iwarpErr = op.Err // the note goes with an Info, which has the address
			}
			return notedQP{qp, note(fmt.Sprintf("%v; %s", named("iwarp", iwarpErr), why))}, nil
		}
	}
	return nil, fmt.Errorf("%w; %w; %s", named("iwarp", iwarpErr), named("roce", cmp.Or(roceErr, ctx.Err())), why)
}

// badAddress reports whether err would be the same on every provider.
func badAddress(err error) bool {
	_, lookup := errors.AsType[*net.DNSError](err)
	_, syntax := errors.AsType[*net.AddrError](err)
	return lookup || syntax
}

var errOvertaken = errors.New("TCP was slower to answer than RoCE")

// race returns iwarp's queue pair, or else why there is none and the outcome of
// roce's probe. It leaves nothing running.
//
// The probe shows that a host speaks RoCE, and not that the server listens by it. So
// it comes last, once TCP has had its chance at each of the name's addresses.
func (a *auto) race(ctx context.Context, addr string, cfg verbs.QPConfig) (qp verbs.QP, iwarpErr, roceErr error) {
	targets, err := a.targets(ctx, addr)
	if err != nil {
		return nil, &verbs.OpError{Provider: "iwarp", Op: "dial", Addr: addr, Err: err}, nil
	}
	qps, errs := make([]verbs.QP, len(targets)), make([]error, len(targets))
	winner, err := dial.Race(ctx, len(targets)+1, func(ctx context.Context, i int) error {
		if i == len(targets) {
			roceErr = a.probe(ctx, addr)
			return roceErr
		}
		qps[i], errs[i] = a.iwarp.Resolve(ctx, targets[i], cfg)
		return errs[i]
	})
	for _, connected := range qps {
		switch {
		case connected == nil:
		case qp == nil:
			qp = connected
		default:
			connected.Close()
		}
	}
	switch {
	case qp != nil:
		return qp, nil, nil
	case err == nil && winner == len(targets) && errors.Is(errs[0], context.Canceled):
		return nil, errOvertaken, nil
	}
	if op, ok := errors.AsType[*verbs.OpError](errs[0]); ok && len(targets) > 1 {
		op.Addr = addr
	}
	return nil, errs[0], roceErr
}

// targets returns addr with each address of its host in place of a name that has several.
func (a *auto) targets(ctx context.Context, addr string) (targets []string, err error) {
	host, port, err := net.SplitHostPort(addr)
	if err != nil || host == "" {
		return []string{addr}, err
	}
	hosts, err := a.lookup(ctx, host)
	if len(hosts) < 2 {
		return []string{addr}, err
	}
	for _, h := range hosts {
		targets = append(targets, net.JoinHostPort(h.Unmap().String(), port))
	}
	return targets, nil
}

func (a *auto) probe(ctx context.Context, addr string) error {
	bounded, cancel := context.WithTimeout(ctx, probeTime)
	defer cancel()
	err := a.roce.Probe(bounded, addr)
	if err != nil && bounded.Err() != nil && ctx.Err() == nil {
		if card, ok := errors.AsType[*packetio.Card](err); ok {
			return card
		}
		return fmt.Errorf("no answer from UDP port 4791 in %v", probeTime) // not the caller's deadline
	}
	return err
}
