// Loader reads every file below an NFS directory, in ranges that each have a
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

	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func main() {
	ctx, buf := context.Background(), make([]byte, 8<<20)
	fsys, err := nfs.Mount(ctx, os.Args[len(os.Args)-1], nil)
	if err != nil {
		log.Fatal(err)
	}
	err = fs.WalkDir(fsys.FS(ctx), ".", func(name string, e fs.DirEntry, err error) error {
		if err != nil || !e.Type().IsRegular() {
			return err
		}
		f, err := fsys.Open(ctx, name)
		if err != nil {
			return err
		}
		defer f.Close()
		for off := int64(0); ; off += int64(len(buf)) {
			ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
			n, err := f.WithContext(ctx).ReadAt(buf, off) // Train on buf[:n] here.
			cancel()
			if err == io.EOF {
				fmt.Printf("%q: %d bytes\n", name, off+int64(n))
				return nil
			} else if err != nil {
				return err
			}
		}
	})
	if err := errors.Join(err, fsys.Close()); err != nil {
		log.Fatal(err)
	}
}
