package nfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"syscall"

	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// A Lock is an advisory lock on a range of a file. The zero value is the whole file,
// for one holder.
//
// Locks need version 4.1. They exclude those of other Files, in this process too, and
// those that other clients take by fcntl or flock. As with fcntl, a File's new lock
// replaces what it held of that range, and Unlock may free a part of one.
//
// Once a lock is taken, reads see all that was written before it was last freed. A
// mount claims its locks back after a restart of the server. If it cannot, or has
// been cut off for longer than its lease, the file fails with [ErrLockLost].
type Lock struct {
	// Offset and Length are the range. A Length of 0 goes on past any end of the file.
	Offset, Length int64

	// Shared lets others hold the range shared too. It needs a file that is open for
	// reading, where the other kind needs one that is open for writing.
	Shared bool
}

// Lock takes a lock, and waits for as long as another holds it or until the file's
// context ends. NFS has no queue for locks, so it asks again up to once a second.
func (f *File) Lock(l Lock) error {
	return f.do("Lock", func(ctx context.Context) error {
		for p := new(pacer); ; {
			err := f.lock(ctx, l)
			if statusOf(err) != nfsproto.ErrDenied {
				return err
			}
			if err := f.fsys.caller.backOff(ctx, p, errHeld); err != nil {
				return err
			}
		}
	})
}

var errHeld = errors.New("another holds the lock")

// TryLock is Lock, but reports false at once if another holds the lock.
func (f *File) TryLock(l Lock) (locked bool, err error) {
	err = f.do("TryLock", func(ctx context.Context) error {
		err := f.lock(ctx, l)
		if locked = err == nil; statusOf(err) == nfsproto.ErrDenied {
			return nil
		}
		return err
	})
	return locked, err
}

// Unlock does as [File.Sync] does, and then frees the lock's range. If it returns nil,
// the lock was held throughout. Close frees all of a file's locks in the same way.
func (f *File) Unlock(l Lock) error {
	return f.do("Unlock", func(ctx context.Context) error {
		r, err := f.beginLocking(ctx, l)
		if err != nil {
			return err
		}
		return f.fsys.v4.changeLock(ctx, f.state, r, false)
	})
}

func (f *file) lock(ctx context.Context, l Lock) error {
	r, err := f.beginLocking(ctx, l)
	switch {
	case err != nil:
		return err
	case l.Shared && f.flag&accessModes == os.O_WRONLY:
		return fmt.Errorf("a shared lock needs a file that is open for reading: %w", syscall.EBADF)
	case !l.Shared && f.flag&accessModes == os.O_RDONLY:
		return fmt.Errorf("a lock that is not shared needs a file that is open for writing: %w", syscall.EBADF)
	}
	defer f.bucket.touch(&f.fsys.inodes) // What was read ahead is from before the lock.
	return f.fsys.v4.changeLock(ctx, f.state, r, true)
}

// beginLocking makes stable what the file's present locks have guarded.
func (f *file) beginLocking(ctx context.Context, l Lock) (lockedRange, error) {
	r := lockedRange{first: l.Offset, last: l.Offset + l.Length - 1, shared: l.Shared}
	if l.Length == 0 {
		r.last = math.MaxInt64
	}
	switch {
	case f.closed.Load():
		return r, fs.ErrClosed
	case f.isDir:
		return r, statusIsDir
	case f.state == nil:
		return r, fmt.Errorf("locks need NFS version 4.1: %w", statusNotSupp)
	case l.Offset < 0 || l.Length < 0 || r.last < r.first:
		return r, errNegative
	}
	return r, f.sync(ctx)
}

// A lockedRange is the bytes from first to last. The largest last means all that follow.
type lockedRange struct {
	first, last int64
	shared      bool
}

func (r lockedRange) overlaps(other lockedRange) bool {
	return r.first <= other.last && other.first <= r.last
}

// without returns what is left of the locks outside r.
func (r lockedRange) without(locks []lockedRange) (left []lockedRange) {
	for _, l := range locks {
		if l.first < r.first {
			left = append(left, lockedRange{l.first, min(l.last, r.first-1), l.shared})
		}
		if l.last > r.last {
			left = append(left, lockedRange{max(l.first, r.last+1), l.last, l.shared})
		}
	}
	return left
}

