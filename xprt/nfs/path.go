package nfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// maxLinks is how many symbolic links one name may lead through, as in Linux.
const maxLinks = 40

// A place is where a name leads.
type place struct {
	// dir and name are the entry that the last part of the path names. name is
	// empty if that part is "." or "..", and so is no entry that could be changed.
	// After an error they are the entry at which it failed, if that is known.
	dir  handle
	name string

	// handle and info are of the file there, unless the entry is missing.
	handle  handle
	info    *fileInfo
	missing bool

	// slash says that the path ends in a slash, and so must be a directory.
	slash bool
}

// A walkMode says how a name is resolved.
type walkMode int

const (
	// follow follows a symbolic link that the name ends in.
	follow walkMode = 1 << iota

	// forChange waits for changes in doubt to the name's parts, since the answer
	// decides what a change is made to.
	forChange

	// mounting asks for one part at a time, so that a failure has its place. In version 4
	// it starts at the server's root, to which an absolute link and ".." lead back.
	mounting
)

func checkPath(name string) error {
	switch {
	case name == "":
		return statusNoEnt
	case len(name) >= nfsproto.MaxPath:
		return statusNameTooLong
	case strings.Contains(name, "\x00"):
		return statusInval
	}
	return nil
}

// split returns a path's parts without the empty ones and ".". slash says whether it ends
// in a slash, and dot whether its last part is "." or "..", or it has none.
func split(name string) (parts []string, slash, dot bool) {
	parts = make([]string, 0, strings.Count(name, "/")+1)
	dot = true
	for part := range strings.SplitSeq(name, "/") {
		if slash = part == ""; slash {
			continue
		}
		if dot = part == "." || part == ".."; part != "." {
			parts = append(parts, part)
		}
	}
	return parts, slash, dot
}

// plainNames returns the parts of a name that version 4 can take in one COMPOUND
// together with an operation. For any other name it returns nil.
func (root *Root) plainNames(name string, mode walkMode) []string {
	c := root.fsys.v4
	if c == nil || checkPath(name) != nil || mode&forChange != 0 && c.doubts.any() {
		return nil
	}
	names, slash, dot := split(name)
	if slash || dot && len(names) > 0 || slices.Contains(names, "..") || len(names) > c.maxNames() {
		return nil
	}
	return names
}

// resolve finds a name. If only the last entry is missing, both the place and the
// error say so.
func (root *Root) resolve(ctx context.Context, name string, mode walkMode) (place, error) {
	if err := checkPath(name); err != nil {
		return place{}, err
	}
	top := root.top.Load()
	p, err := root.fsys.walk(ctx, *top, name, mode)
	if errors.Is(err, syscall.ESTALE) {
		// A directory on the way was replaced meanwhile, or the server has forgotten
		// its handles, as those that keep them in memory do when they restart.
		if root == root.fsys.Root {
			if remountErr := root.fsys.remount(ctx, top); remountErr != nil {
				return place{}, fmt.Errorf("%w; mounting again: %w", err, remountErr)
			}
		}
		p, err = root.fsys.walk(ctx, *root.top.Load(), name, mode)
	}
	return p, err
}

// vacancy finds a name that must not exist yet, for a directory or something else.
func (root *Root) vacancy(ctx context.Context, name string, forDir bool) (place, error) {
	p, err := root.resolve(ctx, name, forChange)
	switch {
	case p.info != nil:
		return p, statusExist
	case p.missing && (forDir || !p.slash):
		return p, nil
	}
	return p, err
}

// walk is resolve from any directory, above which it does not go. It never asks the
// server for "." or "..", so that no server's own idea of those or of links can change
// what the path means. Each link and each ".." rewrites the path, which is then looked
// up afresh.
func (fsys *FS) walk(ctx context.Context, top handle, name string, mode walkMode) (place, error) {
	names, slash, dot := split(name)
	atServerRoot := mode&mounting != 0 && fsys.v4 != nil
	for links := 0; ; {
		plain := len(names)
		if up := slices.Index(names, ".."); up >= 0 {
			plain = up
		}
		s, err := fsys.lookUp(ctx, top, names[:plain], mode)
		if err != nil {
			p := place{dir: s.dir, slash: slash}
			if s.found < plain {
				p.name = names[s.found]
				p.missing = s.found == len(names)-1 && !dot && s.dir != "" && statusOf(err) == statusNoEnt
			}
			return p, err
		}
		last := s.found == len(names) && !dot
		switch {
		case s.info.mode&fs.ModeSymlink != 0 && s.found > 0 && (mode&follow != 0 || !last):
			target, err := fsys.target(ctx, s.handle, atServerRoot)
			if links++; err == nil && links > maxLinks {
				err = syscall.ELOOP
			}
			if err != nil {
				return place{}, err
			}
			parts, targetSlash, targetDot := split(target)
			if last {
				slash, dot = slash || targetSlash, targetDot
			}
			parents := names[:s.found-1]
			if path.IsAbs(target) {
				parents = nil
			}
			if names = slices.Concat(parents, parts, names[s.found:]); len(names) > nfsproto.MaxPath {
				return place{}, statusNameTooLong
			}
		case last:
			p := place{dir: s.dir, name: names[s.found-1], handle: s.handle, info: s.info, slash: slash}
			if slash && !s.info.IsDir() {
				return p, statusNotDir
			}
			return p, nil
		case !s.info.IsDir():
			return place{}, statusNotDir
		case plain == len(names):
			return place{handle: s.handle, info: s.info}, nil
		case plain == 0 && !atServerRoot:
			return place{}, errEscapes
		default:
			names = slices.Delete(names, max(plain-1, 0), plain+1)
		}
	}
}

// lookUp is protocol.walk for as many round trips as it takes. With no names it
// describes top itself.
func (fsys *FS) lookUp(ctx context.Context, top handle, names []string, mode walkMode) (s step, err error) {
	if s.handle = top; len(names) == 0 {
		s.info, err = fsys.proto.getattr(ctx, top)
		return s, err
	}
	for {
		dir, found, rest := s.handle, s.found, names[s.found:]
		if mode&mounting != 0 {
			rest = rest[:1]
		}
		if mode&forChange != 0 && fsys.caller.doubts.any() {
			rest = rest[:1]
			if err := fsys.caller.await(ctx, new(entryScope(dir, rest[0]))); err != nil {
				return step{found: found}, err
			}
		}
		s, err = fsys.proto.walk(ctx, dir, rest)
		if s.found += found; err != nil || s.found == len(names) || !s.info.IsDir() {
			return s, err
		}
	}
}

// target returns the path in a symbolic link, if it can be followed.
func (fsys *FS) target(ctx context.Context, link handle, mayBeAbsolute bool) (string, error) {
	target, err := fsys.proto.readlink(ctx, link)
	switch {
	case err != nil:
		return "", err
	case path.IsAbs(target) && !mayBeAbsolute:
		return "", errEscapes
	}
	return target, checkPath(target)
}
