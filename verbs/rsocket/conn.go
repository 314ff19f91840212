package rsocket

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	ringSize       = 256 << 10
	sendBufferSize = 256 << 10

	// spareReceives are for the messages that take no credit.
	spareReceives = 16

	lingerTime = 5 * time.Second
)

var streamQP = verbs.QPConfig{SendDepth: 128, RecvDepth: 256 + spareReceives}

// A conn is a stream socket. Each side writes into the other's ring and
// follows the bytes with a message. It has no goroutine: callers and completion
// handlers drive it, under the monitor's lock.
type conn struct {
	monitor
	writing sync.Mutex // keeps concurrent Writes whole

	qp            verbs.QP
	provider      verbs.Provider
	memory        []byte // backs every buffer; not to be touched by a caller once closed is set
	local, remote net.Addr
	peer          hello

	// bySend says that the wire has no immediate data, as on iWARP. A message
	// is then a Send in the sender's byte order.
	bySend bool
	inbox  []byte // the buffers of the Receives
	recvWR verbs.RecvWR

	onReceive, onSent func(*verbs.WC)

	started bool
	early   []verbs.WC // Receives that completed before Connect returned

	in  inbound
	out outbound

	readErr  error // follows the data in the ring: io.EOF, or why the connection ended
	writeErr error
	down     bool    // the queue pair has failed
	farewell message // to send when there is room, if not zero
	finished bool    // a disconnect message was sent or received
}

// unlock drops mu, and then starts what was posted under it.
func (c *conn) unlock() {
	posted := c.out.unflushed
	c.out.unflushed = false
	c.mu.Unlock()
	if posted {
		c.qp.Flush(false)
	}
}

func (c *conn) LocalAddr() net.Addr  { return c.local }
func (c *conn) RemoteAddr() net.Addr { return c.remote }

func (c *conn) Read(p []byte) (int, error) {
	c.mu.Lock()
	defer c.unlock()
	err := c.await(&c.readDeadline, func() bool { return c.in.buffered() > 0 || c.readErr != nil || len(p) == 0 })
	switch {
	case err != nil:
	case c.in.buffered() > 0 || len(p) == 0:
		n := c.in.read(p)
		c.pump()
		return n, nil
	case c.readErr == io.EOF:
		return 0, io.EOF
	}
	return 0, opError("read", c.local, c.remote, cmp.Or(err, c.readErr))
}

func (c *conn) Write(p []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	for total := 0; ; {
		n, err := c.writeSome(p[total:])
		if total += n; err != nil || total == len(p) {
			return total, opError("write", c.local, c.remote, err)
		}
	}
}

func (c *conn) writeSome(p []byte) (int, error) {
	c.mu.Lock()
	defer c.unlock()
	err := c.await(&c.writeDeadline, func() bool { return c.writeErr != nil || len(p) == 0 || c.room() > 0 })
	if err = cmp.Or(err, c.writeErr); err != nil || len(p) == 0 {
		return 0, err
	}
	n := min(len(p), c.room())
	if err := c.sendData(p[:n]); err != nil {
		return 0, err
	}
	return n, nil
}

// CloseWrite ends the stream to the peer, after what has been written.
func (c *conn) CloseWrite() error {
	c.mu.Lock()
	defer c.unlock()
	if c.closed {
		return opError("close", c.local, c.remote, net.ErrClosed)
	}
	if c.writeErr == nil {
		c.writeErr, c.farewell = syscall.EPIPE, msgShutdown
		if c.readErr != nil {
			c.farewell = msgDisconnect
		}
		c.pump()
		c.changed.Broadcast()
	}
	return nil
}

func (c *conn) Close() error {
	c.mu.Lock()
	if !c.beginClose() {
		c.mu.Unlock()
		return opError("close", c.local, c.remote, net.ErrClosed)
	}
	c.farewell = msgDisconnect
	c.pump()
	c.unlock()

	// Over TCP a completion does not mean delivery, and closing with a message
	// unread would reset the connection. So there the peer gets to hang up first.
	c.mu.Lock()
	c.linger(lingerTime, func() bool { return c.down || c.finished && c.out.inFlight() == 0 && !c.bySend })
	var err error
	if c.out.delivered != c.out.written {
		cause := cmp.Or(c.qp.Err(), os.ErrDeadlineExceeded)
		if !errors.Is(cause, verbs.ErrDisconnected) { // a peer that hangs up does not want the rest
			err = fmt.Errorf("%d bytes may not have reached the peer: %w", c.out.written-c.out.delivered, cause)
		}
	}
	c.mu.Unlock()
	c.release()
	return opError("close", c.local, c.remote, err)
}

func (c *conn) release() {
	_ = c.qp.Close() // nothing is left to do about an error
	if c.memory != nil {
		c.provider.Free(c.memory)
	}
}

// fail ends the connection. The Receives are flushed, and tell the reader.
func (c *conn) fail(cause error) {
	c.qp.Disconnect(cause)
	c.writeErr, c.down = cmp.Or(c.writeErr, c.qp.Err()), true
	c.changed.Broadcast()
}

func (c *conn) postRecv(slot int) error {
	c.recvWR = verbs.RecvWR{CID: verbs.CID{Completion: uint32(slot)}, Done: c.onReceive, Buf: c.inbox[slot*messageSize:][:messageSize]}
	_, err := c.qp.PostRecv(&c.recvWR)
	return err
}

func (c *conn) received(wc *verbs.WC) {
	c.mu.Lock()
	defer c.unlock()
	if !c.started {
		c.early = append(c.early, *wc)
		return
	}
	c.receive(wc)
	c.changed.Broadcast()
}

func (c *conn) receive(wc *verbs.WC) {
	slot := int(wc.CID.Completion)
	var err error
	switch {
	case wc.Status != verbs.StatusSuccess:
		err = cmp.Or(c.qp.Err(), errors.New(wc.Status.String()))
	case wc.Flags&verbs.WithImm != 0:
		err = c.handle(message(wc.Imm))
	case wc.Len == messageSize:
		err = c.handle(message(binary.NativeEndian.Uint32(c.inbox[slot*messageSize:])))
	default:
		err = fmt.Errorf("the peer sent a message of %d bytes", wc.Len)
	}
	if err != nil {
		c.readErr = cmp.Or(c.readErr, cut(err))
	} else {
		err = c.postRecv(slot)
	}
	if err != nil {
		c.fail(err)
	}
}

// cut keeps a provider's error from passing for the end of the stream.
func cut(err error) error {
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%w: %v", verbs.ErrDisconnected, err)
	}
	return err
}

func (c *conn) handle(m message) error {
	switch {
	case m&opMask == opData:
		if c.readErr != nil {
			return errors.New("the peer sent data after the end of its stream")
		}
		if err := c.in.arrive(m.value()); err != nil {
			return err
		}
	case m&opMask == opCredits:
		c.out.credit(uint16(m), c.peer.credits)
	case m == msgShutdown:
		c.readErr = cmp.Or(c.readErr, io.EOF)
	case m == msgDisconnect:
		c.readErr, c.writeErr, c.finished = cmp.Or(c.readErr, io.EOF), cmp.Or(c.writeErr, error(syscall.EPIPE)), true
		if c.bySend {
			return verbs.ErrDisconnected // the peer's Close waits for this
		}
	default:
		return fmt.Errorf("the peer sent the unknown message %#08x", uint32(m))
	}
	c.pump()
	return nil
}
