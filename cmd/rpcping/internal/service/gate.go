package service

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/address"
	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// A gate applies the allow-list to TCP listeners, and to the connections that
// are open when the list changes.
type gate struct {
	allow *AllowList
	log   *logqueue.Queue

	mu    sync.Mutex
	conns []*net.TCPConn // kept only if the list can change

	// These belong to evict.
	list      *[]netip.Prefix
	sweepTill time.Time
}

func newGate(allow *AllowList, log *logqueue.Queue) *gate {
	return &gate{allow: allow, log: log, list: allow.loaded.Load()}
}

// listen returns a TCP listener that closes the connections of other clients
// before anything reads from them or counts them against a limit.
func (g *gate) listen(ctx context.Context, addr string) (net.Listener, error) {
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	return gatedListener{l.(*net.TCPListener), g}, nil
}

type gatedListener struct {
	*net.TCPListener
	gate *gate
}

func (l gatedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptTCP()
		if err != nil {
			return nil, err
		}
		if l.gate.admit(conn) {
			return conn, nil
		}
		_ = conn.Close() // nothing was written
	}
}

func (g *gate) admit(conn *net.TCPConn) bool {
	peer := address.Of(conn.RemoteAddr())
	if err := g.allow.check(peer.Addr()); err != nil {
		g.log.Log(slog.LevelWarn, "connection refused", slog.String("peer", peer.String()), Cause(err))
		return false
	}
	if g.allow.File == "" {
		return true
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	// Forgetting the closed ones before the slice grows keeps it in proportion to the open ones.
	if len(g.conns) == cap(g.conns) {
		g.conns = slices.DeleteFunc(g.conns, isClosed)
		g.conns = slices.Grow(g.conns, len(g.conns))
	}
	g.conns = append(g.conns, conn)
	return true
}

func isClosed(conn *net.TCPConn) bool {
	raw, err := conn.SyscallConn()
	return err != nil || raw.Control(func(uintptr) {}) != nil
}

// evict disconnects the clients that a new list leaves out. It goes on looking
// for a while, because a connection that the old list let in may still be in
// its handshake, where rdma does not list it.
func (g *gate) evict(rdma *xprt.Server) {
	if list := g.allow.loaded.Load(); list != g.list {
		g.list, g.sweepTill = list, time.Now().Add(rdma.HandshakeTimeout+15*time.Second)
	}
	if time.Now().After(g.sweepTill) {
		return
	}
	g.mu.Lock()
	g.conns = slices.DeleteFunc(g.conns, isClosed)
	conns := slices.Clone(g.conns)
	g.mu.Unlock()

	evicted := 0
	drop := func(client netip.Addr, disconnect func() error) {
		if g.allow.check(client) != nil && disconnect() == nil {
			evicted++
		}
	}
	for _, c := range conns {
		drop(address.Of(c.RemoteAddr()).Addr(), c.Close)
	}
	for _, c := range rdma.Conns() {
		drop(c.Info().Verbs.RemoteAddr.Addr(), c.Close)
	}
	if evicted > 0 {
		g.log.Log(slog.LevelWarn, "clients that are no longer allowed were disconnected", slog.Int("connections", evicted))
	}
}
