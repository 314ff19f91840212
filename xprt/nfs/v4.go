package nfs

import (
	"context"
	"io/fs"
	"strconv"
	"time"
)

// The operations of version 4.1 (RFC 8881, section 18).
const (
	opAccess          = 3
	opClose           = 4
	opCommit          = 5
	opCreate          = 6
	opGetattr         = 9
	opGetFH           = 10
	opLink            = 11
	opLookup          = 15
	opOpen            = 18
	opPutFH           = 22
	opPutRootFH       = 24
	opRead            = 25
	opReaddir         = 26
	opReadlink        = 27
	opRemove          = 28
	opRename          = 29
	opSaveFH          = 32
	opSetattr         = 34
	opWrite           = 38
	opExchangeID      = 42
	opCreateSession   = 43
	opDestroySession  = 44
	opSequence        = 53
	opDestroyClientID = 57
	opReclaimComplete = 58
)

const (
	stateIDSize    = 16
	changeInfoSize = 20

	// attrReply bounds a reply with a handle and a file's attributes, whose
	// owner and group are strings.
	attrReply = smallReply + 1024
)

// begin starts a COMPOUND on the file h, up to the code of its main operation.
func (c *v4) begin(h handle, op uint32) *request {
	r := c.newSequence()
	r.putOp(opPutFH)
	r.putHandle(h)
	r.putOp(op)
	return r
}

// do sends a COMPOUND that begin started. It leaves the decoder at the result
// of op, or failed, and returns the decoder's error.
func (c *v4) do(ctx context.Context, r *request, op uint32) error {
	c.send(ctx, r)
	r.result(opPutFH)
	r.result(op)
	return r.err
}

// putAnonymous appends the anonymous state ID (RFC 8881, section 8.2.3). With
// it READ, WRITE and SETATTR need no OPEN, as in version 3. So the server holds
// nothing for this client's files, and a restart leaves nothing to reclaim.
func (e *encoder) putAnonymous() { e.putWords(0, 0, 0, 0) }

func (c *v4) root(ctx context.Context, dir string) (handle, string, error) {
	r := c.newSequence()
	defer r.free()
	r.putOp(opPutRootFH)
	r.putOp(opGetFH)
	c.send(ctx, r)
	r.result(opPutRootFH)
	r.result(opGetFH)
	h := r.handle()
	return h, dir, r.err
}

// sizes also learns the lease time, and starts to renew the lease.
func (c *v4) sizes(ctx context.Context, _, mounted handle) (read, write blockSizes, err error) {
	a, err := c.attributes(ctx, mounted, 1<<attrLeaseTime|1<<attrMaxRead|1<<attrMaxWrite)
	if err != nil {
		return read, write, err
	}
	c.keepLease(a.lease)
	s := c.session.Load()
	return within(a.maxRead, s.maxReply), within(a.maxWrite, s.maxCall), nil
}

// within returns the sizes for a file system's stated maximum, in a session that
// has room for so many bytes of data.
func within(stated uint64, room uint32) blockSizes {
	if stated == 0 {
		stated = defaultBlock
	}
	return blockSizes{most: min(stated, uint64(room))}
}

func (c *v4) attributes(ctx context.Context, h handle, mask uint64) (*attrs4, error) {
	r := c.begin(h, opGetattr)
	defer r.free()
	r.putBitmap(mask)
	r.call.MaxReply = attrReply
	if err := c.do(ctx, r, opGetattr); err != nil {
		return nil, err
	}
	a := r.fattr4()
	return a, r.err
}

func (c *v4) getattr(ctx context.Context, h handle) (*fileInfo, error) {
	a, err := c.attributes(ctx, h, fileAttrs)
	if err != nil {
		return nil, err
	}
	return &a.fileInfo, nil
}

func (c *v4) space(ctx context.Context, h handle) (Space, error) {
	a, err := c.attributes(ctx, h, spaceAttrs)
	if err != nil {
		return Space{}, err
	}
	return a.space, nil
}

func (c *v4) setattr(ctx context.Context, h handle, ch change) error {
	r := c.begin(h, opSetattr)
	defer r.free()
	r.onlyOnce(fileScope(h))
	r.putAnonymous()
	r.putFattr4(ch)
	return c.do(ctx, r, opSetattr)
}

