package nfsd_test

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
	"github.com/xprtrdma/xprtrdma/xprt/nfsd"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must = nfstest.Must

func newServer(t testing.TB, backend nfsd.Backend, cfg *nfsd.Config) *nfsd.Server {
	t.Helper()
	srv, err := nfsd.New(backend, cfg)
	must(t, err)
	t.Cleanup(func() { must(t, srv.Close()) })
	return srv
}

// A site serves a handler on memlink and on TCP, at addresses that outlast its restarts.
type site struct {
	t        *testing.T
	provider verbs.Provider
	tcpAddr  string
	handler  atomic.Pointer[nfsd.Server]
	stop     func()
}

const rdmaAddr = "127.0.0.1:20049"

func newSite(t *testing.T, srv *nfsd.Server) *site {
	s := &site{t: t, provider: memlink.New(), tcpAddr: "127.0.0.1:0"}
	s.start(srv)
	t.Cleanup(func() { s.stop() })
	return s
}

func (s *site) start(srv *nfsd.Server) {
	s.handler.Store(srv)
	rdmaListener, err := xprt.Listen(s.t.Context(), s.provider, rdmaAddr)
	must(s.t, err)
	tcpListener, err := net.Listen("tcp", s.tcpAddr)
	must(s.t, err)
	s.tcpAddr = tcpListener.Addr().String()
	rdma, tcp := &xprt.Server{Handler: srv}, &stream.Server{Handler: srv}
	var serving sync.WaitGroup
	serving.Go(func() { _ = rdma.Serve(rdmaListener) })
	serving.Go(func() { _ = tcp.Serve(tcpListener) })
	s.stop = func() {
		rdma.Close()
		tcp.Close()
		serving.Wait()
	}
}

func (s *site) mount(t *testing.T, version, proto, dir string) *nfs.FS {
	t.Helper()
	_, port, _ := net.SplitHostPort(s.tcpAddr)
	addr := map[string]string{"rdma": rdmaAddr, "tcp": s.tcpAddr}[proto]
	url := fmt.Sprintf("nfs://%s/%s?vers=%s&proto=%s&mountport=%s", addr, dir, version, proto, port)
	fsys, err := nfs.Mount(t.Context(), url, &nfs.Config{Provider: s.provider, Timeout: time.Minute})
	must(t, err)
	t.Cleanup(func() { fsys.Close() })
	return fsys
}
