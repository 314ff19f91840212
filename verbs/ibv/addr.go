//go:build ibv && cgo && linux

package ibv

// #include "shim.h"
import "C"

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// lookup returns the addresses of "host:port". An empty host is the IPv6 wildcard.
func lookup(ctx context.Context, addr string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, fmt.Errorf("ibv: %w", err)
	}
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return nil, fmt.Errorf("ibv: the port in %q is not a number from 0 to 65535", addr)
	}
	ips := []netip.Addr{netip.IPv6Unspecified()}
	if ip, err := netip.ParseAddr(host); err == nil {
		ips[0] = ip
	} else if host != "" {
		if ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host); err != nil {
			return nil, fmt.Errorf("ibv: %w", err)
		}
	}
	list := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		list[i] = netip.AddrPortFrom(ip.Unmap(), uint16(port))
	}
	return list, nil
}

func sockaddr(addr netip.AddrPort) (*C.struct_sockaddr, error) {
	// librdmacm takes the length from the family, so the larger form serves both.
	sa, ip := new(unix.RawSockaddrInet6), addr.Addr().Unmap()
	binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&sa.Port))[:], addr.Port())
	if ip.Is4() {
		sa.Family = unix.AF_INET
		(*unix.RawSockaddrInet4)(unsafe.Pointer(sa)).Addr = ip.As4()
	} else {
		sa.Family, sa.Addr = unix.AF_INET6, ip.As16()
	}
	if zone := ip.Zone(); zone != "" {
		index, err := strconv.Atoi(zone)
		if err != nil {
			link, err := net.InterfaceByName(zone)
			if err != nil {
				return nil, fmt.Errorf("ibv: the zone of %q: %w", ip, err)
			}
			index = link.Index
		}
		sa.Scope_id = uint32(index)
	}
	return (*C.struct_sockaddr)(unsafe.Pointer(sa)), nil
}

func addrPort(c *C.struct_sockaddr) netip.AddrPort {
	sa := (*unix.RawSockaddrInet6)(unsafe.Pointer(c))
	port := binary.BigEndian.Uint16((*[2]byte)(unsafe.Pointer(&sa.Port))[:])
	switch sa.Family {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(c)).Addr), port)
	case unix.AF_INET6:
		ip := netip.AddrFrom16(sa.Addr).Unmap()
		if ip.IsLinkLocalUnicast() && sa.Scope_id != 0 {
			ip = ip.WithZone(zoneName(int(sa.Scope_id)))
		}
		return netip.AddrPortFrom(ip, port)
	}
	return netip.AddrPort{}
}

// zoneName names an interface as package net does.
func zoneName(index int) string {
	if link, err := net.InterfaceByIndex(index); err == nil {
		return link.Name
	}
	return strconv.Itoa(index)
}

// takenInTCP reports whether a TCP socket could not be bound to addr as siw binds it.
func takenInTCP(addr netip.AddrPort) bool {
	ip, port := addr.Addr(), int(addr.Port())
	family, sa := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: port, Addr: ip.As16()})
	if ip.Is4() {
		family, sa = unix.AF_INET, &unix.SockaddrInet4{Port: port, Addr: ip.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) == nil && errors.Is(unix.Bind(fd, sa), unix.EADDRINUSE)
}

func (id *cmID) localAddr() netip.AddrPort { return addrPort(C.rdma_get_local_addr(id.c)) }

// remoteAddr takes a missing zone from the local address. The kernel's route names the
// peer by its GID alone.
func (id *cmID) remoteAddr() netip.AddrPort {
	addr := addrPort(C.rdma_get_peer_addr(id.c))
	if ip := addr.Addr(); ip.IsLinkLocalUnicast() && ip.Zone() == "" {
		return netip.AddrPortFrom(ip.WithZone(id.localAddr().Addr().Zone()), addr.Port())
	}
	return addr
}
