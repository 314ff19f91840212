package nfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path"
	"sort"
	"strings"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// A Root is a directory of a mount, from which its methods take their names. As with an
// [os.Root], no name leads out of it, and it stays the same directory when that is
// renamed. An [FS] is the Root of the mounted directory.
//
// A Root is safe for concurrent use. It holds nothing on the server, and needs no closing.
type Root struct {
	fsys *FS
	top  atomic.Pointer[handle]
}

func (fsys *FS) newRoot(dir handle) *Root {
	root := &Root{fsys: fsys}
	root.top.Store(&dir)
	return root
}

// errorOps has the methods whose PathError's Op is not just their name in lower case.
var errorOps = map[string]string{
	"ReadAt": "read", "WriteTo": "read", "WriteAt": "write", "ReadFrom": "write", "NextData": "seek",
	"ReadFile": "open", "WriteFile": "open", "OpenRoot": "open", "MkdirAll": "mkdir", "RemoveAll": "remove",
}

// do runs a method of the package's, under its span, and puts the name in its error.
func (fsys *FS) do(ctx context.Context, method, name string, run func(context.Context) error) error {
	ctx, op := fsys.spans.Start(ctx, method, name)
	err := run(ctx)
	if err != nil {
		err = pathError(cmp.Or(errorOps[method], strings.ToLower(method)), name, err)
	}
	op.Finish(err)
	return err
}

func (root *Root) do(ctx context.Context, method, name string, run func(context.Context) error) error {
	return root.fsys.do(ctx, method, name, run)
}

// at is do for a method that works on the place that a name leads to.
func (root *Root) at(ctx context.Context, method, name string, mode walkMode, run func(context.Context, place) error) error {
	return root.do(ctx, method, name, func(ctx context.Context) error {
		p, err := root.resolve(ctx, name, mode)
		if err != nil {
			return err
		}
		return run(ctx, p)
	})
}

// OpenRoot returns the Root of a directory.
func (root *Root) OpenRoot(ctx context.Context, name string) (dir *Root, err error) {
	err = root.at(ctx, "OpenRoot", name, follow, func(_ context.Context, p place) error {
		if !p.info.IsDir() {
			return statusNotDir
		}
		dir = root.fsys.newRoot(p.handle)
		return nil
	})
	return dir, err
}

// Stat returns the attributes of a file, or of the one that a symbolic link leads to.
func (root *Root) Stat(ctx context.Context, name string) (fs.FileInfo, error) {
	return root.stat(ctx, "Stat", name, follow)
}

// Lstat is Stat, but describes a symbolic link itself.
func (root *Root) Lstat(ctx context.Context, name string) (fs.FileInfo, error) {
	if strings.HasSuffix(name, "/") {
		return root.stat(ctx, "Lstat", name, follow)
	}
	return root.stat(ctx, "Lstat", name, 0)
}

func (root *Root) stat(ctx context.Context, method, name string, mode walkMode) (result fs.FileInfo, err error) {
	since := root.fsys.inodes.clock.Load()
	err = root.at(ctx, method, name, mode, func(ctx context.Context, p place) error {
		info, err := root.fsys.freshen(ctx, p.handle, p.info, since)
		if err == nil {
			info.name, result = path.Base(name), info
		}
		return err
	})
	return result, err
}

// Space returns the room in the file system that holds a file.
func (root *Root) Space(ctx context.Context, name string) (space Space, err error) {
	err = root.at(ctx, "Space", name, follow, func(ctx context.Context, p place) (err error) {
		space, err = root.fsys.proto.space(ctx, p.handle)
		return err
	})
	return space, err
}

// make makes a file that is not a regular one.
func (root *Root) make(ctx context.Context, method, name string, n node) error {
	return root.do(ctx, method, name, func(ctx context.Context) error {
		p, err := root.vacancy(ctx, name, n.mode.IsDir())
		if err == nil {
			_, err = root.fsys.proto.make(ctx, p.dir, p.name, n)
		}
		return err
	})
}

// masked returns the mode for a new file of a type.
func (root *Root) masked(fileType, perm fs.FileMode) fs.FileMode {
	return fileType | perm&^fs.ModeType&^*root.fsys.caller.Umask
}

// Mkdir makes a directory, with perm less [Config.Umask].
func (root *Root) Mkdir(ctx context.Context, name string, perm fs.FileMode) error {
	return root.make(ctx, "Mkdir", name, node{mode: root.masked(fs.ModeDir, perm)})
}

// Mknod makes a named pipe, a socket or a device, as the type in mode says, with its
// permissions less [Config.Umask]. Only a device has a use for major and minor.
func (root *Root) Mknod(ctx context.Context, name string, mode fs.FileMode, major, minor uint32) error {
	switch nfsproto.TypeOfMode(mode) {
	case nfsproto.TypeBlock, nfsproto.TypeChar, nfsproto.TypeFIFO, nfsproto.TypeSocket:
		return root.make(ctx, "Mknod", name, node{mode: root.masked(mode.Type(), mode), major: major, minor: minor})
	}
	return pathError("mknod", name, fmt.Errorf("%v is not the mode of a pipe, a socket or a device: %w", mode, statusInval))
}

