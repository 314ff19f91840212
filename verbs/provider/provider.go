// Package provider gives a verbs provider by name, and the provider "auto",
// which chooses among the others for each address.
//
// It links all of them into a program. To link only one, or for a setting that
// [Config] lacks, use that provider's own package.
package provider

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
	"github.com/xprtrdma/xprtrdma/verbs/internal/dial"
	"github.com/xprtrdma/xprtrdma/verbs/iwarp"
	"github.com/xprtrdma/xprtrdma/verbs/roce"
	"github.com/xprtrdma/xprtrdma/verbs/shm"
)

// Config holds the settings most often changed. A provider ignores those that do
// not apply to it. The zero value gives the defaults.
type Config struct {
	// Source is the local address to dial from. By default the route decides.
	Source netip.Addr

	// NoPolling turns off the busy polling, of up to about 100 µs, that comes
	// before a sleep while traffic is brisk.
	NoPolling bool

	// CRC makes iwarp ask for a CRC-32C on every frame.
	CRC bool

	// NoWindows makes ibv register memory for each call, even on a device whose
	// memory windows are sound.
	NoWindows bool

	// TrafficClass is the IP traffic class of roce and ibv, which is the DSCP
	// times four. A lossless RoCE fabric gives priority by it.
	TrafficClass uint8

	// MTU is the most data in one of roce's packets: 256, 512, 1024, 2048 or
	// 4096. By default it is the largest that the route carries. A card takes
	// its own from its interface.
	MTU int

	// ACKTimeout is how long roce and ibv wait for an acknowledgement before a
	// repeat counts as a retry. By default roce waits 67 ms, and ibv as long as
	// the route says.
	ACKTimeout time.Duration

	// SegmentSize is the most payload in one of iwarp's frames, from 64 to 64,704
	// bytes. By default frames are fitted to what the peer is known to take.
	SegmentSize int

	// NoGSO makes roce send its packets one by one, without the kernel's
	// segmentation offload.
	NoGSO bool

	// TLS puts iwarp inside TLS; see [iwarp.Config.TLS]. No other provider has
	// TLS, so with it "auto" means "iwarp", and the other names are refused.
	TLS *tls.Config
}

// Names lists the names that [New] takes.
func Names() []string { return []string{"auto", "roce", "iwarp", "shm", "ibv"} }

// New returns the provider called name: "auto", "roce", "iwarp", "shm" or "ibv". An
// empty name means "auto", and cfg may be nil. New touches no device or socket,
// so a provider that cannot work on this host says so in Resolve and Listen.
func New(name string, cfg *Config) (verbs.Provider, error) {
	if cfg == nil {
		cfg = new(Config)
	}
	if cfg.TLS != nil {
		switch name {
		case "auto", "":
			name = "iwarp"
		case "roce", "ibv", "shm":
			return nil, fmt.Errorf("%w: the %s provider has no TLS; use iwarp", errors.ErrUnsupported, name)
		}
	}
	switch name {
	case "auto", "":
		return cfg.auto(), nil
	case "roce":
		return cfg.roce(), nil
	case "iwarp":
		return cfg.iwarp(), nil
	case "shm":
		return shm.New(&shm.Config{NoPolling: cfg.NoPolling}), nil
	case "ibv":
		return cfg.ibv(), nil
	}
	return nil, fmt.Errorf("unknown provider %+q: the providers are auto, roce, iwarp, shm and ibv", name)
}

// Auto returns the provider "auto" with the default settings.
//
// It dials with ibv when a device reaches the address. Otherwise it tries iwarp
// at each address of the host and then roce, each once the one before has failed or
// has taken 250 ms. It listens with ibv when a device has the address. Otherwise it
// listens with iwarp, and unless the address is a wildcard with roce too, if UDP port
// 4791 is free there. The Provider and Note of a [verbs.Info] say what was chosen, and why.
//
// Its Alloc gives memory that is fast on each of them. Free it on the same value.
func Auto() verbs.Provider { return new(Config).auto() }

func (c *Config) auto() *auto {
	source := c.Source.Unmap()
	lookup := func(ctx context.Context, host string) ([]netip.Addr, error) {
		hosts, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		return dial.Prefer(hosts, func(a netip.Addr) bool { return a.Unmap().Is6() == source.Is6() }), err
	}
	return &auto{ibv: c.ibv(), iwarp: c.iwarp(), roce: c.roce(), lookup: lookup}
}

func (c *Config) roce() *roce.Provider {
	return roce.New(&roce.Config{
		Source: c.Source, NoPolling: c.NoPolling,
		TrafficClass: c.TrafficClass, MTU: c.MTU, ACKTimeout: c.ACKTimeout, NoGSO: c.NoGSO,
	})
}

func (c *Config) iwarp() *iwarp.Provider {
	return iwarp.New(&iwarp.Config{Source: c.Source, NoPolling: c.NoPolling, CRC: c.CRC, SegmentSize: c.SegmentSize, TLS: c.TLS})
}

func (c *Config) ibv() *ibv.Provider {
	return ibv.New(&ibv.Config{
		Source: c.Source, NoPolling: c.NoPolling, NoWindows: c.NoWindows,
		TrafficClass: c.TrafficClass, ACKTimeout: c.ACKTimeout,
	})
}
