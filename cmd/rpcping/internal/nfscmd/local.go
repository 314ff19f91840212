package nfscmd

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
)

// A localError is about the local file of a copy, and names it.
type localError struct{ error }

func (e localError) Unwrap() error { return e.error }

// fileError names the file as the user did, in place of a temporary one.
func fileError(action, name string, err error) error {
	if err == nil {
		return nil
	}
	return localError{fmt.Errorf("cannot %s %s: %w", action, name, cli.WithoutPath(err))}
}

// A source is the file that put reads.
type source struct {
	*os.File
	size int64 // 0 unless it is a regular file
	perm fs.FileMode
	pipe *io.PipeReader // for any other, whose reads may wait for ever
}

// openSource opens the file that the user has named. Its reads end when ctx does.
func openSource(ctx context.Context, name string) (*source, error) {
	if name == "-" {
		return newSource(ctx, name, os.Stdin)
	}
	return openFileSource(ctx, name)
}

// openFileSource is openSource for a name that is a file's even if it is "-".
func openFileSource(ctx context.Context, name string) (*source, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, fileError("read", name, err)
	}
	return newSource(ctx, name, f)
}

func newSource(ctx context.Context, name string, f *os.File) (*source, error) {
	s := &source{File: f, perm: 0o644}
	info, err := s.Stat()
	if err == nil && info.IsDir() {
		err = errors.New("it is a directory; -r copies one")
	}
	if err != nil {
		s.Close()
		return nil, fileError("read", name, err)
	}
	if info.Mode().IsRegular() {
		s.size, s.perm = info.Size(), info.Mode().Perm()|0o200 // some servers refuse even its creator a read-only file
		return s, nil
	}
	r, w := io.Pipe()
	s.pipe = r
	stop := context.AfterFunc(ctx, func() { w.CloseWithError(ctx.Err()) })
	go func() {
		defer stop()
		_, err := io.Copy(w, s.File)
		w.CloseWithError(err)
	}()
	return s, nil
}

func (s *source) Read(p []byte) (n int, err error) {
	if s.pipe != nil {
		n, err = s.pipe.Read(p)
	} else {
		n, err = s.File.Read(p)
	}
	if err == io.EOF {
		return n, err
	}
	return n, fileError("read", s.Name(), err)
}

func (s *source) Seek(offset int64, whence int) (int64, error) {
	if s.pipe != nil {
		return 0, errors.ErrUnsupported
	}
	return s.File.Seek(offset, whence)
}

func (s *source) Close() error {
	if s.pipe != nil {
		s.pipe.Close()
	}
	return s.File.Close()
}

// A destination is where get writes. A regular file is written under another
// name beside it, and renamed once it is whole. A device or a pipe is written
// to directly.
type destination struct {
	name  string      // for messages
	path  string      // with symbolic links resolved
	old   fs.FileInfo // of what is there, or nil
	files localFiles  // where path starts from

	w    io.Writer
	file *os.File
	temp string // while there is one
}

// localFiles is an [os.Root], or allFiles.
type localFiles interface {
	OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error)
	Rename(oldname, newname string) error
	Remove(name string) error
}

type allFiles struct{}

func (allFiles) Rename(oldname, newname string) error { return os.Rename(oldname, newname) }
func (allFiles) Remove(name string) error             { return os.Remove(name) }
func (allFiles) OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error) {
	return os.OpenFile(name, flag, perm)
}

// findDestination checks the name that the user gave. In a directory, the file is called base.
func findDestination(name, base string, stdout io.Writer) (*destination, error) {
	if name == "-" {
		return &destination{name: name, w: stdout}, nil
	}
	if info, err := os.Stat(name); err == nil && info.IsDir() || os.IsPathSeparator(name[len(name)-1]) {
		name = filepath.Join(name, filepath.Base(base))
	}
	d := &destination{name: name, path: name, files: allFiles{}}
	var err error
	switch d.old, err = os.Stat(name); {
	case errors.Is(err, fs.ErrNotExist):
		_, err = os.Stat(filepath.Dir(name))
	case err != nil:
	case d.old.IsDir():
		err = errors.New("it is a directory")
	case d.old.Mode().IsRegular():
		d.path, err = filepath.EvalSymlinks(name)
	}
	return d, fileError("write", name, err)
}

// open starts the file. A new one gets perm, less the umask; a replacement keeps the old one's.
func (d *destination) open(perm fs.FileMode) (err error) {
	switch {
	case d.w != nil:
		return nil
	case d.old != nil && !d.old.Mode().IsRegular():
		d.file, err = d.files.OpenFile(d.path, os.O_WRONLY, 0)
	default:
		if d.old != nil {
			perm = d.old.Mode().Perm()
		}
		temp := filepath.Join(filepath.Dir(d.path), ".rpcping-"+rand.Text()[:8]+".part")
		if d.file, err = d.files.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm); err != nil {
			break
		}
		if d.temp = temp; d.old != nil {
			_ = d.file.Chmod(perm) // undoes the umask, on file systems that have modes
		}
	}
	d.w = d.file
	return fileError("write", d.name, err)
}

func (d *destination) Write(p []byte) (int, error) {
	n, err := d.w.Write(p)
	return n, fileError("write", d.name, err)
}

// keep makes the file durable and gives it its name.
func (d *destination) keep() (err error) {
	switch {
	case d.temp != "":
		if err = cmp.Or(d.file.Sync(), d.file.Close()); err == nil {
			err = d.files.Rename(d.temp, d.path)
		}
	case d.file != nil:
		err = d.file.Close()
	}
	if err == nil {
		d.file, d.temp = nil, ""
	}
	return fileError("write", d.name, err)
}

// discard removes what keep has not kept.
func (d *destination) discard() {
	if d.file != nil {
		d.file.Close()
	}
	if d.temp != "" {
		_ = d.files.Remove(d.temp) // The copy has failed already.
	}
}
