package packetio

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
)

// Host is the operating system's network. Only Linux has its sockets.
type Host struct{}

// Random implements Network, from the runtime's unpredictable generator.
func (Host) Random() uint32 { return rand.Uint32() }

// FirstPSN implements Network.
func (Host) FirstPSN() uint32 { return rand.Uint32() }

// Lookup implements Network.
func (Host) Lookup(ctx context.Context, name string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
}

// Interfaces implements Network. It leaves out links that are down.
func (Host) Interfaces() ([]Interface, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var list []Interface
	for _, link := range links {
		if link.Flags&net.FlagUp == 0 {
			continue
		}
		addrs, err := link.Addrs()
		if err != nil {
			return nil, err
		}
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil {
				list = append(list, Interface{prefix, link.MTU})
			}
		}
	}
	return list, nil
}
