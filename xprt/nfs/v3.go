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
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

const (
	// longestDoubt ends the wait for a Conn that never calls Settled. The transport
	// gives up on a reply sooner.
	longestDoubt = 6 * time.Minute

	fattr3Size  = 84
	wccAttrSize = 24
)

// v3 is NFS version 3 (RFC 1813), with its MOUNT protocol.
type v3 struct {
	*caller
	cred    rpcmsg.Auth
	mounter *mounter
	guesses guesses

	// noPlus is set once the server has said that it lacks READDIRPLUS.
	noPlus atomic.Bool
}

// begin starts a call. The first argument of each is a handle.
func (c *v3) begin(procedure uint32, h handle) *request {
	return c.beginIn(nfsproto.ProgramNFS, procedure, h)
}

func (c *v3) beginIn(program, procedure uint32, h handle) *request {
	r := c.newRequest(program, 3, procedure, c.cred)
	r.putHandle(h)
	return r
}

// do makes the call, again for as long as the server asks for that. It leaves
// the decoder past the status, or failed, and returns the decoder's error.
func (c *v3) do(ctx context.Context, r *request) error {
	for c.roundTrip(ctx, r) == nil {
		status := Status(r.res.Word())
		if status == nfsproto.OK {
			break
		}
		var err error = refusal{status, nfsproto.NFS3}
		if status == nfsproto.ErrDelay {
			err = c.backOff(ctx, &r.pacer, err)
		}
		if err != nil {
			return r.fail(err)
		}
	}
	return r.err()
}

// doChange is do for a call that changes something. Version 3 has no way to ask
// what became of a sending. So the change is in doubt until the reply to each has
// come, and where none can, until Config.DoubtTime has passed.
func (c *v3) doChange(ctx context.Context, r *request, touches ...scope) error {
	r.changes(touches...)
	if err := c.inTurn(ctx, r); err != nil {
		return err
	}
	r.call.Settled = r.sendings.settled
	err := c.do(ctx, r)
	switch {
	case r.reply == nil && errors.Is(err, xprt.ErrMayHaveRun):
		s, repeated, end := r.sendings, r.repeated, c.doubts.add(r.touches)
		sent := s.count.Load() > 0 || !repeated // Otherwise it was sent only by a route that has failed.
		r.forgetSendings()
		c.background.spawn(func() {
			if sent && c.awaitReply(s) && !repeated {
				end()
			} else {
				time.AfterFunc(c.DoubtTime, end)
			}
		})
	case r.repeated:
		time.AfterFunc(c.DoubtTime, c.doubts.add(r.touches))
		err = mayHaveRun(err) // A refusal may be only of the repeat: a second REMOVE finds no file.
	}
	return err
}

// awaitReply reports whether the server has answered a call that was abandoned.
func (c *v3) awaitReply(s *sendings) bool {
	select {
	case err := <-s.outcome:
		return err == nil
	case <-time.After(longestDoubt):
	case <-c.life.Done():
	}
	return false
}

func (c *v3) null(ctx context.Context) error {
	r := c.newRequest(nfsproto.ProgramNFS, 3, nfsproto.ProcNull, c.cred)
	defer r.free()
	return c.roundTrip(ctx, r)
}

func (c *v3) root(ctx context.Context, dir string) (handle, string, error) {
	c.guesses.clear()
	m, err := c.mounter.mount(ctx, dir)
	return m.root, m.below, err
}

func (c *v3) close(ctx context.Context) { c.mounter.unmount(ctx) }

// sizes asks on the handle that MNT returned, since some servers answer FSINFO
// for no other. A server that refuses even that gets the default sizes.
func (c *v3) sizes(ctx context.Context, root, _ handle) (read, write blockSizes, err error) {
	r := c.begin(nfsproto.ProcFSInfo, root)
	defer r.free()
	if statusOf(c.do(ctx, r)) != 0 {
		return read, write, nil
	}
	r.skipOptional(fattr3Size)
	for _, sizes := range []*blockSizes{&read, &write} {
		sizes.most, sizes.preferred = uint64(r.res.Word()), uint64(r.res.Word())
		r.res.Word() // the multiple
	}
	return read, write, r.err()
}

