package verbstest

import (
	"bytes"
	"errors"
	"net"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
)

var failureCases = []testCase{
	{"Failure/SendTooLong", testSendTooLong},
	{"Failure/RestOfChain", testRestOfChain},
	{"Failure/Disconnect", testDisconnect},
	{"Failure/ClientCloses", func(e *env) { testPeerCloses(e.connect()) }},
	{"Failure/ServerCloses", func(e *env) { client, server := e.connect(); testPeerCloses(server, client) }},
	{"Failure/FlushOnce", testFlushOnce},
	{"Failure/AfterClose", testAfterClose},
	{"RNR/ClientFails", func(e *env) { testRNRFails(e.connectWith(verbs.QPConfig{}, patient, usual)) }},
	{"RNR/ServerFails", func(e *env) {
		client, server := e.connectWith(verbs.QPConfig{}, usual, patient)
		testRNRFails(server, client)
	}},
	{"RNR/RunsOut", func(e *env) { testRNRFails(e.connectWith(verbs.QPConfig{}, patient, verbs.ConnParam{RNRRetry: 1})) }},
	{"RNR/ClientWaits", func(e *env) { testRNRWaits(e.connectWith(verbs.QPConfig{}, usual, patient)) }},
	{"RNR/ServerWaits", func(e *env) {
		client, server := e.connectWith(verbs.QPConfig{}, patient, usual)
		testRNRWaits(server, client)
	}},
}

// patient lets the peer repeat a Send for ever.
var patient = verbs.ConnParam{ResponderResources: 4, InitiatorDepth: 4, RNRRetry: 7}

func (x *end) needRNRRetry() {
	x.e.Helper()
	if !x.caps.RNRRetry {
		x.e.Skip("the queue pair cannot repeat a Send")
	}
}

func testSendTooLong(e *env) {
	for _, room := range []int{1, 1024, 9000} {
		client, server := e.connect()
		memory := server.random(room + guard)
		beyond := bytes.Clone(memory[room:])
		server.postRecv(memory[:room])
		client.fatal(server, send(client.random(room+1)))
		server.close()
		e.equal("the memory behind the Receive", memory[room:], beyond)
	}
}

// testRestOfChain checks that nothing behind a refused request takes effect.
func testRestOfChain(e *env) {
	client, server := e.connect()
	target, data := server.alloc(64), client.random(64)
	r := server.expose(target, verbs.RemoteWrite)
	server.postRecv(server.alloc(64))
	client.post(rdma(verbs.OpWrite, verbs.Region{Key: r.Key ^ 0x55, Addr: r.Addr}, 0, data),
		rdma(verbs.OpWrite, r, 0, data), with(verbs.Signaled, send(data)))
	server.flushed(&server.recvs)
	client.failed()
	server.close()
	e.equal("the target", target, make([]byte, 64))
}

func testDisconnect(e *env) {
	client, server := e.connect()
	client.postRecv(client.alloc(8))
	in, out := server.alloc(8), client.random(8)
	server.postRecv(in, server.alloc(8))
	client.do(send(out))

	cause := errors.New("the test's own cause")
	client.mu.Lock()
	client.qp.Disconnect(cause)
	client.qp.Disconnect(errors.New("a later cause"))
	client.mu.Unlock()
	client.failed()
	e.wantErr("Err", client.qp.Err(), cause)
	if wc := client.flushed(&client.recvs); wc.Status != verbs.StatusFlushed {
		e.Errorf("a Receive was flushed with %v", wc.Status)
	}

	server.received() // a Send that has completed is not taken back
	e.equal("the last message", in, out)
	server.flushed(&server.recvs)
	server.failed()
	e.wantErr("the peer's Err", server.qp.Err(), verbs.ErrDisconnected)
}

func testPeerCloses(closer, other *end) {
	other.postRecv(other.alloc(8))
	closer.close()
	other.failed()
	other.e.wantErr("Err", other.qp.Err(), verbs.ErrDisconnected)
	other.flushed(&other.recvs)
}

// testFlushOnce fails a queue pair with requests outstanding and then posts
// more. The ledger checks that each completes once, and in order.
func testFlushOnce(e *env) {
	client, server := e.connect()
	r := server.expose(server.alloc(1<<16), verbs.RemoteRead)
	mr := client.allocMR()
	client.mapWhole(mr, client.alloc(8), verbs.RemoteRead)
	client.postRecv(client.slots(4, 8)...)
	for i, sink := range client.slots(8, 1<<16) {
		client.post(with(verbs.SendFlags(i%2)*verbs.Signaled, rdma(verbs.OpRead, r, 0, sink)))
	}
	client.qp.Disconnect(errors.New("on purpose"))
	client.failed()

	buf := client.alloc(8)
	late := []*verbs.SendWR{{Op: verbs.OpRegMR, MR: mr}, send(buf), rdma(verbs.OpRead, r, 0, buf), {Op: verbs.OpLocalInv, MR: mr}}
	client.post(late...)
	client.postRecv(buf)
	for range 5 {
		client.flushed(&client.recvs)
	}
	wc := await(e, "a flush", client.sends.wcs)
	for wc.CID.Completion < late[0].CID.Completion {
		wc = await(e, "a flush", client.sends.wcs)
	}
	if wc.CID != late[0].CID || wc.Status == verbs.StatusSuccess {
		e.Fatalf("the first request posted in the error state is %v, and %v ended with %v", late[0].CID, wc.CID, wc.Status)
	}
	for range late[1:] {
		client.flushed(&client.sends)
	}
}

func testAfterClose(e *env) {
	client, _ := e.connect()
	mr, buf := client.allocMR(), client.alloc(8)
	client.register(mr, buf, verbs.RemoteWrite)
	client.postRecv(client.alloc(8))
	client.close()
	client.failed()
	e.wantErr("Err", client.qp.Err(), net.ErrClosed)
	_ = client.refuses("a Send after Close", send(buf), net.ErrClosed)
	_, err := client.tryPostRecv(buf)
	e.wantErr("PostRecv after Close", err, net.ErrClosed)
	if _, err := client.qp.AllocMR(); err == nil {
		e.Error("AllocMR worked after Close")
	}
	if _, err := mr.Map(buf, verbs.RemoteRead); err == nil {
		e.Error("Map worked after Close")
	}
	mr.Unmap()
	e.must(mr.Close())
	client.qp.Flush(true)
	client.qp.Disconnect(errors.New("too late"))
	client.close()
}

func testRNRFails(from, to *end) {
	from.postRecv(from.alloc(8))
	from.post(with(verbs.Signaled, send(from.alloc(8))))
	from.failed()
	if from.caps.RNRRetry {
		if wc := from.flushed(&from.sends); wc.Status != verbs.StatusRNRRetryExceeded && wc.Status != verbs.StatusFlushed {
			from.e.Errorf("the Send ended with %v", wc.Status)
		}
	}
	to.failed()
}

func testRNRWaits(from, to *end) {
	from.needRNRRetry()
	e := from.e
	out, in := from.slots(3, 5000), to.slots(3, 5000)
	last := with(verbs.Signaled, send(out[2]))
	from.post(send(out[0]), send(out[1]), last)
	select {
	case wc := <-from.sends.wcs:
		e.Fatalf("a Send ended with %v while there was no Receive", wc.Status)
	case <-time.After(30 * time.Millisecond): // no event says that the peer has refused it
	}
	to.postRecv(in...)
	for i := range in {
		to.received()
		e.equal("a repeated message", in[i], out[i])
	}
	from.sent(last)
}
