package roce_test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/xprtrdma/xprtrdma/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("it is slow")
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func wantError(t *testing.T, err, target error, text string) {
	t.Helper()
	if !errors.Is(err, target) || !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %q, want one line with %q that matches %q", err, text, target)
	}
}

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8)}).Read(b)
	return b
}

// An end is a queue pair whose completions go to channels.
type end struct {
	verbs.QP
	tb             testing.TB
	sent, received chan verbs.WC
	onSend, onRecv func(*verbs.WC)
}

func newEnd(tb testing.TB, q verbs.QP) *end {
	e := &end{QP: q, tb: tb, sent: make(chan verbs.WC, 128), received: make(chan verbs.WC, 128)}
	e.onSend, e.onRecv = func(wc *verbs.WC) { e.sent <- *wc }, func(wc *verbs.WC) { e.received <- *wc }
	tb.Cleanup(func() { q.Close() })
	return e
}

func (e *end) post(wr verbs.SendWR, sgl ...[]byte) {
	e.tb.Helper()
	wr.Flags, wr.Done, wr.SGL = wr.Flags|verbs.Signaled, e.onSend, sgl
	_, err := e.PostSend(&wr)
	check(e.tb, err)
}

func (e *end) postRecv(n int) []byte {
	e.tb.Helper()
	buf := make([]byte, n)
	_, err := e.PostRecv(&verbs.RecvWR{Buf: buf, Done: e.onRecv})
	check(e.tb, err)
	return buf
}

func (e *end) await(c chan verbs.WC, want verbs.Status) verbs.WC {
	e.tb.Helper()
	wc := <-c
	if wc.Status != want {
		e.tb.Fatalf("status %v, want %v; the queue pair says: %v", wc.Status, want, e.Err())
	}
	return wc
}

func (e *end) do(wr verbs.SendWR, sgl ...[]byte) {
	e.tb.Helper()
	e.post(wr, sgl...)
	e.await(e.sent, verbs.StatusSuccess)
}

func (e *end) expose(buf []byte) (verbs.MR, verbs.Region) {
	mr := must(e.AllocMR())
	region := must(mr.Map(buf, verbs.RemoteRead|verbs.RemoteWrite|verbs.RemoteAtomic))
	e.do(verbs.SendWR{Op: verbs.OpRegMR, MR: mr})
	return mr, region
}

func at(op verbs.Opcode, r verbs.Region, off int) verbs.SendWR {
	return verbs.SendWR{Op: op, RemoteKey: r.Key, RemoteAddr: r.Addr + uint64(off)}
}

var usual = verbs.ConnParam{ResponderResources: 4, InitiatorDepth: 4, RNRRetry: 7}

func listen(tb testing.TB, p verbs.Provider, addr string) verbs.Listener {
	tb.Helper()
	l, err := p.Listen(tb.Context(), addr)
	check(tb, err)
	tb.Cleanup(func() { l.Close() })
	return l
}

// dial starts to connect, and gives the result on the channel.
func dial(tb testing.TB, p verbs.Provider, addr string) (*end, <-chan error) {
	tb.Helper()
	q, err := p.Resolve(tb.Context(), addr, verbs.QPConfig{})
	check(tb, err)
	result := make(chan error, 1)
	go func() { result <- q.Connect(tb.Context(), usual) }()
	return newEnd(tb, q), result
}

func accept(tb testing.TB, l verbs.Listener) *end {
	tb.Helper()
	e := newEnd(tb, must(must(l.Accept(tb.Context())).Open(verbs.QPConfig{})))
	check(tb, e.Connect(tb.Context(), usual))
	return e
}

func connect(tb testing.TB, p verbs.Provider, l verbs.Listener) (client, server *end) {
	tb.Helper()
	return connectWith(tb, p, l, usual)
}

func connectWith(tb testing.TB, p verbs.Provider, l verbs.Listener, param verbs.ConnParam) (client, server *end) {
	tb.Helper()
	client = newEnd(tb, must(p.Resolve(tb.Context(), l.Info().LocalAddr.String(), verbs.QPConfig{})))
	result := make(chan error, 1)
	go func() { result <- client.Connect(tb.Context(), param) }()
	server = newEnd(tb, must(must(l.Accept(tb.Context())).Open(verbs.QPConfig{})))
	check(tb, server.Connect(tb.Context(), param))
	check(tb, <-result)
	return client, server
}
