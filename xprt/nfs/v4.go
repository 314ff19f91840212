package nfs

import (
	"context"
	"io/fs"
	"slices"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

const (
	changeInfoSize = 20

	// attrReply is the room for a handle and a file's attributes, whose owner and
	// group are strings.
	attrReply = 1024

	// otherOps is the most operations that a COMPOUND has besides a path's LOOKUPs.
	otherOps = 6

	// These are the size of the READ that prime sends, and the least that calls for it.
	primingRead, primedFrom = maxBlock + 32<<10, 128 << 10
)

// begin starts a COMPOUND on the file h, up to the code of its main operation.
func (c *v4) begin(h handle, op uint32) *request {
	r := c.beginBelow(h, nil)
	r.putOp(op)
	return r
}

// do sends a COMPOUND that begin started. It leaves the decoder at the result
// of op, or failed, and returns the decoder's error.
func (c *v4) do(ctx context.Context, r *request, op uint32) error {
	c.arrive(ctx, r, nil)
	return r.result(op)
}

// beginBelow starts a COMPOUND on the file that names lead to from dir.
func (c *v4) beginBelow(dir handle, names []string) *request {
	r := c.newSequence()
	r.putOp(nfsproto.OpPutFH)
	r.putHandle(dir)
	for _, name := range names {
		r.putOp(nfsproto.OpLookup)
		r.args.String(name)
	}
	r.call.MaxReply += 8 * len(names)
	return r
}

// arrive sends a COMPOUND that beginBelow started, and leaves the decoder past the
// path's results, or failed. It returns how many of the names were found.
func (c *v4) arrive(ctx context.Context, r *request, names []string) (found int) {
	c.send(ctx, r)
	r.skipResult(nfsproto.OpPutFH)
	for found < len(names) && r.result(nfsproto.OpLookup) == nil {
		found++
	}
	return found
}

// maxNames is the longest path that fits in one COMPOUND.
func (c *v4) maxNames() int { return max(int(c.session.Load().limits.MaxOps)-otherOps, 1) }

func (r *request) putGetattr(mask nfsproto.Bitmap) {
	r.putOp(nfsproto.OpGetattr)
	r.args.Bitmap(mask)
	if mask.Has(nfsproto.AttrOwner) {
		r.call.MaxReply += attrReply
	}
}

func (r *request) getattrResult() attrs4 {
	r.skipResult(nfsproto.OpGetattr)
	return r.fattr4()
}

func (r *request) getFHResult() handle {
	r.skipResult(nfsproto.OpGetFH)
	return decodeHandle(&r.res)
}

func (c *v4) root(ctx context.Context, dir string) (handle, string, error) {
	r := c.newSequence()
	defer r.free()
	r.putOp(nfsproto.OpPutRootFH)
	r.putOp(nfsproto.OpGetFH)
	c.send(ctx, r)
	r.skipResult(nfsproto.OpPutRootFH)
	h := r.getFHResult()
	return h, dir, r.err()
}

// flavors asks by which flavors the server lets a name be reached, or if dir is empty,
// its root (RFC 8881, section 2.6.3). RPCSEC_GSS is listed as Kerberos's pseudo-flavors.
func (c *v4) flavors(ctx context.Context, dir handle, name string) (flavors []uint32, err error) {
	const rpcsecGSS, firstKerberos = 6, 390003
	r := c.newSequence()
	defer r.free()
	put, op := uint32(nfsproto.OpPutFH), uint32(nfsproto.OpSecInfo)
	if dir == "" {
		put, op = nfsproto.OpPutRootFH, nfsproto.OpSecInfoNoName
		r.putOp(put)
		r.putOp(op)
		r.args.Word(nfsproto.SecInfoCurrent)
	} else {
		r.putOp(put)
		r.putHandle(dir)
		r.putOp(op)
		r.args.String(name)
	}
	c.send(ctx, r)
	r.skipResult(put)
	r.skipResult(op)
	for n := r.res.Word(); n > 0 && r.res.Err == nil; n-- {
		flavor := r.res.Word()
		if flavor == rpcsecGSS {
			r.res.Opaque(nfsproto.MaxOpaque) // the mechanism
			r.res.Word()                     // its quality of protection
			flavor = firstKerberos + r.res.Word() - 1
		}
		flavors = append(flavors, flavor)
	}
	return flavors, r.err()
}

// sizes also learns the lease time, and starts to renew the lease.
func (c *v4) sizes(ctx context.Context, _, mounted handle) (read, write blockSizes, err error) {
	a, err := c.attributes(ctx, mounted, mountAttrs)
	if err != nil {
		return read, write, err
	}
	c.keepLease(a.lease)
	limits := c.session.Load().limits
	read = within(a.maxRead, limits.MaxResponse)
	c.needsPriming.Store(read.most >= primingRead)
	return read, within(a.maxWrite, limits.MaxRequest), nil
}

// within returns the sizes for a file system's stated maximum, in a session whose
// messages may have so many bytes.
func within(stated uint64, message uint32) blockSizes {
	if stated == 0 {
		stated = defaultBlock
	}
	return blockSizes{most: min(stated, uint64(message-overhead))}
}

func (c *v4) attributes(ctx context.Context, h handle, mask nfsproto.Bitmap) (attrs4, error) {
	r := c.beginBelow(h, nil)
	defer r.free()
	r.putGetattr(mask)
	c.arrive(ctx, r, nil)
	a := r.getattrResult()
	return a, r.err()
}

func (c *v4) getattr(ctx context.Context, h handle) (*fileInfo, error) {
	a, err := c.attributes(ctx, h, fileAttrs)
	return a.info, err
}

func (c *v4) space(ctx context.Context, h handle) (Space, error) {
	a, err := c.attributes(ctx, h, spaceAttrs)
	return a.space, err
}

func (c *v4) setattr(ctx context.Context, f fileRef, ch change) error {
	r := c.begin(f.handle, nfsproto.OpSetattr)
	defer r.free()
	r.onlyOnce(fileScope(f.handle))
	r.putState(f.state)
	r.putFattr4(ch)
	return c.do(ctx, r, nfsproto.OpSetattr)
}

// readlink offers no Write chunk, which Linux's server fills wrongly.
func (c *v4) readlink(ctx context.Context, h handle) (string, error) {
	r := c.begin(h, nfsproto.OpReadlink)
	defer r.free()
	r.call.MaxReply += nfsproto.MaxPath
	if err := c.do(ctx, r, nfsproto.OpReadlink); err != nil {
		return "", err
	}
	target := r.res.String(nfsproto.MaxPath)
	return target, r.err()
}

func (c *v4) walk(ctx context.Context, dir handle, names []string) (s step, err error) {
	names = names[:min(len(names), c.maxNames())]
	parents, last := names[:len(names)-1], names[len(names)-1]
	r := c.beginBelow(dir, parents)
	defer r.free()
	if len(parents) > 0 {
		r.putOp(nfsproto.OpGetFH)
	}
	r.putOp(nfsproto.OpLookup)
	r.args.String(last)
	r.putOp(nfsproto.OpGetFH)
	r.putGetattr(fileAttrs)

	s.found, s.dir = c.arrive(ctx, r, parents), dir
	if len(parents) > 0 {
		s.dir = r.getFHResult()
	}
	if r.result(nfsproto.OpLookup) == nil {
		s.handle, s.info = r.getFHResult(), r.getattrResult().info
	}
	switch err = r.err(); {
	case err == nil:
		s.found++
	case s.found > 0 && slices.Contains([]Status{nfsproto.ErrSymlink, nfsproto.ErrNotDir}, statusOf(err)):
		return c.walk(ctx, dir, names[:s.found]) // The last that was found is no directory.
	}
	return s, err
}

// readStart reads the start of the file that names lead to, without opening it. It
// uses the anonymous state ID (RFC 8881, section 8.2.3), which a server may refuse.
func (c *v4) readStart(ctx context.Context, dir handle, names []string, buf []byte) (o opened, err error) {
	r := c.beginBelow(dir, names)
	defer r.free()
	r.putOp(nfsproto.OpGetFH)
	r.putGetattr(openAttrs)
	r.putOp(nfsproto.OpRead)
	r.putState(nil)
	r.expectData(0, buf)
	c.arrive(ctx, r, names)
	o.handle, o.info = r.getFHResult(), r.getattrResult().info
	o.read, o.eof = r.readResult()
	return o, r.err()
}

func (r *request) readResult() (n int, eof bool) {
	r.skipResult(nfsproto.OpRead)
	eof = r.res.Bool()
	return r.data(), eof
}

func (c *v4) readdir(ctx context.Context, at *cursor) (entries []dirEntry, err error) {
	size := min(listSize, c.session.Load().limits.MaxResponse-overhead)
	r := c.beginBelow(at.dir, at.below)
	defer r.free()
	r.putOp(nfsproto.OpGetFH)
	r.putOp(nfsproto.OpReaddir)
	r.args.Uint64(at.cookie)
	r.args.Uint64(at.verifier)
	r.args.Words(size, size)
	r.args.Bitmap(entryAttrs)
	r.call.MaxReply += int(size)

	c.arrive(ctx, r, at.below)
	next := cursor{dir: r.getFHResult(), cookie: at.cookie}
	r.skipResult(nfsproto.OpReaddir)
	next.verifier = r.res.Uint64()
	for r.res.Bool() {
		next.cookie = r.res.Uint64()
		e := dirEntry{name: r.res.String(nfsproto.MaxPath)}
		if a := r.fattr4(); a.mask.Has(nfsproto.AttrType) {
			e.info, e.handle = a.info, a.handle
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

func (c *v4) make(ctx context.Context, dir handle, name string, n node) (handle, error) {
	r := c.begin(dir, nfsproto.OpCreate)
	defer r.free()
	r.onlyOnce(entryScope(dir, name))
	r.args.Word(nfsproto.TypeOfMode(n.mode))
	switch {
	case n.mode&fs.ModeSymlink != 0:
		r.args.String(n.target)
	case n.mode&fs.ModeDevice != 0:
		r.args.Words(n.major, n.minor)
	}
	r.args.String(name)
	r.putFattr4(change{mode: &n.mode})
	r.putOp(nfsproto.OpGetFH)
	if err := c.do(ctx, r, nfsproto.OpCreate); err != nil {
		return "", err
	}
	r.res.Take(changeInfoSize)
	r.res.Bitmap()
	h := r.getFHResult()
	return h, r.err()
}

func (c *v4) remove(ctx context.Context, dir handle, name string, _ bool) error {
	r := c.begin(dir, nfsproto.OpRemove)
	defer r.free()
	r.onlyOnce(entryScope(dir, name))
	r.args.String(name)
	return c.do(ctx, r, nfsproto.OpRemove)
}

func (c *v4) link(ctx context.Context, h, dir handle, name string) error {
	r := c.beginWithTwo(h, dir, nfsproto.OpLink)
	defer r.free()
	r.onlyOnce(entryScope(dir, name))
	r.args.String(name)
	return c.doWithTwo(ctx, r, nfsproto.OpLink)
}

func (c *v4) rename(ctx context.Context, fromDir handle, from string, toDir handle, to string) error {
	r := c.beginWithTwo(fromDir, toDir, nfsproto.OpRename)
	defer r.free()
	r.onlyOnce(entryScope(fromDir, from), entryScope(toDir, to))
	r.args.String(from)
	r.args.String(to)
	return c.doWithTwo(ctx, r, nfsproto.OpRename)
}

// beginWithTwo is begin for an operation that takes the saved handle and the current one.
func (c *v4) beginWithTwo(saved, current handle, op uint32) *request {
	r := c.begin(saved, nfsproto.OpSaveFH)
	r.putOp(nfsproto.OpPutFH)
	r.putHandle(current)
	r.putOp(op)
	return r
}

func (c *v4) doWithTwo(ctx context.Context, r *request, op uint32) error {
	c.arrive(ctx, r, nil)
	r.skipResult(nfsproto.OpSaveFH)
	r.skipResult(nfsproto.OpPutFH)
	return r.result(op)
}

// prime doubles the rate of large READs from NFS-Ganesha, by one that is larger still and
// lies far past the file's end, so that it moves no data. In version 4 that server takes an
// aligned buffer for each READ, which glibc maps and unmaps every time, at the price of
// a fault for each page, until it has once freed a larger one.
func (c *v4) prime(ctx context.Context, f fileRef) {
	const farOffset = 1 << 40
	_, _, _ = c.read(ctx, f, farOffset, make([]byte, primingRead)) // If it fails, READs are only slower.
}

func (c *v4) read(ctx context.Context, f fileRef, offset int64, buf []byte) (n int, eof bool, err error) {
	if len(buf) >= primedFrom && c.needsPriming.Load() && c.needsPriming.Swap(false) {
		c.prime(ctx, f)
	}
	r := c.begin(f.handle, nfsproto.OpRead)
	defer r.free()
	r.putState(f.state)
	r.expectData(offset, buf)
	c.arrive(ctx, r, nil)
	n, eof = r.readResult()
	return n, eof, r.err()
}

func (c *v4) write(ctx context.Context, f fileRef, offset int64, data []byte, how stability) (written, error) {
	r := c.begin(f.handle, nfsproto.OpWrite)
	defer r.free()
	r.sticky = f.handle
	r.changes(byteScope(f.handle, offset, len(data)))
	r.putState(f.state)
	r.args.Uint64(uint64(offset))
	r.args.Word(uint32(how))
	r.putData(data)
	if err := c.do(ctx, r, nfsproto.OpWrite); err != nil {
		return written{}, err
	}
	w := r.written()
	return w, r.err()
}

func (c *v4) commit(ctx context.Context, h handle) (uint64, error) {
	r := c.begin(h, nfsproto.OpCommit)
	defer r.free()
	r.sticky = h
	r.args.Words(0, 0, 0) // An offset and a count of 0 mean the whole file.
	if err := c.do(ctx, r, nfsproto.OpCommit); err != nil {
		return 0, err
	}
	verifier := r.verifier()
	return verifier, r.err()
}
