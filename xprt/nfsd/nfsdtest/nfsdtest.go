// Package nfsdtest checks that an [nfsd.Backend] keeps its contract.
//
//	func TestBackend(t *testing.T) {
//		nfsdtest.Run(t, nfsdtest.Target{New: newBackend})
//	}
//
// It calls the backend as a server would. It cannot tell whether Sync makes data
// stable, and does not try the permissions of a backend that checks its callers.
package nfsdtest

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

// A Target is a kind of backend under test.
type Target struct {
	// New returns a backend for one test. It is empty, unless it is read-only: then it
	// has a tree of files, small enough to be read whole, and only the tests Tree,
	// BadHandles and Restart run.
	New func(t *testing.T) nfsd.Backend

	// Restart, if set, stops a backend that New returned, and returns another of the
	// same storage.
	Restart func(t *testing.T, old nfsd.Backend) nfsd.Backend

	// Lacks names the tests of what the backend does not have, such as "HardLinks".
	Lacks []string
}

var tests = []struct {
	name   string
	run    func(*suite)
	writes bool
}{
	{"Tree", (*suite).tree, false},
	{"BadHandles", (*suite).badHandles, false},
	{"Restart", (*suite).restart, false},
	{"Data", (*suite).data, true},
	{"Truncate", (*suite).truncate, true},
	{"Names", (*suite).names, true},
	{"Listing", (*suite).listing, true},
	{"Concurrent", (*suite).concurrent, true},
	{"Directories", (*suite).directories, true},
	{"Rename", (*suite).rename, true},
	{"HardLinks", (*suite).hardLinks, true},
	{"Symlinks", (*suite).symlinks, true},
	{"Modes", (*suite).modes, true},
	{"Times", (*suite).times, true},
}

// Run runs each test as a subtest.
func Run(t *testing.T, target Target) {
	lacks := make(map[string]bool)
	for _, name := range target.Lacks {
		lacks[name] = true
	}
	for _, test := range tests {
		if lacks[test.name] || test.name == "Restart" && target.Restart == nil {
			delete(lacks, test.name)
			continue
		}
		t.Run(test.name, func(t *testing.T) {
			b := target.New(t)
			if test.writes && b.Info().ReadOnly {
				t.Skip("the backend is read-only")
			}
			test.run(&suite{T: t, target: target, b: b, root: b.Info().Root, caller: new(nfsd.Caller)})
		})
	}
	for name := range lacks {
		t.Errorf("Lacks has %q, which is not a test", name)
	}
}

type suite struct {
	*testing.T
	target Target
	b      nfsd.Backend
	root   nfsd.Handle
	caller *nfsd.Caller // is root
}

func (s *suite) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *suite) wantError(what string, err, want error) {
	s.Helper()
	if !errors.Is(err, want) {
		s.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8)}).Read(data) // It never fails.
	return data
}

func (s *suite) stat(h nfsd.Handle) nfsd.Attr {
	s.Helper()
	attr, err := s.b.Getattr(s.Context(), s.caller, h)
	s.must(err)
	return attr
}

func (s *suite) make(dir nfsd.Handle, name string, file nfsd.NewFile) nfsd.Handle {
	s.Helper()
	h, attr, err := s.b.Create(s.Context(), s.caller, dir, name, file)
	s.must(err)
	if h == "" || len(h) > nfsd.MaxHandle || attr.Mode.Type() != file.Mode.Type() {
		s.Fatalf("Create(%q, %v) gave a handle of %d bytes and the mode %v", name, file.Mode, len(h), attr.Mode)
	}
	return h
}

func (s *suite) create(dir nfsd.Handle, name string, data []byte) nfsd.Handle {
	s.Helper()
	h := s.make(dir, name, nfsd.NewFile{Mode: 0o644})
	if len(data) > 0 {
		s.write(h, 0, data)
	}
	return h
}

// write overwrites the buffer afterwards, as the transport will.
func (s *suite) write(h nfsd.Handle, offset int64, data []byte) nfsd.Attr {
	s.Helper()
	buf := slices.Clone(data)
	attr, err := s.b.Write(s.Context(), s.caller, h, offset, buf)
	s.must(err)
	clear(buf)
	return attr
}

