package packetio

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func readTCPStats(conn syscall.Conn) (stats TCPStats, ok bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return stats, false
	}
	_ = raw.Control(func(fd uintptr) { // If conn is closed, ok stays false.
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			stats = TCPStats{
				Retransmits: uint64(info.Total_retrans),
				OutOfOrder:  uint64(info.Rcv_ooopack),
				RoundTrip:   time.Duration(info.Rtt) * time.Microsecond,
			}
			ok = true
		}
	})
	return stats, ok
}
