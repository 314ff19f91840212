package nfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/internal/observe"
)

const (
	// farewellTimeout keeps the calls that end a mount, which are only a courtesy to
	// the server, from holding up the end.
	farewellTimeout = 2 * time.Second

	// trialTimeout bounds the attempt at version 4 on a server that has given version 3.
	trialTimeout = 10 * time.Second
)

// An FS is a mount. Its methods on files are those of its [Root]. It is safe for
// concurrent use. It outlives its connections, and restarts of the server.
type FS struct {
	*Root
	binding
	caller *caller
	end    context.CancelFunc // makes every call fail
	spans  *observe.Files

	// remounting is held while a stale handle of the mounted directory is replaced.
	remounting *semaphore.Weighted

	reads, writes plan
	ahead, behind budget // each half of Config.Memory
	pinned        pinnedBuffers
	inodes        inodes
	rewritten     atomic.Int64

	mu      sync.Mutex
	closed  bool
	writers map[*file]struct{} // the open files that Unmount must close

	// unreported is the first failure of a close that went on in the background.
	unreported error
}

// A binding is the mounted directory as one version of NFS has it.
type binding struct {
	proto   protocol
	v4      *v4 // proto, unless that is version 3
	version string
	inner   []string // see InnerExports

	// start is where the search for the directory began, and found where it ended.
	start, found handle
}

// Mount connects to a server and finds a directory there, which may lie anywhere
// inside an export. cfg may be nil, and ctx bounds only this call. The URL is either of
//
//	nfs://HOST[:PORT]/DIRECTORY[?OPTION=VALUE&...]
//	HOST[:PORT]:/DIRECTORY
//
// with the options that [Config] names. In version 4.1 the directory is named
// from the root of the server's tree of exports, which may differ from its path
// in version 3.
func Mount(ctx context.Context, url string, cfg *Config) (*FS, error) {
	s, err := newSettings(url, cfg)
	if err != nil {
		return nil, pathError("mount", url, err)
	}
	fsys := &FS{
		caller: &caller{settings: s}, spans: observe.NewFiles(observe.Settings(s.Transport.Telemetry), s.TraceNames),
		remounting: semaphore.NewWeighted(1), writers: map[*file]struct{}{},
	}
	fsys.caller.life, fsys.end = context.WithCancel(context.Background())
	fsys.inodes.open = map[handle]*inode{}
	if err := fsys.do(ctx, "Mount", url, fsys.mount); err != nil {
		fsys.disconnect(context.WithoutCancel(ctx))
		return nil, err
	}
	return fsys, nil
}

func (fsys *FS) mount(ctx context.Context) error {
	c := fsys.caller
	cred, err := encodeCred(c.Cred)
	if err != nil {
		return err
	}
	if c.anonymous {
		cred = rpcmsg.Auth{}
	}
	if err := c.connect(ctx); err != nil {
		return err
	}
	if err := fsys.negotiateSecurity(ctx, cred); err != nil {
		return err
	}
	fsys.Root = fsys.newRoot(fsys.found)
	read, write, err := fsys.proto.sizes(ctx, fsys.start, fsys.found)
	fsys.reads, fsys.writes = c.plan(c.readSize, read), c.plan(c.writeSize, write)

	for _, b := range []*budget{&fsys.ahead, &fsys.behind} {
		b.limit, b.pinned = c.Memory/2, &fsys.pinned
	}
	if memory := c.allocator(); memory != nil {
		fsys.pinned.memory, fsys.pinned.unmade = memory, fsys.reads.depth+fsys.writes.depth
		fsys.pinned.size = leastBuffer << bufferClass(fsys.reads.block)
	}
	return err
}

// negotiateSecurity is negotiate with each flavor that the settings allow, until the
// server takes one.
func (fsys *FS) negotiateSecurity(ctx context.Context, cred rpcmsg.Auth) error {
	c := fsys.caller
	if c.Security != 0 {
		c.secure(c.Security)
		return fsys.negotiate(ctx, cred)
	}
	refused := fsys.negotiate(ctx, cred)
	if c.Kerberos == nil || !refusesFlavor(refused) {
		return refused
	}
	for _, service := range []gss.Service{gss.Privacy, gss.Integrity, gss.None} {
		fsys.leave(ctx)
		c.secure(service)
		switch err := fsys.negotiate(ctx, cred); {
		case err == nil:
			return nil
		case !refusesFlavor(err):
			return fmt.Errorf("%w; with sec=%v: %w", refused, service, err)
		}
	}
	return refused
}

