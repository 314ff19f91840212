package nfstest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// A Model makes the same random operations on a mount and on a local directory,
// and compares each result. The local side needs Linux's errors.
type Model struct {
	Seed  uint64
	Steps int

	// MaxIO is the most bytes in a read or write.
	MaxIO int

	// Cut ends the mount's connections. It is called about once in CutOneIn steps,
	// while the step's operation runs.
	Cut      func()
	CutOneIn int

	// Restart restarts the server. It is called Restarts times, between steps, while
	// a file is open with data that is not yet stable and a read is under way.
	Restart  func()
	Restarts int
}

// A run is the state of a Model's test.
type run struct {
	Model
	t     *testing.T
	rand  *rand.Rand
	fsys  *nfs.FS
	local string
	tally map[string]int
}

// compared is the directory that must agree. What is cancelled, and so may or may
// not be done, stays outside it.
const compared = "compared/"

// Run needs an empty mount.
func (m Model) Run(t *testing.T, fsys *nfs.FS) {
	r := &run{m, t, rand.New(rand.NewPCG(m.Seed, 0)), fsys, t.TempDir() + "/", map[string]int{}}
	Must(t, fsys.Mkdir(t.Context(), compared, 0o755))
	Must(t, fsys.WriteFile(t.Context(), "constant", Noise(m.MaxIO), 0o644))
	for step := 1; step <= m.Steps; step++ {
		var faults sync.WaitGroup
		if r.rand.IntN(m.CutOneIn) == 0 {
			delay := r.moment()
			r.tally["cuts"]++
			faults.Go(func() { time.Sleep(delay); m.Cut() })
		}
		if r.rand.IntN(8) == 0 {
			r.cancel(step)
		}
		what, remote, local := r.choose(t.Context())
		got, want := outcome(remote()), outcome(local())
		faults.Wait()
		if got != want {
			t.Fatalf("seed %d, step %d: %s gave\n%s\nand locally\n%s", m.Seed, step, what, got, want)
		}
		r.tally[strings.Fields(want)[0]]++
		if every := m.Steps/(m.Restarts+1) + 1; step%every == 0 {
			r.restart()
		}
	}
	remote, err := fs.Sub(fsys.FS(t.Context()), filepath.Clean(compared))
	Must(t, err)
	if got, want := r.describeTree(remote), r.describeTree(os.DirFS(r.local)); !maps.Equal(got, want) {
		t.Errorf("seed %d: at the end the mount has\n%v\nand the local directory\n%v", m.Seed, got, want)
	}
	t.Logf("seed %d: %v", m.Seed, r.tally)
}

// moment returns a delay from 1 µs to 16 ms, to fall inside a call on fast and slow servers alike.
func (r *run) moment() time.Duration { return time.Microsecond << r.rand.IntN(15) }

// outcome words a result so that the same error reads the same on both sides.
func outcome(result string, err error) string {
	if err == nil {
		return "ok " + result
	}
	for name, kind := range map[string]error{
		"ENOENT": syscall.ENOENT, "EEXIST": syscall.EEXIST, "ENOTDIR": syscall.ENOTDIR, "EISDIR": syscall.EISDIR,
		"ENOTEMPTY": syscall.ENOTEMPTY, "EINVAL": syscall.EINVAL, "ELOOP": syscall.ELOOP, "EPERM": syscall.EPERM,
	} {
		if errors.Is(err, kind) {
			return name
		}
	}
	return "unexpected " + err.Error()
}

// name returns a path of few and short parts, so that operations often meet.
func (r *run) name() string {
	parts := make([]string, 1+r.rand.IntN(5)/2)
	for i := range parts {
		parts[i] = string(rune('a' + r.rand.IntN(4)))
	}
	return strings.Join(parts, "/")
}

type side func() (result string, err error)

func only(f func() error) side { return func() (string, error) { return "", f() } }

