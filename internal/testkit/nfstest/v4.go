package nfstest

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"time"
)

// Slots is how many slots a session has, and Lease the lease time.
const (
	Slots = 8
	Lease = time.Second
)

const (
	denied            Status = 10010
	expired           Status = 10011
	wrongSec          Status = 10016
	badStateID        Status = 10025
	symlink           Status = 10029
	noGrace           Status = 10033
	badSlot           Status = 10053
	tooManyOps        Status = 10070
	minorVersMismatch Status = 10021
	staleClientID     Status = 10022
	badSession        Status = 10052
	seqMisordered     Status = 10063
	retryUncachedRep  Status = 10068
	clientIDBusy      Status = 10074
	seqFalseRetry     Status = 10076
)

const maxOps = 16

var operations = map[uint32]string{
	3: "ACCESS", 4: "CLOSE", 5: "COMMIT", 6: "MAKE", 9: "GETATTR", 10: "GETFH", 11: "LINK", 15: "LOOKUP", 18: "OPEN", 22: "PUTFH",
	12: "LOCK", 14: "LOCKU", 33: "SECINFO", 41: "BIND_CONN_TO_SESSION", 45: "FREE_STATEID",
	24: "PUTROOTFH", 25: "READ", 26: "READDIR", 27: "READLINK", 28: "REMOVE", 29: "RENAME", 32: "SAVEFH", 34: "SETATTR", 38: "WRITE",
	42: "EXCHANGE_ID", 43: "CREATE_SESSION", 44: "DESTROY_SESSION", 53: "SEQUENCE", 57: "DESTROY_CLIENTID", 58: "RECLAIM_COMPLETE",
}

type client struct {
	id                 uint64
	session            string
	verifier           string
	reclaimed, expired bool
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
	opened         *open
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
		op := operations[code]
		if op == "OPEN" && opCreates(*call) {
			op = "CREATE"
		}
		if status = s.before(op); status == 0 {
			status = s.run4(c, op)
			s.after(op)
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
		s.exchangeID(c)
	case "CREATE_SESSION":
		_, owner := s.client(c.uint64())
		if owner == nil {
			return staleClientID
		}
		delete(s.sessions, owner.session)
		s.lastID++
		owner.session = fmt.Sprintf("%016d", s.lastID)
		s.sessions[owner.session] = &session{client: owner}
		c.resp.Msg = append(c.resp.Msg, owner.session...)
		c.put(1, 0, 0, 1<<20, 1<<20, 2048, maxOps, Slots, 0, 0, 4096, 4096, 0, 2, 1, 0)
	case "DESTROY_SESSION":
		delete(s.sessions, string(c.take(16)))
	case "DESTROY_CLIENTID":
		name, owner := s.client(c.uint64())
		if owner != nil && (s.sessions[owner.session] != nil || s.hasOpens(owner)) {
			return clientIDBusy
		}
		delete(s.clients, name)
	case "SEQUENCE":
		return s.sequence(c)
	case "RECLAIM_COMPLETE":
		c.session.client.reclaimed = true
	case "BIND_CONN_TO_SESSION", "FREE_STATEID": // The client reads no result.
	case "OPEN", "CREATE":
		return s.open(c)
	case "LOCK", "LOCKU":
		return s.lock(c, op)
	case "CLOSE":
		c.word()
		o, _ := s.state(c)
		if o == nil {
			return badStateID
		}
		s.closeFile(o)
		c.put(0, 0, 0, 0)
	case "READ", "WRITE", "SETATTR":
		if _, status := s.state(c); status != 0 && (op != "SETATTR" || c.args[7]&0x10 != 0) { // It sets the size.
			return status
		}
		return s.tree.run4(c, op)
	default:
		return s.tree.run4(c, op)
	}
	return 0
}

func (s *Server) exchangeID(c *compound) {
	const nonPNFS, confirmed = 0x10000, 0x80000000
	verifier, name, flags := string(c.take(8)), c.string(), uint32(nonPNFS|confirmed)
	if old := s.clients[name]; old == nil || old.verifier != verifier {
		if old != nil {
			delete(s.sessions, old.session)
			s.revoke(old)
		}
		s.lastID++
		s.clients[name], flags = &client{id: s.lastID, verifier: verifier}, nonPNFS
	}
	c.put64(s.clients[name].id)
	c.put(1, flags, 0, 0, 0)
	c.putString(s.tcp.Addr().String()) // the server's owner
	c.put(0, 0)
}

func (s *Server) hasOpens(c *client) bool {
	for _, o := range s.opens {
		if o.client == c {
			return true
		}
	}
	return false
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
	slots := cmp.Or(s.faults.Slots, Slots)
	switch sl := &c.session.slots[slotID]; {
	case c.session.client.expired:
		return expired
	case slotID >= slots:
		return badSlot
	case c.ops > maxOps:
		return tooManyOps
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
	c.put(number, slotID, slots-1, slots-1, 0)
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
		c.current, status = n.lookup4(c.string())
		if flavors := t.faults.Flavors; c.current == t.export && flavors != nil && !slices.Contains(flavors, c.flavor) {
			return wrongSec
		}
	case "SECINFO":
		c.put(uint32(len(t.faults.Flavors)))
		c.put(t.faults.Flavors...)
	case "GETATTR":
		t.putAttr4(c.call, n, c.bitmap())
	case "SETATTR":
		t.set(n, c.fattr4())
		c.put(0)
	case "ACCESS":
		want := c.word()
		c.put(want, n.access(want))
	case "READLINK":
		c.putString(string(n.data))
	case "READ":
		if status := n.wantRegular(); status != 0 {
			return status
		}
		data, eof := t.read(n, c.uint64(), c.word())
		c.putBool(eof)
		c.putData(data)
	case "WRITE":
		t.write(c.call, n, c.uint64(), c.word(), c.data())
	case "COMMIT":
		c.take(12)
		t.commit(c.call, n)
	case "MAKE":
		kind, target := c.word(), ""
		var major, minor uint32
		switch kind {
		case typeSymlink:
			target = c.string()
		case typeBlock, typeChar:
			major, minor = c.word(), c.word()
		}
		c.current, status = t.make(n, c.string(), kind, c.fattr4())
		c.current.data, c.current.major, c.current.minor = []byte(target), major, minor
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
		cookie, verifier, _, size, mask := c.uint64(), c.uint64(), c.word(), c.word(), c.bitmap()
		return t.list(c.call, n, cookie, verifier, size, func(name string, cookie uint64, e *node) {
			c.put64(cookie)
			c.putString(name)
			t.putAttr4(c.call, e, mask)
		})
	default:
		return NotSupp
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
		case 36, 37:
			id, _ := strconv.ParseUint(c.string(), 10, 32) // A name is taken as root.
			*map[int]**uint32{36: &attrs.uid, 37: &attrs.gid}[number] = new(uint32(id))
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
	longs := map[int]uint64{4: size, 20: uint64(n.id), 41: uint64(n.major)<<32 | uint64(n.minor), 22: 500, 23: 1000, 30: BlockSize, 31: BlockSize, 42: capacity / 4, 43: capacity / 2, 44: capacity, 45: size}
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
			c.putString(map[int]string{19: t.handle(n), 36: fmt.Sprint(n.uid), 37: fmt.Sprint(n.gid)}[number])
		}
	}
	setLength(uint32(len(c.resp.Msg) - start))
}
