package xprt

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/xprt/internal/calls"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/policy"
	"github.com/xprtrdma/xprtrdma/xprt/internal/worklock"
)

// A Client makes calls to one server, over RDMA or over TCP. It outlives its
// connections: when one is lost, the next call that needs it connects again, and when
// one is held up by calls that the server does not answer, another takes its place. It
// is safe for concurrent use.
type Client struct {
	// The Client owns the XIDs, the calls that wait (client_queue.go) and the set of
	// connections (client_redial.go). A clientConn owns the calls that hold its credits,
	// and its wire owns how they travel.

	// open returns a connection with its wire, ready for the Client to adopt.
	open func(context.Context, *Client) (*clientConn, error)

	addr      string
	remote    netip.AddrPort // of the first connection
	cfg       Config
	longCalls bool // InlineSize is the default, so longCallInline may apply
	observer  *observe.Observer
	rpcs      sync.Pool
	sleepers  sync.Pool // not shared, because a channel cannot leave its testing/synctest bubble

	ctx        context.Context // ends at Close
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	// A call that finds a credit free takes no lock of the Client's. It reads
	// these two, which are written under mu.
	activeConns atomic.Pointer[[]*clientConn] // those that take calls; replaced, never changed
	waiters     atomic.Int32                  // the length of queue

	roundTrip atomic.Int64 // a policy.RoundTrip; of two samples at one moment, one may be lost
	xids      calls.XIDSet
	source    calls.XIDSource

	// mu guards the rest. It is taken before a connection's lock, never after.
	mu       worklock.Mutex[clientWork]
	closed   bool
	counters observe.Counters // of the queue, and of connections that are gone
	queue    waitQueue
	connSet
}

var errClientClosed = fmt.Errorf("the client is closed: %w", net.ErrClosed)

// newClient returns a client whose connections open makes.
func newClient(ctx context.Context, addr string, cfg *Config, role observe.Role, open func(context.Context, *Client) (*clientConn, error)) (*Client, error) {
	settings, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	c := &Client{open: open, addr: addr, cfg: settings, longCalls: cfg == nil || cfg.InlineSize == 0}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.sleepers.New, c.rpcs.New = newSleeper, func() any { return new(rpc) }
	c.source.Init(settings.Connections)
	c.activeConns.Store(new([]*clientConn))
	c.queue.init(queueOwner{c})
	c.redial = policy.Redial{Limit: settings.Reconnects, Timeout: settings.ConnectTimeout, MaxBackoff: settings.MaxBackoff}
	c.watchdog.Ring = c.lookForStalls
	c.dialNow = make(chan struct{}, 1)
	c.observer = observe.New(observe.Settings(settings.Telemetry), observe.Source{
		Role:      role,
		Addr:      addr,
		Snapshot:  c.snapshot,
		ErrorType: errorType,
		Resume:    func() { c.run(new(clientWork)) },
	})
	c.dialling = true // so that the loss of an early connection starts no second dialler
	for range settings.Connections {
		if err := c.connect(ctx, settings.ConnectTimeout); err != nil {
			_ = c.Close()
			return nil, &OpError{Op: "dial", Addr: addr, Err: err}
		}
	}
	c.mu.Lock()
	c.dialling = false
	c.reviewConns()
	c.unlockAndRun()
	return c, nil
}

// RemoteAddr returns the address that answered first. A name is not resolved again,
// since it may lead to another server: all later connections go there too.
func (c *Client) RemoteAddr() netip.AddrPort { return c.remote }

// NextXID returns a fresh XID. The sequence starts at random, so that a
// server's reply cache does not confuse two clients. With several connections
// the XIDs are not consecutive.
func (c *Client) NextXID() uint32 { return c.source.Next() }

// A sleeper is a caller that waits in RoundTrip.
type sleeper struct {
	xid   uint32 // of its call, whose Msg BeforeSend may be changing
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
			c.cancelSleeper(s, contextError(ctx))
			<-s.wake
		}
	}
	reply, err := s.reply, s.err
	s.reply, s.err = nil, nil
	c.sleepers.Put(s)
	return reply, err
}

// cancelSleeper cancels the call that s waits for, wherever it is. If it is
// nowhere, it has ended, or is on its way to the queue, where mayWait ends it.
func (c *Client) cancelSleeper(s *sleeper, cause error) {
	c.mu.Lock()
	if r := c.queue.Get(s.xid); r != nil && r.sleeper == s {
		c.giveUpWaiting(r, cause)
		c.unlockAndRun()
		return
	}
	// A call that has left the queue is on one of these, and does not move from
	// one to another but through the queue.
	conns := c.allConns()
	c.mu.UnlockWithNoWork()
	for _, cc := range conns {
		cc.Lock()
		if r := cc.calls.Get(s.xid); r != nil && r.sleeper == s {
			cc.abort(r, cause)
			cc.UnlockAndRun()
			return
		}
		cc.mu.UnlockWithNoWork()
	}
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
	if s != nil {
		s.xid = xid
	}
	r := c.newRPC(xid)
	if r == nil {
		err = fmt.Errorf("%w: %#x", ErrXIDInUse, xid)
		c.observer.Call(ctx, call.Msg, size.Call).End(err)
		return err
	}
	r.ctx, r.call, r.size, r.deadline = ctx, call, size, call.Deadline
	r.done, r.sleeper = done, s
	r.note.Call(ctx, c.observer, call.Msg, size.Call)

	var w clientWork
	if cc := c.lockConnFor(r); cc != nil {
		cc.take(r)
		cc.wire.send(r)
		// A blocking caller yields before it writes if other calls are in
		// flight, so that their callers' next calls leave in the same write.
		cc.unlockAndFlush(&w, s != nil && cc.calls.Len() > 1)
		if w.isEmpty() {
			return nil
		}
	} else if err = c.enqueue(r, &w); err != nil {
		r.note.End(err)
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
		if len(conns) > 1 { // see calls.XIDSource
			cc = conns[(r.XID+uint32(i))%uint32(len(conns))]
		}
		cc.mu.Lock()
		if cc.hasCredit() && cc.window.Admits(cc.calls.Len()) && !cc.calls.hasPassed(r.deadline) {
			return cc
		}
		cc.mu.UnlockWithNoWork()
	}
	return nil
}

