package roce_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

var aSend = wire.Packet{Op: wire.SendOnly, AckReq: true}

func access(op wire.Opcode, r verbs.Region, off, n int) wire.Packet {
	return wire.Packet{Op: op, AckReq: true, Key: r.Key, Addr: r.Addr + uint64(off), Len: uint32(n), Operand: 1}
}

// rxe takes an ACK that comes among a Read's responses for the end of the Read.
func TestNoACKOfASendFollowsAReadResponse(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		e.postRecv(8)
		e.postRecv(8)
		for range 2 {
			p.request(0, aSend, nil)
			p.expectAnswer(wire.ACK, 0)
		}
		p.request(1, wire.Packet{Op: wire.ReadRequest, Key: 0xbad, Addr: 0xbad}, nil)
		p.expect(wire.ReadResponseOnly, 1)
		p.request(0, aSend, nil)
		if p.expectNothing(); len(e.received) != 1 {
			t.Errorf("%d Receives completed", len(e.received))
		}
		p.request(2, aSend, nil)
		p.expectAnswer(wire.ACK, 2)
	})
}

// rxe would take the NAK for one about the later Read.
func TestStrayReadOfADeadKeyDrawsNoNAKAtFirst(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		mr, region := e.expose(noise(8))
		stray := access(wire.ReadRequest, region, 0, 8)
		p.request(0, stray, nil)
		p.expect(wire.ReadResponseOnly, 0)
		e.do(verbs.SendWR{Op: verbs.OpLocalInv, MR: mr})
		p.request(1, wire.Packet{Op: wire.ReadRequest}, nil)
		p.expect(wire.ReadResponseOnly, 1)
		for range 2 {
			p.request(0, stray, nil)
			p.expectNothing()
		}
		p.request(0, stray, nil)
		p.expectAnswer(wire.NAKAccess, 0)
	})
}

// Once Reads have taken the PSNs round, an ACK of the last Send would name a
// packet that has not been carried out.
func TestNoACKFromTheLastLap(t *testing.T) {
	withListener(t, nil, func(t *testing.T, p *peer, l verbs.Listener) {
		p.holds = true
		e := p.connect(l)
		e.postRecv(0)
		p.request(0, aSend, nil)
		p.expectAnswer(wire.ACK, 0)
		const lastRead = wire.Mask24
		roce.SkipPSNs(e.QP, lastRead-1)
		p.request(lastRead, wire.Packet{Op: wire.ReadRequest}, nil)
		p.expect(wire.ReadResponseOnly, lastRead)
		p.request(lastRead-1, aSend, nil)
		p.expectNothing()

		e.postRecv(0)
		p.request(lastRead+1, aSend, nil)
		p.expectAnswer(wire.ACK, 0)
	})
}

func TestRepeatedReadIsNotOneFromTheLastLap(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		data := noise(16)
		_, region := e.expose(data)
		p.request(0, access(wire.ReadRequest, region, 0, 8), nil)
		p.next()
		roce.SkipPSNs(e.QP, 1<<32-1)
		for range 2 {
			p.request(0, access(wire.ReadRequest, region, 8, 8), nil)
			if got := p.expect(wire.ReadResponseOnly, 0).data; !bytes.Equal(got, data[8:]) {
				t.Errorf("got %x, want %x", got, data[8:])
			}
		}
	})
}

func TestOneNAKForEachPassOverAGap(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		for range 2 {
			p.request(1, aSend, nil)
			p.expectAnswer(wire.NAKSequence, 0)
			p.request(2, aSend, nil)
			p.request(3, aSend, nil)
			p.expectNothing()
		}
	})
}

func TestRepeatedRead(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		data := noise(2*mtu + 1)
		mr, region := e.expose(data)
		p.request(0, access(wire.ReadRequest, region, 0, len(data)), nil)
		p.expect(wire.ReadResponseFirst, 0)
		p.expect(wire.ReadResponseMiddle, 1)
		p.expect(wire.ReadResponseLast, 2)

		again := access(wire.ReadRequest, region, mtu, mtu+1)
		p.request(1, again, nil)
		got := slices.Concat(p.expect(wire.ReadResponseFirst, 1).data, p.expect(wire.ReadResponseLast, 2).data)
		if !bytes.Equal(got, data[mtu:]) {
			t.Error("the repeat has other bytes")
		}

		// A stray copy gets no data from a dead key, and does not end the connection.
		e.do(verbs.SendWR{Op: verbs.OpLocalInv, MR: mr})
		p.request(1, again, nil)
		p.expectAnswer(wire.NAKAccess, 1)
		p.expectNothing()
		check(t, e.Err())
	})
}

