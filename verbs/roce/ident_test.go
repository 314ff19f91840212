package roce_test

import (
	"bytes"
	"net/netip"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// withFullPackets runs f with a peer whose packets have 4096 bytes, and whose first has come.
func withFullPackets(t *testing.T, f func(*testing.T, *peer, *end)) {
	withListener(t, nil, func(t *testing.T, p *peer, l verbs.Listener) {
		p.mtu = wire.MaxMTU
		e := p.connect(l)
		p.request(0, wire.Packet{Op: wire.WriteOnly, AckReq: true}, nil)
		p.expectAnswer(wire.ACK, 0)
		f(t, p, e)
	})
}

func TestNoDamagedByteIsBelieved(t *testing.T) {
	skipIfShort(t)
	withFullPackets(t, func(t *testing.T, p *peer, e *end) {
		data, buf := noise(wire.MaxMTU), e.postRecv(wire.MaxMTU)
		packet := p.encode(wire.Packet{Op: wire.SendOnly, QPN: p.qpn, PSN: p.psn + 1}, data)
		var summer wire.Summer
		summer.SetPath(netip.AddrPortFrom(p.from, wire.Port), p.to)
		passed := 0
		for i := wire.BTHLen; i < len(packet)-wire.ICRCLen; i++ {
			sound := packet[i]
			for flips := 1; flips <= 0xff; flips++ {
				packet[i] = sound ^ byte(flips)
				if _, ok := summer.Check(packet, 0); ok {
					passed++
					if p.write(packet); len(e.received) > 0 {
						t.Fatalf("byte %d of the data was believed with the bits %#x flipped", i-wire.BTHLen, flips)
					}
				}
			}
			packet[i] = sound
		}
		if p.write(packet); passed == 0 || len(e.received) != 1 || !bytes.Equal(buf, data) {
			t.Errorf("%d damaged packets fitted their ICRC, and then %d Receives completed", passed, len(e.received))
		}
	})
}

func TestJumpOfTheIdentificationCostsOneRepeat(t *testing.T) {
	withFullPackets(t, func(t *testing.T, p *peer, e *end) {
		e.postRecv(8)
		p.ident += 5000
		p.request(1, aSend, noise(8))
		p.expect(wire.WriteOnly, wire.Mask24)
		p.expectAnswer(wire.NAKSequence, 1)
		p.respond(wire.Mask24, wire.Acknowledge, wire.ACK, nil)
		p.request(1, aSend, noise(8))
		p.expectAnswer(wire.ACK, 1)
	})
}

func TestLikelyIdentificationsAreBelieved(t *testing.T) {
	for name, step := range map[string]func(*peer){
		"after a loss": func(p *peer) { p.ident += 100 },
		"overtaken":    func(p *peer) { p.ident -= 20 },
		"after a pause": func(p *peer) {
			time.Sleep(5 * time.Second)
			p.ident += 5000
		},
		"from a sender that does not count": func(p *peer) {
			for range 2 {
				p.ident += 9000
				p.respond(wire.Mask24, wire.Acknowledge, wire.ACK, nil)
			}
			p.ident += 9000
		},
	} {
		t.Run(name, func(t *testing.T) {
			withFullPackets(t, func(t *testing.T, p *peer, e *end) {
				for n := range uint32(3) {
					e.postRecv(8)
					step(p)
					p.request(1+n, aSend, noise(8))
					p.expectAnswer(wire.ACK, 1+n)
				}
			})
		})
	}
}
