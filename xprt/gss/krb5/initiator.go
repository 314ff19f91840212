package krb5

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/oiweiwei/gokrb5.fork/v9/iana/flags"
	"github.com/oiweiwei/gokrb5.fork/v9/messages"
	"github.com/oiweiwei/gokrb5.fork/v9/types"

	"github.com/xprtrdma/xprtrdma/xprt/gss"
)

// An Initiator is a client's credentials. Its zero value uses the tickets that kinit has
// got for this user. It is safe for concurrent use, and its fields must not change once
// it is in use.
//
// It keeps to the principal that it first found, so a later kinit as another user makes
// it fail rather than act as that user.
type Initiator struct {
	// Keytab, if set, is the file of keys with which the Initiator gets tickets by
	// itself, for as long as it runs.
	Keytab string

	// Cache names the ticket cache to use without a Keytab, of the kind FILE or DIR.
	// Something else, such as krenew or sssd, must keep its ticket fresh. The default
	// is KRB5CCNAME, then default_ccache_name, then /tmp/krb5cc_UID.
	Cache string

	// Principal is the client's name. The default is the cache's, or in a keytab the
	// first machine account of Active Directory (NAME$), or else the first of all.
	Principal string

	// ConfigFile is the krb5.conf. The default is KRB5_CONFIG, then /etc/krb5.conf.
	ConfigFile string

	mu      sync.Mutex
	client  string                 // the principal that it keeps to
	tickets map[string]*keptTicket // by target
}

// A keptTicket saves asking the KDC for each context, and outlasts a KDC that is down.
type keptTicket struct {
	*ticket
	stale time.Time // from when a longer one is asked for
}

var _ gss.Initiator = (*Initiator)(nil)

// Initiate implements [gss.Initiator]. The target is a service and a host, as in
// nfs@filer.example.com, or a principal, as in nfs/filer.example.com@EXAMPLE.COM.
//
// If the KDC does not know the host by that name, the name that DNS has for it is tried,
// unless krb5.conf turns off dns_canonicalize_hostname, or rdns for an address.
func (i *Initiator) Initiate(ctx context.Context, target string) ([]byte, func(gss.Answer) (gss.Context, error), error) {
	t, err := i.ticketFor(ctx, target)
	if err != nil {
		return nil, nil, fmt.Errorf("krb5: %w", err)
	}
	token, authenticator, err := request(t)
	if err != nil {
		return nil, nil, fmt.Errorf("krb5: %w", err)
	}
	return token, func(answer gss.Answer) (gss.Context, error) {
		c, err := finish(t, authenticator, answer)
		if err != nil {
			i.mu.Lock()
			defer i.mu.Unlock()
			delete(i.tickets, target) // The ticket may be at fault.
			return nil, fmt.Errorf("krb5: %v to %v: %w", t.client, t.server, err)
		}
		return c, nil
	}, nil
}

// credentials are what a client has in its files: keys, or else a cache.
type credentials struct {
	client principal
	keys   []types.EncryptionKey
	cache  *cache
}

func (i *Initiator) load(p profile) (c credentials, err error) {
	i.mu.Lock()
	want := cmp.Or(i.client, i.Principal)
	i.mu.Unlock()
	if i.Keytab != "" {
		return credentialsIn(i.Keytab, want)
	}
	name := cmp.Or(i.Cache, os.Getenv("KRB5CCNAME"), expand(cmp.Or(p.setting("default_ccache_name"), "/tmp/krb5cc_%{uid}")))
	if c.cache, err = loadCache(name); err != nil {
		return c, err
	}
	if c.client = c.cache.client; want != "" && !c.client.matches(parsePrincipal(want)) {
		return c, fmt.Errorf("%s has the tickets of %v; run kinit %s", c.cache.path, c.client, printable(want))
	}
	return c, nil
}

// credentialsIn returns the newest keys of a keytab's principal.
func credentialsIn(keytab, want string) (c credentials, err error) {
	keys, err := loadKeytab(keytab, want)
	if err != nil {
		return c, err
	}
	machine := slices.IndexFunc(keys, func(k longTermKey) bool { return strings.HasSuffix(k.owner.parts[0], "$") })
	c.client = keys[max(machine, 0)].owner
	keys = slices.DeleteFunc(keys, func(k longTermKey) bool { return !k.owner.matches(c.client) })
	newest := slices.MaxFunc(keys, func(a, b longTermKey) int { return cmp.Compare(a.version, b.version) })
	for _, k := range keys {
		if k.version == newest.version {
			c.keys = append(c.keys, k.key)
		}
	}
	return c, nil
}

func (i *Initiator) ticketFor(ctx context.Context, target string) (*ticket, error) {
	p, err := loadProfile(i.ConfigFile)
	if err != nil {
		return nil, err
	}
	c, err := i.load(p)
	if err != nil {
		return nil, err
	}
	i.mu.Lock()
	i.client = strings.Join(c.client.parts, "/") + "@" + c.client.realm
	kept := i.tickets[target]
	i.mu.Unlock()
	if kept != nil && time.Now().Before(kept.stale) {
		return kept.ticket, nil
	}

	t, err := c.fetch(ctx, p, target)
	now := time.Now()
	if err == nil {
		i.mu.Lock()
		defer i.mu.Unlock()
		if i.tickets == nil {
			i.tickets = map[string]*keptTicket{}
		}
		i.tickets[target] = &keptTicket{t, now.Add(t.end.Sub(now) / 2)}
		return t, nil
	}
	// Only now is a ticket from the cache taken: it may be for a key that the server has changed.
	if kept != nil && now.Before(kept.end) {
		return kept.ticket, nil
	}
	if c.cache != nil {
		if t := c.cache.find(principal{parts: serverOf(p, target).parts}); t != nil && now.Before(t.end) {
			return t, nil
		}
	}
	return nil, err
}

