package observe

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Conn observes one connection. Its Counters, Posted, Completion, Aside and
// Close are guarded by that connection's lock.
type Conn struct {
	*Counters

	o     *Observer
	plain *detail // of its ordinary calls
	lane  uint16  // in the recorder

	// servesBatches says that Serve uses batch too, without the lock.
	servesBatches bool
	batch         batchClock

	lock    Locker      // the connection's; nil if it has no Notes
	briefs  *brief      // its brief calls, if there is a recorder
	watched atomic.Bool // it has had a call since the Observer last looked
	tally   tally
	path    path

	span       oteltrace.Span // nil unless it is sampled
	seed       uint64         // the client's, if both ends propagate
	acceptance string         // what a server answers to an offer to propagate
	flushed    bool           // a flush has been logged

	opened, closed int64
}

// A Locker is a connection's lock, as a worklock.Mutex is.
type Locker interface {
	Lock()
	UnlockWithNoWork()
}

// Open starts observing a queue pair, whose counts go to counters. It runs the
// application's sampler, so no lock may be held.
func (o *Observer) Open(qp verbs.QP, lock Locker, counters *Counters) *Conn {
	info := qp.Info()
	c := &Conn{Counters: counters, lock: lock, servesBatches: o.serves}
	c.plain = &detail{conn: (*trace.Conn)(flight.ConnOf(info)), sendCQ: info.SendCQ, recvCQ: info.RecvCQ}
	c.path.counted = countersOfQP(qp)
	return o.open(c)
}

// OpenTCP is Open and Connected for a connection that has no work requests.
// lock may be nil if its calls have Records and no Notes.
func (o *Observer) OpenTCP(conn net.Conn, lock Locker) *Conn {
	described := &trace.Conn{Provider: "tcp", LocalAddr: address.Of(conn.LocalAddr()), RemoteAddr: address.Of(conn.RemoteAddr())}
	c := &Conn{plain: &detail{conn: described}, lock: lock}
	c.path.counted = countersOfTCP(conn)
	o.open(c).Connected()
	return c
}

func (o *Observer) open(c *Conn) *Conn {
	c.o, c.opened, c.lane = o, flight.Now(), c.described().Lane()
	c.path.latest.at, c.described().Server = c.opened, o.source.Addr
	if local := c.described().LocalAddr; o.serves && local.IsValid() {
		c.described().Server = local.String()
	}
	if o.threshold == 0 {
		o.tracing.Store(true) // There is no span to find out by, and hardly a call reaches the tracer.
	} else {
		o.exportWith("TracerProvider", func() {
			span := oteltrace.SpanFromContext(c.startSpan(context.Background()))
			// Only an SDK gives a root span a valid context, even when it drops the span.
			o.tracing.Store(span.SpanContext().IsValid())
			if span.IsRecording() {
				c.span = span
			}
		})
	}
	o.guard("MeterProvider", func() { o.timing.Store(o.settings.Durations != nil || o.meters.enabled()) })
	o.busy.Store(o.exporting() || o.observesAll())
	if o.ring != nil && c.lock != nil {
		o.watcher.conns.add(c)
	}
	return c
}

func (c *Conn) described() *flight.Conn { return (*flight.Conn)(c.plain.conn) }

// attributes returns those of the connection's span and of its series.
func (c *Conn) attributes() []attribute.KeyValue {
	if c.o.serves {
		return c.described().Attributes()
	}
	return c.described().AppendLocal(c.described().Attributes())
}

// Connected notes that the connection's handshake has succeeded.
func (c *Conn) Connected() {
	if c.closed == 0 {
		c.o.addConn(c)
	}
}

// ReadNetwork reads the network's counters. Those of a socket go with it, so the
// owner of a TCP connection calls this just before closing that.
func (c *Conn) ReadNetwork() { c.path.read(0) }

// Close ends the connection's span. err is nil if it ended in good order.
func (c *Conn) Close(err error) {
	o := c.o
	if c.closed != 0 {
		return
	}
	c.closed = flight.Now()
	o.removeConn(c)
	if c.span != nil || err != nil && o.ring != nil && o.tracing.Load() {
		o.queueExport(func() { c.endSpan(err) }, o.exportLimit(false, trace.Failed))
	}
}