func (c *v4) access(ctx context.Context, h handle, want uint32) (uint32, error) {
	r := c.begin(h, opAccess)
	defer r.free()
	r.putWords(want)
	if err := c.do(ctx, r, opAccess); err != nil {
		return 0, err
	}
	checked, granted := r.word(), r.word()
	return granted | want&^checked, r.err
}

// readlink offers no Write chunk, which Linux's server fills wrongly.
func (c *v4) readlink(ctx context.Context, h handle) (string, error) {
	r := c.begin(h, opReadlink)
	defer r.free()
	r.call.MaxReply += maxPath
	if err := c.do(ctx, r, opReadlink); err != nil {
		return "", err
	}
	target := r.string(maxPath)
	return target, r.err
}

func (c *v4) lookup(ctx context.Context, dir handle, name string) (handle, *fileInfo, error) {
	r := c.begin(dir, opLookup)
	defer r.free()
	r.putString(name)
	r.putOp(opGetFH)
	r.putOp(opGetattr)
	r.putBitmap(fileAttrs)
	r.call.MaxReply = attrReply
	if err := c.do(ctx, r, opLookup); err != nil {
		return "", nil, err
	}
	r.result(opGetFH)
	h := r.handle()
	r.result(opGetattr)
	a := r.fattr4()
	return h, &a.fileInfo, r.err
}

