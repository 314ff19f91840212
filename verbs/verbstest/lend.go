package verbstest

import (
	"bytes"
	"errors"

	"github.com/xprtrdma/xprtrdma/verbs"
)

const lentDepth, lentSize = 16, 9000

var lendCases = []testCase{
	{"Lend/Messages", testLentMessages},
	{"Lend/TooLong", testLentTooLong},
	{"Lend/RNRWaits", testLentRNRWaits},
	{"Lend/NeverOpened", testLentNeverOpened},
}

var bundleCases = []testCase{
	{"Bundle/Small", func(e *env) { testBundle(e, []int{1, 2, 3, 4, 40, 255}) }},
	{"Bundle/Sizes", func(e *env) { testBundle(e, sizes[1:]) }},
	{"Bundle/RNRWaits", testBundleRNRWaits},
	{"Bundle/Refused", testBundleRefused},
}

// An arrival is what the handler of lent Receives was given.
type arrival struct {
	verbs.WC
	msg []byte
}

func lendingTo(arrivals chan<- arrival) verbs.QPConfig {
	return verbs.QPConfig{RecvDepth: lentDepth, LentSize: lentSize, Lent: func(wc *verbs.WC, msg []byte) {
		arrivals <- arrival{*wc, bytes.Clone(msg)}
	}}
}

// connectLending returns the client of a server that lends its Receives.
func (e *env) connectLending(serverParam verbs.ConnParam) (*end, <-chan arrival) {
	e.Helper()
	arrivals := make(chan arrival, 4*lentDepth)
	client := e.resolve(verbs.QPConfig{})
	req, result := e.dial(e.ctx, client, usual)
	server := e.open(req, lendingTo(arrivals))
	if !server.qp.Info().Caps.Lends {
		e.Skip("the provider does not lend Receives")
	}
	_, err := server.qp.PostRecv(new(verbs.RecvWR))
	e.wantErr("PostRecv beside lent Receives", err, verbs.ErrInvalidRequest)
	e.must(server.qp.Connect(e.ctx, serverParam))
	e.must(await(e, "Connect", result))
	return client, arrivals
}

// postNow posts a signalled request whose completion nothing waits for.
func (x *end) postNow(wr *verbs.SendWR) {
	x.e.Helper()
	_, err := x.qp.PostSend(with(verbs.Signaled, wr))
	x.e.must(err)
}

// testLentMessages keeps as many messages on their way as a peer with credits would.
func testLentMessages(e *env) {
	client, arrivals := e.connectLending(usual)
	lengths := []int{0, 1, 100, 4096, 4097, lentSize, 999}
	messages := make([][]byte, 6*lentDepth)
	for i := range messages {
		messages[i] = e.fill(make([]byte, lengths[i%len(lengths)]))
	}
	sent := 0
	for i, want := range messages {
		for ; sent < min(i+lentDepth, len(messages)); sent++ {
			client.postNow(send(messages[sent]))
		}
		got := await(e, "a message", arrivals)
		if got.Status != verbs.StatusSuccess || got.Len != len(want) || got.CID.Completion != uint32(i%lentDepth+1) {
			e.Fatalf("message %d of %d bytes came as %+v", i, len(want), got.WC)
		}
		e.equal("a lent message", got.msg, want)
	}
}

func testLentTooLong(e *env) {
	client, arrivals := e.connectLending(usual)
	client.postNow(send(make([]byte, lentSize+1)))
	for _, want := range []verbs.Status{verbs.StatusLocalLength, verbs.StatusFlushed} {
		if got := await(e, "a completion", arrivals); got.Status != want || got.msg != nil {
			e.Errorf("got %v with %d bytes, want %v", got.Status, len(got.msg), want)
		}
	}
}

func testLentRNRWaits(e *env) {
	client, arrivals := e.connectLending(patient)
	if !client.qp.Info().Caps.RNRRetry {
		e.Skip("the provider does not repeat Sends")
	}
	for range 3 * lentDepth {
		client.postNow(with(verbs.Deferred, send()))
	}
	client.qp.Flush(false)
	for range 3 * lentDepth {
		if got := await(e, "a message", arrivals); got.Status != verbs.StatusSuccess {
			e.Fatalf("got %v", got.Status)
		}
	}
}

func testLentNeverOpened(e *env) {
	arrivals := make(chan arrival, 1)
	e.resolve(lendingTo(arrivals)).close()
	if len(arrivals) > 0 {
		e.Error("the handler of lent Receives ran for a queue pair that never opened")
	}
}

// testBundle sends a full bundle between two plain Sends.
func testBundle(e *env, lengths []int) {
	client, server := e.connect()
	if client.caps.MaxBundle == 0 {
		e.Skip("the provider has no bundles")
	}
	messages := make([][]byte, client.caps.MaxBundle+2)
	sinks := make([][]byte, len(messages))
	for i := range messages {
		messages[i] = e.fill(make([]byte, lengths[i%len(lengths)]))
		sinks[i] = server.alloc(len(messages[i]) + 1)
		server.postRecv(sinks[i])
	}
	last := len(messages) - 1
	client.do(send(messages[0]))
	client.do(with(verbs.Bundle, send(messages[1:last]...)))
	client.do(send(messages[last]))
	for i, want := range messages {
		wc := server.received()
		e.equal("a bundled Send", sinks[i][:wc.Len], want)
	}
}

// testBundleRNRWaits posts each Receive only once the Send before it has come.
func testBundleRNRWaits(e *env) {
	client, server := e.connectWith(verbs.QPConfig{}, patient, patient)
	if client.caps.MaxBundle < 3 || !client.caps.RNRRetry {
		e.Skip("the provider has no bundles, or does not repeat Sends")
	}
	messages := [][]byte{e.fill(make([]byte, 8)), e.fill(make([]byte, 5000)), e.fill(make([]byte, 9))}
	client.postNow(with(verbs.Bundle, send(messages...)))
	for _, want := range messages {
		sink := server.alloc(len(want))
		server.postRecv(sink)
		e.equal("a bundled Send", sink[:server.received().Len], want)
	}
}

func testBundleRefused(e *env) {
	client, _ := e.connect()
	one := client.alloc(1)
	if client.caps.MaxBundle == 0 {
		_, err := client.qp.PostSend(with(verbs.Bundle, send(one, one)))
		e.wantErr("a bundle", err, errors.ErrUnsupported)
		return
	}
	for what, wr := range map[string]*verbs.SendWR{
		"an empty bundle":     send(),
		"an empty Send":       send(one, nil),
		"an inline bundle":    with(verbs.Inline, send(one)),
		"a bundle of a Write": rdma(verbs.OpWrite, verbs.Region{}, 0, one),
	} {
		_, err := client.qp.PostSend(with(verbs.Bundle, wr))
		e.wantErr(what, err, verbs.ErrInvalidRequest)
	}
}
