package nfsd

import (
	"crypto/rand"
	"encoding/binary"
	"hash/maphash"
	"slices"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// The bounds on sessions. The replies that they keep take at most maxAllSlots times
// MaxCached, 256 MiB, and 4 KiB more for each session. Most take a twentieth of that.
const (
	maxSessions = 8 // of a client
	maxAllSlots = 1 << 16
)

var (
	// maxChannel is the most that a session gets.
	maxChannel = proto.Channel{MaxRequest: maxIO + 16<<10, MaxResponse: maxIO + 16<<10, MaxCached: 4 << 10, MaxOps: 128, Slots: 128}

	// minChannel is what a SEQUENCE alone needs.
	minChannel = proto.Channel{MaxRequest: rpcmsg.MinCallLen + 48, MaxResponse: rpcmsg.MinReplyLen + 56, MaxOps: 1, Slots: 1}
)

// A session runs each call once (RFC 8881, section 2.10). It has no backchannel, and
// any connection may carry it.
type session struct {
	id     proto.SessionID
	client *client
	fore   proto.Channel
	slots  []slot
}

// A slot has the latest of a series of calls. While that runs, the slot is its own,
// and otherwise the state's lock guards it.
type slot struct {
	seq     uint32
	used    bool
	running bool
	sum     uint64 // tells the call from another that has its sequence number

	reply    []byte // empty if it was not kept
	payloads []xprt.Payload
}

func (c *call) principal() principal { return principal{c.caller.UID, c.caller.Principal} }

// exchangeID is EXCHANGE_ID (RFC 8881, section 18.35).
func (c *call) exchangeID() status {
	const known = proto.ExchangeMovedRefer | proto.ExchangeMovedMigr | proto.ExchangeBindPrincipal |
		proto.ExchangeNonPNFS | proto.ExchangePNFSMDS | proto.ExchangePNFSDS | proto.ExchangeUpdateConfirmed
	verifier, owner, flags := c.in.Uint64(), c.in.String(proto.MaxOpaque), c.in.Word()
	switch c.enum(proto.ProtectSSV) {
	case proto.ProtectMachine:
		return proto.ErrInval // Linux then asks again, without protection.
	case proto.ProtectSSV:
		return proto.ErrEncrAlgUnsupp
	}
	if c.enum(1) == 1 { // the client's implementation
		c.in.Opaque(proto.MaxOpaque)
		c.in.Opaque(proto.MaxOpaque)
		c.in.Time4()
	}
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case flags&^known != 0:
		return proto.ErrInval
	}

	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	cl, st := s.identify(owner, verifier, c.principal(), flags&proto.ExchangeUpdateConfirmed != 0)
	if st != ok {
		return st
	}
	flags = proto.ExchangeNonPNFS
	if cl.confirmed {
		flags |= proto.ExchangeConfirmed
	}
	c.out.Uint64(cl.id)
	c.out.Words(cl.createSeq+1, flags, proto.ProtectNone)
	c.out.Uint64(0)               // the minor part of the server's owner
	c.out.String(s.roster.server) // its major part
	c.out.String(s.roster.server) // the scope
	c.out.Word(0)                 // The implementation is not named.
	return ok
}

// identify finds or makes a client's record, by the cases of RFC 8881, section 18.35.4.
func (s *state) identify(owner string, verifier uint64, who principal, update bool) (*client, status) {
	old := s.confirmed[owner]
	switch {
	case old == nil && update:
		return nil, proto.ErrNoEnt
	case old == nil:
	case old.principal == who && old.verifier == verifier:
		return old, ok
	case update && old.principal == who:
		return nil, proto.ErrNotSame
	case update:
		return nil, proto.ErrPerm
	case old.principal == who:
		// The client has restarted. Its old record stays until the new one is confirmed.
	case old.sessions+len(old.holdings) > 0 && !s.silentFor(old, s.cfg.Lease):
		return nil, proto.ErrClientIDInUse
	default:
		s.evict(old)
	}
	if earlier := s.unconfirmed[owner]; earlier != nil {
		s.drop(earlier)
	}
	var id [8]byte
	rand.Read(id[:])
	cl := &client{
		id:        binary.BigEndian.Uint64(id[:]),
		owner:     owner,
		verifier:  verifier,
		principal: who,
		key:       rosterKeyOf(owner, who),
		renewed:   time.Now(),
		holdings:  make(map[[12]byte]*holding),
	}
	if !s.add(cl) {
		return nil, proto.ErrDelay
	}
	return cl, ok
}

