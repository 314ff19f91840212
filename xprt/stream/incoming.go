package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/serve"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
)

// callOverhead is what the budget counts for a call besides its record: about an
// incoming, and the stack of the goroutine that will serve it.
const callOverhead = 8 << 10

// An incoming is a call that a link serves. Its message is the reply.
type incoming struct {
	tcp.Message

	// These are behind resp, until the handler outgrows them.
	msg      [512]byte
	payloads [2]xprt.Payload

	held []*record.Buffer // what Get has handed out

	incomingState
}

// An incomingState is the part of an incoming that each call starts afresh.
type incomingState struct {
	link     *link
	rec      *record.Buffer
	memory   budget.Claim
	req      xprt.Request
	resp     xprt.Response
	observed *observe.Record

	heldBytes   int64        // the memory of held
	replyMemory budget.Claim // for that, once it is over callOverhead
}

var incomings sync.Pool

func newIncoming() *incoming {
	c, ok := incomings.Get().(*incoming)
	if !ok {
		c = new(incoming)
		c.Sent = c.end
	}
	return c
}

// receiveCall starts the handler of a call that has its memory, or queues the
// call if the link has its limit of them running.
func (k *link) receiveCall(c *incoming, rec *record.Buffer) {
	xid := xidOf(rec.B)
	c.link, c.rec = k, rec
	k.server.countReceived(len(rec.B), c.memory.Waited())

	k.mu.Lock()
	repeats, repeated := k.serving[xid]
	if repeated || k.closed || k.draining {
		k.mu.Unlock()
		// Some clients repeat a slow call on the same connection. One reply
		// answers both, but a gateway needs to know.
		if repeats != nil {
			repeats.Raise()
		}
		k.server.countStray()
		c.free()
		return
	}
	k.serving[xid] = nil
	if k.running >= k.maxCalls {
		k.queued = append(k.queued, c)
		k.mu.Unlock()
		return
	}
	k.running++
	k.mu.Unlock()

	inline, ok := contain.Inline(k.inline, rec.B, func(err error) {
		k.log.warn("Inline panicked", k.remote, err)
		k.start(c)
	})
	if inline && (k.observer == nil || !k.observer.Backlogged()) {
		c.serve(false)
	} else if ok {
		k.start(c)
	}
}

// start serves a call on another goroutine.
func (k *link) start(c *incoming) {
	if k.workers == nil {
		go c.Work()
	} else {
		k.workers.Run(c)
	}
}

// Work implements workers.Task.
func (c *incoming) Work() {
	if k := c.link; k.observer != nil {
		k.observer.WaitBacklog(k.ctx)
	}
	c.serve(true)
}

// signalRepeats makes the link raise s when the call with that XID is repeated.
func (k *link) signalRepeats(xid uint32, s *serve.Repeats) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, ok := k.serving[xid]; ok {
		k.serving[xid] = s
	}
}

// observeWith makes the link's calls part of a server's telemetry.
func (k *link) observeWith(o *observe.Observer, conn net.Conn) {
	k.observer, k.observed = o, o.OpenTCP(conn, nil)
	k.handlerCtx = k.observed.HandlerContext(k.ctx)
}

// serve runs the handler, and sends its reply. A worker sets mayYield: if other calls are
// running, it may wait a moment for their replies, so that all leave in one system call.
func (c *incoming) serve(mayYield bool) {
	k, call := c.link, c.rec.B
	xid := xidOf(call)
	c.req = xprt.Request{Msg: call[:len(call):len(call)], MaxReply: k.maxMessage, TLS: k.tls, LocalAddr: k.local, RemoteAddr: k.remote, Origin: xprt.Origin{Conn: k}}
	c.resp = xprt.Response{Msg: c.msg[:0], Payloads: c.payloads[:0], Memory: c}
	ctx := k.ctx
	if k.observer != nil {
		c.observed = k.observed.Serve(xid, call, len(call), 0, nil)
		ctx = c.observed.Context(k.handlerCtx)
	}
	contain.Run(func() { k.dispatch(ctx, &c.req, &c.resp) }, func(fault error) {
		size, err := serve.Check(xid, &c.resp.Msg, &c.resp.Payloads, min(k.maxMessage, record.MaxFragment), fault)
		c.reply(xid, int(size), err, mayYield)
	})
}

