package faulty

import (
	"context"
	"errors"
	"net"
	"slices"

	"github.com/xprtrdma/xprtrdma/verbs"
)

type qp struct {
	verbs.QP
	p                  *Provider
	posts, completions *line
	broken             bool // a completion has been made to fail; belongs to the handlers

	// These are guarded by p.mu.
	sends    []*send
	receives [][]byte
	mrs      []*mr
	closing  bool
}

// A send is a request whose end the poster has not yet heard of.
type send struct {
	verbs.SendWR
	mr     *mr
	failed bool
}

// wrap returns the queue pair that open makes, within the provider's limits.
func (p *Provider) wrap(cfg verbs.QPConfig, open func(verbs.QPConfig) (verbs.QP, error)) (verbs.QP, error) {
	q, lent := &qp{p: p}, cfg.Lent
	cfg.Lent = nil
	if lent != nil && p.cfg.Lend {
		cfg.Lent = func(wc *verbs.WC, msg []byte) {
			msg = slices.Clone(msg) // since the completion may be delayed
			q.relay(func(wc *verbs.WC) { lent(wc, msg) }, q.noteInvalidation)(wc)
		}
	}
	inner, err := open(p.limit(cfg))
	if err != nil {
		return nil, err
	}
	q.QP, q.posts, q.completions = inner, newLine(inner.Done()), newLine(inner.Done())
	p.mu.Lock()
	defer p.mu.Unlock()
	p.qps[q] = true
	return q, nil
}

// fails asks the hook about a step, and carries out any fault but Fail.
func (q *qp) fails(step Step, op verbs.Opcode) bool {
	switch q.p.fault(step, op) {
	case Fail:
		return true
	case Reset:
		q.Disconnect(injected(step))
	case Stall:
		<-q.Done()
	}
	return false
}

func (q *qp) Info() verbs.Info {
	info := q.QP.Info()
	info.Provider = q.p
	info.Caps.Detach = info.Caps.Detach && !q.p.cfg.NoDetach
	info.Caps.RemoteInvalidation = info.Caps.RemoteInvalidation && !q.p.cfg.NoRemoteInvalidation
	info.Caps.KeysRecur = q.p.cfg.KeysRecur
	info.Caps.PinsReceives = info.Caps.PinsReceives || q.p.cfg.NoDetach
	return info
}

func (q *qp) Connect(ctx context.Context, param verbs.ConnParam) error {
	if q.fails(Connect, 0) {
		q.Disconnect(injected(Connect))
		return injected(Connect)
	}
	return q.QP.Connect(ctx, param)
}

func (q *qp) PostSend(wr *verbs.SendWR) (*verbs.SendWR, error) {
	for ; wr != nil; wr = wr.Next {
		if q.fails(PostSend, wr.Op) {
			return wr, injected(PostSend)
		}
		s := &send{SendWR: *wr}
		s.Next, s.SGL = nil, slices.Clone(wr.SGL)
		if q.p.cfg.Tamper != nil {
			q.p.cfg.Tamper(&s.SendWR)
		}
		if !q.enter(s) {
			return wr, net.ErrClosed
		}
		q.posts.add(q.p.cfg.Latency, func() { q.run(s) })
	}
	return nil, nil
}

func (q *qp) enter(s *send) bool {
	q.p.mu.Lock()
	defer q.p.mu.Unlock()
	if q.closing {
		return false
	}
	if s.mr, _ = s.MR.(*mr); s.Op == verbs.OpRegMR {
		s.mr.valid = true
	}
	if s.Flags&verbs.Detach != 0 && q.p.cfg.NoDetach {
		q.p.breach("Detach on a queue pair that has none")
	}
	q.sends = append(q.sends, s)
	return true
}

func (q *qp) run(s *send) {
	if s.failed = q.fails(Run, s.Op); s.failed {
		q.Disconnect(injected(Run))
	}
	wr := s.SendWR
	if s.mr != nil {
		wr.MR = s.mr.MR
	}
	if q.p.cfg.Latency != nil {
		wr.Flags &^= verbs.Deferred // its Flush has come and gone
	}
	wr.Done = q.relay(s.Done, func(wc *verbs.WC) {
		if s.failed {
			wc.Status = verbs.StatusGeneral
		}
		q.retire(s, wc.Status == verbs.StatusSuccess)
	})
	if _, err := q.QP.PostSend(&wr); err != nil && !errors.Is(err, net.ErrClosed) {
		q.p.mu.Lock()
		q.p.breach("posting a %v: %w", s.Op, err)
		q.p.mu.Unlock()
	}
}

// retire notes the end of s, and of the silent requests that this implies.
func (q *qp) retire(s *send, ok bool) {
	end := slices.Index(q.sends, s) + 1
	if end == 0 {
		q.p.breach("a %v completed twice or out of order", s.Op)
		return
	}
	earlier := q.sends[:end]
	rest := slices.DeleteFunc(slices.Clone(earlier), func(e *send) bool {
		over := e == s || (e.Flags|s.Flags)&verbs.Detach == 0
		if over && ok && e.Op == verbs.OpLocalInv {
			e.mr.valid = false
		}
		return over
	})
	q.sends = append(rest, q.sends[end:]...)
}

// relay returns a handler that delays a completion, may make it fail, has note
// enter it in the ledger, and passes it to done.
func (q *qp) relay(done, note func(*verbs.WC)) func(*verbs.WC) {
	return func(got *verbs.WC) {
		wc := *got
		q.completions.add(q.p.cfg.Latency, func() {
			switch {
			case wc.Status != verbs.StatusSuccess:
			case q.broken:
				wc = verbs.WC{CID: wc.CID, Status: verbs.StatusFlushed}
			case q.fails(Complete, wc.Op):
				q.Disconnect(injected(Complete))
				wc, q.broken = verbs.WC{CID: wc.CID, Status: verbs.StatusGeneral}, true
			}
			q.p.mu.Lock()
			note(&wc)
			q.p.mu.Unlock()
			if done != nil {
				done(&wc)
			}
		})
	}
}

func (q *qp) PostRecv(wr *verbs.RecvWR) (*verbs.RecvWR, error) {
	for ; wr != nil; wr = wr.Next {
		if q.fails(PostRecv, verbs.OpRecv) {
			return wr, injected(PostRecv)
		}
		q.p.mu.Lock()
		q.receives = append(q.receives, wr.Buf)
		q.p.mu.Unlock()
		if _, err := q.QP.PostRecv(&verbs.RecvWR{CID: wr.CID, Buf: wr.Buf, Done: q.relay(wr.Done, q.received)}); err != nil {
			return wr, err
		}
	}
	return nil, nil
}

func (q *qp) received(wc *verbs.WC) {
	q.receives = q.receives[1:]
	q.noteInvalidation(wc)
}

func (q *qp) noteInvalidation(wc *verbs.WC) {
	if wc.Status != verbs.StatusSuccess || wc.Flags&verbs.WithInv == 0 {
		return
	}
	if q.p.cfg.NoRemoteInvalidation {
		q.p.breach("the peer invalidated a key, which this side did not allow")
	}
	for _, m := range q.mrs {
		m.valid = m.valid && m.key != wc.InvalidatedKey
	}
}

func (q *qp) Close() error {
	q.p.mu.Lock()
	q.closing = true
	q.p.mu.Unlock()
	q.Disconnect(net.ErrClosed)
	q.posts.wait()
	err := q.QP.Close()
	q.completions.wait()
	q.p.mu.Lock()
	defer q.p.mu.Unlock()
	delete(q.p.qps, q)
	for _, m := range q.mrs {
		m.valid = false
	}
	return err
}
