package nfsd

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// A localDir is the backend in a Dir. This file has its operations, each of which is
// a system call relative to an open file. None takes a path of more than one name or
// follows a symbolic link, so no race can lead one outside the export.
type localDir struct {
	info     Info
	root     int // a descriptor of the export
	rootID   fileID
	proc     int // a descriptor of /proc/self/fd
	volatile bool
	noexec   bool     // The file system is mounted so.
	lock     *os.File // of the state directory
	losses   atomic.Uint64

	self    identity
	handles handleMaker
	nodes   nodeTable
	finder  finder
}

type fileID struct{ dev, ino uint64 }

func idOf(st *unix.Stat_t) fileID { return fileID{uint64(st.Dev), st.Ino} }

const (
	pathFlags = unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC
	statFlags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_EMPTY_PATH
)

func openDir(path, stateDir string) (_ *Dir, err error) {
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return nil, err
	}
	if path, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	d := &localDir{root: -1, proc: -1}
	defer func() {
		if err != nil {
			_ = d.lock.Close() // It may be nil, and was not written.
			d.closeRoot()
		}
	}()
	if d.root, err = unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
		return nil, err
	}
	if d.proc, err = unix.Open("/proc/self/fd", pathFlags, 0); err != nil {
		return nil, fmt.Errorf("/proc must be mounted: %w", err)
	}
	if err := unix.Faccessat2(d.root, "", unix.X_OK, unix.AT_EMPTY_PATH|unix.AT_EACCESS); err != nil {
		return nil, fmt.Errorf("faccessat2, which needs Linux 5.8 or later: %w", err)
	}
	var st unix.Stat_t
	var statfs unix.Statfs_t
	if err := errors.Join(unix.Fstat(d.root, &st), unix.Fstatfs(d.root, &statfs), d.self.init(), d.nodes.init(d)); err != nil {
		return nil, err
	}
	d.rootID, d.volatile = idOf(&st), statfs.Type == unix.TMPFS_MAGIC
	key, err := d.openState(stateDir, path)
	if err != nil {
		return nil, fmt.Errorf("the state directory: %w", err)
	}
	if d.info.Root, err = d.handles.init(d.root, &st, key); err != nil {
		return nil, err
	}
	d.finder.init(d, &statfs)
	d.info.ReadOnly, d.noexec = statfs.Flags&unix.ST_RDONLY != 0, statfs.Flags&unix.ST_NOEXEC != 0
	d.info.ChecksCallers, d.info.NeverBlocks = true, d.volatile && d.finder.byKernel
	return &Dir{Backend: d, closer: d}, nil
}

// keyFile is the format of the file that has the key of the handles, in JSON.
type keyFile struct {
	Version int    `json:"version"`
	Key     []byte `json:"key"`
}

// openState makes and locks an export's state directory below top, and returns its key.
func (d *localDir) openState(top, export string) (key []byte, err error) {
	if top == "" {
		base := os.Getenv("XDG_STATE_HOME")
		if !filepath.IsAbs(base) {
			home, err := os.UserHomeDir()
			if err != nil {
				return nil, fmt.Errorf("name one, since %w", err)
			}
			base = filepath.Join(home, ".local", "state")
		}
		top = filepath.Join(base, "xprtrdma", "nfsd")
	}
	sum := sha256.Sum256([]byte(export))
	dir, err := filepath.Abs(filepath.Join(top, fmt.Sprintf("%x", sum[:8])))
	if err != nil {
		return nil, err
	}
	if d.exposes(dir) {
		return nil, fmt.Errorf("%s is inside the export, where clients could replace it; name one outside (DirConfig.StateDir, or --state)", top)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	d.info.StateDir = dir
	if d.lock, err = os.OpenFile(dir, unix.O_DIRECTORY|unix.O_NOFOLLOW, 0); err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if unix.Fstat(int(d.lock.Fd()), &st) != nil || st.Uid != d.self.uid || st.Mode&0o022 != 0 {
		return nil, fmt.Errorf("%s must belong to user %d, and no other may write to it", dir, d.self.uid)
	}
	if unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) == unix.EWOULDBLOCK {
		return nil, fmt.Errorf("another server of this directory is using %s; stop it, or name another", top)
	}

	root, err := os.OpenRoot("/proc/self/fd/" + strconv.Itoa(int(d.lock.Fd()))) // the one that was checked
	if err != nil {
		return nil, err
	}
	defer root.Close()
	const name = "key.json"
	stored := keyFile{Version: 1, Key: make([]byte, sha256.Size)}
	data, err := root.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) {
		rand.Read(stored.Key)
		if data, err = json.Marshal(stored); err == nil {
			err = errors.Join(replaceFile(root, name, append(data, '\n')), syncAndClose(os.Open(top)))
		}
	}
	if err != nil {
		return nil, err
	}
	stored = keyFile{}
	if json.Unmarshal(data, &stored) != nil || stored.Version != 1 || len(stored.Key) != sha256.Size {
		return nil, fmt.Errorf("%s is damaged, or from a later release; remove it, and clients will have to mount again", filepath.Join(dir, name))
	}
	return stored.Key, nil
}

