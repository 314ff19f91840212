package xprt

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/frwr"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/bufpool"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/worklock"
)

// maxIdleBytes is the most that the process's clients keep for reuse, in Reply
// chunks and send buffers that no call holds. A gateway has a client for each of its own.
const maxIdleBytes = 64 << 20

var idleBuffers = bufpool.Allowance{Limit: maxIdleBytes}

// A clientConn is one connection of a Client. It is thrown away whole after any
// failure.
type clientConn struct {
	// These do not change once the connection is open, and the pools have locks
	// of their own.
	client     *Client
	ctx        context.Context // of backchannel handlers
	stop       context.CancelCauseFunc
	maxCredits int // what calls ask for
	reserved   int // Receives that are not for replies
	mrs        *frwr.Pool
	buffers    *bufpool.Pool
	// zeroed has the Reply chunks, cleared, so that a server which claims more
	// than it wrote cannot bring back another call's bytes.
	zeroed *bufpool.Pool

	header rpcrdma.Header // of the message being received; belongs to the receive handler

	// mu guards the rest. It is dropped by UnlockAndRun; see client_work.go.
	mu worklock.Mutex[clientWork]
	endpoint
	counters  observe.Counters
	calls     callSet // each holds a credit
	credits   int     // the server's latest grant
	window    window
	keys      int    // that calls have registered; each may yet need a slot for a LOCAL_INV
	lastSeq   uint64 // counts the calls that it has taken
	replies   uint64
	backCalls int // backchannel handlers that are running

	marshallers int           // calls in state marshalling that have dropped the lock
	marshalled  chan struct{} // if set, is closed when the last of them is back

	whyStale error // from state stale on
	silence  silence
	pulse    pulse
}

// trim implements endpointOwner.
func (cc *clientConn) trim() {
	cc.calls.trim()
	cc.client.xids.trim()
}

// connect adds a connection, within the timeout. No lock may be held.
func (c *Client) connect(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %v", timeout))
	defer cancel()
	reserved := spareReceives
	if c.cfg.Backchannel != nil {
		reserved += backCredits
	}
	// A usual call takes up to five slots: two REG_MRs, a Send and two LOCAL_INVs.
	// hasCredit keeps half of all slots free.
	qp, err := c.provider.Resolve(ctx, c.server.Addr(c.addr), verbs.QPConfig{SendDepth: 6*c.cfg.Credits + 128, RecvDepth: c.cfg.Credits + reserved})
	if err != nil {
		return err
	}

	// A new connection has one credit until its first reply (RFC 8166, 3.3.3).
	cc := &clientConn{client: c, credits: 1, reserved: reserved, mrs: frwr.NewPool(qp)}
	provider := qp.Info().Provider
	cc.buffers, cc.zeroed = bufpool.New(provider, maxIdleBytes).Within(&idleBuffers), bufpool.New(provider, maxIdleBytes).Within(&idleBuffers)
	cc.calls.owner = cc
	cc.init(cc, qp, c.observer, &cc.counters, cc.buffers)
	cc.ctx, cc.stop = context.WithCancelCause(c.ctx)

	err = cc.handshake(ctx)
	if err == nil {
		if !c.remote.IsValid() {
			c.remote = qp.Info().RemoteAddr
			c.server.Answered(c.addr, c.remote.Addr())
		}
		err = c.adopt(cc)
	}
	if err != nil {
		qp.Disconnect(err)
		c.runOffCaller(cc.teardown())
	}
	return err
}

// handshake posts the first Receives and opens the queue pair.
func (cc *clientConn) handshake(ctx context.Context) error {
	cfg := &cc.client.cfg
	cc.maxCredits = min(cfg.Credits, cc.info.Caps.RecvDepth-cc.reserved)
	if cc.maxCredits < 1 {
		return fmt.Errorf("the device's receive queue has only %d slots", cc.info.Caps.RecvDepth)
	}
	cc.openWindow()
	cc.remoteInv = cc.info.Caps.RemoteInvalidation && !cfg.NoRemoteInvalidation
	cc.receiveSize = max(cfg.InlineSize, linuxInline) // Linux's server ignores a smaller size
	var err error
	cc.mu.Lock()
	if !cc.borrowReceives(cc.maxCredits + cc.reserved) {
		err = cc.addReceives(cc.reserved + 1)
	}
	cc.mu.UnlockWithNoWork()
	if err != nil {
		return err
	}
	private := rpcrdma.PrivateData{RemoteInvalidation: cc.remoteInv, SendSize: cfg.InlineSize, RecvSize: cfg.InlineSize}
	return cc.qp.Connect(ctx, verbs.ConnParam{PrivateData: cc.trace.AppendOffer(private.Append(nil)), ResponderResources: clientReadDepth, InitiatorDepth: 1})
}

