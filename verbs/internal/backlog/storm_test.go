package backlog_test

import (
	"context"
	"flag"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/backlog"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/memlink"
)

var stormSize = flag.Int("storm", 2000, "how many connections TestStorm dials at once")

var small = verbs.QPConfig{SendDepth: 1, RecvDepth: 1}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// serve accepts every connection until l is closed, and then closes them.
func serve(l verbs.Listener) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	for {
		req, err := l.Accept(ctx)
		if err != nil {
			return
		}
		wg.Go(func() {
			if qp, err := req.Open(small); err == nil {
				defer qp.Close()
				_ = qp.Connect(ctx, verbs.ConnParam{}) // the dialler reports a failure
				<-ctx.Done()
			}
		})
	}
}

// pipes is a network in memory with one port, on which simulated time can pass.
type pipes struct {
	conns  chan net.Conn
	closed chan struct{}
}

func (*pipes) Name() string   { return "pipes" }
func (*pipes) Addr() net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(addr)) }

func (p *pipes) Dial(context.Context, string) (net.Conn, error) {
	near, far := net.Pipe()
	p.conns <- far
	return near, nil
}

func (p *pipes) Listen(context.Context, string) (net.Listener, error) {
	p.conns, p.closed = make(chan net.Conn), make(chan struct{})
	return p, nil
}

func (p *pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-p.conns:
		return conn, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

func (p *pipes) Close() error {
	close(p.closed)
	return nil
}

const addr = "192.0.2.2:20049"

// TestStorm dials all at once, with no second try: first to a new server, and then
// to the one that replaces it. The soak does the same on real sockets.
func TestStorm(t *testing.T) {
	for name, providers := range map[string]func() (client, server verbs.Provider){
		"iwarp": func() (verbs.Provider, verbs.Provider) {
			p := iwarp.New(&iwarp.Config{Network: new(pipes), MaxHandshakes: backlog.DefaultLimit})
			return p, p
		},
		"roce": func() (verbs.Provider, verbs.Provider) {
			n := simnet.New(simnet.Config{})
			return n.Provider("192.0.2.1", nil), n.Provider("192.0.2.2", nil)
		},
		"memlink": func() (verbs.Provider, verbs.Provider) {
			p := memlink.New()
			return p, p
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				client, server := providers()
				for range 2 {
					storm(t, client, server)
				}
				time.Sleep(time.Minute) // for the streams that linger
			})
		})
	}
}

func storm(t *testing.T, client, server verbs.Provider) {
	l, err := server.Listen(t.Context(), addr)
	if err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { serve(l) })
	qps := dialAll(t, client)
	l.Close()
	for qp := range qps {
		wg.Go(func() { qp.Close() })
	}
}

func dialAll(t *testing.T, p verbs.Provider) <-chan verbs.QP {
	qps, failures := make(chan verbs.QP, *stormSize), make(chan error, *stormSize)
	var wg sync.WaitGroup
	for range *stormSize {
		wg.Go(func() {
			qp, err := p.Resolve(t.Context(), addr, small)
			if err == nil {
				qps <- qp
				err = qp.Connect(t.Context(), verbs.ConnParam{})
			}
			if err != nil {
				failures <- err
			}
		})
	}
	wg.Wait()
	close(qps)
	if n := len(failures); n > 0 {
		t.Errorf("%d of them failed, the first with: %v", n, <-failures)
	}
	return qps
}
