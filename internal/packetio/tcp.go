package packetio

import (
	"net"
	"syscall"
	"time"
)

// TCPStats is what the system has counted for a TCP connection.
type TCPStats struct {
	Retransmits uint64        // segments that this side has sent again
	OutOfOrder  uint64        // segments that have arrived after a gap
	RoundTrip   time.Duration // smoothed
}

// ReadTCPStats asks the system about conn, or about the connection that conn runs
// on if it has a NetConn method, as one of package tls does. That takes a system
// call. ok is false if conn is closed or is not TCP, and on systems other than Linux.
func ReadTCPStats(conn net.Conn) (stats TCPStats, ok bool) {
	switch conn := conn.(type) {
	case syscall.Conn: // a *net.TCPConn, or what embeds one
		return readTCPStats(conn)
	case interface{ NetConn() net.Conn }:
		return ReadTCPStats(conn.NetConn())
	}
	return TCPStats{}, false
}
