package shm

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/internal/spin"
)

// The sides of a connection, each named by the ring that it writes.
const diallerSide, listenerSide = 0, 1

const (
	// publishEvery is how many bytes a writer copies before it shows them, so that the
	// reader can work on a long write meanwhile.
	publishEvery = 32 << 10

	// wakeRoom is how much room a sleeping writer is woken for.
	wakeRoom = ringSize / 2

	// looks is how often a poll looks at a ring before it asks whether to go on.
	looks = 64
)

var errBadCount = errors.New("the peer has damaged the shared memory's counts")

// A conn is a stream through two rings. It implements sock.Shared.
//
// An end that has nothing to do sleeps until a byte comes on the Unix socket, the bell,
// which also ends when the peer's process does. Only the reader listens to the bell, and
// wakes the writer of its own side.
type conn struct {
	bell          *net.UnixConn
	rawBell       syscall.RawConn
	region        []byte
	local, remote netip.AddrPort

	// The counts here are this side's own. Those in the rings are only copies.
	reader struct {
		sync.Mutex // held in Read
		ring
		pos    uint32 // after the bytes that have been discarded
		told   uint32 // pos, as the peer last heard it
		shown  uint32 // after those that Peek has returned
		policy spin.Policy
		rings  [64]byte
	}
	_      [64]byte
	writer struct {
		sync.Mutex // held in Write
		ring
		pos    uint32
		freed  uint32 // the peer's count of bytes read, as last seen
		policy spin.Policy
	}

	writerWaits atomic.Bool
	wake        chan struct{} // has the waiting writer look again

	mu                          sync.Mutex
	readDeadline, writeDeadline time.Time
	ended                       error // the bell's end, or net.ErrClosed
}

var _ sock.Shared = (*conn)(nil)

// newConn takes over bell, and leaves fd to the caller.
func newConn(bell *net.UnixConn, fd, side int, local, remote netip.AddrPort, noPolling bool) (net.Conn, error) {
	c := &conn{bell: bell, local: local, remote: remote, wake: make(chan struct{}, 1)}
	var rings [2]ring
	var err error
	if c.rawBell, err = bell.SyscallConn(); err == nil {
		rings, c.region, err = mapFile(fd)
	}
	if err != nil {
		bell.Close()
		return nil, err
	}
	c.writer.ring, c.reader.ring = rings[side], rings[1-side]
	c.writer.policy.Off, c.reader.policy.Off = noPolling, noPolling
	return c, nil
}

var ringOrder atomic.Uint32

// order tells the race detector that what one end of a ring did precedes what the
// other does next. It does not see memory outside Go's heap.
func order() {
	if race.Enabled {
		ringOrder.Add(1)
	}
}

var chime = []byte{0}

// rouse rings the bell if the peer has said that it sleeps. It never waits: a bell
// that has no room has been rung already, and the reader finds out if it is broken.
func (c *conn) rouse(sleeps *word) {
	if sleeps.Load() != 0 && sleeps.Swap(0) != 0 {
		_ = c.rawBell.Control(func(fd uintptr) { _ = unix.Send(int(fd), chime, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) })
	}
}

func (c *conn) wakeWriter() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *conn) Peek(wait, alone bool) ([]byte, error) {
	r := &c.reader
	if wait && r.written.Load() == r.shown {
		if err := c.awaitBytes(alone); err != nil {
			return nil, err
		}
	}
	c.relayRoom()
	n := r.written.Load() - r.pos
	if n > ringSize {
		return nil, errBadCount
	}
	order()
	n = min(n, sock.MinPeek)
	r.shown = r.pos + n
	return r.at(r.pos, n), nil
}

// relayRoom wakes this side's writer if the peer has rung for it. A busy reader does
// not get round to the bell.
func (c *conn) relayRoom() {
	if c.writerWaits.Load() && c.writer.writerSleeps.Load() == 0 {
		c.wakeWriter()
	}
}

