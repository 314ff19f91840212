package nfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/verbs/provider"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// farewellTimeout keeps the calls that end a mount, which are only a courtesy to
// the server, from holding up the end.
const farewellTimeout = 2 * time.Second

// An FS is a mounted directory. It is safe for concurrent use. It outlives its
// connections, and restarts of the server.
type FS struct {
	caller  *caller
	proto   protocol
	appends sync.Map
	version string
	dir     string   // on the server
	inner   []string // see InnerExports
	umask   fs.FileMode

	// top is the handle of dir, and remounting is held while a stale one is replaced.
	top        atomic.Pointer[handle]
	remounting *semaphore.Weighted

	reads, writes plan
	window        int64 // commitWindow, which tests lower
	buffers       buffers

	conn io.Closer          // nil if it is the caller's
	end  context.CancelFunc // makes every call fail

	mu      sync.Mutex
	closed  bool
	writers map[*file]struct{} // the open files that Unmount must close
}

// Mount connects to a server and finds a directory there, which may lie anywhere
// inside an export. cfg may be nil, and ctx bounds only this call. The URL is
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
	life, end := context.WithCancel(context.Background())
	fsys := &FS{dir: s.dir, umask: *s.Umask, remounting: semaphore.NewWeighted(1), window: commitWindow, end: end, writers: map[*file]struct{}{}}
	fsys.caller = &caller{conn: s.Conn, timeout: s.Timeout, doubtTime: s.DoubtTime, life: life}
	if err := fsys.mount(ctx, s, fsys.caller); err != nil {
		fsys.disconnect(context.WithoutCancel(ctx))
		return nil, pathError("mount", url, err)
	}
	return fsys, nil
}

func (fsys *FS) mount(ctx context.Context, s *settings, c *caller) (err error) {
	if c.cred, err = encodeCred(s.Cred); err != nil {
		return err
	}
	if c.conn == nil {
		if err := fsys.connect(ctx, s, c); err != nil {
			return err
		}
	}
	root, err := fsys.negotiate(ctx, s, c)
	if err != nil {
		return err
	}
	read, write, err := fsys.proto.sizes(ctx, root, *fsys.top.Load())
	fsys.reads, fsys.writes = s.plan(s.readSize, read), s.plan(s.writeSize, write)
	fsys.buffers.init(s.Provider, fsys.reads, fsys.writes)
	return err
}

// connect dials the server. It narrows the host in s to the address that answered,
// so that MOUNT goes to the same machine when a name has several.
func (fsys *FS) connect(ctx context.Context, s *settings, c *caller) (err error) {
	ctx, cancel := s.withTimeout(ctx)
	defer cancel()
	addr := net.JoinHostPort(s.host, s.port)
	if s.TCP {
		var answered atomic.Pointer[net.TCPAddr]
		dialer := &reserved.Dialer{Source: s.Source, First: reserved.Prefer}
		client, err := xprt.DialTCP(ctx, func(ctx context.Context, addr string) (net.Conn, error) {
			conn, err := dialer.Dial(ctx, addr)
			if err == nil {
				answered.CompareAndSwap(nil, conn.RemoteAddr().(*net.TCPAddr))
			}
			return conn, err
		}, addr, &s.Transport)
		if err == nil {
			c.conn, fsys.conn, s.host = client, client, answered.Load().AddrPort().Addr().Unmap().String()
		}
		return err
	}
	if s.Provider == nil {
		if s.Provider, err = provider.New("auto", &provider.Config{Source: s.Source}); err != nil {
			return err
		}
	}
	client, err := xprt.Dial(ctx, s.Provider, addr, &s.Transport)
	if err != nil {
		return err
	}
	c.conn, fsys.conn = client, client
	if conns := client.Conns(); len(conns) > 0 {
		s.host = conns[0].Verbs.RemoteAddr.Addr().String()
	}
	return nil
}

// dialTCP connects from a reserved port if it can, since many servers take calls from no other.
func (s *settings) dialTCP(ctx context.Context, addr string) (net.Conn, error) {
	return reserved.Prefer(ctx, s.Source, addr)
}

// negotiate chooses the version and finds the directory. It returns the handle from
// which it started, which in version 3 is the one that MOUNT gave.
func (fsys *FS) negotiate(ctx context.Context, s *settings, c *caller) (root handle, err error) {
	switch s.Version {
	case "3":
		return fsys.use3(ctx, s, c)
	case "4.1":
		return fsys.use4(ctx, s, c)
	}
	root3, err3 := fsys.use3(ctx, s, c)
	if err3 != nil {
		fsys.leave(ctx)
		if ctx.Err() != nil {
			return "", err3
		}
		root, err := fsys.use4(ctx, s, c)
		if err != nil {
			return "", fmt.Errorf("version 3: %w; version 4.1: %w", err3, err)
		}
		return root, nil
	}

	// Version 3 will do, so a server that ignores version 4 must not cost the whole Timeout.
	trial, cancel := context.WithTimeout(ctx, rpcbindTimeout)
	defer cancel()
	proto3, top3, inner := fsys.proto, fsys.top.Load(), fsys.inner
	fsys.proto = nil
	if root, err = fsys.use4(trial, s, c); err == nil && sameDirectory(trial, proto3, *top3, fsys.proto, *fsys.top.Load()) {
		farewell(ctx, proto3)
		return root, nil
	}
	fsys.leave(ctx)
	fsys.proto, fsys.version, fsys.inner = proto3, "3", inner
	fsys.top.Store(top3)
	return root3, nil
}

