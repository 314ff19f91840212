package frwr

import (
	"iter"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Set is the memory regions of one I/O, all from one [Pool]. The zero value
// is empty. A Set is not safe for concurrent use. It may be moved by
// assignment, if only the new copy is used afterwards.
type Set struct {
	mrs          mrList
	live         int  // MRs whose keys the peer has not invalidated
	invalidating bool // Invalidate has built their LOCAL_INVs
	answered     bool
}

// Answered notes that the peer has answered an I/O for which [Pool.Revoke] is under
// way, and so will not use its keys again.
func (s *Set) Answered() { s.answered = true }

// Len is the number of keys in s that the peer has not invalidated.
func (s *Set) Len() int { return s.live }

// Regions yields the regions that Len counts. They come in the order in which
// they were mapped, which is also the order of the requests in a chain.
func (s *Set) Regions() iter.Seq[verbs.Region] {
	return func(yield func(verbs.Region) bool) {
		for m := s.mrs.first; m != nil; m = m.next {
			if !m.peerRevoked && !yield(m.region) {
				return
			}
		}
	}
}

// Copied reports whether all those regions are the provider's copies of their buffers.
// See [verbs.Region.Copied].
func (s *Set) Copied() bool {
	for region := range s.Regions() {
		if !region.Copied {
			return false
		}
	}
	return true
}

// Register returns a chain to post: a REG_MR for each MR of s, and then send,
// which may itself be a chain, or nil. The REG_MRs belong to the MRs. The caller
// may set their Flags and Done, and must post them before s is released.
//
// If posting the chain fails, some of the keys may be valid. Unmap s as usual.
func (s *Set) Register(send *verbs.SendWR) *verbs.SendWR {
	if s.mrs.first == nil {
		return send
	}
	for m := s.mrs.first; m != nil; m = m.next {
		wr := m.prepare(&m.reg, verbs.OpRegMR, 0)
		if wr.Next = send; m.next != nil {
			wr.Next = &m.next.reg
		}
	}
	return &s.mrs.first.reg
}

// prepare sets every field of one of m's requests that a caller may have changed.
func (m *mr) prepare(wr *verbs.SendWR, op verbs.Opcode, flags verbs.SendFlags) *verbs.SendWR {
	wr.Op, wr.Flags, wr.CID, wr.MR, wr.Done, wr.Next = op, flags, m.cid, m.MR, nil, nil
	return wr
}

// RemoteInvalidated notes that the peer's Send With Invalidate named key, so
// that the key needs no LOCAL_INV. It reports whether the key is one of s. If it
// is not, the peer has broken another I/O's key, and the caller should end the
// connection.
func (s *Set) RemoteInvalidated(key uint32) bool {
	for m := s.mrs.first; m != nil; m = m.next {
		if m.region.Key != key {
			continue
		}
		if !m.peerRevoked && !s.invalidating {
			m.peerRevoked = true
			s.live--
		}
		return true
	}
	return false
}

// Invalidate returns a chain of LOCAL_INVs for the caller to post, one for each
// key that Len counts, or nil if there is none. Each request has flags, such as
// [verbs.Fence] or [verbs.Detach]. The last is signalled, and done receives its
// completion.
//
// If that completion is a success, the peer cannot reach the buffers, and s can
// be released. If it is an error, or if the chain is posted only in part, the
// buffers are safe only when the queue pair has been closed. [Pool.UnmapAsync]
// and [Pool.UnmapSync] deal with those cases themselves.
func (s *Set) Invalidate(flags verbs.SendFlags, done func(*verbs.WC)) *verbs.SendWR {
	s.invalidating = true
	if flags&verbs.Detach != 0 {
		flags |= verbs.Signaled // which the verbs require of every detach
	}
	var first, last *verbs.SendWR
	for m := s.mrs.first; m != nil; m = m.next {
		if m.peerRevoked {
			continue
		}
		wr := m.prepare(&m.inv, verbs.OpLocalInv, flags)
		if first == nil {
			first = wr
		} else {
			last.Next = wr
		}
		last = wr
	}
	if last != nil {
		last.Flags, last.Done = flags|verbs.Signaled, done
	}
	return first
}