// awaitBytes polls, and then sleeps, until there are bytes that Peek has not shown.
func (c *conn) awaitBytes(alone bool) error {
	r := &c.reader
	r.policy.Alone = alone
	defer r.policy.Got()
	for r.policy.Again() {
		for range looks {
			if r.written.Load() != r.shown {
				return nil
			}
		}
		c.relayRoom()
	}
	defer r.readerSleeps.Store(0)
	for {
		if r.readerSleeps.Store(1); r.written.Load() != r.shown {
			return nil
		}
		_, err := c.bell.Read(r.rings[:])
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			c.end(err)
		}
		c.relayRoom()
		if r.written.Load() != r.shown { // also the last that a peer wrote before it went
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// Discard tells the peer only now and then, since that moves a cache line. A ring
// that is full has far more unread bytes than are kept back.
func (c *conn) Discard(n int) {
	r := &c.reader
	if r.pos += uint32(n); r.pos-r.told < publishEvery {
		return
	}
	order()
	r.told = r.pos
	r.read.Store(r.pos)
	if r.writerSleeps.Load() != 0 && r.written.Load()-r.pos <= ringSize-wakeRoom {
		c.rouse(&r.writerSleeps)
	}
}

func (c *conn) Read(p []byte) (int, error) {
	r := &c.reader
	r.Lock()
	defer r.Unlock()
	for len(p) > 0 {
		c.mu.Lock()
		deadline, ended := c.readDeadline, c.ended
		c.mu.Unlock()
		switch {
		case ended == net.ErrClosed:
			return 0, ended
		case !deadline.IsZero() && time.Until(deadline) <= 0:
			return 0, os.ErrDeadlineExceeded
		}
		r.shown = r.pos
		b, err := c.Peek(true, false)
		n := copy(p, b)
		c.Discard(n)
		if r.shown = r.pos; n > 0 || err != nil {
			return n, err
		}
	}
	return 0, nil
}

// room returns how many bytes fit the outgoing ring. It asks the peer only if that
// seems to be fewer than want.
func (c *conn) room(want int) (uint32, error) {
	w := &c.writer
	if int(ringSize-(w.pos-w.freed)) < want {
		freed := w.read.Load()
		if w.pos-freed > ringSize {
			return 0, errBadCount
		}
		order()
		w.freed = freed
	}
	return ringSize - (w.pos - w.freed), nil
}

func (c *conn) TryWrite(pieces [][]byte) (n int, err error) {
	w := &c.writer
	published := w.pos
	for _, p := range pieces {
		for len(p) > 0 {
			want := min(len(p), publishEvery)
			room, err := c.room(want)
			if room == 0 {
				c.publish()
				return n, err
			}
			m := copy(w.at(w.pos, min(room, uint32(want))), p)
			p = p[m:]
			n += m
			if w.pos += uint32(m); w.pos-published >= publishEvery {
				published = w.pos
				c.publish()
			}
		}
	}
	c.publish()
	return n, nil
}

func (c *conn) publish() {
	w := &c.writer
	order()
	w.written.Store(w.pos)
	c.rouse(&w.readerSleeps)
}

func (c *conn) Write(p []byte) (n int, err error) {
	c.writer.Lock()
	defer c.writer.Unlock()
	for {
		if _, err := c.writable(); err != nil {
			return n, err
		}
		m, err := c.TryWrite([][]byte{p[n:]})
		if n += m; n == len(p) || err != nil {
			return n, err
		}
		c.awaitRoom()
	}
}

// writable returns the deadline for writes, or why none may be made.
func (c *conn) writable() (time.Time, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ended == net.ErrClosed:
		return time.Time{}, c.ended
	case !c.writeDeadline.IsZero() && time.Until(c.writeDeadline) <= 0:
		return time.Time{}, os.ErrDeadlineExceeded
	case c.ended != nil:
		return time.Time{}, syscall.EPIPE
	}
	return c.writeDeadline, nil
}

// awaitRoom polls, and then sleeps, until the outgoing ring has much room or the
// caller has another reason to look again.
func (c *conn) awaitRoom() {
	w := &c.writer
	roomy := func() bool {
		room, err := c.room(wakeRoom)
		return room >= wakeRoom || err != nil
	}
	defer w.policy.Got()
	for w.policy.Again() {
		if roomy() {
			return
		}
	}
	c.writerWaits.Store(true)
	defer c.writerWaits.Store(false)
	w.writerSleeps.Store(1)
	defer w.writerSleeps.Store(0)
	deadline, err := c.writable()
	if err != nil || roomy() {
		return
	}
	var timeout <-chan time.Time
	if !deadline.IsZero() {
		timeout = time.After(time.Until(deadline))
	}
	select {
	case <-c.wake:
	case <-timeout:
	}
}

// end notes why no more can be written.
func (c *conn) end(cause error) {
	c.mu.Lock()
	if c.ended != net.ErrClosed {
		c.ended = cause
	}
	c.mu.Unlock()
	c.wakeWriter()
}

// CloseWrite gives the peer io.EOF once it has read all.
func (c *conn) CloseWrite() error { return c.bell.CloseWrite() }

func (c *conn) Close() error {
	c.end(net.ErrClosed)
	if err := c.bell.Close(); err != nil {
		return err // It was closed before.
	}
	c.reader.Lock()
	defer c.reader.Unlock()
	c.writer.Lock()
	defer c.writer.Unlock()
	return unix.Munmap(c.region)
}

func (c *conn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.local) }
func (c *conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.remote) }

func (c *conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetWriteDeadline(t), c.SetReadDeadline(t))
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readDeadline = t
	return c.bell.SetReadDeadline(t)
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writeDeadline = t
	c.wakeWriter()
	return nil
}