// negotiate chooses the version and finds the directory.
func (fsys *FS) negotiate(ctx context.Context, cred rpcmsg.Auth) error {
	switch fsys.caller.Version {
	case "3":
		return fsys.use3(ctx, cred)
	case "4.1", "4.2":
		return fsys.use4(ctx, cred)
	}
	if err3 := fsys.use3(ctx, cred); err3 != nil {
		if ctx.Err() != nil {
			return err3
		}
		fsys.leave(ctx)
		if err := fsys.use4(ctx, cred); err != nil {
			return fmt.Errorf("version 3: %w; version 4.1: %w", err3, err)
		}
		return nil
	}

	trial, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	by3 := fsys.binding
	fsys.binding = binding{}
	// Version 3 can also use several servers that share no session.
	if fsys.use4(trial, cred) == nil && sameDirectory(trial, by3, fsys.binding) && len(fsys.v4.session.Load().routes) == len(fsys.caller.routes) {
		by3.leave(ctx)
		return nil
	}
	fsys.leave(ctx)
	fsys.binding = by3
	return nil
}

// sameDirectory reports whether two versions have found one directory. Many servers
// give each version its own handles and its own IDs of file systems, and the roots of
// two file systems may share a file ID, so the time of the last change decides.
func sameDirectory(ctx context.Context, a, b binding) bool {
	before, err1 := a.proto.getattr(ctx, a.found)
	info, err2 := b.proto.getattr(ctx, b.found)
	after, err3 := a.proto.getattr(ctx, a.found)
	if errors.Join(err1, err2, err3) != nil || info.attr.FileID != before.attr.FileID {
		return false
	}
	changed := info.attr.ChangeTime
	return !changed.Before(before.attr.ChangeTime) && !changed.After(after.attr.ChangeTime)
}

// leave undoes as much of the binding as was made.
func (b *binding) leave(ctx context.Context) {
	if b.proto != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewellTimeout)
		defer cancel()
		b.proto.close(ctx)
	}
	*b = binding{}
}

func (fsys *FS) use3(ctx context.Context, cred rpcmsg.Auth) error {
	c := fsys.caller
	proto := &v3{caller: c, cred: cred, mounter: &mounter{settings: c.settings}}
	// A refused credential is no answer yet: MOUNT says which flavors will do.
	if err := proto.null(ctx); err != nil && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, statusNotSupp) {
		return err
	}
	m, err := proto.mounter.mount(ctx, c.dir)
	if err != nil {
		return err
	}
	fsys.binding = binding{proto: proto, version: "3", inner: m.inner, start: m.root}
	if proto.cred, err = c.chooseCred(cred, m.flavors); err != nil {
		return err
	}
	p, err := fsys.descend(ctx, m.root, m.below)
	fsys.found = p.handle
	return err
}

func (fsys *FS) use4(ctx context.Context, cred rpcmsg.Auth) error {
	c, version, minor := fsys.caller, "4.1", uint32(1)
	if c.Version == "4.2" {
		version, minor = c.Version, 2
	}
	proto, err := newV4(ctx, c, minor, cred)
	if err != nil {
		return err
	}
	fsys.binding = binding{proto: proto, v4: proto, version: version}
	for {
		var p place
		if fsys.start, _, err = proto.root(ctx, c.dir); err == nil {
			p, err = fsys.descend(ctx, fsys.start, c.dir)
		}
		fsys.found = p.handle
		if errors.Is(err, statusNoEnt) {
			return fmt.Errorf("%w; in version 4.1 a path starts at the root of the server's exports", err)
		}
		if statusOf(err) != nfsproto.ErrWrongSec {
			return err
		}
		flavors, askErr := proto.flavors(ctx, p.dir, p.name)
		if askErr != nil {
			return err
		}
		other, chooseErr := c.chooseCred(cred, flavors)
		if chooseErr != nil {
			return fmt.Errorf("%w: %w", chooseErr, refusal{nfsproto.ErrWrongSec, nfsproto.NFS4})
		}
		if other.Flavor == proto.cred.Load().Flavor || other.Flavor != rpcmsg.AuthNone {
			return err
		}
		proto.cred.Store(&other)
	}
}

