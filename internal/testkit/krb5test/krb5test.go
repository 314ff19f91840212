// Package krb5test makes the files of a Kerberos realm for tests that have no KDC: a
// server's keytab, and caches that already hold the tickets for that server.
package krb5test

import (
	"crypto/rand"
	"encoding/binary"
	"os"
	"path/filepath"
	"time"

	"github.com/jcmturner/gofork/encoding/asn1"
	"github.com/oiweiwei/gokrb5.fork/v9/asn1tools"
	"github.com/oiweiwei/gokrb5.fork/v9/crypto"
	"github.com/oiweiwei/gokrb5.fork/v9/iana/asnAppTag"
	"github.com/oiweiwei/gokrb5.fork/v9/iana/keyusage"
	"github.com/oiweiwei/gokrb5.fork/v9/keytab"
	"github.com/oiweiwei/gokrb5.fork/v9/messages"
	"github.com/oiweiwei/gokrb5.fork/v9/types"
)

// Name is the realm's name.
const Name = "EXAMPLE.TEST"

// T is the part of testing.TB that is needed, so that a program can stand in for a test.
type T interface {
	Helper()
	Fatal(args ...any)
	TempDir() string
	Setenv(key, value string)
}

// A Realm has one server.
type Realm struct {
	Keytab string // the server's

	// Secrets are all the keys and tickets so far, none of which a log may show.
	Secrets [][]byte

	dir    string
	server types.PrincipalName
	key    types.EncryptionKey
}

// New makes a realm whose server, such as nfs/127.0.0.1, has a key of an AES enctype. It
// sets KRB5_CONFIG for the test, to a file that turns every use of DNS off.
func New(t T, server string, enctype int32) *Realm {
	t.Helper()
	r := &Realm{dir: t.TempDir(), server: types.NewPrincipalName(1, server)}
	r.Keytab, r.key = filepath.Join(r.dir, "keytab"), r.newKey(enctype)
	entry := keytab.NewEntry()
	entry.Principal = keytab.Principal{NumComponents: int16(len(r.server.NameString)), Realm: Name, Components: r.server.NameString, NameType: 1}
	entry.Timestamp, entry.KVNO8, entry.KVNO, entry.Key = time.Now(), 1, 1, r.key
	encoded, err := (&keytab.Keytab{Version: 2, Entries: []keytab.Entry{entry}}).Marshal()
	check(t, err)
	check(t, os.WriteFile(r.Keytab, encoded, 0o600))

	config := filepath.Join(r.dir, "krb5.conf")
	check(t, os.WriteFile(config, []byte("[libdefaults]\ndns_lookup_kdc = false\ndns_canonicalize_hostname = false\n"), 0o600))
	t.Setenv("KRB5_CONFIG", config)
	return r
}

func check(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r *Realm) newKey(enctype int32) types.EncryptionKey {
	key := types.EncryptionKey{KeyType: enctype, KeyValue: make([]byte, map[int32]int{17: 16, 18: 32, 19: 16, 20: 32}[enctype])}
	rand.Read(key.KeyValue)
	r.Secrets = append(r.Secrets, key.KeyValue)
	return key
}

// Login gives a client, such as alice or bob@OTHER.TEST, a ticket for the server, and
// returns the path of its cache. The same client always has the same path.
func (r *Realm) Login(t T, client string, life time.Duration) string {
	t.Helper()
	name, realm := types.ParseSPNString(client)
	if realm == "" {
		realm = Name
	}
	now, key := time.Now().UTC(), r.newKey(r.key.KeyType)
	part, err := asn1.Marshal(messages.EncTicketPart{Flags: types.NewKrbFlags(), Key: key, CRealm: realm, CName: name, AuthTime: now, EndTime: now.Add(life)})
	check(t, err)
	ticket := messages.Ticket{TktVNO: 5, Realm: Name, SName: r.server}
	ticket.EncPart, err = crypto.GetEncryptedData(asn1tools.AddASNAppTag(part, asnAppTag.EncTicketPart), r.key, keyusage.KDC_REP_TICKET, 1)
	check(t, err)
	encoded, err := ticket.Marshal()
	check(t, err)
	r.Secrets = append(r.Secrets, ticket.EncPart.Cipher)

	be := binary.BigEndian
	b := appendPrincipal([]byte{5, 4, 0, 0}, name, realm)
	b = appendPrincipal(appendPrincipal(b, name, realm), r.server, Name)
	b = appendData(be.AppendUint16(b, uint16(key.KeyType)), key.KeyValue)
	b = be.AppendUint32(append(b, make([]byte, 8)...), uint32(now.Add(life).Unix()))
	b = appendData(appendData(append(b, make([]byte, 17)...), encoded), nil)
	path := filepath.Join(r.dir, "cache-"+name.NameString[0])
	check(t, os.WriteFile(path+".new", b, 0o600))
	check(t, os.Rename(path+".new", path))
	return path
}

func appendPrincipal(b []byte, name types.PrincipalName, realm string) []byte {
	b = binary.BigEndian.AppendUint64(b, 1<<32|uint64(len(name.NameString)))
	for _, s := range append([]string{realm}, name.NameString...) {
		b = appendData(b, []byte(s))
	}
	return b
}

func appendData(b, data []byte) []byte {
	return append(binary.BigEndian.AppendUint32(b, uint32(len(data))), data...)
}
