package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// The operations here are those of yardsticks/libnfs.c, on the tree that the
// benchmark's tree.go makes.

var (
	files   = flag.Int("files", 0, "how many small files the tree has")
	version = flag.String("version", "", "NFS's version, if not the default")
)

const (
	filesPerDir = 32
	bigSize     = 256 << 20 // of the file "big"
	writtenSize = 16 << 20  // where a writer syncs, closes and starts again
)

var (
	// countRPCs makes a mount's clients known to rpcs. Old commits cannot, and count none.
	countRPCs  = func(*nfs.Config) {}
	rpcs       = func() uint64 { return 0 }
	rpcsBefore uint64
	operations atomic.Uint64
)

func rpcsPerOperation() float64 {
	return float64(rpcs()-rpcsBefore) / float64(max(operations.Load(), 1))
}

func prepareFiles(ctx context.Context, addr string, cfg *load.Config) (_ load.Client, err error) {
	mount := nfs.Config{Version: *version, TCP: *transport == "tcp"}
	if !mount.TCP {
		if mount.Provider, err = newProvider(); err != nil {
			return nil, err
		}
	}
	countRPCs(&mount)
	fsys, err := nfs.Mount(ctx, "nfs://"+addr+"/", &mount)
	if err != nil {
		return nil, err
	}
	rpcsBefore = rpcs()
	work, ok := fileOperations[*op]
	if !ok {
		return nil, fmt.Errorf("there is no operation %q on files", *op)
	}
	workers := 0
	cfg.NewOperation = func() load.Operation {
		w := &worker{id: workers, fsys: fsys, buf: make([]byte, *size)}
		workers++
		return func(ctx context.Context) error {
			w.number = operations.Add(1)
			return work(w, ctx)
		}
	}
	return nil, nil
}

// A worker is what one caller keeps between its operations.
type worker struct {
	id     int
	fsys   *nfs.FS
	buf    []byte
	number uint64 // of the operation, among those of all callers
	file   *nfs.File
	offset int64
}

var fileOperations = map[string]func(*worker, context.Context) error{
	"open":     (*worker).openSmall,
	"readfile": (*worker).readSmall,
	"read":     (*worker).read,
	"write":    (*worker).write,
	"readat":   (*worker).readAt,
	"writeat":  (*worker).writeAt,
	"walk":     (*worker).walk,
}

func (w *worker) smallName() string {
	i := int(w.number % uint64(*files))
	return fmt.Sprintf("small/%d/%d/%d/%d", *files, i/filesPerDir/filesPerDir, i/filesPerDir%filesPerDir, i%filesPerDir)
}

func (w *worker) openSmall(ctx context.Context) error {
	f, err := w.fsys.Open(ctx, w.smallName())
	if err != nil {
		return err
	}
	_, err = io.ReadFull(f, w.buf)
	return errors.Join(err, f.Close())
}

func (w *worker) readSmall(ctx context.Context) error {
	data, err := w.fsys.ReadFile(ctx, w.smallName())
	if err == nil && len(data) != len(w.buf) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (w *worker) read(ctx context.Context) (err error) {
	if w.file == nil {
		if w.file, err = w.fsys.Open(ctx, "big"); err != nil {
			return err
		}
	}
	if _, err := io.ReadFull(w.file, w.buf); err != nil {
		return err
	}
	if w.offset += int64(len(w.buf)); w.offset < bigSize {
		return nil
	}
	return w.close()
}

func (w *worker) write(ctx context.Context) error { return w.writeBy(ctx, (*nfs.File).Write) }

func (w *worker) writeAt(ctx context.Context) error {
	return w.writeBy(ctx, func(f *nfs.File, data []byte) (int, error) { return f.WriteAt(data, w.offset) })
}

// writeBy writes the next part of a file that only this worker has.
func (w *worker) writeBy(ctx context.Context, write func(*nfs.File, []byte) (int, error)) (err error) {
	if w.file == nil {
		if w.file, err = w.fsys.OpenFile(ctx, fmt.Sprint("written/", w.id), os.O_WRONLY, 0); err != nil {
			return err
		}
	}
	if _, err := write(w.file, w.buf); err != nil {
		return err
	}
	if w.offset += int64(len(w.buf)); w.offset < writtenSize {
		return nil
	}
	return errors.Join(w.file.Sync(), w.close())
}

func (w *worker) close() error {
	err := w.file.Close()
	w.file, w.offset = nil, 0
	return err
}

func (w *worker) readAt(ctx context.Context) (err error) {
	if w.file == nil {
		if w.file, err = w.fsys.Open(ctx, "big"); err != nil {
			return err
		}
	}
	n, err := w.file.ReadAt(w.buf, int64(rand.N(bigSize/len(w.buf))*len(w.buf)))
	if n == len(w.buf) {
		return nil
	}
	return err
}

// walk visits the small files, and adds up their sizes.
func (w *worker) walk(ctx context.Context) error {
	var total int64
	err := fs.WalkDir(w.fsys.FS(ctx), fmt.Sprint("small/", *files), func(_ string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			total += info.Size()
		}
		return err
	})
	if err == nil && total != int64(*files)*int64(*size) {
		return fmt.Errorf("the walk found %d bytes", total)
	}
	return err
}
