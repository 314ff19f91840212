package nfstest

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

const (
	typeRegular   = 1
	typeDirectory = 2
	typeBlock     = 3
	typeChar      = 4
	typeSymlink   = 5

	capacity = 1 << 30 // the size that the file system claims

	fileSync  = 2
	exclusive = 2 // as is the next kind of create
)

// UID and GID own each new file.
const UID, GID = 1000, 100

// A tree is the server's files. The Server's lock guards it.
type tree struct {
	faults       *Faults
	root, export *node
	nodes        []*node // by ID
	boots        uint64  // the write verifier
	handles      int     // given so far, if each is fresh
	clock        int64   // seconds, which pass only when a file changes
}

type node struct {
	id                     int
	kind, mode, links      uint32
	uid, gid, major, minor uint32
	opens                  int
	atime, mtime           time.Time
	data, stable           []byte // or a link's target
	entries                map[string]*node
}

// settable is the attributes that a call sets.
type settable struct {
	mode, uid, gid *uint32
	size           *uint64
	atime, mtime   *time.Time
	verifier       uint64 // of an exclusive create, or 0
}

func (t *tree) init(faults *Faults) {
	t.faults = faults
	t.root = t.newNode(typeDirectory)
	t.export, _ = t.make(t.root, Export[1:], typeDirectory, settable{})
}

func (t *tree) newNode(kind uint32) *node {
	n := &node{id: len(t.nodes), kind: kind, mode: 0o640, links: 1, uid: UID, gid: GID, atime: time.Unix(0, 0)}
	if kind == typeDirectory {
		n.mode, n.entries = 0o755, map[string]*node{}
	}
	t.nodes = append(t.nodes, n)
	t.touch(n)
	return n
}

func (t *tree) touch(n *node) {
	t.clock++
	n.mtime = time.Unix(t.clock, 0)
}

func (t *tree) mtime(n *node) time.Time {
	if t.faults.Restless {
		t.touch(n)
	}
	return n.mtime
}

func (t *tree) restart() {
	t.boots++
	for _, n := range t.nodes {
		if n.kind == typeRegular {
			n.data = slices.Clone(n.stable)
		}
	}
}

// handle has a length that needs padding.
func (t *tree) handle(n *node) string {
	if t.faults.FreshHandles {
		t.handles++
	}
	var boots uint64
	if t.faults.Forgetful {
		boots = t.boots
	}
	return fmt.Sprintf("%08d %04d %04d", n.id, boots, t.handles)
}

func (t *tree) find(handle string) (*node, Status) {
	var id, boots uint64
	if _, err := fmt.Sscanf(handle, "%d %d", &id, &boots); err != nil || t.nodes[id].links == 0 && t.nodes[id].opens == 0 || t.faults.Forgetful && boots != t.boots {
		return nil, Stale
	}
	return t.nodes[id], 0
}

// reach returns the file at a path below the export, and makes what is missing.
func (t *tree) reach(path []string, kind uint32) *node {
	n := t.export
	for i, name := range path {
		switch {
		case n.entries[name] != nil:
		case i < len(path)-1:
			n.entries[name] = t.newNode(typeDirectory)
		default:
			n.entries[name] = t.newNode(kind)
		}
		n = n.entries[name]
	}
	return n
}

func (n *node) lookup(name string) (*node, Status) {
	switch {
	case n.kind != typeDirectory:
		return nil, NotDir
	case n.entries[name] == nil:
		return nil, NoEnt
	}
	return n.entries[name], 0
}

// lookup4 is lookup with version 4's status for a link.
func (n *node) lookup4(name string) (*node, Status) {
	if n.kind == typeSymlink {
		return nil, symlink
	}
	return n.lookup(name)
}

func (n *node) wantRegular() Status {
	switch n.kind {
	case typeRegular:
		return 0
	case typeDirectory:
		return IsDir
	case typeSymlink:
		return symlink
	}
	return Inval
}

func (t *tree) make(dir *node, name string, kind uint32, attrs settable) (*node, Status) {
	// As on Linux, a verifier is kept in the file's time.
	stamp := time.Unix(int64(attrs.verifier>>32), 0)
	if n := dir.entries[name]; n != nil && attrs.verifier != 0 && n.atime.Equal(stamp) {
		return n, 0
	}
	n := t.newNode(kind)
	n.links, n.atime = 0, stamp
	t.set(n, attrs)
	return n, t.link(n, dir, name)
}

