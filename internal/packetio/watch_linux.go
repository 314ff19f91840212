package packetio

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Watch implements Network, with the kernel's notices about links and addresses.
func (Host) Watch(changed func()) (stop func(), err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	groups := uint32(unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR)
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		unix.Close(fd)
		return nil, os.NewSyscallError("bind", err)
	}
	notices, done := os.NewFile(uintptr(fd), "netlink"), make(chan struct{})
	go func() {
		defer close(done)
		var start [1]byte // The rest of a notice is discarded.
		for {
			// ENOBUFS says that notices were lost, which is a notice too.
			if _, err := notices.Read(start[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
			changed()
		}
	}()
	return func() {
		notices.Close()
		<-done
	}, nil
}
