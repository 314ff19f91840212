// Package tcpinfo reads what the kernel has counted for a TCP connection.
package tcpinfo

import (
	"net"
	"syscall"
	"time"
)

// Counters say how a connection's path has behaved since the connection began.
type Counters struct {
	// Retransmits counts the segments that this end sent again, which shows loss
	// towards the peer. OutOfOrder counts those that arrived after a gap, which
	// shows loss on the way here.
	Retransmits, OutOfOrder uint64

	// RTT is the smoothed round-trip time.
	RTT time.Duration
}

// Read returns the counters of conn, or of the connection under it if it is one
// of TLS. ok is false if that is closed or is not TCP, and on any system but Linux.
func Read(conn net.Conn) (c Counters, ok bool) {
	if wrapper, wraps := conn.(interface{ NetConn() net.Conn }); wraps {
		conn = wrapper.NetConn()
	}
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return c, false
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return c, false
	}
	err = raw.Control(func(fd uintptr) { c, ok = read(fd) })
	return c, ok && err == nil
}