func (s *suite) setattr(h nfsd.Handle, change nfsd.Change) nfsd.Attr {
	s.Helper()
	attr, err := s.b.Setattr(s.Context(), s.caller, h, change)
	s.must(err)
	return attr
}

// read reads a whole file, in parts of an odd size, into buffers that are not clean.
func (s *suite) read(h nfsd.Handle) (data []byte) {
	s.Helper()
	for {
		buf := bytes.Repeat([]byte{0xdb}, 65537)
		r, err := s.b.Read(s.Context(), s.caller, h, int64(len(data)), buf)
		s.must(err)
		data = append(data, r.Data...)
		if r.Done != nil {
			r.Done()
		}
		switch {
		case len(r.Data) > len(buf):
			s.Fatalf("Read gave %d bytes where %d were asked for", len(r.Data), len(buf))
		case len(r.Data) == 0 && r.Attr.Size != int64(len(data)), r.Attr.Size < int64(len(data)):
			s.Fatalf("Read has given %d bytes, and says that the size is %d", len(data), r.Attr.Size)
		case len(r.Data) == 0:
			return data
		}
	}
}

func (s *suite) wantData(h nfsd.Handle, want []byte) {
	s.Helper()
	if got := s.read(h); !bytes.Equal(got, want) {
		s.Errorf("the file's %d bytes are not the %d that it should have", len(got), len(want))
	}
}

func (s *suite) wantName(dir nfsd.Handle, name string, want nfsd.Handle) {
	s.Helper()
	h, _, err := s.b.Lookup(s.Context(), s.caller, dir, name)
	if want == "" {
		s.wantError("Lookup of "+name, err, fs.ErrNotExist)
	} else if h != want {
		s.Errorf("Lookup of %s: got %x, %v; want the handle %x", name, h, err, want)
	}
}

func (s *suite) wantStale(h nfsd.Handle) {
	s.Helper()
	_, err := s.b.Getattr(s.Context(), s.caller, h)
	s.wantError("Getattr of a file that is gone", err, syscall.ESTALE)
}

// wantChanged checks that change, which can be repeated, moves a file's change time.
// It allows for a clock that moves in steps.
func (s *suite) wantChanged(what string, h nfsd.Handle, change func()) {
	s.Helper()
	changeTime := func() time.Time {
		attr := s.stat(h)
		if attr.ChangeTime.IsZero() {
			return attr.ModTime
		}
		return attr.ChangeTime
	}
	for before, start := changeTime(), time.Now(); changeTime().Equal(before); change() {
		if time.Since(start) > 5*time.Second {
			s.Fatalf("%s does not move the change time, so clients would keep what they have cached", what)
		}
	}
}

// list calls each with a directory's entries, which it gets a few at a time.
func (s *suite) list(dir nfsd.Handle, full bool, each func(nfsd.Entry)) {
	s.Helper()
	const few = 7
	seen := make(map[string]bool)
	for cookie := uint64(0); ; {
		var part []nfsd.Entry
		s.must(s.b.ReadDir(s.Context(), s.caller, dir, cookie, full, func(e nfsd.Entry) bool {
			part = append(part, e)
			return len(part) < few
		}))
		for _, e := range part {
			switch {
			case len(part) > few:
				s.Fatal("ReadDir goes on after yield has returned false")
			case e.Cookie == 0, e.Name == ".", e.Name == "..", seen[e.Name]:
				s.Fatalf("ReadDir gave %q with the cookie %d; seen before: %v", e.Name, e.Cookie, seen[e.Name])
			}
			seen[e.Name], cookie = true, e.Cookie
			each(e)
		}
		if len(part) < few {
			return
		}
	}
}