func TestRepeatedAtomicRunsOnce(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		word := must(e.Info().Provider.Alloc(8))
		_, region := e.expose(word)
		for _, n := range []uint32{0, 1, 0, 1, 1} {
			p.request(n, access(wire.FetchAdd, region, 0, 0), nil)
			if old := p.expect(wire.AtomicAcknowledge, n).Operand; old != uint64(n) {
				t.Errorf("atomic %d returned %d", n, old)
			}
		}
		if got := binary.NativeEndian.Uint64(word); got != 2 {
			t.Errorf("the word is %d", got)
		}
	})
}

func TestLongReadIsPacedAndNotOvertaken(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		const packets = 1000
		_, region := e.expose(noise(packets * mtu))
		p.request(0, access(wire.ReadRequest, region, 0, packets*mtu), nil)
		p.request(packets, wire.Packet{Op: wire.WriteOnly, AckReq: true}, nil)
		if n := len(p.inbox); n == 0 || n > 100 {
			t.Errorf("%d responses came at once", n)
		}
		time.Sleep(time.Second)
		for range packets {
			if in := p.next(); in.Op == wire.Acknowledge {
				t.Fatal("the ACK overtook a response")
			}
		}
		p.expectAnswer(wire.ACK, packets)
	})
}

func TestTooManyReadsAreRefusedInTurn(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		const packets = 200
		_, region := e.expose(noise(packets * mtu))
		for i := range uint32(3) {
			p.request(i*packets, access(wire.ReadRequest, region, 0, packets*mtu), nil)
		}
		<-e.Done()
		for range 2 * packets {
			p.next()
		}
		p.expectAnswer(wire.NAKInvalid, 2*packets)
	})
}

func TestRNRAnswer(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		p.request(0, aSend, nil)
		p.expectAnswer(wire.RNR|14, 0)
		p.request(1, aSend, nil)
		p.expectNothing()
		e.postRecv(0)
		p.request(0, aSend, nil)
		p.expectAnswer(wire.ACK, 0)
	})
}

func TestBadRequestsEndTheConnection(t *testing.T) {
	type step struct {
		op             wire.Opcode
		off, len, data int
	}
	for name, c := range map[string]struct {
		want  wire.Syndrome
		steps []step
	}{
		"middle first":         {wire.NAKInvalid, []step{{wire.WriteMiddle, 0, 0, mtu}}},
		"first twice":          {wire.NAKInvalid, []step{{wire.SendFirst, 0, 0, mtu}, {wire.SendFirst, 0, 0, mtu}}},
		"Write inside a Send":  {wire.NAKInvalid, []step{{wire.SendFirst, 0, 0, mtu}, {wire.WriteLast, 0, 0, 1}}},
		"Read inside a Send":   {wire.NAKInvalid, []step{{wire.SendFirst, 0, 0, mtu}, {wire.ReadRequest, 0, 1, 0}}},
		"short first":          {wire.NAKInvalid, []step{{wire.SendFirst, 0, 0, mtu - 4}}},
		"over the MTU":         {wire.NAKInvalid, []step{{wire.SendOnly, 0, 0, mtu + 1}}},
		"over the Receive":     {wire.NAKInvalid, []step{{wire.SendFirst, 0, 0, mtu}, {wire.SendLast, 0, 0, mtu}}},
		"more than announced":  {wire.NAKInvalid, []step{{wire.WriteOnly, 0, 4, 8}}},
		"less than announced":  {wire.NAKInvalid, []step{{wire.WriteOnly, 0, 8, 4}}},
		"data in an empty one": {wire.NAKInvalid, []step{{wire.WriteOnly, 0, 0, 8}}},
		"4 GiB Write":          {wire.NAKInvalid, []step{{wire.WriteFirst, 0, -1, mtu}}},
		"4 GiB Read":           {wire.NAKInvalid, []step{{wire.ReadRequest, 0, -1, 0}}},
		"crooked atomic":       {wire.NAKInvalid, []step{{wire.FetchAdd, 4, 0, 0}}},
		"Write past the end":   {wire.NAKAccess, []step{{wire.WriteFirst, 0, 2*mtu + 1, mtu}}},
		"Write before":         {wire.NAKAccess, []step{{wire.WriteOnly, -1, 2, 2}}},
		"Read past the end":    {wire.NAKAccess, []step{{wire.ReadRequest, 1, 2 * mtu, 0}}},
		"atomic past the end":  {wire.NAKAccess, []step{{wire.CompareSwap, 2 * mtu, 0, 0}}},
		"invalidating no key":  {wire.NAKAccess, []step{{wire.SendOnlyInv, 0, 0, 0}}},
	} {
		t.Run(name, func(t *testing.T) {
			withPeer(t, func(t *testing.T, p *peer, e *end) {
				memory := make([]byte, 4*mtu)
				_, region := e.expose(memory[mtu : 3*mtu])
				e.postRecv(mtu + 8)
				for i, s := range c.steps {
					h := access(s.op, region, s.off, s.len)
					h.AckReq = false
					p.request(uint32(i), h, noise(s.data))
				}
				p.expectAnswer(c.want, uint32(len(c.steps)-1))
				p.expectCM(wire.DREQ)
				if wc := <-e.received; wc.Status == verbs.StatusSuccess || !bytes.Equal(memory, make([]byte, len(memory))) {
					t.Errorf("the Receive has status %v, or memory changed", wc.Status)
				}
			})
		})
	}
}

