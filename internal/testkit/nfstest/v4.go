package nfstest

import (
	"fmt"
	"math/bits"
	"slices"
	"time"
)

// Slots is how many slots a session has, and Lease the lease time.
const (
	Slots = 8
	Lease = time.Second
)

const (
	minorVersMismatch Status = 10021
	staleClientID     Status = 10022
	badSession        Status = 10052
	seqMisordered     Status = 10063
	retryUncachedRep  Status = 10068
	clientIDBusy      Status = 10074
	seqFalseRetry     Status = 10076
)

var operations = map[uint32]string{
	3: "ACCESS", 4: "CLOSE", 5: "COMMIT", 6: "MAKE", 9: "GETATTR", 10: "GETFH", 11: "LINK", 15: "LOOKUP", 18: "CREATE", 22: "PUTFH",
	24: "PUTROOTFH", 25: "READ", 26: "READDIR", 27: "READLINK", 28: "REMOVE", 29: "RENAME", 32: "SAVEFH", 34: "SETATTR", 38: "WRITE",
	42: "EXCHANGE_ID", 43: "CREATE_SESSION", 44: "DESTROY_SESSION", 53: "SEQUENCE", 57: "DESTROY_CLIENTID", 58: "RECLAIM_COMPLETE",
}

type client struct {
	id        uint64
	session   string
	reclaimed bool
}

type session struct {
	client *client
	slots  [Slots]slot
}

// A slot remembers its latest call.
type slot struct {
	number, ops uint32
	running     bool
	reply       []byte // nil unless it was to be kept
}

// A compound is a call of version 4.1 as it runs.
type compound struct {
	*call
	ops            uint32
	session        *session
	slot           *slot
	keep           bool
	replay         []byte
	current, saved *node
}

// serve4 answers a COMPOUND (RFC 8881).
func (s *Server) serve4(call *call) {
	start := len(call.resp.Msg)
	setStatus := call.reserve()
	call.putString(call.string())
	setCount := call.reserve()
	if call.word() != 1 {
		setStatus(uint32(minorVersMismatch))
		return
	}
	c := &compound{call: call, ops: call.word()}
	for i, status := uint32(0), Status(0); i < c.ops && status == 0; i++ {
		code := c.word()
		c.put(code)
		setOpStatus := c.reserve()
		if status = s.before(operations[code]); status == 0 {
			status = s.run4(c, operations[code])
			s.after(operations[code])
		}
		if c.replay != nil {
			c.resp.Msg = append(c.resp.Msg[:start], c.replay...)
			return
		}
		setOpStatus(uint32(status))
		setStatus(uint32(status))
		setCount(i + 1)
	}
	if c.slot != nil {
		if c.slot.running = false; c.keep {
			c.slot.reply = slices.Clone(c.resp.Msg[start:])
		}
	}
}

// run4 runs the operations on clients and sessions, and passes on the rest.
func (s *Server) run4(c *compound, op string) Status {
	switch op {
	case "EXCHANGE_ID":
		c.take(8)
		name := c.string()
		if old := s.clients[name]; old != nil {
			delete(s.sessions, old.session)
		}
		s.lastID++
		s.clients[name] = &client{id: s.lastID}
		c.put64(s.lastID)
		c.put(1, 0x10000, 0, 0, 0, 0, 0, 0)
	case "CREATE_SESSION":
		_, owner := s.client(c.uint64())
		if owner == nil {
			return staleClientID
		}
		owner.session = fmt.Sprintf("%016d", owner.id)
		s.sessions[owner.session] = &session{client: owner}
		c.resp.Msg = append(c.resp.Msg, owner.session...)
		c.put(1, 0, 0, 1<<20, 1<<20, 2048, 8, Slots, 0, 0, 4096, 4096, 0, 2, 1, 0)
	case "DESTROY_SESSION":
		delete(s.sessions, string(c.take(16)))
	case "DESTROY_CLIENTID":
		name, owner := s.client(c.uint64())
		if owner != nil && s.sessions[owner.session] != nil {
			return clientIDBusy
		}
		delete(s.clients, name)
	case "SEQUENCE":
		return s.sequence(c)
	case "RECLAIM_COMPLETE":
		c.session.client.reclaimed = true
	default:
		return s.tree.run4(c, op)
	}
	return 0
}

func (s *Server) client(id uint64) (name string, c *client) {
	for name, c := range s.clients {
		if c.id == id {
			return name, c
		}
	}
	return "", nil
}

// sequence follows RFC 8881, section 2.10.6.
func (s *Server) sequence(c *compound) Status {
	id, number, slotID, _, keep := c.take(16), c.word(), c.word(), c.word(), c.word() != 0
	if c.session = s.sessions[string(id)]; c.session == nil {
		return badSession
	}
	switch sl := &c.session.slots[slotID]; {
	case number == sl.number && sl.running:
		return Delay
	case number == sl.number && c.ops != sl.ops:
		return seqFalseRetry
	case number == sl.number:
		c.replay = sl.reply
		return retryUncachedRep
	case number != sl.number+1 || sl.running:
		s.calls["MISORDERED"]++
		return seqMisordered
	default:
		*sl = slot{number: number, ops: c.ops, running: true}
		c.slot, c.keep = sl, keep
	}
	c.resp.Msg = append(c.resp.Msg, id...)
	c.put(number, slotID, Slots-1, Slots-1, 0)
	return 0
}

