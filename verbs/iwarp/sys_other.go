//go:build !linux && !darwin && !windows

package iwarp

import (
	"math"
	"syscall"
)

const (
	errConnRefused = syscall.ECONNREFUSED
	errConnReset   = syscall.ECONNRESET
	errBrokenPipe  = syscall.EPIPE
)

func setOptions(uintptr, *Config) error { return nil }

func descriptorLimit() int { return math.MaxInt32 }
