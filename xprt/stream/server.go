package stream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/lifecycle"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/tcp"
	"github.com/xprtrdma/xprtrdma/xprt/internal/workers"
)

// acceptRetry is the pause after a failure to accept that may pass.
const acceptRetry = 50 * time.Millisecond

// A Server serves a handler on TCP, or on any other stream. NFSv3 needs one
// beside its RDMA server, because clients send MOUNT over TCP.
//
// A request has no payloads and no Conn, and a response's payloads are written
// from where they lie. A call that repeats the XID of one still running on its
// connection is dropped; a [ToRDMA] or [ToTCP] hears of it, and passes it on in time.
//
// Only Handler must be set; any other zero field means its default. The fields
// must not change once a method has been called.
type Server struct {
	Handler xprt.Handler

	// Accept, if set, refuses a connection by returning an error. Calls to it
	// run concurrently. Shutdown and Close close the connection under it.
	Accept func(net.Conn) error

	// TLS, if set, offers RPC with TLS (RFC 9289), always of version 1.3. It must have a
	// certificate. Calls in plain text then get AUTH_TOOWEAK, but for NULL and those of the
	// programs in Plain. Linux sends NFSv3's MOUNT, program 100005, in plain text.
	TLS   *tls.Config
	Plain []uint32

	// MaxCalls is how many calls of a connection run at once. More wait their
	// turn, in memory. The default is 128.
	MaxCalls int

	// MaxMessage is the longest call or reply. A longer call ends its
	// connection. The default is 16 MiB and 64 KiB.
	MaxMessage int

	// MaxConns is the most connections, counting those whose handlers still
	// run. More are closed at once. The default is 1024.
	MaxConns int

	// MemoryBudget bounds the bytes that calls hold, over all connections. Half is
	// for the calls themselves, and half for the replies of a [ToRDMA], a [ToTCP] and
	// [xprt.Response.Alloc]. One connection gets about a quarter of each, and at its
	// limit it is not read from. What a handler allocates by itself is not
	// counted. It must be at least 4 times MaxMessage. The default is 256 MiB, or
	// 8 times MaxMessage if that is more.
	MemoryBudget int64

	// IOTimeout is how long a client may be silent inside a record, or take none
	// of the replies that wait for it, before it is disconnected. While another
	// client can get no memory, one that holds some must move 1 MiB in that time.
	// The default is 30 s.
	IOTimeout time.Duration

	// Telemetry gets the calls' spans and metrics, as that of an [xprt.Server]
	// does, and its Logger the reasons for failures.
	Telemetry xprt.Telemetry

	once     sync.Once
	invalid  error      // what is wrong with the fields
	config   linkConfig // what all the links have in common
	tls      *tls.Config
	memory   memory
	counters counters
	workers  workers.Pool
	observer *observe.Observer
	life     *lifecycle.Server[*link]
}

func (s *Server) init() {
	maxMessage := cmp.Or(s.MaxMessage, defaultMaxMessage)
	longest := min(int64(maxMessage), 1<<40) // so that its multiples cannot overflow
	switch {
	case s.Handler == nil:
		s.invalid = errors.New("stream: the Server has no Handler")
	case min(s.MaxCalls, s.MaxMessage, s.MaxConns) < 0 || s.IOTimeout < 0:
		s.invalid = errors.New("stream: MaxCalls, MaxMessage, MaxConns and IOTimeout must be positive, or 0 for the default")
	case s.MemoryBudget != 0 && s.MemoryBudget < 4*longest:
		s.invalid = fmt.Errorf("stream: MemoryBudget is %d; it must be at least %d, which is 4 times MaxMessage, or 0 for the default", s.MemoryBudget, 4*longest)
	}
	if s.TLS != nil {
		var err error
		if s.tls, err = tcp.ServerTLS(s.TLS); err != nil {
			s.invalid = fmt.Errorf("stream: %w", err)
		}
	}
	telemetry := observe.Settings(s.Telemetry)
	if err := telemetry.Check(); err != nil {
		s.invalid, telemetry = fmt.Errorf("stream: %w", err), observe.Settings{}
	}
	// Only a handler can fail a call here.
	s.observer = observe.New(telemetry, observe.Source{Role: observe.TCPServer, Snapshot: s.snapshot, ErrorType: func(error) string { return "handler" }})
	s.memory = newMemory(cmp.Or(s.MemoryBudget, max(256<<20, 8*longest)) / 2)
	s.life = lifecycle.New[*link](cmp.Or(s.MaxConns, 1024), xprt.ErrServerClosed)
	s.config = linkConfig{
		handler: s.Handler, maxCalls: cmp.Or(s.MaxCalls, defaultMaxCalls), maxMessage: maxMessage, log: &logger{log: s.observer.Log},
		server: &s.counters, workers: &s.workers, memory: s.memory, ioTimeout: cmp.Or(s.IOTimeout, 30*time.Second),
	}
}