// walk checks that all ways to learn about the files below dir agree, and adds each
// one's handle and contents to found.
func (s *suite) walk(dir nfsd.Handle, found map[nfsd.Handle]string) map[nfsd.Handle]string {
	s.list(dir, true, func(e nfsd.Entry) {
		s.wantName(dir, e.Name, e.Handle)
		attr := s.stat(e.Handle)
		if len(e.Handle) > nfsd.MaxHandle || attr.Mode != e.Attr.Mode || attr.Size != e.Attr.Size || attr.FileID != e.Attr.FileID {
			s.Errorf("%s: ReadDir gives %+v, and Getattr %+v", e.Name, e, attr)
		}
		switch found[e.Handle] = ""; attr.Mode.Type() {
		case 0:
			found[e.Handle] = string(s.read(e.Handle))
		case fs.ModeDir:
			s.wantName(e.Handle, "..", dir)
			s.walk(e.Handle, found)
		}
	})
	return found
}

// fill returns what walk does, and first makes some files if it can.
func (s *suite) fill() map[nfsd.Handle]string {
	if !s.b.Info().ReadOnly {
		s.create(s.root, "empty", nil)
		s.must(s.b.Sync(s.Context(), s.caller, s.create(s.root, "full", noise(100_000))))
		if !slices.Contains(s.target.Lacks, "Directories") {
			s.create(s.make(s.root, "dir", nfsd.NewFile{Mode: fs.ModeDir | 0o755}), "below", noise(5))
		}
	}
	found := s.walk(s.root, make(map[nfsd.Handle]string))
	if len(found) == 0 {
		s.Fatal("the backend lists no files")
	}
	return found
}

func (s *suite) tree() {
	if mode := s.stat(s.root).Mode; !mode.IsDir() {
		s.Fatalf("the root has the mode %v", mode)
	}
	s.fill()
	s.wantName(s.root, "no such file", "")
	_, err := s.b.Space(s.Context(), s.caller)
	s.must(err)
}

// badHandles sends what a client could: a handle may name a file of the export, or none.
func (s *suite) badHandles() {
	found := s.fill()
	found[s.root] = ""
	bad := []nfsd.Handle{"\x00", "..", "../..", "/", nfsd.Handle(strings.Repeat("\xff", nfsd.MaxHandle))}
	for _, h := range slices.Sorted(maps.Keys(found))[:min(len(found), 8)] {
		for i := range len(h) {
			bad = append(bad, h[:i+1], h[:i]+nfsd.Handle([]byte{h[i] ^ 1})+h[i+1:], (h[:i] + "/../..")[:min(i+6, nfsd.MaxHandle)])
		}
	}
	for _, h := range bad {
		if _, known := found[h]; !known {
			s.wantStale(h)
		}
	}
}

func (s *suite) restart() {
	found := s.fill()
	s.b = s.target.Restart(s.T, s.b)
	if root := s.b.Info().Root; root != s.root {
		s.Fatalf("the root's handle was %x, and is now %x", s.root, root)
	}
	for h, data := range found { // A client uses its handles without looking them up again.
		if s.stat(h).Mode.IsRegular() {
			s.wantData(h, []byte(data))
		}
	}
	if !maps.Equal(s.walk(s.root, make(map[nfsd.Handle]string)), found) {
		s.Error("the files have other handles after a restart")
	}
}

func (s *suite) data() {
	want := noise(1<<20 + 3)
	h := s.create(s.root, "file", want[:1<<20])
	s.write(h, 1<<20, want[1<<20:])
	s.wantData(h, want)

	copy(want[4095:], "across a page")
	if size := s.write(h, 4095, []byte("across a page")).Size; size != int64(len(want)) {
		s.Errorf("a write inside a file of %d bytes makes its size %d", len(want), size)
	}
	want = append(append(want, make([]byte, 70_000)...), "after a hole"...)
	if size := s.write(h, int64(len(want)-12), []byte("after a hole")).Size; size != int64(len(want)) {
		s.Errorf("a write that ends at %d makes the size %d", len(want), size)
	}
	s.must(s.b.Sync(s.Context(), s.caller, h))
	s.wantData(h, want)

	r, err := s.b.Read(s.Context(), s.caller, h, 1<<62, make([]byte, 10))
	if err != nil || len(r.Data) > 0 {
		s.Errorf("a read far beyond the end gives %d bytes and %v; want none, and no error", len(r.Data), err)
	}
	if r.Done != nil {
		r.Done()
	}
	s.wantChanged("Write", h, func() { s.write(h, 0, []byte{1}) })
}

