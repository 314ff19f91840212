package nfstest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// Sharing has two mounts of one empty directory take turns at random. What one has
// closed or unlocked, the other must find when it opens or locks, while directories are
// renamed and the server restarts.
type Sharing struct {
	Seed         uint64
	Steps, MaxIO int

	// Restart restarts the server. It is called Restarts times, while a file has data
	// that is not yet stable, and in version 4.1 a lock.
	Restart  func()
	Restarts int

	// Graceless says that the server lets no lock be claimed back.
	Graceless bool
}

type sharingRun struct {
	Sharing
	t      *testing.T
	rand   *rand.Rand
	mounts [2]*nfs.FS
	want   []byte // in the shared file
	count  int    // in the counter
}

const (
	sharedDir  = "top/current"
	sharedFile = sharedDir + "/inner/f"
)

// Run takes two mounts of one version.
func (s Sharing) Run(t *testing.T, a, b *nfs.FS) {
	r := &sharingRun{Sharing: s, t: t, rand: rand.New(rand.NewPCG(s.Seed, 0)), mounts: [2]*nfs.FS{a, b}}
	r.makeDirectory()
	Must(t, a.WriteFile(t.Context(), "counter", []byte("0"), 0o644))
	for step := 1; step <= s.Steps; step++ {
		if r.rand.IntN(2) == 0 {
			slices.Reverse(r.mounts[:])
		}
		switch choice := r.rand.IntN(6); {
		case step%(s.Steps/(s.Restarts+1)+1) == 0:
			r.write(true)
		case choice == 0:
			Must(t, r.mounts[0].Rename(t.Context(), sharedDir, fmt.Sprint("top/old", step)))
			r.makeDirectory()
		case choice == 1 && a.Version() != "3":
			r.countTogether()
		default:
			r.write(false)
		}
		f, err := r.mounts[1].Open(t.Context(), sharedFile)
		Must(t, err)
		got, err := io.ReadAll(f)
		if Must(t, errors.Join(err, f.Close())); !bytes.Equal(got, r.want) {
			t.Fatalf("seed %d, step %d: the other mount finds %d bytes, and not the %d that were closed", s.Seed, step, len(got), len(r.want))
		}
	}
}

func (r *sharingRun) makeDirectory() {
	r.want = Noise(1 + r.rand.IntN(100))
	Must(r.t, r.mounts[0].MkdirAll(r.t.Context(), sharedDir+"/inner", 0o755))
	Must(r.t, r.mounts[0].WriteFile(r.t.Context(), sharedFile, r.want, 0o644))
}

// write changes a part of the shared file, in small pieces.
func (r *sharingRun) write(restart bool) {
	t, offset, data := r.t, r.rand.IntN(len(r.want)), Noise(1+r.rand.IntN(r.MaxIO))
	f, err := r.mounts[0].OpenFile(t.Context(), sharedFile, os.O_RDWR, 0)
	Must(t, err)
	locks := restart && r.mounts[0].Version() != "3"
	if locks {
		Must(t, f.Lock(nfs.Lock{}))
	}
	Must(t, errOf(f.Seek(int64(offset), io.SeekStart)))
	for piece := range slices.Chunk(data, 1+len(data)/7) {
		Must(t, errOf(f.Write(piece)))
	}
	r.want = put(r.want, offset, data)
	if restart {
		Must(t, errOf(f.Stat())) // which sends the data
		r.Restart()
	}
	if locks && !r.Graceless {
		Must(t, f.Sync())
		other, err := r.mounts[1].OpenFile(t.Context(), sharedFile, os.O_RDWR, 0)
		Must(t, err)
		if locked, err := other.TryLock(nfs.Lock{}); locked || err != nil {
			t.Fatalf("after a restart, the other mount's TryLock is %v: %v", locked, err)
		}
		Must(t, other.Close())
	}
	if err := f.Close(); !locks || !r.Graceless {
		Must(t, err)
	} else if errors.Is(err, nfs.ErrLockLost) {
		Must(t, r.mounts[0].WriteFile(t.Context(), sharedFile, r.want, 0o644))
	} else {
		t.Fatalf("the lock was lost, and Close says %v", err)
	}
}

// countTogether has both mounts add to a number at once, through files that stay open.
func (r *sharingRun) countTogether() {
	const each = 3
	var g errgroup.Group
	for _, fsys := range r.mounts {
		f, err := fsys.OpenFile(r.t.Context(), "counter", os.O_RDWR, 0)
		Must(r.t, err)
		g.Go(func() (err error) {
			for i := 0; i < each && err == nil; i++ {
				var n int
				err = errors.Join(f.Lock(nfs.Lock{}), errOf(f.Seek(0, io.SeekStart)), errOf(fmt.Fscan(f, &n)))
				err = errors.Join(err, errOf(f.Seek(0, io.SeekStart)), errOf(fmt.Fprintln(f, n+1)), f.Unlock(nfs.Lock{}))
			}
			return errors.Join(err, f.Close())
		})
	}
	Must(r.t, g.Wait())
	r.count += 2 * each
	if got, err := r.mounts[0].ReadFile(r.t.Context(), "counter"); err != nil || string(got) != fmt.Sprintln(r.count) {
		r.t.Fatalf("seed %d: the counter is %q, after %d additions: %v", r.Seed, got, r.count, err)
	}
}
