package nfs

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

const (
	// maxReopens bounds how often one call opens its file again for a server that
	// keeps refusing the state.
	maxReopens = 3

	// closeDelay is how long a CLOSE waits for others to share its COMPOUND.
	closeDelay = 10 * time.Millisecond
)

// An openState is a file that the server holds open for one File (RFC 8881, section 9).
// Each has an owner of its own, so its CLOSE and its locks never meet another's.
type openState struct {
	handle handle
	access uint32
	owner  uint64

	// busy is held while the file is opened again, and while its locks change.
	busy *semaphore.Weighted

	mu     sync.Mutex
	change *lockChange // that is under way, or nil
	epoch  uint64      // of the client ID that the IDs belong to, or 0 if there are none
	id     nfsproto.StateID
	lockID nfsproto.StateID // zero before the epoch's first lock
	locks  []lockedRange
	err    error // why it can no longer be used: fs.ErrClosed or ErrLockLost
}

// opens is a client's open files.
type opens struct {
	mu     sync.Mutex
	states map[*openState]struct{}

	// The server keeps an owner for a while after its last CLOSE, so owners are reused.
	owners uint64
	spare  []uint64

	// closing has the files whose CLOSE has not been sent, and timer sends it. flushing
	// is held for reading from when some are taken until they are closed.
	closing  []*openState
	timer    *time.Timer
	flushing sync.RWMutex
}

func (o *opens) newOwner() uint64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	if last := len(o.spare) - 1; last >= 0 {
		owner := o.spare[last]
		o.spare = o.spare[:last]
		return owner
	}
	o.owners++
	return o.owners
}

// reuse takes back an owner that holds nothing.
func (o *opens) reuse(owner uint64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.spare = append(o.spare, owner)
}

func (o *opens) add(st *openState) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.states == nil {
		o.states = map[*openState]struct{}{}
	}
	o.states[st] = struct{}{}
}

func (o *opens) all() []*openState {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.states))
}

func (c *v4) open(ctx context.Context, p place, how opening) (opened, error) {
	if p.missing {
		return c.openBelow(ctx, p.dir, []string{p.name}, true, how)
	}
	return c.openBelow(ctx, p.handle, nil, false, how)
}

// openBelow opens or creates the file that names lead to from dir, or dir itself if
// there are none. It does all that in one COMPOUND, and so follows no link.
func (c *v4) openBelow(ctx context.Context, dir handle, names []string, create bool, how opening) (opened, error) {
	st := &openState{access: how.access, owner: c.opens.newOwner(), busy: semaphore.NewWeighted(1)}
	o, err := c.sendOpen(ctx, st, dir, names, create, how)
	if err == nil && create && how.exclusive {
		// The server has kept the verifier in the file's times (RFC 8881, section 18.16.4).
		if err = c.setattr(ctx, fileRef{handle: o.handle}, change{touch: true}); err != nil {
			c.release(st)
			err = mayHaveRun(err)
		}
	}
	return o, err
}