// skipCallback steps over the program and the credentials for callbacks.
func (c *call) skipCallback() {
	c.in.Word()
	for n := c.in.Word(); n > 0 && c.in.Err == nil; n-- {
		switch c.in.Word() {
		case rpcmsg.AuthNone:
		case rpcmsg.AuthSys:
			c.in.Word()
			c.in.Opaque(maxName)
			c.in.Take(8)
			c.in.Take(4 * int64(c.in.Word()))
		case rpcmsg.AuthGSS:
			c.in.Word()
			c.in.Opaque(proto.MaxOpaque)
			c.in.Opaque(proto.MaxOpaque)
		default:
			c.in.Fail(errBadEnum)
		}
	}
}

func (c *call) backchannelCtl() status {
	if c.skipCallback(); !c.decoded() {
		return proto.ErrBadXDR
	}
	return ok
}

func tooSmall(ch proto.Channel) bool {
	return ch.MaxRequest < minChannel.MaxRequest || ch.MaxResponse < minChannel.MaxResponse
}

// createSession is CREATE_SESSION (RFC 8881, section 18.36).
func (c *call) createSession() status {
	id, seq, flags, fore, back := c.in.Uint64(), c.in.Word(), c.in.Word(), c.in.Channel(), c.in.Channel()
	if c.skipCallback(); !c.decoded() {
		return proto.ErrBadXDR
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	cl := s.clients[id]
	switch {
	case cl == nil, !cl.confirmed && s.silentFor(cl, s.cfg.Lease):
		return proto.ErrStaleClientID
	case !cl.confirmed && cl.principal != c.principal():
		return proto.ErrClientIDInUse
	case seq == cl.createSeq && cl.confirmed:
		c.out.Fixed(cl.createResult)
		return ok
	case seq != cl.createSeq+1:
		return proto.ErrSeqMisordered
	case flags&^(proto.SessionPersist|proto.SessionBackChan|proto.SessionRDMA) != 0:
		return proto.ErrInval
	case tooSmall(fore), tooSmall(back), fore.MaxOps < minChannel.MaxOps, fore.Slots < minChannel.Slots:
		return proto.ErrTooSmall
	case cl.sessions >= maxSessions:
		return proto.ErrNoSpace
	}
	if !cl.confirmed {
		if old := s.confirmed[cl.owner]; old != nil {
			// A WRITE from before the client's restart must not land once another has its lock.
			if ownCall := c.session != nil && c.session.client == old; old.running > 1 || old.running == 1 && !ownCall {
				return proto.ErrDelay
			}
			s.evict(old)
		}
		delete(s.unconfirmed, cl.owner)
		s.confirmed[cl.owner], cl.confirmed = cl, true
	}

	// As the slots run out, each new session gets fewer.
	share := uint32(max((maxAllSlots-s.slots)/64, 1))
	session := &session{client: cl, fore: proto.Channel{
		MaxRequest:  min(fore.MaxRequest, maxChannel.MaxRequest),
		MaxResponse: min(fore.MaxResponse, maxChannel.MaxResponse),
		MaxCached:   min(fore.MaxCached, maxChannel.MaxCached),
		MaxOps:      min(fore.MaxOps, maxChannel.MaxOps),
		Slots:       min(fore.Slots, maxChannel.Slots, share),
	}}
	session.slots = make([]slot, session.fore.Slots)
	rand.Read(session.id[:])
	s.sessions[session.id] = session
	s.slots += len(session.slots)
	cl.sessions++

	start := len(c.out.Msg)
	c.out.Fixed(session.id[:])
	c.out.Words(seq, flags&proto.SessionRDMA)
	c.out.Channel(session.fore)
	c.out.Channel(back)
	cl.createSeq, cl.createResult, cl.renewed = seq, slices.Clone(c.out.Msg[start:]), time.Now()
	return ok
}

func (s *state) dropSession(session *session) {
	delete(s.sessions, session.id)
	s.slots -= len(session.slots)
	session.client.sessions--
}

func (c *call) destroySession() status {
	id := c.in.SessionID()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	session := s.sessions[id]
	switch {
	case session == nil:
		return proto.ErrBadSession
	case session == c.session && c.index+1 < c.count:
		return proto.ErrNotOnlyOp
	}
	// A client that gives up a session counts on none of its calls running afterwards.
	for i := range session.slots {
		if slot := &session.slots[i]; slot.running && slot != c.slot {
			return proto.ErrDelay
		}
	}
	s.dropSession(session)
	return ok
}

func (c *call) destroyClientID() status {
	id := c.in.Uint64()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	s := c.s.state
	defer s.saveRoster() // Otherwise the next start would wait for this client.
	s.mu.Lock()
	defer s.unlock()
	cl := s.clients[id]
	switch {
	case cl == nil:
		return proto.ErrStaleClientID
	case cl.sessions+len(cl.holdings) > 0:
		return proto.ErrClientIDBusy
	}
	s.evict(cl)
	return ok
}

func (c *call) bindConn() status {
	id, direction, rdma := c.in.SessionID(), c.in.Word(), c.in.Bool()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	switch {
	case s.sessions[id] == nil:
		return proto.ErrBadSession
	case direction != proto.ChannelFore && direction != proto.ChannelForeOrBoth:
		return proto.ErrInval
	}
	c.out.Fixed(id[:])
	c.out.Word(proto.ChannelFore)
	c.out.Bool(rdma)
	return ok
}

func (c *call) reclaimComplete() status {
	oneFS := c.in.Bool()
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case oneFS && c.current.handle == "":
		return proto.ErrNoFileHandle
	case oneFS:
		return ok // That is for file systems that have moved.
	}
	s, cl := c.s.state, c.session.client
	s.mu.Lock()
	defer s.unlock()
	if cl.reclaimed {
		return proto.ErrCompleteAlready
	}
	cl.reclaimed = true
	s.inGrace() // If that is over, it is too late to stay on the roster.
	delete(s.awaited, cl.key)
	return ok
}