func (c *v3) getattr(ctx context.Context, h handle) (*fileInfo, error) {
	r := c.begin(nfsproto.ProcGetattr, h)
	defer r.free()
	if err := c.do(ctx, r); err != nil {
		return nil, err
	}
	info := r.fattr3()
	return info, r.err()
}

func (c *v3) setattr(ctx context.Context, f fileRef, ch change) error {
	for _, t := range []time.Time{ch.atime, ch.mtime} {
		if !t.IsZero() && (t.Unix() < 0 || t.Unix() > math.MaxUint32) {
			return fmt.Errorf("NFS version 3 has only times from 1970 to 2106: %w", fs.ErrInvalid)
		}
	}
	r := c.begin(nfsproto.ProcSetattr, f.handle)
	defer r.free()
	r.sticky = f.handle
	r.putSattr3(ch)
	r.args.Bool(false) // no guard
	return c.doChange(ctx, r, fileScope(f.handle))
}

func (c *v3) space(ctx context.Context, h handle) (Space, error) {
	r := c.begin(nfsproto.ProcFSStat, h)
	defer r.free()
	if err := c.do(ctx, r); err != nil {
		return Space{}, err
	}
	r.skipOptional(fattr3Size)
	d := &r.res
	space := Space{Total: d.Uint64(), Free: d.Uint64(), Available: d.Uint64(), Files: d.Uint64(), FreeFiles: d.Uint64()}
	return space, r.err()
}

func (c *v3) readlink(ctx context.Context, h handle) (string, error) {
	r := c.begin(nfsproto.ProcReadlink, h)
	defer r.free()
	r.call.MaxReply += nfsproto.MaxPath
	if err := c.do(ctx, r); err != nil {
		return "", err
	}
	r.skipOptional(fattr3Size)
	target := r.res.String(nfsproto.MaxPath)
	return target, r.err()
}

func (c *v3) lookup(ctx context.Context, dir handle, name string) (handle, *fileInfo, error) {
	r := c.begin(nfsproto.ProcLookup, dir)
	defer r.free()
	r.args.String(name)
	if err := c.do(ctx, r); err != nil {
		return "", nil, err
	}
	h, info := decodeHandle(&r.res), r.postOpAttr()
	if r.res.Err != nil || info != nil {
		return h, info, r.err()
	}
	info, err := c.getattr(ctx, h)
	return h, info, err
}

func (c *v3) readdir(ctx context.Context, at *cursor) ([]dirEntry, error) {
	if !c.noPlus.Load() {
		entries, err := c.list(ctx, nfsproto.ProcReaddirPlus, at)
		if !errors.Is(err, statusNotSupp) {
			return entries, err
		}
		c.noPlus.Store(true)
	}
	return c.list(ctx, nfsproto.ProcReaddir, at)
}

func (c *v3) list(ctx context.Context, procedure uint32, at *cursor) (entries []dirEntry, err error) {
	r := c.begin(procedure, at.dir)
	defer r.free()
	r.sticky = at.dir // A cookie may mean nothing to another server.
	r.args.Uint64(at.cookie)
	r.args.Uint64(at.verifier)
	r.args.Word(listSize)
	if procedure == nfsproto.ProcReaddirPlus {
		r.args.Word(listSize)
	}
	r.call.MaxReply += listSize
	if err := c.do(ctx, r); err != nil {
		return nil, err
	}
	r.skipOptional(fattr3Size)
	next := cursor{dir: at.dir, cookie: at.cookie, verifier: r.res.Uint64()}
	for r.res.Bool() {
		r.res.Uint64() // the file's ID
		e := dirEntry{name: r.res.String(nfsproto.MaxPath)}
		next.cookie = r.res.Uint64()
		if procedure == nfsproto.ProcReaddirPlus {
			e.info = r.postOpAttr()
			if r.res.Bool() {
				e.handle = decodeHandle(&r.res)
			}
		}
		entries = append(entries, e)
	}
	next.eof = r.res.Bool()
	if err := r.err(); err != nil {
		return nil, err
	}
	*at = next
	return entries, nil
}

