package nfs_test

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
)

func wantText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v; want an error that says %q", err, text)
	}
}

func TestBadSettings(t *testing.T) {
	const url = "nfs://127.0.0.1/export"
	for _, tc := range []struct {
		url, want string
		cfg       nfs.Config
	}{
		{url: "127.0.0.1/export", want: "nfs://HOST/EXPORT"},
		{url: "nfs:///export", want: "no host"},
		{url: "nfs://ann@127.0.0.1/", want: "uid and gid"},
		{url: url + "%zz", want: "invalid URL escape"},
		{url: url + "#1", want: "%23"},
		{url: url + "%00", want: "invalid argument"},
		{url: url + "?vers=4.0", want: "3, 4.1 or 4.2"},
		{url: url + "?vers=3&vers=4.1", want: "twice"},
		{url: url + "?proto=udp", want: "rdma or tcp"},
		{url: url + "?mountport=65536", want: "up to 65535"},
		{url: url + "?soft", want: `option "soft"`},
		{url: url + "?sec=krb5i", want: "Config.Kerberos"},
		{url: url + "?localports=127.0.0.2", want: "source address"},
		{url: url + "?xprtsec=mtls", want: "needs a certificate"},
		{url, "Memory", nfs.Config{Memory: -1}},
		{url, "Depth", nfs.Config{Depth: -1}},
		{url, "BlockSize", nfs.Config{BlockSize: -1}},
		{url, "16", nfs.Config{Cred: &oncrpc.AuthSys{GIDs: make([]uint32, 17)}}},
	} {
		tc.cfg.Provider = memlink.New()
		_, err := nfs.Mount(t.Context(), tc.url, &tc.cfg)
		wantError(t, err, fs.ErrInvalid)
		wantText(t, err, tc.want)
	}
}

func TestMountBelowAnExport(t *testing.T) {
	for name, tc := range map[string]struct {
		version, export string
		faults          faults
	}{
		"listed":                  {"3", "/export", faults{}},
		"not listed":              {"3", "/export", faults{Mount: nfstest.OnlyExport}},
		"any path":                {"3", "", faults{Mount: nfstest.AnyPath}},
		"version 4.1":             {"4.1", "/export", faults{}},
		"no attributes":           {"3", "/export", faults{Terse: true}},
		"any path, fresh handles": {"3", "", faults{Mount: nfstest.AnyPath, FreshHandles: true}},
		"any path below the export": {"3", "/export", faults{Mount: func(path string) string {
			return map[bool]string{true: "."}[strings.HasPrefix(path+"/", "/export/")]
		}}},
		"any path is the top, unless it is known": {"3", "", faults{Mount: func(path string) string {
			return map[bool]string{true: "a", false: "."}[path == "/a" || strings.HasPrefix(path, "/a/")]
		}}},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, tc.version, tc.faults)
			r.SetFile("f", []byte("top"))
			r.SetFile("a/b/f", []byte("old"))
			fsys, err := r.tryMount(t, tc.export+"/a/b/", nfs.Config{})
			must(t, err)
			must(t, fsys.WriteFile(t.Context(), "f", []byte("new"), 0o644))
			r.wantStable(t, "f", []byte("top"))
			r.wantStable(t, "a/b/f", []byte("new"))
			wantError(t, errOf(r.tryMount(t, tc.export+"/no/such", nfs.Config{})), fs.ErrNotExist)
			wantText(t, errOf(r.tryMount(t, tc.export+"/f", nfs.Config{})), "not a directory")
			if must(t, fsys.Close()); r.Mounts() != 0 {
				t.Errorf("the server still holds %d mounts, clients or sessions", r.Mounts())
			}
		})
	}
}

func TestMountRefused(t *testing.T) {
	r := start(t, "3", faults{})
	for dir, want := range map[string]string{"/exports": `the server exports /export, /private\x1b[2J`, "/private%1b[2J/a": "not to this address"} {
		_, err := r.tryMount(t, dir, nfs.Config{})
		wantError(t, err, fs.ErrPermission)
		wantText(t, err, want)
	}
	if got, err := nfs.Exports(t.Context(), r.URL("", ""), nil); err != nil || !slices.Equal(got, []string{"/export", "/private\x1b[2J"}) {
		t.Errorf("%q, %v", got, err)
	}
}