// sameDirectory reports whether a handle of each version names one directory. Most
// servers give each version its own handles and its own IDs of file systems, and the
// roots of two file systems may share a file ID, so the time of the last change decides.
func sameDirectory(ctx context.Context, v3 protocol, h3 handle, v4 protocol, h4 handle) bool {
	before, err1 := v3.getattr(ctx, h3)
	info, err2 := v4.getattr(ctx, h4)
	after, err3 := v3.getattr(ctx, h3)
	if errors.Join(err1, err2, err3) != nil || info.attr.FileID != before.attr.FileID {
		return false
	}
	changed := info.attr.ChangeTime
	return !changed.Before(before.attr.ChangeTime) && !changed.After(after.attr.ChangeTime)
}

// leave undoes a mount by one version.
func (fsys *FS) leave(ctx context.Context) {
	if fsys.proto != nil {
		farewell(context.WithoutCancel(ctx), fsys.proto)
	}
	fsys.proto = nil
}

func farewell(ctx context.Context, p protocol) {
	ctx, cancel := context.WithTimeout(ctx, farewellTimeout)
	defer cancel()
	p.close(ctx)
}

func (fsys *FS) use3(ctx context.Context, s *settings, c *caller) (root handle, err error) {
	proto := &v3{caller: c, cred: c.cred, mounter: &mounter{settings: s}}
	// A refused credential is no answer yet: MOUNT says which flavors will do.
	if err := proto.null(ctx); err != nil && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, statusNotSupp) {
		return "", err
	}
	m, err := proto.mounter.mount(ctx, s.dir)
	if err != nil {
		return "", err
	}
	if m.anonymous {
		proto.cred = rpcmsg.Auth{}
	}
	fsys.proto, fsys.version, fsys.inner = proto, "3", m.inner
	return m.root, fsys.descend(ctx, m.root, m.below)
}

func (fsys *FS) use4(ctx context.Context, s *settings, c *caller) (root handle, err error) {
	proto, err := newV4(ctx, c, s.Cred.Machine)
	if err != nil {
		return "", err
	}
	fsys.proto, fsys.version, fsys.inner = proto, "4.1", nil
	root, below, err := proto.root(ctx, s.dir)
	if err == nil {
		err = fsys.descend(ctx, root, below)
	}
	if errors.Is(err, statusNoEnt) {
		err = fmt.Errorf("%w; in version 4.1 a path starts at the root of the server's exports", err)
	}
	return root, err
}

// descend finds the mounted directory from a directory at or above it.
func (fsys *FS) descend(ctx context.Context, root handle, below string) error {
	p, err := fsys.walk(ctx, root, below+"/.", true)
	switch {
	case err != nil && below == "":
		return err
	case err != nil:
		return fmt.Errorf("directory %s: %w", quote(below), err)
	case !p.info.IsDir():
		return statusNotDir // Linux's MOUNT service also mounts files.
	}
	fsys.top.Store(&p.handle)
	return nil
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
	root, below, err := fsys.proto.root(ctx, fsys.dir)
	if err != nil {
		return err
	}
	return fsys.descend(ctx, root, below)
}

// InnerExports returns the names of the directories below the mounted one that are
// exports of their own. Version 3 does not cross into those, unless the server is set
// up for that, and shows whatever they cover, which is mostly nothing. So a copy of a
// tree must mount each. Version 4.1 crosses, and then the result is nil.
func (fsys *FS) InnerExports() []string { return slices.Clone(fsys.inner) }

// Version returns the version of NFS that is in use: "3" or "4.1".
func (fsys *FS) Version() string { return fsys.version }

// Close is [FS.Unmount] with no bound but [Config.Timeout].
func (fsys *FS) Close() error { return fsys.Unmount(context.Background()) }

// Unmount closes the files that are still open for writing, waits for the changes that
// are in doubt, tells the server that the mount has ended, and closes the connections.
// An error says that data may not be stable, or that a change may yet be made; the FS
// is closed all the same. Other operations that are in progress,
// and later ones, fail with [fs.ErrClosed]. Calls in flight on a [Config.Conn] go on
// until its owner closes it.
func (fsys *FS) Unmount(ctx context.Context) error {
	fsys.mu.Lock()
	closed, writers := fsys.closed, slices.Collect(maps.Keys(fsys.writers))
	fsys.closed = true
	fsys.mu.Unlock()
	if closed {
		return pathError("unmount", fsys.dir, fs.ErrClosed)
	}
	// Side by side, so that a dead server costs one Timeout and not one for each file.
	errs := make([]error, len(writers))
	var closing sync.WaitGroup
	for i, f := range writers {
		closing.Go(func() {
			if first, err := f.close(ctx); first {
				errs[i] = pathError("close", f.name, err)
			}
		})
	}
	closing.Wait()
	// The next mount could not know of a change that is still in doubt.
	errs = append(errs, pathError("unmount", fsys.dir, fsys.caller.await(ctx, nil)))
	fsys.disconnect(ctx)
	return errors.Join(errs...)
}

// disconnect undoes as much of mount as was done.
func (fsys *FS) disconnect(ctx context.Context) {
	if fsys.proto != nil {
		farewell(ctx, fsys.proto)
	}
	fsys.end()
	if fsys.conn != nil {
		fsys.conn.Close()
	}
	fsys.buffers.close()
}
