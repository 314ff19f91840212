package nfs

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// gatherTime is how long written bytes wait for more to join them.
	gatherTime = 50 * time.Millisecond

	// keepTime is how long unstable data is kept before it is committed unasked.
	keepTime = 5 * time.Second

	// maxKept is how many WRITEs of a file are kept before they are committed unasked.
	maxKept = 1024

	// maxRewrites bounds how often the same data is written to a server that keeps losing it.
	maxRewrites = 3
)

var errKeepsLosing = fmt.Errorf("%w, each time that it was written", ErrDataLost)

// inodes is what a mount knows of its own writes, so that it always sees them.
type inodes struct {
	// clock counts the mount's changes to files. What was fetched when it read t is
	// behind the times if the file's bucket has changed since t.
	clock   atomic.Uint64
	buckets [1024]bucket

	mu   sync.Mutex
	open map[handle]*inode
}

// A bucket stands for all files whose handles hash to it. So readers need no table,
// and a collision costs only a call that was not needed.
type bucket struct {
	changed atomic.Uint64
	inodes  atomic.Int32 // how many are open
}

func (t *inodes) bucket(h handle) *bucket { return &t.buckets[h.hash()%uint64(len(t.buckets))] }

// touch notes that the server has just made a change to one of the bucket's files.
func (b *bucket) touch(t *inodes) {
	now := t.clock.Add(1)
	for old := b.changed.Load(); old < now && !b.changed.CompareAndSwap(old, now); {
		old = b.changed.Load()
	}
}

// find returns the file's inode, or nil if it is not open for writing. b is its bucket.
func (t *inodes) find(b *bucket, h handle) *inode {
	if b.inodes.Load() == 0 {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.open[h]
}

// hold returns the file's inode, which the caller must release.
func (t *inodes) hold(fsys *FS, h handle) *inode {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.open[h]
	if n == nil {
		n = &inode{
			fsys: fsys, handle: h,
			appending: semaphore.NewWeighted(1), committing: semaphore.NewWeighted(1), sending: semaphore.NewWeighted(math.MaxInt64),
		}
		t.open[h] = n
		t.bucket(h).inodes.Add(1)
	}
	n.holders++
	return n
}

func (t *inodes) release(n *inode) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n.holders--; n.holders == 0 {
		delete(t.open, n.handle)
		t.bucket(n.handle).inodes.Add(-1)
	}
}

// An inode is the written data of one file that is not yet stable, from all the
// mount's Files. An extent is first pending: it is gathered, and then sent in the
// background. Once the server has it, it is kept until a COMMIT covers it. If the
// server has restarted meanwhile, all that is kept is written again, in its order.
//
// Pending extents never overlap, since the server may run their WRITEs in any order.
// And a change that is not kept must first commit those that it overlaps, or writing
// them again would undo it.
type inode struct {
	fsys    *FS
	handle  handle
	holders int // guarded by inodes.mu

	appending  *semaphore.Weighted // is held by an append, from asking for the size to its end
	committing *semaphore.Weighted // is held by whoever may take extents out of kept
	sending    *semaphore.Weighted // is held with a weight of 1 by a WRITE that will be kept, and in full to write all again

	mu        sync.Mutex
	pending   []*extent
	gathering *extent // the last of pending, if that has not been sent
	streamEnd int64   // where the latest extent that was gathered in full ended
	tickets   uint64
	landed    chan struct{} // if set, is closed when an extent stops being pending

	kept      []extent
	keptBytes int64
	suspect   bool // the server may have dropped some of kept without changing its verifier
	committer bool // a commit that nobody asked for is under way
	sendTimer *time.Timer
	keepTimer *time.Timer
}

// An extent is the bytes of one WRITE.
type extent struct {
	buf    *buffer
	data   []byte // the start of buf
	offset int64
	via    *file  // gives the state to write with, and gets the error
	ticket uint64 // counts the inode's pending extents
	unsafe uncommitted
}

func (e *extent) end() int64 { return e.offset + int64(len(e.data)) }

func (e *extent) overlaps(start, end int64) bool { return e.offset < end && start < e.end() }

// The two methods below need n.mu.

func (n *inode) pendingIn(start, end int64) bool {
	return slices.ContainsFunc(n.pending, func(e *extent) bool { return e.overlaps(start, end) })
}

func (n *inode) keptIn(start, end int64) bool {
	for i := range n.kept {
		if n.kept[i].overlaps(start, end) {
			return true
		}
	}
	return false
}

