package nfs

import (
	"context"
	"crypto/rand"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// What a session asks for. The server may give less.
const (
	// overhead is the room that a READ or WRITE needs besides its data: the RPC header,
	// the operations with their handles, and what Kerberos wraps around them.
	overhead = 1280

	// cachedReply holds the reply to an OPEN at the end of a long path. Linux's server
	// has a budget for these, so more would cost slots.
	cachedReply = 640

	// wrapRoom is what Linux's server sets aside of that for krb5p, and half of it for
	// krb5i, though they add far less.
	wrapRoom = 2 * rpcmsg.MaxAuth

	wantOps = 40
)

// v4 is NFS version 4.1 (RFC 8881) or 4.2 (RFC 7862), as one client ID.
type v4 struct {
	*caller
	minor uint32

	// cred is that of calls on files, and may change while the mount is made. The
	// client ID stays with the credential that it was made by.
	cred      atomic.Pointer[rpcmsg.Auth]
	ownerCred rpcmsg.Auth

	// name identifies the client to the server, and stays the same in each session.
	name string

	session atomic.Pointer[session]
	opens   opens
	lease   time.Duration
	sibling sibling

	// noAnonymous is set once the server has refused to read a file that is not open.
	noAnonymous atomic.Bool

	// needsPriming is set until the first large READ, if the server takes one of primingRead bytes.
	needsPriming atomic.Bool

	// active bounds the chores, which renew the lease, settle slots, close files and
	// replace the session. close ends it, and waits for them.
	active context.Context
	stop   context.CancelFunc
	chores group

	// client is the latest client ID. Only establish uses it, which never runs twice at once.
	client clientID

	mu       sync.Mutex
	recovery *recovery // the attempt that is under way, or nil
}

// A clientID is what the server knows a client's opens and locks by.
type clientID struct {
	verifier [8]byte // A new one tells the server to drop them.
	id       uint64
	server   string // the server's owner and scope

	// epoch counts the IDs that the server has confirmed. A state ID is good in only one.
	epoch uint64
}

// A session runs each call of a client once (RFC 8881, section 2.10).
type session struct {
	id     nfsproto.SessionID
	client clientID
	limits nfsproto.Channel
	routes []*route // those that lead to its server
	slots  slots

	// lost ends when the session is of no more use. Its cause is the Status that said so.
	lost   context.Context
	cancel context.CancelCauseFunc
}

func (s *session) lose(why Status) { s.cancel(why) }

// acquire waits for a free slot. It fails with BADSESSION if the session is lost first.
func (s *session) acquire(ctx context.Context, deadline time.Time) (slot, error) {
	sl, ok := s.slots.take(false)
	if ok {
		return sl, nil
	}
	expired := expiry(deadline)
	for {
		var err error
		select {
		case <-s.slots.freed:
			if sl, ok = s.slots.take(true); ok {
				return sl, nil
			}
			continue
		case <-s.lost.Done():
			err = statusBadSession
		case <-ctx.Done():
			err = ctx.Err()
		case <-expired:
			err = context.DeadlineExceeded
		}
		s.slots.giveUp()
		return sl, err
	}
}

// A recovery is an attempt to replace a lost session. err is set before done is closed.
type recovery struct {
	done chan struct{}
	err  error
}

// newV4 makes the first session.
func newV4(ctx context.Context, caller *caller, minor uint32, cred rpcmsg.Auth) (*v4, error) {
	// The machine is only a help to whoever reads the server's list of clients.
	c := &v4{caller: caller, minor: minor, ownerCred: cred, name: fmt.Sprintf("xprtrdma %s %s", caller.Cred.Machine, rand.Text())}
	c.cred.Store(&cred)
	c.sibling.making = make(chan struct{}, 1)
	c.active, c.stop = context.WithCancel(caller.life)
	if err := c.establish(ctx, nil); err != nil {
		c.stop()
		c.chores.stop()
		return nil, err
	}
	return c, nil
}

// current returns a session that is not known to be lost, and waits for one if need be.
func (c *v4) current(ctx context.Context, deadline time.Time) (*session, error) {
	for {
		s := c.session.Load()
		if s.lost.Err() == nil {
			return s, nil
		}
		attempt := c.recover(s)
		if err := c.wait(ctx, attempt.done, deadline); err != nil {
			return nil, err
		}
		if attempt.err != nil {
			return nil, attempt.err
		}
	}
}

// recover starts to replace a lost session, unless that is under way or done. The
// work has a goroutine of its own, so that no caller's cancellation cuts it short.
func (c *v4) recover(lost *session) *recovery {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.recovery != nil {
		return c.recovery
	}
	attempt := &recovery{done: make(chan struct{})}
	replace := func() {
		attempt.err = c.establish(c.active, lost)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.recovery = nil
		close(attempt.done)
	}
	switch {
	case c.session.Load() != lost:
		close(attempt.done)
	case c.active.Err() == nil && c.chores.spawn(replace):
		c.recovery = attempt
	default:
		attempt.err = fs.ErrClosed
		close(attempt.done)
	}
	return attempt
}

// establish makes a session in place of the lost one, if any, and puts it to use. If
// the server has forgotten the client too, it first claims back what that had open.
func (c *v4) establish(ctx context.Context, lost *session) error {
	for p := (pacer{deadline: c.deadline()}); ; {
		var why Status
		if lost != nil {
			why = statusOf(context.Cause(lost.lost))
		}
		switch {
		case c.client.epoch == 0, why == nfsproto.ErrExpired, why == nfsproto.ErrStaleClientID:
			copy(c.client.verifier[:], rand.Text())
		case why != nfsproto.ErrBadSession: // The server still has it.
			c.destroySession(ctx, lost)
		}
		s, err := c.newSession(ctx)
		if err == nil {
			if err = c.reclaim(ctx, s); err == nil {
				c.session.Store(s)
				return nil
			}
			s.lose(statusOf(err))
			lost = s
		}
		switch status := statusOf(err); {
		case status == nfsproto.ErrDelay, status == nfsproto.ErrRetryUncachedRep, status == nfsproto.ErrSeqFalseRetry, endsSession(status):
			err = c.backOff(ctx, &p, err)
		}
		if err != nil {
			return fmt.Errorf("making a session: %w", err)
		}
	}
}

// exchangeID asks a server for the client's ID (RFC 8881, section 18.35). It returns
// the route that it took, of those given, and whether the server knew the client.
func (c *v4) exchangeID(ctx context.Context, routes []*route) (client clientID, by *route, sequence uint32, known bool, err error) {
	r := c.newCompound(c.ownerCred)
	defer r.free()
	r.routes, r.sticky = routes, handle(c.name)
	r.putOp(nfsproto.OpExchangeID)
	r.args.Fixed(c.client.verifier[:])
	r.args.String(c.name)
	r.args.Words(nfsproto.ExchangeNonPNFS, nfsproto.ProtectNone, 0) // The 0 is an empty list of implementations.
	r.call.MaxReply += 4 * nfsproto.MaxOpaque                       // the server's owner, scope, and implementation's two names
	_ = c.exchange(ctx, r)                                          // The decoder keeps the error.
	r.skipResult(nfsproto.OpExchangeID)
	client = c.client
	client.id, sequence = r.res.Uint64(), r.res.Word()
	known = r.res.Word()&nfsproto.ExchangeConfirmed != 0
	r.res.Word() // no state protection
	client.server = fmt.Sprintf("%d %q %q", r.res.Uint64(), r.res.Opaque(nfsproto.MaxOpaque), r.res.Opaque(nfsproto.MaxOpaque))
	return client, r.route, sequence, known, r.err()
}

// newSession sends EXCHANGE_ID and CREATE_SESSION (RFC 8881, section 18.36).
func (c *v4) newSession(ctx context.Context) (*session, error) {
	const callbackProgram = 0x40000000
	client, home, sequence, known, err := c.exchangeID(ctx, c.routes)
	if err != nil {
		return nil, err
	}
	r := c.newCompound(c.ownerCred)
	defer r.free()
	r.routes = []*route{home}
	r.putOp(nfsproto.OpCreateSession)
	r.args.Uint64(client.id)
	r.args.Words(sequence, 0) // No flag is set, so there is no backchannel, which must be described all the same.
	cached := uint32(cachedReply)
	if c.Security >= gss.Integrity {
		cached += wrapRoom
	}
	r.args.Channel(nfsproto.Channel{
		MaxRequest: maxBlock + overhead, MaxResponse: primingRead + overhead, MaxCached: cached, MaxOps: wantOps, Slots: wantSlots,
	})
	r.args.Channel(nfsproto.Channel{MaxRequest: 4096, MaxResponse: 4096, MaxOps: 2, Slots: 1})
	r.args.Words(callbackProgram, 1, rpcmsg.AuthNone)
	_ = c.exchange(ctx, r) // The decoder keeps the error.
	r.skipResult(nfsproto.OpCreateSession)
	s := &session{id: r.res.SessionID(), routes: r.routes}
	r.res.Take(8) // the sequence number and the flags
	s.limits = r.res.Channel()
	if err := r.err(); err != nil {
		return nil, err
	}
	if l := s.limits; l.Slots == 0 || min(l.MaxRequest, l.MaxResponse) < 2*overhead {
		return nil, fmt.Errorf("the server offers too little: %d slots, for calls of %d bytes and replies of %d", l.Slots, l.MaxRequest, l.MaxResponse)
	}
	if !known || client != c.client || client.epoch == 0 {
		client.epoch++
	}
	c.client, s.client = client, client
	s.limits.MaxOps = min(s.limits.MaxOps, wantOps)
	s.slots.init(min(s.limits.Slots, wantSlots))
	s.lost, s.cancel = context.WithCancelCause(c.life)

	// Two addresses share a session only if they lead to one server (RFC 8881, section 2.10.5).
	for _, rt := range c.routes {
		if rt == home || !rt.isUp() {
			continue
		}
		if other, _, _, _, err := c.exchangeID(ctx, []*route{rt}); err == nil && other == client {
			s.routes = append(s.routes, rt)
		}
	}
	return s, nil
}

// bind ties a connection to the session, for a server that does not do so by itself
// (RFC 8881, section 18.34). The next call shows whether that has worked.
func (c *v4) bind(ctx context.Context, s *session, rt *route) {
	_ = c.manage(ctx, []*route{rt}, nfsproto.OpBindConnToSession, func(e *nfsproto.Encoder) {
		e.Fixed(s.id[:])
		e.Word(nfsproto.ChannelFore)
		e.Bool(false) // It asks for no change to RDMA.
	})
}

// keepLease renews the lease, three times in each lease time, until the mount
// ends. That also finds out about a restart of the server, in time to claim back
// what is open, and lets its grace time end once all its clients have come back.
func (c *v4) keepLease(lease time.Duration) {
	const usualLease = 90 * time.Second
	if c.lease = lease; lease == 0 {
		lease = usualLease
	}
	c.chores.spawn(func() {
		ticker := time.NewTicker(lease / 3)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				r := c.newSequence()
				c.send(c.active, r) // After a failure the next tick tries again.
				r.free()
			case <-c.active.Done():
				return
			}
		}
	})
}

