package cli

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

const RDMAPort = "20049"

var (
	hostForm    = regexp.MustCompile(`^[\pL\pN_]([\pL\pN_.-]*)$`)
	numericForm = regexp.MustCompile(`^[\d.]+$`)
)

// parseAddr turns a peer's HOST[:PORT], or an rdma:// or nfs:// URL, into host:port.
func parseAddr(s string) (string, error) { return parsePeer(s, RDMAPort) }

// parsePeer is parseAddr with another default port.
func parsePeer(s, defaultPort string) (string, error) {
	host, port, err := SplitAddr(trimURL(s), defaultPort)
	switch {
	case err != nil:
	case host == "":
		err = errors.New("it names no host")
	case port == "0":
		err = errors.New("port 0 cannot be dialled")
	default:
		return net.JoinHostPort(host, port), nil
	}
	return "", Usagef("address %q: %v", s, err)
}

// ParseListenAddr is parseAddr for a listener: the host may be empty, the port
// may be 0, and a number alone is a port.
func ParseListenAddr(s string) (string, error) {
	addr := trimURL(s)
	if _, err := strconv.Atoi(addr); err == nil {
		addr = ":" + addr
	}
	host, port, err := SplitAddr(addr, RDMAPort)
	if err != nil {
		return "", Usagef("address %q: %v", s, err)
	}
	return net.JoinHostPort(host, port), nil
}

// trimURL reduces a URL that can name an RDMA peer to its HOST[:PORT].
func trimURL(s string) string {
	s = strings.TrimSpace(s)
	scheme, rest, ok := strings.Cut(s, "://")
	if !ok || !strings.EqualFold(scheme, "rdma") && !strings.EqualFold(scheme, "nfs") {
		return s
	}
	rest, _, _ = strings.Cut(rest, "/")
	return strings.Replace(strings.TrimSuffix(rest, ":"), "%25", "%", 1)
}

// SplitAddr checks HOST[:PORT]. The host may be empty, and an IPv6 address
// needs brackets only in front of a port.
func SplitAddr(s, defaultPort string) (host, port string, err error) {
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

// ParseRemote splits ADDR:/PATH or nfs://ADDR/PATH into host:port and the path.
func ParseRemote(s, defaultPort string) (addr, path string, err error) {
	if scheme, rest, ok := strings.Cut(s, "://"); ok && strings.EqualFold(scheme, "nfs") {
		_, path, _ = strings.Cut(rest, "/")
		if strings.ContainsAny(path, "?#") {
			return "", "", Usagef("%q: a URL's options are not supported; in a name, write ? as %%3F and # as %%23", s)
		}
		if path, err = url.PathUnescape(path); err != nil {
			return "", "", Usagef("%q: %v", s, err)
		}
		addr, err = parsePeer(s, defaultPort)
		return addr, "/" + path, err
	}
	addr, path, ok := strings.Cut(s, ":/")
	if !ok || strings.Contains(addr, "/") {
		return "", "", Usagef("%q is not a file on a server: write ADDR:/EXPORT/NAME or nfs://ADDR/EXPORT/NAME", s)
	}
	addr, err = parsePeer(addr, defaultPort)
	return addr, "/" + path, err
}

// NFSURL names a directory to package nfs, for a mount that needs no port.
func NFSURL(host, dir string) string {
	return (&url.URL{Scheme: "nfs", Host: strings.TrimSuffix(net.JoinHostPort(host, ""), ":"), Path: dir}).String()
}

const NFSTCPPort = "2049"
