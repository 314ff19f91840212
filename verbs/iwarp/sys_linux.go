package iwarp

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/internal/race"
)

var ioOrder atomic.Uint32

// orderIO tells the race detector that a write precedes the read that gets its
// bytes, as package syscall does for the calls that it wraps.
func orderIO() {
	if race.Enabled {
		ioOrder.Add(1)
	}
}

// The socket calls here are cheaper than read and writev, which pass through the file layer.

// sysRead takes at most smallIO bytes.
func sysRead(fd uintptr, p []byte) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(min(len(p), smallIO)), 0, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	orderIO()
	return int(n), nil
}

type ioVector struct {
	iov [maxPieces]unix.Iovec
	msg unix.Msghdr
}

func (v *ioVector) write(fd uintptr, pieces [][]byte, size int, record bool) (int, error) {
	for i, p := range pieces {
		v.iov[i].Base = &p[0]
		v.iov[i].SetLen(len(p))
	}
	v.msg.Iov = &v.iov[0]
	v.msg.SetIovlen(len(pieces))
	flags := uintptr(unix.MSG_NOSIGNAL)
	if record {
		flags |= unix.MSG_EOR
	}
	orderIO()
	var n uintptr
	var errno unix.Errno
	if size <= smallIO {
		n, _, errno = unix.RawSyscall(unix.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(&v.msg)), flags)
	} else {
		n, _, errno = unix.Syscall(unix.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(&v.msg)), flags)
	}
	clear(v.iov[:len(pieces)])
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// setDeadPeerTimeout covers what keep-alive does not: a peer that goes silent
// while there is data for it.
func setDeadPeerTimeout(fd int, d time.Duration) error {
	return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(max(d.Milliseconds(), 1), math.MaxInt32)))
}
