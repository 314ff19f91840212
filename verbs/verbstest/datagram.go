package verbstest

import (
	"bytes"
	"errors"
	"net"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// These cases take it that a lone datagram on an idle path is not lost.
var datagramCases = []testCase{
	{"Datagram/Sizes", func(e *env) { testDatagramSizes(e, verbs.OpSend) }},
	{"Datagram/Immediate", func(e *env) { testDatagramSizes(e, verbs.OpSendWithImm) }},
	{"Datagram/Checks", testDatagramChecks},
	{"Datagram/Dropped", testDatagramsDropped},
	{"Datagram/Close", testDatagramClose},
}

const qkey = 0x01234567

type datagramEnd struct {
	*queues
	addr verbs.Destination
}

func (e *env) openDatagrams() (a, b *datagramEnd) {
	e.Helper()
	client, server := e.connect()
	open := func(x *end) *datagramEnd {
		info := x.qp.Info()
		p, ok := info.Provider.(verbs.DatagramProvider)
		if !ok {
			e.Skipf("%s has no datagrams", info.Provider.Name())
		}
		qp, err := p.OpenDatagram(e.ctx, info.LocalAddr.Addr(), qkey, verbs.QPConfig{})
		if errors.Is(err, errors.ErrUnsupported) {
			e.Skip(err)
		}
		e.must(err)
		d := &datagramEnd{e.newQueues(qp), qp.Local()}
		if d.addr.Addr != info.LocalAddr.Addr() || d.addr.QKey != qkey || d.info.MTU < 256 {
			e.Fatalf("opened on %v, the queue pair is %+v with MTU %d", info.LocalAddr.Addr(), d.addr, d.info.MTU)
		}
		return d
	}
	return open(client), open(server)
}

func sendTo(to verbs.Destination, sgl ...[]byte) *verbs.SendWR {
	return &verbs.SendWR{Op: verbs.OpSend, To: &to, SGL: sgl}
}

// testDatagramSizes has each datagram echoed to the address that it came from.
func testDatagramSizes(e *env, op verbs.Opcode) {
	a, b := e.openDatagrams()
	a.need(op)
	mtu := min(a.info.MTU, b.info.MTU)
	out, back, in := a.alloc(mtu), a.alloc(mtu), b.alloc(mtu)
	for _, size := range []int{0, 1, 2, 3, 255, mtu - 1, mtu} {
		a.postRecv(back)
		b.postRecv(in[:size])
		wr := sendTo(b.addr, e.fill(out[:size]))
		wr.Op, wr.Imm = op, 0x01020304+uint32(size)
		if a.caps.MaxSGE > 1 {
			wr.SGL = [][]byte{out[:size/2], out[size/2 : size]}
		}
		a.do(wr)
		wc := b.received()
		e.equal("a datagram", in[:wc.Len], out[:size])
		if wc.From == nil || *wc.From != a.addr {
			e.Fatalf("a datagram from %+v arrived from %+v", a.addr, wc.From)
		}
		if has := wc.Flags&verbs.WithImm != 0; has != (op == verbs.OpSendWithImm) || has && wc.Imm != wr.Imm {
			e.Fatalf("%v with %#x arrived with flags %#x and %#x", op, wr.Imm, wc.Flags, wc.Imm)
		}
		b.do(sendTo(*wc.From, in[:size]))
		e.equal("its echo", back[:a.received().Len], out[:size])
	}
}

func testDatagramChecks(e *env) {
	a, b := e.openDatagrams()
	if extra := a.caps.Ops &^ (1<<verbs.OpSend | 1<<verbs.OpSendWithImm); extra != 0 {
		e.Errorf("a datagram queue pair claims opcodes %#b", extra)
	}
	a.refusesUnsupported(&b.addr)
	_ = a.refuses("a datagram with no destination", send(a.alloc(8)), verbs.ErrInvalidRequest)
	_ = a.refuses("a datagram above the MTU", sendTo(b.addr, a.alloc(a.info.MTU+1)), verbs.ErrInvalidRequest)
}

func testDatagramsDropped(e *env) {
	a, b := e.openDatagrams()
	wrongKey, nobody := b.addr, b.addr
	wrongKey.QKey++
	nobody.QPN ^= 0x5a5a00
	junk, good := a.random(200), a.random(16)
	const room = 16
	in := b.slots(2, room+256)
	beyond := bytes.Clone(in[0][room:])
	b.postRecv(in[0][:room], in[1][:room])
	a.do(sendTo(wrongKey, junk[:room]), sendTo(nobody, junk[:room]), sendTo(b.addr, junk), sendTo(b.addr, good))

	wc := b.received()
	e.equal("the first datagram to arrive", in[wc.CID.Completion][:wc.Len], good)
	e.equal("the memory behind the Receive", in[0][room:], beyond)
}

func testDatagramClose(e *env) {
	a, b := e.openDatagrams()
	b.postRecv(b.slots(3, 8)...)
	b.close() // must flush them
	_ = b.refuses("a datagram after Close", sendTo(a.addr), net.ErrClosed)
	a.do(sendTo(b.addr))
}
