package verbs

import (
	"context"
	"crypto/tls"
	"net/netip"
	"time"
)

// A Provider is one way to move work requests. Addresses are "host:port".
type Provider interface {
	// Name is "roce", "iwarp", "shm", "ibv", "memlink" or "auto".
	Name() string

	// Resolve finds the way to addr and returns a queue pair that is ready for
	// PostRecv and then Connect. ctx bounds only this call.
	Resolve(ctx context.Context, addr string, cfg QPConfig) (QP, error)

	// Listen waits for connections on addr. An empty host means every
	// address, and port 0 a free port. ctx bounds only this call.
	Listen(ctx context.Context, addr string) (Listener, error)

	Allocator
}

// A Listener yields connection requests. It bounds the number and the age of
// the handshakes that it has not yet handed out.
type Listener interface {
	// Accept waits for a request. After Close it returns an error that
	// matches [net.ErrClosed]. Trouble that may pass does not end the wait;
	// see [Info.Warnings].
	Accept(ctx context.Context) (ConnRequest, error)

	// Info has Provider, Note, LocalAddr and Warnings set.
	Info() Info

	// Close refuses the requests that are waiting. Open connections carry on.
	Close() error
}

// A ConnRequest is a peer's attempt to connect. The owner must call Open or
// Reject, once.
type ConnRequest interface {
	// Info has Provider, LocalAddr, RemoteAddr and Peer set.
	Info() Info

	// Open returns a queue pair that is ready for PostRecv. Its Connect
	// accepts the request, and its Close before that rejects it. If Open
	// fails, the request has been rejected.
	Open(cfg QPConfig) (QP, error)

	// Reject refuses the request. The peer's error matches [ErrRejected].
	Reject()
}

// A QP is a reliably connected queue pair. It is safe for concurrent use.
type QP interface {
	// Connect opens the connection, or on the passive side accepts it. Send
	// requests may be posted once it has returned nil, and either side may
	// send first. A Receive can complete before it returns. After an error the
	// queue pair is in its error state and must still be closed.
	Connect(ctx context.Context, param ConnParam) error

	// PostSend posts a chain and never blocks. It checks opcode, SGE count,
	// inline size, alignment and queue room at once. On failure bad is the
	// first request not posted: those before it stand, and it and those after
	// it never complete. Keys and bounds are checked when a request runs.
	PostSend(wr *SendWR) (bad *SendWR, err error)

	// Flush starts the requests that were posted as [Deferred], and never
	// waits for the peer. If more is set, other goroutines are likely to post
	// soon, and Flush may yield to them once so that all leave together.
	Flush(more bool)

	// PostRecv posts a chain of Receives, and fails as PostSend does.
	PostRecv(wr *RecvWR) (bad *RecvWR, err error)

	// AllocMR returns a new memory region, whose keys work on this connection.
	AllocMR() (MR, error)

	// Info describes the queue pair. Peer is set once Connect has returned.
	Info() Info

	// Disconnect moves the queue pair to its error state with cause as its
	// Err, and tells the peer. It never blocks, so handlers may call it.
	// Requests that have completed are not taken back by it.
	Disconnect(cause error)

	// Done is closed when the queue pair enters its error state.
	Done() <-chan struct{}

	// Err says why the queue pair is in its error state, or is nil. It is set
	// before any handler sees an error status. It matches [ErrDisconnected] if
	// the peer hung up, and [net.ErrClosed] after Close.
	Err() error

	// Close disconnects, drains both queues and frees the queue pair with its
	// MRs. When it returns, every handler has run, and neither the provider
	// nor the peer touches any buffer again. It does not depend on the peer.
	// Later posts fail with [net.ErrClosed]. Close may be called again.
	Close() error
}

// QPConfig sizes a queue pair. A provider may give less, and says so in [Caps].
type QPConfig struct {
	SendDepth int // slots in the send queue; 128 if zero
	RecvDepth int // slots in the receive queue; 128 if zero

	// Lent, if set, asks the provider to lend a buffer to each message as it
	// comes, so that an idle connection holds none. [Caps.Lends] says whether it
	// does. If so, PostRecv is refused, and the queue pair behaves as if
	// [Caps.RecvDepth] Receives of LentSize bytes were posted, and as if those of
	// a batch were posted again before the first of its handlers ran. If not,
	// both fields are ignored.
	//
	// Lent is the handler of all those Receives. Their completion IDs count from
	// 1 to the depth, over and over. msg is the message, and like wc is valid
	// only during the call. When an open connection fails, one flush stands for
	// all the Receives. For one that never opened, Lent is not called.
	Lent     func(wc *WC, msg []byte)
	LentSize int

	// ServerName is the name that the server's certificate must have, on a
	// provider that uses TLS and whose own settings give none. It is for a caller
	// that resolves an address in place of a name. By default it is the address's host.
	ServerName string

	// NoKeys promises that this side will call no AllocMR, as an RPC server does not.
	// On a card such queue pairs can share their registrations.
	NoKeys bool
}

