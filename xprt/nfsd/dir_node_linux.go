package nfsd

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// trustFor is how long a file is taken to be still inside the export, and a caller
	// to have the same permissions, unless its attributes suggest otherwise.
	trustFor = time.Second

	// idleFor is how long a file stays open after its last use.
	idleFor = 2 * time.Second
)

// A node is a file that a localDir keeps open, so that a call need not open it again.
type node struct {
	dir    *localDir
	handle Handle
	fileID
	openable bool // It is a regular file or a directory, so opening it has no effect.

	// fd is most often an O_PATH descriptor. The others are opened when they are needed,
	// and hold a descriptor plus 1. All stay open until the node has no users.
	fd             int
	reader, writer atomic.Int32
	seeking        sync.Mutex // guards the reader's offset

	// mu is also held to open a descriptor, and to change the file's mode.
	mu      sync.Mutex
	checked time.Time     // when the file was last known to be inside the export
	ctime   unix.Timespec // what it had then
	grant   grant

	dirty atomic.Bool // It has been written since it was last synced.
	syncs syncer

	holds atomic.Int32 // how many of its users are clients' opens

	// The table's lock guards these.
	users        int
	listed       bool // The table leads to it.
	older, newer *node
	idleSince    uint64 // in the table's sweeps
}

// An openNode is a node that a call is using, with the file's attributes at its start.
type openNode struct {
	*node
	st unix.Stat_t
}

func (d *localDir) newNode(h Handle, fd int, st *unix.Stat_t, checked time.Time) *node {
	openable := isDir(st) || typeOf(st.Mode).IsRegular()
	return &node{dir: d, handle: h, fileID: idOf(st), openable: openable, fd: fd, checked: checked, ctime: st.Ctim}
}

// open returns a handle's file, which the caller must release.
func (d *localDir) open(ctx context.Context, h Handle) (f openNode, err error) {
	if len(h) < minDirHandle {
		return f, unix.ESTALE
	}
	if f.node, err = d.nodes.get(h); err != nil {
		return f, err
	}
	if f.node == nil {
		defer d.nodes.leave()
		fd, err := d.finder.find(ctx, h, &f.st)
		if err != nil {
			return f, err
		}
		f.node = d.nodes.add(d.newNode(h, fd, &f.st, time.Now()))
		return f, nil
	}
	if err = unix.Fstat(f.fd, &f.st); err == nil {
		err = f.check(ctx)
	}
	if err != nil {
		f.release()
	}
	return f, err
}

