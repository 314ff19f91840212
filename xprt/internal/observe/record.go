package observe

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/trace"
)

const (
	// maxCompletions bounds the work requests of one Record, since a call may be
	// sent again without end. A Record keeps room for keptCompletions for reuse.
	maxCompletions  = 4096
	keptCompletions = 32
)

// A Record gathers what happens to one call. A nil Record is a call that nobody
// is interested in, and its methods do nothing.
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
	completions []trace.Completion
}

// recordState is the part of a Record that is zeroed for reuse.
type recordState struct {
	// These do not change once the call has begun, and are read without the lock.
	hasCall   bool
	traced    bool // head sampling chose it: all its requests are signalled, and it is exported
	recording bool // span is being recorded
	detailed  bool // its work requests are noted, for the recorder or because it is traced
	span      oteltrace.Span
	hasCaller bool // caller is valid
	caller    oteltrace.SpanContext

	// These belong to whoever has the call, and need no lock either.
	inBatch bool // a server's handler runs inside that of the call's Receive
	reply   struct {
		status  trace.Status
		size    int
		handler time.Duration
	}

	loggedHanging bool
	conn          *Conn
	method        *method
	call          trace.Call

	// latest is the last reading of the clock for this call. A step that follows
	// another at once takes its time from here, unless the call is traced.
	latest   trace.Time
	outdated bool // the call has waited since then

	since trace.Time // when the mapping or the handler began
	sent  trace.Time // when a client last sent the call
}

func (o *Observer) newRecord() *Record {
	r := &Record{o: o}
	if o.settings.Recorder != nil {
		o.inFlight.add(r)
	}
	return r
}

// observesAll reports whether even a call that is not traced needs a Record.
func (o *Observer) observesAll() bool {
	return o.settings.Recorder != nil || o.settings.Propagate || o.timing.Load()
}

// idle reports whether no call needs a Record.
func (o *Observer) idle() bool {
	return !o.tracing.Load() && o.settings.Hook == nil && !o.observesAll()
}

// Call begins the record of a call that this end makes, of size bytes in all.
// It runs the application's code, so no lock may be held.
func (o *Observer) Call(ctx context.Context, msg []byte, size int) *Record {
	if o.idle() {
		return nil
	}
	var caller *oteltrace.SpanContext
	if span := callerOf(ctx); span != nil {
		caller = new(span.SpanContext())
	}
	r, chosen := o.begin(&o.unconnected, binary.BigEndian.Uint32(msg), msg, false, caller)
	if r == nil {
		return nil
	}
	r.call.Sent, r.call.WaitingFor, r.call.Start = size, trace.ForCredit, trace.Now()
	if chosen {
		r.trace(ctx)
	}
	r.publish()
	return r
}

// Serve begins the record of a call that has arrived, with the trailer that
// [Conn.CutTrailer] found. msg is empty for a long call, until [Record.Name].
// It runs the application's code, so no lock may be held. An RDMA server must
// call it from the Receive's handler.
func (c *Conn) Serve(xid uint32, msg []byte, size int, chunks trace.Chunks, trailer []byte) *Record {
	o := c.o
	if o.idle() {
		return nil
	}
	var caller *oteltrace.SpanContext
	if trailer != nil {
		caller = new(parseTrailer(trailer))
	}
	r, chosen := o.begin(c, xid, msg, true, caller)
	if r == nil {
		return nil
	}
	r.call.Received, r.call.Chunks, r.call.WaitingFor = size, chunks, trace.ForHandler
	if o.source.Role == Server && !chosen {
		r.call.Start = c.batch.now()
	} else {
		r.call.Start = trace.Now()
	}
	r.since = r.call.Start
	if chosen {
		r.trace(oteltrace.ContextWithSpanContext(context.Background(), r.caller))
	}
	r.publish()
	return r
}

// begin returns a Record for a call, if it needs one, and whether head sampling
// chooses the call. caller may be nil. Until publish, no other goroutine looks at
// the Record.
func (o *Observer) begin(c *Conn, xid uint32, msg []byte, served bool, caller *oteltrace.SpanContext) (r *Record, chosen bool) {
	chosen = (o.chooses(xid) || caller != nil && caller.IsSampled()) && (o.settings.Hook != nil || o.tracing.Load())
	if chosen && o.exports.Len() >= o.exportLimit(true, trace.Ordinary) {
		o.exports.Dropped.Add(1)
		chosen = false
	}
	if !chosen && !o.observesAll() {
		return nil, false
	}
	id := rpcmsg.MethodOf(msg)
	r = o.records.Get().(*Record)
	r.hasCall, r.conn, r.method = true, c, o.method(id, msg, served)
	if caller != nil {
		r.caller, r.hasCaller = *caller, caller.IsValid()
	}
	r.call.XID, r.call.Served, r.call.Backward = xid, served, served != o.serves
	name(&r.call, id, r.method)
	return r, chosen
}

