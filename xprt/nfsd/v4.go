package nfsd

import (
	"cmp"
	"errors"
	"io/fs"
	"math"
	"syscall"
	"unicode/utf8"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/linger"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

var procedures4 = [...]procedure{proto.ProcCompound: (*call).serveCompound}

// A compound is the state of a COMPOUND (RFC 8881, section 16.2).
type compound struct {
	current, saved position
	index, count   uint32 // of the operation that is running, and of all

	// SEQUENCE sets these.
	session   *session
	slot      *slot
	cacheThis bool
	replayed  bool // The whole reply is now the slot's.
	uncached  bool // The call has run before, and its reply was not kept.

	// stopLingering is set once the call's context outlasts its connection.
	stopLingering func()
}

// A position is a current or saved handle, with the state ID that goes with it.
type position struct {
	file
	stateID proto.StateID
}

// An operation decodes its arguments, and if [call.decoded] allows, runs and appends
// what follows the status in its result.
type operation struct {
	run   func(*call) status
	flags operationFlags
}

type operationFlags uint8

const (
	needsFile   operationFlags = 1 << iota // It needs a current handle.
	changes                                // It must not run unless its result will fit the reply.
	sessionless                            // It may be the only operation, with no SEQUENCE.
)

// operations has version 4.1's. Those that are missing are not supported.
var operations = [proto.OpReclaimComplete + 1]operation{
	proto.OpAccess:            {(*call).access4, needsFile},
	proto.OpClose:             {(*call).close4, needsFile | changes},
	proto.OpCommit:            {(*call).commit4, needsFile},
	proto.OpCreate:            {(*call).create4, needsFile | changes},
	proto.OpGetattr:           {(*call).getattr4, needsFile},
	proto.OpGetFH:             {(*call).getFH, needsFile},
	proto.OpLink:              {(*call).link4, needsFile | changes},
	proto.OpLock:              {(*call).lock4, needsFile | changes},
	proto.OpLockT:             {(*call).testLock4, needsFile},
	proto.OpLockU:             {(*call).unlock4, needsFile | changes},
	proto.OpLookup:            {(*call).lookup4, needsFile},
	proto.OpLookupP:           {(*call).lookupParent, needsFile},
	proto.OpNVerify:           {func(c *call) status { return c.verify4(proto.ErrSame, ok) }, needsFile},
	proto.OpOpen:              {(*call).open4, needsFile | changes},
	proto.OpOpenDowngrade:     {(*call).downgrade4, needsFile | changes},
	proto.OpPutFH:             {(*call).putFH, 0},
	proto.OpPutPubFH:          {(*call).putRootFH, 0},
	proto.OpPutRootFH:         {(*call).putRootFH, 0},
	proto.OpRead:              {(*call).read4, needsFile},
	proto.OpReaddir:           {(*call).readdir4, needsFile},
	proto.OpReadlink:          {(*call).readlink4, needsFile},
	proto.OpRemove:            {(*call).remove4, needsFile | changes},
	proto.OpRename:            {(*call).rename4, needsFile | changes},
	proto.OpRestoreFH:         {(*call).restoreFH, 0},
	proto.OpSaveFH:            {(*call).saveFH, needsFile},
	proto.OpSecInfo:           {(*call).secInfo, needsFile},
	proto.OpSetattr:           {(*call).setattr4, needsFile | changes},
	proto.OpVerify:            {func(c *call) status { return c.verify4(ok, proto.ErrNotSame) }, needsFile},
	proto.OpWrite:             {(*call).write4, needsFile | changes},
	proto.OpBackchannelCtl:    {(*call).backchannelCtl, 0},
	proto.OpBindConnToSession: {(*call).bindConn, sessionless},
	proto.OpExchangeID:        {(*call).exchangeID, sessionless},
	proto.OpCreateSession:     {(*call).createSession, sessionless | changes},
	proto.OpDestroySession:    {(*call).destroySession, sessionless},
	proto.OpFreeStateID:       {(*call).freeStateID, 0},
	proto.OpSecInfoNoName:     {(*call).secInfoNoName, needsFile},
	proto.OpSequence:          {(*call).sequence, 0},
	proto.OpTestStateID:       {(*call).testStateID, 0},
	proto.OpDestroyClientID:   {(*call).destroyClientID, sessionless},
	proto.OpReclaimComplete:   {(*call).reclaimComplete, 0},
}

// changeResult bounds the result of an operation that changes something.
// CREATE_SESSION's is the longest.
const changeResult = 80

func (c *call) serveCompound() {
	tag, minor := c.in.Opaque(proto.MaxOpaque), c.in.Word()
	c.count = c.in.Word()
	if !c.decoded() {
		return
	}
	statusAt := c.out.Reserve()
	c.out.Opaque(tag)
	countAt := c.out.Reserve()
	defer func() { // after a panic too
		c.endSequence()
		if c.stopLingering != nil {
			c.stopLingering()
		}
	}()

	st := ok
	switch {
	case minor != 1:
		st = proto.ErrMinorVersMismatch
	case !utf8.Valid(tag):
		st = proto.ErrInval
	}
	for ; c.index < c.count && st == ok; c.index++ {
		if st = c.serveOperation(); c.replayed {
			return
		}
	}
	c.out.SetWord(statusAt, uint32(st))
	c.out.SetWord(countAt, c.index)
	c.in.Err = nil // The operation has reported it.
	c.keepReply()
}

// serveOperation runs the next operation and appends its result.
func (c *call) serveOperation() status {
	number := c.in.Word()
	if number < proto.OpAccess || number >= uint32(len(operations)) {
		number = proto.OpIllegal
	}
	c.out.Word(number)
	statusAt, payloads := c.out.Reserve(), len(c.resp.Payloads)

	st := c.admit(number)
	if st == ok {
		c.lingerFor(number)
		st = c.observe(number)
	}
	if c.replayed {
		return st
	}
	if st == ok && c.wrongSecurity() {
		st = proto.ErrWrongSec
	}
	// A refusal has no body, but for a lock's.
	hasBody := st == ok || st == proto.ErrDenied
	if hasBody {
		if tooBig := c.fits(0); tooBig != ok {
			st, hasBody = tooBig, false
		}
	}
	if !hasBody {
		c.out.Msg, c.resp.Payloads = c.out.Msg[:statusAt+4], c.resp.Payloads[:payloads]
		if number == proto.OpSetattr {
			c.out.Bitmap(proto.Bitmap{})
		}
	}
	c.out.SetWord(statusAt, uint32(st))
	return st
}

// lingerFor lets the rest of the call finish without its connection, if the operation is
// a change whose reply the client will ask for again. Half of one could not be repeated:
// an exclusive create would fail on its own file. A WRITE can simply run again.
func (c *call) lingerFor(number uint32) {
	if c.cacheThis && c.stopLingering == nil && operations[number].flags&changes != 0 && number != proto.OpWrite {
		c.ctx, c.stopLingering = linger.Context(c.ctx, c.req, linger.Default)
	}
}

// admit says whether an operation may run at this point (RFC 8881, section 15.1.3).
func (c *call) admit(number uint32) status {
	switch {
	case c.in.Err != nil:
		return proto.ErrBadXDR
	case c.uncached:
		return proto.ErrRetryUncachedRep
	case number == proto.OpIllegal:
		return proto.ErrOpIllegal
	}
	op := operations[number]
	switch {
	case number == proto.OpSequence && c.index > 0:
		return proto.ErrSequencePos
	case number == proto.OpSequence:
		return ok
	case c.index == 0 && op.flags&sessionless == 0:
		return proto.ErrOpNotInSession
	case c.count > 1 && (c.index == 0 || number == proto.OpBindConnToSession):
		return proto.ErrNotOnlyOp
	case op.run == nil:
		return proto.ErrNotSupp
	case op.flags&needsFile != 0 && c.current.handle == "":
		return proto.ErrNoFileHandle
	case op.flags&changes != 0:
		return c.fits(changeResult)
	}
	return ok
}

// reserve returns the room to keep in the reply for refusing the next operation.
func (c *call) reserve() int {
	if c.index+1 < c.count {
		return 12 // SETATTR's refusal is the longest.
	}
	return 0
}

// sizeWith returns the length of the reply, with its payloads, its reserve and more bytes.
func (c *call) sizeWith(more int) int {
	return wholeLen(c.out.Msg, c.resp.Payloads) + c.reserve() + more
}

// wholeLen returns the length of a message with its payloads put back.
func wholeLen(msg []byte, payloads []xprt.Payload) int {
	size := len(msg)
	for _, p := range payloads {
		size += rpcmsg.Padded(len(p.Data))
	}
	return size
}

// fits says whether the reply may grow by more bytes.
func (c *call) fits(more int) status {
	switch {
	case more+c.reserve() > c.room():
		return proto.ErrRepTooBig
	case c.session == nil:
		return ok
	}
	return c.session.fits(c.sizeWith(more), c.cacheThis)
}

// checkName4 is checkName, with version 4's status for a name that is not empty.
func checkName4(name string) status {
	st := checkName(name)
	if st == proto.ErrInval && name != "" {
		return proto.ErrBadName
	}
	return st
}

// inDir makes NOTDIR more exact, for an operation whose current file should be a directory.
func (c *call) inDir(st status) status {
	if st == proto.ErrNotDir && c.stat(&c.current.file) == ok && c.current.attr.Mode&fs.ModeSymlink != 0 {
		return proto.ErrSymlink
	}
	return st
}

// regular4 returns the status for using a file as a regular one.
func (c *call) regular4(f *file) status {
	if st := c.stat(f); st != ok {
		return st
	}
	switch f.attr.Mode.Type() {
	case 0:
		return ok
	case fs.ModeDir:
		return proto.ErrIsDir
	case fs.ModeSymlink:
		return proto.ErrSymlink
	}
	return proto.ErrWrongType
}

// onRegular makes INVAL more exact, for an operation whose current file should be regular.
func (c *call) onRegular(st status) status {
	if st == proto.ErrInval {
		return cmp.Or(c.regular4(&c.current.file), st)
	}
	return st
}

func (c *call) putFH() status {
	h := c.s.handle(c.in.Opaque(proto.MaxHandle4))
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case h == "":
		return proto.ErrBadHandle
	}
	c.current = position{file: file{handle: h}}
	return ok
}

