package tcp

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"

	"github.com/xprtrdma/xprtrdma/internal/record"
	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/internal/sock"
	"github.com/xprtrdma/xprtrdma/internal/tlsconf"
)

// RPC with TLS (RFC 9289) starts with a probe in plain text: a NULL call with the flavor
// AUTH_TLS. A server that has TLS accepts it with the verifier startTLS, and the handshake
// follows. Neither end reads past those two records, so no plain text can pass for TLS's.
const (
	// alpn is offered and accepted, but not demanded: Linux's tlshd sends none.
	alpn     = "sunrpc"
	startTLS = "STARTTLS"
)

// ErrNoTLS says that a server has declined the probe.
var ErrNoTLS = errors.New("the server does not offer RPC with TLS (RFC 9289), or something on the way has removed the offer; " +
	"nothing was sent in plain text but the request for it")

// ClientTLS returns the settings for a client of addr, from the user's.
func ClientTLS(user *tls.Config, addr string) *tls.Config {
	cfg := tlsconf.Own(user, alpn)
	if cfg.ServerName == "" {
		cfg.ServerName, _, _ = net.SplitHostPort(addr) // If there is no host, the handshake says so.
	}
	name, verify := cfg.ServerName, cfg.VerifyConnection
	cfg.VerifyConnection = func(state tls.ConnectionState) error {
		if len(state.VerifiedChains) > 0 && onlyByWildcard(name, state.PeerCertificates[0].DNSNames) {
			return fmt.Errorf("the server's certificate covers %q only by a wildcard, which RFC 9289 forbids; issue one with that name", name)
		}
		if verify != nil {
			return verify(state)
		}
		return nil
	}
	return cfg
}

// onlyByWildcard reports whether a name that a certificate covers is not among its names
// (RFC 9289, section 5.2.1).
func onlyByWildcard(name string, names []string) bool {
	name, _, _ = strings.Cut(strings.TrimSuffix(name, "."), "%")
	if net.ParseIP(name) != nil {
		return false
	}
	return !slices.ContainsFunc(names, func(have string) bool { return strings.EqualFold(have, name) })
}

// StartTLS asks the server at the other end of conn for TLS, by the NULL procedure of that
// program, and makes the handshake. cfg is from ClientTLS. It closes conn if it fails.
func StartTLS(ctx context.Context, conn net.Conn, cfg *tls.Config, program, version uint32) (*tls.Conn, error) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	secure := tls.Client(sock.ForTLS(known(conn)), cfg)
	err := probe(conn, program, version)
	if err == nil {
		err = tlsconf.Explain(secure.Handshake())
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = conn.Close() // err is what matters
		return nil, fmt.Errorf("starting TLS: %w", err)
	}
	return secure, nil
}

func probe(conn net.Conn, program, version uint32) error {
	call := rpcmsg.Call{XID: rand.Uint32(), Method: rpcmsg.Method{Program: program, Version: version}, Cred: rpcmsg.Auth{Flavor: rpcmsg.AuthTLS}}
	if err := writeRecord(conn, call.Append(nil)); err != nil {
		return err
	}
	var mark [record.MarkLen]byte
	if _, err := io.ReadFull(conn, mark[:]); err != nil {
		return fmt.Errorf("%w: %w", ErrNoTLS, err)
	}
	size := int(binary.BigEndian.Uint32(mark[:]) & record.MaxFragment)
	if size > rpcmsg.MaxReplyHeader || mark != record.Mark(size) {
		return ErrNoTLS
	}
	msg := make([]byte, size)
	if _, err := io.ReadFull(conn, msg); err != nil {
		return fmt.Errorf("%w: %w", ErrNoTLS, err)
	}
	var reply rpcmsg.Reply
	switch _, err := reply.Parse(msg); {
	case err != nil, reply.XID != call.XID, reply.Denied:
		return ErrNoTLS
	case reply.Verf.Flavor != rpcmsg.AuthNone, string(reply.Verf.Body) != startTLS:
		return ErrNoTLS
	}
	return nil
}

// writeRecord calls conn's own Write, which a write of several buffers passes by if conn embeds a socket.
func writeRecord(conn net.Conn, msg []byte) error {
	mark := record.Mark(len(msg))
	_, err := conn.Write(append(mark[:], msg...))
	return err
}

// ServerTLS returns the settings for a server, from the user's.
func ServerTLS(user *tls.Config) (*tls.Config, error) {
	if !tlsconf.HasCertificate(user) {
		return nil, errors.New("TLS needs a certificate and its key")
	}
	cfg := tlsconf.Own(user, alpn)
	cfg.SessionTicketsDisabled = true // Linux's client takes no records but data and alerts.
	if cfg.ClientAuth == tls.NoClientCert {
		cfg.ClientAuth = tls.RequestClientCert // RFC 9289, section 4.2
	}
	return cfg, nil
}

// AcceptTLS waits for a client's first record. If that is the probe, it answers, and returns
// the TLS connection once the handshake is over. Otherwise it returns the bytes that it has
// read, with which the plain text starts. began is called when the first have come.
func AcceptTLS(conn net.Conn, cfg *tls.Config, began func()) (secure *tls.Conn, read []byte, err error) {
	read = make([]byte, record.MarkLen+rpcmsg.MinCallLen)
	n, err := conn.Read(read[:record.MarkLen])
	if err != nil {
		return nil, nil, err
	}
	began()
	if _, err := io.ReadFull(conn, read[n:record.MarkLen]); err != nil {
		return nil, nil, err
	}
	if mark := record.Mark(rpcmsg.MinCallLen); !bytes.HasPrefix(read, mark[:]) {
		return nil, read[:record.MarkLen], nil
	}
	if _, err := io.ReadFull(conn, read[record.MarkLen:]); err != nil {
		return nil, nil, err
	}
	var call rpcmsg.Call
	if _, err := call.Parse(read[record.MarkLen:]); err != nil || call.Cred.Flavor != rpcmsg.AuthTLS || call.Procedure != 0 {
		return nil, read, nil
	}
	reply := rpcmsg.Reply{XID: call.XID, Verf: rpcmsg.Auth{Body: []byte(startTLS)}}
	if err := writeRecord(conn, reply.Append(nil)); err != nil {
		return nil, nil, err
	}
	secure = tls.Server(sock.ForTLS(known(conn)), cfg)
	if err := secure.Handshake(); err != nil {
		return nil, nil, fmt.Errorf("the TLS handshake: %w", tlsconf.Explain(err))
	}
	return secure, nil, nil
}

// StateOf returns the session of a connection inside TLS, and otherwise nil.
func StateOf(conn net.Conn) *tls.ConnectionState {
	if secure, ok := conn.(*tls.Conn); ok {
		if state := secure.ConnectionState(); state.HandshakeComplete {
			return &state
		}
	}
	return nil
}
