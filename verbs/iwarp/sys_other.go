//go:build !linux && !darwin && !windows

package iwarp

import "syscall"

const (
	errConnRefused = syscall.ECONNREFUSED
	errConnReset   = syscall.ECONNRESET
	errBrokenPipe  = syscall.EPIPE
)

type ioVector struct{}

var newSocket = newPortableSocket

func setOptions(uintptr, *Config) error { return nil }