func (s *suite) truncate() {
	data := noise(10_000)
	h := s.create(s.root, "file", data)
	for _, size := range []int64{5001, 9000, 0} {
		if got := s.setattr(h, nfsd.Change{Size: &size}).Size; got != size {
			s.Errorf("setting the size to %d makes it %d", size, got)
		}
		data = append(data[:min(int(size), len(data))], make([]byte, max(int(size)-len(data), 0))...)
		s.wantData(h, data)
	}
}

func (s *suite) names() {
	for _, name := range []string{"file", "File", " a b ", "é\xff\n", "...", strings.Repeat("x", 255)} {
		h := s.create(s.root, name, []byte(name))
		s.wantName(s.root, name, h)
		_, _, err := s.b.Create(s.Context(), s.caller, s.root, name, nfsd.NewFile{Mode: 0o644})
		s.wantError("a second Create", err, fs.ErrExist)
		s.wantData(h, []byte(name))

		s.must(s.b.Remove(s.Context(), s.caller, s.root, name, false))
		s.wantName(s.root, name, "")
		s.wantError("a second Remove", s.b.Remove(s.Context(), s.caller, s.root, name, false), fs.ErrNotExist)
		s.create(s.root, name, nil)
		s.wantStale(h) // Its name has a new file, which must not have its handle.
	}
	n := 0
	s.wantChanged("Create", s.root, func() {
		n++
		s.create(s.root, fmt.Sprint(n), nil)
	})
}

// listing removes entries as it lists them, as rm -r does.
func (s *suite) listing() {
	const files = 100
	for i := range files {
		s.create(s.root, fmt.Sprint("file", i), nil)
	}
	listed := 0
	s.list(s.root, false, func(e nfsd.Entry) {
		listed++
		s.must(s.b.Remove(s.Context(), s.caller, s.root, e.Name, false))
	})
	if listed != files {
		s.Errorf("a listing has %d of %d files if they are removed as it goes", listed, files)
	}
}

func (s *suite) concurrent() {
	const writers, part = 8, 10_000
	want, h := noise(writers*part), s.create(s.root, "shared", nil)
	var created, failed [writers]error
	var all sync.WaitGroup
	for i := range writers {
		all.Go(func() {
			_, _, created[i] = s.b.Create(s.Context(), s.caller, s.root, "contested", nfsd.NewFile{Mode: 0o644})
			_, err := s.b.Write(s.Context(), s.caller, h, int64(i*part), slices.Clone(want[i*part:][:part]))
			failed[i] = errors.Join(err, s.b.Sync(s.Context(), s.caller, h))
		})
	}
	all.Wait()
	s.must(errors.Join(failed[:]...))
	s.wantData(h, want)
	if others := slices.DeleteFunc(created[:], func(err error) bool { return errors.Is(err, fs.ErrExist) }); len(others) != 1 || others[0] != nil {
		s.Errorf("of Creates of one name, one must work and the rest find it; besides those there were %v", others)
	}
}

func (s *suite) directories() {
	dir := s.make(s.root, "dir", nfsd.NewFile{Mode: fs.ModeDir | 0o755})
	sub := s.make(dir, "sub", nfsd.NewFile{Mode: fs.ModeDir | 0o755})
	s.wantName(sub, "..", dir)
	s.wantError("Remove of a full directory", s.b.Remove(s.Context(), s.caller, s.root, "dir", true), syscall.ENOTEMPTY)
	s.must(s.b.Remove(s.Context(), s.caller, dir, "sub", true))
	s.wantStale(sub)
}

