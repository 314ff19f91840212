package shm

import (
	"cmp"
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A connection's memory is a file with the two controls, and then the two rings. The
// first ring goes from the dialler to the listener.
const (
	controlsSize = 64 << 10 // a whole number of pages on any system
	ringSize     = 1 << 20
	fileSize     = controlsSize + 2*ringSize
)

// A control is what the two ends of a ring tell each other. Either may write anything
// here. Each word has cache lines of its own.
type control struct {
	// written and read count bytes, and wrap.
	written, read word

	// These are 1 while that end may be asleep. The other end then sets it to 0,
	// and rings the bell.
	readerSleeps, writerSleeps word
}

type word struct {
	atomic.Uint32
	_ [124]byte
}

// A ring is one direction of a connection.
type ring struct {
	*control
	data []byte // is mapped twice in a row, so that no run of bytes wraps
}

// at returns n bytes from position pos of the stream. n is at most ringSize.
func (r ring) at(pos, n uint32) []byte { return r.data[pos%ringSize:][:n:n] }

// newFile returns the descriptor of a connection's memory.
func newFile() (int, error) {
	fd, err := unix.MemfdCreate("xprtrdma-shm", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	if err = unix.Ftruncate(fd, fileSize); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		unix.Close(fd)
		return -1, os.NewSyscallError("sizing shared memory", err)
	}
	return fd, nil
}

var errBadFile = errors.New("the listener's shared memory is not a sealed file of the right size")

// checkFile refuses a file whose pages the peer could take away, which would crash
// this process at its next look at them.
func checkFile(fd int) error {
	var file unix.Stat_t
	var system unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	switch {
	case cmp.Or(err, unix.Fstat(fd, &file), unix.Fstatfs(fd, &system)) != nil:
	case seals&unix.F_SEAL_SHRINK == 0:
	case file.Size != fileSize:
	case system.Type != unix.TMPFS_MAGIC: // Huge pages can run out.
	default:
		return nil
	}
	return errBadFile
}

// mapFile maps the rings. One call of unix.Munmap on region undoes that.
func mapFile(fd int) (rings [2]ring, region []byte, err error) {
	region, err = unix.Mmap(-1, 0, controlsSize+4*ringSize, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return rings, nil, os.NewSyscallError("mmap", err)
	}
	place := func(part []byte, offset int) {
		if err == nil {
			_, err = unix.MmapPtr(fd, int64(offset), unsafe.Pointer(&part[0]), uintptr(len(part)),
				unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
		}
	}
	place(region[:controlsSize], 0)
	controls := (*[2]control)(unsafe.Pointer(&region[0]))
	for i := range rings {
		data := region[controlsSize+2*i*ringSize:][:2*ringSize]
		place(data[:ringSize], controlsSize+i*ringSize)
		place(data[ringSize:], controlsSize+i*ringSize)
		if err == nil {
			rings[i] = ring{&controls[i], data}
		}
	}
	if err != nil {
		_ = unix.Munmap(region) // It was mapped just now.
		return rings, nil, os.NewSyscallError("mmap", err)
	}
	return rings, region, nil
}
