// Package packetio is what the roce provider needs from a network: UDP sockets
// on port 4791 that move batches of packets. [Host] is the operating system's
// network, and package simnet has a simulated one. It also reads what the system
// knows of RDMA cards and of TCP connections.
package packetio

import (
	"context"
	"errors"
	"net/netip"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// Port is the UDP port of every socket.
const Port = 4791

// The limits of one [Message].
const (
	MaxSegments = 64
	MaxBytes    = 65507
	MaxBuffers  = 1024
)

// The values of the ECN field, which is the low two bits of an IP traffic
// class (RFC 3168, section 5).
const (
	ECNMask    = 3
	ECNCapable = 2 // ECT(0): the sender slows down when it learns of a mark
	ECNMarked  = 3 // CE: a congested queue has marked the packet
)

// Attach puts a roce provider that has not been used yet on another network.
// Package roce sets it, which keeps this seam out of that package's API.
var Attach func(verbs.Provider, Network)

// A Network is one host's view of a network. Values must be comparable.
type Network interface {
	// Open binds a socket, and asks for a receive buffer of that many bytes.
	Open(local netip.Addr, receiveBuffer int) (Socket, error)

	// Route returns the source address and the IP MTU for packets to dst. src
	// may be invalid, which lets the network choose.
	Route(src, dst netip.Addr) (netip.Addr, int, error)

	// Lookup returns the addresses of a host name: at least one, or an error.
	Lookup(ctx context.Context, name string) ([]netip.Addr, error)

	// Interfaces lists the host's addresses.
	Interfaces() ([]Interface, error)

	// Watch calls changed, one call at a time, whenever what Interfaces returns may
	// have changed. Once stop has returned, no call runs.
	Watch(changed func()) (stop func(), err error)

	// Random returns bits for identifiers, and FirstPSN the start of a sequence.
	Random() uint32
	FirstPSN() uint32
}

// An Interface is a local address and the MTU of its link.
type Interface struct {
	Prefix netip.Prefix // not masked
	MTU    int
}

// A Socket is bound to one address. Read belongs to one goroutine, and the
// other methods are safe for concurrent use.
type Socket interface {
	// Read waits for datagrams, which are valid until the next Read. Whenever
	// it finds none it asks again, and sleeps if the answer is false. It may
	// return none. It fails only once the socket is closed or broken.
	Read(again func() bool) ([]Datagram, error)

	// Write sends messages in order without blocking, and returns how many it
	// has dealt with. One that the network drops counts. The error, which is
	// about the next message, is one of this package's.
	Write(b *Batch) (int, error)

	// WaitWritable waits a short while at most for room after ErrFull.
	WaitWritable()

	// SourcePort returns a UDP port that a [Batch] may be sent from. Flows are
	// spread over a few ports, so that switches spread them over their links.
	// Only Port receives, and only packets from Port draw a Datagram with Err.
	// The result is Port if no other is to be had.
	SourcePort(flow uint32) uint16

	// Segments reports whether a Message may hold more than one packet.
	Segments() bool

	// ReceiveBuffer is the room for packets that wait to be read, as the kernel
	// counts it, and Drops the number that did not fit.
	ReceiveBuffer() int
	Drops() uint32

	Close() error
}

// The errors of Write.
var (
	ErrFull       = errors.New("the send buffer is full")
	ErrTooBig     = errors.New("the packet is larger than the path's MTU")
	ErrNoSegments = errors.New("the kernel refuses segmentation offload")
)

// A Datagram is one or more packets from one sender, or a report that a packet
// could not be delivered.
type Datagram struct {
	Peer    netip.AddrPort
	Data    []byte
	Segment int  // the size of each packet in Data but the last
	Marked  bool // the packets carry ECNMarked

	// Err, if set, is an ICMP error about a packet that was sent to Peer and
	// began with Data. It comes after the packets that arrived before it.
	Err error
}

// A Batch is the messages of one Write.
type Batch struct {
	Messages     []Message
	Buffers      [][]byte // none is empty
	TrafficClass uint8
	SourcePort   uint16 // from Socket.SourcePort; 0 means Port

	sys sysBatch
}

// A Message is a run of packets to one host, all of size Segment except that
// the last may be shorter. Over IPv4 they get the identifications 0, 1, 2...
type Message struct {
	To         netip.Addr
	Start, End int // its bytes are in Buffers[Start:End]
	Bytes      int
	Segment    int
}

// Reset empties b, and drops its references to buffers.
func (b *Batch) Reset() {
	clear(b.Buffers)
	b.Messages, b.Buffers = b.Messages[:0], b.Buffers[:0]
}