func (r lockedRange) lockType() uint32 {
	if r.shared {
		return nfsproto.LockRead
	}
	return nfsproto.LockWrite
}

func (r lockedRange) put(e *nfsproto.Encoder) {
	e.Uint64(uint64(r.first))
	if r.last == math.MaxInt64 {
		e.Uint64(nfsproto.LockToEnd)
	} else {
		e.Uint64(uint64(r.last-r.first) + 1)
	}
}

// changeLock takes or frees a range. The client must know what the server has granted,
// so the call goes on when ctx ends. A lock that it then gets is freed again, unless it
// has merged with one that the file held.
func (c *v4) changeLock(ctx context.Context, st *openState, r lockedRange, take bool) error {
	if err := st.busy.Acquire(ctx, 1); err != nil {
		return err
	}
	st.mu.Lock()
	held := slices.ContainsFunc(st.locks, r.overlaps)
	st.mu.Unlock()
	outcome := make(chan error)
	started := c.chores.spawn(func() {
		defer st.busy.Release(1)
		err := c.applyLockChange(st, r, take)
		select {
		case outcome <- err:
		case <-ctx.Done():
			if take && !held && err == nil {
				_ = c.applyLockChange(st, r, false) // If this fails, Close frees it.
			}
		}
	})
	if !started {
		st.busy.Release(1)
		return fs.ErrClosed
	}
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A lockChange is a LOCK or a LOCKU that lets others into a range that the file holds.
type lockChange struct {
	lockedRange
	take    bool // The range stays locked, but shared.
	assumed bool // It has been applied to the file's locks without the server's word.
}

// yield applies the change that is under way, if any, before the file's locks are reclaimed.
// The server may have made it before it restarted, and given the range to another client.
// The caller holds st.mu.
func (st *openState) yield() {
	ch := st.change
	if ch == nil {
		return
	}
	left := ch.without(st.locks)
	for _, l := range st.locks {
		if ch.take && l.overlaps(ch.lockedRange) {
			left = append(left, lockedRange{max(l.first, ch.first), min(l.last, ch.last), true})
		}
	}
	st.locks, ch.assumed = left, true
}

// applyLockChange takes or frees a range. The caller holds st.busy.
func (c *v4) applyLockChange(st *openState, r lockedRange, take bool) error {
	st.mu.Lock()
	letsIn := slices.ContainsFunc(st.locks, func(l lockedRange) bool { return l.overlaps(r) && (!take || r.shared && !l.shared) })
	st.mu.Unlock()
	if !letsIn {
		return c.sendLockChange(st, r, take)
	}
	// A write that is in doubt must land while the lock still guards it.
	if err := c.await(c.active, new(fileScope(st.handle))); err != nil {
		return err
	}
	ch := &lockChange{lockedRange: r, take: take}
	st.mu.Lock()
	st.change = ch
	st.mu.Unlock()
	err := c.sendLockChange(st, r, take)
	st.mu.Lock()
	defer st.mu.Unlock()
	st.change = nil
	if err != nil && ch.assumed && st.err == nil {
		st.err = ErrLockLost // After an error, the user counts on the locks as they were.
	}
	return err
}

// sendLockChange sends a LOCK or a LOCKU until one session has answered it.
func (c *v4) sendLockChange(st *openState, r lockedRange, take bool) error {
	for p := (pacer{deadline: c.deadline()}); ; {
		s, err := c.current(c.active, p.deadline)
		if err != nil {
			return err
		}
		_, known, err := st.idIn(s)
		if err == nil && !known && take {
			err = c.claim(c.active, s, st, nfsproto.ClaimFH)
		}
		switch {
		case err != nil:
		case take:
			err = c.sendLock(c.active, s, st, r, false)
		default:
			err = c.sendUnlock(c.active, s, st, r)
		}
		if status := statusOf(err); status != statusBadSession && !refusesState(status) {
			return err
		}
		if err := c.backOff(c.active, &p, err); err != nil {
			return err
		}
	}
}

// sendLock sends a LOCK in the given session (RFC 8881, section 18.10).
func (c *v4) sendLock(ctx context.Context, s *session, st *openState, lock lockedRange, reclaim bool) error {
	r := c.begin(st.handle, nfsproto.OpLock)
	defer r.free()
	r.pin(s)
	r.onlyOnce()
	r.call.MaxReply += nfsproto.MaxOpaque // A refusal names the holder.
	r.args.Word(lock.lockType())
	r.args.Bool(reclaim)
	lock.put(&r.args)
	st.mu.Lock()
	id := st.lockID
	if first := r.args.Bool(id == nfsproto.StateID{}); first {
		id = st.id
		r.args.Word(0) // Sessions leave no use for this sequence number, or for the next.
		r.args.StateID(id)
		r.args.Word(0)
		c.putOwner(r, st.owner)
	} else {
		r.args.StateID(id)
		r.args.Word(0)
	}
	st.mu.Unlock()
	return c.finishLockChange(ctx, r, nfsproto.OpLock, st, id, func() {
		if !reclaim {
			st.locks = append(lock.without(st.locks), lock)
		}
	})
}

// sendUnlock sends a LOCKU in the given session (RFC 8881, section 18.12).
func (c *v4) sendUnlock(ctx context.Context, s *session, st *openState, lock lockedRange) error {
	st.mu.Lock()
	id, held := st.lockID, slices.ContainsFunc(st.locks, lock.overlaps)
	st.mu.Unlock()
	if !held {
		return nil
	}
	r := c.begin(st.handle, nfsproto.OpLockU)
	defer r.free()
	r.pin(s)
	r.onlyOnce()
	r.args.Words(lock.lockType(), 0)
	r.args.StateID(id)
	lock.put(&r.args)
	return c.finishLockChange(ctx, r, nfsproto.OpLockU, st, id, func() { st.locks = lock.without(st.locks) })
}

// finishLockChange sends a LOCK or a LOCKU that has the state ID id. If the server
// grants it, note runs with st.mu held.
func (c *v4) finishLockChange(ctx context.Context, r *request, op uint32, st *openState, id nfsproto.StateID, note func()) error {
	if err := c.do(ctx, r, op); refusesState(statusOf(err)) {
		c.revoked(st, id)
	}
	granted := r.res.StateID()
	st.mu.Lock()
	defer st.mu.Unlock()
	switch err := r.err(); {
	case r.settled != nil: // The call has timed out, so what the file holds is unknown.
		st.err = ErrLockLost
		return err
	case err != nil:
		return err
	case st.epoch != r.session.client.epoch:
		return statusBadSession
	}
	st.lockID = nfsproto.StateID{Other: granted.Other}
	note()
	return nil
}

// hasLocked reports whether the file holds a lock. st may be nil.
func (st *openState) hasLocked() bool {
	if st == nil {
		return false
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	return len(st.locks) > 0
}

// forsake closes a file that its user has dropped, or whose Close could not free its locks.
func (c *v4) forsake(st *openState) {
	c.chores.spawn(func() {
		// Nobody is left to tell of a failure. One for want of a ticket ends with kinit.
		for p := new(pacer); errors.Is(c.unlockAll(c.active, st), gss.ErrAuth); {
			if c.backOff(c.active, p, gss.ErrAuth) != nil {
				break
			}
		}
		c.release(st)
	})
}

// unlockAll frees a file's locks, and reports whether any had been lost.
func (c *v4) unlockAll(ctx context.Context, st *openState) error {
	all := lockedRange{last: math.MaxInt64}
	if !st.busy.TryAcquire(1) { // A LOCK may be under way.
		return c.changeLock(ctx, st, all, false)
	}
	st.mu.Lock()
	held, err := len(st.locks) > 0, st.err
	st.mu.Unlock()
	st.busy.Release(1)
	if !held {
		return err
	}
	return c.changeLock(ctx, st, all, false)
}
