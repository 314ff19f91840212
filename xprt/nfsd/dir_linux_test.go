package nfsd_test

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd/nfsdtest"
)

// dirModes are the ways in which a Dir gets to a file. The cold ones keep none open.
var dirModes = map[string]func(*nfsd.Dir){
	"default":      func(*nfsd.Dir) {},
	"cold":         func(d *nfsd.Dir) { d.KeepOpen(0) },
	"cold by name": func(d *nfsd.Dir) { d.FindByName(0, 1000) },
	"forgetful":    func(d *nfsd.Dir) { d.FindByName(2, 16) },
}

func TestDir(t *testing.T) {
	run := func(name string, tempDir func(*testing.T) string, mode func(*nfsd.Dir)) {
		t.Run(name, func(t *testing.T) {
			var path, state string
			open := func(t *testing.T) nfsd.Backend {
				dir := openDir(t, path, state)
				mode(dir)
				return dir
			}
			nfsdtest.Run(t, nfsdtest.Target{
				New: func(t *testing.T) nfsd.Backend {
					path, state = tempDir(t), memoryDir(t)
					return open(t)
				},
				Restart: func(t *testing.T, old nfsd.Backend) nfsd.Backend {
					must(t, old.(*nfsd.Dir).Close())
					return open(t)
				},
			})
		})
	}
	for name, mode := range dirModes {
		run(name, func(t *testing.T) string { return memoryDir(t) }, mode)
	}
	run("disk", (*testing.T).TempDir, dirModes["default"])
}

// TestDirWithoutRoot runs the tests of a Dir again as an ordinary user.
func TestDirWithoutRoot(t *testing.T) {
	needRoot(t)
	cmd := exec.Command("/proc/self/exe", "-test.run", "^(TestDir|TestMovedOut|TestClientModel|TestBarredWay|TestReclaimInSpiteOfTheMode)$/default|cold$|4.1")
	cmd.Dir, cmd.Env = "/", append(cmd.Environ(), "TMPDIR=/tmp")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 4242, Gid: 4242}}
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func needRoot(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can act as other users")
	}
}

// tree makes files, and directories for the names that end in a slash.
func tree(t testing.TB, top string, names ...string) {
	for _, name := range names {
		dir, file := filepath.Split(name)
		must(t, os.MkdirAll(filepath.Join(top, dir), 0o755))
		if file != "" {
			must(t, os.WriteFile(filepath.Join(top, name), []byte(name), 0o644))
		}
	}
}

func wantError(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func errorOf2[T, U any](_ T, _ U, err error) error { return err }

func TestMovedOut(t *testing.T) {
	for name, mode := range dirModes {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				top, ctx := memoryDir(t), t.Context()
				tree(t, top, "export/file", "export/linked", "export/dir/sub/file", "export too/", "secret")
				must(t, os.Link(top+"/export/linked", top+"/export/other name"))
				d := openDir(t, top+"/export", memoryDir(t))
				mode(d)
				file, linked, dir := lookup(t, d, "file"), lookup(t, d, "linked"), lookup(t, d, "dir")
				sub, deep := lookup(t, d, "dir", "sub"), lookup(t, d, "dir", "sub", "file")
				for _, name := range []string{"file", "linked", "dir"} {
					must(t, os.Rename(top+"/export/"+name, top+"/export too/"+name))
				}
				for _, h := range []nfsd.Handle{dir, sub} {
					wantError(t, "the way up", errorOf2(d.Lookup(ctx, root, h, "..")), syscall.ESTALE)
				}
				time.Sleep(time.Second)
				for _, h := range []nfsd.Handle{file, dir, sub, deep} {
					wantError(t, "a file outside", errorOf(d.Getattr(ctx, root, h)), syscall.ESTALE)
				}
				wantError(t, "a file with a name inside", errorOf(d.Getattr(ctx, root, linked)), nil)

				// The export itself may move, and a file may come back.
				must(t, os.Rename(top+"/export too/dir", top+"/export/back"))
				must(t, os.Rename(top+"/export", top+"/moved"))
				time.Sleep(time.Second)
				if lookup(t, d, "back", "sub", "file") != deep || lookup(t, d, "back", "..", "..") != d.Info().Root {
					t.Error("a file that has come back has another handle")
				}
				wantError(t, "a file that has come back", errorOf(d.Getattr(ctx, root, deep)), nil)
			})
		})
	}
}

