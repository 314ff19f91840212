package nfs

import (
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

var typeBits = map[fs.FileMode]uint32{
	0: syscall.S_IFREG, fs.ModeDir: syscall.S_IFDIR, fs.ModeSymlink: syscall.S_IFLNK,
	fs.ModeDevice: syscall.S_IFBLK, fs.ModeDevice | fs.ModeCharDevice: syscall.S_IFCHR,
	fs.ModeSocket: syscall.S_IFSOCK, fs.ModeNamedPipe: syscall.S_IFIFO,
}

// Sys returns what package os's does, which is where archive/tar and much else
// look for the owner and the device's numbers.
func (i *fileInfo) Sys() any {
	st := &syscall.Stat_t{
		Ino:    i.attr.FileID,
		Mode:   typeBits[i.mode.Type()] | nfsproto.PermOfMode(i.mode),
		Uid:    i.attr.UID,
		Gid:    i.attr.GID,
		Size:   i.size,
		Blocks: int64(i.attr.Used / 512),
		Atim:   syscall.NsecToTimespec(i.attr.AccessTime.UnixNano()),
		Mtim:   syscall.NsecToTimespec(i.mtime.UnixNano()),
		Ctim:   syscall.NsecToTimespec(i.attr.ChangeTime.UnixNano()),
	}
	setField(&st.Dev, i.attr.FSID)
	setField(&st.Nlink, uint64(i.attr.Links))
	setField(&st.Rdev, unix.Mkdev(i.attr.Major, i.attr.Minor))
	return st
}

// setField sets a field whose width depends on the architecture.
func setField[T uint32 | uint64](field *T, v uint64) { *field = T(v) }