func (t *tree) run4(c *compound, op string) (status Status) {
	putChangeInfo := func() {
		if status == 0 {
			c.put(0, 0, 0, 0, 0)
		}
	}
	switch n := c.current; op {
	case "PUTROOTFH":
		c.current = t.root
	case "PUTFH":
		c.current, status = t.find(c.string())
	case "SAVEFH":
		c.saved = n
	case "GETFH":
		c.putString(t.handle(n))
	case "LOOKUP":
		c.current, status = n.lookup(c.string())
	case "GETATTR":
		t.putAttr4(c.call, n, c.bitmap())
	case "SETATTR":
		c.take(16)
		t.set(n, c.fattr4())
		c.put(0)
	case "ACCESS":
		want := c.word()
		c.put(want, n.access(want))
	case "READLINK":
		c.putString(string(n.data))
	case "READ":
		c.take(16)
		data, eof := t.read(n, c.uint64(), c.word())
		c.putBool(eof)
		c.putData(data)
	case "WRITE":
		c.take(16)
		t.write(c.call, n, c.uint64(), c.word(), c.data())
	case "COMMIT":
		t.commit(c.call, n)
	case "CREATE":
		return t.open(c)
	case "CLOSE":
		c.put(0, 0, 0, 0)
	case "MAKE":
		kind, target := c.word(), ""
		if kind == typeSymlink {
			target = c.string()
		}
		c.current, status = t.make(n, c.string(), kind, c.fattr4())
		c.current.data = []byte(target)
		putChangeInfo()
		c.put(0)
	case "REMOVE":
		status = t.remove(n, c.string())
		putChangeInfo()
	case "RENAME":
		status = t.rename(c.saved, c.string(), n, c.string())
		putChangeInfo()
		putChangeInfo()
	case "LINK":
		status = t.link(c.saved, n, c.string())
		putChangeInfo()
	case "READDIR":
		cookie, _, _, size, mask := c.uint64(), c.uint64(), c.word(), c.word(), c.bitmap()
		c.put64(0)
		t.list(c.call, n, cookie, size, func(name string, cookie uint64, e *node) {
			c.put64(cookie)
			c.putString(name)
			t.putAttr4(c.call, e, mask)
		})
	default:
		return NotSupp
	}
	return status
}

func (t *tree) open(c *compound) (status Status) {
	if !c.session.client.reclaimed {
		return Grace
	}
	c.take(20)
	c.string() // the owner
	c.take(4)  // Every OPEN is taken as a create.
	var verifier uint64
	if c.word() >= exclusive {
		verifier = c.uint64()
	}
	attrs, _, name := c.fattr4(), c.word(), c.string()
	attrs.verifier = verifier
	if c.current, status = t.make(c.current, name, typeRegular, attrs); status == 0 {
		c.put(1, 2, 3, 4, 0, 0, 0, 0, 0, 0, 0, 3, 0) // a state ID, no change or flags or attributes, and a delegation not wanted
	}
	return status
}

func (c *call) bitmap() (mask uint64) {
	for i := range c.word() {
		mask |= uint64(c.word()) << (32 * i)
	}
	return mask
}

func (c *call) fattr4() (attrs settable) {
	mask, _ := c.bitmap(), c.word()
	for ; mask != 0; mask &= mask - 1 {
		switch number := bits.TrailingZeros64(mask); number {
		case 4:
			attrs.size = new(c.uint64())
		case 33:
			attrs.mode = new(c.word())
		default:
			at := time.Now()
			if c.word() != 0 {
				at = time.Unix(int64(c.uint64()), int64(c.word()))
			}
			*map[int]**time.Time{48: &attrs.atime, 54: &attrs.mtime}[number] = &at
		}
	}
	return attrs
}

// putAttr4 knows the attributes by their numbers in RFC 8881, sections 5.6 and 5.7.
func (t *tree) putAttr4(c *call, n *node, mask uint64) {
	words := map[int]uint32{1: n.kind, 10: uint32(Lease.Seconds()), 11: 0, 33: n.mode, 35: n.links}
	size := uint64(len(n.data))
	longs := map[int]uint64{4: size, 20: uint64(n.id), 41: 0, 22: 500, 23: 1000, 30: BlockSize, 31: BlockSize, 42: capacity / 4, 43: capacity / 2, 44: capacity, 45: size}
	times := map[int]time.Time{47: n.atime, 52: n.mtime, 53: t.mtime(n)}
	c.put(2, uint32(mask), uint32(mask>>32))
	setLength, start := c.reserve(), len(c.resp.Msg)
	for ; mask != 0; mask &= mask - 1 {
		number := bits.TrailingZeros64(mask)
		if number == 8 {
			c.put64(1, 0)
		} else if w, ok := words[number]; ok {
			c.put(w)
		} else if v, ok := longs[number]; ok {
			c.put64(v)
		} else if at, ok := times[number]; ok {
			c.put64(uint64(at.Unix()))
			c.put(uint32(at.Nanosecond()))
		} else {
			c.putString(map[int]string{36: "1000", 37: "100"}[number])
		}
	}
	setLength(uint32(len(c.resp.Msg) - start))
}
