// Checkpoint replaces the file "latest" in an NFS directory, so that its readers find
// it whole or not at all. Its argument is a URL, such as nfs://nfs1/export/run7.
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"log"
	"os"

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func main() {
	ctx := context.Background()
	fsys, err := nfs.Mount(ctx, os.Args[len(os.Args)-1], nil)
	if err == nil {
		err = errors.Join(save(ctx, fsys, make([][1024]float32, 1024)), fsys.Close())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func save(ctx context.Context, fsys *nfs.FS, weights [][1024]float32) error {
	lock, err := fsys.Create(ctx, "lock")
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := lock.WithContext(ctx).Lock(nfs.Lock{}); err != nil { // One writer goes at a time.
		return err
	}
	f, err := fsys.Create(ctx, "next")
	if err != nil {
		return err
	}
	for i := 0; i < len(weights) && err == nil; i++ {
		err = binary.Write(f, binary.LittleEndian, weights[i][:]) // Small writes are gathered.
	}
	if err := errors.Join(err, f.Close()); err != nil { // The data is stable, even after a restart.
		return err
	}
	return errors.Join(fsys.Rename(ctx, "next", "latest"), lock.Unlock(nfs.Lock{}))
}
