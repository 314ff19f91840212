//go:build ibv && cgo && linux

package ibv

// maxTrash is how many registrations may wait in a queue pair's trash before whoever
// wants a new one has to empty it.
const maxTrash = 4

// The trash holds registrations that wait to be destroyed. That takes a system
// call each, so a goroutine does it while the poller carries on.
//
// A request that must not complete while some key still works holds a ticket: the
// value of added just after that key's registration came in. The key is dead once
// gone has reached the ticket.
type trash struct {
	list, spare []*registration
	added, gone uint64 // registrations so far: put in the trash, and destroyed
	sweeping    bool
	scheduled   bool
	run         func()
}

func (t *trash) pending() uint64 { return t.added - t.gone }

// discard drops a reference to r, which may be nil. If that dooms a key of the
// peer's, it returns a ticket, and otherwise 0.
func (q *qp) discard(r *registration) (ticket uint64) {
	if r == nil || !r.unref() {
		return 0
	}
	t := &q.trash
	t.list = append(t.list, r)
	t.added++
	if !t.scheduled && q.err == nil { // after an error, teardown sweeps
		t.scheduled = true
		go t.run()
	}
	if r.access&remoteAny == 0 {
		return 0
	}
	return t.added
}

func (q *qp) sweepInBackground() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.trash.list) > 0 {
		q.sweep()
	}
	q.trash.scheduled = false
}

// sweep returns once all that is in the trash now has been destroyed. It drops mu.
func (q *qp) sweep() {
	t := &q.trash
	for t.sweeping {
		q.changed.Wait()
	}
	if len(t.list) == 0 {
		return
	}
	list, added := t.list, t.added
	t.list, t.sweeping = t.spare, true
	var failure error
	q.unlocked(func() {
		for _, r := range list {
			if err := r.destroy(); err != nil {
				failure = err
			}
		}
	})
	clear(list)
	t.spare, t.sweeping = list[:0], false
	if failure != nil {
		q.fail(failure) // the key dies with the connection
	}
	if q.err == nil {
		t.gone = added
		if q.sq.head < q.sq.pushed && q.sq.request(q.sq.head).ticket != 0 || q.emulatedDue() {
			q.wake()
		}
	}
}
