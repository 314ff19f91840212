package sock

import "golang.org/x/sys/unix"

func sysRead(fd uintptr, p []byte) (int, error) { return unix.Read(int(fd), p) }

// sysWrite cannot keep records apart, which this system's TCP has no way to do.
func sysWrite(fd uintptr, pieces [][]byte, _ []Record, _ bool) (int, error) {
	return unix.Writev(int(fd), pieces)
}

// mute does nothing, since here a low-water mark would also hold back reads.
func mute(uintptr, bool) {}
