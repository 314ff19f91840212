package nfs

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	xdr "github.com/rasky/go-xdr/xdr2"

	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
	"github.com/xprtrdma/xprtrdma/xprt/rpcbind"
)

// mountVersion is that of the MOUNT protocol (RFC 1813, section 5).
const mountVersion = 3

const (
	// rpcbindTimeout bounds the search for MOUNT. A server that has only version 4
	// often lies behind a firewall that drops what is sent to rpcbind.
	rpcbindTimeout = 10 * time.Second

	// exportTimeout bounds the wait for the list of exports, which a mount can do without.
	exportTimeout = 5 * time.Second
)

// Exports returns the directories that a server's MOUNT service lists, which are
// those of version 3. The URL and cfg are as for [Mount]; the directory does not matter.
func Exports(ctx context.Context, url string, cfg *Config) ([]string, error) {
	s, err := newSettings(url, cfg)
	if err != nil {
		return nil, pathError("exports", url, err)
	}
	ctx, cancel := s.withTimeout(ctx)
	defer cancel()
	c, err := (&mounter{settings: s}).dial(ctx)
	if err != nil {
		return nil, pathError("exports", url, err)
	}
	defer c.Close()
	exports, err := c.exports(ctx)
	return exports, pathError("exports", url, err)
}

// A mounter reaches a server's MOUNT service, which is always on TCP.
type mounter struct {
	*settings
	mounted atomic.Pointer[string] // the path that the server has on its list for us
}

// A mountPoint is a directory that the server has mounted.
type mountPoint struct {
	path    string
	root    handle
	below   string // the way from path to the directory that was asked for
	flavors []uint32
	inner   []string // the exports below the directory that was asked for, by their paths from it
}

// A mountConn is a connection to the service.
type mountConn struct {
	*xprt.Client
	rpc *oncrpc.Client

	// spellings has the listed exports as the server writes them, by their clean paths.
	// Some servers mount "/export/" only so.
	spellings map[string]string
}

// dial asks rpcbind each time, since the service may move when the server restarts.
func (m *mounter) dial(ctx context.Context) (*mountConn, error) {
	port := m.MountPort
	if port == 0 {
		var err error
		if port, err = m.findPort(ctx, m.host, nfsproto.ProgramMount); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrNoMountPort, err)
		}
	}
	dialer := &reserved.Dialer{Source: m.Source, First: reserved.Prefer}
	conn, err := xprt.DialTCP(ctx, dialer.Dial, net.JoinHostPort(m.host, strconv.Itoa(int(port))), &xprt.Config{Reconnects: 2})
	if err != nil {
		return nil, fmt.Errorf("MOUNT: %w", err)
	}
	return &mountConn{conn, oncrpc.NewClient(conn, nfsproto.ProgramMount, mountVersion, &oncrpc.Config{Cred: m.Cred}), map[string]string{}}, nil
}

// findPort asks rpcbind for the TCP port of version 3 of MOUNT or of NFS.
func (s *settings) findPort(ctx context.Context, host string, program uint32) (uint16, error) {
	ctx, cancel := context.WithTimeout(ctx, rpcbindTimeout)
	defer cancel()
	dialer := &reserved.Dialer{Source: s.Source}
	return (&rpcbind.Client{Addr: host, Dial: dialer.Dial}).Lookup(ctx, "tcp", program, 3)
}

// mount mounts dir, or a directory above it.
func (m *mounter) mount(ctx context.Context, dir string) (mountPoint, error) {
	ctx, cancel := m.withTimeout(ctx)
	defer cancel()
	c, err := m.dial(ctx)
	if err != nil {
		return mountPoint{}, err
	}
	defer c.Close()
	listing, stop := context.WithTimeout(ctx, exportTimeout)
	defer stop()
	exports, _ := c.exports(listing) // Not every server tells.
	point, err := c.nearest(ctx, dir, exports)
	if err == nil {
		point, err = c.confirm(ctx, point, exports)
	}
	if err != nil {
		return mountPoint{}, err
	}
	point.below = strings.TrimPrefix(dir[len(point.path):], "/")
	for _, export := range exports {
		if name, ok := strings.CutPrefix(export, strings.TrimSuffix(dir, "/")+"/"); ok && name != "" {
			point.inner = append(point.inner, name)
		}
	}
	m.mounted.Store(new(cmp.Or(c.spellings[point.path], point.path)))
	return point, nil
}

// unmount takes the mount off the server's list.
func (m *mounter) unmount(ctx context.Context) {
	if c, err := m.dial(ctx); err == nil {
		c.umnt(ctx, *m.mounted.Load())
		c.Close()
	}
}

