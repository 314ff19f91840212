package tcp

import (
	"crypto/tls"
	"net"

	"github.com/xprtrdma/xprtrdma/internal/reserved"
	"github.com/xprtrdma/xprtrdma/internal/sock"
)

// A Socket is both halves of a stream: a [Source] and a [Writer].
type Socket struct {
	sock.Socket
	room room
}

// NewSocket returns the socket of conn.
func NewSocket(conn net.Conn) *Socket { return &Socket{Socket: sock.New(known(conn), false)} }

// known returns conn if it is of a kind on whose descriptor system calls may be made. Any other
// may wrap such a one and change its bytes, so it is returned with its descriptor hidden.
func known(conn net.Conn) net.Conn {
	switch conn.(type) {
	case *net.TCPConn, *net.UnixConn, *reserved.Conn, *tls.Conn:
		return conn
	}
	return opaque{conn}
}

type opaque struct{ net.Conn }

// NetConn returns the connection underneath, as that of a tls.Conn does.
func (o opaque) NetConn() net.Conn { return o.Conn }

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