// Symlink makes name a symbolic link, which may hold any path.
func (root *Root) Symlink(ctx context.Context, target, name string) error {
	if err := checkPath(target); err != nil {
		return pathError("symlink", name, err)
	}
	// A link's permissions mean nothing, but some servers insist on them.
	return root.make(ctx, "Symlink", name, node{mode: fs.ModeSymlink | fs.ModePerm, target: target})
}

// MkdirAll makes a directory and its parents, as far as they do not exist.
func (root *Root) MkdirAll(ctx context.Context, name string, perm fs.FileMode) error {
	return root.do(ctx, "MkdirAll", name, func(ctx context.Context) error {
		if err := checkPath(name); err != nil {
			return err
		}
		parts, _, _ := split(name)
		dir, made, err := root.deepest(ctx, parts)
		for ; err == nil && made < len(parts); made++ {
			if err = statusExist; parts[made] != ".." {
				dir, err = root.fsys.proto.make(ctx, dir, parts[made], node{mode: root.masked(fs.ModeDir, perm)})
			}
			if exists := err; errors.Is(err, statusExist) {
				if dir, err = root.directory(ctx, parts[:made+1]); statusOf(err) == statusNoEnt {
					err = exists // It is a link that leads nowhere.
				}
			}
		}
		return err
	})
}

// deepest finds the longest start of a path that exists, which must be a directory.
func (root *Root) deepest(ctx context.Context, parts []string) (dir handle, found int, err error) {
	defer func() {
		if found == 0 { // A probe may have mounted again.
			dir = *root.top.Load()
		}
	}()
	probe := func(n int) (missing bool) {
		h, probeErr := root.directory(ctx, parts[:n])
		switch {
		case probeErr == nil:
			dir, found = h, n
		case statusOf(probeErr) != statusNoEnt:
			err = probeErr
		}
		return probeErr != nil
	}
	// Mostly all of the path exists, or all but its last part.
	for n := len(parts); n > max(len(parts)-2, 0); n-- {
		if !probe(n) || err != nil {
			return dir, found, err
		}
	}
	sort.Search(len(parts)-2, func(i int) bool { return err != nil || probe(i+1) })
	return dir, found, err
}

func (root *Root) directory(ctx context.Context, parts []string) (handle, error) {
	p, err := root.resolve(ctx, strings.Join(parts, "/"), follow|forChange)
	if err == nil && !p.info.IsDir() {
		err = statusNotDir
	}
	return p.handle, err
}

// entry finds a directory's entry that is to be removed or renamed.
func (root *Root) entry(ctx context.Context, name string) (place, error) {
	p, err := root.resolve(ctx, name, forChange)
	if err == nil && p.name == "" {
		err = statusInval
	}
	return p, err
}

// Remove removes a file, a symbolic link or an empty directory.
func (root *Root) Remove(ctx context.Context, name string) error {
	return root.do(ctx, "Remove", name, func(ctx context.Context) error {
		p, err := root.entry(ctx, name)
		if err != nil {
			return err
		}
		return root.fsys.proto.remove(ctx, p.dir, p.name, p.info.IsDir())
	})
}

// RemoveAll removes a name and all below it, if it exists, and stops at the first
// error. It follows no symbolic link below the name, or at its end.
func (root *Root) RemoveAll(ctx context.Context, name string) error {
	if name == "" {
		return nil
	}
	return root.do(ctx, "RemoveAll", name, func(ctx context.Context) error {
		p, err := root.entry(ctx, name)
		if err == nil {
			return root.removeTree(ctx, p.dir, p.name, name, p.info.IsDir())
		}
		if errors.Is(err, statusNoEnt) {
			return nil
		}
		return err
	})
}

// removeTree removes the entry of dir that is called name. fullName is for errors,
// and its length ends the descent on a server whose directories form a loop.
func (root *Root) removeTree(ctx context.Context, dir handle, name, fullName string, isDir bool) error {
	if len(fullName) >= nfsproto.MaxPath {
		return pathError("remove", fullName, statusNameTooLong)
	}
	// After a refusal the directory may be empty all the same, or another may have removed it.
	var refused error
	if isDir {
		switch err := root.removeEntries(ctx, dir, name, fullName); {
		case err == nil, errors.Is(err, statusNoEnt):
		case isVerdict(err):
			refused = err
		default:
			return err
		}
	}
	if err := root.fsys.proto.remove(ctx, dir, name, isDir); err != nil && !errors.Is(err, statusNoEnt) {
		return cmp.Or(refused, pathError("remove", fullName, err))
	}
	return nil
}

