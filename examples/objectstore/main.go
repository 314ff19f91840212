// Objectstore serves a bucket of objects in memory to this machine, by RDMA and
// TCP. It shows how little a backend needs: the server checks names, types and
// permissions, and answers NOTSUPP for what is missing here, such as links.
package main

import (
	"cmp"
	"context"
	"io/fs"
	"log"
	"maps"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
)

const root, maxObject = "root", 1 << 30

type object struct {
	nfsd.Entry
	data []byte
}

type bucket struct {
	nfsd.Unsupported
	mu       sync.Mutex
	byName   map[string]*object
	byHandle map[nfsd.Handle]*object
	lastID   uint64
}

func newBucket() *bucket {
	top := &object{Entry: nfsd.Entry{Attr: nfsd.Attr{Mode: fs.ModeDir | 0o777, ModTime: time.Now()}}}
	// IDs start from the clock, so that no handle from an earlier run names a new object.
	return &bucket{byName: map[string]*object{}, byHandle: map[nfsd.Handle]*object{root: top}, lastID: uint64(time.Now().UnixNano())}
}

// with runs f on an object, under the lock, and returns the object's attributes.
func (b *bucket) with(h nfsd.Handle, f func(*object) error) (nfsd.Attr, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	o := b.byHandle[h]
	if o == nil {
		return nfsd.Attr{}, syscall.ESTALE
	}
	err := f(o)
	return o.Attr, err
}

// resize also notes that the object has changed.
func (o *object) resize(size int64) error {
	if size > maxObject {
		return syscall.EFBIG
	}
	kept := min(int(size), len(o.data))
	o.data = append(o.data[:kept], make([]byte, int(size)-kept)...)
	o.Attr.Size, o.Attr.ModTime = size, time.Now()
	return nil
}

func (b *bucket) Info() nfsd.Info { return nfsd.Info{Root: root, NeverBlocks: true} }

func (b *bucket) Sync(context.Context, *nfsd.Caller, nfsd.Handle) error { return nil }

func (b *bucket) Getattr(_ context.Context, _ *nfsd.Caller, h nfsd.Handle) (nfsd.Attr, error) {
	return b.with(h, func(*object) error { return nil })
}

func (b *bucket) Lookup(_ context.Context, _ *nfsd.Caller, _ nfsd.Handle, name string) (nfsd.Handle, nfsd.Attr, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if o := b.byName[name]; o != nil {
		return o.Handle, o.Attr, nil
	}
	return "", nfsd.Attr{}, fs.ErrNotExist
}

func (b *bucket) ReadDir(_ context.Context, _ *nfsd.Caller, _ nfsd.Handle, cookie uint64, _ bool, yield func(nfsd.Entry) bool) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, o := range slices.SortedFunc(maps.Values(b.byName), func(x, y *object) int { return cmp.Compare(x.Cookie, y.Cookie) }) {
		if o.Cookie > cookie && !yield(o.Entry) {
			break
		}
	}
	return nil
}

func (b *bucket) Read(_ context.Context, _ *nfsd.Caller, h nfsd.Handle, offset int64, buf []byte) (r nfsd.ReadResult, err error) {
	r.Attr, err = b.with(h, func(o *object) error {
		r.Data = buf[:copy(buf, o.data[min(offset, o.Attr.Size):])]
		return nil
	})
	return r, err
}

func (b *bucket) Write(_ context.Context, _ *nfsd.Caller, h nfsd.Handle, offset int64, data []byte) (nfsd.Attr, error) {
	return b.with(h, func(o *object) (err error) {
		if err = o.resize(max(o.Attr.Size, offset+int64(len(data)))); err == nil {
			copy(o.data[offset:], data)
		}
		return err
	})
}

// Setattr changes only the size, since objects have no mode or owner.
func (b *bucket) Setattr(_ context.Context, _ *nfsd.Caller, h nfsd.Handle, change nfsd.Change) (nfsd.Attr, error) {
	return b.with(h, func(o *object) error { return o.resize(*cmp.Or(change.Size, &o.Attr.Size)) })
}

func (b *bucket) Create(_ context.Context, _ *nfsd.Caller, _ nfsd.Handle, name string, file nfsd.NewFile) (nfsd.Handle, nfsd.Attr, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.byName[name] != nil {
		return "", nfsd.Attr{}, fs.ErrExist
	} else if !file.Mode.IsRegular() {
		return "", nfsd.Attr{}, syscall.ENOTSUP
	}
	b.lastID++
	h, attr := nfsd.Handle(strconv.FormatUint(b.lastID, 36)), nfsd.Attr{Mode: 0o666, ModTime: time.Now()}
	b.byName[name] = &object{Entry: nfsd.Entry{Name: name, Cookie: b.lastID, Handle: h, Attr: attr}}
	b.byHandle[h], b.byHandle[root].Attr.ModTime = b.byName[name], attr.ModTime
	return h, attr, nil
}

func (b *bucket) Remove(_ context.Context, _ *nfsd.Caller, _ nfsd.Handle, name string, _ bool) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.byName[name] == nil {
		return fs.ErrNotExist
	}
	delete(b.byHandle, b.byName[name].Handle)
	delete(b.byName, name)
	return b.byHandle[root].resize(0)
}

func main() {
	srv, err := nfsd.New(newBucket(), nil)
	if err == nil {
		err = srv.ListenAndServe(context.Background(), "127.0.0.1:20049", "127.0.0.1:2049")
	}
	log.Fatal(err)
}