// On a file system that has just been mounted, the kernel opens a file by its handle
// without knowing any name of it.
func TestMovedOutWhileUnmounted(t *testing.T) {
	image, top, part := t.TempDir()+"/image", t.TempDir(), t.TempDir()
	shell := func(script string) error { return exec.Command("sh", "-ec", script, "sh", image, top, part).Run() }
	const mount, unmount = `mount -o loop "$1" "$2"; mkdir -p "$2/export"; mount --bind "$2/export" "$3";`, `umount "$3" "$2";`
	if err := shell(`truncate -s 8M "$1"; mkfs.ext4 -q "$1";` + mount); err != nil {
		t.Skip("cannot mount a file system:", err)
	}
	t.Cleanup(func() { must(t, shell(unmount)) })
	for _, c := range []struct {
		export, dir string
		moved       error
	}{{top + "/export", ".", syscall.ESTALE}, {part, ".", syscall.ESTALE}, {top, "export", nil}} {
		tree(t, top, "export/leaves", "export/stays")
		state := memoryDir(t)
		d := openDir(t, c.export, state)
		leaves, stays := lookup(t, d, c.dir, "leaves"), lookup(t, d, c.dir, "stays")
		must(t, errors.Join(d.Close(), shell(`mv "$2/export/leaves" "$2";`+unmount+mount)))
		d = openDir(t, c.export, state)
		wantError(t, "a file that has been moved", errorOf(d.Getattr(t.Context(), root, leaves)), c.moved)
		wantError(t, "a file that has stayed", errorOf(d.Getattr(t.Context(), root, stays)), nil)
		must(t, d.Close())
	}
}

func TestLinksAreNotFollowed(t *testing.T) {
	top, ctx := memoryDir(t), t.Context()
	tree(t, top, "export/", "outside/secret")
	must(t, errors.Join(os.Symlink(top+"/outside", top+"/export/dir"), os.Symlink(top+"/outside/secret", top+"/export/file")))
	before, err := os.Stat(top + "/outside/secret")
	must(t, err)
	d := openDir(t, top+"/export", memoryDir(t))
	export, dir, file := d.Info().Root, lookup(t, d, "dir"), lookup(t, d, "file")

	wantError(t, "Lookup", errorOf2(d.Lookup(ctx, root, dir, "secret")), syscall.ENOTDIR)
	wantError(t, "ReadDir", d.ReadDir(ctx, root, dir, 0, true, nil), syscall.ENOTDIR)
	wantError(t, "Create below", errorOf2(d.Create(ctx, root, dir, "new", nfsd.NewFile{})), syscall.ENOTDIR)
	wantError(t, "Create over", errorOf2(d.Create(ctx, root, export, "file", nfsd.NewFile{})), syscall.EEXIST)
	wantError(t, "Remove", d.Remove(ctx, root, dir, "secret", false), syscall.ENOTDIR)
	wantError(t, "Rename", d.Rename(ctx, root, dir, "secret", export, "stolen"), syscall.ENOTDIR)
	wantError(t, "Read", errorOf(d.Read(ctx, root, file, 0, make([]byte, 9))), syscall.EINVAL)
	wantError(t, "Write", errorOf(d.Write(ctx, root, file, 0, []byte("x"))), syscall.EINVAL)
	wantError(t, "truncating", errorOf(d.Setattr(ctx, root, file, nfsd.Change{Size: new(int64(0))})), syscall.EINVAL)
	must(t, errorOf(d.Setattr(ctx, root, file, nfsd.Change{Mode: new(fs.FileMode(0o777)), ModTime: new(time.Unix(1, 0)), UID: new(uint32(os.Geteuid()))})))
	must(t, d.Link(ctx, root, file, export, "hard"))
	if lookup(t, d, "hard") != file {
		t.Error("a hard link to a symbolic link is to its target")
	}
	after, err := os.Stat(top + "/outside/secret")
	must(t, err)
	if *before.Sys().(*syscall.Stat_t) != *after.Sys().(*syscall.Stat_t) {
		t.Errorf("the file outside has changed from %+v to %+v", before.Sys(), after.Sys())
	}
}