func TestCredentials(t *testing.T) {
	const kerberos = 390003
	cfg := nfs.Config{Cred: &oncrpc.AuthSys{Machine: "odd", UID: 7, GID: 8}}
	for _, tc := range []struct {
		flavors []uint32
		want    nfstest.Cred
	}{
		{nil, nfstest.Cred{Flavor: rpcmsg.AuthSys, UID: 7, GID: 8}},
		{[]uint32{kerberos, rpcmsg.AuthSys}, nfstest.Cred{Flavor: rpcmsg.AuthSys, UID: 7, GID: 8}},
		{[]uint32{rpcmsg.AuthNone}, nfstest.Cred{}},
	} {
		eachVersion(t, func(t *testing.T, version string) {
			r := start(t, version, faults{Flavors: tc.flavors})
			if r.mount(t, cfg); r.Cred() != tc.want {
				t.Errorf("with the flavors %v, the calls are from %+v", tc.flavors, r.Cred())
			}
		})
	}
	eachVersion(t, func(t *testing.T, version string) {
		wantText(t, errOf(start(t, version, faults{Flavors: []uint32{kerberos}}).tryMount(t, "/export", cfg)), "takes sec=krb5, and not sys")
	})
}

func TestMountOfASilentServerIsCancelled(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	failed := make(chan error, 1)
	go func() { failed <- errOf(nfs.Mount(ctx, "nfs://"+l.Addr().String()+"/?proto=tcp&vers=4.1", nil)) }()
	conn, err := l.Accept()
	must(t, err)
	defer conn.Close()
	must(t, errOf(conn.Read(make([]byte, 1))))
	cancel()
	wantError(t, <-failed, context.Canceled)
}

func TestOpenChecksPermission(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{})
		fsys := r.mount(t, nfs.Config{Umask: new(fs.FileMode)})
		must(t, fsys.WriteFile(t.Context(), "f", []byte("kept"), 0o066))
		wantError(t, errOf(fsys.Open(t.Context(), "f")), fs.ErrPermission)
		wantError(t, errOf(fsys.Create(t.Context(), "f")), fs.ErrPermission)
		r.wantStable(t, "f", []byte("kept"))
		if info, err := fsys.Stat(t.Context(), "f"); err != nil || info.Mode() != 0o066 {
			t.Errorf("%v, %v", info, err)
		}
	})
}

func TestCloseOfTheMount(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		reading, release := make(chan struct{}), make(chan struct{})
		r := start(t, version, faults{Before: at("READ", 1, func() nfstest.Status { close(reading); <-release; return 0 })})
		defer close(release)
		fsys := r.mount(t, nfs.Config{})
		f := create(t, fsys)
		must(t, errOf(f.Write([]byte("left open"))))
		read := make(chan error, 1)
		go func() { read <- errOf(f.ReadAt(make([]byte, 1), 0)) }()
		<-reading

		must(t, fsys.Close())
		r.wantStable(t, "f", []byte("left open"))
		for _, err := range []error{<-read, f.Close(), fsys.Close(), errOf(fsys.OpenFile(t.Context(), "f", os.O_RDWR, 0))} {
			wantError(t, err, fs.ErrClosed)
		}
	})
}

func TestServerThatForgetsItsHandles(t *testing.T) {
	eachVersion(t, func(t *testing.T, version string) {
		r := start(t, version, faults{Forgetful: true})
		r.SetFile("d/f", []byte("data"))
		fsys, err := r.tryMount(t, "/export/d", nfs.Config{})
		must(t, err)
		f, err := fsys.Open(t.Context(), "f")
		must(t, err)
		r.Restart()
		wantText(t, errOf(f.ReadAt(make([]byte, 1), 0)), "ERR_STALE")
		if got, err := fsys.ReadFile(t.Context(), "f"); err != nil || string(got) != "data" {
			t.Errorf("%q, %v", got, err)
		}
	})
}

