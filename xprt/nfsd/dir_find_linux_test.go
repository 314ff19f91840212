package nfsd_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

// byName returns a Dir that has to search for any file that it has not yet met.
func byName(t *testing.T, path, state string) *nfsd.Dir {
	d := openDir(t, path, state)
	d.FindByName(0, 1000)
	return d
}

// A meddler is a context that runs a function at one of the times that it is asked
// whether it has ended, which a search does at each entry.
type meddler struct {
	context.Context
	after int
	do    func()
}

func (m *meddler) Err() error {
	if m.after--; m.after == -1 {
		m.do()
	}
	return m.Context.Err()
}

// TestMovedDuringASearch has a local program move a file, or its directory, at each
// step of the search that follows a restart.
func TestMovedDuringASearch(t *testing.T) {
	for _, move := range [][3]string{
		{"a", "a/sub", "b/sub"}, {"b", "b/sub", "a/sub"}, {"a", "a/sub/file", "file"}, {"a", "a", "renamed"},
	} {
		for step, moved := 0, true; moved; step++ {
			top, state := memoryDir(t), memoryDir(t)
			tree(t, top, "a/other", "b/other", move[0]+"/sub/file")
			d := openDir(t, top, state)
			file := lookup(t, d, move[0], "sub", "file")
			must(t, d.Close())
			d = byName(t, top, state)
			moved = false
			ctx := &meddler{t.Context(), step, func() {
				must(t, os.Rename(top+"/"+move[1], top+"/"+move[2]))
				moved = true
			}}
			wantError(t, fmt.Sprintf("moving %s to %s at step %d", move[1], move[2], step), errorOf(d.Getattr(ctx, root, file)), nil)
			if step == 0 && !moved {
				t.Fatal("there was no search")
			}
			must(t, d.Close())
		}
	}
}

// A file that is gone must not make its client try again for as long as others rename.
func TestGoneInABusyTree(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		top := memoryDir(t)
		tree(t, top, "gone", "0/")
		d := byName(t, top, memoryDir(t))
		export, gone := d.Info().Root, lookup(t, d, "gone")
		must(t, os.Remove(top+"/gone"))
		renames, ctx := 0, &meddler{Context: t.Context()}
		ctx.do = func() {
			must(t, d.Rename(t.Context(), root, export, fmt.Sprint(renames), export, fmt.Sprint(renames+1)))
			renames, ctx.after = renames+1, 0
		}
		searches := func() bool {
			before := renames
			wantError(t, "Getattr", errorOf(d.Getattr(ctx, root, gone)), syscall.ESTALE)
			return renames > before
		}
		if !searches() || searches() {
			t.Error("the first call should search, and the second should not")
		}
		if time.Sleep(time.Second); !searches() {
			t.Error("a miss is believed for ever")
		}
	})
}

func TestHeldFileIsRemovedDuringACall(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		top := memoryDir(t)
		tree(t, top, "file", "other")
		d := openDir(t, top, memoryDir(t))
		d.FindByName(10, 1000)
		file := lookup(t, d, "file")
		defer d.Hold(file)()
		must(t, errors.Join(os.Mkdir(top+"/sub", 0o755), os.Link(top+"/file", top+"/sub/last"), os.Remove(top+"/file")))
		time.Sleep(time.Second)
		ctx := &meddler{t.Context(), 0, func() { must(t, os.Remove(top+"/sub/last")) }}
		if r, err := d.Read(ctx, root, file, 0, make([]byte, 9)); err != nil || string(r.Data) != "file" || ctx.after == 0 {
			t.Errorf("read %q, %v, in a search of %d steps", r.Data, err, -ctx.after)
		}
	})
}

