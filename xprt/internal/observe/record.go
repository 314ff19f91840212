package observe

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// maxRequests bounds the work requests of one Record, since a call may be
	// sent again without end. A Record keeps room for keptRequests for reuse.
	maxRequests  = 4096
	keptRequests = 32
)

// A Record gathers what happens to one call, unless a [Note] is enough for that.
// The methods of a nil Record do nothing.
//
// It has a lock of its own, which is taken after any of the transport's, so its
// methods may be called under those. The call holds it from its beginning to
// End, and each work request from Hold to Release. When the last lets go it
// goes to the recorder and the exporter, and must not be used again.
type Record struct {
	o *Observer

	// holds is zero before the record is ready and after it has finished. Whoever
	// finds it otherwise with the lock held may read the record until unlocking.
	holds atomic.Int32

	mu sync.Mutex
	recordState
	others []trace.Completion // the work requests that entry has no room for
}

// recordState is the part of a Record that is zeroed for reuse.
type recordState struct {
	entry  flight.Entry
	conn   *Conn
	method *method // nil if the record is only for work requests

	// These do not change once the call has begun, and are read without the lock.
	span     oteltrace.Span // its own, if the tracer has been asked for one
	caller   oteltrace.Span
	traced   bool // head sampling chose it: all its requests are signalled, and it is exported
	detailed bool // its work requests are noted, for the recorder or because it is traced

	// These belong to whoever has the call, and need no lock either.
	inBatch bool // a server's handler runs inside that of the call's Receive
	reply   reply

	stage         trace.Stage
	loggedHanging bool
	resends       int32
	ending        *detail // set at the end of a call that is not ordinary

	// latest is the last reading of the clock for this call, or zero if the call has
	// waited since. A step that follows another at once takes its time from here,
	// unless the call is traced.
	latest int64
	since  int64 // when the mapping or the handler began
}

// A detail has what a [flight.Entry] leaves out. All of a connection's ordinary
// calls share one. The recorder keeps it, so it must not lead to the Conn.
type detail struct {
	conn           *trace.Conn
	sendCQ, recvCQ uint32

	resends   int
	err       error
	errorType string
	kept      trace.Reason
	network   trace.Network
}

// Record implements [flight.Source].
func (d *detail) Record(e *flight.Entry, others []trace.Completion) trace.Record {
	return trace.Record{Conn: d.conn, Call: d.call(e), Completions: d.requests(e, others)}
}

func (d *detail) call(e *flight.Entry) *trace.Call {
	m := e.Method
	if m == nil {
		return nil
	}
	c := &trace.Call{
		XID: e.XID, Program: m.Program, Version: m.Version, Procedure: m.Procedure,
		Method: m.Name, Operation: m.Operation, Served: m.Served, Backward: m.Backward,
		Chunks: trace.Chunks(e.Chunks), Status: trace.Status(e.Status), NFSStatus: nfsStatus(e.NFSStatus).name(m.Version),
		Start: trace.Time(e.Start), End: trace.Time(e.End), Wait: e.Wait, Sent: int(e.Sent), Received: int(e.Received),
		Resends: d.resends, Err: d.err, ErrorType: d.errorType, Kept: d.kept, Network: d.network,
	}
	if m.Served {
		c.Handler = e.Work
	} else {
		c.Map = e.Work
	}
	return c
}

// requests returns a copy of others, with the entry's own two in their places.
func (d *detail) requests(e *flight.Entry, others []trace.Completion) []trace.Completion {
	all := append(make([]trace.Completion, 0, len(others)+2), others...)
	for place := uint8(1); place <= max(e.Send.Place, e.Receive.Place); place++ {
		var c trace.Completion
		switch place {
		case e.Send.Place:
			c = requestOf(&e.Send, trace.Send, d.sendCQ)
			c.Silent, c.Posted = true, trace.Time(e.Send.At)
		case e.Receive.Place:
			c = requestOf(&e.Receive, trace.Receive, d.recvCQ)
			c.Completed = trace.Time(e.Receive.At)
			if !e.Method.Served {
				c.Posted = trace.Time(e.Send.At)
			}
		default:
			continue
		}
		all = slices.Insert(all, int(place)-1, c)
	}
	return all
}

func requestOf(s *flight.Step, kind trace.Kind, queue uint32) trace.Completion {
	return trace.Completion{Kind: kind, CID: verbs.CID{Queue: queue, Completion: s.ID}, Bytes: s.Bytes, Invalidated: s.Invalidated}
}

// idle reports whether no call needs a Record.
func (o *Observer) idle() bool { return !o.busy.Load() }

