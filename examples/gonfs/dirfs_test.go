//go:build unix

package main

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"

	gonfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs/helpers"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// A disk notes what is synced, and can fail.
type disk struct {
	mu     sync.Mutex
	synced []string
	err    error
}

// take returns what has been synced since the last time, and sets the error of later syncs.
func (d *disk) take(err error) (synced []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	synced, d.synced, d.err = d.synced, nil, err
	return synced
}

func mount(t *testing.T) (*nfs.FS, *disk) {
	dir, d := t.TempDir(), new(disk)
	files, err := newDirFS(dir)
	if err != nil {
		t.Fatal(err)
	}
	files.fsync = func(f *os.File) error {
		d.mu.Lock()
		defer d.mu.Unlock()
		name, _ := filepath.Rel(dir, f.Name())
		d.synced = append(d.synced, name)
		return d.err
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	go func() { _ = gonfs.Serve(l, helpers.NewCachingHandler(helpers.NewNullAuthHandler(files), 64)) }()
	port := l.Addr().(*net.TCPAddr).AddrPort().Port()
	fsys, err := nfs.Mount(t.Context(), "nfs://"+l.Addr().String()+"/", &nfs.Config{Version: "3", TCP: true, MountPort: port})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { fsys.Close() })
	return fsys, d
}

func TestWhatIsAcknowledgedIsSynced(t *testing.T) {
	fsys, d := mount(t)
	ctx := t.Context()
	expect := func(change string, err error, want ...string) {
		t.Helper()
		if err != nil {
			t.Fatalf("%s: %v", change, err)
		}
		synced := d.take(nil)
		for _, name := range want {
			if !slices.Contains(synced, name) {
				t.Errorf("%s synced %q, and not %q", change, synced, name)
			}
		}
	}
	expect("Mkdir", fsys.Mkdir(ctx, "d", 0o755), "d", ".")
	f, err := fsys.Create(ctx, "d/f")
	expect("Create", err, "d/f", "d")
	expect("Close", f.Close())
	expect("WriteFile", fsys.WriteFile(ctx, "d/f", []byte("kept"), 0o644), "d/f")
	expect("Truncate", fsys.Truncate(ctx, "d/f", 2), "d/f")
	expect("Chmod", fsys.Chmod(ctx, "d/f", 0o600), "d/f")
	expect("Symlink", fsys.Symlink(ctx, "f", "d/link"), "d")
	expect("Rename", fsys.Rename(ctx, "d/f", "g"), "d", ".")
	expect("Remove", fsys.Remove(ctx, "d/link"), "d")
}

func TestAWriteThatIsNotSyncedFails(t *testing.T) {
	fsys, d := mount(t)
	f, err := fsys.Create(t.Context(), "f")
	if err != nil {
		t.Fatal(err)
	}
	d.take(syscall.EIO)
	_, err = f.WriteAt([]byte("lost"), 0)
	if closeErr := f.Close(); err == nil && closeErr == nil {
		t.Error("the write succeeded")
	}
}
