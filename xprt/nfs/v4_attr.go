package nfs

import (
	"io/fs"
	"math/bits"
	"strconv"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// The sets of attributes that this client asks for (RFC 8881, sections 5.6 and 5.7).
var (
	fileAttrs = nfsproto.BitmapOf(
		nfsproto.AttrType, nfsproto.AttrSize, nfsproto.AttrFSID, nfsproto.AttrFileID, nfsproto.AttrMode,
		nfsproto.AttrNumLinks, nfsproto.AttrOwner, nfsproto.AttrOwnerGroup, nfsproto.AttrRawDev, nfsproto.AttrSpaceUsed,
		nfsproto.AttrTimeAccess, nfsproto.AttrTimeMetadata, nfsproto.AttrTimeModify,
	)

	// With rdattr_error, one entry that cannot be examined does not fail the rest.
	entryAttrs = fileAttrs.Or(nfsproto.BitmapOf(nfsproto.AttrRdattrError, nfsproto.AttrFileHandle))

	openAttrs  = nfsproto.BitmapOf(nfsproto.AttrType, nfsproto.AttrSize)
	mountAttrs = nfsproto.BitmapOf(nfsproto.AttrLeaseTime, nfsproto.AttrMaxRead, nfsproto.AttrMaxWrite)
	spaceAttrs = nfsproto.BitmapOf(
		nfsproto.AttrFilesFree, nfsproto.AttrFilesTotal, nfsproto.AttrSpaceAvail, nfsproto.AttrSpaceFree, nfsproto.AttrSpaceTotal,
	)
)

// attrs4 is a decoded fattr4. A server leaves out the attributes that it lacks,
// and those stay zero.
type attrs4 struct {
	mask              nfsproto.Bitmap // those that came
	info              *fileInfo
	handle            handle
	space             Space
	lease             time.Duration
	maxRead, maxWrite uint64
}

func (r *request) fattr4() attrs4 {
	a := attrs4{mask: r.res.Bitmap(), info: &fileInfo{attr: Attr{UID: nobody, GID: nobody}}}
	values := nfsproto.Decoder{Msg: r.res.Opaque(r.res.Left())}
	for number := range a.mask.All {
		a.decode(number, &values)
	}
	r.res.Fail(values.Err)
	if !a.mask.Has(nfsproto.AttrType) {
		a.info.mode |= fs.ModeIrregular
	}
	return a
}

func (a *attrs4) decode(number int, d *nfsproto.Decoder) {
	switch info, attr := a.info, &a.info.attr; number {
	case nfsproto.AttrType:
		info.mode |= nfsproto.ModeOfType(d.Word())
	case nfsproto.AttrSize:
		info.size = decodeSize(d)
	case nfsproto.AttrFSID:
		attr.FSID = d.Uint64() ^ bits.RotateLeft64(d.Uint64(), 32)
	case nfsproto.AttrLeaseTime:
		a.lease = time.Duration(d.Word()) * time.Second
	case nfsproto.AttrRdattrError:
		d.Word()
	case nfsproto.AttrFileHandle:
		a.handle = decodeHandle(d)
	case nfsproto.AttrFileID:
		attr.FileID = d.Uint64()
	case nfsproto.AttrFilesFree:
		a.space.FreeFiles = d.Uint64()
	case nfsproto.AttrFilesTotal:
		a.space.Files = d.Uint64()
	case nfsproto.AttrMaxRead:
		a.maxRead = d.Uint64()
	case nfsproto.AttrMaxWrite:
		a.maxWrite = d.Uint64()
	case nfsproto.AttrMode:
		info.mode |= nfsproto.ModeOfPerm(d.Word())
	case nfsproto.AttrNumLinks:
		attr.Links = d.Word()
	case nfsproto.AttrOwner:
		attr.UID, attr.Owner = decodePrincipal(d)
	case nfsproto.AttrOwnerGroup:
		attr.GID, attr.Group = decodePrincipal(d)
	case nfsproto.AttrRawDev:
		attr.Major, attr.Minor = d.Word(), d.Word()
	case nfsproto.AttrSpaceAvail:
		a.space.Available = d.Uint64()
	case nfsproto.AttrSpaceFree:
		a.space.Free = d.Uint64()
	case nfsproto.AttrSpaceTotal:
		a.space.Total = d.Uint64()
	case nfsproto.AttrSpaceUsed:
		attr.Used = d.Uint64()
	case nfsproto.AttrTimeAccess:
		attr.AccessTime = d.Time4()
	case nfsproto.AttrTimeMetadata:
		attr.ChangeTime = d.Time4()
	case nfsproto.AttrTimeModify:
		info.mtime = d.Time4()
	default:
		d.Fail(badReply("it has attribute %d, which was not asked for", number))
	}
}

// decodePrincipal decodes an owner or a group: its number, or else nobody's and its name.
func decodePrincipal(d *nfsproto.Decoder) (id uint32, name string) {
	text := d.Opaque(nfsproto.MaxOpaque)
	if n, err := strconv.ParseUint(string(text), 10, 32); err == nil {
		return uint32(n), ""
	}
	return nobody, string(text)
}

func (r *request) putFattr4(c change) {
	var mask nfsproto.Bitmap
	var values nfsproto.Encoder
	if c.size != nil {
		mask.Add(nfsproto.AttrSize)
		values.Uint64(uint64(*c.size))
	}
	if c.mode != nil {
		mask.Add(nfsproto.AttrMode)
		values.Word(nfsproto.PermOfMode(*c.mode))
	}
	putID := func(number int, id *uint32) {
		if id != nil {
			mask.Add(number)
			values.String(strconv.FormatUint(uint64(*id), 10))
		}
	}
	putID(nfsproto.AttrOwner, c.uid)
	putID(nfsproto.AttrOwnerGroup, c.gid)
	putTime := func(number int, t time.Time) {
		switch {
		case c.touch:
			mask.Add(number)
			values.Word(nfsproto.TimeServer4)
		case !t.IsZero():
			mask.Add(number)
			values.Word(nfsproto.TimeClient4)
			values.Time4(t)
		}
	}
	putTime(nfsproto.AttrTimeAccessSet, c.atime)
	putTime(nfsproto.AttrTimeModifySet, c.mtime)
	r.args.Bitmap(mask)
	r.args.Opaque(values.Msg)
}
