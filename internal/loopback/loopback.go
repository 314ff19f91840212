// Package loopback hands out loopback addresses. RoCE needs UDP port 4791 to
// itself on an address, so tests that run side by side each take their own.
package loopback

import (
	"math/rand/v2"
	"net/netip"
	"runtime"
	"sync/atomic"
)

var (
	base = rand.Uint32()
	last atomic.Uint32
)

// Addr returns an address in 127.0.0.0/8 that this process has not had lately
// and that another is very unlikely to have. Only Linux routes the whole
// range, so elsewhere it is 127.0.0.1.
func Addr() netip.Addr {
	if runtime.GOOS != "linux" {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	n := base + last.Add(1)
	return netip.AddrFrom4([4]byte{127, byte(1 + n>>16%254), byte(n >> 8), byte(n)})
}
