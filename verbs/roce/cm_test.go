package roce_test

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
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

func TestDialling(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n := simnet.New(simnet.Config{MTU: 1500})
		p := newPeer(t, n, serverIP, clientIP)
		e, result := dial(t, n.Provider(clientIP, nil), serverAddr)
		req := p.expectCM(wire.REQ)
		if req.MTU != 1024 || req.To.String() != serverAddr || req.Timeout != 14 || req.RNRRetry != 7 {
			t.Errorf("%+v", req)
		}
		p.qpn, p.psn = req.QPN, req.PSN
		rep := wire.Message{Kind: wire.REP, LocalID: peerID, RemoteID: req.LocalID, QPN: peerQPN, PSN: peerPSN}
		for range 2 { // as when the RTU is lost
			p.sendCM(rep)
			p.expectCM(wire.RTU)
		}
		check(t, <-result)

		// Each side sends from the PSN that the other stated.
		e.post(verbs.SendWR{})
		p.expect(wire.SendOnly, 0)
		e.postRecv(0)
		p.request(0, aSend, nil)
		p.expectAnswer(wire.ACK, 0)

		dreq := wire.Message{Kind: wire.DREQ, LocalID: peerID, RemoteID: req.LocalID, QPN: req.QPN ^ 1}
		p.sendCM(dreq)
		p.expectCM(wire.DREP)
		check(t, e.Err())
		dreq.QPN = req.QPN
		for range 2 {
			p.sendCM(dreq)
			p.expectCM(wire.DREP)
		}
		if !errors.Is(e.Err(), verbs.ErrDisconnected) {
			t.Error(e.Err())
		}
		p.sendCM(rep)
		p.expectREJ(wire.BadCommID)
	})
}

func TestAccepting(t *testing.T) {
	withListener(t, nil, func(t *testing.T, p *peer, l verbs.Listener) {
		e, result := p.open(l)
		p.sendCM(p.req(peerID))
		p.expectCM(wire.REP)
		pastTimeout()
		p.expectCM(wire.REP)

		e.postRecv(0)
		p.request(0, aSend, nil) // stands in for the RTU
		check(t, <-result)
		p.expectAnswer(wire.ACK, 0)

		e.Close()
		p.expectAnswer(wire.ACK, 0)
		if dreq := p.expectCM(wire.DREQ); dreq.QPN != peerQPN || dreq.RemoteID != peerID {
			t.Errorf("%+v", dreq)
		}
		p.sendCM(wire.Message{Kind: wire.DREP, LocalID: peerID, RemoteID: p.id})
		time.Sleep(time.Minute)
		p.expectNothing()
		p.sendCM(p.req(peerID))
		p.expectREJ(wire.Stale)
	})
}

func TestHandshakesAreBounded(t *testing.T) {
	withListener(t, &roce.Config{MaxHandshakes: 2}, func(t *testing.T, p *peer, l verbs.Listener) {
		p.sendCM(p.req(1))
		p.sendCM(p.req(2))
		p.expectNothing()
		p.sendCM(p.req(1))
		p.expectCM(wire.MRA)
		p.sendCM(p.req(3))
		p.expectREJ(wire.NoResources)

		p.sendCM(wire.Message{Kind: wire.REJ, LocalID: 2, Subject: wire.AboutOther, Reason: wire.TimedOut})
		time.Sleep(10 * time.Second)
		p.expectREJ(wire.NoResources)
		p.expectNothing()

		_, result := p.open(l) // and no RTU follows
		if err := <-result; !errors.Is(err, syscall.ETIMEDOUT) {
			t.Error(err)
		}
	})
}

func TestBadREQs(t *testing.T) {
	withListener(t, &roce.Config{MTU: 1024}, func(t *testing.T, p *peer, l verbs.Listener) {
		for reason, spoil := range map[wire.Reason]func(*wire.Message){
			wire.NoListener:   func(m *wire.Message) { m.To = netip.AddrPortFrom(m.To.Addr(), 1) },
			wire.BadTransport: func(m *wire.Message) { m.Transport = 1 },
			wire.BadGID:       func(m *wire.Message) { m.From = netip.MustParseAddrPort("192.0.2.9:1") },
			wire.Unsupported:  func(m *wire.Message) { m.QPN = 1 },
			wire.BadMTU:       func(m *wire.Message) { m.MTU = 2048 },
		} {
			req := p.req(peerID)
			spoil(&req)
			p.sendCM(req)
			p.expectREJ(reason)
		}
	})
}

func TestRejectionSurvivesLoss(t *testing.T) {
	withListener(t, nil, func(t *testing.T, p *peer, l verbs.Listener) {
		p.sendCM(p.req(1))
		must(l.Accept(t.Context())).Reject()
		p.expectREJ(wire.Consumer)
		p.sendCM(p.req(1))
		p.expectREJ(wire.Consumer)
	})
}

func TestLateREJIsADisconnect(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		p.sendCM(wire.Message{Kind: wire.REJ, LocalID: peerID, RemoteID: p.id, Subject: wire.AboutREP, Reason: wire.BadCommID})
		if !errors.Is(e.Err(), verbs.ErrDisconnected) {
			t.Error(e.Err())
		}
	})
}

func TestSilentHost(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		p := simnet.New(lan).Provider(clientIP, nil)
		start := time.Now()
		_, result := dial(t, p, serverAddr)
		for _, err := range []error{p.Probe(t.Context(), serverIP), <-result} {
			if !errors.Is(err, syscall.ETIMEDOUT) || !strings.Contains(err.Error(), "no answer from "+serverIP) {
				t.Error(err)
			}
		}
		if took := time.Since(start); took > 7*time.Second {
			t.Errorf("took %v", took)
		}
	})
}

