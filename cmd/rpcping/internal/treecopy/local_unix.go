//go:build unix

package treecopy

import (
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// Umask is the process's. It can be read only by changing it, so that is done before
// any goroutine could make a file.
var Umask = func() fs.FileMode {
	mask := syscall.Umask(0o077)
	syscall.Umask(mask)
	return fs.FileMode(mask)
}()

// The types of a Stat_t's fields differ from one system to the next.
func localAttr(info fs.FileInfo) nfs.Attr {
	st := info.Sys().(*syscall.Stat_t)
	return nfs.Attr{
		UID:        st.Uid,
		GID:        st.Gid,
		Links:      uint32(st.Nlink),
		FSID:       uint64(st.Dev),
		FileID:     uint64(st.Ino),
		Used:       uint64(st.Blocks) * 512,
		Major:      unix.Major(uint64(st.Rdev)),
		Minor:      unix.Minor(uint64(st.Rdev)),
		AccessTime: accessTime(info),
	}
}
