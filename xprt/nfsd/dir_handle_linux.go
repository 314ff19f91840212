package nfsd

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A Dir's handle is stored data, so this format must stay readable:
//
//	1 byte    its version, which is 1
//	8 bytes   the inode number
//	1 byte    the type of the kernel's handle, or 0 if the file system has none
//	the rest  the kernel's handle, or else the time of the file's birth
//	8 bytes   the start of an HMAC-SHA256, of the root's handle up to here and then this one's
//
// The middle tells a file from a later one with the same number.
const (
	dirHandleVersion = 1
	dirHandleHead    = 10
	dirHandleTag     = 8
	minDirHandle     = dirHandleHead + dirHandleTag

	// atHandleFID asks for a handle that only identifies a file, since Linux 6.5.
	atHandleFID = 0x200
)

func inoOf(h Handle) uint64 { return binary.BigEndian.Uint64([]byte(h[1:9])) }

func kernelHandle(h Handle) unix.FileHandle {
	return unix.NewFileHandle(int32(h[9]), []byte(h[dirHandleHead:len(h)-dirHandleTag]))
}

// A handleMaker makes and checks the handles of one export.
type handleMaker struct {
	kernel bool // name_to_handle_at works, with flags
	flags  int
	mount  uint64
	root   []byte // the root's handle, without its tag
	macs   sync.Pool
}

// init returns the root's handle.
func (m *handleMaker) init(root int, st *unix.Stat_t, key []byte) (h Handle, err error) {
	m.setKey(key)
	m.kernel = true
	for _, m.flags = range []int{0, atHandleFID} {
		if m.root, m.mount, err = m.body(root, "", st); err == nil {
			return m.sign(m.root), nil
		}
	}
	m.kernel = false
	m.root, m.mount, err = m.body(root, "", st)
	return m.sign(m.root), err
}

func (m *handleMaker) setKey(key []byte) {
	m.macs.New = func() any { return hmac.New(sha256.New, key) }
}

// body returns a file's handle without its tag, and the mount that the file is on.
func (m *handleMaker) body(fd int, name string, st *unix.Stat_t) (body []byte, mount uint64, err error) {
	body = binary.BigEndian.AppendUint64(append(make([]byte, 0, MaxHandle+sha256.Size), dirHandleVersion), st.Ino)
	if !m.kernel {
		var stx unix.Statx_t
		err := unix.Statx(fd, name, statFlags, unix.STATX_BTIME|unix.STATX_MNT_ID, &stx)
		return binary.BigEndian.AppendUint64(append(body, 0), uint64(stx.Btime.Sec)*1e9+uint64(stx.Btime.Nsec)), stx.Mnt_id, err
	}
	kernel, id, err := unix.NameToHandleAt(fd, name, m.flags|unix.AT_EMPTY_PATH)
	switch {
	case err != nil:
		return nil, 0, err
	case kernel.Size() > MaxHandle-minDirHandle || uint32(kernel.Type()) > 255:
		return nil, 0, fmt.Errorf("the file system gave a handle of type %d and %d bytes, which NFS has no room for", kernel.Type(), kernel.Size())
	}
	return append(append(body, byte(kernel.Type())), kernel.Bytes()...), uint64(id), nil
}

// make returns the handle of a name in a directory, or of fd itself if the name is empty.
func (m *handleMaker) make(fd int, name string, st *unix.Stat_t) (Handle, error) {
	body, mount, err := m.body(fd, name, st)
	switch {
	case err == unix.EOPNOTSUPP, err == nil && mount != m.mount:
		return "", unix.EACCES // It is on another file system.
	case err != nil:
		return "", err
	}
	return m.sign(body), nil
}

func (m *handleMaker) sign(body []byte) Handle {
	mac := m.macs.Get().(hash.Hash)
	defer m.macs.Put(mac)
	mac.Reset()
	mac.Write(m.root)
	mac.Write(body)
	return Handle(mac.Sum(body)[:len(body)+dirHandleTag])
}

func (m *handleMaker) genuine(h Handle) bool {
	body := append(make([]byte, 0, MaxHandle+sha256.Size), h[:len(h)-dirHandleTag]...)
	return hmac.Equal([]byte(m.sign(body)), []byte(h))
}

// A finder opens the file of a handle, if that is inside the export.
type finder struct {
	dir      *localDir
	byKernel bool // open_by_handle_at works
	wholeFS  bool // It does, and the export is all of its file system, so no file can leave.

	// places has where files were last seen, by inode number, in about 50 MiB at most.
	// With wholeFS it stays empty.
	places    recent[uint64, place]
	searching chan struct{} // holds a token while the tree is searched

	// A rename shares moving until it has been noted. Whoever has it alone knows of them all.
	moving   sync.RWMutex
	dirMoves atomic.Uint64
}

