//go:build ibv && cgo && linux

package ibv

import (
	"fmt"
	"math"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const (
	// Under a limit of less than ampleMemlock, nothing is registered before it is needed.
	ampleMemlock = 256 << 20

	// refusalLifetime is how long the kernel's refusal to lock more stands for the limit.
	refusalLifetime = time.Minute

	// mapPatience is how long Map waits for room. Its caller can then look for a
	// cancellation, and ask again.
	mapPatience = 100 * time.Millisecond

	// maxRegistering bounds the chunks that are being registered at once, since each holds a thread.
	maxRegistering = 64
)

// A need says what memory is to be locked for, and so how much of the limit it must
// leave to others. Chunks are held until a peer answers. If they could take all the
// room, a server in the same process could not answer, and no connection could post
// a Receive.
type need uint8

const (
	forMessage  need = iota // a Send, a Receive or the smallest piece, which may take all there is
	forTransfer             // a Read or Write, which can go in pieces, and leaves a sixteenth
	forChunk                // a key, which can wait, and leaves an eighth
)

// memlock is the process's account under RLIMIT_MEMLOCK.
var memlock = struct {
	locked  atomic.Int64 // in registrations, and by estimate in queues
	chunks  atomic.Int64 // the part of that which was locked for chunks
	limit   atomic.Int64
	exempt  atomic.Bool // the process seems to have CAP_IPC_LOCK
	refusal atomic.Pointer[refusal]

	// Chunks that wait for room take turns, so that small ones cannot starve a large one.
	waiters     atomic.Int32
	turn, freed chan struct{}

	registering chan struct{}
}{turn: make(chan struct{}, 1), freed: make(chan struct{}, 1), registering: make(chan struct{}, maxRegistering)}

// A refusal shows a limit from which the process seemed exempt, as when its CAP_IPC_LOCK
// is only that of a user namespace.
type refusal struct {
	bytes int64
	when  time.Time
}

// askKernel returns the limit. Tests on a stand-in replace it.
var askKernel = func() (bytes int64, exempt bool) {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // If either call fails, a refusal will tell.
	var caps [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return int64(min(limit.Cur, math.MaxInt64)), caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

func readMemlockLimit() {
	limit, exempt := askKernel()
	memlock.limit.Store(limit)
	memlock.exempt.Store(exempt)
}

// noteRefusal records that the kernel would not lock all that has been reserved.
func noteRefusal() {
	memlock.refusal.Store(&refusal{min(memlock.locked.Load(), ceiling()), time.Now()})
}

// ceiling returns the most bytes that the process is believed able to lock.
func ceiling() int64 {
	limit := int64(math.MaxInt64)
	if !memlock.exempt.Load() {
		limit = memlock.limit.Load()
	}
	if r := memlock.refusal.Load(); r != nil && time.Since(r.when) < refusalLifetime {
		return min(limit, r.bytes)
	}
	return limit
}

// memlockIsAmple believes in an exemption only once the process is well past its limit.
func memlockIsAmple() bool {
	limit := memlock.limit.Load()
	return ceiling() >= ampleMemlock && (limit >= ampleMemlock || memlock.locked.Load() > 2*limit)
}

// reserve enters size bytes in the account, unless they would take the room of others.
// The kernel alone judges a message, and the only chunk.
func reserve(size int, n need) bool {
	locked, limit := memlock.locked.Add(int64(size)), ceiling()
	fits := true
	switch n {
	case forChunk:
		fits = memlock.chunks.Add(int64(size)) == int64(size) || locked <= limit-limit/8
	case forTransfer:
		fits = locked <= limit-limit/16
	}
	if !fits {
		unreserve(size, n)
	}
	return fits
}

func unreserve(size int, n need) {
	memlock.locked.Add(-int64(size))
	if n == forChunk {
		memlock.chunks.Add(-int64(size))
	}
}

// announceRoom tells the chunk whose turn it is that some memory is free or idle.
func announceRoom() {
	if memlock.waiters.Load() > 0 {
		select {
		case memlock.freed <- struct{}{}:
		default:
		}
	}
}

// withRoom calls try, which locks about size bytes, until it has room or nothing
// idle is left to deregister.
func withRoom(size int, try func() error) error {
	for last := false; ; size = min(size, maxAlloc/2) * 2 {
		err := try()
		if last || !outOfMemlock(err) {
			return err
		}
		freed := evictSpans(size)
		freed += evictBlocks(size - freed)
		last = freed == 0 // another goroutine may have just made room
	}
}

// inTurn calls try, which locks size bytes for a chunk, after the chunks that are
// waiting for room. If patient is set, it waits for room itself, until done is closed
// or for mapPatience. If room may yet come, the error matches verbs.ErrWouldBlock.
func inTurn(size int, patient bool, done <-chan struct{}, try func() error) (err error) {
	final := func() bool { return !outOfMemlock(err) || int64(size) >= ceiling() }
	if memlock.waiters.Load() == 0 {
		memlock.registering <- struct{}{}
		err = try()
		<-memlock.registering
		if final() {
			return err
		}
	}
	if !patient {
		return verbs.ErrWouldBlock
	}
	memlock.waiters.Add(1)
	defer memlock.waiters.Add(-1)
	timeout := time.NewTimer(mapPatience)
	defer timeout.Stop()
	for turn, freed := memlock.turn, chan struct{}(nil); ; {
		select {
		case turn <- struct{}{}:
			defer func() { <-memlock.turn }()
			turn, freed = nil, memlock.freed
		case <-freed:
		case <-done:
			return verbs.ErrWouldBlock
		case <-timeout.C:
			withMargin := size + int(min(ceiling(), maxAlloc)/8)
			return fmt.Errorf("%w: %w", verbs.ErrWouldBlock, lockError(fmt.Sprintf("register %d bytes", size), withMargin, syscall.ENOMEM))
		}
		if err = try(); final() {
			return err
		}
	}
}
