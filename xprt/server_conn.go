package xprt

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
	"github.com/xprtrdma/xprtrdma/xprt/internal/bufpool"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/policy"
	"github.com/xprtrdma/xprtrdma/xprt/internal/worklock"
)

// maxLongCallConns bounds the memory that longCallInline adds, to about 200 MiB.
const maxLongCallConns = 64

// A ServerConn is one client's connection to a Server.
type ServerConn struct {
	server  *Server
	pool    *bufpool.Pool
	ctx     context.Context
	account *budget.Account

	reclaimed chan struct{} // see serve.Conn
	longCalls int32         // 1 if it counts in Server.longCallConns, until its last handler returns

	lastXID    atomic.Uint32   // of its calls on the backchannel
	handlerCtx context.Context // ctx, for the handlers of calls that are not traced

	// spare is the call that the next message is parsed into, before the lock is
	// taken. Only the handler of Receives uses it.
	spare *serverCall

	// mu guards the rest. Its work is the list of calls whose next step needs the
	// lock dropped. Drop it with unlockAndRun if anything may have been posted or
	// added to that list.
	mu   worklock.Mutex[*serverCall]
	life connLife
	endpoint
	grant      policy.Grant
	advance    budget.Advance
	counters   observe.Counters
	unanswered int         // calls whose reply is not yet posted, and which so hold a credit
	active     int         // calls that have been taken and have not ended
	free       *serverCall // calls kept for reuse
	back       backchannel
	stalls     stallTimer
}

// serverSide keeps the methods of endpointOwner and serve.Conn out of ServerConn's API.
type serverSide struct{ *ServerConn }

func (c serverSide) Lock()         { c.mu.Lock() }
func (c serverSide) UnlockAndRun() { c.unlockAndRun(false) }
func (c serverSide) trim()         { c.free = nil }

func (c serverSide) Reclaimed() <-chan struct{} { return c.reclaimed }

// Info describes the connection.
func (c *ServerConn) Info() ConnInfo {
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	return c.connInfo(c.grant.Credits)
}

// Context is cancelled when the connection ends. Its cause says why.
func (c *ServerConn) Context() context.Context { return c.ctx }

// Close starts to end the connection. It does not wait, so a handler may call it.
func (c *ServerConn) Close() error {
	c.qp.Disconnect(net.ErrClosed)
	return nil
}

