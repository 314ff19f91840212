package nfs3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// maxBlock is Linux's largest. Some servers offer more than they can take.
	maxBlock = 1 << 20

	// defaultFlight is the bytes in flight, which a NIC must pin: half of the
	// usual memlock limit.
	defaultFlight = 4 << 20

	// defaultWindow bounds how long a COMMIT takes, and what must be written
	// again if the server restarts.
	defaultWindow = 256 << 20

	maxTries = 4
)

// A Copy moves one whole file, with several calls in flight. Its zero value
// works, and it is good for one Put or Get.
type Copy struct {
	// BlockSize is the most bytes in a call. The default, and for more than the
	// server's maximum, is what FSINFO prefers, up to 1 MiB.
	BlockSize int

	// Depth is the number of calls in flight. The default keeps 4 MiB in
	// flight, in 4 to 32 calls.
	Depth int

	// Window is how many bytes Put writes between COMMITs. The default is 256 MiB.
	Window int64

	// Memory, if set, supplies the buffers.
	Memory verbs.Allocator

	// Done is the number of bytes copied so far.
	Done atomic.Int64

	// Rewritten counts the bytes that Put wrote again because the server had
	// restarted. Read it afterwards.
	Rewritten int64

	buffers [][]byte // one for each worker, made at its first use
}

func (cp *Copy) plan(pref, most uint32) {
	most = min(cmp.Or(most, pref, 32<<10), maxBlock)
	if cp.BlockSize <= 0 || cp.BlockSize > int(most) {
		cp.BlockSize = int(min(cmp.Or(pref, most), most))
	}
	if cp.Depth <= 0 {
		cp.Depth = min(max(defaultFlight/cp.BlockSize, 4), 32)
	}
	cp.buffers = make([][]byte, cp.Depth)
}

func (cp *Copy) buffer(worker int) (buf []byte, err error) {
	switch {
	case cp.buffers[worker] != nil:
	case cp.Memory == nil:
		cp.buffers[worker] = make([]byte, cp.BlockSize)
	default:
		cp.buffers[worker], err = cp.Memory.Alloc(cp.BlockSize)
	}
	return cp.buffers[worker], err
}

func (cp *Copy) free() {
	for _, buf := range cp.buffers {
		if buf != nil && cp.Memory != nil {
			cp.Memory.Free(buf)
		}
	}
	cp.buffers = nil
}

// run runs the workers until all end. The first error cancels the others.
func (cp *Copy) run(ctx context.Context, work func(ctx context.Context, worker int) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var wg sync.WaitGroup
	var once sync.Once
	var first error
	for worker := range cp.Depth {
		wg.Go(func() {
			if err := work(ctx, worker); err != nil {
				once.Do(func() { first = err })
				cancel(err)
			}
		})
	}
	wg.Wait()
	return first
}

// Get writes the file, whose attributes the caller has just fetched, to dst in
// order. It fails if the file changes meanwhile.
func (cp *Copy) Get(ctx context.Context, c *Client, file Handle, attr Attr, dst io.Writer) error {
	info, err := c.FSInfo(ctx, file)
	if err != nil {
		return fmt.Errorf("FSINFO: %w", err)
	}
	cp.plan(info.ReadPref, info.ReadMax)
	defer cp.free()

	// Worker i has blocks i, i+Depth and so on. The turn to write goes round.
	turns := make([]chan struct{}, cp.Depth)
	for i := range turns {
		turns[i] = make(chan struct{}, 1)
	}
	turns[0] <- struct{}{}
	block := uint64(cp.BlockSize)
	err = cp.run(ctx, func(ctx context.Context, worker int) error {
		for offset := uint64(worker) * block; offset < attr.Size; offset += uint64(cp.Depth) * block {
			buf, err := cp.buffer(worker)
			if err != nil {
				return err
			}
			buf = buf[:min(block, attr.Size-offset)]
			if err := readFull(ctx, c, file, offset, buf); err != nil {
				return err
			}
			select {
			case <-turns[worker]:
			case <-ctx.Done():
				return ctx.Err()
			}
			if _, err := dst.Write(buf); err != nil {
				return err
			}
			cp.Done.Add(int64(len(buf)))
			turns[(worker+1)%cp.Depth] <- struct{}{}
		}
		return nil
	})
	if err != nil {
		return err
	}
	after, err := c.GetAttr(ctx, file)
	if err == nil && (after.Size != attr.Size || after.Mtime != attr.Mtime) {
		return ErrChanged
	}
	return err
}

