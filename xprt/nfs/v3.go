package nfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// The procedures of version 3 (RFC 1813, section 3.3).
const (
	procNull        = 0
	procGetattr     = 1
	procSetattr     = 2
	procLookup      = 3
	procAccess      = 4
	procReadlink    = 5
	procRead        = 6
	procWrite       = 7
	procCreate      = 8
	procMkdir       = 9
	procSymlink     = 10
	procRemove      = 12
	procRmdir       = 13
	procRename      = 14
	procLink        = 15
	procReaddir     = 16
	procReaddirPlus = 17
	procFSStat      = 18
	procFSInfo      = 19
	procCommit      = 21
)

const (
	// createGuarded makes a CREATE, or an OPEN of version 4, fail if the name exists.
	createGuarded = 1

	createExclusive, createExclusive41 = 2, 3

	// longestDoubt ends the wait for a Conn that never calls Settled. The transport
	// gives up on the reply sooner.
	longestDoubt = 6 * time.Minute

	fattr3Size  = 84
	wccAttrSize = 24
)

// v3 is NFS version 3, with its MOUNT protocol.
type v3 struct {
	*caller
	cred    rpcmsg.Auth
	mounter *mounter

	// noPlus is set once the server has said that it lacks READDIRPLUS.
	noPlus atomic.Bool
}

// begin starts a call. The first argument of each is a handle.
func (c *v3) begin(procedure uint32, h handle) *request {
	r := c.newRequest(3, procedure, c.cred)
	r.putHandle(h)
	return r
}

// do makes the call, again for as long as the server asks for that. It leaves
// the decoder past the status, or failed, and returns the decoder's error.
func (c *v3) do(ctx context.Context, r *request) error {
	for c.roundTrip(ctx, r) == nil {
		status := Status(r.word())
		if status == 0 {
			break
		}
		if err := (refusal{status, prefix3}); status != statusDelay || !c.backOff(ctx, r, err) {
			r.fail(err)
			break
		}
	}
	return r.err
}

// doChange is do for a call that changes something. Version 3 has no way to ask
// what became of a sending. So the change is in doubt until the reply to each has
// come, and where none can, until Config.DoubtTime has passed.
func (c *v3) doChange(ctx context.Context, r *request, touches ...scope) error {
	r.changes(touches...)
	if !c.inTurn(ctx, r) {
		return r.err
	}
	r.call.Settled = r.sendings.settled
	err := c.do(ctx, r)
	switch {
	case r.reply == nil && errors.Is(err, xprt.ErrMayHaveRun):
		go c.awaitReply(r.sendings, r.repeated, c.doubts.add(r.touches))
		r.sendings = newSendings() // The transport still has the old one.
	case r.repeated:
		time.AfterFunc(c.doubtTime, c.doubts.add(r.touches))
		// The refusal may be only of the repeat: a second REMOVE finds no file.
		r.err = mayHaveRun(err)
	}
	return r.err
}

// awaitReply ends the doubt about a change that was abandoned.
func (c *v3) awaitReply(s *sendings, repeated bool, end func()) {
	select {
	case err := <-s.outcome:
		if err == nil && !repeated {
			end()
			return
		}
	case <-time.After(longestDoubt):
	case <-c.life.Done():
	}
	time.AfterFunc(c.doubtTime, end)
}

func (c *v3) null(ctx context.Context) error {
	r := c.newRequest(3, procNull, c.cred)
	defer r.free()
	return c.roundTrip(ctx, r)
}

func (c *v3) root(ctx context.Context, dir string) (handle, string, error) {
	m, err := c.mounter.mount(ctx, dir)
	return m.root, m.below, err
}

func (c *v3) close(ctx context.Context) { c.mounter.unmount(ctx) }

// sizes asks on the handle that MNT returned, since some servers answer FSINFO
// for no other. A server that refuses even that gets the default sizes.
func (c *v3) sizes(ctx context.Context, root, _ handle) (read, write blockSizes, err error) {
	r := c.begin(procFSInfo, root)
	defer r.free()
	if statusOf(c.do(ctx, r)) != 0 {
		return read, write, nil
	}
	r.skipOptional(fattr3Size)
	for _, sizes := range []*blockSizes{&read, &write} {
		sizes.most, sizes.preferred = uint64(r.word()), uint64(r.word())
		r.word() // the multiple
	}
	return read, write, r.err
}

func (c *v3) getattr(ctx context.Context, h handle) (*fileInfo, error) {
	r := c.begin(procGetattr, h)
	defer r.free()
	if err := c.do(ctx, r); err != nil {
		return nil, err
	}
	info := r.fattr3()
	return info, r.err
}