func (c *call) putRootFH() status {
	c.current = position{file: file{handle: c.s.info.Root}}
	return ok
}

func (c *call) getFH() status {
	c.putHandle(c.current.handle)
	return ok
}

func (c *call) saveFH() status {
	c.saved = c.current
	c.saved.known = false // The file may change before it is used again.
	return ok
}

func (c *call) restoreFH() status {
	if c.saved.handle == "" {
		return proto.ErrNoFileHandle
	}
	c.current = c.saved
	return ok
}

// enter makes a name in the current directory the current file.
func (c *call) enter(name string) status {
	f, st := c.lookup(c.current.handle, name)
	if st != ok {
		return c.inDir(st)
	}
	c.current = position{file: f}
	return ok
}

// name4 decodes a name that is the last of an operation's arguments, and checks them all.
func (c *call) name4() (string, status) {
	name := c.name()
	if !c.decoded() {
		return "", proto.ErrBadXDR
	}
	return name, checkName4(name)
}

func (c *call) lookup4() status {
	name, st := c.name4()
	if st != ok {
		return st
	}
	return c.enter(name)
}

func (c *call) lookupParent() status {
	if c.current.handle == c.s.info.Root {
		return proto.ErrNoEnt
	}
	return c.enter("..")
}

func (c *call) secInfo() status { return c.putFlavors(c.lookup4()) }

