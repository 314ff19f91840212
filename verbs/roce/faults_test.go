package roce_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
	"github.com/xprtrdma/xprtrdma/verbs/verbstest"
)

var seeds = flag.Int("seeds", 60, "how many seeds TestRandomTraffic runs")

const clientIP, serverIP, serverAddr = "192.0.2.1", "192.0.2.2", "192.0.2.2:20049"

func simulate(t *testing.T, netCfg simnet.Config, cfg *roce.Config, f func(t *testing.T, n *simnet.Network, client, server *end)) {
	bubble.Test(t, func(t *testing.T) {
		n := simnet.New(netCfg)
		client, server := connect(t, n.Provider(clientIP, cfg), listen(t, n.Provider(serverIP, cfg), serverAddr))
		f(t, n, client, server)
	})
}

var lan = simnet.Config{Faults: simnet.Faults{Delay: 20 * time.Microsecond}}

func writeAndReadBack(client, server *end, size int) {
	client.tb.Helper()
	data, back := noise(size), make([]byte, size)
	_, region := server.expose(make([]byte, size))
	client.do(at(verbs.OpWrite, region, 0), data)
	client.do(at(verbs.OpRead, region, 0), back)
	if !bytes.Equal(back, data) {
		client.tb.Fatalf("%d bytes came back changed", size)
	}
}

func TestConformanceUnderFaults(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	faults := simnet.Faults{Loss: 0.02, Duplicate: 0.02, Reorder: 0.005, Corrupt: 0.01, Full: 0.02}
	seed := uint64(0)
	verbstest.TestProvider(t, func(*testing.T) verbstest.Network {
		seed++
		n := simnet.New(simnet.Config{Seed: seed, Faults: faults, NearWrap: true})
		return verbstest.Network{Client: n.Provider("2001:db8::1", nil), Server: n.Provider("2001:db8::2", nil), Addr: "[2001:db8::2]:0"}
	}, &verbstest.Config{Skip: map[string]string{"Datagram": "datagrams are not sent again"}})
}

// traffic posts random requests, and compares their effects with a model.
func traffic(r *rand.Rand, from, to *end) (finish func()) {
	const size = 1 << 16
	model, remote := noise(size), noise(size)
	_, region := to.expose(remote)
	return func() {
		var got, want [][]byte
		const requests = 40
		for range requests {
			n := r.IntN(1 << r.IntN(16))
			off := r.IntN(size-n-8) &^ 7
			local, cut := bytes.Clone(model[size-n:]), r.IntN(n+1)
			// Without a fence, a Read that is repeated may see what came after it.
			fenced := func(wr verbs.SendWR) verbs.SendWR { wr.Flags = verbs.Fence; return wr }
			switch r.IntN(7) {
			case 6:
				var bundle [][]byte
				for range 1 + r.IntN(3) {
					message := noise(1 + r.IntN(1<<r.IntN(14)))
					bundle, got, want = append(bundle, message), append(got, to.postRecv(len(message))), append(want, message)
				}
				from.post(verbs.SendWR{Flags: verbs.Bundle}, bundle...)
			case 0:
				got, want = append(got, to.postRecv(n)), append(want, local)
				from.post(verbs.SendWR{}, local[:cut], local[cut:])
			case 1:
				copy(model[off:], local)
				from.post(fenced(at(verbs.OpWrite, region, off)), local[:cut], local[cut:])
			case 2:
				old, wr := make([]byte, 8), fenced(at(verbs.OpFetchAdd, region, off))
				got, want, wr.Operand = append(got, old), append(want, bytes.Clone(model[off:off+8])), 3
				binary.NativeEndian.PutUint64(model[off:], binary.NativeEndian.Uint64(model[off:])+3)
				from.post(wr, old)
			case 3:
				from.post(verbs.SendWR{Op: verbs.OpWrite})
			default:
				got, want = append(got, local), append(want, bytes.Clone(model[off:off+n]))
				from.post(at(verbs.OpRead, region, off), local[:cut], local[cut:])
			}
		}
		for range requests {
			if wc := <-from.sent; wc.Status != verbs.StatusSuccess {
				from.tb.Errorf("%v: %v", wc.Status, from.Err())
				return
			}
		}
		back := make([]byte, size)
		from.do(at(verbs.OpRead, region, 0), back)
		for i := range got {
			if !bytes.Equal(got[i], want[i]) {
				from.tb.Errorf("result %d, of %d bytes, is wrong", i, len(want[i]))
			}
		}
		if !bytes.Equal(back, model) {
			from.tb.Error("the region differs from the model")
		}
	}
}

