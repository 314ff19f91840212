package verbstest

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// An env is one run of one case. It owns everything that the case opens.
type env struct {
	*testing.T
	Network
	ctx    context.Context
	cancel context.CancelFunc

	background sync.WaitGroup
	listener   verbs.Listener
	queues     []*queues
	frees      []func()
	random     *rand.ChaCha8
}

func (e *env) close() {
	e.cancel()
	e.background.Wait()
	for _, q := range e.queues {
		q.close()
	}
	if e.listener != nil {
		e.listener.Close()
	}
	for _, free := range e.frees {
		free()
	}
}

func (e *env) must(err error) {
	e.Helper()
	if err != nil {
		e.Fatal(err)
	}
}

func (e *env) wantErr(what string, err, want error) {
	e.Helper()
	if !errors.Is(err, want) {
		e.Fatalf("%s: got error %v, want one that matches %q", what, err, want)
	}
}

func (e *env) equal(what string, got, want []byte) {
	e.Helper()
	if bytes.Equal(got, want) {
		return
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	e.Fatalf("%s: %d bytes differ from the %d expected, first at %d", what, len(got), len(want), i)
}

// fill gives b contents that no other buffer of the case has.
func (e *env) fill(b []byte) []byte {
	if e.random == nil {
		e.random = rand.NewChaCha8([32]byte{})
	}
	_, _ = e.random.Read(b) // never fails
	return b
}

func await[T any](e *env, what string, c <-chan T) (v T) {
	e.Helper()
	select {
	case v = <-c:
	case <-e.ctx.Done():
		e.Fatalf("timed out waiting for %s", what)
	}
	return v
}

// start runs f on a goroutine that the case outlives, and returns its result.
func (e *env) start(f func() error) <-chan error {
	result := make(chan error, 1)
	e.background.Go(func() { result <- f() })
	return result
}

func (e *env) listen() verbs.Listener {
	e.Helper()
	if e.listener == nil {
		l, err := e.Server.Listen(e.ctx, e.Addr)
		e.must(err)
		e.listener = l
	}
	return e.listener
}

func (e *env) resolve(cfg verbs.QPConfig) *end {
	e.Helper()
	qp, err := e.Client.Resolve(e.ctx, e.listen().Info().LocalAddr.String(), cfg)
	e.must(err)
	return e.newEnd(qp)
}

// dial starts to connect, and returns the request that the listener gets.
func (e *env) dial(ctx context.Context, client *end, param verbs.ConnParam) (verbs.ConnRequest, <-chan error) {
	e.Helper()
	accepting, stop := context.WithCancelCause(e.ctx)
	defer stop(nil)
	result := e.start(func() error {
		err := client.qp.Connect(ctx, param)
		stop(err)
		return err
	})
	req, err := e.listen().Accept(accepting)
	if err != nil {
		e.Fatalf("Accept: %v (%v)", err, context.Cause(accepting))
	}
	return req, result
}

func (e *env) open(req verbs.ConnRequest, cfg verbs.QPConfig) *end {
	e.Helper()
	qp, err := req.Open(cfg)
	e.must(err)
	return e.newEnd(qp)
}

// usual allows no RNR retry, so a Receive that is posted late shows.
var usual = verbs.ConnParam{ResponderResources: 4, InitiatorDepth: 4}

func (e *env) connect() (client, server *end) {
	e.Helper()
	return e.connectWith(verbs.QPConfig{}, usual, usual)
}

func (e *env) connectWith(cfg verbs.QPConfig, clientParam, serverParam verbs.ConnParam) (client, server *end) {
	e.Helper()
	client = e.resolve(cfg)
	req, result := e.dial(e.ctx, client, clientParam)
	server = e.open(req, cfg)
	e.must(server.qp.Connect(e.ctx, serverParam))
	e.must(await(e, "Connect", result))
	client.caps, server.caps = client.qp.Info().Caps, server.qp.Info().Caps
	return client, server
}

// An end is one side of a connection.
type end struct {
	*queues
	qp verbs.QP
}

func (e *env) newEnd(qp verbs.QP) *end {
	x := &end{e.newQueues(qp), qp}
	x.failure = qp.Err
	return x
}

func (x *end) allocMR() verbs.MR {
	x.e.Helper()
	mr, err := x.qp.AllocMR()
	x.e.must(err)
	return mr
}

// register maps all of buf and waits for its REG_MR.
func (x *end) register(mr verbs.MR, buf []byte, access verbs.Access) verbs.Region {
	x.e.Helper()
	r := x.mapWhole(mr, buf, access)
	x.do(&verbs.SendWR{Op: verbs.OpRegMR, MR: mr})
	return r
}

func (x *end) mapWhole(mr verbs.MR, buf []byte, access verbs.Access) verbs.Region {
	x.e.Helper()
	r, err := mr.Map(buf, access)
	x.e.must(err)
	if r.Len <= 0 || r.Len > len(buf) {
		x.e.Fatalf("Map took %d of %d bytes", r.Len, len(buf))
	}
	if r.Len < len(buf) {
		x.e.Skipf("an MR holds only %d of the %d bytes that this case needs", r.Len, len(buf))
	}
	return r
}

// expose registers buf on a new MR.
func (x *end) expose(buf []byte, access verbs.Access) verbs.Region {
	x.e.Helper()
	return x.register(x.allocMR(), buf, access)
}

func (x *end) invalidate(mr verbs.MR) {
	x.e.Helper()
	x.do(&verbs.SendWR{Op: verbs.OpLocalInv, MR: mr})
	mr.Unmap()
}

// ping sends a message to peer and waits until it is there. All that x posted
// before has then taken effect, and the race detector knows it.
func (x *end) ping(peer *end) {
	x.e.Helper()
	if x.pingBuf == nil {
		x.pingBuf = x.alloc(4)
	}
	if peer.pingBuf == nil {
		peer.pingBuf = peer.alloc(4)
	}
	peer.postRecv(peer.pingBuf)
	x.do(send(x.pingBuf))
	peer.received()
}

// failed waits for the error state.
func (x *end) failed() {
	x.e.Helper()
	await(x.e, "the queue pair to fail", x.qp.Done())
	if x.qp.Err() == nil {
		x.e.Fatal("Done is closed, and Err is nil")
	}
}

func send(sgl ...[]byte) *verbs.SendWR { return &verbs.SendWR{Op: verbs.OpSend, SGL: sgl} }

// rdma returns a request for the bytes of r from off on.
func rdma(op verbs.Opcode, r verbs.Region, off int, sgl ...[]byte) *verbs.SendWR {
	return &verbs.SendWR{Op: op, RemoteKey: r.Key, RemoteAddr: r.Addr + uint64(off), SGL: sgl}
}

func with(flags verbs.SendFlags, wr *verbs.SendWR) *verbs.SendWR {
	wr.Flags |= flags
	return wr
}
