package treecopy

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func accessTime(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Atim.Unix())
}

func (f localFile) NextData(offset int64) (start, end int64, err error) {
	switch start, err = f.Seek(offset, unix.SEEK_DATA); {
	case errors.Is(err, unix.ENXIO):
		return 0, 0, io.EOF
	case errors.Is(err, unix.EINVAL): // The file system cannot tell.
		return offset, math.MaxInt64, nil
	case err != nil:
		return 0, 0, err
	}
	end, err = f.Seek(start, unix.SEEK_HOLE)
	return start, end, err
}

// withFD runs a system call that an os.Root lacks, on a file that it has opened.
func (d localDir) withFD(name string, flag int, call func(fd int) error) error {
	f, err := d.files.OpenFile(name, flag|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	return call(int(f.Fd()))
}

func (d localDir) Lchtimes(_ context.Context, name string, atime, mtime time.Time) error {
	accessed, errA := unix.TimeToTimespec(atime)
	modified, errM := unix.TimeToTimespec(mtime)
	if err := cmp.Or(errA, errM); err != nil {
		return err
	}
	return d.withFD(path.Dir(name), unix.O_PATH, func(fd int) error {
		return unix.UtimesNanoAt(fd, path.Base(name), []unix.Timespec{accessed, modified}, unix.AT_SYMLINK_NOFOLLOW)
	})
}

var nodeTypes = map[fs.FileMode]uint32{
	fs.ModeNamedPipe:                  unix.S_IFIFO,
	fs.ModeSocket:                     unix.S_IFSOCK,
	fs.ModeDevice:                     unix.S_IFBLK,
	fs.ModeDevice | fs.ModeCharDevice: unix.S_IFCHR,
}

func (d localDir) Mknod(_ context.Context, name string, mode fs.FileMode, major, minor uint32) error {
	kind, ok := nodeTypes[mode.Type()]
	if !ok {
		return errors.ErrUnsupported
	}
	return d.withFD(path.Dir(name), unix.O_PATH, func(fd int) error {
		return unix.Mknodat(fd, path.Base(name), kind|uint32(mode.Perm()), int(unix.Mkdev(major, minor)))
	})
}

// readSized runs a system call once to learn the size of its result, and once to get it.
func (d localDir) readSized(name string, call func(fd int, buf []byte) (int, error)) (buf []byte, err error) {
	err = d.withFD(name, os.O_RDONLY, func(fd int) error {
		n, err := call(fd, nil)
		if err != nil || n == 0 {
			return err
		}
		buf = make([]byte, n)
		n, err = call(fd, buf)
		buf = buf[:max(n, 0)]
		return err
	})
	return buf, err
}

func (d localDir) ListXattrs(_ context.Context, name string) ([]string, error) {
	list, err := d.readSized(name, unix.Flistxattr)
	return strings.FieldsFunc(string(list), func(r rune) bool { return r == 0 }), err
}

func (d localDir) GetXattr(_ context.Context, name, attr string) ([]byte, error) {
	return d.readSized(name, func(fd int, buf []byte) (int, error) { return unix.Fgetxattr(fd, attr, buf) })
}

func (d localDir) SetXattr(_ context.Context, name, attr string, value []byte) error {
	return d.withFD(name, os.O_RDONLY, func(fd int) error { return unix.Fsetxattr(fd, attr, value, 0) })
}

// CopyACL also takes away an ACL that the file to has from its directory, if the file
// from has none.
func (d localDir) CopyACL(ctx context.Context, from, to string) error {
	const attr = "system.posix_acl_access"
	acl, err := d.GetXattr(ctx, from, attr)
	if err != nil && !errors.Is(err, unix.ENODATA) {
		return err
	}
	return d.SetXattr(ctx, to, attr, acl) // An empty value removes the ACL.
}