// exposes reports whether a client could rename or replace a name on the way to an
// absolute path, which need not exist yet. It cannot do that to a mount point.
func (d *localDir) exposes(path string) bool {
	for ; path != "/"; path = filepath.Dir(path) {
		if target, err := filepath.EvalSymlinks(path); err == nil && target != path && d.exposes(target) {
			return true
		}
		var stx unix.Statx_t
		if unix.Statx(unix.AT_FDCWD, path, statFlags, 0, &stx) == nil && stx.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
			continue
		}
		// The export is met by its number, since a bind mount can give it another path.
		var st unix.Stat_t
		if unix.Stat(filepath.Dir(path), &st) == nil && idOf(&st) == d.rootID {
			return true
		}
	}
	return false
}

func (d *localDir) Close() error {
	if !d.nodes.close() {
		return nil
	}
	return d.lock.Close()
}

func (d *localDir) closeRoot() { closeAll(d.root, d.proc) }

// closeAll closes those that are open. Whatever was written to one has been synced.
func closeAll(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

func (d *localDir) Info() Info { return d.info }

func (d *localDir) Losses() uint64 { return d.losses.Load() }

// typeOf returns the type of file in st_mode, or in d_type shifted likewise.
func typeOf(mode uint32) fs.FileMode {
	for fileType, format := range formats {
		if format == mode&unix.S_IFMT {
			return proto.ModeOfType(uint32(fileType))
		}
	}
	return fs.ModeIrregular
}

var formats = [...]uint32{
	proto.TypeRegular: unix.S_IFREG,
	proto.TypeDir:     unix.S_IFDIR,
	proto.TypeBlock:   unix.S_IFBLK,
	proto.TypeChar:    unix.S_IFCHR,
	proto.TypeSymlink: unix.S_IFLNK,
	proto.TypeSocket:  unix.S_IFSOCK,
	proto.TypeFIFO:    unix.S_IFIFO,
}

func isDir(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFDIR }

func attrOf(st *unix.Stat_t) Attr {
	return Attr{
		Mode:       typeOf(st.Mode) | proto.ModeOfPerm(st.Mode),
		Size:       st.Size,
		UID:        st.Uid,
		GID:        st.Gid,
		ModTime:    time.Unix(st.Mtim.Unix()),
		ChangeTime: time.Unix(st.Ctim.Unix()),
		AccessTime: time.Unix(st.Atim.Unix()),
		FileID:     st.Ino,
		Links:      uint32(st.Nlink),
		Holes:      st.Size - 512*st.Blocks,
		Major:      unix.Major(uint64(st.Rdev)),
		Minor:      unix.Minor(uint64(st.Rdev)),
	}
}

// restat returns an open file's attributes as they are now.
func (f *openNode) restat() (Attr, error) {
	err := unix.Fstat(f.fd, &f.st)
	return attrOf(&f.st), err
}

func (d *localDir) Getattr(ctx context.Context, _ *Caller, file Handle) (Attr, error) {
	f, err := d.open(ctx, file)
	if err != nil {
		return Attr{}, err
	}
	defer f.release()
	return attrOf(&f.st), nil
}

func (d *localDir) Access(ctx context.Context, c *Caller, file Handle) (fs.FileMode, Attr, error) {
	f, err := d.open(ctx, file)
	if err != nil {
		return 0, Attr{}, err
	}
	defer f.release()
	may, err := d.may(&f, c, mayRead|mayWrite|mayExec)
	attr := attrOf(&f.st)
	if d.noexec && may&mayRead != 0 && attr.Mode.IsRegular() {
		may |= c.may(&attr) & mayExec // The kernel has answered for this machine, not for the client's.
	}
	return may, attr, err
}

func (d *localDir) Space(ctx context.Context, _ *Caller) (Space, error) {
	f, err := d.open(ctx, d.info.Root)
	if err != nil {
		return Space{}, err
	}
	defer f.release()
	var st unix.Statfs_t
	err = unix.Fstatfs(f.fd, &st)
	block := uint64(st.Frsize)
	return Space{Total: st.Blocks * block, Free: st.Bfree * block, Available: st.Bavail * block, Files: st.Files, FreeFiles: st.Ffree}, err
}

func (d *localDir) Readlink(ctx context.Context, _ *Caller, link Handle) (string, error) {
	f, err := d.open(ctx, link)
	if err != nil {
		return "", err
	}
	defer f.release()
	if typeOf(f.st.Mode) != fs.ModeSymlink {
		return "", unix.EINVAL
	}
	return readlinkat(f.fd, "")
}

func readlinkat(dir int, name string) (string, error) {
	var buf [proto.MaxPath]byte
	n, err := unix.Readlinkat(dir, name, buf[:])
	if err != nil {
		return "", err
	}
	return string(buf[:n]), nil
}

// openAsDir is open for a directory in which the caller needs those permissions.
func (d *localDir) openAsDir(ctx context.Context, c *Caller, dir Handle, want fs.FileMode) (openNode, error) {
	f, err := d.open(ctx, dir)
	if err != nil {
		return f, err
	}
	may := want
	if !isDir(&f.st) {
		err = unix.ENOTDIR
	} else if want != 0 {
		may, err = d.may(&f, c, want)
	}
	if err == nil && may != want {
		err = unix.EACCES
	}
	if err != nil {
		f.release()
	}
	return f, err
}

func (d *localDir) Lookup(ctx context.Context, c *Caller, dir Handle, name string) (Handle, Attr, error) {
	parent, err := d.openAsDir(ctx, c, dir, mayExec)
	if err != nil {
		return "", Attr{}, err
	}
	defer parent.release()
	if name == ".." {
		return d.lookupParent(ctx, &parent)
	}
	var st unix.Stat_t
	if err := unix.Fstatat(parent.fd, name, &st, statFlags); err != nil {
		return "", Attr{}, err
	}
	if h := d.nodes.handleOf(idOf(&st)); h != "" {
		d.finder.note(st.Ino, parent.ino, name)
		return h, attrOf(&st), nil
	}
	fd, err := unix.Openat(parent.fd, name, pathFlags, 0)
	if err != nil {
		return "", Attr{}, err
	}
	child, err := d.adopt(&parent, name, fd, false)
	if err != nil {
		return "", Attr{}, err
	}
	defer child.release()
	return child.handle, attrOf(&child.st), nil
}

// lookupParent is the one way up, so it always checks that it has stayed inside.
func (d *localDir) lookupParent(ctx context.Context, dir *openNode) (Handle, Attr, error) {
	if dir.handle == d.info.Root {
		return dir.handle, attrOf(&dir.st), nil
	}
	fd, err := unix.Openat(dir.fd, "..", pathFlags, 0)
	if err != nil {
		return "", Attr{}, err
	}
	defer closeAll(fd)
	h, st, err := d.identify(fd, "")
	if err == nil {
		d.finder.noteAlive(st.Ino)
		err = d.finder.checkInside(ctx, h, fd, &st)
	}
	if err != nil {
		return "", Attr{}, err
	}
	return h, attrOf(&st), nil
}

// foreign reports whether a file is a directory of another file system, or of a btrfs
// subvolume, which has inode numbers of its own without being a mount.
func (d *localDir) foreign(st *unix.Stat_t) bool { return isDir(st) && idOf(st).dev != d.rootID.dev }

// identify returns the handle of a name in a directory, or of fd itself if the name is empty.
func (d *localDir) identify(fd int, name string) (h Handle, st unix.Stat_t, err error) {
	if err := unix.Fstatat(fd, name, &st, statFlags); err != nil {
		return "", st, err
	}
	switch {
	case idOf(&st) == d.rootID && name == "":
		return d.info.Root, st, nil
	case d.foreign(&st):
		return "", st, unix.EACCES
	}
	h, err = d.handles.make(fd, name, &st)
	return h, st, err
}

var direntBuffers = sync.Pool{New: func() any { return new([16 << 10]byte) }}

// A dirent is an entry as the kernel lists it. next is the offset of the one after.
type dirent struct {
	name      string
	ino, next uint64
	format    uint32 // as in st_mode; 0 if the file system does not say
}

// dirents calls yield with a directory's entries from an offset on, without "." and
// "..". seeking guards the offset of fd.
func dirents(fd int, seeking *sync.Mutex, offset uint64, yield func(dirent) bool) error {
	buf := direntBuffers.Get().(*[16 << 10]byte)
	defer direntBuffers.Put(buf)
	for {
		n := 0
		seeking.Lock()
		_, err := unix.Seek(fd, int64(offset), unix.SEEK_SET)
		if err == nil {
			n, err = unix.Getdents(fd, buf[:])
		}
		seeking.Unlock()
		if err != nil || n == 0 {
			return err
		}
		// Each is a linux_dirent64: the inode, the offset, the length, the type and the name.
		for rest := buf[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[16:]):] {
			name, _, _ := bytes.Cut(rest[19:], []byte{0})
			offset = binary.NativeEndian.Uint64(rest[8:])
			e := dirent{name: string(name), ino: binary.NativeEndian.Uint64(rest), next: offset, format: uint32(rest[18]) << 12}
			if !isDots(e.name) && !yield(e) {
				return nil
			}
		}
	}
}

