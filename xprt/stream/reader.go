package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
)

const (
	// watchEvery is how often a reader that waits for memory looks at its connection.
	watchEvery = 100 * time.Millisecond

	// minProgress is the least that a client must move in each IOTimeout, if it
	// holds memory while another client can get none.
	minProgress = 1 << 20
)

// A reader takes the records that come to a link. Only one goroutine at a time uses it.
//
// It never waits for a call to end: a call that cannot run yet is queued. So it
// sees a hang-up, or a callback's reply, behind any number of calls that fit in
// memory. When it must wait for memory, it keeps watch over the connection.
type reader struct {
	link    *link
	conn    net.Conn // nil for a lane, whose writer calls take
	in      tcp.Reader
	records *record.Reader

	// next is for the record that is arriving, in case that is a call. It has the
	// record's claim on the budget.
	next *incoming

	timed bool      // conn has a read deadline
	since time.Time // when the count of bytes began; zero between records
	bytes int
}

func newReader(k *link, conn net.Conn, socket *tcp.Socket) *reader {
	r := &reader{link: k, conn: conn, in: tcp.Reader{Source: socket, Outbox: &k.out}}
	r.records = record.NewReader(r, k.maxMessage)
	if k.server != nil {
		r.records.OnLong(r.reserve)
	}
	return r
}

// run reads until the link ends.
func (r *reader) run() {
	defer r.link.fail(contain.ErrGoexit) // if an inline handler ends this goroutine
	for {
		rec, err := r.records.Next()
		r.since = time.Time{}
		if err != nil {
			r.stop(err)
			return
		}
		if r.take(rec) != nil {
			return
		}
	}
}

// stop ends the link because reading has failed.
func (r *reader) stop(err error) {
	k := r.link
	r.forget()
	if k.observed != nil {
		k.observed.ReadNetwork() // before the socket is closed
	}
	switch {
	case errors.Is(err, record.ErrTooLarge):
		k.log.warn("bad record", k.remote, err)
	case errors.Is(err, errIOTimeout):
		k.log.warn("stalled connection", k.remote, err)
	}
	k.fail(fmt.Errorf("reading from %v: %w", k.remote, err))
}

// forget gives back the memory that was claimed for a record that is no call.
func (r *reader) forget() {
	if r.next != nil {
		r.next.memory.Release()
	}
}

// take handles a whole record, and takes it over. After an error the link has ended.
func (r *reader) take(rec *record.Buffer) error {
	k := r.link
	if !isCall(rec.B) {
		r.forget()
		return k.receiveReply(rec)
	}
	if r.next != nil && r.next.memory.Active() {
		r.next.memory.Resize(int64(cap(rec.B)) + callOverhead)
	} else if err := r.reserve(cap(rec.B)); err != nil {
		rec.Release()
		r.stop(err)
		return err
	}
	c := r.next
	r.next = nil
	k.receiveCall(c, rec)
	return nil
}

var errIOTimeout = errors.New("IOTimeout")

// Read reads from the connection, which may be idle only between records.
func (r *reader) Read(p []byte) (int, error) {
	k := r.link
	if len(k.unread) > 0 {
		n := copy(p, k.unread)
		k.unread = k.unread[n:]
		return n, nil
	}
	if k.ioTimeout == 0 || !r.records.Inside() {
		if r.timed {
			r.timed = false
			_ = r.conn.SetReadDeadline(time.Time{}) // if conn is closed, the read says so
		}
		return r.in.Read(p)
	}

	now := time.Now()
	if now.Sub(r.since) >= k.ioTimeout {
		holds := r.next != nil && r.next.memory.Active()
		if !r.since.IsZero() && r.bytes < minProgress && holds && k.memory.starving() {
			return 0, fmt.Errorf("the client sent only %d bytes of a record in %v, while others wait for its memory (%w)", r.bytes, k.ioTimeout, errIOTimeout)
		}
		r.since, r.bytes = now, 0
	}
	r.timed = true
	_ = r.conn.SetReadDeadline(now.Add(k.ioTimeout))
	n, err := r.in.Read(p)
	r.bytes += n
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = fmt.Errorf("the client was silent inside a record for %v (%w)", k.ioTimeout, errIOTimeout)
	}
	return n, err
}

// reserve claims the memory for a call whose buffer has that capacity. Not reading
// meanwhile is what slows the client down.
func (r *reader) reserve(capacity int) error {
	if r.next == nil {
		r.next = newIncoming()
	}
	k, c, size := r.link, &r.next.memory, int64(capacity)+callOverhead
	if k.callMemory.TryReserve(c, size) {
		return nil
	}
	granted := make(grant)
	if k.callMemory.Reserve(c, size, granted) {
		return nil
	}
	k.out.Release()
	ticker := time.NewTicker(watchEvery)
	defer ticker.Stop()
	r.since = time.Time{} // the wait is not the client's fault
	var s stall
	for {
		if err := r.watch(c, &s); err != nil {
			return fmt.Errorf("waiting for memory (MemoryBudget): %w", err)
		}
		select {
		case <-granted:
			return nil
		case <-ticker.C:
		case <-k.ctx.Done():
		}
	}
}

// A stall is a time in which a link is not read, and has calls under way of which none
// ends. A link whose calls only wait their turn for memory is not stalled.
type stall struct {
	since       time.Time
	ended       uint64 // the link's calls that had ended by then
	endedOthers uint64 // and the whole server's
}

var errHungUp = errors.New("the client has gone")

// watch says why a reader should no longer wait for the claim c.
func (r *reader) watch(c *budget.Claim, s *stall) error {
	k := r.link
	if !k.alive() {
		return context.Cause(k.ctx)
	}
	if r.conn != nil && hungUp(r.conn) {
		return errHungUp
	}
	k.mu.Lock()
	ended, holds, awaitsReply := k.ended, k.running > 0, len(k.awaited) > 0
	k.mu.Unlock()
	if awaitsReply {
		// The reply lies behind this record, and the calls that hold the
		// connection's memory may be waiting for it.
		c.Hurry()
	}
	if k.server == nil {
		return nil
	}

	endedOthers := k.server.calls.Load()
	if s.since.IsZero() || ended != s.ended || !holds || k.replyMemory.Starving() {
		*s = stall{time.Now(), ended, endedOthers}
	}
	switch {
	case time.Since(s.since) < k.ioTimeout:
	case awaitsReply:
		return fmt.Errorf("a callback's reply has lain behind the client's calls for %v (%w)", k.ioTimeout, errIOTimeout)
	case endedOthers != s.endedOthers && k.memory.starving():
		// TCP sends a hang-up after the data, so a client that left with more to
		// send than the socket holds looks like one that waits.
		return fmt.Errorf("no call of this client's has ended in %v, while others are served and wait for its memory (%w)", k.ioTimeout, errIOTimeout)
	}
	return nil
}

// hungUp reports whether the other end has closed conn, without reading from it.
func hungUp(conn net.Conn) bool {
	conn = unwrap(conn)
	// A net.Pipe has no socket, but refuses a deadline once either end is closed.
	return socketHungUp(conn) || errors.Is(conn.SetReadDeadline(time.Time{}), io.ErrClosedPipe)
}

// unwrap returns the connection under one that wraps another, as TLS does.
func unwrap(conn net.Conn) net.Conn {
	if wrapper, ok := conn.(interface{ NetConn() net.Conn }); ok {
		return unwrap(wrapper.NetConn())
	}
	return conn
}
