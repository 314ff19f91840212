//go:build ibv && cgo && linux

package ibv

// #cgo noescape xr_poll
// #cgo nocallback xr_poll
// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/spin"
)

const (
	// A new group has room for an eighth as many queue pairs as there are, or fewer
	// on a host with many cores, and for at most maxMembers. So a few connections have a
	// poller each, and among many, one interrupt and one poll serve several.
	minGroups  = 8
	maxMembers = 64

	// A queue pair whose turn has taken longer than slowTurn has its next on a goroutine
	// of its own. A poller that spends stuckTurn to twice that on one turn is replaced.
	slowTurn  = 250 * time.Microsecond
	stuckTurn = 2 * time.Millisecond

	// cqeBytes is what a card locks for each entry of a completion queue.
	cqeBytes = 64
)

// The ID of a request holds these flags, then the number of its queue pair within
// the group, and in its low half the request's own number.
const (
	recvBit     = 1 << 63 // a failed completion has no opcode
	pieceBit    = 1 << 62
	memberShift = 32
	memberMask  = 1<<30 - 1
)

// A group is a completion queue, the queue pairs that use it, and a goroutine that
// polls it and gives them their turns. Locks are taken in the order pollMu, a queue
// pair's mu, mu.
type group struct {
	dev     *device
	kin     kin
	shared  bool // there is room for more than one queue pair
	cq      *C.struct_ibv_cq
	channel *C.struct_ibv_comp_channel
	entries int

	// Guarded by the device's groupsMu.
	room, size int // entries that are not promised, and queue pairs

	pollMu     sync.Mutex
	wcs        *[batchSize]C.struct_ibv_wc
	members    map[uint64]*qp
	lastMember uint64

	mu       sync.Mutex
	due      ring[*qp]
	poller   *poller // nil once the group is closing
	pollers  sync.WaitGroup
	turns    uint64      // counts the starts and the ends of the poller's turns, so it is odd during one
	watchdog *time.Timer // in a shared group
	watching bool
	watched  uint64 // turns, when the watchdog last looked
}

// kin says which queue pairs may be in one group. Clients and servers are kept apart,
// so that neither waits for the other's handlers.
type kin struct {
	provider *Provider
	passive  bool
}

// A poller is a goroutine of a group. Each has its own copy of the channel's
// descriptor, because it holds that file's lock while it runs handlers.
type poller struct {
	events *eventFile
	policy spin.Policy

	sleeping, interrupted bool // guarded by the group's mu
}

// joinGroup finds q a group with room for both its queues, which it shortens if it has to.
func (q *qp) joinGroup(want *C.struct_ibv_qp_cap) (err error) {
	d, k := q.dev, kin{q.provider, q.passive}
	d.groupsMu.Lock()
	defer d.groupsMu.Unlock()
	var best *group
	var population, open int
	for _, g := range d.groups[k] {
		population += g.size
		if g.room >= slots(want) {
			open++
			if best == nil || g.size < best.size {
				best = g
			}
		}
	}
	// Connections that open together may well be busy together, so they are spread over the cores.
	if procs := runtime.GOMAXPROCS(0); open < procs {
		size := min(population/max(2*procs, minGroups), maxMembers, int(d.attr.max_cqe)/slots(want))
		if g, e := d.newGroup(k, max(size, 1), want); e == nil {
			d.groups[k], best = append(d.groups[k], g), g
		} else if best == nil {
			return e
		}
	}
	q.group, q.entries = best, slots(want)
	best.room -= q.entries
	best.size++

	best.pollMu.Lock()
	defer best.pollMu.Unlock()
	for q.member == 0 || best.members[q.member] != nil {
		best.lastMember++
		q.member = best.lastMember & memberMask
	}
	best.members[q.member] = q
	return nil
}

