package iwarp

import (
	"errors"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs"
	"golang.org/x/sys/unix"
)

func TestDeadPeerOptions(t *testing.T) {
	p := New(&Config{DeadPeerTimeout: 12 * time.Second})
	dialed, _ := resolve(t, p)
	accepted, _ := open(t, p)
	for _, l := range []local{dialed, accepted} {
		raw, err := l.QP.(*qp).conn.(*net.TCPConn).SyscallConn()
		must(t, err)
		must(t, raw.Control(func(fd uintptr) {
			for option, want := range map[[2]int]int{
				{unix.SOL_SOCKET, unix.SO_KEEPALIVE}:      1,
				{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE}:     6,
				{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL}:    2,
				{unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT}: 12000,
			} {
				if got, err := unix.GetsockoptInt(int(fd), option[0], option[1]); got != want {
					t.Errorf("option %v is %d (%v), want %d", option, got, err, want)
				}
			}
		}))
	}
}

func TestListenerOutOfDescriptors(t *testing.T) {
	l := listen(t, New(nil))
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	must(t, err)
	defer unix.Close(fd)

	var limit syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: limit.Max}))
	restore := func() { must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }
	defer restore()
	must(t, unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte(net.IPv4(127, 0, 0, 1).To4()), Port: int(l.Info().LocalAddr.Port())}))
	_, err = unix.Write(fd, usualRequest.append(nil, requestKey))
	must(t, err)

	warning := <-l.Info().Warnings
	restore()
	request, err := l.Accept(t.Context())
	must(t, err)
	request.Reject()
	if !errors.Is(warning, syscall.EMFILE) || !strings.Contains(warning.Error(), "limit of 3 descriptors; raise it with ulimit -n") {
		t.Errorf("the warning is %v", warning)
	}
}

func TestInfoHasTCPsCounters(t *testing.T) {
	client, server := trusting(t)
	for name, cfgs := range map[string][2]*Config{"plain": {}, "TLS": {{TLS: client}, {TLS: server}}} {
		near, _ := pair(t, New(cfgs[0]), listen(t, New(cfgs[1])), verbs.QPConfig{})
		open := near.Info()
		must(t, near.Close())
		if closed := near.Info(); open.RoundTrip <= 0 || closed.RoundTrip <= 0 {
			t.Errorf("%s: the round trip is %v, and after Close %v", name, open.RoundTrip, closed.RoundTrip)
		}
	}
}
