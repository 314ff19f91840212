package verbstest

import (
	"context"
	"errors"
	"net"
	"slices"
	"unsafe"

	"github.com/xprtrdma/xprtrdma/verbs"
)

var setupCases = []testCase{
	{"Setup/Info", testInfo},
	{"Setup/PrivateData", testPrivateData},
	{"Setup/ClientSendsFirst", func(e *env) { testSendsFirst(e, false) }},
	{"Setup/ServerSendsFirst", func(e *env) { testSendsFirst(e, true) }},
	{"Setup/Reject", func(e *env) { testReject(e, verbs.ConnRequest.Reject) }},
	{"Setup/CloseRejects", func(e *env) {
		testReject(e, func(req verbs.ConnRequest) { e.open(req, verbs.QPConfig{}).close() })
	}},
	{"Setup/Refused", testRefused},
	{"Setup/BadAddress", testBadAddress},
	{"Setup/CancelConnect", testCancelConnect},
	{"Setup/CancelAccept", testCancelAccept},
	{"Setup/CloseListener", testCloseListener},
	{"Setup/ManyConnections", testManyConnections},
	{"Setup/Alloc", testAlloc},
}

func testInfo(e *env) {
	client, server := e.connectWith(verbs.QPConfig{SendDepth: 16, RecvDepth: 8}, usual, usual)
	l, c, s := e.listener.Info(), client.qp.Info(), server.qp.Info()
	if l.Provider == nil || l.LocalAddr.Port() == 0 {
		e.Errorf("the listener has provider %v and address %v", l.Provider, l.LocalAddr)
	}
	if c.RemoteAddr != l.LocalAddr || s.LocalAddr != l.LocalAddr || s.RemoteAddr.Addr() != c.LocalAddr.Addr() {
		e.Errorf("listening on %v, the client sees %v to %v and the server %v to %v",
			l.LocalAddr, c.LocalAddr, c.RemoteAddr, s.RemoteAddr, s.LocalAddr)
	}
	for _, info := range []verbs.Info{c, s} {
		if info.Provider.Name() == "auto" || info.Registration == "" {
			e.Errorf("provider %q, registration %q", info.Provider.Name(), info.Registration)
		}
		caps := info.Caps
		for _, op := range []verbs.Opcode{verbs.OpSend, verbs.OpWrite, verbs.OpRead, verbs.OpRegMR, verbs.OpLocalInv} {
			if !caps.Ops.Has(op) {
				e.Errorf("the queue pair has no %v", op)
			}
		}
		if min(caps.SendDepth, caps.RecvDepth, caps.MaxSGE, caps.MaxReadSGE) < 1 {
			e.Errorf("a limit is below 1: %+v", caps)
		}
	}
	if err := client.qp.Err(); err != nil {
		e.Errorf("Err of an open connection is %v", err)
	}
	if a, b := client.allocMR(), client.allocMR(); a.ID() == b.ID() {
		e.Errorf("two MRs have ID %d", a.ID())
	}
}

func testPrivateData(e *env) {
	for _, size := range []int{0, 8, 56} {
		ask := verbs.ConnParam{PrivateData: e.fill(make([]byte, size)), ResponderResources: 4, InitiatorDepth: 2}
		answer := verbs.ConnParam{PrivateData: e.fill(make([]byte, size)), ResponderResources: 2, InitiatorDepth: 4}
		check := func(who string, got, want verbs.ConnParam) {
			padded := append(slices.Clone(want.PrivateData), make([]byte, max(len(got.PrivateData)-size, 0))...)
			e.equal("the private data that "+who+" has", got.PrivateData, padded)
			if got.ResponderResources != want.ResponderResources || got.InitiatorDepth != want.InitiatorDepth {
				e.Errorf("%s sees a peer that serves %d Reads and issues %d, want %d and %d", who,
					got.ResponderResources, got.InitiatorDepth, want.ResponderResources, want.InitiatorDepth)
			}
		}
		client := e.resolve(verbs.QPConfig{})
		req, result := e.dial(e.ctx, client, ask)
		stated := req.Info().Peer
		server := e.open(req, verbs.QPConfig{})
		e.must(server.qp.Connect(e.ctx, answer))
		e.must(await(e, "Connect", result))
		check("the request", stated, ask)
		check("the server", server.qp.Info().Peer, ask)
		check("the client", client.qp.Info().Peer, answer)
	}
}

// testSendsFirst sends the moment that Connect returns, into a Receive that was
// posted before the connection opened.
func testSendsFirst(e *env, serverFirst bool) {
	client := e.resolve(verbs.QPConfig{})
	atClient := client.alloc(64)
	client.postRecv(atClient)
	req, dialled := e.dial(e.ctx, client, usual)
	server := e.open(req, verbs.QPConfig{})
	atServer := server.alloc(64)
	server.postRecv(atServer)

	from, to, got := client, server, atServer
	if serverFirst {
		from, to, got = server, client, atClient
	}
	msg := from.random(64)
	first, second := dialled, e.start(func() error { return server.qp.Connect(e.ctx, usual) })
	if serverFirst {
		first, second = second, first
	}
	e.must(await(e, "the sender's Connect", first))
	from.do(send(msg))
	to.received()
	e.equal("the first message", got, msg)
	e.must(await(e, "the receiver's Connect", second))
}