// newGroup makes a group for that many queue pairs of those sizes, or if it must, for
// one with shorter queues.
func (d *device) newGroup(k kin, size int, want *C.struct_ibv_qp_cap) (_ *group, err error) {
	vector, vectors := int(k.provider.sys.groups.Add(1)&math.MaxInt32), max(int(d.context.num_comp_vectors), 1)
	if list := k.provider.cfg.CompletionVectors; len(list) == 0 {
		vector %= vectors
	} else if vector = list[vector%len(list)]; vector >= vectors {
		return nil, fmt.Errorf("ibv: Config.CompletionVectors holds %d, and %s has vectors 0 to %d", vector, d.name, vectors-1)
	}
	g := &group{dev: d, kin: k, wcs: new([batchSize]C.struct_ibv_wc), members: make(map[uint64]*qp)}
	if g.channel, err = C.ibv_create_comp_channel(d.context); g.channel == nil {
		return nil, stepError("create a completion channel", err)
	}
	defer func() {
		if err != nil {
			g.close()
		}
	}()
	for g.cq == nil {
		entries := size * slots(want)
		err = withRoom(entries*cqeBytes, func() (err error) {
			if g.cq, err = C.ibv_create_cq(d.context, C.int(entries), nil, g.channel, C.int(vector)); g.cq != nil {
				return nil
			}
			return cmp.Or(err, errNoReason)
		})
		switch {
		case err == nil:
			g.entries, g.room, g.shared = entries, entries, size > 1
			reserve(entries*cqeBytes, forMessage)
		case size > 1:
			size /= 2
		case !halveDepth(want):
			return nil, lockError("create a completion queue on "+d.name, entries*cqeBytes, err)
		}
	}
	if err := errnoOf(C.ibv_req_notify_cq(g.cq, 0)); err != nil {
		return nil, stepError("arm the completion queue", err)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return g, g.startPoller()
}

// stopReaping makes the group ignore q's completions from now on.
func (q *qp) stopReaping() {
	g := q.group
	g.pollMu.Lock()
	defer g.pollMu.Unlock()
	delete(g.members, q.member)
}

// leaveGroup follows the destruction of the device's queue pair.
func (q *qp) leaveGroup() {
	d, g := q.dev, q.group
	q.stopReaping()
	g.drain() // Some drivers leave its completions in the queue, where they take up room.
	d.groupsMu.Lock()
	g.room += q.entries
	g.size--
	last := g.size == 0
	if last {
		if d.groups[g.kin] = slices.DeleteFunc(d.groups[g.kin], func(x *group) bool { return x == g }); len(d.groups[g.kin]) == 0 {
			delete(d.groups, g.kin)
		}
	}
	d.groupsMu.Unlock()
	if last {
		g.close()
	}
}

// close frees a group that has no members. Errors are not looked at: they come only
// from a device that has gone.
func (g *group) close() {
	g.mu.Lock()
	if g.poller != nil {
		g.rouse()
		g.poller = nil
	}
	if g.watchdog != nil {
		g.watchdog.Stop()
	}
	g.mu.Unlock()
	g.pollers.Wait()
	if g.cq != nil {
		C.ibv_destroy_cq(g.cq)
		unreserve(g.entries*cqeBytes, forMessage)
	}
	// A card that has gone cannot destroy the completion queue, and libibverbs
	// then keeps the channel open.
	if C.ibv_destroy_comp_channel(g.channel) != 0 {
		syscall.Close(int(g.channel.fd))
	}
}

// startPoller starts a poller, in place of any other. mu is held.
func (g *group) startPoller() error {
	events, err := newEventFile(int(g.channel.fd), "completion channel")
	if err != nil {
		return err
	}
	g.poller = &poller{events: events, policy: spin.Policy{Off: g.kin.provider.cfg.NoPolling}}
	g.turns += g.turns & 1
	g.pollers.Add(1)
	go g.run(g.poller)
	return nil
}

func (g *group) run(p *poller) {
	finished := false
	defer func() {
		if !finished { // A handler has ended the goroutine.
			g.mu.Lock()
			defer g.mu.Unlock()
			g.endTurn(p)
			go g.run(p)
			return
		}
		p.policy.Got()
		p.events.close()
		g.pollers.Done()
	}()
	work := func(uintptr) bool { return g.work(p) }
	for !finished {
		err := p.events.serve(work)
		if finished = err == nil; !finished && !errors.Is(err, os.ErrDeadlineExceeded) {
			g.failAll(stepError("wait for completions on "+g.dev.name, err))
			time.Sleep(stuckTurn)
			finished = g.work(p) // The members need their last turns.
		}
		g.stopSleeping(p)
	}
}

// work polls and gives turns until there is nothing to do, and reports whether p is
// no longer the group's poller.
//
// The event that woke it is taken, and the queue armed again, only when it is about to
// sleep. So that system call delays no handler, and what completes meanwhile raises no
// interrupt.
func (g *group) work(p *poller) (dismissed bool) {
	g.stopSleeping(p)
	for arm, armed := false, false; ; {
		full := g.poll(arm) == batchSize
		arm, armed = false, armed || arm
		if g.giveTurns(p) || full {
			continue
		}
		again := p.policy.Again()
		arm = !again && !armed
		g.mu.Lock()
		dismissed = g.poller != p
		p.sleeping = !again && armed && g.due.len() == 0
		done := p.sleeping || dismissed
		g.mu.Unlock()
		if done {
			return dismissed
		}
	}
}

// giveTurns serves the queue pairs that are due, and reports whether more are.
func (g *group) giveTurns(p *poller) (more bool) {
	served, alone := false, true
	g.mu.Lock()
	for end := g.due.tail; g.poller == p && g.due.head < end; {
		q := g.due.pop()
		g.turns++
		g.watch()
		g.mu.Unlock()
		p.policy.Got()
		served, alone = true, q.takeTurn() && alone
		g.mu.Lock()
		g.endTurn(p)
	}
	more = g.poller == p && g.due.len() > 0
	g.mu.Unlock()
	if served {
		p.policy.Alone = alone
	}
	return more
}

// endTurn counts the end of a turn, unless p has been replaced during it. mu is held.
func (g *group) endTurn(p *poller) {
	if g.poller == p {
		g.turns++
	}
}

// schedule gives q a turn.
func (g *group) schedule(q *qp) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.due.push(q)
	g.rouse()
}

