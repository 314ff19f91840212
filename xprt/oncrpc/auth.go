package oncrpc

import (
	"bytes"
	"fmt"
	"hash/maphash"
	"sync/atomic"

	xdr "github.com/rasky/go-xdr/xdr2"
)

// The limits of an AUTH_SYS credential (RFC 5531, appendix A).
const (
	maxMachine = 255
	maxGIDs    = 16
)

// An AuthSys is an AUTH_SYS credential. It is the caller's own word: nothing
// proves it.
type AuthSys struct {
	Stamp    uint32 // any number
	Machine  string // at most 255 bytes
	UID, GID uint32
	GIDs     []uint32 // at most 16
}

func (a *AuthSys) check() error {
	switch {
	case len(a.Machine) > maxMachine:
		return fmt.Errorf("the credential's machine name has %d bytes; AUTH_SYS takes %d", len(a.Machine), maxMachine)
	case len(a.GIDs) > maxGIDs:
		return fmt.Errorf("the credential has %d groups; AUTH_SYS takes %d", len(a.GIDs), maxGIDs)
	}
	return nil
}

// MarshalBinary returns the credential's body, as a call's header has it. It
// fails if a field is over its limit.
func (a *AuthSys) MarshalBinary() ([]byte, error) {
	if err := a.check(); err != nil {
		return nil, err
	}
	var body bytes.Buffer
	_, err := xdr.Marshal(&body, a)
	return body.Bytes(), err
}

// UnmarshalBinary sets a from a credential's body, and reuses the memory of
// a.GIDs. A body that was seen lately costs no allocation.
func (a *AuthSys) UnmarshalBinary(body []byte) error {
	slot := &seenCreds[maphash.Bytes(credSeed, body)%uint64(len(seenCreds))]
	seen := slot.Load()
	if seen == nil || seen.body != string(body) {
		seen = new(seenCred)
		n, err := xdr.UnmarshalLimited(bytes.NewReader(body), &seen.cred, maxMachine)
		if err != nil {
			return fmt.Errorf("the AUTH_SYS credential is malformed: %w", err)
		}
		if err := seen.cred.check(); err != nil {
			return err
		}
		seen.body = string(body[:n])
		slot.Store(seen)
	}
	gids := append(a.GIDs[:0], seen.cred.GIDs...)
	*a = seen.cred
	a.GIDs = gids
	return nil
}

// A caller sends the same credential with every call, so a server keeps those
// that it has decoded. A new one takes the place of any that has its hash.
var (
	seenCreds [1024]atomic.Pointer[seenCred]
	credSeed  = maphash.MakeSeed()
)

// A seenCred never changes once it is in the table.
type seenCred struct {
	body string
	cred AuthSys
}
