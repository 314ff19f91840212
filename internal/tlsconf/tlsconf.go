// Package tlsconf has what RPC with TLS and iWARP inside TLS share: the settings that
// they insist on, and the cures for their errors.
package tlsconf

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
)

// Own returns a copy of the user's settings with those that are not theirs to choose:
// TLS 1.3, the protocol's name (RFC 7301), and records of full size.
func Own(user *tls.Config, alpn string) *tls.Config {
	c := user.Clone()
	c.MinVersion, c.NextProtos = tls.VersionTLS13, []string{alpn}
	c.DynamicRecordSizingDisabled = true
	if get := c.GetConfigForClient; get != nil {
		c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			other, err := get(hello)
			if other == nil {
				return nil, err
			}
			return Own(other, alpn), err
		}
	}
	return c
}

// HasCertificate reports whether a server with c has a way to find a certificate.
func HasCertificate(c *tls.Config) bool {
	return len(c.Certificates) > 0 || c.GetCertificate != nil || c.GetConfigForClient != nil
}

// Explain adds the cure to an error from a TLS handshake, or from the first read
// after one, which is when a client learns that its certificate was refused. It returns
// an error for which it knows no cure as it is.
func Explain(err error) error {
	op, _ := errors.AsType[*net.OpError](err)
	invalid, isInvalid := errors.AsType[x509.CertificateInvalidError](err)
	misnamed, isMisnamed := errors.AsType[x509.HostnameError](err)
	cure := ""
	switch {
	case errors.As(err, new(x509.UnknownAuthorityError)):
		cure = "add the certificate of the peer's authority to those that are trusted here"
	case isMisnamed && len(misnamed.Certificate.DNSNames)+len(misnamed.Certificate.IPAddresses) == 0:
		cure = "issue the certificate again, with a subjectAltName"
	case isMisnamed:
		cure = "dial a name that the certificate has, or give that as the server's name"
	case isInvalid && invalid.Reason == x509.Expired:
		cure = "renew the certificate, or set the clock"
	case errors.As(err, new(tls.RecordHeaderError)):
		cure = "the peer does not speak TLS on that port"
	case op != nil && op.Op == "remote error":
		cure = "check that each end has a certificate that the other trusts, and that the port is the right one"
	default:
		return err
	}
	return fmt.Errorf("%w; %s", err, cure)
}