func (c *v3) open(ctx context.Context, p place, how opening) (o opened, err error) {
	if !p.missing {
		return opened{fileRef: fileRef{handle: p.handle}, info: p.info}, c.checkAccess(ctx, p, how.access)
	}
	if how.exclusive {
		o.handle, err = c.create(ctx, p, nil)
		if err == nil {
			// The server has kept the verifier in the file's times (RFC 1813, section 3.3.8).
			return o, mayHaveRun(c.setattr(ctx, o.fileRef, change{mode: &how.perm, touch: true}))
		}
		if !errors.Is(err, statusNotSupp) {
			return o, err
		}
	}
	o.handle, err = c.create(ctx, p, &how.perm)
	return o, err
}

// checkAccess brings an error forward to the open, where a caller expects it. The
// server checks each READ and WRITE anyway.
func (c *v3) checkAccess(ctx context.Context, p place, access uint32) error {
	const readableByAll = 0o444
	var want uint32
	if access&nfsproto.ShareRead != 0 && p.info.mode&readableByAll != readableByAll {
		want |= nfsproto.AccessRead
	}
	if access&nfsproto.ShareWrite != 0 {
		want |= nfsproto.AccessModify
	}
	if want == 0 {
		return nil
	}
	r := c.begin(nfsproto.ProcAccess, p.handle)
	defer r.free()
	r.args.Word(want)
	if err := c.do(ctx, r); errors.Is(err, statusNotSupp) {
		return nil
	}
	r.skipOptional(fattr3Size)
	if granted := r.res.Word(); r.res.Err == nil && granted&want != want {
		return statusAccess
	}
	return r.err()
}

// create sends a CREATE that is GUARDED, or if perm is nil, EXCLUSIVE.
func (c *v3) create(ctx context.Context, p place, perm *fs.FileMode) (handle, error) {
	r := c.begin(nfsproto.ProcCreate, p.dir)
	defer r.free()
	r.args.String(p.name)
	if perm == nil {
		r.args.Word(nfsproto.CreateExclusive)
		r.args.Uint64(createVerifier())
	} else {
		r.args.Word(nfsproto.CreateGuarded)
		r.putSattr3(change{mode: perm})
	}
	return c.doMake(ctx, r, p.dir, p.name)
}

func (c *v3) make(ctx context.Context, dir handle, name string, n node) (handle, error) {
	procedure := uint32(nfsproto.ProcMknod)
	switch n.mode.Type() {
	case fs.ModeDir:
		procedure = nfsproto.ProcMkdir
	case fs.ModeSymlink:
		procedure = nfsproto.ProcSymlink
	}
	r := c.begin(procedure, dir)
	defer r.free()
	r.args.String(name)
	if procedure == nfsproto.ProcMknod {
		r.args.Word(nfsproto.TypeOfMode(n.mode))
	}
	r.putSattr3(change{mode: &n.mode})
	switch {
	case n.mode&fs.ModeSymlink != 0:
		r.args.String(n.target)
	case n.mode&fs.ModeDevice != 0:
		r.args.Words(n.major, n.minor)
	}
	h, err := c.doMake(ctx, r, dir, name)
	if procedure == nfsproto.ProcSymlink && statusOf(err) == nfsproto.ErrIO {
		// rclone makes the link, and then fails if it cannot follow that to set the mode.
		if h, _, lookupErr := c.lookup(ctx, dir, name); lookupErr == nil {
			if target, _ := c.readlink(ctx, h); target == n.target {
				return h, nil
			}
		}
	}
	return h, err
}

// doMake sends a call that makes a file, and returns the file's handle.
func (c *v3) doMake(ctx context.Context, r *request, dir handle, name string) (handle, error) {
	if err := c.doChange(ctx, r, entryScope(dir, name)); err != nil {
		return "", err
	}
	if r.res.Bool() {
		h := decodeHandle(&r.res)
		return h, r.err()
	}
	h, _, err := c.lookup(ctx, dir, name) // The handle is optional.
	return h, err
}

func (c *v3) link(ctx context.Context, h, dir handle, name string) error {
	r := c.begin(nfsproto.ProcLink, h)
	defer r.free()
	r.putHandle(dir)
	r.args.String(name)
	return c.doChange(ctx, r, entryScope(dir, name))
}

func (c *v3) remove(ctx context.Context, dir handle, name string, isDir bool) error {
	procedure := uint32(nfsproto.ProcRemove)
	if isDir {
		procedure = nfsproto.ProcRmdir
	}
	r := c.begin(procedure, dir)
	defer r.free()
	defer c.guesses.forget(dir, name)
	r.args.String(name)
	return c.doChange(ctx, r, entryScope(dir, name))
}

