// Package rping is the verbs-level ping of librdmacm's rping and the kernel's
// krping, as client and server, with krping's choices of registration and its
// measurements.
//
// Every message is a Send of 16 bytes. It describes a buffer (address, key and
// size, big-endian), or is a go-ahead whose bytes mean nothing. The wire does
// not say which mode is in use, so both ends must be given the same.
package rping

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/histogram"
	"github.com/xprtrdma/xprtrdma/trace"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Mode is what a run does, by krping's name for it.
type Mode string

// The modes.
const (
	Ping         Mode = "ping" // the server Reads a text and Writes it back
	ReadLatency  Mode = "rlat" // the client Reads, one at a time
	WriteLatency Mode = "wlat" // the ends Write by turns, each watching its memory
	Bandwidth    Mode = "bw"   // the client keeps Depth Writes in flight
	FastReg      Mode = "fr"   // the client registers and invalidates, and sends nothing
)

// The limits of a Config.
const (
	MaxSize  = 16 << 20
	MaxDepth = 4096
)

// Config describes one end of a run. The zero value pings until cancelled.
type Config struct {
	Mode Mode // Ping if empty

	// Count is how many rounds a client makes; 0 means until its context ends.
	// A server runs until the client leaves, and in the modes where it sees
	// rounds, fails if there were fewer than Count.
	Count int

	// Size is the bytes in a transfer; 64 if zero. A server takes transfers up
	// to Size or 64 KiB, whichever is more.
	Size int

	// Fixed registers each buffer once, before connecting. Otherwise a buffer
	// is fast-registered each time that it is offered, and invalidated after.
	Fixed bool

	// ServerInvalidate makes the server's go-aheads Sends With Invalidate, and
	// makes the client insist on that.
	ServerInvalidate bool

	// ReadInvalidate makes the server use Read With Invalidate, in place of a
	// Read and a fenced LOCAL_INV.
	ReadInvalidate bool

	Depth  int  // requests in flight for Bandwidth and FastReg; 64 if zero
	Duplex bool // for Bandwidth: the server Writes too

	// Timeout bounds connecting, and each wait for the peer; none if zero.
	Timeout time.Duration

	// These hooks may be nil. They run on the goroutine of Dial or Serve.
	Connected func(verbs.Info)
	Pinged    func(text []byte, took time.Duration) // text is from the peer, and valid only during the call

	// Trace, if set, says where the work requests are traced to.
	Trace *trace.Config
}

// A Result is what one end did, also if it failed.
type Result struct {
	Info    verbs.Info
	Rounds  uint64
	Bytes   uint64 // read and written by the rounds
	Elapsed time.Duration
	Latency histogram.Histogram // of a round; empty where rounds overlap

	Posted      [verbs.OpLocalInv + 1]uint64 // send requests, by opcode
	RemoteInv   uint64                       // this end's keys that the peer invalidated
	Completions uint64
	MaxInFlight int // signalled requests
}

// Check says whether the settings fit together.
func (c *Config) Check() error {
	mode := cmp.Or(c.Mode, Ping)
	switch {
	case modes[mode].client == nil:
		return fmt.Errorf("there is no mode %q", c.Mode)
	case c.Count < 0 || c.Size < 0 || c.Size > MaxSize || c.Depth < 0 || c.Depth > MaxDepth:
		return fmt.Errorf("the count, size or depth is out of range; the limits are %d bytes and a depth of %d", MaxSize, MaxDepth)
	case c.Fixed && (c.ServerInvalidate || c.ReadInvalidate || mode == FastReg):
		return errors.New("a fixed MR cannot be invalidated")
	case mode != Ping && (c.ServerInvalidate || c.ReadInvalidate):
		return fmt.Errorf("mode %s has no server invalidate or read with invalidate; they are for ping", mode)
	case mode != Bandwidth && c.Duplex:
		return fmt.Errorf("mode %s has no duplex; it is for bw", mode)
	}
	return nil
}

var modes = map[Mode]struct{ client, server func(*session) error }{
	Ping:         {(*session).ping, (*session).answerPings},
	ReadLatency:  {(*session).readLatency, (*session).serveTarget},
	WriteLatency: {(*session).writeLatency, (*session).writeLatency},
	Bandwidth:    {(*session).bandwidth, (*session).serveTarget},
	FastReg:      {(*session).fastReg, (*session).awaitEnd},
}

// Dial runs a client against addr. Once it is connected, the end of ctx stops
// it without an error. The Result is nil only if it never connected.
func Dial(ctx context.Context, p verbs.Provider, addr string, cfg Config) (*Result, error) {
	return run(ctx, cfg, false, func(ctx context.Context, qc verbs.QPConfig, connect connector) error {
		return verbs.Dial(ctx, p, addr, qc, connect)
	})
}

// Serve runs a server on the connection that req asks for, until the client
// leaves. It returns as Dial does.
func Serve(ctx context.Context, req verbs.ConnRequest, cfg Config) (*Result, error) {
	if err := cfg.Check(); err != nil {
		req.Reject()
		return nil, err
	}
	return run(ctx, cfg, true, func(ctx context.Context, qc verbs.QPConfig, connect connector) error {
		qp, err := req.Open(qc)
		if err != nil {
			return err
		}
		return connect(ctx, qp)
	})
}

// A connector makes a session of a queue pair, or closes it.
type connector = func(context.Context, verbs.QP) error

func run(ctx context.Context, cfg Config, server bool, open func(context.Context, verbs.QPConfig, connector) error) (*Result, error) {
	if err := cfg.Check(); err != nil {
		return nil, err
	}
	cfg.Mode, cfg.Size, cfg.Depth = cmp.Or(cfg.Mode, Ping), cmp.Or(cfg.Size, 64), cmp.Or(cfg.Depth, 64)
	body := modes[cfg.Mode].client
	if server {
		cfg.Size, body = max(cfg.Size, 64<<10), modes[cfg.Mode].server
	}
	var s *session
	opening, cancel := context.WithTimeout(ctx, cmp.Or(cfg.Timeout, math.MaxInt64))
	defer cancel()
	err := open(opening, verbs.QPConfig{SendDepth: cfg.Depth + spareSends, RecvDepth: 2}, func(opening context.Context, qp verbs.QP) error {
		s = &session{ctx: ctx, cfg: cfg, server: server, qp: qp}
		err := s.connect(opening)
		if err != nil {
			s.close()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	defer s.close()
	if cfg.Connected != nil {
		cfg.Connected(s.Info)
	}

	start := time.Now()
	err = body(s)
	s.Elapsed = time.Since(start)
	switch {
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		err = nil
	case !server || !errors.Is(err, verbs.ErrDisconnected):
	case (cfg.Mode == Ping || cfg.Mode == WriteLatency) && s.Rounds < uint64(cfg.Count):
		err = fmt.Errorf("after %d of %d rounds: %w", s.Rounds, cfg.Count, err)
	default:
		err = nil
	}
	s.Info = s.qp.Info()
	return &s.Result, err
}
