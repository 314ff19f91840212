package nfscmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

const (
	// filesAtOnce small files are copied side by side. A large one keeps enough
	// calls in flight by itself, and goes alone.
	filesAtOnce = 4
	smallFile   = 1 << 20

	// ownerMayFill is added to a new directory's permissions, so that the copy can go into it.
	ownerMayFill = 0o700
)

// A treeCopy copies directories, regular files and symbolic links, and follows no
// link. Its names are paths from the top of the tree, with slashes.
type treeCopy struct {
	*nfsRun
	ctx     context.Context // ends at the first error
	copies  *errgroup.Group
	room    *semaphore.Weighted
	skipped int
}

// copyTree runs walk, and waits for the copies that it starts.
func (r *nfsRun) copyTree(ctx context.Context, walk func(*treeCopy) error) error {
	r.remote = strings.TrimSuffix(r.remote, "/")
	t := &treeCopy{nfsRun: r, room: semaphore.NewWeighted(filesAtOnce)}
	t.copies, t.ctx = errgroup.WithContext(ctx)
	defer r.showProgress(0)()
	t.copies.Go(func() error { return walk(t) })
	err := t.copies.Wait()
	if err == nil && t.skipped > 0 {
		err = fmt.Errorf("the copy lacks %s", units.Plural(t.skipped, "special file"))
	}
	return err
}

// start copies a file on another goroutine, once there is room for it.
func (t *treeCopy) start(name string, size int64, copyFile func() error) error {
	weight := int64(1)
	if size > smallFile {
		weight = filesAtOnce
	}
	if err := t.room.Acquire(t.ctx, weight); err != nil {
		return err
	}
	t.copies.Go(func() error {
		defer t.room.Release(weight)
		return t.remoteError(name, copyFile())
	})
	return nil
}

func (t *treeCopy) skip(name string) {
	t.skipped++
	t.Warnf("%s is not a directory, a regular file or a symbolic link, and is not copied", name)
}

func (r *nfsRun) putTree(ctx context.Context) error {
	top, err := filepath.EvalSymlinks(r.local)
	if err != nil {
		return fileError("read", r.local, err)
	}
	_, base, err := r.mountNearest(ctx)
	if err != nil {
		return err
	}
	// As with cp, DIR/. stands for what is in DIR.
	if name := filepath.Base(r.local); base == "." && filepath.IsLocal(name) && name != "." {
		base = name
		r.addName(name)
	}
	return r.copyTree(ctx, func(t *treeCopy) error {
		return filepath.WalkDir(top, func(local string, e fs.DirEntry, err error) error {
			var info fs.FileInfo
			if err == nil {
				info, err = e.Info()
			}
			name, relErr := filepath.Rel(top, local)
			if err := cmp.Or(err, relErr); err != nil {
				return fileError("read", local, err)
			}
			name = filepath.ToSlash(name)
			return t.remoteError(name, t.putEntry(name, local, path.Join(base, name), info))
		})
	})
}

func (t *treeCopy) putEntry(name, local, remote string, info fs.FileInfo) error {
	switch info.Mode().Type() {
	case 0:
		return t.start(name, info.Size(), func() error {
			src, err := openFileSource(t.ctx, local)
			if err != nil {
				return err
			}
			defer src.Close()
			return t.putFile(t.ctx, t.fsys, remote, src)
		})
	case fs.ModeDir:
		err := t.fsys.Mkdir(t.ctx, remote, info.Mode().Perm()|ownerMayFill)
		if errors.Is(err, fs.ErrExist) && hasType(fs.ModeDir)(t.fsys.Lstat(t.ctx, remote)) {
			return nil
		}
		return err
	case fs.ModeSymlink:
		target, err := os.Readlink(local)
		if err != nil {
			return fileError("read", local, err)
		}
		err = t.fsys.Symlink(t.ctx, filepath.ToSlash(target), remote)
		if errors.Is(err, fs.ErrExist) && hasType(fs.ModeSymlink)(t.fsys.Lstat(t.ctx, remote)) {
			err = cmp.Or(t.fsys.Remove(t.ctx, remote), t.fsys.Symlink(t.ctx, filepath.ToSlash(target), remote))
		}
		return err
	}
	t.skip(local)
	return nil
}

// hasType returns a test of what an Lstat returns.
func hasType(want fs.FileMode) func(fs.FileInfo, error) bool {
	return func(info fs.FileInfo, err error) bool { return err == nil && info.Mode().Type() == want }
}

func (r *nfsRun) getTree(ctx context.Context) error {
	fsys, name, err := r.mountNearest(ctx)
	if err != nil {
		return err
	}
	if name != "." {
		dst, err := findDestination(r.local, name, r.Stdout)
		if err != nil {
			return err
		}
		return r.getOne(ctx, fsys, name, dst)
	}
	info, err := fsys.Stat(ctx, ".")
	if err != nil {
		return err
	}
	// As with cp, DIR/. stands for what is in DIR.
	if name := path.Base(r.path); hasType(fs.ModeDir)(os.Stat(r.local)) && filepath.IsLocal(name) {
		r.local = filepath.Join(r.local, name)
	}
	if err := os.Mkdir(r.local, info.Mode().Perm()|ownerMayFill); err != nil && !errors.Is(err, fs.ErrExist) {
		return fileError("write", r.local, err)
	}
	// Whatever names and links the server sends, nothing is written outside the root.
	root, err := os.OpenRoot(r.local)
	if err != nil {
		return fileError("write", r.local, err)
	}
	defer root.Close()
	return r.copyTree(ctx, func(t *treeCopy) error { return t.getDir(root, ".") })
}

// getDir copies what is in a directory. The limit on a path's length ends the
// descent on a server whose directories form a loop.
func (t *treeCopy) getDir(root *os.Root, dir string) error {
	for e, err := range t.fsys.ReadDir(t.ctx, dir) {
		if err != nil {
			return t.remoteError(dir, err)
		}
		name := path.Join(dir, e.Name())
		if err := t.getEntry(root, name, e); err != nil {
			return t.remoteError(name, err)
		}
	}
	return nil
}

func (t *treeCopy) getEntry(root *os.Root, name string, e fs.DirEntry) error {
	info, err := e.Info()
	if err != nil {
		return err
	}
	local := filepath.Join(t.local, name)
	switch info.Mode().Type() {
	case 0:
		return t.start(name, info.Size(), func() error {
			return t.getFile(t.ctx, t.fsys, name, &destination{name: local, path: name, files: root})
		})
	case fs.ModeDir:
		if err := root.Mkdir(name, info.Mode().Perm()|ownerMayFill); err != nil && !hasType(fs.ModeDir)(root.Lstat(name)) {
			return fileError("write", local, err)
		}
		return t.getDir(root, name)
	case fs.ModeSymlink:
		target, err := t.fsys.Readlink(t.ctx, name)
		if err != nil {
			return err
		}
		if hasType(fs.ModeSymlink)(root.Lstat(name)) {
			err = root.Remove(name)
		}
		return fileError("write", local, cmp.Or(err, root.Symlink(target, name)))
	}
	t.skip(t.remote + "/" + name)
	return nil
}
