package shm

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/internal/dial"
)

// The listener makes a connection's memory, and passes it over the Unix socket with
// this one message. Its values are the listener's address and the dialler's port.
const helloFormat = "xprtrdma shm 1 %s %d\n"

const firstDynamicPort, dynamicPorts = 49152, 16384

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// socket returns the name of a port's socket.
func (n network) socket(port uint16) string {
	name := fmt.Sprint("xprtrdma-shm-", port)
	if n.cfg.Dir == "" {
		return "@" + name
	}
	return filepath.Join(n.cfg.Dir, name)
}

// resolve returns the port of addr, and the addresses of its host that this host has too.
func resolve(ctx context.Context, addr string) (hosts []netip.Addr, port uint16, err error) {
	host, digits, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, 0, err
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	if err != nil {
		return nil, 0, errors.New("the port must be a number up to 65535")
	}
	if host == "" {
		host = "::"
	}
	all, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, 0, err
	}
	for _, a := range all {
		if a = a.Unmap(); isLocal(a) {
			hosts = append(hosts, a)
		}
	}
	if len(hosts) == 0 {
		return nil, 0, fmt.Errorf("%s is not this host, and shared memory reaches no other; use localhost, or another provider", host)
	}
	return dial.Prefer(hosts, netip.Addr.Is4), uint16(number), nil
}

func isLocal(a netip.Addr) bool {
	if a.IsLoopback() || a.IsUnspecified() {
		return true
	}
	own, _ := net.InterfaceAddrs() // If they cannot be listed, loopback still works.
	return slices.ContainsFunc(own, func(o net.Addr) bool {
		prefix, err := netip.ParsePrefix(o.String())
		return err == nil && prefix.Addr() == a.WithZone("")
	})
}

// peerHost returns the address that the peers of a listener on host are said to have.
// As with TCP, a list of who is allowed treats them as this host.
func peerHost(host netip.Addr) netip.Addr {
	if host.IsUnspecified() || host.Is4() && host.IsLoopback() {
		return localhost
	}
	return host
}

type listener struct {
	*net.UnixListener
	addr      netip.AddrPort
	noPolling bool
	accepted  uint16 // belongs to Accept, which has one caller
}

func (n network) Listen(ctx context.Context, addr string) (net.Listener, error) {
	hosts, port, err := resolve(ctx, addr)
	if err != nil {
		return nil, err
	}
	for tries := 0; ; tries++ {
		try := port
		if port == 0 {
			try = firstDynamicPort + rand.N[uint16](dynamicPorts)
		}
		l, err := n.bind(try)
		switch {
		case err == nil:
			return &listener{UnixListener: l, addr: netip.AddrPortFrom(hosts[0], try), noPolling: n.cfg.NoPolling}, nil
		case port != 0 || tries == 100 || !errors.Is(err, unix.EADDRINUSE):
			return nil, err
		}
	}
}

// bind takes a port's socket, also from a process that has died and left its file.
func (n network) bind(port uint16) (*net.UnixListener, error) {
	name := &net.UnixAddr{Net: "unix", Name: n.socket(port)}
	l, err := net.ListenUnix("unix", name)
	if n.cfg.Dir == "" || !errors.Is(err, unix.EADDRINUSE) {
		return l, err
	}
	live, dialErr := net.DialUnix("unix", nil, name)
	if dialErr == nil {
		live.Close()
	}
	if !errors.Is(dialErr, unix.ECONNREFUSED) || os.Remove(name.Name) != nil {
		return nil, err
	}
	return net.ListenUnix("unix", name)
}

func (l *listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.addr) }

func (l *listener) Accept() (net.Conn, error) {
	bell, err := l.AcceptUnix()
	if err != nil {
		return nil, err
	}
	fd, err := newFile()
	if err != nil {
		bell.Close()
		return nil, err
	}
	defer unix.Close(fd)
	l.accepted++
	peer := netip.AddrPortFrom(peerHost(l.addr.Addr()), firstDynamicPort+l.accepted%dynamicPorts)
	// This never waits, and if the dialler has gone, the first read says so.
	_, _, _ = bell.WriteMsgUnix(fmt.Appendf(nil, helloFormat, l.addr.Addr(), peer.Port()), unix.UnixRights(fd), nil)
	local := l.addr
	if local.Addr().IsUnspecified() {
		local = netip.AddrPortFrom(localhost, local.Port())
	}
	return newConn(bell, fd, listenerSide, local, peer, l.noPolling)
}

func (n network) Dial(ctx context.Context, addr string) (net.Conn, error) {
	hosts, port, err := resolve(ctx, addr)
	if err != nil {
		return nil, err
	}
	bell, err := n.dialSocket(ctx, port)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { bell.Close() })
	fd, listening, ownPort, err := readHello(bell)
	if fd >= 0 {
		defer unix.Close(fd)
	}
	switch {
	case !stop():
		err = ctx.Err()
	case err != nil:
	case hosts[0].IsUnspecified(): // this host, as in package net
		hosts[0] = peerHost(listening)
	case listening.IsUnspecified():
	case slices.Contains(hosts, listening):
		hosts[0] = listening
	default:
		err = fmt.Errorf("%w: the listener on that port has the address %v", verbs.ErrRefused, listening.WithZone(""))
	}
	if err != nil {
		bell.Close()
		return nil, err
	}
	return newConn(bell, fd, diallerSide, netip.AddrPortFrom(peerHost(listening), ownPort), netip.AddrPortFrom(hosts[0], port), n.cfg.NoPolling)
}

func (n network) dialSocket(ctx context.Context, port uint16) (*net.UnixConn, error) {
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", n.socket(port))
		switch {
		case err == nil:
			return conn.(*net.UnixConn), nil
		case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ENOENT):
			return nil, fmt.Errorf("%w: nothing listens on that port by shm", verbs.ErrRefused)
		case !errors.Is(err, unix.EAGAIN):
			return nil, err
		}
		time.Sleep(10 * time.Millisecond) // The listener's backlog is full, where TCP would try again by itself.
	}
}

// helloTimeout bounds the wait for a listener whose process is stopped.
const helloTimeout = 10 * time.Second

// readHello returns the listener's file, which the caller must close unless it is -1.
func readHello(bell *net.UnixConn) (fd int, listening netip.Addr, port uint16, err error) {
	text, rights := make([]byte, 128), make([]byte, unix.CmsgSpace(4))
	_ = bell.SetReadDeadline(time.Now().Add(helloTimeout))
	n, rightsLen, _, _, err := bell.ReadMsgUnix(text, rights)
	if err != nil {
		return -1, listening, 0, fmt.Errorf("the listener gave no shared memory: %w", err)
	}
	_ = bell.SetReadDeadline(time.Time{})
	fd = -1
	messages, _ := unix.ParseSocketControlMessage(rights[:rightsLen]) // The kernel wrote them.
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		for _, next := range fds {
			if fd >= 0 {
				unix.Close(fd)
			}
			fd = next
		}
	}
	var host string
	if _, err = fmt.Sscanf(string(text[:n]), helloFormat, &host, &port); err == nil {
		listening, err = netip.ParseAddr(host)
	}
	switch {
	case err != nil:
		err = fmt.Errorf("the listener is not this version of the shm provider: it sent %+q", text[:n])
	case fd < 0:
		err = errors.New("the listener's shared memory did not arrive; this process may be out of descriptors")
	default:
		err = checkFile(fd)
	}
	return fd, listening, port, err
}
