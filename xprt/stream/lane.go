package stream

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/record"
)

// addrs are a connection's addresses. They are given as TCP's, which is what
// servers know how to check.
type addrs struct{ local, remote netip.AddrPort }

func (a addrs) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(a.local) }
func (a addrs) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(a.remote) }

// A lane is a link's other end as a [net.Conn], with no buffer or goroutine in
// between: Read copies out of a call's own buffers, and Write into the reply's.
type lane struct {
	addrs
	link *link

	// These are guarded by the link's lock.
	closed          bool // Close has been called; the link also ends when the client goes
	readBy, writeBy time.Time
	alarm           *time.Timer // wakes Read at readBy

	writing sync.Mutex // makes each Write atomic, as on a socket
	records record.Assembler
	reader  reader
}

func expired(deadline time.Time) bool { return !deadline.IsZero() && time.Until(deadline) <= 0 }

// Read returns [io.EOF] itself once the client has gone, because that is the
// only error after which some servers close a connection.
func (l *lane) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil { // A second reader may take the bytes first.
		if err = l.awaitBytes(len(p)); len(p) == 0 {
			break
		}
		if err == nil {
			n = l.link.out.Read(p)
		}
	}
	return n, err
}

func (l *lane) awaitBytes(room int) error {
	k := l.link
	k.mu.Lock()
	defer k.mu.Unlock()
	for {
		switch {
		case l.closed:
			return errClosed
		case k.closed:
			return io.EOF
		case expired(l.readBy):
			return os.ErrDeadlineExceeded
		case room == 0 || !k.out.Empty():
			return nil
		}
		k.readable.Wait()
	}
}

func (l *lane) Write(p []byte) (n int, err error) {
	k := l.link
	k.mu.Lock()
	switch {
	case l.closed:
		err = errClosed
	case k.closed:
		err = fmt.Errorf("stream: %w", context.Cause(k.ctx))
	case expired(l.writeBy):
		err = os.ErrDeadlineExceeded
	}
	k.mu.Unlock()

	l.writing.Lock()
	defer l.writing.Unlock()
	for n < len(p) && err == nil {
		var taken int
		var rec *record.Buffer
		taken, rec, err = l.records.Feed(p[n:])
		if err != nil {
			k.broken(err)
		} else if rec != nil {
			err = l.reader.take(rec)
		}
		n += taken
	}
	return n, err
}

var errLaneClosed = fmt.Errorf("the server closed its connection: %w", net.ErrClosed)

func (l *lane) Close() error {
	_ = l.SetReadDeadline(time.Time{}) // stops the alarm, and cannot fail
	l.link.mu.Lock()
	l.closed = true
	l.link.mu.Unlock()
	l.link.fail(errLaneClosed)
	return nil
}

func (l *lane) SetDeadline(t time.Time) error {
	_ = l.SetReadDeadline(t)
	return l.SetWriteDeadline(t)
}

func (l *lane) SetReadDeadline(t time.Time) error {
	l.link.mu.Lock()
	defer l.link.mu.Unlock()
	l.readBy = t
	switch {
	case l.alarm == nil && t.IsZero():
	case l.alarm == nil:
		l.alarm = time.AfterFunc(time.Until(t), l.wake)
	case t.IsZero():
		l.alarm.Stop()
	default:
		l.alarm.Reset(time.Until(t))
	}
	return nil
}

func (l *lane) wake() {
	l.link.mu.Lock()
	defer l.link.mu.Unlock()
	if !l.readBy.IsZero() && !expired(l.readBy) { // the wall clock was set back
		l.alarm.Reset(time.Until(l.readBy))
	}
	l.link.readable.Broadcast()
}

func (l *lane) SetWriteDeadline(t time.Time) error {
	l.link.mu.Lock()
	defer l.link.mu.Unlock()
	l.writeBy = t
	return nil
}