func TestRandomTraffic(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for seed := range uint64(*seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			some := func(most float64) float64 { return most * float64(r.IntN(3)) / 2 }
			netCfg := simnet.Config{Seed: seed, NearWrap: true, RefuseGSO: seed%5 == 0, MTU: []int{400, 1500, 9000}[seed%3],
				Faults: simnet.Faults{
					Loss: some(0.15), Duplicate: some(0.2), Reorder: some(0.2), Corrupt: some(0.05), Full: some(0.2),
					Delay: time.Microsecond << r.IntN(15), Jitter: time.Microsecond << r.IntN(10),
				}}
			simulate(t, netCfg, &roce.Config{ReceiveBuffer: 16384 << r.IntN(8)}, func(t *testing.T, _ *simnet.Network, client, server *end) {
				there, back := traffic(r, client, server), traffic(rand.New(rand.NewPCG(seed, 1)), server, client)
				done := make(chan struct{})
				go func() { defer close(done); back() }()
				there()
				<-done
			})
		})
	}
}

func TestBulkFitsADefaultSocket(t *testing.T) {
	simulate(t, lan, &roce.Config{ReceiveBuffer: 212992}, func(t *testing.T, n *simnet.Network, client, server *end) {
		writeAndReadBack(client, server, 8<<20)
		if s := n.Stats(); s.Overflowed != 0 || client.Info().Retransmits != 0 || s.Sent < 4*s.Messages {
			t.Errorf("%+v, and %d retransmits", s, client.Info().Retransmits)
		}
	})
}

func TestOverflowIsCountedAndSurvived(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n := simnet.New(lan)
		l := listen(t, n.Provider(serverIP, &roce.Config{ReceiveBuffer: 65536}), serverAddr)
		client, server := connect(t, n.Provider(clientIP, nil), l)
		writeAndReadBack(client, server, 4<<20)
		drops, again := server.Info().SocketDrops, client.Info().Retransmits
		if drops == 0 || again < drops || n.Stats().Sent > 2*2048 {
			t.Errorf("%d drops, %d retransmits, %+v", drops, again, n.Stats())
		}
	})
}

func TestRepliesAndTheirACKShareAMessage(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		const calls = 16 // a larger batch is answered in halves
		for range calls {
			client.postRecv(64)
			must(server.PostRecv(&verbs.RecvWR{Buf: make([]byte, 64), Done: func(*verbs.WC) { server.post(verbs.SendWR{}, noise(64)) }}))
		}
		before := n.Stats()
		for range calls {
			client.post(verbs.SendWR{Flags: verbs.Deferred}, noise(40))
		}
		client.Flush(false)
		for range calls {
			server.await(server.sent, verbs.StatusSuccess)
		}
		// The calls, the replies with one ACK, and the ACK of the replies.
		if s := n.Stats(); s.Messages-before.Messages != 3 || s.Sent-before.Sent != 2*calls+2 {
			t.Errorf("from %+v to %+v", before, s)
		}
	})
}

func TestEachSingleLossIsRepairedQuickly(t *testing.T) {
	for lose := range 22 {
		simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
			writeAndReadBack(client, server, 1) // measures the round trip
			seen := 0
			n.SetFilter(func(_, _ netip.Addr, _ []byte) bool { seen++; return seen != lose+1 })
			start := time.Now()
			writeAndReadBack(client, server, 10*4096)
			if took := time.Since(start); took > 2*time.Millisecond || n.Stats().Lost != 1 {
				t.Errorf("losing packet %d took %v of simulated time; %+v", lose, took, n.Stats())
			}
		})
	}
}

