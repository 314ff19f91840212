package verbstest

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/xprtrdma/xprtrdma/verbs"
)

var loadCases = []testCase{
	{"Handlers/Post", testHandlersPost},
	{"Handlers/Disconnect", testHandlerDisconnects},
	{"Load/ConcurrentPosters", testConcurrentPosters},
	{"Load/BulkBothWays", testBulkBothWays},
	{"Load/Close", testCloseUnderLoad},
}

// testHandlersPost plays ping-pong from handlers alone, with every other Send
// deferred and flushed.
func testHandlersPost(e *env) {
	client, server := e.connect()
	const rounds = 500
	result := make(chan error, 1)
	finish := func(err error) {
		select {
		case result <- err:
		default:
		}
	}
	play := func(x *end) (hit func(uint32)) {
		in, out := x.alloc(4), x.alloc(4*rounds+4)
		hit = func(n uint32) {
			wr := with(verbs.Signaled|verbs.SendFlags(n/2%2)*verbs.Deferred, send(native.AppendUint32(out[4*n:4*n], n)))
			if _, err := x.qp.PostSend(wr); err != nil {
				finish(err)
			}
			if wr.Flags&verbs.Deferred != 0 {
				x.qp.Flush(false)
			}
		}
		recv := &verbs.RecvWR{Buf: in}
		recv.Done = func(wc *verbs.WC) {
			if wc.Status != verbs.StatusSuccess {
				finish(fmt.Errorf("%v: %w", wc.Status, x.qp.Err()))
			} else if n := native.Uint32(in); n >= rounds {
				finish(nil)
			} else if _, err := x.qp.PostRecv(recv); err != nil {
				finish(err)
			} else {
				hit(n + 1)
			}
		}
		_, err := x.qp.PostRecv(recv)
		e.must(err)
		return hit
	}
	play(server)
	play(client)(0)
	e.must(await(e, "the last round", result))
}

func testHandlerDisconnects(e *env) {
	client, server := e.connect()
	cause := errors.New("from a handler")
	_, err := server.qp.PostRecv(&verbs.RecvWR{Buf: server.alloc(1), Done: func(*verbs.WC) { server.qp.Disconnect(cause) }})
	e.must(err)
	server.postRecv(server.alloc(1))
	client.post(send())
	server.flushed(&server.recvs)
	e.wantErr("Err", server.qp.Err(), cause)
	client.failed()
}

// roundTrip posts a chain whose last request is last, and waits for it. It
// goes round the ledger, whose lock would make posters take turns.
func (x *end) roundTrip(first, last *verbs.SendWR) error {
	done := make(chan verbs.Status, 1)
	with(verbs.Signaled, last).Done = func(wc *verbs.WC) { done <- wc.Status }
	if _, err := x.qp.PostSend(first); err != nil {
		return err
	}
	if first.Flags&verbs.Deferred != 0 {
		x.qp.Flush(true)
	}
	select {
	case status := <-done:
		if status != verbs.StatusSuccess {
			return fmt.Errorf("%v ended with %v: %w", last.Op, status, x.qp.Err())
		}
		return nil
	case <-x.e.ctx.Done():
		return fmt.Errorf("%v never completed", last.Op)
	}
}

// mirror starts to write blocks to peer and read them back, rounds times or
// until something fails. It also returns its memory at each end, and a channel
// that is closed after the first round.
func (x *end) mirror(peer *end, size, rounds int) (result <-chan error, local, remote []byte, running <-chan struct{}) {
	local, remote = x.random(2*size), peer.alloc(size)
	r := peer.expose(remote, verbs.RemoteRead|verbs.RemoteWrite)
	out, back := local[:size], local[size:]
	started := make(chan struct{})
	return x.e.start(func() error {
		start := sync.OnceFunc(func() { close(started) })
		defer start()
		for round := range rounds {
			for i := 0; i < size; i += 509 {
				out[i]++
			}
			write, read := rdma(verbs.OpWrite, r, 0, out), rdma(verbs.OpRead, r, 0, back)
			write.Next, write.Flags = read, verbs.SendFlags(round%2)*verbs.Deferred
			if err := x.roundTrip(write, read); err != nil {
				return err
			}
			if !bytes.Equal(back, out) {
				return errCorrupt
			}
			start()
		}
		return nil
	}), local, remote, started
}

var errCorrupt = errors.New("a Read did not return what was written")

// mirrors runs n mirrors each way to their end.
func mirrors(e *env, n, size, rounds int) {
	client, server := e.connect()
	var results []<-chan error
	for range n {
		there, _, _, _ := client.mirror(server, size, rounds)
		back, _, _, _ := server.mirror(client, size, rounds)
		results = append(results, there, back)
	}
	for _, result := range results {
		e.must(await(e, "the traffic to end", result))
	}
}

func testConcurrentPosters(e *env) { mirrors(e, 8, 1500, 50) }

// testBulkBothWays sends more each way than socket buffers hold.
func testBulkBothWays(e *env) { mirrors(e, 2, 512<<10, 8) }

// testCloseUnderLoad closes one end or both in mid-transfer. From then on the
// closed end's memory must not change, and the race detector watches for reads.
func testCloseUnderLoad(e *env) {
	for round := range 6 {
		a, b := e.connect()
		if round%2 == 1 {
			a, b = b, a
		}
		const forever = 1 << 30
		there, local, _, runningThere := a.mirror(b, 100_000, forever)
		back, _, exposed, runningBack := b.mirror(a, 100_000, forever)
		var flushed atomic.Int32
		for _, buf := range a.slots(4, 8) {
			_, err := a.qp.PostRecv(&verbs.RecvWR{Buf: buf, Done: func(*verbs.WC) { flushed.Add(1) }})
			e.must(err)
		}
		await(e, "traffic", runningThere)
		await(e, "traffic", runningBack)
		e.must(a.qp.Err())

		if round >= 2 {
			e.background.Go(b.close)
		}
		e.background.Go(a.close)
		a.close()
		if n := flushed.Load(); n != 4 {
			e.Fatalf("Close returned after %d of 4 Receives had completed", n)
		}
		e.fill(exposed)
		errThere := await(e, "the closed end's traffic to stop", there)
		want := slices.Concat(exposed, e.fill(local))
		errBack := await(e, "the other end's traffic to stop", back)
		if err := errors.Join(errThere, errBack); errors.Is(err, errCorrupt) {
			e.Fatal(err)
		}
		b.close()
		e.equal("memory after Close", slices.Concat(exposed, local), want)
	}
}
