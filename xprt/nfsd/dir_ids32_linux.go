//go:build 386 || arm

package nfsd

import "golang.org/x/sys/unix"

// Here the calls with the plain names take IDs of 16 bits.
const (
	sysSetresuid = unix.SYS_SETRESUID32
	sysSetresgid = unix.SYS_SETRESGID32
)