// rouse wakes the poller if it sleeps. mu is held.
func (g *group) rouse() {
	if p := g.poller; p.sleeping && !p.interrupted {
		p.interrupted = true
		p.events.interrupt()
	}
}

func (g *group) stopSleeping(p *poller) {
	g.mu.Lock()
	defer g.mu.Unlock()
	p.sleeping = false
	if p.interrupted {
		p.interrupted = false
		p.events.resume()
	}
}

// watch makes sure that the watchdog of a shared group runs. mu is held.
func (g *group) watch() {
	if !g.shared || g.watching {
		return
	}
	g.watching, g.watched = true, g.turns
	if g.watchdog == nil {
		g.watchdog = time.AfterFunc(stuckTurn, g.replaceIfStuck)
	} else {
		g.watchdog.Reset(stuckTurn)
	}
}

// replaceIfStuck leaves a poller to the handler that is holding it up, so that the
// other queue pairs go on. It rests once the group is idle.
func (g *group) replaceIfStuck() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.watching = false
	moved, inTurn := g.turns != g.watched, g.turns&1 == 1
	switch {
	case g.poller == nil:
	case moved:
		g.watch()
	case inTurn && g.startPoller() != nil: // There may be a descriptor for it next time.
		g.watch()
	}
}

// poll hands a batch of completions to their queue pairs, and returns its size. Any
// goroutine may call it that holds no queue pair's lock. Only a poller may set arm, which
// first takes the channel's event and arms the queue.
func (g *group) poll(arm bool) int {
	var takeEvent C.int
	if arm {
		takeEvent = 1
	}
	g.pollMu.Lock()
	n := C.xr_poll(g.cq, &g.wcs[0], takeEvent)
	for wcs := g.wcs[:max(n, 0)]; len(wcs) > 0; {
		member, run := memberOf(&wcs[0]), 1
		for run < len(wcs) && memberOf(&wcs[run]) == member {
			run++
		}
		if q := g.members[member]; q != nil {
			q.reap(wcs[:run])
		}
		wcs = wcs[run:]
	}
	g.pollMu.Unlock()
	if n < 0 {
		g.failAll(stepError("poll for completions on "+g.dev.name, errnoOf(n)))
	}
	return int(n)
}

func memberOf(wc *C.struct_ibv_wc) uint64 { return uint64(wc.wr_id) >> memberShift & memberMask }

// drain polls until all completions that are in the queue now have been handed out.
func (g *group) drain() {
	for left := g.entries; left > 0 && g.poll(false) == batchSize; {
		left -= batchSize
	}
}

func (g *group) failAll(cause error) {
	g.pollMu.Lock()
	defer g.pollMu.Unlock()
	for _, q := range g.members {
		q.Disconnect(cause)
	}
}
