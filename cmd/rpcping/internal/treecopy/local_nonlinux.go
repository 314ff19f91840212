//go:build !linux

package treecopy

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"os"
	"time"
)

// Only on Linux does this host's end of a copy have special files, extended attributes,
// ACLs, the times of symbolic links, and a way to ask where holes are.

func accessTime(info fs.FileInfo) time.Time { return info.ModTime() }

func (localFile) NextData(offset int64) (start, end int64, err error) {
	return offset, math.MaxInt64, nil
}

func (d localDir) Lchtimes(_ context.Context, name string, atime, mtime time.Time) error {
	if info, err := d.files.Lstat(name); err == nil && info.Mode().Type() == fs.ModeSymlink {
		return errors.ErrUnsupported
	}
	return os.Chtimes(d.pathOf(name), atime, mtime)
}

func (localDir) Mknod(context.Context, string, fs.FileMode, uint32, uint32) error {
	return errors.ErrUnsupported
}

func (localDir) ListXattrs(context.Context, string) ([]string, error) {
	return nil, errors.ErrUnsupported
}

func (localDir) GetXattr(context.Context, string, string) ([]byte, error) {
	return nil, errors.ErrUnsupported
}

func (localDir) SetXattr(context.Context, string, string, []byte) error {
	return errors.ErrUnsupported
}

func (localDir) CopyACL(context.Context, string, string) error { return errors.ErrUnsupported }
