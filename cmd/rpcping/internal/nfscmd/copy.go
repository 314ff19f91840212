package nfscmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

// namesDirectory reports whether a remote path can only be a directory's.
func namesDirectory(remote string) bool {
	_, name := path.Split(remote)
	return name == "" || name == "." || name == ".."
}

// addName adds a name to the remote path.
func (r *nfsRun) addName(name string) {
	r.remote, r.path = strings.TrimSuffix(r.remote, "/")+"/"+name, path.Join(r.path, name)
}

func (r *nfsRun) put(ctx context.Context, args []string) error {
	if err := cli.WantArgs(args, "FILE", "ADDR:/EXPORT/NAME"); err != nil {
		return err
	}
	r.local, r.remote = args[0], args[1]
	if err := r.parseRemote(); err != nil {
		return err
	}
	summary := func() string { return r.local + " -> " + r.remote }
	if info, err := os.Stat(r.local); err == nil && info.IsDir() && r.recursive && r.local != "-" {
		return r.run(ctx, summary, func() error { return r.putTree(ctx) })
	}
	if namesDirectory(r.path) {
		if r.local == "-" {
			return cli.Usagef("%q names no file for standard input to go to", r.remote)
		}
		r.addName(filepath.Base(r.local))
	}
	src, err := openSource(ctx, r.local)
	if err != nil {
		return err
	}
	defer src.Close()
	return r.run(ctx, summary, func() error {
		fsys, name, err := r.mountParent(ctx)
		if err != nil {
			return err
		}
		defer r.showProgress(src.size)()
		return r.putFile(ctx, fsys, name, src)
	})
}

// checkRegular fails for a file that put must not overwrite, or get read.
func checkRegular(info fs.FileInfo) error {
	switch info.Mode().Type() {
	case 0:
		return nil
	case fs.ModeDir:
		return errors.New("is a directory")
	case fs.ModeSymlink:
		return errors.New("is a symbolic link; name its target")
	}
	return errors.New("is not a regular file")
}

func (r *nfsRun) putFile(ctx context.Context, fsys *nfs.FS, name string, src *source) error {
	// Most files are new, and an exclusive create follows no link.
	f, err := fsys.OpenFile(ctx, name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, src.perm)
	if errors.Is(err, fs.ErrExist) {
		var info fs.FileInfo
		if info, err = fsys.Lstat(ctx, name); err == nil {
			err = checkRegular(info)
		}
		if err == nil {
			f, err = fsys.OpenFile(ctx, name, os.O_WRONLY|os.O_TRUNC, 0)
		}
	}
	if err != nil {
		return err
	}
	f = f.WithContext(ctx)
	counted := &countedSource{source: src, run: r}
	n, err := f.ReadFrom(counted)
	r.bytes.Add(n - counted.n)
	switch err = cmp.Or(err, f.Close()); {
	case err == nil:
		r.files.Add(1)
		return nil
	case ctx.Err() != nil:
		return errors.New("interrupted; the file on the server is incomplete")
	}
	return fmt.Errorf("%w; the file on the server is incomplete", cli.WithoutPath(err))
}

// A countedSource keeps a run's counts as a file is read.
type countedSource struct {
	source *source
	run    *nfsRun
	n      int64
	offset int64 // in the source, once it is known
}

func (c *countedSource) Read(p []byte) (int, error) {
	n, err := c.source.Read(p)
	c.n, c.offset = c.n+int64(n), c.offset+int64(n)
	c.run.bytes.Add(int64(n))
	return n, err
}

// Seek goes back only to write again what a restarted server has lost.
func (c *countedSource) Seek(offset int64, whence int) (int64, error) {
	at, err := c.source.Seek(offset, whence)
	if back := c.offset - at; err == nil && back > 0 {
		c.n -= back
		c.run.bytes.Add(-back)
		c.run.rewritten.Add(back)
	}
	c.offset = at
	return at, err
}

func (r *nfsRun) get(ctx context.Context, args []string) error {
	if err := cli.WantArgs(args, "ADDR:/EXPORT/NAME", "FILE"); err != nil {
		return err
	}
	r.remote, r.local = args[0], args[1]
	summary := func() string { return r.remote + " -> " + r.local }
	switch err := r.parseRemote(); {
	case err != nil:
		return err
	case r.local == "":
		return cli.Usagef("FILE is empty")
	case r.local == "-" && r.JSON:
		return cli.Usagef("--json and a FILE of - would both use standard output")
	case r.local == "-" && r.recursive:
		return cli.Usagef("-r cannot copy to standard output")
	case r.recursive:
		return r.run(ctx, summary, func() error { return r.getTree(ctx) })
	case namesDirectory(r.path):
		return cli.Usagef("%q names a directory; -r copies one", r.remote)
	case r.local == "-":
		summary = nil
	}
	dst, err := findDestination(r.local, path.Base(r.path), r.Stdout)
	if err != nil {
		return err
	}
	return r.run(ctx, summary, func() error {
		fsys, name, err := r.mountParent(ctx)
		if err != nil {
			return err
		}
		return r.getOne(ctx, fsys, name, dst)
	})
}

// getOne copies the file that the user has named.
func (r *nfsRun) getOne(ctx context.Context, fsys *nfs.FS, name string, dst *destination) error {
	info, err := fsys.Lstat(ctx, name)
	if err == nil {
		err = checkRegular(info)
	}
	if err != nil {
		return err
	}
	r.local = dst.name
	defer r.showProgress(info.Size())()
	return r.getFile(ctx, fsys, name, dst)
}

func (r *nfsRun) getFile(ctx context.Context, fsys *nfs.FS, name string, dst *destination) error {
	f, err := fsys.Open(ctx, name)
	if err != nil {
		return err
	}
	defer f.Close()
	f = f.WithContext(ctx)
	before, err := f.Stat()
	if err != nil {
		return err
	}
	if err := dst.open(before.Mode().Perm()); err != nil {
		return err
	}
	defer dst.discard()
	n, err := f.WriteTo(&boundedWriter{dst, before.Size(), r})
	if err != nil {
		return err
	}
	switch after, err := f.Stat(); {
	case err != nil:
		return err
	case n != before.Size() || after.Size() != before.Size():
		return errChanged
	case !after.ModTime().Equal(before.ModTime()) && !r.ignoreMtime:
		return fmt.Errorf("%w, to judge by its modification time; for a server that does not keep those, give --ignore-mtime", errChanged)
	}
	if err := dst.keep(); err != nil {
		return err
	}
	r.files.Add(1)
	return nil
}

var errChanged = errors.New("the file changed on the server during the copy")

// A boundedWriter keeps a run's count, and ends the copy of a file that grows.
type boundedWriter struct {
	w    io.Writer
	left int64
	run  *nfsRun
}

func (b *boundedWriter) Write(p []byte) (int, error) {
	if b.left -= int64(len(p)); b.left < 0 {
		return 0, errChanged
	}
	n, err := b.w.Write(p)
	b.run.bytes.Add(int64(n))
	return n, err
}