func (d *localDir) ReadDir(ctx context.Context, c *Caller, dir Handle, cookie uint64, full bool, yield func(Entry) bool) error {
	f, err := d.openAsDir(ctx, c, dir, mayRead)
	if err != nil {
		return err
	}
	defer f.release()
	if may, _ := d.may(&f, c, mayExec); may == 0 {
		full = false
	}
	fd, err := f.reopen(&f.reader, unix.O_RDONLY)
	if err != nil {
		return err
	}
	return dirents(fd, &f.seeking, cookie, func(e dirent) bool {
		entry := Entry{Name: e.name, Cookie: e.next, Attr: Attr{Mode: typeOf(e.format), FileID: e.ino}}
		if !full && e.format != 0 {
			return yield(entry)
		}
		switch h, st, err := d.identify(fd, e.name); {
		case err == unix.ENOENT:
			return true
		case err == nil && full:
			d.finder.note(st.Ino, f.ino, e.name)
			entry.Handle, entry.Attr = h, attrOf(&st)
		case err == nil:
			entry.Attr.Mode = typeOf(st.Mode)
		}
		return yield(entry)
	})
}

// mayUse checks that the caller owns a regular file, or has one of the permissions.
func (d *localDir) mayUse(f *openNode, c *Caller, either ...fs.FileMode) error {
	if err := notRegular(typeOf(f.st.Mode)); err != nil || d.self.actingUID(c) == f.st.Uid {
		return err
	}
	for _, want := range either {
		if may, err := d.may(f, c, want); may != 0 || err != nil {
			return err
		}
	}
	return unix.EACCES
}

