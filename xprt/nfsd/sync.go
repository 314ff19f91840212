package nfsd

import (
	"sync"
	"sync/atomic"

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

// writeVerifier changes whenever data that was not yet stable may have been lost.
// Neither of its terms ever falls, so no value comes twice.
func (s *Server) writeVerifier() uint64 { return s.verifier.Load() + s.backend.Losses() }

// commit makes a file stable. A Sync that fails or panics may have lost other clients'
// writes too, of which their own Sync will not be told, so it changes the verifier.
func (c *call) commit(h Handle) (verifier uint64, st status) {
	_ = c.s.syncers.do(h, func() error { // st has the error.
		harmless := false
		defer func() {
			if !harmless {
				c.s.verifier.Add(1)
			}
		}()
		err := c.s.backend.Sync(c.ctx, &c.caller, h)
		switch st = c.status(err); st {
		case ok, proto.ErrStale, proto.ErrIsDir, proto.ErrInval: // In the last three there is no data to sync.
			harmless = true
		}
		return err
	})
	return c.s.writeVerifier(), st
}
