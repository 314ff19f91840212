package stream

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

const (
	defaultMaxMessage = 16<<20 + 64<<10
	defaultMaxCalls   = 128

	// maxHeld is about the most memory that one connection's calls hold, and
	// again the most that they hold for their replies.
	maxHeld = 64 << 20
)

// A link is one end of a record-marked stream. Because of the backchannel,
// either end both makes calls and serves them. The bytes move through a socket
// (see run), or through a lane.
type link struct {
	linkConfig
	ctx    context.Context // ends with the link, and says why
	cancel context.CancelCauseFunc
	unbind func() bool // from the parent's context

	mu       sync.Mutex
	sendable sync.Cond // outbox is not empty
	room     sync.Cond // another call may be served
	closed   bool
	draining bool // no new call is served, and the link closes after the last
	outbox   []*message
	awaited  map[uint32]*outgoing
	spare    *outgoing
	serving  map[uint32]struct{} // the calls that have no reply yet
	calls    int                 // the calls whose reply has not yet left
	held     int                 // their bytes
}

type linkConfig struct {
	handler    xprt.Handler
	remote     netip.AddrPort
	maxCalls   int
	maxMessage int
	log        *logger

	// ioTimeout, unless zero, is how long the other end may take no bytes.
	ioTimeout time.Duration

	// serial says that the other end takes one call at a time, so that a reply
	// to no call means that it has lost its way.
	serial bool
}

type linkKey struct{}

// newLink returns a link that ends with parent, if not before.
func newLink(parent context.Context, cfg linkConfig) *link {
	k := &link{linkConfig: cfg, awaited: make(map[uint32]*outgoing), serving: make(map[uint32]struct{})}
	k.sendable.L, k.room.L = &k.mu, &k.mu
	k.ctx, k.cancel = context.WithCancelCause(context.WithValue(context.Background(), linkKey{}, k))
	k.mu.Lock()
	defer k.mu.Unlock()
	k.unbind = context.AfterFunc(parent, func() { k.fail(context.Cause(parent)) })
	return k
}

func (k *link) Context() context.Context { return k.ctx }

func (k *link) alive() bool { return k.ctx.Err() == nil }

func (k *link) Close() error {
	k.fail(net.ErrClosed)
	return nil
}

// fail ends the link, and with it every call that waits on it.
func (k *link) fail(cause error) {
	k.mu.Lock()
	k.cancel(cause)
	k.unbind()
	unsent, awaited := k.outbox, k.awaited
	k.closed, k.outbox, k.awaited = true, nil, nil
	k.sendable.Broadcast()
	k.room.Broadcast()
	k.mu.Unlock()
	for _, m := range unsent {
		m.sent()
	}
	for _, c := range awaited {
		c.step()
	}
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
func (m *message) set(msg []byte, payloads []xprt.Payload) (size int64, err error) {
	m.parts, m.started = append(m.parts[:0], m.mark[:]), false
	add := func(part []byte) {
		if len(part) > 0 {
			m.parts, size = append(m.parts, part), size+int64(len(part))
		}
	}
	at := 0
	for _, p := range payloads {
		if p.Position < max(at, 8) || p.Position > len(msg) || p.Position%4 != 0 {
			return 0, fmt.Errorf("a payload has position %d in a message of %d bytes", p.Position, len(msg))
		}
		add(msg[at:p.Position])
		add(p.Data)
		add(rpcmsg.Padding(len(p.Data)))
		at = p.Position
	}
	if add(msg[at:]); size > record.MaxFragment {
		return 0, fmt.Errorf("%w: %d bytes", record.ErrTooLarge, size)
	}
	m.mark = record.Mark(int(size))
	return size, nil
}

// enqueue needs the lock, and a link that is not closed.
func (k *link) enqueue(m *message) {
	k.outbox = append(k.outbox, m)
	k.sendable.Signal()
}

func xidOf(msg []byte) uint32 { return binary.BigEndian.Uint32(msg) }

// receive takes over a record from the other end. After an error the link has ended.
func (k *link) receive(rec *record.Buffer) (err error) {
	switch {
	case len(rec.B) >= 8 && rpcmsg.Is(rec.B, xidOf(rec.B), rpcmsg.TypeCall):
		k.receiveCall(rec)
	case len(rec.B) >= 8 && rpcmsg.Is(rec.B, xidOf(rec.B), rpcmsg.TypeReply):
		err = k.receiveReply(rec)
	default:
		err = fmt.Errorf("a record of %d bytes is neither an RPC call nor a reply", len(rec.B))
	}
	if err != nil {
		rec.Release()
		k.broken(err)
	}
	return err
}

// broken ends a link whose other end has broken the protocol.
func (k *link) broken(err error) {
	k.log.warn("bad record", k.remote, err)
	k.fail(err)
}

// run carries the link on conn until either ends, and closes both.
func (k *link) run(conn net.Conn) {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	helpers.Go(func() { k.fail(k.pump(conn)) })
	helpers.Go(func() {
		<-k.ctx.Done()
		_ = conn.Close() // nothing waits to be written that a caller has not been told of
	})
	for r := record.NewReader(conn, k.maxMessage); ; {
		rec, err := r.Next()
		if errors.Is(err, record.ErrTooLarge) {
			k.broken(err)
		}
		if err != nil {
			k.fail(fmt.Errorf("reading from %v: %w", conn.RemoteAddr(), err))
			return
		}
		if k.receive(rec) != nil {
			return
		}
	}
}

// pump writes the outbox to conn, all that has gathered at a time.
func (k *link) pump(conn net.Conn) error {
	var batch []*message
	var parts, unwritten net.Buffers
	for {
		k.mu.Lock()
		for len(k.outbox) == 0 && !k.closed {
			k.sendable.Wait()
		}
		batch, k.outbox = k.outbox, batch[:0]
		for _, m := range batch {
			m.started, parts = true, append(parts, m.parts...)
		}
		k.mu.Unlock()
		if len(batch) == 0 {
			return net.ErrClosed
		}

		unwritten = parts
		err := k.write(conn, &unwritten)
		for _, m := range batch {
			m.sent()
		}
		if err != nil {
			return err
		}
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
		case n == 0:
			k.log.warn("stalled connection", k.remote, err)
			return err
		}
	}
}