// fits says whether the session takes a reply of that size.
func (s *session) fits(size int, cacheThis bool) status {
	switch {
	case size > int(s.fore.MaxResponse):
		return proto.ErrRepTooBig
	case size > int(s.fore.MaxCached) && cacheThis:
		return proto.ErrRepTooBigToCache
	}
	return ok
}

// sequence is SEQUENCE (RFC 8881, section 18.46).
func (c *call) sequence() status {
	id, seq, index := c.in.SessionID(), c.in.Word(), c.in.Word()
	c.in.Word() // the highest slot in use
	cacheThis := c.in.Bool()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	// A repeat may have its payload in a chunk where the first had it inline, so the sum
	// takes in no more than the shortest PUTFH and the start of a WRITE.
	start := c.in.Msg[c.in.Off:]
	sum := maphash.Bytes(c.s.handleSeed, start[:min(len(start), 20)]) + uint64(c.count)<<32 + uint64(c.caller.UID)
	if !c.weak { // A kept reply is only for the principal that got it, and never in the open.
		sum += maphash.String(c.s.handleSeed, c.caller.Principal)
	}

	s := c.s.state
	s.mu.Lock()
	defer s.mu.Unlock()
	session := s.sessions[id]
	switch {
	case session == nil:
		return proto.ErrBadSession
	case index >= session.fore.Slots:
		return proto.ErrBadSlot
	case c.count > session.fore.MaxOps:
		return proto.ErrTooManyOps
	case wholeLen(c.req.Msg, c.req.Payloads) > int(session.fore.MaxRequest):
		return proto.ErrReqTooBig
	}
	const result = 36
	if st := session.fits(c.sizeWith(result), cacheThis); st != ok {
		return st
	}
	slot := &session.slots[index]
	repeat := slot.used && seq == slot.seq
	switch {
	case repeat && slot.running:
		return proto.ErrDelay
	case repeat && sum != slot.sum:
		return proto.ErrSeqFalseRetry
	case repeat && len(slot.reply) > 0:
		c.replay(slot)
		return ok
	case repeat:
		c.uncached = true
	case seq != slot.seq+1, slot.running:
		return proto.ErrSeqMisordered
	default:
		slot.seq, slot.sum, slot.used, slot.running = seq, sum, true, true
		slot.reply, slot.payloads = slot.reply[:0], nil
		c.session, c.slot, c.cacheThis = session, slot, cacheThis
		session.client.running++
	}
	c.out.Fixed(id[:])
	c.out.Words(seq, index, session.fore.Slots-1, session.fore.Slots-1, 0)
	return ok
}

// replay makes the slot's reply this call's, but for the XID.
func (c *call) replay(slot *slot) {
	c.out.Msg = append(c.out.Msg[:4], slot.reply[4:]...)
	for _, p := range slot.payloads {
		c.resp.Payloads = append(c.resp.Payloads, xprt.Payload{Position: p.Position, Data: slices.Clone(p.Data)})
	}
	c.replayed = true
}

// keepReply keeps the reply in its slot if the client has asked, or if that is cheap.
func (c *call) keepReply() {
	cheap := len(c.resp.Payloads) == 0 && len(c.out.Msg) <= int(maxChannel.MaxCached)
	if c.slot == nil || !cheap && !c.cacheThis {
		return
	}
	c.slot.reply = append(c.slot.reply, c.out.Msg...)
	for _, p := range c.resp.Payloads {
		c.slot.payloads = append(c.slot.payloads, xprt.Payload{Position: p.Position, Data: slices.Clone(p.Data)})
	}
}

// endSequence frees the call's slot, and renews its client's lease.
func (c *call) endSequence() {
	if c.slot == nil {
		return
	}
	s, cl, now := c.s.state, c.session.client, time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	c.slot.running = false
	cl.running--
	cl.renewed = now
}
