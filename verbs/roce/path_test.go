package roce_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

var anEmptyWrite = wire.Packet{Op: wire.WriteOnly}

// The first swap draws a NAK, and the duplicate that follows shows it was needless.
func TestResponderLearnsToBearReordering(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		p.request(1, anEmptyWrite, nil)
		p.expectAnswer(wire.NAKSequence, 0)
		for _, n := range []uint32{0, 0, 1} {
			p.request(n, anEmptyWrite, nil)
			p.expectAnswer(wire.ACK, n)
		}

		first, second := e.postRecv(1), e.postRecv(1)
		p.request(3, aSend, []byte{2})
		p.expectNothing()
		p.request(2, aSend, []byte{1})
		p.expectAnswer(wire.ACK, 3)
		if len(e.received) != 2 || first[0] != 1 || second[0] != 2 {
			t.Errorf("%d Receives, with %v and %v", len(e.received), first, second)
		}

		p.request(5, anEmptyWrite, nil) // and this time 4 is lost
		p.expectNothing()
		time.Sleep(time.Millisecond)
		p.expectAnswer(wire.NAKSequence, 4)
	})
}

func TestStrayAheadDoesNotStandInForThePeersPacket(t *testing.T) {
	for name, c := range map[string]struct {
		op    wire.Opcode
		ahead uint32
		pause time.Duration
	}{
		"old":          {wire.SendOnly, 2, time.Second},
		"out of place": {wire.SendLast, 2, 0},
		"old and far":  {wire.SendOnly, 1000, time.Second},
		"very far":     {wire.SendOnly, 1 << 20, 0},
	} {
		t.Run(name, func(t *testing.T) {
			withListener(t, nil, func(t *testing.T, p *peer, l verbs.Listener) {
				p.holds = true
				e := p.connect(l)
				p.request(c.ahead, wire.Packet{Op: c.op}, []byte("BAD!"))
				time.Sleep(c.pause)
				for n := range uint32(4) {
					buf := e.postRecv(4)
					p.drain()
					p.request(n, aSend, []byte("good"))
					if e.await(e.received, verbs.StatusSuccess); string(buf) != "good" {
						t.Errorf("Receive %d got %q", n, buf)
					}
				}
				p.expectAnswer(wire.ACK, 3)
			})
		})
	}
}

func TestOnlyWhatWasLostIsSentAgain(t *testing.T) {
	for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
		simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
			writeAndReadBack(client, server, 1<<20) // opens the window
			_, region := server.expose(make([]byte, 1<<20))
			seen := 0
			n.SetFilter(func(_, _ netip.Addr, packet []byte) bool {
				if len(packet) > 4096 {
					seen++
				}
				return len(packet) < 4096 || seen != 20
			})
			client.do(at(op, region, 0), noise(1<<20))
			if seen != 256+1 {
				t.Errorf("%v: %d packets of data for 256, of which one was lost", op, seen)
			}
		})
	}
}

func TestSilenceInMidMessageDrawsOneNAK(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		e.postRecv(2 * mtu)
		p.request(0, wire.Packet{Op: wire.SendFirst}, noise(mtu))
		time.Sleep(3 * time.Millisecond)
		p.expectNothing()
		time.Sleep(2 * time.Millisecond)
		p.expectAnswer(wire.NAKSequence, 1)
		time.Sleep(time.Minute)
		p.expectNothing()

		p.request(1, wire.Packet{Op: wire.SendLast}, noise(1))
		p.expectAnswer(wire.ACK, 1)
		time.Sleep(time.Minute)
		p.expectNothing()
	})
}

