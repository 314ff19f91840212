package stream_test

import (
	"bytes"
	"context"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/rpcrdma"
	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
	"github.com/xprtrdma/xprtrdma/xprt/stream"
)

// These tests hold what Linux's client needs of a gateway.

func TestVersions(t *testing.T) {
	ok := xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) { resp.Msg = success(xidOf(req.Msg)) })
	client := dialTCP(t, serveTCP(t, &stream.Server{Handler: stream.Versions(ok, nfsProgram, 3, 4)}))
	call := func(program, version uint32) []byte {
		return (&rpcmsg.Call{XID: 1, Method: rpcmsg.Method{Program: program, Version: version}}).Append(nil)
	}
	mismatch := append(refusal(1, rpcmsg.ProgMismatch), words(3, 4)...)
	for version, want := range map[uint32][]byte{2: mismatch, 3: success(1), 4: success(1), 5: mismatch} {
		client.exchange(t, call(nfsProgram, version), want)
	}
	client.exchange(t, call(100005, 1), success(1))
	client.exchange(t, call(nfsProgram, 2)[:28], refusal(1, rpcmsg.GarbageArgs))
}

func TestDisconnectAll(t *testing.T) {
	l := listenTCP(t)
	g := toTCP(t, l.Addr().String())
	g.DisconnectAll = true
	addr := serveTCP(t, &stream.Server{Handler: g})
	client := dialTCP(t, addr)
	client.put(t, remove(1))
	server := accept(t, l)
	server.expect(t, remove(1))
	server.Close()
	client.expectEnd(t)

	l.Close()
	client = dialTCP(t, addr)
	client.exchange(t, null(2), refusal(2, rpcmsg.SystemErr))
	client.put(t, remove(3))
	client.expectEnd(t)
}

func TestToRDMANeverRepeatsAGSSCall(t *testing.T) {
	var calls atomic.Int32
	f := newFabric(t)
	f.serve(t, xprt.HandlerFunc(func(ctx context.Context, req *xprt.Request, resp *xprt.Response) {
		if calls.Add(1) == 1 {
			_ = req.Conn.Close()
			<-ctx.Done()
		}
		resp.Msg = success(xidOf(req.Msg))
	}))
	addr := serveTCP(t, &stream.Server{Handler: toRDMA(t, f)})
	signed := func(sequence uint32) []byte {
		const version, data, integrity = 1, 0, 2
		cred := rpcmsg.Auth{Flavor: rpcmsg.AuthGSS, Body: words(version, data, sequence, integrity, 0)}
		return (&rpcmsg.Call{XID: 1, Method: rpcmsg.Method{Program: nfsProgram, Version: 4, Procedure: 1}, Cred: cred}).Append(nil)
	}
	client := dialTCP(t, addr)
	client.put(t, signed(1))
	client.expectEnd(t)
	dialTCP(t, addr).exchange(t, signed(2), success(1))
	if n := calls.Load(); n != 2 {
		t.Errorf("the server got %d calls, and the client sent 2", n)
	}
}

// The backchannel has no chunks, so a session's callbacks must fit inline, whatever
// stands between the gateway and the NFS binding.
func TestCallbackSizesAreLoweredThroughAWrapper(t *testing.T) {
	const opCreateSession, asked, fits = 43, 64 << 10, 8192 - rpcrdma.MinHeaderLen
	createSession := func(back uint32) []byte {
		header := rpcmsg.Call{XID: 1, Method: rpcmsg.Method{Program: nfsProgram, Version: 4, Procedure: 1}}
		return slices.Concat(header.Append(nil), words(0, 1, 1, opCreateSession, 0, 7, 1, 0),
			words(0, asked, asked, 4096, 8, 16, 0), words(0, back, back, 0, 2, 1, 0), words(0x40000000, 0))
	}
	got := make(chan []byte, 1)
	f := newFabric(t)
	f.serve(t, xprt.HandlerFunc(func(_ context.Context, req *xprt.Request, resp *xprt.Response) {
		got <- slices.Clone(req.Msg)
		resp.Msg = refusal(1, rpcmsg.ProcUnavail)
	}))
	g := toRDMA(t, f)
	g.Binding = struct{ xprt.Binding }{nfsbind.New(nil)}
	dialTCP(t, serveTCP(t, &stream.Server{Handler: g})).exchange(t, createSession(asked), refusal(1, rpcmsg.ProcUnavail))
	if call := <-got; !bytes.Equal(call, createSession(fits)) {
		t.Errorf("the server got %x", call)
	}
}
