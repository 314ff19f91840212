package nfs

import (
	"fmt"
	"io"
	"math"
	"sync"

	"golang.org/x/sync/errgroup"
)

// commitWindow is how many bytes ReadFrom writes between COMMITs. It bounds how
// long one takes, and how much must be written again if the server restarts.
const commitWindow = 256 << 20

// ReadFrom writes all of src at the file's offset, and moves the offset. It keeps
// several calls in flight while it reads src. [io.Copy] uses it, unless the source
// has a WriteTo that does not. The file's context cannot end a Read of src.
//
// It returns nil only once the data is stable. If src can seek, the data is
// committed every 256 MiB, and read and written again if the server has restarted
// meanwhile. Otherwise each WRITE is stable, which is slower on a disk.
func (f *File) ReadFrom(src io.Reader) (n int64, err error) {
	if err := f.takeTurn(); err != nil {
		return 0, pathError("write", f.name, err)
	}
	defer f.endTurn()
	defer func() { f.offset += n }()

	seeker, canSeek := src.(io.Seeker)
	var origin int64
	if canSeek {
		origin, err = seeker.Seek(0, io.SeekCurrent)
		canSeek = err == nil
	}
	for rewrites := 0; ; {
		w := &window{File: f, start: f.offset + n}
		if rewrites > 0 || !canSeek {
			w.how = fileSync
		}
		lost, err := w.copy(src)
		switch {
		case err != nil:
			f.leave(w.unsafe)
			return n + w.size, err
		case !lost && w.eof:
			return n + w.size, nil
		case !lost:
			n, rewrites = n+w.size, 0
			continue
		case !canSeek:
			return n, pathError("write", f.name, ErrDataLost)
		case rewrites == maxRewrites:
			return n, pathError("write", f.name, errKeepsLosing)
		}
		if _, err := seeker.Seek(origin+n, io.SeekStart); err != nil {
			return n, pathError("write", f.name, fmt.Errorf("%w, and the source cannot go back: %w", ErrDataLost, err))
		}
		rewrites++
	}
}

// A window is the part of a ReadFrom that one COMMIT covers.
type window struct {
	*File
	start int64 // in the file
	how   stability
	eof   bool // the source has ended

	results sync.Mutex // guards the rest while WRITEs are in flight
	size    int64      // bytes written, up to the first gap
	err     error      // at that gap
	unsafe  uncommitted
}

// copy writes the window and commits it, and reports whether the server lost any of it.
func (w *window) copy(src io.Reader) (lost bool, err error) {
	read, err := w.fill(src)
	switch {
	case w.err != nil:
		return false, pathError("write", w.name, w.err)
	case err != nil:
		w.size = read
		return false, err
	}
	w.size = read
	lost, err = w.commit(w.ctx, w.unsafe)
	return lost, pathError("write", w.name, err)
}

// fill reads the source on the caller's goroutine, and writes each block on another.
// It returns once those have ended.
func (w *window) fill(src io.Reader) (read int64, err error) {
	plan := w.fsys.writes
	var writes errgroup.Group
	writes.SetLimit(plan.depth)
	defer writes.Wait() //nolint:errcheck // The errors are kept in w.
	for err == nil && !w.eof && read < w.fsys.window && !w.failed() {
		if w.start+read > math.MaxInt64-int64(plan.block) {
			return read, pathError("write", w.name, errNegative)
		}
		var buf []byte
		if buf, err = w.fsys.buffers.get(); err != nil {
			return read, pathError("write", w.name, err)
		}
		// io.ReadFull would hide a source's own io.ErrUnexpectedEOF.
		n := 0
		for err == nil && n < plan.block {
			var more int
			more, err = src.Read(buf[n:plan.block])
			n += more
		}
		if err == io.EOF {
			w.eof, err = true, nil
		}
		at, how := read, w.how
		if w.eof && at == 0 {
			how = fileSync // For a single block, that saves the COMMIT.
		}
		writes.Go(func() error {
			defer w.fsys.buffers.put(buf)
			w.write(buf[:n], at, how)
			return nil
		})
		read += int64(n)
	}
	return read, err
}

// write writes a block that lies so far into the window.
func (w *window) write(data []byte, at int64, how stability) {
	// Each block is admitted by itself, so that Close never waits for the source.
	var n int
	var u uncommitted
	err := w.beginWrite()
	if err == nil {
		defer w.writing.Release(1)
		n, u, err = w.writeBlock(w.ctx, data, w.start+at, how)
	}
	w.results.Lock()
	defer w.results.Unlock()
	w.unsafe.add(u)
	if gap := at + int64(n); err != nil && (w.err == nil || gap < w.size) {
		w.size, w.err = gap, err
	}
}

func (w *window) failed() bool {
	w.results.Lock()
	defer w.results.Unlock()
	return w.err != nil
}