func TestCloseDoesNotWaitForAnIdleSource(t *testing.T) {
	fsys := start(t, "3", faults{}).mount(t, nfs.Config{})
	f := create(t, fsys)
	src, feed := io.Pipe()
	copied := make(chan error, 1)
	go func() { copied <- errOf(f.ReadFrom(src)) }()
	must(t, errOf(feed.Write([]byte("less than a block"))))
	must(t, fsys.Close())
	feed.Close()
	wantError(t, <-copied, fs.ErrClosed)
}

func TestUnmountWaitsForACloseInProgress(t *testing.T) {
	committing, release := make(chan struct{}), make(chan struct{})
	r := start(t, "3", faults{Before: at("COMMIT", 1, func() nfstest.Status { close(committing); <-release; return 0 })})
	fsys := r.mount(t, nfs.Config{})
	f := create(t, fsys)
	must(t, errOf(f.WriteAt([]byte("data"), 0)))
	closed := make(chan error, 1)
	go func() { closed <- f.Close() }()
	<-committing
	time.AfterFunc(20*time.Millisecond, func() { close(release) })
	must(t, fsys.Close())
	r.wantStable(t, "f", []byte("data"))
	must(t, <-closed)
}

func TestExportThatMountsOnlyAsItIsListed(t *testing.T) {
	r := start(t, "3", faults{Exports: []string{"/export/"}, Mount: func(path string) string { return map[string]string{"/export/": "."}[path] }})
	r.SetFile("d/f", nil)
	must(t, errOf(r.tryMount(t, "/export/d", nfs.Config{})))
}

func TestMountedPathWithAnAbsoluteLink(t *testing.T) {
	r := start(t, "4.1", faults{})
	r.SetFile("real/d/f", nil)
	r.SetLink("link", "/export/real")
	fsys, err := r.tryMount(t, "/export/link/d", nfs.Config{})
	must(t, err)
	must(t, errOf(fsys.Stat(t.Context(), "f")))
}

func TestRootOfTheServerListsItsExports(t *testing.T) {
	fsys, err := start(t, "", faults{}).tryMount(t, "/", nfs.Config{})
	must(t, err)
	if entries, err := list(t.Context(), fsys, "."); fmt.Sprint(entries) != "[d export/]" {
		t.Errorf("%v, %v", entries, err)
	}
}

func TestEveryStatusHasItsName(t *testing.T) {
	for status := range nfs.Status(10097) {
		if name := nfsproto.NFS4.StatusName(uint32(status)); name != "" && strings.HasPrefix(status.Error(), "NFS status") {
			t.Errorf("%s is called %q", name, status)
		}
	}
}

func TestMountedPathDoesNotLeaveItsExportInVersion3(t *testing.T) {
	r := start(t, "3", faults{})
	r.SetFile("other/f", nil)
	r.SetLink("link", "../other")
	wantError(t, errOf(r.tryMount(t, "/export/link", nfs.Config{})), fs.ErrPermission)
}

// A watchingConn shows each call to a function.
type watchingConn struct {
	nfs.Conn
	see func(*xprt.Call)
}

func (c watchingConn) RoundTrip(ctx context.Context, call *xprt.Call) (*xprt.Reply, error) {
	c.see(call)
	return c.Conn.RoundTrip(ctx, call)
}

func TestDroppedCallIsToBeSentAgain(t *testing.T) {
	eachVersionAndTransport(t, func(t *testing.T, version string) {
		var seen atomic.Int32
		start(t, version, faults{}).mount(t, nfs.Config{Wrap: func(client *xprt.Client) nfs.Conn {
			return watchingConn{client, func(call *xprt.Call) {
				if seen.Add(1); call.ResendAfter != time.Minute {
					t.Errorf("ResendAfter is %v", call.ResendAfter)
				}
			}}
		}})
		if seen.Load() == 0 {
			t.Error("no call went through the wrapper")
		}
	})
}