// TestRenameRace swaps a directory with a link that leads outside, while it is in use.
func TestRenameRace(t *testing.T) {
	for name, mode := range dirModes {
		t.Run(name, func(t *testing.T) {
			top, ctx := memoryDir(t), t.Context()
			tree(t, top, "export/a/file", "outside/file")
			must(t, os.Symlink(top+"/outside", top+"/export/b"))
			d := openDir(t, top+"/export", memoryDir(t))
			mode(d)
			file, done := lookup(t, d, "a", "file"), make(chan struct{})
			var swapper sync.WaitGroup
			defer swapper.Wait()
			defer close(done)
			swapper.Go(func() {
				for unix.Renameat2(0, top+"/export/a", 0, top+"/export/b", unix.RENAME_EXCHANGE) == nil {
					select {
					case <-done:
						return
					default:
					}
				}
			})
			for range 500 {
				dir, _, _ := d.Lookup(ctx, root, d.Info().Root, "a")
				h, _, err := d.Lookup(ctx, root, dir, "file")
				r, readErr := d.Read(ctx, root, file, 0, make([]byte, 99))
				if err == nil && h != file || readErr == nil && string(r.Data) != "export/a/file" {
					t.Fatalf("got to %x, with %q", h, r.Data)
				}
			}
		})
	}
}

func TestHandlesBelongToOneExport(t *testing.T) {
	top, state := memoryDir(t), memoryDir(t)
	tree(t, top, "a/file", "b/")
	a, b := openDir(t, top+"/a", state), openDir(t, top+"/b", state)
	wantError(t, "another export's handle", errorOf(b.Getattr(t.Context(), root, lookup(t, a, "file"))), syscall.ESTALE)
	if _, err := nfsd.OpenDir(top+"/a", &nfsd.DirConfig{StateDir: state}); err == nil || !strings.Contains(err.Error(), "another server") {
		t.Errorf("a second server with the same state: %v", err)
	}
}

func TestWhatIsNotExported(t *testing.T) {
	// The tmpfs is mounted below this one.
	d := openDir(t, "/dev", memoryDir(t))
	wantError(t, "a mount point", errorOf2(d.Lookup(t.Context(), root, d.Info().Root, "shm")), syscall.EACCES)
	must(t, d.ReadDir(t.Context(), root, d.Info().Root, 0, true, func(e nfsd.Entry) bool {
		if e.Name == "shm" && e.Handle != "" {
			t.Error("a listing has the handle of a mount point")
		}
		return true
	}))
}

func TestProgramOnANoexecFileSystem(t *testing.T) {
	top := memoryDir(t)
	if err := unix.Mount("none", top, "tmpfs", unix.MS_NOEXEC, ""); err != nil {
		t.Skip("cannot mount a file system:", err)
	}
	t.Cleanup(func() { must(t, unix.Unmount(top, unix.MNT_DETACH)) })
	d, user := openDir(t, top, memoryDir(t)), &nfsd.Caller{UID: 1001, GID: 1001}
	for name, mode := range map[string]fs.FileMode{"program": 0o755, "text": 0o644} {
		must(t, errors.Join(os.WriteFile(top+"/"+name, nil, mode), os.Chmod(top+"/"+name, mode)))
		h, _, err := d.Lookup(t.Context(), user, d.Info().Root, name)
		must(t, err)
		if may, _, err := d.Access(t.Context(), user, h); may != mode&7 || err != nil {
			t.Errorf("with the %s, another user may %v, %v", name, may, err)
		}
	}
}

func TestReadOnlyFileSystem(t *testing.T) {
	top := memoryDir(t)
	if err := unix.Mount("none", top, "tmpfs", unix.MS_RDONLY, ""); err != nil {
		t.Skip("cannot mount a file system:", err)
	}
	t.Cleanup(func() { must(t, unix.Unmount(top, unix.MNT_DETACH)) })
	if !openDir(t, top, memoryDir(t)).Info().ReadOnly {
		t.Error("a client could open a file for writing, and would learn otherwise only at its close")
	}
}

