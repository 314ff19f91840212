package nfsd

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"syscall"
)

// The bits that Backend.Access returns.
const (
	mayRead  fs.FileMode = 4
	mayWrite fs.FileMode = 2
	mayExec  fs.FileMode = 1
)

func (c *Caller) inGroup(gid uint32) bool { return c.GID == gid || slices.Contains(c.Groups, gid) }

func (c *Caller) owns(a *Attr) bool { return c.UID == 0 || c.UID == a.UID }

// may returns what a file's mode allows the caller.
func (c *Caller) may(a *Attr) fs.FileMode {
	switch {
	case c.UID == 0 && (a.Mode.IsDir() || a.Mode&0o111 != 0):
		return mayRead | mayWrite | mayExec
	case c.UID == 0:
		return mayRead | mayWrite
	case c.UID == a.UID:
		return a.Mode >> 6 & 7
	case c.inGroup(a.GID):
		return a.Mode >> 3 & 7
	}
	return a.Mode & 7
}

// notRegular returns the error for reading or writing a file of that type, if any.
func notRegular(mode fs.FileMode) error {
	switch {
	case mode.IsRegular():
		return nil
	case mode.IsDir():
		return syscall.EISDIR
	}
	return syscall.EINVAL
}

const setID = fs.ModeSetuid | fs.ModeSetgid

// A guard checks types and permissions for a backend that does not, as POSIX does.
type guard struct{ Backend }

// dir checks that dir is a directory in which the caller has all the permissions.
func (g guard) dir(ctx context.Context, c *Caller, dir Handle, want fs.FileMode) (Attr, error) {
	a, err := g.Getattr(ctx, c, dir)
	switch {
	case err != nil:
		return a, err
	case !a.Mode.IsDir():
		return a, syscall.ENOTDIR
	case c.may(&a)&want != want:
		return a, syscall.EACCES
	}
	return a, nil
}

// regular checks that the caller owns a regular file, or has one of the permissions.
func (g guard) regular(ctx context.Context, c *Caller, file Handle, want fs.FileMode) (Attr, error) {
	a, err := g.Getattr(ctx, c, file)
	if err == nil {
		err = notRegular(a.Mode)
	}
	if err == nil && !c.owns(&a) && c.may(&a)&want == 0 {
		err = syscall.EACCES
	}
	return a, err
}

// removable checks that the caller may remove a name, and returns its file's attributes.
func (g guard) removable(ctx context.Context, c *Caller, dir Handle, name string) (Attr, error) {
	parent, err := g.dir(ctx, c, dir, mayWrite|mayExec)
	if err != nil {
		return Attr{}, err
	}
	_, a, err := g.Backend.Lookup(ctx, c, dir, name)
	if err == nil && parent.Mode&fs.ModeSticky != 0 && !c.owns(&parent) && !c.owns(&a) {
		err = syscall.EPERM
	}
	return a, err
}

// wrongKind returns the error for finding a file where a directory should be, or the reverse.
func wrongKind(a *Attr, wantDir bool) error {
	switch {
	case a.Mode.IsDir() == wantDir:
		return nil
	case wantDir:
		return syscall.ENOTDIR
	}
	return syscall.EISDIR
}

func (g guard) Access(ctx context.Context, c *Caller, file Handle) (fs.FileMode, Attr, error) {
	a, err := g.Getattr(ctx, c, file)
	return c.may(&a), a, err
}

func (g guard) Lookup(ctx context.Context, c *Caller, dir Handle, name string) (Handle, Attr, error) {
	if _, err := g.dir(ctx, c, dir, mayExec); err != nil {
		return "", Attr{}, err
	}
	return g.Backend.Lookup(ctx, c, dir, name)
}

func (g guard) ReadDir(ctx context.Context, c *Caller, dir Handle, cookie uint64, full bool, yield func(Entry) bool) error {
	a, err := g.dir(ctx, c, dir, mayRead)
	if err != nil {
		return err
	}
	if c.may(&a)&mayExec != 0 {
		return g.Backend.ReadDir(ctx, c, dir, cookie, full, yield)
	}
	return g.Backend.ReadDir(ctx, c, dir, cookie, false, func(e Entry) bool {
		brief := Attr{Mode: e.Attr.Mode.Type(), FileID: e.Attr.fileID(e.Handle)}
		return yield(Entry{Name: e.Name, Cookie: e.Cookie, Attr: brief})
	})
}

func (g guard) Read(ctx context.Context, c *Caller, file Handle, offset int64, buf []byte) (ReadResult, error) {
	// To run a program, a client has to read it.
	if _, err := g.regular(ctx, c, file, mayRead|mayExec); err != nil {
		return ReadResult{}, err
	}
	return g.Backend.Read(ctx, c, file, offset, buf)
}

func (g guard) Readlink(ctx context.Context, c *Caller, link Handle) (string, error) {
	a, err := g.Getattr(ctx, c, link)
	switch {
	case err != nil:
		return "", err
	case a.Mode.Type() != fs.ModeSymlink:
		return "", syscall.EINVAL
	}
	return g.Backend.Readlink(ctx, c, link)
}

