package xprt_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// These cases hold on TCP too.
var everyWireCases = []transportCase{
	{"Sizes", testSizes},
	{"SeveralPayloads", testSeveralPayloads},
	{"Overlap", testOverlap},
	{"BulkBothWays", testBulkBothWays},
	{"NoAllocation", testNoAllocation},
	{"UnwrittenBytes", testUnwrittenBytes},
	{"ServerRestarts", testServerRestarts},
	{"CallbacksStartCalls", testCallbacksStartCalls},
	{"CancelsUnderLoad", testCancelsUnderLoad},
	{"EachSendingIsSigned", testEachSendingIsSigned},
	{"BadBeforeSend", testBadBeforeSend},
	{"SettledByReply", testSettledByReply},
	{"SettledByLoss", testSettledByLoss},
	{"CloseEndsCalls", testCloseEndsCalls},
	{"Addresses", testAddresses},
}

// Callbacks keep more calls going than there are credits, over several connections.
func testCallbacksStartCalls(e *env) {
	const depth, each = 12, 20
	c := e.dial(e.serve(&xprt.Server{}), &xprt.Config{Connections: 2, Credits: 4})
	ended := make(chan error, depth)
	for i := range depth {
		call, left := testprog.NewCall(dataProcedures[i%len(dataProcedures)], 1<<(i+4)), each
		call.Verify = true
		var next func(*xprt.Reply, error)
		next = func(reply *xprt.Reply, err error) {
			if reply != nil {
				err = call.Check(reply)
				reply.Release()
			}
			if left--; err == nil && left > 0 {
				if err = c.Start(e.ctx, call.Prepare(c.NextXID()), next); err == nil {
					return
				}
			}
			ended <- err
		}
		next(nil, nil)
	}
	for range depth {
		e.must(await(e, ended))
	}
	if conns := c.Conns(); len(conns) != 2 || conns[0].Credits != 4 {
		e.Errorf("the connections are %+v", conns)
	}
}

// A cancelled call's buffer is its caller's at once, and the server never sees what
// the caller then puts there.
func testCancelsUnderLoad(e *env) {
	const size = 600 << 10
	c := e.dial(e.serve(&xprt.Server{Handler: xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		if data, _, err := req.Payload(rpcmsg.MinCallLen); err != nil || !bytes.Equal(data, testprog.Pattern(size)) {
			e.Errorf("the server got the wrong bytes: %v", err)
		}
		resp.Msg = replyMsg(xidOf(req.Msg))
	})}), &xprt.Config{Reconnects: xprt.ReconnectForever, MaxBackoff: 10 * time.Millisecond})
	rounds := 12
	if e.onDevice() {
		rounds = 2
	}
	var wg sync.WaitGroup
	for seed := range uint64(8) {
		wg.Go(func() {
			rng, data := rand.New(rand.NewPCG(seed, 0)), make([]byte, size)
			for i := range rounds {
				copy(data, testprog.Pattern(size))
				call := &xprt.Call{Msg: callMsg(c.NextXID(), 9, size)}
				call.Payloads = []xprt.Payload{{Position: len(call.Msg), Data: data}}
				if i%2 == 0 {
					call.Deadline = time.Now().Add(time.Duration(rng.IntN(3000)) * time.Microsecond)
				}
				reply, err := c.RoundTrip(e.ctx, call)
				if err != nil && (i%2 == 1 || !errors.Is(err, context.DeadlineExceeded)) {
					e.Error(err)
				}
				reply.Release()
				clear(data)
			}
		})
	}
	wg.Wait()
}

func testEachSendingIsSigned(e *env) {
	seen := make(chan uint32, 2)
	handler := xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		data, _, _ := req.Payload(rpcmsg.MinCallLen)
		signature := binary.BigEndian.Uint32(data)
		if seen <- signature; signature == 1 {
			<-ctx.Done()
		}
		resp.Msg = replyMsg(xidOf(req.Msg))
	})
	for _, size := range []int{4, 100000} {
		first, addr := e.serveAt(&xprt.Server{Handler: handler}, net.JoinHostPort(e.host, "0"))
		c := e.dial(addr, &xprt.Config{Reconnects: xprt.ReconnectForever, MaxBackoff: 50 * time.Millisecond})
		call := &xprt.Call{Msg: callMsg(c.NextXID(), 9, uint32(size))}
		call.Payloads = []xprt.Payload{{Position: len(call.Msg), Data: make([]byte, size)}}
		call.BeforeSend = func(call *xprt.Call) error {
			call.Payloads[0].Data[3]++
			return nil
		}
		call.Settled = func(error) { e.Error("Settled was called for a call that succeeded") }
		ended := e.start(e.ctx, c, call)
		before := await(e, seen)
		first.Close()
		e.serveAt(&xprt.Server{Handler: handler}, addr)
		e.must(await(e, ended).err)
		if after := await(e, seen); before != 1 || after < 2 {
			e.Errorf("the signatures were %d and %d", before, after)
		}
	}
}

