package nfsd

import (
	"math"
	"strconv"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// The sets of version 4's attributes (RFC 8881, section 5).
var (
	// briefAttrs are those that a brief Entry has.
	briefAttrs = proto.BitmapOf(proto.AttrType, proto.AttrRdattrError, proto.AttrFileID, proto.AttrMountedOnFileID)

	spaceAttrs = proto.BitmapOf(proto.AttrFilesAvail, proto.AttrFilesFree, proto.AttrFilesTotal,
		proto.AttrSpaceAvail, proto.AttrSpaceFree, proto.AttrSpaceTotal)

	writeOnlyAttrs = proto.BitmapOf(proto.AttrTimeAccessSet, proto.AttrTimeModifySet)

	// exclusiveAttrs can be set by an exclusive create, whose verifier takes the times.
	exclusiveAttrs = proto.BitmapOf(proto.AttrSize, proto.AttrMode, proto.AttrOwner, proto.AttrOwnerGroup)
	verifierAttrs  = proto.BitmapOf(proto.AttrTimeAccess, proto.AttrTimeModify)
	writableAttrs  = exclusiveAttrs.Or(writeOnlyAttrs)

	supportedAttrs = briefAttrs.Or(spaceAttrs).Or(writableAttrs).Or(verifierAttrs).Or(proto.BitmapOf(
		proto.AttrSupportedAttrs, proto.AttrFHExpireType, proto.AttrChange, proto.AttrLinkSupport,
		proto.AttrSymlinkSupport, proto.AttrNamedAttr, proto.AttrFSID, proto.AttrUniqueHandles,
		proto.AttrLeaseTime, proto.AttrCanSetTime, proto.AttrCaseInsensitive, proto.AttrCasePreserving,
		proto.AttrChownRestricted, proto.AttrFileHandle, proto.AttrHomogeneous, proto.AttrMaxFileSize,
		proto.AttrMaxLink, proto.AttrMaxName, proto.AttrMaxRead, proto.AttrMaxWrite, proto.AttrNoTrunc,
		proto.AttrNumLinks, proto.AttrRawDev, proto.AttrSpaceUsed, proto.AttrTimeDelta,
		proto.AttrTimeMetadata, proto.AttrSuppattrExclCreat))
)

func (a *Attr) change() uint64 { return uint64(a.time(a.ChangeTime).UnixNano()) }

// putAttrs appends a fattr4 with those of the attributes that are supported.
func (c *call) putAttrs(f *file, asked proto.Bitmap) status {
	asked = asked.And(supportedAttrs)
	c.out.Bitmap(asked)
	lengthAt := c.out.Reserve()
	st := c.putValues(f, asked)
	c.out.SetLength(lengthAt)
	return st
}

// putValues appends the values of attributes, all of which can be read.
func (c *call) putValues(f *file, asked proto.Bitmap) status {
	var space Space
	if !asked.And(spaceAttrs).Empty() {
		var err error
		if space, err = c.s.backend.Space(c.ctx, &c.caller); err != nil {
			return c.status(err)
		}
	}
	a, out := &f.attr, &c.out
	for attr := range asked.All {
		switch attr {
		case proto.AttrSupportedAttrs:
			out.Bitmap(supportedAttrs)
		case proto.AttrSuppattrExclCreat:
			out.Bitmap(exclusiveAttrs)
		case proto.AttrLinkSupport, proto.AttrSymlinkSupport, proto.AttrUniqueHandles, proto.AttrCanSetTime,
			proto.AttrCasePreserving, proto.AttrChownRestricted, proto.AttrHomogeneous, proto.AttrNoTrunc:
			out.Bool(true)
		case proto.AttrNamedAttr, proto.AttrCaseInsensitive:
			out.Bool(false)
		case proto.AttrFHExpireType, proto.AttrRdattrError:
			out.Word(0) // Handles are persistent, and there was no error.
		case proto.AttrFSID:
			out.Words(0, fsID, 0, 0)
		case proto.AttrLeaseTime:
			out.Word(uint32(c.s.cfg.Lease / time.Second))
		case proto.AttrMaxFileSize:
			out.Uint64(math.MaxInt64)
		case proto.AttrMaxLink:
			out.Word(maxLinks)
		case proto.AttrMaxName:
			out.Word(maxName)
		case proto.AttrMaxRead, proto.AttrMaxWrite:
			out.Uint64(maxIO)
		case proto.AttrTimeDelta:
			out.Time4(time.Unix(0, 1))

		case proto.AttrFilesAvail, proto.AttrFilesFree:
			out.Uint64(space.FreeFiles)
		case proto.AttrFilesTotal:
			out.Uint64(space.Files)
		case proto.AttrSpaceAvail:
			out.Uint64(space.Available)
		case proto.AttrSpaceFree:
			out.Uint64(space.Free)
		case proto.AttrSpaceTotal:
			out.Uint64(space.Total)

		case proto.AttrType:
			out.Word(a.fileType())
		case proto.AttrChange:
			out.Uint64(a.change())
		case proto.AttrSize:
			out.Uint64(uint64(a.Size))
		case proto.AttrFileHandle:
			c.putHandle(f.handle)
		case proto.AttrFileID, proto.AttrMountedOnFileID:
			out.Uint64(a.fileID(f.handle))
		case proto.AttrMode:
			out.Word(proto.PermOfMode(a.Mode))
		case proto.AttrNumLinks:
			out.Word(max(a.Links, 1))
		case proto.AttrOwner:
			c.putID(a.UID)
		case proto.AttrOwnerGroup:
			c.putID(a.GID)
		case proto.AttrRawDev:
			out.Words(a.Major, a.Minor)
		case proto.AttrSpaceUsed:
			out.Uint64(a.used())
		case proto.AttrTimeAccess:
			out.Time4(a.time(a.AccessTime))
		case proto.AttrTimeMetadata:
			out.Time4(a.time(a.ChangeTime))
		case proto.AttrTimeModify:
			out.Time4(a.time(a.ModTime))
		}
	}
	return ok
}

// putID appends an owner or a group as a decimal number (RFC 8881, section 5.9).
func (c *call) putID(id uint32) {
	lengthAt := c.out.Reserve()
	c.out.Msg = strconv.AppendUint(c.out.Msg, uint64(id), 10)
	c.out.SetLength(lengthAt)
	c.out.Msg = append(c.out.Msg, rpcmsg.Padding(len(c.out.Msg))...)
}

// change4 decodes a fattr4 that is to be set.
func (c *call) change4() (change Change, set proto.Bitmap, st status) {
	set = c.in.Bitmap()
	values := proto.Decoder{Msg: c.in.Opaque(c.in.Left())}
	switch {
	case !set.Without(supportedAttrs).Empty():
		return change, set, proto.ErrAttrNotSupp
	case !set.Without(writableAttrs).Empty():
		return change, set, proto.ErrInval
	}
	id := func(isGroup bool) *uint32 {
		name := values.String(proto.MaxOpaque)
		n, err := strconv.ParseUint(name, 10, 32)
		if err != nil && c.s.cfg.Kerberos != nil {
			if n = uint64(idNamed(name, isGroup)); n != noID {
				err = nil
			}
		}
		if err != nil {
			st = proto.ErrBadOwner
		}
		return new(uint32(n))
	}
	now := new(time.Time)
	timeToSet := func() *time.Time {
		how := values.Word()
		if how == proto.TimeServer4 {
			return now
		}
		seconds, nanoseconds := values.Uint64(), values.Word()
		if how != proto.TimeClient4 || nanoseconds >= 1e9 {
			st = proto.ErrInval
		}
		return new(time.Unix(int64(seconds), int64(nanoseconds)))
	}
	var atime, mtime *time.Time
	for attr := range set.All {
		switch attr {
		case proto.AttrSize:
			change.Size = new(int64(values.Uint64()))
		case proto.AttrMode:
			change.Mode = new(proto.ModeOfPerm(values.Word()))
		case proto.AttrOwner:
			change.UID = id(false)
		case proto.AttrOwnerGroup:
			change.GID = id(true)
		case proto.AttrTimeAccessSet:
			atime = timeToSet()
		case proto.AttrTimeModifySet:
			mtime = timeToSet()
		}
	}
	change.setTimes(atime, mtime, now)
	if values.Err != nil || values.Left() > 0 {
		st = proto.ErrBadXDR
	}
	return change, set, st
}
