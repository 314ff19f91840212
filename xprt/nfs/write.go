package nfs

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"math"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sync/semaphore"
)

// maxRewrites bounds how often the same data is written to a server that keeps losing it.
const maxRewrites = 3

// uncommitted describes a set of WRITEs that the server has not made stable. They
// are safe once a COMMIT returns the verifier that each of them did (RFC 1813,
// section 3.3.7).
type uncommitted struct {
	some     bool
	verifier uint64
	lost     bool // the verifier has changed among them, so no COMMIT can cover all
}

func (u *uncommitted) add(other uncommitted) {
	u.lost = u.lost || other.lost || u.some && other.some && u.verifier != other.verifier
	if other.some {
		u.some, u.verifier = true, other.verifier
	}
}

// commit makes the WRITEs stable, and reports whether it came too late for any.
// It makes no call unless one is needed: some servers have no COMMIT.
func (f *file) commit(ctx context.Context, u uncommitted) (lost bool, err error) {
	if !u.some {
		return u.lost, nil
	}
	verifier, err := f.fsys.proto.commit(ctx, f.handle)
	if err != nil {
		return u.lost, fmt.Errorf("COMMIT: %w", err)
	}
	return u.lost || verifier != u.verifier, nil
}

// leave hands WRITEs over to the next sync.
func (f *file) leave(u uncommitted) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.uncommitted.add(u)
}

// Sync returns nil once all that has been written through this file is stable. If
// the server may have lost some, the error matches [ErrDataLost], and so does that
// of every later Sync and of Close.
func (f *File) Sync() error {
	if f.closed.Load() {
		return pathError("sync", f.name, fs.ErrClosed)
	}
	return pathError("sync", f.name, f.sync(f.ctx))
}

func (f *file) sync(ctx context.Context) error {
	if !f.syncing.TryAcquire(1) {
		if err := f.syncing.Acquire(ctx, 1); err != nil {
			return err
		}
	}
	defer f.syncing.Release(1)
	f.mu.Lock()
	u := f.uncommitted
	f.uncommitted = uncommitted{}
	f.mu.Unlock()

	lost, err := f.commit(ctx, u)
	f.leave(uncommitted{some: err != nil, verifier: u.verifier, lost: lost})
	if lost {
		return ErrDataLost
	}
	return err
}

func (f *file) checkWritable() error {
	switch {
	case f.closed.Load():
		return fs.ErrClosed
	case f.flag&accessModes == os.O_RDONLY:
		return fmt.Errorf("the file is open only for reading: %w", syscall.EBADF)
	}
	return nil
}

// beginWrite admits a write, which must end with f.writing.Release(1).
func (f *File) beginWrite() error {
	if err := f.checkWritable(); err != nil {
		return err
	}
	if err := f.writing.Acquire(f.ctx, 1); err != nil {
		return err
	}
	if f.closed.Load() { // A close has gone ahead meanwhile.
		f.writing.Release(1)
		return fs.ErrClosed
	}
	return nil
}

// WriteAt writes data at the offset, with several calls in flight if it is large.
// Over RDMA the server reads straight from data. After an error, parts beyond the
// count that is returned may have been written too.
func (f *File) WriteAt(data []byte, offset int64) (int, error) {
	if f.flag&os.O_APPEND != 0 {
		return 0, pathError("write", f.name, fmt.Errorf("WriteAt on a file opened with O_APPEND: %w", statusInval))
	}
	if err := f.beginWrite(); err != nil {
		return 0, pathError("write", f.name, err)
	}
	defer f.writing.Release(1)
	n, err := f.writeAt(data, offset)
	return n, pathError("write", f.name, err)
}

// Write is WriteAt at the file's offset, which it moves. Nothing is buffered, so
// each Write takes a round trip: use large buffers, or [io.Copy].
func (f *File) Write(data []byte) (int, error) {
	if err := f.takeTurn(); err != nil {
		return 0, pathError("write", f.name, err)
	}
	defer f.endTurn()
	if err := f.beginWrite(); err != nil {
		return 0, pathError("write", f.name, err)
	}
	defer f.writing.Release(1)
	n, err := f.writeAt(data, f.offset)
	f.offset += int64(n)
	return n, pathError("write", f.name, err)
}

