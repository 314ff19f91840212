package treecopy

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
)

const specialBits = fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky

// ownerNeeds returns the permissions without which a copy cannot be filled. Some
// servers refuse even its creator a read-only file.
func ownerNeeds(src entry) fs.FileMode {
	if src.exists() && src.IsDir() {
		return 0o700
	}
	return 0o200
}

// firstPerm returns the permissions to create a copy with. One whose owner and group
// are yet to be set is closed to others until then.
func (c *Copier) firstPerm(src, old entry) fs.FileMode {
	switch {
	case old.exists():
		return 0o600
	case !src.exists():
		return 0o666
	case c.Preserve:
		return 0o600 | ownerNeeds(src)
	}
	return src.Mode().Perm() | ownerNeeds(src)
}

// setAttrs gives a copy its last attributes. With Preserve they are the source's.
// Otherwise, as with cp, a file that replaces another has that one's owner, ACL and
// permissions, and a new one has the source's permissions, less the umask.
func (c *Copier) setAttrs(src entry, dst Place, old entry) error {
	switch {
	case c.Preserve && src.exists():
		if err := c.takeAttrs(src, dst, src.Mode()&(fs.ModePerm|specialBits), true); err != nil {
			return err
		}
		err := dst.dir.Lchtimes(c.ctx, dst.name, src.AccessTime, src.ModTime())
		return dst.failed("set the times of", c.notes.unlessLacking("times", err))
	case old.exists():
		return c.takeAttrs(old, dst, old.Mode().Perm(), false)
	case !src.exists() || src.Mode().Type() == fs.ModeSymlink:
		return nil
	}
	lent := ownerNeeds(src) &^ src.Mode()
	if lent == 0 {
		return nil
	}
	info, err := dst.dir.Lstat(c.ctx, dst.name)
	if err == nil {
		err = dst.dir.Chmod(c.ctx, dst.name, info.Mode()&(fs.ModePerm|specialBits)&^lent)
	}
	return dst.failed("set the mode of", c.notes.unlessLacking("modes", err))
}

// takeAttrs gives dst the extended attributes and the owner of model, and then mode,
// less whatever would now grant something to another user or group than it did. A model
// that is not the source is the file that dst replaces, which hands down its ACL too.
func (c *Copier) takeAttrs(model entry, dst Place, mode fs.FileMode, isSource bool) error {
	if model.IsDir() || model.Mode().IsRegular() {
		if err := c.takeXattrs(model, dst, isSource); err != nil {
			return err
		}
	}
	hasUser, hasGroup, err := c.takeOwner(model, dst)
	if err != nil {
		return dst.failed("set the owner of", err)
	}
	if !hasUser {
		mode &^= fs.ModeSetuid
	}
	if !hasGroup {
		mode = withoutGroup(mode) &^ fs.ModeSetgid
	}
	if !hasUser || !hasGroup {
		c.notes.add("owners")
	}
	if model.Mode().Type() == fs.ModeSymlink {
		return nil
	}
	// With these bits clear an ACL grants nothing, and copying it would open the file
	// to the wrong group for a moment.
	if !isSource && (hasGroup || mode&0o077 != 0) {
		switch err := dst.dir.CopyACL(c.ctx, model.name, dst.name); {
		case errors.Is(err, errors.ErrUnsupported), errors.Is(err, fs.ErrNotExist):
		case cannotHold(err): // The group's bits may be those of an ACL's most favoured entry.
			c.notes.add("ACLs")
			mode = withoutGroup(mode)
		case err != nil:
			return dst.failed("set the ACL of", err)
		default: // Some servers would drop the ACL at a change of mode.
			if now, err := dst.dir.Lstat(c.ctx, dst.name); err != nil || now.Mode() == mode {
				return dst.failed("set the ACL of", err)
			}
		}
	}
	return dst.failed("set the mode of", c.notes.unlessLacking("modes", dst.dir.Chmod(c.ctx, dst.name, mode)))
}

// withoutGroup returns mode with the group allowed no more than anyone.
func withoutGroup(mode fs.FileMode) fs.FileMode { return mode &^ (0o070 &^ (mode << 3)) }

