package tcpinfo

import (
	"time"

	"golang.org/x/sys/unix"
)

func read(fd uintptr) (Counters, bool) {
	info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return Counters{}, false
	}
	return Counters{
		Retransmits: uint64(info.Total_retrans),
		OutOfOrder:  uint64(info.Rcv_ooopack),
		RTT:         time.Duration(info.Rtt) * time.Microsecond,
	}, true
}
