package xprt

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/internal/pin"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/worklock"
)

// A Client makes calls to one server. It outlives its connections: when one is
// lost, the next call that needs it connects again, and when one is held up by
// calls that the server does not answer, another takes its place. It is safe for
// concurrent use.
type Client struct {
	provider      verbs.Provider
	addr          string
	server        pin.Server
	remote        netip.AddrPort // of the first connection
	cfg           Config
	defaultInline bool // cfg.InlineSize was not set by the user
	observer      *observe.Observer
	rpcs          sync.Pool
	sleepers      sync.Pool // not shared, because a channel cannot leave its testing/synctest bubble

	ctx        context.Context // ends at Close
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	// A call that finds a credit free takes no lock of the Client's. It reads
	// these two, which are written under mu.
	activeConns atomic.Pointer[[]*clientConn] // those that take calls; replaced, never changed
	waiters     atomic.Int32                  // the length of queue

	roundTrip atomic.Int64 // the recent time from Send to reply, in nanoseconds; see client_overload.go
	copied    atomic.Int64 // bytes that providers hold for cancelled calls; see maxCopied

	warnedOfReplyChunk, warnedOfOddSink atomic.Bool // see client_warn.go

	xids   xidSet
	source xidSource

	// mu guards the rest. It is taken before a connection's lock, never after.
	mu       worklock.Mutex[clientWork]
	closed   bool
	counters observe.Counters // of the queue, and of connections that are gone
	draining []*clientConn
	queue    waitQueue
	redialer
	watchdog
}

var errClientClosed = fmt.Errorf("the client is closed: %w", net.ErrClosed)

// Dial connects to addr, whose port is 20049 if it has none. cfg may be nil.
// ctx bounds only this call, which does not retry. A failure to connect is an
// [*OpError].
func Dial(ctx context.Context, p verbs.Provider, addr string, cfg *Config) (*Client, error) {
	if p == nil {
		return nil, errNoProvider
	}
	settings, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	c := &Client{provider: p, addr: withPort(addr), cfg: settings}
	c.defaultInline = cfg == nil || cfg.InlineSize == 0
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.sleepers.New, c.rpcs.New = newSleeper, func() any { return new(rpc) }
	c.source.init(settings.Connections)
	c.activeConns.Store(new([]*clientConn))
	c.queue.owner = queueOwner{c}
	c.dialNow = make(chan struct{}, 1)
	c.observer = observe.New(observe.Settings(settings.Telemetry), observe.Source{
		Role:      observe.Client,
		Addr:      c.addr,
		Snapshot:  c.snapshot,
		ErrorType: errorType,
		Resume:    func() { c.run(new(clientWork)) },
	})
	for range settings.Connections {
		if err := c.connect(ctx, settings.ConnectTimeout); err != nil && !errors.Is(err, errSurplus) {
			_ = c.Close()
			return nil, &OpError{Op: "dial", Addr: c.addr, Err: err}
		}
	}
	return c, nil
}

// RemoteAddr returns the address that answered Dial. A name is not resolved again,
// since it may lead to another server: all later connections go there too.
func (c *Client) RemoteAddr() netip.AddrPort { return c.remote }

// NextXID returns a fresh XID. The sequence starts at random, so that a
// server's reply cache does not confuse two clients. With several connections
// the XIDs are not consecutive.
func (c *Client) NextXID() uint32 { return c.source.next() }

// A sleeper is a caller that waits in RoundTrip.
type sleeper struct {
	wake  chan struct{}
	done  func(*Reply, error)
	reply *Reply
	err   error
}

func newSleeper() any {
	s := &sleeper{wake: make(chan struct{}, 1)}
	s.done = func(reply *Reply, err error) {
		s.reply, s.err = reply, err
		s.wake <- struct{}{}
	}
	return s
}

// RoundTrip makes a call and waits for its reply, which the caller releases.
// An RPC-level refusal, such as PROG_UNAVAIL, is a reply like any other. An
// error is an [*OpError].
//
// Calls wait for a credit in the order of their arrival, with two exceptions
// that keep a client going in trouble. A call whose deadline is too near for it
// to finish lets others pass. And a connection that replaces a stalled one
// starts with the newest call, as the oldest is the likeliest to stall it too.
func (c *Client) RoundTrip(ctx context.Context, call *Call) (*Reply, error) {
	s := c.sleepers.Get().(*sleeper)
	if err := c.start(ctx, call, s.done, s); err != nil {
		c.sleepers.Put(s)
		return nil, c.callError(err)
	}
	if cancelled := ctx.Done(); cancelled == nil {
		<-s.wake
	} else {
		select {
		case <-s.wake:
		case <-cancelled:
			c.cancelSleeper(word(call.Msg), s, contextError(ctx))
			<-s.wake
		}
	}
	reply, err := s.reply, s.err
	s.reply, s.err = nil, nil
	c.sleepers.Put(s)
	return reply, err
}

