package observe

import (
	"context"
	"encoding/binary"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Note follows one call at a time, as part of the transport's state for it. The
// zero value is ready, and so is a Note whose call has ended.
//
// The usual call is brief: it is not traced, has no chunks, does not wait, and
// succeeds at its first sending. Such a call has no [Record]. Its few facts are
// noted here, under the lock of its connection, which the transport holds anyway,
// and become one entry in the recorder. At the first step that is not usual, the
// call gets a Record with all that has been noted, and carries on there.
//
// While a call is on a connection, that connection's lock guards its Note, except
// where a method says otherwise.
type Note struct {
	// Record is nil while the call is brief, and if nobody is interested in it.
	*Record

	isBrief bool
	brief   *brief // kept for the next call
}

// A brief is the state of a brief call. Most of its fields are never set, and so
// need no zeroing for reuse.
type brief struct {
	recordState

	// With a recorder, each connection lists its brief calls, so that they can be found.
	next   *brief
	linkTo **brief // what points to it, or nil if it is not listed
}

// Call begins a call that this end makes, as [Observer.Call] does.
func (n *Note) Call(ctx context.Context, o *Observer, msg []byte, size int) {
	if !o.idle() {
		n.call(ctx, o, msg, size)
	}
}

func (n *Note) call(ctx context.Context, o *Observer, msg []byte, size int) {
	xid, caller := binary.BigEndian.Uint32(msg), o.callerIn(ctx)
	switch {
	case o.exporting() && o.offers(xid, caller):
	case !o.observesAll():
		return
	case caller != nil && o.settings.Propagate: // Its trailer comes from the Record.
	default:
		b := n.begin(&o.unconnected, xid, msg, false)
		b.entry.Sent, b.caller, b.stage = uint32(size), caller, trace.ForCredit
		return
	}
	n.Record = o.Call(ctx, msg, size)
}

// Serve begins a call that has arrived on c, as [Conn.Serve] does. If it has no
// chunks it must not wait, since Await needs the lock once the call has been received.
func (n *Note) Serve(c *Conn, xid uint32, msg []byte, size int, chunks trace.Chunks, trailer []byte) {
	if !c.o.idle() {
		n.serve(c, xid, msg, size, chunks, trailer)
	}
}

func (n *Note) serve(c *Conn, xid uint32, msg []byte, size int, chunks trace.Chunks, trailer []byte) {
	switch o := c.o; {
	case chunks != 0, o.exporting() && o.chooses(xid), !o.observesAll(), trailer != nil && hasCaller(trailer):
		n.Record = c.serve(xid, msg, size, chunks, trailer)
	default:
		b, now := n.begin(c, xid, msg, true), c.batch.now()
		b.entry.Start, b.since, b.latest = now, now, now
		b.entry.Received, b.stage = uint32(size), trace.ForHandler
	}
}

func (n *Note) begin(c *Conn, xid uint32, msg []byte, served bool) *brief {
	if n.brief == nil {
		n.brief = new(brief)
	}
	b, e := n.brief, &n.brief.entry
	*e = flight.Entry{}
	n.isBrief, e.XID = true, xid
	b.conn, b.reply = c, reply{}
	b.latest, b.loggedHanging = 0, false
	b.name(c.o.method(msg, served), msg)
	return b
}

// full returns the call's Record, which a brief call gets now.
func (n *Note) full() *Record {
	if n.isBrief {
		n.promote()
	}
	return n.Record
}

func (n *Note) promote() {
	b := n.brief
	b.unlist()
	o := b.conn.o
	r := o.records.Get().(*Record)
	r.recordState = b.recordState
	r.detailed = o.ring != nil
	r.holds.Store(1)
	n.Record, n.isBrief = r, false
}

// list adds the call to those of its connection.
func (b *brief) list() {
	c := b.conn
	if c.o.ring == nil {
		return
	}
	b.next, b.linkTo = c.briefs, &c.briefs
	if b.next != nil {
		b.next.linkTo = &b.next
	}
	c.briefs = b
	c.watch()
}

func (b *brief) unlist() {
	if b.linkTo == nil {
		return
	}
	*b.linkTo = b.next
	if b.next != nil {
		b.next.linkTo = b.linkTo
	}
	b.next, b.linkTo = nil, nil
}

// Leaving notes that a client's call leaves its connection, other than by ending there.
func (n *Note) Leaving() { n.full() }

// Await is [Record.Await].
func (n *Note) Await(stage trace.Stage) { n.full().Await(stage) }

// Mapping is [Record.Mapping].
func (n *Note) Mapping() { n.full().Mapping() }

// Sending is [Record.Sending].
func (n *Note) Sending(c *Conn, chunks trace.Chunks) {
	if n.isBrief || n.Record != nil {
		n.sending(c, chunks)
	}
}

func (n *Note) sending(c *Conn, chunks trace.Chunks) {
	b := n.brief
	if !n.isBrief || chunks != 0 || b.entry.Start != 0 {
		n.full().sending(c, chunks)
		return
	}
	now := c.batch.recent()
	b.conn, b.stage, b.entry.Start, b.entry.Send.At = c, trace.ForReply, now, now
	b.list()
}

// Pushing takes the Send of the call or of its reply, which req describes, and
// returns the Record to push it with. A brief call notes it as posted now. If it
// is signalled after all, to free its slot, that completion is recorded by itself.
func (n *Note) Pushing(req *trace.Completion, id verbs.CID) *Record {
	if n.isBrief {
		n.brief.pushing(req, id)
	}
	return n.Record
}

func (b *brief) pushing(req *trace.Completion, id verbs.CID) {
	send := &b.entry.Send
	if b.method.Served {
		send.At = b.latest
	}
	send.ID, send.Bytes, send.Place = id.Completion, req.Bytes, b.entry.Receive.Place+1
	req.Posted, req.Silent = trace.Time(send.At), true
}

// Received is [Conn.Received] for the Receive that brought the call or its reply, and so succeeded.
func (n *Note) Received(c *Conn, wc *verbs.WC) {
	if n.isBrief && wc.Flags&(verbs.WithInv|verbs.Emulated) != 0 || n.Record != nil {
		c.Received(n.full(), wc)
		return
	}
	c.succeeded[trace.Receive]++
	if n.isBrief { // Otherwise nobody observes the call, and so there is no recorder.
		n.brief.received(c, wc)
	}
	if wc.Flags&verbs.Followed == 0 {
		c.batch.reuses = 0
	}
}

func (b *brief) received(c *Conn, wc *verbs.WC) {
	if b.method.Served {
		b.list()
	} else {
		b.latest = max(c.batch.now(), b.entry.Start)
	}
	receive := &b.entry.Receive
	receive.At, receive.ID, receive.Bytes, receive.Place = b.latest, wc.CID.Completion, uint32(wc.Len), b.entry.Send.Place+1
}

// Handling is [Record.Handling]. It needs no lock.
func (n *Note) Handling(direct bool) {
	if !n.isBrief {
		n.Record.Handling(direct)
	} else if n.brief.inBatch = direct; !direct {
		n.brief.since = flight.Now()
	}
}

// Replied is [Record.Replied]. On a server it needs no lock.
func (n *Note) Replied(msg []byte, size int) {
	if n.isBrief {
		n.brief.noteReply(msg, size)
	} else {
		n.Record.Replied(msg, size)
	}
}

// End notes that the call has ended.
func (n *Note) End(err error) {
	if n.isBrief || n.Record != nil {
		n.end(err)
	}
}

// EndIfBrief is End for a call that has no Record.
func (n *Note) EndIfBrief(err error) {
	if n.isBrief {
		n.end(err)
	}
}

func (n *Note) end(err error) {
	b := n.brief
	if n.isBrief && err == nil && b.latest == 0 {
		b.latest = flight.Now() // It has had no Receive.
	}
	if !n.isBrief || err != nil || b.reply.failed || time.Duration(b.latest-b.entry.Start) >= b.conn.o.slow {
		n.full().end(err)
		n.Record = nil
		return
	}
	n.isBrief = false
	b.noteEnd(b.latest)
	c := b.conn
	if c.o.ring != nil {
		b.unlist()
		c.o.ring.AddBrief(c.lane, c.plain, &b.entry)
	}
	if c.o.timing.Load() {
		c.measure(&b.recordState)
	}
}
