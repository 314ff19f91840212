package nfs

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"runtime"
	"syscall"

	oteltrace "go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/semaphore"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// Direct is a flag for [Root.OpenFile] that turns the client's copies off. Nothing is
// read ahead or gathered, and no written data is kept. So a restart of the server before
// a Sync makes the file fail with [ErrDataLost].
const Direct = 1 << 28

// maxRaces bounds how often an operation starts over because another client has made,
// removed or replaced its file meanwhile.
const maxRaces = 16

// Open opens a file for reading. ctx bounds only the opening.
func (root *Root) Open(ctx context.Context, name string) (*File, error) {
	return root.OpenFile(ctx, name, os.O_RDONLY, 0)
}

// Create makes or empties a file, and opens it for reading and writing.
func (root *Root) Create(ctx context.Context, name string) (*File, error) {
	return root.OpenFile(ctx, name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o666)
}

// OpenFile opens a regular file or a directory, with the flags of [os.OpenFile] and
// [Direct]. A new file gets perm less [Config.Umask]. ctx bounds only the opening.
//
// In version 4.1 the file stays usable until it is closed, even if its name is removed or
// replaced. In version 3 the server does not know that it is open, and it then fails
// with ESTALE.
//
// NFS cannot append. With [os.O_APPEND] each write asks for the size and writes there.
// The Files of one mount take turns at that, but other clients need a [Lock].
func (root *Root) OpenFile(ctx context.Context, name string, flag int, perm fs.FileMode) (f *File, err error) {
	err = root.do(ctx, "Open", name, func(ctx context.Context) (err error) {
		f, err = root.open(ctx, name, flag, perm)
		return err
	})
	return f, err
}

func (root *Root) open(ctx context.Context, name string, flag int, perm fs.FileMode) (*File, error) {
	return root.fsys.open(ctx, name, flag, perm, func(how opening) (opened, error) { return root.find(ctx, name, flag, how) })
}

// open makes a File of what find opens.
func (fsys *FS) open(ctx context.Context, name string, flag int, perm fs.FileMode, find func(opening) (opened, error)) (*File, error) {
	const known = accessModes | os.O_APPEND | os.O_CREATE | os.O_EXCL | os.O_SYNC | os.O_TRUNC | Direct
	if flag&^known != 0 || flag&accessModes == accessModes {
		return nil, fmt.Errorf("the flags %#x are not those of package os: %w", flag, statusInval)
	}
	how := opening{exclusive: flag&os.O_CREATE != 0 && flag&os.O_EXCL != 0, perm: perm &^ *fsys.caller.Umask}
	if flag&accessModes != os.O_WRONLY {
		how.access |= nfsproto.ShareRead
	}
	if flag&accessModes != os.O_RDONLY || flag&os.O_TRUNC != 0 {
		how.access |= nfsproto.ShareWrite
	}
	var first *buffer
	if size := min(firstRead, fsys.reads.block); flag == os.O_RDONLY && fsys.v4 != nil {
		if first = fsys.ahead.get(size); first != nil {
			how.first = first.bytes[:size]
		}
	}
	since := fsys.inodes.clock.Load()
	o, err := find(how)
	if err != nil {
		first.free()
		return nil, err
	}

	f := fsys.newFile(ctx, name, flag, o)
	if o.read > 0 {
		f.prime(first, o, since)
	} else {
		first.free()
	}
	err = f.register(how.access&nfsproto.ShareWrite != 0)
	if err == nil && flag&os.O_TRUNC != 0 && o.info != nil {
		err = f.truncate(ctx, 0)
	}
	if err != nil {
		_ = f.close(ctx) // Nothing has been written.
		return nil, err
	}
	return &File{f, under(ctx, context.Background())}, nil
}

// under returns base with the span that ctx has, so that what is done with a file
// later is in the trace of its opening.
func under(ctx, base context.Context) context.Context {
	if span := oteltrace.SpanFromContext(ctx); span != oteltrace.SpanFromContext(base) {
		return oteltrace.ContextWithSpan(base, span)
	}
	return base
}

func (fsys *FS) newFile(ctx context.Context, name string, flag int, o opened) *file {
	f := &file{
		fileRef: o.fileRef, fsys: fsys, name: name, flag: flag, bucket: fsys.inodes.bucket(o.handle),
		background: under(ctx, fsys.caller.life),
		settled:    make(chan struct{}), turn: semaphore.NewWeighted(1), writing: semaphore.NewWeighted(math.MaxInt64),
	}
	if o.info != nil {
		f.isDir, f.ahead.size = o.info.IsDir(), o.info.size
	}
	return f
}

// register makes sure that the file gets closed: a writer by Unmount, and a reader that
// the server holds open when nobody refers to it any more.
func (f *file) register(writer bool) error {
	fsys := f.fsys
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	switch c := fsys.v4; {
	case fsys.closed:
		return fs.ErrClosed
	case writer:
		f.inode = fsys.inodes.hold(fsys, f.handle)
		fsys.writers[f] = struct{}{}
	case f.state != nil:
		f.cleanup = runtime.AddCleanup(f, c.forsake, f.state)
	}
	return nil
}

