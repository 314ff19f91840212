// Package treecopy copies files and trees between this host and an NFS server, by
// the same rules in both directions.
//
//   - A file appears under its name whole or not at all. It is written under a hidden
//     name beside it, made stable, and renamed.
//   - A file that changes while it is read is not copied.
//   - Nothing is ever open to more users than cp would make it.
//   - No symbolic link inside a tree is followed, and the copy never reads its own output.
//   - An entry that cannot be copied is named, and costs only itself.
package treecopy

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/cli"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

const (
	// filesAtOnce small files are copied side by side. A large one keeps enough
	// calls in flight by itself, and goes alone.
	filesAtOnce = 16
	smallFile   = 1 << 20

	// tidyTime is how long a copy that has been stopped tries to remove a hidden file.
	tidyTime = 5 * time.Second
)

// A dir is a directory at one end of a copy. Its methods are those of [nfs.Root].
type dir interface {
	Lstat(ctx context.Context, name string) (fs.FileInfo, error)
	Mkdir(ctx context.Context, name string, perm fs.FileMode) error
	Mknod(ctx context.Context, name string, mode fs.FileMode, major, minor uint32) error
	Symlink(ctx context.Context, target, name string) error
	Readlink(ctx context.Context, name string) (string, error)
	Rename(ctx context.Context, oldname, newname string) error
	Remove(ctx context.Context, name string) error
	Chmod(ctx context.Context, name string, mode fs.FileMode) error
	CopyACL(ctx context.Context, from, to string) error
	Lchown(ctx context.Context, name string, uid, gid int) error
	Lchtimes(ctx context.Context, name string, atime, mtime time.Time) error
	ListXattrs(ctx context.Context, name string) ([]string, error)
	GetXattr(ctx context.Context, name, attr string) ([]byte, error)
	SetXattr(ctx context.Context, name, attr string, value []byte) error

	// list returns the directory's own entries, without "." and "..".
	list(ctx context.Context) iter.Seq2[fs.DirEntry, error]

	// open and openDir take the entry that list gave for the name, or nil.
	open(ctx context.Context, name string, listed fs.DirEntry) (file, error)
	openDir(ctx context.Context, name string, listed fs.DirEntry) (dir, error)

	// create makes a file that must not exist. The umask applies.
	create(ctx context.Context, name string, perm fs.FileMode) (file, error)

	// link takes what locate has returned, for any directory at this end.
	link(ctx context.Context, old location, name string) error
	locate(name string) location

	attr(info fs.FileInfo) nfs.Attr
	close()
}

// A location names a file even after its directory has been closed.
type location struct {
	mount *Mount // nil on this host
	path  string
}

// A file is open at one end of a copy. Closing one that was created makes it stable.
type file interface {
	io.ReadWriteSeeker
	io.ReaderFrom
	io.WriterTo
	io.Closer
	Stat() (fs.FileInfo, error)
	Truncate(size int64) error

	// NextData returns the first range from offset on that is not known to be a hole,
	// or io.EOF. It may move the file's offset.
	NextData(offset int64) (start, end int64, err error)
}

// A Place is where a file or a tree is, or is to be. [Local] and [Remote] make one.
type Place struct {
	dir   dir
	name  string
	shown string // as the user would write it
	typed string // the name before Local followed its last link; empty for other places
}

func (p Place) String() string { return p.shown }

// in returns the place of a name in d, which is the directory at p.
func (p Place) in(d dir, name string) Place {
	return Place{dir: d, name: name, shown: strings.TrimSuffix(p.shown, "/") + "/" + name}
}

// failed says what could not be done with the place, if err is not nil.
func (p Place) failed(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot %s %s: %w", action, p.shown, cli.WithoutPath(err))
}

// An entry is what is at a place.
type entry struct {
	Place
	fs.FileInfo // nil if there is nothing
	nfs.Attr
	listed fs.DirEntry // nil unless it comes from a listing
}

// lookUp returns what is at the place, and no error if that is nothing.
func (p Place) lookUp(ctx context.Context) (entry, error) {
	info, err := p.dir.Lstat(ctx, p.name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return entry{Place: p}, nil
	case err != nil:
		return entry{}, err
	}
	return entry{Place: p, FileInfo: info, Attr: p.dir.attr(info)}, nil
}

func (e entry) exists() bool { return e.FileInfo != nil }

// checkRegular fails if there is something other than a regular file.
func (e entry) checkRegular() error {
	switch {
	case !e.exists() || e.Mode().IsRegular():
		return nil
	case e.IsDir():
		return errors.New("it is a directory")
	case e.Mode().Type() == fs.ModeSymlink:
		return errors.New("it is a symbolic link; name its target")
	}
	return errors.New("it is not a regular file")
}