// publish makes a call that has just begun one of those in flight.
func (r *Record) publish() {
	s := &r.o.settings
	r.latest, r.detailed = r.call.Start, r.traced || s.Recorder != nil
	r.holds.Store(1)
	if s.Recorder != nil && s.Logger != nil {
		r.o.watchForHanging()
	}
}

func name(call *trace.Call, id rpcmsg.Method, m *method) {
	call.Program, call.Version, call.Procedure = id.Program, id.Version, id.Procedure
	call.Method, call.Operation = m.name, m.operation
}

// trace offers the tracer a call that head sampling has chosen.
func (r *Record) trace(ctx context.Context) {
	o := r.o
	if o.tracing.Load() {
		o.exportWith("TracerProvider", func() {
			record := trace.Record{Conn: r.conn.described, Call: &r.call}
			r.span = oteltrace.SpanFromContext(record.StartSpan(ctx, o.tracer))
			r.recording = r.span.IsRecording()
		})
	}
	r.traced = r.recording || o.settings.Hook != nil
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
	case r.hasCaller:
		return oteltrace.ContextWithSpanContext(ctx, r.caller)
	}
	return ctx
}

// Name corrects a call that began before its procedure was known. It runs the
// application's code, so no lock may be held.
func (r *Record) Name(msg []byte) {
	if r == nil {
		return
	}
	id := rpcmsg.MethodOf(msg)
	m := r.o.method(id, msg, true)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.method = m
	name(&r.call, id, m)
}

// clock returns the present time if read is set, and otherwise the latest
// reading, unless that is outdated. The lock must be held.
func (r *Record) clock(read bool) trace.Time {
	if read || r.outdated {
		r.latest, r.outdated = trace.Now(), false
	}
	return r.latest
}

// Await notes what the call waits for from now on. A client says ForCredit for a
// call in its queue, which is shown as ForConnection whenever it has none.
func (r *Record) Await(stage trace.Stage) {
	if r != nil {
		r.mu.Lock()
		r.call.WaitingFor = stage
		r.mu.Unlock()
	}
}

