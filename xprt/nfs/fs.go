package nfs

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"math"
	"os"
	"strings"
	"syscall"
	"time"
)

// Stat returns the attributes of a file, or of the one that a symbolic link leads to.
func (fsys *FS) Stat(ctx context.Context, name string) (fs.FileInfo, error) {
	return fsys.stat(ctx, "stat", name, true)
}

// Lstat is Stat, but describes a symbolic link itself.
func (fsys *FS) Lstat(ctx context.Context, name string) (fs.FileInfo, error) {
	return fsys.stat(ctx, "lstat", name, strings.HasSuffix(name, "/"))
}

func (fsys *FS) stat(ctx context.Context, op, name string, follow bool) (fs.FileInfo, error) {
	p, err := fsys.resolve(ctx, name, follow)
	if err != nil {
		return nil, pathError(op, name, err)
	}
	return p.info, nil
}

// Space returns the room in the file system that holds a file.
func (fsys *FS) Space(ctx context.Context, name string) (space Space, err error) {
	p, err := fsys.resolve(ctx, name, true)
	if err == nil {
		space, err = fsys.proto.space(ctx, p.handle)
	}
	return space, pathError("space", name, err)
}

// ReadFile returns all of a file.
func (fsys *FS) ReadFile(ctx context.Context, name string) ([]byte, error) {
	const maxReplaced = 16
	for tries := 0; ; tries++ {
		data, err := fsys.readFile(ctx, name)
		if !errors.Is(err, syscall.ESTALE) || tries == maxReplaced {
			return data, err
		}
	}
}

func (fsys *FS) readFile(ctx context.Context, name string) ([]byte, error) {
	// A size is only the server's word, so little is set aside before data comes.
	const atFirst = 16 << 20
	f, info, err := fsys.open(ctx, name, os.O_RDONLY, 0)
	if err != nil {
		return nil, pathError("open", name, err)
	}
	f = f.WithContext(ctx)
	// The spare bytes find the end, and make a length that is filled without a copy.
	room := func(size int64) int64 { return size&^3 + 4 }
	data := make([]byte, 0, room(min(info.size, atFirst)))
	for {
		n, eof, err := f.readAt(data[len(data):cap(data)], int64(len(data)))
		data = data[:len(data)+n]
		if eof || err != nil {
			return data, pathError("read", name, err)
		}
		size := 2 * int64(len(data))
		if info.size >= int64(len(data)) {
			size = room(min(2*size, info.size))
		}
		if size > math.MaxInt {
			return nil, pathError("read", name, syscall.EFBIG)
		}
		data = append(make([]byte, 0, size), data...)
	}
}

// WriteFile makes or empties a file, writes data to it, and makes that stable.
func (fsys *FS) WriteFile(ctx context.Context, name string, data []byte, perm fs.FileMode) error {
	f, err := fsys.OpenFile(ctx, name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_SYNC, perm)
	if err != nil {
		return err
	}
	f = f.WithContext(ctx)
	_, err = f.Write(data)
	return cmp.Or(err, f.Close())
}

// Mkdir makes a directory, with perm less [Config.Umask].
func (fsys *FS) Mkdir(ctx context.Context, name string, perm fs.FileMode) error {
	p, err := fsys.vacancy(ctx, name, true)
	if err == nil {
		err = fsys.proto.mkdir(ctx, p.dir, p.name, perm&^fsys.umask)
	}
	return pathError("mkdir", name, err)
}

// MkdirAll makes a directory and its parents, as far as they do not exist.
func (fsys *FS) MkdirAll(ctx context.Context, name string, perm fs.FileMode) error {
	err := fsys.Mkdir(ctx, name, perm)
	if i := strings.LastIndex(strings.TrimRight(name, "/"), "/"); i > 0 && errors.Is(err, statusNoEnt) {
		if err := fsys.MkdirAll(ctx, name[:i], perm); err != nil {
			return err
		}
		err = fsys.Mkdir(ctx, name, perm)
	}
	if !errors.Is(err, statusExist) {
		return err
	}
	switch p, statErr := fsys.resolve(ctx, name, true); {
	case statErr == nil && p.info.IsDir():
		return nil
	case statErr == nil:
		return pathError("mkdir", name, statusNotDir)
	case statusOf(statErr) == 0:
		return pathError("mkdir", name, statErr)
	}
	return err
}

// entry finds a directory's entry that is to be removed or renamed.
func (fsys *FS) entry(ctx context.Context, name string) (place, error) {
	p, err := fsys.resolve(ctx, name, false)
	if err == nil && p.name == "" {
		err = statusInval
	}
	return p, err
}

// Remove removes a file, a symbolic link or an empty directory. A file that loses
// its last name is gone at once, even for those who have it open.
func (fsys *FS) Remove(ctx context.Context, name string) error {
	p, err := fsys.entry(ctx, name)
	if err == nil {
		err = fsys.proto.remove(ctx, p.dir, p.name, p.info.IsDir())
	}
	return pathError("remove", name, err)
}

// RemoveAll removes a name and all below it, if it exists, and stops at the first
// error. It follows no symbolic link below the name, or at its end.
func (fsys *FS) RemoveAll(ctx context.Context, name string) error {
	if name == "" {
		return nil
	}
	p, err := fsys.entry(ctx, name)
	if err == nil {
		return fsys.removeTree(ctx, p.dir, p.name, name, p.info.IsDir())
	}
	if errors.Is(err, statusNoEnt) {
		return nil
	}
	return pathError("remove", name, err)
}

