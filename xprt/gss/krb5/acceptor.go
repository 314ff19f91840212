package krb5

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/oiweiwei/gokrb5.fork/v9/iana/errorcode"
	"github.com/oiweiwei/gokrb5.fork/v9/iana/flags"
	"github.com/oiweiwei/gokrb5.fork/v9/messages"

	"github.com/xprtrdma/xprtrdma/xprt/gss"
)

// An Acceptor is a server's keys. It takes a ticket for any principal in its keytab, and
// never talks to a KDC. The users of default_realm are its local ones, or without that
// setting, those of its key's realm. It is safe for concurrent use.
//
// It keeps no record of the tokens that it has seen. One that is replayed makes a context
// with a new key, which only the ticket's owner can learn.
type Acceptor struct {
	keytab    string
	realm     string // whose users are local, or "" for that of the ticket's key
	skew      time.Duration
	permitted []int32
}

var _ gss.Acceptor = (*Acceptor)(nil)

// NewAcceptor checks that a keytab has keys, and returns an Acceptor that uses them. With
// no name, the keytab is KRB5_KTNAME, then default_keytab_name, then /etc/krb5.keytab.
func NewAcceptor(keytab string) (*Acceptor, error) {
	p, err := loadProfile("")
	if err == nil {
		keytab = cmp.Or(keytab, os.Getenv("KRB5_KTNAME"), expand(p.setting("default_keytab_name")), "/etc/krb5.keytab")
		_, err = loadKeytab(keytab, "")
	}
	if err != nil {
		return nil, fmt.Errorf("krb5: %w", err)
	}
	return &Acceptor{keytab: keytab, realm: firstWord(p.setting("default_realm")), skew: p.clockSkew(), permitted: p.permitted()}, nil
}

// majorFailure is GSS_S_FAILURE, which leaves it to the minor status to say more.
const majorFailure = 13 << 16

// Accept implements [gss.Acceptor].
func (a *Acceptor) Accept(token []byte) (gss.Answer, gss.Context, gss.Caller, error) {
	refuse := func(code int32, err error) (gss.Answer, gss.Context, gss.Caller, error) {
		return gss.Answer{Major: majorFailure, Minor: minorBase + uint32(code)}, nil, gss.Caller{}, fmt.Errorf("krb5: %w", err)
	}
	var request messages.APReq
	kind, message := unframe(token)
	if kind != tokenAPReq || !guarded(func() error { return request.Unmarshal(message) }) {
		return refuse(errorcode.KRB_AP_ERR_MSG_TYPE, errors.New("the token is no Kerberos request"))
	}
	if code, err := a.decrypt(&request); err != nil {
		return refuse(code, err)
	}
	part := &request.Ticket.DecryptedEncPart
	client := principal{part.CName.NameString, part.CRealm}
	if code, err := a.check(&request, client); err != nil {
		return refuse(code, fmt.Errorf("%v: %w", client, err))
	}
	reply, c, err := answer(&request, a.end(part))
	if err != nil {
		return refuse(errorcode.KDC_ERR_ETYPE_NOSUPP, fmt.Errorf("%v: %w", client, err))
	}
	caller := gss.Caller{Principal: client.String()}
	isUser := len(client.parts) == 1 && escape(client.parts[0]) == client.parts[0]
	if isUser && client.realm == cmp.Or(a.realm, request.Ticket.Realm) {
		caller.Local = client.parts[0]
	}
	return gss.Answer{Token: reply}, c, caller, nil
}

// end returns when a ticket, and a context made with it, are no longer honoured. That allows
// for clock skew: a client whose clock is behind presents its ticket until it ends by that
// clock, and Linux's fails the application's I/O if it is refused meanwhile.
func (a *Acceptor) end(t *messages.EncTicketPart) time.Time { return t.EndTime.Add(a.skew) }