// holds reports whether the inode has data in a range. n may be nil.
func (n *inode) holds(start, end int64) bool {
	if n == nil {
		return false
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.pendingIn(start, end) || n.keptIn(start, end)
}

// expose makes sure that the server has the mount's writes to a range, and so that a
// READ sees them. Only a COMMIT can show that it has not lost them. n may be nil.
func (n *inode) expose(ctx context.Context, start, end int64) error {
	if !n.holds(start, end) {
		return nil
	}
	return n.commit(ctx)
}

// gather copies data, which is sent later. It returns less than all only with an error.
func (n *inode) gather(ctx context.Context, f *file, data []byte, offset int64) (done int, err error) {
	for done < len(data) {
		at, rest := offset+int64(done), data[done:]
		rest = rest[:min(len(rest), n.room(at))]
		if n.extend(f, rest, at) {
			done += len(rest)
			continue
		}
		if err := f.failure(); err != nil {
			return done, err
		}
		size := len(rest)
		if n.continuesStream(at) {
			size = n.room(at)
		}
		buf, err := n.reserve(ctx, size)
		taken := 0
		switch {
		case err != nil:
		case buf == nil:
			taken, err = f.writeStable(ctx, rest, at)
		default:
			if err = n.enqueue(ctx, &extent{buf: buf, data: append(buf.bytes[:0], rest...), offset: at, via: f}); err == nil {
				taken = len(rest)
			}
		}
		if done += taken; err != nil {
			return done, err
		}
	}
	return done, nil
}

// room returns the bytes from an offset to the end of its block, where an extent ends.
func (n *inode) room(offset int64) int {
	block := int64(n.fsys.writes.block)
	return int(block - offset%block)
}

func (n *inode) continuesStream(offset int64) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return offset > 0 && offset == n.streamEnd
}

// extend adds data to the extent that is being gathered, if that is where it belongs.
func (n *inode) extend(f *file, data []byte, offset int64) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	e := n.gathering
	if e == nil || e.via != f || e.end() != offset || n.pendingIn(offset, offset+int64(len(data))) {
		return false
	}
	if size := len(e.data) + len(data); size > len(e.buf.bytes) {
		larger := n.fsys.behind.get(max(size, min(4*len(e.buf.bytes), n.room(e.offset))))
		if larger == nil {
			return false
		}
		e.data = append(larger.bytes[:0], e.data...)
		e.buf.free()
		e.buf = larger
	}
	e.data = append(e.data, data...)
	n.sendIfFull()
	return true
}

// enqueue makes e the extent that is being gathered, once its WRITE would be neither
// one too many nor a race with another. It takes over the buffer.
func (n *inode) enqueue(ctx context.Context, e *extent) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for n.send(unstable); len(n.pending) >= n.fsys.writes.depth || n.pendingIn(e.offset, e.end()); n.send(unstable) {
		if err := n.awaitLanding(ctx); err != nil {
			e.buf.free()
			return err
		}
	}
	n.tickets++
	e.ticket, n.gathering, n.pending = n.tickets, e, append(n.pending, e)
	if n.sendIfFull(); n.gathering == nil {
		return nil
	}
	if n.sendTimer == nil {
		n.sendTimer = time.AfterFunc(gatherTime, func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.send(unstable)
		})
	}
	n.sendTimer.Reset(gatherTime)
	return nil
}

