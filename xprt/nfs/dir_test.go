package nfs_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func list(ctx context.Context, fsys *nfs.FS, dir string) (entries []fs.DirEntry, err error) {
	for e, err := range fsys.ReadDir(ctx, dir) {
		if err != nil {
			return entries, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}

func TestNamesThatNoFileCanHave(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		for name, refused := range map[string]bool{".": false, "..": false, "": true, "../up": true, "/etc/passwd": true, "a\x00b": true} {
			r := start(t, version, faults{})
			r.SetEntry(name)
			entries, err := list(t.Context(), r.mount(t, nfs.Config{}), ".")
			if len(entries) != 0 || (err != nil) != refused || strings.Contains(fmt.Sprint(err), "\x00") {
				t.Errorf("%q is listed as %v: %v", name, entries, err)
			}
		}
	})
}

func TestListingThatGoesRound(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		for _, entries := range []int{0, 3, 1400} {
			r := start(t, version, faults{Circular: true})
			for i := range entries {
				r.SetEntry(fmt.Sprint(i))
			}
			wantText(t, errOf(list(t.Context(), r.mount(t, nfs.Config{}), ".")), "circle")
		}
	})
}

func TestListingIsFetchedAsNeeded(t *testing.T) {
	r := start(t, "4.1", faults{})
	for i := range 5000 {
		r.SetFile(fmt.Sprint("d/", i), nil)
	}
	fsys := r.mount(t, nfs.Config{})
	for _, err := range fsys.ReadDir(t.Context(), "d") {
		must(t, err)
		break
	}
	if r.Calls("READDIR") != 1 {
		t.Errorf("the first entry took %d calls", r.Calls("READDIR"))
	}
	// On this server a removal moves the entries that follow it.
	must(t, fsys.RemoveAll(t.Context(), "d"))
	wantError(t, errOf(fsys.Stat(t.Context(), "d")), fs.ErrNotExist)
}

func TestEntryThatCannotBeExamined(t *testing.T) {
	r := start(t, "3", faults{Terse: true, Before: func(op string, n int) nfstest.Status {
		return map[string]nfstest.Status{"LOOKUP1": nfstest.Access, "LOOKUP2": nfstest.NoEnt}[fmt.Sprint(op, n)]
	}})
	for _, name := range []string{"a", "b", "c"} {
		r.SetEntry(name)
	}
	entries, err := list(t.Context(), r.mount(t, nfs.Config{}), ".")
	if must(t, err); fmt.Sprint(entries) != "[? a - c]" {
		t.Fatalf("the entries are %v", entries)
	}
	wantError(t, errOf(entries[0].Info()), fs.ErrPermission)
}

func TestLinksEnd(t *testing.T) {
	r := start(t, "3", faults{})
	r.SetFile("0", []byte("end"))
	for i := range 41 {
		r.SetLink(fmt.Sprint(i+1), fmt.Sprint(i))
	}
	r.SetLink("empty", "")
	r.SetLink("doubling", "doubling/doubling")
	fsys := r.mount(t, nfs.Config{})
	must(t, errOf(fsys.Stat(t.Context(), "40")))
	wantError(t, errOf(fsys.Stat(t.Context(), "41")), syscall.ELOOP)
	wantError(t, errOf(fsys.Stat(t.Context(), "doubling")), syscall.ELOOP)
	wantError(t, errOf(fsys.Create(t.Context(), "empty")), fs.ErrNotExist)
}

// A manglingConn damages one reply in five.
type manglingConn struct {
	nfs.Conn
	mu   sync.Mutex
	rand *rand.Rand
}

func (c *manglingConn) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	reply, err := c.Conn.RoundTrip(ctx, call)
	if err != nil {
		return nil, err
	}
	defer reply.Release()
	msg := bytes.Clone(reply.Msg)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch at := c.rand.IntN(len(msg)); c.rand.IntN(15) {
	case 0:
		msg = msg[:at]
	case 1:
		msg[at] ^= 1 << c.rand.IntN(8)
	case 2:
		copy(msg[at&^3:], "\xff\xff\xff\xff")
	}
	return &xprt.Reply{Msg: msg, Placed: append([][]byte(nil), reply.Placed...)}, nil
}

func TestDamagedRepliesCauseOnlyErrors(t *testing.T) {
	t.Parallel()
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{})
		r.SetFile("d/f", nfstest.Noise(3*block))
		r.SetLink("d/link", "f")
		conn := &manglingConn{Conn: r.dial(t), rand: rand.New(rand.NewPCG(1, 2))}
		succeeded, failed := 0, 0
		note := func(err error) bool {
			if _, ok := err.(*fs.PathError); ok {
				failed++
			} else if succeeded++; err != nil {
				t.Errorf("%v is a %T", err, err)
			}
			return err == nil
		}
		for i := range 150 {
			fsys, err := r.tryMount(t, nfstest.Export, nfs.Config{Conn: conn, Timeout: time.Second})
			if !note(err) {
				continue
			}
			ctx := t.Context()
			note(errOf(list(ctx, fsys, "d")))
			note(errOf(fsys.ReadFile(ctx, "d/link")))
			note(errOf(fsys.Space(ctx, ".")))
			note(fsys.WriteFile(ctx, fmt.Sprint(i), nfstest.Noise(2*block), 0o644))
			if f, err := fsys.Open(ctx, "d/f"); note(err) {
				note(errOf(f.WriteTo(io.Discard)))
			}
			must(t, fsys.Close())
		}
		if succeeded < 50 || failed < 50 {
			t.Errorf("%d operations succeeded and %d failed", succeeded, failed)
		}
	})
}

