// Package simnet is a simulated IP network for the roce provider. It loses,
// duplicates, reorders, corrupts and delays packets, and may have a bottleneck.
//
// It starts no goroutine and uses only package time's clock, so a network made
// in a testing/synctest bubble runs on simulated time. It works outside one too.
//
// All its choices come from the seed, and each direction between two hosts has
// a sequence of its own. So the nth packet on a link always meets the same
// fate, and a run repeats as far as its goroutines send in the same order.
package simnet

import (
	"cmp"
	"context"
	"hash/fnv"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
)

// Config describes a network. The zero value is a perfect one.
type Config struct {
	Seed uint64
	Faults
	Bottleneck Bottleneck

	// MTU is that of every link: 9000 if zero, which gives packets of 4096 bytes.
	MTU int

	// Names gives the IP addresses of each host name.
	Names map[string][]string

	// NearWrap starts every sequence of PSNs at most 64 before it wraps.
	NearWrap bool

	// RefuseGSO makes sockets claim segmentation offload and then refuse it.
	RefuseGSO bool
}

// Faults are what happens to packets. Each probability is per packet.
type Faults struct {
	Loss, Duplicate float64

	// Reorder holds a packet back by up to four times Delay, plus 200 µs.
	Reorder float64

	// Stall holds a packet back by up to 5 ms, and with it all that follow, as a
	// busy host does.
	Stall float64

	// Swap lets a packet overtake the one before it, if that is still on its way.
	Swap float64

	// Corrupt flips one to three bits. The packet is then dropped unless its UDP
	// checksum still fits or NoChecksum is set, as it is by RoCE NICs.
	Corrupt    float64
	NoChecksum bool

	// Full makes a write stop at a message, as if the send buffer were full.
	Full float64

	// Delay is the time one way. Jitter adds up to that much, keeping the order.
	Delay, Jitter time.Duration
}

// Stats count packets.
type Stats struct {
	Sent       int // given to the network
	Lost       int // to Faults.Loss, a cut or the filter
	Duplicated int
	Reordered  int
	Corrupted  int // of which Undetected passed the UDP checksum
	Undetected int
	Overflowed int // did not fit a receive buffer
	Dropped    int // did not fit the bottleneck's queue
	Marked     int // were given a congestion mark there

	Writes, Messages int // the calls, and the runs of packets in them
}

// A Network is safe for concurrent use.
type Network struct {
	mu      sync.Mutex
	cfg     Config
	cut     bool
	walled  netip.Addr // see SetFirewall
	filter  func(from, to netip.Addr, packet []byte) bool
	stats   Stats
	hosts   map[netip.Addr]*host
	sockets map[netip.Addr]*socket
	links   map[[2]netip.Addr]*link
	queues  [2]queue // the bottleneck's: towards its host, and away from it
}

// New returns a network with no hosts. It needs no closing.
func New(cfg Config) *Network {
	cfg.MTU = cmp.Or(cfg.MTU, 9000)
	return &Network{
		cfg:     cfg,
		hosts:   map[netip.Addr]*host{},
		sockets: map[netip.Addr]*socket{},
		links:   map[[2]netip.Addr]*link{},
	}
}

// Provider returns a roce provider on the host that has addr, an IP address
// that is not a loopback one. cfg may be nil.
func (n *Network) Provider(addr string, cfg *roce.Config) *roce.Provider {
	own := *cmp.Or(cfg, new(roce.Config))
	own.Source, own.NoPolling = netip.MustParseAddr(addr), true
	p := roce.New(&own)
	packetio.Attach(p, n.Host(addr))
	return p
}

// Host returns the host that has addr, and makes it if need be. A host answers
// with an ICMP error while it has no socket. Other addresses are silent.
func (n *Network) Host(addr string) packetio.Network {
	a := netip.MustParseAddr(addr)
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.hosts[a] == nil {
		n.hosts[a] = &host{n, a, n.random(a)}
	}
	return n.hosts[a]
}

// Restart acts as if the process on addr were killed. Its socket sends and
// receives nothing more, and providers made from now on can open a new one.
func (n *Network) Restart(addr string) {
	a := netip.MustParseAddr(addr)
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.sockets, a)
	n.hosts[a] = &host{n, a, n.hosts[a].rand}
}

// SourcePorts returns how many UDP ports the socket on addr has sent from.
func (n *Network) SourcePorts(addr string) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.sockets[netip.MustParseAddr(addr)].ports)
}

// SetFirewall makes the host addr stateful: it takes only packets from UDP port
// 4791, as if they were replies to those that it has sent from there.
func (n *Network) SetFirewall(addr string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.walled = netip.MustParseAddr(addr)
}

// random returns the sequence that belongs to a host or a link.
func (n *Network) random(addrs ...netip.Addr) *rand.Rand {
	h := fnv.New64()
	for _, a := range addrs {
		h.Write(a.AsSlice())
	}
	return rand.New(rand.NewPCG(n.cfg.Seed, h.Sum64()))
}

// SetFaults applies to the packets that are sent from now on.
func (n *Network) SetFaults(f Faults) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cfg.Faults = f
}

// SetCut loses every packet that is sent while cut is true.
func (n *Network) SetCut(cut bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cut = cut
}

// SetFilter shows keep each packet before any fault, and loses those for which
// it returns false. keep runs with the network locked, must not hold on to the
// packet, and may be nil.
func (n *Network) SetFilter(keep func(from, to netip.Addr, packet []byte) bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.filter = keep
}

// Stats returns the counts so far.
func (n *Network) Stats() Stats {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.stats
}

type host struct {
	net  *Network
	addr netip.Addr
	rand *rand.Rand // guarded by net.mu
}

func (h *host) Route(src, _ netip.Addr) (netip.Addr, int, error) {
	if src.IsValid() && src != h.addr {
		return src, 0, syscall.EADDRNOTAVAIL
	}
	return h.addr, h.net.cfg.MTU, nil
}

func (h *host) Lookup(_ context.Context, name string) (addrs []netip.Addr, err error) {
	for _, a := range h.net.cfg.Names[name] {
		addrs = append(addrs, netip.MustParseAddr(a))
	}
	if len(addrs) == 0 {
		err = &net.DNSError{Err: "no such host", Name: name, IsNotFound: true}
	}
	return addrs, err
}

func (h *host) Interfaces() ([]packetio.Interface, error) {
	return []packetio.Interface{{Prefix: netip.PrefixFrom(h.addr, h.addr.BitLen()), MTU: h.net.cfg.MTU}}, nil
}

// Watch has nothing to tell, since a host keeps its one address.
func (*host) Watch(func()) (stop func(), err error) { return func() {}, nil }

func (h *host) Random() uint32 {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	return h.rand.Uint32()
}

func (h *host) FirstPSN() uint32 {
	if h.net.cfg.NearWrap {
		return 1<<24 - 1 - h.Random()%64
	}
	return h.Random()
}