// descend finds the mounted directory from a directory at or above it.
func (fsys *FS) descend(ctx context.Context, start handle, below string) (place, error) {
	p, err := fsys.walk(ctx, start, below+"/.", follow|mounting)
	if err != nil && below != "" { // Linux's MOUNT service also mounts files.
		err = fmt.Errorf("directory %s: %w", quote(below), err)
	}
	return p, err
}

// remount finds the mounted directory afresh, unless another caller has replaced
// the stale handle meanwhile.
func (fsys *FS) remount(ctx context.Context, stale *handle) error {
	if err := fsys.remounting.Acquire(ctx, 1); err != nil {
		return err
	}
	defer fsys.remounting.Release(1)
	if fsys.top.Load() != stale {
		return nil
	}
	// Mostly it is another handle that has gone stale, and then the mount must stay where it is.
	if _, err := fsys.proto.getattr(ctx, *stale); !isVerdict(err) {
		return err
	}
	start, below, err := fsys.proto.root(ctx, fsys.caller.dir)
	if err != nil {
		return err
	}
	p, err := fsys.descend(ctx, start, below)
	if err == nil {
		fsys.top.Store(&p.handle)
	}
	return err
}

// InnerExports returns the names of the directories below the mounted one that are
// exports of their own. Version 3 does not cross into those, unless the server is set
// up for that, and shows whatever they cover, which is mostly nothing. So a copy of a
// tree must mount each. Version 4.1 crosses, and then the result is nil.
func (fsys *FS) InnerExports() []string { return slices.Clone(fsys.inner) }

// Version returns the version of NFS that is in use: "3" or "4.1", or "4.2" if that
// was asked for.
func (fsys *FS) Version() string { return fsys.version }

// Rewritten returns how many bytes the mount has written again because the server may
// have lost them.
func (fsys *FS) Rewritten() int64 { return fsys.rewritten.Load() }

// Close is [FS.Unmount] with no bound but [Config.Timeout].
func (fsys *FS) Close() error { return fsys.Unmount(context.Background()) }

// Unmount closes the files that are still open for writing, waits for the changes that
// are in doubt, tells the server that the mount has ended, and closes the connections.
// An error says that data may not be stable, or that a change may yet be made; the FS is
// closed all the same. Other operations that are in progress, and later ones, fail with
// [fs.ErrClosed].
func (fsys *FS) Unmount(ctx context.Context) error {
	fsys.mu.Lock()
	closed, writers := fsys.closed, slices.Collect(maps.Keys(fsys.writers))
	fsys.closed = true
	fsys.mu.Unlock()
	if closed {
		return pathError("unmount", fsys.caller.dir, fs.ErrClosed)
	}
	// Side by side, so that a dead server costs one Timeout and not one for each file.
	errs := make([]error, len(writers))
	var closing sync.WaitGroup
	for i, f := range writers {
		closing.Go(func() {
			if f.closed.Swap(true) { // Its own Close reports how that ends, or else unreported does.
				errs[i] = pathError("close", f.name, fsys.caller.wait(ctx, f.settled, time.Time{}))
			} else {
				errs[i] = pathError("close", f.name, f.finish(ctx))
			}
		})
	}
	closing.Wait()
	fsys.mu.Lock()
	errs = append(errs, fsys.unreported)
	fsys.mu.Unlock()
	// The next mount could not know of a change that is still in doubt.
	errs = append(errs, pathError("unmount", fsys.caller.dir, fsys.caller.await(ctx, nil)))
	fsys.disconnect(ctx)
	return errors.Join(errs...)
}

// disconnect undoes as much of mount as was done.
func (fsys *FS) disconnect(ctx context.Context) {
	if fsys.proto != nil {
		ctx, cancel := context.WithTimeout(ctx, farewellTimeout)
		defer cancel()
		fsys.proto.close(ctx)
	}
	fsys.end()
	for _, rt := range fsys.caller.routes {
		rt.close()
	}
	fsys.caller.background.stop()
	fsys.pinned.close()
	fsys.spans.Close()
}
