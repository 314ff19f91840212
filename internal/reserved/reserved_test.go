package reserved

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
)

// The outcome depends on the test's privilege, and is checked either way.
func TestDial(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	conn, err := Dial(t.Context(), netip.Addr{}, l.Addr().String())
	if err != nil {
		if !errors.Is(err, ErrNoPort) || !strings.Contains(err.Error(), "needs root") {
			t.Fatal(err)
		}
		return
	}
	defer conn.Close()
	if port := conn.LocalAddr().(*net.TCPAddr).Port; port < lowest || port > highest {
		t.Errorf("dialled from port %d", port)
	}
}

func TestDialerComesBackFromItsPort(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	for _, d := range []*Dialer{{}, {First: Prefer}} {
		var from string
		for round := range 4 {
			conn, err := d.Dial(t.Context(), l.Addr().String())
			if err != nil {
				t.Fatal(err)
			}
			accepted, err := l.Accept()
			if err != nil {
				t.Fatal(err)
			}
			if round > 0 && accepted.RemoteAddr().String() != from {
				t.Errorf("connection %d came from %v, and the last from %v", round, accepted.RemoteAddr(), from)
			}
			from = accepted.RemoteAddr().String()
			if round%2 == 0 {
				accepted.Close() // either end may be the first to close
			}
			conn.Close()
			accepted.Close()
		}
	}
}