func (d *localDir) Read(ctx context.Context, c *Caller, file Handle, offset int64, buf []byte) (ReadResult, error) {
	f, err := d.open(ctx, file)
	if err != nil {
		return ReadResult{}, err
	}
	defer f.release()
	// To run a program, a client has to read it.
	if err := d.mayUse(&f, c, mayRead, mayExec); err != nil {
		return ReadResult{}, err
	}
	fd, err := f.reopen(&f.reader, unix.O_RDONLY)
	if err != nil {
		return ReadResult{}, err
	}
	buf = buf[:min(int64(len(buf)), max(f.st.Size-offset, 0))]
	for done := 0; done < len(buf); {
		switch n, err := unix.Pread(fd, buf[done:], offset+int64(done)); {
		case err == unix.EINTR:
		case err != nil:
			return ReadResult{}, err
		case n == 0: // The file has just been cut.
			attr, err := f.restat()
			return ReadResult{Data: buf[:done], Attr: attr}, err
		default:
			done += n
		}
	}
	return ReadResult{Data: buf, Attr: attrOf(&f.st)}, nil
}

// writer returns a descriptor through which the caller may write a file.
func (d *localDir) writer(f *openNode, c *Caller) (fd int, err error) {
	if err := d.mayUse(f, c, mayWrite); err != nil {
		return -1, err
	}
	return f.reopen(&f.writer, unix.O_WRONLY)
}

