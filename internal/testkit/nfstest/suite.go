package nfstest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// A Target is a server under test.
type Target struct {
	// Mount mounts a directory below one that the test has to itself, and closes
	// it when the test ends.
	Mount func(t *testing.T, dir string) *nfs.FS

	// Large is the size of a file that takes several READs.
	Large int

	// Entries is the size of a large directory. Fill, if set, makes one in the
	// test's directory faster than the client can, with the files 0, 1, 2...
	Entries int
	Fill    func(t *testing.T, dir string, entries int)

	// Lacks names the tests, such as "HardLinks", of what the server cannot do.
	Lacks []string
}

// Run tests package nfs against a server.
func Run(t *testing.T, target Target) {
	top := target.Mount(t, "")
	for _, test := range []struct {
		name string
		run  func(*suite)
	}{
		{"Data", (*suite).data}, {"Flags", (*suite).flags}, {"Concurrent", (*suite).concurrent}, {"Names", (*suite).names},
		{"Errors", (*suite).errors}, {"Paths", (*suite).paths}, {"Symlinks", (*suite).symlinks}, {"HardLinks", (*suite).hardLinks},
		{"Modes", (*suite).modes}, {"Times", (*suite).times}, {"Space", (*suite).space}, {"IOFS", (*suite).ioFS},
		{"Holes", (*suite).holes}, {"LargeDirectory", (*suite).largeDirectory},
	} {
		if slices.Contains(target.Lacks, test.name) {
			continue
		}
		t.Run(test.name, func(t *testing.T) {
			Must(t, top.Mkdir(t.Context(), test.name, 0o777))
			test.run(&suite{t, target, target.Mount(t, test.name), test.name})
		})
	}
}

// A suite is one test, with an empty directory mounted.
type suite struct {
	*testing.T
	target Target
	fsys   *nfs.FS
	dir    string
}

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Noise returns bytes that differ from those of any other size.
func Noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8), byte(size >> 16)}).Read(b) // It never fails.
	return b
}

func (s *suite) must(err error) { s.Helper(); Must(s, err) }

func (s *suite) write(name, text string) {
	s.Helper()
	s.must(s.fsys.WriteFile(s.Context(), name, []byte(text), 0o666))
}

func (s *suite) wantFile(name string, want []byte) {
	s.Helper()
	if got, err := s.fsys.ReadFile(s.Context(), name); err != nil || !bytes.Equal(got, want) {
		s.Errorf("%q has %d bytes, %.20q; want %d, %.20q: %v", name, len(got), got, len(want), want, err)
	}
}

func (s *suite) wantError(err, want error) {
	s.Helper()
	if _, ok := err.(*fs.PathError); !ok || !errors.Is(err, want) {
		s.Errorf("got %v; want a PathError that matches %q", err, want)
	}
}

func (s *suite) stat(name string) fs.FileInfo {
	s.Helper()
	info, err := s.fsys.Lstat(s.Context(), name)
	s.must(err)
	return info
}

func (s *suite) open(name string, flag int) *nfs.File {
	s.Helper()
	f, err := s.fsys.OpenFile(s.Context(), name, flag, 0o666)
	s.must(err)
	return f
}

func (s *suite) list(dir string) (names []string) {
	s.Helper()
	for e, err := range s.fsys.ReadDir(s.Context(), dir) {
		s.must(err)
		names = append(names, e.Name())
	}
	slices.Sort(names)
	return names
}

func errOf[T any](_ T, err error) error { return err }

