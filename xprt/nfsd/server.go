package nfsd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric"

	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/drc"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

// Config holds a server's settings. A zero field means its default.
type Config struct {
	// Allow has the networks whose clients are served. The default is loopback
	// alone. Without Kerberos, any program on such a client can claim to be any user.
	Allow []netip.Prefix

	// Kerberos, if set, has the server's keys, as a krb5.Acceptor does. Files are then
	// served only to callers who use it, with Security or a stronger service. That
	// defaults to gss.None, and so allows krb5, krb5i and krb5p.
	Kerberos gss.Acceptor
	Security gss.Service

	// UserOf returns the user that a principal acts as, or nil for nobody. Its answer
	// is kept for a minute, and its error denies the call. By default a user of the
	// server's realm has the account of that name, as package os/user finds it.
	UserOf func(gss.Caller) (*User, error)

	// ReadOnly refuses every change.
	ReadOnly bool

	// NoRootSquash lets a client's root be root. By default user and group 0 become
	// nobody, 65534, as does a caller with no credential.
	NoRootSquash bool

	// Lease is how long a silent client of version 4.1 is sure to keep its opens and
	// locks. After that it keeps them for an hour, unless another client needs them.
	// It is also the grace time after a restart, which ends as soon as every client has
	// reclaimed what it had, and lasts up to twice as long while one is still at it. The
	// default is 90 s, and the least 1 s.
	Lease time.Duration

	// MaxClients bounds the clients of version 4.1. More are told to wait. Each
	// may have 8 sessions. The default is 1024.
	MaxClients int

	// MaxOpens bounds the open files of all clients, and MaxLocks their lock owners
	// and, separately, their locked ranges. One client may have a quarter of each,
	// and beyond that gets ENOSPC. The defaults are 262,144 and 65,536.
	MaxOpens, MaxLocks int

	// Telemetry's Logger gets the backend's failures and the callers that were
	// refused, and its MeterProvider the counts of operations and of state.
	// ListenAndServe gives all of it to the servers that it starts. In a call that is
	// traced, each operation of a COMPOUND has a span of its own, from its TracerProvider.
	Telemetry xprt.Telemetry
}

const (
	maxIO     = 1 << 20   // the longest READ or WRITE, which is the most that Linux uses
	maxList   = 256 << 10 // the most bytes of directory entries in a reply
	maxName   = 255
	nobody    = 65534
	fsID      = 1 // A server has one file system.
	maxLinks  = 65000
	handleTag = 1 // A handle on the wire is this version of its format, and then the backend's.
)

// A Server is an [xprt.InlineHandler] for NFS and MOUNT, so one value serves an
// [xprt.Server] on RDMA and a stream.Server on TCP.
type Server struct {
	cfg     Config
	backend Backend
	info    Info
	log     *logqueue.Queue
	spans   *observe.Files

	front xprt.Handler // the reply cache, inside RPCSEC_GSS if there is Kerberos
	users users

	replies  *drc.Cache // in front of version 3
	state    *state     // of version 4.1
	verifier atomic.Uint64
	failures [1024]atomic.Uint64 // by the hash of a handle
	syncers  syncers
	counts   counts
	metrics  metric.Registration // may be nil

	// handles spares a call the allocation of a Handle that was used lately. A new one
	// takes the place of any that has its hash.
	handles    [1 << 14]atomic.Pointer[Handle]
	handleSeed maphash.Seed
}

