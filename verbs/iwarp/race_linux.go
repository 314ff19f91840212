//go:build race

package iwarp

import "sync/atomic"

var ioOrder atomic.Uint32

// orderIO tells the race detector that a write precedes the read that gets its
// bytes, as package syscall does for the calls that it wraps.
func orderIO() { ioOrder.Add(1) }
