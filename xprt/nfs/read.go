package nfs

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"runtime"
	"syscall"
)

// ReadAt fills buf from the offset on, with several calls in flight if it is large.
// It always asks the server. Over RDMA that writes straight into buf, and can no longer
// do so once ReadAt has returned. If the file ends first, the error is [io.EOF].
func (f *File) ReadAt(buf []byte, offset int64) (n int, err error) {
	var eof bool
	err = f.do("ReadAt", func(ctx context.Context) (err error) {
		n, eof, err = f.readAt(ctx, buf, offset)
		return err
	})
	if eof && n < len(buf) {
		return n, io.EOF
	}
	return n, err
}

// Read reads at the file's offset, which it moves. Reads in sequence are served from
// data that is read ahead, unless the file was opened with [Direct]. That data lacks
// what other clients have written since. The end of the file is never remembered: each
// [io.EOF] is the server's word.
func (f *File) Read(buf []byte) (int, error) {
	if err := f.turn.Acquire(f.ctx, 1); err != nil {
		return 0, pathError("read", f.name, err)
	}
	defer f.turn.Release(1)
	n, eof, err := f.read(f.ctx, buf)
	if eof && n == 0 {
		return 0, io.EOF
	}
	return n, pathError("read", f.name, err)
}

// read is Read for a caller whose turn it is. It fills buf unless the file ends.
func (f *file) read(ctx context.Context, buf []byte) (n int, eof bool, err error) {
	if err := f.checkReadable(); err != nil {
		return 0, false, err
	}
	for n < len(buf) && f.flag&Direct == 0 {
		data, last, err := f.buffered(ctx, len(buf)-n)
		if err != nil {
			return n, false, err
		}
		if data == nil {
			break
		}
		taken := copy(buf[n:], data)
		n += taken
		if f.advance(taken); last && taken == len(data) {
			return n, true, nil
		}
	}
	if n == len(buf) {
		return n, false, nil
	}
	more, eof, err := f.readAt(ctx, buf[n:], f.offset)
	f.advance(more)
	f.ahead.learn(f.offset, eof)
	return n + more, eof, err
}

// WriteTo writes the file to w, from its offset to its end, and moves the offset.
// It keeps several calls in flight while w writes. [io.Copy] uses it.
func (f *File) WriteTo(w io.Writer) (n int64, err error) {
	var writeErr error
	err = f.do("WriteTo", func(ctx context.Context) error {
		if err := f.turn.Acquire(ctx, 1); err != nil {
			return err
		}
		defer f.turn.Release(1)
		n, writeErr, err = f.copyTo(ctx, w)
		return err
	})
	if writeErr != nil {
		return n, writeErr
	}
	return n, err
}

func (f *file) copyTo(ctx context.Context, w io.Writer) (total int64, writeErr, err error) {
	f.ahead.run = math.MaxInt32 // All of it is wanted.
	f.ahead.end = f.offset
	earlier := f.ahead.next(f.offset) // An end that was found before this call may have moved.
	var spare []byte
	for eof := false; !eof && writeErr == nil && err == nil; {
		if err = f.checkReadable(); err != nil {
			break
		}
		var data []byte
		if data, eof, err = f.buffered(ctx, 1); err != nil {
			break
		}
		eof = eof && f.offset >= earlier
		if data == nil {
			if size := f.ahead.spareSize(f.offset); size > len(spare) {
				spare = make([]byte, size)
			}
			var n int
			n, eof, err = f.readAt(ctx, spare, f.offset)
			data = spare[:n]
			f.ahead.learn(f.offset+int64(n), eof)
		}
		if len(data) > 0 {
			var taken int
			if taken, writeErr = w.Write(data); writeErr == nil && taken < len(data) {
				writeErr = io.ErrShortWrite
			}
			total += int64(taken)
			f.advance(taken)
		}
	}
	return total, writeErr, err
}

func (f *file) checkReadable() error {
	switch {
	case f.closed.Load():
		return fs.ErrClosed
	case f.flag&accessModes == os.O_WRONLY:
		return fmt.Errorf("the file is open only for writing: %w", syscall.EBADF)
	case f.isDir:
		return statusIsDir
	}
	return f.state.failure()
}

// expose is inode.expose for the file, whichever of the mount's Files has written to it.
func (f *file) expose(ctx context.Context, start, end int64) error {
	return f.fsys.inodes.find(f.bucket, f.handle).expose(ctx, start, end)
}

// readAt returns less than all of buf only with eof or an error.
func (f *file) readAt(ctx context.Context, buf []byte, offset int64) (n int, eof bool, err error) {
	if err := f.checkReadable(); err != nil {
		return 0, false, err
	}
	if err := checkRange(offset, len(buf)); err != nil {
		return 0, false, err
	}
	if err := f.expose(ctx, offset, offset+int64(len(buf))); err != nil {
		return 0, false, err
	}
	since := f.fsys.inodes.clock.Load()
	if n, eof, err = f.readBlocks(ctx, buf, offset); n == len(buf) || err != nil {
		return n, eof, err
	}
	// The mount's own writes further on would have made the file longer.
	if err := f.expose(ctx, offset+int64(n), math.MaxInt64); err != nil {
		return n, false, err
	}
	if f.bucket.changed.Load() <= since {
		return n, eof, nil
	}
	more, eof, err := f.readBlocks(ctx, buf[n:], offset+int64(n))
	return n + more, eof, err
}

func (f *file) readBlocks(ctx context.Context, buf []byte, offset int64) (int, bool, error) {
	if len(buf) <= f.fsys.reads.block {
		return f.readBlock(ctx, buf, offset)
	}
	n, err := f.fsys.reads.run(len(buf), func(start, end int) (int, error) {
		n, _, err := f.readBlock(ctx, buf[start:end], offset+int64(start))
		return n, err
	})
	return n, err == nil && n < len(buf), err
}

// readBlock fills buf, in several READs if the server returns less than was asked.
func (f *file) readBlock(ctx context.Context, buf []byte, offset int64) (n int, eof bool, err error) {
	defer runtime.KeepAlive(f) // A file that nobody refers to is closed.
	for n < len(buf) && !eof {
		var more int
		if more, eof, err = f.fsys.proto.read(ctx, f.fileRef, offset+int64(n), buf[n:]); err != nil {
			return n, false, err
		}
		if more == 0 && !eof {
			// Some servers never set the flag, and so say that the file has ended.
			if info, err := f.fsys.proto.getattr(ctx, f.handle); err != nil || info.size <= offset+int64(n) {
				return n, err == nil, err
			}
			return n, false, badReply("the server returns no data, short of the file's end")
		}
		n += more
	}
	return n, eof, nil
}

// readAll returns all of a file, of which start has been read. size is what the server has said.
func (f *file) readAll(ctx context.Context, start []byte, size int64) ([]byte, error) {
	// A size is only the server's word, so little is set aside before data comes.
	const atFirst = 16 << 20
	// The spare bytes find the end, and make a length that is filled without a copy.
	room := func(size int64) int64 { return size&^3 + 4 }
	data := append(make([]byte, 0, room(max(min(size, atFirst), int64(len(start))))), start...)
	for {
		n, eof, err := f.readAt(ctx, data[len(data):cap(data)], int64(len(data)))
		data = data[:len(data)+n]
		if eof || err != nil {
			return data, pathError("read", f.name, err)
		}
		next := 2 * int64(len(data))
		if size >= int64(len(data)) {
			next = room(min(2*next, size))
		}
		if next > math.MaxInt {
			return nil, pathError("read", f.name, syscall.EFBIG)
		}
		data = append(make([]byte, 0, next), data...)
	}
}
