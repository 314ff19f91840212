package nfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"sync"
	"syscall"

	"github.com/xprtrdma/xprtrdma/xprt"
)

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
func (fsys *FS) commit(ctx context.Context, h handle, u uncommitted) (lost bool, err error) {
	if !u.some {
		return u.lost, nil
	}
	verifier, err := fsys.proto.commit(ctx, h)
	if err != nil {
		return u.lost, fmt.Errorf("COMMIT: %w", err)
	}
	return u.lost || verifier != u.verifier, nil
}

// A writeFailure is the loss of data that a write had already accepted.
type writeFailure struct {
	err    error
	offset int64 // of the first byte that is known to be lost
}

// fail makes every later write, Sync and Close fail, unless err is nil.
func (f *file) fail(err error, offset int64) {
	for err != nil {
		old := f.failed.Load()
		if old != nil && old.offset <= offset || f.failed.CompareAndSwap(old, &writeFailure{err, offset}) {
			return
		}
	}
}

func (f *file) failure() error {
	if failed := f.failed.Load(); failed != nil {
		return failed.err
	}
	return nil
}

// Sync returns nil once all that has been written through this file is stable. If some
// could not be written, the error says why, and so does that of every later write, Sync
// and Close.
func (f *File) Sync() error {
	return f.do("Sync", func(ctx context.Context) error {
		if f.closed.Load() {
			return fs.ErrClosed
		}
		return f.sync(ctx)
	})
}

func (f *file) sync(ctx context.Context) error {
	if f.inode == nil {
		return nil
	}
	err := f.inode.commit(ctx)
	if err == nil && f.flag&Direct != 0 {
		err = f.commitDirect(ctx)
	}
	return cmp.Or(f.failure(), err)
}

// commitDirect commits the WRITEs of which no copy is kept.
func (f *file) commitDirect(ctx context.Context) error {
	// No sync may return before the COMMIT of another, which covers its data.
	if err := acquire(ctx, f.inode.committing, 1); err != nil {
		return err
	}
	defer f.inode.committing.Release(1)
	f.mu.Lock()
	u := f.direct
	f.direct = uncommitted{}
	f.mu.Unlock()

	lost, err := f.fsys.commit(ctx, f.handle, u)
	if isVerdict(err) { // The server may have dropped the data, and there is no copy.
		f.fail(err, 0)
	}
	f.leave(uncommitted{some: err != nil, verifier: u.verifier, lost: lost})
	return err
}

// leave hands WRITEs of which no copy is kept over to the next sync.
func (f *file) leave(u uncommitted) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.direct.add(u); f.direct.lost {
		f.fail(ErrDataLost, 0)
	}
}

// beginWrite admits a write, which must end with f.writing.Release(1).
func (f *file) beginWrite(ctx context.Context) error {
	if err := f.writing.Acquire(ctx, 1); err != nil {
		return err
	}
	var err error
	switch {
	case f.closed.Load():
		err = fs.ErrClosed
	case f.flag&accessModes == os.O_RDONLY:
		err = fmt.Errorf("the file is open only for reading: %w", syscall.EBADF)
	default:
		err = cmp.Or(f.failure(), f.state.failure())
	}
	if err != nil {
		f.writing.Release(1)
	}
	return err
}

func checkRange(offset int64, size int) error {
	if offset < 0 || int64(size) > math.MaxInt64-offset {
		return errNegative
	}
	return nil
}

// WriteAt writes data at the offset, with several calls in flight if it is large. When
// it returns the server has the data, though perhaps only in memory. Over RDMA the
// server reads straight from data. After an error, parts beyond the count that is
// returned may have been written too.
func (f *File) WriteAt(data []byte, offset int64) (n int, err error) {
	err = f.do("WriteAt", func(ctx context.Context) error {
		if f.flag&os.O_APPEND != 0 {
			return fmt.Errorf("WriteAt on a file opened with O_APPEND: %w", statusInval)
		}
		if err := f.beginWrite(ctx); err != nil {
			return err
		}
		defer f.writing.Release(1)
		n, err = f.writeAt(ctx, data, offset)
		return err
	})
	return n, err
}