// nearest mounts dir, or else the nearest of its parents that the server allows,
// since some mount only an export itself. It goes no higher than a listed export:
// from above, a lookup would find the directory that the export hides.
func (c *mountConn) nearest(ctx context.Context, dir string, exports []string) (mountPoint, error) {
	var first error
	for at := dir; ; at = path.Dir(at) {
		point, err := c.mnt(ctx, at)
		status := statusOf(err)
		if status == 0 {
			return point, err
		}
		if first == nil {
			first = err
		}
		listed := slices.Contains(exports, at)
		switch {
		case listed && status == statusAccess:
			return point, fmt.Errorf("%w; it is exported, but not to this address, or only to a reserved port (which needs root, or the export option insecure)", err)
		case !listed && at != "/":
		case len(exports) == 0:
			return point, first
		default:
			return point, fmt.Errorf("%w; the server exports %s", first, listSome(exports))
		}
	}
}

// confirm makes sure that a mount is of the directory that it names. If the server
// paid no heed to the last part of the path, the parent is mounted instead.
func (c *mountConn) confirm(ctx context.Context, point mountPoint, exports []string) (mountPoint, error) {
	for point.path != "/" && !slices.Contains(exports, point.path) {
		heeded, err := c.heeds(ctx, point)
		if heeded {
			break
		}
		c.umnt(ctx, point.path)
		if err != nil {
			return point, err
		}
		if point, err = c.mnt(ctx, path.Dir(point.path)); err != nil {
			return point, err
		}
	}
	return point, nil
}

// heeds reports whether the last part of a mount's path matters to the server. Some
// answer MNT with their root whatever the path, which shows when a name that cannot
// exist gives the same handle. A handle that is new each time proves nothing.
func (c *mountConn) heeds(ctx context.Context, point mountPoint) (bool, error) {
	decoy := path.Join(path.Dir(point.path), ".probe-"+rand.Text())
	var roots [2]handle
	for i := range roots {
		other, err := c.mnt(ctx, decoy)
		if statusOf(err) != 0 || errors.Is(err, oncrpc.ErrSystem) {
			return true, nil
		}
		if err != nil {
			return false, err
		}
		c.umnt(ctx, decoy)
		roots[i] = other.root
	}
	return roots[0] == roots[1] && roots[0] != point.root, nil
}

func (c *mountConn) mnt(ctx context.Context, dir string) (mountPoint, error) {
	var result mountResult
	if err := c.rpc.Call(ctx, nfsproto.MountMnt, cmp.Or(c.spellings[dir], dir), &result); err != nil {
		return mountPoint{}, fmt.Errorf("MOUNT: %w", err)
	}
	point := mountPoint{path: dir, root: handle(result.OK.Root), flavors: result.OK.Flavors}
	if result.Status != nfsproto.OK {
		return point, fmt.Errorf("cannot mount %s: %w", quote(dir), refusal{Status(result.Status), nfsproto.Mount3})
	}
	return point, nil
}

// umnt reports nothing, because the server's list of mounts is only advisory.
func (c *mountConn) umnt(ctx context.Context, dir string) {
	_ = c.rpc.Call(ctx, nfsproto.MountUmnt, dir, nil)
}

func (c *mountConn) exports(ctx context.Context) (dirs []string, err error) {
	var list exportList
	err = c.rpc.Call(ctx, nfsproto.MountExport, nil, &list)
	for _, spelling := range list {
		dir := path.Clean(spelling)
		dirs, c.spellings[dir] = append(dirs, dir), spelling
	}
	return dirs, err
}

// mountResult is a mountres3.
type mountResult struct {
	Status uint32 `xdr:"union"`
	OK     struct {
		Root    []byte
		Flavors []uint32
	} `xdr:"unioncase=0"`
}

func (r *mountResult) UnmarshalXDR(d *oncrpc.Decoder) error {
	_, err := xdr.UnmarshalLimited(d, r, nfsproto.MaxHandle4)
	return err
}

// exportList has the directories of EXPORT's result. That is a chain with a chain of
// groups in each link, which is read in loops, since the decoder's limit does not
// bound its recursion.
type exportList []string

func (l *exportList) UnmarshalXDR(d *oncrpc.Decoder) error {
	limited := xdr.NewDecoderLimited(d, nfsproto.MaxPath)
	next := func() (name string, more bool, err error) {
		if more, _, err = limited.DecodeBool(); more {
			name, _, err = limited.DecodeString()
		}
		return name, more && err == nil, err
	}
	for {
		dir, more, err := next()
		if !more {
			return err
		}
		for *l = append(*l, dir); more; {
			if _, more, err = next(); err != nil {
				return err
			}
		}
	}
}

// listSome lists the first few items, and counts the rest.
func listSome(items []string) string {
	const shown = 8
	list := quote(strings.Join(items[:min(len(items), shown)], ", "))
	if len(items) > shown {
		list += fmt.Sprintf(" and %d more", len(items)-shown)
	}
	return list
}

// quote escapes what could act on a terminal or break a log's line.
func quote(s string) string {
	s = strconv.Quote(s)
	return s[1 : len(s)-1]
}