// data has sizes that go inline and in chunks, with and without XDR's padding.
func (s *suite) data() {
	for i, size := range []int{s.target.Large, 0, 1, 3001, 4096, 20001} {
		data := Noise(size)
		f, err := s.fsys.Create(s.Context(), "f")
		s.must(err)
		if i%2 == 0 {
			s.must(errOf(f.ReadFrom(bytes.NewReader(data))))
		} else {
			s.must(errOf(f.Write(data)))
		}
		s.must(f.Sync())
		if end, err := f.Seek(0, io.SeekEnd); err != nil || end != int64(size) {
			s.Errorf("a file of %d bytes ends at %d: %v", size, end, err)
		}
		buf := make([]byte, size+7)
		if n, err := f.ReadAt(buf, 0); err != io.EOF || !bytes.Equal(buf[:n], data) {
			s.Errorf("ReadAt gave %d of %d bytes: %v", n, size, err)
		}
		var rest bytes.Buffer
		s.must(errOf(f.Seek(int64(size/3), io.SeekStart)))
		if n, err := f.WriteTo(&rest); err != nil || !bytes.Equal(rest.Bytes(), data[size/3:]) {
			s.Errorf("WriteTo gave %d of the last %d bytes: %v", n, size-size/3, err)
		}
		if n, err := f.Read(buf[:1]); n != 0 || err != io.EOF {
			s.Errorf("Read at the end gave %d bytes: %v", n, err)
		}
		s.must(f.Close())
	}
}

func (s *suite) flags() {
	s.write("f", "0123456789")
	s.wantError(errOf(s.fsys.OpenFile(s.Context(), "f", os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)), fs.ErrExist)

	f := s.open("f", os.O_WRONLY|os.O_CREATE|os.O_SYNC)
	s.must(errOf(f.WriteAt([]byte("ab"), 3)))
	s.wantError(errOf(f.Read(make([]byte, 1))), syscall.EBADF)
	s.wantError(errOf(f.WriteAt([]byte("x"), -1)), fs.ErrInvalid)
	s.must(f.Truncate(7))
	s.must(f.Close())
	s.wantError(f.Close(), fs.ErrClosed)
	s.wantError(errOf(f.Write([]byte("x"))), fs.ErrClosed)

	f = s.open("f", os.O_RDWR|os.O_APPEND)
	s.must(errOf(f.Write([]byte("yz"))))
	s.must(f.Close())
	s.must(s.fsys.Truncate(s.Context(), "f", 11))
	s.wantFile("f", []byte("012ab56yz\x00\x00"))

	f = s.open("f", os.O_RDONLY)
	s.wantError(errOf(f.Write([]byte("x"))), syscall.EBADF)
	s.must(f.Close())
}

func (s *suite) concurrent() {
	const parts, size = 16, 5003
	data, f := Noise(parts*size), s.open("f", os.O_RDWR|os.O_CREATE)
	var g errgroup.Group
	for at := 0; at < len(data); at += size {
		g.Go(func() error {
			got := make([]byte, size)
			err := errors.Join(errOf(f.WriteAt(data[at:at+size], int64(at))), f.Sync(), errOf(f.ReadAt(got, int64(at))))
			if err == nil && !bytes.Equal(got, data[at:at+size]) {
				err = fmt.Errorf("wrong bytes at %d", at)
			}
			return err
		})
	}
	s.must(errors.Join(g.Wait(), f.Close()))
	s.wantFile("f", data)
}

func (s *suite) names() {
	names := []string{"\xff\xfe", "caf\xe9", "café", "a b", "...", "-", "back\\slash", strings.Repeat("n", 200)}
	for _, name := range names {
		s.write(name, name)
	}
	if got := s.list("."); !slices.Equal(got, slices.Sorted(slices.Values(names))) {
		s.Errorf("the directory has %q", got)
	}
	s.must(s.fsys.Mkdir(s.Context(), "\x80", 0o777))
	s.must(s.fsys.Rename(s.Context(), names[0], "\x80/\x81"))
	s.wantFile("\x80/\x81", []byte(names[0]))
	for _, name := range names[1:] {
		s.wantFile(name, []byte(name))
		s.must(s.fsys.Remove(s.Context(), name))
	}
	s.must(s.fsys.RemoveAll(s.Context(), "\x80"))
	if got := s.list("."); got != nil {
		s.Errorf("the directory still has %q", got)
	}
}