func TestStrayPacketsAreIgnored(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		e.postRecv(8)
		e.post(verbs.SendWR{})
		p.expect(wire.SendOnly, 0)
		good := wire.Packet{Op: wire.SendOnly, AckReq: true, QPN: p.qpn, PSN: p.psn}

		stranger := newPeer(t, p.net, "192.0.2.3", serverIP)
		stranger.write(stranger.encode(good, noise(8)))
		stranger.sendCM(wire.Message{Kind: wire.DREQ, LocalID: peerID, RemoteID: p.id, QPN: p.qpn})
		corrupt := p.encode(good, noise(8))
		corrupt[14] ^= 1
		p.write(corrupt)
		p.write(corrupt[:9])
		p.write(p.encode(wire.Packet{Op: wire.SendOnly, QPN: p.qpn ^ 1, PSN: p.psn}, nil))
		p.request(0, wire.Packet{Op: wire.DatagramSend}, nil)
		p.request(wire.Mask24, wire.Packet{Op: wire.ReadRequest, Len: 8}, nil)
		p.respond(1, wire.Acknowledge, wire.ACK, nil)
		p.respond(1, wire.Acknowledge, wire.NAKAccess, nil)
		p.respond(wire.Mask24, wire.Acknowledge, wire.NAKAccess, nil)
		if p.expectNothing(); e.Err() != nil || len(e.sent)+len(e.received) != 0 {
			t.Fatalf("a stray had an effect: %v", e.Err())
		}
		p.respond(0, wire.Acknowledge, 0x05, nil) // a NIC's credit code
		e.await(e.sent, verbs.StatusSuccess)
	})
}

func TestACKNeverCompletesARead(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		data, sink := noise(3*mtu), make([]byte, 3*mtu)
		e.post(verbs.SendWR{Op: verbs.OpRead, RemoteAddr: 1000}, sink)
		e.post(verbs.SendWR{})
		p.expect(wire.ReadRequest, 0)
		p.expect(wire.SendOnly, 3)
		p.respond(0, wire.ReadResponseFirst, wire.ACK, data[:mtu])
		p.respond(3, wire.Acknowledge, wire.ACK, nil)
		if again := p.expect(wire.ReadRequest, 1); again.Addr != 1000+mtu || again.Len != 2*mtu || len(e.sent) != 0 {
			t.Fatalf("asked again with %+v, after %d completions", again.Packet, len(e.sent))
		}
		p.respond(1, wire.ReadResponseMiddle, 0, data[mtu:2*mtu]) // rxe resumes like this
		p.respond(2, wire.ReadResponseLast, wire.ACK, data[2*mtu:])
		if e.await(e.sent, verbs.StatusSuccess); !bytes.Equal(sink, data) {
			t.Error("wrong bytes")
		}
	})
}

func TestBadResponses(t *testing.T) {
	for _, c := range []struct {
		request  verbs.Opcode
		response wire.Opcode
		data     int
	}{
		{verbs.OpRead, wire.ReadResponseOnly, 4},
		{verbs.OpRead, wire.ReadResponseOnly, 12},
		{verbs.OpRead, wire.AtomicAcknowledge, 0},
		{verbs.OpFetchAdd, wire.ReadResponseOnly, 8},
		{verbs.OpSend, wire.ReadResponseOnly, 8},
	} {
		withPeer(t, func(t *testing.T, p *peer, e *end) {
			buf := make([]byte, 16)
			e.post(verbs.SendWR{Op: c.request}, buf[:8])
			p.respond(0, c.response, wire.ACK, noise(c.data))
			if e.await(e.sent, verbs.StatusBadResponse); !bytes.Equal(buf, make([]byte, 16)) {
				t.Errorf("%+v changed the buffer", c)
			}
		})
	}
}