// A mode bars the way for an ordinary user, and a mount for root.
func TestBarredWay(t *testing.T) {
	top, ctx := memoryDir(t), t.Context()
	tree(t, top, "dir/file")
	d := byName(t, top, memoryDir(t))
	dir, file := lookup(t, d, "dir"), lookup(t, d, "dir", "file")
	path := top + "/dir"
	if os.Geteuid() != 0 {
		for _, mode := range []fs.FileMode{0o644, 0} {
			must(t, os.Chmod(path, mode))
			wantError(t, "a file in a directory of "+mode.String(), errorOf(d.Getattr(ctx, root, file)), syscall.EACCES)
			must(t, os.Chmod(path, 0o755))
			wantError(t, "the file afterwards", errorOf(d.Getattr(ctx, root, file)), nil)
		}
		must(t, os.Chmod(path, 0))
		wantError(t, "a file that is barred again", errorOf(d.Getattr(ctx, root, file)), syscall.EACCES)
		must(t, errors.Join(os.Chmod(path, 0o755), os.Rename(path, top+"/moved")))
		wantError(t, "the file once it has moved", errorOf(d.Getattr(ctx, root, file)), nil)
		return
	}
	for _, flags := range []uintptr{0, syscall.MS_BIND} {
		if err := syscall.Mount(path, path, "tmpfs", flags, ""); err != nil {
			t.Skip("cannot mount a file system:", err)
		}
		for _, h := range []nfsd.Handle{dir, file} {
			wantError(t, "a file under a mount", errorOf(d.Getattr(ctx, root, h)), syscall.EACCES)
		}
		must(t, syscall.Unmount(path, 0))
		for _, h := range []nfsd.Handle{dir, file} {
			wantError(t, "the file afterwards", errorOf(d.Getattr(ctx, root, h)), nil)
		}
	}
}

// ext4 gives a new directory the number of one that has just been removed.
func TestParentWithARemovedOnesNumber(t *testing.T) {
	top, ctx := t.TempDir(), t.Context()
	tree(t, top, "child/", "old/")
	d := openDir(t, top, memoryDir(t))
	d.FindByName(10, 1000)
	child := lookup(t, d, "child")
	must(t, d.Remove(ctx, root, d.Info().Root, "old", true))
	must(t, errors.Join(os.Mkdir(top+"/new", 0o755), os.Rename(top+"/child", top+"/new/child")))
	parent, _, err := d.Lookup(ctx, root, child, "..")
	must(t, errors.Join(err, errorOf(d.Getattr(ctx, root, parent))))
}

// TestMisleadingListings restarts on file systems whose listings give other inode
// numbers than stat does, or the same number for two files.
func TestMisleadingListings(t *testing.T) {
	const files = `mkdir -p $d/.snapshots $d/work; echo 1 >$d/work/file;`
	for name, script := range map[string]string{
		"overlay": `d=$1/export;` + files + `mkdir upper work; mount -t overlay -o "lowerdir=$1,upperdir=upper,workdir=work,xino=off" none mnt
			echo 2 >>mnt/export/work/file`,
		"btrfs": `truncate -s 128M image; mkfs.btrfs -q image; mount -o loop image mnt; d=mnt/export; btrfs subvolume create $d;` + files + `
			btrfs subvolume snapshot $d $d/.snapshots/1`,
	} {
		t.Run(name, func(t *testing.T) {
			top, state := t.TempDir(), memoryDir(t)
			t.Cleanup(func() { _ = syscall.Unmount(top+"/mnt", syscall.MNT_DETACH) })
			if out, err := exec.Command("sh", "-ec", `cd "$2"; mkdir mnt;`+script, "sh", memoryDir(t), top).CombinedOutput(); err != nil {
				t.Skipf("cannot mount a file system: %v: %s", err, out)
			}
			for _, names := range [][]string{{"work"}, {"work", "file"}} {
				d := byName(t, top+"/mnt/export", state)
				h := lookup(t, d, names...)
				must(t, d.Close())
				d = byName(t, top+"/mnt/export", state)
				wantError(t, fmt.Sprint(names), errorOf(d.Getattr(t.Context(), root, h)), nil)
				must(t, d.Close())
			}
		})
	}
}