func (s *suite) errors() {
	ctx := s.Context()
	s.must(s.fsys.MkdirAll(ctx, "d/e", 0o777))
	s.write("f", "f")
	_, err := s.fsys.Open(ctx, "d/missing")
	s.wantError(err, fs.ErrNotExist)
	if status, _ := errors.AsType[nfs.Status](err); status != nfs.Status(NoEnt) {
		s.Errorf("%v has the status %d", err, status)
	}
	s.wantError(errOf(s.fsys.Create(ctx, "missing/f")), fs.ErrNotExist)
	s.wantError(errOf(s.fsys.Create(ctx, "d")), syscall.EISDIR)
	s.wantError(errOf(s.fsys.ReadFile(ctx, "d")), syscall.EISDIR)
	s.wantError(errOf(s.fsys.Stat(ctx, "f/x")), syscall.ENOTDIR)
	s.wantError(errOf(s.fsys.Stat(ctx, "f/")), syscall.ENOTDIR)
	s.wantError(errOf(s.fsys.Stat(ctx, "")), fs.ErrNotExist)
	s.wantError(errOf(s.fsys.Stat(ctx, "f\x00")), fs.ErrInvalid)
	s.wantError(errOf(s.fsys.Readlink(ctx, "f")), fs.ErrInvalid)
	s.wantError(s.fsys.Mkdir(ctx, "d", 0o777), fs.ErrExist)
	s.wantError(s.fsys.MkdirAll(ctx, "f/x", 0o777), syscall.ENOTDIR)
	s.wantError(s.fsys.Rename(ctx, "f", "d"), fs.ErrExist)
	s.wantError(s.fsys.RemoveAll(ctx, "d/.."), fs.ErrInvalid)
	// Servers differ on the status for a directory that is not empty.
	if err := s.fsys.Remove(ctx, "d"); err == nil || !s.stat("d/e").IsDir() {
		s.Errorf("removing a directory that is not empty: %v", err)
	}
}

// paths has files of one name in two directories, which a server that mounts its
// root whatever the path would confuse.
func (s *suite) paths() {
	s.must(s.fsys.MkdirAll(s.Context(), "sub/deep", 0o777))
	s.write("f", "top")
	s.write("sub/f", "old")
	sub := s.target.Mount(s.T, s.dir+"/sub")
	s.must(sub.WriteFile(s.Context(), "/deep/..//./f", []byte("new"), 0o666))
	s.wantError(errOf(sub.Open(s.Context(), "../f")), fs.ErrPermission)
	s.wantFile("f", []byte("top"))
	s.wantFile("sub/f", []byte("new"))
	s.must(s.fsys.Rename(s.Context(), "sub/f", "f"))
	s.wantFile("f", []byte("new"))
}

func (s *suite) symlinks() {
	ctx := s.Context()
	s.must(s.fsys.MkdirAll(ctx, "d/e", 0o777))
	s.write("d/f", "in d")
	links := map[string]string{
		"file": "d/f", "dir": "d/e", "d/up": "../file", "dangling": "d/new", "loop": "loop",
		"out": "../" + s.dir + "/d/f", "long": strings.Repeat("x/", 2000) + "x",
	}
	for name, target := range links {
		s.must(s.fsys.Symlink(ctx, target, name))
		if got, err := s.fsys.Readlink(ctx, name); err != nil || got != target || s.stat(name).Mode().Type() != fs.ModeSymlink {
			s.Errorf("%s holds %.40q: %v", name, got, err)
		}
	}
	s.wantFile("d/up", []byte("in d"))
	s.wantFile("dir/../f", []byte("in d")) // The parent is the target's.
	s.write("dangling", "made")
	s.wantFile("d/new", []byte("made"))
	s.wantError(errOf(s.fsys.Open(ctx, "loop")), syscall.ELOOP)
	s.wantError(errOf(s.fsys.Open(ctx, "out")), fs.ErrPermission)
	s.must(s.fsys.Symlink(ctx, "/d/f", "absolute"))
	s.wantError(errOf(s.fsys.Open(ctx, "absolute")), fs.ErrPermission)
	s.must(s.fsys.RemoveAll(ctx, "dir"))
	if !s.stat("d/e").IsDir() {
		s.Error("removing a link removed its target")
	}
}

