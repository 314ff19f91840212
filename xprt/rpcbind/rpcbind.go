// Package rpcbind finds ONC RPC programs on a host, and makes them known there
// (RFC 1833).
//
// A server calls [Announce], which registers its listeners with the host's
// rpcbind, or answers in its place if the host runs none. To do only one of those,
// use [Client.Register] or a [Responder]. A client calls [Client.Lookup].
package rpcbind

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// Errors to test for with [errors.Is].
var (
	// ErrUnreachable says that no connection to rpcbind could be made.
	ErrUnreachable = errors.New("cannot reach rpcbind")

	// ErrNotRegistered says that rpcbind does not know the program.
	ErrNotRegistered = errors.New("not registered with rpcbind")

	// ErrTaken says that a program, version and netid are registered already,
	// with another address.
	ErrTaken = errors.New("registered already")
)

// A Mapping says where one version of a program listens.
type Mapping struct {
	Program, Version uint32

	// NetID names the transport: "rdma", "rdma6", "tcp" or "tcp6" (RFC 5665,
	// section 5.1). [Client.List] may also return "udp" and others.
	NetID string

	// Addr is the listener's. An unspecified address stands for all of the host's.
	Addr netip.AddrPort
}

// Mappings returns the mappings of a listener, whose network is "rdma" or
// "tcp". A listener on [::] is taken to serve IPv4 too, as Go's do.
func Mappings(network string, addr netip.AddrPort, program uint32, versions ...uint32) []Mapping {
	ips := []netip.Addr{addr.Addr().Unmap().WithZone("")}
	if ips[0] == netip.IPv6Unspecified() {
		ips = []netip.Addr{netip.IPv4Unspecified(), ips[0]}
	}
	var mappings []Mapping
	for _, version := range versions {
		for _, ip := range ips {
			mappings = append(mappings, Mapping{program, version, netID(network, ip), netip.AddrPortFrom(ip, addr.Port())})
		}
	}
	return mappings
}

func netID(network string, ip netip.Addr) string {
	if ip.Is6() {
		return network + "6"
	}
	return network
}

// sameKey reports whether rpcbind can hold only one of the two.
func (m Mapping) sameKey(other Mapping) bool {
	return m.Program == other.Program && m.Version == other.Version && m.NetID == other.NetID
}

func (m Mapping) key() string {
	return fmt.Sprintf("program %d version %d on %s", m.Program, m.Version, m.NetID)
}

func check(mappings []Mapping) error {
	for _, m := range mappings {
		ip := m.Addr.Addr()
		switch {
		case !ip.IsValid() || m.Addr.Port() == 0:
			return fmt.Errorf("rpcbind: %s needs an address and a port; take them from the listener", m.key())
		case m.NetID != netID("rdma", ip) && m.NetID != netID("tcp", ip):
			return fmt.Errorf("rpcbind: the netid of %v must be %q or %q, and is %q", m.Addr, netID("rdma", ip), netID("tcp", ip), m.NetID)
		}
	}
	return nil
}

// Announce makes mappings known on port 111 of this host until stop is called.
// It registers them with the host's rpcbind. If there is none it runs a
// [Responder] on that port, which takes root or CAP_NET_BIND_SERVICE, and which
// only one process can do. ctx bounds only this call.
func Announce(ctx context.Context, mappings []Mapping) (stop func() error, err error) {
	return announce(ctx, new(Client), net.JoinHostPort("", port), slices.Clone(mappings))
}

func announce(ctx context.Context, host *Client, listen string, mappings []Mapping) (stop func() error, err error) {
	switch err := host.Register(ctx, mappings); {
	case err == nil:
		return sync.OnceValue(func() error { return host.withdrawOwn(context.WithoutCancel(ctx), mappings) }), nil
	case !errors.Is(err, ErrUnreachable) || ctx.Err() != nil:
		return nil, err
	}
	responder := &Responder{mappings: mappings} // Register has checked them
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", listen)
	if err != nil {
		return nil, fmt.Errorf("rpcbind: the host runs none, and answering in its place needs a free port 111 and root or CAP_NET_BIND_SERVICE: %w", err)
	}
	serving, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- responder.Serve(serving, l) }()
	return sync.OnceValue(func() error {
		cancel()
		return <-ended
	}), nil
}
