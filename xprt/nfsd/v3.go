package nfsd

import (
	"errors"
	"io/fs"
	"math"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
)

// procedures3 has the procedures of version 3 (RFC 1813, section 3.3).
var procedures3 = [...]procedure{
	proto.ProcGetattr:     (*call).getattr3,
	proto.ProcSetattr:     (*call).setattr3,
	proto.ProcLookup:      (*call).lookup3,
	proto.ProcAccess:      (*call).access3,
	proto.ProcReadlink:    (*call).readlink3,
	proto.ProcRead:        (*call).read3,
	proto.ProcWrite:       (*call).write3,
	proto.ProcCreate:      (*call).create3,
	proto.ProcMkdir:       (*call).mkdir3,
	proto.ProcSymlink:     (*call).symlink3,
	proto.ProcMknod:       (*call).mknod3,
	proto.ProcRemove:      func(c *call) { c.remove3(false) },
	proto.ProcRmdir:       func(c *call) { c.remove3(true) },
	proto.ProcRename:      (*call).rename3,
	proto.ProcLink:        (*call).link3,
	proto.ProcReaddir:     func(c *call) { c.readdir3(false) },
	proto.ProcReaddirPlus: func(c *call) { c.readdir3(true) },
	proto.ProcFSStat:      (*call).fsstat3,
	proto.ProcFSInfo:      (*call).fsinfo3,
	proto.ProcPathconf:    (*call).pathconf3,
	proto.ProcCommit:      (*call).commit3,
}

// changes3 reports whether a call is one for the reply cache. Version 4.1 has its sessions.
func changes3(req *xprt.Request) bool {
	return rpcmsg.MethodOf(req.Msg).Version == 3 && nfsbind.NonIdempotent(req)
}

var errBadEnum = errors.New("a value is not one that the protocol defines")

// enum decodes a value from 0 to last.
func (c *call) enum(last uint32) uint32 {
	value := c.in.Word()
	if value > last {
		c.in.Fail(errBadEnum)
	}
	return value
}

// file3 decodes a handle. If that is malformed it sets c.badHandle.
func (c *call) file3() file {
	h := c.s.handle(c.in.Opaque(proto.MaxHandle3))
	c.badHandle = c.badHandle || h == ""
	return file{handle: h}
}

// ready3 reports whether the procedure can run. If a handle is at fault it appends
// that error, and then says of as many optional attributes that they are absent.
func (c *call) ready3(absent int) bool {
	if c.decoded() && c.badHandle {
		c.out.Word(proto.ErrBadHandle)
		for range absent {
			c.out.Bool(false)
		}
	}
	return c.in.Err == nil && !c.badHandle
}

func (c *call) change3() (change Change) {
	if c.in.Bool() {
		change.Mode = new(proto.ModeOfPerm(c.in.Word()))
	}
	if c.in.Bool() {
		change.UID = new(c.in.Word())
	}
	if c.in.Bool() {
		change.GID = new(c.in.Word())
	}
	if c.in.Bool() {
		change.Size = new(int64(c.in.Uint64()))
	}
	now := new(time.Time)
	change.setTimes(c.setTime3(now), c.setTime3(now), now)
	return change
}

func (c *call) setTime3(now *time.Time) *time.Time {
	switch c.enum(proto.TimeClient3) {
	case proto.TimeServer3:
		return now
	case proto.TimeClient3:
		return new(c.in.Time3())
	}
	return nil
}

// time3 returns the nearest time that version 3 has.
func time3(t time.Time) (seconds, nanoseconds uint32) {
	return uint32(min(max(t.Unix(), 0), math.MaxUint32)), uint32(t.Nanosecond())
}

func (c *call) putAttr3(f *file) {
	a := &f.attr
	c.out.Words(a.fileType(), proto.PermOfMode(a.Mode), max(a.Links, 1), a.UID, a.GID)
	c.out.Uint64(uint64(a.Size))
	c.out.Uint64(a.used())
	c.out.Words(a.Major, a.Minor, 0, fsID)
	c.out.Uint64(a.fileID(f.handle))
	c.out.Words(time3(a.time(a.AccessTime)))
	c.out.Words(time3(a.time(a.ModTime)))
	c.out.Words(time3(a.time(a.ChangeTime)))
}

