package iwarp

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/tlsconf"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/backlog"
)

const (
	// minEvictionAge is how long any connection may be silent before it is evicted.
	minEvictionAge = 250 * time.Millisecond

	// systemBacklog is how many connections Linux queues for a listener by default.
	systemBacklog = 4096

	acceptRetry = 20 * time.Millisecond
)

// evictionAge is how long a connection may be silent, while the listener holds that
// many and has no room for another. A storm of honest clients is slow to speak,
// so it is as long as it can be while a flood of silent connections still moves
// through the system's backlog in a second, with the honest ones among them.
func evictionAge(held int) time.Duration {
	return max(minEvictionAge, time.Duration(held)*time.Second/systemBacklog)
}

// A listener gives each connection a goroutine, which reads the MPA request
// and offers it to Accept.
type listener struct {
	p       *Provider
	streams net.Listener
	ctx     context.Context // ends at Close
	cancel  context.CancelFunc
	slots   chan struct{} // holds a token for each connection that is silent or queued
	queue   *backlog.Queue[*connRequest]
	wg      sync.WaitGroup

	mu     sync.Mutex
	silent list.List // of *connRequest whose frame has not arrived, oldest first
}

// Listen implements [verbs.Provider].
func (p *Provider) Listen(ctx context.Context, addr string) (verbs.Listener, error) {
	p = p.usable()
	if p.cfgErr != nil {
		return nil, p.cfgErr
	}
	if p.cfg.TLS != nil && !tlsconf.HasCertificate(p.cfg.TLS) {
		return nil, fmt.Errorf("%s: %w", p.Name(), errNoCertificate)
	}
	streams, err := p.listen(ctx, addr)
	if err != nil {
		return nil, &verbs.OpError{Provider: p.Name(), Op: "listen", Addr: addr, Err: bare(err)}
	}
	l := &listener{p: p, streams: streams, slots: make(chan struct{}, p.cfg.MaxHandshakes)}
	l.queue = backlog.New(backlog.Config[*connRequest]{
		Limit:  p.cfg.MaxHandshakes,
		MaxAge: p.cfg.HandshakeTimeout,
		Refuse: func(r *connRequest, _ error) { r.Reject(); <-l.slots },
		Taken:  func(*connRequest) { <-l.slots },
	})
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.wg.Go(l.acceptLoop)
	return l, nil
}

func (l *listener) acceptLoop() {
	for l.ctx.Err() == nil {
		conn, err := l.streams.Accept()
		if errors.Is(err, net.ErrClosed) {
			l.queue.Fail(fmt.Errorf("%s: accept: %w", l.p.Name(), net.ErrClosed))
			return
		}
		if err != nil {
			l.recoverFrom(err)
			continue
		}
		if !l.takeSlot() {
			conn.Close()
			return
		}
		r := &connRequest{p: l.p, conn: conn, stream: conn, arrived: time.Now()}
		l.mu.Lock()
		e := l.silent.PushBack(r)
		l.mu.Unlock()
		l.wg.Go(func() {
			if !l.handshake(r, e) {
				<-l.slots
			}
		})
	}
}

// recoverFrom reports a failed accept, most likely for want of a descriptor, and
// frees one or else waits a little.
func (l *listener) recoverFrom(err error) {
	if l.ctx.Err() != nil {
		return
	}
	err = fmt.Errorf("%s: accept on %v: %w", l.p.Name(), l.streams.Addr(), bare(err))
	if errors.Is(err, syscall.EMFILE) {
		err = fmt.Errorf("%w: clients must wait, because the process is at its limit of %d descriptors; "+
			"raise it with ulimit -n, or LimitNOFILE= in systemd", err, descriptorLimit())
	}
	l.queue.Warn(err)
	if !l.evict() {
		select {
		case <-time.After(acceptRetry):
		case <-l.ctx.Done():
		}
	}
}

