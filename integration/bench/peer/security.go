//go:build !old

package main

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha1"
	"crypto/tls"
	"crypto/x509"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/xprtrdma/xprtrdma/internal/loadgen/load"
	"github.com/xprtrdma/xprtrdma/internal/loadgen/testprog"
	"github.com/xprtrdma/xprtrdma/internal/testkit/krb5test"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
)

func init() {
	programs["kerberos"] = program{serveKerberos, prepareKerberos}
	programs["tls"] = program{serveTLS, prepareTLS}
	programs["ciphers"] = program{prepare: prepareCiphers}
}

// aes256SHA1 is aes256-cts-hmac-sha1-96, the enctype that MIT prefers.
const aes256SHA1 = 18

// notATest lets package krb5test make its files in -dir.
type notATest struct{}

func (notATest) Helper()                  {}
func (notATest) TempDir() string          { return *dir }
func (notATest) Fatal(args ...any)        { log.Fatal(args...) }
func (notATest) Setenv(key, value string) { _ = os.Setenv(key, value) } // The key is valid.

// serveKerberos leaves a ticket for its client in -dir, so there is no KDC.
func serveKerberos(ctx context.Context) (string, error) {
	realm := krb5test.New(notATest{}, "bench/server", aes256SHA1)
	if err := os.Rename(realm.Login(notATest{}, "client", time.Hour), filepath.Join(*dir, "cache")); err != nil {
		return "", err
	}
	acceptor, err := krb5.NewAcceptor(realm.Keytab)
	if err != nil {
		return "", err
	}
	return serveHandler(ctx, &gss.Server{Acceptor: acceptor, Handler: new(testprog.Handler)})
}

func prepareKerberos(ctx context.Context, addr string, cfg *load.Config) (load.Client, error) {
	s, err := gss.ParseService(*service)
	if err != nil {
		return nil, err
	}
	conn, err := prepareTest(ctx, addr, cfg)
	if err != nil {
		return nil, err
	}
	initiator := &krb5.Initiator{Cache: filepath.Join(*dir, "cache"), ConfigFile: filepath.Join(*dir, "krb5.conf")}
	return gss.NewClient(conn, gss.Config{Initiator: initiator, Target: "bench/server@" + krb5test.Name, Service: s}), nil
}

// serveTLS leaves its certificate in -dir.
func serveTLS(ctx context.Context) (string, error) {
	public, private, _ := ed25519.GenerateKey(nil) // It fails only with a reader.
	template := &x509.Certificate{DNSNames: []string{"server"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return "", err
	}
	if err := os.WriteFile(filepath.Join(*dir, "certificate"), der, 0o600); err != nil {
		return "", err
	}
	providerConfig.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
	return serveTest(ctx)
}

func prepareTLS(ctx context.Context, addr string, cfg *load.Config) (load.Client, error) {
	der, err := os.ReadFile(filepath.Join(*dir, "certificate"))
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	providerConfig.TLS = &tls.Config{RootCAs: x509.NewCertPool(), ServerName: "server"}
	providerConfig.TLS.RootCAs.AddCert(certificate)
	return prepareTest(ctx, addr, cfg)
}

// prepareCiphers makes an operation of both ends' cryptography for one payload, with
// the standard library and nothing else.
func prepareCiphers(_ context.Context, _ string, cfg *load.Config) (load.Client, error) {
	key := make([]byte, 32)
	block, err := aes.NewCipher(key)
	cfg.NewOperation = func() load.Operation {
		data, mac, iv := make([]byte, *size), hmac.New(sha1.New, key), key[:aes.BlockSize]
		ends := []cipher.BlockMode{cipher.NewCBCEncrypter(block, iv), cipher.NewCBCDecrypter(block, iv)}
		return func(context.Context) error {
			for _, end := range ends {
				mac.Reset()
				mac.Write(data)
				mac.Sum(nil)
				if *service == "krb5p" {
					end.CryptBlocks(data, data)
				}
			}
			return nil
		}
	}
	return nil, err
}