// dispatch gives a call to the handler, unless it lacks the TLS that it needs, or asks for TLS
// where it cannot have it (RFC 9289, section 4.1).
func (k *link) dispatch(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	denial := rpcmsg.Reply{Denied: true, Stat: rpcmsg.AuthError}
	switch {
	case rpcmsg.FlavorOf(req.Msg) == rpcmsg.AuthTLS:
		denial.AuthStat = rpcmsg.AuthBadCred
	case k.needsTLS && !k.allowsPlain(rpcmsg.MethodOf(req.Msg)):
		denial.AuthStat = rpcmsg.AuthTooWeak
		k.log.warn("call refused", k.remote, errPlainText)
	default:
		k.handler.ServeRPC(ctx, req, resp)
		return
	}
	denial.XID = xidOf(req.Msg)
	resp.Msg = denial.Append(resp.Msg)
}

var errPlainText = errors.New("it came in plain text, and this server takes calls only inside TLS")

func (k *link) allowsPlain(m rpcmsg.Method) bool {
	return m.Procedure == 0 || slices.Contains(k.plain, m.Program)
}

// Get implements xprt.ReplyMemory. The call's first large buffer waits for its turn
// at the budget. Later ones do not, so that no call waits while it holds some.
func (c *incoming) Get(size int) ([]byte, error) {
	k := c.link
	total := c.heldBytes + int64(record.Capacity(size))
	switch {
	case c.heldBytes+int64(size) > int64(k.maxMessage):
		return nil, fmt.Errorf("stream: %w: %d more bytes of reply, and MaxMessage is %d", xprt.ErrTooLarge, size, k.maxMessage)
	case c.replyMemory.Active():
		c.replyMemory.Resize(total)
	case total <= callOverhead:
	case !k.replyMemory.TryReserve(&c.replyMemory, total):
		k.out.Release() // in case this is the reader, and earlier replies hold the memory
		if err := claim(k.ctx, k.replyMemory, &c.replyMemory, total); err != nil {
			return nil, err
		}
	}
	b := record.Get(size)
	c.held, c.heldBytes = append(c.held, b), total
	return b.B, nil
}

// reply sends the reply, whose whole length is size. err says why it is SYSTEM_ERR.
func (c *incoming) reply(xid uint32, size int, err error, mayYield bool) {
	k, resp := c.link, &c.resp
	if err != nil {
		k.log.warn("handler failed", k.remote, err)
	}
	k.server.countReply(size, err)
	c.observed.Replied(resp.Msg, size)
	c.observed.End(err)

	k.mu.Lock()
	delete(k.serving, xid) // before the client can have the reply, and use the XID again
	lent := false
	if !tcp.TryCopy(&k.out, resp.Msg, resp.Payloads, size) {
		tcp.Set(&c.Message, resp.Msg, resp.Payloads)
		lent = k.out.Lend(&c.Message)
	}
	if !lent {
		defer c.end() // even if the flush runs a Done that ends the goroutine
	}
	k.unlockAndFlush(mayYield && len(k.serving) > 0)
}

// end frees a call whose reply has left, or never will.
func (c *incoming) end() {
	k := c.link
	defer k.callEnded() // even if Done ends the goroutine
	defer c.free()
	if err := serve.Finish(c.resp.Done); err != nil {
		k.log.warn("Response.Done failed", k.remote, err)
	}
}

func (c *incoming) free() {
	c.rec.Release()
	c.memory.Release()
	for _, b := range c.held {
		b.Release()
	}
	clear(c.held)
	c.held = c.held[:0]
	c.replyMemory.Release()
	clear(c.payloads[:])
	c.incomingState = incomingState{}
	if !race.Enabled { // or a handler that kept its request would see another call's
		incomings.Put(c)
	}
}

// callEnded gives a call's turn to the next in the queue.
func (k *link) callEnded() {
	k.mu.Lock()
	k.ended++
	if len(k.queued) > 0 {
		k.start(k.queued[0])
		k.queued[0], k.queued = nil, k.queued[1:]
	} else {
		k.running--
	}
	if k.running == 0 {
		k.idle.Broadcast()
		if k.draining {
			close(k.drained)
		}
	}
	k.mu.Unlock()
}

// drain closes the link once the calls that it has taken are answered.
func (k *link) drain() {
	k.mu.Lock()
	if k.running == 0 && !k.draining {
		close(k.drained)
	}
	k.draining = true
	unused := k.running == 0 && k.ended == 0 // it may still be in Accept, where nothing watches drained
	k.mu.Unlock()
	if unused {
		k.fail(xprt.ErrServerClosed)
	}
}

// waitIdle waits until no call is being served.
func (k *link) waitIdle() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for k.running > 0 {
		k.idle.Wait()
	}
}
