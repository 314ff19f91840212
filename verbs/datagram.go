package verbs

import (
	"context"
	"net/netip"
)

// A DatagramProvider is a Provider whose wire has unreliable datagrams (UD).
type DatagramProvider interface {
	Provider

	// OpenDatagram returns a queue pair on the local address, which takes
	// datagrams that carry qkey.
	OpenDatagram(ctx context.Context, local netip.Addr, qkey uint32, cfg QPConfig) (DatagramQP, error)
}

// A Destination is a datagram queue pair as others address it.
type Destination struct {
	Addr netip.Addr
	QPN  uint32
	QKey uint32
}

// A DatagramQP is an unreliable datagram queue pair. It takes OpSend and
// OpSendWithImm of at most [Info.MTU] bytes, with [SendWR.To] set. A Receive
// gets the payload alone, with no network header. A datagram that finds no
// Receive, or one too short for it, is dropped. The methods are as in [QP].
type DatagramQP interface {
	// Local is the address that peers send to.
	Local() Destination

	PostSend(wr *SendWR) (bad *SendWR, err error)
	Flush(more bool)
	PostRecv(wr *RecvWR) (bad *RecvWR, err error)
	Info() Info
	Close() error
}
