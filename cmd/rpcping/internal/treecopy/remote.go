package treecopy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path"
	"slices"
	"syscall"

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
	return Place{dir: remoteDir{m.Root, m, "."}, name: name, shown: shown}
}

// A remoteDir is a directory of a server. It holds the directory's handle, so an entry
// costs the same calls at any depth.
type remoteDir struct {
	*nfs.Root
	mount *Mount
	path  string // from the mounted directory
}

func isRemote(d dir) bool {
	_, ok := d.(remoteDir)
	return ok
}

func (d remoteDir) list(ctx context.Context) iter.Seq2[fs.DirEntry, error] {
	return d.ReadDir(ctx, ".")
}

func (d remoteDir) open(ctx context.Context, name string, listed fs.DirEntry) (_ file, err error) {
	var f *nfs.File
	if listed != nil {
		f, err = d.OpenEntry(ctx, listed)
	}
	// The name may have been given to another file since the listing.
	if listed == nil || errors.Is(err, syscall.ESTALE) {
		f, err = d.Open(ctx, name)
	}
	if err != nil {
		return nil, err
	}
	return f.WithContext(ctx), nil
}

// openDir mounts a directory that is an export of its own, which version 3 would
// otherwise show as empty.
func (d remoteDir) openDir(ctx context.Context, name string, listed fs.DirEntry) (_ dir, err error) {
	sub := remoteDir{mount: d.mount, path: d.pathOf(name)}
	switch {
	case slices.Contains(d.mount.InnerExports(), sub.path):
		inner, err := d.mount.Below(ctx, sub.path)
		if err != nil {
			return nil, fmt.Errorf("it is an export of its own: %w", cli.WithoutPath(err))
		}
		return remoteDir{inner.Root, inner, "."}, nil
	case listed != nil:
		sub.Root, err = d.EntryRoot(ctx, listed)
	default:
		sub.Root, err = d.OpenRoot(ctx, name)
	}
	return sub, err
}

func (d remoteDir) create(ctx context.Context, name string, perm fs.FileMode) (file, error) {
	f, err := d.OpenFile(ctx, name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		return nil, err
	}
	return f.WithContext(ctx), nil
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
