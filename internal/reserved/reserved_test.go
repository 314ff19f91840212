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