func (c *v4) readdir(ctx context.Context, dir handle, at *cursor) (entries []dirEntry, err error) {
	size := min(listSize, c.session.Load().maxReply)
	r := c.begin(dir, opReaddir)
	defer r.free()
	r.putUint64(at.cookie)
	r.putUint64(at.verifier)
	r.putWords(size, size)
	// With rdattr_error, one entry that cannot be examined does not fail the rest.
	r.putBitmap(fileAttrs | 1<<attrReadError)
	r.call.MaxReply += int(size)
	if err := c.do(ctx, r, opReaddir); err != nil {
		return nil, err
	}
	next := cursor{cookie: at.cookie, verifier: r.uint64()}
	for r.bool() {
		next.cookie = r.uint64()
		e := dirEntry{name: r.string(maxPath)}
		if a := r.fattr4(); a.mask&(1<<attrType) != 0 {
			e.info = &a.fileInfo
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

// create makes a regular file, which only OPEN can (RFC 8881, section 18.16). The
// same COMPOUND closes it, so that not even a cancelled call leaves it open.
func (c *v4) create(ctx context.Context, dir handle, name string, perm fs.FileMode, exclusive bool) (handle, error) {
	const (
		shareWrite, wantNoDelegation, denyNone = 0x2, 0x400, 0
		openCreate, claimName                  = 1, 0
	)
	r := c.begin(dir, opOpen)
	defer r.free()
	r.onlyOnce(entryScope(dir, name))
	r.putWords(0, shareWrite|wantNoDelegation, denyNone)
	r.putUint64(c.session.Load().clientID)
	r.putString(strconv.FormatUint(c.owners.Add(1), 10))
	if exclusive {
		r.putWords(openCreate, createExclusive41)
		r.putUint64(createVerifier())
	} else {
		r.putWords(openCreate, createGuarded)
	}
	r.putFattr4(change{mode: &perm})
	r.putWords(claimName)
	r.putString(name)
	r.putOp(opGetFH)
	r.putOp(opClose)
	r.putWords(0, 1, 0, 0, 0) // no sequence number, and the state ID that means the OPEN's
	if err := c.do(ctx, r, opOpen); err != nil {
		return "", err
	}
	r.take(stateIDSize + changeInfoSize + 4)
	r.bitmap()
	r.noDelegation()
	r.result(opGetFH)
	h := r.handle()
	if exclusive && r.err == nil {
		return h, c.setattr(ctx, h, change{touch: true}) // The times have held the verifier.
	}
	return h, r.err
}

// noDelegation decodes an open_delegation4, which must say that there is none.
func (d *decoder) noDelegation() {
	const none, noneWithReason, contention, resource = 0, 3, 1, 2
	switch d.word() {
	case none:
	case noneWithReason:
		if why := d.word(); why == contention || why == resource {
			d.bool()
		}
	default:
		d.fail(badReply("it has a delegation that was not wanted"))
	}
}

func (c *v4) mkdir(ctx context.Context, dir handle, name string, perm fs.FileMode) error {
	r := c.begin(dir, opCreate)
	defer r.free()
	r.onlyOnce(entryScope(dir, name))
	r.putWords(typeDirectory)
	r.putString(name)
	r.putFattr4(change{mode: &perm})
	return c.do(ctx, r, opCreate)
}

func (c *v4) symlink(ctx context.Context, dir handle, name, target string) error {
	r := c.begin(dir, opCreate)
	defer r.free()
	r.onlyOnce(entryScope(dir, name))
	r.putWords(typeSymlink)
	r.putString(target)
	r.putString(name)
	r.putFattr4(change{mode: new(fs.ModePerm)})
	return c.do(ctx, r, opCreate)
}

func (c *v4) remove(ctx context.Context, dir handle, name string, _ bool) error {
	r := c.begin(dir, opRemove)
	defer r.free()
	r.onlyOnce(entryScope(dir, name))
	r.putString(name)
	return c.do(ctx, r, opRemove)
}

func (c *v4) link(ctx context.Context, h, dir handle, name string) error {
	return c.withTwoFiles(ctx, opLink, h, dir, name)
}

func (c *v4) rename(ctx context.Context, fromDir handle, from string, toDir handle, to string) error {
	return c.withTwoFiles(ctx, opRename, fromDir, toDir, from, to)
}

// withTwoFiles runs an operation that takes the saved handle and the current one.
func (c *v4) withTwoFiles(ctx context.Context, op uint32, saved, current handle, names ...string) error {
	r := c.begin(saved, opSaveFH)
	defer r.free()
	r.putOp(opPutFH)
	r.putHandle(current)
	r.putOp(op)
	r.onlyOnce(entryScope(current, names[len(names)-1]))
	if op == opRename {
		r.touches[1] = entryScope(saved, names[0])
	}
	for _, name := range names {
		r.putString(name)
	}
	if err := c.do(ctx, r, opSaveFH); err != nil {
		return err
	}
	r.result(opPutFH)
	r.result(op)
	return r.err
}

func (c *v4) read(ctx context.Context, h handle, offset int64, buf []byte) (n int, eof bool, err error) {
	r := c.begin(h, opRead)
	defer r.free()
	r.putAnonymous()
	r.putUint64(uint64(offset))
	r.putWords(uint32(len(buf)))
	r.expectData(buf)
	if err := c.do(ctx, r, opRead); err != nil {
		return 0, false, err
	}
	eof, n = r.bool(), r.data()
	return n, eof, r.err
}

func (c *v4) write(ctx context.Context, h handle, offset int64, data []byte, how stability) (written, error) {
	r := c.begin(h, opWrite)
	defer r.free()
	r.changes(byteScope(h, offset, len(data)))
	r.putAnonymous()
	r.putUint64(uint64(offset))
	r.putWords(uint32(how))
	r.putData(data)
	if err := c.do(ctx, r, opWrite); err != nil {
		return written{}, err
	}
	w := r.written()
	return w, r.err
}

func (c *v4) commit(ctx context.Context, h handle) (uint64, error) {
	r := c.begin(h, opCommit)
	defer r.free()
	r.putWords(0, 0, 0) // An offset and a count of 0 mean the whole file.
	if err := c.do(ctx, r, opCommit); err != nil {
		return 0, err
	}
	verifier := r.uint64()
	return verifier, r.err
}

// keepLease renews the lease, three times in each lease time, until the mount
// ends. That also finds out about a restart of the server, whose grace time can
// end once all its clients have come back.
func (c *v4) keepLease(lease time.Duration) {
	const usualLease = 90 * time.Second
	if lease == 0 {
		lease = usualLease
	}
	c.spawn(func() {
		ticker := time.NewTicker(lease / 3)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				r := c.newSequence()
				c.send(c.background, r) // After a failure the next tick tries again.
				r.free()
			case <-c.background.Done():
				return
			}
		}
	})
}
