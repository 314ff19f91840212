package iwarp

import (
	"container/list"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// evictionAge spares the newest silent connections, so that a burst of honest
	// clients waits in the system's backlog instead of pushing each other out.
	evictionAge = 250 * time.Millisecond

	acceptRetry = 20 * time.Millisecond
)

// A listener gives each TCP connection a goroutine, which reads the MPA request
// and offers it to Accept.
type listener struct {
	p        *Provider
	tcp      net.Listener
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	slots    chan struct{} // holds a token for each handshake
	requests chan *connRequest
	wg       sync.WaitGroup

	mu     sync.Mutex
	silent list.List // of *connRequest whose frame has not arrived, oldest first
}

// Listen implements [verbs.Provider].
func (p *Provider) Listen(ctx context.Context, addr string) (verbs.Listener, error) {
	p = p.usable()
	if p.cfgErr != nil {
		return nil, p.cfgErr
	}
	lc := net.ListenConfig{KeepAliveConfig: p.keepAlive(), Control: p.control}
	lc.SetMultipathTCP(false)
	tcp, err := lc.Listen(ctx, "tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("iwarp: listen on %s: %w", addr, bare(err))
	}
	l := &listener{p: p, tcp: tcp, slots: make(chan struct{}, p.cfg.MaxHandshakes), requests: make(chan *connRequest)}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.wg.Go(l.acceptLoop)
	return l, nil
}

func (l *listener) acceptLoop() {
	for l.ctx.Err() == nil {
		conn, err := l.tcp.Accept()
		if err != nil { // most likely out of descriptors
			l.evict()
			select {
			case <-time.After(acceptRetry):
			case <-l.ctx.Done():
			}
			continue
		}
		if !l.takeSlot() {
			conn.Close()
			return
		}
		r := &connRequest{p: l.p, conn: conn, arrived: time.Now()}
		l.mu.Lock()
		e := l.silent.PushBack(r)
		l.mu.Unlock()
		l.wg.Go(func() {
			l.handshake(r, e)
			<-l.slots
		})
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

// evict ends the handshake that has been silent longest, if it has had its chance.
func (l *listener) evict() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.silent.Front(); e != nil {
		if r := e.Value.(*connRequest); time.Since(r.arrived) >= evictionAge {
			r.evicted = true
			l.silent.Remove(e)
			r.conn.Close()
		}
	}
}

func (l *listener) handshake(r *connRequest, e *list.Element) {
	ctx, cancel := context.WithTimeout(l.ctx, l.p.cfg.HandshakeTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = r.conn.SetReadDeadline(time.Unix(1, 0)) })
	var err error
	r.frame, err = readMPA(r.conn, requestKey)
	l.mu.Lock()
	l.silent.Remove(e)
	l.mu.Unlock()
	switch inTime := stop(); {
	case err != nil || r.evicted:
		r.conn.Close()
	case !inTime || r.frame.supported() != nil:
		r.Reject()
	default:
		select {
		case l.requests <- r:
		case <-ctx.Done():
			r.Reject()
		}
	}
}

// Accept implements verbs.Listener.
func (l *listener) Accept(ctx context.Context) (verbs.ConnRequest, error) {
	select {
	case r := <-l.requests:
		return r, nil
	case <-l.ctx.Done():
		return nil, fmt.Errorf("iwarp: accept: %w", net.ErrClosed)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Info implements verbs.Listener.
func (l *listener) Info() verbs.Info {
	return verbs.Info{Provider: l.p, Registration: "frwr", LocalAddr: addrPort(l.tcp.Addr())}
}

// Close implements verbs.Listener.
func (l *listener) Close() error {
	l.cancel()
	l.tcp.Close()
	l.wg.Wait()
	return nil
}

type connRequest struct {
	p       *Provider
	conn    net.Conn
	frame   *mpaFrame
	arrived time.Time
	evicted bool // set under the listener's mu, while in its list
}

// Info implements verbs.ConnRequest.
func (r *connRequest) Info() verbs.Info {
	return verbs.Info{
		Provider:   r.p,
		LocalAddr:  addrPort(r.conn.LocalAddr()),
		RemoteAddr: addrPort(r.conn.RemoteAddr()),
		Peer:       r.frame.param(),
	}
}

// Open implements verbs.ConnRequest.
func (r *connRequest) Open(cfg verbs.QPConfig) (verbs.QP, error) {
	return r.p.newQP(r.conn, cfg, r.frame), nil
}

// Reject implements verbs.ConnRequest.
func (r *connRequest) Reject() {
	_, _ = r.conn.Write(r.frame.rejection()) // the first bytes on a socket always fit
	r.conn.Close()
}
