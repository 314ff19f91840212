package tcpinfo

import (
	"crypto/tls"
	"net"
	"testing"
)

func TestRead(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	conn, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []net.Conn{conn, tls.Client(conn, nil)} {
		if got, ok := Read(c); !ok || got.RTT <= 0 {
			t.Errorf("%T: got %+v, %v", c, got, ok)
		}
	}
	conn.Close()
	pipe, _ := net.Pipe()
	for _, c := range []net.Conn{conn, pipe} {
		if got, ok := Read(c); ok {
			t.Errorf("%T: got %+v", c, got)
		}
	}
}