// TestStoredHandles holds the formats that clients and the state directory keep.
func TestStoredHandles(t *testing.T) {
	key := []byte("0123456789abcdef0123456789abcdef")
	const want = "0166696c6597d77f658346c938"
	if got := fmt.Sprintf("%x", nfsd.SignHandle(key, []byte("\x01root"), []byte("\x01file"))); got != want {
		t.Errorf("the signature has changed: %s, want %s", got, want)
	}

	path, state := memoryDir(t), memoryDir(t)
	tree(t, path, "file")
	d := openDir(t, path, state)
	stored := `{"version":1,"key":"MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="}`
	must(t, os.WriteFile(d.Info().StateDir+"/key.json", []byte(stored), 0o600))
	if want := fmt.Sprintf("%s/%x", state, sha256.Sum256([]byte(path)))[:len(state)+17]; d.Info().StateDir != want {
		t.Errorf("the state is in %s, want %s", d.Info().StateDir, want)
	}
	must(t, d.Close())
	body := func(name string) []byte {
		var st unix.Stat_t
		kernel, _, err := unix.NameToHandleAt(unix.AT_FDCWD, name, 0)
		must(t, errors.Join(err, unix.Stat(name, &st)))
		return append(append(binary.BigEndian.AppendUint64([]byte{1}, st.Ino), byte(kernel.Type())), kernel.Bytes()...)
	}
	if got, want := lookup(t, openDir(t, path, state), "file"), nfsd.SignHandle(key, body(path), body(path+"/file")); got != want {
		t.Errorf("the handle is %x, want %x", got, want)
	}
}

func TestPermissionsAreTheKernels(t *testing.T) {
	needRoot(t)
	top, ctx := memoryDir(t), t.Context()
	must(t, os.Chmod(top, fs.ModeSticky|0o777))
	d := openDir(t, top, memoryDir(t))
	ann, bob, member := &nfsd.Caller{UID: 1000, GID: 100}, &nfsd.Caller{UID: 1001, GID: 101}, &nfsd.Caller{UID: 1001, GID: 101, Groups: []uint32{7, 100}}
	export := d.Info().Root
	file, attr, err := d.Create(ctx, ann, export, "file", nfsd.NewFile{Mode: 0o660})
	if err != nil || attr.UID != 1000 || attr.GID != 100 || attr.Mode != 0o660 {
		t.Fatalf("ann's new file: %+v, %v", attr, err)
	}
	read := func(c *nfsd.Caller) error { return errorOf(d.Read(ctx, c, file, 0, make([]byte, 1))) }
	wantError(t, "reading in the group", read(member), nil)
	wantError(t, "reading outside it", read(bob), syscall.EACCES)
	wantError(t, "writing outside it", errorOf(d.Write(ctx, bob, file, 0, []byte("x"))), syscall.EACCES)
	wantError(t, "chmod", errorOf(d.Setattr(ctx, member, file, nfsd.Change{Mode: new(fs.ModePerm)})), syscall.EPERM)
	wantError(t, "chown", errorOf(d.Setattr(ctx, ann, file, nfsd.Change{UID: new(uint32(0))})), syscall.EPERM)
	wantError(t, "setting a time", errorOf(d.Setattr(ctx, member, file, nfsd.Change{ModTime: new(time.Now())})), syscall.EPERM)
	wantError(t, "touching", errorOf(d.Setattr(ctx, member, file, nfsd.Change{ModTime: new(time.Now()), AccessTime: new(time.Now()), Touch: true})), nil)
	wantError(t, "touching the time of modification", errorOf(d.Setattr(ctx, member, file, nfsd.Change{ModTime: new(time.Now()), Touch: true})), nil)
	wantError(t, "touching outside the group", errorOf(d.Setattr(ctx, bob, file, nfsd.Change{ModTime: new(time.Now()), Touch: true})), syscall.EACCES)
	wantError(t, "removing in a sticky directory", d.Remove(ctx, member, export, "file", false), syscall.EPERM)
	wantError(t, "making a device", errorOf2(d.Create(ctx, ann, export, "dev", nfsd.NewFile{Mode: fs.ModeDevice, Major: 8})), syscall.EPERM)

	must(t, os.Chmod(top+"/file", fs.ModeSetuid|0o770))
	if attr, err := d.Write(ctx, member, file, 0, []byte("x")); err != nil || attr.Mode != 0o770 {
		t.Errorf("a write leaves a setuid file as %v, %v", attr.Mode, err)
	}
	must(t, os.Chmod(top+"/file", 0o600))
	wantError(t, "reading after a local chmod", read(member), syscall.EACCES)

	dir, _, err := d.Create(ctx, ann, export, "dir", nfsd.NewFile{Mode: fs.ModeDir | 0o744})
	must(t, errors.Join(err, d.Link(ctx, ann, file, dir, "inside")))
	wantError(t, "Lookup with no search permission", errorOf2(d.Lookup(ctx, bob, dir, "inside")), syscall.EACCES)
	must(t, d.ReadDir(ctx, bob, dir, 0, true, func(e nfsd.Entry) bool {
		if e.Handle != "" || e.Attr.Size != 0 {
			t.Errorf("a listing with no search permission has %+v", e)
		}
		return true
	}))

	// The entries are the owner, the user 1001, the group, the mask and the others.
	acl := []byte{2, 0, 0, 0}
	for _, entry := range [][3]uint32{{1, 6}, {2, 4, 1001}, {4, 0}, {0x10, 4}, {0x20, 0}} {
		acl = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(acl, entry[0]|entry[1]<<16), entry[2])
	}
	if err := unix.Setxattr(top+"/file", "system.posix_acl_access", acl, 0); err != nil {
		t.Skip("no ACLs: ", err)
	}
	wantError(t, "reading by an ACL", read(bob), nil)
	wantError(t, "reading by the mask alone", read(&nfsd.Caller{UID: 1002, GID: 100}), syscall.EACCES)
	must(t, unix.Setxattr(top+"/dir", "system.posix_acl_default", acl, 0))
	if _, attr, err := d.Create(ctx, ann, dir, "private", nfsd.NewFile{Mode: 0o666}); err != nil || attr.Mode != 0o640 {
		t.Errorf("under a default ACL a new file has %v, %v", attr.Mode, err)
	}
}