func (c *v4) sendOpen(ctx context.Context, st *openState, dir handle, names []string, create bool, how opening) (o opened, err error) {
	parents := names[:max(len(names)-1, 0)]
	r := c.beginBelow(dir, parents)
	defer r.free()
	c.putOpen(r, st)
	if create {
		touched := entryScope(dir, names[len(parents)])
		if len(parents) > 0 {
			touched.handle = ""
		}
		r.onlyOnce(touched)
		r.putCreate(how)
	} else {
		r.args.Word(nfsproto.OpenNoCreate)
	}
	if len(names) == 0 {
		r.args.Word(nfsproto.ClaimFH)
	} else {
		r.args.Word(nfsproto.ClaimNull)
		r.args.String(names[len(parents)])
	}
	r.putOp(nfsproto.OpGetFH)
	r.needed = r.ops // From here on the file is open, and only this reply has what closes it.
	if !create {
		r.putGetattr(openAttrs)
	}
	if how.first != nil {
		r.putOp(nfsproto.OpRead)
		r.args.StateID(nfsproto.CurrentStateID)
		r.expectData(0, how.first)
	}

	c.arrive(ctx, r, parents)
	st.id = r.openResult()
	st.handle = r.getFHResult()
	if err := r.err(); err != nil {
		if r.settled != nil || r.replyLost {
			c.undoOpen(st, r.settled, dir, slices.Clone(names))
		} else if isVerdict(err) && st.id == (nfsproto.StateID{}) && r.pause == 0 {
			c.opens.reuse(st.owner)
		}
		return o, err
	}
	st.epoch, o.fileRef = r.session.client.epoch, fileRef{st.handle, st}
	c.opens.add(st)
	if !create {
		o.info = r.getattrResult().info
	}
	if err = r.err(); statusOf(err) == nfsproto.ErrDelay || statusOf(err) == nfsproto.ErrGrace {
		var a attrs4
		a, err = c.attributes(ctx, st.handle, openAttrs)
		o.info = a.info
	}
	if err != nil {
		c.release(st)
		return opened{}, err
	}
	if how.first != nil {
		// If this READ has failed, a later one will say why.
		if n, eof := r.readResult(); r.res.Err == nil {
			o.read, o.eof = n, eof
		}
	}
	return o, nil
}

// undoOpen closes a file that an abandoned OPEN may have opened. Opening it again as
// the same owner is the one way to learn the ID. settled is nil if that OPEN has ended.
func (c *v4) undoOpen(st *openState, settled <-chan struct{}, dir handle, names []string) {
	c.chores.spawn(func() {
		if settled != nil && c.wait(c.active, settled, time.Time{}) != nil {
			return
		}
		if _, err := c.sendOpen(c.active, st, dir, names, false, opening{}); err == nil {
			c.release(st)
		}
	})
}

// putOpen appends an OPEN up to its owner (RFC 8881, section 18.16).
func (c *v4) putOpen(r *request, st *openState) {
	const denyNone = 0
	r.putOp(nfsproto.OpOpen)
	r.args.Words(0, st.access|nfsproto.WantNoDelegation, denyNone)
	c.putOwner(r, st.owner)
}

func (c *v4) putOwner(r *request, owner uint64) {
	r.args.Uint64(c.session.Load().client.id) // Servers go by the session's.
	r.args.Word(8)
	r.args.Uint64(owner)
}

// putCreate never asks to create a name that exists, since servers differ on what that does.
func (r *request) putCreate(how opening) {
	if how.exclusive {
		r.args.Words(nfsproto.OpenCreate, nfsproto.CreateExclusive41)
		r.args.Uint64(createVerifier())
	} else {
		r.args.Words(nfsproto.OpenCreate, nfsproto.CreateGuarded)
	}
	r.putFattr4(change{mode: &how.perm})
}

// openResult returns an OPEN's state ID, with the sequence number that means the latest.
func (r *request) openResult() nfsproto.StateID {
	r.skipResult(nfsproto.OpOpen)
	id := r.res.StateID()
	r.res.Take(changeInfoSize + 4)
	r.res.Bitmap()
	switch r.res.Word() {
	case nfsproto.DelegateNone:
	case nfsproto.DelegateNoneExt:
		if why := r.res.Word(); why == nfsproto.WhyContention || why == nfsproto.WhyResource {
			r.res.Bool()
		}
	default:
		r.res.Fail(badReply("it has a delegation that was not wanted"))
	}
	return nfsproto.StateID{Other: id.Other}
}

// idIn returns the ID for reading and writing the file in a session, and whether it has one there.
func (st *openState) idIn(s *session) (id nfsproto.StateID, ok bool, err error) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if len(st.locks) > 0 {
		return st.lockID, st.epoch == s.client.epoch, st.err
	}
	return st.id, st.epoch == s.client.epoch, st.err
}

