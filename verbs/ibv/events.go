//go:build ibv && cgo && linux

package ibv

import (
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// An eventFile lets a goroutine wait in Go's poller for a descriptor that C
// owns and reads.
type eventFile struct {
	file *os.File
	raw  syscall.RawConn
}

func newEventFile(fd int, name string) (*eventFile, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, stepError("watch the "+name, err)
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, stepError("watch the "+name, err)
	}
	f := &eventFile{file: os.NewFile(uintptr(dup), name)}
	f.raw, err = f.file.SyscallConn()
	// A file takes a deadline only if the poller has accepted it.
	if err = errors.Join(err, f.file.SetReadDeadline(time.Time{})); err != nil {
		f.close()
		return nil, stepError("watch the "+name, err)
	}
	return f, nil
}

// serve calls read at once, and again after each new event, until it returns
// true or the wait is interrupted.
func (f *eventFile) serve(read func(uintptr) bool) error { return f.raw.Read(read) }

// interrupt makes serve fail with os.ErrDeadlineExceeded, until resume.
func (f *eventFile) interrupt() { _ = f.file.SetReadDeadline(time.Unix(1, 0)) }

func (f *eventFile) resume() { _ = f.file.SetReadDeadline(time.Time{}) }

// close ends serve, and waits for a call of read that is running.
func (f *eventFile) close() { f.file.Close() }
