package nfs

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io/fs"
	"iter"
	"os"
	"strings"
	"syscall"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// ReadDir lists a directory, in the server's order and without "." and "..". It
// fetches the entries as they are needed, each with its attributes, so Info costs
// no call. An error ends the list.
//
// The directory may change meanwhile. If the server then loses the place, the listing
// starts over and leaves out the names that it has given, for which it keeps 8 bytes each.
//
// A name never holds a slash or a NUL: a server that sends one causes an error.
// It may hold any other bytes, so escape it before it goes to a terminal.
func (root *Root) ReadDir(ctx context.Context, name string) iter.Seq2[fs.DirEntry, error] {
	return func(yield func(fs.DirEntry, error) bool) {
		if err := root.do(ctx, "ReadDir", name, func(ctx context.Context) error {
			l, err := root.list(ctx, name)
			for err == nil {
				var e *dirEntry
				if e, err = l.next(ctx); err == nil && (e == nil || !yield(e, nil)) {
					break
				}
			}
			return err
		}); err != nil {
			yield(nil, err)
		}
	}
}

// OpenEntry opens for reading the file that an entry from this mount's ReadDir describes,
// without looking its name up. It follows a symbolic link, as Open does.
func (root *Root) OpenEntry(ctx context.Context, entry fs.DirEntry) (f *File, err error) {
	e, err := root.own(entry)
	if err != nil {
		return nil, err
	}
	name := e.path()
	err = root.do(ctx, "Open", name, func(ctx context.Context) (err error) {
		f, err = root.fsys.open(ctx, name, os.O_RDONLY, 0, func(how opening) (opened, error) {
			if e.handle != "" && e.info != nil && e.Type() != fs.ModeSymlink {
				o, err := root.fsys.openPlace(ctx, place{handle: e.handle, info: e.info}, how)
				if !errors.Is(err, syscall.ESTALE) {
					return o, err
				}
			}
			return e.in.root.find(ctx, name, os.O_RDONLY, how)
		})
		return err
	})
	return f, err
}

// EntryRoot is OpenRoot for an entry from this mount's ReadDir, and mostly makes no call.
func (root *Root) EntryRoot(ctx context.Context, entry fs.DirEntry) (*Root, error) {
	e, err := root.own(entry)
	switch {
	case err != nil:
		return nil, err
	case e.handle != "" && e.IsDir():
		return root.fsys.newRoot(e.handle), nil
	}
	return e.in.root.OpenRoot(ctx, e.path())
}

func (root *Root) own(entry fs.DirEntry) (*dirEntry, error) {
	if e, ok := entry.(*dirEntry); ok && e.in.root.fsys == root.fsys {
		return e, nil
	}
	return nil, pathError("open", entry.Name(), fmt.Errorf("the entry is not from a listing of this mount: %w", statusInval))
}

// A dirEntry has either the file's attributes or the reason why it has none.
type dirEntry struct {
	name   string
	handle handle // empty if the server left it out
	info   *fileInfo
	err    error
	in     *listed
}

// listed is the name by which a directory was listed.
type listed struct {
	root *Root
	name string
}

// path does not clean the name, since ".." after a link is not what it seems.
func (e *dirEntry) path() string {
	return strings.TrimPrefix(strings.TrimSuffix(e.in.name, "/")+"/", "./") + e.name
}

func (e *dirEntry) Name() string   { return e.name }
func (e *dirEntry) IsDir() bool    { return e.Type().IsDir() }
func (e *dirEntry) String() string { return fs.FormatDirEntry(e) }

func (e *dirEntry) Type() fs.FileMode {
	if e.info == nil {
		return fs.ModeIrregular
	}
	return e.info.mode.Type()
}

func (e *dirEntry) Info() (fs.FileInfo, error) {
	if e.info == nil {
		return nil, e.err
	}
	return e.info, nil
}

// A lister reads a directory, one reply at a time.
type lister struct {
	*listed
	at      cursor
	pending []dirEntry
	since   uint64 // what the mount's clock read before they were asked for

	// A server whose cookies lead in a circle would make the list endless. mark is
	// the cookie after the latest reply whose number is a power of two, so any
	// circle comes back to it in the end (Brent's method).
	replies, mark uint64

	// given has the hashes of the names so far. They move to skipped when the listing
	// starts over. fruitless counts how often it has done that with no new name.
	given     []uint64
	skipped   map[uint64]struct{}
	fruitless int
}