// serveConn opens a connection, keeps watch over it while it lasts, and tears it down.
func (s *Server) serveConn(req verbs.ConnRequest, pool *bufpool.Pool) {
	peer, credits := req.Info(), s.limits.credits
	c := &ServerConn{server: s, pool: pool, account: s.budget.Open(), reclaimed: make(chan struct{})}
	c.receiveSize = s.limits.inlineSize
	if offer, _ := rpcrdma.ParsePrivateData(peer.Peer.PrivateData); s.InlineSize == 0 && offer.SendSize > c.receiveSize {
		if s.longCallConns.Add(1) <= maxLongCallConns {
			c.receiveSize, c.longCalls = longCallInline, 1
		} else {
			s.longCallConns.Add(-1)
		}
	}
	qp, err := req.Open(verbs.QPConfig{
		SendDepth: 4*credits + 64,
		RecvDepth: credits + backCredits + spareReceives,
		Lent:      func(wc *verbs.WC, msg []byte) { c.onReceive(wc, msg, nil) },
		LentSize:  c.receiveSize,
		NoKeys:    true,
	})
	if err != nil {
		s.refused(peer, err)
		s.retire(c)
		return
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	c.ctx, c.life.observer, c.stalls.alarm.Ring = ctx, s.observer, c.checkIO
	c.spare = c.newCall()
	c.lastXID.Store(rand.Uint32())
	c.init(serverSide{c}, &c.life, qp, &c.mu, &c.counters, pool)
	c.handlerCtx = c.trace.HandlerContext(ctx)
	if err := c.handshake(peer.Peer); err != nil {
		qp.Disconnect(err)
		s.refused(peer, err)
	}
	c.supervise(s.limits.keepAlive)
	cancel(qp.Err())
	c.teardown()
}

// handshake accepts the connection.
func (c *ServerConn) handshake(peer verbs.ConnParam) error {
	s, caps := c.server, c.info.Caps
	canInvalidate := caps.Ops.Has(verbs.OpSendWithInv) && !s.NoRemoteInvalidation
	if !caps.Lends {
		c.receiveSize = s.limits.inlineSize
	}
	c.remoteInv = c.agree(s.limits.inlineSize, c.receiveSize, peer).RemoteInvalidation && canInvalidate
	if s.life.Enlist(c) != nil {
		return errServerClosing
	}
	if err := c.openGrant(); err != nil {
		return err
	}

	ctx, cancel := context.WithTimeout(c.ctx, s.limits.handshake)
	defer cancel()
	private := rpcrdma.PrivateData{RemoteInvalidation: canInvalidate, SendSize: s.limits.inlineSize, RecvSize: c.receiveSize}
	err := c.qp.Connect(ctx, verbs.ConnParam{
		PrivateData:        c.trace.AppendOffer(private.Append(nil)),
		ResponderResources: min(peer.InitiatorDepth, 1),
		InitiatorDepth:     min(peer.ResponderResources, readDepth),
	})
	if err != nil {
		return fmt.Errorf("accepting: %w", err)
	}
	c.mu.Lock()
	c.start()
	c.unlockAndRun(false)
	return nil
}

// openGrant sets the first grant, and sees that a Receive is ready for each credit,
// since the client may send as soon as it is accepted (RFC 8166, section 3.3.1).
func (c *ServerConn) openGrant() error {
	limits, caps := &c.server.limits, &c.info.Caps
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	most := min(limits.credits, caps.RecvDepth-backCredits-spareReceives)
	if most < 1 {
		return fmt.Errorf("the device's receive queue has only %d slots", caps.RecvDepth)
	}
	// Some clients that send no private data keep neither to their grant nor to the
	// inline size that they are presumed to have, so those get everything at once.
	c.grant = policy.NewGrant(most, c.peerStated && caps.PinsReceives)
	if c.peerStated && !caps.Lends {
		c.receiveSize = min(limits.inlineSize, max(c.inlineRecv, linuxInline))
	}
	return c.coverCredits()
}

// coverCredits posts the Receives that the grant and the backchannel lack.
func (c *ServerConn) coverCredits() error {
	need := c.grant.Credits + spareReceives
	if c.back.calls != nil || c.grant.Credits == c.grant.Max {
		need += backCredits
	}
	if need <= c.receives || c.grant.Max == 0 { // A callback may be queued before openGrant.
		return nil
	}
	return c.addReceives(need - c.receives)
}

// teardown frees a connection that has ended. Its place under MaxConns stays
// taken until its last handler has returned.
func (c *ServerConn) teardown() {
	c.mu.Lock()
	c.state = failed
	c.mu.UnlockWithNoWork()
	cause := c.close()
	for _, waiter := range c.account.Withdraw() {
		call := waiter.(*serverCall)
		call.fail(fmt.Errorf("waiting for memory (MemoryBudget): %w", call.connLost()))
	}
	c.account.Depart(func() { close(c.reclaimed) })
	c.mu.Lock()
	c.stalls.alarm.Stop()
	c.release(cause)
	last := c.active == 0
	c.unlockAndRun(false)
	if last {
		c.server.retire(c)
	}
}

// shutdown closes the connection once its calls have been answered.
func (c *ServerConn) shutdown() {
	c.mu.Lock()
	defer c.unlockAndRun(false)
	if c.state < draining {
		c.state = draining
		c.closeIfQuiet()
	}
}

// closeIfQuiet ends a connection that has no call left. Its last replies may
// still be in the send queue, and most have no completion of their own. So it
// posts an empty Write behind them, and disconnects when that completes.
func (c *ServerConn) closeIfQuiet() {
	if c.active == 0 && !c.ended() {
		c.probe(false, lastProbe{c})
	}
}

// A lastProbe waits for the Write that closeIfQuiet posts.
type lastProbe struct{ *ServerConn }

func (c lastProbe) Completed(bool) { c.fail(errServerClosing) }

// unlockAndRun drops mu, starts the I/O that was posted under it, and resumes the calls
// that were made ready under it, which can run the application's code. more is as
// for [verbs.QP.Flush].
func (c *ServerConn) unlockAndRun(more bool) {
	var ready *serverCall
	flush := c.sq.TakeFlush()
	c.mu.UnlockTakingWork(&ready)
	if flush {
		c.qp.Flush(more)
	}
	if ready != nil {
		ready.resume()
	}
}

// addTo adds the connection's counters and levels to sum. It returns the memory that
// the connection has reserved for no call.
func (c *ServerConn) addTo(sum *observe.Counters) (unspent int64) {
	c.mu.Lock()
	defer c.mu.UnlockWithNoWork()
	sum.Add(&c.counters)
	sum.N[observe.InFlight] += uint64(c.unanswered)
	if c.state != closed {
		sum.N[observe.Connections]++
		sum.N[observe.Credits] += uint64(c.grant.Credits)
	}
	return c.advance.Unspent()
}

// received implements endpointOwner.
func (c serverSide) received(wc *verbs.WC, msg []byte, wr *verbs.RecvWR) {
	call := c.spare
	h := &call.header
	msg, trailer := c.trace.CutTrailer(msg)
	n, err := h.Parse(msg, c.server.limits.maxSegments)
	body := msg[n:]
	if err == nil && chunks.AnswersCallback(h, body) {
		c.mu.Lock()
		c.backchannelReply(h, body, wc)
		c.repost(wr)
		c.unlockAndRun(false)
		return
	}
	if err == nil {
		err = call.plan(body)
	}
	if err != nil {
		c.refuse(wr, wc, h, err)
		call.reset()
		return
	}

	// A long call's procedure is not known yet, so assemble names it.
	call.note.Serve(c.trace, h.XID, call.req.Msg, call.needs.Size, call.needs.Kinds, trailer)
	c.mu.Lock()
	c.sq.BeginCompletion(wc)
	call.note.Received(c.trace, wc)
	c.repost(wr)
	if !c.takeCredit() {
		call.note.End(call.connLost())
		c.unlockAndRun(false)
		call.reset()
		return
	}
	c.unanswered++
	c.active++
	if g := &c.grant; g.Credits < g.Max && g.Review(time.Now(), h.Credits, c.unanswered) {
		if err := c.coverCredits(); err != nil { // before the next reply tells the client
			c.fail(err)
		}
	}
	c.counters.N[observe.BytesReceived] += uint64(call.needs.Size)
	if call.needs.Kinds != 0 {
		countChunks(&c.counters, call.needs.Kinds, len(call.req.Payloads), len(h.Writes))
		call.advanced = call.needs.Memory > 0 && c.advance.Take(c.account, call.needs.Memory)
	}
	c.spare = c.newCall()
	c.mu.UnlockWithNoWork()
	call.reserve()
}

// takeCredit reports whether a new call is to be served. A client must keep within
// its credits (RFC 8166, section 3.3.1). But Linux's takes back the credit of a call
// that it has given up on, so only about twice the grant ends the connection.
func (c *ServerConn) takeCredit() bool {
	if c.unanswered+c.sq.WaitingSends() >= 2*c.grant.Max+backCredits {
		c.fail(fmt.Errorf("the client has far more calls in flight than its %d credits", c.grant.Credits))
	}
	return c.state < draining
}

// refuse answers a message that cannot be served with RDMA_ERROR (RFC 8166,
// sections 4.5.1 and 4.5.2). It drops one that is too short to trust its XID, a
// damaged RDMA_ERROR (section 4.5), and RDMA_DONE (section 4.6.2).
func (c *ServerConn) refuse(wr *verbs.RecvWR, wc *verbs.WC, h *rpcrdma.Header, cause error) {
	c.mu.Lock()
	defer c.unlockAndRun(false)
	c.traceAside(wc)
	c.repost(wr)
	if errors.Is(cause, rpcrdma.ErrShort) || h.Version == rpcrdma.Version && (h.Proc == rpcrdma.ProcDone || h.Proc == rpcrdma.ProcError) {
		c.counters.N[observe.Strays]++
		return
	}
	if c.takeCredit() {
		c.counters.N[observe.Calls]++
		c.counters.N[observe.Errors]++
		c.logRefusal(h.XID, cause)
		answer := chunks.ErrorHeader(h.XID, h.Version, c.grant.Credits)
		c.sendInline(nil, &answer, nil, nil, 0)
	}
}

func (c *ServerConn) logRefusal(xid uint32, cause error) {
	c.observer.Log(slog.LevelWarn, "call refused", c.peer(), slog.Uint64("xid", uint64(xid)), slog.String("cause", cause.Error()))
}
