package xprt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt/internal/budget"
	"github.com/xprtrdma/xprtrdma/xprt/internal/bufpool"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	"github.com/xprtrdma/xprtrdma/xprt/internal/lifecycle"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
	"github.com/xprtrdma/xprtrdma/xprt/internal/workers"
)

// Listen waits for connections on addr, whose port is 20049 if it has none.
// The listener's Info says which provider it got, and why.
func Listen(ctx context.Context, p verbs.Provider, addr string) (verbs.Listener, error) {
	if p == nil {
		return nil, errNoProvider
	}
	addr = withPort(addr)
	l, err := p.Listen(ctx, addr)
	if err != nil {
		return nil, &OpError{Op: "listen", Addr: addr, Err: err}
	}
	return l, nil
}

// A Server answers calls. Only Handler must be set; any other zero field means
// its default. The fields must not change once a method has been called.
type Server struct {
	Handler Handler

	// Accept, if set, refuses a peer by returning an error. Calls to it run
	// concurrently.
	Accept func(peer verbs.Info) error

	// Credits is how many calls each connection may have in flight, up to 4096.
	// The default is 64. On a NIC each takes a receive buffer of up to InlineSize,
	// so there a connection starts with 16 or a quarter of them, whichever is more,
	// and its replies grant more as it uses them.
	Credits int

	// InlineSize is as in [Config]. Inline calls lie outside MemoryBudget, so only 64
	// connections at a time get the larger default for calls.
	InlineSize int

	// MaxMessage is the longest call or reply, payloads included, up to 1 GiB.
	// A longer one gets ERR_CHUNK. The default is 16 MiB and 64 KiB.
	MaxMessage int

	// MaxSegments is the most chunk segments in a call, over all its lists. A
	// call with more gets ERR_CHUNK. The default is 256.
	MaxSegments int

	// MaxConns is the most connections, counting those still being set up and
	// those whose handlers still run. More are refused. The default is 4096.
	MaxConns int

	// MemoryBudget bounds the bytes that calls with chunks hold, over all
	// connections. Such a call reserves its Read chunks and the reply room that
	// it offers, and waits until they fit. One connection gets about a quarter.
	// It must be at least 4 times MaxMessage. The default is 256 MiB, or 8 times
	// MaxMessage if that is more.
	MemoryBudget int64

	// HandshakeTimeout bounds the acceptance of a connection. The default is 10 s.
	HandshakeTimeout time.Duration

	// IOTimeout is how long a peer may take to serve one call's Reads or to take
	// its Writes, before it is disconnected. The default is 30 s. A keep-alive
	// probe can wait behind that data, so raise both sides' KeepAlive with it.
	IOTimeout time.Duration

	// KeepAlive is as in [Config]. The default is 15 s.
	KeepAlive time.Duration

	// NoRemoteInvalidation turns off Send With Invalidate.
	NoRemoteInvalidation bool

	Telemetry Telemetry

	once     sync.Once
	limits   limits
	invalid  error           // what is wrong with the fields
	inline   contain.Inliner // the Handler, if it is an InlineHandler
	observer *observe.Observer
	budget   *budget.Budget
	workers  workers.Pool
	life     *lifecycle.Server[*ServerConn]

	// mu comes before every other lock of the server. It also keeps a snapshot
	// from counting a connection both as open and as retired.
	mu      sync.Mutex
	pools   []*bufpool.Pool  // one for each listener, whose providers may differ
	retired observe.Counters // of connections that are gone

	longCallConns atomic.Int32 // those that take calls of longCallInline
}

// limits are a Server's settings with their defaults.
type limits struct {
	credits, inlineSize, maxMessage, maxSegments, maxConns int
	memory                                                 int64
	handshake, io, keepAlive                               time.Duration
}

func (s *Server) init() {
	l := &s.limits
	*l = limits{
		s.Credits, s.InlineSize, s.MaxMessage, s.MaxSegments, s.MaxConns, s.MemoryBudget,
		s.HandshakeTimeout, s.IOTimeout, cmp.Or(s.KeepAlive, defaultKeepAlive),
	}
	telemetry := s.Telemetry
	s.invalid = errors.Join(
		setting("Credits", &l.credits, 64, 1, maxCredits),
		inlineSetting(&l.inlineSize),
		setting("MaxMessage", &l.maxMessage, defaultMaxMessage, 1, maxMaxMessage),
		setting("MaxSegments", &l.maxSegments, 256, 1, 1<<16),
		setting("MaxConns", &l.maxConns, 4096, 1, math.MaxInt),
		setting("MemoryBudget (4 times MaxMessage or more)", &l.memory, max(256<<20, 8*int64(l.maxMessage)), 4*int64(l.maxMessage), 1<<56),
		setting("HandshakeTimeout", &l.handshake, 10*time.Second, 1, math.MaxInt64),
		setting("IOTimeout", &l.io, 30*time.Second, 1, math.MaxInt64),
		telemetry.check(),
	)
	if s.Handler == nil {
		s.invalid = errors.New("xprt: the Server has no Handler")
	}
	s.inline, _ = s.Handler.(contain.Inliner)
	s.mu.Lock() // for Stats and Conns, which may be called before the server starts
	s.budget = budget.New(l.memory)
	s.life = lifecycle.New[*ServerConn](l.maxConns, ErrServerClosed)
	s.mu.Unlock()
	if s.invalid != nil {
		telemetry = Telemetry{}
	}
	observer := observe.New(observe.Settings(telemetry), observe.Source{Role: observe.Server, Snapshot: s.snapshot, ErrorType: errorType})
	s.mu.Lock()
	s.observer = observer
	s.mu.Unlock()
}