// choose returns a random operation, for each side.
func (r *run) choose(ctx context.Context) (what string, remote, local side) {
	name, other := r.name(), r.name()
	a, b, la, lb := compared+name, compared+other, r.local+name, r.local+other
	size, fsys := int64(r.rand.IntN(r.MaxIO)), r.fsys
	switch r.rand.IntN(18) {
	case 0, 1:
		return "mkdir " + name, only(func() error { return fsys.Mkdir(ctx, a, 0o700) }), only(func() error { return os.Mkdir(la, 0o700) })
	case 2:
		return "remove " + name, only(func() error { return fsys.Remove(ctx, a) }), only(func() error { return os.Remove(la) })
	case 3:
		return "remove all of " + name, only(func() error { return fsys.RemoveAll(ctx, a) }), only(func() error { return os.RemoveAll(la) })
	case 4, 5:
		// With two faults in one rename, which of them is reported is not settled.
		if _, err := os.Lstat(la); err != nil || strings.HasPrefix(other, name+"/") {
			return r.choose(ctx)
		}
		return "rename " + name + " " + other, only(func() error { return fsys.Rename(ctx, a, b) }), only(func() error { return os.Rename(la, lb) })
	case 6:
		return "link " + name + " " + other, only(func() error { return fsys.Link(ctx, a, b) }), only(func() error { return os.Link(la, lb) })
	case 7:
		return "symlink " + other + " " + name, only(func() error { return fsys.Symlink(ctx, other, a) }), only(func() error { return os.Symlink(other, la) })
	case 8:
		return "readlink " + name, func() (string, error) { return fsys.Readlink(ctx, a) }, func() (string, error) { return os.Readlink(la) }
	case 9:
		return "truncate " + name, only(func() error { return fsys.Truncate(ctx, a, size) }), only(func() error { return os.Truncate(la, size) })
	case 10:
		mode := 0o700 | fs.FileMode(r.rand.IntN(0o100))
		return "chmod " + name, only(func() error { return fsys.Chmod(ctx, a, mode) }), only(func() error { return os.Chmod(la, mode) })
	case 11:
		return "stat " + name, func() (string, error) { return describe(fsys.Stat(ctx, a)) }, func() (string, error) { return describe(os.Stat(la)) }
	case 12:
		return "readdir " + name, func() (string, error) { return listMount(ctx, fsys, a) }, func() (string, error) { return listLocal(la) }
	}
	flag := os.O_RDWR | []int{0, 0, os.O_CREATE, os.O_CREATE, os.O_CREATE | os.O_TRUNC, os.O_CREATE | os.O_EXCL, os.O_CREATE | os.O_APPEND}[r.rand.IntN(7)]
	data, how := Noise(r.rand.IntN(r.MaxIO)>>r.rand.IntN(8)), r.rand.IntN(2)
	return fmt.Sprintf("open %s with %#x, and write %d bytes at %d", name, flag, len(data), size),
		func() (string, error) {
			f, err := fsys.OpenFile(ctx, a, flag, 0o600)
			return exercise(f, err, how, size, data)
		},
		func() (string, error) {
			f, err := os.OpenFile(la, flag, 0o600)
			return exercise(f, err, how, size, data)
		}
}

type file interface {
	io.ReadWriteSeeker
	io.ReaderAt
	io.ReaderFrom
	io.Closer
}

// exercise writes to a file that has just been opened, and reads around the place.
func exercise(f file, err error, how int, offset int64, data []byte) (string, error) {
	if err != nil {
		return "", err
	}
	if _, err = f.Seek(offset, io.SeekStart); err == nil && how == 0 {
		_, err = f.Write(data)
	} else if err == nil {
		_, err = f.ReadFrom(bytes.NewReader(data))
	}
	buf := make([]byte, 2*len(data)+1)
	n, readErr := f.ReadAt(buf, offset/2)
	return fmt.Sprintf("%d %x %v", n, sha256.Sum256(buf[:n]), readErr), errors.Join(err, f.Close())
}

