package krb5

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/oiweiwei/gokrb5.fork/v9/client"
	"github.com/oiweiwei/gokrb5.fork/v9/config"
	"github.com/oiweiwei/gokrb5.fork/v9/iana/errorcode"
	"github.com/oiweiwei/gokrb5.fork/v9/iana/nametype"
	"github.com/oiweiwei/gokrb5.fork/v9/messages"
	"github.com/oiweiwei/gokrb5.fork/v9/types"
)

// A kdc asks for one client's tickets, for the time of one context.Context. The Kerberos
// library makes and checks the messages. Its errors are only text, and it takes no
// context, so its connections pass through here.
type kdc struct {
	ctx     context.Context
	owner   principal
	library *client.Client

	// What the latest exchange came to.
	refusal *messages.KRBError
	failure error
}

var errNoSuchServer = explain(errorcode.KDC_ERR_S_PRINCIPAL_UNKNOWN)

// newKDC needs keys only for login. Call close afterwards.
func newKDC(ctx context.Context, p profile, owner principal, keys []types.EncryptionKey) *kdc {
	cfg := config.New()
	defaults := &cfg.LibDefaults
	defaults.UDPPreferenceLimit = 1 // TCP only, which every KDC must have (RFC 4120, section 7.2.2)
	defaults.DNSLookupKDC = p.allows("dns_lookup_kdc")
	defaults.Clockskew = p.clockSkew()
	defaults.DefaultTGSEnctypeIDs = p.permitted()
	defaults.DefaultTktEnctypeIDs = slices.DeleteFunc(p.permitted(), func(id int32) bool {
		return !slices.ContainsFunc(keys, func(key types.EncryptionKey) bool { return key.KeyType == id })
	})
	for key, values := range p {
		if path := strings.Split(key, "\n"); len(path) == 3 && path[0] == "realms" && path[2] == "kdc" {
			realm := config.Realm{Realm: path[1]}
			for _, value := range values {
				realm.KDC = append(realm.KDC, kdcAddress(value))
			}
			cfg.Realms = append(cfg.Realms, realm)
		}
	}
	k := &kdc{ctx: ctx, owner: owner}
	k.library = client.NewWithPassword(strings.Join(owner.parts, "/"), owner.realm, "", cfg, client.Dialer(k), client.DisablePAFXFAST(true))
	k.library.Credentials.SetCName(owner.name())
	k.library.Credentials.WithEncryptionKey(keys...)
	return k
}

// kdcAddress gives an address from krb5.conf its port.
func kdcAddress(value string) string {
	address := strings.TrimPrefix(firstWord(value), "tcp/")
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), "88")
}

// close ends the goroutines that the library starts when it follows a referral.
func (k *kdc) close() { k.library.Destroy() }

func tgsOf(realm, issuer string) principal { return principal{[]string{"krbtgt", realm}, issuer} }

// login gets a ticket-granting ticket with the client's keys.
func (k *kdc) login() (*ticket, error) {
	realm := k.owner.realm
	return k.exchange(realm, k.owner, func() (messages.KDCRepFields, error) {
		request, err := messages.NewASReqForTGT(realm, k.library.Config, k.owner.name())
		if err != nil {
			return messages.KDCRepFields{}, err
		}
		reply, err := k.library.ASExchange(realm, request, 0)
		if err != nil && k.refusal == nil && k.failure == nil {
			k.failure = fmt.Errorf("its reply cannot be trusted: %s, or there is clock skew", staleKeytab)
		}
		return reply.KDCRepFields, err
	})
}

// serviceTicket gets a ticket for a server. If that names no realm, the client's KDC is
// asked, and may refer it to another (RFC 6806).
func (k *kdc) serviceTicket(tgt *ticket, server principal) (_ *ticket, err error) {
	home := k.owner.realm
	k.library.Config.LibDefaults.Canonicalize = true
	switch server.realm {
	case "":
		server.realm = home
	case home:
	default:
		if tgt, err = k.ask(tgt, tgsOf(server.realm, home)); err != nil {
			return nil, err
		}
	}
	return k.ask(tgt, server)
}

func (k *kdc) ask(tgt *ticket, server principal) (*ticket, error) {
	name := server.name()
	name.NameType = nametype.KRB_NT_SRV_HST // KDCs refer only such names.
	return k.exchange(server.realm, server, func() (messages.KDCRepFields, error) {
		_, reply, err := k.library.TGSREQGenerateAndExchange(name, server.realm, tgt.message, tgt.key, false)
		return reply.KDCRepFields, err
	})
}

// exchange runs one of the library's exchanges about a principal, and explains its failure.
func (k *kdc) exchange(realm string, about principal, run func() (messages.KDCRepFields, error)) (*ticket, error) {
	k.refusal = nil
	k.failure = errors.New("no KDC is known; name one under [realms] in krb5.conf")
	var reply messages.KDCRepFields
	ok := guarded(func() (err error) {
		reply, err = run()
		return err
	})
	var err error
	switch part := reply.DecryptedEncPart; {
	case ok:
		if _, err = enctypeOf(part.Key); err == nil {
			return &ticket{client: k.owner, server: about, key: part.Key, end: part.EndTime, message: reply.Ticket}, nil
		}
	case k.failure != nil:
		err = k.failure
	case k.refusal == nil:
		err = errors.New("its reply is malformed or cannot be trusted; there may be clock skew")
	case k.refusal.ErrorCode == errorcode.KDC_ERR_S_PRINCIPAL_UNKNOWN:
		err = errNoSuchServer
	default:
		err = explain(k.refusal.ErrorCode)
	}
	return nil, fmt.Errorf("asking the KDC of %s about %v: %w", printable(realm), about, err)
}

// Dial is the library's dialer.
func (k *kdc) Dial(network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: 5 * time.Second}
	conn, err := dialer.DialContext(k.ctx, network, address)
	k.refusal, k.failure = nil, err
	if err != nil {
		return nil, err
	}
	return &kdcConn{Conn: conn, kdc: k}, nil
}

// A kdcConn reads a KDC's reply whole, and within a limit, before the library sees it.
type kdcConn struct {
	net.Conn
	kdc   *kdc
	reply *bytes.Reader
}

func (c *kdcConn) Read(p []byte) (int, error) {
	if c.reply == nil {
		stop := context.AfterFunc(c.kdc.ctx, func() { _ = c.Close() })
		reply, err := c.readReply()
		stop()
		if c.kdc.failure = err; err != nil {
			return 0, err
		}
		if refusal := new(messages.KRBError); refusal.Unmarshal(reply[4:]) == nil {
			c.kdc.refusal = refusal
		}
		c.reply = bytes.NewReader(reply)
	}
	return c.reply.Read(p)
}

// readReply returns a reply with the length before it.
func (c *kdcConn) readReply() ([]byte, error) {
	const limit = 1 << 20
	reply := make([]byte, 4)
	if _, err := io.ReadFull(c.Conn, reply); err != nil {
		return nil, fmt.Errorf("%v did not answer: %w", c.RemoteAddr(), err)
	}
	size := binary.BigEndian.Uint32(reply)
	if size > limit {
		return nil, fmt.Errorf("%v is no KDC; check its address in krb5.conf", c.RemoteAddr())
	}
	reply = append(reply, make([]byte, size)...)
	_, err := io.ReadFull(c.Conn, reply[4:])
	return reply, err
}
