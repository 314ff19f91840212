package observe

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/netip"

	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Conn observes one connection. Its Counters, Posted, Completion, Aside and
// Close are guarded by that connection's lock.
type Conn struct {
	*Counters

	o              *Observer
	described      *trace.Conn
	sendCQ, recvCQ uint32
	span           oteltrace.Span // nil unless it is sampled
	seed           uint64         // the client's, if both ends propagate
	acceptance     string         // what a server answers to an offer to propagate
	flushed        bool           // a flush has been logged

	batch batchClock

	connected      bool
	opened, closed trace.Time
	err            error // why it closed, if it failed

	totals totals // guarded by the lock of the Observer's meters
}

// Open starts observing a connection, whose counts go to counters. It runs the
// application's sampler, so no lock may be held.
func (o *Observer) Open(info verbs.Info, counters *Counters) *Conn {
	described := &trace.Conn{Provider: info.Provider.Name(), Registration: info.Registration, LocalAddr: info.LocalAddr, RemoteAddr: info.RemoteAddr}
	return o.open(&Conn{Counters: counters, described: described, sendCQ: info.SendCQ, recvCQ: info.RecvCQ})
}

// OpenTCP is Open and Connected for a connection that has no work requests.
func (o *Observer) OpenTCP(conn net.Conn) *Conn {
	addrPort := func(addr net.Addr) (ap netip.AddrPort) {
		if addr != nil {
			ap, _ = netip.ParseAddrPort(addr.String()) // zero for other networks
		}
		return ap
	}
	c := o.open(&Conn{described: &trace.Conn{Provider: "tcp", LocalAddr: addrPort(conn.LocalAddr()), RemoteAddr: addrPort(conn.RemoteAddr())}})
	c.Connected()
	return c
}

func (o *Observer) open(c *Conn) *Conn {
	c.o, c.opened = o, trace.Now()
	if c.described.Server = o.source.Addr; o.serves && c.described.LocalAddr.IsValid() {
		c.described.Server = c.described.LocalAddr.String()
	}
	if o.threshold == 0 {
		o.tracing.Store(true) // there is no span to find out by, and hardly a call reaches the tracer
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
	o.guard("MeterProvider", func() { o.timing.Store(o.meters.enabled()) })
	return c
}

// Connected notes that the connection's handshake has succeeded.
func (c *Conn) Connected() {
	if c.closed != 0 {
		return
	}
	c.connected = true
	c.o.connections.Add(1)
	c.o.meters.open(c)
}

// Close ends the connection's span. err is nil if it ended in good order.
func (c *Conn) Close(err error) {
	o := c.o
	if c.closed != 0 {
		return
	}
	c.closed, c.err = trace.Now(), err
	if c.connected {
		o.connections.Add(-1)
		o.meters.close(c)
	}
	if c.span != nil || err != nil && o.settings.Recorder != nil && o.tracing.Load() {
		o.queueExport(export{conn: c}, o.exportLimit(false, trace.Failed))
	}
}

func (c *Conn) peer() slog.Attr {
	if !c.described.RemoteAddr.IsValid() {
		return slog.String("peer", cmp.Or(c.described.Server, "unknown"))
	}
	return slog.String("peer", c.described.RemoteAddr.String())
}

// Aside returns a Record for work requests that belong to no call, which the
// caller releases. It is nil unless the connection is traced.
func (c *Conn) Aside() *Record {
	o := c.o
	if c.span == nil && (o.settings.Hook == nil || o.threshold == 0) || c.closed != 0 {
		return nil
	}
	r := o.records.Get().(*Record)
	r.conn, r.span, r.recording, r.traced, r.detailed = c, c.span, c.span != nil, true, true
	r.holds.Store(1)
	return r
}

// Posted notes that wr, which req describes, is being posted. r is the Record
// that the request holds, if any. Posted returns r if the request must keep
// holding it for [Conn.Completion]. Otherwise it lets go of r and returns nil,
// since a silent request may not be heard of again for a long time.
func (c *Conn) Posted(r *Record, req *trace.Completion, wr *verbs.SendWR) *Record {
	if r == nil && c.o.settings.Recorder == nil {
		return nil
	}
	return c.posted(r, req, wr)
}

func (c *Conn) posted(r *Record, req *trace.Completion, wr *verbs.SendWR) *Record {
	silent := wr.Flags&verbs.Signaled == 0
	if r == nil {
		req.CID, req.Posted = wr.CID, trace.Now()
		if silent {
			alone := *req
			alone.Silent = true
			c.recordAlone(&alone)
		}
		return nil
	}
	r.mu.Lock()
	if !silent {
		req.Posted = r.clock(r.traced)
		r.mu.Unlock()
		return r
	}
	posted := r.add(c, req)
	posted.CID, posted.Posted, posted.Silent = wr.CID, r.clock(false), true
	r.mu.Unlock()
	r.Release()
	return nil
}

// Completion counts and traces one work completion, of the request that req
// describes. All of them pass through it. r is the request's Record, if any.
func (c *Conn) Completion(r *Record, req *trace.Completion, wc *verbs.WC) {
	c.count(Outcome{req.Kind, wc.Status}, 1)
	switch {
	case r != nil && r.detailed:
		r.completed(c, req, wc)
	case c.o.settings.Recorder != nil:
		done := *req
		fillIn(&done, wc, c.batch.now())
		c.recordAlone(&done)
	}
	if wc.Flags&verbs.Followed == 0 || wc.Status != verbs.StatusSuccess {
		c.batch.reuses = 0
	}
	if wc.Status != verbs.StatusSuccess {
		c.logFailure(req.Kind, wc)
	}
}

func (r *Record) completed(c *Conn, req *trace.Completion, wc *verbs.WC) {
	r.mu.Lock()
	done, receive := r.add(c, req), req.Kind == trace.Receive && r.hasCall
	switch {
	case receive && r.call.Served: // this Receive began the call
	case r.traced:
		r.clock(true)
	default:
		r.latest = max(r.latest, c.batch.now())
	}
	if receive {
		done.Posted = r.sent
	}
	fillIn(done, wc, r.latest)
	r.mu.Unlock()
}

// fillIn adds to a request's description what its completion says.
func fillIn(done *trace.Completion, wc *verbs.WC, now trace.Time) {
	done.CID, done.Status, done.Completed = wc.CID, wc.Status, now
	if wc.Status != verbs.StatusSuccess {
		return
	}
	done.Emulated = wc.Flags&verbs.Emulated != 0
	if done.Kind == trace.Receive {
		done.Bytes = uint32(wc.Len)
	}
	if wc.Flags&verbs.WithInv != 0 {
		done.Invalidated = wc.InvalidatedKey
	}
}

// A batchClock reads the clock once for a few completions that a provider
// delivers one straight after another, since a reading is the dearest part of
// recording a call. It belongs to the completion
// handlers, which run one at a time.
type batchClock struct {
	latest trace.Time
	reuses int // how many more completions latest will do for
}

func (b *batchClock) now() trace.Time {
	if b.reuses > 0 {
		b.reuses--
	} else {
		b.latest, b.reuses = trace.Now(), 7
	}
	return b.latest
}

// recordAlone puts a request in the recorder without a call.
func (c *Conn) recordAlone(req *trace.Completion) {
	if recorder := c.o.settings.Recorder; recorder != nil {
		recorder.Add(c.described, nil, *req)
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
		slog.String(string(trace.StatusKey), wc.Status.String()),
		slog.Uint64(string(trace.QueueIDKey), uint64(wc.CID.Queue)),
		slog.Uint64(string(trace.CompletionIDKey), uint64(wc.CID.Completion)))
}
