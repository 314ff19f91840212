package nfsd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A finder opens the file of a handle, if that is inside the export.
type finder struct {
	dir      *localDir
	byKernel bool // open_by_handle_at works
	wholeFS  bool // It does, and the export is all of its file system, so no file can leave.

	// statEntries says that a listing may give other inode numbers than stat does.
	statEntries bool

	// places has where files were last seen, by inode number, in about 50 MiB at most.
	// With wholeFS it stays empty.
	places    recent[uint64, place]
	searching chan struct{} // holds a token while the tree is searched

	// missed has the files that a search did not reach, and when another may be made.
	missed recent[miss, time.Time]

	// A rename shares moving until it has been noted. Whoever has it alone knows of them all.
	moving sync.RWMutex
}

// A miss is a file, and the error of recall that a search did not mend.
type miss struct {
	file  Handle
	cause error
}

// A place is a name in a directory. The zero value says that a client has removed the file.
type place struct {
	dir  uint64
	name string
}

func (f *finder) init(d *localDir, statfs *unix.Statfs_t) {
	f.dir, f.places.limit, f.missed.limit, f.searching = d, 1<<19, 1<<14, make(chan struct{}, 1)
	f.statEntries = statfs.Type == unix.OVERLAYFS_SUPER_MAGIC || statfs.Type == unix.FUSE_SUPER_MAGIC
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

// noteAlive takes back noteGone, for a later file with the same number whose name is not known.
func (f *finder) noteAlive(ino uint64) {
	if p, known := f.places.get(ino); known && p.name == "" {
		f.places.delete(ino)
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

var (
	errMisplaced = errors.New("the file is not where it was last seen")
	errBlocked   = errors.New("a mode or a mount bars the way to where the file was last seen")
)

// findByName is find by the file's last known place, or else by a search of the tree.
func (f *finder) findByName(ctx context.Context, h Handle, st *unix.Stat_t) (fd int, err error) {
	if fd, err = f.recall(h, st); err != errMisplaced && err != errBlocked {
		f.missed.delete(miss{h, errMisplaced})
		f.missed.delete(miss{h, errBlocked})
		return fd, err
	}
	if until, _ := f.missed.get(miss{h, err}); !time.Now().Before(until) {
		fd, err = f.findBySearch(ctx, h, st)
	}
	switch err {
	case errMisplaced:
		err = unix.ESTALE
	case errBlocked: // It may open again, and a client gives up for good on a stale handle.
		err = unix.EACCES
	}
	return fd, err
}

// findBySearch searches until recall finds the file, or until its error can be believed.
//
// A search can miss a file that moves meanwhile, or find one that then moves. A miss is
// certain only if no directory has changed, which in a busy tree never happens, so
// several misses in a row count too.
func (f *finder) findBySearch(ctx context.Context, h Handle, st *unix.Stat_t) (fd int, err error) {
	select {
	case f.searching <- struct{}{}:
		defer func() { <-f.searching }()
	case <-ctx.Done():
		return -1, ctx.Err()
	}
	const maxSearches, maxMisses = 4, 3
	began, gone, misses := time.Now(), false, 0
	for searches := 0; ; searches++ {
		f.moving.Lock()
		fd, err = f.recall(h, st)
		f.moving.Unlock()
		until, _ := f.missed.get(miss{h, err}) // Another call may have searched while this one waited.
		switch {
		case err != errMisplaced && err != errBlocked, began.Before(until):
			return fd, err
		case gone, err == errBlocked && searches > 0:
			// A client that keeps asking can keep the server searching a tenth of the time.
			f.missed.put(miss{h, err}, time.Now().Add(max(trustFor, 9*time.Since(began))))
			return -1, err
		case searches == maxSearches:
			return -1, unix.EAGAIN
		}
		// The kernel stamps files by a clock that lags behind this one.
		s := search{finder: f, wanted: inoOf(h), since: time.Now().Unix() - 1}
		if err := s.walk(ctx, f.dir.root, ".", f.dir.rootID.ino); err != nil {
			return -1, err
		}
		if misses++; s.found {
			misses = 0
		}
		gone = !s.found && !s.disturbed || misses == maxMisses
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

// recall opens a file at its last known place, or returns errMisplaced or errBlocked.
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
		switch {
		case err == unix.EACCES, err == unix.EXDEV:
			return -1, errBlocked
		case noWayThere(err):
			return -1, errMisplaced
		case err != nil:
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
	*finder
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
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || s.dir.foreign(&st) {
		return err
	}
	var dirs []dirent
	err = dirents(fd, new(sync.Mutex), 0, func(e dirent) bool {
		// A listing gives a mount point or a subvolume a number that is not its own.
		sure := (s.statEntries || e.ino == s.wanted) && unix.Fstatat(fd, e.name, &st, statFlags) == nil && !s.dir.foreign(&st)
		if sure {
			e.ino = st.Ino
		}
		switch {
		case e.ino == s.wanted && sure:
			s.places.put(e.ino, place{ino, e.name})
			s.found = true
		case e.ino != s.wanted || !s.found:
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
	if unix.Fstat(fd, &st) != nil || int64(st.Ctim.Sec) >= s.since {
		s.disturbed = true
	}
	return cmp.Or(err, ctx.Err())
}