// close closes the files, and destroys the session and the client ID. If that fails,
// the server drops them when the lease runs out.
func (c *v4) close(ctx context.Context) {
	c.sibling.close(ctx)
	c.closeAll(ctx)
	c.stop()
	c.chores.stop()

	s := c.session.Load()
	s.lose(statusBadSession)
	destroy := func(s *session) Status {
		c.destroySession(ctx, s)
		return c.manage(ctx, s.routes, nfsproto.OpDestroyClientID, func(e *nfsproto.Encoder) { e.Uint64(s.client.id) })
	}
	if destroy(s) == nfsproto.ErrClientIDBusy {
		// A cancelled OPEN has left a file open. A new verifier makes the server drop it.
		copy(c.client.verifier[:], rand.Text())
		if s, err := c.newSession(ctx); err == nil {
			_ = destroy(s)
		}
	}
}

func (c *v4) destroySession(ctx context.Context, s *session) {
	_ = c.manage(ctx, s.routes, nfsproto.OpDestroySession, func(e *nfsproto.Encoder) { e.Fixed(s.id[:]) })
}

// manage sends one operation outside the session, again while the server is busy
// with calls that were cancelled. It returns the last status, which is 0 if there was no reply.
func (c *v4) manage(ctx context.Context, routes []*route, op uint32, putArgs func(*nfsproto.Encoder)) Status {
	r := c.newCompound(c.ownerCred)
	defer r.free()
	r.routes = routes
	r.putOp(op)
	putArgs(&r.args)
	for c.exchange(ctx, r) == nil && r.status == nfsproto.ErrDelay {
		if c.backOff(ctx, &r.pacer, errAbandoned) != nil {
			break
		}
	}
	return r.status
}
