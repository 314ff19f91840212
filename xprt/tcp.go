package xprt

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// A TCPClient makes calls to one server over TCP, or over any other stream,
// with record marking (RFC 5531, section 11). It takes the same calls as a
// [Client], and has the same errors, reconnecting and telemetry. It is safe for
// concurrent use.
//
// A call is copied once on its way out. Sinks are never written to directly:
// [Reply.Payload] copies the data there. A reply may be longer than
// [Call.MaxReply], up to [Config.MaxMessage].
type TCPClient struct {
	dial     func(ctx context.Context, addr string) (net.Conn, error)
	addr     string
	cfg      Config
	observer *observe.Observer
	lastXID  atomic.Uint32
	spare    sync.Pool // of *tcpCall; not shared, because a channel cannot leave its testing/synctest bubble

	credits chan struct{} // holds a token for each call in flight
	work    chan struct{} // wakes one connection's writer when calls wait
	hurry   chan struct{} // cuts short the pause before an attempt to connect

	ctx        context.Context // ends at Close
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	// mu guards the rest, and every connection and call. No I/O and no copy of
	// a message happens under it.
	mu       sync.Mutex
	closed   bool
	counters observe.Counters
	calls    map[uint32]*tcpCall
	waiting  []*tcpCall // for a writer, oldest first
	open     []*tcpConn // the connections that take calls
	draining []*tcpConn // those that only wait for replies

	redialing   bool
	attempts    int   // to connect, since a new connection last had a reply
	replaced    int   // connections retired since then
	lastFailure error // of a connection, or of an attempt to make one
}

// A tcpCall is the client's state for one call.
type tcpCall struct {
	xid        uint32
	frame      *record.Buffer // the call as it is written, with its record mark
	atMostOnce bool
	ended      chan struct{}
	deadline   *time.Timer  // belongs to the caller's goroutine
	holds      atomic.Int32 // the caller, and each writer that reads frame

	queued bool       // it is in TCPClient.waiting
	on     []*tcpConn // the connections that may answer it, oldest first
	sends  int
	resend *time.Timer
	record *observe.Record

	reply *record.Buffer // with err, the outcome
	err   error
}

