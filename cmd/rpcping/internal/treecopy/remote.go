package treecopy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"math"
	"os"
	"path"
	"slices"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// A Mount is a directory of a server.
type Mount struct {
	*nfs.FS

	// Below mounts a directory below this one, for as long as this one is mounted.
	Below func(ctx context.Context, name string) (*Mount, error)
}

// Remote returns the place of a name in m, which messages call shown.
func Remote(m *Mount, name, shown string) Place {
	return Place{remoteDir{m, "."}, name, shown}
}

// A remoteDir is a directory of a server.
type remoteDir struct {
	mount *Mount
	path  string // from the mounted directory
}

func isRemote(d dir) bool {
	_, ok := d.(remoteDir)
	return ok
}

func (d remoteDir) Lstat(ctx context.Context, name string) (fs.FileInfo, error) {
	return d.mount.Lstat(ctx, d.pathOf(name))
}
func (d remoteDir) Mkdir(ctx context.Context, name string, perm fs.FileMode) error {
	return d.mount.Mkdir(ctx, d.pathOf(name), perm)
}
func (d remoteDir) Symlink(ctx context.Context, target, name string) error {
	return d.mount.Symlink(ctx, target, d.pathOf(name))
}
func (d remoteDir) Readlink(ctx context.Context, name string) (string, error) {
	return d.mount.Readlink(ctx, d.pathOf(name))
}
func (d remoteDir) Rename(ctx context.Context, oldname, name string) error {
	return d.mount.Rename(ctx, d.pathOf(oldname), d.pathOf(name))
}
func (d remoteDir) Remove(ctx context.Context, name string) error {
	return d.mount.Remove(ctx, d.pathOf(name))
}
func (d remoteDir) Chmod(ctx context.Context, name string, mode fs.FileMode) error {
	return d.mount.Chmod(ctx, d.pathOf(name), mode)
}
func (remoteDir) Lchown(context.Context, string, int, int) error { return errors.ErrUnsupported }
func (remoteDir) Lchtimes(context.Context, string, time.Time, time.Time) error {
	return errors.ErrUnsupported
}
func (remoteDir) Mknod(context.Context, string, fs.FileMode, uint32, uint32) error {
	return errors.ErrUnsupported
}
func (remoteDir) ListXattrs(context.Context, string) ([]string, error) {
	return nil, errors.ErrUnsupported
}
func (remoteDir) GetXattr(context.Context, string, string) ([]byte, error) {
	return nil, errors.ErrUnsupported
}
func (remoteDir) SetXattr(context.Context, string, string, []byte) error {
	return errors.ErrUnsupported
}

type remoteFile struct{ *nfs.File }

func (remoteFile) NextData(offset int64) (start, end int64, err error) {
	return offset, math.MaxInt64, nil
}

func (d remoteDir) list(ctx context.Context) iter.Seq2[fs.DirEntry, error] {
	return d.mount.ReadDir(ctx, d.path)
}

func (d remoteDir) open(ctx context.Context, name string, listed fs.DirEntry) (file, error) {
	f, err := d.mount.Open(ctx, d.pathOf(name))
	if err != nil {
		return nil, err
	}
	return remoteFile{f.WithContext(ctx)}, nil
}

// openDir mounts a directory that is an export of its own, which version 3 would
// otherwise show as empty.
func (d remoteDir) openDir(ctx context.Context, name string, listed fs.DirEntry) (dir, error) {
	if slices.Contains(d.mount.InnerExports(), d.pathOf(name)) {
		inner, err := d.mount.Below(ctx, d.pathOf(name))
		if err != nil {
			return nil, fmt.Errorf("it is an export of its own: %w", cli.WithoutPath(err))
		}
		return remoteDir{inner, "."}, nil
	}
	return remoteDir{d.mount, d.pathOf(name)}, nil
}

func (d remoteDir) create(ctx context.Context, name string, perm fs.FileMode) (file, error) {
	f, err := d.mount.OpenFile(ctx, d.pathOf(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		return nil, err
	}
	return remoteFile{f.WithContext(ctx)}, nil
}

// link fails as it would between file systems if the two names are in different mounts.
func (d remoteDir) link(ctx context.Context, old location, name string) error {
	if old.mount != d.mount {
		return syscall.EXDEV
	}
	return d.mount.Link(ctx, old.path, d.pathOf(name))
}

func (d remoteDir) locate(name string) location    { return location{d.mount, d.pathOf(name)} }
func (d remoteDir) pathOf(name string) string      { return path.Join(d.path, name) }
func (d remoteDir) attr(info fs.FileInfo) nfs.Attr { return nfs.AttrOf(info) }
func (d remoteDir) close()                         {}