func (root *Root) newLister(name string, dir handle) *lister {
	return &lister{listed: &listed{root, name}, at: cursor{dir: dir}}
}

// list starts a listing.
func (root *Root) list(ctx context.Context, name string) (*lister, error) {
	if names := root.plainNames(name, follow); names != nil {
		l := root.newLister(name, *root.top.Load())
		l.at.below = names
		if err := l.fetch(ctx); !isVerdict(err) || statusOf(err) == statusNoEnt {
			return l, err
		}
	}
	p, err := root.resolve(ctx, name, follow)
	if err == nil && !p.info.IsDir() {
		err = statusNotDir
	}
	return root.newLister(name, p.handle), err
}

// next returns the next entry, or nil at the end.
func (l *lister) next(ctx context.Context) (*dirEntry, error) {
	for len(l.pending) > 0 || !l.at.eof {
		if len(l.pending) == 0 {
			if err := l.fetch(ctx); err != nil {
				return nil, err
			}
			continue
		}
		e := &l.pending[0]
		hash := maphash.String(hashSeed, e.name)
		if _, given := l.skipped[hash]; given {
			l.pending = l.pending[1:]
			continue
		}
		belongs, err := l.complete(ctx, e)
		if err != nil {
			return nil, err
		}
		if l.pending = l.pending[1:]; belongs {
			l.given = append(l.given, hash)
			return e, nil
		}
	}
	return nil, nil
}

// take returns the next n entries, or as many as there are before the end or an error.
func (l *lister) take(ctx context.Context, n int) (entries []fs.DirEntry, err error) {
	for len(entries) < n {
		e, err := l.next(ctx)
		if e == nil {
			return entries, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}

func (l *lister) fetch(ctx context.Context) error {
	fsys, at := l.root.fsys, l.at
	l.since = fsys.inodes.clock.Load()
	entries, err := fsys.proto.readdir(ctx, &at)
	if status := statusOf(err); at.cookie != 0 && (status == nfsproto.ErrBadCookie || status == nfsproto.ErrNotSame) {
		return l.startOver(err)
	}
	if err != nil {
		return err
	}
	if !at.eof && (at.cookie == l.at.cookie || at.cookie == l.mark) {
		return badReply("the server's list of the directory goes round in a circle")
	}
	if l.replies++; l.replies&(l.replies-1) == 0 {
		l.mark = at.cookie
	}
	l.at, l.pending = at, entries
	return nil
}

// startOver returns cause if the directory changes too fast for the listing to get anywhere.
func (l *lister) startOver(cause error) error {
	const maxFruitless = 100
	if l.fruitless++; len(l.given) > 0 {
		l.fruitless = 0
	}
	if l.fruitless == maxFruitless {
		return cause
	}
	if l.skipped == nil {
		l.skipped = map[uint64]struct{}{}
	}
	for _, hash := range l.given {
		l.skipped[hash] = struct{}{}
	}
	l.at, l.given, l.replies, l.mark = cursor{dir: l.at.dir}, l.given[:0], 0, 0
	return nil
}

// complete checks an entry, and fetches its attributes if the server left them out or
// the mount has written to it since. It reports whether the entry belongs in the list.
func (l *lister) complete(ctx context.Context, e *dirEntry) (belongs bool, err error) {
	switch {
	case e.name == "." || e.name == "..":
		return false, nil
	case e.name == "" || strings.ContainsAny(e.name, "/\x00"):
		return false, badReply("the server lists %q, which no file can be called", e.name)
	}
	fsys, h, info := l.root.fsys, e.handle, e.info
	if info == nil {
		var s step
		s, err = fsys.proto.walk(ctx, l.at.dir, []string{e.name})
		h, info = s.handle, s.info
	}
	if err == nil && h != "" {
		info, err = fsys.freshen(ctx, h, info, l.since)
	}
	switch e.in = l.listed; {
	case err == nil:
		e.handle, e.info, info.name = h, info, e.name
	case statusOf(err) == statusNoEnt, errors.Is(err, syscall.ESTALE): // It has been removed since.
		return false, nil
	case !isVerdict(err):
		return false, err
	default:
		e.info, e.err = nil, pathError("lstat", e.name, err)
	}
	return true, nil
}