// putKnown3 appends a post_op_attr, with the attributes if they are known.
func (c *call) putKnown3(f *file) {
	if c.out.Bool(f.known) {
		c.putAttr3(f)
	}
}

// putAfter3 appends a post_op_attr, and gets the attributes if need be. That saves
// the client a GETATTR.
func (c *call) putAfter3(f *file) {
	c.stat(f)
	c.putKnown3(f)
}

// putChanged3 appends a wcc_data. It leaves out the attributes from before the
// change: another could have come in between, which the client would then never see.
func (c *call) putChanged3(f *file) {
	c.out.Bool(false)
	c.putAfter3(f)
}

// putStatus appends a status, and reports whether that is success.
func (c *call) putStatus(st status) bool {
	c.out.Word(uint32(st))
	return st == ok
}

func (c *call) getattr3() {
	f := c.file3()
	if c.ready3(0) && c.putStatus(c.stat(&f)) {
		c.putAttr3(&f)
	}
}

func (c *call) setattr3() {
	f, change := c.file3(), c.change3()
	var wantSeconds, wantNanoseconds uint32
	guarded := c.in.Bool()
	if guarded {
		wantSeconds, wantNanoseconds = c.in.Word(), c.in.Word()
	}
	if !c.ready3(2) {
		return
	}
	st := ok
	if guarded {
		st = c.stat(&f)
		seconds, nanoseconds := time3(f.attr.time(f.attr.ChangeTime))
		if st == ok && (seconds != wantSeconds || nanoseconds != wantNanoseconds) {
			st = proto.ErrNotSync
		}
	}
	if st == ok {
		st = c.setattr(&f, change)
	}
	c.putStatus(st)
	c.putChanged3(&f)
}

func (c *call) lookup3() {
	dir, name := c.file3(), c.name()
	if !c.ready3(1) {
		return
	}
	f, st := c.lookup(dir.handle, name)
	if c.putStatus(st) {
		c.putHandle(f.handle)
		c.putKnown3(&f)
	}
	c.putKnown3(&dir)
}

func (c *call) access3() {
	f, asked := c.file3(), c.in.Word()
	if !c.ready3(1) {
		return
	}
	_, granted, st := c.access(&f)
	c.putStatus(st)
	c.putKnown3(&f)
	if st == ok {
		c.out.Word(granted & asked)
	}
}

func (c *call) readlink3() {
	f := c.file3()
	if !c.ready3(1) {
		return
	}
	target, err := c.s.backend.Readlink(c.ctx, &c.caller, f.handle)
	c.putStatus(c.status(err))
	c.putAfter3(&f)
	if err == nil {
		c.putPayload([]byte(target))
	}
}

// read3 always sends the attributes with the data. Linux's client puts a Write chunk
// where the data would be if they are there, and damages it if they are not.
func (c *call) read3() {
	const overhead = 4 + 88 + 12
	f, offset, count := c.file3(), c.in.Uint64(), c.in.Word()
	if !c.ready3(1) {
		return
	}
	data, eof, st := c.read(&f, offset, count, overhead)
	c.putStatus(st)
	c.putKnown3(&f)
	if st == ok {
		c.out.Word(uint32(len(data)))
		c.out.Bool(eof)
		c.putPayload(data)
	}
}

func (c *call) write3() {
	f, offset, count, how, data := c.file3(), c.in.Uint64(), c.in.Word(), c.enum(proto.FileSync), c.payload()
	if uint64(count) > uint64(len(data)) {
		c.in.Fail(proto.ErrShort)
	}
	if !c.ready3(2) {
		return
	}
	committed, verifier, st := c.write(&f, offset, data[:count], how)
	c.putStatus(st)
	c.putChanged3(&f)
	if st == ok {
		c.out.Words(count, committed)
		c.out.Uint64(verifier)
	}
}