func (c *v3) setattr(ctx context.Context, h handle, ch change) error {
	for _, t := range []time.Time{ch.atime, ch.mtime} {
		if !t.IsZero() && (t.Unix() < 0 || t.Unix() > math.MaxUint32) {
			return fmt.Errorf("NFS version 3 has only times from 1970 to 2106: %w", fs.ErrInvalid)
		}
	}
	r := c.begin(procSetattr, h)
	defer r.free()
	r.putSattr3(ch)
	r.putBool(false) // no guard
	return c.doChange(ctx, r, fileScope(h))
}

func (c *v3) access(ctx context.Context, h handle, want uint32) (uint32, error) {
	r := c.begin(procAccess, h)
	defer r.free()
	r.putWords(want)
	if err := c.do(ctx, r); err != nil {
		return 0, err
	}
	r.skipOptional(fattr3Size)
	granted := r.word()
	return granted, r.err
}

func (c *v3) space(ctx context.Context, h handle) (Space, error) {
	r := c.begin(procFSStat, h)
	defer r.free()
	if err := c.do(ctx, r); err != nil {
		return Space{}, err
	}
	r.skipOptional(fattr3Size)
	space := Space{Total: r.uint64(), Free: r.uint64(), Available: r.uint64(), Files: r.uint64(), FreeFiles: r.uint64()}
	return space, r.err
}

func (c *v3) readlink(ctx context.Context, h handle) (string, error) {
	r := c.begin(procReadlink, h)
	defer r.free()
	r.call.MaxReply += maxPath
	if err := c.do(ctx, r); err != nil {
		return "", err
	}
	r.skipOptional(fattr3Size)
	target := r.string(maxPath)
	return target, r.err
}

func (c *v3) lookup(ctx context.Context, dir handle, name string) (handle, *fileInfo, error) {
	r := c.begin(procLookup, dir)
	defer r.free()
	r.putString(name)
	if err := c.do(ctx, r); err != nil {
		return "", nil, err
	}
	h, info := r.handle(), r.postOpAttr()
	if r.err != nil || info != nil {
		return h, info, r.err
	}
	info, err := c.getattr(ctx, h)
	return h, info, err
}

func (c *v3) readdir(ctx context.Context, dir handle, at *cursor) ([]dirEntry, error) {
	if !c.noPlus.Load() {
		entries, err := c.list(ctx, procReaddirPlus, dir, at)
		if !errors.Is(err, statusNotSupp) {
			return entries, err
		}
		c.noPlus.Store(true)
	}
	return c.list(ctx, procReaddir, dir, at)
}

func (c *v3) list(ctx context.Context, procedure uint32, dir handle, at *cursor) (entries []dirEntry, err error) {
	r := c.begin(procedure, dir)
	defer r.free()
	r.putUint64(at.cookie)
	r.putUint64(at.verifier)
	r.putWords(listSize)
	if procedure == procReaddirPlus {
		r.putWords(listSize)
	}
	r.call.MaxReply += listSize
	if err := c.do(ctx, r); err != nil {
		return nil, err
	}
	r.skipOptional(fattr3Size)
	next := cursor{cookie: at.cookie, verifier: r.uint64()}
	for r.bool() {
		r.uint64() // the file's ID
		e := dirEntry{name: r.string(maxPath)}
		next.cookie = r.uint64()
		if procedure == procReaddirPlus {
			e.info = r.postOpAttr()
			if r.bool() {
				r.opaque(maxHandle)
			}
		}
		entries = append(entries, e)
	}
	next.eof = r.bool()
	if r.err != nil {
		return nil, r.err
	}
	*at = next
	return entries, nil
}

func (c *v3) create(ctx context.Context, dir handle, name string, perm fs.FileMode, exclusive bool) (handle, error) {
	if exclusive {
		h, err := c.createFile(ctx, dir, name, nil)
		if err == nil {
			// The server has kept the verifier in the file's times (RFC 1813, section 3.3.8).
			return h, c.setattr(ctx, h, change{mode: &perm, touch: true})
		}
		if !errors.Is(err, statusNotSupp) {
			return "", err
		}
	}
	return c.createFile(ctx, dir, name, &perm)
}

// createFile sends a CREATE that is GUARDED, or if perm is nil, EXCLUSIVE.
func (c *v3) createFile(ctx context.Context, dir handle, name string, perm *fs.FileMode) (handle, error) {
	r := c.begin(procCreate, dir)
	defer r.free()
	r.putString(name)
	if perm == nil {
		r.putWords(createExclusive)
		r.putUint64(createVerifier())
	} else {
		r.putWords(createGuarded)
		r.putSattr3(change{mode: perm})
	}
	if err := c.doChange(ctx, r, entryScope(dir, name)); err != nil {
		return "", err
	}
	if r.bool() {
		h := r.handle()
		return h, r.err
	}
	h, _, err := c.lookup(ctx, dir, name) // The handle is optional.
	return h, err
}

