package stream

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/serve"
)

const (
	defaultMaxMessage = 16<<20 + 64<<10
	defaultMaxCalls   = 128
)

// A link is one end of a record-marked stream. Because of the backchannel,
// either end both makes calls and serves them. The bytes move through a socket
// (see run), or through a lane.
type link struct {
	linkConfig
	ctx    context.Context // ends with the link, and says why
	cancel context.CancelCauseFunc
	unbind func() bool // keeps the end of the parent's context from ending the link
	inline contain.Inliner

	drained chan struct{} // is closed when the link is draining and has written its last reply

	callMemory, replyMemory *budget.Account
	reclaimed               chan struct{} // see serve.Conn

	mu       sync.Mutex
	sendable sync.Cond // is signalled when outbox gains a message
	idle     sync.Cond // is signalled when running falls to 0
	closed   bool
	draining bool // no new call is taken, and the link closes after the last
	outbox   []*message

	// The calls that the link makes.
	awaited map[uint32]*outgoing
	spare   *outgoing

	// The calls that it serves.
	serving map[uint32]*serve.Repeats // those with no reply yet; a gateway sets the signal
	running int                       // those that have started, and whose reply has not yet left
	queued  []*incoming               // those that wait until fewer than maxCalls are running
	ended   uint64

	// These are set before a Server's link runs, and are nil for any other.
	observer   *observe.Observer
	observed   *observe.Conn
	handlerCtx context.Context // ctx, for the handlers of calls that are not traced
}

type linkConfig struct {
	handler    xprt.Handler
	remote     netip.AddrPort
	maxCalls   int
	maxMessage int
	log        *logger

	// These are set for a link of a Server. Any other gets a memory of its own.
	server    *counters
	memory    memory
	ioTimeout time.Duration

	// serial says that the other end takes one call at a time. A reply with any
	// other XID then shows that the two ends are out of step.
	serial bool
}

// newLink returns a link that ends with parent, if not before.
func newLink(parent context.Context, cfg linkConfig) *link {
	k := &link{linkConfig: cfg, awaited: make(map[uint32]*outgoing), serving: make(map[uint32]*serve.Repeats)}
	k.drained = make(chan struct{})
	k.sendable.L, k.idle.L = &k.mu, &k.mu
	k.inline, _ = cfg.handler.(contain.Inliner)
	if k.server == nil {
		k.memory = newMemory(privateBudget)
	}
	k.callMemory, k.replyMemory = k.memory.calls.Open(), k.memory.replies.Open()
	k.ctx, k.cancel = context.WithCancelCause(context.Background())
	k.reclaimed = make(chan struct{})
	k.mu.Lock() // fail may run at once, and needs unbind
	defer k.mu.Unlock()
	k.unbind = context.AfterFunc(parent, func() { k.fail(context.Cause(parent)) })
	return k
}

func (k *link) Context() context.Context { return k.ctx }

func (k *link) Reclaimed() <-chan struct{} { return k.reclaimed }

func (k *link) alive() bool { return k.ctx.Err() == nil }

func (k *link) Close() error {
	k.fail(net.ErrClosed)
	return nil
}

// fail ends the link, and with it every call that waits on it. Only the first
// call has an effect. It runs none of the application's code.
func (k *link) fail(cause error) {
	k.mu.Lock()
	if k.closed {
		k.mu.Unlock()
		return
	}
	k.cancel(cause)
	k.unbind()
	unsent, awaited, queued := k.outbox, k.awaited, k.queued
	k.closed, k.outbox, k.awaited, k.queued = true, nil, nil, nil
	k.sendable.Broadcast()
	k.mu.Unlock()
	if len(unsent) > 0 {
		go markSent(unsent)
	}
	for _, c := range awaited {
		c.step()
	}
	for _, c := range queued {
		c.free()
	}
	reclaim := sync.OnceFunc(func() { close(k.reclaimed) })
	k.callMemory.Depart(reclaim)
	k.replyMemory.Depart(reclaim)
}

// A message is a record on its way out.
type message struct {
	mark    [record.MarkLen]byte
	parts   [][]byte // none is empty
	started bool     // the stream has it, or some of it; guarded by the link's lock

	// sent is called once, with no lock held, when the parts are no longer in use.
	sent func()
}

