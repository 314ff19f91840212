// Package pin keeps a client with one server. The name of a clustered filer gives
// another node at each query, and the nodes share no sessions, reply caches or
// unstable data. So a name is resolved only until one of its addresses has answered.
package pin

import (
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
)

// A Server remembers the address that has answered for one host. The zero value
// remembers none. It is safe for concurrent use.
type Server struct{ ip atomic.Pointer[netip.Addr] }

// Addr returns addr, a host with or without a port, with the address that has
// answered in place of its host.
func (s *Server) Addr(addr string) string {
	ip := s.ip.Load()
	if ip == nil {
		return addr
	}
	if _, port, err := net.SplitHostPort(addr); err == nil {
		return net.JoinHostPort(ip.String(), port)
	}
	return ip.String()
}

// Answered notes that ip has answered for addr, and reports whether it is the server.
// It is not if another has answered first.
func (s *Server) Answered(addr string, ip netip.Addr) bool {
	if !ip.IsValid() || isLiteral(addr) {
		return true
	}
	ip = ip.Unmap()
	return s.ip.CompareAndSwap(nil, &ip) || *s.ip.Load() == ip
}

func isLiteral(addr string) bool {
	host, _, err := net.SplitHostPort(addr)
	if err != nil {
		host = strings.Trim(addr, "[]")
	}
	_, err = netip.ParseAddr(host)
	return err == nil
}

// Dial connects to addr by dial, which also says who has answered. Of two first
// connections that reach different servers at once, one is closed and made again.
func Dial[C io.Closer](s *Server, addr string, dial func(addr string) (C, netip.Addr, error)) (C, error) {
	for {
		target := s.Addr(addr)
		conn, ip, err := dial(target)
		if err != nil || s.Answered(target, ip) {
			return conn, err
		}
		_ = conn.Close() // it has carried nothing
	}
}
