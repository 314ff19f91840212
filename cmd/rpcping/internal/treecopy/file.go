package treecopy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
)

// holeSize is the unit in which a sparse file's zeros are left unwritten.
const holeSize = 4096

var errChanged = errors.New("it changed during the copy")

// copyFile copies a regular file. old is what is at the destination.
func (c *Copier) copyFile(src, old entry) error {
	in, before, err := c.openSource(src)
	if err != nil {
		return err
	}
	defer in.Close()
	return c.writeFile(before, old, func(out file) error {
		r := c.reader(before, in)
		switch {
		case before.Used+holeSize <= uint64(before.Size()):
			err = copySparse(out, r, in)
		case isRemote(src.dir):
			_, err = in.WriteTo(r.to(out))
		default:
			_, err = out.ReadFrom(r)
		}
		return r.finish(in, old.Place, err)
	})
}

// CopyOut copies a regular file to a pipe or a device, which messages call shown.
func (c *Copier) CopyOut(src Place, w io.Writer, shown string) error {
	in, before, err := c.openSource(entry{Place: src})
	if err != nil {
		return err
	}
	defer in.Close()
	r := c.reader(before, in)
	_, err = in.WriteTo(r.to(w))
	if err = r.finish(in, Place{shown: shown}, err); err == nil {
		c.Files.Add(1)
	}
	return err
}

// CopyIn makes dst a file of all that a pipe or a device gives, which messages call shown.
func (c *Copier) CopyIn(in io.Reader, shown string, dst Place) error {
	old, err := dst.lookUp(c.ctx)
	if err := cmp.Or(err, old.checkRegular()); err != nil {
		return dst.failed("write", err)
	}
	src := entry{Place: Place{shown: shown}}
	return c.writeFile(src, old, func(out file) error {
		r := c.reader(src, in)
		_, err := out.ReadFrom(r)
		return cmp.Or(src.failed("read", r.err), dst.failed("write", err))
	})
}

// openSource opens a regular file, and describes it as it is now.
func (c *Copier) openSource(src entry) (in file, now entry, err error) {
	if in, err = src.dir.open(c.ctx, src.name, src.listed); err != nil {
		return nil, src, src.failed("read", err)
	}
	if src.FileInfo, err = in.Stat(); err == nil {
		err = src.checkRegular()
	}
	if err != nil {
		in.Close()
		return nil, src, src.failed("read", err)
	}
	src.Attr = src.dir.attr(src.FileInfo)
	return in, src, nil
}

// writeFile puts what fill writes in place of old. src has no FileInfo if it is a stream.
func (c *Copier) writeFile(src, old entry, fill func(file) error) error {
	if old.exists() && !old.Mode().IsRegular() {
		old.FileInfo = nil // It has nothing to hand down.
	}
	err := c.replace(old.Place, func(hidden Place) error {
		out, err := hidden.dir.create(c.ctx, hidden.name, c.firstPerm(src, old))
		if err != nil {
			return hidden.failed("write", err)
		}
		if err := cmp.Or(fill(out), hidden.failed("write", out.Close())); err != nil {
			return err
		}
		return c.setAttrs(src, hidden, old)
	})
	if err == nil {
		c.Files.Add(1)
	}
	return err
}

// A reader counts the bytes of a source, and remembers a failure that was the source's.
type reader struct {
	c    *Copier
	src  entry
	in   io.Reader
	done int64 // bytes that were read or passed over
	err  error

	pushed bool // The source drives the copy, so an error is its own, unless it is outErr.
	outErr error
}

func (c *Copier) reader(src entry, in io.Reader) *reader { return &reader{c: c, src: src, in: in} }

// count ends the copy of a file that grows. A local file with no size may be one of
// the kernel's, whose contents are made up as they are read.
func (r *reader) count(n int) error {
	r.done += int64(n)
	r.c.Bytes.Add(int64(n))
	if r.src.exists() && r.src.Size() > 0 && r.done > r.src.Size() {
		r.err = errChanged
	}
	return r.err
}

func (r *reader) Read(p []byte) (int, error) {
	n, err := r.in.Read(p)
	if err != nil && err != io.EOF {
		r.err = err
	}
	return n, cmp.Or(r.count(n), err)
}

type writerFunc func(p []byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// to returns w with its bytes counted, for a source that keeps many reads in flight.
func (r *reader) to(w io.Writer) io.Writer {
	r.pushed = true
	return writerFunc(func(p []byte) (n int, err error) {
		if err := r.count(len(p)); err != nil {
			return 0, err
		}
		n, r.outErr = w.Write(p)
		return n, r.outErr
	})
}

// finish takes the result of the copy, and blames the right end for a failure. If there
// was none, it checks that the source is still as it was.
func (r *reader) finish(in file, dst Place, err error) error {
	switch {
	case r.err != nil:
		return r.src.failed("read", r.err)
	case r.pushed && r.outErr == nil && err != nil:
		return r.src.failed("read", err)
	case err != nil:
		return dst.failed("write", err)
	}
	var after fs.FileInfo
	switch after, err = in.Stat(); {
	case err != nil:
	case after.Size() != r.src.Size():
		err = errChanged
	case isRemote(r.src.dir) && r.done != r.src.Size():
		err = errChanged
	case !after.ModTime().Equal(r.src.ModTime()) && !r.c.IgnoreMtime:
		err = fmt.Errorf("%w, to judge by its modification time; where those are not kept, give --ignore-mtime", errChanged)
	}
	return r.src.failed("read", err)
}

// copySparse copies a file that takes less room than its size. It reads only what the
// source does not know to be a hole, and of that writes only what is not zeros, so
// holes stay holes even where the server cannot say where they are.
func copySparse(out file, r *reader, in file) error {
	size := r.src.Size()
	buf := make([]byte, min(size, 1<<20))
	passTo := func(offset int64) {
		r.c.Passed.Add(offset - r.done)
		r.done = offset
	}
	for r.done < size {
		start, end, err := in.NextData(r.done)
		if err == io.EOF {
			passTo(size)
			break
		}
		if err == nil {
			passTo(start)
			_, err = in.Seek(start, io.SeekStart)
		}
		if r.err = err; err != nil {
			return err
		}
		for end = min(max(end, start+1), size); r.done < end; {
			offset := r.done
			n, err := io.ReadFull(r, buf[:min(end-offset, int64(len(buf)))])
			if err := cmp.Or(r.err, writeUnlessZero(out, buf[:n], offset)); err != nil {
				return err
			}
			if err != nil { // The file has ended before its size.
				return out.Truncate(r.done)
			}
		}
	}
	return out.Truncate(size)
}

// writeUnlessZero writes the runs of blocks that are not all zeros.
func writeUnlessZero(out file, data []byte, offset int64) error {
	var zeros [holeSize]byte
	for start := 0; start < len(data); {
		end := start
		for end < len(data) && !bytes.HasPrefix(zeros[:], data[end:min(end+holeSize, len(data))]) {
			end = min(end+holeSize, len(data))
		}
		if end > start {
			if _, err := out.Seek(offset+int64(start), io.SeekStart); err != nil {
				return err
			}
			if _, err := out.Write(data[start:end]); err != nil {
				return err
			}
		}
		start = end + holeSize
	}
	return nil
}
