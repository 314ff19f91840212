package verbstest

import (
	"errors"
	"slices"
	"strings"

	"github.com/xprtrdma/xprtrdma/verbs"
)

var postCases = []testCase{
	{"Post/Checks", testPostChecks},
	{"Post/Unsupported", testUnsupported},
	{"Post/BeforeConnect", testBeforeConnect},
	{"Post/BadChain", testBadChain},
	{"Post/SendQueueFull", testSendQueueFull},
	{"Post/RecvQueueFull", testRecvQueueFull},
	{"Post/Signalling", testSignalling},
	{"Post/NoHandler", testNoHandler},
	{"Post/Deferred", testDeferred},
}

// refuses posts wr, which must fail with want.
func (q *queues) refuses(what string, wr *verbs.SendWR, want error) error {
	q.e.Helper()
	_, err := q.tryPost(with(verbs.Signaled, wr))
	q.e.wantErr("posting "+what, err, want)
	return err
}

func testPostChecks(e *env) {
	client, server := e.connect()
	caps := client.caps
	r := server.expose(server.alloc(4096), verbs.RemoteRead|verbs.RemoteWrite)
	buf := client.alloc(caps.MaxInline + 16)
	bad := map[string]*verbs.SendWR{
		"a Send with too many buffers":  send(client.slots(caps.MaxSGE+1, 1)...),
		"a Write with too many buffers": rdma(verbs.OpWrite, r, 0, client.slots(caps.MaxSGE+1, 1)...),
		"a Read with too many buffers":  rdma(verbs.OpRead, r, 0, client.slots(caps.MaxReadSGE+1, 1)...),
		"too much inline data":          with(verbs.Inline, send(buf[:caps.MaxInline+1])),
		"an inline Read":                with(verbs.Inline, rdma(verbs.OpRead, r, 0, buf[:1])),
		"a REG_MR with no MR":           {Op: verbs.OpRegMR},
		"a LOCAL_INV with no MR":        {Op: verbs.OpLocalInv},
		"a LOCAL_INV of the peer's MR":  {Op: verbs.OpLocalInv, MR: server.allocMR()},
	}
	for _, op := range []verbs.Opcode{verbs.OpCompareSwap, verbs.OpFetchAdd} {
		if caps.Ops.Has(op) {
			bad["a short "+op.String()] = rdma(op, r, 0, buf[:4])
			bad["a long "+op.String()] = rdma(op, r, 0, buf[:16])
			bad["a misaligned "+op.String()] = rdma(op, r, 4, buf[:8])
		}
	}
	for what, wr := range bad {
		_ = client.refuses(what, wr, verbs.ErrInvalidRequest)
	}
	if _, err := client.allocMR().Map(nil, verbs.RemoteRead); err == nil {
		e.Error("Map took an empty buffer")
	}
	client.ping(server)
}

// refusesUnsupported checks every opcode that the queue pair does not claim.
func (q *queues) refusesUnsupported(to *verbs.Destination) {
	buf := q.alloc(8)
	for op := range verbs.OpLocalInv + 1 {
		if q.caps.Ops.Has(op) {
			continue
		}
		err := q.refuses(op.String(), &verbs.SendWR{Op: op, SGL: [][]byte{buf}, To: to}, errors.ErrUnsupported)
		if !strings.Contains(err.Error(), op.String()) {
			q.e.Errorf("the refusal of %v does not name it: %v", op, err)
		}
	}
	for _, op := range []verbs.Opcode{verbs.OpRecv, verbs.OpRecvWriteImm, 32, 255} {
		if _, err := q.tryPost(&verbs.SendWR{Op: op, To: to}); err == nil {
			q.e.Errorf("PostSend took %v", op)
		}
	}
}

func testUnsupported(e *env) {
	client, server := e.connect()
	client.refusesUnsupported(nil)
	if !client.caps.Detach {
		wr := &verbs.SendWR{Op: verbs.OpLocalInv, Flags: verbs.Signaled | verbs.Detach, MR: client.allocMR()}
		if _, err := client.tryPost(wr); err == nil {
			e.Error("PostSend took Detach, which is not among the capabilities")
		}
	}
	client.ping(server)
}

func testBeforeConnect(e *env) {
	client := e.resolve(verbs.QPConfig{})
	if _, err := client.tryPost(send(client.alloc(8))); err == nil {
		e.Error("PostSend worked before Connect")
	}
	client.postRecv(client.slots(2, 8)...)
	client.close() // must flush them
}

