package nfsd_test

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd/nfsdtest"
)

var longPath = strings.Repeat("a rather long name/", 6) + "file"

func sampleFS() fstest.MapFS {
	fsys := fstest.MapFS{
		"empty":                 {},
		"dir/large":             {Data: nfstest.Noise(2<<20 + 1)},
		longPath:                {Data: []byte("deep")},
		strings.Repeat("n", 59): {Data: []byte("the longest that fits")},
		strings.Repeat("n", 60): {Data: []byte("the shortest that does not")},
	}
	for i := range 30 {
		fsys[fmt.Sprint("many/", i)] = &fstest.MapFile{Data: []byte{byte(i)}}
	}
	return fsys
}

func zipOf(t *testing.T, fsys fs.FS) fs.FS {
	var buf bytes.Buffer
	w := zip.NewWriter(&buf)
	must(t, errors.Join(w.AddFS(fsys), w.Close()))
	r, err := zip.NewReader(bytes.NewReader(buf.Bytes()), int64(buf.Len()))
	must(t, err)
	return r
}

func TestFS(t *testing.T) {
	for name, fsys := range map[string]fs.FS{"map": sampleFS(), "zip": zipOf(t, sampleFS())} {
		t.Run(name, func(t *testing.T) {
			nfsdtest.Run(t, nfsdtest.Target{
				New:     func(*testing.T) nfsd.Backend { return nfsd.FS(fsys) },
				Restart: func(*testing.T, nfsd.Backend) nfsd.Backend { return nfsd.FS(fsys) },
			})
			s := newSite(t, newServer(t, nfsd.FS(fsys), nil))
			for _, version := range []string{"3", "4.1"} {
				mount := s.mount(t, version, "rdma", "")
				for name, file := range sampleFS() {
					if got, err := mount.ReadFile(t.Context(), name); !bytes.Equal(got, file.Data) || err != nil {
						t.Errorf("version %s: %s has %d bytes of %d, %v", version, name, len(got), len(file.Data), err)
					}
				}
				if err := mount.WriteFile(t.Context(), "new", nil, 0o644); !errors.Is(err, syscall.EROFS) {
					t.Errorf("version %s: writing gives %v", version, err)
				}
			}
		})
	}
}

func TestFSHandleFollowsNoLink(t *testing.T) {
	top := t.TempDir()
	export, secret := filepath.Join(top, "export"), strings.Repeat("s", 70)
	must(t, errors.Join(os.Mkdir(export, 0o755), os.WriteFile(filepath.Join(top, "x"), nil, 0o644), os.WriteFile(filepath.Join(top, secret), nil, 0o644)))
	if err := os.Symlink(top, filepath.Join(export, "link")); err != nil {
		t.Skip(err)
	}
	// A backend in which link is a directory gives the handles that a client would make up.
	model, b := nfsd.FS(fstest.MapFS{"link/x": {}, "link/" + secret: {}}), nfsd.FS(os.DirFS(export))
	for _, name := range []string{"x", secret} {
		h := lookup(t, model, "link", name)
		if _, err := b.Getattr(t.Context(), root, h); !errors.Is(err, syscall.ESTALE) {
			t.Errorf("%q gives %v", h, err)
		}
	}
}

var root = new(nfsd.Caller)

func lookup(t testing.TB, b nfsd.Backend, names ...string) nfsd.Handle {
	t.Helper()
	h := b.Info().Root
	for _, name := range names {
		var err error
		h, _, err = b.Lookup(t.Context(), root, h, name)
		must(t, err)
	}
	return h
}

func TestDamagedArchive(t *testing.T) {
	var b bytes.Buffer
	w := zip.NewWriter(&b)
	f, err := w.CreateHeader(&zip.FileHeader{Name: "file", Method: zip.Store})
	must(t, err)
	_, err = f.Write([]byte("good"))
	must(t, errors.Join(err, w.Close()))
	archive, err := zip.NewReader(bytes.NewReader(bytes.Replace(b.Bytes(), []byte("good"), []byte("goof"), 1)), int64(b.Len()))
	must(t, err)
	backend := nfsd.FS(archive)
	if r, err := backend.Read(t.Context(), root, lookup(t, backend, "file"), 0, make([]byte, 9)); !errors.Is(err, zip.ErrChecksum) {
		t.Errorf("read %q, %v", r.Data, err)
	}
}

