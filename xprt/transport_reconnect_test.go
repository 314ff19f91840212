package xprt_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

var reconnectCases = []transportCase{
	{"Resend", testResend},
	{"ServerDisappears", testServerDisappears},
	{"ReconnectGivesUp", testReconnectGivesUp},
}

// Nothing of the old connection survives: not its keys, grant or thresholds.
func testResend(e *env) {
	c, p, l := e.rawServer(nil)
	want := appendOpaque(callMsg(1, testprog.Sink), testprog.Pattern(2000))
	once := null(c)
	once.AtMostOnce = true
	resent := e.start(e.ctx, c, &xprt.Call{Msg: want[:44], Payloads: []xprt.Payload{{Position: 44, Data: testprog.Pattern(2000)}}})
	failed, second := e.start(e.ctx, c, once), e.start(e.ctx, c, withSink(c))
	if m := p.receive(); len(m.Reads) != 0 {
		e.Fatal("the call should fit inline at first")
	}
	p.receive()
	old := p.receive()
	p.run(writeOf(old.Writes[0][0], []byte("half a reply")))

	accepted := e.accept(l, nil)
	p.qp.Close()
	e.wantError(await(e, failed).err, xprt.ErrConnLost, xprt.ErrMayHaveRun)
	p = await(e, accepted)
	m := p.receive()
	if s := c.Stats(); m.XID != 1 || len(m.Reads) != 1 || !bytes.Equal(p.whole(m), want) || s.InFlight != 1 {
		e.Fatalf("the call came again as %+v, with %d in flight", m.Header, s.InFlight)
	}
	p.send(header(1), replyMsg(1))
	e.must(await(e, resent).err)

	if m = p.receive(); m.XID != old.XID {
		e.Fatalf("got XID %#x, want %#x", m.XID, old.XID)
	}
	p.run(writeOf(m.Writes[0][0], testprog.Pattern(8192)))
	p.send(&m.Header, replyMsg(m.XID, 8192))
	if r := await(e, second); r.err != nil || !bytes.Equal(r.reply.Placed[0], testprog.Pattern(8192)) {
		e.Fatalf("the wrong bytes, or %v", r.err)
	}
	e.eventually("the reconnect is counted", func() bool { return c.Stats().Reconnects == 1 })
	if s := c.Stats(); s.Resends != 2 {
		e.Errorf("%d calls were sent again", s.Resends)
	}
}

func testServerDisappears(e *env) {
	c, p, _ := e.rawServer(noReconnect)
	p.exchange(c, 12)
	var calls []<-chan result
	for range 16 {
		calls = append(calls, e.start(e.ctx, c, withSink(c)))
	}
	for range 12 {
		p.receive()
	}
	p.qp.Close()
	for i, ended := range calls {
		err := await(e, ended).err
		if e.wantError(err, xprt.ErrConnLost); errors.Is(err, xprt.ErrMayHaveRun) != (i < 12) {
			e.Errorf("call %d: %v", i, err)
		}
	}
	_, err := c.RoundTrip(e.ctx, null(c))
	e.wantError(err, xprt.ErrConnLost)
}

func testReconnectGivesUp(e *env) {
	c, p, l := e.rawServer(&xprt.Config{Reconnects: 3, MaxBackoff: 10 * time.Millisecond})
	ended := e.start(e.ctx, c, null(c))
	// A handshake alone does not reset the count.
	for range 3 {
		p.receive()
		accepted := e.accept(l, usualPrivate)
		p.qp.Close()
		p = await(e, accepted)
	}
	p.receive()
	p.qp.Close()
	e.wantError(await(e, ended).err, xprt.ErrConnLost, xprt.ErrMayHaveRun)

	ended = e.start(e.ctx, c, null(c))
	for range 3 {
		req, err := l.Accept(e.ctx)
		e.must(err)
		req.Reject()
	}
	err := await(e, ended).err
	if e.wantError(err, xprt.ErrConnLost); errors.Is(err, xprt.ErrMayHaveRun) {
		e.Errorf("a call that was never sent: %v", err)
	}

	accepted := e.accept(l, usualPrivate)
	ended = e.start(e.ctx, c, null(c))
	p = await(e, accepted)
	m := p.receive()
	p.send(&m.Header, replyMsg(m.XID))
	e.must(await(e, ended).err)
}

func testServerRestarts(e *env) {
	g := newGate()
	first, addr := e.serveAt(&xprt.Server{Handler: g}, net.JoinHostPort(e.host, "0"))
	c := e.dial(addr, &xprt.Config{Reconnects: xprt.ReconnectForever, MaxBackoff: 50 * time.Millisecond})
	ended := e.start(e.ctx, c, gated(c))
	await(e, g.entered)
	first.Close()

	e.serveAt(&xprt.Server{}, addr)
	e.must(await(e, ended).err)
	e.call(c, testprog.Echo, 100000)
}

// A rotating provider stands for a name that gives another address at each query.
type rotating struct {
	verbs.Provider
	queries atomic.Int32
}

func (p *rotating) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	if port, isName := strings.CutPrefix(addr, "filer:"); isName {
		addr = fmt.Sprintf("192.0.2.%d:%s", 1+p.queries.Add(1)%2, port)
	}
	return p.Provider.Resolve(ctx, addr, cfg)
}

func TestClientsKeepToOneServer(t *testing.T) {
	inBubble(t, func(e *env) {
		nodes := []*xprt.Server{{}, {}}
		e.serveAt(nodes[0], "192.0.2.2:20049")
		e.serveAt(nodes[1], "192.0.2.1:20049")
		p := &rotating{Provider: e.provider}
		e.provider = p
		c := e.dial("filer", &xprt.Config{Connections: 2})
		for range 3 {
			for _, conn := range nodes[0].Conns() {
				conn.Close()
			}
			synctest.Wait()
			e.call(c, testprog.Null, 0)
		}

		p.queries.Store(0)
		gateway := &stream.ToRDMA{Provider: p, Addr: "filer"}
		defer gateway.Close()
		for range 3 {
			conn, err := gateway.Dial(e.ctx)
			e.must(err)
			defer conn.Close()
		}
		time.Sleep(time.Minute)
		if first, other := nodes[0].Stats(), nodes[1].Stats(); first.Calls != 3 || first.Connections != 5 || other.Connections != 0 {
			e.Errorf("the node that answered has %+v, and the other %+v", first, other)
		}
	})
}