func (s *suite) hardLinks() {
	s.write("a", "one file")
	s.must(s.fsys.Link(s.Context(), "a", "b"))
	if a, b := nfs.AttrOf(s.stat("a")), nfs.AttrOf(s.stat("b")); a.Links != 2 || a.FileID != b.FileID || a.Owner == "" {
		s.Errorf("a is %+v, and b %+v", a, b)
	}
	s.must(s.fsys.Remove(s.Context(), "a"))
	s.wantFile("b", []byte("one file"))
}

func (s *suite) modes() {
	s.write("f", "")
	s.must(s.fsys.Mkdir(s.Context(), "d", 0o772))
	if f, d := s.stat("f").Mode(), s.stat("d").Mode(); f != 0o644 || d != fs.ModeDir|0o750 {
		s.Errorf("a new file has the mode %v, and a directory %v", f, d)
	}
	s.must(s.fsys.Chmod(s.Context(), "f", 0o606))
	if got := s.stat("f").Mode(); got != 0o606 {
		s.Errorf("the mode is %v", got)
	}
}

func (s *suite) times() {
	s.write("f", "")
	mtime := time.Unix(1_500_000_000, 123_456_789)
	s.must(s.fsys.Chtimes(s.Context(), "f", time.Unix(1_400_000_000, 0), mtime))
	if got := s.stat("f").ModTime(); !got.Equal(mtime) {
		s.Errorf("the file was modified at %v", got)
	}
}

func (s *suite) space() {
	space, err := s.fsys.Space(s.Context(), ".")
	if err != nil || space.Available == 0 || space.Available > space.Free || space.Free > space.Total {
		s.Errorf("%+v, %v", space, err)
	}
}

func (s *suite) ioFS() {
	s.must(s.fsys.MkdirAll(s.Context(), "d/empty", 0o777))
	s.write("a", "hello")
	s.write("d/b", "")
	if !slices.Contains(s.target.Lacks, "Symlinks") {
		s.must(s.fsys.Symlink(s.Context(), "../a", "d/link"))
	}
	s.must(fstest.TestFS(s.fsys.FS(s.Context()), "a", "d/b", "d/empty"))
}

// holes writes around the places where an offset of 31 or 32 bits would wrap.
func (s *suite) holes() {
	const size = 5 << 30
	f := s.open("f", os.O_RDWR|os.O_CREATE)
	offsets := []int64{0, 1<<31 - 4, 1<<32 - 4, 1<<32 + 100}
	for _, at := range offsets {
		s.must(errOf(f.WriteAt(fmt.Appendf(nil, "%010d", at), at)))
	}
	s.must(f.Truncate(size))
	for _, at := range append(offsets, 100, 3<<30, size-20) {
		want := make([]byte, 20)
		if slices.Contains(offsets, at) {
			copy(want, fmt.Sprintf("%010d", at))
		}
		got := bytes.Repeat([]byte{0xff}, 20)
		if _, err := f.ReadAt(got, at); err != nil || !bytes.Equal(got, want) {
			s.Errorf("at %d there is %q: %v", at, got, err)
		}
	}
	if info, err := f.Stat(); err != nil || info.Size() != size {
		s.Errorf("%v, %v", info, err)
	}
	s.must(f.Truncate(0))
	s.must(f.Close())
}

func (s *suite) largeDirectory() {
	want := make([]string, s.target.Entries)
	for i := range want {
		want[i] = fmt.Sprint(i)
	}
	if s.target.Fill != nil {
		s.target.Fill(s.T, s.dir+"/d", len(want))
	} else {
		for _, name := range want {
			s.must(s.fsys.MkdirAll(s.Context(), "d/"+name, 0o777))
		}
	}
	slices.Sort(want)
	if got := s.list("d"); !slices.Equal(got, want) {
		s.Errorf("the directory lists %d entries, which are not the %d in it", len(got), len(want))
	}
}