// TestOtherGoroutinesStayRoot would see a thread that has kept a caller's IDs.
func TestOtherGoroutinesStayRoot(t *testing.T) {
	needRoot(t)
	top := memoryDir(t)
	must(t, os.Chmod(top, 0o777))
	d := openDir(t, top, memoryDir(t))
	var all sync.WaitGroup
	for id := range uint32(8) {
		all.Go(func() {
			for i := range 100 {
				_, attr, err := d.Create(t.Context(), &nfsd.Caller{UID: id, GID: id, Groups: []uint32{id}}, d.Info().Root, fmt.Sprint(id, "-", i), nfsd.NewFile{})
				if err != nil || attr.UID != id || attr.GID != id || os.Geteuid() != 0 || os.Getegid() != os.Getgid() {
					t.Errorf("user %d made a file of %d:%d, %v, and is left as %d:%d", id, attr.UID, attr.GID, err, os.Geteuid(), os.Getegid())
				}
			}
		})
	}
	all.Wait()
}

func TestOpenFilesAreBounded(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		descriptors := func() int {
			entries, err := os.ReadDir("/proc/self/fd")
			must(t, err)
			return len(entries)
		}
		before := descriptors()
		d := openDir(t, memoryDir(t), memoryDir(t))
		d.KeepOpen(10)
		opened := descriptors()
		var held nfsd.Handle
		for i := range 100 {
			held, _, _ = d.Create(t.Context(), root, d.Info().Root, fmt.Sprint(i), nfsd.NewFile{Mode: 0o644})
		}
		if n := descriptors() - opened; n > 10 {
			t.Errorf("%d files are open, of 10", n)
		}
		release := d.Hold(held)
		must(t, d.Remove(t.Context(), root, d.Info().Root, "99", false))
		time.Sleep(time.Minute)
		if n := descriptors() - opened; n != 1 {
			t.Errorf("%d files are open after a minute, want the one that is held", n)
		}
		wantError(t, "writing a held file with no name", errorOf(d.Write(t.Context(), root, held, 0, []byte("x"))), nil)
		must(t, d.Close())
		release()
		if n := descriptors() - before; n != 0 {
			t.Errorf("%d files are open after Close", n)
		}
	})
}