func (t *tree) link(n, dir *node, name string) Status {
	switch _, status := dir.lookup(name); status {
	case 0:
		return Exist
	case NotDir:
		return status
	}
	dir.entries[name] = n
	n.links++
	t.touch(dir)
	return 0
}

func (t *tree) remove(dir *node, name string) Status {
	n, status := dir.lookup(name)
	switch {
	case status != 0:
		return status
	case len(n.entries) > 0:
		return NotEmpty
	}
	delete(dir.entries, name)
	n.links--
	t.touch(dir)
	return 0
}

func (n *node) holds(other *node) bool {
	for _, e := range n.entries {
		if e.holds(other) {
			return true
		}
	}
	return n == other
}

func (t *tree) rename(fromDir *node, from string, toDir *node, to string) Status {
	n, status := fromDir.lookup(from)
	switch {
	case status != 0 || n == toDir.entries[to]:
		return status
	case n.holds(toDir):
		return Inval
	}
	if status := t.remove(toDir, to); status != 0 && status != NoEnt {
		return status
	}
	delete(fromDir.entries, from)
	toDir.entries[to] = n
	return 0
}

// put stores data in b, which grows as it needs to.
func put(b []byte, offset int, data []byte) []byte {
	b = append(b, make([]byte, max(offset+len(data)-len(b), 0))...)
	copy(b[offset:], data)
	return b
}

func (t *tree) set(n *node, attrs settable) {
	if attrs.mode != nil {
		n.mode = *attrs.mode
	}
	if attrs.uid != nil {
		n.uid = *attrs.uid
	}
	if attrs.gid != nil {
		n.gid = *attrs.gid
	}
	if attrs.size != nil {
		size := int(*attrs.size)
		n.data, n.stable = put(n.data, size, nil)[:size], put(n.stable, size, nil)[:size]
		t.touch(n)
	}
	if attrs.atime != nil {
		n.atime = *attrs.atime
	}
	if attrs.mtime != nil {
		n.mtime = *attrs.mtime
	}
}

// cut returns how much of a READ or WRITE is done.
func (t *tree) cut(count int) int {
	if t.faults.MaxIO == 0 {
		return min(count, 2*BlockSize)
	}
	return min(count, max(t.faults.MaxIO, 0))
}

func (t *tree) read(n *node, offset uint64, count uint32) (data []byte, eof bool) {
	rest := n.data[min(offset, uint64(len(n.data))):]
	data = rest[:min(t.cut(int(count)), len(rest))]
	return slices.Clone(data), len(data) == len(rest) && !t.faults.Terse
}

// write appends the results that both versions share.
func (t *tree) write(c *call, n *node, offset uint64, how uint32, data []byte) {
	data = data[:t.cut(len(data))]
	n.data = put(n.data, int(offset), data)
	t.touch(n)
	committed := uint32(0)
	if (how != 0 || t.faults.Eager) && !t.faults.Lazy {
		n.stable, committed = put(n.stable, int(offset), data), fileSync
	}
	c.put(uint32(len(data)), committed)
	c.put64(t.boots)
}

func (t *tree) commit(c *call, n *node) {
	n.stable = slices.Clone(n.data)
	c.put64(t.boots)
}

// list appends a listing from its verifier on, in about size bytes. A cookie
// is a place in the sorted names, and so is spoilt by a removal.
func (t *tree) list(c *call, dir *node, cookie, verifier uint64, size uint32, putEntry func(name string, cookie uint64, n *node)) Status {
	const longestEntry, badCookie = 512, 10003
	switch {
	case dir.kind != typeDirectory:
		return NotDir
	case t.faults.Verifies && cookie != 0 && verifier != uint64(dir.mtime.Unix()):
		return badCookie
	}
	c.put64(uint64(dir.mtime.Unix()))
	names := slices.Sorted(maps.Keys(dir.entries))
	at := int(cookie)
	if at >= len(names) && t.faults.Circular {
		at = 0
	}
	for ; at < len(names) && len(c.resp.Msg)+longestEntry < int(size); at++ {
		c.put(1)
		putEntry(names[at], uint64(at+1), dir.entries[names[at]])
	}
	c.put(0)
	c.putBool(at >= len(names) && !t.faults.Circular)
	return 0
}