func TestDirectoryThatChangesDuringItsListing(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		const entries = 1500
		r := start(t, version, faults{Verifies: true})
		for i := range entries {
			r.SetFile(fmt.Sprint("d/", i), nil)
		}
		fsys, listed := r.mount(t, nfs.Config{}), map[string]bool{}
		for e, err := range fsys.ReadDir(t.Context(), "d") {
			if must(t, err); listed[e.Name()] {
				t.Fatalf("%s is listed twice", e.Name())
			}
			if listed[e.Name()] = true; len(listed)%100 == 0 {
				must(t, fsys.Remove(t.Context(), "d/"+e.Name()))
			}
		}
		if len(listed) != entries {
			t.Errorf("%d entries are listed", len(listed))
		}
	})
}

func TestErrorsOfTheViewSuitPackageOS(t *testing.T) {
	r := start(t, "4.1", faults{})
	r.SetFile("d/f", nil)
	r.SetLink("d/out", "../..")
	view := r.mount(t, nfs.Config{}).FS(t.Context())
	sub, err := fs.Sub(view, "d")
	must(t, err)
	lacking, err := fs.Sub(view, "missing")
	must(t, err)
	for _, fsys := range []fs.FS{view, sub, lacking} {
		for _, err := range []error{errOf(fsys.Open("x")), errOf(fs.Stat(fsys, "x")), errOf(fs.ReadFile(fsys, "x")), errOf(fs.ReadDir(fsys, "x"))} {
			if !os.IsNotExist(err) || err.(*fs.PathError).Path != "x" {
				t.Errorf("%#v", err)
			}
		}
	}
	if _, err := sub.Open("out"); !os.IsPermission(err) {
		t.Errorf("%#v", err)
	}
}

func TestReadFileOfANameThatIsBeingReplaced(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		var writer *nfs.FS
		versions := [][]byte{nfstest.Noise(2 * block), nfstest.Noise(5 * block), nfstest.Noise(5*block + 1)}
		r := start(t, version, faults{Before: func(op string, n int) nfstest.Status {
			if op == "READ" && (n == 2 || n == 4) {
				if err := errors.Join(writer.WriteFile(t.Context(), "next", versions[n/2], 0o644), writer.Rename(t.Context(), "next", "f")); err != nil {
					t.Error(err)
				}
			}
			return 0
		}})
		r.SetFile("f", versions[0])
		writer = r.mount(t, nfs.Config{})
		got, err := r.mount(t, nfs.Config{}).ReadFile(t.Context(), "f")
		if err != nil || !slices.ContainsFunc(versions, func(v []byte) bool { return bytes.Equal(got, v) }) {
			t.Errorf("%d bytes: %v", len(got), err)
		}
	})
}

func TestMkdirAllAfterTheHandlesAreForgotten(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{Forgetful: true})
		fsys := r.mount(t, nfs.Config{})
		r.Restart()
		must(t, fsys.Mkdir(t.Context(), "plain", 0o755))
		r.Restart()
		must(t, fsys.MkdirAll(t.Context(), "a/b", 0o755))
	})
}

func TestRemoveAllOfWhatAnotherRemoves(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		var other atomic.Pointer[nfs.FS]
		r := start(t, version, faults{Before: func(op string, _ int) nfstest.Status {
			if op == "REMOVE" {
				if fsys := other.Swap(nil); fsys != nil {
					if err := fsys.RemoveAll(t.Context(), "d/sub"); err != nil {
						t.Error(err)
					}
				}
			}
			return 0
		}})
		r.SetFile("d/sub/a", nil)
		r.SetFile("d/sub/b", nil)
		fsys := r.mount(t, nfs.Config{})
		other.Store(r.mount(t, nfs.Config{}))
		must(t, fsys.RemoveAll(t.Context(), "d"))
		wantError(t, errOf(fsys.Stat(t.Context(), "d")), fs.ErrNotExist)
	})
}

func TestSeekRewindsADirectory(t *testing.T) {
	r := start(t, "4.1", faults{})
	r.SetFile("d/a", nil)
	d, err := r.mount(t, nfs.Config{}).FS(t.Context()).Open("d")
	must(t, err)
	for range 2 {
		if entries, err := d.(fs.ReadDirFile).ReadDir(-1); len(entries) != 1 || err != nil {
			t.Errorf("listed %v, %v", entries, err)
		}
		must(t, errOf(d.(io.Seeker).Seek(0, io.SeekStart)))
	}
}