// adopt makes a connection that has opened one of the active ones, in place of a
// stale one if need be, and starts the goroutine that looks after it.
func (c *Client) adopt(cc *clientConn) error {
	c.mu.Lock()
	if err := c.makeRoom(); err != nil {
		c.mu.UnlockWithNoWork()
		return err
	}
	active := append(slices.Clone(c.active()), cc)
	c.activeConns.Store(&active)
	cc.mu.Lock() // first, so that a teardown waits until the connection has started
	c.goroutines.Go(func() {
		defer func() { c.run(cc.teardown()) }()
		cc.supervise(c.cfg.KeepAlive)
	})
	c.mu.UnlockWithNoWork()

	cc.agree(c.cfg.InlineSize, cc.qp.Info().Peer)
	if cc.peerStated { // so later Receives need be no larger than it has said
		cc.receiveSize = max(cc.inlineRecv, linuxInline)
	}
	if cc.trace.Propagates() {
		cc.trailerLen = observe.TrailerLen
		cc.inlineSend -= cc.trailerLen
	}
	cc.start()
	var w clientWork
	cc.unlockAndFlush(&w, false)
	c.runOffCaller(&w) // which sends the first waiting call
	return nil
}

// teardown frees a connection that has ended, and ends its calls or queues them
// again. It returns the work that is left. No lock may be held.
func (cc *clientConn) teardown() *clientWork {
	c := cc.client
	cc.mu.Lock()
	cc.state = failed
	if cc.marshallers > 0 { // No more can start, and these use the MRs and the pools.
		cc.marshalled = make(chan struct{})
	}
	marshalled := cc.marshalled
	cc.mu.UnlockWithNoWork()
	if marshalled != nil {
		<-marshalled
	}
	cause := cc.closeQP()
	cc.stop(cause)

	w := new(clientWork)
	cc.mu.Lock()
	cc.release(cause)
	cc.recoverCalls(cause)
	cc.calls.stop()
	cc.pulse.stop()
	cc.unlockAndFlush(w, false)
	c.freeAttempts(w)
	cc.buffers.Close()
	cc.zeroed.Close()

	c.mu.Lock()
	c.forget(cc, cause, &w.again)
	c.unlockAdding(w)
	return w
}

// recoverCalls deals with the calls of a connection whose queue pair is closed,
// so that the peer has lost its access to all of them. Those that are still
// wanted are sent again, with the same XID and new chunks (RFC 8167, 5.4).
func (cc *clientConn) recoverCalls(cause error) {
	c := cc.client
	lost := connLost(cause)
	closing := c.ctx.Err() != nil
	if closing {
		lost = errClientClosed
	}
	for _, r := range slices.SortedFunc(cc.calls.all, func(a, b *rpc) int { return cmp.Compare(a.seq, b.seq) }) {
		switch {
		case r.state == abandoned:
			cc.dropPlaceholder(r)
		case r.state == unmapping:
			cc.settle(r)
		case r.cause != nil:
			cc.end(r, nil, r.cause)
		case closing || r.sends > 0 && (r.call.AtMostOnce || r.sends > c.cfg.Reconnects):
			cc.end(r, nil, lost)
		default:
			cc.sendElsewhere(r)
		}
	}
}

// addTo adds the connection's counters and levels to a snapshot.
func (cc *clientConn) addTo(s *observe.Counters) {
	cc.mu.Lock()
	defer cc.mu.UnlockWithNoWork()
	s.Add(&cc.counters)
	if cc.state != closed {
		s.AddWire(cc.qp.Info())
	}
	mrs, inUse := cc.mrs.Size()
	s.N[observe.Connections]++
	s.N[observe.Credits] += uint64(cc.credits)
	s.N[observe.InFlight] += uint64(cc.calls.len)
	s.N[observe.MRs] += uint64(mrs)
	s.N[observe.MRsInUse] += uint64(inUse)
}

// hasCredit reports whether the connection can take a call (RFC 8166, 3.3.1).
// Every key will need a slot for its LOCAL_INV, so a credit includes room in the
// send queue.
func (cc *clientConn) hasCredit() bool {
	return cc.calls.len < cc.credits && (cc.state == open || cc.state == stale) && cc.sq.Room()-cc.keys > cc.sq.Depth()/2
}

// take gives a call one of the connection's credits. send must follow.
func (cc *clientConn) take(r *rpc) {
	if cc.calls.len == 0 {
		cc.silence.since = time.Time{} // An idle connection owes no reply.
	}
	cc.lastSeq++
	r.state, r.conn, r.seq = marshalling, cc, cc.lastSeq
	cc.calls.add(r)
	cc.startPulse()
}

// leave takes a call off the connection, which frees its credit.
func (cc *clientConn) leave(r *rpc) {
	cc.calls.remove(r)
	cc.keys -= r.keys
	if cc.state != open {
		cc.closeIfDone()
	}
}

// end ends a call whose buffers the peer cannot reach.
func (cc *clientConn) end(r *rpc, reply *Reply, err error) {
	cc.leave(r)
	if err != nil && r.waited >= time.Millisecond {
		err = &waitError{cause: err, waited: r.waited, forConn: r.waitedForConn}
	}
	r.end(reply, err, &cc.counters, &cc.mu.Work)
}

// sendElsewhere puts a call, whose buffers the peer cannot reach, back in the
// Client's queue.
func (cc *clientConn) sendElsewhere(r *rpc) {
	cc.leave(r)
	cc.mu.Work.again.pushBack(r)
}