// A deafNetwork's sockets fail to read, once broken is closed.
type deafNetwork struct {
	packetio.Network
	broken chan struct{}
}

type deafSocket struct {
	packetio.Socket
	broken chan struct{}
}

func (n deafNetwork) Open(local netip.Addr, receiveBuffer int) (packetio.Socket, error) {
	s, err := n.Network.Open(local, receiveBuffer)
	return deafSocket{s, n.broken}, err
}

func (s deafSocket) Read(func() bool) ([]packetio.Datagram, error) {
	<-s.broken
	return nil, syscall.EACCES
}

func TestBrokenSocketFailsItsUsers(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		p, broken := roce.New(&roce.Config{Source: netip.MustParseAddr(serverIP)}), make(chan struct{})
		packetio.Attach(p, deafNetwork{simnet.New(lan).Host(serverIP), broken})
		l := listen(t, p, serverAddr)
		_, early := dial(t, p, clientIP+":1")
		time.AfterFunc(time.Second, func() { close(broken) })
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, accept := l.Accept(ctx)
		_, again := l.Accept(ctx)
		second := listen(t, p, serverIP+":1")
		_, acceptLate := second.Accept(ctx)
		_, late := dial(t, p, clientIP+":1")
		ud := must(p.OpenDatagram(ctx, netip.Addr{}, 1, verbs.QPConfig{}))
		defer ud.Close()
		status := make(chan verbs.Status, 1)
		must(ud.PostRecv(&verbs.RecvWR{Done: func(wc *verbs.WC) { status <- wc.Status }}))
		if got := <-status; got != verbs.StatusFlushed {
			t.Errorf("a Receive of datagrams has status %v", got)
		}
		for i, err := range []error{accept, again, acceptLate, <-early, <-late, p.Probe(ctx, clientIP)} {
			if !errors.Is(err, syscall.EACCES) {
				t.Errorf("call %d: %v", i, err)
			}
		}
	})
}

func TestSlowListenerWithSmallerMTU(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n := simnet.New(simnet.Config{Faults: simnet.Faults{Duplicate: 1, Delay: time.Millisecond}})
		l := listen(t, n.Provider(serverIP, &roce.Config{MTU: 1024}), ":20049")
		client, result := dial(t, n.Provider(clientIP, nil), serverAddr)
		time.Sleep(9 * time.Second) // past ConnectTimeout
		server := accept(t, l)
		check(t, <-result)
		if c, s := client.Info().MTU, server.Info().MTU; c != 1024 || s != 1024 {
			t.Errorf("MTUs %d and %d", c, s)
		}
		writeAndReadBack(client, server, 5000)
	})
}

func TestBadSettingsAndAddresses(t *testing.T) {
	n := simnet.New(simnet.Config{})
	for _, c := range []struct {
		cfg        roce.Config
		addr, want string
	}{
		{roce.Config{MTU: 1500}, serverAddr, "must be 256, 512"},
		{roce.Config{ReceiveBuffer: -1}, serverAddr, "negative"},
		{roce.Config{ACKTimeout: 1}, serverAddr, "ACKTimeout"},
		{roce.Config{}, serverIP, "missing port"},
		{roce.Config{}, serverIP + ":65536", "up to 65535"},
		{roce.Config{}, "224.0.0.1:1", "one host"},
		{roce.Config{}, "[fe80::1%eth0]:1", "link-local"},
		{roce.Config{}, "[2001:db8::2]:1", "IP version"},
	} {
		_, err := n.Provider(clientIP, &c.cfg).Resolve(t.Context(), c.addr, verbs.QPConfig{})
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

// FuzzConnectionManager feeds CM messages to a listener that accepts whatever
// it can, and to a connection half-way through its handshake. Each takes four
// bytes of the input: its kind, and a place and a mask to spoil it with.
func FuzzConnectionManager(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0, 4, 0, 0, 0, 5, 0, 0, 0})
	f.Add([]byte{0, 24, 1, 60, 1, 33, 0xff, 0, 2, 0, 0, 9, 3, 0, 0, 0, 6, 0, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		withListener(t, nil, func(t *testing.T, p *peer, l verbs.Listener) {
			_, result := p.open(l)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			go func() {
				for r, err := l.Accept(ctx); err == nil; r, err = l.Accept(ctx) {
					q := must(r.Open(verbs.QPConfig{}))
					_ = q.Connect(ctx, usual)
					q.Close()
				}
			}()
			for s := range slices.Chunk(script[:min(len(script)/4, 32)*4], 4) {
				m := p.req(peerID)
				if m.Kind += wire.Kind(s[0] % 7); m.Kind != wire.REQ {
					m.RemoteID, m.QPN = p.id, p.qpn
				}
				mad := m.Marshal()
				mad[s[1]] ^= s[2]
				p.sendMAD(mad)
				time.Sleep(time.Duration(s[3]) * time.Millisecond)
			}
			t.Log(<-result) // a handshake that never ended would leave the bubble stuck
			cancel()
			synctest.Wait()
			check(t, p.net.Provider("192.0.2.3", nil).Probe(t.Context(), serverIP))
		})
	})
}

func TestListenerNamesAnMTUThatItRefuses(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n := simnet.New(simnet.Config{MTU: 1500})
		p, l := newPeer(t, n, clientIP, serverIP), listen(t, n.Provider(serverIP, nil), serverAddr)
		p.mtu = 4096
		p.sendCM(p.req(peerID))
		p.expectREJ(wire.BadMTU)
		wantError(t, <-l.Info().Warnings, verbs.ErrMTU, "4096 bytes of data, and this side takes 1024 on a link whose MTU is 1500")
	})
}