// New returns a server of the backend's files. cfg may be nil.
func New(backend Backend, cfg *Config) (*Server, error) {
	if backend == nil {
		return nil, errors.New("nfsd: the backend is nil")
	}
	s := &Server{backend: backend, info: backend.Info(), handleSeed: maphash.MakeSeed()}
	if cfg != nil {
		s.cfg = *cfg
	}
	if err := s.cfg.complete(); err != nil {
		return nil, fmt.Errorf("nfsd: %w", err)
	}
	if err := checkHandle(s.info.Root); err != nil {
		return nil, fmt.Errorf("nfsd: Info.Root: %w", err)
	}
	if !s.info.ChecksCallers {
		s.backend = guard{s.backend}
	}
	if s.cfg.ReadOnly = s.cfg.ReadOnly || s.info.ReadOnly; s.cfg.ReadOnly {
		s.backend = readOnly{s.backend}
	}
	s.log = logqueue.New(s.cfg.Telemetry.Logger)
	s.verifier.Store(rand.Uint64())
	s.syncers.files = make(map[Handle]*sharedSyncer)
	var err error
	if s.state, err = newState(&s.cfg, s.info.StateDir, s.log); err != nil {
		return nil, fmt.Errorf("nfsd: %w", err)
	}
	s.replies = drc.New(xprt.HandlerFunc(s.serve), &drc.Config{
		Filter: changes3,
		// A WRITE that is cut off can simply run again.
		Lingers:       func(req *xprt.Request) bool { return rpcmsg.MethodOf(req.Msg).Procedure != proto.ProcWrite },
		MeterProvider: s.cfg.Telemetry.MeterProvider,
	})
	s.front = s.replies
	if s.cfg.Kerberos != nil {
		s.front = &gss.Server{Acceptor: s.cfg.Kerberos, Handler: s.replies, Plain: s.replies, Logger: s.cfg.Telemetry.Logger}
	}
	s.spans = observe.NewFiles(observe.Settings(s.cfg.Telemetry), false)
	s.publish()
	return s, nil
}

func (c *Config) complete() error {
	switch {
	case c.Lease != 0 && (c.Lease < time.Second || c.Lease > time.Hour):
		return fmt.Errorf("a Lease of %v is not between 1s and 1h", c.Lease)
	case min(c.MaxClients, c.MaxOpens, c.MaxLocks) < 0:
		return errors.New("MaxClients, MaxOpens and MaxLocks must be positive, or 0 for the default")
	case slices.ContainsFunc(c.Allow, func(p netip.Prefix) bool { return !p.IsValid() }):
		return errors.New("a network in Allow is not valid")
	case c.Security > gss.Privacy, c.Security != 0 && c.Kerberos == nil:
		return fmt.Errorf("a Security of %v needs Kerberos, and must be one of package gss's services", c.Security)
	}
	c.Security = cmp.Or(c.Security, gss.None)
	if c.UserOf == nil {
		c.UserOf = systemUser
	}
	c.Allow = slices.Clone(c.Allow)
	if len(c.Allow) == 0 {
		c.Allow = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}
	}
	c.Lease = cmp.Or(c.Lease, 90*time.Second)
	c.MaxClients = cmp.Or(c.MaxClients, 1024)
	c.MaxOpens = cmp.Or(c.MaxOpens, 1<<18)
	c.MaxLocks = cmp.Or(c.MaxLocks, 1<<16)
	return nil
}

// Close lets go of the files that clients have open. Call it after the servers
// that use s have stopped, and before closing the backend. Clients can reclaim
// their locks from the next server with that [Info.StateDir].
func (s *Server) Close() error {
	s.state.close()
	if front, ok := s.front.(*gss.Server); ok {
		_ = front.Close() // It has no error to give.
	}
	s.log.Flush()
	s.spans.Close()
	if s.metrics != nil {
		return s.metrics.Unregister()
	}
	return nil
}

// Inline implements [xprt.InlineHandler].
func (s *Server) Inline(_, _, procedure uint32) bool {
	// Finding a principal's user may block.
	return s.info.NeverBlocks && s.cfg.Kerberos == nil || procedure == proto.ProcNull
}

// ServeRPC implements [xprt.Handler].
func (s *Server) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	s.front.ServeRPC(ctx, req, resp)
}

var calls = sync.Pool{New: func() any { return new(call) }}

// serve answers a call that the reply cache has let through.
func (s *Server) serve(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	var header rpcmsg.Call
	n, err := header.Parse(req.Msg)
	if err != nil {
		refusal := header.Refusal(err)
		resp.Msg = refusal.Append(resp.Msg[:0])
		return
	}
	c := calls.Get().(*call)
	c.callState = callState{s: s, ctx: ctx, req: req, resp: resp, chunks: req.Payloads}
	c.in = proto.Decoder{Msg: req.Msg, Off: n}
	c.out.Msg = rpcmsg.AppendAccepted(resp.Msg[:0], header.XID, rpcmsg.Success)
	if refusal := c.dispatch(&header); refusal.Denied || refusal.Stat != rpcmsg.Success {
		refusal.XID = header.XID
		c.out.Msg = refusal.Append(c.out.Msg[:0])
	}
	resp.Msg = c.out.Msg
	c.callState = callState{}
	calls.Put(c)
}