// TestChurn has files opened and closed under the calls that use them. A descriptor that
// was closed too early would show as an error, or as another file's bytes.
func TestChurn(t *testing.T) {
	for name, mode := range dirModes {
		t.Run(name, func(t *testing.T) {
			d, ctx := openDir(t, memoryDir(t), memoryDir(t)), t.Context()
			mode(d)
			top := d.Info().Root
			var files [6]nfsd.Handle
			for i := range files {
				var err error
				files[i], _, err = d.Create(ctx, root, top, fmt.Sprint(i), nfsd.NewFile{Mode: 0o644})
				must(t, errors.Join(err, errorOf(d.Write(ctx, root, files[i], 0, []byte{byte(i)}))))
			}
			var all sync.WaitGroup
			for own := range files {
				all.Go(func() {
					names := [2]string{fmt.Sprint(own), fmt.Sprint(own, "moved")}
					for step := range 200 {
						i := (own + step) % len(files)
						release := d.Hold(files[(i+1)%len(files)])
						r, err := d.Read(ctx, root, files[i], 0, make([]byte, 9))
						if err == nil && string(r.Data) != string(rune(i)) {
							t.Errorf("file %d has %q", i, r.Data)
						}
						for _, err := range []error{
							err,
							errorOf(d.Write(ctx, root, files[i], 0, []byte{byte(i)})),
							d.Rename(ctx, root, top, names[step%2], top, names[1-step%2]),
							errorOf2(d.Create(ctx, root, top, names[step%2], nfsd.NewFile{})),
							d.Remove(ctx, root, top, names[step%2], false),
						} {
							if err != nil && !errors.Is(err, syscall.EAGAIN) {
								t.Errorf("step %d: %v", step, err)
							}
						}
						if release != nil {
							release()
						}
					}
				})
			}
			all.Wait()
		})
	}
}

func TestStateIsOutOfClientsReach(t *testing.T) {
	top := memoryDir(t)
	tree(t, top, "export/sub/", "state/", "victim")
	must(t, errors.Join(os.Symlink(top+"/export/sub", top+"/in"), os.Symlink(top+"/state", top+"/export/out")))
	refused := func(state, want string) {
		t.Helper()
		if _, err := nfsd.OpenDir(top+"/export", &nfsd.DirConfig{StateDir: top + state}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the state directory %s gives %v", state, err)
		}
	}
	for _, state := range []string{"/export", "/export/.local/state", "/in/state", "/export/out"} {
		refused(state, "inside the export")
	}

	d := openDir(t, top+"/export", top+"/state")
	state := d.Info().StateDir
	must(t, os.Symlink(top+"/victim", state+"/clients.json.new"))
	must(t, errors.Join(newServer(t, d, nil).Close(), d.Close()))
	if got, _ := os.ReadFile(top + "/victim"); string(got) != "victim" {
		t.Errorf("the list of clients was written through a link: %s", got)
	}
	must(t, os.Chmod(state, 0o777))
	refused("/state", "no other may write")
	must(t, errors.Join(os.Chmod(state, 0o700), os.Rename(state, top+"/moved"), os.Symlink(top+"/moved", state)))
	refused("/state", "not a directory")
}

func TestLastNameInsideIsRemoved(t *testing.T) {
	for name, mode := range dirModes {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				top := memoryDir(t)
				tree(t, top, "export/leaves", "export/stays", "export/odd (deleted)")
				d := openDir(t, top+"/export", memoryDir(t))
				mode(d)
				leaves, stays, odd := lookup(t, d, "leaves"), lookup(t, d, "stays"), lookup(t, d, "odd (deleted)")
				must(t, errors.Join(os.Link(top+"/export/leaves", top+"/outside"), os.Remove(top+"/export/leaves")))
				must(t, errors.Join(os.Link(top+"/export/stays", top+"/export/new"), os.Remove(top+"/export/stays")))
				time.Sleep(time.Second)
				for h, want := range map[nfsd.Handle]error{leaves: syscall.ESTALE, stays: nil, odd: nil} {
					wantError(t, "Getattr", errorOf(d.Getattr(t.Context(), root, h)), want)
				}
			})
		})
	}
}
