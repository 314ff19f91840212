package nfsd

import (
	"cmp"
	"math"
	"slices"

	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// A lock is a range of a file that an owner has locked, as by fcntl(2). One owner's
// do not overlap. Locks are advisory, and known only to this server: programs that
// use the storage in other ways do not see them.
type lock struct {
	first, last uint64
	write       bool
	holder      *holding
}

func (l lock) overlaps(o lock) bool { return l.first <= o.last && o.first <= l.last }

func (l lock) ownedBy(cl *client, owner string) bool {
	return l.holder.client == cl && l.holder.owner == owner
}

func (h *holding) hasLocks() bool {
	return slices.ContainsFunc(h.file.locks, func(l lock) bool { return l.holder == h })
}

// without returns a file's locks with a range taken out of those of its holder's owner.
func without(locks []lock, hole lock) []lock {
	rest := make([]lock, 0, len(locks)+2)
	for _, l := range locks {
		if !l.overlaps(hole) || !l.ownedBy(hole.holder.client, hole.holder.owner) {
			rest = append(rest, l)
			continue
		}
		if l.first < hole.first {
			rest = append(rest, lock{l.first, hole.first - 1, l.write, l.holder})
		}
		if l.last > hole.last {
			rest = append(rest, lock{hole.last + 1, l.last, l.write, l.holder})
		}
	}
	return rest
}

// with returns a file's locks with one more, which replaces what its owner had of
// that range, and joins its neighbours of the same type.
func with(locks []lock, added lock) []lock {
	locks = slices.DeleteFunc(without(locks, added), func(l lock) bool {
		switch {
		case l.holder != added.holder, l.write != added.write:
			return false
		case l.last < added.first && l.last+1 == added.first:
			added.first = l.first
		case added.last < l.first && added.last+1 == l.first:
			added.last = l.last
		default:
			return false
		}
		return true
	})
	return append(locks, added)
}

// setLocks gives a file new locks, which differ from the old only in one client's.
// It may return errAgain.
func (s *state) setLocks(cl *client, f *openFile, locks []lock) status {
	more := len(locks) - len(f.locks)
	if st := s.roomFor(cl, more, func(u usage) int { return u.locks }, "MaxLocks", s.cfg.MaxLocks); st != ok {
		return st
	}
	f.locks = trim(locks)
	s.count(cl, usage{locks: more})
	return ok
}

// lockType decodes the type of a lock. Clients that would wait ask again by themselves.
func (c *call) lockType() (write bool) {
	kind := c.enum(proto.LockWriteWait)
	if kind == 0 {
		c.in.Fail(errBadEnum)
	}
	return kind == proto.LockWrite || kind == proto.LockWriteWait
}

// lockRange decodes an offset and a length.
func (c *call) lockRange(write bool) (lock, status) {
	offset, length := c.in.Uint64(), c.in.Uint64()
	switch {
	case length == proto.LockToEnd:
		return lock{first: offset, last: math.MaxUint64, write: write}, ok
	case length == 0, length > math.MaxUint64-offset:
		return lock{}, proto.ErrInval
	}
	return lock{first: offset, last: offset + length - 1, write: write}, ok
}

// conflict returns ErrDenied, and appends the reason, if another owner's lock stands
// in the way of one. It may return errAgain.
func (c *call) conflict(f *openFile, wanted lock, owner string) status {
	for _, l := range f.locks {
		if !l.overlaps(wanted) || !l.write && !wanted.write || l.ownedBy(c.session.client, owner) {
			continue
		}
		st := c.s.state.giveWay(l.holder.client, proto.ErrDenied)
		if st != proto.ErrDenied {
			return st
		}
		length, kind := l.last-l.first+1, uint32(proto.LockRead)
		if l.last == math.MaxUint64 {
			length = proto.LockToEnd
		}
		if l.write {
			kind = proto.LockWrite
		}
		c.out.Uint64(l.first)
		c.out.Uint64(length)
		c.out.Word(kind)
		c.out.Uint64(l.holder.client.id)
		c.out.String(l.holder.owner)
		return st
	}
	return ok
}

// lock4 is LOCK (RFC 8881, section 18.10).
func (c *call) lock4() status {
	write, reclaim := c.lockType(), c.in.Bool()
	wanted, st := c.lockRange(write)
	newOwner := c.in.Bool()
	if newOwner {
		c.in.Word()
	}
	id := c.in.StateID()
	c.in.Word()
	var owner []byte
	if newOwner {
		c.in.Uint64()
		owner = c.in.Opaque(proto.MaxOpaque)
	}
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	if st != ok {
		return st
	}
	s := c.s.state
	return s.acquire(c.session.client, reclaim, func() status {
		if newOwner {
			open, st := c.openHolding(id)
			if st != ok {
				return st
			}
			return c.grantLock(open, string(owner), wanted)
		}
		holder, st := c.lockHolding(id)
		if st != ok {
			return st
		}
		return c.grantLock(holder.open, holder.owner, wanted)
	})
}

func (c *call) grantLock(open *holding, owner string, wanted lock) status {
	s, cl, f := c.s.state, open.client, open.file
	needs := uint32(proto.ShareRead)
	if wanted.write {
		needs = proto.ShareWrite
	}
	if open.access&needs == 0 {
		return proto.ErrOpenMode
	}
	if st := c.conflict(f, wanted, owner); st != ok {
		return st
	}
	i := slices.IndexFunc(open.lockOwners, func(h *holding) bool { return h.owner == owner })
	if i >= 0 {
		wanted.holder = open.lockOwners[i]
	} else {
		if st := s.roomFor(cl, 1, func(u usage) int { return u.lockOwners }, "MaxLocks", s.cfg.MaxLocks); st != ok {
			return st
		}
		wanted.holder = s.newHolding(cl, f, []byte(owner))
		wanted.holder.open = open
		open.lockOwners = wanted.holder.join(open.lockOwners)
		s.count(cl, usage{lockOwners: 1})
	}
	st := s.setLocks(cl, f, with(f.locks, wanted))
	switch {
	case st == ok:
		c.putStateID(wanted.holder.advance())
	case i < 0:
		s.free(wanted.holder)
	}
	return st
}

func (c *call) testLock4() status {
	wanted, st := c.lockRange(c.lockType())
	c.in.Uint64()
	owner := c.in.String(proto.MaxOpaque)
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	if st = cmp.Or(st, c.regular4(&c.current.file)); st != ok {
		return st
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	if s.inGrace() {
		return proto.ErrGrace
	}
	for {
		f := s.files[c.current.handle]
		if f == nil {
			return ok
		}
		if st := c.conflict(f, wanted, owner); st != errAgain {
			return st
		}
	}
}

func (c *call) unlock4() status {
	c.lockType()
	c.in.Word()
	id := c.in.StateID()
	hole, st := c.lockRange(false)
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	if st != ok {
		return st
	}
	s := c.s.state
	s.mu.Lock()
	defer s.unlock()
	if hole.holder, st = c.lockHolding(id); st != ok {
		return st
	}
	f := hole.holder.file
	for st = errAgain; st == errAgain; {
		st = s.setLocks(c.session.client, f, without(f.locks, hole))
	}
	if st == ok {
		c.putStateID(hole.holder.advance())
	}
	return st
}