func (c *call) commit3() {
	f := c.file3()
	c.in.Take(12) // The whole file is committed, whatever the range.
	if !c.ready3(2) {
		return
	}
	verifier, st := c.commit(f.handle, c.s.mark(f.handle))
	c.putStatus(st)
	c.putChanged3(&f)
	if st == ok {
		c.out.Uint64(verifier)
	}
}

func (c *call) putCreated3(dir, f *file, st status) {
	if c.putStatus(st) {
		c.out.Bool(true)
		c.putHandle(f.handle)
		c.putAfter3(f)
	}
	c.putChanged3(dir)
}

func (c *call) create3() {
	dir, name, how := c.file3(), c.name(), c.enum(proto.CreateExclusive)
	var verifier uint64
	var change Change
	if how == proto.CreateExclusive {
		verifier = c.in.Uint64()
	} else {
		change = c.change3()
	}
	if !c.ready3(2) {
		return
	}
	f, created, st := c.createRegular(dir.handle, name, how, verifier, change)
	if st == ok && !created {
		st = c.reuse3(&f, change.Size)
	}
	c.putCreated3(&dir, &f, st)
}

// reuse3 does to an existing file what creat(2) would.
func (c *call) reuse3(f *file, size *int64) status {
	switch {
	case !f.attr.Mode.IsRegular():
		return proto.ErrExist
	case size == nil:
		return ok
	}
	if st := c.mayOpen(f, proto.ShareWrite); st != ok {
		return st
	}
	return c.setattr(f, Change{Size: size})
}

func (c *call) make3(dir file, name string, what NewFile, change Change) {
	if c.ready3(2) {
		f, st := c.create(dir.handle, name, what, change)
		c.putCreated3(&dir, &f, st)
	}
}

func (c *call) mkdir3() { c.make3(c.file3(), c.name(), NewFile{Mode: fs.ModeDir}, c.change3()) }

func (c *call) symlink3() {
	dir, name, change, target := c.file3(), c.name(), c.change3(), c.target()
	c.make3(dir, name, NewFile{Mode: fs.ModeSymlink, Target: target}, change)
}

// target decodes a link's target. Of one that is too long it keeps enough to show that.
func (c *call) target() string {
	target := c.payload()
	return string(target[:min(len(target), proto.MaxPath)])
}

func (c *call) mknod3() {
	dir, name, fileType := c.file3(), c.name(), c.in.Word()
	what := NewFile{Mode: proto.ModeOfType(fileType)}
	switch fileType {
	case proto.TypeBlock, proto.TypeChar:
		change := c.change3()
		what.Major, what.Minor = c.in.Word(), c.in.Word()
		c.make3(dir, name, what, change)
	case proto.TypeSocket, proto.TypeFIFO:
		c.make3(dir, name, what, c.change3())
	default:
		if c.ready3(2) {
			c.putCreated3(&dir, nil, proto.ErrBadType)
		}
	}
}

func (c *call) remove3(isDir bool) {
	dir, name := c.file3(), c.name()
	if !c.ready3(2) {
		return
	}
	st := checkName(name)
	if st == ok {
		st = c.status(c.s.backend.Remove(c.ctx, &c.caller, dir.handle, name, isDir))
	}
	c.putStatus(st)
	c.putChanged3(&dir)
}

func (c *call) rename3() {
	fromDir, from, toDir, to := c.file3(), c.name(), c.file3(), c.name()
	if !c.ready3(4) {
		return
	}
	st := max(checkName(from), checkName(to))
	if st == ok {
		st = c.status(c.s.backend.Rename(c.ctx, &c.caller, fromDir.handle, from, toDir.handle, to))
	}
	c.putStatus(st)
	c.putChanged3(&fromDir)
	if toDir.handle == fromDir.handle {
		toDir = fromDir
	}
	c.putChanged3(&toDir)
}

