// Package address parses what people write to name a peer, a listener or a file on
// an NFS server. The library and the command both use it, so they take the same
// spellings.
package address

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

// The ports of NFS (RFC 8267, section 9, and RFC 8881, section 2.9.3).
const (
	RDMAPort = "20049"
	TCPPort  = "2049"
)

var (
	hostForm    = regexp.MustCompile(`^[\pL\pN_]([\pL\pN_.-]*)$`)
	numericForm = regexp.MustCompile(`^[\d.]+$`)
)

// Peer turns HOST[:PORT], or an rdma:// or nfs:// URL, into a host:port to dial.
func Peer(s, defaultPort string) (string, error) {
	host, port, err := splitPeer(trimURL(s), defaultPort)
	if err != nil {
		return "", fmt.Errorf("address %q: %w", s, err)
	}
	return net.JoinHostPort(host, port), nil
}

func splitPeer(s, defaultPort string) (host, port string, err error) {
	host, port, err = Split(s, defaultPort)
	switch {
	case err != nil:
	case host == "":
		err = errors.New("it names no host")
	case port == "0":
		err = errors.New("port 0 cannot be dialled")
	}
	return host, port, err
}

// Listen is Peer for a listener: the host may be empty, the port may be 0, and a
// number alone is a port.
func Listen(s, defaultPort string) (string, error) {
	addr := trimURL(s)
	if _, err := strconv.Atoi(addr); err == nil {
		addr = ":" + addr
	}
	host, port, err := Split(addr, defaultPort)
	if err != nil {
		return "", fmt.Errorf("address %q: %w", s, err)
	}
	return net.JoinHostPort(host, port), nil
}

// Of returns a socket's address, with IPv4 as IPv4, or zero if it has no IP address.
func Of(a net.Addr) netip.AddrPort {
	if a == nil {
		return netip.AddrPort{}
	}
	addr, _ := netip.ParseAddrPort(a.String())
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

// trimURL reduces a URL that can name an RDMA peer to its HOST[:PORT].
func trimURL(s string) string {
	s = strings.TrimSpace(s)
	scheme, rest, ok := strings.Cut(s, "://")
	if !ok || !strings.EqualFold(scheme, "rdma") && !strings.EqualFold(scheme, "nfs") {
		return s
	}
	if end := strings.IndexAny(rest, "/?"); end >= 0 {
		rest = rest[:end]
	}
	return strings.Replace(strings.TrimSuffix(rest, ":"), "%25", "%", 1)
}

// Split checks HOST[:PORT]. The host may be empty, and an IPv6 address needs
// brackets only in front of a port. An error does not repeat s.
func Split(s, defaultPort string) (host, port string, err error) {
	if scheme, _, ok := strings.Cut(s, "://"); ok {
		return "", "", fmt.Errorf("%s:// does not name an RDMA peer; write HOST[:PORT]", scheme)
	}
	if strings.Contains(s, "/") {
		return "", "", errors.New("a path has no place here; write HOST[:PORT]")
	}
	if _, err := netip.ParseAddr(s); err == nil {
		return s, defaultPort, nil
	}

	var hasPort bool
	if inner, ok := strings.CutPrefix(s, "["); ok {
		var rest string
		if host, rest, ok = strings.Cut(inner, "]"); !ok {
			return "", "", errors.New("its bracket is not closed")
		}
		if _, err := netip.ParseAddr(host); err != nil {
			return "", "", fmt.Errorf("%q is not an IPv6 address", host)
		}
		if port, hasPort = strings.CutPrefix(rest, ":"); !hasPort && rest != "" {
			return "", "", errors.New("only :PORT may follow the bracket")
		}
	} else {
		host, port, hasPort = strings.Cut(s, ":")
		if strings.Contains(port, ":") {
			return "", "", errors.New("it has too many colons; IPv6 with a port is written [2001:db8::1]:20049")
		}
		if err := checkHost(host); err != nil {
			return "", "", err
		}
	}
	if !hasPort {
		return host, defaultPort, nil
	}
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil {
		return "", "", fmt.Errorf("its port, %q, is not a number up to 65535", port)
	}
	return host, strconv.FormatUint(n, 10), nil
}

func checkHost(host string) error {
	switch _, err := netip.ParseAddr(host); {
	case err == nil || host == "":
		return nil
	case numericForm.MatchString(host):
		return fmt.Errorf("%q is not an IPv4 address", host)
	case !hostForm.MatchString(host):
		return fmt.Errorf("%q is not a host name", host)
	}
	return nil
}
