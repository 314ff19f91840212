//go:build lab

package mount_test

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-git/go-billy/v5"
	"github.com/go-git/go-billy/v5/osfs"
	nfs "github.com/willscott/go-nfs"
	"github.com/willscott/go-nfs/helpers"

	"github.com/xprtrdma/xprtrdma/integration/internal/nfsmount"
	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/oncrpc"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

const gonfsDir = "examples/gonfs"

func TestGoNFS(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		dir := lab.TempDir(t)
		// The guests share the namespace's port 111, so one server does without it.
		cmd, options := lab.Command(lab.Build(t, gonfsDir), "-provider", g.Provider, "-host", g.Host, dir), "rdma,nolock,mountport=20048"
		if g.Driver == "rxe" {
			cmd, options = lab.NewHost(t).Command(cmd.Path, append([]string{"-rpcbind"}, cmd.Args[1:]...)...), "rdma,nolock"
		}
		lab.StartCommand(t, cmd).WaitFor(t, "over "+g.Provider)
		nfsmount.New(t, g, options, g.Host+":/").CheckWorkload(t, nfsmount.HostShell(dir), 1)
	})
}

func TestGoNFSOnIBV(t *testing.T) {
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		dir := nfsmount.ExportDir(t, g)
		g.Start(t, "exec %s -provider ibv -host %s -port 21049 -mountport 21048 %s", g.Install(t, lab.BuildIBV(t, gonfsDir)), g.Addr, dir).WaitFor(t, "over ibv")
		m := nfsmount.New(t, g, v3Options+",port=21049,mountport=21048", g.Addr+":/") // knfsd has the usual ports
		m.CheckWorkload(t, nfsmount.GuestShell(g, dir), 1)
	})
}

// A meetingFS holds each Open until all the expected ones have arrived.
type meetingFS struct {
	billy.Filesystem
	missing atomic.Int32
	met     chan struct{}
}

func (fs *meetingFS) Open(name string) (billy.File, error) {
	if fs.missing.Add(-1) == 0 {
		close(fs.met)
	}
	select {
	case <-fs.met:
		return fs.Filesystem.Open(name)
	case <-time.After(30 * time.Second):
		return nil, fmt.Errorf("%d calls have not arrived", fs.missing.Load())
	}
}

// On one TCP connection, go-nfs runs one call at a time.
func TestGoNFSRunsCallsAtOnce(t *testing.T) {
	const calls = 32
	lab.Each(t, func(t *testing.T, g *lab.Guest) {
		fs := &meetingFS{Filesystem: osfs.New(t.TempDir()), met: make(chan struct{})}
		fs.missing.Store(calls)
		if err := os.WriteFile(filepath.Join(fs.Root(), "file"), make([]byte, calls*4096), 0o644); err != nil {
			t.Fatal(err)
		}
		server := &nfs.Server{Handler: helpers.NewCachingHandler(helpers.NewNullAuthHandler(fs), 16), ID: [8]byte{1}}
		tcp, rdma := listenTCP(t, g, 20048), stream.Listen(listen(t, g), &stream.Config{Binding: nfsbind.New(nil)})
		serve(t, func() error { return server.Serve(tcp) }, tcp.Close)
		serve(t, func() error { return server.Serve(rdma) }, rdma.Close)

		m := mountV3(t, g)
		m.Run(t, fmt.Sprintf("fio --name=read --filename=file --readonly --rw=read --bs=4k --direct=1 --ioengine=libaio --iodepth=%d --thread", calls))
		if n := fs.missing.Load(); n != 0 {
			t.Errorf("the server saw %d READs, want %d", calls-n, calls)
		}
		m.CheckHealthy(t, 1)
	})
}

// A slowHandler takes 10 ms over each call.
type slowHandler struct{ nfs.Handler }

func (h slowHandler) FromHandle(handle []byte) (billy.Filesystem, []string, error) {
	time.Sleep(10 * time.Millisecond)
	return h.Handler.FromHandle(handle)
}

// BenchmarkSlowGoNFS times a burst of GETATTRs on one connection. It needs no guest.
func BenchmarkSlowGoNFS(b *testing.B) {
	fs, p := osfs.New(b.TempDir()), iwarp.New(nil)
	handler := slowHandler{helpers.NewCachingHandler(helpers.NewNullAuthHandler(fs), 16)}
	l, err := xprt.Listen(b.Context(), p, "127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	rdma := stream.Listen(l, &stream.Config{Binding: nfsbind.New(nil)})
	serve(b, func() error { return nfs.Serve(rdma, handler) }, rdma.Close)
	conn, err := xprt.Dial(b.Context(), p, rdma.Addr().String(), nil)
	if err != nil {
		b.Fatal(err)
	}
	defer conn.Close()
	client, root := oncrpc.NewClient(conn, 100003, 3, nil), handler.ToHandle(fs, nil)
	for _, calls := range []int{1, 32} {
		b.Run(fmt.Sprint("calls=", calls), func(b *testing.B) {
			for b.Loop() {
				var burst sync.WaitGroup
				for range calls {
					burst.Go(func() {
						var status uint32
						if err := client.Call(b.Context(), 1, &root, &status); err != nil || status != 0 {
							b.Errorf("GETATTR: status %d, %v", status, err)
						}
					})
				}
				burst.Wait()
			}
		})
	}
}