func (c *Conn) peer() slog.Attr {
	if addr := c.described().RemoteAddr; addr.IsValid() {
		return slog.String("peer", addr.String())
	}
	return slog.String("peer", cmp.Or(c.described().Server, "unknown"))
}

// Aside returns a Record for work requests that belong to no call, which the
// caller releases. It is nil unless the connection is traced.
func (c *Conn) Aside() *Record {
	o := c.o
	hooked := o.settings.Hook != nil && o.threshold > 0
	if c.span == nil && !hooked || c.closed != 0 {
		return nil
	}
	r := o.records.Get().(*Record)
	r.conn, r.span, r.traced, r.detailed = c, c.span, true, true
	r.holds.Store(1)
	return r
}

// Posted notes that wr, which req describes, is being posted. r is the Record
// that the request holds, if any. Posted returns r if the request must keep
// holding it for [Conn.Completion]. Otherwise it lets go of r and returns nil,
// since a silent request may not be heard of again for a long time.
func (c *Conn) Posted(r *Record, req *trace.Completion, wr *verbs.SendWR) *Record {
	if r == nil && (c.o.ring == nil || req.Silent) { // See [Note.Pushing] for the second.
		return nil
	}
	return r.posted(c, req, wr)
}

func (c *Conn) postedAlone(req *trace.Completion, wr *verbs.SendWR) {
	req.CID, req.Posted = wr.CID, trace.Time(flight.Now())
	if wr.Flags&verbs.Signaled == 0 {
		alone := *req
		alone.Silent = true
		c.recordAlone(&alone)
	}
}

// Completion counts and traces one work completion, of the request that req
// describes. All of them pass through it. r is the request's Record, if any.
func (c *Conn) Completion(r *Record, req *trace.Completion, wc *verbs.WC) {
	c.count(Outcome{req.Kind, wc.Status}, 1)
	switch {
	case r != nil:
		r.completed(c, req, wc)
	case c.o.ring != nil:
		done := *req
		done.Silent = false
		(*spans.Request)(&done).Complete(wc, c.batch.now())
		c.recordAlone(&done)
	}
	if wc.Flags&verbs.Followed == 0 {
		c.batch.reuses = 0
	}
	if wc.Status != verbs.StatusSuccess {
		c.batch.reuses = 0
		c.logFailure(req.Kind, wc)
	}
}

// aReceive describes every Receive, since its completion says the rest.
var aReceive = trace.Completion{Kind: trace.Receive}

// Received is Completion for a Receive.
func (c *Conn) Received(r *Record, wc *verbs.WC) { c.Completion(r, &aReceive, wc) }

// A batchClock reads the clock once for a few completions that a provider
// delivers one straight after another, since a reading is the dearest part of
// recording a call. Only the completion handlers change it, and they run one at a time.
type batchClock struct {
	latest int64
	reuses int // how many more completions latest will do for
}

func (b *batchClock) now() int64 {
	if b.reuses > 0 {
		b.reuses--
	} else {
		b.latest, b.reuses = flight.Now(), 7
	}
	return b.latest
}

// recent returns the time for a call that is being sent. If completions are being
// handled, the call most likely comes from one, whose time will do.
func (b *batchClock) recent() int64 {
	if b.reuses > 0 {
		return b.latest
	}
	return flight.Now()
}

// recordAlone puts a request in the recorder without a call.
func (c *Conn) recordAlone(req *trace.Completion) {
	if c.o.ring != nil {
		c.o.ring.AddAlone(c.lane, c.plain, *req)
	}
}

// logFailure logs every error, and of the flushes that follow only the first.
func (c *Conn) logFailure(kind trace.Kind, wc *verbs.WC) {
	level := slog.LevelError
	if wc.Status == verbs.StatusFlushed {
		if c.flushed {
			return
		}
		c.flushed, level = true, slog.LevelDebug
	}
	c.o.Log(level, "work request failed", c.peer(),
		slog.String("kind", kind.String()),
		slog.String(string(flight.StatusKey), wc.Status.String()),
		slog.Uint64(string(flight.QueueIDKey), uint64(wc.CID.Queue)),
		slog.Uint64(string(flight.CompletionIDKey), uint64(wc.CID.Completion)))
}