func testReject(e *env, reject func(verbs.ConnRequest)) {
	client := e.resolve(verbs.QPConfig{})
	client.postRecv(client.alloc(8))
	req, result := e.dial(e.ctx, client, usual)
	reject(req)
	e.wantErr("Connect", await(e, "Connect", result), verbs.ErrRejected)
	client.failed()
	client.flushed(&client.recvs)

	client, server := e.connect()
	client.ping(server)
}

func testRefused(e *env) {
	e.listen() // keeps the host reachable
	l, err := e.Server.Listen(e.ctx, e.Addr)
	e.must(err)
	addr := l.Info().LocalAddr.String()
	if twin, err := e.Server.Listen(e.ctx, addr); err == nil {
		twin.Close()
		e.Errorf("two listeners share %s", addr)
	}
	e.must(l.Close())
	qp, err := e.Client.Resolve(e.ctx, addr, verbs.QPConfig{})
	if err == nil {
		e.newEnd(qp)
		err = qp.Connect(e.ctx, usual)
	}
	e.wantErr("connecting to a closed port", err, verbs.ErrRefused)
}

func testBadAddress(e *env) {
	host, _, err := net.SplitHostPort(e.Addr)
	e.must(err)
	for _, addr := range []string{"[" + host, net.JoinHostPort(host, "65536"), net.JoinHostPort(host, "-1")} {
		if l, err := e.Server.Listen(e.ctx, addr); err == nil {
			l.Close()
			e.Errorf("Listen took %q", addr)
		}
		if qp, err := e.Client.Resolve(e.ctx, addr, verbs.QPConfig{}); err == nil {
			qp.Close()
			e.Errorf("Resolve took %q", addr)
		}
	}
}

func testCancelConnect(e *env) {
	ctx, cancel := context.WithCancel(e.ctx)
	defer cancel()
	client := e.resolve(verbs.QPConfig{})
	req, result := e.dial(ctx, client, usual)
	defer req.Reject()
	cancel()
	e.wantErr("Connect", await(e, "Connect to give up", result), context.Canceled)
	client.failed()
}

func testCancelAccept(e *env) {
	l := e.listen()
	ctx, cancel := context.WithCancel(e.ctx)
	result := e.start(func() error { _, err := l.Accept(ctx); return err })
	cancel()
	e.wantErr("Accept", await(e, "Accept to give up", result), context.Canceled)
	client, server := e.connect()
	client.ping(server)
}

func testCloseListener(e *env) {
	client, server := e.connect()
	l := e.listener
	result := e.start(func() error { _, err := l.Accept(e.ctx); return err })
	e.must(l.Close())
	e.wantErr("a waiting Accept", await(e, "Accept to return", result), net.ErrClosed)
	_, err := l.Accept(e.ctx)
	e.wantErr("Accept after Close", err, net.ErrClosed)
	client.ping(server)
	server.ping(client)
}

// testManyConnections dials all at once, and checks that each connection
// carries its own traffic and outlives the others.
func testManyConnections(e *env) {
	const n = 8
	var clients, servers [n]*end
	var results []<-chan error
	for i := range clients {
		clients[i] = e.resolve(verbs.QPConfig{})
	}
	for i, c := range clients {
		results = append(results, e.start(func() error {
			return c.qp.Connect(e.ctx, verbs.ConnParam{PrivateData: []byte{byte(i)}})
		}))
	}
	for range n {
		req, err := e.listener.Accept(e.ctx)
		e.must(err)
		id := req.Info().Peer.PrivateData
		server := e.open(req, verbs.QPConfig{})
		if len(id) == 0 || id[0] >= n || servers[id[0]] != nil {
			e.Fatalf("a request has private data %x", id)
		}
		servers[id[0]] = server
		e.must(server.qp.Connect(e.ctx, verbs.ConnParam{}))
	}
	for i, result := range results {
		e.must(await(e, "Connect", result))
		clients[i].ping(servers[i])
		clients[i].close()
	}
}

func testAlloc(e *env) {
	for _, size := range []int{1, 7, 8, 100, 4097, 1 << 20} {
		for range 2 { // the second may be the first again
			buf, err := e.Client.Alloc(size)
			e.must(err)
			e.equal("new memory", buf, make([]byte, size))
			if uintptr(unsafe.Pointer(&buf[0]))%8 != 0 {
				e.Errorf("Alloc(%d) is not aligned to 8", size)
			}
			e.Client.Free(e.fill(buf))
		}
	}
	if _, err := e.Client.Alloc(-1); err == nil || errors.Is(err, errors.ErrUnsupported) {
		e.Errorf("Alloc(-1) gave error %v", err)
	}
}
