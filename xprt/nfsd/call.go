package nfsd

import (
	"context"
	"errors"
	"hash/fnv"
	"io/fs"
	"log/slog"
	"math"
	"strings"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

// A status is an nfsstat3, a mountstat3 or an nfsstat4.
type status uint32

const ok status = proto.OK

// A call is an RPC that is being answered. This file has what both versions do with one.
type call struct {
	// These keep their memory from one call to the next.
	caller Caller
	cred   oncrpc.AuthSys

	callState
}

type callState struct {
	s    *Server
	ctx  context.Context
	req  *xprt.Request
	resp *xprt.Response
	in   proto.Decoder
	out  proto.Encoder

	chunks []xprt.Payload // the Read chunks that the arguments have not reached yet

	weak      bool // The caller lacks the Kerberos service that files need.
	badHandle bool // A handle among version 3's arguments was malformed.
	compound
}

var errStrayChunk = errors.New("a Read chunk holds an item that is not eligible for direct placement")

// decoded reports whether the arguments so far were sound. Nothing may be done
// with them before it has said so.
func (c *call) decoded() bool {
	// The decoder has taken other bytes for those of a chunk that it has passed.
	if len(c.chunks) > 0 && c.chunks[0].Position <= c.in.Off {
		c.in.Fail(errStrayChunk)
	}
	return c.in.Err == nil
}

// payload decodes an opaque that may have come in a Read chunk.
func (c *call) payload() []byte {
	if c.in.Err != nil {
		return nil
	}
	data, next, err := c.req.Payload(c.in.Off)
	if err != nil {
		c.in.Fail(err)
		return nil
	}
	if len(c.chunks) > 0 && c.chunks[0].Position == c.in.Off+4 {
		c.chunks = c.chunks[1:]
	}
	c.in.Off = next
	return data
}

// name decodes a file's name. Of one that is too long it keeps enough to show that.
func (c *call) name() string {
	name := c.in.Opaque(c.in.Left())
	return string(name[:min(len(name), maxName+1)])
}

func (c *call) putHandle(h Handle) {
	c.out.Word(uint32(1 + len(h)))
	c.out.Msg = append(append(append(c.out.Msg, handleTag), h...), rpcmsg.Padding(1+len(h))...)
}

// putPayload appends an opaque that may go to a Write chunk, without copying it.
func (c *call) putPayload(data []byte) {
	c.out.Word(uint32(len(data)))
	c.resp.Payloads = append(c.resp.Payloads, xprt.Payload{Position: len(c.out.Msg), Data: data})
}

// writeChunk returns the size of the Write chunk for the reply's ith payload, or 0.
func (c *call) writeChunk(i int) int {
	if i < len(c.req.WriteChunks) {
		return c.req.WriteChunks[i]
	}
	return 0
}

// room returns how many more bytes the transport takes in the reply, outside Write chunks.
func (c *call) room() int {
	room := c.req.MaxReply - len(c.out.Msg)
	for i, p := range c.resp.Payloads {
		if c.writeChunk(i) == 0 {
			room -= rpcmsg.Padded(len(p.Data))
		}
	}
	return room
}

var sentinels = []struct {
	err    error
	status status
}{
	{fs.ErrNotExist, proto.ErrNoEnt},
	{fs.ErrExist, proto.ErrExist},
	{fs.ErrPermission, proto.ErrAccess},
	{fs.ErrInvalid, proto.ErrInval},
	{errors.ErrUnsupported, proto.ErrNotSupp},
	{context.Canceled, proto.ErrDelay},
}

// status returns the status for a backend's error, and logs one that the client
// will not be able to make sense of.
func (c *call) status(err error) status {
	if err == nil {
		return ok
	}
	st := status(proto.ErrIO)
	if errno, found := errors.AsType[syscall.Errno](err); found {
		st = status(proto.StatusOf(errno))
	}
	for _, s := range sentinels {
		if st == proto.ErrIO && errors.Is(err, s.err) {
			st = s.status
		}
	}
	switch {
	case c.ctx.Err() != nil && (st == proto.ErrIO || errors.Is(err, context.Cause(c.ctx))):
		// The connection has ended, and backends say that in many ways. A reply cache may
		// still give the client this answer, which must not blame the file.
		st = proto.ErrDelay
	case st == proto.ErrStale:
		c.s.counts.stale.Add(1)
	case st == proto.ErrIO, st == proto.ErrDelay && c.ctx.Err() == nil:
		c.s.log.Log(slog.LevelError, "the backend failed", slog.String("peer", c.caller.Addr.String()), slog.Any("cause", err))
	}
	return st
}

// isPassing reports whether an error makes the client try again, as a lack of descriptors does.
func isPassing(err error) bool {
	errno, found := errors.AsType[syscall.Errno](err)
	return found && proto.StatusOf(errno) == proto.ErrDelay
}

// A file is a handle with its attributes, if those are known.
type file struct {
	handle Handle
	attr   Attr
	known  bool
}

// found returns what a backend has found or made.
func (c *call) found(h Handle, attr Attr, err error) (file, status) {
	if err == nil {
		err = checkHandle(h)
	}
	if err != nil {
		return file{}, c.status(err)
	}
	return file{h, attr, true}, ok
}

// stat gets a file's attributes, unless they are known.
func (c *call) stat(f *file) status {
	switch {
	case f.known:
		return ok
	case f.handle == "":
		return proto.ErrBadHandle
	}
	return c.update(f)(c.s.backend.Getattr(c.ctx, &c.caller, f.handle))
}

// update returns a function that takes a file's new attributes from a backend.
func (c *call) update(f *file) func(Attr, error) status {
	return func(attr Attr, err error) status {
		f.attr, f.known = attr, err == nil
		return c.status(err)
	}
}

func isDots(name string) bool { return name == "." || name == ".." }

// checkName returns the status for a name that no file can have.
func checkName(name string) status {
	switch {
	case len(name) > maxName:
		return proto.ErrNameTooLong
	case name == "", isDots(name), strings.ContainsAny(name, "/\x00"):
		return proto.ErrInval
	}
	return ok
}

// lookup finds a name, which may be "." or "..". The root is its own parent.
func (c *call) lookup(dir Handle, name string) (file, status) {
	if name == "." || name == ".." && dir == c.s.info.Root {
		self := file{handle: dir}
		st := c.stat(&self)
		if st == ok && !self.attr.Mode.IsDir() {
			st = proto.ErrNotDir
		}
		return self, st
	}
	if st := checkName(name); st != ok && name != ".." {
		return file{}, st
	}
	return c.found(c.s.backend.Lookup(c.ctx, &c.caller, dir, name))
}

// may returns what the caller may do with a file, as Backend.Access does.
func (c *call) may(f *file) (fs.FileMode, status) {
	may, attr, err := c.s.backend.Access(c.ctx, &c.caller, f.handle)
	return may, c.update(f)(attr, err)
}

// access returns the bits of ACCESS that mean anything for the file, and those
// of them that the caller has.
func (c *call) access(f *file) (supported, granted uint32, st status) {
	may, st := c.may(f)
	grant := func(bits uint32, needs fs.FileMode) {
		supported |= bits
		if may&needs == needs {
			granted |= bits
		}
	}
	grant(proto.AccessRead, mayRead)
	if f.attr.Mode.IsDir() {
		grant(proto.AccessLookup, mayExec)
		grant(proto.AccessModify|proto.AccessExtend|proto.AccessDelete, mayWrite|mayExec)
	} else {
		grant(proto.AccessExecute, mayExec)
		grant(proto.AccessModify|proto.AccessExtend, mayWrite)
	}
	return supported, granted, st
}

// read returns data for putPayload: as much of count as fits in a reply that has
// overhead more bytes besides.
func (c *call) read(f *file, offset uint64, count uint32, overhead int) (data []byte, eof bool, st status) {
	room := c.writeChunk(len(c.resp.Payloads))
	if room == 0 {
		room = max(c.room()-overhead, 0) &^ 3
	}
	offset = min(offset, math.MaxInt64)
	size := int(min(uint64(count), maxIO, uint64(room), math.MaxInt64-offset))

	var result ReadResult
	hasMemory := false
	_, err := c.resp.Fill(size, func(buf []byte) (_ int, err error) {
		hasMemory = true
		result, err = c.s.backend.Read(c.ctx, &c.caller, f.handle, int64(offset), buf)
		return 0, err
	})
	if !hasMemory && c.stopLingering != nil { // The connection has ended, though the context has not.
		return nil, false, proto.ErrDelay
	}
	if result.Done != nil {
		c.onDone(result.Done)
	}
	if st := c.update(f)(result.Attr, err); st != ok {
		return nil, false, st
	}
	data = result.Data[:min(len(result.Data), size)]
	c.s.counts.bytesRead.Add(int64(len(data)))
	eof = int64(offset)+int64(len(data)) >= f.attr.Size || len(data) == 0 && size > 0
	return data, eof, ok
}

func (c *call) onDone(done func()) {
	earlier := c.resp.Done
	if earlier == nil {
		c.resp.Done = done
		return
	}
	c.resp.Done = func() {
		earlier()
		done()
	}
}

// write writes data, and returns how stable it is.
func (c *call) write(f *file, offset uint64, data []byte, how uint32) (committed uint32, verifier uint64, st status) {
	if offset > math.MaxInt64-uint64(len(data)) {
		return 0, 0, proto.ErrFBig
	}
	// If the data is lost from here on, the COMMIT's verifier will differ from this one.
	before, harmless := c.s.mark(f.handle), false
	defer func() { // after a panic too
		if !harmless {
			c.s.noteFailure(f.handle) // Earlier writes may have gone with this one.
		}
	}()
	attr, err := c.s.backend.Write(c.ctx, &c.caller, f.handle, int64(offset), data)
	st = c.update(f)(attr, err)
	if harmless = st != proto.ErrIO; st == proto.ErrDelay && c.ctx.Err() != nil { // That may stand for EIO.
		harmless = errors.Is(err, c.ctx.Err()) || errors.Is(err, context.Cause(c.ctx))
	}
	if st != ok {
		return 0, 0, st
	}
	c.s.counts.bytesWritten.Add(int64(len(data)))
	if how == proto.Unstable {
		return proto.Unstable, before.verifier, ok
	}
	verifier, st = c.commit(f.handle, before)
	if st == ok && verifier != before.verifier {
		st = proto.ErrDelay // The data may have been lost before the Sync, so the client must send it again.
	}
	return proto.FileSync, verifier, st
}

func (c *call) setattr(f *file, change Change) status {
	switch {
	case change == Change{}:
		return c.stat(f)
	case change.Size != nil && *change.Size < 0:
		return proto.ErrFBig
	case change.UID != nil && *change.UID == noID, change.GID != nil && *change.GID == noID:
		return proto.ErrInval
	}
	return c.update(f)(c.s.backend.Setattr(c.ctx, &c.caller, f.handle, change))
}

// setTimes puts times in a change, each of which may be nil, or &now for the present.
func (change *Change) setTimes(atime, mtime, now *time.Time) {
	change.AccessTime, change.ModTime = atime, mtime
	if atime == now || mtime == now {
		*now = time.Now()
		change.Touch = (atime == nil || atime == now) && (mtime == nil || mtime == now)
	}
}

// create makes a file of the type in what.Mode, with the attributes in change.
func (c *call) create(dir Handle, name string, what NewFile, change Change) (file, status) {
	st := checkName(name)
	switch {
	case isDots(name):
		return file{}, proto.ErrExist
	case st != ok:
		return file{}, st
	case len(what.Target) >= proto.MaxPath:
		return file{}, proto.ErrNameTooLong
	case what.Mode == fs.ModeSymlink && (what.Target == "" || strings.Contains(what.Target, "\x00")):
		return file{}, proto.ErrInval
	}
	switch {
	case what.Mode == fs.ModeSymlink:
		what.Mode |= 0o777
	case change.Mode != nil:
		what.Mode |= *change.Mode
	case what.Mode.IsDir():
		what.Mode |= 0o700
	default:
		what.Mode |= 0o600
	}
	f, st := c.found(c.s.backend.Create(c.ctx, &c.caller, dir, name, what))
	if st != ok {
		return f, st
	}
	change.Mode = nil
	if change.Size != nil && (*change.Size == 0 || !what.Mode.IsRegular()) {
		change.Size = nil
	}
	// Some clients always name an owner, and would fail once they are squashed.
	isRoot := c.caller.UID == 0
	if !isRoot || change.UID != nil && *change.UID == c.caller.UID {
		change.UID = nil
	}
	if gid := change.GID; gid != nil && (*gid == c.caller.GID || !isRoot && !c.caller.inGroup(*gid)) {
		change.GID = nil
	}
	if st = c.setattr(&f, change); st == proto.ErrDelay {
		st = proto.ErrIO // A client that tried again would find the name taken.
	}
	return f, st
}

// maxRaces is how often a call starts again because a name has changed under it. After
// that the client is told to try later.
const maxRaces = 16

// createRegular is CREATE in version 3, and the creating in OPEN. If it finds a
// file that it may use instead, created is false, and the file is unchanged.
func (c *call) createRegular(dir Handle, name string, how uint32, verifier uint64, change Change) (f file, created bool, st status) {
	// An exclusive create leaves its verifier in the file's times, for its repeat to
	// find even after a restart. Some file systems have only 31 bits for each.
	exclusive := how >= proto.CreateExclusive
	atime, mtime := time.Unix(int64(verifier>>32&math.MaxInt32), 0), time.Unix(int64(verifier&math.MaxInt32), 0)

	for range maxRaces {
		f, st = c.create(dir, name, NewFile{}, change)
		if st == ok && exclusive {
			// A backend that keeps no times, or cannot just now, has only the reply caches for that.
			made := f
			if st = c.setattr(&f, Change{AccessTime: &atime, ModTime: &mtime}); st == proto.ErrNotSupp || st == proto.ErrDelay {
				f, st = made, ok
			}
		}
		mayExist := st == proto.ErrExist || st == proto.ErrAccess || st == proto.ErrROFS
		if !mayExist || how == proto.CreateGuarded || isDots(name) {
			return f, true, st
		}
		existing, found := c.lookup(dir, name)
		switch {
		case found == proto.ErrNoEnt && st == proto.ErrExist:
			continue // It has just been removed.
		case found != ok:
			return f, false, st
		case !exclusive:
			return existing, false, ok
		case !existing.attr.Mode.IsRegular(), existing.attr.Size != 0, !existing.attr.ModTime.Equal(mtime):
			return f, false, proto.ErrExist
		case !existing.attr.AccessTime.Equal(atime) && !existing.attr.AccessTime.IsZero():
			return f, false, proto.ErrExist
		case c.caller.UID != existing.attr.UID && c.mayOpen(&existing, proto.ShareWrite) != ok:
			return f, false, proto.ErrExist
		}
		return existing, true, ok
	}
	return file{}, false, proto.ErrDelay
}

// The cookies 1 and 2 are reserved in version 4, and stand for "." and ".." in
// version 3, so the backend's are raised above them. ext4 ends a directory with
// the highest cookie that a client can pass on to a program, and that must stay.
const (
	reservedCookies = 2
	lastCookie      = math.MaxInt64
)

// list appends a directory's entries with put until the next would take the reply
// beyond limit bytes, and then appends the end of the list.
func (c *call) list(dir Handle, cookie uint64, full bool, limit int, put func(*Entry) status) (entries int, eof bool, st status) {
	if cookie != lastCookie {
		cookie -= min(cookie, reservedCookies)
	}
	eof = true
	var entry Entry // on the heap once, and not for each entry
	err := c.s.backend.ReadDir(c.ctx, &c.caller, dir, cookie, full, func(e Entry) bool {
		switch {
		case !eof:
			return false
		case checkName(e.Name) != ok:
			c.s.log.Log(slog.LevelWarn, "a name that NFS cannot carry is left out of a listing", slog.String("name", e.Name))
			return true
		case e.Cookie == 0 || len(e.Handle) > MaxHandle:
			eof, st = false, c.status(errors.New("the backend gave an entry with a cookie of 0, or a handle that is too long"))
			return false
		case e.Cookie != lastCookie:
			e.Cookie += reservedCookies
		}
		start := len(c.out.Msg)
		c.out.Bool(true)
		entry = e
		if st = put(&entry); st != ok || len(c.out.Msg)+8 > limit {
			c.out.Msg, eof = c.out.Msg[:start], false
			return false
		}
		entries++
		return true
	})
	if err != nil {
		st = c.status(err)
	}
	c.out.Bool(false)
	c.out.Bool(eof)
	return entries, eof, st
}

func (a *Attr) fileID(h Handle) uint64 {
	if a.FileID != 0 {
		return a.FileID
	}
	return hashID(string(h))
}

func (a *Attr) used() uint64 { return uint64(max(a.Size-a.Holes, 0)) }

// time returns one of the attribute's times, or its default.
func (a *Attr) time(t time.Time) time.Time {
	switch {
	case !t.IsZero():
		return t
	case !a.ModTime.IsZero():
		return a.ModTime
	}
	return time.Unix(0, 0)
}

// fileType returns the type in both versions. One that NFS lacks is shown as a
// socket, which clients do not try to read.
func (a *Attr) fileType() uint32 {
	if t := proto.TypeOfMode(a.Mode); t != 0 {
		return t
	}
	return proto.TypeSocket
}

// hashID is FNV-1a, which is the same in every process, with room left for the
// reserved cookies. It is never 0.
func hashID(s string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(s))
	return h.Sum64()>>2 + 1
}