// Start is RoundTrip for callers that want many calls in flight without a
// goroutine for each. It never blocks. Unless it returns an error, done is
// called exactly once, on another goroutine and perhaps before Start returns.
// done may call Start. It must not block, and so must not call RoundTrip or
// Close.
//
// If [Config.MaxWaiting] calls are waiting already, the error matches
// [ErrOverloaded]. A context that is shared or reused between calls costs no
// allocation.
func (c *Client) Start(ctx context.Context, call *Call, done func(*Reply, error)) error {
	if done == nil {
		return c.callError(fmt.Errorf("%w: done is nil", ErrInvalidCall))
	}
	if err := c.start(ctx, call, done, nil); err != nil {
		return c.callError(err)
	}
	return nil
}

func (c *Client) callError(err error) error { return &OpError{Op: "call", Addr: c.addr, Err: err} }

// start sends a call or queues it. If it returns an error, done is never called.
func (c *Client) start(ctx context.Context, call *Call, done func(*Reply, error), s *sleeper) error {
	size, err := measure(call, c.cfg.MaxMessage)
	if err != nil {
		return err
	}
	if ctx.Err() != nil {
		return contextError(ctx)
	}
	xid := word(call.Msg)
	record := c.observer.Call(ctx, call.Msg, size.call)
	r := c.newRPC(xid)
	if r == nil {
		err = fmt.Errorf("%w: %#x", ErrXIDInUse, xid)
		record.End(err)
		return err
	}
	r.ctx, r.call, r.size, r.deadline, r.done, r.sleeper = ctx, call, size, call.Deadline, done, s
	r.record = record

	var w clientWork
	if cc := c.lockConnFor(r); cc != nil {
		cc.take(r)
		cc.send(r)
		// A blocking caller yields before it writes if other calls are in
		// flight, so that their callers' next calls leave in the same write.
		cc.unlockAndFlush(&w, s != nil && cc.calls.len > 1)
		if w == (clientWork{}) {
			return nil
		}
	} else if err = c.enqueue(r, &w); err != nil {
		record.End(err)
		c.recycle(r)
	}
	c.runOffCaller(&w)
	return err
}

// lockConnFor returns a connection that can take a new call at once, with its
// lock held. It returns nil if the call must go through the queue.
func (c *Client) lockConnFor(r *rpc) *clientConn {
	if c.waiters.Load() > 0 || c.observer.Backlogged() {
		return nil
	}
	conns := c.active()
	for i := range conns {
		cc := conns[0]
		if len(conns) > 1 { // see xidSource
			cc = conns[(r.xid+uint32(i))%uint32(len(conns))]
		}
		cc.mu.Lock()
		if cc.hasCredit() && cc.inWindow() && !cc.calls.hasPassed(r.deadline) {
			return cc
		}
		cc.mu.UnlockWithNoWork()
	}
	return nil
}

// active returns the connections that take calls, or did until a moment ago.
func (c *Client) active() []*clientConn { return *c.activeConns.Load() }

// allConns returns the active connections and then the draining ones. It needs mu.
func (c *Client) allConns() []*clientConn { return slices.Concat(c.active(), c.draining) }

// Conns describes the connections that are open. Those that have been replaced,
// and are only finishing their calls, come last.
func (c *Client) Conns() []ConnInfo {
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	var infos []ConnInfo
	for _, cc := range c.allConns() {
		cc.mu.Lock()
		if !cc.ended() {
			infos = append(infos, cc.connInfo(cc.credits))
		}
		cc.mu.UnlockWithNoWork()
	}
	return infos
}

// Stats returns the client's counters. It works after Close too.
func (c *Client) Stats() Stats { return statsOf(c.snapshot(), c.observer) }

func (c *Client) snapshot() *observe.Counters {
	var s observe.Counters
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	s.Add(&c.counters)
	for _, cc := range c.allConns() {
		cc.addTo(&s)
	}
	return &s
}

// Close ends the calls in flight and the connections. When it returns, no
// buffer is in use, and every span has been made unless the tracer has held it
// up for a second. It does not wait for backchannel handlers, whose context it
// cancels.
func (c *Client) Close() error {
	c.mu.Lock()
	c.closed = true
	c.cancel()
	for _, cc := range c.allConns() {
		cc.mu.Lock()
		cc.fail(errClientClosed)
		cc.mu.UnlockWithNoWork()
	}
	c.failWaiting(errClientClosed)
	c.queue.stop()
	c.stopWatchdog()
	c.unlockAndRun()
	c.goroutines.Wait()
	c.observer.Close(context.Background())
	return nil
}