// takeTurn finds the offset of the next write, which must end with endTurn.
func (f *File) takeTurn() error {
	if err := f.turn.Acquire(f.ctx, 1); err != nil {
		return err
	}
	if f.flag&os.O_APPEND != 0 {
		if err := f.fsys.appending(f.handle).Acquire(f.ctx, 1); err != nil {
			f.turn.Release(1)
			return err
		}
	}
	err := f.checkWritable()
	if err == nil && f.flag&os.O_APPEND != 0 {
		// A cancelled change that is still running may yet move the end.
		if err = f.fsys.caller.await(f.ctx, new(fileScope(f.handle))); err == nil {
			err = f.seek(0, io.SeekEnd)
		}
	}
	if err != nil {
		f.endTurn()
	}
	return err
}

func (f *File) endTurn() {
	if f.flag&os.O_APPEND != 0 {
		f.fsys.appending(f.handle).Release(1)
	}
	f.turn.Release(1)
}

// appending returns the lock by which the mount's appends to a file take turns.
func (fsys *FS) appending(h handle) *semaphore.Weighted {
	lock, _ := fsys.appends.LoadOrStore(crc32.ChecksumIEEE([]byte(h))%1024, semaphore.NewWeighted(1))
	return lock.(*semaphore.Weighted)
}

func (f *File) writeAt(data []byte, offset int64) (int, error) {
	if f.flag&os.O_SYNC == 0 {
		n, u, err := f.writeBlocks(f.ctx, data, offset, unstable)
		if u.lost && err == nil { // The server restarted midway, and the data is still at hand.
			n, u, err = f.writeBlocks(f.ctx, data, offset, unstable)
		}
		f.leave(u)
		return n, err
	}

	// One stable WRITE saves a round trip. For many, one COMMIT saves the disk work.
	how := unstable
	if len(data) <= f.fsys.writes.block {
		how = fileSync
	}
	for range maxRewrites + 1 {
		n, u, err := f.writeBlocks(f.ctx, data, offset, how)
		lost := false
		if err == nil {
			if lost, err = f.commit(f.ctx, u); err != nil {
				n = 0
			}
		}
		if err != nil {
			f.leave(u)
			return n, err
		}
		if !lost {
			return n, nil
		}
		how = fileSync
	}
	return 0, errKeepsLosing
}

var errKeepsLosing = fmt.Errorf("%w, each time that it was written", ErrDataLost)

// writeBlocks returns less than the length of data only with an error.
func (f *file) writeBlocks(ctx context.Context, data []byte, offset int64, how stability) (int, uncommitted, error) {
	if offset < 0 || int64(len(data)) > math.MaxInt64-offset {
		return 0, uncommitted{}, errNegative
	}
	if len(data) <= f.fsys.writes.block {
		return f.writeBlock(ctx, data, offset, how)
	}
	var mu sync.Mutex
	var all uncommitted
	n, err := f.fsys.writes.run(len(data), func(start, end int) (int, error) {
		n, u, err := f.writeBlock(ctx, data[start:end], offset+int64(start), how)
		mu.Lock()
		defer mu.Unlock()
		all.add(u)
		return n, err
	})
	return n, all, err
}

// writeBlock writes data, in several WRITEs if the server takes less than was sent.
func (f *file) writeBlock(ctx context.Context, data []byte, offset int64, how stability) (n int, u uncommitted, err error) {
	for n < len(data) {
		w, err := f.fsys.proto.write(ctx, f.handle, offset+int64(n), data[n:], how)
		switch {
		case err != nil:
			return n, u, err
		case w.count == 0:
			return n, u, errors.New("the server takes no data")
		case int64(w.count) > int64(len(data)-n):
			return n, u, badReply("the server claims to have written %d bytes of %d", w.count, len(data)-n)
		}
		// What counts is how stable the server says that it is, not what was asked.
		u.add(uncommitted{some: w.how != fileSync, verifier: w.verifier})
		n += int(w.count)
	}
	return n, u, nil
}
