package nfsd

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
)

// FS returns a read-only backend of fsys, such as an embed.FS, a zip.Reader or the
// FS of an os.Root. As with http.FileServerFS, every client may read all of it,
// whatever the modes are.
//
// A handle stands for a path, so it lasts through restarts, but does not follow a
// rename. Clients get symbolic links as such, if fsys is an [fs.ReadLinkFS]. For a
// directory that others can change, use [os.Root.FS]: with [os.DirFS], a link that
// appears during a call can lead outside it.
func FS(fsys fs.FS) Backend {
	b := &fsBackend{fsys: fsys, started: time.Now()}
	b.paths.limit, b.listings.limit = 1<<16, 16
	return b
}

type fsBackend struct {
	Unsupported
	fsys    fs.FS
	started time.Time // stands in for missing times, so that clients notice a new program's files

	paths    recent[Handle, string]
	listings recent[string, listing]

	mu      sync.Mutex
	streams []*fsStream // that are not in use, the oldest first
}

// A listing is a directory's entries in the order of their cookies. A client reads
// a large one in many parts, so it is kept for a moment.
type listing struct {
	entries []fs.DirEntry
	cookies []uint64
	read    time.Time
	modTime time.Time
}

// The first byte of a handle. A short path follows whole. For a longer one there is
// a hash of it, and then as much of its start as fits, from which it can be found.
const (
	fsShort = "\x01"
	fsLong  = "\x02"

	fsHashLen = 16
)

func fsHandle(name string) Handle {
	if len(name) < MaxHandle {
		return Handle(fsShort + name)
	}
	sum := sha256.Sum256([]byte(name))
	return Handle((fsLong + string(sum[:fsHashLen]) + name)[:MaxHandle])
}

// path returns the path that a handle stands for.
func (b *fsBackend) path(ctx context.Context, h Handle) (string, error) {
	var name string
	switch {
	case h[:1] == fsShort:
		name = string(h[1:])
	case h[:1] == fsLong && len(h) == MaxHandle:
		if name, found := b.paths.get(h); found {
			return name, b.checkDir(path.Dir(name))
		}
		name = string(h[1+fsHashLen:])
	}
	if fsHandle(name) != h || h[:1] == fsLong {
		return b.search(ctx, h, name)
	}
	if !fs.ValidPath(name) {
		return "", syscall.ESTALE
	}
	return name, b.checkDir(path.Dir(name))
}

// handle returns a path's handle, and remembers the path if the handle cannot hold it.
func (b *fsBackend) handle(name string) Handle {
	h := fsHandle(name)
	if h[:1] == fsLong {
		b.paths.put(h, name)
	}
	return h
}

// isGone reports whether an error says that a path leads to nothing. After any other,
// such as a lack of descriptors, its handle may work again and must not be called stale.
func isGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// checkDir returns ESTALE unless a path leads to a directory through no symbolic link. A
// client could otherwise make up a handle that follows one out of fsys. It starts at the
// top, so that no error tells of what lies beyond a link.
func (b *fsBackend) checkDir(name string) error {
	if name == "." {
		return nil
	}
	if err := b.checkDir(path.Dir(name)); err != nil {
		return err
	}
	info, err := fs.Lstat(b.fsys, name)
	if isGone(err) || err == nil && !info.IsDir() {
		return syscall.ESTALE
	}
	return err
}

// search finds the path of a long handle, which starts with prefix.
func (b *fsBackend) search(ctx context.Context, h Handle, prefix string) (found string, err error) {
	top := path.Dir(prefix + "x")
	if prefix == "" || !fs.ValidPath(top) {
		return "", syscall.ESTALE
	}
	if err := b.checkDir(top); err != nil {
		return "", err
	}
	var notFound error = syscall.ESTALE
	err = fs.WalkDir(b.fsys, top, func(name string, entry fs.DirEntry, err error) error {
		switch {
		case isGone(err), errors.Is(err, fs.ErrPermission):
		case err != nil:
			notFound = err // The handle may lie here, or elsewhere.
		case name != top && !strings.HasPrefix(name, prefix) && entry.IsDir():
			return fs.SkipDir
		case fsHandle(name) == h:
			found = name
			b.paths.put(h, name)
			return fs.SkipAll
		}
		return ctx.Err()
	})
	if err == nil && found == "" {
		err = notFound
	}
	return found, err
}

