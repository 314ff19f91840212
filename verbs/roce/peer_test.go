package roce_test

import (
	"cmp"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A peer is a RoCE host that a test drives packet by packet, in a bubble.
type peer struct {
	t        *testing.T
	net      *simnet.Network
	from, to netip.Addr
	socket   packetio.Socket
	inbox    chan packet
	holds    bool   // it passes for this package
	ident    uint16 // is added to its IPv4 identification
	mtu      int    // if not the usual one
	capable  bool   // its packets are ECN-capable

	qpn, id uint32 // of the queue pair under test
	psn     uint32 // the first that it expects
}

type packet struct {
	wire.Packet
	data []byte
}

const (
	peerQPN, peerID = 0x4242, 0x1d1d1d1d
	peerPSN         = wire.Mask24 - 1 // the first that the peer expects
	mtu             = 256
)

func newPeer(t *testing.T, n *simnet.Network, from, to string) *peer {
	p := &peer{t: t, net: n, from: netip.MustParseAddr(from), to: netip.MustParseAddr(to), inbox: make(chan packet, 4096)}
	p.socket = must(n.Host(from).Open(p.from, 1<<24))
	t.Cleanup(func() { p.socket.Close() })
	go func() {
		for {
			datagrams, err := p.socket.Read(nil)
			if err != nil {
				return
			}
			for _, d := range datagrams {
				var in packet
				if in.data, _ = in.Parse(d.Data); d.Err == nil && len(p.inbox) < cap(p.inbox) {
					p.inbox <- in
				}
			}
		}
	}()
	return p
}

// seal pads a packet and appends its ICRC, with an IPv4 ID such as rxe uses.
func (p *peer) seal(b []byte) []byte {
	b = append(b, make([]byte, -len(b)&3)...)
	id := 0xbeef + p.ident
	if p.holds {
		id = 0
	}
	var s wire.Summer
	s.SetPath(netip.AddrPortFrom(p.from, wire.Port), p.to)
	return wire.AppendICRC(b, s.Continue(s.Begin(b[:wire.BTHLen], len(b)+wire.ICRCLen, id), b[wire.BTHLen:]))
}

// write sends b, and waits until it has had its effect.
func (p *peer) write(b []byte) {
	batch := &packetio.Batch{
		Buffers:  [][]byte{b},
		Messages: []packetio.Message{{To: p.to, End: 1, Bytes: len(b), Segment: len(b)}},
	}
	if p.capable {
		batch.TrafficClass = packetio.ECNCapable
	}
	must(p.socket.Write(batch))
	synctest.Wait()
}

func (p *peer) encode(h wire.Packet, data []byte) []byte {
	return p.seal(append(h.AppendHeader(nil, len(data)), data...))
}

// request sends the packet that is n PSNs from the start.
func (p *peer) request(n uint32, h wire.Packet, data []byte) {
	h.QPN, h.PSN = p.qpn, p.psn+n
	p.write(p.encode(h, data))
}

// respond answers the packet that is n PSNs from the start.
func (p *peer) respond(n uint32, op wire.Opcode, s wire.Syndrome, data []byte) {
	p.write(p.encode(wire.Packet{Op: op, QPN: p.qpn, PSN: peerPSN + n, Syndrome: s}, data))
}

func (p *peer) sendMAD(mad []byte) {
	p.write(p.encode(wire.Packet{Op: wire.DatagramSend, QPN: wire.CMQPN, SrcQPN: wire.CMQPN, Key: wire.CMQKey}, mad))
}

func (p *peer) sendCM(m wire.Message) { p.sendMAD(m.Marshal()) }

// next returns a packet that has been sent, with no time passing.
func (p *peer) next() packet {
	p.t.Helper()
	if synctest.Wait(); len(p.inbox) == 0 {
		p.t.Fatal("no packet was sent")
	}
	return <-p.inbox
}

// expect takes a packet that is n PSNs from the start of its sequence.
func (p *peer) expect(op wire.Opcode, n uint32) packet {
	p.t.Helper()
	in, start := p.next(), uint32(peerPSN)
	if op.Is(wire.Response) {
		start = p.psn
	}
	if got := (in.PSN - start) & wire.Mask24; in.Op != op || got != n || in.QPN != peerQPN {
		p.t.Fatalf("got opcode %#x at %d, want %#x at %d: %+v", in.Op, got, op, n, in.Packet)
	}
	return in
}

func (p *peer) expectAnswer(s wire.Syndrome, n uint32) {
	p.t.Helper()
	if got := p.expect(wire.Acknowledge, n).Syndrome; got != s {
		p.t.Fatalf("syndrome %#x, want %#x", got, s)
	}
}

func (p *peer) expectCM(kind wire.Kind) (m wire.Message) {
	p.t.Helper()
	if in := p.next(); !m.Parse(in.data) || m.Kind != kind {
		p.t.Fatalf("got opcode %#x with %+v, want CM message %#x", in.Op, m, kind)
	}
	return m
}

func (p *peer) expectREJ(reason wire.Reason) {
	p.t.Helper()
	if got := p.expectCM(wire.REJ).Reason; got != reason {
		p.t.Fatalf("reason %d, want %d", got, reason)
	}
}

func (p *peer) expectNothing() {
	p.t.Helper()
	if synctest.Wait(); len(p.inbox) != 0 {
		p.t.Fatalf("unexpected %+v", (<-p.inbox).Packet)
	}
}

func (p *peer) req(id uint32) wire.Message {
	var guid uint64
	if p.holds {
		guid = roce.OwnGUID << 16
	}
	return wire.Message{
		GUID: guid,
		Kind: wire.REQ, LocalID: id, QPN: peerQPN, PSN: peerPSN, MTU: cmp.Or(p.mtu, mtu), ResponderResources: 2, InitiatorDepth: 2, RNRRetry: 2,
		From: netip.AddrPortFrom(p.from, 1000), To: netip.MustParseAddrPort(serverAddr),
	}
}

func withListener(t *testing.T, cfg *roce.Config, f func(*testing.T, *peer, verbs.Listener)) {
	bubble.Test(t, func(t *testing.T) {
		n := simnet.New(simnet.Config{NearWrap: true})
		f(t, newPeer(t, n, clientIP, serverIP), listen(t, n.Provider(serverIP, cfg), serverAddr))
	})
}

// open takes the peer's request as far as the REP.
func (p *peer) open(l verbs.Listener) (*end, <-chan error) {
	p.sendCM(p.req(peerID))
	e := newEnd(p.t, must(must(l.Accept(p.t.Context())).Open(verbs.QPConfig{})))
	result := make(chan error, 1)
	go func() { result <- e.Connect(p.t.Context(), usual) }()
	rep := p.expectCM(wire.REP)
	p.qpn, p.id, p.psn = rep.QPN, rep.LocalID, rep.PSN
	return e, result
}

// connect completes the peer's handshake with l.
func (p *peer) connect(l verbs.Listener) *end {
	e, result := p.open(l)
	p.sendCM(wire.Message{Kind: wire.RTU, LocalID: peerID, RemoteID: p.id})
	check(p.t, <-result)
	return e
}

func withPeer(t *testing.T, f func(*testing.T, *peer, *end)) {
	withListener(t, nil, func(t *testing.T, p *peer, l verbs.Listener) { f(t, p, p.connect(l)) })
}

// pastTimeout waits until the first probe of a new connection has been sent.
func pastTimeout() { time.Sleep(70 * time.Millisecond) }