// check makes sure that a file that is open has not left the export since.
func (f *openNode) check(ctx context.Context) error {
	if f.st.Nlink == 0 {
		if f.holds.Load() == 0 {
			return unix.ESTALE
		}
		return nil
	}
	// A rename or a new ACL moves only the change time, and a write moves both.
	f.mu.Lock()
	trusted := time.Since(f.checked) < trustFor && (f.st.Ctim == f.ctime || f.st.Ctim == f.st.Mtim)
	f.mu.Unlock()
	if trusted {
		return nil
	}
	now := time.Now()
	if err := f.dir.finder.checkInside(ctx, f.handle, f.fd, &f.st); err != nil {
		if f.holds.Load() > 0 && unix.Fstat(f.fd, &f.st) == nil && f.st.Nlink == 0 {
			return nil // It has not left, but has been removed meanwhile.
		}
		f.dir.nodes.forget(f.ino)
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.checked, f.ctime, f.grant = now, f.st.Ctim, grant{}
	return nil
}

// adopt makes a node of a descriptor of a name in a directory, which it takes over.
func (d *localDir) adopt(parent *openNode, name string, fd int, readWrite bool) (f openNode, err error) {
	var h Handle
	if h, f.st, err = d.identify(fd, ""); err != nil {
		closeAll(fd)
		return f, err
	}
	d.finder.note(f.st.Ino, parent.ino, name)
	parent.mu.Lock()
	n := d.newNode(h, fd, &f.st, parent.checked)
	parent.mu.Unlock()
	if readWrite {
		n.reader.Store(int32(fd + 1))
		n.writer.Store(int32(fd + 1))
	}
	f.node = d.nodes.add(n)
	return f, nil
}

// reopen returns the node's reader or writer. The file must be openable.
func (n *node) reopen(kept *atomic.Int32, access int) (int, error) {
	if fd := kept.Load(); fd > 0 {
		return int(fd - 1), nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if fd := kept.Load(); fd > 0 {
		return int(fd - 1), nil
	}
	// Without O_NONBLOCK this would wait for whoever has a lease on the file.
	flags := access | unix.O_NONBLOCK | unix.O_CLOEXEC | unix.O_LARGEFILE
	fd, err := n.dir.finder.reopen(n, flags)
	if err == unix.EACCES && !n.dir.self.isRoot {
		fd, err = n.reopenOwn(flags)
	}
	if err != nil {
		return -1, err
	}
	kept.Store(int32(fd + 1))
	return fd, nil
}

// reopenOwn opens a file of this user's whose mode forbids that, by changing the mode
// for a moment. A client may have opened it earlier: git writes files that it made 0444.
func (n *node) reopenOwn(flags int) (int, error) {
	var st unix.Stat_t
	if unix.Fstat(n.fd, &st) != nil || isDir(&st) || n.chmod(st.Mode&0o7777|0o600) != nil {
		return -1, unix.EACCES
	}
	fd, err := n.dir.finder.reopen(n, flags)
	if err := n.chmod(st.Mode & 0o7777); err != nil {
		closeAll(fd)
		return -1, err
	}
	return fd, err
}

// chmod goes through /proc, since fchmod does not take an O_PATH descriptor.
func (n *node) chmod(perm uint32) error {
	return unix.Fchmodat(n.dir.proc, strconv.Itoa(n.fd), perm, 0)
}

// sync makes the file stable. The kernel reports a failed write-back only once for each
// descriptor, so the sync that is told counts a loss for them all.
func (n *node) sync() error {
	if n.dir.volatile {
		return nil
	}
	return n.syncs.do(func() (err error) {
		n.dirty.Store(false)
		fd := int(n.writer.Load() - 1)
		if fd < 0 && n.openable {
			fd, _ = n.reopen(&n.reader, unix.O_RDONLY)
		}
		if fd >= 0 {
			err = unix.Fsync(fd)
		} else {
			err = unix.Syncfs(n.dir.root)
		}
		if err != nil {
			n.dir.losses.Add(1)
		}
		return err
	})
}

func (n *node) close() {
	for _, fd := range [...]int{int(n.reader.Load() - 1), int(n.writer.Load() - 1)} {
		if fd != n.fd {
			closeAll(fd)
		}
	}
	closeAll(n.fd)
}

// A nodeTable has the nodes by inode number, and closes those that nobody has used
// lately. Each takes up to three descriptors.
type nodeTable struct {
	dir   *localDir
	limit int // of idle nodes, and separately of holds

	mu      sync.Mutex
	byIno   map[uint64]*node
	ring    node // stands between the newest idle node and the oldest
	idle    int
	holds   int
	busy    int // nodes that are open, and calls that are about to open one
	closed  bool
	sweeps  uint64
	sweeper *time.Timer // is set while there are idle nodes
}

func (t *nodeTable) init(d *localDir) error {
	var files unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	t.dir, t.limit, t.byIno = d, int(min(files.Cur/8, 1<<16)), make(map[uint64]*node)
	t.ring.older, t.ring.newer = &t.ring, &t.ring
	return err
}

// get returns a handle's node, with one more user. If it has none, the export's own
// descriptors stay open until the caller calls leave.
func (t *nodeTable) get(h Handle) (*node, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch n := t.byIno[inoOf(h)]; {
	case t.closed:
		return nil, unix.EAGAIN // The client should ask the next server.
	case n != nil && n.handle == h:
		t.use(n)
		return n, nil
	}
	t.busy++
	return nil, nil
}

func (t *nodeTable) leave() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.busy--; t.busy == 0 && t.closed {
		t.dir.closeRoot()
	}
}

// handleOf returns the handle of a file that is open, or "". No other file can have
// the number of one that is.
func (t *nodeTable) handleOf(id fileID) Handle {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.byIno[id.ino]; n != nil && n.fileID == id {
		return n.handle
	}
	return ""
}

// add returns n, or a node of the same file that came first, with one more user.
func (t *nodeTable) add(n *node) *node {
	t.mu.Lock()
	first := t.byIno[n.ino]
	if first != nil && first.handle == n.handle {
		t.use(first)
		t.mu.Unlock()
		n.close()
		return first
	}
	defer t.mu.Unlock()
	if n.listed = first == nil && !t.closed; n.listed {
		t.byIno[n.ino] = n
	}
	n.users = 1
	t.busy++
	return n
}

func (t *nodeTable) use(n *node) {
	if n.users++; n.users == 1 {
		n.older.newer, n.newer.older = n.newer, n.older
		n.older, n.newer = nil, nil
		t.idle--
	}
}

// rest makes a node that has lost its last user the newest idle one.
func (t *nodeTable) rest(n *node) {
	n.older, n.newer, n.idleSince = t.ring.older, &t.ring, t.sweeps
	n.older.newer, t.ring.older = n, n
	t.idle++
	if t.sweeper == nil {
		t.sweeper = time.AfterFunc(idleFor, t.sweep)
	}
}

func (n *node) release() {
	t := &n.dir.nodes
	t.mu.Lock()
	if n.users == 1 && !n.listed {
		t.mu.Unlock()
		t.retire(n)
		return
	}
	var oldest *node
	if n.users--; n.users == 0 {
		if t.rest(n); t.idle > t.limit {
			oldest = t.ring.newer
			t.use(oldest)
		}
	}
	t.mu.Unlock()
	if oldest != nil {
		t.retire(oldest)
	}
}

// retire is release for a node that should be closed, unless it has found another user.
// It syncs the file first: once that is closed, the kernel may forget a failed write-back.
func (t *nodeTable) retire(n *node) {
	if n.dirty.Load() {
		var st unix.Stat_t
		if unix.Fstat(n.fd, &st) == nil && st.Nlink == 0 {
			n.dirty.Store(false) // It has no name, so nobody will miss its data.
		} else {
			_ = n.sync() // A failure is counted in Losses.
		}
	}
	t.mu.Lock()
	n.users--
	switch {
	case n.users > 0:
		t.mu.Unlock()
		return
	case n.listed && n.dirty.Load():
		t.rest(n)
		t.mu.Unlock()
		return
	case n.listed:
		delete(t.byIno, n.ino)
	}
	t.mu.Unlock()
	n.close()
	t.leave()
}

// sweep closes the nodes that have been idle since before the last sweep.
func (t *nodeTable) sweep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.idle > 0 && t.ring.newer.idleSince < t.sweeps {
		n := t.ring.newer
		t.use(n)
		t.mu.Unlock()
		t.retire(n)
		t.mu.Lock()
	}
	t.sweeps++
	if t.idle > 0 {
		t.sweeper.Reset(idleFor)
	} else {
		t.sweeper = nil
	}
}

