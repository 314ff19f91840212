package krb5

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/oiweiwei/gokrb5.fork/v9/keytab"
	"github.com/oiweiwei/gokrb5.fork/v9/messages"
	"github.com/oiweiwei/gokrb5.fork/v9/types"
	"golang.org/x/crypto/cryptobyte"
)

// readFile reads a keytab or a cache. One that is too long is cut, and so is damaged.
func readFile(path string) ([]byte, error) {
	const limit = 16 << 20
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, limit))
}

// A longTermKey is an entry of a keytab.
type longTermKey struct {
	owner   principal
	version uint32
	key     types.EncryptionKey
}

// loadKeytab returns the AES keys that a keytab has for a principal, or for any if that
// is "".
func loadKeytab(name, owner string) ([]longTermKey, error) {
	path := strings.TrimPrefix(strings.TrimPrefix(name, "FILE:"), "WRFILE:")
	b, err := readFile(path)
	if err != nil {
		return nil, fmt.Errorf("reading the keytab: %w", err)
	}
	keys, ok := parseKeytab(b)
	if !ok {
		return nil, fmt.Errorf("%s is no keytab, or is damaged; make one with kadmin's ktadd", path)
	}
	keys = slices.DeleteFunc(keys, func(k longTermKey) bool { return owner != "" && !k.owner.matches(parsePrincipal(owner)) })
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s has no AES key for %s; see what it has with klist -ke", path, cmp.Or(owner, "any principal"))
	}
	return keys, nil
}

func parseKeytab(b []byte) (keys []longTermKey, ok bool) {
	var table keytab.Keytab
	if !guarded(func() error { return table.Unmarshal(b) }) {
		return nil, false
	}
	for _, e := range table.Entries {
		if _, err := enctypeOf(e.Key); err == nil && len(e.Principal.Components) > 0 {
			keys = append(keys, longTermKey{principal{e.Principal.Components, e.Principal.Realm}, e.KVNO, e.Key})
		}
	}
	return keys, true
}

// A ticket is one with its session key.
type ticket struct {
	client, server principal
	key            types.EncryptionKey
	end            time.Time
	message        messages.Ticket
}

// A cache is the contents of a ticket cache.
type cache struct {
	path    string
	client  principal
	tickets []*ticket
}

// cacheKind matches the start of a cache's name, but not a drive's letter.
var cacheKind = regexp.MustCompile(`^([A-Z]{2,}):(.*)`)

// cachePath returns the file that a cache's name stands for.
func cachePath(name string) (string, error) {
	m := cacheKind.FindStringSubmatch(name)
	switch {
	case m == nil:
		return name, nil
	case m[1] == "FILE":
		return m[2], nil
	case m[1] == "DIR" && strings.HasPrefix(m[2], ":"):
		return m[2][1:], nil
	case m[1] == "DIR":
		primary, _ := readFile(filepath.Join(m[2], "primary")) // Without one, the cache is tkt.
		return filepath.Join(m[2], cmp.Or(strings.TrimSpace(string(primary)), "tkt")), nil
	}
	return "", fmt.Errorf("the ticket cache is of the kind %s, and only FILE and DIR can be read; set KRB5CCNAME=FILE:/tmp/krb5cc_$(id -u) and run kinit, or use a keytab", m[1])
}

func loadCache(name string) (*cache, error) {
	path, err := cachePath(name)
	if err != nil {
		return nil, err
	}
	b, err := readFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist), err == nil && len(b) == 0:
		return nil, fmt.Errorf("there is no ticket in %s; run kinit, or use a keytab", path)
	case err != nil:
		return nil, fmt.Errorf("reading the ticket cache: %w", err)
	}
	c := parseCache(b)
	if c == nil {
		return nil, fmt.Errorf("%s is no ticket cache, or is damaged; run kinit", path)
	}
	c.path = path
	return c, nil
}

// parseCache reads versions 3 and 4 of MIT's file format, or returns nil. It stops at an
// entry that is cut off, since another program may be adding it. The library's own reader
// allocates whatever a damaged file asks for.
func parseCache(b []byte) *cache {
	r := cacheReader{rest: b}
	version := r.uint16()
	if version == 0x504 {
		r.bytes(uint32(r.uint16()))
	}
	c := &cache{client: r.principal()}
	if r.short || version != 0x503 && version != 0x504 {
		return nil
	}
	for len(r.rest) > 0 {
		t := &ticket{client: r.principal(), server: r.principal()}
		if version == 0x503 {
			r.uint16() // The enctype is there twice.
		}
		t.key = types.EncryptionKey{KeyType: int32(r.uint16()), KeyValue: r.data()}
		r.bytes(8) // when it was issued, and when it starts
		t.end = time.Unix(int64(r.uint32()), 0)
		r.bytes(9) // how long it can be renewed, and flags
		r.skipList()
		r.skipList()
		encoded := r.data()
		r.data()
		if r.short {
			break
		}
		// Entries that hold the cache's own settings have no ticket.
		if guarded(func() error { return t.message.Unmarshal(encoded) }) && len(t.message.SName.NameString) > 0 {
			c.tickets = append(c.tickets, t)
		}
	}
	return c
}

// A cacheReader returns zeros once it has run short.
type cacheReader struct {
	rest  cryptobyte.String
	short bool
}

func (r *cacheReader) uint16() (v uint16) {
	r.short = r.short || !r.rest.ReadUint16(&v)
	return v
}

func (r *cacheReader) uint32() (v uint32) {
	r.short = r.short || !r.rest.ReadUint32(&v)
	return v
}

func (r *cacheReader) bytes(n uint32) (b []byte) {
	r.short = r.short || !r.rest.ReadBytes(&b, int(n))
	return b
}

func (r *cacheReader) data() []byte { return r.bytes(r.uint32()) }

func (r *cacheReader) principal() (p principal) {
	r.uint32() // its type
	n := r.uint32()
	p.realm = string(r.data())
	for ; n > 0 && !r.short; n-- {
		p.parts = append(p.parts, string(r.data()))
	}
	return p
}

// skipList skips a ticket's addresses, or its authorization data.
func (r *cacheReader) skipList() {
	for n := r.uint32(); n > 0 && !r.short; n-- {
		r.uint16()
		r.data()
	}
}

// find returns the client's ticket for a server that lasts longest, or nil.
func (c *cache) find(server principal) (best *ticket) {
	for _, t := range c.tickets {
		if t.client.matches(c.client) && t.server.matches(server) && (best == nil || t.end.After(best.end)) {
			best = t
		}
	}
	return best
}
