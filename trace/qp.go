package trace

import (
	"context"
	"sync"

	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/xprtrdma/xprtrdma/internal/flight"
	"github.com/xprtrdma/xprtrdma/internal/queue"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// Config says where a wrapped queue pair's completions go. Any field may be nil.
type Config struct {
	Recorder *Recorder
	Hook     Hook

	// TracerProvider gets a span for the connection, and if it samples that, a
	// child span for each work request.
	TracerProvider oteltrace.TracerProvider

	// Lossless makes PostSend wait while the hook or the tracer is behind, until
	// Wrap's context ends. The default is to drop requests once 16,384 wait for
	// them. A completion handler that posts may then block, so use it for tools.
	Lossless bool
}

// A QP is a [verbs.QP] whose work requests are traced. It changes nothing about
// them, not even which are signalled: an unsignalled one is recorded as
// [Completion.Silent]. Recording allocates only when more requests are in flight
// than ever before.
//
// The last LOCAL_INV of a chain has the kind [LocalInvWake] if it detaches its
// key, and otherwise [LocalInvDone].
type QP struct {
	wrapped
	cfg     Config
	conn    *Conn
	ctx     context.Context  // carries the connection's span
	tracer  oteltrace.Tracer // nil unless that is sampled
	exports queue.Queue[func()]
	closing sync.Once

	// mu guards the rest. It is held while posting, so that posted is in the
	// order of the send queue.
	mu             sync.Mutex
	oldest, newest *request // the send requests that may yet complete, in order
	free           *request
}

// wrapped lets a QP embed its queue pair without exporting it: a request that
// was posted there directly would upset the QP's account of the send queue.
type wrapped = verbs.QP

// A request stands in for one of the caller's, which the caller may reuse as
// soon as it is posted.
type request struct {
	qp    *QP
	next  *request
	send  verbs.SendWR
	recv  verbs.RecvWR
	done  func(*verbs.WC) // the caller's
	ended func(*verbs.WC) // the completed method, bound once
	trace Completion
}

// Wrap returns a queue pair that does what qp does and traces it. Wrap a queue
// pair before anything is posted on it or allocated from it, and then use and
// close only the result. The span in ctx is the parent of the connection's.
func Wrap(ctx context.Context, qp verbs.QP, cfg Config) *QP {
	q := &QP{wrapped: qp, cfg: cfg, conn: (*Conn)(flight.ConnOf(qp.Info())), ctx: ctx}
	q.exports.Handle = q.contain
	if cfg.TracerProvider != nil {
		q.contain([]func(){q.startSpan})
	}
	return q
}

// A mappedMR remembers its region, which the spans of its requests show.
type mappedMR struct {
	verbs.MR
	region verbs.Region
}

func (m *mappedMR) Map(buf []byte, access verbs.Access) (region verbs.Region, err error) {
	m.region, err = m.MR.Map(buf, access)
	return m.region, err
}

// AllocMR implements [verbs.QP].
func (q *QP) AllocMR() (verbs.MR, error) {
	mr, err := q.wrapped.AllocMR()
	if err != nil {
		return nil, err
	}
	return &mappedMR{MR: mr}, nil
}

// PostSend implements [verbs.QP].
func (q *QP) PostSend(chain *verbs.SendWR) (bad *verbs.SendWR, err error) {
	if chain == nil {
		return q.wrapped.PostSend(nil)
	}
	if q.cfg.Lossless {
		q.exports.Wait(q.ctx, backlog)
	}
	now := Time(flight.Now())
	q.mu.Lock()
	defer q.mu.Unlock()
	var first, last *request
	for wr := chain; wr != nil; wr = wr.Next {
		r := q.newRequest(wr.Done)
		r.copySend(wr, now)
		if last == nil {
			first = r
		} else {
			last.next, last.send.Next = r, &r.send
		}
		last = r
	}

	refused, err := q.wrapped.PostSend(&first.send)
	for wr := chain; first != nil; wr = wr.Next {
		r := first
		first, r.next = r.next, nil
		if refused == &r.send {
			bad = wr
		}
		if bad != nil {
			q.recycle(r)
		} else {
			q.posted(r)
		}
	}
	return bad, err
}

func (r *request) copySend(wr *verbs.SendWR, now Time) {
	r.send = *wr
	r.send.Next, r.send.Done = nil, r.ended
	c := Completion{Kind: kindOf(wr), CID: wr.CID, Posted: now}
	for _, buf := range wr.SGL {
		c.Bytes += uint32(len(buf))
	}
	mr, mapped := wr.MR.(*mappedMR)
	if mapped {
		r.send.MR = mr.MR
	}
	switch {
	case wr.Op == verbs.OpSendWithInv:
		c.Invalidated = wr.InvalidateKey
	case c.Kind == Read || c.Kind == Write || c.Kind == Atomic:
		c.RKey = wr.RemoteKey
	case c.Kind != Send && mapped:
		c.RKey, c.Bytes = mr.region.Key, uint32(mr.region.Len)
	}
	r.trace = c
}

func kindOf(wr *verbs.SendWR) Kind {
	switch wr.Op {
	case verbs.OpRegMR:
		return FastReg
	case verbs.OpWrite, verbs.OpWriteWithImm:
		return Write
	case verbs.OpRead, verbs.OpReadWithInv:
		return Read
	case verbs.OpCompareSwap, verbs.OpFetchAdd:
		return Atomic
	case verbs.OpLocalInv:
		switch {
		case wr.Next != nil && wr.Next.Op == verbs.OpLocalInv:
			return LocalInv
		case wr.Flags&verbs.Detach != 0:
			return LocalInvWake
		}
		return LocalInvDone
	}
	return Send
}

// posted notes a send request that the provider has taken.
func (q *QP) posted(r *request) {
	if r.send.Flags&verbs.Signaled == 0 {
		silent := r.trace
		silent.Silent = true
		q.record(silent)
	}
	switch {
	case !r.inOrder():
		return
	case q.oldest == nil:
		q.oldest = r
	default:
		q.newest.next = r
	}
	q.newest = r
}

// inOrder reports whether the request's completion implies those of the send
// requests before it.
func (r *request) inOrder() bool { return r.trace.Kind != Receive && r.send.Flags&verbs.Detach == 0 }

// PostRecv implements [verbs.QP].
func (q *QP) PostRecv(chain *verbs.RecvWR) (bad *verbs.RecvWR, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for wr := chain; wr != nil; wr = wr.Next {
		r := q.newRequest(wr.Done)
		r.recv = *wr
		r.recv.Next, r.recv.Done = nil, r.ended
		r.trace = Completion{Kind: Receive, CID: wr.CID}
		if _, err := q.wrapped.PostRecv(&r.recv); err != nil {
			q.recycle(r)
			return wr, err
		}
	}
	return nil, nil
}

func (r *request) completed(wc *verbs.WC) {
	q, now := r.qp, flight.Now()
	q.mu.Lock()
	c, done := r.trace, r.done
	for earlier := r.inOrder(); earlier; {
		oldest := q.oldest
		q.oldest, earlier = oldest.next, oldest != r
		if earlier {
			q.recycle(oldest) // it succeeded silently
		}
	}
	q.recycle(r)
	q.mu.Unlock()

	(*flightRequest)(&c).Complete(wc, now)
	q.record(c)
	if done != nil {
		done(wc)
	}
}

func (q *QP) newRequest(done func(*verbs.WC)) *request {
	r := q.free
	if r == nil {
		r = &request{qp: q}
		r.ended = r.completed
	}
	q.free, r.next, r.done = r.next, nil, done
	return r
}

func (q *QP) recycle(r *request) {
	*r = request{qp: q, ended: r.ended, next: q.free}
	q.free = r
}
