package cli

import (
	"math"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/xprt"
)

const (
	// HeaderRoom is what a message limit allows on top of the longest payload.
	HeaderRoom     = 64 << 10
	DefaultMessage = testprog.MaxSize + HeaderRoom
)

// Limits are the flags that all servers share. Zero is the library's default.
type Limits struct {
	MaxMessage, maxSegments, MaxConns, Memory *int
	Handshake, IOTimeout, KeepAlive, Drain    *time.Duration
	noInvalidation                            *bool
}

// DeclareLimits adds those flags to fs.
func DeclareLimits(fs *Flags) Limits {
	return Limits{
		MaxMessage:     fs.Size("max-message", DefaultMessage, 1024, 1<<30, "the longest call or reply in `BYTES` (default 16 MiB + 64 KiB)"),
		maxSegments:    fs.Count("max-segments", 0, 1, 1<<16, "allow `N` chunk segments in a call (default 256)"),
		MaxConns:       fs.Count("max-conns", 0, 1, math.MaxInt32, "allow `N` connections (default 4096, or 1024 from TCP to RDMA)"),
		Memory:         fs.Size("memory", 0, 1024, math.MaxInt, "hold up to `BYTES` for calls with chunks or from TCP (default 256 MiB)"),
		Handshake:      fs.Duration("handshake-timeout", 0, time.Millisecond, "give a peer this `DURATION` to connect (default 10s)"),
		IOTimeout:      fs.Duration("io-timeout", 0, time.Millisecond, "give a peer this `DURATION` to serve a Read or take a Write (default 30s)"),
		KeepAlive:      fs.Duration("keepalive", 0, time.Millisecond, "probe a connection that is silent for this `DURATION` (default 15s)"),
		Drain:          fs.Duration("drain", 2*time.Second, 0, "at the end, give the calls in progress this `DURATION`"),
		noInvalidation: fs.Bool("no-remote-invalidation", false, "never reply by Send With Invalidate"),
	}
}

// Server returns a server with these limits and the common flags' settings, and no handler.
func (l Limits) Server(e *Env) (*xprt.Server, error) {
	if *l.Memory > 0 && *l.Memory/4 < *l.MaxMessage {
		return nil, Usagef("--memory must be at least 4 times --max-message, which is %s: a connection may hold a quarter", units.ExactSize(*l.MaxMessage))
	}
	s := e.Server(nil)
	s.MaxMessage, s.MaxSegments, s.MaxConns, s.MemoryBudget = *l.MaxMessage, *l.maxSegments, *l.MaxConns, int64(*l.Memory)
	s.HandshakeTimeout, s.IOTimeout, s.KeepAlive = *l.Handshake, *l.IOTimeout, *l.KeepAlive
	s.NoRemoteInvalidation = *l.noInvalidation
	return s, nil
}