// Call begins the record of a call that this end makes, of size bytes in all.
// It runs the application's code, so no lock may be held.
//
// Unless the call is traced, its time starts at its next step, which follows at
// once and may find a reading of the clock at hand.
func (o *Observer) Call(ctx context.Context, msg []byte, size int) *Record {
	if o.idle() {
		return nil
	}
	r, chosen := o.begin(&o.unconnected, binary.BigEndian.Uint32(msg), msg, false, o.callerIn(ctx))
	if r == nil {
		return nil
	}
	r.entry.Sent, r.stage = uint32(size), trace.ForCredit
	if chosen {
		r.clock(true)
		r.trace(ctx)
	}
	r.holds.Store(1)
	return r
}

// Serve begins the record of a call that has arrived, with the trailer that
// [Conn.CutTrailer] found. msg is empty for a long call, until [Record.Name].
// It runs the application's code, so no lock may be held. An RDMA server must
// call it from the Receive's handler.
func (c *Conn) Serve(xid uint32, msg []byte, size int, chunks trace.Chunks, trailer []byte) *Record {
	if c.o.idle() {
		return nil
	}
	return c.serve(xid, msg, size, chunks, trailer)
}

func (c *Conn) serve(xid uint32, msg []byte, size int, chunks trace.Chunks, trailer []byte) *Record {
	var caller oteltrace.Span
	if trailer != nil {
		caller = parseTrailer(trailer)
	}
	r, chosen := c.o.begin(c, xid, msg, true, caller)
	if r == nil {
		return nil
	}
	if c.servesBatches && !chosen {
		r.latest = c.batch.now()
	} else {
		r.latest = flight.Now()
	}
	r.entry.Start, r.since = r.latest, r.latest
	r.entry.Received, r.entry.Chunks, r.stage = uint32(size), uint8(chunks), trace.ForHandler
	if chosen {
		r.trace(r.Context(context.Background()))
	}
	r.holds.Store(1)
	c.watch()
	return r
}

// begin returns a Record for a call, if it needs one, and whether head sampling
// chooses the call. caller may be nil. No other goroutine looks at the Record
// until it is held.
func (o *Observer) begin(c *Conn, xid uint32, msg []byte, served bool, caller oteltrace.Span) (r *Record, chosen bool) {
	chosen = o.exporting() && o.offers(xid, caller) && o.hasRoom()
	if !chosen && !o.observesAll() {
		return nil, false
	}
	r = o.records.Get().(*Record)
	r.conn, r.caller, r.detailed, r.entry.XID = c, caller, o.ring != nil, xid
	r.name(o.method(msg, served), msg)
	return r, chosen
}

func (r *recordState) name(m *method, call []byte) {
	r.method, r.entry.Method = m, &m.Method
	if m.isNFS {
		r.reply.statusAt = nfsStatusPlace(call)
	}
}

// trace offers the tracer a call that head sampling has chosen.
func (r *Record) trace(ctx context.Context) {
	o := r.o
	r.traced = o.settings.Hook != nil
	if o.tracing.Load() {
		o.exportWith("TracerProvider", func() {
			r.span = oteltrace.SpanFromContext(spans.Start(ctx, o.tracer, r.conn.plain.call(&r.entry)))
			r.traced = r.traced || r.span.IsRecording()
		})
	}
	r.detailed = r.detailed || r.traced
}

// Traced reports whether the call's work requests must all be signalled, so
// that each of their spans ends on a real completion.
func (r *Record) Traced() bool { return r != nil && r.traced }

// Context returns ctx with the call's span, or else with its caller's. If there
// is neither it returns ctx.
func (r *Record) Context(ctx context.Context) context.Context {
	switch {
	case r == nil:
	case r.span != nil:
		return oteltrace.ContextWithSpan(ctx, r.span)
	case r.caller != nil:
		return oteltrace.ContextWithSpan(ctx, r.caller)
	}
	return ctx
}

// Name corrects a call that began before its procedure was known. It runs the
// application's code, so no lock may be held.
func (r *Record) Name(msg []byte) {
	if r != nil {
		m := r.o.method(msg, true)
		r.mu.Lock()
		r.name(m, msg)
		r.mu.Unlock()
	}
}

// clock returns the present time if read is set, and otherwise the latest
// reading, if there is one. The lock must be held.
func (r *Record) clock(read bool) int64 {
	if read || r.latest == 0 {
		r.readClock()
	}
	return r.latest
}

func (r *Record) readClock() {
	r.latest = flight.Now()
	if r.entry.Start == 0 {
		r.entry.Start = r.latest
	}
}

// Await notes what the call waits for from now on. A client says ForCredit for a
// call in its queue, which is shown as ForConnection whenever it has none.
func (r *Record) Await(stage trace.Stage) {
	if r != nil {
		r.await(stage)
	}
}