// set makes the record of msg with its payloads put back, and returns its length.
// The caller must have checked the payloads, and that the length fits one fragment.
func (m *message) set(msg []byte, payloads []xprt.Payload) (size int) {
	m.parts, m.started = append(m.parts[:0], m.mark[:]), false
	rpcmsg.Pieces(msg, payloads, func(part []byte) {
		if len(part) > 0 {
			m.parts, size = append(m.parts, part), size+len(part)
		}
	})
	m.mark = record.Mark(size)
	return size
}

// markSent calls sent for each message, even if that runs a Response.Done which
// ends the goroutine.
func markSent(messages []*message) {
	defer func() {
		if len(messages) > 0 {
			go markSent(messages)
		}
	}()
	for len(messages) > 0 {
		m := messages[0]
		messages = messages[1:]
		m.sent()
	}
}

// enqueue needs the lock, and a link that is not closed.
func (k *link) enqueue(m *message) {
	k.outbox = append(k.outbox, m)
	k.sendable.Signal()
}

func xidOf(msg []byte) uint32 { return binary.BigEndian.Uint32(msg) }

// isCall and isReply check a record's msg_type (RFC 5531, section 9).
func isCall(msg []byte) bool  { return len(msg) >= 8 && rpcmsg.Is(msg, xidOf(msg), rpcmsg.TypeCall) }
func isReply(msg []byte) bool { return len(msg) >= 8 && rpcmsg.Is(msg, xidOf(msg), rpcmsg.TypeReply) }

// broken ends a link whose other end has broken the protocol.
func (k *link) broken(err error) {
	k.log.warn("bad record", k.remote, err)
	k.fail(err)
}

// run carries the link on conn until either ends, and closes both.
func (k *link) run(conn net.Conn) {
	var helpers sync.WaitGroup
	keepRunning(&helpers, func() { k.pump(conn) })
	keepRunning(&helpers, newReader(k, conn).run)
	select {
	case <-k.ctx.Done():
	case <-k.drained:
		// The last replies may still be in the socket. Were it closed, the client's
		// next call would draw a reset, and the system would throw them away.
		ctx, cancel := context.WithTimeout(k.ctx, k.ioTimeout)
		if tcp, ok := unwrap(conn).(*net.TCPConn); ok {
			awaitDelivery(ctx, tcp)
		}
		cancel()
		k.fail(xprt.ErrServerClosed)
	}
	_ = conn.Close() // every call that was still to be written is told that it failed
	helpers.Wait()
}

// keepRunning runs f on a goroutine, and again on another whenever the
// application's code in it calls [runtime.Goexit].
func keepRunning(wg *sync.WaitGroup, f func()) {
	wg.Go(func() {
		returned := false
		defer func() {
			if !returned {
				keepRunning(wg, f)
			}
		}()
		f()
		returned = true
	})
}

// pump writes the outbox to conn until the link ends, all that has gathered at a time.
func (k *link) pump(conn net.Conn) {
	var batch []*message
	var parts, unwritten net.Buffers
	for {
		k.mu.Lock()
		for len(k.outbox) == 0 && !k.closed {
			k.sendable.Wait()
		}
		// The first call of a burst wakes this goroutine ahead of those that bring the
		// rest. Letting them run first saves a system call for each, here and at the
		// other end. A call that is alone on its link is not delayed.
		if len(k.outbox) < len(k.awaited)+k.running {
			k.mu.Unlock()
			runtime.Gosched()
			k.mu.Lock()
		}
		batch, k.outbox = k.outbox, batch[:0]
		for _, m := range batch {
			m.started, parts = true, append(parts, m.parts...)
		}
		k.mu.Unlock()
		if len(batch) == 0 {
			return
		}

		unwritten = parts
		if err := k.write(conn, &unwritten); err != nil {
			k.fail(err)
		}
		markSent(batch)
		clear(batch)
		parts = parts[:0]
	}
}

func (k *link) write(conn net.Conn, parts *net.Buffers) error {
	for {
		if k.ioTimeout > 0 {
			_ = conn.SetWriteDeadline(time.Now().Add(k.ioTimeout)) // if conn is closed, the write says so
		}
		n, err := parts.WriteTo(conn)
		switch {
		case !errors.Is(err, os.ErrDeadlineExceeded):
			return err
		case n == 0 || n < minProgress && k.memory.starving():
			err = fmt.Errorf("the client took %d bytes of its replies in %v (%w): %w", n, k.ioTimeout, errIOTimeout, err)
			k.log.warn("stalled connection", k.remote, err)
			return err
		}
	}
}
