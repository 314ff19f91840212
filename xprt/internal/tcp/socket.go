package tcp

import (
	"net"
	"net/netip"

	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/internal/sock"
)

// A Socket is both halves of a stream: a [Source] and a [Writer].
type Socket struct {
	sock.Socket
	room room
}

// NewSocket returns the socket of conn. It makes its own system calls only on the
// kinds of connection that it knows. Any other may wrap one, and change its bytes.
func NewSocket(conn net.Conn) *Socket {
	switch conn.(type) {
	case *net.TCPConn, *net.UnixConn, *reserved.Conn:
		return &Socket{Socket: sock.New(conn, false)}
	}
	return &Socket{Socket: sock.Portable(conn)}
}

// Read implements [Source].
func (s *Socket) Read(p []byte, alone bool) (int, error) {
	s.room = p
	n, err := s.Socket.Read(&s.room, alone)
	s.room = nil
	return n, err
}

// A room is a [sock.Buffer] that its reader keeps while it sleeps.
type room []byte

func (r *room) Room() []byte { return *r }
func (r *room) Park()        {}

// AddrPort returns a stream's address, or zero if it has none of TCP's kind.
func AddrPort(a net.Addr) netip.AddrPort {
	if a == nil {
		return netip.AddrPort{}
	}
	ap, _ := netip.ParseAddrPort(a.String())
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}