func describe(info fs.FileInfo, err error) (string, error) {
	switch {
	case err != nil:
		return "", err
	case info.Mode().IsRegular():
		return fmt.Sprint(info.Name(), info.Mode(), info.Size()), nil
	case info.IsDir():
		return fmt.Sprint(info.Name(), info.Mode()), nil
	}
	return fmt.Sprint(info.Name(), info.Mode().Type()), nil
}

func listMount(ctx context.Context, fsys *nfs.FS, dir string) (string, error) {
	var entries []fs.DirEntry
	for e, err := range fsys.ReadDir(ctx, dir) {
		if err != nil {
			return "", err
		}
		entries = append(entries, e)
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return fmt.Sprint(entries), nil
}

func listLocal(dir string) (string, error) {
	entries, err := os.ReadDir(dir)
	return fmt.Sprint(entries), err
}

func (r *run) describeTree(fsys fs.FS) map[string]string {
	tree := map[string]string{}
	Must(r.t, fs.WalkDir(fsys, ".", func(name string, e fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		if tree[name], err = describe(e.Info()); err == nil && e.Type().IsRegular() {
			var data []byte
			data, err = fs.ReadFile(fsys, name)
			tree[name] += fmt.Sprintf(" %.8x", sha256.Sum256(data))
		}
		return err
	}))
	return tree
}

// cancel makes a read or a change with a deadline that may fall anywhere in it. It
// must be done right or give the context's error. A change is followed at once by
// another to the same file, which it must not overtake.
func (r *run) cancel(step int) {
	const name = "cancelled"
	want := Noise(r.MaxIO)
	ctx, cancel := context.WithTimeout(r.t.Context(), r.moment())
	defer cancel()
	var err error
	switch r.rand.IntN(4) {
	case 0:
		err = r.fsys.WriteFile(ctx, name, want, 0o644)
	case 1:
		err = r.fsys.RemoveAll(ctx, name)
	default:
		var got []byte
		if got, err = r.fsys.ReadFile(ctx, "constant"); !bytes.HasPrefix(want, got) || err == nil && len(got) != len(want) {
			err = errors.New("a read gave the wrong bytes")
		}
	}
	if errors.Is(err, context.DeadlineExceeded) {
		r.tally["cancels"]++
	} else {
		Must(r.t, err)
	}
	text := fmt.Sprint("step ", step)
	Must(r.t, r.fsys.WriteFile(r.t.Context(), name, []byte(text), 0o644))
	if got, err := r.fsys.ReadFile(r.t.Context(), name); err != nil || string(got) != text {
		r.t.Fatalf("seed %d, step %d: after a cancel, a file written anew has %d bytes: %v", r.Seed, step, len(got), err)
	}
}

// restart checks that a read carries on across a restart, and that data which was
// not stable is there all the same.
func (r *run) restart() {
	ctx, want := r.t.Context(), Noise(r.MaxIO)
	f, err := r.fsys.Create(ctx, "unstable")
	Must(r.t, err)
	Must(r.t, errOf(f.WriteAt(want, 0)))

	restarted, read := make(chan struct{}), make(chan error, 1)
	go func() {
		for last := false; ; time.Sleep(time.Millisecond) {
			got, err := r.fsys.ReadFile(ctx, "constant")
			if err == nil && !bytes.Equal(got, want) {
				err = errors.New("a read gave the wrong bytes")
			}
			if err != nil || last {
				read <- err
				return
			}
			select {
			case <-restarted:
				last = true
			default:
			}
		}
	}()
	r.Restart()
	close(restarted)
	Must(r.t, <-read)
	r.tally["restarts"]++

	err = f.Close()
	if got, readErr := r.fsys.ReadFile(ctx, "unstable"); err != nil || !bytes.Equal(got, want) {
		r.t.Fatalf("after a restart, Close gave %v and the file has %d of %d bytes: %v", err, len(got), len(want), readErr)
	}
}