// DialTCP connects to addr, a host and a port. ctx bounds only this call, which
// does not retry.
//
// dial makes each connection, for example from a reserved port or with TLS. It
// may be nil, for plain TCP. So may cfg, of which InlineSize, CancelGrace and
// NoRemoteInvalidation do not apply. Credits times Connections is the most
// calls in flight. KeepAlive sets TCP's own probes, which the system sends only
// while it has no data to deliver.
func DialTCP(ctx context.Context, dial func(ctx context.Context, addr string) (net.Conn, error), addr string, cfg *Config) (*TCPClient, error) {
	settings, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	if dial == nil {
		dial = new(reserved.Dialer).Dial
	}
	c := &TCPClient{
		dial: dial, addr: addr, cfg: settings, calls: make(map[uint32]*tcpCall),
		credits: make(chan struct{}, settings.Credits*settings.Connections),
		work:    make(chan struct{}, 1),
		hurry:   make(chan struct{}, 1),
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.spare.New = func() any { return &tcpCall{ended: make(chan struct{}, 1)} }
	c.lastXID.Store(rand.Uint32())
	c.observer = observe.New(observe.Settings(settings.Telemetry), observe.Source{Role: observe.TCPClient, Addr: addr, Snapshot: c.snapshot, ErrorType: errorType})

	c.mu.Lock()
	c.redialing = true // so that the loss of an early connection starts no second dialler
	c.mu.Unlock()
	for range settings.Connections {
		if err := c.connect(ctx); err != nil {
			_ = c.Close()
			return nil, &OpError{Op: "dial", Addr: addr, Err: err}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.redialing = false
	c.startRedial()
	return c, nil
}

// NextXID returns a fresh XID, as [Client.NextXID] does.
func (c *TCPClient) NextXID() uint32 { return c.lastXID.Add(1) }

// RoundTrip makes a call and waits for its reply, which the caller releases.
// An RPC-level refusal, such as PROG_UNAVAIL, is a reply like any other.
// Every error is an [*OpError].
func (c *TCPClient) RoundTrip(ctx context.Context, call *Call) (*Reply, error) {
	reply, err := c.roundTrip(ctx, call)
	if err != nil {
		return nil, &OpError{Op: "call", Addr: c.addr, Err: err}
	}
	return reply, nil
}

func (c *TCPClient) roundTrip(ctx context.Context, call *Call) (*Reply, error) {
	size, err := measure(call, c.cfg.MaxMessage)
	switch {
	case err != nil:
		return nil, err
	case ctx.Err() != nil:
		return nil, contextError(ctx)
	case !call.Deadline.IsZero() && time.Until(call.Deadline) <= 0:
		return nil, context.DeadlineExceeded
	}
	if c.observer.Backlogged() {
		if err := c.awaitTracer(ctx, call.Deadline); err != nil {
			return nil, err
		}
	}
	r := c.spare.Get().(*tcpCall)
	r.xid, r.atMostOnce = word(call.Msg), call.AtMostOnce
	r.holds.Store(1)
	r.record = c.observer.Call(ctx, call.Msg, size.call)

	expired := r.expiry(call.Deadline)
	if err := c.takeCredit(ctx, r, expired); err != nil {
		c.mu.Lock()
		c.settle(r, nil, err)
		c.mu.Unlock()
	} else {
		r.frame = tcpFrame(call.Msg, call.Payloads, size.call)
		c.exchange(ctx, r, expired)
		<-c.credits
	}
	if expired != nil {
		r.deadline.Stop()
	}
	return c.conclude(r, call.Sinks)
}

// awaitTracer holds a call back while a lossless tracer is behind.
func (c *TCPClient) awaitTracer(ctx context.Context, deadline time.Time) error {
	wait, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	if !deadline.IsZero() {
		defer time.AfterFunc(time.Until(deadline), cancel).Stop()
	}
	c.observer.WaitBacklog(wait)
	switch {
	case wait.Err() == nil:
		return nil
	case ctx.Err() != nil:
		return contextError(ctx)
	case c.ctx.Err() != nil:
		return errClientClosed
	}
	return context.DeadlineExceeded
}

// expiry returns a channel that delivers at the deadline, or nil if there is none.
func (r *tcpCall) expiry(deadline time.Time) <-chan time.Time {
	switch {
	case deadline.IsZero():
		return nil
	case r.deadline == nil:
		r.deadline = time.NewTimer(time.Until(deadline))
	default:
		r.deadline.Reset(time.Until(deadline))
	}
	return r.deadline.C
}

// tcpFrame copies a message of that whole size into one record. The copy lets a
// cancelled caller have its buffers back while a write is blocked half way.
func tcpFrame(msg []byte, payloads []Payload, size int) *record.Buffer {
	frame, mark := record.Get(record.MarkLen+size), record.Mark(size)
	frame.B = rpcmsg.AppendWhole(append(frame.B[:0], mark[:]...), msg, payloads)
	return frame
}

// takeCredit waits until the call may be in flight. The credits bound the
// memory that frames take, however many callers there are.
func (c *TCPClient) takeCredit(ctx context.Context, r *tcpCall, expired <-chan time.Time) (err error) {
	select {
	case c.credits <- struct{}{}:
		return nil
	default:
	}
	began := time.Now()
	select {
	case c.credits <- struct{}{}:
	case <-ctx.Done():
		err = contextError(ctx)
	case <-expired:
		err = context.DeadlineExceeded
	case <-c.ctx.Done():
		err = errClientClosed
	}
	wait := time.Since(began)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.counters.N[observe.CreditWaits]++
	c.counters.N[observe.CreditWaitNanos] += uint64(wait)
	r.record.Waited(wait)
	return err
}

// exchange hands the call to the connections, and waits until it has ended.
func (c *TCPClient) exchange(ctx context.Context, r *tcpCall, expired <-chan time.Time) {
	c.mu.Lock()
	err := c.admit(r)
	if err != nil {
		c.settle(r, nil, err)
	}
	c.mu.Unlock()
	if err != nil {
		return
	}
	select {
	case <-r.ended:
		return
	case <-ctx.Done():
		err = contextError(ctx)
	case <-expired:
		err = context.DeadlineExceeded
	}
	c.mu.Lock()
	if c.calls[r.xid] == r {
		c.finish(r, nil, err)
	}
	c.mu.Unlock()
	<-r.ended
}

// admit enters a new call in the table and queues it.
func (c *TCPClient) admit(r *tcpCall) error {
	switch {
	case c.closed:
		return errClientClosed
	case len(c.open) == 0 && c.cfg.Reconnects == ReconnectNever:
		return c.lost()
	case c.calls[r.xid] != nil || slices.ContainsFunc(c.open, func(cc *tcpConn) bool { return cc.has(r.xid) }):
		return fmt.Errorf("%w: %#x", ErrXIDInUse, r.xid)
	}
	c.calls[r.xid] = r
	c.enqueue(len(c.waiting), r)
	return nil
}

// enqueue puts a call at that place among those that wait for a writer.
func (c *TCPClient) enqueue(at int, r *tcpCall) {
	r.queued = true
	r.record.Await(trace.ForCredit)
	c.waiting = slices.Insert(c.waiting, at, r)
	nudge(c.work)
	c.startRedial()
}

func (c *TCPClient) dequeue(r *tcpCall) {
	if r.queued {
		i := slices.Index(c.waiting, r)
		r.queued, c.waiting = false, slices.Delete(c.waiting, i, i+1)
	}
}

// nudge leaves a token in a channel with room for one, unless it has one already.
func nudge(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// finish ends a call that is in the table, and wakes its caller.
func (c *TCPClient) finish(r *tcpCall, reply *record.Buffer, err error) {
	delete(c.calls, r.xid)
	c.dequeue(r)
	r.stopResend()
	for len(r.on) > 0 {
		r.on[0].abandon(r)
	}
	c.settle(r, reply, err)
	r.ended <- struct{}{}
}

// settle notes and counts a call's outcome.
func (c *TCPClient) settle(r *tcpCall, reply *record.Buffer, err error) {
	c.counters.N[observe.Calls]++
	if err != nil {
		c.counters.N[observe.Errors]++
		if r.sends > 0 {
			err = sentError{err}
		}
	}
	r.record.End(err)
	r.reply, r.err, r.record = reply, err, nil
}

// conclude lets go of a call that has ended, and returns its outcome.
func (c *TCPClient) conclude(r *tcpCall, sinks [][]byte) (*Reply, error) {
	msg, err := r.reply, r.err
	c.release(r)
	if err != nil {
		return nil, err
	}
	reply := newReply()
	reply.Msg, reply.record = msg.B, msg
	for _, sink := range sinks {
		reply.Placed = append(reply.Placed, sink[:0:len(sink)])
	}
	return reply, nil
}

// release drops one hold on a call. The last frees it.
func (c *TCPClient) release(r *tcpCall) {
	if r.holds.Add(-1) == 0 {
		r.frame.Release()
		r.frame, r.reply, r.err, r.sends = nil, nil, nil, 0
		c.spare.Put(r)
	}
}

// Stats returns the client's counters, of which those for chunks, memory
// regions and completions stay zero. It works after Close too.
func (c *TCPClient) Stats() Stats { return statsOf(c.snapshot(), c.observer) }

func (c *TCPClient) snapshot() *observe.Counters {
	var s observe.Counters
	c.mu.Lock()
	defer c.mu.Unlock()
	s.Add(&c.counters)
	s.N[observe.Connections] = uint64(len(c.open) + len(c.draining))
	s.N[observe.Credits] = uint64(len(c.open) * c.cfg.Credits)
	s.N[observe.InFlight] = uint64(len(c.calls))
	return &s
}

// Close ends the calls in flight and the connections. It does not wait for
// backchannel handlers, whose context it cancels.
func (c *TCPClient) Close() error {
	c.mu.Lock()
	c.closed = true
	for _, r := range c.calls {
		c.finish(r, nil, errClientClosed)
	}
	for _, cc := range slices.Concat(c.open, c.draining) {
		cc.end(nil)
	}
	c.mu.Unlock()
	c.cancel()
	c.goroutines.Wait()
	c.observer.Close(context.Background())
	return nil
}