// A full socket drops a run of packets, and then the first repeats of them too.
func TestLostRepeatsAreNotMendedOneByOne(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		const size = 64 * 4096
		writeAndReadBack(client, server, 16*size) // opens the window
		_, region := server.expose(make([]byte, size))
		// Scattered losses from packet 4 on make the sender go back, and then packets 20
		// to 61 are lost for a second time.
		var psns []string
		copies := map[string]int{}
		n.SetFilter(func(from, _ netip.Addr, packet []byte) bool {
			if from.String() != clientIP {
				return true
			}
			psn := string(packet[9:12])
			if copies[psn]++; copies[psn] == 1 {
				psns = append(psns, psn)
			}
			i := slices.Index(psns, psn)
			return i < 4 || i > 61 || copies[psn] > 2 || copies[psn] == 2 && i < 20 && i%2 == 0 || copies[psn] == 1 && i < 20 && i%2 == 1
		})
		start := time.Now()
		client.do(at(verbs.OpWrite, region, 0), noise(size))
		if took := time.Since(start); took > 15*time.Millisecond {
			t.Errorf("it took %v of simulated time; %+v", took, n.Stats())
		}
	})
}

func TestOutage(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		writeAndReadBack(client, server, 1)
		sent := n.Stats().Sent
		if time.Sleep(time.Hour); n.Stats().Sent != sent {
			t.Error("an idle connection sends packets")
		}

		n.SetCut(true)
		time.AfterFunc(10*time.Second, func() { n.SetCut(false) })
		client.do(verbs.SendWR{Op: verbs.OpRead})

		n.SetCut(true)
		start := time.Now()
		client.post(verbs.SendWR{Op: verbs.OpWrite})
		client.await(client.sent, verbs.StatusRetryExceeded)
		if took := time.Since(start); took < 12*time.Second || took > 16*time.Second || !errors.Is(client.Err(), syscall.ETIMEDOUT) {
			t.Errorf("after %v: %v", took, client.Err())
		}
	})
}

func TestCloseAcknowledgesThroughLoss(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		datagrams := 0
		n.SetFilter(func(_, _ netip.Addr, packet []byte) bool {
			if wire.Opcode(packet[0]) == wire.DatagramSend {
				datagrams++
				return datagrams > 2
			}
			return wire.Opcode(packet[0]) != wire.Acknowledge
		})
		client.postRecv(8)
		server.post(verbs.SendWR{}, noise(8))
		client.await(client.received, verbs.StatusSuccess)
		client.Close()
		server.await(server.sent, verbs.StatusSuccess)
		if <-server.Done(); !errors.Is(server.Err(), verbs.ErrDisconnected) {
			t.Error(server.Err())
		}
	})
}

func TestVanishedPeerIsNoticedAtOnce(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		n.SetCut(true)
		client.Close()
		n.SetCut(false)
		server.post(verbs.SendWR{Op: verbs.OpWrite})
		if server.await(server.sent, verbs.StatusFlushed); !errors.Is(server.Err(), verbs.ErrDisconnected) {
			t.Error(server.Err())
		}
	})
}

// A wideHost takes its link to be wider than the path is.
type wideHost struct{ packetio.Network }

func (h wideHost) Interfaces() ([]packetio.Interface, error) {
	list, err := h.Network.Interfaces()
	list[0].MTU = 9000
	return list, err
}

func (wideHost) Route(src, _ netip.Addr) (netip.Addr, int, error) { return src, 9000, nil }

