package xprt

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"time"

	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// Special values of [Config.Reconnects].
const (
	ReconnectNever   = -1
	ReconnectForever = math.MaxInt
)

// Config holds a client's settings. A zero field means its default.
type Config struct {
	// Credits is the most calls in flight on a connection, up to 4096. The
	// server may grant fewer. The default is 128.
	Credits int

	// InlineSize is the longest Send, header included, that this side makes
	// and takes: a multiple of 1024, up to 262144. A connection uses the smaller
	// of its two sides' sizes. The default is 8192, which holds a 4 KiB READ or WRITE.
	// Between two pure-Go ends, the default for calls is 32768, which spares a WRITE the
	// round trip of a Read chunk. A busy connection on pure-Go RoCE still moves a payload
	// that would take its Send past one packet in a chunk, which is faster there.
	InlineSize int

	// MaxMessage is the longest call or reply, payloads included, up to 1 GiB.
	// The default is 16 MiB and 64 KiB.
	MaxMessage int

	// MaxWaiting is the most calls that may wait for a credit or a connection
	// before [Client.Start] refuses more. Each takes about 500 bytes, and no
	// buffer. RoundTrip, whose callers wait themselves, is never refused. The
	// default is 262144.
	MaxWaiting int

	// Connections is how many connections share the calls. The default is 1. Up
	// to 8 more may be open: those that have been replaced because unanswered
	// calls held their credits, and that are finishing their other calls.
	Connections int

	// ConnectTimeout bounds each attempt to connect. The default is 30 s, but a
	// provider's own limit may be shorter, as iwarp's 10 s and roce's 6 s are. The first
	// attempt after a connection is lost gets at most 3 s, unless it is the only one.
	ConnectTimeout time.Duration

	// Reconnects is how many attempts to connect again may follow one another
	// with no reply in between, and how often one call may be sent again. Past
	// that the waiting calls fail, and the next call starts afresh. A call that
	// is sent again has the same XID and may run twice, unless the server has a
	// reply cache; see [Call.AtMostOnce]. If it then gets no reply it goes once
	// more, on RDMA by a new connection, after a wait that starts at 2 s, or
	// from [Call.ResendAfter], and doubles. The
	// default is 10. After the last send that this allows, the wait is at least a
	// minute, and then the call fails. With [ReconnectNever] no connection is
	// replaced, so one whose credits are all held by cancelled calls just ends.
	Reconnects int

	// MaxBackoff is the longest pause between attempts. The first attempt is
	// made at once; the pauses then double from a 256th of this, with jitter.
	// The default is 5 s.
	MaxBackoff time.Duration

	// KeepAlive is the interval at which a silent connection is probed. A dead
	// host is noticed within three intervals. So is a stopped process, but not on TCP, or on
	// iWARP if it serves no Reads, where its kernel answers for it. The default is 15 s; a negative
	// value turns probing off. On RoCE and InfiniBand, where nothing else shows
	// that a server has restarted, one that has calls and sends no reply is also
	// probed every second.
	KeepAlive time.Duration

	// CancelGrace is how long a cancelled call with chunks waits for its reply
	// on a NIC, where a late access by the server ends the connection. Software
	// providers need it only while cancelled calls have over 64 MiB that the
	// server may still read. The default is 100 ms; a negative value means none.
	CancelGrace time.Duration

	// NoRemoteInvalidation keeps the server from invalidating this side's keys.
	NoRemoteInvalidation bool

	// TLS makes [DialTCP] ask each connection for RPC with TLS (RFC 9289), and fail
	// without it. It is always version 1.3, and the server's name defaults to the host
	// that is dialled. [Dial] refuses it: on RDMA, TLS is the provider's, as in iwarp.Config.
	TLS *tls.Config

	// TLSProgram and TLSVersion name the program whose NULL procedure asks for TLS. The
	// default is NFS version 3. This module's servers and Linux's take any.
	TLSProgram, TLSVersion uint32

	// Backchannel serves the calls that the server makes to this client, such
	// as NFSv4.1 callbacks. They and their replies must fit inline. Without it
	// such calls get PROG_UNAVAIL. With it, the client connects again after a loss
	// even if it has no call to make, and goes on trying until it is closed.
	Backchannel Handler

	Telemetry Telemetry
}

const (
	defaultPort       = "20049"
	defaultInline     = 8192
	longCallInline    = 32768 // the default for calls, where the provider lends Receives
	linuxInline       = 4096  // the default of Linux's client and server
	defaultMaxMessage = 16<<20 + 64<<10
	defaultKeepAlive  = 15 * time.Second
	maxCredits        = 4096
	maxMaxMessage     = 1 << 30
)

// withDefaults returns the settings in force, or says which is out of range.
func (c *Config) withDefaults() (Config, error) {
	var cfg Config
	if c != nil {
		cfg = *c
	}
	cfg.TLSProgram, cfg.TLSVersion = cmp.Or(cfg.TLSProgram, nfsproto.ProgramNFS), cmp.Or(cfg.TLSVersion, 3)
	cfg.KeepAlive = cmp.Or(cfg.KeepAlive, defaultKeepAlive)
	cfg.CancelGrace = cmp.Or(cfg.CancelGrace, 100*time.Millisecond)
	return cfg, errors.Join(
		setting("Credits", &cfg.Credits, 128, 1, maxCredits),
		inlineSetting(&cfg.InlineSize),
		setting("MaxMessage", &cfg.MaxMessage, defaultMaxMessage, 1, maxMaxMessage),
		setting("MaxWaiting", &cfg.MaxWaiting, 1<<18, 1, math.MaxInt32),
		setting("Connections", &cfg.Connections, 1, 1, 1024),
		setting("ConnectTimeout", &cfg.ConnectTimeout, 30*time.Second, 1, math.MaxInt64),
		setting("Reconnects", &cfg.Reconnects, 10, ReconnectNever, ReconnectForever),
		setting("MaxBackoff", &cfg.MaxBackoff, 5*time.Second, 1, math.MaxInt64),
		cfg.Telemetry.check(),
	)
}

// setting gives *v its default if it is zero, and checks its range.
func setting[T ~int | ~int64](name string, v *T, def, lo, hi T) error {
	*v = cmp.Or(*v, def)
	switch {
	case *v < lo:
		return fmt.Errorf("xprt: %s is %v; it must be at least %v, or 0 for the default", name, *v, lo)
	case *v > hi:
		return fmt.Errorf("xprt: %s is %v; it must be at most %v", name, *v, hi)
	}
	return nil
}

func inlineSetting(size *int) error {
	if *size%rpcrdma.MinInline != 0 {
		return fmt.Errorf("xprt: InlineSize is %d; it must be a multiple of %d", *size, rpcrdma.MinInline)
	}
	return setting("InlineSize", size, defaultInline, rpcrdma.MinInline, rpcrdma.MaxInline)
}

// withPort adds the default port to an address that has none.
func withPort(addr string) string {
	if _, _, err := net.SplitHostPort(addr); err == nil {
		return addr
	}
	return net.JoinHostPort(strings.TrimSuffix(strings.TrimPrefix(addr, "["), "]"), defaultPort)
}