// ErrChanged says that a file was written to while it was being read.
var ErrChanged = errors.New("the file changed on the server during the copy")

func readFull(ctx context.Context, c *Client, file Handle, offset uint64, buf []byte) error {
	for len(buf) > 0 {
		n, eof, err := c.Read(ctx, file, offset, buf)
		switch {
		case err != nil:
			return fmt.Errorf("READ at %d: %w", offset, err)
		case eof && n < len(buf):
			return ErrChanged
		case n == 0:
			return fmt.Errorf("READ at %d: the server returns no data, short of the file's end", offset)
		}
		buf, offset = buf[n:], offset+uint64(n)
	}
	return nil
}

// Put writes all of src to the file, which must be empty, and commits it. What
// a restarted server may have lost is written again. A source that cannot seek
// back for that is written stably from the start.
func (cp *Copy) Put(ctx context.Context, c *Client, file Handle, src io.Reader) error {
	info, err := c.FSInfo(ctx, file)
	if err != nil {
		return fmt.Errorf("FSINFO: %w", err)
	}
	cp.plan(info.WritePref, info.WriteMax)
	defer cp.free()

	seeker, canSeek := src.(io.Seeker)
	var origin int64
	if canSeek {
		origin, err = seeker.Seek(0, io.SeekCurrent)
		canSeek = err == nil
	}
	for start, tries := int64(0), 1; ; {
		w := &window{copy: cp, client: c, file: file, src: src, next: start, end: start + cmp.Or(cp.Window, defaultWindow)}
		if tries > 1 || !canSeek {
			w.how = FileSync
		}
		switch safe, err := w.put(ctx); {
		case err != nil:
			return err
		case safe && w.eof:
			return nil
		case safe:
			start, tries = w.next, 1
			continue
		case !canSeek || tries == maxTries:
			return errors.New("the server's write verifier keeps changing, so it may have lost data")
		}
		if _, err := seeker.Seek(origin+start, io.SeekStart); err != nil {
			return err
		}
		tries++
		cp.Rewritten += w.next - start
		cp.Done.Store(start)
	}
}

// A window is the part of a Put that one COMMIT covers.
type window struct {
	copy   *Copy
	client *Client
	file   Handle
	how    Stability

	reading   sync.Mutex // guards the next three
	src       io.Reader
	next, end int64
	eof       bool

	mu       sync.Mutex
	verifier *Verifier // of the WRITEs that need a COMMIT
	mixed    bool      // they had more than one
}

// put writes the window and commits it. safe is false if that did not cover every WRITE.
func (w *window) put(ctx context.Context) (safe bool, err error) {
	err = w.copy.run(ctx, func(ctx context.Context, worker int) error {
		for {
			data, offset, err := w.take(worker)
			if err != nil || len(data) == 0 {
				return err
			}
			if err := w.writeFull(ctx, offset, data); err != nil {
				return err
			}
		}
	})
	if err != nil {
		return false, err
	}
	verifier, err := w.client.Commit(ctx, w.file)
	if err != nil {
		return false, fmt.Errorf("COMMIT: %w", err)
	}
	return !w.mixed && (w.verifier == nil || *w.verifier == verifier), nil
}

// take reads the next block, which is empty at the end of the window or of the source.
func (w *window) take(worker int) (data []byte, offset int64, err error) {
	w.reading.Lock()
	defer w.reading.Unlock()
	if w.eof || w.next >= w.end {
		return nil, 0, nil
	}
	buf, err := w.copy.buffer(worker)
	n := 0
	for err == nil && n < len(buf) {
		var more int
		more, err = w.src.Read(buf[n:])
		n += more
	}
	if w.eof = err != nil; err == io.EOF {
		err = nil
	}
	w.next += int64(n)
	return buf[:n], w.next - int64(n), err
}

func (w *window) writeFull(ctx context.Context, offset int64, data []byte) error {
	for len(data) > 0 {
		r, err := w.client.Write(ctx, w.file, uint64(offset), data, w.how)
		if err == nil && r.Count == 0 {
			err = errors.New("the server takes no data")
		}
		if err != nil {
			return fmt.Errorf("WRITE at %d: %w", offset, err)
		}
		if r.Committed != FileSync {
			w.mu.Lock()
			w.mixed = w.mixed || w.verifier != nil && *w.verifier != r.Verifier
			w.verifier = &r.Verifier
			w.mu.Unlock()
		}
		data, offset = data[r.Count:], offset+int64(r.Count)
		w.copy.Done.Add(int64(r.Count))
	}
	return nil
}