func testBadBeforeSend(e *env) {
	c, unsigned := e.dial(e.serve(&xprt.Server{}), nil), errors.New("no key")
	for want, hook := range map[error]func(*xprt.Call) error{
		unsigned:            func(*xprt.Call) error { return unsigned },
		xprt.ErrInvalidCall: func(call *xprt.Call) error { call.Msg = words(call.Msg, 0); return nil },
	} {
		call := null(c)
		call.BeforeSend = hook
		_, err := c.RoundTrip(e.ctx, call)
		if e.wantError(err, want); errors.Is(err, xprt.ErrMayHaveRun) {
			e.Errorf("a call that was never sent: %v", err)
		}
	}
	e.call(c, testprog.Null, 0)
}

// cancelUnsettled cancels a call once the gate has it, and returns what its Settled gets.
func (e *env) cancelUnsettled(c *xprt.Client, g *gate) <-chan error {
	e.Helper()
	settled := make(chan error, 2)
	ctx, cancel := context.WithCancel(e.ctx)
	call := gated(c)
	call.Settled = func(err error) { settled <- err }
	ended := e.start(ctx, c, call)
	await(e, g.entered)
	cancel()
	e.wantError(await(e, ended).err, context.Canceled, xprt.ErrMayHaveRun)
	return settled
}

// The cancelled call holds the only credit, so its connection is replaced. It stays open
// all the same, for the reply.
func testSettledByReply(e *env) {
	g := newGate()
	c := e.dial(e.serve(&xprt.Server{Handler: g}), &xprt.Config{Credits: 1})
	settled := e.cancelUnsettled(c, g)
	e.call(c, testprog.Null, 0)
	if len(settled) > 0 {
		e.Fatalf("the call was settled with %v while it ran", <-settled)
	}
	close(g.open)
	e.must(await(e, settled))
	e.eventually("the old connection is closed", func() bool { return c.Stats().Connections == 1 })
	if c.Close(); len(settled) > 0 {
		e.Error("the call was settled twice")
	}
}

func testSettledByLoss(e *env) {
	g := newGate()
	server, addr := e.serveAt(&xprt.Server{Handler: g}, net.JoinHostPort(e.host, "0"))
	settled := e.cancelUnsettled(e.dial(addr, nil), g)
	server.Close()
	if err := await(e, settled); err != nil { // or the handler, whose context has ended, was in time to reply
		e.wantError(err, xprt.ErrConnLost)
	}

	g = newGate()
	c := e.dial(e.serve(&xprt.Server{Handler: g}), nil)
	settled = e.cancelUnsettled(c, g)
	c.Close()
	e.wantError(await(e, settled), net.ErrClosed)
}

func testCloseEndsCalls(e *env) {
	g := newGate()
	c := e.dial(e.serve(&xprt.Server{Handler: g}), &xprt.Config{Credits: 1})
	sent, queued := e.start(e.ctx, c, gated(c)), e.start(e.ctx, c, null(c))
	await(e, g.entered)
	e.must(c.Close())
	e.wantError(await(e, sent).err, net.ErrClosed, xprt.ErrMayHaveRun)
	if err := await(e, queued).err; !errors.Is(err, net.ErrClosed) {
		e.Errorf("the waiting call ended with %v", err)
	}
}

func testAddresses(e *env) {
	var got atomic.Pointer[[2]netip.AddrPort]
	addr := e.serve(&xprt.Server{Handler: xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		got.Store(&[2]netip.AddrPort{req.LocalAddr, req.RemoteAddr})
		resp.Msg = replyMsg(xidOf(req.Msg))
	})})
	c := e.dial(addr, nil)
	e.call(c, testprog.Null, 0)
	if seen := got.Load(); c.RemoteAddr().String() != addr || seen[0].String() != addr || seen[1].Addr() != c.Conns()[0].Verbs.LocalAddr.Addr() {
		e.Errorf("the client of %s reports %v, and the handler saw %v", addr, c.RemoteAddr(), *seen)
	}
}