func testBadChain(e *env) {
	client, server := e.connect()
	out, in := client.slots(4, 16), server.slots(3, 16)
	server.postRecv(in...)
	chain := []*verbs.SendWR{
		send(out[0]), with(verbs.Signaled, send(out[1])),
		with(verbs.Signaled, send(client.slots(client.caps.MaxSGE+1, 1)...)),
		with(verbs.Signaled, send(out[2])),
	}
	bad, err := client.tryPost(chain...)
	e.wantErr("PostSend", err, verbs.ErrInvalidRequest)
	if bad != chain[2] {
		e.Fatalf("PostSend blames request %d, want 2", slices.Index(chain, bad))
	}
	client.sent(chain[1])
	client.do(send(out[3]))
	for i, want := range [][]byte{out[0], out[1], out[3]} {
		server.received()
		e.equal("a message", in[i], want)
	}
}

var shallow = verbs.QPConfig{SendDepth: 8, RecvDepth: 8}

func testSendQueueFull(e *env) {
	client, server := e.connectWith(shallow, usual, usual)
	r, buf := server.expose(server.alloc(8), verbs.RemoteWrite), client.alloc(8)
	depth := client.caps.SendDepth
	for range 3 {
		// One chain, so that no request can complete before the last is tried.
		var chain []*verbs.SendWR
		for range depth + 2 {
			chain = append(chain, rdma(verbs.OpWrite, r, 0, buf))
		}
		chain[depth-1].Flags = verbs.Signaled
		bad, err := client.tryPost(chain...)
		e.wantErr("overfilling the send queue", err, verbs.ErrQueueFull)
		if bad != chain[depth] {
			e.Fatalf("a send queue of %d took %d requests", depth, slices.Index(chain, bad))
		}
		client.sent(chain[depth-1])
	}
}

func testRecvQueueFull(e *env) {
	client, server := e.connectWith(shallow, usual, usual)
	depth := server.caps.RecvDepth
	bufs := server.slots(depth+2, 8)
	n, err := server.tryPostRecv(bufs...)
	e.wantErr("overfilling the receive queue", err, verbs.ErrQueueFull)
	if n != depth {
		e.Fatalf("a receive queue of %d took %d requests", depth, n)
	}
	client.do(send(client.alloc(8)))
	server.received()
	server.postRecv(bufs[0])
}

// testSignalling goes round the send queue many times with one signal a turn.
// The ledger checks that the rest are silent.
func testSignalling(e *env) {
	client, server := e.connectWith(shallow, usual, usual)
	r, buf := server.expose(server.alloc(8), verbs.RemoteWrite), client.alloc(8)
	for range 10 {
		for range client.caps.SendDepth - 1 {
			client.post(rdma(verbs.OpWrite, r, 0, buf))
		}
		client.do(rdma(verbs.OpWrite, r, 0, buf))
	}
}

func testNoHandler(e *env) {
	client, server := e.connect()
	in, out := server.alloc(8), client.random(8)
	_, err := server.qp.PostRecv(&verbs.RecvWR{Buf: in})
	e.must(err)
	_, err = client.qp.PostSend(with(verbs.Signaled, send(out)))
	e.must(err)
	client.ping(server)
	e.equal("the message", in, out)
	_, err = server.qp.PostRecv(&verbs.RecvWR{Buf: in}) // for Close to flush
	e.must(err)
}

func testDeferred(e *env) {
	client, server := e.connect()
	out, in := client.slots(3, 100), server.slots(3, 100)
	client.qp.Flush(false) // with nothing to do
	for _, more := range []bool{false, true} {
		server.postRecv(in...)
		client.post(with(verbs.Deferred, send(e.fill(out[0]))), send(e.fill(out[1])))
		last := with(verbs.Deferred|verbs.Signaled, send(e.fill(out[2])))
		client.post(last)
		client.mu.Lock()
		client.qp.Flush(more)
		client.mu.Unlock()
		client.sent(last)
		for i := range in {
			server.received()
			e.equal("a deferred message", in[i], out[i])
		}
	}

	// A later request does not overtake one that is held.
	server.postRecv(in[:2]...)
	client.post(with(verbs.Deferred, send(out[2])))
	client.post(send(out[0]))
	client.qp.Flush(false)
	server.received()
	server.received()
	e.equal("the held message", in[0], out[2])

	client.post(with(verbs.Deferred|verbs.Signaled, rdma(verbs.OpWrite, verbs.Region{}, 0)))
	client.close() // must complete it
}
