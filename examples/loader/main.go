// Loader reads every file below an NFS directory, 16 at a time and each within a
// deadline. Its argument is a URL, such as nfs://nfs1/export/train.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func main() {
	fsys, err := nfs.Mount(context.Background(), os.Args[len(os.Args)-1], nil)
	if err != nil {
		log.Fatal(err)
	}
	workers, ctx := errgroup.WithContext(context.Background())
	workers.SetLimit(16)
	err = fs.WalkDir(fsys.FS(ctx), ".", func(name string, e fs.DirEntry, err error) error {
		if err == nil && e.Type().IsRegular() {
			workers.Go(func() error { return load(ctx, fsys, name, e) })
		}
		return err
	})
	if err := errors.Join(err, workers.Wait(), fsys.Close()); err != nil {
		log.Fatal(err)
	}
}

func load(ctx context.Context, fsys *nfs.FS, name string, e fs.DirEntry) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	f, err := fsys.OpenEntry(ctx, e) // It needs no look-up.
	if err != nil {
		return err
	}
	n, err := io.Copy(io.Discard, f.WithContext(ctx)) // Decode the samples here.
	fmt.Printf("%q: %d bytes\n", name, n)
	return errors.Join(err, f.Close())
}
