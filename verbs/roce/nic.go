package roce

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loopback"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs/roce/internal/wire"
)

// A nic is the socket on one address, and all that shares it.
//
// Locks are taken in this order: a queue pair's Mu, a backlog's lock, nics, a
// nic's mu.
type nic struct {
	nicKey
	socket packetio.Socket
	guid   uint64
	epoch  time.Time
	done   chan struct{} // closed when the reader has ended

	users int // guarded by nics.Mutex

	bulk      atomic.Int32 // queue pairs with a bulk transfer under way
	waiting   atomic.Int32 // queue pairs with packets that have not been answered
	heldBytes atomic.Int64 // in the packets that their gaps hold
	burst     atomic.Pointer[burst]

	mu        sync.Mutex
	endpoints map[uint32]endpoint // by queue pair number
	parties   map[uint32]party    // by local communication ID
	senders   map[remoteQP]*qp    // by their peers' queue pairs, which is what an ICMP error quotes
	listeners map[uint16]*listener
	requests  map[requestKey]*request
	ended     []endedRequest // the latest, oldest first
	drops     uint32         // the socket's dropped packets that queue pairs have counted
	lingering int            // queue pairs that wait for a DREP
	quiet     chan struct{}  // if not nil, closed when lingering reaches 0
	err       error          // why the reader has ended
}

type remoteQP struct {
	addr netip.Addr
	qpn  uint32
}

type nicKey struct {
	network packetio.Network
	addr    netip.Addr
}

var nics struct {
	sync.Mutex
	open map[nicKey]*nic

	// spare is the loopback address that this process last dialled from. It keeps
	// to it, since a server knows a client that reconnects by its address.
	spare netip.Addr
}

// ownGUID is the upper 48 bits of this package's CA GUIDs, a locally administered
// prefix. A peer that has it runs this package. So it paces its own Reads, holds the
// packets after a gap, and sends only small IPv4 identifications.
const ownGUID = 0x027870725352

// maxLinger bounds how long closing a socket waits for answers to DREQs.
const maxLinger = 250 * time.Millisecond

// acquire returns the NIC on addr, which the caller must release.
func (p *Provider) acquire(addr netip.Addr) (*nic, error) {
	if err := usable(addr); err != nil {
		return nil, err
	}
	nics.Lock()
	defer nics.Unlock()
	return p.acquireLocked(addr)
}

// acquireSpare is acquire for a loopback address that no other process uses.
func (p *Provider) acquireSpare() (n *nic, err error) {
	nics.Lock()
	defer nics.Unlock()
	for range 16 {
		if !nics.spare.IsValid() {
			nics.spare = loopback.Addr()
		}
		if n, err = p.acquireLocked(nics.spare); !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
		nics.spare = netip.Addr{}
	}
	return n, err
}

func (p *Provider) acquireLocked(addr netip.Addr) (*nic, error) {
	key := nicKey{p.network, addr}
	n := nics.open[key]
	if n == nil {
		socket, err := p.network.Open(addr, p.cfg.ReceiveBuffer)
		if err != nil {
			return nil, bindError(addr, err)
		}
		n = &nic{
			nicKey:    key,
			socket:    socket,
			guid:      ownGUID<<16 | uint64(uint16(p.network.Random())),
			epoch:     time.Now().Add(-time.Second),
			done:      make(chan struct{}),
			endpoints: map[uint32]endpoint{},
			parties:   map[uint32]party{},
			senders:   map[remoteQP]*qp{},
			listeners: map[uint16]*listener{},
			requests:  map[requestKey]*request{},
		}
		if nics.open == nil {
			nics.open = map[nicKey]*nic{}
		}
		nics.open[key] = n
		go n.read(p.cfg.NoPolling)
	}
	n.users++
	return n, nil
}

// retain adds a user to a NIC that has one.
func (n *nic) retain() {
	nics.Lock()
	n.users++
	nics.Unlock()
}

// release drops a user. For the last, it closes the socket and waits for the
// reader, so the caller must hold no lock.
func (n *nic) release() {
	nics.Lock()
	if n.users == 1 {
		nics.Unlock()
		n.linger()
		nics.Lock()
	}
	n.users--
	if n.users > 0 {
		nics.Unlock()
		return
	}
	if nics.open[n.nicKey] == n { // A request that waited can outlast the NIC of an address that went away.
		delete(nics.open, n.nicKey)
	}
	n.socket.Close()
	nics.Unlock()
	<-n.done
}

// linger waits a short while for the answers to our DREQs, which are repeated
// only while the socket is open.
func (n *nic) linger() {
	n.mu.Lock()
	if n.lingering == 0 {
		n.mu.Unlock()
		return
	}
	if n.quiet == nil {
		n.quiet = make(chan struct{})
	}
	quiet := n.quiet
	n.mu.Unlock()
	select {
	case <-quiet:
	case <-time.After(maxLinger):
	}
}

func (n *nic) addLingering(delta int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lingering += delta
	if n.lingering == 0 && n.quiet != nil {
		close(n.quiet)
		n.quiet = nil
	}
}

// failure says why the NIC can no longer receive, or is nil. A new user must enter
// the NIC's tables before it asks. If the NIC fails later, shutDown finds it there.
func (n *nic) failure() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.err
}

// now is the time on the NIC's clock, which is never 0.
func (n *nic) now() time.Duration { return time.Since(n.epoch) }

// addEndpoint gives e a queue pair number. It is random, so that packets of an
// earlier connection, or of a sender that has to guess, do not reach e.
func (n *nic) addEndpoint(e endpoint) uint32 {
	n.mu.Lock()
	defer n.mu.Unlock()
	for {
		if qpn := n.network.Random() & wire.Mask24; validQPN(qpn) && n.endpoints[qpn] == nil {
			n.endpoints[qpn] = e
			return qpn
		}
	}
}

// validQPN rules out the management queue pairs and the multicast one.
func validQPN(qpn uint32) bool { return qpn > wire.CMQPN && qpn < wire.Mask24 }

func (n *nic) removeEndpoint(qpn uint32) {
	n.mu.Lock()
	delete(n.endpoints, qpn)
	n.mu.Unlock()
}

// addSender and removeSender need q's Mu.
func (n *nic) addSender(q *qp) {
	n.mu.Lock()
	n.senders[remoteQP{q.peer, q.peerQPN}] = q
	n.mu.Unlock()
}

func (n *nic) removeSender(q *qp) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if to := (remoteQP{q.peer, q.peerQPN}); n.senders[to] == q { // the peer may have used the number again
		delete(n.senders, to)
	}
}

// addParty gives p a communication ID.
func (n *nic) addParty(p party) uint32 {
	n.mu.Lock()
	defer n.mu.Unlock()
	for {
		if id := n.network.Random(); id != 0 && n.parties[id] == nil {
			n.parties[id] = p
			return id
		}
	}
}

func (n *nic) removeParty(id uint32) {
	n.mu.Lock()
	delete(n.parties, id)
	n.mu.Unlock()
}
