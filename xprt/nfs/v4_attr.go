package nfs

import (
	"io/fs"
	"math/bits"
	"strconv"
	"time"
)

// The numbers of the attributes that this client uses (RFC 8881, sections 5.6 and 5.7).
const (
	attrType          = 1
	attrSize          = 4
	attrFSID          = 8
	attrRawDev        = 41
	attrLeaseTime     = 10
	attrReadError     = 11
	attrFileID        = 20
	attrFilesFree     = 22
	attrFilesTotal    = 23
	attrMaxRead       = 30
	attrMaxWrite      = 31
	attrMode          = 33
	attrLinks         = 35
	attrOwner         = 36
	attrGroup         = 37
	attrSpaceAvail    = 42
	attrSpaceFree     = 43
	attrSpaceTotal    = 44
	attrSpaceUsed     = 45
	attrAccessTime    = 47
	attrSetAccessTime = 48
	attrChangeTime    = 52
	attrModifyTime    = 53
	attrSetModifyTime = 54

	fileAttrs uint64 = 1<<attrType | 1<<attrFSID | 1<<attrRawDev | 1<<attrSize | 1<<attrFileID | 1<<attrMode | 1<<attrLinks | 1<<attrOwner | 1<<attrGroup |
		1<<attrSpaceUsed | 1<<attrAccessTime | 1<<attrChangeTime | 1<<attrModifyTime
	spaceAttrs uint64 = 1<<attrFilesFree | 1<<attrFilesTotal | 1<<attrSpaceAvail | 1<<attrSpaceFree | 1<<attrSpaceTotal
)

// maxOpaque is NFS4_OPAQUE_LIMIT, which bounds names of owners and servers.
const maxOpaque = 1024

// attrs4 is a decoded fattr4. A server leaves out the attributes that it lacks,
// and those stay zero.
type attrs4 struct {
	mask uint64 // a bit for each attribute that came
	fileInfo
	space             Space
	lease             time.Duration
	maxRead, maxWrite uint64
}

func (e *encoder) putBitmap(mask uint64) { e.putWords(2, uint32(mask), uint32(mask>>32)) }

// bitmap returns the first 64 bits of a bitmap4. The values of any later
// attributes come last in their list, and so can be ignored.
func (d *decoder) bitmap() (mask uint64) {
	for i, n := uint32(0), d.word(); i < n && d.err == nil; i++ {
		if w := d.word(); i < 2 {
			mask |= uint64(w) << (32 * i)
		}
	}
	return mask
}

func (d *decoder) fattr4() *attrs4 {
	a := &attrs4{mask: d.bitmap()}
	a.attr.UID, a.attr.GID = nobody, nobody
	values := decoder{rest: d.opaque(len(d.rest))}
	for left := a.mask; left != 0; left &= left - 1 {
		a.decode(bits.TrailingZeros64(left), &values)
	}
	if values.err != nil {
		d.fail(values.err)
	}
	if a.mask&(1<<attrType) == 0 {
		a.mode |= fs.ModeIrregular
	}
	return a
}

func (a *attrs4) decode(number int, d *decoder) {
	switch number {
	case attrType:
		a.mode |= d.fileType()
	case attrSize:
		a.size = d.size()
	case attrFSID:
		a.attr.FSID = d.uint64() ^ bits.RotateLeft64(d.uint64(), 32)
	case attrLeaseTime:
		a.lease = time.Duration(d.word()) * time.Second
	case attrReadError:
		d.word()
	case attrFileID:
		a.attr.FileID = d.uint64()
	case attrFilesFree:
		a.space.FreeFiles = d.uint64()
	case attrFilesTotal:
		a.space.Files = d.uint64()
	case attrMaxRead:
		a.maxRead = d.uint64()
	case attrMaxWrite:
		a.maxWrite = d.uint64()
	case attrMode:
		a.mode |= d.permissions()
	case attrLinks:
		a.attr.Links = d.word()
	case attrOwner:
		a.attr.UID, a.attr.Owner = d.principal()
	case attrGroup:
		a.attr.GID, a.attr.Group = d.principal()
	case attrRawDev:
		a.attr.Major, a.attr.Minor = d.word(), d.word()
	case attrSpaceAvail:
		a.space.Available = d.uint64()
	case attrSpaceFree:
		a.space.Free = d.uint64()
	case attrSpaceTotal:
		a.space.Total = d.uint64()
	case attrSpaceUsed:
		a.attr.Used = d.uint64()
	case attrAccessTime:
		a.attr.AccessTime = d.time4()
	case attrChangeTime:
		a.attr.ChangeTime = d.time4()
	case attrModifyTime:
		a.mtime = d.time4()
	default:
		d.fail(badReply("it has attribute %d, which was not asked for", number))
	}
}

// principal decodes an owner or a group: its number, or else nobody's and its name.
func (d *decoder) principal() (id uint32, name string) {
	text := d.opaque(maxOpaque)
	if n, err := strconv.ParseUint(string(text), 10, 32); err == nil {
		return uint32(n), ""
	}
	return nobody, string(text)
}

func (d *decoder) time4() time.Time { return time.Unix(int64(d.uint64()), int64(d.word())) }

func (e *encoder) putFattr4(c change) {
	var mask uint64
	var values encoder
	if c.size != nil {
		mask |= 1 << attrSize
		values.putUint64(uint64(*c.size))
	}
	if c.mode != nil {
		mask |= 1 << attrMode
		values.putPermissions(*c.mode)
	}
	putTime := func(number int, t time.Time) {
		const setToServerTime, setToClientTime = 0, 1
		if c.touch {
			mask |= 1 << number
			values.putWords(setToServerTime)
		} else if !t.IsZero() {
			mask |= 1 << number
			values.putWords(setToClientTime)
			values.putUint64(uint64(t.Unix()))
			values.putWords(uint32(t.Nanosecond()))
		}
	}
	putTime(attrSetAccessTime, c.atime)
	putTime(attrSetModifyTime, c.mtime)
	e.putBitmap(mask)
	e.putString(string(values.msg))
}
