package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

const nfsTCPPort = "2049"

// A bridgeURL is one side of a bridge.
type bridgeURL struct {
	rdma bool
	addr string
}

func (u bridgeURL) String() string {
	if u.rdma {
		return "rdma://" + u.addr
	}
	return "tcp://" + u.addr
}

// parseBridgeURL parses the value of --listen or --to.
func parseBridgeURL(flag, s string) (bridgeURL, error) {
	if s == "" {
		return bridgeURL{}, usagef("missing %s URL", flag)
	}
	scheme, addr, ok := strings.Cut(strings.TrimSpace(s), "://")
	port := map[string]string{"rdma": rdmaPort, "tcp": nfsTCPPort}[strings.ToLower(scheme)]
	if !ok || port == "" {
		return bridgeURL{}, usagef("%s %q: it must start with rdma:// or tcp://", flag, s)
	}
	rdma, listens := port == rdmaPort, flag == "--listen"
	addr = strings.Replace(strings.TrimSuffix(addr, "/"), "%25", "%", 1)
	if _, err := strconv.Atoi(addr); err == nil && listens {
		addr = ":" + addr
	}
	host, port, err := splitAddr(addr, port)
	switch {
	case err != nil:
		return bridgeURL{}, usagef("%s %q: %v", flag, s, err)
	case !listens && host == "":
		return bridgeURL{}, usagef("%s %q: it names no host", flag, s)
	case !listens && port == "0":
		return bridgeURL{}, usagef("%s %q: port 0 cannot be dialled", flag, s)
	case host == "" && !rdma:
		host = "127.0.0.1"
	}
	return bridgeURL{rdma, net.JoinHostPort(host, port)}, nil
}

func (b *bridge) addRoute(s string) error {
	name, addr, ok := strings.Cut(s, "=")
	if !ok {
		return errors.New("write PROGRAM=HOST:PORT, such as mount=192.0.2.2:20048")
	}
	program, err := parseProgram(name)
	if err != nil {
		return fmt.Errorf("the program: %w", err)
	}
	host, port, err := splitAddr(strings.TrimPrefix(addr, "tcp://"), "0")
	switch {
	case err != nil:
		return err
	case host == "" || port == "0":
		return errors.New("it needs both a host and a port")
	case b.routes[program] != "":
		return fmt.Errorf("%s has a route already", programName(program))
	}
	b.routes[program] = net.JoinHostPort(host, port)
	return nil
}

// An allowList has the clients that may connect. An empty one allows all.
type allowList []netip.Prefix

func (l *allowList) add(list string) error {
	for s := range strings.SplitSeq(list, ",") {
		host, bits, isPrefix := strings.Cut(strings.TrimSpace(s), "/")
		addr, err := netip.ParseAddr(strings.Trim(host, "[]"))
		p := netip.PrefixFrom(addr, addr.BitLen())
		if err == nil && isPrefix {
			p, err = netip.ParsePrefix(addr.String() + "/" + bits)
		}
		if err != nil || addr.Zone() != "" {
			return fmt.Errorf("%q is not an IP address, or a prefix such as 192.0.2.0/24", s)
		}
		if addr.Is4In6() && p.Bits() >= 96 {
			p = netip.PrefixFrom(addr.Unmap(), p.Bits()-96)
		}
		*l = append(*l, p)
	}
	return nil
}

func (l allowList) check(client netip.Addr) error {
	client = client.Unmap().WithZone("")
	for _, p := range l {
		if p.Contains(client) {
			return nil
		}
	}
	if len(l) == 0 {
		return nil
	}
	return fmt.Errorf("%v is not in --allow", client)
}