// failure returns why the file can no longer be used, or nil. st may be nil.
func (st *openState) failure() error {
	if st == nil {
		return nil
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.err
}

// reopen returns the current session and the file's ID there. If the server has
// forgotten the file, and it held no lock, it is opened again by its handle.
func (c *v4) reopen(ctx context.Context, st *openState, deadline time.Time) (*session, nfsproto.StateID, error) {
	for held := false; ; {
		s, err := c.current(ctx, deadline)
		if err != nil {
			return nil, nfsproto.StateID{}, err
		}
		id, ok, err := st.idIn(s)
		switch {
		case ok || err != nil:
			return s, id, err
		case held:
			err = c.claim(ctx, s, st, nfsproto.ClaimFH)
		default:
			if err = st.busy.Acquire(ctx, 1); err == nil {
				held = true
				defer st.busy.Release(1)
			}
		}
		if err != nil && statusOf(err) != statusBadSession {
			return nil, id, err
		}
	}
}

// claim opens a file that has been open before, in the given session.
func (c *v4) claim(ctx context.Context, s *session, st *openState, claim uint32) error {
	r := c.beginBelow(st.handle, nil)
	defer r.free()
	r.pin(s)
	c.putOpen(r, st)
	r.args.Words(nfsproto.OpenNoCreate, claim)
	if claim == nfsproto.ClaimPrevious {
		r.args.Word(nfsproto.DelegateNone)
	}
	c.arrive(ctx, r, nil)
	id := r.openResult()
	if err := r.err(); err != nil {
		return err
	}
	st.mu.Lock()
	closed := st.err == fs.ErrClosed
	if s.client.epoch >= st.epoch {
		st.epoch, st.id, st.lockID = s.client.epoch, id, nfsproto.StateID{}
	}
	st.mu.Unlock()
	if closed {
		c.queueClose(st)
	}
	return nil
}

// refusesState reports whether a status says that the server does not know a state ID.
func refusesState(status Status) bool {
	switch status {
	case nfsproto.ErrBadStateID, nfsproto.ErrStaleStateID, nfsproto.ErrOldStateID, nfsproto.ErrExpired, nfsproto.ErrAdminRevoked:
		return true
	}
	return false
}

// revoked notes that the server has refused one of a file's IDs, and lets it forget
// that ID (RFC 8881, section 18.38).
func (c *v4) revoked(st *openState, id nfsproto.StateID) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.epoch == 0 || st.err != nil || id != st.id && id != st.lockID {
		return
	}
	s := c.session.Load()
	if st.epoch == s.client.epoch {
		c.chores.spawn(func() {
			r := c.newSequence()
			defer r.free()
			r.pin(s)
			r.putOp(nfsproto.OpFreeStateID)
			r.args.StateID(id)
			c.send(c.active, r) // A server that has never heard of it refuses this too.
		})
	}
	if len(st.locks) == 0 {
		st.epoch = 0
	}
	st.loseLocks()
}

// loseLocks makes the file fail from now on if it holds a lock. The caller holds st.mu.
func (st *openState) loseLocks() {
	if (len(st.locks) > 0 || st.change != nil) && st.err == nil {
		st.err = ErrLockLost
	}
	st.locks = nil
}

// reclaim claims back the files and locks of earlier client IDs, which a server allows
// in its grace time after a restart (RFC 8881, section 8.4.2). It then says that it has
// done so, as every new client ID must before it opens a file.
func (c *v4) reclaim(ctx context.Context, s *session) error {
	var claims errgroup.Group
	claims.SetLimit(wantSlots)
	for _, st := range c.opens.all() {
		claims.Go(func() error { return c.reclaimFile(ctx, s, st) })
	}
	if err := claims.Wait(); err != nil {
		return err
	}
	r := c.newSequence()
	defer r.free()
	r.pin(s)
	r.putOp(nfsproto.OpReclaimComplete)
	r.args.Bool(false) // for all file systems
	c.send(ctx, r)
	if err := r.result(nfsproto.OpReclaimComplete); statusOf(err) != nfsproto.ErrCompleteAlready {
		return err
	}
	return nil
}

