// Package faulty wraps a software provider for tests. It makes any step fail,
// gives the provider a NIC's limits and latency, and keeps a ledger of the
// memory that the provider and the peer may touch.
package faulty

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// ErrInjected is the cause of every failure that a Hook asks for.
var ErrInjected = errors.New("injected fault")

// A Step is a point at which a fault can strike.
type Step uint8

// The steps.
const (
	Connect Step = iota
	Alloc
	AllocMR
	Map
	PostRecv
	PostSend // each request of a chain
	Run      // a send request is about to run
	Complete // a successful completion is about to be delivered
)

func (s Step) String() string {
	return [...]string{"Connect", "Alloc", "AllocMR", "Map", "PostRecv", "PostSend", "Run", "Complete"}[s]
}

// A Fault is what happens at a Step.
type Fault uint8

// The faults.
const (
	None  Fault = iota
	Fail        // the step fails
	Reset       // the connection ends, and the step goes ahead
	Stall       // at Run, with Latency: the send queue stops until the connection ends
)

// Config describes the wrapper. The zero value only keeps the ledger.
type Config struct {
	// Hook chooses the fault for a step. op is set from PostRecv on. It runs
	// concurrently and under the caller's locks, and must not block.
	Hook func(step Step, op verbs.Opcode) Fault

	// Latency, if set, says how long each send request waits before it runs, and
	// each completion before it is delivered. Both keep their order.
	Latency func() time.Duration

	// SendDepth, RecvDepth and MaxMap, unless zero, limit the queues and the
	// bytes in one MR.
	SendDepth, RecvDepth, MaxMap int

	// NoDetach and NoRemoteInvalidation withhold those capabilities.
	NoDetach, NoRemoteInvalidation bool

	// Lend passes on the inner provider's lending of receive buffers. Without it the
	// user must post its own, as on a NIC.
	Lend bool

	// SameKey wraps an MR's tag all the way round at each Map.
	SameKey bool

	// KeysRecur only claims that capability.
	KeysRecur bool

	// Tamper may change a send request before the ledger sees it, to stand in
	// for a bug in the poster.
	Tamper func(*verbs.SendWR)
}

// A Provider is a [verbs.Provider].
type Provider struct {
	inner verbs.Provider
	cfg   Config

	mu        sync.Mutex // guards the ledger, which includes that of each queue pair
	allocated map[*byte][]byte
	qps       map[*qp]bool
	breaches  []error
}

// New wraps inner.
func New(inner verbs.Provider, cfg Config) *Provider {
	return &Provider{inner: inner, cfg: cfg, allocated: map[*byte][]byte{}, qps: map[*qp]bool{}}
}

func (p *Provider) fault(step Step, op verbs.Opcode) Fault {
	if p.cfg.Hook == nil {
		return None
	}
	return p.cfg.Hook(step, op)
}

// Name implements [verbs.Provider].
func (p *Provider) Name() string { return p.inner.Name() }

func (p *Provider) limit(cfg verbs.QPConfig) verbs.QPConfig {
	return verbs.QPConfig{SendDepth: cmp.Or(p.cfg.SendDepth, cfg.SendDepth), RecvDepth: cmp.Or(p.cfg.RecvDepth, cfg.RecvDepth)}
}

// Resolve implements [verbs.Provider].
func (p *Provider) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	return p.wrap(cfg, func(cfg verbs.QPConfig) (verbs.QP, error) { return p.inner.Resolve(ctx, addr, cfg) })
}

// Listen implements [verbs.Provider].
func (p *Provider) Listen(ctx context.Context, addr string) (verbs.Listener, error) {
	l, err := p.inner.Listen(ctx, addr)
	if err != nil {
		return nil, err
	}
	return listener{l, p}, nil
}

type listener struct {
	verbs.Listener
	p *Provider
}

func (l listener) Info() verbs.Info {
	info := l.Listener.Info()
	info.Provider = l.p
	return info
}

func (l listener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	req, err := l.Listener.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return request{req, l.p}, nil
}

type request struct {
	verbs.ConnRequest
	p *Provider
}

func (r request) Open(cfg verbs.QPConfig) (verbs.QP, error) {
	return r.p.wrap(cfg, r.ConnRequest.Open)
}

func injected(step Step) error { return fmt.Errorf("%w at %v", ErrInjected, step) }
