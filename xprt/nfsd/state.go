package nfsd

import (
	"encoding/binary"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/logqueue"
	"github.com/xprtrdma/xprtrdma/xprt/internal/contain"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// courtesy is how long a client whose lease has run out keeps the opens and locks
// that nobody else asks for.
const courtesy = time.Hour

// reclaimPause is how long the grace time lasts, at least, after a reclaim.
const reclaimPause = 3 * time.Second

// state is all that the server knows of the clients of version 4.1. One lock guards
// it, and all that it refers to. That is never held over I/O or a call to the backend.
type state struct {
	cfg    *Config
	log    *logqueue.Queue
	roster *roster
	boot   uint32 // tells this server's state IDs from an earlier one's

	mu          sync.Mutex
	clients     map[uint64]*client
	confirmed   map[string]*client // by owner
	unconfirmed map[string]*client // by owner
	sessions    map[proto.SessionID]*session
	files       map[Handle]*openFile
	total       usage
	slots       int
	lastStateID uint64
	sweeper     *time.Timer // is set while there are clients
	releases    []func()    // for unlock to call

	// awaited has the clients from before the restart that have not yet finished
	// reclaiming. The grace time lasts while there are any, until graceEnd. Reclaims
	// can put that off as far as graceLimit.
	awaited              map[rosterKey]bool
	graceEnd, graceLimit time.Time
}

// usage counts what the Config bounds.
type usage struct{ opens, lockOwners, locks int }

// A client is one start of a client's machine (RFC 8881, section 2.4).
type client struct {
	id        uint64
	owner     string
	verifier  uint64
	principal principal
	key       rosterKey

	confirmed bool
	reclaimed bool // It has sent RECLAIM_COMPLETE.
	gone      bool // It has been dropped, though calls of its may still be running.
	renewed   time.Time
	running   int // calls

	// CREATE_SESSION has a reply cache of its own, with one slot.
	createSeq    uint32
	createResult []byte

	sessions int
	holdings map[[12]byte]*holding
	usage
}

// A principal is who made a client's record.
type principal struct {
	uid  uint32
	name string
}

// A holding is what a state ID names: an owner's open of a file, or a lock owner's
// locks under such an open.
type holding struct {
	id     proto.StateID
	client *client
	file   *openFile
	owner  string
	index  int // in the list that it has joined

	// An open has these.
	access, deny uint32
	release      func() // from Backend.Hold; may be nil
	lockOwners   []*holding

	// A lock owner has this.
	open *holding
}

// An openFile is a file that some client has open.
type openFile struct {
	handle Handle
	opens  []*holding
	locks  []lock
}

func newState(cfg *Config, dir string, log *logqueue.Queue) (*state, error) {
	r, err := loadRoster(dir, cfg.Lease)
	if err != nil {
		return nil, err
	}
	return &state{
		cfg:         cfg,
		log:         log,
		roster:      r,
		boot:        rand.Uint32(),
		clients:     make(map[uint64]*client),
		confirmed:   make(map[string]*client),
		unconfirmed: make(map[string]*client),
		sessions:    make(map[proto.SessionID]*session),
		files:       make(map[Handle]*openFile),
		awaited:     r.members(),
		graceEnd:    time.Now().Add(r.grace),
		graceLimit:  time.Now().Add(2 * r.grace),
	}, nil
}

// unlock unlocks the state, and then lets go of the files that have been closed.
func (s *state) unlock() {
	releases := s.releases
	s.releases = nil
	s.mu.Unlock()
	for _, release := range releases {
		s.letGo(release)
	}
}

// letGo ends a backend's hold. It contains a panic, since it may run on a timer's
// goroutine, and other holds may be waiting behind it.
func (s *state) letGo(release func()) {
	contain.Run(release, func(err error) {
		if err != nil {
			s.log.Log(slog.LevelError, "the backend failed to release a file", slog.Any("cause", err))
		}
	})
}

// close drops every client, but leaves it on the roster for the next server.
func (s *state) close() {
	s.roster.close()
	s.mu.Lock()
	defer s.unlock()
	for _, cl := range s.clients {
		s.drop(cl)
	}
	if s.sweeper != nil {
		s.sweeper.Stop()
	}
}

// inGrace reports whether clients may still be reclaiming (RFC 8881, section 8.4.2.1).
func (s *state) inGrace() bool {
	if len(s.awaited) > 0 && time.Now().After(s.graceEnd) {
		// Others may now take their locks, so they must not reclaim after another restart.
		for key := range s.awaited {
			s.roster.remove(key, true)
		}
		clear(s.awaited)
	}
	return len(s.awaited) > 0
}

// mayAcquire says whether a client may open or lock anything now.
func (s *state) mayAcquire(cl *client, reclaim bool) status {
	inGrace := s.inGrace()
	switch {
	case cl.gone:
		return proto.ErrBadSession
	case reclaim && (cl.reclaimed || !inGrace):
		return proto.ErrNoGrace
	case reclaim && !s.awaited[cl.key]:
		return proto.ErrReclaimBad
	case !reclaim && (inGrace || !cl.reclaimed):
		return proto.ErrGrace
	}
	// A client that has noticed the restart late is not cut off while it makes progress.
	if end := time.Now().Add(reclaimPause); reclaim && end.After(s.graceEnd) && end.Before(s.graceLimit) {
		s.graceEnd = end
	}
	return ok
}

// errAgain asks acquire to run its function again. It never reaches a client.
const errAgain status = 1<<32 - 1

// acquire runs grant, which gives the client an open or a lock, under the lock.
// The roster is then on disk, with this client and without any that has lost its
// state. So after a restart, only those can reclaim whose locks nobody else has had.
func (s *state) acquire(cl *client, reclaim bool, grant func() status) status {
	for {
		s.mu.Lock()
		st := s.mayAcquire(cl, reclaim)
		if st == ok {
			st = errAgain
			if s.roster.add(cl.key) {
				st = grant()
			}
		}
		s.unlock()
		if st != errAgain {
			return st
		}
		if st := s.saveRoster(); st != ok {
			return st
		}
	}
}

// saveRoster needs the lock not to be held.
func (s *state) saveRoster() status {
	err := s.roster.save()
	if err == nil {
		return ok
	}
	s.log.Log(slog.LevelError, "cannot save the list of clients, without which new ones cannot open a file", slog.Any("cause", err))
	if isPassing(err) {
		return proto.ErrDelay
	}
	return proto.ErrServerFault
}

// roomFor says whether a client may have more of what count gives and a setting limits.
// If there is no room but a client whose lease has run out has some, it evicts that
// client and returns errAgain.
func (s *state) roomFor(cl *client, more int, count func(usage) int, setting string, limit int) status {
	switch {
	case count(cl.usage)+more > max(limit/4, 1):
	case count(s.total)+more <= limit:
		return ok
	case s.evictOldest(func(other *client) bool { return count(other.usage) > 0 }):
		return errAgain
	}
	s.logLimit(setting, limit)
	return proto.ErrNoSpace
}

func (s *state) logLimit(setting string, limit int) {
	s.log.Log(slog.LevelWarn, "a client is refused for a limit", slog.String("setting", setting), slog.Int("limit", limit))
}

// evictOldest evicts the client that has been silent for longest, of those that have no
// lease and are worth it. It reports whether there was one.
func (s *state) evictOldest(worth func(*client) bool) bool {
	var oldest *client
	for _, cl := range s.clients {
		leased := cl.confirmed && !s.silentFor(cl, s.cfg.Lease)
		if !leased && worth(cl) && (oldest == nil || cl.renewed.Before(oldest.renewed)) {
			oldest = cl
		}
	}
	if oldest != nil {
		s.evict(oldest)
	}
	return oldest != nil
}

func (s *state) silentFor(cl *client, d time.Duration) bool {
	return cl.running == 0 && time.Since(cl.renewed) > d
}

// giveWay drops a client that stands in another's way if its lease has run out,
// and then returns errAgain. Otherwise it returns the refusal.
func (s *state) giveWay(cl *client, refusal status) status {
	if !s.silentFor(cl, s.cfg.Lease) {
		return refusal
	}
	s.evict(cl)
	return errAgain
}

// evict drops a client for good.
func (s *state) evict(cl *client) {
	if len(cl.holdings) > 0 {
		s.log.Log(slog.LevelWarn, "a client has lost its opens and locks", slog.String("client", cl.owner), slog.Duration("silent", time.Since(cl.renewed)))
	}
	if cl.confirmed {
		s.roster.remove(cl.key, len(cl.holdings) > 0 || s.awaited[cl.key])
		delete(s.awaited, cl.key)
	}
	s.drop(cl)
}

// drop frees all that a client has.
func (s *state) drop(cl *client) {
	for _, h := range cl.holdings {
		if h.open == nil {
			s.free(h)
		}
	}
	if cl.sessions > 0 {
		for _, session := range s.sessions {
			if session.client == cl {
				s.dropSession(session)
			}
		}
	}
	delete(s.clients, cl.id)
	if cl.confirmed {
		delete(s.confirmed, cl.owner)
	} else {
		delete(s.unconfirmed, cl.owner)
	}
	cl.gone = true
}

// add adds a new client, if need be in the place of one that has no lease. It reports
// whether there was room.
func (s *state) add(cl *client) bool {
	if len(s.clients) >= s.cfg.MaxClients && !s.evictOldest(func(*client) bool { return true }) {
		s.logLimit("MaxClients", s.cfg.MaxClients)
		return false
	}
	s.clients[cl.id], s.unconfirmed[cl.owner] = cl, cl
	if s.sweeper == nil {
		s.sweeper = time.AfterFunc(s.cfg.Lease, s.sweep)
	}
	return true
}

// sweep runs once in each lease, and drops the clients that have gone away.
func (s *state) sweep() {
	s.mu.Lock()
	for _, cl := range s.clients {
		if s.silentFor(cl, s.cfg.Lease+courtesy) || len(cl.holdings) == 0 && s.silentFor(cl, 2*s.cfg.Lease) {
			s.evict(cl)
		}
	}
	s.inGrace()
	if len(s.clients) > 0 {
		s.sweeper.Reset(s.cfg.Lease)
	} else {
		s.sweeper = nil
	}
	s.unlock()
	s.saveRoster()
}

// newHolding returns one whose state ID is yet to be advanced.
func (s *state) newHolding(cl *client, f *openFile, owner []byte) *holding {
	h := &holding{client: cl, file: f, owner: string(owner)}
	s.lastStateID++
	binary.BigEndian.PutUint32(h.id.Other[:], s.boot)
	binary.BigEndian.PutUint64(h.id.Other[4:], s.lastStateID)
	cl.holdings[h.id.Other] = h
	return h
}

// advance notes a change to a holding, and returns its new state ID.
func (h *holding) advance() proto.StateID {
	h.id.Seq = max(h.id.Seq+1, 1) // 0 stands for the latest, so it is skipped.
	return h.id
}

// free ends an open with its lock owners and their locks, or one lock owner.
func (s *state) free(h *holding) {
	cl, f := h.client, h.file
	delete(cl.holdings, h.id.Other)
	if h.open != nil || len(h.lockOwners) > 0 {
		before := len(f.locks)
		f.locks = trim(slices.DeleteFunc(f.locks, func(l lock) bool { return l.holder == h || l.holder.open == h }))
		s.count(cl, usage{locks: len(f.locks) - before})
	}
	if h.open != nil {
		h.open.lockOwners = h.leave(h.open.lockOwners)
		s.count(cl, usage{lockOwners: -1})
		return
	}
	for _, owner := range h.lockOwners {
		delete(cl.holdings, owner.id.Other)
	}
	if f.opens = h.leave(f.opens); len(f.opens) == 0 {
		delete(s.files, f.handle)
	}
	if h.release != nil {
		s.releases = append(s.releases, h.release)
	}
	s.count(cl, usage{opens: -1, lockOwners: -len(h.lockOwners)})
}

// join adds a holding to its file's opens, or to its open's lock owners.
func (h *holding) join(list []*holding) []*holding {
	h.index = len(list)
	return append(list, h)
}

// leave undoes join, in a time that does not grow with the list.
func (h *holding) leave(list []*holding) []*holding {
	last := len(list) - 1
	list[h.index] = list[last]
	list[h.index].index = h.index
	list[last] = nil
	return trim(list[:last])
}

// trim frees the spare room of a list that has shrunk, which no bound counts.
func trim[T any](list []T) []T {
	if cap(list) > 4*len(list)+8 {
		return append([]T(nil), list...)
	}
	return list
}

func (s *state) count(cl *client, more usage) {
	for _, u := range [...]*usage{&s.total, &cl.usage} {
		u.opens += more.opens
		u.lockOwners += more.lockOwners
		u.locks += more.locks
	}
}

// find returns the client's holding with that state ID (RFC 8881, section 8.2.4).
func (cl *client) find(id proto.StateID) (*holding, status) {
	h := cl.holdings[id.Other]
	switch {
	case h == nil:
		return nil, proto.ErrBadStateID
	case id.Seq == 0 || id.Seq == h.id.Seq:
		return h, ok
	case int32(id.Seq-h.id.Seq) < 0:
		return nil, proto.ErrOldStateID
	}
	return nil, proto.ErrBadStateID
}
