package oncrpc

import (
	"bytes"
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
)

// There are more callers than the table has places, and each one's handler
// changes the groups that it is given.
func TestEachCallerGetsItsOwnCredential(t *testing.T) {
	var got AuthSys
	for i := range uint32(4 * len(seenCreds)) {
		want := AuthSys{Machine: "host", UID: i, GIDs: []uint32{i, 7}}
		body, err := want.MarshalBinary()
		if plain, _ := Marshal(want); err != nil || !bytes.Equal(body, plain) {
			t.Fatalf("%x, want %x: %v", body, plain, err)
		}
		for range 2 {
			if err := got.UnmarshalBinary(body); err != nil || !reflect.DeepEqual(got, want) {
				t.Fatalf("%+v, want %+v: %v", got, want, err)
			}
			got.GIDs[1] = 0
		}
	}
}

func TestBadCredentialsAreRefused(t *testing.T) {
	good, _ := Marshal(AuthSys{Machine: "host", GIDs: []uint32{1}})
	manyGroups, _ := Marshal(AuthSys{GIDs: make([]uint32, maxGIDs+1)})
	longName, _ := Marshal(AuthSys{Machine: strings.Repeat("m", maxMachine+1)})
	bodies := [][]byte{manyGroups, longName, append(make([]byte, 16), 0x7f, 0xff, 0xff, 0xf0)}
	for n := range good {
		bodies = append(bodies, good[:n])
	}
	for _, body := range bodies {
		if err := new(AuthSys).UnmarshalBinary(body); err == nil {
			t.Errorf("%x was taken", body)
		}
	}
}

func TestReplyError(t *testing.T) {
	for _, want := range []error{ErrProgUnavail, ErrSystem, AuthTooWeak, VersionError{Low: 3, High: 4}} {
		header, _ := headerFor(want)
		if got := ReplyError(header.Append(nil)); got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	success := rpcmsg.AppendAccepted(nil, 1, rpcmsg.Success)
	if err := ReplyError(success); err != nil {
		t.Error(err)
	}
	if err := ReplyError(success[:12]); !errors.Is(err, xprt.ErrBadReply) {
		t.Errorf("half a header: %v", err)
	}
}
