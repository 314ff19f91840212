package nfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"syscall"
)

// maxLinks is how many symbolic links one name may lead through, as in Linux.
const maxLinks = 40

// A place is where a name leads.
type place struct {
	// dir and name are the entry that the last part of the path names. name is
	// empty if that part is "." or "..", and so is no entry that could be changed.
	dir  handle
	name string

	// handle and info are of the file there, unless the entry is missing.
	handle  handle
	info    *fileInfo
	missing bool

	// slash says that the path ends in a slash, and so must be a directory.
	slash bool
}

func checkPath(name string) error {
	switch {
	case name == "":
		return statusNoEnt
	case len(name) >= maxPath:
		return statusNameTooLong
	case strings.Contains(name, "\x00"):
		return statusInval
	}
	return nil
}

// resolve finds a name from the mounted directory. follow says whether to follow
// a symbolic link that the name ends in. If only the last entry is missing, both
// the place and the error say so.
func (fsys *FS) resolve(ctx context.Context, name string, follow bool) (place, error) {
	if err := checkPath(name); err != nil {
		return place{}, err
	}
	top := fsys.top.Load()
	p, err := fsys.walk(ctx, *top, name, follow)
	if errors.Is(err, syscall.ESTALE) {
		// A directory on the way was replaced meanwhile, or the server has forgotten
		// its handles, as those that keep them in memory do when they restart.
		if remountErr := fsys.remount(ctx, top); remountErr != nil {
			return place{}, fmt.Errorf("%w; mounting again: %w", err, remountErr)
		}
		p, err = fsys.walk(ctx, *fsys.top.Load(), name, follow)
	}
	if err == nil {
		p.info.name = path.Base(name)
	}
	return p, err
}

// vacancy finds a name that must not exist yet, for a directory or something else.
func (fsys *FS) vacancy(ctx context.Context, name string, forDir bool) (place, error) {
	p, err := fsys.resolve(ctx, name, false)
	switch {
	case p.info != nil:
		return p, statusExist
	case p.missing && (forDir || !p.slash):
		return p, nil
	}
	return p, err
}

// walk is resolve from any directory, above which it does not go. It asks the
// server for one part at a time, and never for "." or "..", so that no server's
// own idea of those or of links can change what the path means.
func (fsys *FS) walk(ctx context.Context, top handle, rest string, follow bool) (place, error) {
	dirs := []handle{top}
	links := 0
	for {
		part, after, slash := strings.Cut(strings.TrimLeft(rest, "/"), "/")
		last := strings.TrimLeft(after, "/") == ""
		rest = after
		if part == ".." {
			if len(dirs) == 1 {
				return place{}, errEscapes
			}
			dirs = dirs[:len(dirs)-1]
		}
		dir := dirs[len(dirs)-1]
		if part == "" || part == "." || part == ".." {
			if !last {
				continue
			}
			info, err := fsys.proto.getattr(ctx, dir)
			if err != nil {
				return place{}, err
			}
			return place{handle: dir, info: info}, nil
		}

		p := place{dir: dir, name: part, slash: slash}
		// The answer may decide what a change is made to.
		if err := fsys.caller.await(ctx, new(entryScope(dir, part))); err != nil {
			return place{}, err
		}
		h, info, err := fsys.proto.lookup(ctx, dir, part)
		if err != nil {
			p.missing = last && statusOf(err) == statusNoEnt
			return p, err
		}
		p.handle, p.info = h, info
		switch {
		case info.mode&fs.ModeSymlink != 0 && (follow || !last):
			if links++; links > maxLinks {
				return place{}, syscall.ELOOP
			}
			if rest, err = fsys.target(ctx, h); err != nil {
				return place{}, err
			}
			if slash {
				rest += "/" + after
			}
		case slash && !info.IsDir():
			if !last {
				p = place{}
			}
			return p, statusNotDir
		case last:
			return p, nil
		default:
			dirs = append(dirs, h)
		}
	}
}

// target returns the path in a symbolic link, if it can be followed.
func (fsys *FS) target(ctx context.Context, link handle) (string, error) {
	target, err := fsys.proto.readlink(ctx, link)
	switch {
	case err != nil:
		return "", err
	case path.IsAbs(target):
		return "", errEscapes
	}
	return target, checkPath(target)
}
