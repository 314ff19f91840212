package ibv

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/xprtrdma/xprtrdma/verbs"
)

// ErrNoDevice says that the host has no usable RDMA device, or none that has
// or reaches the address. Another provider may still work.
var ErrNoDevice = errors.New("no RDMA device")

// A Provider moves work requests through RDMA devices. It holds goroutines,
// queues and registrations only for its connections and listeners, and so needs
// no Close.
type Provider struct {
	cfg  Config
	mode windowPolicy
	sys  system
}

var _ verbs.DatagramProvider = (*Provider)(nil)

// New returns a provider. cfg may be nil. New touches no device: a missing
// device and a bad setting are reported by Resolve and Listen.
func New(cfg *Config) *Provider {
	p := new(Provider)
	if cfg != nil {
		p.cfg = *cfg
		p.cfg.CompletionVectors = slices.Clone(cfg.CompletionVectors)
	}
	if p.cfg.NoWindows {
		p.mode = noWindows
	}
	return p
}

// Name returns "ibv".
func (*Provider) Name() string { return "ibv" }

// Resolve implements [verbs.Provider]. If no device reaches addr, the error
// matches [ErrNoDevice].
func (p *Provider) Resolve(ctx context.Context, addr string, cfg verbs.QPConfig) (verbs.QP, error) {
	if err := p.cfg.validate(); err != nil {
		return nil, err
	}
	return p.resolve(ctx, addr, cfg)
}

// Listen implements [verbs.Provider]. An empty host means every device. If no
// device has addr, the error matches [ErrNoDevice].
func (p *Provider) Listen(ctx context.Context, addr string) (verbs.Listener, error) {
	if err := p.cfg.validate(); err != nil {
		return nil, err
	}
	return p.listen(ctx, addr)
}

// OpenDatagram implements [verbs.DatagramProvider] on RoCE devices. On others
// the error matches [errors.ErrUnsupported].
func (p *Provider) OpenDatagram(ctx context.Context, local netip.Addr, qkey uint32, cfg verbs.QPConfig) (verbs.DatagramQP, error) {
	if err := p.cfg.validate(); err != nil {
		return nil, err
	}
	return p.openDatagram(ctx, local, qkey, cfg)
}

// Alloc implements [verbs.Allocator]. The memory lies outside Go's heap. It is
// registered on first use, and then counts against RLIMIT_MEMLOCK: once for
// all servers and all clients with windows on a device, and once for each other
// connection that uses it. Idle registrations give way when the limit is reached.
func (p *Provider) Alloc(size int) ([]byte, error) { return p.alloc(size) }

// Free implements [verbs.Allocator].
func (p *Provider) Free(buf []byte) { p.free(buf) }

// Register makes long-lived memory of the caller's own, such as a mapping, as fast as
// memory from [Provider.Alloc] for every provider of this process. It is pinned on its
// first use, which counts against RLIMIT_MEMLOCK in the same way.
//
// mem must stay mapped to the same pages until [Unregister]. A device would go on using
// the old ones after munmap, mremap, MADV_DONTNEED or the truncation of a file. Linux
// pins a shared mapping of a file on disk only as a source; as a sink it is copied.
//
// Register fails if mem overlaps memory that is registered or comes from Alloc. In a
// build without devices it does nothing.
func Register(mem []byte) error {
	if len(mem) == 0 {
		return nil
	}
	return adopt(mem)
}

// Unregister ends a [Register] of the slice that starts where mem does, and ignores any
// other. No request or valid key may still refer to the memory.
func Unregister(mem []byte) { disown(mem) }

// A Device describes an RDMA device of this host.
type Device struct {
	Name     string // such as "mlx5_0"
	Link     string // "InfiniBand", "RoCE" or "iWARP"
	Firmware string // its version; empty for a software device
	Active   bool   // at least one port is up

	// Registration and Note are what [verbs.Info] says of a connection on this
	// device, with the default Config.
	Registration, Note string

	// Err says why this process cannot use the device, and how to cure that.
	// If it is not nil, only Name is set.
	Err error
}

// Devices lists the host's RDMA devices. If there is none, the error matches
// [ErrNoDevice].
func Devices() ([]Device, error) { return devices() }
