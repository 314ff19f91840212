//go:build !linux

package packetio

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"syscall"
)

type sysBatch struct{}

var errNotLinux = fmt.Errorf("%w: the roce provider needs Linux; on %s use iwarp", errors.ErrUnsupported, runtime.GOOS)

// Open implements Network.
func (Host) Open(netip.Addr, int) (Socket, error) { return nil, errNotLinux }

// Route implements Network.
func (Host) Route(_, _ netip.Addr) (netip.Addr, int, error) { return netip.Addr{}, 0, errNotLinux }

func readTCPStats(syscall.Conn) (TCPStats, bool) { return TCPStats{}, false }

// Watch implements Network.
func (Host) Watch(func()) (func(), error) { return nil, errNotLinux }
