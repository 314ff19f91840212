package nfstest

import (
	"fmt"
	"slices"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// An open is a file that one owner of a client has open. Its locks share its ID.
type open struct {
	id     string
	client *client
	owner  string
	node   *node
	locks  []nfs.Lock
}

const anonymous = "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

// Opens counts the files that clients have open.
func (s *Server) Opens() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.opens)
}

// Expire ends the clients' leases. As Ganesha does, it keeps their sessions for now.
func (s *Server) Expire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.clients {
		c.expired = true
	}
	s.revoke(nil)
}

// Revoke drops the opens and locks, and keeps the clients.
func (s *Server) Revoke() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.revoke(nil)
}

// revoke drops the opens of one client, or for nil, of all.
func (s *Server) revoke(c *client) {
	for _, o := range s.opens {
		if c == nil || o.client == c {
			s.closeFile(o)
		}
	}
}

func (s *Server) closeFile(o *open) {
	o.node.opens--
	delete(s.opens, o.id)
}

// state decodes a state ID. The anonymous one gives nil.
func (s *Server) state(c *compound) (*open, Status) {
	sequence, id := c.word(), string(c.take(12))
	if id == anonymous && sequence == 1 && c.opened != nil {
		return c.opened, 0
	}
	if o := s.opens[id]; o != nil && o.client == c.session.client && o.node == c.current {
		return o, 0
	}
	if id == anonymous && !s.faults.NoAnonymous {
		return nil, 0
	}
	return nil, badStateID
}

func (o *open) putID(c *compound) {
	c.put(1)
	c.resp.Msg = append(c.resp.Msg, o.id...)
}

// opCreates reports whether the OPEN whose arguments come next makes a file.
func opCreates(c call) bool {
	c.take(20)
	c.string()
	return c.word() != 0
}

func (s *Server) open(c *compound) (status Status) {
	const claimName, claimPrevious = 0, 1
	_, access, _, _, owner := c.word(), c.word()&3, c.word(), c.uint64(), c.string()
	var attrs settable
	create := c.word() != 0
	if create {
		var verifier uint64
		if c.word() >= exclusive {
			verifier = c.uint64()
		}
		attrs = c.fattr4()
		attrs.verifier = verifier
	}
	switch claim, client := c.word(), c.session.client; {
	case claim == claimPrevious:
		if c.word(); s.faults.NoGrace || client.reclaimed {
			return noGrace
		}
	case !client.reclaimed:
		return Grace
	case claim == claimName && create:
		c.current, status = s.tree.make(c.current, c.string(), typeRegular, attrs)
	case claim == claimName:
		c.current, status = c.current.lookup4(c.string())
	}
	n := c.current
	if status == 0 {
		status = n.wantRegular()
	}
	if want := access&1 | access&2<<1; status == 0 && !create && n.access(want) != want {
		status = Access
	}
	if status != 0 {
		return status
	}
	c.opened = &open{client: c.session.client, owner: owner, node: n}
	for _, o := range s.opens {
		if o.node == n && o.client == c.opened.client && o.owner == owner {
			c.opened = o
		}
	}
	if c.opened.id == "" {
		s.lastID++
		c.opened.id = fmt.Sprintf("%012d", s.lastID)
		s.opens[c.opened.id] = c.opened
		n.opens++
	}
	c.opened.putID(c)
	c.put(0, 0, 0, 0, 0, 0, 0, 3, 0) // no change or flags or attributes, and a delegation not wanted
	return 0
}

// lock serves LOCK and LOCKU. It frees only whole locks.
func (s *Server) lock(c *compound, op string) Status {
	l, reclaim := nfs.Lock{Shared: c.word() == 1}, c.word() != 0
	var o *open
	var status Status
	if op == "LOCKU" {
		o, status = s.state(c)
	}
	l.Offset, l.Length = int64(c.uint64()), int64(min(c.uint64(), 1<<62))
	if op == "LOCK" {
		first := c.word() != 0
		if first {
			c.word()
		}
		o, status = s.state(c)
		if c.word(); first {
			c.take(8)
			c.string()
		}
	}
	overlaps := func(other nfs.Lock) bool {
		return l.Offset < other.Offset+other.Length && other.Offset < l.Offset+l.Length
	}
	switch {
	case o == nil:
		return max(status, badStateID)
	case op == "LOCKU":
		o.locks = slices.DeleteFunc(o.locks, overlaps)
	case reclaim && s.faults.NoGrace:
		return noGrace
	default:
		for _, other := range s.opens {
			if other != o && other.node == o.node && slices.ContainsFunc(other.locks, func(held nfs.Lock) bool {
				return overlaps(held) && (!held.Shared || !l.Shared)
			}) {
				c.put(0, 0, 0, 0, 1, 0, 0, 0) // It says nothing of the holder.
				return denied
			}
		}
		replaced := func(held nfs.Lock) bool { return held.Offset == l.Offset && held.Length == l.Length }
		o.locks = append(slices.DeleteFunc(o.locks, replaced), l)
	}
	o.putID(c)
	return 0
}
