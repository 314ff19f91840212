package frwr

import (
	"context"
	"errors"
	"fmt"

	"github.com/xprtrdma/xprtrdma/verbs"
)

var errKeysRecur = errors.New("the peer still holds the keys of an I/O that was given up, and the device may give them to another")

// UnmapAsync ends an I/O that the peer has answered. It posts a LOCAL_INV for
// each key that is still valid, and calls done once the peer cannot reach the
// buffers. It never blocks, so a completion handler may call it. It leaves s
// empty at once, and the MRs go back to the pool by themselves.
//
// done is called exactly once, and must not block. If no key is valid, that
// happens before UnmapAsync returns. An error says that the connection has
// ended; the buffers are safe all the same.
func (p *Pool) UnmapAsync(s *Set, done func(error)) {
	if s.Len() == 0 || s.invalidating {
		p.Release(s)
		done(nil)
		return
	}
	m := s.mrs.first
	m.unmapping, m.unmapped, *s = *s, done, Set{}
	if _, err := p.poster.PostSend(m.unmapping.Invalidate(0, m.onLast)); err != nil {
		// The last request was not posted, so no completion will end the unmap.
		go m.endUnmap(p.abort(postFailed(err)))
	}
}

// lastInvalidated handles the last completion of the async unmap that m holds.
func (m *mr) lastInvalidated(wc *verbs.WC) {
	if wc.Status == verbs.StatusSuccess {
		m.endUnmap(nil)
	} else {
		go m.endUnmap(m.pool.failed(wc.Status)) // closing an MR may block, and a handler must not
	}
}

func (m *mr) endUnmap(err error) {
	s, done := m.unmapping, m.unmapped
	m.unmapping, m.unmapped = Set{}, nil
	if err == nil {
		m.pool.Release(&s)
	} else {
		m.pool.destroy(&s)
	}
	done(err)
}

// UnmapSync ends an I/O that has no answer, such as a cancelled one. When it
// returns, with an error or not, the peer cannot reach the buffers. It blocks,
// so a completion handler must not call it.
//
// The peer still has the keys, and may yet try them. So s keeps its MRs, to keep
// the keys from another I/O: call [Pool.Release] when the late answer comes, or
// when the connection has ended. Where the provider has [verbs.Caps.Detach], a
// late Write is discarded, and a late Read is served from a copy of the buffer
// that lasts until then. Elsewhere a late access ends the connection. Where it
// has [verbs.Caps.KeysRecur], holding the MRs would not help, so UnmapSync ends
// the connection itself, and returns nil.
//
// If a LOCAL_INV cannot be posted or is flushed, or if ctx ends first, UnmapSync
// ends the connection, destroys the MRs and returns the cause. So ctx is a bound
// on the wait, and must not be the context that has cancelled the I/O.
func (p *Pool) UnmapSync(ctx context.Context, s *Set) (err error) {
	// A completion that comes after ctx has ended must not look at s, which is the
	// caller's again by then.
	revoking, revoked := *s, make(chan error, 1)
	defer func() { s.invalidating = s.mrs.first != nil }()
	p.Revoke(&revoking, p.CanDetach(s), func(err error) { revoked <- err })
	select {
	case err = <-revoked:
	case <-ctx.Done():
		err = p.abort(fmt.Errorf("waiting for a LOCAL_INV: %w", context.Cause(ctx)))
	}
	if err != nil {
		p.destroy(s)
	}
	return err
}

// CanDetach reports whether the keys of s can be taken from their buffers and yet go
// on answering the peer, so that its late access does not end the connection.
func (p *Pool) CanDetach(s *Set) bool { return p.caps.Detach || s.Copied() }

// Revoke is [Pool.UnmapSync] for a caller that must not block. It calls done once,
// perhaps before it returns, and s must stay where it is until then. If done gets an
// error, the connection has ended, and the buffers are safe only when the queue pair
// has been closed. detach may be set only if [Pool.CanDetach] allows it.
func (p *Pool) Revoke(s *Set, detach bool, done func(error)) {
	if s.Len() == 0 || s.invalidating {
		done(nil)
		return
	}
	var flags verbs.SendFlags
	if detach {
		flags = verbs.Detach
	}
	chain := s.Invalidate(flags, func(wc *verbs.WC) {
		if wc.Status != verbs.StatusSuccess {
			done(p.failed(wc.Status))
			return
		}
		if p.caps.KeysRecur && !detach && !s.answered {
			p.qp.Disconnect(errKeysRecur) // before the caller can offer its buffers again
		}
		done(nil)
	})
	if _, err := p.poster.PostSend(chain); err != nil {
		done(p.abort(postFailed(err)))
	}
}

func postFailed(err error) error { return fmt.Errorf("posting a LOCAL_INV: %w", err) }

// failed is the error for a LOCAL_INV that completed with a bad status. The
// queue pair is in its error state by then, and knows why.
func (p *Pool) failed(status verbs.Status) error {
	return fmt.Errorf("a LOCAL_INV ended with %w: %w", status, p.qp.Err())
}

// abort ends the connection, and returns cause.
func (p *Pool) abort(cause error) error {
	p.qp.Disconnect(cause)
	return cause
}

// destroy closes the MRs of s, whose keys may still be valid, and leaves s
// empty. Closing an MR needs neither the send queue nor the peer.
func (p *Pool) destroy(s *Set) {
	n := 0
	for m := s.mrs.first; m != nil; m = m.next {
		_ = m.Close() // the buffer is out of reach whatever it returns
		n++
	}
	*s = Set{}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.size -= n
	p.inUse -= n
}
