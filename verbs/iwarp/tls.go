package iwarp

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/verbs"
)

// RFC 5042, section 5.4.2, objects to iWARP inside TLS only because a card places
// segments out of order. A stream in software does not.
const (
	// alpn is the protocol's name in TLS (RFC 7301). Both ends insist on it, so that
	// neither can be led to talk to another service that has the same certificate.
	alpn = "xprtrdma-iwarp"

	// needsTLS is the private data of the MPA reply that rejects a request in the clear.
	needsTLS = "xprtrdma: TLS only"
)

var (
	errNeedsTLS = fmt.Errorf("%w, which takes iWARP only inside TLS; turn TLS on here too", verbs.ErrRejected)
	errALPN     = errors.New("the peer speaks TLS, but not iWARP inside it; check the port")

	errNoCertificate = errors.New("a listener with TLS needs a certificate and its key")
)

func handshakeTLS(c *tls.Conn) error {
	if err := c.Handshake(); err != nil {
		return err
	}
	if c.ConnectionState().NegotiatedProtocol != alpn {
		return errALPN
	}
	return nil
}

// dialTLS makes the client's handshake on conn.
func dialTLS(conn net.Conn, cfg *tls.Config, serverName string) (net.Conn, error) {
	if cfg.ServerName == "" {
		cfg = cfg.Clone()
		cfg.ServerName = serverName
	}
	c := tls.Client(sock.ForTLS(conn), cfg)
	return c, handshakeTLS(c)
}

// acceptTLS makes the server's handshake on conn. A peer that starts with MPA is told why it fails.
func acceptTLS(conn net.Conn, cfg *tls.Config) (net.Conn, error) {
	c := tls.Server(sock.ForTLS(conn), cfg)
	err := handshakeTLS(c)
	if plain, ok := errors.AsType[tls.RecordHeaderError](err); ok && strings.HasPrefix(requestKey, string(plain.RecordHeader[:])) {
		reply := mpaFrame{revision: 2, rejected: true, private: []byte(needsTLS)}
		_, _ = conn.Write(reply.append(nil, replyKey)) // the first bytes on a socket always fit
		err = errors.New("it does not use TLS, and this listener takes nothing else")
	}
	return c, err
}

// tlsState returns the session that stream is, or nil.
func tlsState(stream net.Conn) *tls.ConnectionState {
	if c, ok := stream.(*tls.Conn); ok {
		return new(c.ConnectionState())
	}
	return nil
}