func (c *call) secInfoNoName() status {
	style := c.enum(proto.SecInfoParent)
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case style == proto.SecInfoParent:
		return c.putFlavors(c.lookupParent())
	}
	return c.putFlavors(ok)
}

// putFlavors ends a SECINFO, which uses up the current handle.
func (c *call) putFlavors(st status) status {
	c.current = position{}
	c.putSecurity(false)
	return st
}

func (c *call) access4() status {
	asked := c.in.Word()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	supported, granted, st := c.access(&c.current.file)
	c.out.Words(supported&asked, granted&asked)
	return st
}

func (c *call) getattr4() status {
	asked := c.in.Bitmap()
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case !asked.And(writeOnlyAttrs).Empty():
		return proto.ErrInval
	}
	if st := c.stat(&c.current.file); st != ok {
		return st
	}
	return c.putAttrs(&c.current.file, asked)
}

func (c *call) verify4(ifSame, ifNot status) status {
	asked, values := c.in.Bitmap(), c.in.Opaque(c.in.Left())
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case !asked.Without(supportedAttrs).Empty():
		return proto.ErrAttrNotSupp
	case !asked.And(writeOnlyAttrs).Empty(), asked.Has(proto.AttrRdattrError):
		return proto.ErrInval
	}
	if st := c.stat(&c.current.file); st != ok {
		return st
	}
	start := len(c.out.Msg)
	st := c.putValues(&c.current.file, asked)
	same := string(c.out.Msg[start:]) == string(values)
	c.out.Msg = c.out.Msg[:start]
	if same {
		return cmp.Or(st, ifSame)
	}
	return cmp.Or(st, ifNot)
}

