package nfsbind

import (
	"testing"

	"github.com/xprtrdma/xprtrdma/xprt"
)

func TestOnlyEligibleItemsMayBeReadChunks(t *testing.T) {
	for name, tc := range map[string]struct {
		before, after xdr
		chunk         string
		ok            bool
	}{
		"v3 WRITE":                   {call3(7, fh, words(0, 0, 4, 2, 4)), nil, "data", true},
		"v3 WRITE, a longer chunk":   {call3(7, fh, words(0, 0, 4, 2, 4)), nil, "data and more", true},
		"v3 SYMLINK's target":        {call3(10, fh, str("name"), zeros(24), words(4)), nil, "path", true},
		"v3 REMOVE's name":           {call3(12, fh, words(4)), nil, "name", false},
		"v3 GETATTR's handle":        {call3(1, words(4)), nil, "hndl", false},
		"after the arguments":        {call3(1, fh), nil, "junk", false},
		"SETACL's entries":           {callOf(100227, 3, 2, fh, words(1, 1)), nil, "acls", false},
		"v4 WRITE":                   {call4(putFH, cat(words(38), zeros(28), words(4))), nil, "data", true},
		"v4 REMOVE's name":           {call4(putFH, words(28, 4)), nil, "name", false},
		"v4, in a stateid":           {call4(putFH, words(8)), zeros(16), "abcd", false},
		"v4, before an unknown op":   {call4(words(28, 4), nil), words(999), "name", false},
		"v4, after an unknown op":    {call4(putFH, words(999, 4)), nil, "data", true},
		"another program's argument": {callOf(100021, 4, 7, words(4)), nil, "data", true},
	} {
		payloads := []xprt.Payload{{Position: len(tc.before), Data: []byte(tc.chunk)}}
		if err := New(nil).Call(cat(tc.before, tc.after), payloads, new(xprt.Plan)); (err == nil) != tc.ok {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestReadRepliesOfOtherServers(t *testing.T) {
	call, head := call3(6, fh, words(0, 0, 100)), replyOf(words(0), attrs3, words(3, 1, 3))
	for name, tc := range map[string]struct {
		inline, placed string
		ok             bool
	}{
		"no padding":       {"abc", "", true},
		"too much padding": {"abc\x00\x00\x00", "", true},
		"cut short":        {"ab", "", false},
		"a longer chunk":   {"", "abc\x00\x00\x00", true},
		"a shorter chunk":  {"", "ab", false},
	} {
		items, err := New(nil).Reply(call, cat(head, xdr(tc.inline)), [][]byte{xdr(tc.placed)}, nil)
		if (err == nil && len(items) == 1) != tc.ok {
			t.Errorf("%s: %v, %v", name, items, err)
		}
	}
}
