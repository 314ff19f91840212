package nfstest

import (
	"archive/tar"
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

	// Lacks names the tests, such as "HardLinks", of what the server cannot do. It
	// may also have "4.2", "LinkTimes", and "LastingHandles" if they go stale when a parent is renamed.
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
		{"Holes", (*suite).holes}, {"Roots", (*suite).roots}, {"Streams", (*suite).streams}, {"Owners", (*suite).owners},
		{"SpecialFiles", (*suite).specialFiles}, {"OpenState", (*suite).openState}, {"Locks", (*suite).locks},
		{"Xattrs", (*suite).xattrs}, {"Sparse", (*suite).sparse},
		{"LargeDirectory", (*suite).largeDirectory},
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

func (s *suite) roots() {
	ctx := s.Context()
	s.must(s.fsys.MkdirAll(ctx, "a/b/c", 0o777))
	s.write("a/b/f", "one")
	s.write("top", "top")
	root, err := s.fsys.OpenRoot(ctx, "a/b")
	s.must(err)
	s.wantError(errOf(root.ReadFile(ctx, "../../top")), fs.ErrPermission)
	s.wantError(errOf(s.fsys.OpenRoot(ctx, "top")), syscall.ENOTDIR)
	for e, err := range root.ReadDir(ctx, ".") {
		s.must(err)
		if e.IsDir() {
			inner, err := root.EntryRoot(ctx, e)
			s.must(err)
			s.must(inner.WriteFile(ctx, "g", []byte("inner"), 0o666))
			continue
		}
		f, err := root.OpenEntry(ctx, e)
		s.must(err)
		if got, err := io.ReadAll(f); err != nil || string(got) != "one" || f.Name() != "f" {
			s.Errorf("%s has %q: %v", f.Name(), got, err)
		}
		s.must(f.Close())
	}
	s.wantFile("a/b/c/g", []byte("inner"))

	// No name is stale: another mount moves the directories, and puts new ones in their place.
	other := s.target.Mount(s.T, s.dir)
	s.wantFile("a/b/f", []byte("one"))
	s.must(other.Rename(ctx, "a", "old"))
	s.must(other.MkdirAll(ctx, "a/b", 0o777))
	s.must(other.WriteFile(ctx, "a/b/f", []byte("two"), 0o666))
	s.wantFile("a/b/f", []byte("two"))
	if slices.Contains(s.target.Lacks, "LastingHandles") {
		return
	}
	if got, err := root.ReadFile(ctx, "f"); err != nil || string(got) != "one" {
		s.Errorf("the Root of the renamed directory has %q: %v", got, err)
	}
}

// streams writes and reads in small pieces, through two Files of one mount.
func (s *suite) streams() {
	data := Noise(s.target.Large)
	w, r := s.open("f", os.O_WRONLY|os.O_CREATE), s.open("f", os.O_RDONLY)
	for piece := range slices.Chunk(data, 3001) {
		s.must(errOf(w.Write(piece)))
	}
	if size := s.stat("f").Size(); size != int64(len(data)) {
		s.Errorf("the file has %d of the %d bytes that were written", size, len(data))
	}
	got := make([]byte, len(data))
	for piece := range slices.Chunk(got[:len(got)/2], 4096) {
		s.must(errOf(io.ReadFull(r, piece)))
	}
	// This lies in what has been read ahead.
	copy(data[len(got)/2+10:], "changed")
	s.must(errOf(w.Seek(int64(len(got)/2+10), io.SeekStart)))
	s.must(errOf(w.Write([]byte("changed"))))
	if _, err := io.ReadFull(r, got[len(got)/2:]); err != nil || !bytes.Equal(got, data) {
		s.Errorf("the reader has other bytes than were written: %v", err)
	}
	s.must(w.Close())

	other, err := s.target.Mount(s.T, s.dir).OpenFile(s.Context(), "f", os.O_WRONLY|os.O_APPEND, 0)
	s.must(err)
	s.must(errors.Join(errOf(other.Write([]byte("more"))), other.Close()))
	if rest, err := io.ReadAll(r); err != nil || string(rest) != "more" {
		s.Errorf("past the old end there is %q: %v", rest, err)
	}
	s.must(r.Close())
}

func (s *suite) owners() {
	ctx := s.Context()
	f := s.open("f", os.O_WRONLY|os.O_CREATE)
	s.must(errOf(f.Write([]byte("data"))))
	mtime := time.Unix(1_500_000_000, 0)
	s.must(errors.Join(f.Chown(1234, 5678), f.Chmod(fs.ModeSetuid|0o755), f.Chtimes(mtime, mtime), f.Close()))
	s.must(s.fsys.Symlink(ctx, "f", "link"))
	s.must(s.fsys.Lchown(ctx, "link", 7, 8))
	s.must(s.fsys.Lchown(ctx, "link", -1, 9))
	s.must(s.fsys.Lchtimes(ctx, "link", mtime, mtime.Add(time.Hour)))
	if got := s.stat("link").ModTime(); !got.Equal(mtime.Add(time.Hour)) && !slices.Contains(s.target.Lacks, "LinkTimes") {
		s.Errorf("the link was modified at %v", got)
	}
	if got := s.stat("f").ModTime(); !got.Equal(mtime) {
		s.Errorf("the file was modified at %v", got)
	}
	for name, want := range map[string]string{"f": "1234:5678 4755", "link": "7:9 777"} {
		h, err := tar.FileInfoHeader(s.stat(name), "")
		s.must(err)
		if got := fmt.Sprintf("%d:%d %o", h.Uid, h.Gid, h.Mode); got != want {
			s.Errorf("%s is %s; want %s", name, got, want)
		}
	}
}

func (s *suite) specialFiles() {
	for name, mode := range map[string]fs.FileMode{
		"pipe": fs.ModeNamedPipe, "socket": fs.ModeSocket, "block": fs.ModeDevice, "char": fs.ModeDevice | fs.ModeCharDevice,
	} {
		s.must(s.fsys.Mknod(s.Context(), name, mode|0o660, 240, 300))
		info := s.stat(name)
		if attr := nfs.AttrOf(info); info.Mode() != mode|0o640 || mode&fs.ModeDevice != 0 && (attr.Major != 240 || attr.Minor != 300) {
			s.Errorf("%v, %+v", info, attr)
		}
		s.wantError(errOf(s.fsys.ReadFile(s.Context(), name)), fs.ErrInvalid)
	}
	s.wantError(s.fsys.Mknod(s.Context(), "regular", 0o600, 0, 0), fs.ErrInvalid)
}

// openState replaces a file's name under its reader.
func (s *suite) openState() {
	if s.fsys.Version() == "3" {
		s.Skip("the server does not know what is open")
	}
	data := Noise(s.target.Large)
	s.write("latest", string(data))
	f := s.open("latest", os.O_RDONLY)
	other := s.target.Mount(s.T, s.dir)
	s.must(other.WriteFile(s.Context(), "next", []byte("new"), 0o666))
	s.must(other.Rename(s.Context(), "next", "latest"))
	if got, err := io.ReadAll(f); err != nil || !bytes.Equal(got, data) {
		s.Errorf("the reader has %d of %d bytes: %v", len(got), len(data), err)
	}
	s.must(f.Close())
	s.wantFile("latest", []byte("new"))
}

func (s *suite) locks() {
	a := s.open("f", os.O_RDWR|os.O_CREATE)
	if s.fsys.Version() == "3" {
		s.wantError(a.Lock(nfs.Lock{}), errors.ErrUnsupported)
		return
	}
	b, err := s.target.Mount(s.T, s.dir).OpenFile(s.Context(), "f", os.O_RDWR, 0)
	s.must(err)
	try := func(f *nfs.File, l nfs.Lock, want bool) {
		s.Helper()
		if got, err := f.TryLock(l); got != want || err != nil {
			s.Errorf("TryLock of %+v is %v: %v", l, got, err)
		}
	}
	first, second, shared := nfs.Lock{Length: 10}, nfs.Lock{Offset: 10, Length: 10}, nfs.Lock{Offset: 100, Shared: true}
	try(a, first, true)
	try(b, nfs.Lock{Offset: 9, Length: 1}, false)
	try(b, second, true)
	try(a, shared, true)
	try(b, shared, true)
	try(a, nfs.Lock{Offset: 1 << 40, Length: 1}, false)
	sibling := s.open("f", os.O_RDWR)
	try(sibling, first, false)
	s.must(sibling.Close())
	s.must(errors.Join(b.Unlock(second), b.Unlock(shared)))

	// The waiter finds what was written under the lock.
	locked := make(chan error, 1)
	go func() { locked <- b.Lock(nfs.Lock{}) }()
	s.must(errOf(a.Write([]byte("guarded"))))
	s.must(a.Close())
	s.must(<-locked)
	if got, err := io.ReadAll(b); err != nil || string(got) != "guarded" {
		s.Errorf("under the lock there is %q: %v", got, err)
	}
	s.must(b.Close())
	reader := s.open("f", os.O_RDONLY)
	s.wantError(reader.Lock(nfs.Lock{}), syscall.EBADF)
	try(reader, nfs.Lock{Shared: true}, true)
	s.must(reader.Close())
}

func (s *suite) xattrs() {
	ctx := s.Context()
	s.write("f", "")
	if s.fsys.Version() == "3" || slices.Contains(s.target.Lacks, "4.2") {
		s.wantError(errOf(s.fsys.ListXattrs(ctx, "f")), errors.ErrUnsupported)
		return
	}
	want := map[string][]byte{"user.empty": {}, "user.a": []byte("odd"), "user.long": Noise(3001)}
	for attr, value := range want {
		s.must(s.fsys.SetXattr(ctx, "f", attr, []byte("old")))
		s.must(s.fsys.SetXattr(ctx, "f", attr, value))
	}
	attrs, err := s.fsys.ListXattrs(ctx, "f")
	if s.must(err); len(attrs) != len(want) {
		s.Errorf("the attributes are %q", attrs)
	}
	for _, attr := range attrs {
		if got, err := s.fsys.GetXattr(ctx, "f", attr); err != nil || !bytes.Equal(got, want[attr]) {
			s.Errorf("%s is %.20q: %v", attr, got, err)
		}
		s.must(s.fsys.RemoveXattr(ctx, "f", attr))
		s.wantError(errOf(s.fsys.GetXattr(ctx, "f", attr)), nfs.ErrNoXattr)
	}
	s.wantError(s.fsys.SetXattr(ctx, "f", "trusted.a", nil), errors.ErrUnsupported)
}

func (s *suite) sparse() {
	const part = 256 << 10
	f := s.open("f", os.O_RDWR|os.O_CREATE)
	s.must(errOf(f.WriteAt(Noise(3*part), part)))
	s.must(f.Truncate(5 * part))
	want := []int64{part, 2 * part, 3 * part, 4 * part}
	if err := f.PunchHole(2*part, part); s.fsys.Version() == "3" || slices.Contains(s.target.Lacks, "4.2") {
		s.wantError(err, errors.ErrUnsupported)
		want = []int64{0, 5 * part}
	} else {
		s.must(err)
	}
	var got []int64
	for offset := int64(0); len(got) <= len(want); {
		start, end, err := f.NextData(offset)
		if err == io.EOF {
			break
		}
		s.must(err)
		got, offset = append(got, start, end), end
	}
	if !slices.Equal(got, want) {
		s.Errorf("the data lies between %v; want %v", got, want)
	}
	s.must(f.Close())
}
