package cli

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/xprtrdma/xprtrdma/xprt"
	"github.com/xprtrdma/xprtrdma/xprt/gss"
	"github.com/xprtrdma/xprtrdma/xprt/gss/krb5"
)

// tlsFlags are the values of --tls and its kin.
type tlsFlags struct {
	on                      bool
	ca, clientCA, cert, key string
}

func (f *tlsFlags) declare(fs *Flags, c *Command) {
	fs.StringVar(&f.cert, "tls-cert", "", "show the certificate in this PEM `FILE`; a server then works only inside TLS")
	fs.StringVar(&f.key, "tls-key", "", "the PEM `FILE` of its key (default: that of --tls-cert)")
	if c.Role == Listens {
		fs.StringVar(&f.clientCA, "tls-client-ca", "", "demand of each client a certificate from an authority in this PEM `FILE`")
	}
	if c.Role == Connects || c.Onward {
		fs.BoolVar(&f.on, "tls", false, "connect inside TLS, on TCP or iwarp")
		fs.StringVar(&f.ca, "tls-ca", "", "do so, and trust the authorities in this PEM `FILE` in place of the system's")
	}
}

// configs returns the settings for dialling and for listening, each nil without TLS.
func (f *tlsFlags) configs(c *Command, given func(string) bool) (client, server *tls.Config, err error) {
	// An empty name is mostly a script's unset variable, which must not turn TLS off.
	for name, file := range map[string]string{"tls-ca": f.ca, "tls-client-ca": f.clientCA, "tls-cert": f.cert, "tls-key": f.key} {
		if given(name) && file == "" {
			return nil, nil, Usagef("--%s names no file", name)
		}
	}
	if f.cert == "" && f.key+f.clientCA != "" {
		return nil, nil, Usagef("--tls-key and --tls-client-ca need --tls-cert")
	}
	var own []tls.Certificate
	if f.cert != "" {
		pair, err := f.readPair()
		if err != nil {
			return nil, nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
		own = []tls.Certificate{pair}
		server = &tls.Config{Certificates: own}
	}
	if f.clientCA != "" {
		server.ClientAuth = tls.RequireAndVerifyClientCert
		if server.ClientCAs, err = readAuthorities(f.clientCA); err != nil {
			return nil, nil, fmt.Errorf("--tls-client-ca: %w", err)
		}
	}
	if f.on || f.ca != "" || c.Role == Connects && f.cert != "" {
		client = &tls.Config{Certificates: own}
	}
	if f.ca != "" {
		if client.RootCAs, err = readAuthorities(f.ca); err != nil {
			return nil, nil, fmt.Errorf("--tls-ca: %w", err)
		}
	}
	return client, server, nil
}

func (f *tlsFlags) readPair() (tls.Certificate, error) {
	cert, err := ReadText(f.cert)
	key := cert
	if err == nil && f.key != "" {
		key, err = ReadText(f.key)
	}
	if err != nil {
		return tls.Certificate{}, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil && f.key == "" {
		err = fmt.Errorf("%w; give the key with --tls-key, or put it in %s too", err, f.cert)
	}
	return pair, err
}

func readAuthorities(name string) (*x509.CertPool, error) {
	text, err := ReadText(name)
	pool := x509.NewCertPool()
	if err == nil && !pool.AppendCertsFromPEM(text) {
		err = fmt.Errorf("%s has no certificate in PEM form", name)
	}
	return pool, err
}

// ReadText reads a text file of up to 1 MiB as an editor may have saved it.
func ReadText(name string) ([]byte, error) {
	const limit = 1 << 20
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), limit+1))
	if err == nil && len(text) > limit {
		err = fmt.Errorf("%s is longer than 1 MiB", name)
	}
	return text, err
}

// ClientTLSFor returns the settings for dialling the server at addr, or nil without TLS.
// They check its certificate against the host in addr, whichever address of it is dialled.
func (e *Env) ClientTLSFor(addr string) *tls.Config {
	cfg := e.ClientTLS.Clone()
	if cfg != nil {
		cfg.ServerName, _, _ = net.SplitHostPort(addr)
	}
	return cfg
}

// Kerberos holds the values of --sec and --keytab.
type Kerberos struct {
	Service gss.Service // zero unless --sec asks for Kerberos
	Keytab  string
	given   func(string) bool
}

// DeclareKerberos adds --sec and --keytab to fs, for a client or a server.
func DeclareKerberos(fs *Flags, r role) *Kerberos {
	k := &Kerberos{given: fs.Given}
	sec := "call under Kerberos, with this `SERVICE`: krb5, krb5i or krb5p"
	keytab := "get tickets by the keys in `FILE` (default: use those of kinit)"
	if r == Listens {
		sec = "take only Kerberos calls, with at least this `SERVICE`: krb5, krb5i or krb5p"
		keytab = "take only Kerberos calls, by the keys in `FILE` (default with --sec: the system's)"
	}
	fs.Func("sec", sec, func(s string) (err error) {
		k.Service, err = gss.ParseService(strings.ToLower(s))
		return err
	})
	fs.choices["sec"] = []string{"krb5", "krb5i", "krb5p"}
	fs.StringVar(&k.Keytab, "keytab", "", keytab)
	return k
}

// Asked reports whether either flag was given.
func (k *Kerberos) Asked() bool { return k.given("sec") || k.given("keytab") }

// Acceptor returns a server's keys, or nil if neither flag was given.
func (k *Kerberos) Acceptor() (gss.Acceptor, error) {
	if !k.Asked() {
		return nil, nil
	}
	acceptor, err := krb5.NewAcceptor(k.Keytab)
	if err != nil {
		return nil, err
	}
	return acceptor, nil
}

// Initiator returns a client's credentials, which are looked for only when they are needed.
func (k *Kerberos) Initiator() gss.Initiator { return &krb5.Initiator{Keytab: k.Keytab} }

// Protect returns what makes c's calls to the NFS service at addr as the flags ask,
// by default under krb5p. Call done before closing c.
func (k *Kerberos) Protect(c *xprt.Client, addr string) (calls xprt.RoundTripper, done func()) {
	if !k.Asked() {
		return c, func() {}
	}
	host, _, _ := net.SplitHostPort(addr)
	protected := gss.NewClient(c, gss.Config{Initiator: k.Initiator(), Target: "nfs@" + host, Service: cmp.Or(k.Service, gss.Privacy)})
	return protected, func() { _ = protected.Close() } // The server forgets a context by itself too.
}
