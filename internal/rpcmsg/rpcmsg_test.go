package rpcmsg

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"

	xdr "github.com/rasky/go-xdr/xdr2"
)

func words(w ...uint32) []byte { return AppendWords(nil, w...) }

// same does not tell a nil body from an empty one.
func same(a, b any) bool { return fmt.Sprint(a) == fmt.Sprint(b) }

var calls = []struct {
	call Call
	wire []byte
}{
	{Call{XID: 7, Method: Method{100003, 3, 6}}, []byte("\x00\x00\x00\x07\x00\x00\x00\x00\x00\x00\x00\x02\x00\x01\x86\xa3\x00\x00\x00\x03\x00\x00\x00\x06" + string(make([]byte, 16)))},
	{Call{7, Method{1, 2, 3}, Auth{AuthSys, []byte{1, 2, 3, 4, 5}}, Auth{AuthShort, []byte{6}}}, words(7, 0, 2, 1, 2, 3, 1, 5, 0x01020304, 0x05000000, 2, 1, 0x06000000)},
	{Call{Cred: Auth{AuthGSS, make([]byte, MaxAuth)}}, append(words(0, 0, 2, 0, 0, 0, 6, 400), make([]byte, 408)...)},
}

var replies = []struct {
	reply Reply
	wire  []byte
}{
	{Reply{XID: 7}, words(7, 1, 0, 0, 0, 0)},
	{Reply{XID: 7, Stat: GarbageArgs, Verf: Auth{AuthShort, []byte{1, 2}}}, words(7, 1, 0, 2, 2, 0x01020000, 4)},
	{Reply{XID: 7, Stat: ProgMismatch, Low: 3, High: 4}, words(7, 1, 0, 0, 0, 2, 3, 4)},
	{Reply{XID: 7, Denied: true, Stat: RPCMismatch, Low: 2, High: 3}, words(7, 1, 1, 0, 2, 3)},
	{Reply{XID: 7, Denied: true, Stat: AuthError, AuthStat: 5}, words(7, 1, 1, 1, 5)},
}

func TestCallBytes(t *testing.T) {
	var got Call
	for _, tc := range calls {
		if b := tc.call.Append([]byte("x")); !bytes.Equal(b[1:], tc.wire) {
			t.Errorf("%+v is encoded as %x", tc.call, b[1:])
		}
		if n, err := got.Parse(append(slices.Clone(tc.wire), "args"...)); err != nil || n != len(tc.wire) || !same(got, tc.call) {
			t.Errorf("decoded %d bytes as %+v: %v", n, got, err)
		}
		if MethodOf(tc.wire) != tc.call.Method || MethodOf(tc.wire[:23]) != (Method{}) {
			t.Errorf("MethodOf(%x) is %v", tc.wire, MethodOf(tc.wire))
		}
		for n := range tc.wire {
			if _, err := got.Parse(tc.wire[:n]); !errors.Is(err, ErrTruncated) {
				t.Errorf("%x: %v", tc.wire[:n], err)
			}
		}
	}
}

func TestReplyBytes(t *testing.T) {
	var got Reply
	for _, tc := range replies {
		if b := tc.reply.Append([]byte("x")); !bytes.Equal(b[1:], tc.wire) {
			t.Errorf("%+v is encoded as %x", tc.reply, b[1:])
		}
		if n, err := got.Parse(append(slices.Clone(tc.wire), "a result"...)); err != nil || n != len(tc.wire) || !same(got, tc.reply) {
			t.Errorf("decoded %d bytes as %+v: %v", n, got, err)
		}
		for n := range tc.wire {
			_, err := got.Parse(tc.wire[:n])
			if rangeLeftOut := !tc.reply.Denied && tc.reply.Stat == ProgMismatch && n >= MinReplyLen; rangeLeftOut {
				if err != nil || got.Stat != ProgMismatch || got.High != 0 {
					t.Errorf("%x: %+v, %v", tc.wire[:n], got, err)
				}
			} else if !errors.Is(err, ErrTruncated) {
				t.Errorf("%x: %v", tc.wire[:n], err)
			}
		}
	}
	if got := AppendAccepted(nil, 7, SystemErr); !bytes.Equal(got, words(7, 1, 0, 0, 0, 5)) {
		t.Errorf("AppendAccepted gives %x", got)
	}
}

func TestLengths(t *testing.T) {
	longest := Reply{Stat: ProgMismatch, Verf: Auth{Body: make([]byte, MaxAuth)}}
	if len(new(Call).Append(nil)) != MinCallLen || len(new(Reply).Append(nil)) != MinReplyLen || len(longest.Append(nil)) != MaxReplyHeader {
		t.Error("a length constant is wrong")
	}
	for n, pad := range []int{0, 3, 2, 1, 0, 3} {
		if Pad(n) != pad || Padded(n) != n+pad || !bytes.Equal(Padding(n), make([]byte, pad)) || cap(Padding(n)) != pad {
			t.Errorf("the padding of %d bytes is wrong", n)
		}
	}
}

func TestIs(t *testing.T) {
	msg := words(7, TypeReply)
	if !Is(msg, 7, TypeReply) || Is(msg, 7, TypeCall) || Is(msg, 8, TypeReply) || Is(msg[:7], 7, TypeReply) {
		t.Error("Is must match both words")
	}
}

