//go:build linux || darwin

package iwarp

import (
	"cmp"
	"math"
	"os"
	"syscall"
)

const (
	errConnRefused = syscall.ECONNREFUSED
	errConnReset   = syscall.ECONNRESET
	errBrokenPipe  = syscall.EPIPE
)

func setOptions(fd uintptr, cfg *Config) error {
	err := setDeadPeerTimeout(int(fd), cfg.DeadPeerTimeout)
	if n := cfg.SocketBuffer; n > 0 {
		err = cmp.Or(err,
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, n),
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, n))
	}
	return os.NewSyscallError("setsockopt", err)
}

// descriptorLimit returns how many files the process may have open.
func descriptorLimit() int {
	limit := syscall.Rlimit{Cur: math.MaxInt32}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)
	return int(min(limit.Cur, math.MaxInt32))
}
