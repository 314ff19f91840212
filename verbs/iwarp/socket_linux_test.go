package iwarp

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestDeadPeerOptions(t *testing.T) {
	p := New(&Config{DeadPeerTimeout: 12 * time.Second})
	dialed, _ := resolve(t, p)
	accepted, _ := open(t, p)
	for _, l := range []local{dialed, accepted} {
		must(t, l.QP.(*qp).sock.(*rawSocket).conn.Control(func(fd uintptr) {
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