var faults = []struct {
	wire        []byte
	call, reply error
}{
	{words(7, 2, 2, 0, 0, 0, 0, 0, 0, 0), ErrType, ErrType},
	{words(7, 0, 3, 0, 0, 0, 0, 0, 0, 0), ErrRPCVersion, ErrType},
	{append(words(7, 0, 2, 0, 0, 0, 1, 401), make([]byte, 500)...), ErrAuthLength, ErrType},
	{words(7, 0, 2, 0, 0, 0, 0, 0, 1, 1<<32-1), ErrAuthLength, ErrType},
	{words(7, 0, 2, 0, 0, 0, 0, 1<<16, 0, 0), ErrAuthLength, ErrType},
	{words(7, 1, 0, 0, 1<<31, 0), ErrType, ErrAuthLength},
	{words(7, 1, 2, 0, 0, 0), ErrType, ErrReplyStat},
	{words(7, 1, 1, 2, 0, 0), ErrType, ErrReplyStat},
}

func TestFaults(t *testing.T) {
	for _, tc := range faults {
		var call Call
		var reply Reply
		_, callErr := call.Parse(tc.wire)
		_, replyErr := reply.Parse(tc.wire)
		if !errors.Is(callErr, tc.call) || !errors.Is(replyErr, tc.reply) || call.XID != 7 || reply.XID != 7 {
			t.Errorf("%x: as a call, XID %d and %v; as a reply, XID %d and %v", tc.wire, call.XID, callErr, reply.XID, replyErr)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	buf := make([]byte, 0, 1024)
	allocs := testing.AllocsPerRun(10, func() {
		var call Call
		var reply Reply
		for _, tc := range calls {
			_, _ = call.Parse(tc.call.Append(buf))
		}
		for _, tc := range replies {
			_, _ = reply.Parse(tc.reply.Append(buf))
		}
		for _, tc := range faults {
			_, _ = call.Parse(tc.wire)
			_, _ = reply.Parse(tc.wire)
		}
		AppendAccepted(buf, 7, Success)
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

// RFC 5531's XDR definitions, for xdr2.
type (
	xdrCall struct {
		XID, Type, RPCVersion uint32
		Method                Method
		Cred, Verf            Auth
	}
	xdrReply struct {
		XID, Type uint32
		Stat      uint32 `xdr:"union"`
		Accepted  struct {
			Verf  Auth
			Stat  uint32    `xdr:"union"`
			Range [2]uint32 `xdr:"unioncase=2"`
		} `xdr:"unioncase=0"`
		Denied struct {
			Stat  uint32    `xdr:"union"`
			Range [2]uint32 `xdr:"unioncase=0"`
			Auth  uint32    `xdr:"unioncase=1"`
		} `xdr:"unioncase=1"`
	}
)

func seed(f *testing.F) {
	for _, tc := range calls {
		f.Add(tc.wire)
	}
	for _, tc := range replies {
		f.Add(tc.wire)
	}
	for _, tc := range faults {
		f.Add(tc.wire)
	}
	f.Add(words(7, 1, 0, 0, 0, ProgMismatch, 3))
}

func wantEncoding(t *testing.T, got []byte, x any) {
	var want bytes.Buffer
	if _, err := xdr.Marshal(&want, x); err != nil || !bytes.Equal(got, want.Bytes()) {
		t.Fatalf("encoded as %x, want %x: %v", got, want.Bytes(), err)
	}
}

func FuzzCall(f *testing.F) {
	seed(f)
	f.Fuzz(func(t *testing.T, msg []byte) {
		var got Call
		var x xdrCall
		n, err := got.Parse(msg)
		wantN, wantErr := xdr.UnmarshalLimited(bytes.NewReader(msg), &x, MaxAuth)
		if ok := wantErr == nil && x.Type == 0 && x.RPCVersion == 2; ok != (err == nil) {
			t.Fatalf("Parse says %v, and xdr2 %v of %+v", err, wantErr, x)
		} else if !ok {
			return
		}
		if n != wantN || !same(got, Call{x.XID, x.Method, x.Cred, x.Verf}) || MethodOf(msg) != x.Method {
			t.Fatalf("%d bytes as %+v, want %d as %+v", n, got, wantN, x)
		}
		wantEncoding(t, got.Append(nil), x)
	})
}

func FuzzReply(f *testing.F) {
	seed(f)
	f.Fuzz(func(t *testing.T, msg []byte) {
		var got Reply
		var x xdrReply
		n, err := got.Parse(msg)
		wantN, wantErr := xdr.UnmarshalLimited(bytes.NewReader(msg), &x, MaxAuth)
		if wantErr != nil && x.Accepted.Stat == ProgMismatch { // the range may be left out
			wantN, wantErr, x.Accepted.Range = MinReplyLen+Padded(len(x.Accepted.Verf.Body)), nil, [2]uint32{}
		}
		if ok := wantErr == nil && x.Type == 1 && x.Stat <= 1 && x.Denied.Stat <= 1; ok != (err == nil) {
			t.Fatalf("Parse says %v, and xdr2 %v of %+v", err, wantErr, x)
		} else if !ok {
			return
		}
		want := Reply{XID: x.XID, Stat: x.Accepted.Stat, Verf: x.Accepted.Verf, Low: x.Accepted.Range[0], High: x.Accepted.Range[1]}
		if d := x.Denied; x.Stat == 1 {
			want = Reply{XID: x.XID, Denied: true, Stat: d.Stat, Low: d.Range[0], High: d.Range[1], AuthStat: d.Auth}
		}
		if n != wantN || !same(got, want) {
			t.Fatalf("%d bytes as %+v, want %d as %+v", n, got, wantN, want)
		}
		wantEncoding(t, got.Append(nil), x)
	})
}