// forget closes a file as soon as it has no users, unless a client has it open.
func (t *nodeTable) forget(ino uint64) {
	t.mu.Lock()
	n := t.byIno[ino]
	if n == nil || n.holds.Load() > 0 {
		t.mu.Unlock()
		return
	}
	t.use(n)
	delete(t.byIno, ino)
	n.listed = false
	t.mu.Unlock()
	n.release()
}

// hold turns a use into a hold. Beyond the limit it only ends the use: that file
// then goes stale if it is removed, as in version 3.
func (t *nodeTable) hold(n *node) (release func()) {
	t.mu.Lock()
	if t.holds >= t.limit && n.holds.Load() == 0 {
		t.mu.Unlock()
		n.release()
		return nil
	}
	defer t.mu.Unlock()
	if n.holds.Add(1) == 1 { // The opens of one file share its descriptors.
		t.holds++
	}
	return func() {
		t.mu.Lock()
		if n.holds.Add(-1) == 0 {
			t.holds--
		}
		t.mu.Unlock()
		n.release()
	}
}

// close closes every node as soon as it has no users. It reports whether it was the first call.
func (t *nodeTable) close() bool {
	t.mu.Lock()
	if t.closed {
		t.mu.Unlock()
		return false
	}
	t.closed = true
	t.busy++
	nodes := t.byIno
	t.byIno = nil
	for _, n := range nodes {
		t.use(n)
		n.listed = false
	}
	if t.sweeper != nil {
		t.sweeper.Stop()
	}
	t.mu.Unlock()
	for _, n := range nodes {
		n.release()
	}
	t.leave()
	return true
}
