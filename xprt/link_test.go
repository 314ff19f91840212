package xprt_test

import (
	"io"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/xprt"
)

func onIWARP(t *testing.T) *env {
	return newEnv(t, network{name: "iwarp", open: func(bool) (verbs.Provider, string) { return iwarp.New(nil), "127.0.0.1" }})
}

// A link is a TCP proxy that can fail.
type link struct {
	// silent makes it swallow everything, the end of a connection too, so that
	// TCP sees nothing wrong.
	silent atomic.Bool

	// left is how many more bytes pass towards the server and towards the client
	// before a connection is cut, once.
	left [2]atomic.Int64
}

// proxy returns a link to addr, and its address.
func (e *env) proxy(addr string) (*link, string) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	e.must(err)
	k := new(link)
	k.left[0].Store(math.MaxInt64)
	k.left[1].Store(math.MaxInt64)
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			near, err := l.Accept()
			if err != nil {
				return
			}
			defer near.Close()
			far, err := net.Dial("tcp", addr)
			if err != nil {
				return
			}
			defer far.Close()
			wg.Go(func() { k.carry(far, near, &k.left[0]) })
			wg.Go(func() { k.carry(near, far, &k.left[1]) })
		}
	})
	e.Cleanup(func() { l.Close(); wg.Wait() })
	return k, l.Addr().String()
}

func (k *link) carry(to, from net.Conn, left *atomic.Int64) {
	buf := make([]byte, 32<<10)
	for {
		n, err := from.Read(buf)
		if k.silent.Load() {
			_, _ = io.Copy(io.Discard, from) // until it is closed
			return
		}
		if over := -left.Add(-int64(n)); over > 0 {
			n, err = n-int(over), io.EOF
			left.Store(math.MaxInt64)
		}
		if _, failed := to.Write(buf[:n]); err != nil || failed != nil {
			to.Close()
			from.Close()
			return
		}
	}
}

func TestSilentPeerOnIWARP(t *testing.T) {
	const keepAlive = 100 * time.Millisecond
	e := onIWARP(t)
	server := &xprt.Server{KeepAlive: keepAlive}
	link, addr := e.proxy(e.serve(server))
	c := e.dial(addr, &xprt.Config{KeepAlive: keepAlive, Reconnects: xprt.ReconnectForever})
	e.call(c, testprog.Echo, 10000)
	link.silent.Store(true)
	e.eventually("both sides have given up", func() bool {
		a, b := c.Stats(), server.Stats()
		return a.Connections+a.MRs+b.Connections == 0 && b.Memory == 0
	})
	link.silent.Store(false)
	e.call(c, testprog.Echo, 10000)
}

// The cuts fall in frame headers, in the Send, and in the Read's or Write's data.
func TestLinkCutInMessage(t *testing.T) {
	const size = 100000
	e := onIWARP(t)
	link, addr := e.proxy(e.serve(&xprt.Server{}))
	c := e.dial(addr, &xprt.Config{KeepAlive: -1})
	e.call(c, testprog.Null, 0) // the handshake has passed the proxy
	cuts := uint64(0)
	for way := range link.left {
		for _, at := range []int64{0, 1, 10, 30, 60, 100, 150, 1000, 64800, size, size + 60} {
			link.left[way].Store(at)
			e.call(c, []uint32{testprog.Echo, testprog.Long}[cuts%2], size)
			cuts++
		}
	}
	if s := c.Stats(); s.Resends != cuts || s.Errors != 0 || s.MRsInUse != 0 {
		t.Errorf("after %d cuts: %+v", cuts, s)
	}
}