// An openFunc is an fs.FS that has nothing but Open.
type openFunc func(name string) (fs.File, error)

func (f openFunc) Open(name string) (fs.File, error) { return f(name) }

func TestFSHandleOutlastsAPassingError(t *testing.T) {
	fsys := sampleFS()
	for _, name := range []string{"dir/large", longPath} {
		h := lookup(t, nfsd.FS(fsys), strings.Split(name, "/")...)
		for failing := path.Dir(name); failing != "."; failing = path.Dir(failing) {
			restarted := nfsd.FS(openFunc(func(name string) (fs.File, error) {
				if name == failing {
					return nil, syscall.EMFILE
				}
				return fsys.Open(name)
			}))
			if _, err := restarted.Getattr(t.Context(), root, h); !errors.Is(err, syscall.EMFILE) {
				t.Errorf("when %s cannot be opened, %s gives %v", failing, name, err)
			}
		}
	}
}

// A brittleFile has no ReadAt, and panics once it has counted its Close.
type brittleFile struct {
	fs.File
	open *atomic.Int32
}

func (f brittleFile) Close() error {
	f.open.Add(-1)
	panic("a fault in Close")
}

// A brittleFS opens brittleFiles.
type brittleFS struct {
	fstest.MapFS
	open atomic.Int32
}

func (b *brittleFS) Open(name string) (fs.File, error) {
	f, err := b.MapFS.Open(name)
	b.open.Add(1)
	return brittleFile{f, &b.open}, err
}

func TestFSKeepsFewFilesOpen(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		fsys := &brittleFS{MapFS: fstest.MapFS{"file": {Data: []byte("data")}}}
		b := nfsd.FS(fsys)
		h := lookup(t, b, "file")
		for range 1000 {
			_, err := b.Read(t.Context(), root, h, 0, make([]byte, 4))
			if n := fsys.open.Load(); n > 64 || err != nil {
				t.Fatalf("%d files are open, %v", n, err)
			}
		}
		if time.Sleep(time.Minute); fsys.open.Load() != 0 {
			t.Errorf("%d files stay open", fsys.open.Load())
		}
	})
}

// An indexedFS lists its root from a slice of its own, and is no fs.ReadLinkFS.
type indexedFS struct {
	fs.FS
	index []fs.DirEntry
}

func (f indexedFS) ReadDir(string) ([]fs.DirEntry, error) { return f.index, nil }

func TestFSListingOfAnIndexWithALink(t *testing.T) {
	files := sampleFS()
	files["link"] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("empty")}
	index, err := files.ReadDir(".")
	must(t, err)
	fsys, listed := indexedFS{files, slices.Clone(index)}, 0
	b := nfsd.FS(fsys)
	must(t, b.ReadDir(t.Context(), root, b.Info().Root, 0, true, func(e nfsd.Entry) bool {
		if a, err := b.Getattr(t.Context(), root, e.Handle); a != e.Attr {
			t.Errorf("%s is listed as %v, and is %v, %v", e.Name, e.Attr.Mode, a.Mode, err)
		}
		listed++
		return true
	}))
	if !slices.Equal(fsys.index, index) || listed != len(index) {
		t.Errorf("%d of %v are listed, and the index is now %v", listed, index, fsys.index)
	}
}

func TestFSDirectoryThatBecomesALink(t *testing.T) {
	for _, name := range []string{"short", strings.Repeat("long", nfsd.MaxHandle/4)} {
		top, outside := t.TempDir(), t.TempDir()
		must(t, errors.Join(os.Mkdir(top+"/d", 0o755), os.WriteFile(top+"/d/"+name, nil, 0o644), os.WriteFile(outside+"/"+name, nil, 0o644)))
		b := nfsd.FS(os.DirFS(top))
		dir, _, err := b.Lookup(t.Context(), nil, b.Info().Root, "d")
		must(t, err)
		file, _, err := b.Lookup(t.Context(), nil, dir, name)
		must(t, errors.Join(err, os.RemoveAll(top+"/d")))
		if err := os.Symlink(outside, top+"/d"); err != nil {
			t.Skip("cannot make a symbolic link:", err)
		}
		if _, err := b.Getattr(t.Context(), nil, file); !errors.Is(err, syscall.ESTALE) {
			t.Errorf("the handle of %s leads outside: %v", name, err)
		}
	}
}