func (c *v3) mkdir(ctx context.Context, dir handle, name string, perm fs.FileMode) error {
	r := c.begin(procMkdir, dir)
	defer r.free()
	r.putString(name)
	r.putSattr3(change{mode: &perm})
	return c.doChange(ctx, r, entryScope(dir, name))
}

func (c *v3) symlink(ctx context.Context, dir handle, name, target string) error {
	r := c.begin(procSymlink, dir)
	defer r.free()
	r.putString(name)
	r.putSattr3(change{})
	r.putString(target)
	return c.doChange(ctx, r, entryScope(dir, name))
}

func (c *v3) link(ctx context.Context, h, dir handle, name string) error {
	r := c.begin(procLink, h)
	defer r.free()
	r.putHandle(dir)
	r.putString(name)
	return c.doChange(ctx, r, entryScope(dir, name))
}

func (c *v3) remove(ctx context.Context, dir handle, name string, isDir bool) error {
	procedure := uint32(procRemove)
	if isDir {
		procedure = procRmdir
	}
	r := c.begin(procedure, dir)
	defer r.free()
	r.putString(name)
	return c.doChange(ctx, r, entryScope(dir, name))
}

func (c *v3) rename(ctx context.Context, fromDir handle, from string, toDir handle, to string) error {
	r := c.begin(procRename, fromDir)
	defer r.free()
	r.putString(from)
	r.putHandle(toDir)
	r.putString(to)
	return c.doChange(ctx, r, entryScope(fromDir, from), entryScope(toDir, to))
}

func (c *v3) read(ctx context.Context, h handle, offset int64, buf []byte) (n int, eof bool, err error) {
	r := c.begin(procRead, h)
	defer r.free()
	r.putUint64(uint64(offset))
	r.putWords(uint32(len(buf)))
	r.expectData(buf)
	if err := c.do(ctx, r); err != nil {
		return 0, false, err
	}
	r.skipOptional(fattr3Size)
	count, eof, n := r.word(), r.bool(), r.data()
	if r.err == nil && count != uint32(n) {
		return 0, false, badReply("a READ counts %d bytes and has %d", count, n)
	}
	return n, eof, r.err
}

func (c *v3) write(ctx context.Context, h handle, offset int64, data []byte, how stability) (written, error) {
	r := c.begin(procWrite, h)
	defer r.free()
	r.putUint64(uint64(offset))
	r.putWords(uint32(len(data)), uint32(how))
	r.putData(data)
	if err := c.doChange(ctx, r, byteScope(h, offset, len(data))); err != nil {
		return written{}, err
	}
	r.skipWccData()
	w := r.written()
	return w, r.err
}

func (c *v3) commit(ctx context.Context, h handle) (uint64, error) {
	r := c.begin(procCommit, h)
	defer r.free()
	r.putWords(0, 0, 0) // An offset and a count of 0 mean the whole file.
	if err := c.do(ctx, r); err != nil {
		return 0, err
	}
	r.skipWccData()
	verifier := r.uint64()
	return verifier, r.err
}

// The structures of RFC 1813, section 2.6.

func (d *decoder) fattr3() *fileInfo {
	i := &fileInfo{mode: d.fileType() | d.permissions()}
	i.attr.Links = d.word()
	i.attr.UID, i.attr.GID = d.word(), d.word()
	i.size, i.attr.Used = d.size(), d.uint64()
	i.attr.Major, i.attr.Minor = d.word(), d.word()
	i.attr.FSID, i.attr.FileID = d.uint64(), d.uint64()
	i.attr.AccessTime, i.mtime, i.attr.ChangeTime = d.time3(), d.time3(), d.time3()
	return i
}

func (d *decoder) time3() time.Time { return time.Unix(int64(d.word()), int64(d.word())) }

// postOpAttr returns nil if the server left the attributes out.
func (d *decoder) postOpAttr() *fileInfo {
	if d.bool() {
		return d.fattr3()
	}
	return nil
}

func (d *decoder) skipOptional(size int) {
	if d.bool() {
		d.take(size)
	}
}

func (d *decoder) skipWccData() {
	d.skipOptional(wccAttrSize)
	d.skipOptional(fattr3Size)
}

func (e *encoder) putSattr3(c change) {
	const dontChange, setToServerTime, setToClientTime = 0, 1, 2
	if e.putBool(c.mode != nil) {
		e.putPermissions(*c.mode)
	}
	e.putWords(0, 0) // no owner and no group
	if e.putBool(c.size != nil) {
		e.putUint64(uint64(*c.size))
	}
	for _, t := range []time.Time{c.atime, c.mtime} {
		switch {
		case c.touch:
			e.putWords(setToServerTime)
		case t.IsZero():
			e.putWords(dontChange)
		default:
			e.putWords(setToClientTime, uint32(t.Unix()), uint32(t.Nanosecond()))
		}
	}
}
