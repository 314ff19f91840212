// Package rsocket is librdmacm's rsockets on any provider of package verbs:
// stream sockets as a [net.Conn] and a [net.Listener], and datagram sockets as
// a [net.PacketConn]. The peer may be this package or a C program that uses
// rsocket(7).
//
// Data is copied once at each end, so the caller's buffers are free as soon as
// a call returns. Direct data placement (riomap and riowrite) is not offered.
// Nothing is authenticated or encrypted.
package rsocket