// awaitLanding waits until an extent stops being pending, with n.mu released meanwhile.
func (n *inode) awaitLanding(ctx context.Context) error {
	if n.landed == nil {
		n.landed = make(chan struct{})
	}
	landed := n.landed
	n.mu.Unlock()
	defer n.mu.Lock()
	select {
	case <-landed:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (n *inode) sendIfFull() {
	if e := n.gathering; len(e.data) >= n.room(e.offset) {
		n.streamEnd = e.end()
		n.send(unstable)
	}
}

// send starts the WRITE of what has been gathered, if anything. The caller holds n.mu.
func (n *inode) send(how stability) {
	e := n.gathering
	if e == nil {
		return
	}
	n.gathering = nil
	write := func() {
		ctx := e.via.background
		count, unsafe, err := 0, uncommitted{}, n.sending.Acquire(ctx, 1)
		if err == nil {
			defer n.sending.Release(1)
			count, unsafe, err = e.via.writeBlock(ctx, e.data, e.offset, how)
		}
		e.via.fail(err, e.offset+int64(count))

		n.mu.Lock()
		defer n.mu.Unlock()
		n.pending = slices.DeleteFunc(n.pending, func(other *extent) bool { return other == e })
		e.data, e.unsafe = e.data[:count], unsafe
		n.keep(*e)
		if n.landed != nil {
			close(n.landed)
			n.landed = nil
		}
	}
	if !n.fsys.caller.background.spawn(write) {
		go write() // The mount has ended, so it fails at once.
	}
}

// needless reports whether there is no point in keeping a WRITE. A stable one is kept
// behind others, which would undo it if they alone were written again. It needs n.mu.
func (n *inode) needless(count int, unsafe uncommitted) bool {
	return count == 0 || !unsafe.some && len(n.kept) == 0
}

// keep takes over an extent that the server has. The caller holds n.mu and n.sending.
func (n *inode) keep(e extent) {
	if n.needless(len(e.data), e.unsafe) {
		e.buf.free()
		return
	}
	n.kept = append(n.kept, e)
	n.keptBytes += int64(len(e.buf.bytes))
	switch {
	case n.keptBytes >= n.fsys.behind.limit/2, len(n.kept) >= maxKept:
		n.commitUnasked()
	case len(n.kept) == 1:
		n.startKeeping()
	}
}

func (n *inode) startKeeping() {
	if n.keepTimer == nil {
		n.keepTimer = time.AfterFunc(keepTime, func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.commitUnasked()
		})
	}
	n.keepTimer.Reset(keepTime)
}

// commitUnasked frees memory in the background, while writing goes on. If that fails,
// the data stays for the next Sync, which reports its own failure. It needs n.mu.
func (n *inode) commitUnasked() {
	if n.committer || len(n.kept) == 0 {
		return
	}
	ctx := n.kept[0].via.background
	n.committer = n.fsys.caller.background.spawn(func() {
		_ = n.commitKept(ctx)
		n.mu.Lock()
		defer n.mu.Unlock()
		n.committer = false
	})
}

// reserve returns a buffer, and makes room for it by committing the file's own data.
// It returns nil if other files hold all the memory.
func (n *inode) reserve(ctx context.Context, size int) (*buffer, error) {
	buf := n.fsys.behind.get(size)
	if buf != nil || !n.holds(0, math.MaxInt64) {
		return buf, nil
	}
	if err := n.committing.Acquire(ctx, 1); err != nil { // One that is under way may be enough.
		return nil, err
	}
	n.committing.Release(1)
	if buf = n.fsys.behind.get(size); buf != nil {
		return buf, nil
	}
	if err := n.commit(ctx); err != nil {
		return nil, err
	}
	return n.fsys.behind.get(size), nil
}

// write sends up to a block at once, from the caller's memory, and keeps a copy.
func (n *inode) write(ctx context.Context, f *file, data []byte, offset int64) (int, error) {
	if len(data) == 0 {
		return 0, nil
	}
	n.mu.Lock()
	races := n.pendingIn(offset, offset+int64(len(data)))
	n.mu.Unlock()
	if races {
		if err := n.flush(ctx, false); err != nil {
			return 0, err
		}
	}
	buf, err := n.reserve(ctx, len(data))
	if err != nil {
		return 0, err
	}
	if buf == nil {
		return f.writeStable(ctx, data, offset)
	}
	if err := n.sending.Acquire(ctx, 1); err != nil {
		buf.free()
		return 0, err
	}
	defer n.sending.Release(1)
	count, unsafe, err := f.writeBlock(ctx, data, offset, unstable)

	n.mu.Lock()
	needless := n.needless(count, unsafe)
	n.mu.Unlock()
	if needless {
		buf.free()
		return count, err
	}
	e := extent{buf: buf, data: append(buf.bytes[:0], data[:count]...), offset: offset, via: f, unsafe: unsafe}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.keep(e)
	return count, err
}

// flush returns once the extents that were pending no longer are. The error of a WRITE
// goes to its file. toCommit says that a commit follows, which one stable WRITE can save.
func (n *inode) flush(ctx context.Context, toCommit bool) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if toCommit && len(n.pending) == 1 && len(n.kept) == 0 {
		n.send(fileSync)
	}
	n.send(unstable)
	for last := n.tickets; len(n.pending) > 0 && n.pending[0].ticket <= last; {
		if err := n.awaitLanding(ctx); err != nil {
			return err
		}
	}
	return nil
}

// commit makes stable all that has been written so far, or fails the files that wrote
// it. After an error the data is still kept.
func (n *inode) commit(ctx context.Context) error {
	if err := n.flush(ctx, true); err != nil {
		return err
	}
	return n.commitKept(ctx)
}

