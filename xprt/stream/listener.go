package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// Config holds a Listener's settings. A zero field means its default.
type Config struct {
	// Binding finds the payloads in replies, and checks calls. An NFS server
	// needs nfsbind's.
	Binding xprt.Binding

	// Lanes is the most connections that one RDMA connection appears as. They
	// are opened as calls need them, and last as long as it does. The default
	// is as many as it has credits.
	//
	// Lanes make a server run one client's calls concurrently, perhaps for the
	// first time. Set 1 if it is not safe for that.
	Lanes int

	// Concurrent is for a server that reads the next call while it runs the
	// last. An RDMA connection then appears as one connection, with all its
	// calls on it and replies in any order, and ends if the server closes that.
	Concurrent bool

	// Server has the transport's settings, and gives its Stats and Conns. Its
	// Telemetry.Logger gets the reasons for failures. Listen sets its Handler
	// and runs it, so it must be one that has not been used.
	Server *xprt.Server

	// Wrap, if set, puts a handler in front of the lanes, such as a
	// duplicate-request cache.
	Wrap func(xprt.Handler) xprt.Handler
}

// A Listener is a [net.Listener] whose connections carry calls that came by
// RDMA, as records of one fragment. A reply may have any number of fragments, and
// concurrent Writes are not interleaved. A connection's addresses are the RDMA
// connection's, as [*net.TCPAddr].
//
// Many servers run one call at a time on a connection. So one RDMA connection
// appears as several, called lanes, each with one call at a time. If the
// server closes a lane, its call gets SYSTEM_ERR and the lane is replaced.
// When the client has gone, its lanes read [io.EOF].
type Listener struct {
	cfg        Config
	addr       netip.AddrPort
	log        *logger
	lanes      chan *lane
	closeLanes func()

	ctx    context.Context // ends when Accept should fail, and says why
	cancel context.CancelCauseFunc
	served chan struct{}
}

// Listen serves l, which it takes over. cfg may be nil. A setting that is out
// of range is reported by Accept.
func Listen(l verbs.Listener, cfg *Config) *Listener {
	ln := &Listener{addr: l.Info().LocalAddr, lanes: make(chan *lane), served: make(chan struct{})}
	ln.ctx, ln.cancel = context.WithCancelCause(context.Background())
	if cfg != nil {
		ln.cfg = *cfg
	}
	if err := ln.cfg.check(); err != nil {
		ln.cancel(err)
		ln.cfg = Config{}
	}
	server := cmp.Or(ln.cfg.Server, new(xprt.Server))
	ln.cfg.Server, ln.log = server, newLogger(server.Telemetry.Logger)

	if ln.cfg.Concurrent {
		r := &relay{binding: ln.cfg.Binding, log: ln.log, sessions: newSessions(ln.openShared)}
		server.Handler, ln.closeLanes = r, r.sessions.close
	} else {
		s := newSpreader(ln)
		server.Handler, ln.closeLanes = s, s.sessions.close
	}
	if ln.cfg.Wrap != nil {
		server.Handler = ln.cfg.Wrap(server.Handler)
	}
	if ln.ctx.Err() != nil {
		_ = server.Close() // so that Serve only closes l
	}
	go func() {
		defer close(ln.served)
		// Calls that Shutdown waits for may still need lanes.
		if err := server.Serve(l); !errors.Is(err, xprt.ErrServerClosed) {
			ln.cancel(err)
		}
	}()
	return ln
}

func (c *Config) check() error {
	switch {
	case c.Lanes < 0:
		return fmt.Errorf("stream: Lanes is %d; it must be at least 1, or 0 for the default", c.Lanes)
	case c.Concurrent && c.Lanes > 1:
		return fmt.Errorf("stream: Lanes is %d, but Concurrent means one lane", c.Lanes)
	case c.Server != nil && c.Server.Handler != nil:
		return errors.New("stream: Config.Server has a Handler or is in use; to put a handler in front of the lanes, set Wrap")
	}
	return nil
}

func (l *Listener) openShared(s *session[*link]) (*link, error) {
	k, err := openLane(s.ctx, l, s)
	if err == nil {
		context.AfterFunc(k.ctx, s.hangUp)
	}
	return k, err
}

// openLane waits until Accept has taken a new lane of the session.
func openLane[T onward](ctx context.Context, l *Listener, s *session[T]) (*link, error) {
	k := newLink(s.ctx, linkConfig{
		handler: s, remote: s.remote, log: l.log, isLane: true, serial: !l.cfg.Concurrent,
		maxCalls: defaultMaxCalls, maxMessage: cmp.Or(l.cfg.Server.MaxMessage, defaultMaxMessage),
	})
	ln := &lane{addrs: addrs{l.addr, s.remote}, link: k, reader: reader{link: k}}
	ln.records.Limit = k.maxMessage
	if c, ok := s.peer.(*xprt.ServerConn); ok {
		ln.local = c.Info().Verbs.LocalAddr
	}
	select {
	case l.lanes <- ln:
		return k, nil
	case <-ctx.Done():
		k.fail(context.Cause(ctx))
	case <-l.ctx.Done():
		k.fail(context.Cause(l.ctx))
	}
	return nil, context.Cause(k.ctx)
}

// Accept waits until a call needs a new lane. After Close or Shutdown its
// error matches [net.ErrClosed].
func (l *Listener) Accept() (net.Conn, error) {
	select {
	case ln := <-l.lanes:
		return ln, nil
	case <-l.ctx.Done():
		return nil, context.Cause(l.ctx)
	}
}

// Addr returns the RDMA listener's address, as a [*net.TCPAddr].
func (l *Listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.addr) }

// Shutdown takes no more connections or calls, waits until the calls that have
// come are answered, and closes the listener. Accept works until then. If ctx
// ends first, Shutdown returns its error, and Close can end the rest.
func (l *Listener) Shutdown(ctx context.Context) error {
	if err := l.cfg.Server.Shutdown(ctx); err != nil {
		return err
	}
	return l.Close()
}

// Close ends the listener at once. Unlike a TCP listener's, it ends the
// connections too, since they could get no more lanes.
func (l *Listener) Close() error {
	err := l.cfg.Server.Close()
	l.closeLanes()
	l.cancel(errClosed)
	<-l.served
	l.log.queue.Flush()
	return err
}
