package sock

import (
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/internal/race"
)

// smallIO is the most bytes that a system call moves without telling Go's
// scheduler. Telling it costs time; not telling it holds up the collector.
const smallIO = 256 << 10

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

// mute keeps arriving bytes from waking Go's poller, or lets them again. The socket
// is in that poller even while its reader polls, so each message would wake an idle
// thread for nothing, which takes longer than the message itself. A low-water mark
// stops those wake-ups, and Linux ignores it in a read that does not block.
//
// A connection that ends may stay muted. A wait for its FIN is still woken.
func mute(fd uintptr, on bool) {
	mark := int32(1)
	if on {
		mark = 48 << 10 // For a higher one, Linux would enlarge the default buffer.
	}
	// This fails only for a closed socket, which the next read reports.
	_, _, _ = unix.RawSyscall6(unix.SYS_SETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, uintptr(unsafe.Pointer(&mark)), unsafe.Sizeof(mark), 0)
}

type ioVector struct {
	iov      [MaxPieces]unix.Iovec
	msg      unix.Msghdr
	messages []mmsghdr
}

var vectors = sync.Pool{New: func() any { return new(ioVector) }}

func sysWrite(fd uintptr, pieces [][]byte, records []Record, aligned bool) (int, error) {
	flags := uintptr(unix.MSG_NOSIGNAL)
	if aligned {
		flags |= unix.MSG_EOR
	}
	orderIO()
	if p := pieces[0]; len(pieces) == 1 && len(p) <= smallIO {
		n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), flags, 0, 0)
		if errno != 0 {
			return 0, errno
		}
		return int(n), nil
	}
	v := vectors.Get().(*ioVector)
	defer vectors.Put(v)
	defer clear(v.iov[:len(pieces)])
	size := 0
	for i, p := range pieces {
		v.iov[i].Base = &p[0]
		v.iov[i].SetLen(len(p))
		size += len(p)
	}
	if len(records) > 1 {
		return v.writeRecords(fd, records, flags)
	}
	return v.write(fd, len(pieces), size, flags)
}

var errRecordGap = errors.New("this kernel's sendmmsg went on after a short message, which leaves a gap in the stream; set iwarp's SegmentSize to do without it")

type mmsghdr struct {
	unix.Msghdr
	written uint32
}

// writeRecords gives TCP each record as a message of its own, which MSG_EOR keeps
// it from joining to the next. One long write of segment-sized records would not
// do: TCP cuts that wherever the peer's window ends. The call stops at the first
// message that the socket does not take whole.
func (v *ioVector) writeRecords(fd uintptr, records []Record, flags uintptr) (written int, err error) {
	v.messages = v.messages[:0]
	first := 0
	for _, r := range records {
		m := mmsghdr{Msghdr: unix.Msghdr{Iov: &v.iov[first]}}
		m.SetIovlen(r.Pieces - first)
		v.messages, first = append(v.messages, m), r.Pieces
	}
	n, _, errno := unix.Syscall6(unix.SYS_SENDMMSG, fd, uintptr(unsafe.Pointer(&v.messages[0])), uintptr(len(v.messages)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	for i, m := range v.messages[:n] {
		if i > 0 && written != records[i-1].Bytes {
			return 0, errRecordGap
		}
		written += int(m.written)
	}
	return written, nil
}

func (v *ioVector) write(fd uintptr, pieces, size int, flags uintptr) (int, error) {
	var n uintptr
	var errno unix.Errno
	v.msg.Iov = &v.iov[0]
	v.msg.SetIovlen(pieces)
	if size <= smallIO {
		n, _, errno = unix.RawSyscall(unix.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(&v.msg)), flags)
	} else {
		n, _, errno = unix.Syscall(unix.SYS_SENDMSG, fd, uintptr(unsafe.Pointer(&v.msg)), flags)
	}
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
