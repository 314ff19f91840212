package frwr

import (
	"fmt"
	"sync"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// A Pool holds the memory regions of one queue pair. It makes them as they are
// needed, and closing the queue pair destroys them. It is safe for concurrent
// use, and holds no lock while it calls the provider.
type Pool struct {
	qp     verbs.QP
	poster Poster
	sendCQ uint32
	caps   verbs.Caps

	mu          sync.Mutex
	free        mrList // reused oldest first, so that a key comes round as late as possible
	size, inUse int
}

// An mr is a memory region with the two work requests that act on it, so that
// building a chain allocates nothing.
type mr struct {
	verbs.MR
	pool        *Pool
	next        *mr
	cid         verbs.CID
	region      verbs.Region
	peerRevoked bool // the peer's Send With Invalidate named region.Key
	reg, inv    verbs.SendWR

	// The first MR of an async unmap holds the unmap's state.
	unmapping Set
	unmapped  func(error)
	onLast    func(*verbs.WC) // lastInvalidated, bound once
}

// An mrList is a queue of MRs, linked through them.
type mrList struct{ first, last *mr }

func (l *mrList) append(other mrList) {
	if l.first == nil {
		l.first = other.first
	} else {
		l.last.next = other.first
	}
	l.last = other.last
}

// A Poster posts the chains of LOCAL_INVs that a Pool builds. A queue pair is one.
//
// A caller that manages its own send queue can be another. If it closes the queue
// pair after any failed request, it need not report those: the unmap that waits for
// one then never calls back, and it is Close that makes the buffers safe.
type Poster interface {
	PostSend(wr *verbs.SendWR) (bad *verbs.SendWR, err error)
}

// NewPool returns an empty pool for qp.
func NewPool(qp verbs.QP) *Pool { return NewPoolOn(qp, qp) }

// NewPoolOn returns an empty pool for qp that posts by way of poster.
func NewPoolOn(qp verbs.QP, poster Poster) *Pool {
	info := qp.Info()
	return &Pool{qp: qp, poster: poster, sendCQ: info.SendCQ, caps: info.Caps}
}

// Size returns how many MRs the pool has made, and how many of them are in sets.
func (p *Pool) Size() (total, inUse int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.size, p.inUse
}

// Map adds an MR with a new key to s, and returns what the peer must be told to
// reach buf. A device may take only the start of buf, as the region's Len then
// shows; call Map again for the rest. buf must not be empty.
//
// If Map fails, s is unchanged.
func (p *Pool) Map(s *Set, buf []byte, access verbs.Access) (verbs.Region, error) {
	if s.invalidating {
		return verbs.Region{}, fmt.Errorf("%w: the set has been invalidated; release it before it is used again", verbs.ErrInvalidRequest)
	}
	m, err := p.get()
	if err != nil {
		return verbs.Region{}, fmt.Errorf("allocating a memory region: %w", err)
	}
	if m.region, err = m.Map(buf, access); err != nil {
		p.put(mrList{m, m})
		return verbs.Region{}, fmt.Errorf("mapping %d bytes: %w", len(buf), err)
	}
	s.mrs.append(mrList{m, m})
	s.live++
	return m.region, nil
}

func (p *Pool) get() (*mr, error) {
	p.mu.Lock()
	m := p.free.first
	if m != nil {
		p.free.first, m.next = m.next, nil
		p.inUse++
	}
	p.mu.Unlock()
	if m != nil {
		return m, nil
	}

	region, err := p.qp.AllocMR()
	if err != nil {
		return nil, err
	}
	m = &mr{MR: region, pool: p, cid: verbs.CID{Queue: p.sendCQ, Completion: region.ID()}}
	m.onLast = m.lastInvalidated
	p.mu.Lock()
	defer p.mu.Unlock()
	p.size++
	p.inUse++
	return m, nil
}

// Release gives the MRs of s back to the pool, and leaves s empty. Their keys
// must be out of the peer's reach: they were never registered, or they have
// been invalidated, or the queue pair is closed.
func (p *Pool) Release(s *Set) {
	mrs := s.mrs
	*s = Set{}
	if mrs.first != nil {
		p.put(mrs)
	}
}

func (p *Pool) put(mrs mrList) {
	n := 0
	for m := mrs.first; m != nil; m = m.next {
		m.Unmap()
		m.peerRevoked = false
		n++
	}
	p.mu.Lock()
	p.free.append(mrs)
	p.inUse -= n
	p.mu.Unlock()
}