func (c *call) setattr4() status {
	id := c.in.StateID()
	change, set, st := c.change4()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	if st == ok && change.Size != nil {
		st = c.mayDoIO(id, proto.ShareWrite)
	}
	if st == ok {
		st = c.setattr(&c.current.file, change)
	}
	c.out.Bitmap(set)
	return st
}

func (c *call) readlink4() status {
	target, err := c.s.backend.Readlink(c.ctx, &c.caller, c.current.handle)
	if errors.Is(err, syscall.EINVAL) {
		return proto.ErrWrongType
	}
	c.putPayload([]byte(target))
	return c.status(err)
}

func (c *call) read4() status {
	id, offset, count := c.in.StateID(), c.in.Uint64(), c.in.Word()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	if st := c.mayDoIO(id, proto.ShareRead); st != ok {
		return st
	}
	data, eof, st := c.read(&c.current.file, offset, count, 8+c.reserve())
	c.out.Bool(eof)
	c.putPayload(data)
	return c.onRegular(st)
}

func (c *call) write4() status {
	id, offset, how, data := c.in.StateID(), c.in.Uint64(), c.enum(proto.FileSync), c.payload()
	if !c.decoded() {
		return proto.ErrBadXDR
	}
	if st := c.mayDoIO(id, proto.ShareWrite); st != ok {
		return st
	}
	committed, verifier, st := c.write(&c.current.file, offset, data, how)
	c.out.Words(uint32(len(data)), committed)
	c.out.Uint64(verifier)
	return c.onRegular(st)
}

func (c *call) commit4() status {
	offset, count := c.in.Uint64(), c.in.Word()
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case offset > math.MaxUint64-uint64(count):
		return proto.ErrInval
	}
	verifier, st := c.commit(c.current.handle, c.s.mark(c.current.handle))
	c.out.Uint64(verifier)
	return c.onRegular(st)
}

// changeOf returns a directory's change attribute as it is now, or 0.
func (c *call) changeOf(dir Handle) uint64 {
	f := file{handle: dir}
	c.stat(&f)
	return f.attr.change()
}

// putChangeInfo appends a change_info4. It is never atomic, since the storage may
// have other users.
func (c *call) putChangeInfo(before, after uint64) {
	c.out.Bool(false)
	c.out.Uint64(before)
	c.out.Uint64(after)
}

// putChanged appends the change_info4 of a directory that has changed. Clients
// take equal values to mean that it has not, but the clock may not have moved.
func (c *call) putChanged(dir Handle, before uint64) {
	after := c.changeOf(dir)
	if before == after {
		before--
	}
	c.putChangeInfo(before, after)
	c.current.known = c.current.known && c.current.handle != dir
}

