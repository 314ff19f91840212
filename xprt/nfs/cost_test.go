package nfs_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/internal/race"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// calls counts the calls that do makes, without those that only renew the lease or close files.
func (r *rig) calls(do func()) int {
	count := func() int {
		for {
			all := r.Calls("NFS")
			if r.version == "3" {
				return all
			}
			// The three counts are out of step if a CLOSE has come between them.
			if n := r.Calls("PUTFH") - r.Calls("CLOSE") - r.Calls("SAVEFH"); r.Calls("NFS") == all {
				return n
			}
		}
	}
	before := count()
	do()
	return count() - before
}

func TestCallsOfEachOperation(t *testing.T) {
	const dir, blocks = "a/b/c/d/", 40
	small, large := nfstest.Noise(block/2), nfstest.Noise(blocks*block)
	inPieces := func(size int, move func([]byte) (int, error)) (err error) {
		for at := 0; at < len(large) && err == nil; at += size {
			_, err = move(bytes.Clone(large[at : at+size]))
		}
		return err
	}
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{})
		r.SetFile(dir+"small", small)
		r.SetFile("large", large)
		for i := range 100 {
			r.SetFile(fmt.Sprint("tree/", i/10, "/", i), small)
		}
		ctx, fsys := t.Context(), r.mount(t, nfs.Config{})
		root, err := fsys.OpenRoot(ctx, dir)
		must(t, err)
		readSmall := func(f *nfs.File, err error) error {
			if err != nil {
				return err
			}
			return errors.Join(errOf(io.ReadFull(f, make([]byte, len(small)))), f.Close())
		}
		withFile := func(name string, flag int, use func(*nfs.File) error) func() error {
			return func() error {
				f, err := fsys.OpenFile(ctx, name, flag, 0o644)
				if err != nil {
					return err
				}
				return errors.Join(use(f), f.Close())
			}
		}
		const created = os.O_WRONLY | os.O_CREATE | os.O_TRUNC
		for _, tc := range []struct {
			what   string
			v3, v4 int // the most calls
			do     func() error
		}{
			{"Stat, five parts deep", 5, 1, func() error { return errOf(fsys.Stat(ctx, dir+"small")) }},
			{"ReadFile", 7, 1, func() error { return errOf(fsys.ReadFile(ctx, dir+"small")) }},
			{"Open, Read and Close", 7, 1, func() error { return readSmall(fsys.Open(ctx, dir+"small")) }},
			{"the same in a Root", 3, 1, func() error { return readSmall(root.Open(ctx, "small")) }},
			{"Open and io.ReadAll", 8, 2, withFile(dir+"small", os.O_RDONLY, func(f *nfs.File) error { return errOf(io.ReadAll(f)) })},
			{"a listing, and its file", 4, 2, func() error {
				for e, err := range root.ReadDir(ctx, ".") {
					return errors.Join(err, readSmall(root.OpenEntry(ctx, e)))
				}
				return nil
			}},
			{"WriteFile", 7, 2, func() error { return fsys.WriteFile(ctx, dir+"new", small, 0o644) }},
			{"small Reads", blocks + 3, blocks, withFile("large", os.O_RDONLY, func(f *nfs.File) error { return inPieces(512, f.Read) })},
			// A WRITE more goes each time that the test is held up for long.
			{"small Writes", blocks + 10, blocks + 10, withFile("written", created, func(f *nfs.File) error { return inPieces(512, f.Write) })},
			{"a walk of 11 directories", 33, 12, func() error {
				return fs.WalkDir(fsys.FS(ctx), "tree", func(_ string, e fs.DirEntry, err error) error { return errors.Join(err, errOf(e.Info())) })
			}},
			{"MkdirAll of 300 levels", 312, 312, func() error { return fsys.MkdirAll(ctx, strings.Repeat("x/", 300), 0o755) }},
		} {
			want := map[string]int{"3": tc.v3, "4.1": tc.v4}[version]
			if got := r.calls(func() { must(t, tc.do()) }); got > want {
				t.Errorf("%s takes %d calls; want at most %d", tc.what, got, want)
			} else {
				t.Logf("%s: %d", tc.what, got)
			}
		}
	})
}

// No LOOKUP is answered until all five have come.
func TestPathTakesOneRoundTripInVersion3(t *testing.T) {
	const parts = 5
	together := make(chan struct{})
	r := start(t, "3", faults{Before: func(op string, n int) nfstest.Status {
		if op == "LOOKUP" && n == 2*parts {
			close(together)
		} else if op == "LOOKUP" && n > parts {
			<-together
		}
		return 0
	}})
	r.SetFile("a/b/c/d/f", nil)
	fsys := r.mount(t, nfs.Config{})
	for range 2 {
		must(t, errOf(fsys.Stat(t.Context(), "a/b/c/d/f")))
	}
}

