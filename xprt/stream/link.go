package stream

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/serve"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
	"github.com/xprtrdma/xprtrdma/xprt/internal/workers"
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

	out tcp.Outbox

	drained chan struct{} // is closed when the link is draining and has written its last reply

	callMemory, replyMemory *budget.Account
	reclaimed               chan struct{} // see serve.Conn

	mu       sync.Mutex
	readable sync.Cond // on a lane, is signalled when out gains a record
	idle     sync.Cond // is signalled when running falls to 0
	closed   bool
	draining bool // no new call is taken, and the link closes after the last

	// The calls that the link makes.
	awaited map[uint32]*outgoing
	spare   *outgoing

	// The calls that it serves.
	serving map[uint32]*serve.Repeats // those with no reply yet; a gateway sets the signal
	running int                       // those that have started, and whose reply has not yet left
	queued  []*incoming               // those that wait until fewer than maxCalls are running
	ended   uint64

	// These are set before the link runs.
	tls      *tls.ConnectionState
	unread   []byte   // the start of the stream, which was read in search of a request for TLS
	needsTLS bool     // the link is in plain text, on a server that offers TLS
	plain    []uint32 // the programs that it serves all the same

	// These are set before a Server's link runs, and are nil for any other.
	observer   *observe.Observer
	observed   *observe.Conn
	handlerCtx context.Context // ctx, for the handlers of calls that are not traced
}

type linkConfig struct {
	handler       xprt.Handler
	local, remote netip.AddrPort
	maxCalls      int
	maxMessage    int
	log           *logger

	// These are set for a link of a Server. Any other gets a memory of its own.
	server    *counters
	workers   *workers.Pool
	memory    memory
	ioTimeout time.Duration

	// isLane says that the other end reads the records out of the link's outbox.
	isLane bool

	// serial says that the other end takes one call at a time. A reply with any
	// other XID then shows that the two ends are out of step.
	serial bool
}

// newLink returns a link that ends with parent, if not before.
func newLink(parent context.Context, cfg linkConfig) *link {
	k := &link{linkConfig: cfg, awaited: make(map[uint32]*outgoing), serving: make(map[uint32]*serve.Repeats)}
	k.drained = make(chan struct{})
	k.readable.L, k.idle.L = &k.mu, &k.mu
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
	awaited, queued := k.awaited, k.queued
	k.closed, k.awaited, k.queued = true, nil, nil
	k.out.Close()
	k.readable.Broadcast()
	k.mu.Unlock()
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

// unlockAndFlush drops the lock, and sees to it that what has been put in the outbox
// leaves. more is as for [tcp.Outbox.Flush].
func (k *link) unlockAndFlush(more bool) {
	k.mu.Unlock()
	if k.isLane {
		k.readable.Broadcast()
	} else {
		k.out.Flush(more)
	}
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

// run carries the link on conn until either ends, and closes both. stream is conn, or TLS over it.
func (k *link) run(conn, stream net.Conn) {
	socket := tcp.NewSocket(stream)
	k.out.Start(&writer{link: k, conn: conn, socket: socket}, k.fail)
	var reading sync.WaitGroup
	reading.Go(newReader(k, conn, socket).run)
	select {
	case <-k.ctx.Done():
	case <-k.drained:
		k.awaitDelivery(conn)
		k.fail(xprt.ErrServerClosed)
	}
	_ = conn.Close() // every call that was still to be written is told that it failed
	reading.Wait()
}

// awaitDelivery waits until the client has the last replies. Were the socket closed with
// them in it, the client's next call would draw a reset, and the system would throw them away.
func (k *link) awaitDelivery(conn net.Conn) {
	select {
	case <-k.out.Idle():
	case <-k.ctx.Done():
	}
	ctx, cancel := context.WithTimeout(k.ctx, k.ioTimeout)
	defer cancel()
	if tcp, ok := unwrap(conn).(*net.TCPConn); ok {
		awaitDelivery(ctx, tcp)
	}
}

// A writer writes a link's records, and gives up on a client that does not take them.
type writer struct {
	link   *link
	conn   net.Conn
	socket *tcp.Socket

	// The client is judged each time that writes have waited for IOTimeout in all.
	waited time.Duration
	bytes  int
}

func (w *writer) TryWrite(pieces [][]byte) (int, error) {
	n, err := w.socket.TryWrite(pieces)
	w.count(n)
	return n, err
}

func (w *writer) count(n int) {
	if w.bytes += n; w.bytes >= minProgress {
		w.waited, w.bytes = 0, 0
	}
}

func (w *writer) Write(p []byte) (written int, err error) {
	k := w.link
	if k.ioTimeout == 0 {
		return w.socket.Write(p)
	}
	// If conn is closed, the write says so.
	defer func() { _ = w.conn.SetWriteDeadline(time.Time{}) }()
	for {
		began := time.Now()
		_ = w.conn.SetWriteDeadline(began.Add(k.ioTimeout))
		n, err := w.socket.Write(p[written:])
		written += n
		w.waited += time.Since(began)
		w.count(n)
		expired := errors.Is(err, os.ErrDeadlineExceeded)
		if w.waited >= k.ioTimeout || expired {
			if expired && n == 0 || w.bytes > 0 && k.memory.starving() {
				err = fmt.Errorf("the client took %d bytes of its replies in %v (%w): %w", w.bytes, k.ioTimeout, errIOTimeout, os.ErrDeadlineExceeded)
				k.log.warn("stalled connection", k.remote, err)
				return written, err
			}
			w.waited, w.bytes = 0, 0
		}
		if !expired {
			return written, err
		}
	}
}
