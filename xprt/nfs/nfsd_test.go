package nfs_test

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// A served is a local directory behind package nfsd, on TCP.
type served struct {
	dir, state string
	port       uint16
	config     nfsd.Config
	tls        *tls.Config
}

func startNFSD(t *testing.T) *served {
	s := newServed(t)
	s.listen(t, "127.0.0.1", s.server(t))
	return s
}

func newServed(t *testing.T) *served {
	if runtime.GOOS != "linux" {
		t.Skip("package nfsd serves a directory only on Linux")
	}
	return &served{dir: t.TempDir(), state: t.TempDir(), config: nfsd.Config{NoRootSquash: true}}
}

func (s *served) server(t *testing.T) *nfsd.Server {
	dir, err := nfsd.OpenDir(s.dir, &nfsd.DirConfig{StateDir: s.state})
	must(t, err)
	srv, err := nfsd.New(dir, &s.config)
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(srv.Close(), dir.Close())) })
	return srv
}

// listen uses the same port on every address.
func (s *served) listen(t *testing.T, host string, h xprt.Handler) (stop func()) {
	l, err := net.Listen("tcp", net.JoinHostPort(host, fmt.Sprint(s.port)))
	must(t, err)
	s.port = l.Addr().(*net.TCPAddr).AddrPort().Port()
	srv := &stream.Server{Handler: h, TLS: s.tls}
	if s.tls != nil {
		srv.Plain = []uint32{100005} // MOUNT
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = srv.Serve(l) }) // until Close
	stop = func() { srv.Close(); serving.Wait() }
	t.Cleanup(stop)
	return stop
}

// tryMount takes a version that more options may follow.
func (s *served) tryMount(t *testing.T, dir, version string, cfg nfs.Config) (*nfs.FS, error) {
	cfg.DoubtTime = cmp.Or(cfg.DoubtTime, time.Millisecond)
	fsys, err := nfs.Mount(t.Context(), fmt.Sprintf("nfs://127.0.0.1:%d/%s?tcp&mountport=%[1]d&vers=%[3]s", s.port, dir, version), &cfg)
	if err == nil {
		t.Cleanup(func() { fsys.Close() })
	}
	return fsys, err
}

func (s *served) mount(t *testing.T, dir, version string, cfg nfs.Config) *nfs.FS {
	t.Helper()
	fsys, err := s.tryMount(t, dir, version, cfg)
	must(t, err)
	return fsys
}

func TestSuiteOnOurServer(t *testing.T) {
	t.Parallel()
	eachVersion(t, func(t *testing.T, version string) {
		s, lacks := startNFSD(t), []string{"LargeDirectory", "Holes", "Xattrs", "Sparse"} // The last two depend on the disk.
		if os.Geteuid() != 0 {
			lacks = append(lacks, "Owners", "SpecialFiles")
		}
		nfstest.Run(t, nfstest.Target{
			Mount: func(t *testing.T, dir string) *nfs.FS { return s.mount(t, dir, version, nfs.Config{}) },
			Large: 3<<20 + 1, Lacks: lacks,
		})
	})
}

// A tally is a handler that notes who calls.
type tally struct {
	xprt.Handler
	calls, writes atomic.Int32
	from          sync.Map
}

func (c *tally) ServeRPC(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
	c.calls.Add(1)
	c.from.Store(req.RemoteAddr.Addr(), true)
	if len(req.Msg) > 64<<10 {
		c.writes.Add(1)
	}
	c.Handler.ServeRPC(ctx, req, resp)
}

func TestSeveralAddresses(t *testing.T) {
	t.Parallel()
	hosts := []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2")}
	sources := []netip.Addr{netip.MustParseAddr("127.0.0.3"), netip.MustParseAddr("127.0.0.4")}
	eachVersion(t, func(t *testing.T, version string) {
		s := newServed(t)
		srv := s.server(t)
		tallies := []*tally{{Handler: srv}, {Handler: srv}}
		stops := []func(){s.listen(t, "127.0.0.1", tallies[0]), s.listen(t, "127.0.0.2", tallies[1])}
		fsys := s.mount(t, "", version, nfs.Config{Servers: hosts, Sources: sources, BlockSize: 128 << 10})

		data := nfstest.Noise(2 << 20)
		f := create(t, fsys)
		must(t, errOf(f.WriteAt(data[:1<<20], 0)))
		home := 0
		if tallies[0].writes.Load() == 0 {
			home = 1
		}
		before := tallies[1-home].calls.Load()
		for range 10 {
			must(t, errOf(fsys.Stat(t.Context(), ".")))
		}
		if _, paired := tallies[1].from.Load(sources[1]); !paired || tallies[1-home].writes.Load() != 0 || tallies[1-home].calls.Load() < before+4 {
			t.Errorf("the sources are paired: %v; the file's other address has had %d WRITEs, and %d of 10 Stats",
				paired, tallies[1-home].writes.Load(), tallies[1-home].calls.Load()-before)
		}

		stops[home]()
		must(t, errors.Join(errOf(f.WriteAt(data[1<<20:], 1<<20)), f.Close()))
		if got, err := os.ReadFile(s.dir + "/f"); err != nil || !bytes.Equal(got, data) || fsys.Rewritten() == 0 {
			t.Errorf("%d bytes, of which %d were written again: %v", len(got), fsys.Rewritten(), err)
		}

		back := &tally{Handler: srv}
		s.listen(t, hosts[home].String(), back)
		eventually(t, "the address is used again", func() bool {
			must(t, errOf(fsys.Stat(t.Context(), ".")))
			return back.calls.Load() > 5
		})
	})
}

