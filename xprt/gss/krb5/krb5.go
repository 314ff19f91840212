// Package krb5 is the Kerberos mechanism (RFC 4121) for package gss. It has an
// [Initiator] for clients and an [Acceptor] for servers.
//
// It finds its files as MIT's library does, by KRB5_CONFIG, KRB5CCNAME and KRB5_KTNAME,
// and reads them again for each new context. So a fresh ticket or a changed key takes
// effect without a restart. It writes none of them.
//
// Only the four AES enctypes are used (RFC 3962 and RFC 8009), whatever krb5.conf
// allows. No error has a key, a ticket or a token in it.
package krb5

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/oiweiwei/gokrb5.fork/v9/iana/errorcode"
	"github.com/oiweiwei/gokrb5.fork/v9/iana/nametype"
	"github.com/oiweiwei/gokrb5.fork/v9/types"
	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"
)

// A principal is a name with its realm.
type principal struct {
	parts []string
	realm string
}

// parsePrincipal reads a name such as nfs/host@REALM, whose realm may be left out.
func parsePrincipal(s string) principal {
	name, realm := types.ParseSPNString(s)
	return principal{name.NameString, realm}
}

func (p principal) name() types.PrincipalName {
	return types.PrincipalName{NameType: nametype.KRB_NT_PRINCIPAL, NameString: p.parts}
}

// String escapes what would let two principals look alike, or a name pass for more
// than text in a log.
func (p principal) String() string {
	parts := make([]string, len(p.parts))
	for i, part := range p.parts {
		parts[i] = escape(part)
	}
	return strings.Join(parts, "/") + "@" + escape(p.realm)
}

var separators = strings.NewReplacer("/", `\/`, "@", `\@`)

func escape(s string) string {
	quoted := strconv.Quote(s)
	return separators.Replace(quoted[1 : len(quoted)-1])
}

// matches reports whether p is the wanted principal, in any realm if that names none.
func (p principal) matches(want principal) bool {
	if want.realm == "" {
		want.realm = p.realm
	}
	return p.String() == want.String()
}

// printable keeps a peer's text from passing for more than text.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, s)
}

// The kinds of the tokens that make a context (RFC 4121, section 4.1).
const (
	tokenAPReq = 0x0100
	tokenAPRep = 0x0200
	tokenError = 0x0300
)

// oid is the encoded object identifier of the mechanism, 1.2.840.113554.1.2.2.
const oid = "\x06\x09\x2a\x86\x48\x86\xf7\x12\x01\x02\x02"

// frameTag is [APPLICATION 0].
const frameTag = asn1.Tag(0x60)

// frame makes a token of a Kerberos message (RFC 2743, section 3.1).
func frame(kind uint16, message []byte) []byte {
	var b cryptobyte.Builder
	b.AddASN1(frameTag, func(b *cryptobyte.Builder) {
		b.AddBytes([]byte(oid))
		b.AddUint16(kind)
		b.AddBytes(message)
	})
	return b.BytesOrPanic() // Only a message of 4 GiB has no encoding.
}

// unframe undoes frame. The kind is zero if token is not of this mechanism.
func unframe(token cryptobyte.String) (kind uint16, message []byte) {
	var inner cryptobyte.String
	var mechanism []byte
	if !token.ReadASN1(&inner, frameTag) || !inner.ReadBytes(&mechanism, len(oid)) || string(mechanism) != oid {
		return 0, nil
	}
	inner.ReadUint16(&kind)
	return kind, inner
}

// The authenticator's checksum carries the initiator's flags (RFC 4121, section 4.1.1).
const (
	checksumType = 0x8003
	checksumLen  = 24

	flagMutual    = 2
	flagConf      = 16
	flagIntegrity = 32
)

// guarded runs a function of the Kerberos library on bytes from a peer or a file. The
// library panics on some that are too short, and its errors may quote keys, so all that
// guarded tells is whether it succeeded.
func guarded(f func() error) (ok bool) {
	defer func() { _ = recover() }()
	return f() == nil
}

// minorBase is what MIT's library adds to a Kerberos error's number to make GSS-API's
// minor status of it.
const minorBase = 0x96c73a00

// explanations has the cause and the cure of the errors that a KDC or a server is
// likely to send (RFC 4120, section 7.5.9).
var explanations = map[int32]string{
	errorcode.KDC_ERR_C_PRINCIPAL_UNKNOWN: "the client is no principal of its realm; check the name in the keytab with klist -k",
	errorcode.KDC_ERR_S_PRINCIPAL_UNKNOWN: "there is no such principal; name the server as its keytab does, by its full host name",
	errorcode.KDC_ERR_ETYPE_NOSUPP:        "there is no AES key to use; give the principals AES keys, since DES and RC4 are off",
	errorcode.KDC_ERR_CLIENT_REVOKED:      "the client's account is locked or disabled",
	errorcode.KDC_ERR_KEY_EXPIRED:         "the client's password has expired; change it, or make a new keytab",
	errorcode.KDC_ERR_PREAUTH_FAILED:      staleKeytab,
	errorcode.KRB_AP_ERR_BAD_INTEGRITY:    "it cannot decrypt the ticket; its keytab is out of date, or the ticket is older than its key",
	errorcode.KRB_AP_ERR_TKT_EXPIRED:      "the ticket has expired; run kinit, and check both clocks",
	errorcode.KRB_AP_ERR_TKT_NYV:          skewed,
	errorcode.KRB_AP_ERR_SKEW:             skewed,
	errorcode.KRB_AP_ERR_NOT_US:           "it has no key for that name; name the server as its keytab does",
	errorcode.KRB_AP_ERR_BADKEYVER:        "it lacks that version of its key; its keytab is out of date, or the ticket is older than its key",
}

const (
	skewed      = "clock skew: the two clocks are too far apart; set them by NTP"
	staleKeytab = "the keytab's key is not the KDC's; make a new keytab"
)

func explain(code int32) error {
	if text, ok := explanations[code]; ok {
		return errors.New(text)
	}
	return fmt.Errorf("the Kerberos error %s", errorcode.Lookup(code))
}