// A place is a name in a directory. The zero value says that the file is gone.
type place struct {
	dir  uint64
	name string
}

func (f *finder) init(d *localDir) {
	f.dir, f.places.limit, f.searching = d, 1<<19, make(chan struct{}, 1)
	if d.handles.kernel && d.handles.flags == 0 && d.self.isRoot {
		fd, err := unix.OpenByHandleAt(d.root, kernelHandle(d.info.Root), pathFlags)
		f.byKernel = err == nil
		f.wholeFS = f.byKernel && isWholeFS(d.root, d.handles.mount)
		closeAll(fd)
	}
}

// isWholeFS reports whether a directory is the top of its mount, and that mount is not
// a bind mount of only a part of its file system.
func isWholeFS(dir int, mount uint64) bool {
	var stx unix.Statx_t
	if unix.Statx(dir, "", statFlags, 0, &stx) != nil || stx.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		return false
	}
	mounts, _ := os.ReadFile("/proc/self/mountinfo") // Without it, the answer is no.
	return regexp.MustCompile(fmt.Sprintf(`(?m)^%d \S+ \S+ / `, mount)).Match(mounts)
}

func (f *finder) note(ino, dir uint64, name string) {
	if !f.wholeFS {
		f.places.put(ino, place{dir, name})
	}
}

func (f *finder) noteGone(ino uint64) { f.note(ino, 0, "") }

func (f *finder) noteMove(st *unix.Stat_t, dir uint64, name string) {
	f.note(st.Ino, dir, name)
	if isDir(st) {
		f.dirMoves.Add(1)
	}
}

// reopen opens a node's file for reading or writing.
func (f *finder) reopen(n *node, flags int) (int, error) {
	if f.byKernel {
		if fd, err := unix.OpenByHandleAt(f.dir.root, kernelHandle(n.handle), flags); err != unix.ESTALE {
			return fd, err
		}
	}
	// This is slower, but works for any user, and for a file that has no name left.
	return unix.Openat(f.dir.proc, strconv.Itoa(n.fd), flags, 0)
}

// find returns an O_PATH descriptor of a handle's file, and its attributes.
func (f *finder) find(ctx context.Context, h Handle, st *unix.Stat_t) (fd int, err error) {
	switch {
	case !f.dir.handles.genuine(h):
		return -1, unix.ESTALE
	case !f.byKernel:
		return f.findByName(ctx, h, st)
	}
	if fd, err = unix.OpenByHandleAt(f.dir.root, kernelHandle(h), pathFlags); err != nil {
		return -1, err
	}
	switch err = unix.Fstat(fd, st); {
	case err != nil:
	case st.Ino != inoOf(h), st.Nlink == 0:
		err = unix.ESTALE
	default:
		err = f.checkInside(ctx, h, fd, st)
	}
	if err != nil {
		closeAll(fd)
		return -1, err
	}
	return fd, nil
}

// checkInside returns ESTALE if an open file has been moved out of the export.
func (f *finder) checkInside(ctx context.Context, h Handle, fd int, st *unix.Stat_t) error {
	if f.wholeFS || h == f.dir.info.Root {
		return nil
	}
	root, rootErr := readlinkat(f.dir.proc, strconv.Itoa(f.dir.root))
	path, err := readlinkat(f.dir.proc, strconv.Itoa(fd))
	const removed = " (deleted)"
	if strings.HasSuffix(path, removed) && f.byKernel {
		// The kernel offers the file's newest name. That saves a search after a link and
		// a remove, which is how many programs put a file in its place.
		if other, openErr := unix.OpenByHandleAt(f.dir.root, kernelHandle(h), pathFlags); openErr == nil {
			path, err = readlinkat(f.dir.proc, strconv.Itoa(other))
			closeAll(other)
		}
	}
	switch {
	case rootErr != nil, err != nil: // The path is too long for the kernel to tell.
	case strings.HasSuffix(path, removed): // That says nothing of where its other names are.
	case path == "/" && !isDir(st): // The kernel has dropped the file's name from its cache.
	case path != "/" && strings.HasPrefix(path, strings.TrimSuffix(root, "/")+"/"):
		return nil
	case isDir(st), st.Nlink == 1:
		return unix.ESTALE
	}
	// The file may have another name, which is inside.
	fd, err = f.findByName(ctx, h, new(unix.Stat_t))
	closeAll(fd)
	return err
}

var errMisplaced = errors.New("the file is not where it was last seen")

