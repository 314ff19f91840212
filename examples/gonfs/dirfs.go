package main

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"github.com/go-git/go-billy/v5"
	"github.com/go-git/go-billy/v5/osfs"
)

// A dirFS is a directory as go-nfs needs it. go-nfs tells its clients that every
// change is on the disk, and never syncs, so each method here syncs before it
// returns. It also has billy.Change, which SETATTR needs and osfs lacks.
type dirFS struct {
	billy.Filesystem // for the methods that only read
	root             *os.Root
	fsync            func(*os.File) error
}

func newDirFS(dir string) (*dirFS, error) {
	root, err := os.OpenRoot(dir)
	return &dirFS{osfs.New(dir), root, (*os.File).Sync}, err
}

// local turns one of go-nfs's names, which may be empty, into one for the root.
func local(name string) string { return filepath.Join(".", name) }

func parent(name string) string { return filepath.Dir(local(name)) }

// synced returns the error of a change, or if there is none syncs the names that it touched.
func (d *dirFS) synced(err error, names ...string) error {
	for _, name := range names {
		if err == nil {
			err = d.sync(local(name))
		}
	}
	return err
}

// sync puts a file or a directory on the disk. For what cannot be opened, such as
// a link or a file of mode 0, the nearest that a program can do is its directory.
func (d *dirFS) sync(name string) error {
	if runtime.GOOS == "windows" {
		return nil // It syncs only a file that is open for writing, as syncedFile does.
	}
	info, err := d.root.Lstat(name)
	if err != nil {
		return err
	}
	if !info.IsDir() && !info.Mode().IsRegular() {
		return d.sync(parent(name))
	}
	f, err := d.root.Open(name)
	if errors.Is(err, fs.ErrPermission) && name != "." {
		return d.sync(parent(name))
	}
	if err != nil {
		return err
	}
	return errors.Join(d.fsync(f), f.Close())
}

// A syncedFile is open for writing. go-nfs closes it before it answers.
type syncedFile struct {
	*os.File
	fs      *dirFS
	name    string
	created bool
}

func (f syncedFile) Lock() error   { return errors.ErrUnsupported }
func (f syncedFile) Unlock() error { return errors.ErrUnsupported }

func (f syncedFile) Close() error {
	err := errors.Join(f.fs.fsync(f.File), f.File.Close())
	if f.created {
		return f.fs.synced(err, parent(f.name))
	}
	return err
}

func (d *dirFS) OpenFile(name string, flag int, mode os.FileMode) (billy.File, error) {
	if flag == os.O_RDONLY {
		return d.Open(name)
	}
	f, err := d.root.OpenFile(local(name), flag, mode.Perm())
	if err != nil {
		return nil, err
	}
	return syncedFile{f, d, name, flag&os.O_CREATE != 0}, nil
}

func (d *dirFS) Create(name string) (billy.File, error) {
	return d.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o666)
}

// MkdirAll is called only for a directory whose parent exists.
func (d *dirFS) MkdirAll(name string, mode os.FileMode) error {
	return d.synced(d.root.MkdirAll(local(name), mode.Perm()), name, parent(name))
}

func (d *dirFS) Symlink(target, name string) error {
	return d.synced(d.Filesystem.Symlink(target, name), parent(name))
}

func (d *dirFS) Remove(name string) error {
	return d.synced(d.root.Remove(local(name)), parent(name))
}

func (d *dirFS) Rename(from, to string) error {
	return d.synced(d.root.Rename(local(from), local(to)), parent(to), parent(from))
}

func (d *dirFS) Chmod(name string, mode os.FileMode) error {
	return d.synced(d.root.Chmod(local(name), mode), name)
}

func (d *dirFS) Chown(name string, uid, gid int) error {
	return d.synced(d.root.Chown(local(name), uid, gid), name)
}

func (d *dirFS) Lchown(name string, uid, gid int) error {
	return d.synced(d.root.Lchown(local(name), uid, gid), name)
}

func (d *dirFS) Chtimes(name string, atime, mtime time.Time) error {
	return d.synced(d.root.Chtimes(local(name), atime, mtime), name)
}
