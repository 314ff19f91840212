package main

import (
	"os"
	"time"

	"github.com/go-git/go-billy/v5"
	"github.com/go-git/go-billy/v5/osfs"
)

// A dirFS is a directory with billy.Change, which go-nfs needs for SETATTR
// and osfs lacks.
type dirFS struct{ billy.Filesystem }

func newDirFS(dir string) *dirFS { return &dirFS{osfs.New(dir)} }

func (d *dirFS) change(f func(*os.Root) error) error {
	root, err := os.OpenRoot(d.Root())
	if err != nil {
		return err
	}
	defer root.Close()
	return f(root)
}

func (d *dirFS) Chmod(name string, mode os.FileMode) error {
	return d.change(func(r *os.Root) error { return r.Chmod(d.Join(".", name), mode) })
}

func (d *dirFS) Chown(name string, uid, gid int) error {
	return d.change(func(r *os.Root) error { return r.Chown(d.Join(".", name), uid, gid) })
}

func (d *dirFS) Lchown(name string, uid, gid int) error {
	return d.change(func(r *os.Root) error { return r.Lchown(d.Join(".", name), uid, gid) })
}

func (d *dirFS) Chtimes(name string, atime, mtime time.Time) error {
	return d.change(func(r *os.Root) error { return r.Chtimes(d.Join(".", name), atime, mtime) })
}