// fetch gets a ticket for the target from the KDC.
func (c credentials) fetch(ctx context.Context, p profile, target string) (*ticket, error) {
	k := newKDC(ctx, p, c.client, c.keys)
	defer k.close()
	tgt, err := c.grantingTicket(k)
	if err != nil {
		return nil, err
	}
	t, err := k.serviceTicket(tgt, serverOf(p, target))
	if errors.Is(err, errNoSuchServer) && !strings.Contains(target, "/") {
		service, host, _ := strings.Cut(target, "@")
		if name := canonicalName(ctx, p, host); name != "" && hostName(name) != hostName(host) {
			return k.serviceTicket(tgt, serverOf(p, service+"@"+name))
		}
	}
	return t, err
}

func (c credentials) grantingTicket(k *kdc) (*ticket, error) {
	if c.cache == nil {
		return k.login()
	}
	tgt := c.cache.find(tgsOf(c.client.realm, c.client.realm))
	for _, t := range c.cache.tickets {
		if tgt == nil && !time.Now().Before(t.end) {
			tgt = t // It only serves to say that the tickets have expired.
		}
	}
	switch {
	case tgt == nil:
		return nil, fmt.Errorf("%s has no ticket with which to get one for the server; run kinit", c.cache.path)
	case !time.Now().Before(tgt.end):
		return nil, fmt.Errorf("the ticket of %v in %s expired at %s; run kinit", c.client, c.cache.path, tgt.end.Format(time.DateTime+" MST"))
	}
	_, err := enctypeOf(tgt.key)
	return tgt, err
}

func hostName(host string) string { return strings.ToLower(strings.TrimSuffix(host, ".")) }

// serverOf returns the principal that a target stands for, with no realm if that is unknown.
func serverOf(p profile, target string) principal {
	server := parsePrincipal(target)
	if service, host, ok := strings.Cut(target, "@"); ok && !strings.Contains(service, "/") {
		server = principal{parts: []string{service, hostName(host)}}
	}
	server.realm = cmp.Or(server.realm, p.realmOf(server.parts[len(server.parts)-1]))
	return server
}

// canonicalName returns the name that DNS has for a host, or "".
func canonicalName(ctx context.Context, p profile, host string) string {
	if !p.allows("dns_canonicalize_hostname") {
		return ""
	}
	if _, err := netip.ParseAddr(host); err != nil {
		name, _ := net.DefaultResolver.LookupCNAME(ctx, host)
		return name
	}
	if !p.allows("rdns") {
		return ""
	}
	names, _ := net.DefaultResolver.LookupAddr(ctx, host)
	return cmp.Or(names...)
}

// request makes the token with which a client presents its ticket. It asks the server to
// prove itself, and offers a key for this context alone.
func request(t *ticket) (token []byte, a types.Authenticator, err error) {
	e, err := enctypeOf(t.key)
	if err != nil {
		return nil, a, err
	}
	if a, err = types.NewAuthenticator(t.client.realm, t.client.name()); err != nil {
		return nil, a, err
	}
	a.SubKey = e.newKey()
	a.Cksum = types.Checksum{CksumType: checksumType, Checksum: make([]byte, checksumLen)}
	a.Cksum.Checksum[0] = 16 // the length of the channel bindings, which are zero
	binary.LittleEndian.PutUint32(a.Cksum.Checksum[20:], flagMutual|flagConf|flagIntegrity)

	message, err := messages.NewAPReq(t.message, t.key, a)
	if err != nil {
		return nil, a, err
	}
	types.SetFlag(&message.APOptions, flags.APOptionMutualRequired)
	encoded, err := message.Marshal()
	return frame(tokenAPReq, encoded), a, err
}

// finish checks the server's answer to the authenticator, and makes the context.
func finish(t *ticket, a types.Authenticator, answer gss.Answer) (gss.Context, error) {
	kind, message := unframe(answer.Token)
	var refusal messages.KRBError
	switch {
	case kind == tokenError && guarded(func() error { return refusal.Unmarshal(message) }):
		return nil, fmt.Errorf("the server refuses: %w", explain(refusal.ErrorCode))
	case answer.Major != 0 && answer.Minor-minorBase < 128:
		return nil, fmt.Errorf("the server refuses: %w", explain(int32(answer.Minor-minorBase)))
	case answer.Major != 0:
		return nil, fmt.Errorf("the server refuses with the GSS-API status %#x (minor %#x); its log says why, often a keytab that lacks this key, or clock skew", answer.Major, answer.Minor)
	}

	var reply messages.APRep
	ok := kind == tokenAPRep &&
		guarded(func() error { return reply.Unmarshal(message) }) &&
		guarded(func() error { return reply.DecryptEncPart(t.key) })
	part := reply.DecryptedEncPart
	if !ok || part.CTime.Unix() != a.CTime.Unix() || part.Cusec != a.Cusec {
		return nil, errors.New("the server has not proved who it is")
	}
	if len(part.Subkey.KeyValue) > 0 {
		return newContext(part.Subkey, acceptorSubkey, a.SeqNumber, t.end)
	}
	return newContext(a.SubKey, 0, a.SeqNumber, t.end)
}