func (d *localDir) Write(ctx context.Context, c *Caller, file Handle, offset int64, data []byte) (Attr, error) {
	f, err := d.open(ctx, file)
	if err != nil {
		return Attr{}, err
	}
	defer f.release()
	fd, err := d.writer(&f, c)
	if err != nil {
		return Attr{}, err
	}
	// Root's write would ignore quotas, and leave a setuid file setuid.
	err = d.self.asUser(c, func() error {
		for len(data) > 0 {
			switch n, err := unix.Pwrite(fd, data, offset); {
			case err == unix.EINTR:
			case err != nil:
				return err
			case n == 0:
				return unix.ENOSPC
			default:
				data, offset = data[n:], offset+int64(n)
			}
		}
		return nil
	})
	f.dirty.Store(!d.volatile)
	if err != nil {
		return Attr{}, err
	}
	return f.restat()
}

func (d *localDir) Sync(ctx context.Context, _ *Caller, file Handle) error {
	f, err := d.open(ctx, file)
	if err != nil {
		return err
	}
	defer f.release()
	if err := notRegular(typeOf(f.st.Mode)); err != nil {
		return err
	}
	return f.sync()
}

func (d *localDir) Setattr(ctx context.Context, c *Caller, file Handle, change Change) (Attr, error) {
	f, err := d.open(ctx, file)
	if err != nil {
		return Attr{}, err
	}
	defer f.release()
	writer := -1
	if change.Size != nil {
		if writer, err = d.writer(&f, c); err != nil {
			return Attr{}, err
		}
	}
	f.mu.Lock()
	err = d.self.as(c, func() error { return d.change(&f, writer, change) })
	f.grant = grant{}
	f.mu.Unlock()
	if err == nil {
		err = f.sync()
	}
	if err != nil {
		return Attr{}, err
	}
	return f.restat()
}