// reclaimFile returns no error if the server refuses the claim. The file is then
// opened again when it is next used, unless it held a lock.
func (c *v4) reclaimFile(ctx context.Context, s *session, st *openState) error {
	st.mu.Lock()
	needed := st.epoch != s.client.epoch && st.err == nil
	if needed {
		st.epoch = 0 // So a LOCK that the old session has just granted is asked for again.
		st.yield()
	}
	locks := slices.Clone(st.locks)
	st.mu.Unlock()
	if !needed {
		return nil
	}
	err := c.claim(ctx, s, st, nfsproto.ClaimPrevious)
	for i := 0; i < len(locks) && err == nil; i++ {
		err = c.sendLock(ctx, s, st, locks[i], true)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	switch {
	case err == nil:
	case isVerdict(err) && statusOf(err) != statusBadSession:
		st.loseLocks()
	default:
		st.epoch = 0 // The next attempt starts over.
		return err
	}
	return nil
}

// release closes a file. A CLOSE tells the caller nothing, so it goes later, with others.
func (c *v4) release(st *openState) {
	st.mu.Lock()
	released := st.err == fs.ErrClosed
	st.err = fs.ErrClosed
	st.mu.Unlock()
	if !released {
		c.queueClose(st)
	}
}

func (c *v4) queueClose(st *openState) {
	o := &c.opens
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.states, st)
	o.closing = append(o.closing, st)
	switch {
	case len(o.closing) == c.closesPerCall():
		c.closeSoon()
	case len(o.closing) > 1:
	case o.timer == nil:
		o.timer = time.AfterFunc(closeDelay, c.closeSoon)
	default:
		o.timer.Reset(closeDelay)
	}
}

func (c *v4) closeSoon() { c.chores.spawn(func() { c.flushCloses(c.active) }) }

// closesPerCall is how many pairs of PUTFH and CLOSE fit behind a SEQUENCE.
func (c *v4) closesPerCall() int { return max(int(c.session.Load().limits.MaxOps)-1, 2) / 2 }

// flushCloses sends the CLOSEs that are waiting. If it cannot, the server keeps those
// files open until the mount ends.
func (c *v4) flushCloses(ctx context.Context) {
	o := &c.opens
	o.flushing.RLock()
	defer o.flushing.RUnlock()
	o.mu.Lock()
	closing := o.closing
	o.closing = nil
	o.mu.Unlock()
	for len(closing) > 0 {
		s, err := c.current(ctx, c.deadline())
		if err != nil {
			return
		}
		closing = slices.DeleteFunc(closing, func(st *openState) bool {
			_, known, _ := st.idIn(s)
			return !known
		})
		batch := closing[:min(len(closing), c.closesPerCall())]
		closed, err := c.sendCloses(ctx, s, batch)
		switch {
		case err == nil, errors.Is(err, statusBadSession):
		case isVerdict(err):
			closed = min(closed+1, len(batch)) // The file is gone, or was closed by a sending whose reply was lost.
		default:
			return
		}
		closing = closing[closed:]
	}
}

func (c *v4) sendCloses(ctx context.Context, s *session, batch []*openState) (closed int, err error) {
	if len(batch) == 0 {
		return 0, nil
	}
	r := c.newSequence()
	defer r.free()
	r.pin(s)
	for _, st := range batch {
		r.putOp(nfsproto.OpPutFH)
		r.putHandle(st.handle)
		r.putOp(nfsproto.OpClose)
		r.args.Word(0) // no sequence number
		st.mu.Lock()
		r.args.StateID(st.id)
		st.mu.Unlock()
	}
	r.call.MaxReply += 32 * len(batch)
	c.send(ctx, r)
	for _, st := range batch {
		r.skipResult(nfsproto.OpPutFH)
		if err := r.result(nfsproto.OpClose); err != nil {
			return closed, err
		}
		r.res.StateID()
		c.opens.reuse(st.owner)
		closed++
	}
	return closed, nil
}

// closeAll closes every file, since a server keeps a client ID that has one open.
func (c *v4) closeAll(ctx context.Context) {
	for _, st := range c.opens.all() {
		_ = c.unlockAll(ctx, st) // The lease frees what this cannot.
		c.release(st)
	}
	c.flushCloses(ctx)
	// Others may be sending theirs. Ending their context bounds the wait for them.
	defer context.AfterFunc(ctx, c.stop)()
	c.opens.flushing.Lock()
	defer c.opens.flushing.Unlock()
}