// takeSlot waits for room for one more handshake. It fails once l is closed.
func (l *listener) takeSlot() bool {
	for {
		if len(l.slots) == cap(l.slots) {
			l.evict()
		}
		select {
		case l.slots <- struct{}{}:
			return true
		case <-time.After(acceptRetry):
		case <-l.ctx.Done():
			return false
		}
	}
}

// evict ends the handshake that has been silent longest, if it has had its
// chance, and reports whether it did.
func (l *listener) evict() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := l.silent.Front()
	if e == nil {
		return false
	}
	r := e.Value.(*connRequest)
	if time.Since(r.arrived) < evictionAge(len(l.slots)) {
		return false
	}
	r.evicted = true
	l.silent.Remove(e)
	r.conn.Close()
	return true
}

// handshake reads r's MPA request, and reports whether it has queued r for Accept.
func (l *listener) handshake(r *connRequest, e *list.Element) bool {
	_ = r.conn.SetDeadline(r.arrived.Add(l.p.cfg.HandshakeTimeout))
	stop := context.AfterFunc(l.ctx, func() { _ = r.conn.SetDeadline(time.Unix(1, 0)) })
	err := l.readRequest(r)
	l.mu.Lock()
	l.silent.Remove(e)
	l.mu.Unlock()
	switch listening := stop(); {
	case err != nil || r.evicted:
		r.conn.Close()
	case !listening || r.frame.supported() != nil || l.queue.Offer(r) != nil:
		r.Reject()
	default:
		return true
	}
	return false
}

// readRequest makes the TLS handshake, if there is to be one, and reads the MPA request.
func (l *listener) readRequest(r *connRequest) (err error) {
	if cfg := l.p.cfg.TLS; cfg != nil {
		if r.stream, err = acceptTLS(r.conn, cfg); err != nil {
			if !hungUp(err) && !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, net.ErrClosed) {
				l.queue.Warn(fmt.Errorf("%s: no TLS handshake with %v: %w", l.p.Name(), r.conn.RemoteAddr(), tlsconf.Explain(err)))
			}
			return err
		}
	}
	r.frame, err = readMPA(r.stream, requestKey)
	return err
}

// Accept implements verbs.Listener.
func (l *listener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	r, err := l.queue.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return r, nil
}

// Info implements verbs.Listener.
func (l *listener) Info() verbs.Info {
	return verbs.Info{Provider: l.p, Registration: "frwr", LocalAddr: address.Of(l.streams.Addr()), Warnings: l.queue.Warnings()}
}

// Close implements verbs.Listener.
func (l *listener) Close() error {
	l.cancel()
	l.streams.Close()
	l.queue.Close(fmt.Errorf("%s: accept: %w", l.p.Name(), net.ErrClosed))
	l.wg.Wait()
	return nil
}

type connRequest struct {
	p       *Provider
	conn    net.Conn
	stream  net.Conn // conn, or TLS on it
	frame   *mpaFrame
	arrived time.Time
	evicted bool // set under the listener's mu, while in its list
}

// Info implements verbs.ConnRequest.
func (r *connRequest) Info() verbs.Info {
	return verbs.Info{
		Provider:   r.p,
		LocalAddr:  address.Of(r.conn.LocalAddr()),
		RemoteAddr: address.Of(r.conn.RemoteAddr()),
		TLS:        tlsState(r.stream),
		Peer:       r.frame.param(),
	}
}

// Open implements verbs.ConnRequest.
func (r *connRequest) Open(cfg verbs.QPConfig) (verbs.QP, error) {
	return r.p.newQP(r.conn, r.stream, cfg, r.frame), nil
}

// Reject implements verbs.ConnRequest.
func (r *connRequest) Reject() {
	_ = r.conn.SetWriteDeadline(time.Now().Add(time.Second)) // The first bytes on a socket always fit.
	_, _ = r.stream.Write(r.frame.rejection())
	r.conn.Close()
}