func (b *fsBackend) attr(h Handle, info fs.FileInfo) Attr {
	a := Attr{Mode: info.Mode().Type() | 0o444, Size: max(info.Size(), 0), ModTime: info.ModTime(), FileID: hashID(string(h))}
	if info.IsDir() || info.Mode()&0o111 != 0 {
		a.Mode |= 0o111
	}
	if a.ModTime.IsZero() {
		a.ModTime = b.started
	}
	return a
}

// stat returns the path and the attributes of a handle's file.
func (b *fsBackend) stat(ctx context.Context, h Handle) (string, Attr, error) {
	name, err := b.path(ctx, h)
	if err != nil {
		return "", Attr{}, err
	}
	info, err := fs.Lstat(b.fsys, name)
	switch {
	case isGone(err):
		return "", Attr{}, syscall.ESTALE
	case err != nil:
		return "", Attr{}, err
	}
	return name, b.attr(h, info), nil
}

func (b *fsBackend) Info() Info { return Info{Root: fsHandle("."), ReadOnly: true} }

func (b *fsBackend) Space(context.Context, *Caller) (Space, error) { return Space{}, nil }

func (b *fsBackend) Getattr(ctx context.Context, _ *Caller, file Handle) (Attr, error) {
	_, a, err := b.stat(ctx, file)
	return a, err
}

func (b *fsBackend) Lookup(ctx context.Context, _ *Caller, dir Handle, name string) (Handle, Attr, error) {
	parent, err := b.path(ctx, dir)
	if err != nil {
		return "", Attr{}, err
	}
	name = path.Join(parent, name)
	if !fs.ValidPath(name) {
		return "", Attr{}, fs.ErrNotExist
	}
	info, err := fs.Lstat(b.fsys, name)
	if err != nil {
		return "", Attr{}, err
	}
	h := b.handle(name)
	return h, b.attr(h, info), nil
}

func (b *fsBackend) Readlink(ctx context.Context, _ *Caller, link Handle) (string, error) {
	name, err := b.path(ctx, link)
	if err != nil {
		return "", err
	}
	return fs.ReadLink(b.fsys, name)
}

func (b *fsBackend) ReadDir(ctx context.Context, _ *Caller, dir Handle, cookie uint64, _ bool, yield func(Entry) bool) error {
	name, a, err := b.stat(ctx, dir)
	if err != nil {
		return err
	}
	l, found := b.listings.get(name)
	if !found || cookie == 0 || !l.modTime.Equal(a.ModTime) || time.Since(l.read) > time.Minute {
		entries, err := fs.ReadDir(b.fsys, name)
		if err != nil {
			return err
		}
		l = listing{entries: slices.Clone(entries), read: time.Now(), modTime: a.ModTime} // The list may be fsys's own.
		slices.SortFunc(l.entries, func(x, y fs.DirEntry) int { return cmp.Compare(hashID(x.Name()), hashID(y.Name())) })
		for _, entry := range l.entries {
			l.cookies = append(l.cookies, hashID(entry.Name()))
		}
		b.listings.put(name, l)
	}
	first, _ := slices.BinarySearch(l.cookies, cookie+1)
	for i := first; i < len(l.entries); i++ {
		entry := l.entries[i]
		child := path.Join(name, entry.Name())
		info, err := entry.Info()
		if err == nil && entry.Type() == fs.ModeSymlink {
			// An fsys that is no ReadLinkFS follows the link, so Getattr will too.
			if target, err := fs.Lstat(b.fsys, child); err == nil {
				info = target
			}
		}
		if isGone(err) {
			continue
		} else if err != nil {
			return err
		}
		h := b.handle(child)
		if !yield(Entry{Name: entry.Name(), Cookie: l.cookies[i], Handle: h, Attr: b.attr(h, info)}) {
			break
		}
	}
	return nil
}