func (n *inode) commitKept(ctx context.Context) error {
	if err := acquire(ctx, n.committing, 1); err != nil {
		return err
	}
	defer n.committing.Release(1)
	for rewrites := 0; ; rewrites++ {
		n.mu.Lock()
		count, all := len(n.kept), uncommitted{lost: n.suspect}
		for i := range n.kept {
			all.add(n.kept[i].unsafe)
		}
		n.mu.Unlock()

		lost, err := all.lost, error(nil)
		if !lost {
			lost, err = n.fsys.commit(ctx, n.handle, all)
		}
		switch {
		case err != nil:
			n.setSuspect(isVerdict(err)) // Linux drops the pages that it has failed to write.
			return err
		case !lost:
			n.drop(count, nil)
			return nil
		case rewrites == maxRewrites:
			n.drop(count, errKeepsLosing)
			return nil
		}
		how := unstable
		if rewrites > 0 {
			how = fileSync
		}
		if err := n.rewrite(ctx, how); err != nil {
			return err
		}
	}
}

func (n *inode) setSuspect(suspect bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.suspect = suspect
}

// rewrite writes all that is kept again, while nothing else is written. The caller
// holds n.committing.
func (n *inode) rewrite(ctx context.Context, how stability) error {
	if err := n.sending.Acquire(ctx, math.MaxInt64); err != nil {
		return err
	}
	defer n.sending.Release(math.MaxInt64)
	n.setSuspect(true) // If this stops halfway, an older extent may lie over a newer one.
	// The semaphores keep all others from changing kept.
	for i := range n.kept {
		e := &n.kept[i]
		count, unsafe, err := e.via.writeBlock(ctx, e.data, e.offset, how)
		n.fsys.rewritten.Add(int64(count))
		if err != nil && ctx.Err() != nil {
			return err
		}
		if err != nil {
			e.via.fail(fmt.Errorf("%w; writing it again: %w", ErrDataLost, err), e.offset)
		}
		if err != nil && !isVerdict(err) && e.via.state.failure() == nil {
			return err // The rest would each take as long to fail.
		}
		n.mu.Lock()
		e.unsafe = unsafe
		n.mu.Unlock()
	}
	n.setSuspect(false)
	return nil
}

// drop forgets the first so many of the kept extents. If they are not stable, their
// files get the reason. The caller holds n.committing.
func (n *inode) drop(count int, failure error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, e := range n.kept[:count] {
		e.via.fail(failure, e.offset)
		n.keptBytes -= int64(len(e.buf.bytes))
		e.buf.free()
	}
	n.kept, n.suspect = slices.Delete(n.kept, 0, count), false
	if len(n.kept) > 0 {
		n.startKeeping()
	} else if n.keepTimer != nil {
		n.keepTimer.Stop()
	}
}

// abandon gives up on what is kept, if some is from a file that closes after a failed
// commit. The other files' extents go too, since those may lie under the file's own.
func (n *inode) abandon(f *file, failure error) {
	n.mu.Lock()
	owed := slices.ContainsFunc(n.pending, func(e *extent) bool { return e.via == f }) ||
		slices.ContainsFunc(n.kept, func(e extent) bool { return e.via == f })
	n.mu.Unlock()
	if !owed {
		return
	}
	// These waits end, since each call has its Timeout or ends with the mount.
	_ = n.flush(context.Background(), false)
	_ = n.committing.Acquire(context.Background(), 1)
	defer n.committing.Release(1)
	n.mu.Lock()
	count := len(n.kept)
	n.mu.Unlock()
	n.drop(count, failure)
}

// acquire is Acquire, but needs no live context if there is no need to wait. So a file
// with nothing to commit can close under a context that has ended.
func acquire(ctx context.Context, s *semaphore.Weighted, weight int64) error {
	if s.TryAcquire(weight) {
		return nil
	}
	return s.Acquire(ctx, weight)
}

// freshen returns a file's attributes as the mount's own writes have left them. info is
// what the server said after the clock read since, or nil.
func (fsys *FS) freshen(ctx context.Context, h handle, info *fileInfo, since uint64) (_ *fileInfo, err error) {
	if info != nil && !info.mode.IsRegular() {
		return info, nil
	}
	b := fsys.inodes.bucket(h)
	n := fsys.inodes.find(b, h)
	// The end of what is kept is taken before the size is asked for. Meanwhile a commit
	// may write it again and drop it, and a size from before that would be believed.
	var end int64
	if n != nil {
		if err := n.flush(ctx, false); err != nil {
			return nil, err
		}
		n.mu.Lock()
		for i := range n.kept {
			end = max(end, n.kept[i].end())
		}
		n.mu.Unlock()
	}
	if info == nil || b.changed.Load() > since {
		if info, err = fsys.proto.getattr(ctx, h); err != nil {
			return nil, err
		}
	}
	if info.size >= end { // Otherwise the server may have lost some.
		return info, nil
	}
	if err := n.commitKept(ctx); err != nil {
		return nil, err
	}
	return fsys.proto.getattr(ctx, h)
}