func TestMarkedPacketDrawsACNP(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		// The link is fast, and marks all that exceeds a first burst.
		n := simnet.New(simnet.Config{Bottleneck: simnet.Bottleneck{Host: netip.MustParseAddr(serverIP), Rate: 1 << 62, Queue: 1 << 20, MarkRate: 1}})
		p := newPeer(t, n, clientIP, serverIP)
		p.connect(listen(t, n.Provider(serverIP, nil), serverAddr))
		p.write(make([]byte, 1<<13)) // these use up the burst
		for range 1 << 9 {
			p.write(make([]byte, 8))
		}
		p.request(0, anEmptyWrite, nil)
		p.expectAnswer(wire.ACK, 0) // it was not ECN-capable

		p.capable = true
		p.request(1, anEmptyWrite, nil)
		if in := p.next(); in.Op != wire.CNP || in.QPN != peerQPN {
			t.Errorf("got %+v", in.Packet)
		}
		p.expectAnswer(wire.ACK, 1)
		p.request(2, anEmptyWrite, nil) // too soon for another
		p.expectAnswer(wire.ACK, 2)
	})
}

// drain discards the packets that have been sent, and returns their number.
func (p *peer) drain() (n int) {
	for synctest.Wait(); len(p.inbox) > 0; n++ {
		<-p.inbox
	}
	return n
}

func TestCNPSlowsRequests(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		e.post(verbs.SendWR{Op: verbs.OpWrite}, noise(100*mtu))
		window := p.drain()
		p.respond(0, wire.CNP, 0, nil)
		p.respond(uint32(window-1), wire.Acknowledge, wire.ACK, nil)
		if got := p.drain(); got != window/2 {
			t.Errorf("a window of %d became %d", window, got)
		}
	})
}

func TestCNPsAndRepeatsSlowResponses(t *testing.T) {
	withPeer(t, func(t *testing.T, p *peer, e *end) {
		const packets = 10000
		_, region := e.expose(noise(packets * mtu))
		p.request(0, access(wire.ReadRequest, region, 0, packets*mtu), nil)
		rate := func() int {
			time.Sleep(2 * time.Millisecond)
			p.drain()
			time.Sleep(10 * time.Millisecond)
			return p.drain()
		}
		full := rate()
		p.respond(0, wire.CNP, 0, nil)
		notified := rate()
		p.request(1, access(wire.ReadRequest, region, mtu, (packets-1)*mtu), nil)
		if repeated := rate(); notified > full*3/4 || repeated > notified*3/4 || repeated < full/8 {
			t.Errorf("%d packets in 10 ms, then %d after a CNP, and %d after a repeat", full, notified, repeated)
		}
	})
}

func TestRestartedPeerIsNoticed(t *testing.T) {
	for _, restarted := range []string{serverIP, clientIP} {
		simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
			writeAndReadBack(client, server, 100)
			n.Restart(restarted)
			listen(t, n.Provider(restarted, nil), restarted+":1")
			survivor, start := map[string]*end{serverIP: client, clientIP: server}[restarted], time.Now()
			survivor.post(verbs.SendWR{Op: verbs.OpWrite})
			survivor.await(survivor.sent, verbs.StatusFlushed)
			wantError(t, survivor.Err(), verbs.ErrDisconnected, "may have restarted")
			if took := time.Since(start); took > 200*time.Millisecond {
				t.Errorf("it took %v of simulated time", took)
			}
		})
	}
}

// Only data is lost here, so both ends are asked, and both know the connection.
func TestInquiriesDoNotEndALiveConnection(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		n.SetFilter(func(_, _ netip.Addr, packet []byte) bool { return wire.Opcode(packet[0]) == wire.DatagramSend })
		time.AfterFunc(5*time.Second, func() { n.SetFilter(nil) })
		server.post(verbs.SendWR{Op: verbs.OpWrite})
		client.do(verbs.SendWR{Op: verbs.OpWrite})
		server.await(server.sent, verbs.StatusSuccess)
	})
}

