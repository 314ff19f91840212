package nfs_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func TestGatheredBytesLeaveByThemselves(t *testing.T) {
	r := start(t, "3", faults{Eager: true})
	must(t, errOf(create(t, r.mount(t, nfs.Config{})).Write([]byte("a line"))))
	eventually(t, "the server has them", func() bool { data, _ := r.File("f"); return len(data) > 0 })
}

func TestIdleReaderGivesItsMemoryBack(t *testing.T) {
	t.Parallel()
	r := start(t, "4.1", faults{})
	data := nfstest.Noise(10 * block)
	r.SetFile("f", data)
	fsys := r.mount(t, nfs.Config{})
	f := open(t, fsys, os.O_RDONLY)
	must(t, errOf(f.Read(make([]byte, 1))))
	eventually(t, "nothing is held", func() bool { return fsys.MemoryInUse() == 0 })
	if rest, err := io.ReadAll(f); err != nil || !bytes.Equal(rest, data[1:]) {
		t.Errorf("%d bytes: %v", len(rest), err)
	}
}

func TestEndOfAFileIsNeverRemembered(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{})
		r.SetFile("f", []byte("ab"))
		f, got := open(t, r.mount(t, nfs.Config{}), os.O_RDONLY), make([]byte, 1)
		must(t, errors.Join(errOf(f.Read(got)), errOf(f.Read(got))))
		for _, text := range []string{"abc", "abcd"} {
			r.SetFile("f", []byte(text))
			if _, err := f.Read(got); err != nil || got[0] != text[len(text)-1] {
				t.Errorf("%q, %v", got, err)
			}
			wantError(t, errOf(f.Read(got)), io.EOF)
		}
	})
}

func TestErrorOfAGatheredWriteStays(t *testing.T) {
	r := start(t, "4.1", faults{Before: at("WRITE", 1, func() nfstest.Status { return nfstest.NoSpace })})
	fsys := r.mount(t, nfs.Config{})
	f, other := create(t, fsys), create(t, fsys)
	must(t, errOf(f.Write([]byte("lost"))))
	must(t, errors.Join(errOf(other.WriteAt([]byte("kept"), 2)), other.Close()))
	for _, err := range []error{errOf(f.Write([]byte("more"))), f.Sync(), f.Sync(), f.Close()} {
		wantError(t, err, syscall.ENOSPC)
	}
}

// What a cancelled Close leaves to the background cannot overtake the file's next writer.
func TestCancelledClose(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		stuck, release := make(chan struct{}), make(chan struct{})
		r := start(t, version, faults{Before: at("WRITE", 1, func() nfstest.Status { close(stuck); <-release; return 0 })})
		fsys := r.mount(t, nfs.Config{})
		f := create(t, fsys)
		must(t, errOf(f.Write([]byte("the old text"))))
		ctx, cancel := context.WithCancel(t.Context())
		go func() { <-stuck; cancel() }()
		wantError(t, f.WithContext(ctx).Close(), context.Canceled)
		wantWait(t, func() { close(release) }, func() error { return fsys.WriteFile(t.Context(), "f", []byte("new"), 0o644) })
		must(t, fsys.Close())
		r.wantStable(t, "f", []byte("new"))
	})
}

// Files of one mount, with every kind of flag, make random operations on one file, while
// the server restarts and memory runs short. Each read must see all writes before it.
func TestMountSeesItsOwnWrites(t *testing.T) {
	t.Parallel()
	eachVersion(t, func(t *testing.T, version string) {
		for seed, memory := range []int64{0, 8 * block, 1} {
			r, random := start(t, version, faults{}), rand.New(rand.NewPCG(uint64(seed), 0))
			fsys := r.mount(t, nfs.Config{Memory: memory})
			files := []*nfs.File{create(t, fsys), create(t, fsys), open(t, fsys, os.O_RDWR|os.O_SYNC)}
			var want []byte
			put := func(data []byte, offset int64) {
				want = append(want, make([]byte, max(int(offset)+len(data)-len(want), 0))...)
				copy(want[offset:], data)
			}
			for step := range 1500 {
				f, data := files[random.IntN(5)/2], nfstest.Noise(1+random.IntN(3*block)>>random.IntN(10))
				at, _ := f.Seek(0, io.SeekCurrent)
				anywhere := random.Int64N(10 * block)
				check := func(offset int64, n int, _ error) {
					expected := want[min(int(offset), len(want)):min(int(offset)+len(data), len(want))]
					if !bytes.Equal(data[:n], expected) {
						t.Fatalf("seed %d, step %d: at %d there are %d bytes, and not the %d that were written", seed, step, offset, n, len(expected))
					}
				}
				switch choice := random.IntN(40); {
				case choice < 12:
					must(t, errOf(f.Write(data)))
					put(data, at)
				case choice < 16:
					must(t, errOf(f.WriteAt(data, anywhere)))
					put(data, anywhere)
				case choice < 26:
					n, err := f.Read(data)
					check(at, n, err)
				case choice < 29:
					n, err := f.ReadAt(data, anywhere)
					check(anywhere, n, err)
				case choice < 34:
					must(t, errOf(f.Seek(anywhere, io.SeekStart)))
				case choice == 34:
					must(t, f.Truncate(anywhere))
					put(nil, anywhere)
					want = want[:anywhere]
				case choice == 35:
					if got, err := fsys.ReadFile(t.Context(), "f"); err != nil || !bytes.Equal(got, want) {
						t.Fatalf("seed %d, step %d: ReadFile gives %d of %d bytes: %v", seed, step, len(got), len(want), err)
					}
				case choice == 36:
					r.Restart()
				default:
					entries, err := list(t.Context(), fsys, ".")
					must(t, err)
					listed, _ := entries[0].Info()
					if info, err := fsys.Stat(t.Context(), "f"); err != nil || info.Size() != int64(len(want)) || listed.Size() != info.Size() {
						t.Fatalf("seed %d, step %d: %d bytes are %v, and listed as %v: %v", seed, step, len(want), info, listed, err)
					}
				}
			}
			must(t, fsys.Close())
			r.wantStable(t, "f", want)
		}
	})
}