// writable checks that the caller may change a file's data. It first clears the
// file's setuid and setgid bits, or the new data could run as the owner.
func (g guard) writable(ctx context.Context, c *Caller, file Handle) error {
	a, err := g.regular(ctx, c, file, mayWrite)
	if err == nil && c.UID != 0 && a.Mode&setID != 0 {
		_, err = g.Backend.Setattr(ctx, c, file, Change{Mode: new(a.Mode &^ setID)})
	}
	return err
}

func (g guard) Write(ctx context.Context, c *Caller, file Handle, offset int64, data []byte) (Attr, error) {
	if err := g.writable(ctx, c, file); err != nil {
		return Attr{}, err
	}
	return g.Backend.Write(ctx, c, file, offset, data)
}

func (g guard) Sync(ctx context.Context, c *Caller, file Handle) error {
	a, err := g.Getattr(ctx, c, file)
	if err == nil {
		err = notRegular(a.Mode)
	}
	if err != nil {
		return err
	}
	return g.Backend.Sync(ctx, c, file)
}

func (g guard) Setattr(ctx context.Context, c *Caller, file Handle, change Change) (Attr, error) {
	a, err := g.Getattr(ctx, c, file)
	if err != nil {
		return a, err
	}
	gid := a.GID
	if change.GID != nil {
		gid = *change.GID
	}
	times := change.AccessTime != nil || change.ModTime != nil
	switch {
	case c.UID == 0:
	case change.UID != nil && *change.UID != a.UID:
		return a, syscall.EPERM
	case gid != a.GID && (!c.owns(&a) || !c.inGroup(gid)):
		return a, syscall.EPERM
	case c.owns(&a):
		if change.Mode != nil && !c.inGroup(gid) {
			change.Mode = new(*change.Mode &^ fs.ModeSetgid)
		}
	case change.Mode != nil, times && !change.Touch:
		return a, syscall.EPERM
	case times && c.may(&a)&mayWrite == 0:
		return a, syscall.EACCES
	}
	// A program must not come to run as its new owner or group.
	if newOwner := change.UID != nil || change.GID != nil; newOwner && change.Mode == nil && !a.Mode.IsDir() && a.Mode&setID != 0 {
		change.Mode = new(a.Mode &^ (setID | fs.ModeType))
		if !c.owns(&a) {
			return a, syscall.EPERM
		}
	}
	if change.Size != nil {
		if err := g.writable(ctx, c, file); err != nil {
			return a, err
		}
	}
	return g.Backend.Setattr(ctx, c, file, change)
}

func (g guard) Create(ctx context.Context, c *Caller, dir Handle, name string, file NewFile) (Handle, Attr, error) {
	if _, err := g.dir(ctx, c, dir, mayWrite|mayExec); err != nil {
		return "", Attr{}, err
	}
	if file.Mode&fs.ModeDevice != 0 && c.UID != 0 {
		return "", Attr{}, syscall.EPERM
	}
	return g.Backend.Create(ctx, c, dir, name, file)
}

func (g guard) Link(ctx context.Context, c *Caller, file, dir Handle, name string) error {
	if _, err := g.dir(ctx, c, dir, mayWrite|mayExec); err != nil {
		return err
	}
	a, err := g.Getattr(ctx, c, file)
	switch {
	case err != nil:
		return err
	case a.Mode.IsDir():
		return syscall.EISDIR
	}
	return g.Backend.Link(ctx, c, file, dir, name)
}

func (g guard) Remove(ctx context.Context, c *Caller, dir Handle, name string, isDir bool) error {
	a, err := g.removable(ctx, c, dir, name)
	if err == nil {
		err = wrongKind(&a, isDir)
	}
	if err != nil {
		return err
	}
	return g.Backend.Remove(ctx, c, dir, name, isDir)
}

func (g guard) Rename(ctx context.Context, c *Caller, fromDir Handle, from string, toDir Handle, to string) error {
	moved, err := g.removable(ctx, c, fromDir, from)
	if err != nil {
		return err
	}
	replaced, err := g.removable(ctx, c, toDir, to)
	if err == nil {
		err = wrongKind(&replaced, moved.Mode.IsDir())
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return g.Backend.Rename(ctx, c, fromDir, from, toDir, to)
}

// A readOnly refuses every change to a backend.
type readOnly struct{ Backend }

func (r readOnly) Access(ctx context.Context, c *Caller, file Handle) (fs.FileMode, Attr, error) {
	may, a, err := r.Backend.Access(ctx, c, file)
	if a.Mode.IsRegular() || a.Mode.IsDir() { // Writing to a device or a pipe changes nothing here.
		may &^= mayWrite
	}
	return may, a, err
}

func (readOnly) Write(context.Context, *Caller, Handle, int64, []byte) (Attr, error) {
	return Attr{}, syscall.EROFS
}

func (readOnly) Sync(context.Context, *Caller, Handle) error { return syscall.EROFS }

func (readOnly) Setattr(context.Context, *Caller, Handle, Change) (Attr, error) {
	return Attr{}, syscall.EROFS
}

func (readOnly) Create(context.Context, *Caller, Handle, string, NewFile) (Handle, Attr, error) {
	return "", Attr{}, syscall.EROFS
}

func (readOnly) Link(context.Context, *Caller, Handle, Handle, string) error { return syscall.EROFS }

func (readOnly) Remove(context.Context, *Caller, Handle, string, bool) error { return syscall.EROFS }

func (readOnly) Rename(context.Context, *Caller, Handle, string, Handle, string) error {
	return syscall.EROFS
}