func (b *fsBackend) Read(ctx context.Context, _ *Caller, file Handle, offset int64, buf []byte) (ReadResult, error) {
	name, a, err := b.stat(ctx, file)
	if err != nil || offset >= a.Size {
		return ReadResult{Attr: a}, err
	}
	buf = buf[:min(int64(len(buf)), a.Size-offset)]
	s := b.takeStream(name, a.ModTime, offset)
	if s == nil {
		f, err := b.fsys.Open(name)
		if err != nil {
			return ReadResult{}, err
		}
		if r, isReaderAt := f.(io.ReaderAt); isReaderAt {
			defer f.Close()
			n, err := r.ReadAt(buf, offset)
			if err == io.EOF {
				err = nil
			}
			return ReadResult{Data: buf[:n], Attr: a}, err
		}
		s = &fsStream{file: f, name: name, modTime: a.ModTime}
	}
	if err := s.read(buf, offset, a.Size); err != nil {
		s.close()
		return ReadResult{}, err
	}
	if oldest := b.keepStream(s); oldest != nil {
		oldest.close()
	}
	return ReadResult{Data: buf, Attr: a}, nil
}

// An fsStream is an open file that has no ReadAt, as in a zip archive. It is kept
// between reads, since getting to an offset may mean reading all that comes before.
type fsStream struct {
	file    fs.File
	name    string
	modTime time.Time
	offset  int64
	idle    *time.Timer
}

const (
	maxStreams = 64
	streamIdle = 5 * time.Second
)

func (s *fsStream) read(buf []byte, offset, size int64) (err error) {
	if seeker, canSeek := s.file.(io.Seeker); canSeek {
		_, err = seeker.Seek(offset, io.SeekStart)
	} else {
		_, err = io.CopyN(io.Discard, s.file, offset-s.offset)
	}
	if err == nil {
		_, err = io.ReadFull(s.file, buf)
	}
	s.offset = offset + int64(len(buf))
	if err == nil && s.offset == size { // An archive checks its sum only when asked for more.
		if _, err = s.file.Read(make([]byte, 1)); err == io.EOF {
			err = nil
		}
	}
	return err
}

// close ignores an error, since the file was only read. It contains a panic, since it
// may run on a timer's goroutine.
func (s *fsStream) close() {
	contain.Run(func() { _ = s.file.Close() }, func(error) {})
}

// takeStream returns the file's stream that is nearest before the offset, or nil.
func (b *fsBackend) takeStream(name string, modTime time.Time, offset int64) (best *fsStream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, s := range b.streams {
		usable := s.name == name && s.modTime.Equal(modTime) && s.offset <= offset
		if usable && (best == nil || s.offset > best.offset) {
			best = s
		}
	}
	if best != nil {
		best.idle.Stop()
		b.remove(best)
	}
	return best
}

// keepStream keeps a stream for a later read, and returns the one, if any, that must be
// closed to make room.
func (b *fsBackend) keepStream(s *fsStream) (oldest *fsStream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.streams) >= maxStreams {
		oldest = b.streams[0]
		oldest.idle.Stop()
		b.remove(oldest)
	}
	b.streams = append(b.streams, s)
	s.idle = time.AfterFunc(streamIdle, func() {
		b.mu.Lock()
		unused := b.remove(s)
		b.mu.Unlock()
		if unused {
			s.close()
		}
	})
	return oldest
}

func (b *fsBackend) remove(s *fsStream) (found bool) {
	i := slices.Index(b.streams, s)
	if i >= 0 {
		b.streams = slices.Delete(b.streams, i, i+1)
	}
	return i >= 0
}
