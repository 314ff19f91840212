//go:build lab

package ibv_test

import (
	"context"
	"encoding/binary"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/integration/lab"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
)

const (
	atomicPort = "22050"
	additions  = 200
	addend     = 0x0100_0000_0003 // so that a wrong byte order shows
	ackTimeout = 50 * time.Millisecond
)

// A peer is one side of TestImmediatesAndAtomics. Both sides do the same.
type peer struct {
	t            *testing.T
	qp           verbs.QP
	sends, recvs chan verbs.WC
}

func (p *peer) wait(queue chan verbs.WC) verbs.WC {
	p.t.Helper()
	select {
	case wc := <-queue:
		if wc.Status != verbs.StatusSuccess {
			p.t.Fatalf("%v: %v", wc.Status, p.qp.Err())
		}
		return wc
	case <-time.After(2 * time.Minute):
		p.t.Fatal("no completion")
		return verbs.WC{}
	}
}

func (p *peer) do(wr verbs.SendWR) {
	p.t.Helper()
	wr.Flags, wr.Done = verbs.Signaled, func(wc *verbs.WC) { p.sends <- *wc }
	_, err := p.qp.PostSend(&wr)
	must(p.t, err)
	p.wait(p.sends)
}

func (p *peer) wantImmediate(op verbs.Opcode, imm uint32, length int) {
	p.t.Helper()
	if wc := p.wait(p.recvs); wc.Op != op || wc.Flags&verbs.WithImm == 0 || wc.Imm != imm || wc.Len != length {
		p.t.Fatalf("got %+v, want a %v of %d bytes with %#x", wc, op, length, imm)
	}
}

// exchange runs immediates and atomics in both directions. lossy is called
// once connected, and what it returns after both sides have made their additions.
func exchange(t *testing.T, qp verbs.QP, lossy func() (stop func())) {
	p := &peer{t: t, qp: qp, sends: make(chan verbs.WC, 4), recvs: make(chan verbs.WC, 4)}
	hello := make([]byte, 12)
	for _, buf := range [][]byte{hello, nil, nil} {
		_, err := qp.PostRecv(&verbs.RecvWR{Buf: buf, Done: func(wc *verbs.WC) { p.recvs <- *wc }})
		must(t, err)
	}
	must(t, qp.Connect(t.Context(), verbs.ConnParam{ResponderResources: 4, InitiatorDepth: 4, RNRRetry: 7}))

	stop := lossy()

	memory, err := qp.Info().Provider.Alloc(16)
	must(t, err)
	defer qp.Info().Provider.Free(memory)
	defer qp.Close()
	mr, err := qp.AllocMR()
	must(t, err)
	own, err := mr.Map(memory, verbs.RemoteWrite|verbs.RemoteAtomic)
	must(t, err)
	p.do(verbs.SendWR{Op: verbs.OpRegMR, MR: mr})
	description := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, own.Addr), own.Key)
	p.do(verbs.SendWR{Op: verbs.OpSendWithImm, Imm: 0x01020304, SGL: [][]byte{description}})
	p.wantImmediate(verbs.OpRecv, 0x01020304, len(hello))
	addr, key := binary.BigEndian.Uint64(hello), binary.BigEndian.Uint32(hello[8:])

	atomic := func(op verbs.Opcode, compare, operand, want uint64) {
		t.Helper()
		old := make([]byte, 8)
		p.do(verbs.SendWR{Op: op, RemoteAddr: addr, RemoteKey: key, Compare: compare, Operand: operand, SGL: [][]byte{old}})
		if got := binary.NativeEndian.Uint64(old); got != want {
			t.Fatalf("%v returned %#x, want %#x", op, got, want)
		}
	}
	atomic(verbs.OpCompareSwap, 1, 99, 0)
	atomic(verbs.OpCompareSwap, 0, addend, 0)
	for i := range uint64(additions) {
		atomic(verbs.OpFetchAdd, 0, addend, (i+1)*addend)
	}
	p.do(verbs.SendWR{Op: verbs.OpWriteWithImm, Imm: 0xa1b2c3d4, RemoteAddr: addr + 8, RemoteKey: key, SGL: [][]byte{[]byte("the last")}})
	p.wantImmediate(verbs.OpRecvWriteImm, 0xa1b2c3d4, 8)
	stop()
	if sum := binary.NativeEndian.Uint64(memory); sum != (additions+1)*addend || string(memory[8:]) != "the last" {
		t.Errorf("the memory holds %#x and %q", sum, memory[8:])
	}

	// Neither side may hang up while the other still waits for an ACK.
	_, err = qp.PostSend(&verbs.SendWR{Op: verbs.OpSendWithImm, Imm: 1})
	must(t, err)
	select {
	case <-p.recvs:
	case <-qp.Done():
	}
}

// TestImmediatesAndAtomics runs ibv on rxe against roce. Lost responses make
// each side send atomics again, and the sums show that each ran once.
func TestImmediatesAndAtomics(t *testing.T) {
	g := lab.RXE(t)
	if lab.Inside() {
		qp, err := ibv.New(&ibv.Config{ACKTimeout: ackTimeout}).Resolve(t.Context(), net.JoinHostPort(g.Host, atomicPort), verbs.QPConfig{})
		must(t, err)
		exchange(t, qp, func() func() { return func() {} })
		return
	}
	binary := lab.BuildIBVTest(t, "integration/ibv", "lab")
	l, err := roce.New(&roce.Config{ACKTimeout: ackTimeout}).Listen(t.Context(), net.JoinHostPort(g.Host, atomicPort))
	must(t, err)
	defer l.Close()
	counters := "cd /sys/class/infiniband/rxe0/ports/1/hw_counters; cat duplicate_request completer_retry_err"
	before := g.Run(t, "%s", counters)

	ctx, cancel := context.WithCancel(t.Context())
	var guest sync.WaitGroup
	defer guest.Wait()
	guest.Go(func() {
		defer cancel()
		g.RunTests(t, binary, "^"+t.Name()+"$")
	})
	request, err := l.Accept(ctx)
	must(t, err)
	qp, err := request.Open(verbs.QPConfig{})
	must(t, err)
	exchange(t, qp, func() func() {
		stop := g.Drop(t, 5)
		return func() { t.Logf("%d packets were lost", stop()) }
	})
	guest.Wait()

	after := g.Run(t, "%s", counters)
	t.Logf("rxe's repeated requests, received and sent: %q, then %q", before, after)
	for i, n := range strings.Fields(after) {
		if n == strings.Fields(before)[i] {
			t.Error("no request was repeated in one direction")
		}
	}
}
