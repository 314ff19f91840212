package iwarp

import (
	"crypto/tls"
	"crypto/x509"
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

// ownTLS returns a copy of the user's settings with those that are not theirs to choose.
func ownTLS(user *tls.Config) *tls.Config {
	c := user.Clone()
	c.MinVersion, c.NextProtos = tls.VersionTLS13, []string{alpn}
	c.DynamicRecordSizingDisabled = true
	if get := c.GetConfigForClient; get != nil {
		c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			other, err := get(hello)
			if other == nil {
				return nil, err
			}
			return ownTLS(other), err
		}
	}
	return c
}

func hasCertificate(c *tls.Config) bool {
	return len(c.Certificates) > 0 || c.GetCertificate != nil || c.GetConfigForClient != nil
}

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

// explainTLS adds the cure to an error from a TLS handshake, or from the first read
// after one, which is when a client learns that its certificate was refused.
func explainTLS(err error) error {
	op, _ := errors.AsType[*net.OpError](err)
	invalid, isInvalid := errors.AsType[x509.CertificateInvalidError](err)
	cure := ""
	switch {
	case errors.As(err, new(x509.UnknownAuthorityError)):
		cure = "add the certificate of the peer's authority to those that are trusted here"
	case errors.As(err, new(x509.HostnameError)):
		cure = "dial a name that the certificate has, or give that as the server's name"
	case isInvalid && invalid.Reason == x509.Expired:
		cure = "renew the certificate, or set the clock"
	case errors.As(err, new(tls.RecordHeaderError)):
		cure = "the peer does not speak TLS on that port"
	case op != nil && op.Op == "remote error":
		return fmt.Errorf("%w: %w; check that it serves iWARP inside TLS, and that each end has a certificate that the other trusts",
			verbs.ErrRejected, op.Err)
	default:
		return bare(err)
	}
	return fmt.Errorf("%w; %s", err, cure)
}