func (r *Record) await(stage trace.Stage) {
	r.mu.Lock()
	r.stage = stage
	if r.entry.Start == 0 {
		r.readClock()
	}
	r.mu.Unlock()
	if stage == trace.ForCredit {
		r.o.watch()
	}
}

// Waited adds to the time that the call has waited for a credit, a connection or memory.
func (r *Record) Waited(d time.Duration) {
	if r == nil {
		return
	}
	r.mu.Lock()
	if r.entry.Start == 0 {
		r.entry.Start = flight.Now() - int64(d)
	}
	r.entry.Wait += d
	r.latest = 0
	r.mu.Unlock()
}

// Mapping notes that a client's call has a credit, and is about to be given
// chunks. A call that is not traced and needs none may leave it out.
func (r *Record) Mapping() {
	if r != nil {
		r.mu.Lock()
		r.since = r.clock(r.traced)
		r.mu.Unlock()
	}
}

// Sending notes that a call is about to be posted on c, whose lock must be held.
func (r *Record) Sending(c *Conn, chunks trace.Chunks) {
	if r != nil {
		r.sending(c, chunks)
	}
}

func (r *Record) sending(c *Conn, chunks trace.Chunks) {
	e := &r.entry
	r.mu.Lock()
	switch {
	case e.Start == 0 && !c.servesBatches:
		r.latest = c.batch.recent()
		e.Start = r.latest
	case e.Send.At != 0:
		// The entry's two steps are for the last sending, and so for the last connection.
		r.others = r.conn.plain.requests(e, r.others)
		e.Send, e.Receive = flight.Step{}, flight.Step{}
		r.resends++
		r.latest = 0
	}
	e.Send.At = r.clock(r.traced || r.since != 0)
	if r.since != 0 {
		e.Work += time.Duration(e.Send.At - r.since)
		r.since = 0
	}
	r.conn, e.Chunks, r.stage = c, uint8(chunks), trace.ForReply
	r.mu.Unlock()
	c.watch()
}

// Handling notes that a server's handler is about to run. direct says that it
// runs inside the handler of the call's last completion.
func (r *Record) Handling(direct bool) {
	if r == nil {
		return
	}
	r.inBatch = direct && r.entry.Chunks == 0
	if !r.inBatch || r.traced { // Otherwise nothing has happened since the call began.
		r.handling(direct)
	}
}

func (r *Record) handling(direct bool) {
	r.mu.Lock()
	r.stage, r.since = trace.ForHandler, r.clock(r.traced || r.detailed && !direct)
	r.mu.Unlock()
}

// Replied notes the call's reply, of size bytes in all: the one that a client
// has received, or that a server's handler has just returned.
func (r *Record) Replied(msg []byte, size int) {
	if r != nil {
		r.replied(msg, size)
	}
}

func (r *Record) replied(msg []byte, size int) {
	r.noteReply(msg, size)
	if r.method.Served && r.entry.Chunks != 0 {
		r.await(trace.ForSend)
	}
}

func (r *recordState) noteReply(msg []byte, size int) {
	r.reply.read(msg, size)
	if !r.method.Served {
		return
	}
	// A call whose handler has run has no request out, so nothing else reads its clock.
	r.latest = flight.Now()
	r.reply.handler = time.Duration(r.latest - r.since)
	if r.inBatch {
		r.conn.batch.latest = r.latest // so that the next call does not seem to have waited for this handler
	}
}

// posted is [Conn.Posted] where there is a Record or a recorder.
func (r *Record) posted(c *Conn, req *trace.Completion, wr *verbs.SendWR) *Record {
	if r == nil {
		c.postedAlone(req, wr)
		return nil
	}
	r.mu.Lock()
	if wr.Flags&verbs.Signaled != 0 {
		req.Posted = trace.Time(r.clock(r.traced))
		r.mu.Unlock()
		return r
	}
	if step := &r.entry.Send; req.Kind == trace.Send && r.place(c, step, &r.entry.Receive) {
		step.At, step.ID, step.Bytes, step.Invalidated = r.clock(false), wr.CID.Completion, req.Bytes, req.Invalidated
	} else {
		posted := r.add(c, req)
		posted.CID, posted.Posted, posted.Silent = wr.CID, trace.Time(r.clock(false)), true
	}
	r.releaseAndUnlock()
	return nil
}

