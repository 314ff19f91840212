package iwarp

import (
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// setDeadPeerTimeout covers what keep-alive does not: a peer that goes silent
// while there is data for it.
func setDeadPeerTimeout(fd int, d time.Duration) error {
	return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(max(d.Milliseconds(), 1), math.MaxInt32)))
}