// dispatch runs a call's procedure, or returns why not.
func (c *call) dispatch(header *rpcmsg.Call) rpcmsg.Reply {
	var procedures []procedure
	switch m := header.Method; {
	case m.Program == proto.ProgramNFS && m.Version == 3:
		procedures = procedures3[:]
	case m.Program == proto.ProgramNFS && m.Version == 4:
		procedures = procedures4[:]
	case m.Program == proto.ProgramNFS:
		return rpcmsg.Reply{Stat: rpcmsg.ProgMismatch, Low: 3, High: 4}
	case m.Program == proto.ProgramMount && m.Version == 3:
		procedures = proceduresMount[:]
	case m.Program == proto.ProgramMount:
		return rpcmsg.Reply{Stat: rpcmsg.ProgMismatch, Low: 3, High: 3}
	default:
		return rpcmsg.Reply{Stat: rpcmsg.ProgUnavail}
	}
	switch {
	case header.Procedure >= uint32(len(procedures)):
		return rpcmsg.Reply{Stat: rpcmsg.ProcUnavail}
	case header.Procedure == proto.ProcNull:
		return rpcmsg.Reply{}
	}
	if authStat := c.authenticate(header); authStat != 0 {
		return rpcmsg.Reply{Denied: true, Stat: rpcmsg.AuthError, AuthStat: authStat}
	}
	if header.Program == proto.ProgramNFS && header.Version == 3 {
		c.s.counts.procedures[header.Procedure].Add(1)
	}
	procedures[header.Procedure](c)
	if c.in.Err != nil {
		return rpcmsg.Reply{Stat: rpcmsg.GarbageArgs}
	}
	return rpcmsg.Reply{}
}

// A procedure decodes its arguments, and if [call.decoded] allows, appends its result.
type procedure func(*call)

// authenticate sets c.caller, or returns an auth_stat.
func (c *call) authenticate(header *rpcmsg.Call) (authStat uint32) {
	if !c.s.allows(c.req.RemoteAddr.Addr()) {
		c.s.log.Log(slog.LevelWarn, "a client is outside the allowed networks", slog.String("peer", c.req.RemoteAddr.String()))
		return rpcmsg.AuthTooWeak
	}
	c.caller = Caller{UID: nobody, GID: nobody, Groups: c.caller.Groups[:0], Addr: c.req.RemoteAddr}
	if c.s.cfg.Kerberos != nil {
		return c.authenticateKerberos(header)
	}
	switch header.Cred.Flavor {
	case rpcmsg.AuthNone:
	case rpcmsg.AuthSys:
		if c.cred.UnmarshalBinary(header.Cred.Body) != nil {
			return rpcmsg.AuthBadCred
		}
		c.setUser(c.cred.UID, c.cred.GID, c.cred.GIDs)
	default:
		return rpcmsg.AuthBadCred
	}
	return 0
}

func (c *call) setUser(uid, gid uint32, groups []uint32) {
	c.caller.UID, c.caller.GID = c.s.squash(uid), c.s.squash(gid)
	for _, group := range groups {
		c.caller.Groups = append(c.caller.Groups, c.s.squash(group))
	}
}

// noID is the ID that, to the kernel, means to leave one as it is.
const noID = 1<<32 - 1

func (s *Server) squash(id uint32) uint32 {
	if id == noID || id == 0 && !s.cfg.NoRootSquash {
		return nobody
	}
	return id
}

// allows reports whether a client is served. One with no address is in this process,
// or came by a Unix socket.
func (s *Server) allows(addr netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	for _, network := range s.cfg.Allow {
		if network.Contains(addr) {
			return true
		}
	}
	return !addr.IsValid()
}

// handle returns the backend's handle in one from the wire, or "" if that is malformed.
func (s *Server) handle(wire []byte) Handle {
	if len(wire) < 2 || len(wire) > 1+MaxHandle || wire[0] != handleTag {
		return ""
	}
	slot := &s.handles[maphash.Bytes(s.handleSeed, wire)%uint64(len(s.handles))]
	if h := slot.Load(); h != nil && string(*h) == string(wire[1:]) {
		return *h
	}
	h := Handle(wire[1:])
	slot.Store(&h)
	return h
}

func checkHandle(h Handle) error {
	if h == "" || len(h) > MaxHandle {
		return fmt.Errorf("the backend gave a handle of %d bytes; it must have 1 to %d", len(h), MaxHandle)
	}
	return nil
}