// Options change what is copied.
type Options struct {
	// Recursive allows a source to be a directory or a symbolic link.
	Recursive bool

	// Preserve keeps owners, modes, times, hard links, special files and extended attributes.
	Preserve bool

	// Privileged says that the destination ought to accept any owner. If it does not,
	// that is then a failure, and otherwise only a note.
	Privileged bool

	// Update skips a file that is there already, with that size and no older.
	Update bool

	// IgnoreMtime judges only by its size whether a file has changed while it was read.
	IgnoreMtime bool

	Exclude Patterns

	// SharedDir is the directory, as it is shown, into which several sources go, if there
	// is one. Only the first entry that would get a name there is copied.
	SharedDir string

	// Warn gets each failure and note. It may be called from several goroutines at once.
	Warn func(error)
}

// A Copier makes the copies of one command. One goroutine calls its methods, but
// any may read its counts.
type Copier struct {
	Files  atomic.Int64 // regular ones that were copied
	Bytes  atomic.Int64 // that were read from those
	Passed atomic.Int64 // bytes of holes, and of files that needed no copy
	Failed atomic.Int64 // entries

	Options
	ctx  context.Context
	stop context.CancelCauseFunc // after a failure that the other entries would have too

	hidden  string // what this copier's temporary names begin with
	serial  atomic.Int64
	room    *semaphore.Weighted
	pending sync.WaitGroup
	links   map[fileID]*firstName
	taken   map[string]string // the source of each name in SharedDir
	notes   notes
}

// New returns a copier that works until ctx ends. The caller must call Wait.
func New(ctx context.Context, opts Options) *Copier {
	c := &Copier{
		Options: opts,
		hidden:  ".rpcping-" + rand.Text()[:8] + "-",
		room:    semaphore.NewWeighted(filesAtOnce),
		links:   map[fileID]*firstName{},
		taken:   map[string]string{},
	}
	c.ctx, c.stop = context.WithCancelCause(ctx)
	return c
}

// Wait waits for the copies. It returns why they were stopped early, if they were.
// Other failures have gone to Warn.
func (c *Copier) Wait() error {
	c.pending.Wait()
	err := context.Cause(c.ctx)
	c.stop(nil)
	c.notes.report(c)
	return err
}

// Stopped reports whether nothing more will be copied.
func (c *Copier) Stopped() bool { return c.ctx.Err() != nil }

// endsAll has the failures after which the next entry would fare no better.
var endsAll = []error{
	context.Canceled, context.DeadlineExceeded, xprt.ErrConnLost,
	syscall.ENOSPC, syscall.EDQUOT, syscall.EROFS, errTooDeep,
}

// Fail counts and reports the failure of an entry, unless err is nil.
func (c *Copier) Fail(err error) {
	if err == nil || c.Stopped() {
		return
	}
	for _, fatal := range endsAll {
		if errors.Is(err, fatal) {
			c.stop(err)
			return
		}
	}
	c.Failed.Add(1)
	c.Warn(err)
}

// start runs job on another goroutine once there is room for one of that size, and
// adds it to group. It returns false if the copy has been stopped.
func (c *Copier) start(group *sync.WaitGroup, size int64, job func() error) bool {
	weight := int64(1)
	if size > smallFile {
		weight = filesAtOnce
	}
	if c.room.Acquire(c.ctx, weight) != nil {
		return false
	}
	group.Go(func() {
		defer c.room.Release(weight)
		c.Fail(job())
	})
	return true
}

// hiddenBeside returns a new name in the directory of p.
func (c *Copier) hiddenBeside(p Place) Place {
	p.name = path.Join(path.Dir(p.name), fmt.Sprintf("%s%d.part", c.hidden, c.serial.Add(1)))
	return p
}

// replace has build make something under a hidden name, and renames that to dst.
// After a failure dst is as it was.
func (c *Copier) replace(dst Place, build func(hidden Place) error) error {
	hidden := c.hiddenBeside(dst)
	err := build(hidden)
	if err == nil {
		err = dst.failed("write", dst.dir.Rename(c.ctx, hidden.name, dst.name))
	}
	if err != nil {
		c.tidy(hidden)
	}
	return err
}

// tidy removes a hidden name, which may never have been made, even if the copy has
// been stopped.
func (c *Copier) tidy(hidden Place) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.ctx), tidyTime)
	defer cancel()
	if err := hidden.dir.Remove(ctx, hidden.name); errors.Is(err, context.DeadlineExceeded) {
		c.Warn(fmt.Errorf("the server does not answer, so %s may be left beside %v", path.Base(hidden.name), hidden))
	}
}
