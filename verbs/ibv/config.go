package ibv

import (
	"fmt"
	"net/netip"
	"time"
)

// Config holds a provider's settings. The zero value is ready to use.
type Config struct {
	// Source is the local address to dial from, which also picks the device.
	// By default the route to the peer decides.
	Source netip.Addr

	// NoPolling turns off the bounded busy polling, of about 100 µs, that comes
	// before a sleep while completions follow each other closely.
	NoPolling bool

	// NoWindows registers each buffer that is opened to the peer, even on a
	// device whose type 2 memory windows are sound.
	NoWindows bool

	// TrafficClass is the IP traffic class (DSCP << 2 | ECN) on RoCE and iWARP,
	// and the QoS class on InfiniBand. Zero keeps the system's default.
	TrafficClass uint8

	// ACKTimeout is how long InfiniBand and RoCE wait before they send a packet
	// again. It is rounded up to 4.096 µs times a power of two. Zero keeps the
	// timeout of the route.
	ACKTimeout time.Duration

	// CompletionVectors lists the device's interrupt vectors that completion
	// queues take in turn. By default they take all of them in turn.
	CompletionVectors []int
}

// A windowPolicy says when memory windows are used.
type windowPolicy uint8

const (
	automatic     windowPolicy = iota // windows if the device has sound ones
	noWindows                         // one registration for each mapped buffer
	unsafeWindows                     // windows on rxe too; see package rxewindows
)

const (
	ackTimeoutUnit = 4096 * time.Nanosecond
	maxACKExponent = 31
)

func (c *Config) validate() error {
	if longest := ackTimeoutUnit << maxACKExponent; c.ACKTimeout < 0 || c.ACKTimeout > longest {
		return fmt.Errorf("ibv: Config.ACKTimeout is %v: it must be between 0 and %v", c.ACKTimeout, longest)
	}
	for _, v := range c.CompletionVectors {
		if v < 0 {
			return fmt.Errorf("ibv: Config.CompletionVectors holds %d: vectors count from 0", v)
		}
	}
	return nil
}
