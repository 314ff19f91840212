package nfs

import (
	"cmp"
	"context"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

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
	fileRef
	fsys   *FS
	name   string
	flag   int
	isDir  bool
	bucket *bucket
	inode  *inode // nil unless it is open for writing

	// background is the context of the calls that go on between the file's methods.
	background context.Context

	// closed is set when a close begins, and settled is closed when that ends.
	closed  atomic.Bool
	settled chan struct{}
	cleanup runtime.Cleanup

	// detached says that Close has returned, and its work goes on in the background.
	detached bool

	// turn guards offset and ahead, and is held for the whole of an operation that uses them.
	turn   *semaphore.Weighted
	offset int64
	ahead  readAhead

	// writing is held by each write with a weight of 1, and in full by close.
	writing *semaphore.Weighted
	failed  atomic.Pointer[writeFailure]

	mu     sync.Mutex
	direct uncommitted // the WRITEs with no copy that the next sync must cover
}

const accessModes = os.O_RDONLY | os.O_WRONLY | os.O_RDWR

// WithContext returns a File whose methods ctx bounds. It is the same open file as
// f: they share the offset, and closing either closes both. It is cheap enough
// to call for each read.
func (f *File) WithContext(ctx context.Context) *File { return &File{f.file, ctx} }

// Name returns the name that the file was opened by.
func (f *File) Name() string { return f.name }

// do runs one of the file's methods.
func (f *File) do(method string, run func(context.Context) error) error {
	return f.fsys.do(f.ctx, method, f.name, run)
}

// Stat asks the server for the file's attributes.
func (f *File) Stat() (fs.FileInfo, error) {
	var info *fileInfo
	if err := f.do("Stat", func(ctx context.Context) (err error) {
		info, err = f.stat(ctx)
		return err
	}); err != nil {
		return nil, err
	}
	info.name = path.Base(f.name)
	return info, nil
}

func (f *file) stat(ctx context.Context) (*fileInfo, error) {
	if f.closed.Load() {
		return nil, fs.ErrClosed
	}
	return f.fsys.freshen(ctx, f.handle, nil, 0)
}

// Truncate sets the file's size, and leaves its offset alone.
func (f *File) Truncate(size int64) error {
	return f.change("Truncate", func(ctx context.Context) error { return f.truncate(ctx, size) })
}

func (f *file) truncate(ctx context.Context, size int64) error {
	if size < 0 {
		return errNegative
	}
	return f.fsys.setattr(ctx, f.fileRef, change{size: &size})
}

// change runs a method that changes the file's data other than by writing.
func (f *File) change(method string, run func(context.Context) error) error {
	return f.do(method, func(ctx context.Context) error {
		if err := f.beginWrite(ctx); err != nil {
			return err
		}
		defer f.writing.Release(1)
		if err := f.expose(ctx, 0, math.MaxInt64); err != nil {
			return err
		}
		defer f.bucket.touch(&f.fsys.inodes)
		return run(ctx)
	})
}

// Chmod is [Root.Chmod] for the open file.
func (f *File) Chmod(mode fs.FileMode) error { return f.setattr("Chmod", change{mode: &mode}) }

// Chown is [Root.Chown] for the open file.
func (f *File) Chown(uid, gid int) error {
	c, err := ownerChange(uid, gid)
	if err != nil {
		return pathError("chown", f.name, err)
	}
	return f.setattr("Chown", c)
}

// Chtimes is [Root.Chtimes] for the open file.
func (f *File) Chtimes(atime, mtime time.Time) error {
	return f.setattr("Chtimes", change{atime: atime, mtime: mtime})
}

func (f *File) setattr(method string, c change) error {
	return f.do(method, func(ctx context.Context) error {
		if f.closed.Load() {
			return fs.ErrClosed
		}
		return f.fsys.setattr(ctx, fileRef{handle: f.handle}, c)
	})
}

// setattr first makes the mount's writes to the file stable. One that came later would
// undo a new size or time, clear a setuid bit, or be refused under the new owner.
func (fsys *FS) setattr(ctx context.Context, f fileRef, c change) error {
	b := fsys.inodes.bucket(f.handle)
	if err := fsys.inodes.find(b, f.handle).expose(ctx, 0, math.MaxInt64); err != nil {
		return err
	}
	defer b.touch(&fsys.inodes)
	return fsys.proto.setattr(ctx, f, c)
}

// Seek sets the offset of the next Read or Write.
func (f *File) Seek(offset int64, whence int) (int64, error) {
	if err := f.turn.Acquire(f.ctx, 1); err != nil {
		return 0, pathError("seek", f.name, err)
	}
	defer f.turn.Release(1)
	if err := f.seek(f.ctx, offset, whence); err != nil {
		return 0, pathError("seek", f.name, err)
	}
	return f.offset, nil
}

// seek is Seek for a caller whose turn it is.
func (f *file) seek(ctx context.Context, offset int64, whence int) error {
	switch {
	case f.closed.Load():
		return fs.ErrClosed
	case whence == io.SeekCurrent:
		offset += f.offset
	case whence == io.SeekEnd:
		info, err := f.stat(ctx)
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

// Close waits for the writes in progress, does as [File.Sync] does, and frees the
// file's locks. The file is closed even if that fails. If its context ends first, the
// work goes on in the background. A ReadFrom that has more to write fails.
func (f *File) Close() error {
	if f.inode == nil && !f.state.hasLocked() { // It makes no call, and so needs no span.
		return pathError("close", f.name, f.close(f.ctx))
	}
	return f.do("Close", f.close)
}

func (f *file) close(ctx context.Context) error {
	if f.closed.Swap(true) {
		return fs.ErrClosed
	}
	return f.finish(ctx)
}

// finish is the work of closing the file.
func (f *file) finish(ctx context.Context) error {
	f.stopReading()
	err := acquire(ctx, f.writing, math.MaxInt64)
	if err == nil {
		err = f.sync(ctx)
		f.writing.Release(math.MaxInt64)
	}
	if f.state != nil && (err == nil || ctx.Err() == nil) {
		if err != nil && f.inode != nil {
			f.inode.abandon(f, err) // It must not be written again once another may hold the lock.
		}
		err = cmp.Or(err, f.fsys.v4.unlockAll(ctx, f.state))
	}
	if err != nil && ctx.Err() != nil && f.background.Err() == nil && f.fsys.caller.background.spawn(func() {
		f.detached = true
		_ = f.finish(f.background) // Unmount reports it.
	}) {
		return err
	}

	if f.inode != nil {
		if err != nil {
			f.inode.abandon(f, err)
		}
		f.fsys.inodes.release(f.inode)
		f.fsys.mu.Lock()
		delete(f.fsys.writers, f)
		if f.detached && f.fsys.unreported == nil {
			f.fsys.unreported = pathError("close", f.name, err)
		}
		f.fsys.mu.Unlock()
	}
	if f.state != nil {
		f.cleanup.Stop()
		if f.state.hasLocked() {
			f.fsys.v4.forsake(f.state)
		} else {
			f.fsys.v4.release(f.state)
		}
	}
	close(f.settled)
	return err
}
