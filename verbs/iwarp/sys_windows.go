package iwarp

import (
	"cmp"
	"math"
	"os"

	"golang.org/x/sys/windows"
)

const (
	errConnRefused = windows.WSAECONNREFUSED
	errConnReset   = windows.WSAECONNRESET
	errBrokenPipe  = windows.WSAECONNABORTED
)

func setOptions(fd uintptr, cfg *Config) error {
	if cfg.SocketBuffer == 0 {
		return nil
	}
	return os.NewSyscallError("setsockopt", cmp.Or(
		windows.SetsockoptInt(windows.Handle(fd), windows.SOL_SOCKET, windows.SO_SNDBUF, cfg.SocketBuffer),
		windows.SetsockoptInt(windows.Handle(fd), windows.SOL_SOCKET, windows.SO_RCVBUF, cfg.SocketBuffer)))
}

func descriptorLimit() int { return math.MaxInt32 }