func TestTrustedNames(t *testing.T) {
	r := start(t, "3", faults{})
	r.SetFile("a/b/f", nil)
	ctx, fsys := t.Context(), r.mount(t, nfs.Config{TrustNames: time.Hour})
	must(t, errOf(fsys.Stat(ctx, "a/b/f")))
	if got := r.calls(func() { must(t, errOf(fsys.Stat(ctx, "a/b/f"))) }); got != 1 {
		t.Errorf("%d calls", got)
	}
	must(t, fsys.Rename(ctx, "a/b", "b"))
	wantError(t, errOf(fsys.Stat(ctx, "a/b/f")), fs.ErrNotExist)
}

func TestArchiveIsReadAhead(t *testing.T) {
	var shard bytes.Buffer
	w := tar.NewWriter(&shard)
	for i := range 200 {
		must(t, w.WriteHeader(&tar.Header{Name: fmt.Sprint(i), Size: 2000}))
		must(t, errOf(w.Write(nfstest.Noise(2000))))
	}
	must(t, w.Close())
	r := start(t, "4.1", faults{})
	r.SetFile("f", shard.Bytes())
	entries := tar.NewReader(open(t, r.mount(t, nfs.Config{}), os.O_RDONLY))
	for i := range 200 {
		if must(t, errOf(entries.Next())); i%2 == 0 { // The others are skipped by Seek.
			must(t, errOf(io.ReadAll(entries)))
		}
	}
	if blocks := shard.Len()/block + 1; r.Calls("READ") > blocks || r.Calls("OPEN") != 1 {
		t.Errorf("%d READs and %d OPENs, for %d blocks", r.Calls("READ"), r.Calls("OPEN"), blocks)
	}
}

func TestSmallReadsAndWritesAllocateNothing(t *testing.T) {
	if race.Enabled {
		t.Skip("pools drop what they are given under the race detector")
	}
	r := start(t, "4.1", faults{})
	r.SetFile("f", nfstest.Noise(block/2))
	fsys, buf := r.mount(t, nfs.Config{}), make([]byte, 8)
	for _, flag := range []int{os.O_RDONLY, os.O_WRONLY} {
		f := open(t, fsys, flag)
		move := map[int]func([]byte) (int, error){os.O_RDONLY: f.Read, os.O_WRONLY: f.Write}[flag]
		var err error
		if allocs := testing.AllocsPerRun(400, func() { _, err = move(buf) }); allocs != 0 || err != nil {
			t.Errorf("with the flag %d, %v allocations: %v", flag, allocs, err)
		}
	}
}

func TestMemoryHasOneBound(t *testing.T) {
	const bound, size = 4 << 20, 4 * block
	files := 10_000
	if testing.Short() || race.Enabled {
		files = 1000
	}
	r := start(t, "4.1", faults{})
	r.SetFile("f", nfstest.Noise(size))
	fsys := r.mount(t, nfs.Config{Memory: bound})
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC() // The second empties the pools.
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	before, opened := heap(), make([]*nfs.File, files)
	var g errgroup.Group
	g.SetLimit(16)
	for i := range opened {
		g.Go(func() (err error) {
			if i%4 != 0 {
				if opened[i], err = fsys.Open(t.Context(), "f"); err == nil {
					_, err = opened[i].Read(make([]byte, 100))
				}
			} else if opened[i], err = fsys.Create(t.Context(), fmt.Sprint(i)); err == nil {
				_, err = opened[i].Write([]byte("a line"))
			}
			return err
		})
	}
	must(t, g.Wait())
	// Each open file also costs a little, here and in the server. Unbounded, it would hold 8 times that.
	if grown := heap() - before; grown > bound+files*3000 {
		t.Errorf("%d files take %d bytes", files, grown)
	}
	for i, f := range opened {
		if must(t, f.Close()); i%4 == 0 {
			r.wantStable(t, fmt.Sprint(i), []byte("a line"))
		}
	}
	eventually(t, "all buffers are free", func() bool { return fsys.MemoryInUse() == 0 })
}

func TestCopiesOfTinyFilesTakeLittleMemory(t *testing.T) {
	if race.Enabled {
		t.Skip("pools drop what they are given under the race detector")
	}
	fsys := startNFSD(t).mount(t, "", "4.1", nfs.Config{TCP: true})
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range 200 {
		f := create(t, fsys)
		must(t, errOf(f.ReadFrom(strings.NewReader("ten bytes."))))
		must(t, errOf(f.Seek(0, io.SeekStart)))
		must(t, errors.Join(errOf(f.WriteTo(io.Discard)), f.Close()))
	}
	if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > 50<<20 {
		t.Errorf("%d MiB were allocated", (after.TotalAlloc-before.TotalAlloc)>>20)
	}
}
