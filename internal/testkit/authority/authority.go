// Package authority issues TLS certificates for tests.
package authority

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"strings"
	"testing"
	"time"
)

// An Authority is a new certificate authority, which nothing else trusts.
type Authority struct {
	// Pool holds its own certificate, for RootCAs and ClientCAs.
	Pool *x509.CertPool

	// Expiry is when the certificates that it issues from now on will end.
	Expiry time.Time

	tb  testing.TB
	own tls.Certificate
}

// New returns an authority whose certificates last a day.
func New(tb testing.TB) *Authority {
	a := &Authority{Pool: x509.NewCertPool(), Expiry: time.Now().Add(24 * time.Hour), tb: tb}
	a.own = a.sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: "test authority " + rand.Text()}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	a.Pool.AddCert(a.own.Leaf)
	return a
}

// Issue returns a certificate for a server or a client with those names or IP addresses.
func (a *Authority) Issue(names ...string) []tls.Certificate {
	c := &x509.Certificate{Subject: pkix.Name{CommonName: strings.Join(names, " ")}}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			c.IPAddresses = append(c.IPAddresses, ip)
		} else {
			c.DNSNames = append(c.DNSNames, name)
		}
	}
	return []tls.Certificate{a.sign(c)}
}

func (a *Authority) sign(template *x509.Certificate) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		a.tb.Fatal(err)
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-48*time.Hour), a.Expiry
	issuer := a.own
	if issuer.Leaf == nil {
		issuer = tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	if err != nil {
		a.tb.Fatal(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		a.tb.Fatal(err)
	}
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}