// Linux takes a repeated REQ for a new one if it has lost the connection.
func TestRebootedLinuxIsNoticed(t *testing.T) {
	for _, answer := range []wire.Message{
		{Kind: wire.REP, LocalID: peerID + 1, QPN: peerQPN},
		{Kind: wire.REJ, Reason: wire.NoListener},
	} {
		bubble.Test(t, func(t *testing.T) {
			n := simnet.New(simnet.Config{})
			p := newPeer(t, n, serverIP, clientIP)
			e, result := dial(t, n.Provider(clientIP, nil), serverAddr)
			req := p.expectCM(wire.REQ)
			p.sendCM(wire.Message{Kind: wire.REP, Transaction: req.Transaction, LocalID: peerID, RemoteID: req.LocalID, QPN: peerQPN, PSN: peerPSN})
			check(t, <-result)
			answer.Transaction, answer.RemoteID = req.Transaction, req.LocalID
			p.sendCM(answer) // nobody has asked
			p.drain()

			e.post(verbs.SendWR{})
			time.Sleep(210 * time.Millisecond)
			p.expect(wire.SendOnly, 0)
			p.expect(wire.SendOnly, 0)
			if again := p.expectCM(wire.REQ); again.LocalID != req.LocalID || again.QPN != req.QPN {
				t.Fatalf("%+v does not repeat %+v", again, req)
			}
			for _, spoil := range []func(*wire.Message){func(m *wire.Message) { m.Transaction++ }, func(m *wire.Message) { m.RemoteID++ }} {
				stray := answer
				spoil(&stray)
				p.sendCM(stray)
			}
			check(t, e.Err())
			p.sendCM(answer)
			wantError(t, e.Err(), verbs.ErrDisconnected, "may have restarted")
		})
	}
}

func TestPathThatDropsLargePackets(t *testing.T) {
	for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
		simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
			n.SetFilter(func(_, _ netip.Addr, packet []byte) bool { return len(packet) < 1400 })
			_, region := server.expose(make([]byte, 1<<16))
			start := time.Now()
			client.post(at(op, region, 0), noise(1<<16))
			client.await(client.sent, verbs.StatusRetryExceeded)
			wantError(t, client.Err(), syscall.ETIMEDOUT, "with 4096 bytes of data, but answers small ones")
			<-server.Done()
			wantError(t, server.Err(), verbs.ErrMTU, "only small packets")
			wantError(t, client.Err(), verbs.ErrMTU, "raise that or lower the MTU")
			if took := time.Since(start); took > 5*time.Second {
				t.Errorf("it took %v of simulated time", took)
			}
		})
	}
}

func TestDeadPeerIsNotBlamedOnThePath(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		n.SetCut(true)
		client.post(verbs.SendWR{}, noise(1<<16))
		client.await(client.sent, verbs.StatusRetryExceeded)
		wantError(t, client.Err(), syscall.ETIMEDOUT, "stopped answering, through 15 retries")
	})
}

func TestConnectionsSpreadOverSourcePorts(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n := simnet.New(lan)
		p, l := n.Provider(clientIP, nil), listen(t, n.Provider(serverIP, nil), serverAddr)
		for range 16 {
			client, server := connect(t, p, l)
			writeAndReadBack(client, server, 100)
		}
		if c, s := n.SourcePorts(clientIP), n.SourcePorts(serverIP); c < 8 || s < 8 {
			t.Errorf("the client used %d ports, and the server %d", c, s)
		}
	})
}

func TestStatefulFirewallIsPassed(t *testing.T) {
	for _, walled := range []string{clientIP, serverIP} {
		for _, serverFirst := range []bool{false, true} {
			simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
				n.SetFirewall(walled)
				start := time.Now()
				if serverFirst {
					writeAndReadBack(server, client, 1<<16)
				}
				writeAndReadBack(client, server, 1<<16)
				writeAndReadBack(server, client, 1<<16)
				if took := time.Since(start); took > 100*time.Millisecond {
					t.Errorf("%s, server first %v: it took %v of simulated time", walled, serverFirst, took)
				}
			})
		}
	}
}

// Of the name's addresses, one is silent, one runs no RoCE, and one has no
// listener on the port.
func withName(t *testing.T) (n *simnet.Network, name string) {
	n = simnet.New(simnet.Config{Faults: lan.Faults, Names: map[string][]string{
		"server": {"2001:db8::2", "192.0.2.7", "192.0.2.8", "192.0.2.9", serverIP},
	}})
	n.Host("192.0.2.8")
	listen(t, n.Provider("192.0.2.9", nil), "192.0.2.9:1")
	return n, "server:20049"
}