// removeTree removes the entry of dir that is called name. fullName is for errors,
// and its length ends the descent on a server whose directories form a loop.
func (fsys *FS) removeTree(ctx context.Context, dir handle, name, fullName string, isDir bool) error {
	if len(fullName) >= maxPath {
		return pathError("remove", fullName, statusNameTooLong)
	}
	if isDir {
		if err := fsys.removeEntries(ctx, dir, name, fullName); err != nil && !errors.Is(err, statusNoEnt) {
			return err
		}
	}
	if err := fsys.proto.remove(ctx, dir, name, isDir); !errors.Is(err, statusNoEnt) {
		return pathError("remove", fullName, err)
	}
	return nil
}

// removeEntries empties a directory. It lists a batch before it removes any, and
// then starts afresh, since on some servers a removal spoils the place in a listing.
func (fsys *FS) removeEntries(ctx context.Context, parent handle, name, fullName string) error {
	const batchSize = 4096
	dir, info, err := fsys.proto.lookup(ctx, parent, name)
	if err != nil || !info.IsDir() {
		return pathError("remove", fullName, err)
	}
	for previous := ""; ; {
		l := &lister{fsys: fsys, dir: dir}
		batch, err := l.take(ctx, batchSize)
		if err != nil || len(batch) == 0 || batch[0].Name() == previous {
			return pathError("readdir", fullName, err)
		}
		previous = batch[0].Name()
		for _, e := range batch {
			if err := fsys.removeTree(ctx, dir, e.Name(), fullName+"/"+e.Name(), e.IsDir()); err != nil {
				return err
			}
		}
		if len(batch) < batchSize {
			return nil
		}
	}
}

// Rename moves a name, and replaces a file that has the new one. As with
// [os.Rename], it does not replace a directory.
func (fsys *FS) Rename(ctx context.Context, oldname, newname string) error {
	from, err := fsys.entry(ctx, oldname)
	if err != nil {
		return pathError("rename", oldname, err)
	}
	switch to, err := fsys.resolve(ctx, newname, false); {
	case err != nil && !to.missing:
		return pathError("rename", newname, err)
	case err == nil && to.info.IsDir() && (to.handle != from.handle || to.name == from.name || to.name == ""):
		// Two spellings of one directory are let through, for servers that ignore case.
		return pathError("rename", newname, statusExist)
	case from.info.IsDir() && err == nil && !to.info.IsDir(), !from.info.IsDir() && to.slash:
		return pathError("rename", newname, statusNotDir)
	default:
		return pathError("rename", oldname, fsys.proto.rename(ctx, from.dir, from.name, to.dir, to.name))
	}
}

// Link gives a file another name.
func (fsys *FS) Link(ctx context.Context, oldname, newname string) error {
	from, err := fsys.resolve(ctx, oldname, false)
	if err != nil {
		return pathError("link", oldname, err)
	}
	to, err := fsys.vacancy(ctx, newname, false)
	switch {
	case err != nil:
	case from.info.IsDir():
		return pathError("link", oldname, statusPerm)
	default:
		err = fsys.proto.link(ctx, from.handle, to.dir, to.name)
	}
	return pathError("link", newname, err)
}

// Symlink makes name a symbolic link, which may hold any path.
func (fsys *FS) Symlink(ctx context.Context, target, name string) error {
	if err := checkPath(target); err != nil {
		return pathError("symlink", name, err)
	}
	p, err := fsys.vacancy(ctx, name, false)
	if err == nil {
		err = fsys.proto.symlink(ctx, p.dir, p.name, target)
	}
	return pathError("symlink", name, err)
}

// Readlink returns the path in a symbolic link.
func (fsys *FS) Readlink(ctx context.Context, name string) (target string, err error) {
	p, err := fsys.resolve(ctx, name, false)
	switch {
	case err != nil:
	case p.info.mode&fs.ModeSymlink == 0:
		err = statusInval
	default:
		target, err = fsys.proto.readlink(ctx, p.handle)
	}
	return target, pathError("readlink", name, err)
}

// Chmod sets a file's permissions, and its setuid, setgid and sticky bits.
func (fsys *FS) Chmod(ctx context.Context, name string, mode fs.FileMode) error {
	return pathError("chmod", name, fsys.change(ctx, name, change{mode: &mode}))
}

// Chtimes sets a file's times of access and modification. A zero time is left as it is.
func (fsys *FS) Chtimes(ctx context.Context, name string, atime, mtime time.Time) error {
	return pathError("chtimes", name, fsys.change(ctx, name, change{atime: atime, mtime: mtime}))
}

// Truncate sets a file's size.
func (fsys *FS) Truncate(ctx context.Context, name string, size int64) error {
	if size < 0 {
		return pathError("truncate", name, errNegative)
	}
	return pathError("truncate", name, fsys.change(ctx, name, change{size: &size}))
}

func (fsys *FS) change(ctx context.Context, name string, c change) error {
	p, err := fsys.resolve(ctx, name, true)
	switch {
	case err != nil:
		return err
	case c.size != nil && p.info.IsDir():
		return statusIsDir
	}
	return fsys.proto.setattr(ctx, p.handle, c)
}