// Waited adds to the time that the call has waited for a credit, a connection or memory.
func (r *Record) Waited(d time.Duration) {
	if r != nil {
		r.mu.Lock()
		r.call.Wait += d
		r.outdated = true
		r.mu.Unlock()
	}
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

// Sending notes that a client's call is about to be posted on c.
func (r *Record) Sending(c *Conn, chunks trace.Chunks) {
	if r != nil {
		r.sending(c, chunks)
	}
}

func (r *Record) sending(c *Conn, chunks trace.Chunks) {
	r.mu.Lock()
	if r.sent != 0 {
		r.call.Resends++
		r.outdated = true
	}
	r.sent = r.clock(r.traced || r.since != 0)
	if r.since != 0 {
		r.call.Map += r.sent.Sub(r.since)
	}
	r.conn, r.call.Chunks, r.call.WaitingFor, r.since = c, chunks, trace.ForReply, 0
	r.mu.Unlock()
}

// Handling notes that a server's handler is about to run. direct says that it
// runs inside the handler of the call's last completion.
func (r *Record) Handling(direct bool) {
	if r != nil {
		r.handling(direct)
	}
}

func (r *Record) handling(direct bool) {
	r.inBatch = direct && r.call.Chunks == 0
	if r.inBatch && !r.traced {
		return // nothing has happened since the call began
	}
	r.mu.Lock()
	r.call.WaitingFor, r.since = trace.ForHandler, r.clock(r.detailed && (r.traced || !direct))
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
	r.reply.status, r.reply.size = statusOf(msg), size
	if !r.call.Served {
		return
	}
	// A call whose handler has run has no request out, so nothing else reads its clock.
	r.reply.handler = r.clock(true).Sub(r.since)
	if r.inBatch {
		r.conn.batch.latest = r.latest // so that the next call does not seem to have waited for this handler
	} else if r.call.Chunks != 0 {
		r.Await(trace.ForSend)
	}
}

// statusOf reads a reply's accept_stat or reject_stat (RFC 5531, section 9).
func statusOf(msg []byte) trace.Status {
	// Nearly every reply is accepted, has an empty verifier and says SUCCESS.
	if len(msg) >= 24 && string(msg[4:24]) == "\x00\x00\x00\x01"+"\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00" {
		return trace.Success
	}
	var reply rpcmsg.Reply
	switch _, err := reply.Parse(msg); {
	case err != nil:
		return trace.NoStatus
	case reply.Denied:
		return trace.RPCMismatch + trace.Status(reply.Stat)
	case reply.Stat > rpcmsg.SystemErr:
		return trace.OtherStatus
	}
	return trace.Success + trace.Status(reply.Stat)
}

// add notes a work request on c, and returns the copy. The lock must be held.
func (r *Record) add(c *Conn, req *trace.Completion) *trace.Completion {
	if len(r.completions) == maxCompletions {
		c.recordAlone(&r.completions[maxCompletions-1])
		r.completions = r.completions[:maxCompletions-1]
	}
	r.completions = append(r.completions, *req)
	return &r.completions[len(r.completions)-1]
}

// End notes that the call has ended, and lets go of the record.
func (r *Record) End(err error) {
	if r != nil {
		r.end(err)
	}
}

func (r *Record) end(err error) {
	o, c := r.o, &r.call
	var errorType string
	if err != nil {
		errorType = o.source.ErrorType(err)
	}
	r.mu.Lock()
	// A small call that succeeds ends straight after its last completion or its
	// handler, whose time is exact enough.
	prompt := err == nil && c.Chunks == 0 && !r.traced && (c.Served || r.latest != r.sent)
	c.End, c.WaitingFor, c.Err, c.ErrorType = r.clock(!prompt), trace.Ended, err, errorType
	c.Status, c.Handler = r.reply.status, r.reply.handler
	if c.Served {
		c.Sent = r.reply.size
	} else {
		c.Received = r.reply.size
	}
	if o.settings.Recorder != nil {
		c.Kept = o.reasonToKeep(c)
	}
	if o.timing.Load() {
		o.measurements.Put(measurementOf(r), maxMeasurements)
	}
	if r.wanted() {
		r.mu.Unlock()
		r.Release()
		return
	}
	// This is Release for the usual call, which saves taking the lock again.
	if r.holds.Add(-1) > 0 {
		r.mu.Unlock()
		return
	}
	r.addToRecorder()
	r.unlockAndFree()
}

func (o *Observer) reasonToKeep(c *trace.Call) trace.Reason {
	switch {
	case c.Err != nil && errors.Is(c.Err, context.Canceled):
		return trace.Canceled
	case c.Err != nil || c.Status > trace.Success:
		return trace.Failed
	case c.Resends > 0:
		return trace.Resent
	case c.End.Sub(c.Start) >= o.settings.Recorder.Slow():
		return trace.Slow
	}
	return trace.Ordinary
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
	if r != nil && r.holds.Add(-1) == 0 {
		r.finish()
	}
}

// finish hands on a record that nothing holds any more.
func (r *Record) finish() {
	r.addToRecorder()
	if !r.wanted() || !r.o.queueExport(export{record: r}, r.o.exportLimit(r.hasCall, r.call.Kept)) {
		r.free()
	}
}

func (r *Record) addToRecorder() {
	if recorder := r.o.settings.Recorder; recorder != nil {
		recorder.Add(r.conn.described, r.callOrNil(), r.completions...)
	}
}

// wanted reports whether the record is for the tracer or the hook.
func (r *Record) wanted() bool {
	if r.traced {
		return r.hasCall || len(r.completions) > 0
	}
	return r.call.Kept != trace.Ordinary && (r.o.settings.Hook != nil || r.o.tracing.Load())
}

func (r *Record) callOrNil() *trace.Call {
	if !r.hasCall {
		return nil
	}
	return &r.call
}

func (r *Record) free() {
	r.mu.Lock() // for a reader that found the record in flight a moment ago
	r.unlockAndFree()
}

func (r *Record) unlockAndFree() {
	r.recordState, r.completions = recordState{}, r.completions[:0]
	if cap(r.completions) > keptCompletions {
		r.completions = nil
	}
	r.mu.Unlock()
	r.o.records.Put(r)
}
