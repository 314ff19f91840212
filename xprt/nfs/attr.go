package nfs

import (
	"cmp"
	"io/fs"
	"strconv"
	"time"
)

// nobody stands for a user or a group that has no number.
const nobody = 65534

// An Attr is what NFS says of a file besides what an [fs.FileInfo] does.
type Attr struct {
	// Owner and Group are decimal IDs, or in version 4.1 perhaps names, such as
	// "ann@example.com". UID and GID are the numbers, which for a name are 65534.
	Owner, Group string
	UID, GID     uint32

	Links  uint32 // how many names the file has
	FSID   uint64 // tells the server's file systems apart
	FileID uint64 // unique within its file system, like an inode number
	Used   uint64 // bytes of storage, which may be fewer than the size

	Major, Minor uint32 // of a device

	AccessTime, ChangeTime time.Time
}

// AttrOf returns the rest of the attributes of a [fs.FileInfo] from this package.
// For any other it returns the zero Attr.
//
// The FileInfo's Sys is for code that knows nothing of NFS, such as archive/tar. It
// is a *syscall.Stat_t on Linux, and a *tar.Header elsewhere.
func AttrOf(info fs.FileInfo) Attr {
	i, ok := info.(*fileInfo)
	if !ok {
		return Attr{}
	}
	attr := i.attr
	attr.Owner = cmp.Or(attr.Owner, strconv.FormatUint(uint64(attr.UID), 10))
	attr.Group = cmp.Or(attr.Group, strconv.FormatUint(uint64(attr.GID), 10))
	return attr
}

// Space is the room in a file system.
type Space struct {
	// These are in bytes. Available is the part of Free that the caller may use.
	Total, Free, Available uint64

	// Files is how many files it can hold, and FreeFiles how many more.
	Files, FreeFiles uint64
}

// A fileInfo is a file's attributes.
type fileInfo struct {
	name  string
	mode  fs.FileMode
	size  int64
	mtime time.Time
	attr  Attr // Its Owner and Group are empty if they are numbers.
}

func (i *fileInfo) Name() string       { return i.name }
func (i *fileInfo) Size() int64        { return i.size }
func (i *fileInfo) Mode() fs.FileMode  { return i.mode }
func (i *fileInfo) ModTime() time.Time { return i.mtime }
func (i *fileInfo) IsDir() bool        { return i.mode.IsDir() }
func (i *fileInfo) String() string     { return fs.FormatFileInfo(i) }
