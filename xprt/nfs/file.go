package nfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// A File is an open file. It is safe for concurrent use: ReadAt and WriteAt run
// side by side, and the methods that use the file's offset take turns.
//
// Its methods have the shapes of package io, and so take no context. To bound
// them, call them on the result of [File.WithContext].
type File struct {
	*file
	ctx context.Context
}

// A file is what the Files of one Open share.
type file struct {
	fsys   *FS
	name   string
	handle handle
	flag   int
	isDir  bool

	// closed is set when a close begins, and settled is closed when that ends.
	closed  atomic.Bool
	settled chan struct{}

	// turn guards offset, and is held for the whole of an operation that uses it.
	turn   *semaphore.Weighted
	offset int64

	// writing is held by each write with a weight of 1, and in full by close.
	writing *semaphore.Weighted

	// syncing is held throughout a sync, so that none returns before the COMMIT of
	// another, which covers its data.
	syncing *semaphore.Weighted

	mu          sync.Mutex
	uncommitted uncommitted // the WRITEs that the next sync must cover
}

const accessModes = os.O_RDONLY | os.O_WRONLY | os.O_RDWR

// Open opens a file for reading. ctx bounds only the opening.
func (fsys *FS) Open(ctx context.Context, name string) (*File, error) {
	return fsys.OpenFile(ctx, name, os.O_RDONLY, 0)
}

// Create makes or empties a file, and opens it for reading and writing.
func (fsys *FS) Create(ctx context.Context, name string) (*File, error) {
	return fsys.OpenFile(ctx, name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o666)
}

// OpenFile opens a regular file or a directory, with the flags of [os.OpenFile].
// A new file gets perm less [Config.Umask]. ctx bounds only the opening.
//
// NFS cannot append. With [os.O_APPEND] each write asks for the size and writes
// there. The Files of one mount take turns at that, but other clients need a lock.
func (fsys *FS) OpenFile(ctx context.Context, name string, flag int, perm fs.FileMode) (*File, error) {
	f, _, err := fsys.open(ctx, name, flag, perm)
	return f, pathError("open", name, err)
}

// open also returns the attributes that the file had, or nil if it is new.
func (fsys *FS) open(ctx context.Context, name string, flag int, perm fs.FileMode) (*File, *fileInfo, error) {
	const known = accessModes | os.O_APPEND | os.O_CREATE | os.O_EXCL | os.O_SYNC | os.O_TRUNC
	if flag&^known != 0 || flag&accessModes == accessModes {
		return nil, nil, fmt.Errorf("the flags %#x are not those of package os: %w", flag, statusInval)
	}
	p, err := fsys.findOrCreate(ctx, name, flag, perm)
	if err == nil && p.info != nil {
		err = fsys.prepare(ctx, p, flag)
	}
	if err != nil {
		return nil, nil, err
	}
	f := &file{
		fsys: fsys, name: name, handle: p.handle, flag: flag, isDir: p.info != nil && p.info.IsDir(),
		settled: make(chan struct{}), turn: semaphore.NewWeighted(1), writing: semaphore.NewWeighted(math.MaxInt64), syncing: semaphore.NewWeighted(1),
	}
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	if fsys.closed {
		return nil, nil, fs.ErrClosed
	}
	if flag&accessModes != os.O_RDONLY {
		fsys.writers[f] = struct{}{}
	}
	return &File{f, context.Background()}, p.info, nil
}

// findOrCreate returns a place with no info if it has made the file. It never asks
// the server to create a name that exists, since servers differ on what that does.
func (fsys *FS) findOrCreate(ctx context.Context, name string, flag int, perm fs.FileMode) (place, error) {
	const maxRaces = 8
	create := flag&os.O_CREATE != 0
	exclusive := create && flag&os.O_EXCL != 0
	for races := 0; ; races++ {
		p, err := fsys.resolve(ctx, name, !exclusive)
		switch {
		case err == nil && exclusive:
			return p, statusExist
		case !create || !p.missing:
			return p, err
		case p.slash:
			return p, statusIsDir
		}
		p.handle, err = fsys.proto.create(ctx, p.dir, p.name, perm&^fsys.umask, exclusive)
		if exclusive || !errors.Is(err, statusExist) || races == maxRaces {
			return p, err
		}
	}
}

