package treecopy

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// Local returns the place of a path on this host. If that is a symbolic link, the
// place is where it leads.
func Local(name string) Place {
	p := Place{dir: localDir{files: anywhere{}}, name: name, shown: filepath.ToSlash(name), typed: name}
	// Later steps split and clean the path, which is safe only without "link/.." or a last slash.
	parent, base := filepath.Split(strings.TrimRight(p.shown, "/"))
	if parent, err := filepath.EvalSymlinks(cmp.Or(parent, ".")); err == nil && base != "" {
		p.typed = filepath.Join(parent, base)
	}
	if target, err := filepath.EvalSymlinks(name); err == nil {
		p.name = target
	} else if errors.Is(err, fs.ErrNotExist) {
		p.name = p.typed
	}
	p.name, p.typed = filepath.ToSlash(p.name), filepath.ToSlash(p.typed)
	return p
}

// A localDir is a directory of this host.
type localDir struct {
	files localFiles
	path  string
}

// localFiles is an [os.Root], or anywhere for the paths that the user has typed. So
// whatever names and links a server sends, nothing is written outside the destination.
type localFiles interface {
	OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error)
	OpenRoot(name string) (*os.Root, error)
	Lstat(name string) (fs.FileInfo, error)
	Mkdir(name string, perm fs.FileMode) error
	Symlink(target, name string) error
	Readlink(name string) (string, error)
	Rename(oldname, newname string) error
	Remove(name string) error
	Chmod(name string, mode fs.FileMode) error
	Lchown(name string, uid, gid int) error
	Close() error
}

type anywhere struct{}

func (anywhere) OpenRoot(name string) (*os.Root, error)    { return os.OpenRoot(name) }
func (anywhere) Lstat(name string) (fs.FileInfo, error)    { return os.Lstat(name) }
func (anywhere) Mkdir(name string, perm fs.FileMode) error { return os.Mkdir(name, perm) }
func (anywhere) Symlink(target, name string) error         { return os.Symlink(target, name) }
func (anywhere) Readlink(name string) (string, error)      { return os.Readlink(name) }
func (anywhere) Rename(oldname, newname string) error      { return os.Rename(oldname, newname) }
func (anywhere) Remove(name string) error                  { return os.Remove(name) }
func (anywhere) Chmod(name string, mode fs.FileMode) error { return os.Chmod(name, mode) }
func (anywhere) Lchown(name string, uid, gid int) error    { return os.Lchown(name, uid, gid) }
func (anywhere) Close() error                              { return nil }

func (anywhere) OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error) {
	return os.OpenFile(name, flag, perm)
}

func (d localDir) Lstat(_ context.Context, name string) (fs.FileInfo, error) {
	return d.files.Lstat(name)
}

func (d localDir) Mkdir(_ context.Context, name string, perm fs.FileMode) error {
	return d.files.Mkdir(name, perm)
}

func (d localDir) Symlink(_ context.Context, target, name string) error {
	return d.files.Symlink(target, name)
}

func (d localDir) Readlink(_ context.Context, name string) (string, error) {
	target, err := d.files.Readlink(name)
	return filepath.ToSlash(target), err
}

func (d localDir) Rename(_ context.Context, oldname, newname string) error {
	return d.files.Rename(oldname, newname)
}

func (d localDir) Remove(_ context.Context, name string) error { return d.files.Remove(name) }

func (d localDir) Chmod(_ context.Context, name string, mode fs.FileMode) error {
	return d.files.Chmod(name, mode)
}

func (d localDir) Lchown(_ context.Context, name string, uid, gid int) error {
	return d.files.Lchown(name, uid, gid)
}

func (d localDir) list(context.Context) iter.Seq2[fs.DirEntry, error] {
	return func(yield func(fs.DirEntry, error) bool) {
		f, err := d.files.OpenFile(".", os.O_RDONLY, 0)
		if err == nil {
			defer f.Close()
		}
		for err == nil {
			var batch []fs.DirEntry
			batch, err = f.ReadDir(256)
			for _, e := range batch {
				if !yield(e, nil) {
					return
				}
			}
		}
		if err != io.EOF {
			yield(nil, err)
		}
	}
}

// open does not wait if the name has become a pipe's meanwhile.
func (d localDir) open(_ context.Context, name string, _ fs.DirEntry) (file, error) {
	f, err := d.files.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	return localFile{File: f}, err
}

func (d localDir) openDir(_ context.Context, name string, _ fs.DirEntry) (dir, error) {
	root, err := d.files.OpenRoot(name)
	if err != nil {
		return nil, err
	}
	return localDir{root, d.pathOf(name)}, nil
}

func (d localDir) create(_ context.Context, name string, perm fs.FileMode) (file, error) {
	f, err := d.files.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
	return localFile{File: f, created: true}, err
}

func (d localDir) link(_ context.Context, old location, name string) error {
	return os.Link(old.path, d.pathOf(name))
}

func (d localDir) locate(name string) location    { return location{path: d.pathOf(name)} }
func (d localDir) pathOf(name string) string      { return filepath.Join(d.path, name) }
func (d localDir) attr(info fs.FileInfo) nfs.Attr { return localAttr(info) }
func (d localDir) close()                         { d.files.Close() }

type localFile struct {
	*os.File
	created bool
}

func (f localFile) Close() error {
	if f.created {
		return cmp.Or(f.Sync(), f.File.Close())
	}
	return f.File.Close()
}