// removeEntries empties a directory. It lists a batch before it removes any, and
// then starts afresh, since on some servers a removal spoils the place in a listing.
func (root *Root) removeEntries(ctx context.Context, parent handle, name, fullName string) error {
	const batchSize = 4096
	dir, err := root.fsys.proto.walk(ctx, parent, []string{name})
	if err != nil || !dir.info.IsDir() {
		return pathError("remove", fullName, err)
	}
	for previous := ""; ; {
		batch, err := root.newLister(fullName, dir.handle).take(ctx, batchSize)
		if err != nil || len(batch) == 0 || batch[0].Name() == previous {
			return pathError("readdir", fullName, err)
		}
		previous = batch[0].Name()
		for _, e := range batch {
			if err := root.removeTree(ctx, dir.handle, e.Name(), fullName+"/"+e.Name(), e.IsDir()); err != nil {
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
func (root *Root) Rename(ctx context.Context, oldname, newname string) error {
	return root.do(ctx, "Rename", oldname, func(ctx context.Context) error {
		from, err := root.entry(ctx, oldname)
		if err != nil {
			return err
		}
		switch to, err := root.resolve(ctx, newname, forChange); {
		case err != nil && !to.missing:
			return pathError("rename", newname, err)
		case err == nil && to.info.IsDir() && (to.handle != from.handle || to.name == from.name || to.name == ""):
			// Two spellings of one directory are let through, for servers that ignore case.
			return pathError("rename", newname, statusExist)
		case from.info.IsDir() && err == nil && !to.info.IsDir(), !from.info.IsDir() && to.slash:
			return pathError("rename", newname, statusNotDir)
		default:
			// Another client that opens the new name must find what has been written.
			if n := root.fsys.inodes.find(root.fsys.inodes.bucket(from.handle), from.handle); n != nil {
				if err := n.flush(ctx, false); err != nil {
					return err
				}
			}
			return root.fsys.proto.rename(ctx, from.dir, from.name, to.dir, to.name)
		}
	})
}

// Link gives a file another name.
func (root *Root) Link(ctx context.Context, oldname, newname string) error {
	return root.at(ctx, "Link", oldname, forChange, func(ctx context.Context, from place) error {
		to, err := root.vacancy(ctx, newname, false)
		switch {
		case err != nil:
		case from.info.IsDir():
			return statusPerm
		default:
			err = root.fsys.proto.link(ctx, from.handle, to.dir, to.name)
		}
		return pathError("link", newname, err)
	})
}

// Readlink returns the path in a symbolic link.
func (root *Root) Readlink(ctx context.Context, name string) (target string, err error) {
	err = root.at(ctx, "Readlink", name, 0, func(ctx context.Context, p place) (err error) {
		if p.info.mode&fs.ModeSymlink == 0 {
			return statusInval
		}
		target, err = root.fsys.proto.readlink(ctx, p.handle)
		return err
	})
	return target, err
}

// Chmod sets a file's permissions, and its setuid, setgid and sticky bits.
func (root *Root) Chmod(ctx context.Context, name string, mode fs.FileMode) error {
	return root.change(ctx, "Chmod", name, follow, change{mode: &mode})
}

// Chown sets a file's owner and group, by their numbers. One that is -1 is left as it is.
func (root *Root) Chown(ctx context.Context, name string, uid, gid int) error {
	return root.chown(ctx, "Chown", name, follow, uid, gid)
}

// Lchown is Chown, but changes a symbolic link itself.
func (root *Root) Lchown(ctx context.Context, name string, uid, gid int) error {
	return root.chown(ctx, "Lchown", name, 0, uid, gid)
}

func (root *Root) chown(ctx context.Context, method, name string, mode walkMode, uid, gid int) error {
	c, err := ownerChange(uid, gid)
	if err != nil {
		return pathError("chown", name, err)
	}
	return root.change(ctx, method, name, mode, c)
}

// ownerChange takes a negative ID other than -1 as a large one that has wrapped, which
// is all that a 32-bit int can make of those.
func ownerChange(uid, gid int) (c change, err error) {
	if min(uid, gid) < math.MinInt32 || int64(max(uid, gid)) > math.MaxUint32 {
		return c, fmt.Errorf("%d:%d are not IDs of 32 bits: %w", uid, gid, statusInval)
	}
	if uid != -1 {
		c.uid = new(uint32(uid))
	}
	if gid != -1 {
		c.gid = new(uint32(gid))
	}
	return c, nil
}

// Chtimes sets a file's times of access and modification. A zero time is left as it is.
func (root *Root) Chtimes(ctx context.Context, name string, atime, mtime time.Time) error {
	return root.change(ctx, "Chtimes", name, follow, change{atime: atime, mtime: mtime})
}

// Lchtimes is Chtimes, but changes a symbolic link itself.
func (root *Root) Lchtimes(ctx context.Context, name string, atime, mtime time.Time) error {
	return root.change(ctx, "Lchtimes", name, 0, change{atime: atime, mtime: mtime})
}

func (root *Root) change(ctx context.Context, method, name string, mode walkMode, c change) error {
	return root.at(ctx, method, name, mode|forChange, func(ctx context.Context, p place) error {
		return root.fsys.setattr(ctx, fileRef{handle: p.handle}, c)
	})
}