// findByName is find by the file's last known place, or else by a search of the tree.
func (f *finder) findByName(ctx context.Context, h Handle, st *unix.Stat_t) (fd int, err error) {
	if fd, err = f.recall(h, st); err != errMisplaced {
		return fd, err
	}
	select {
	case f.searching <- struct{}{}:
		defer func() { <-f.searching }()
	case <-ctx.Done():
		return -1, ctx.Err()
	}
	// A search can miss a file that moves meanwhile, or find one that then moves. Clients'
	// renames are counted, but of a local program's there is only a hint, which a busy
	// tree always gives. So a file is also taken for gone after several misses in a row.
	const maxSearches, maxMisses = 4, 3
	gone, misses, moves := false, 0, uint64(0)
	for searches := 0; ; searches++ {
		f.moving.Lock()
		fd, err = f.recall(h, st)
		if err == errMisplaced && gone && f.dirMoves.Load() == moves {
			f.places.put(inoOf(h), place{})
			err = unix.ESTALE
		}
		moves = f.dirMoves.Load()
		f.moving.Unlock()
		switch {
		case err != errMisplaced:
			return fd, err
		case searches == maxSearches:
			return -1, unix.EAGAIN
		}
		// The kernel stamps files by a clock that lags behind this one.
		s := search{places: &f.places, wanted: inoOf(h), since: time.Now().Unix() - 1}
		if err := s.walk(ctx, f.dir.root, ".", f.dir.rootID.ino); err != nil {
			return -1, err
		}
		if misses++; s.found {
			misses = 0
		}
		gone = !s.found && !s.disturbed || misses >= maxMisses
	}
}

// openBelow opens a path that stays below a directory, on its mount, and has no link.
func openBelow(dir int, path string, flags uint64) (int, error) {
	const resolve = unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV
	return unix.Openat2(dir, path, &unix.OpenHow{Flags: flags | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: resolve})
}

// noWayThere reports whether an error of openBelow is about the path, and not the machine.
func noWayThere(err error) bool {
	return err == unix.ENOENT || err == unix.ENOTDIR || err == unix.ELOOP || err == unix.EXDEV || err == unix.EACCES
}

// recall opens a file at its last known place, or returns errMisplaced.
func (f *finder) recall(h Handle, st *unix.Stat_t) (fd int, err error) {
	const maxDepth = 4096 // Old places can form a loop.
	var names []string
	for ino := inoOf(h); ino != f.dir.rootID.ino; {
		p, known := f.places.get(ino)
		switch {
		case known && p.name == "" && len(names) == 0:
			return -1, unix.ESTALE
		case p.name == "", len(names) == maxDepth:
			return -1, errMisplaced
		}
		names, ino = append(names, p.name), p.dir
	}
	names = append(names, ".")
	slices.Reverse(names)

	fd = f.dir.root
	for part := range slices.Chunk(names, unix.PathMax/(maxName+1)) {
		dir := fd
		fd, err = openBelow(dir, strings.Join(part, "/"), unix.O_PATH)
		if dir != f.dir.root {
			closeAll(dir)
		}
		if noWayThere(err) {
			return -1, errMisplaced
		} else if err != nil {
			return -1, err
		}
	}
	var found Handle
	switch found, *st, err = f.dir.identify(fd, ""); {
	case found == h:
		return fd, nil
	case st.Ino != inoOf(h):
		err = errMisplaced
	case err == nil, err == unix.EACCES:
		err = unix.ESTALE // A later file has its number.
	}
	closeAll(fd)
	return -1, err
}

// A search looks for an inode in a tree, and notes the places on the way to it. Since a
// restart makes clients ask for many, it also notes the others that it passes, as far
// as there is room.
type search struct {
	places *recent[uint64, place]
	wanted uint64
	since  int64 // when it began, in seconds

	found     bool
	disturbed bool // A directory changed after the search began, and before it was left.
}

// walk searches the directory that has a name in parent.
func (s *search) walk(ctx context.Context, parent int, name string, ino uint64) error {
	fd, err := openBelow(parent, name, unix.O_RDONLY|unix.O_DIRECTORY)
	if noWayThere(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer closeAll(fd)
	var dirs []dirent
	err = dirents(fd, new(sync.Mutex), 0, func(e dirent) bool {
		if e.ino == s.wanted {
			s.places.put(e.ino, place{ino, e.name})
			s.found = true
		} else {
			s.places.offer(e.ino, place{ino, e.name})
		}
		if e.format == unix.S_IFDIR || e.format == 0 {
			dirs = append(dirs, e)
		}
		return ctx.Err() == nil
	})
	if noWayThere(err) { // The directory has just been removed.
		err = nil
	}
	for _, dir := range dirs {
		if s.found || err != nil || ctx.Err() != nil {
			break
		}
		if err = s.walk(ctx, fd, dir.name, dir.ino); s.found {
			s.places.put(dir.ino, place{ino, dir.name})
		}
	}
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || int64(st.Ctim.Sec) >= s.since {
		s.disturbed = true
	}
	return cmp.Or(err, ctx.Err())
}
