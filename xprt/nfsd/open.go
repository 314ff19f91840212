package nfsd

import (
	"cmp"

	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// openArgs are the arguments of OPEN (RFC 8881, section 18.16).
type openArgs struct {
	access, want, deny uint32
	owner              []byte
	claim              uint32
	name               string

	create   bool
	how      uint32
	verifier uint64
	change   Change
	set      proto.Bitmap

	found Handle // the file that the name last led to
}

func (c *call) openArgs() (args openArgs, st status) {
	c.in.Word() // Version 4.1 ignores the sequence number, and the client ID in the owner.
	access := c.in.Word()
	args.access, args.want = access&^(proto.WantMask|proto.WantSignals), access&proto.WantMask
	args.deny = c.in.Word()
	c.in.Uint64()
	args.owner = c.in.Opaque(proto.MaxOpaque)
	if args.create = c.enum(proto.OpenCreate) == proto.OpenCreate; args.create {
		args.how = c.enum(proto.CreateExclusive41)
		if args.how >= proto.CreateExclusive {
			args.verifier = c.in.Uint64()
		}
		if args.how != proto.CreateExclusive {
			args.change, args.set, st = c.change4()
		}
	}
	switch args.claim = c.enum(proto.ClaimDelegPrevFH); args.claim {
	case proto.ClaimNull:
		args.name = c.name()
		st = cmp.Or(checkName4(args.name), st)
	case proto.ClaimPrevious:
		c.in.Word() // the type of a delegation
	case proto.ClaimDelegateCur, proto.ClaimDelegCurFH:
		st = proto.ErrBadStateID
	case proto.ClaimDelegatePrev, proto.ClaimDelegPrevFH:
		st = proto.ErrNotSupp
	}
	switch {
	case !c.decoded():
		st = proto.ErrBadXDR
	case args.access == 0, args.access > proto.ShareBoth, args.deny > proto.ShareBoth, args.want > proto.WantCancel:
		st = proto.ErrInval
	case args.create && args.claim != proto.ClaimNull:
		st = proto.ErrInval
	case args.how == proto.CreateExclusive41 && !args.set.Without(exclusiveAttrs).Empty():
		st = cmp.Or(st, proto.ErrInval)
	}
	return args, st
}

func (c *call) open4() status {
	args, st := c.openArgs()
	if st != ok {
		return st
	}
	// If the name has gone to another file before the first could be held, that one is opened.
	for range maxRaces {
		last := args.found
		if st = c.open(&args); st != proto.ErrStale || args.claim != proto.ClaimNull || args.found == last {
			return st
		}
	}
	return proto.ErrDelay
}

func (c *call) open(args *openArgs) (st status) {
	s, cl, reclaim := c.s.state, c.session.client, args.claim == proto.ClaimPrevious
	dir, f, created := c.current.handle, c.current.file, false
	var before uint64
	switch {
	case args.create:
		// No file may be made for an OPEN that is then refused.
		if st := s.acquire(cl, reclaim, func() status { return s.roomToOpen(cl) }); st != ok {
			return st
		}
		before = c.changeOf(dir)
		f, created, st = c.createRegular(dir, args.name, args.how, args.verifier, args.change)
	case args.claim == proto.ClaimNull:
		f, st = c.lookup(dir, args.name)
	}
	if st != ok {
		return c.inDir(st)
	}
	if st := c.regular4(&f); st != ok {
		return st
	}

	// The rest of the attributes are only for a new file.
	truncate := !created && args.change.Size != nil && *args.change.Size == 0
	needs := args.access
	if truncate {
		needs |= proto.ShareWrite
	}
	// The hold comes first, so that the check also shows that the file was still there to hold.
	args.found = f.handle
	release := c.s.backend.Hold(f.handle)
	defer func() {
		if release != nil {
			s.letGo(release)
		}
	}()
	if !created { // Whoever has made a file may use it, whatever its mode.
		st = c.mayOpen(&f, needs)
	}
	if st == proto.ErrAccess && reclaim {
		st = c.mayGoOn(&f, needs)
	}
	if st != ok {
		return st
	}
	id, undo, st := c.grantOpen(f.handle, &release, args, needs)
	if st == ok && truncate {
		if st = c.setattr(&f, Change{Size: args.change.Size}); st != ok {
			undo()
		}
	}
	if st != ok {
		return st
	}

	c.current = position{f, id}
	c.out.StateID(id)
	var set proto.Bitmap
	switch {
	case created && args.how >= proto.CreateExclusive:
		set = args.set.Or(verifierAttrs) // The client then sets the real times.
	case created:
		set = args.set
	case truncate:
		set.Add(proto.AttrSize)
	}
	if created {
		c.putChanged(dir, before)
	} else {
		c.putChangeInfo(before, before)
	}
	c.out.Word(proto.OpenResultPOSIXLocks)
	c.out.Bitmap(set)
	switch args.want {
	case 0:
		c.out.Word(proto.DelegateNone)
	case proto.WantNoDelegation:
		c.out.Words(proto.DelegateNoneExt, proto.WhyNotWanted)
	case proto.WantCancel:
		c.out.Words(proto.DelegateNoneExt, proto.WhyCancelled)
	default:
		c.out.Words(proto.DelegateNoneExt, proto.WhyNotSuppType)
	}
	return ok
}

// mayOpen says whether the caller may open a file for that access.
func (c *call) mayOpen(f *file, access uint32) status {
	may, st := c.may(f)
	switch {
	case st != ok:
		return st
	case access&proto.ShareWrite != 0 && c.s.cfg.ReadOnly:
		return proto.ErrROFS
	case access&proto.ShareWrite != 0 && may&mayWrite == 0:
		return proto.ErrAccess
	case access&proto.ShareRead != 0 && may&(mayRead|mayExec) == 0:
		return proto.ErrAccess
	}
	return ok
}

// mayGoOn says whether the caller may use a file in spite of its mode, as its owner may.
// A backend may take others for the owner, as a Dir without root does. It shows that
// when it is asked to move no bytes.
func (c *call) mayGoOn(f *file, access uint32) (st status) {
	if c.caller.UID == f.attr.UID {
		return ok
	}
	if access&proto.ShareRead != 0 {
		_, _, st = c.read(f, 0, 0, 0)
	}
	if access&proto.ShareWrite != 0 && st == ok {
		_, _, st = c.write(f, 0, nil, proto.Unstable)
	}
	return st
}

func (s *state) roomToOpen(cl *client) status {
	return s.roomFor(cl, 1, func(u usage) int { return u.opens }, "MaxOpens", s.cfg.MaxOpens)
}

// grantOpen makes an owner's open of a file, or widens the one that it has. needs is
// the access that must not be denied by another. A new open takes over *release, which
// ends the backend's hold, and sets it to nil. undo takes the grant back.
func (c *call) grantOpen(h Handle, release *func(), args *openArgs, needs uint32) (id proto.StateID, undo func(), st status) {
	s, cl := c.s.state, c.session.client
	var open *holding
	var access, deny uint32 // as they were
	st = s.acquire(cl, args.claim == proto.ClaimPrevious, func() status {
		f := s.files[h]
		if f == nil {
			f = &openFile{handle: h}
		}
		open = nil
		for _, other := range f.opens {
			switch {
			case other.client == cl && other.owner == string(args.owner):
				open = other
			case other.deny&needs != 0, other.access&args.deny != 0:
				return s.giveWay(other.client, proto.ErrShareDenied)
			}
		}
		if open == nil {
			if st := s.roomToOpen(cl); st != ok {
				return st
			}
			open = s.newHolding(cl, f, args.owner)
			open.release, *release = *release, nil
			f.opens, s.files[h] = open.join(f.opens), f
			s.count(cl, usage{opens: 1})
		}
		access, deny = open.access, open.deny
		open.access, open.deny = access|args.access, deny|args.deny
		id = open.advance()
		return ok
	})
	return id, func() {
		s.mu.Lock()
		defer s.unlock()
		switch {
		case cl.holdings[id.Other] != open || open.id != id: // Another call has changed it since.
		case access == 0:
			s.free(open)
		default:
			open.access, open.deny = access, deny
			open.id.Seq--
		}
	}, st
}

// holding returns what a state ID names on the current file. The lock is held.
func (c *call) holding(id proto.StateID) (*holding, status) {
	if id == proto.CurrentStateID {
		id = c.current.stateID
	}
	h, st := c.session.client.find(id)
	if st == ok && h.file.handle != c.current.handle {
		return nil, proto.ErrBadStateID
	}
	return h, st
}

// openHolding is holding for an open, and lockHolding for a lock owner.
func (c *call) openHolding(id proto.StateID) (*holding, status) {
	h, st := c.holding(id)
	if st == ok && h.open != nil {
		return nil, proto.ErrBadStateID
	}
	return h, st
}

func (c *call) lockHolding(id proto.StateID) (*holding, status) {
	h, st := c.holding(id)
	if st == ok && h.open == nil {
		return nil, proto.ErrBadStateID
	}
	return h, st
}

// mayDoIO says whether a state ID allows reading or writing the current file.
func (c *call) mayDoIO(id proto.StateID, access uint32) status {
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	if id != (proto.StateID{}) && id != proto.BypassStateID {
		h, st := c.holding(id)
		// A client reads through an open for writing, to fill in a page.
		if st == ok && access == proto.ShareWrite && cmp.Or(h.open, h).access&access == 0 {
			return proto.ErrOpenMode
		}
		return st
	}
	switch f := s.files[c.current.handle]; {
	case s.inGrace():
		return proto.ErrGrace
	case f == nil, id == proto.BypassStateID && access == proto.ShareRead:
	default:
		for _, open := range f.opens {
			if open.deny&access != 0 && !s.silentFor(open.client, s.cfg.Lease) {
				return proto.ErrLocked
			}
			if open.deny&access != 0 {
				s.evict(open.client)
				return proto.ErrDelay // There may be more to evict.
			}
		}
	}
	return ok
}

func (c *call) close4() status {
	c.in.Word()
	id := c.in.StateID()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	open, st := c.openHolding(id)
	if st == ok {
		s.free(open)
		c.putStateID(proto.InvalidStateID)
	}
	return st
}

// putStateID appends a state ID, which becomes the current one.
func (c *call) putStateID(id proto.StateID) {
	c.current.stateID = id
	c.out.StateID(id)
}

func (c *call) downgrade4() status {
	id := c.in.StateID()
	c.in.Word()
	access, deny := c.in.Word()&^(proto.WantMask|proto.WantSignals), c.in.Word()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	open, st := c.openHolding(id)
	switch {
	case st != ok:
		return st
	case access == 0, access&^open.access != 0, deny&^open.deny != 0:
		return proto.ErrInval
	}
	open.access, open.deny = access, deny
	c.putStateID(open.advance())
	return ok
}

func (c *call) testStateID() status {
	count := c.in.Word()
	ids := proto.Decoder{Msg: c.in.Take(16 * int64(count))}
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	c.out.Word(count)
	for range count {
		_, st := c.session.client.find(ids.StateID())
		c.putStatus(st)
	}
	return ok
}

func (c *call) freeStateID() status {
	id := c.in.StateID()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	if id == proto.CurrentStateID {
		id = c.current.stateID
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	h, st := c.session.client.find(id)
	switch {
	case st != ok:
		return st
	case h.open == nil, h.hasLocks():
		return proto.ErrLocksHeld
	}
	s.free(h)
	return ok
}