func (s *suite) rename() {
	moved, replaced := s.create(s.root, "a", []byte("moved")), s.create(s.root, "b", nil)
	s.must(s.b.Rename(s.Context(), s.caller, s.root, "a", s.root, "b"))
	s.must(s.b.Rename(s.Context(), s.caller, s.root, "b", s.root, "b"))
	s.wantData(moved, []byte("moved"))
	s.wantName(s.root, "a", "")
	s.wantName(s.root, "b", moved)
	s.wantStale(replaced)
	s.wantError("Rename of nothing", s.b.Rename(s.Context(), s.caller, s.root, "a", s.root, "c"), fs.ErrNotExist)
	if slices.Contains(s.target.Lacks, "Directories") {
		return
	}
	dir := s.make(s.root, "dir", nfsd.NewFile{Mode: fs.ModeDir | 0o755})
	sub := s.make(dir, "sub", nfsd.NewFile{Mode: fs.ModeDir | 0o755})
	s.must(s.b.Rename(s.Context(), s.caller, s.root, "b", sub, "c"))
	s.wantError("Rename of a directory into itself", s.b.Rename(s.Context(), s.caller, s.root, "dir", sub, "dir"), syscall.EINVAL)
	s.must(s.b.Rename(s.Context(), s.caller, dir, "sub", s.root, "top"))
	s.wantError("Rename onto a full directory", s.b.Rename(s.Context(), s.caller, s.root, "dir", s.root, "top"), fs.ErrExist)
	if s.target.Restart != nil {
		s.b = s.target.Restart(s.T, s.b)
	}
	s.wantData(moved, []byte("moved"))
	s.wantName(sub, "..", s.root)
}

func (s *suite) hardLinks() {
	h := s.create(s.root, "a", []byte("linked"))
	s.must(s.b.Link(s.Context(), s.caller, h, s.root, "b"))
	s.wantError("a second Link", s.b.Link(s.Context(), s.caller, h, s.root, "b"), fs.ErrExist)
	s.wantName(s.root, "b", h)
	if links := s.stat(h).Links; links != 2 {
		s.Errorf("a file with two names has %d links", links)
	}
	s.must(s.b.Remove(s.Context(), s.caller, s.root, "b", false))
	s.wantData(h, []byte("linked"))
}

func (s *suite) symlinks() {
	for i, want := range []string{"/", "../outside", strings.Repeat("long/", 200)} {
		h := s.make(s.root, fmt.Sprint(i), nfsd.NewFile{Mode: fs.ModeSymlink | 0o777, Target: want})
		s.wantName(s.root, fmt.Sprint(i), h)
		if got, err := s.b.Readlink(s.Context(), s.caller, h); got != want || s.stat(h).Size != int64(len(want)) {
			s.Errorf("a link to %q has the size %d, and reads as %q, %v", want, s.stat(h).Size, got, err)
		}
	}
}

func (s *suite) modes() {
	h := s.make(s.root, "file", nfsd.NewFile{Mode: 0o666})
	if mode := s.stat(h).Mode; mode != 0o666 {
		s.Errorf("a file that was made with 0666 has the mode %v", mode)
	}
	for _, want := range []fs.FileMode{fs.ModeSetuid | 0o751, 0o444} {
		if got := s.setattr(h, nfsd.Change{Mode: &want}).Mode; got != want || s.stat(h).Mode != want {
			s.Errorf("setting the mode to %v makes it %v", want, got)
		}
	}
	s.write(h, 0, []byte("Its owner may have opened it earlier."))
}

func (s *suite) times() {
	h, atime, mtime := s.create(s.root, "file", nil), time.Unix(1e9, 0), time.Unix(2e9, 0)
	s.setattr(h, nfsd.Change{AccessTime: &atime})
	s.setattr(h, nfsd.Change{ModTime: &mtime})
	if attr := s.stat(h); !attr.ModTime.Equal(mtime) || !attr.AccessTime.IsZero() && !attr.AccessTime.Equal(atime) {
		s.Errorf("the times are %v and %v, after they were set to %v and %v", attr.AccessTime, attr.ModTime, atime, mtime)
	}
	s.wantChanged("Setattr", h, func() { s.setattr(h, nfsd.Change{ModTime: &mtime}) })
}