// Two test servers that have each been given the same files stand for a cluster's nodes.
func TestServersThatShareNoSession(t *testing.T) {
	t.Parallel()
	s, stops, nodes := newServed(t), map[*rig]func(){}, []*rig{start(t, "", faults{}), start(t, "", faults{})}
	for i, node := range nodes {
		node.SetFile("f", nil)
		stops[node] = s.listen(t, fmt.Sprint("127.0.0.", i+1), node.Server)
	}
	cfg := nfs.Config{Servers: []netip.Addr{netip.MustParseAddr("127.0.0.2")}}
	both := s.mount(t, "export", "", cfg)
	if must(t, both.Close()); both.Version() != "3" {
		t.Errorf("version %s, which can use only one of them", both.Version())
	}

	f := open(t, s.mount(t, "export", "4.1", cfg), os.O_RDWR)
	must(t, errOf(f.WriteAt([]byte("one"), 0)))
	if nodes[0].Opens() == 0 {
		slices.Reverse(nodes)
	}
	stops[nodes[0]]()
	must(t, errors.Join(errOf(f.WriteAt([]byte("two"), 3)), f.Close()))
	nodes[1].wantStable(t, "f", []byte("onetwo"))
}

func TestUnmountOfAServerThatIsGone(t *testing.T) {
	t.Parallel()
	eachVersion(t, func(t *testing.T, version string) {
		ctx, cancel := context.WithCancel(t.Context())
		release := make(chan struct{})
		r := start(t, version, faults{Before: at("RENAME", 1, func() nfstest.Status { cancel(); <-release; return 0 })})
		r.SetFile("f", nil)
		s := newServed(t)
		stop := s.listen(t, "127.0.0.1", r.Server)
		fsys := s.mount(t, "export", version, nfs.Config{Timeout: time.Minute})
		wantError(t, fsys.Rename(ctx, "f", "g"), xprt.ErrMayHaveRun)
		go stop()
		must(t, fsys.Close())
		close(release)
	})
}

func TestRemoveAllOfAnEmptyDirectoryThatCannotBeListed(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		s := startNFSD(t)
		must(t, os.Chmod(s.dir, 0o777))
		if os.Getuid() == 0 {
			version += "&uid=1234&gid=1234"
		}
		fsys := s.mount(t, "", version, nfs.Config{})
		must(t, errors.Join(fsys.Mkdir(t.Context(), "d", 0o755), fsys.Mkdir(t.Context(), "d/shut", 0)))
		must(t, fsys.RemoveAll(t.Context(), "d"))
	})
}

func TestDeniedRepeatMayHaveRun(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		s, ran := newServed(t), make(chan struct{})
		srv := s.server(t)
		stop := s.listen(t, "127.0.0.1", xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			srv.ServeRPC(ctx, req, resp)
			if _, err := os.Stat(s.dir + "/made"); err == nil && bytes.Contains(req.Msg, []byte("made")) {
				close(ran)
				<-ctx.Done()
			}
		}))
		fsys, made := s.mount(t, "", version, nfs.Config{}), make(chan error)
		go func() { made <- fsys.Mkdir(t.Context(), "made", 0o755) }()
		<-ran
		stop()
		s.listen(t, "127.0.0.1", xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
			if !bytes.Contains(req.Msg, []byte("made")) {
				srv.ServeRPC(ctx, req, resp)
				return
			}
			const authFailed = 7
			denial := rpcmsg.Reply{XID: binary.BigEndian.Uint32(req.Msg), Denied: true, Stat: rpcmsg.AuthError, AuthStat: authFailed}
			resp.Msg = denial.Append(resp.Msg)
		}))
		wantError(t, <-made, fs.ErrPermission, xprt.ErrMayHaveRun)
		must(t, fsys.Close())
	})
}
