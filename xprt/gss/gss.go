// Package gss is RPCSEC_GSS (RFC 2203), which authenticates the calls of any ONC RPC
// program and can sign or encrypt them, on RDMA and on TCP.
//
// A [Client] wraps an [xprt.RoundTripper] and is one. A [Server] wraps an
// [xprt.Handler] and is one, and its handler asks [CallerOf] who is calling. Keys
// and tokens come from a mechanism, of which package krb5 is the only one. It is
// kept behind the interfaces here, so that a program links a Kerberos library only
// if it imports that package.
package gss

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// A Service says how much of a call and its reply is protected. Each has all that
// the one before it has. None of them covers RDMA's chunk lists.
type Service uint32

// The services, with their numbers on the wire.
const (
	// None, or krb5, proves who sent a call's header and who answered it. Arguments
	// and results can be read and changed on the way. Only this service places
	// payloads directly (RFC 8166, section 8.2.2.3).
	None Service = 1

	// Integrity, or krb5i, also signs the arguments and the results.
	Integrity Service = 2

	// Privacy, or krb5p, also encrypts them.
	Privacy Service = 3
)

var serviceNames = [...]string{None: "krb5", Integrity: "krb5i", Privacy: "krb5p"}

func (s Service) valid() bool { return s >= None && s <= Privacy }

// ParseService returns the service that a mount option such as sec=krb5p names.
func ParseService(name string) (Service, error) {
	for s := None; s <= Privacy; s++ {
		if name == serviceNames[s] {
			return s, nil
		}
	}
	return 0, fmt.Errorf("%q is not krb5, krb5i or krb5p", name)
}

// String returns the name that [ParseService] takes.
func (s Service) String() string {
	if !s.valid() {
		return fmt.Sprintf("Service(%d)", uint32(s))
	}
	return serviceNames[s]
}

// Flavor returns the number by which MOUNT lists Kerberos with this service (RFC
// 2623, section 2.2.3).
func (s Service) Flavor() uint32 { return 390002 + uint32(s) }

// ErrAuth is matched by the error of a call for which there is no security context,
// because the client has no usable credentials or the server refuses them. The
// error's text names the cause.
var ErrAuth = errors.New("authentication failed")

// A Caller is the proven sender of a call.
type Caller struct {
	// Principal is the caller's whole name, such as alice@EXAMPLE.COM or
	// nfs/host.example.com@EXAMPLE.COM.
	Principal string

	// Local is the name of a user of the server's own realm, such as alice. It is
	// empty for a service, and for a user of another realm.
	Local string

	// Service is the protection that the call came with.
	Service Service
}

// An Initiator is the client's side of a mechanism. It is safe for concurrent use.
type Initiator interface {
	// Initiate returns the token that asks target for a context, and the function
	// that makes the context from the server's answer. That function fails unless
	// the server has proved itself, and explains a refusal.
	Initiate(ctx context.Context, target string) (token []byte, finish func(Answer) (Context, error), err error)
}

// An Acceptor is the server's side of a mechanism. It is safe for concurrent use.
type Acceptor interface {
	// Accept checks an initiator's token, and leaves the Caller's Service zero. The
	// Answer goes to the client even after an error, which only goes to the log.
	Accept(token []byte) (Answer, Context, Caller, error)
}

// An Answer is what an acceptor says to a token. A context takes one such exchange.
type Answer struct {
	// Major is GSS-API's status (RFC 2744, section 3.9.1), which is zero for success.
	// Minor is the mechanism's.
	Major, Minor uint32

	Token []byte
}

// A Context has the keys that one client and one server share. Its methods are
// those of RFC 2743, section 2.3, and are safe for concurrent use.
type Context interface {
	// Expiry returns when the context ends.
	Expiry() time.Time

	// Sizes returns the length of a MIC, and how many bytes Wrap needs before and
	// after a message. They never change.
	Sizes() (mic, header, trailer int)

	// AppendMIC appends to b the signature of the message that msg and more make up.
	AppendMIC(b, msg []byte, more ...[]byte) []byte

	// VerifyMIC checks that mic is the peer's signature of msg.
	VerifyMIC(mic, msg []byte) error

	// Wrap encrypts in place. The token has the message between the room for its
	// header and the room for its trailer.
	Wrap(token []byte)

	// Unwrap checks and decrypts the peer's token in place, and returns the length
	// of the message, which then follows the header.
	Unwrap(token []byte) (n int, err error)
}