// Conns describes the connections that are open. Those that have been replaced,
// and are only finishing their calls, come last.
func (c *Client) Conns() []ConnInfo {
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	var infos []ConnInfo
	for _, cc := range c.allConns() {
		cc.mu.Lock()
		if !cc.ended() {
			infos = append(infos, cc.wire.connInfo(cc.credits))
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
		cc.wire.fail(errClientClosed)
		cc.mu.UnlockWithNoWork()
	}
	c.failWaiting(errClientClosed)
	c.queue.stop()
	c.watchdog.Stop()
	c.unlockAndRun()
	c.goroutines.Wait()
	c.observer.Close(context.Background())
	return nil
}

// A clientWork is what has been decided under one of a client's locks, and is still to
// be done. Under a lock, code only decides. Whoever drops the lock then starts the I/O
// that was posted, frees what ended calls held, sends waiting calls on the credits that
// came free, and calls back the callers.
type clientWork struct {
	ended calls.List[rpc] // calls whose resources are to be freed, and whose callers told
	again calls.List[rpc] // calls that have left their connection unanswered, to go back in the queue

	recovered *clientConn // a connection that had stalled has had a reply
	proven    bool        // a new connection has had one
	wantsDial bool        // a connection has asked to be replaced
}

// concernsConns reports whether any of the work needs the Client's lock.
func (w *clientWork) concernsConns() bool {
	return !w.again.Empty() || w.recovered != nil || w.proven || w.wantsDial
}

func (w *clientWork) isEmpty() bool { return w.ended.Empty() && !w.concernsConns() }

func (w *clientWork) add(more *clientWork) {
	w.ended.MoveFrom(&more.ended)
	w.again.MoveFrom(&more.again)
	w.recovered = cmp.Or(w.recovered, more.recovered)
	w.proven = w.proven || more.proven
	w.wantsDial = w.wantsDial || more.wantsDial
}

// unlockAndRun drops the Client's lock and does all that was left for then, which may
// run the user's callbacks.
func (c *Client) unlockAndRun() {
	var w clientWork
	c.mu.UnlockTakingWork(&w)
	c.run(&w)
}

// unlockAdding drops the Client's lock and adds its work to w.
func (c *Client) unlockAdding(w *clientWork) {
	var more clientWork
	c.mu.UnlockTakingWork(&more)
	w.add(&more)
}

// run does the work. No lock may be held.
func (c *Client) run(w *clientWork) {
	c.moveCalls(w)
	if !w.ended.Empty() {
		c.tellCallers(w.ended)
	}
}

// runOffCaller is run for a goroutine on which callbacks must not run, so they
// get one of their own. Inside Start the user may hold a lock that a callback
// needs, and the goroutine that dials must outlast whatever a callback does.
func (c *Client) runOffCaller(w *clientWork) {
	c.moveCalls(w)
	if !w.ended.Empty() {
		go c.tellCallers(w.ended)
	}
}

// moveCalls does all of the work but the callbacks. It comes first so that the
// server is busy again while they run, and so that a call which a callback
// starts does not pass those that wait.
func (c *Client) moveCalls(w *clientWork) {
	freeAttempts(&w.ended)
	if w.concernsConns() {
		freeAttempts(&w.again)
		c.mu.Lock()
		if w.proven {
			c.redial.Answered()
		}
		if w.recovered != nil {
			c.reinstate(w.recovered)
		}
		c.requeue(&w.again)
		c.reviewConns()
		c.unlockAdding(w)
	}
	if c.waiters.Load() > 0 {
		c.dispatch(w)
		freeAttempts(&w.ended) // of calls that could not be sent
	}
}

// tellCallers recycles calls that have ended, and runs their callbacks.
func (c *Client) tellCallers(ended calls.List[rpc]) {
	defer func() {
		// A callback that ends its goroutine, as testing.T.Fatal does, must not
		// cost the other calls theirs.
		if !ended.Empty() {
			go c.tellCallers(ended)
		}
	}()
	for r := ended.Front(); r != nil; r = ended.Front() {
		ended.Remove(&r.Entry)
		xid, async := r.XID, r.sleeper == nil
		done, reply, err := r.done, r.reply, r.err
		settled, answered := r.settled, r.answered
		c.recycle(r) // first, since the callback may use the XID again
		if err != nil {
			err = c.callError(err)
		}
		switch {
		case settled == nil:
		case answered:
			settled(nil)
		default:
			settled(err)
		}
		switch {
		case done == nil: // It is a placeholder, whose caller left long ago.
		case async && c.cfg.Connections > 1:
			c.source.Steer(xid, func() { done(reply, err) })
		default:
			done(reply, err)
		}
	}
}
