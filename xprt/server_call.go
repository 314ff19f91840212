package xprt

import (
	"fmt"
	"log/slog"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
	"github.com/xprtrdma/xprtrdma/xprt/internal/chunks"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// keptMsg is the largest reply buffer that a call keeps for the next one.
const keptMsg = 8 << 10

// A serverCall is the server's state for one call. It goes through these
// methods, and can go from any of them before serve to fail instead:
//
//	plan → reserve → pull → dispatch → serve → reply → settle → end
//	                                           fail ───┘
//
// One goroutine owns it at a time. While it waits for memory the budget owns it,
// and while its Reads or Writes are out the send queue does. Once it has ended,
// its connection keeps it for another call.
type serverCall struct {
	conn *ServerConn
	next *serverCall // in the connection's ready or free list

	// These keep their memory from one call to the next. The handler may point
	// req and resp elsewhere, so those cannot do it.
	header      rpcrdma.Header // the call's, and then the reply's
	inline, msg []byte         // behind req.Msg and resp.Msg
	payloads    []Payload      // behind req.Payloads
	results     []Payload      // behind resp.Payloads
	needs       chunks.Needs   // its Room is what Get may still hand out
	unplaced    []Payload      // the reply's payloads that have no Write chunk
	held        [][]byte       // the buffers that Get has handed out

	note observe.Note
	serverCallState
}

// A serverCallState is the part of a serverCall that each call starts afresh.
type serverCallState struct {
	step callStep
	err  error // why the call is failing

	req  Request
	resp Response

	released bool // the call has ended; set only under the race detector

	pulled   []byte // the buffer that all the Read chunks go to
	memory   budget.Claim
	advanced bool // need came from the connection's advance, and memory is not used
}

// A callStep says what a call does next, when a worker or a completion resumes it.
type callStep uint8

const (
	stepPull     callStep = iota // post its Reads, now that it has its memory
	stepDispatch                 // choose where its handler runs, now that its Reads have ended
	stepServe                    // run its handler
	stepEnd                      // free what it holds, now that its reply has left
)

// newCall needs the connection's lock, or a connection that is not yet open.
func (c *ServerConn) newCall() *serverCall {
	call := c.free
	if call == nil {
		return &serverCall{conn: c, msg: make([]byte, 0, 256), results: make([]Payload, 0, 2)}
	}
	c.free, call.next = call.next, nil
	return call
}

// connLost returns the error of a call whose connection has ended.
func (s *serverCall) connLost() error {
	cause := s.conn.qp.Err()
	if cause == nil {
		cause = errServerClosing
	}
	return fmt.Errorf("%w: %w", ErrConnLost, cause)
}

// reserve takes the call's memory from the budget, or queues the call for it.
// It runs on the reader, which other calls need, so if no pooled buffer is free
// it leaves the allocation to a worker.
func (s *serverCall) reserve() {
	c := s.conn
	if s.needs.Memory == 0 {
		s.dispatch(true)
		return
	}
	s.step = stepPull
	if !s.advanced {
		s.note.Await(trace.ForMemory)
		if !c.account.Reserve(&s.memory, s.needs.Memory, s) {
			return
		}
	}
	if s.needs.Pulled > 0 {
		s.pulled = c.pool.TryGet(s.needs.Pulled)
		if s.pulled == nil {
			c.server.workers.Run(s)
			return
		}
	}
	s.pull(true)
}

// Granted implements budget.Waiter.
func (s *serverCall) Granted() { s.conn.server.workers.Run(s) }

// Work implements workers.Task.
func (s *serverCall) Work() {
	if s.step == stepPull {
		s.pull(false)
	} else {
		s.serve(false)
	}
}

// Completed implements sendq.Waiter, for the call's last Read or its Send. The
// connection's lock is held, so the next step has to wait until it is dropped.
func (s *serverCall) Completed(ok bool) {
	s.conn.endIO()
	if !ok {
		s.err = s.connLost()
	}
	if s.step == stepEnd {
		s.settle()
	} else {
		s.makeReady()
	}
}

// makeReady has resume called when the connection's lock is dropped.
func (s *serverCall) makeReady() { s.next, s.conn.mu.Work = s.conn.mu.Work, s }

// resume takes the next step of each call in a ready list. No lock may be held.
func (s *serverCall) resume() {
	if next := s.next; next != nil {
		s.next = nil
		defer next.resume() // even if this call's handler or Done ends the goroutine
	}
	if s.step == stepEnd {
		s.end()
		return
	}
	err := s.err
	if err == nil {
		err = s.assemble()
	}
	if err != nil {
		s.fail(err)
		return
	}
	s.dispatch(true)
}

// dispatch runs the handler on this goroutine, unless that is the reader and
// the handler may block.
func (s *serverCall) dispatch(onReader bool) {
	if !onReader {
		s.serve(false)
		return
	}
	server := s.conn.server
	s.step = stepServe
	if s.needs.Memory > 0 {
		s.note.Await(trace.ForHandler)
	}
	inline, ok := contain.Inline(server.inline, s.req.Msg, func(err error) {
		server.observer.Log(slog.LevelError, "Inline panicked", s.conn.peer(), slog.String("cause", err.Error()))
		server.workers.Run(s)
	})
	// Signing or encrypting a long message would hold up the reader for milliseconds.
	sealed := s.needs.Kinds&(trace.PositionZero|trace.ReplyChunk) != 0 && rpcmsg.FlavorOf(s.req.Msg) == rpcmsg.AuthGSS
	if inline && !sealed && !server.observer.Backlogged() {
		s.serve(true)
	} else if ok {
		server.workers.Run(s)
	}
}

// serve runs the handler, and posts its reply.
func (s *serverCall) serve(onReader bool) {
	c, o := s.conn, s.conn.observer
	if !onReader && o.Backlogged() {
		o.WaitBacklog(c.ctx)
	}
	s.resp.Msg, s.resp.Payloads, s.resp.Memory = s.msg, s.results, s
	s.note.Handling(onReader)
	contain.Run(func() { c.server.Handler.ServeRPC(s.note.Context(c.handlerCtx), &s.req, &s.resp) }, func(fault error) {
		size, err := s.resp.check(s.header.XID, &s.req, o, fault)
		s.err = err
		s.note.Replied(s.resp.Msg, int(size))
		s.growBuffers()
		s.reply(size, !onReader)
	})
}

// Get implements ReplyMemory, within the room that the call has claimed.
func (s *serverCall) Get(size int) ([]byte, error) {
	switch {
	case s.released:
		panic("xprt: Response.Alloc after the call has ended; a handler must not keep resp")
	case size > s.needs.Room:
		return nil, noRoom(size)
	}
	b, err := s.conn.pool.Get(size)
	if err == nil {
		s.needs.Room -= size
		s.held = append(s.held, b)
	}
	return b, err
}

// growBuffers makes room for a later reply as long as this one, if the handler
// outgrew what it was given. Its own buffers cannot be kept: it may still use them.
func (s *serverCall) growBuffers() {
	if n := len(s.resp.Msg); n > cap(s.msg) && n <= keptMsg {
		s.msg = make([]byte, 0, min(2*n, keptMsg))
	}
	if n := len(s.resp.Payloads); n > cap(s.results) && n <= s.conn.server.limits.maxSegments {
		s.results = make([]Payload, 0, n)
	}
}

// fail ends a call whose handler has not run, and answers it with ERR_CHUNK if
// the connection is still there. No lock may be held.
func (s *serverCall) fail(cause error) {
	c := s.conn
	c.mu.Lock()
	c.unanswered--
	s.refuse(cause)
	s.settle()
	c.unlockAndRun(false)
}

// settle is the one way out for a call that was taken. The call's outcome must be
// known, and the provider must have finished with its buffers. settle counts the
// call under the connection's lock. If the call holds anything, end frees that when
// the lock is dropped.
func (s *serverCall) settle() {
	counters := &s.conn.counters
	counters.N[observe.Calls]++
	if s.err != nil {
		counters.N[observe.Errors]++
	}
	if wait := s.memory.Waited(); wait > 0 {
		s.note.Waited(wait)
		counters.N[observe.CreditWaits]++
		counters.N[observe.CreditWaitNanos] += uint64(wait)
	}
	s.note.EndIfBrief(s.err)
	if s.resp.Done == nil && len(s.held) == 0 && s.pulled == nil && !s.memory.Active() && s.note.Record == nil && s.conn.state != closed {
		s.recycle() // This spares a small call a second turn at the lock.
		return
	}
	s.step = stepEnd
	s.makeReady()
}

// end frees all that the call holds. No lock may be held.
func (s *serverCall) end() {
	if s.resp.Done == nil {
		s.release()
		return
	}
	defer s.release() // even if Done ends the goroutine
	s.resp.finish(s.conn.observer)
}

func (s *serverCall) release() {
	c := s.conn
	for _, b := range s.held {
		c.pool.Retire(b)
	}
	if s.pulled != nil {
		c.pool.Retire(s.pulled)
	}
	s.memory.Release()
	s.note.End(s.err)

	c.mu.Lock()
	s.recycle()
	last := c.active == 0 && c.state == closed
	c.unlockAndRun(false)
	if last {
		c.server.retire(c)
	}
}

// recycle takes a call that holds nothing off its connection, whose lock is held.
func (s *serverCall) recycle() {
	c := s.conn
	if s.advanced {
		c.advance.Give(s.needs.Memory)
	}
	s.reset()
	if race.Enabled {
		// A handler that kept its request is caught, rather than shown another call's.
		race.Spoil(s.inline)
		s.released, s.resp.Memory = true, s
	} else {
		s.next, c.free = c.free, s
	}
	c.active--
	if c.state == draining {
		c.closeIfQuiet()
	}
}

// reset makes s ready for another call, and lets go of the handler's buffers.
func (s *serverCall) reset() {
	if len(s.payloads)+len(s.resp.Payloads)+len(s.held) > 0 {
		clear(s.payloads)
		clear(s.results[:cap(s.results)])
		clear(s.unplaced)
		clear(s.held)
		s.held = s.held[:0]
	}
	s.serverCallState = serverCallState{}
}