func (f *file) writeAt(ctx context.Context, data []byte, offset int64) (int, error) {
	switch err := checkRange(offset, len(data)); {
	case err != nil:
		return 0, err
	case f.flag&os.O_SYNC != 0:
		return f.writeStable(ctx, data, offset)
	case f.flag&Direct != 0:
		return f.writeDirect(ctx, data, offset)
	case len(data) <= f.fsys.writes.block:
		return f.inode.write(ctx, f, data, offset)
	}
	return f.fsys.writes.run(len(data), func(start, end int) (int, error) {
		return f.inode.write(ctx, f, data[start:end], offset+int64(start))
	})
}

// Write writes data at the file's offset, which it moves. It gathers the data, which
// leaves when it fills a block or after 50 ms, so an error may come only from a later
// write, or from Sync or Close. This mount's reads see the data at once.
//
// With [os.O_APPEND], [os.O_SYNC] or [Direct] it goes to the server as WriteAt does.
func (f *File) Write(data []byte) (int, error) {
	if err := f.turn.Acquire(f.ctx, 1); err != nil {
		return 0, pathError("write", f.name, err)
	}
	defer f.turn.Release(1)
	n, err := f.write(f.ctx, data, f.flag&(os.O_SYNC|Direct) == 0)
	return n, pathError("write", f.name, err)
}

// write is Write for a caller whose turn it is.
func (f *file) write(ctx context.Context, data []byte, mayGather bool) (n int, err error) {
	if err := f.beginWrite(ctx); err != nil {
		return 0, err
	}
	defer f.writing.Release(1)
	switch {
	case f.flag&os.O_APPEND != 0:
		n, err = f.append(ctx, data)
	case !mayGather:
		n, err = f.writeAt(ctx, data, f.offset)
	default:
		if err = checkRange(f.offset, len(data)); err == nil {
			n, err = f.inode.gather(ctx, f, data, f.offset)
		}
	}
	f.offset += int64(n)
	return n, err
}

// append sets the file's offset to its end, and writes there. It is not gathered,
// since another client may append between two writes.
func (f *file) append(ctx context.Context, data []byte) (n int, err error) {
	if err := f.inode.appending.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	sent := false
	defer func() { f.endAppend(sent && errors.Is(err, xprt.ErrMayHaveRun)) }()
	// A change that is in doubt may yet move the end.
	if err := f.fsys.caller.await(ctx, new(fileScope(f.handle))); err != nil {
		return 0, err
	}
	if err := f.seek(ctx, 0, io.SeekEnd); err != nil {
		return 0, err
	}
	sent = true
	return f.writeAt(ctx, data, f.offset)
}

// endAppend lets the next append begin. One that is in doubt may leave bytes that are
// neither stable nor kept, which a restart would turn into a hole in front of the next.
// So those are committed first, even if the file is closed meanwhile.
func (f *file) endAppend(inDoubt bool) {
	if !inDoubt {
		f.inode.appending.Release(1)
		return
	}
	n := f.fsys.inodes.hold(f.fsys, f.handle)
	commit := func() {
		if f.fsys.caller.await(f.background, new(fileScope(f.handle))) == nil {
			f.commitUnkept()
		}
		n.appending.Release(1)
		f.fsys.inodes.release(n)
	}
	if !f.fsys.caller.background.spawn(commit) {
		commit() // The mount has ended, so it fails at once.
	}
}

// commitUnkept makes stable whatever the server has of the file, be it kept or not.
func (f *file) commitUnkept() {
	if f.inode.committing.Acquire(f.background, 1) != nil {
		return
	}
	defer f.inode.committing.Release(1)
	if _, err := f.fsys.proto.commit(f.background, f.handle); isVerdict(err) {
		f.inode.setSuspect(true)
		if f.flag&Direct != 0 { // It has no copy to write again.
			f.fail(fmt.Errorf("COMMIT: %w", err), 0)
		}
	}
}

// ReadFrom writes all of src at the file's offset, and moves the offset. It keeps
// several calls in flight while it reads src, and returns nil only once the data is
// stable. [io.Copy] uses it, unless the source has a WriteTo that does not. The file's
// context cannot end a Read of src.
func (f *File) ReadFrom(src io.Reader) (n int64, err error) {
	var srcErr error
	err = f.do("ReadFrom", func(ctx context.Context) error {
		if err := f.turn.Acquire(ctx, 1); err != nil {
			return err
		}
		defer f.turn.Release(1)
		start := f.offset
		n, srcErr, err = f.copyFrom(ctx, src)
		switch {
		case err == nil && f.closed.Load():
			err = fs.ErrClosed
		case err == nil && srcErr == io.EOF:
			err = f.sync(ctx)
		case f.inode != nil:
			_ = f.inode.flush(ctx, false) // It only makes the count exact.
		}
		if failed := f.failed.Load(); failed != nil && f.flag&os.O_APPEND == 0 {
			n = max(min(n, failed.offset-start), 0)
		}
		return err
	})
	if err == nil && srcErr != io.EOF {
		return n, srcErr
	}
	return n, err
}

