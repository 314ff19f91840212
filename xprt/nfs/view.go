package nfs

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"
)

// FS returns the directory as an [fs.FS], for [fs.WalkDir], net/http and the like. ctx
// bounds all that is done through it, with its files too. It is also an [fs.StatFS],
// [fs.ReadFileFS], [fs.ReadDirFS], [fs.ReadLinkFS] and [fs.SubFS], and its regular files
// are of type [*File]. Its Sub holds the directory, as a Root does.
//
// As io/fs demands, it takes only names that satisfy [fs.ValidPath], and so none
// that is not UTF-8. An error that matches [fs.ErrNotExist], [fs.ErrExist] or
// [fs.ErrPermission] holds only a [syscall.Errno], so that [os.IsNotExist] and its kin work.
func (root *Root) FS(ctx context.Context) fs.FS { return &view{root: root, ctx: ctx} }

type view struct {
	root *Root // nil for a Sub of what was no directory
	ctx  context.Context

	// A Sub is the directory dir of its parent.
	parent *view
	dir    string
}

// viewed runs a method of the Root, if io/fs allows the name.
func viewed[T any](v *view, op, name string, run func(*Root, context.Context, string) (T, error)) (result T, err error) {
	if !fs.ValidPath(name) {
		return result, pathError(op, name, fs.ErrInvalid)
	}
	if v.root != nil {
		result, err = run(v.root, v.ctx, name)
	}
	// A Sub is no boundary to a symbolic link, and outlasts its directory's replacement.
	if v.parent != nil && (v.root == nil || errors.Is(err, errEscapes) || errors.Is(err, syscall.ESTALE)) {
		result, err = viewed(v.parent, op, path.Join(v.dir, name), run)
	}
	if failed, ok := err.(*fs.PathError); ok {
		err = &fs.PathError{Op: failed.Op, Path: name, Err: plainError(failed.Err)}
	}
	return result, err
}

// plainError returns the bare errno for the errors that package os has tests for.
func plainError(err error) error {
	for _, errno := range []syscall.Errno{syscall.ENOENT, syscall.EEXIST, syscall.EPERM, syscall.EACCES} {
		if errors.Is(err, errno) {
			return errno
		}
	}
	if errors.Is(err, fs.ErrPermission) {
		return syscall.EACCES
	}
	return err
}

func (v *view) Open(name string) (fs.File, error)     { return viewed(v, "open", name, openViewed) }
func (v *view) Stat(name string) (fs.FileInfo, error) { return viewed(v, "stat", name, (*Root).Stat) }
func (v *view) Lstat(name string) (fs.FileInfo, error) {
	return viewed(v, "lstat", name, (*Root).Lstat)
}
func (v *view) ReadFile(name string) ([]byte, error) {
	return viewed(v, "open", name, (*Root).ReadFile)
}

func (v *view) ReadLink(name string) (string, error) {
	return viewed(v, "readlink", name, (*Root).Readlink)
}

func (v *view) ReadDir(name string) ([]fs.DirEntry, error) {
	return viewed(v, "readdir", name, func(root *Root, ctx context.Context, name string) (entries []fs.DirEntry, err error) { //nolint:revive // It has the shape of a method.
		for e, listErr := range root.ReadDir(ctx, name) {
			if err = listErr; err == nil {
				entries = append(entries, e)
			}
		}
		slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
		return entries, err
	})
}

// Sub leaves it to later calls to fail if there is no such directory, as fs.Sub does.
func (v *view) Sub(dir string) (fs.FS, error) {
	if !fs.ValidPath(dir) {
		return nil, pathError("sub", dir, fs.ErrInvalid)
	}
	root, _ := viewed(v, "sub", dir, (*Root).OpenRoot)
	return &view{root: root, ctx: v.ctx, parent: v, dir: dir}, nil
}

func openViewed(root *Root, ctx context.Context, name string) (fs.File, error) { //nolint:revive // It has the shape of a method.
	f, err := root.Open(ctx, name)
	if err != nil {
		return nil, err
	}
	if f = f.WithContext(under(f.ctx, ctx)); f.isDir {
		return &dirFile{File: f, list: root.newLister(name, f.handle)}, nil
	}
	return f, nil
}

// A dirFile is an open directory, as an [fs.ReadDirFile].
type dirFile struct {
	*File
	listing sync.Mutex
	list    *lister
}

// Seek starts the listing over, as that of an [os.File] does.
func (d *dirFile) Seek(offset int64, whence int) (int64, error) {
	d.listing.Lock()
	defer d.listing.Unlock()
	at, err := d.File.Seek(offset, whence)
	if err == nil && at == 0 && whence == io.SeekStart {
		d.list = d.list.root.newLister(d.list.name, d.handle)
	}
	return at, err
}

func (d *dirFile) ReadDir(n int) ([]fs.DirEntry, error) {
	d.listing.Lock()
	defer d.listing.Unlock()
	if d.closed.Load() {
		return nil, pathError("readdir", d.name, fs.ErrClosed)
	}
	most := n
	if n <= 0 {
		most = math.MaxInt
	}
	entries, err := d.list.take(d.ctx, most)
	if err == nil && n > 0 && len(entries) == 0 {
		return nil, io.EOF
	}
	return entries, pathError("readdir", d.name, plainError(err))
}