func TestNarrowPath(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		p := roce.New(&roce.Config{Source: netip.MustParseAddr(serverIP)})
		packetio.Attach(p, wideHost{simnet.New(simnet.Config{MTU: 1500}).Host(serverIP)})

		client, _ := connect(t, p, listen(t, p, serverAddr))
		client.post(verbs.SendWR{}, noise(2000))
		if client.await(client.sent, verbs.StatusFlushed); !strings.Contains(client.Err().Error(), "lower the MTU") {
			t.Error(client.Err())
		}

		ud := must(p.OpenDatagram(t.Context(), netip.Addr{}, 1, verbs.QPConfig{}))
		defer ud.Close()
		received, self := make(chan verbs.WC, 1), ud.Local()
		must(ud.PostRecv(&verbs.RecvWR{Buf: make([]byte, 2000), Done: func(wc *verbs.WC) { received <- *wc }}))
		small := verbs.SendWR{SGL: [][]byte{noise(8)}, To: &self}
		must(ud.PostSend(&verbs.SendWR{SGL: [][]byte{noise(2000)}, To: &self, Next: &small}))
		if wc := <-received; wc.Status != verbs.StatusSuccess || wc.Len != 8 {
			t.Errorf("after a datagram that was too large: %+v", wc)
		}
	})
}

// Any change to the IPv4 ID passes the 16-bit check, and so does corruption that
// looks like one. Between two of ours the ID is small, which catches it.
func TestOwnPeerGetsAStrongerCheck(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		n.SetFilter(func(from, to netip.Addr, packet []byte) bool {
			if wire.Opcode(packet[0]) == wire.SendOnly {
				copy(packet, (&peer{from: from, to: to}).seal(packet[:len(packet)-wire.ICRCLen]))
			}
			return true
		})
		server.postRecv(8)
		client.post(verbs.SendWR{}, noise(8))
		if time.Sleep(time.Second); len(server.received) != 0 {
			t.Error("a packet with a large ID was taken")
		}
		n.SetFilter(nil)
		server.await(server.received, verbs.StatusSuccess)
	})
}

// The server takes 100 µs over each message, so the last waits a hundred times as
// long as any round trip that its connection has seen.
func TestCrowdDoesNotRepeatWhatIsOnlyQueued(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const conns, rounds = 500, 4
		n := simnet.New(lan)
		p, l := n.Provider(clientIP, nil), listen(t, n.Provider(serverIP, nil), serverAddr)
		var clients []*end
		for range conns {
			client, server := connect(t, p, l)
			server.onRecv = func(*verbs.WC) { time.Sleep(100 * time.Microsecond) }
			for range rounds {
				server.postRecv(8)
			}
			clients = append(clients, client)
		}
		var repeats uint64
		for range rounds {
			for _, c := range clients {
				c.post(verbs.SendWR{}, noise(8))
			}
			for _, c := range clients {
				c.await(c.sent, verbs.StatusSuccess)
			}
		}
		for _, c := range clients {
			repeats += c.Info().Retransmits
		}
		if repeats > conns*rounds/20 {
			t.Errorf("%d packets drew %d repeats", conns*rounds, repeats)
		}
	})
}

func TestSocketDropsAreCountedOnce(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		n := simnet.New(lan)
		p, l := n.Provider(clientIP, nil), listen(t, n.Provider(serverIP, &roce.Config{ReceiveBuffer: 16 << 10}), serverAddr)
		var servers []*end
		for range 8 {
			client, server := connect(t, p, l)
			writeAndReadBack(client, server, 256<<10)
			servers = append(servers, server)
		}
		servers[0].Close()
		var drops uint64
		for _, s := range servers {
			drops += s.Info().SocketDrops
		}
		if want := n.Stats().Overflowed; want == 0 || drops != uint64(want) {
			t.Errorf("the connections count %d drops, and the socket %d", drops, want)
		}
	})
}

func TestMiddlingWritesAndReadsAreOneMessageEach(t *testing.T) {
	simulate(t, lan, nil, func(t *testing.T, n *simnet.Network, client, server *end) {
		_, region := server.expose(make([]byte, 16<<10))
		for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
			before := n.Stats().Messages
			client.do(at(op, region, 0), make([]byte, region.Len))
			if got := n.Stats().Messages - before; got != 2 {
				t.Errorf("a %v of 16 KiB and its answer took %d messages", op, got)
			}
		}
	})
}