// completed is [Conn.Completion] for a request that holds r, or that r waits for.
func (r *Record) completed(c *Conn, req *trace.Completion, wc *verbs.WC) {
	e, message := &r.entry, req.Kind == trace.Receive && r.method != nil
	r.mu.Lock()
	switch {
	case message && r.method.Served: // This Receive began the call.
	case r.traced:
		r.readClock()
	default:
		r.latest = max(r.latest, c.batch.now())
	}
	usual := message && wc.Status == verbs.StatusSuccess && wc.Flags&verbs.Emulated == 0 && wc.CID.Queue == c.plain.recvCQ
	switch step := &e.Receive; {
	case !r.detailed:
	case usual && r.place(c, step, &e.Send):
		step.At, step.ID, step.Bytes = r.latest, wc.CID.Completion, uint32(wc.Len)
		if wc.Flags&verbs.WithInv != 0 {
			step.Invalidated = wc.InvalidatedKey
		}
	default:
		done := r.add(c, req)
		if message && !r.method.Served {
			done.Posted = trace.Time(e.Send.At)
		}
		(*spans.Request)(done).Complete(wc, r.latest)
	}
	r.mu.Unlock()
}

// place makes one of the entry's two steps the call's latest work request, which
// is on c, and reports whether it could. The lock must be held.
func (r *Record) place(c *Conn, step, other *flight.Step) bool {
	if step.Place != 0 || c != r.conn || len(r.others) > keptRequests {
		return false
	}
	step.Place = uint8(len(r.others)) + 1 + min(other.Place, 1)
	return true
}

// add notes a work request on c in full, and returns the copy. The lock must be held.
func (r *Record) add(c *Conn, req *trace.Completion) *trace.Completion {
	for len(r.others) >= maxRequests {
		last := len(r.others) - 1
		c.recordAlone(&r.others[last])
		r.others = r.others[:last]
	}
	r.others = append(r.others, *req)
	return &r.others[len(r.others)-1]
}

// End notes that the call has ended, and lets go of the record.
func (r *Record) End(err error) {
	if r != nil {
		r.end(err)
	}
}

func (r *Record) end(err error) {
	o, e := r.o, &r.entry
	r.mu.Lock()
	// A call that succeeds ends straight after its last completion or its
	// handler, whose time is exact enough.
	prompt := err == nil && !r.traced && (r.method.Served || e.Send.At != r.latest)
	r.noteEnd(r.clock(!prompt))
	switch {
	case err != nil, r.reply.failed, r.resends > 0, r.traced, time.Duration(e.End-e.Start) >= o.slow:
		r.judge(err)
	}
	if o.timing.Load() {
		r.conn.measure(&r.recordState)
	}
	r.releaseAndUnlock()
}

func (r *recordState) noteEnd(at int64) {
	e := &r.entry
	e.End, r.stage = at, trace.Ended
	e.Status, e.NFSStatus = uint8(r.reply.status), uint16(r.reply.nfs)
	if r.method.Served {
		e.Sent, e.Work = r.reply.size, r.reply.handler
	} else {
		e.Received = r.reply.size
	}
}

// judge describes the end of a call that is not ordinary. The lock must be held.
func (r *Record) judge(err error) {
	o, d := r.o, *r.conn.plain
	d.err, d.resends = err, int(r.resends)
	if err != nil {
		d.errorType = o.source.ErrorType(err)
	} else if r.reply.failed {
		d.errorType = r.reply.errorType(r.method.Version)
	}
	switch {
	case o.ring == nil:
	case errors.Is(err, context.Canceled):
		d.kept = trace.Canceled
	case d.errorType != "":
		d.kept = trace.Failed
	case r.resends > 0:
		d.kept = trace.Resent
	case time.Duration(r.entry.End-r.entry.Start) >= o.slow:
		d.kept = trace.Slow
	}
	if r.traced || d.kept != trace.Ordinary {
		d.network = r.conn.path.since(r.entry.Start)
	}
	r.ending = &d
}

// detail returns what goes with the entry of a record that has finished.
func (r *recordState) detail() *detail {
	if r.ending != nil {
		return r.ending
	}
	return r.conn.plain
}

// Hold returns r, kept open for a work request until one more Release. It
// returns nil if the call's work requests are of no interest.
func (r *Record) Hold() *Record {
	if r == nil || !r.detailed {
		return nil
	}
	r.holds.Add(1)
	return r
}

// Release lets go of the record.
func (r *Record) Release() {
	if r != nil {
		r.release()
	}
}

func (r *Record) release() {
	r.mu.Lock()
	r.releaseAndUnlock()
}

// releaseAndUnlock hands the record on if nothing else holds it.
func (r *Record) releaseAndUnlock() {
	if r.holds.Add(-1) > 0 {
		r.mu.Unlock()
		return
	}
	o := r.o
	if o.ring != nil && (r.method != nil || len(r.others) > 0) {
		o.ring.Add(r.conn.lane, r.detail(), &r.entry, r.others)
	}
	if r.ending != nil || r.traced {
		r.queueExport()
	}
	r.recordState, r.others = recordState{}, r.others[:0]
	if cap(r.others) > keptRequests {
		r.others = nil
	}
	r.mu.Unlock()
	o.records.Put(r)
}