// prepare checks that a file that exists may be opened so, and empties it if asked.
func (fsys *FS) prepare(ctx context.Context, p place, flag int) error {
	const readableByAll = 0o444
	var want uint32
	if flag&accessModes != os.O_WRONLY && p.info.mode&readableByAll != readableByAll {
		want |= accessRead
	}
	if flag&accessModes != os.O_RDONLY || flag&os.O_TRUNC != 0 {
		want |= accessModify
	}
	switch {
	case p.info.IsDir() && (want&accessModify != 0 || flag&os.O_CREATE != 0):
		return statusIsDir
	case !p.info.IsDir() && !p.info.mode.IsRegular():
		return fmt.Errorf("is not a regular file: %w", statusInval)
	}
	// NFS checks each READ and WRITE. Asking now only brings the error forward, to
	// where a caller expects it.
	if want != 0 {
		switch granted, err := fsys.proto.access(ctx, p.handle, want); {
		case errors.Is(err, statusNotSupp):
		case err != nil:
			return err
		case granted&want != want:
			return statusAccess
		}
	}
	if flag&os.O_TRUNC != 0 {
		return fsys.proto.setattr(ctx, p.handle, change{size: new(int64)})
	}
	return nil
}

// WithContext returns a File whose methods ctx bounds. It is the same open file as
// f: they share the offset, and closing either closes both. It is cheap enough
// to call for each read.
func (f *File) WithContext(ctx context.Context) *File { return &File{f.file, ctx} }

// Name returns the name that the file was opened by.
func (f *File) Name() string { return f.name }

// Stat asks the server for the file's attributes.
func (f *File) Stat() (fs.FileInfo, error) {
	info, err := f.stat()
	if err != nil {
		return nil, pathError("stat", f.name, err)
	}
	info.name = path.Base(f.name)
	return info, nil
}

func (f *File) stat() (*fileInfo, error) {
	if f.closed.Load() {
		return nil, fs.ErrClosed
	}
	return f.fsys.proto.getattr(f.ctx, f.handle)
}

// Truncate sets the file's size, and leaves its offset alone.
func (f *File) Truncate(size int64) error {
	if size < 0 {
		return pathError("truncate", f.name, errNegative)
	}
	if err := f.beginWrite(); err != nil {
		return pathError("truncate", f.name, err)
	}
	defer f.writing.Release(1)
	return pathError("truncate", f.name, f.fsys.proto.setattr(f.ctx, f.handle, change{size: &size}))
}

// Seek sets the offset of the next Read or Write.
func (f *File) Seek(offset int64, whence int) (int64, error) {
	if err := f.turn.Acquire(f.ctx, 1); err != nil {
		return 0, pathError("seek", f.name, err)
	}
	defer f.turn.Release(1)
	if err := f.seek(offset, whence); err != nil {
		return 0, pathError("seek", f.name, err)
	}
	return f.offset, nil
}

// seek is Seek for a caller whose turn it is.
func (f *File) seek(offset int64, whence int) error {
	switch {
	case f.closed.Load():
		return fs.ErrClosed
	case whence == io.SeekCurrent:
		offset += f.offset
	case whence == io.SeekEnd:
		info, err := f.stat()
		if err != nil {
			return err
		}
		offset += info.size
	case whence != io.SeekStart:
		return statusInval
	}
	if offset < 0 { // A sum that overflows is negative too.
		return errNegative
	}
	f.offset = offset
	return nil
}

// Close waits for the writes in progress, and then does as [File.Sync] does. The
// file is closed even if that fails. A ReadFrom that has more to write fails.
func (f *File) Close() error {
	first, err := f.close(f.ctx)
	if !first {
		err = fs.ErrClosed
	}
	return pathError("close", f.name, err)
}

// close reports whether it was this call that closed the file. A later call still
// waits for the first, so that Unmount does not cut that short.
func (f *file) close(ctx context.Context) (first bool, err error) {
	if f.closed.Swap(true) {
		select {
		case <-f.settled:
		case <-ctx.Done():
		}
		return false, nil
	}
	defer close(f.settled)
	if f.flag&accessModes == os.O_RDONLY {
		return true, nil
	}
	defer func() {
		f.fsys.mu.Lock()
		defer f.fsys.mu.Unlock()
		delete(f.fsys.writers, f)
	}()
	// Trying first lets a file with nothing to commit close under a context that has ended.
	if !f.writing.TryAcquire(math.MaxInt64) {
		if err := f.writing.Acquire(ctx, math.MaxInt64); err != nil {
			return true, err
		}
	}
	defer f.writing.Release(math.MaxInt64)
	return true, f.sync(ctx)
}