// decrypt opens a request's ticket. With an error it returns the code for the client.
func (a *Acceptor) decrypt(request *messages.APReq) (code int32, err error) {
	keys, err := loadKeytab(a.keytab, "")
	if err != nil {
		return errorcode.KRB_AP_ERR_NOKEY, err
	}
	t := &request.Ticket
	server := principal{t.SName.NameString, t.Realm}
	if !slices.Contains(a.permitted, t.EncPart.EType) {
		return errorcode.KDC_ERR_ETYPE_NOSUPP, fmt.Errorf("a ticket for %v has the enctype %d, and only the AES ones that krb5.conf permits are used", server, t.EncPart.EType)
	}
	// Active Directory gives all of a machine's names one key, and a keytab that was made
	// by hand may have the wrong version. So each key of the realm is tried, as MIT does.
	for _, k := range keys {
		if k.owner.realm == t.Realm && k.key.KeyType == t.EncPart.EType && guarded(func() error { return t.Decrypt(k.key) }) {
			return 0, nil
		}
	}
	if !slices.ContainsFunc(keys, func(k longTermKey) bool { return k.owner.matches(server) }) {
		return errorcode.KRB_AP_ERR_NOT_US, fmt.Errorf("%s has no key for %v, the name that the client uses", a.keytab, server)
	}
	return errorcode.KRB_AP_ERR_BADKEYVER, fmt.Errorf("no key in %s opens a ticket for %v of version %d and enctype %d; the keytab is out of date, or the ticket is older than the key",
		a.keytab, server, t.EncPart.KVNO, t.EncPart.EType)
}

// check does the rest of RFC 4120, section 3.2.3, but ignores a ticket's addresses.
func (a *Acceptor) check(request *messages.APReq, client principal) (code int32, err error) {
	part, now := &request.Ticket.DecryptedEncPart, time.Now()
	if _, err := enctypeOf(part.Key); err != nil {
		return errorcode.KDC_ERR_ETYPE_NOSUPP, err
	}
	if !guarded(func() error { return request.DecryptAuthenticator(part.Key) }) {
		return errorcode.KRB_AP_ERR_MODIFIED, errors.New("the authenticator was not made with the ticket's key")
	}
	authenticator := &request.Authenticator
	sender := principal{authenticator.CName.NameString, authenticator.CRealm}
	switch apart := now.Sub(authenticator.CTime).Abs(); {
	case sender.String() != client.String():
		return errorcode.KRB_AP_ERR_BADMATCH, fmt.Errorf("the authenticator is of %v", sender)
	case authenticator.Cksum.CksumType != checksumType, len(authenticator.Cksum.Checksum) < checksumLen:
		return errorcode.KRB_AP_ERR_INAPP_CKSUM, errors.New("the authenticator was not made for GSS-API")
	case binary.LittleEndian.Uint32(authenticator.Cksum.Checksum[20:])&flagMutual == 0:
		// Such a client takes no new key, so its token could be replayed to bring back an old one.
		return errorcode.KRB_AP_ERR_METHOD, errors.New("the client does not ask for mutual authentication")
	case apart > a.skew:
		return errorcode.KRB_AP_ERR_SKEW, fmt.Errorf("clock skew: its clock is %v from this one; set both by NTP", apart.Round(time.Second))
	case part.StartTime.Sub(now) > a.skew, part.Flags.At(flags.Invalid) == 1:
		return errorcode.KRB_AP_ERR_TKT_NYV, errors.New("the ticket is not yet valid; check the clocks")
	case !now.Before(a.end(part)):
		return errorcode.KRB_AP_ERR_TKT_EXPIRED, errors.New("the ticket has expired")
	case len(part.Transited.Contents) > 0 && part.Flags.At(flags.TransitedPolicyChecked) == 0:
		return errorcode.KDC_ERR_PATH_NOT_ACCEPTED, errors.New("the ticket came through realms that the KDC does not vouch for; see [capaths] in its krb5.conf")
	}
	return 0, nil
}

// answer makes the context, and the token that proves the server and gives the client its
// key.
func answer(request *messages.APReq, end time.Time) (token []byte, c gss.Context, err error) {
	part, authenticator := &request.Ticket.DecryptedEncPart, &request.Authenticator
	offered := part.Key
	if len(authenticator.SubKey.KeyValue) > 0 {
		offered = authenticator.SubKey
	}
	e, err := enctypeOf(offered)
	if err != nil {
		return nil, nil, err
	}
	key, seq := e.newKey(), 1+rand.Int64N(1<<30)
	reply, err := messages.NewAPRep(part.Key, messages.EncAPRepPart{CTime: authenticator.CTime, Cusec: authenticator.Cusec, Subkey: key, SequenceNumber: seq})
	if err != nil {
		return nil, nil, err
	}
	encoded, err := reply.Marshal()
	if err != nil {
		return nil, nil, err
	}
	c, err = newContext(key, sentByAcceptor|acceptorSubkey, seq, end)
	return frame(tokenAPRep, encoded), c, err
}
