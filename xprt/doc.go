// Package xprt carries ONC RPC over RDMA: the client and the server of
// RPC-over-RDMA version 1 (RFC 8166), with its backchannel (RFC 8167) and its
// private data (RFC 8797).
//
// It moves encoded messages, for code that has its own XDR. Package oncrpc
// adds typed calls, package nfs is an NFS client, and package stream adapts
// programs that speak record-marked RPC. [DialTCP] returns the same [Client] over TCP.
//
// # Payloads
//
// A payload is an XDR item that the program's binding makes eligible for
// direct data placement, such as the data of an NFS READ or WRITE. It is given
// apart from its message, and moves by RDMA Read or Write without a copy. The
// item's length word stays in the message. Its bytes and their padding do not.
//
// # Buffers
//
// When a call ends, for any reason, the peer can no longer reach its buffers
// and the provider no longer reads them. With a dead or stalled peer, that can
// take up to two seconds past the call's context on a NIC.
//
// # Cost
//
// With tracing off, neither side allocates per call in steady state.
package xprt