// Serve accepts connections on l, and closes l before it returns. After
// Shutdown or Close it returns [xprt.ErrServerClosed]. It may serve several
// listeners at once.
func (s *Server) Serve(l net.Listener) error {
	defer l.Close()
	s.once.Do(s.init)
	if s.invalid != nil {
		return s.invalid
	}
	return s.life.Serve(l, func() error {
		conn, err := l.Accept()
		if err != nil {
			return s.acceptFailed(l, err)
		}
		if err := s.life.Admit(); err != nil {
			s.refuse(conn, err)
		} else {
			go s.screen(conn)
		}
		return nil
	})
}

// acceptFailed returns nil, after a pause, if the failure may pass.
func (s *Server) acceptFailed(l net.Listener, err error) error {
	var passing interface{ Temporary() bool }
	if !errors.As(err, &passing) || !passing.Temporary() {
		return fmt.Errorf("stream: accepting a connection: %w", err)
	}
	if errors.Is(err, syscall.EMFILE) {
		err = fmt.Errorf("%w; the process has reached its %s, so raise that (ulimit -n, or LimitNOFILE in systemd) or lower MaxConns", err, descriptorLimit())
	}
	s.config.log.warn("cannot accept", address.Of(l.Addr()), err)
	time.Sleep(acceptRetry)
	return nil
}

func (s *Server) refuse(conn net.Conn, cause error) {
	s.counters.refused.Add(1)
	s.config.log.warn("connection refused", address.Of(conn.RemoteAddr()), cause)
	_ = conn.Close() // nothing was written
}

// screen asks Accept about a connection that has a place, and then serves or closes it.
func (s *Server) screen(conn net.Conn) {
	cfg := s.config
	cfg.local, cfg.remote = address.Of(conn.LocalAddr()), address.Of(conn.RemoteAddr())
	k := newLink(context.Background(), cfg)
	defer s.life.Release(k)

	// Close waits only until the socket is closed, which also ends an Accept that
	// is reading. So any of the application's code may call it.
	detach, refusal := s.life.Attach()
	if refusal == nil {
		context.AfterFunc(k.ctx, func() {
			_ = conn.Close() // the link reports what was not written
			detach()
		})
		refusal = s.life.Enlist(k)
	}
	contain.Run(func() {
		if refusal == nil && s.Accept != nil {
			refusal = s.Accept(conn)
		}
	}, func(fault error) {
		stream, err := conn, cmp.Or(fault, refusal)
		if err == nil {
			stream, err = s.secure(k, conn)
		}
		if err == io.EOF { // It has left without a word, as a check of the port does.
			k.fail(err)
			return
		}
		if err != nil {
			s.refuse(conn, err)
			k.fail(err)
			return
		}
		k.observeWith(s.observer, conn)
		defer k.observed.Close(nil)
		k.run(conn, stream)
		k.waitIdle()
	})
}

// secure returns the stream that carries a link's records, which is inside TLS if the server
// offers that and the client asks for it.
func (s *Server) secure(k *link, conn net.Conn) (net.Conn, error) {
	if s.tls == nil {
		k.tls = tcp.StateOf(conn)
		return conn, nil
	}
	// If conn is closed, its reads say so.
	defer func() { _ = conn.SetDeadline(time.Time{}) }()
	secure, read, err := tcp.AcceptTLS(conn, s.tls, func() { _ = conn.SetDeadline(time.Now().Add(k.ioTimeout)) })
	if secure == nil {
		k.unread, k.needsTLS, k.plain = read, true, s.Plain
		return conn, err
	}
	k.tls = tcp.StateOf(secure)
	return secure, nil
}

// Shutdown stops accepting connections and calls, and closes each connection
// once its calls have been answered and the client has the replies, for which
// it waits up to IOTimeout. If ctx ends first, Shutdown returns its
// error, and Close can end the rest.
func (s *Server) Shutdown(ctx context.Context) error {
	s.once.Do(s.init)
	for _, k := range s.life.Stop() {
		k.drain()
	}
	if !s.life.AwaitEmpty(ctx) {
		return ctx.Err()
	}
	s.workers.Close()
	s.observer.Close(ctx)
	return nil
}

// Close ends all listeners and connections at once. It cancels the contexts of
// handlers that are running, but does not wait for them. A handler, Accept or
// [xprt.Response.Done] may call it.
func (s *Server) Close() error {
	s.once.Do(s.init)
	for _, k := range s.life.Stop() {
		k.fail(xprt.ErrServerClosed)
	}
	s.life.AwaitDetached()
	s.workers.Close()
	s.observer.Close(context.Background())
	return nil
}