// change sets attributes in an order in which none undoes another.
func (d *localDir) change(f *openNode, writer int, change Change) error {
	if change.UID != nil || change.GID != nil {
		uid, gid := -1, -1
		if change.UID != nil {
			uid = int(*change.UID)
		}
		if change.GID != nil {
			gid = int(*change.GID)
		}
		if err := unix.Fchownat(f.fd, "", uid, gid, unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	if change.Size != nil {
		if err := unix.Ftruncate(writer, *change.Size); err != nil {
			return err
		}
	}
	if change.Mode != nil && typeOf(f.st.Mode) != fs.ModeSymlink { // Linux's links have no mode.
		if err := f.chmod(proto.PermOfMode(*change.Mode)); err != nil {
			return err
		}
	}
	// Truncating has set the time, which one who is not the owner could not do again.
	if change.AccessTime == nil && (change.ModTime == nil || change.Touch && change.Size != nil) {
		return nil
	}
	times := make([]unix.Timespec, 2)
	for i, t := range []*time.Time{change.AccessTime, change.ModTime} {
		var err error
		switch {
		case t == nil:
			times[i].Nsec = unix.UTIME_OMIT
		case change.Touch:
			times[i].Nsec = unix.UTIME_NOW
		default:
			if times[i], err = unix.TimeToTimespec(*t); err != nil {
				return unix.EINVAL
			}
		}
	}
	err := unix.UtimesNanoAt(d.proc, strconv.Itoa(f.fd), times, 0)
	if err == unix.EPERM && change.Touch && change.ModTime != nil {
		// Linux's client asks for this in place of a truncation that changes nothing. One
		// who may write a file, but does not own it, can set only both times together.
		times[0] = times[1]
		err = unix.UtimesNanoAt(d.proc, strconv.Itoa(f.fd), times, 0)
	}
	return err
}

func (d *localDir) Create(ctx context.Context, c *Caller, dir Handle, name string, file NewFile) (Handle, Attr, error) {
	parent, err := d.openAsDir(ctx, c, dir, 0)
	if err != nil {
		return "", Attr{}, err
	}
	defer parent.release()
	fd, spare, perm := -1, -1, proto.PermOfMode(file.Mode)
	if !file.Mode.IsRegular() {
		// Such a file is opened only once it has been made, when it is too late to ask the
		// client to try again. So a descriptor is set aside for that.
		if spare, err = unix.FcntlInt(uintptr(parent.fd), unix.F_DUPFD_CLOEXEC, 0); err != nil {
			return "", Attr{}, err
		}
	}
	err = d.self.as(c, func() (err error) {
		switch file.Mode.Type() {
		case 0:
			fd, err = unix.Openat(parent.fd, name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, perm)
			return err
		case fs.ModeDir:
			return unix.Mkdirat(parent.fd, name, perm)
		case fs.ModeSymlink:
			return unix.Symlinkat(file.Target, parent.fd, name)
		}
		if file.Major >= 1<<12 || file.Minor >= 1<<20 { // The kernel would cut them.
			return unix.EINVAL
		}
		return unix.Mknodat(parent.fd, name, formats[proto.TypeOfMode(file.Mode)]|perm, int(unix.Mkdev(file.Major, file.Minor)))
	})
	closeAll(spare)
	if err != nil {
		return "", Attr{}, err
	}
	h, attr, err := d.finishCreate(&parent, c, name, fd, file)
	if isPassing(err) { // Another try would fail on this file.
		err = fmt.Errorf("%w after a file was made: %w", unix.EIO, err)
	}
	return h, attr, err
}

// finishCreate makes a node of a file that has just been made, and makes it stable. It takes
// over fd, which only a regular file has.
func (d *localDir) finishCreate(parent *openNode, c *Caller, name string, fd int, file NewFile) (_ Handle, _ Attr, err error) {
	regular := file.Mode.IsRegular()
	if !regular {
		if fd, err = unix.Openat(parent.fd, name, pathFlags, 0); err != nil {
			return "", Attr{}, err
		}
	}
	f, err := d.adopt(parent, name, fd, regular)
	if err != nil {
		return "", Attr{}, err
	}
	defer f.release()
	if typeOf(f.st.Mode) != file.Mode.Type() {
		return "", Attr{}, unix.EEXIST // Another file has taken the name already.
	}
	if err := d.undoUmask(parent, &f, c, proto.PermOfMode(file.Mode)); err != nil {
		return "", Attr{}, err
	}
	if regular || isDir(&f.st) {
		err = f.sync()
	}
	return f.handle, attrOf(&f.st), errors.Join(err, parent.sync())
}

// undoUmask gives a new file the permissions that the process's umask took away, since
// the client has applied its own. It leaves those that a default ACL took away.
func (d *localDir) undoUmask(parent, f *openNode, c *Caller, perm uint32) error {
	want := f.st.Mode&0o7777 | perm&0o777
	if want == f.st.Mode&0o7777 {
		return nil
	}
	if _, err := unix.Getxattr("/proc/self/fd/"+strconv.Itoa(parent.fd), "system.posix_acl_default", nil); err == nil {
		return nil
	}
	err := d.self.as(c, func() error { return f.chmod(want) })
	// The kernel drops a directory's inherited setgid bit if its owner is not in the group.
	if err == nil && isDir(&f.st) && want&unix.S_ISGID != 0 && f.st.Gid == parent.st.Gid {
		err = f.chmod(want)
	}
	if err != nil && err != unix.EPERM { // Some file systems have no modes.
		return err
	}
	_, err = f.restat()
	return err
}

func (d *localDir) Link(ctx context.Context, c *Caller, file, dir Handle, name string) error {
	parent, err := d.openAsDir(ctx, c, dir, 0)
	if err != nil {
		return err
	}
	defer parent.release()
	f, err := d.open(ctx, file)
	if err != nil {
		return err
	}
	defer f.release()
	if isDir(&f.st) {
		return unix.EISDIR
	}
	err = d.self.as(c, func() error {
		return unix.Linkat(d.proc, strconv.Itoa(f.fd), parent.fd, name, unix.AT_SYMLINK_FOLLOW)
	})
	if err != nil {
		return err
	}
	d.finder.note(f.ino, parent.ino, name) // The old name is often removed next.
	return parent.sync()
}

// unlinking runs f, which may take a file's last name away, and notes if it has. The file
// is open meanwhile, so that no new one can get its number and be taken for it.
func (d *localDir) unlinking(dir int, name string, f func() error) error {
	fd, err := unix.Openat(dir, name, pathFlags, 0)
	if err != nil {
		return f()
	}
	defer closeAll(fd)
	var st unix.Stat_t
	if err = f(); err == nil && unix.Fstat(fd, &st) == nil && st.Nlink == 0 {
		d.nodes.forget(st.Ino) // That frees its space at once.
		d.finder.noteGone(st.Ino)
	}
	return err
}

func (d *localDir) Remove(ctx context.Context, c *Caller, dir Handle, name string, isDir bool) error {
	parent, err := d.openAsDir(ctx, c, dir, 0)
	if err != nil {
		return err
	}
	defer parent.release()
	flags := 0
	if isDir {
		flags = unix.AT_REMOVEDIR
	}
	err = d.unlinking(parent.fd, name, func() error {
		return d.self.as(c, func() error { return unix.Unlinkat(parent.fd, name, flags) })
	})
	if err != nil {
		return err
	}
	return parent.sync()
}

func (d *localDir) Rename(ctx context.Context, c *Caller, fromDir Handle, from string, toDir Handle, to string) error {
	source, err := d.openAsDir(ctx, c, fromDir, 0)
	if err != nil {
		return err
	}
	defer source.release()
	target, err := d.openAsDir(ctx, c, toDir, 0)
	if err != nil {
		return err
	}
	defer target.release()
	rename := func() error {
		var moved unix.Stat_t
		if err := unix.Fstatat(source.fd, from, &moved, statFlags); err != nil {
			return err
		}
		d.finder.moving.RLock()
		defer d.finder.moving.RUnlock()
		err := unix.Renameat(source.fd, from, target.fd, to)
		if err == nil {
			d.finder.note(moved.Ino, target.ino, to)
		}
		return err
	}
	if err := d.unlinking(target.fd, to, func() error { return d.self.as(c, rename) }); err != nil {
		return err
	}
	if source.node != target.node {
		err = source.sync()
	}
	return errors.Join(err, target.sync())
}

func (d *localDir) Hold(file Handle) (release func()) {
	// The server has just looked at the file, so there will be no search to cancel.
	f, err := d.open(context.Background(), file)
	if err != nil {
		return nil
	}
	return d.nodes.hold(f.node)
}