func TestEveryAddressOfANameIsDialled(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n, name := withName(t)
		p, l := n.Provider(clientIP, nil), listen(t, n.Provider(serverIP, nil), serverAddr)
		start := time.Now()
		check(t, p.Probe(t.Context(), name))
		var client *end
		var buf []byte
		result := make(chan error)
		go func() {
			result <- verbs.Dial(t.Context(), p, name, verbs.QPConfig{}, func(ctx context.Context, qp verbs.QP) error {
				client = newEnd(t, qp)
				buf = client.postRecv(1)
				return qp.Connect(ctx, usual)
			})
		}()
		server := accept(t, l)
		check(t, <-result)
		server.do(verbs.SendWR{}, []byte{7})
		client.await(client.received, verbs.StatusSuccess)
		if got := client.Info().RemoteAddr.String(); got != serverAddr || buf[0] != 7 || time.Since(start) > time.Second {
			t.Errorf("received %v from %s, after %v", buf, got, time.Since(start))
		}
		server.Close()
		if <-client.Done(); !errors.Is(client.Err(), verbs.ErrDisconnected) || len(client.received) != 0 {
			t.Errorf("%v, and %d more completions", client.Err(), len(client.received))
		}
	})
}

func TestNameWithNoListener(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n, name := withName(t)
		p := n.Provider(clientIP, nil)
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		err := verbs.Dial(ctx, p, name, verbs.QPConfig{}, func(ctx context.Context, qp verbs.QP) error {
			defer qp.Close()
			return qp.Connect(ctx, usual)
		})
		wantError(t, err, verbs.ErrRefused, "nothing listens on RDMA port 20049")
		wantError(t, err, syscall.ETIMEDOUT, "no answer from 192.0.2.7")
		if _, err := p.Resolve(ctx, "nobody:1", verbs.QPConfig{}); !errors.As(err, new(*net.DNSError)) {
			t.Error(err)
		}
	})
}

// Two ends that know each other send only what was lost, and deepen their Reads. This
// is what that gains over treating each other as strangers, in simulated time.
func TestOwnKindPaysForItself(t *testing.T) {
	for name, tc := range map[string]struct {
		loss        float64
		op          verbs.Opcode
		size, count int
	}{
		"Writes with 1% loss": {0.01, verbs.OpWrite, 128 << 10, 64},
		"Reads with 1% loss":  {0.01, verbs.OpRead, 128 << 10, 64},
		"small Reads":         {0, verbs.OpRead, 512, 120},
	} {
		var took [2]time.Duration
		var packets [2]int
		for run := range 8 {
			i := run % 2
			bubble.Test(t, func(t *testing.T) {
				n := simnet.New(simnet.Config{Seed: uint64(run / 2), Faults: simnet.Faults{Delay: 50 * time.Microsecond}})
				p, l := n.Provider(clientIP, nil), listen(t, n.Provider(serverIP, nil), serverAddr)
				if i == 1 {
					roce.Disguise(l, newEnd(t, must(p.Resolve(t.Context(), serverAddr, verbs.QPConfig{}))).QP)
				}
				client, server := connectWith(t, p, l, verbs.ConnParam{ResponderResources: 16, InitiatorDepth: 16})
				_, region := server.expose(make([]byte, tc.size))
				n.SetFaults(simnet.Faults{Delay: 50 * time.Microsecond, Loss: tc.loss})
				start, buf := time.Now(), make([]byte, tc.size)
				for range tc.count {
					client.post(at(tc.op, region, 0), buf)
				}
				for range tc.count {
					client.await(client.sent, verbs.StatusSuccess)
				}
				took[i] += time.Since(start)
				packets[i] += n.Stats().Sent
			})
		}
		t.Logf("%s: %v and %d packets; as strangers, %v and %d", name, took[0], packets[0], took[1], packets[1])
		if 10*took[1] < 15*took[0] && 10*packets[1] < 11*packets[0] {
			t.Errorf("%s gain neither a third of the time nor a tenth of the packets", name)
		}
	}
}