// find opens or makes the file that a name leads to. It does not empty it.
func (root *Root) find(ctx context.Context, name string, flag int, how opening) (opened, error) {
	create := flag&os.O_CREATE != 0
	mode := follow
	if how.exclusive {
		mode = 0
	}
	if create || how.access&nfsproto.ShareWrite != 0 {
		mode |= forChange
	}
	if names := root.plainNames(name, mode); len(names) > 0 {
		if o, final, err := root.findAtOnce(ctx, names, flag, how); final {
			return o, err
		}
	}
	for races := 0; ; races++ {
		p, err := root.resolve(ctx, name, mode)
		switch {
		case err == nil && how.exclusive:
			return opened{}, statusExist
		case err != nil && (!create || !p.missing):
			return opened{}, err
		case p.missing && p.slash, err == nil && p.info.IsDir() && create:
			return opened{}, statusIsDir
		}
		o, err := root.fsys.openPlace(ctx, p, how)
		raced := errors.Is(err, statusExist) || errors.Is(err, syscall.ESTALE) || !p.missing && errors.Is(err, statusNoEnt)
		if !raced || how.exclusive || races == maxRaces {
			return o, err
		}
	}
}

// findAtOnce is find in one COMPOUND, or in two if it guesses wrongly whether the file
// exists. It reports whether its answer is final, which it is not if it meets a
// symbolic link, a directory or anything else that it cannot be sure of.
func (root *Root) findAtOnce(ctx context.Context, names []string, flag int, how opening) (o opened, final bool, err error) {
	c, top, mayCreate := root.fsys.v4, *root.top.Load(), flag&os.O_CREATE != 0
	create, wrongGuess := false, statusNoEnt
	if mayCreate && flag&(os.O_TRUNC|os.O_EXCL) != 0 {
		create, wrongGuess = true, statusExist
	}
	o, err = c.openBelow(ctx, top, names, create, how)
	if mayCreate && !how.exclusive && statusOf(err) == wrongGuess {
		create = !create
		o, err = c.openBelow(ctx, top, names, create, how)
	}
	switch status := statusOf(err); {
	case !isVerdict(err):
	case status == statusNoEnt && create == mayCreate:
	case how.exclusive && (status == statusExist || errors.Is(err, xprt.ErrMayHaveRun)):
	default:
		return o, false, err
	}
	return o, true, err
}

// openPlace is protocol.open for any type of file.
func (fsys *FS) openPlace(ctx context.Context, p place, how opening) (opened, error) {
	switch {
	case p.missing, p.info.mode.IsRegular():
		return fsys.proto.open(ctx, p, how)
	case !p.info.IsDir():
		return opened{}, fmt.Errorf("is not a regular file: %w", statusInval)
	case how.access&nfsproto.ShareWrite != 0:
		return opened{}, statusIsDir
	}
	return opened{fileRef: fileRef{handle: p.handle}, info: p.info}, nil
}

// ReadFile returns all of a file. If its name is replaced meanwhile, the result is still
// all of one file.
func (root *Root) ReadFile(ctx context.Context, name string) (data []byte, err error) {
	err = root.do(ctx, "ReadFile", name, func(ctx context.Context) (err error) {
		var final bool
		if data, final, err = root.readAtOnce(ctx, name); final {
			return err
		}
		for range maxRaces {
			var f *File
			if f, err = root.open(ctx, name, os.O_RDONLY|Direct, 0); err == nil {
				data, err = f.readAll(ctx, nil, f.ahead.size)
				_ = f.close(ctx) // It has no writes or locks to fail on.
			}
			if !errors.Is(err, syscall.ESTALE) {
				break
			}
		}
		return err
	})
	return data, err
}

// readAtOnce is ReadFile with no OPEN: in one COMPOUND for a small file, and in two for
// one of up to a block. It reports whether its answer is final.
func (root *Root) readAtOnce(ctx context.Context, name string) (data []byte, final bool, err error) {
	fsys, names := root.fsys, root.plainNames(name, follow)
	if len(names) == 0 || fsys.v4.noAnonymous.Load() {
		return nil, false, nil
	}
	size := min(firstRead, fsys.reads.block)
	buf := fsys.ahead.get(size)
	if buf == nil {
		return nil, false, nil
	}
	defer buf.free()
	since := fsys.inodes.clock.Load()
	o, err := fsys.v4.readStart(ctx, *root.top.Load(), names, buf.bytes[:size])
	if err != nil {
		if refusesState(statusOf(err)) {
			fsys.v4.noAnonymous.Store(true)
		}
		return nil, !isVerdict(err) || statusOf(err) == statusNoEnt, err
	}
	switch b := fsys.inodes.bucket(o.handle); {
	case fsys.inodes.find(b, o.handle).holds(0, math.MaxInt64), b.changed.Load() > since:
		return nil, false, nil
	case o.eof:
		return bytes.Clone(buf.bytes[:o.read]), true, nil
	case o.info.size > int64(o.read+fsys.reads.block):
		return nil, false, nil
	}
	data, err = fsys.newFile(ctx, name, os.O_RDONLY, o).readAll(ctx, buf.bytes[:o.read], o.info.size)
	return data, !errors.Is(err, syscall.ESTALE), err
}

// WriteFile makes or empties a file, writes data to it, and makes that stable.
func (root *Root) WriteFile(ctx context.Context, name string, data []byte, perm fs.FileMode) error {
	return root.do(ctx, "WriteFile", name, func(ctx context.Context) error {
		f, err := root.open(ctx, name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_SYNC, perm)
		if err != nil {
			return err
		}
		_, err = f.write(ctx, data, false)
		return pathError("write", name, cmp.Or(err, f.close(ctx)))
	})
}

// Truncate sets a file's size.
func (root *Root) Truncate(ctx context.Context, name string, size int64) error {
	return root.do(ctx, "Truncate", name, func(ctx context.Context) error {
		f, err := root.open(ctx, name, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		return cmp.Or(f.truncate(ctx, size), f.close(ctx))
	})
}
