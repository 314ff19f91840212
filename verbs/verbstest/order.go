package verbstest

import (
	"bytes"
	"slices"

	"github.com/xprtrdma/xprtrdma/verbs"
)

var orderCases = []testCase{
	{"Order/Sends", testSendOrder},
	{"Order/Followed", testFollowed},
	{"Order/Writes", testWriteOrder},
	{"Order/ReadSeesWrite", testReadSeesWrite},
	{"Order/Fence", testFence},
	{"Order/Mixed", testMixedOrder},
	{"Order/ReadDepth", testReadDepth},
	{"Order/RegisterThenSend", testRegisterThenSend},
}

func testSendOrder(e *env) {
	client, server := e.connect()
	n := min(64, client.caps.SendDepth, server.caps.RecvDepth)
	out, in := client.slots(n, 9000), server.slots(n, 9000)
	server.postRecv(in...)
	for i := range out {
		out[i] = out[i][:i*2311%9000]
		client.post(with(verbs.Signaled, send(out[i])))
	}
	for i := range in {
		e.equal("a message", in[i][:server.received().Len], out[i])
	}
}

// testFollowed ends a chain with a request that has no handler. A consumer that
// waited for the completion after the one before it would wait for ever.
func testFollowed(e *env) {
	client, server := e.connect()
	n := min(32, client.caps.SendDepth, server.caps.RecvDepth)
	server.postRecv(server.slots(n-1, 4)...)
	_, err := server.qp.PostRecv(&verbs.RecvWR{Buf: server.alloc(4)})
	e.must(err)
	var chain []*verbs.SendWR
	for _, b := range client.slots(n, 4) {
		chain = append(chain, with(verbs.Signaled, send(b)))
	}
	client.post(chain...)
	for _, wr := range chain {
		client.sent(wr)
	}
	for range n - 1 {
		server.received()
	}
	for _, x := range []*end{client, server} {
		x.mu.Lock()
		if x.followed {
			e.Error("the last completion that had a handler was marked Followed")
		}
		x.mu.Unlock()
	}
}

// testWriteOrder overwrites a long Write with a short one. Both are in place
// when the Send behind them arrives.
func testWriteOrder(e *env) {
	client, server := e.connect()
	target, long, short := server.alloc(200_000), client.random(200_000), client.random(100)
	r := server.expose(target, verbs.RemoteWrite)
	server.postRecv(server.alloc(1))
	client.post(rdma(verbs.OpWrite, r, 0, long), rdma(verbs.OpWrite, r, len(long)-len(short), short), send())
	server.received()
	e.equal("the target", target, slices.Concat(long[:len(long)-len(short)], short))
}

func testReadSeesWrite(e *env) {
	client, server := e.connect()
	out, back := client.random(100_000), client.alloc(100_000)
	r := server.expose(server.alloc(len(out)), verbs.RemoteRead|verbs.RemoteWrite)
	client.do(rdma(verbs.OpWrite, r, 0, out), rdma(verbs.OpRead, r, 0, back))
	e.equal("what was read back", back, out)
}

// testFence sends what a Read fetches and then overwrites its source, all in
// one chain.
func testFence(e *env) {
	client, server := e.connect()
	const size = 300_000
	source, echo, sink, fresh := server.random(size), server.alloc(size), client.alloc(size), client.random(size)
	want := bytes.Clone(source)
	r := server.expose(source, verbs.RemoteRead|verbs.RemoteWrite)
	server.postRecv(echo)
	client.do(rdma(verbs.OpRead, r, 0, sink), with(verbs.Fence, send(sink)))
	server.received()
	e.equal("a Send fenced behind a Read", echo, want)

	client.do(rdma(verbs.OpRead, r, 0, e.fill(sink)), with(verbs.Fence, rdma(verbs.OpWrite, r, 0, fresh)))
	e.equal("a Read with a fenced Write behind it", sink, want)

	mr := client.allocMR()
	client.register(mr, sink, verbs.RemoteWrite)
	client.do(rdma(verbs.OpRead, r, 0, sink), &verbs.SendWR{Op: verbs.OpLocalInv, Flags: verbs.Fence, MR: mr})
	e.equal("a Read with a fenced LOCAL_INV behind it", sink, fresh)
}

// testMixedOrder queues quick requests behind slow ones. They complete in turn.
func testMixedOrder(e *env) {
	client, server := e.connect()
	source := server.expose(server.random(100_000), verbs.RemoteRead)
	target := server.expose(server.alloc(8), verbs.RemoteWrite)
	small := client.alloc(8)
	var chain []*verbs.SendWR
	for _, sink := range client.slots(4, 100_000) {
		mr := client.allocMR()
		client.mapWhole(mr, client.alloc(8), verbs.RemoteRead)
		server.postRecv(server.alloc(8))
		chain = append(chain, rdma(verbs.OpRead, source, 0, sink), &verbs.SendWR{Op: verbs.OpRegMR, MR: mr},
			send(small), rdma(verbs.OpWrite, target, 0, small), &verbs.SendWR{Op: verbs.OpLocalInv, MR: mr})
	}
	for _, wr := range chain {
		wr.Flags = verbs.Signaled
	}
	client.post(chain...)
	for _, wr := range chain {
		client.sent(wr)
	}
}

// testReadDepth has each side post many more Reads than the other serves.
func testReadDepth(e *env) {
	client, server := e.connectWith(verbs.QPConfig{},
		verbs.ConnParam{ResponderResources: 2, InitiatorDepth: 8},
		verbs.ConnParam{ResponderResources: 1, InitiatorDepth: 2})
	for _, pair := range [][2]*end{{client, server}, {server, client}} {
		from, to := pair[0], pair[1]
		const size = 5000
		sinks := from.slots(min(32, from.caps.SendDepth), size)
		source := to.random(len(sinks) * size)
		r := to.expose(source, verbs.RemoteRead)
		var chain []*verbs.SendWR
		for i, sink := range sinks {
			chain = append(chain, rdma(verbs.OpRead, r, i*size, sink))
		}
		from.do(chain...)
		e.equal("the Reads", slices.Concat(sinks...), source)
	}
}

// testRegisterThenSend is an RPC's pattern: a key works as soon as the Send
// behind its REG_MR arrives. It goes on until the key's 8-bit tag has wrapped.
func testRegisterThenSend(e *env) {
	client, server := e.connect()
	mr, target := client.allocMR(), client.alloc(64)
	atClient, atServer, data := client.alloc(1), server.alloc(1), server.alloc(64)
	for round := range 260 {
		r := client.mapWhole(mr, target, verbs.RemoteWrite)
		client.postRecv(atClient)
		server.postRecv(atServer)
		client.do(&verbs.SendWR{Op: verbs.OpRegMR, MR: mr}, send())
		server.received()
		reply := send()
		if round%2 == 0 && client.caps.RemoteInvalidation && server.caps.Ops.Has(verbs.OpSendWithInv) {
			reply.Op, reply.InvalidateKey = verbs.OpSendWithInv, r.Key
		}
		server.do(rdma(verbs.OpWrite, r, 0, e.fill(data)), reply)
		if client.received().Flags&verbs.WithInv == 0 {
			client.invalidate(mr)
		}
		e.equal("the reply's data", target, data)
	}
}