// takeOwner gives dst the user and the group of model, as far as it can. An owner that
// the server gives only by name cannot be set.
func (c *Copier) takeOwner(model entry, dst Place) (hasUser, hasGroup bool, err error) {
	now, err := dst.lookUp(c.ctx)
	if err != nil {
		return false, false, err
	}
	user, group := ownerOf(model)
	nowUser, nowGroup := ownerOf(now)
	hasUser, hasGroup = user == nowUser, group == nowGroup
	_, userErr := strconv.ParseUint(user, 10, 32)
	_, groupErr := strconv.ParseUint(group, 10, 32)
	if !hasUser && userErr == nil && groupErr == nil {
		if err := dst.dir.Lchown(c.ctx, dst.name, int(model.UID), int(model.GID)); !cannotHold(err) {
			return true, true, err
		}
	}
	if !hasGroup && groupErr == nil {
		if err := dst.dir.Lchown(c.ctx, dst.name, -1, int(model.GID)); !cannotHold(err) {
			return hasUser, true, err
		}
	}
	return hasUser, hasGroup, nil
}

func ownerOf(e entry) (user, group string) {
	return cmp.Or(e.Owner, fmt.Sprint(e.UID)), cmp.Or(e.Group, fmt.Sprint(e.GID))
}

// takeXattrs copies extended attributes. NFS carries only those of users.
func (c *Copier) takeXattrs(model entry, dst Place, isSource bool) error {
	names, err := model.dir.ListXattrs(c.ctx, model.name)
	if errors.Is(err, errors.ErrUnsupported) || !isSource && errors.Is(err, fs.ErrPermission) {
		return nil
	}
	if err != nil {
		return model.failed("read the extended attributes of", err)
	}
	lost := false
	for _, name := range names {
		if !strings.HasPrefix(name, "user.") {
			lost = lost || isSource && name != "security.selinux" // A label belongs to its host.
			continue
		}
		value, err := model.dir.GetXattr(c.ctx, model.name, name)
		if err != nil {
			return model.failed("read the extended attributes of", err)
		}
		if err := dst.dir.SetXattr(c.ctx, dst.name, name, value); errors.Is(err, errors.ErrUnsupported) {
			lost = true
		} else if err != nil {
			return dst.failed("set the extended attributes of", err)
		}
	}
	if lost {
		c.notes.add("extended attributes or ACLs")
	}
	return nil
}

// cannotHold reports whether the destination has refused an attribute, and not the file.
func cannotHold(err error) bool {
	return errors.Is(err, errors.ErrUnsupported) || errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EINVAL)
}

// notes counts the entries that lack each kind of attribute, so that each kind is
// reported once.
type notes struct {
	mu     sync.Mutex
	counts map[string]int
}

func (n *notes) add(kind string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.counts == nil {
		n.counts = map[string]int{}
	}
	n.counts[kind]++
}

// unlessLacking returns err, unless it says that the destination cannot hold that kind.
func (n *notes) unlessLacking(kind string, err error) error {
	if cannotHold(err) {
		n.add(kind)
		return nil
	}
	return err
}

func (n *notes) report(c *Copier) {
	for _, kind := range slices.Sorted(maps.Keys(n.counts)) {
		c.Warn(fmt.Errorf("the destination did not take the %s of %s", kind, units.Plural(n.counts[kind], "file")))
	}
	if c.Preserve && c.Privileged {
		c.Failed.Add(int64(n.counts["owners"]))
	}
}

type fileID struct{ fsid, number uint64 }

// A firstName is the first copy of a file that has several names.
type firstName struct {
	done chan struct{}
	at   location // zero if it has failed, or is not a copy
}

// firstNameOf returns nil unless hard links are kept and src has some. If isFirst, the
// caller must call finish.
func (c *Copier) firstNameOf(src entry) (first *firstName, isFirst bool) {
	if !c.Preserve || src.Links < 2 {
		return nil, false
	}
	id := fileID{src.FSID, src.FileID}
	if first = c.links[id]; first != nil {
		return first, false
	}
	c.links[id] = &firstName{done: make(chan struct{})}
	return c.links[id], true
}

func (f *firstName) finish(dst Place, isCopy bool) {
	if isCopy {
		f.at = dst.dir.locate(dst.name)
	}
	close(f.done)
}

// link puts another name of the first copy in place of old. If it cannot, and returns
// no error, that should become a copy of its own.
func (c *Copier) link(src entry, first *firstName, old entry) (linked bool, err error) {
	if <-first.done; first.at.path == "" {
		return false, nil
	}
	var made Place
	err = c.replace(old.Place, func(hidden Place) error {
		made = hidden
		return hidden.failed("write", hidden.dir.link(c.ctx, first.at, hidden.name))
	})
	if err == nil && old.exists() {
		c.tidy(made) // Renaming does nothing if both names are one file's already.
	}
	if cannotHold(err) || errors.Is(err, syscall.EXDEV) || errors.Is(err, syscall.EMLINK) {
		c.notes.add("hard links")
		return false, nil
	}
	c.Passed.Add(src.Size())
	return err == nil, err
}