// spareBuffer is what a copy uses when the mount's memory is all taken, as io.Copy would.
const spareBuffer = 32 << 10

// copyFrom reads the source block by block, until that or a write fails.
func (f *file) copyFrom(ctx context.Context, src io.Reader) (total int64, srcErr, err error) {
	if _, err := f.write(ctx, nil, true); err != nil { // The source is left alone if the file cannot be written.
		return 0, nil, err
	}
	var buf *buffer
	var spare []byte
	defer func() { buf.free() }()
	for srcErr == nil && err == nil {
		room := f.inode.room(f.offset)
		if buf == nil {
			if buf, err = f.inode.reserve(ctx, f.fsys.writes.block); err != nil {
				break
			}
		}
		if buf == nil && spare == nil {
			spare = make([]byte, spareBuffer)
		}
		data := spare
		if buf != nil {
			data = buf.bytes
		}
		var n int
		n, srcErr = src.Read(data[:min(room, len(data))])
		if buf != nil && n == room && f.flag&os.O_APPEND == 0 {
			n, err = f.handOver(ctx, buf, n)
			buf = nil
		} else if n > 0 {
			n, err = f.write(ctx, data[:n], true)
		}
		total += int64(n)
	}
	return total, srcErr, err
}

// handOver is write for the first n bytes of a buffer, which it takes over in place of a copy.
func (f *file) handOver(ctx context.Context, buf *buffer, n int) (int, error) {
	err := checkRange(f.offset, n)
	if err == nil {
		err = f.beginWrite(ctx)
	}
	if err != nil {
		buf.free()
		return 0, err
	}
	defer f.writing.Release(1)
	if err := f.inode.enqueue(ctx, &extent{buf: buf, data: buf.bytes[:n], offset: f.offset, via: f}); err != nil {
		return 0, err
	}
	f.offset += int64(n)
	return n, nil
}

// writeDirect keeps no copy, so all that it can do about a later loss is to report it.
func (f *file) writeDirect(ctx context.Context, data []byte, offset int64) (int, error) {
	if err := f.inode.expose(ctx, offset, offset+int64(len(data))); err != nil {
		return 0, err
	}
	n, u, err := f.writeBlocks(ctx, data, offset, unstable)
	if u.lost && err == nil { // The server restarted midway, and the data is still at hand.
		f.fsys.rewritten.Add(int64(n))
		n, u, err = f.writeBlocks(ctx, data, offset, unstable)
	}
	f.leave(u)
	return n, cmp.Or(err, f.failure())
}

// writeStable returns once the data is stable, and so needs no copy of it.
func (f *file) writeStable(ctx context.Context, data []byte, offset int64) (int, error) {
	if err := f.inode.expose(ctx, offset, offset+int64(len(data))); err != nil {
		return 0, err
	}
	// One stable WRITE saves a round trip. For many, one COMMIT saves the disk work.
	how := unstable
	if len(data) <= f.fsys.writes.block {
		how = fileSync
	}
	for range maxRewrites + 1 {
		n, u, err := f.writeBlocks(ctx, data, offset, how)
		if err != nil && u.some {
			n = 0 // Nothing will make that part stable.
		}
		if err != nil {
			return n, err
		}
		lost, err := f.fsys.commit(ctx, f.handle, u)
		if err != nil {
			return 0, err
		}
		if !lost {
			return n, nil
		}
		f.fsys.rewritten.Add(int64(n))
		how = fileSync
	}
	return 0, errKeepsLosing
}

// writeBlocks returns less than the length of data only with an error.
func (f *file) writeBlocks(ctx context.Context, data []byte, offset int64, how stability) (int, uncommitted, error) {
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
	defer f.bucket.touch(&f.fsys.inodes)
	for n < len(data) {
		w, err := f.fsys.proto.write(ctx, f.fileRef, offset+int64(n), data[n:], how)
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
