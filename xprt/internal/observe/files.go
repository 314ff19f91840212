package observe

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"sync"
	"syscall"
	"time"

	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	oteltrace "go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/spans"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// Files makes the spans of file operations, for an NFS client or server. It is
// safe for concurrent use. A nil Files does nothing.
type Files struct {
	o     *Observer // has no connection, and serves for its tracer and its queues
	names bool
}

// NewFiles returns a Files, which must be closed. Spans have their files' names
// only if names is set.
func NewFiles(s Settings, names bool) *Files {
	f := &Files{o: newObserver(s, Source{}), names: names}
	f.o.tracing.Store(true) // until a span shows otherwise
	return f
}

// Close waits a while for the spans that have ended, as [Observer.Close] does.
// Close the operations' clients first, since a call that they keep may start a span here.
func (f *Files) Close() {
	if f != nil {
		f.o.drain(context.Background())
	}
}

// A FileOp is an operation on a file, such as WriteFile. A nil FileOp is one that
// nobody traces.
//
// It stands in its context as the operation's span. If the caller's span is
// sampled, or there is none and every call is offered to the tracer, that span
// starts at once. Otherwise it is started afterwards, with its true times, if a
// call below it is kept, or if the operation itself stands out.
type FileOp struct {
	oteltrace.Span // the one that started with the operation, or else one that does nothing

	files      *Files
	caller     oteltrace.Span // may be nil
	name, path string
	start      int64

	mu             sync.Mutex     // is held while the application's sampler runs
	span           oteltrace.Span // the one to end, which may have started late
	end            int64
	errorType, why string
}

// Start begins an operation on the file at path, which may be empty. Its calls
// must be made with the context that Start returns. That context may outlive the
// operation, as the parent of later ones on the same open file.
func (f *Files) Start(ctx context.Context, name, path string) (context.Context, *FileOp) {
	if f == nil {
		return ctx, nil
	}
	o, caller := f.o, callerOf(ctx)
	var now bool // The span starts with the operation.
	switch {
	case caller != nil:
		now = caller.SpanContext().IsSampled()
	case !o.tracing.Load():
		return ctx, nil
	case oteltrace.SpanFromContext(ctx) != noSpan: // Sampling passed over a server's call, which must stay free.
		return ctx, nil
	default:
		now = o.threshold > math.MaxUint32
	}
	if !now && o.ring == nil {
		return ctx, nil
	}
	op := &FileOp{Span: noop.Span{}, files: f, caller: caller, name: name, path: path, start: flight.Now()}
	if now {
		o.WaitBacklog(ctx)
		o.exportWith("TracerProvider", func() {
			op.Span = oteltrace.SpanFromContext(op.startSpan(ctx, trace.Ordinary))
			if op.IsRecording() {
				op.span = op.Span
			} else if !op.SpanContext().IsValid() {
				o.tracing.Store(false) // Only an SDK gives a root span a valid context.
			}
		})
	}
	return oteltrace.ContextWithSpan(ctx, op), op
}

// SpanContext implements [oteltrace.Span]. If the operation's span did not start
// with it, that is its caller's.
func (op *FileOp) SpanContext() oteltrace.SpanContext {
	if own := op.Span.SpanContext(); own.IsValid() || op.caller == nil {
		return own
	}
	return op.caller.SpanContext()
}

func (op *FileOp) startSpan(ctx context.Context, kept trace.Reason) context.Context {
	attrs := spans.AppendText(nil, trace.KeptKey, kept.String())
	if op.files.names {
		attrs = spans.AppendText(attrs, semconv.FilePathKey, op.path)
	}
	ctx, _ = op.files.o.tracer.Start(ctx, op.name, oteltrace.WithTimestamp(flight.Wall(op.start)), oteltrace.WithAttributes(attrs...))
	return ctx
}

// Finish ends the operation with its error, or nil.
func (op *FileOp) Finish(err error) {
	if op == nil {
		return
	}
	errorType := fileErrorType(err)
	if op.files.names && errorType != "" {
		op.finish(errorType, err.Error()) // which may name the file
	} else {
		op.finish(errorType, errorType)
	}
}

// FinishNFS4 ends an operation of a COMPOUND with its status.
func (op *FileOp) FinishNFS4(status uint32) {
	if op == nil {
		return
	}
	name := nfsStatus(status + 1).name(4)
	op.SetAttributes(semconv.NfsOperationName(op.name), spans.NFSStatusKey.String(name))
	if meansTrouble(status) {
		op.finish(name, name)
	} else {
		op.finish("", "")
	}
}

func (op *FileOp) finish(errorType, why string) {
	o, end, kept := op.files.o, flight.Now(), trace.Ordinary
	switch {
	case o.ring == nil || op.IsRecording():
	case errorType != "":
		kept = trace.Failed
	case time.Duration(end-op.start) >= o.slow:
		kept = trace.Slow
	}
	// If the lock is taken, the span is being started, and may be held up there.
	if kept == trace.Ordinary && op.mu.TryLock() {
		wanted := op.span != nil
		if !wanted {
			op.end, op.errorType, op.why = end, errorType, why
		}
		if op.mu.Unlock(); !wanted {
			return
		}
	}
	o.queueExport(func() {
		if kept != trace.Ordinary {
			op.parent(kept)
		}
		op.mu.Lock()
		defer op.mu.Unlock()
		op.end, op.errorType, op.why = end, errorType, why
		op.endSpan()
	}, o.exportLimit(true, trace.Failed))
}

// parent returns the operation's span for a call below it, and starts that if
// need be. kept says why the recorder has kept the call.
func (op *FileOp) parent(kept trace.Reason) oteltrace.SpanContext {
	op.mu.Lock()
	defer op.mu.Unlock()
	if op.span == nil {
		start := func(ctx context.Context) context.Context { return op.startSpan(ctx, kept) }
		op.span = oteltrace.SpanFromContext(startLate(keptParent(op.caller, kept), start))
		if op.end != 0 {
			op.files.o.queueExport(op.endSpan, op.files.o.exportLimit(true, trace.Failed))
		}
	}
	return op.span.SpanContext()
}

// endSpan ends the span of an operation that has finished, if it has one.
func (op *FileOp) endSpan() {
	if op.span == nil {
		return
	}
	if op.errorType != "" {
		op.span.SetAttributes(semconv.ErrorTypeKey.String(op.errorType))
		op.span.SetStatus(codes.Error, op.why)
	}
	op.span.End(oteltrace.WithTimestamp(flight.Wall(op.end)))
}

// keptParent returns the parent for a span that starts late. caller may be nil.
func keptParent(caller oteltrace.Span, kept trace.Reason) oteltrace.SpanContext {
	switch caller := caller.(type) {
	case nil:
		return oteltrace.SpanContext{}
	case *FileOp:
		return caller.parent(kept)
	}
	return caller.SpanContext()
}

// fileErrorType names the error of a file operation, or returns "" for one that
// is an answer.
func fileErrorType(err error) string {
	errno, isErrno := errors.AsType[syscall.Errno](err)
	switch {
	case err == nil, errors.Is(err, io.EOF), errors.Is(err, errors.ErrUnsupported):
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrExist), errors.Is(err, fs.ErrPermission):
	case errors.Is(err, context.Canceled):
		return "canceled"
	case errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	case !isErrno:
		return other
	case meansTrouble(nfsproto.StatusOf(errno)):
		return nfsproto.Protocol("").StatusName(nfsproto.StatusOf(errno))
	}
	return ""
}