func (c *v3) rename(ctx context.Context, fromDir handle, from string, toDir handle, to string) error {
	r := c.begin(nfsproto.ProcRename, fromDir)
	defer r.free()
	defer c.guesses.forget(fromDir, from)
	defer c.guesses.forget(toDir, to)
	r.args.String(from)
	r.putHandle(toDir)
	r.args.String(to)
	return c.doChange(ctx, r, entryScope(fromDir, from), entryScope(toDir, to))
}

func (c *v3) read(ctx context.Context, f fileRef, offset int64, buf []byte) (n int, eof bool, err error) {
	r := c.begin(nfsproto.ProcRead, f.handle)
	defer r.free()
	r.expectData(offset, buf)
	if err := c.do(ctx, r); err != nil {
		return 0, false, err
	}
	r.skipOptional(fattr3Size)
	count, eof, n := r.res.Word(), r.res.Bool(), r.data()
	if r.res.Err == nil && count != uint32(n) {
		return 0, false, badReply("a READ counts %d bytes and has %d", count, n)
	}
	return n, eof, r.err()
}

func (c *v3) write(ctx context.Context, f fileRef, offset int64, data []byte, how stability) (written, error) {
	r := c.begin(nfsproto.ProcWrite, f.handle)
	defer r.free()
	r.sticky = f.handle
	r.args.Uint64(uint64(offset))
	r.args.Words(uint32(len(data)), uint32(how))
	r.putData(data)
	if err := c.doChange(ctx, r, byteScope(f.handle, offset, len(data))); err != nil {
		return written{}, err
	}
	r.skipWccData()
	w := r.written()
	return w, r.err()
}

func (c *v3) commit(ctx context.Context, h handle) (uint64, error) {
	r := c.begin(nfsproto.ProcCommit, h)
	defer r.free()
	r.sticky = h
	r.args.Words(0, 0, 0) // An offset and a count of 0 mean the whole file.
	if err := c.do(ctx, r); err != nil {
		return 0, err
	}
	r.skipWccData()
	verifier := r.verifier()
	return verifier, r.err()
}

// The structures of RFC 1813, section 2.6.

func (r *request) fattr3() *fileInfo {
	d := &r.res
	i := &fileInfo{mode: nfsproto.ModeOfType(d.Word()) | nfsproto.ModeOfPerm(d.Word())}
	i.attr.Links = d.Word()
	i.attr.UID, i.attr.GID = d.Word(), d.Word()
	i.size, i.attr.Used = decodeSize(d), d.Uint64()
	i.attr.Major, i.attr.Minor = d.Word(), d.Word()
	i.attr.FSID, i.attr.FileID = d.Uint64(), d.Uint64()
	i.attr.AccessTime = d.Time3()
	i.mtime, i.attr.ChangeTime = d.Time3(), d.Time3()
	return i
}

// postOpAttr returns nil if the server left the attributes out.
func (r *request) postOpAttr() *fileInfo {
	if r.res.Bool() {
		return r.fattr3()
	}
	return nil
}

func (r *request) skipOptional(size int64) {
	if r.res.Bool() {
		r.res.Take(size)
	}
}

func (r *request) skipWccData() {
	r.skipOptional(wccAttrSize)
	r.skipOptional(fattr3Size)
}

func (r *request) putSattr3(c change) {
	e := &r.args
	if e.Bool(c.mode != nil) {
		e.Word(nfsproto.PermOfMode(*c.mode))
	}
	for _, id := range []*uint32{c.uid, c.gid} {
		if e.Bool(id != nil) {
			e.Word(*id)
		}
	}
	if e.Bool(c.size != nil) {
		e.Uint64(uint64(*c.size))
	}
	for _, t := range []time.Time{c.atime, c.mtime} {
		switch {
		case c.touch:
			e.Word(nfsproto.TimeServer3)
		case t.IsZero():
			e.Word(nfsproto.TimeKeep3)
		default:
			e.Words(nfsproto.TimeClient3, uint32(t.Unix()), uint32(t.Nanosecond()))
		}
	}
}
