package pin

import (
	"net/netip"
	"slices"
	"testing"
)

type conn struct{ closed bool }

func (c *conn) Close() error {
	c.closed = true
	return nil
}

func TestTheFirstAnswerCounts(t *testing.T) {
	for _, c := range []struct{ addr, answer, want string }{
		{"filer:2049", "192.0.2.1", "192.0.2.1:2049"},
		{"filer", "::ffff:192.0.2.1", "192.0.2.1"},
		{"filer:2049", "fe80::1%eth0", "[fe80::1%eth0]:2049"},
		{"[fe80::1%eth0]:2049", "fe80::1", "[fe80::1%eth0]:2049"},
		{"[::1]", "::2", "[::1]"},
	} {
		var s Server
		if !s.Answered(c.addr, netip.MustParseAddr(c.answer)) || s.Addr(c.addr) != c.want {
			t.Errorf("after %s has answered for %s, the address is %s", c.answer, c.addr, s.Addr(c.addr))
		}
	}
}

func TestTheLoserOfARaceDialsAgain(t *testing.T) {
	var (
		s       Server
		dialled []string
		loser   conn
	)
	got, err := Dial(&s, "filer:2049", func(addr string) (*conn, netip.Addr, error) {
		dialled = append(dialled, addr)
		if len(dialled) > 1 {
			return new(conn), netip.MustParseAddr("192.0.2.1"), nil
		}
		s.Answered(addr, netip.MustParseAddr("192.0.2.1")) // another dial, meanwhile
		return &loser, netip.MustParseAddr("192.0.2.2"), nil
	})
	if want := []string{"filer:2049", "192.0.2.1:2049"}; err != nil || got.closed || !loser.closed || !slices.Equal(dialled, want) {
		t.Errorf("dialled %v, and closed the loser: %v; %v", dialled, loser.closed, err)
	}
}