// maxLanes is the most parts into which a listener's pool of small buffers is split,
// so that connections on different cores seldom share a lock.
const maxLanes = 8

// Serve accepts connections on l, and closes l before it returns. After
// Shutdown or Close it returns [ErrServerClosed]. It may serve several
// listeners at once.
func (s *Server) Serve(l verbs.Listener) error {
	defer l.Close()
	s.once.Do(s.init)
	if s.invalid != nil {
		return s.invalid
	}
	pool := bufpool.New(l.Info().Provider, s.limits.memory/2)
	lanes, turn := pool.Split(min(runtime.GOMAXPROCS(0), maxLanes)), 0
	s.mu.Lock()
	s.pools = append(s.pools, pool)
	s.mu.Unlock()

	served := make(chan struct{})
	defer close(served)
	go s.logWarnings(l.Info().Warnings, served)
	return s.life.Serve(l, func() error {
		req, err := l.Accept(context.Background())
		if err != nil {
			return fmt.Errorf("xprt: accepting a connection: %w", err)
		}
		if err := s.life.Admit(); err != nil {
			s.refused(req.Info(), err)
			req.Reject()
			return nil
		}
		turn++
		go s.screen(req, lanes[turn%len(lanes)])
		return nil
	})
}

// logWarnings logs what keeps peers from a listener, until it is no longer served.
func (s *Server) logWarnings(warnings <-chan error, served <-chan struct{}) {
	for {
		select {
		case err := <-warnings:
			s.observer.Log(slog.LevelWarn, "cannot accept", slog.String("cause", err.Error()))
		case <-served:
			return
		}
	}
}

// screen asks Accept about a connection that has a place, and then serves or
// rejects it. Close does not wait for it until Accept has returned.
func (s *Server) screen(req verbs.ConnRequest, pool *bufpool.Pool) {
	var refusal error
	contain.Run(func() {
		if s.Accept != nil {
			refusal = s.Accept(req.Info())
		}
	}, func(fault error) {
		var detach func()
		err := cmp.Or(fault, refusal)
		if err == nil {
			detach, err = s.life.Attach()
		}
		if err != nil {
			s.refused(req.Info(), err)
			req.Reject()
			s.retire(nil)
			return
		}
		defer detach()
		s.serveConn(req, pool)
	})
}

func (s *Server) refused(peer verbs.Info, cause error) {
	s.mu.Lock()
	s.retired.N[observe.Refused]++
	s.mu.Unlock()
	s.observer.Log(slog.LevelWarn, "connection refused", slog.String("peer", peer.RemoteAddr.String()), slog.String("cause", cause.Error()))
}

// retire frees the place of a connection that has ended and has no calls left.
// c is nil if it was rejected.
func (s *Server) retire(c *ServerConn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c != nil {
		s.retired.Add(&c.counters)
		s.longCallConns.Add(-c.longCalls)
	}
	s.life.Release(c)
}

var errServerClosing = fmt.Errorf("the server is closing: %w", net.ErrClosed)

// Shutdown stops accepting connections and calls, and closes each connection
// once its calls have been answered. A call that comes later is not run; its
// client sees the connection end. If ctx ends first, Shutdown returns its
// error, and Close can end the rest.
func (s *Server) Shutdown(ctx context.Context) error {
	s.once.Do(s.init)
	for _, c := range s.life.Stop() {
		c.shutdown()
	}
	if !s.life.AwaitEmpty(ctx) {
		return contextError(ctx)
	}
	s.close(ctx)
	return nil
}

// Close ends all listeners and connections at once. It cancels the contexts of
// handlers that are running, but does not wait for them. A handler, Accept or
// [Response.Done] may call it. An inline handler or Done runs on a connection's
// reader, which Close waits for, so from there Close takes about two seconds.
func (s *Server) Close() error {
	s.close(context.Background())
	return nil
}

// close waits for the telemetry only until ctx ends.
func (s *Server) close(ctx context.Context) {
	s.once.Do(s.init)
	for _, c := range s.life.Stop() {
		c.qp.Disconnect(errServerClosing)
	}
	s.life.AwaitDetached()
	s.workers.Close()
	s.mu.Lock()
	pools := s.pools
	s.mu.Unlock()
	for _, pool := range pools {
		pool.Close()
	}
	s.observer.Close(ctx)
}

// Conns returns the connections that are open.
func (s *Server) Conns() []*ServerConn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life == nil {
		return nil
	}
	return slices.DeleteFunc(s.life.Conns(), func(c *ServerConn) bool { return c.qp.Err() != nil })
}

// Stats returns the server's counters. It works after Close too.
func (s *Server) Stats() Stats {
	s.mu.Lock()
	observer := s.observer
	s.mu.Unlock()
	return statsOf(s.snapshot(), observer)
}

func (s *Server) snapshot() *observe.Counters {
	var sum observe.Counters
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life == nil {
		return &sum
	}
	sum.Add(&s.retired)
	var unspent int64
	for _, c := range s.life.Conns() {
		unspent += c.addTo(&sum)
	}
	sum.N[observe.Memory] = uint64(max(s.budget.InUse()-unspent, 0))
	return &sum
}