func TestRNRRetryIsThePeers(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		const delay = wire.RNR | 20
		e.post(verbs.SendWR{})
		for range 2 {
			p.expect(wire.SendOnly, 0)
			p.respond(0, wire.Acknowledge, delay, nil)
			p.respond(0, wire.Acknowledge, wire.NAKSequence, nil) // rxe sends this too
			time.Sleep(delay.Delay() - 1)
			p.expectNothing()
			time.Sleep(time.Nanosecond)
		}
		p.expect(wire.SendOnly, 0)
		p.respond(0, wire.Acknowledge, delay, nil)
		e.await(e.sent, verbs.StatusRNRRetryExceeded)
	})
}

func TestTimeoutProbesAndNAKGoesBack(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		mr := must(e.AllocMR())
		must(mr.Map(noise(8), verbs.RemoteRead))
		e.post(verbs.SendWR{Op: verbs.OpWrite}, noise(3*mtu))
		e.post(verbs.SendWR{Op: verbs.OpRegMR, MR: mr}) // would fail if it ran twice
		e.post(verbs.SendWR{})
		ops := []wire.Opcode{wire.WriteFirst, wire.WriteMiddle, wire.WriteLast, wire.SendOnly}
		expect := func(psns ...uint32) {
			t.Helper()
			for _, n := range psns {
				p.expect(ops[n], n)
			}
			p.expectNothing()
		}
		expect(0, 1, 2, 3)
		pastTimeout()
		expect(0, 3)
		p.respond(1, wire.Acknowledge, wire.NAKSequence, nil)
		expect(1, 2, 3)
		p.respond(3, wire.Acknowledge, wire.ACK, nil)
		for range 3 {
			e.await(e.sent, verbs.StatusSuccess)
		}
	})
}

// FuzzQueuePair feeds packets with good ICRCs to a queue pair that has requests
// in flight. Each takes six bytes of the input: opcode, PSN, syndrome, offset,
// length and amount of data.
func FuzzQueuePair(f *testing.F) {
	f.Add([]byte{0x06, 0, 0, 0, 128, 64, 0x08, 1, 0, 0, 0, 64, 0x0c, 2, 0, 0, 128, 0, 0x14, 4, 0, 2, 0, 0})
	f.Add([]byte{0x11, 1, 0x1f, 0, 0, 0, 0x0d, 2, 0x1f, 0, 0, 64, 0x11, 4, 0x60, 0, 0, 0, 0x12, 4, 0x1f, 0, 0, 0})
	f.Add([]byte{0x11, 0, 0x21, 0, 0, 0, 0xff, 9, 0, 0, 0, 0, 0x17, 0, 0, 0, 0, 2, 0x0c, 0, 0, 0, 1, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		withPeer(t, func(t *testing.T, p *peer, e *end) {
			const size = 2 * mtu
			memory := make([]byte, 7*size) // the even parts are offered to nobody
			part := func(i int) []byte { return memory[i*size : (i+1)*size] }
			_, region := e.expose(part(1))
			must(e.PostRecv(&verbs.RecvWR{Buf: part(3), Done: e.onRecv}))
			e.post(verbs.SendWR{}, part(0))
			e.post(verbs.SendWR{Op: verbs.OpRead}, part(5))
			e.post(verbs.SendWR{Op: verbs.OpFetchAdd}, make([]byte, 8))
			e.post(verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Fence}, part(2))
			for s := range slices.Chunk(script[:min(len(script)/6, 64)*6], 6) {
				op, n, data := wire.Opcode(s[0]), uint32(int8(s[1])), bytes.Repeat([]byte{0xee}, 4*int(s[5]))
				switch {
				case op == 0xff:
					time.Sleep(time.Duration(s[1]) * time.Millisecond)
				case op.Is(wire.Response):
					p.respond(n, op, wire.Syndrome(s[2]), data)
				default:
					h := access(op, region, 4*int(int8(s[3])), 4*int(s[4]))
					h.Imm = region.Key + uint32(s[2])
					p.request(n, h, data)
				}
			}
			e.Close()
			if synctest.Wait(); len(e.sent) != 4 || len(e.received) != 1 {
				t.Errorf("%d of 4 requests and %d of 1 Receive completed", len(e.sent), len(e.received))
			}
			for i := 0; i < 7; i += 2 {
				if !bytes.Equal(part(i), make([]byte, size)) {
					t.Errorf("part %d changed", i)
				}
			}
		})
	})
}