func (c *call) link3() {
	f, dir, name := c.file3(), c.file3(), c.name()
	if !c.ready3(3) {
		return
	}
	st := checkName(name)
	if st == ok {
		st = c.status(c.s.backend.Link(c.ctx, &c.caller, f.handle, dir.handle, name))
	}
	c.putStatus(st)
	c.putAfter3(&f)
	c.putChanged3(&dir)
}

func (c *call) readdir3(plus bool) {
	dir, cookie := c.file3(), c.in.Uint64()
	c.in.Uint64() // Cookies stay right, so their verifier is always 0.
	count := c.in.Word()
	if plus {
		count = c.in.Word() // The first count is only a hint.
	}
	if !c.ready3(1) {
		return
	}
	start := len(c.out.Msg)
	limit := start + min(int(min(count, maxList))+4, c.room())
	c.putStatus(ok)
	c.putAfter3(&dir)
	c.out.Uint64(0)

	put := func(e *Entry) status {
		c.out.Uint64(e.Attr.fileID(e.Handle))
		c.out.String(e.Name)
		c.out.Uint64(e.Cookie)
		if plus {
			c.putKnown3(&file{e.Handle, e.Attr, e.Handle != ""})
			if c.out.Bool(e.Handle != "") {
				c.putHandle(e.Handle)
			}
		}
		return ok
	}
	// Programs expect "." and "..", and a client of version 3 does not add them.
	for i, name := range []string{".", ".."}[min(cookie, reservedCookies):] {
		id := dir.attr.fileID(dir.handle)
		if f, st := c.lookup(dir.handle, name); st == ok {
			id = f.attr.fileID(f.handle)
		}
		c.out.Bool(true)
		put(&Entry{Name: name, Cookie: cookie + uint64(i) + 1, Attr: Attr{FileID: id}})
	}
	entries, eof, st := c.list(dir.handle, cookie, plus, limit, put)
	if st == ok && (len(c.out.Msg) > limit || entries == 0 && !eof && cookie >= reservedCookies) {
		st = proto.ErrTooSmall
	}
	if st != ok {
		c.out.Msg = c.out.Msg[:start]
		c.putStatus(st)
		c.putKnown3(&dir)
	}
}

// describe3 starts the result of a procedure that describes the file system.
func (c *call) describe3(f *file, st status) bool {
	if st == ok {
		st = c.stat(f)
	}
	c.putStatus(st)
	c.putKnown3(f)
	return st == ok
}

func (c *call) fsstat3() {
	f := c.file3()
	if !c.ready3(1) {
		return
	}
	space, err := c.s.backend.Space(c.ctx, &c.caller)
	if c.describe3(&f, c.status(err)) {
		for _, n := range [...]uint64{space.Total, space.Free, space.Available, space.Files, space.FreeFiles, space.FreeFiles} {
			c.out.Uint64(n)
		}
		c.out.Word(0) // These may change at any time.
	}
}

func (c *call) fsinfo3() {
	const page = 4096
	f := c.file3()
	if c.ready3(1) && c.describe3(&f, ok) {
		c.out.Words(maxIO, maxIO, page) // READ: the most, the preferred and the multiple
		c.out.Words(maxIO, maxIO, page) // WRITE
		c.out.Word(maxList)
		c.out.Uint64(math.MaxInt64) // the largest file
		c.out.Words(0, 1)           // Times are in nanoseconds.
		c.out.Word(proto.FSLink | proto.FSSymlink | proto.FSHomogeneous | proto.FSCanSetTime)
	}
}

func (c *call) pathconf3() {
	f := c.file3()
	if c.ready3(1) && c.describe3(&f, ok) {
		c.out.Words(maxLinks, maxName)
		c.out.Bool(true)  // A long name is refused, not cut.
		c.out.Bool(true)  // Only root may give a file away.
		c.out.Bool(false) // Names are not case-insensitive.
		c.out.Bool(true)  // They keep their case.
	}
}
