package nfsd

import (
	"hash/maphash"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/xprt/internal/linger"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// A syncer makes the syncs of one file take turns. Storage may report a loss to only one
// of them, as fsync(2) does, and that one must have recorded it before another succeeds.
type syncer struct {
	begun  atomic.Uint64
	turn   sync.Mutex
	synced uint64 // the number of the last sync that worked
}

// do calls run in its turn. It leaves that out if a sync that began while it waited has
// worked, since that one has served it too.
func (s *syncer) do(run func() error) error {
	before := s.begun.Load()
	s.turn.Lock()
	defer s.turn.Unlock()
	if s.synced > before {
		return nil
	}
	number := s.begun.Add(1)
	err := run()
	if err == nil {
		s.synced = number
	}
	return err
}

// syncers has a syncer for each file that calls are committing.
type syncers struct {
	mu    sync.Mutex
	files map[Handle]*sharedSyncer
}

type sharedSyncer struct {
	syncer
	users int
}

var spareSyncers = sync.Pool{New: func() any { return new(sharedSyncer) }}

// do is [syncer.do] for the file with that handle.
func (t *syncers) do(h Handle, run func() error) error {
	t.mu.Lock()
	s := t.files[h]
	if s == nil {
		s = spareSyncers.Get().(*sharedSyncer)
		t.files[h] = s
	}
	s.users++
	t.mu.Unlock()
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if s.users--; s.users == 0 {
			delete(t.files, h)
			spareSyncers.Put(s)
		}
	}()
	return s.do(run)
}

// failuresOf counts the failures of a file, along with those of the few that share its hash.
func (s *Server) failuresOf(h Handle) *atomic.Uint64 {
	return &s.failures[maphash.String(s.handleSeed, string(h))%uint64(len(s.failures))]
}

// noteFailure changes the verifier, since a file may have lost what was written to it.
func (s *Server) noteFailure(h Handle) {
	s.verifier.Add(1) // first, so that whoever sees the failure gets the new verifier
	s.failuresOf(h).Add(1)
}

// A lossMark is the verifier at one moment, with a count that grows when one file may lose
// data. The verifier is the same for all files, as clients expect. The count tells whether a
// change of it concerns this one, so that a file that keeps failing does not hold up the rest.
type lossMark struct{ verifier, ofFile uint64 }

// mark returns the present mark. Neither term of the verifier ever falls, so no value comes twice.
func (s *Server) mark(h Handle) lossMark {
	ofFile, losses := s.failuresOf(h).Load(), s.backend.Losses()
	return lossMark{s.verifier.Load() + losses, ofFile + losses}
}

// commit makes a file stable. It returns the mark's verifier if the file has lost nothing
// since then, and otherwise a later one.
func (c *call) commit(h Handle, since lossMark) (verifier uint64, st status) {
	if conn := c.ctx; !c.s.info.NeverBlocks {
		// A Sync that was cut short would count as a failure, for other clients too.
		var stop func()
		c.ctx, stop = linger.Context(conn, c.req, linger.Default)
		defer func() {
			stop()
			c.ctx = conn
		}()
	}
	_ = c.s.syncers.do(h, func() error { // st has the error.
		// A Sync that fails or panics may have lost other clients' writes too, of which their
		// own Sync will not be told.
		harmless := false
		defer func() {
			if !harmless {
				c.s.noteFailure(h)
			}
		}()
		err := c.s.backend.Sync(c.ctx, &c.caller, h)
		switch st = c.status(err); st {
		case ok, proto.ErrStale, proto.ErrIsDir, proto.ErrInval: // In the last three there is no data to sync.
			harmless = true
		}
		return err
	})
	if now := c.s.mark(h); now.ofFile != since.ofFile {
		return now.verifier, st
	}
	return since.verifier, st
}