// ConnParam is what one side states when it connects.
type ConnParam struct {
	// PrivateData goes to the peer. 56 bytes fit on every provider. It may
	// arrive with zeros appended.
	PrivateData []byte

	// ResponderResources is how many Reads and atomics this side serves at
	// once, and InitiatorDepth how many it issues. The provider lowers them to
	// its own limits and to the peer's; further Reads wait their turn. Two
	// ends of package roce raise a depth of 16 or more to their limit.
	ResponderResources int
	InitiatorDepth     int

	// RNRRetry is how often the peer should repeat a Send that finds no
	// Receive here: 0 to 6, or 7 for ever. iWARP never repeats one.
	RNRRetry int
}

// Info describes a queue pair, a listener or a connection request.
type Info struct {
	// Provider is the one in use, never "auto".
	Provider Provider

	// Registration names how memory is registered: "frwr" for REG_MR itself,
	// "windows" for type 2 memory windows, or "per-call" for a plain
	// registration at each Map.
	Registration string

	// Note says why this provider or registration mode was chosen, when it was
	// not simply the one asked for.
	Note string

	LocalAddr, RemoteAddr netip.AddrPort

	// OtherAddrs are the further addresses of the name that Resolve was given,
	// where only Connect can find out whether anything listens at RemoteAddr. If
	// Connect fails, the caller may resolve each of them in turn, as [Dial] does.
	OtherAddrs []netip.AddrPort

	// TLS describes the session that the connection runs in, or is nil.
	TLS *tls.ConnectionState

	// Warnings, on a listener, tells of trouble that keeps peers out and does not
	// make Accept fail, such as having run out of file descriptors. It gets at
	// most one error a second, and those that nobody takes are dropped. It is
	// never closed, and may be nil.
	Warnings <-chan error

	// Peer is what the peer stated, from the peer's point of view.
	Peer ConnParam

	// SendCQ and RecvCQ identify the completion queues within this process.
	SendCQ, RecvCQ uint32

	Caps Caps

	// MTU is the payload of a full packet, or 0 where the wire has no packets.
	MTU int

	// Retransmits counts packets sent again. SocketDrops counts packets that the
	// receiving socket dropped. Where connections share a socket, each drop is
	// counted by only one of them, so the counts may be added up. RoundTrip is
	// the smoothed round-trip time. All are 0 where the provider cannot tell.
	Retransmits, SocketDrops uint64
	RoundTrip                time.Duration

	// OutOfOrder counts packets that arrived after a gap, which shows loss on the
	// way here. It is 0 where the provider cannot tell.
	OutOfOrder uint64

	// PortErrors and PortCongestion are what a device's port, which connections
	// share, has counted of each while this queue pair was open.
	PortErrors, PortCongestion uint64
}

// Caps are a queue pair's abilities and limits.
type Caps struct {
	Ops                  OpSet
	SendDepth, RecvDepth int
	MaxSGE               int // buffers in a Send or Write
	MaxReadSGE           int // buffers in a Read
	MaxInline            int // bytes
	MaxBundle            int // Sends in a request with the [Bundle] flag; 0 if that is refused

	// BestSend, if not zero, is the length beyond which a Send is slower on a
	// busy connection than an RDMA Write or Read of the same bytes.
	BestSend int

	// GroupedWrite, if not zero, says that Writes of up to that many bytes go
	// faster if they are posted next to each other than in turn with Sends.
	GroupedWrite int

	// Lends says that the provider lends receive buffers, as [QPConfig.Lent] asked.
	Lends bool

	// PinsReceives says that a posted Receive holds pinned memory, of which there
	// is little. So it pays to post no more of them than the load needs.
	PinsReceives bool

	// SilentDeath says that nothing tells of a peer whose process has ended. The
	// provider finds out only when it has something to send.
	SilentDeath bool

	// RemoteInvalidation says that the peer may invalidate this side's keys.
	RemoteInvalidation bool

	// Detach says that OpLocalInv takes the [Detach] flag.
	Detach bool

	// KeysRecur says that the next Map of any MR may get a key that has just
	// been invalidated. A peer that still holds it could then reach the new buffer.
	KeysRecur bool

	// RNRRetry says that a Send which finds no Receive can be repeated.
	RNRRetry bool
}