func (c *call) create4() status {
	fileType := c.in.Word()
	what := NewFile{Mode: proto.ModeOfType(fileType)}
	switch fileType {
	case proto.TypeSymlink:
		what.Target = c.target()
	case proto.TypeBlock, proto.TypeChar:
		what.Major, what.Minor = c.in.Word(), c.in.Word()
	}
	name := c.name()
	change, set, st := c.change4()
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case what.Mode.IsRegular(), what.Mode == fs.ModeIrregular:
		return proto.ErrBadType
	}
	if st = cmp.Or(checkName4(name), st); st != ok {
		return st
	}
	dir := c.current.handle
	before := c.changeOf(dir)
	f, st := c.create(dir, name, what, change)
	if st != ok {
		return st
	}
	c.current = position{file: f}
	c.putChanged(dir, before)
	c.out.Bitmap(set)
	return ok
}

func (c *call) remove4() status {
	name, st := c.name4()
	if st != ok {
		return st
	}
	dir := c.current.handle
	before := c.changeOf(dir)
	err := c.s.backend.Remove(c.ctx, &c.caller, dir, name, false)
	if errors.Is(err, syscall.EISDIR) {
		err = c.s.backend.Remove(c.ctx, &c.caller, dir, name, true)
	}
	c.putChanged(dir, before)
	return c.status(err)
}

func (c *call) link4() status {
	name, st := c.name4()
	switch {
	case st != ok:
		return st
	case c.saved.handle == "":
		return proto.ErrNoFileHandle
	}
	dir := c.current.handle
	before := c.changeOf(dir)
	err := c.s.backend.Link(c.ctx, &c.caller, c.saved.handle, dir, name)
	c.putChanged(dir, before)
	return c.inDir(c.status(err))
}

func (c *call) rename4() status {
	from := c.name()
	to, st := c.name4()
	if st = cmp.Or(st, checkName4(from)); st != ok {
		return st
	}
	fromDir, toDir := c.saved.handle, c.current.handle
	if fromDir == "" {
		return proto.ErrNoFileHandle
	}
	fromBefore, toBefore := c.changeOf(fromDir), c.changeOf(toDir)
	st = c.status(c.s.backend.Rename(c.ctx, &c.caller, fromDir, from, toDir, to))
	c.current.known = false
	c.putChangeInfo(fromBefore, c.changeOf(fromDir))
	c.putChangeInfo(toBefore, c.changeOf(toDir))
	return st
}

func (c *call) readdir4() status {
	cookie, verifier := c.in.Uint64(), c.in.Uint64()
	c.in.Word() // The first count is only a hint.
	count, asked := c.in.Word(), c.in.Bitmap()
	switch {
	case !c.decoded():
		return proto.ErrBadXDR
	case !asked.And(writeOnlyAttrs).Empty():
		return proto.ErrInval
	case cookie != 0 && cookie <= reservedCookies:
		return proto.ErrBadCookie
	case cookie != 0 && verifier != 0:
		return proto.ErrNotSame
	}
	room := min(c.room()-c.reserve(), int(c.session.fore.MaxResponse)-c.sizeWith(0))
	limit := len(c.out.Msg) + min(int(min(count, maxList)), room)
	c.out.Uint64(0)

	full := !asked.And(supportedAttrs).Without(briefAttrs).Empty()
	entries, eof, st := c.list(c.current.handle, cookie, full, limit, func(e *Entry) status {
		c.out.Uint64(e.Cookie)
		c.out.String(e.Name)
		switch {
		case e.Handle != "" || !full:
			return c.putAttrs(&file{e.Handle, e.Attr, true}, asked)
		case !asked.Has(proto.AttrRdattrError):
			return proto.ErrAccess
		}
		c.out.Bitmap(proto.BitmapOf(proto.AttrRdattrError))
		c.out.Words(4, proto.ErrAccess)
		return ok
	})
	if st == ok && (len(c.out.Msg) > limit || entries == 0 && !eof) {
		return proto.ErrTooSmall
	}
	return st
}
