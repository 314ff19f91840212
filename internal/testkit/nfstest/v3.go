package nfstest

import "time"

var procedures = map[uint32]string{
	1: "GETATTR", 2: "SETATTR", 3: "LOOKUP", 4: "ACCESS", 5: "READLINK", 6: "READ", 7: "WRITE", 8: "CREATE", 9: "MKDIR", 10: "SYMLINK", 11: "MKNOD",
	12: "REMOVE", 13: "RMDIR", 14: "RENAME", 15: "LINK", 16: "READDIR", 17: "READDIRPLUS", 18: "FSSTAT", 19: "FSINFO", 21: "COMMIT",
}

// serve3 answers a call of version 3 (RFC 1813).
func (s *Server) serve3(c *call, procedure uint32) Status {
	op := procedures[procedure]
	setStatus := c.reserve()
	status := s.before(op)
	if status == 0 {
		var n *node
		if n, status = s.tree.find(c.string()); status == 0 {
			status = s.tree.run3(c, op, n)
			s.after(op)
		}
	}
	if setStatus(uint32(status)); status != 0 {
		c.put(0, 0, 0, 0) // as many absent attributes as any procedure has
	}
	return status
}

func (t *tree) run3(c *call, op string, n *node) Status {
	switch op {
	case "GETATTR":
		t.putAttr3(c, n)
	case "SETATTR":
		t.set(n, c.sattr3())
		c.put(0, 0)
	case "LOOKUP":
		found, status := n.lookup(c.string())
		if status != 0 {
			return status
		}
		c.putString(t.handle(found))
		t.putPostOp(c, found)
		c.put(0)
	case "ACCESS":
		c.put(0, n.access(c.word()))
	case "READLINK":
		t.putPostOp(c, n)
		c.putString(string(n.data))
	case "READ":
		data, eof := t.read(n, c.uint64(), c.word())
		t.putPostOp(c, n)
		c.put(uint32(len(data)))
		c.putBool(eof)
		c.putData(data)
	case "WRITE":
		offset, _, how := c.uint64(), c.word(), c.word()
		c.put(0)
		t.putPostOp(c, n)
		t.write(c, n, offset, how, c.data())
	case "COMMIT":
		c.put(0, 0)
		t.commit(c, n)
	case "CREATE", "MKDIR", "SYMLINK", "MKNOD":
		return t.make3(c, op, n)
	case "REMOVE", "RMDIR":
		name := c.string()
		if e := n.entries[name]; e != nil && (e.kind == typeDirectory) != (op == "RMDIR") {
			return Inval
		}
		defer c.put(0, 0)
		return t.remove(n, name)
	case "RENAME":
		from := c.string()
		to, status := t.find(c.string())
		if status != 0 {
			return status
		}
		defer c.put(0, 0, 0, 0)
		return t.rename(n, from, to, c.string())
	case "LINK":
		dir, status := t.find(c.string())
		if status != 0 {
			return status
		}
		defer c.put(0, 0, 0)
		return t.link(n, dir, c.string())
	case "READDIR", "READDIRPLUS":
		cookie, verifier, size := c.uint64(), c.uint64(), c.word()
		c.put(0)
		return t.list(c, n, cookie, verifier, size, func(name string, cookie uint64, e *node) {
			c.put64(uint64(e.id))
			c.putString(name)
			c.put64(cookie)
			if op == "READDIRPLUS" {
				t.putPostOp(c, e)
				t.putPostOpHandle(c, e)
			}
		})
	case "FSSTAT":
		c.put(0)
		c.put64(capacity, capacity/2, capacity/4, 1000, 500, 500)
		c.put(0)
	case "FSINFO":
		if n != t.export { // as on some real servers
			return Inval
		}
		c.put(0, 2*BlockSize, BlockSize, 512, 2*BlockSize, BlockSize, 512, BlockSize)
		c.put64(capacity, 1)
		c.put(0x1b)
	default:
		return ProcUnavail
	}
	return 0
}

func (t *tree) make3(c *call, op string, dir *node) Status {
	name := c.string()
	kind := map[string]uint32{"CREATE": typeRegular, "MKDIR": typeDirectory, "SYMLINK": typeSymlink}[op]
	if op == "MKNOD" {
		kind = c.word()
	}
	var attrs settable
	if op == "CREATE" && c.word() == exclusive { // Any other is taken as guarded.
		attrs.verifier = c.uint64()
	} else {
		attrs = c.sattr3()
	}
	if op == "SYMLINK" && attrs.mode == nil { // as on illumos
		return Inval
	}
	n, status := t.make(dir, name, kind, attrs)
	if status != 0 {
		return status
	}
	switch kind {
	case typeSymlink:
		n.data = []byte(c.string())
	case typeBlock, typeChar:
		n.major, n.minor = c.word(), c.word()
	}
	t.putPostOpHandle(c, n)
	c.put(0, 0, 0)
	return 0
}

// access grants everyone what the owner may do.
func (n *node) access(want uint32) uint32 {
	const read, modify = 0x1, 0x4
	if n.mode&0o400 == 0 {
		want &^= read
	}
	if n.mode&0o200 == 0 {
		want &^= modify
	}
	return want
}

func (t *tree) putAttr3(c *call, n *node) {
	c.put(n.kind, n.mode, n.links, n.uid, n.gid)
	c.put64(uint64(len(n.data)), uint64(len(n.data)), uint64(n.major)<<32|uint64(n.minor), 1, uint64(n.id))
	for _, at := range []time.Time{n.atime, t.mtime(n), n.mtime} {
		c.put(uint32(at.Unix()), uint32(at.Nanosecond()))
	}
}

func (t *tree) putPostOp(c *call, n *node) {
	if c.putBool(!t.faults.Terse) {
		t.putAttr3(c, n)
	}
}

func (t *tree) putPostOpHandle(c *call, n *node) {
	if c.putBool(!t.faults.Terse) {
		c.putString(t.handle(n))
	}
}

func (c *call) sattr3() (attrs settable) {
	for _, field := range []**uint32{&attrs.mode, &attrs.uid, &attrs.gid} {
		if c.word() != 0 {
			*field = new(c.word())
		}
	}
	if c.word() != 0 {
		attrs.size = new(c.uint64())
	}
	for _, at := range []**time.Time{&attrs.atime, &attrs.mtime} {
		switch c.word() {
		case 1:
			*at = new(time.Now())
		case 2:
			*at = new(time.Unix(int64(c.word()), int64(c.word())))
		}
	}
	return attrs
}
